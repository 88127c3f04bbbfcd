//! Watches over claims: takes their results, and ends those whose lease has run out.
//!
//! Each heartbeat renews every claim that its host has. No clock on the host is involved: a job that is cut off runs
//! on, and its token holds until the entry that ends its claim is committed. That entry is all that fences it off.

use std::collections::{BTreeMap, BTreeSet};
use std::time::Duration;

use tracing::Span;

use super::rows::ClaimRow;
use super::state::Jobs;
use crate::base::{Instant, NodeId, Timers};
use crate::cluster::{Contact, Fleet, Nodes, REDIAL};
use crate::io::Io;
use crate::limits;
use crate::model::{AttemptPhase, Blob, Exit, Fence, JobResult, Outcome, Refusal, Retry, Version};
use crate::wire::Activity;

#[derive(Default)]
pub(crate) struct ClaimWatch {
    watches: BTreeMap<Fence, Watch>,
    /// Hosts whose claims may have news.
    due: BTreeSet<NodeId>,
    /// Hosts with an output on its way to the controllers.
    uploading: BTreeSet<NodeId>,
    /// When each host's shortest lease runs out, unless it is heard from meanwhile.
    timers: Timers<NodeId>,
}

struct Watch {
    since: Instant,
    /// A version of the ledger that has it.
    made_by: Version,
    /// What its result waits for, since when.
    phase: Option<(AttemptPhase, Instant, Span)>,
    upload: Option<Duration>,
}

/// How far an output that is a blob has come.
pub(crate) enum Upload {
    Stored,
    UnderWay,
    Failed(String),
}

/// A claim that is over.
pub(crate) struct Ending {
    pub fence: Fence,
    pub outcome: Outcome,
    pub result: JobResult,
}

impl ClaimWatch {
    pub fn on_claim(&mut self, now: Instant, version: Version, jobs: &Jobs, fence: Fence, node: NodeId) {
        if jobs.claims().contains_key(&fence) {
            self.watches.entry(fence).or_insert(Watch {
                since: now,
                made_by: version,
                phase: None,
                upload: None,
            });
            self.due.insert(node);
        } else {
            self.watches.remove(&fence);
        }
    }

    /// The host's claims may have news.
    pub fn touch(&mut self, host: NodeId) {
        self.due.insert(host);
    }

    /// A blob has changed, so an output may have arrived.
    pub fn on_blob(&mut self) {
        self.due.append(&mut self.uploading);
    }

    /// Starts the clock of each result that has just arrived.
    pub fn on_report(&mut self, now: Instant, jobs: &Jobs, host: NodeId, contact: &Contact) {
        for (fence, claim) in jobs.claims_on(host) {
            self.due.insert(host);
            if let Some(result) = contact.observed(fence).and_then(|(observed, _)| observed.result.as_ref()) {
                let phase =
                    if result.output.blob().is_some() { AttemptPhase::Upload } else { AttemptPhase::Submit };
                let watch = self.watches.get_mut(&fence).expect("every claim is watched");
                watch.phase.get_or_insert_with(|| (phase.clone(), now, phase.span(claim.job)));
            }
        }
    }

    pub fn deadline(&self) -> Option<Instant> {
        self.timers.next()
    }

    pub fn len(&self) -> usize {
        self.watches.len() + self.due.len() + self.uploading.len()
    }

    /// The claims to end now. `upload` is asked about each output that is a blob.
    pub fn plan(
        &mut self,
        io: &Io,
        nodes: &Nodes,
        jobs: &Jobs,
        fleet: &Fleet,
        upload: &mut dyn FnMut(Blob, Fence) -> Upload,
    ) -> Vec<Ending> {
        self.due.extend(std::iter::from_fn(|| self.timers.pop(io.now)));
        let mut gone = Vec::new();
        while gone.len() < limits::COMMANDS_PER_ENTRY
            && let Some(node) = self.due.pop_first()
        {
            let mut soonest = None;
            for (fence, claim) in jobs.claims_on(node) {
                let expires_at = self.expiry(nodes, fleet, claim);
                let ending = self.ending(io.now, fleet, claim, upload);
                match ending
                    .or_else(|| (io.now >= expires_at).then(|| (Outcome::LeaseExpired, JobResult::default())))
                {
                    Some((outcome, result)) => {
                        gone.push(Ending { fence, outcome, result });
                    }
                    None => soonest = Some(soonest.map_or(expires_at, |at| expires_at.min(at))),
                }
            }
            match soonest {
                Some(at) => self.timers.set(node, at),
                None => self.timers.cancel(&node),
            }
        }
        gone
    }

    /// A leader that is new, or was paused, takes every lease to have just been renewed.
    fn expiry(&self, nodes: &Nodes, fleet: &Fleet, claim: &ClaimRow) -> Instant {
        let contact = &fleet[&claim.node];
        let watch = &self.watches[&claim.assignment.fence];
        let heard =
            contact.heard.filter(|heard| *heard >= fleet.listening_since() || nodes.is_revoked(claim.node));
        heard
            .unwrap_or(fleet.listening_since() + REDIAL)
            .max(watch.since)
            .max(contact.awaits_upgrade_until().unwrap_or_default())
            + claim.lease
    }

    /// How the claim has ended by its host's word, once that can be committed.
    fn ending(
        &mut self,
        now: Instant,
        fleet: &Fleet,
        claim: &ClaimRow,
        upload: &mut dyn FnMut(Blob, Fence) -> Upload,
    ) -> Option<(Outcome, JobResult)> {
        let fence = claim.assignment.fence;
        let seen = fleet[&claim.node].seen.as_ref()?;
        let watch = self.watches.get_mut(&fence).expect("every claim is watched");
        let observed = seen.instance(fence).map(|(observed, _)| observed);
        let (outcome, mut result) = match observed
            .map(|observed| (&observed.activity, observed.result.as_deref()))
        {
            Some((Activity::Over(outcome), result)) => (outcome.clone(), result.cloned().unwrap_or_default()),
            // The host has the version that speaks of it, durably, and does not mention it.
            None if seen.stored >= claim.stopping.unwrap_or(watch.made_by) => {
                (Outcome::Finished(Exit::Lost), JobResult::default())
            }
            Some((Activity::Accepted, _)) if seen.store_failing => {
                (Outcome::Refused(Refusal::Disk), JobResult::default())
            }
            _ => return None,
        };
        let succeeded =
            claim.stopping.is_none() && matches!(&outcome, Outcome::Finished(exit) if exit.is_success());
        if !succeeded {
            result.output = Default::default();
        }
        match result.output.blob().map(|blob| upload(blob, fence)) {
            None | Some(Upload::Stored) => {}
            Some(Upload::UnderWay) => {
                self.uploading.insert(claim.node);
                return None;
            }
            Some(Upload::Failed(why)) => {
                let exit = Exit::failed(&format!("its output could not be stored: {why}"));
                return Some((
                    Outcome::Finished(exit),
                    JobResult { output: Default::default(), retry: Retry::Passing, ..result },
                ));
            }
        }
        if let Some((_, since, _)) = watch.phase.take_if(|(phase, ..)| *phase == AttemptPhase::Upload) {
            watch.upload = Some(now - since);
            watch.phase = Some((AttemptPhase::Submit, now, AttemptPhase::Submit.span(claim.job)));
        }
        if let Some(time) = watch.upload {
            result.add_phase(AttemptPhase::Upload, time);
        }
        if let Some((_, since, _)) = &watch.phase {
            result.add_phase(AttemptPhase::Submit, now - *since);
        }
        Some((outcome, result))
    }
}
