//! Every claim on a job that there has been, and what its token may still do.

use std::collections::{BTreeMap, BTreeSet};
use std::ops::Deref;

use moorline::{Error, ErrorCode};
use moorline_kernel::api::{BlobRequest, Reply, Request};
use moorline_kernel::base::NodeId;
use moorline_kernel::model::{Fence, JobId, Payload, Version};
use moorline_kernel::port::CallId;

use crate::base::Node;
use crate::base::coverage::Sign;
use crate::base::findings::Findings;
use crate::ports::scene::Scene;

#[derive(Default)]
pub(crate) struct Claims {
    all: BTreeMap<Fence, Claim>,
    /// The newest entry that any controller has applied. Nobody can know of a later one.
    applied: Version,
    /// Each question whether a blob may be read: its token, and whether that was known to be stale when
    /// it was asked.
    reads: BTreeMap<CallId, (Fence, bool)>,
}

pub(crate) struct Claim {
    pub job: JobId,
    pub node: NodeId,
    /// The entry that made its token stale.
    pub stale_at: Option<Version>,
    /// It still holds room.
    pub open: bool,
    /// It awaits a child, and has given up its slot.
    has_yielded: bool,
    /// The output of a run that really succeeded under it.
    pub result: Option<Payload>,
    /// The life of the process that started it.
    pub started_in: Option<u64>,
}

impl Claims {
    /// The host takes `most` jobs at once.
    pub(super) fn add(&mut self, findings: &mut Findings, fence: Fence, job: JobId, node: NodeId, most: u32) {
        let theirs = || self.all.values().filter(|claim| claim.node == node);
        let held = theirs().filter(|claim| claim.open && !claim.has_yielded).count();
        let again = theirs().any(|claim| claim.job == job && claim.stale_at.is_some());
        let claim = Claim {
            job,
            node,
            stale_at: None,
            open: true,
            has_yielded: false,
            result: None,
            started_in: None,
        };
        if self.all.insert(fence, claim).is_some() {
            findings.violate("no-stale-token", None, format!("the token {fence} was given out twice"));
        } else if held >= most as usize {
            findings.violate(
                "concurrency-holds",
                None,
                format!("{node} was given job {job} beside {held} others"),
            );
        } else if again {
            findings.hit(Sign::ClaimedAgain);
        }
    }

    /// Says whether its token is current.
    pub(super) fn yield_slot(&mut self, fence: Fence) -> bool {
        let Some(claim) = self.all.get_mut(&fence).filter(|claim| claim.stale_at.is_none()) else {
            return false;
        };
        claim.has_yielded = true;
        true
    }

    pub(super) fn make_stale(&mut self, fence: Fence, entry: Version) {
        self.all.get_mut(&fence).expect("the caller found it").stale_at = Some(entry);
    }

    pub(super) fn close(&mut self, fence: Fence) -> Option<&Claim> {
        let claim = self.all.get_mut(&fence)?;
        claim.open = false;
        Some(claim)
    }

    pub(super) fn close_all(&mut self) {
        for claim in self.all.values_mut() {
            claim.open = false;
        }
    }

    pub fn has_yielded(&self, fence: Fence) -> bool {
        self.all.get(&fence).is_some_and(|claim| claim.has_yielded)
    }

    pub fn note_applied(&mut self, version: Version) {
        self.applied = self.applied.max(version);
    }

    pub fn note_start(&mut self, fence: Fence, life: u64) {
        if let Some(claim) = self.all.get_mut(&fence) {
            claim.started_in = Some(life);
        }
    }

    pub fn note_result(&mut self, fence: Fence, output: Payload) {
        if let Some(claim) = self.all.get_mut(&fence) {
            claim.result = Some(output);
        }
    }

    pub fn note_call(&mut self, call: CallId, request: &Request) {
        if let Request::Blob(
            BlobRequest::MayRead { fence: Some(fence), .. } | BlobRequest::MayShare { fence, .. },
        ) = request
        {
            let stale = |claim: &Claim| claim.stale_at.is_some_and(|entry| entry <= self.applied);
            self.reads.extend(self.all.get(fence).map(|claim| (call, (*fence, stale(claim)))));
        }
    }

    /// The answer to a question whether a blob may be read.
    pub fn check_read(
        &mut self,
        findings: &mut Findings,
        controllers: &BTreeSet<NodeId>,
        node: Node,
        call: CallId,
        reply: &Result<Reply, Error>,
    ) {
        let Some((fence, was_stale)) = self.reads.remove(&call) else { return };
        let claim = &self.all[&fence];
        let why = match reply.as_ref().map_err(Error::code) {
            Err(ErrorCode::Forbidden) if was_stale => return findings.hit(Sign::StaleRead),
            Err(ErrorCode::Forbidden) if claim.stale_at.is_none() => {
                format!("the current token {fence} was refused")
            }
            // A controller may read any blob.
            Ok(_) if was_stale && !controllers.contains(&claim.node) => {
                format!("a blob was to be read under the stale token {fence}")
            }
            _ => return,
        };
        findings.violate("no-stale-token", Some(node), why);
    }

    /// Whether the sender had applied the entry that made the token stale.
    pub fn knew_it_was_stale(&self, scene: &Scene, sender: Node, fence: Fence) -> bool {
        let stale_at = self.all.get(&fence).and_then(|claim| claim.stale_at);
        let ledger = scene.machines[sender].ledger();
        stale_at.zip(ledger).is_some_and(|(stale_at, ledger)| ledger.cluster.version >= stale_at)
    }
}

impl Deref for Claims {
    type Target = BTreeMap<Fence, Claim>;

    fn deref(&self) -> &Self::Target {
        &self.all
    }
}
