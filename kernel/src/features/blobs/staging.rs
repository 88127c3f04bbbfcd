//! The leader's part in storing blobs: it counts who has each, and drops those that nothing names.

use std::collections::{BTreeMap, BTreeSet};
use std::time::Duration;

use super::state::{BlobCommand, Blobs, templates_in_use};
use crate::api::{PackageInfo, Reply};
use crate::base::{Error, ErrorCode, Instant, NodeId};
use crate::cluster::Handling::{self, Answer, Propose};
use crate::cluster::{Controllers, Fleet};
use crate::features::jobs::{Jobs, Upload};
use crate::features::schedules::Schedules;
use crate::features::workloads::Workloads;
use crate::io::Io;
use crate::limits;
use crate::model::{Blob, Fence, Version};

/// A blob is dropped once two sweeps in a row have found that nothing names it, and nobody has asked for it between.
const SWEEP_EVERY: Duration = Duration::from_secs(60);

/// A leader's suspects go with it, so its second sweep comes early. Or short leaderships would never drop anything.
const SECOND_SWEEP: Duration = Duration::from_secs(10);

/// Tries that get nowhere, after which a host is taken to have lost the output that it reported.
const FETCHES: u32 = 5;

/// What decides who needs a blob, and who has to have it.
#[derive(Clone, Copy)]
pub(crate) struct BlobView<'a> {
    pub controllers: &'a Controllers,
    pub workloads: &'a Workloads,
    pub jobs: &'a Jobs,
    pub schedules: &'a Schedules,
    pub blobs: &'a Blobs,
}

impl BlobView<'_> {
    /// Answers with those that a quorum still lacks, once the ledger knows them all.
    pub fn stock(self, blobs: Vec<Blob>) -> Result<Handling<BlobCommand>, Error> {
        if blobs.len() > 2 * limits::JOB_BATCH {
            return Err(ErrorCode::Limit.with("too many blobs at once"));
        } else if !blobs.iter().all(|blob| self.blobs.contains_key(blob)) {
            return Ok(Propose(BlobCommand::Announce(blobs)));
        }
        Ok(Answer(Reply::Lacking(
            blobs.into_iter().filter(|blob| self.blobs.staging().contains(blob)).collect(),
        )))
    }

    pub fn packages(self) -> Vec<PackageInfo> {
        let distinct: BTreeMap<_, _> = templates_in_use(self.workloads, self.jobs)
            .filter_map(|template| template.package.as_ref())
            .map(|package| ((&package.head.name, package.blob), package))
            .collect();
        distinct.into_values().map(|package| PackageInfo::from(&**package)).collect()
    }
}

#[derive(Default)]
pub(crate) struct Staging {
    /// Of the blobs that are not stored yet.
    holders: BTreeMap<Blob, BTreeSet<NodeId>>,
    gained: BTreeSet<Blob>,
    /// This controller's own tries in a row at an output whose host was in reach, and why the last one failed.
    failures: BTreeMap<Blob, (u32, String)>,
    lost: BTreeSet<Blob>,
    suspects: BTreeSet<Blob>,
    sweep_at: Instant,
}

impl Staging {
    pub fn on_holding(&mut self, view: BlobView, from: NodeId, held: &[(Blob, Version)]) {
        for (blob, announced) in held {
            if view.blobs.get(blob).is_some_and(|row| !row.stored && row.announced == *announced) {
                self.holders.entry(*blob).or_default().insert(from);
                self.gained.insert(*blob);
            }
        }
    }

    /// Somebody still asks for these.
    pub fn spare(&mut self, blobs: &[Blob]) {
        for blob in blobs {
            self.suspects.remove(blob);
        }
    }

    pub fn len(&self) -> usize {
        self.holders.len() + self.failures.len() + self.suspects.len()
    }

    pub fn on_blob(&mut self, view: BlobView, blob: Blob) {
        self.failures.remove(&blob);
        self.suspects.remove(&blob);
        if !view.blobs.staging().contains(&blob) {
            self.holders.remove(&blob);
        }
    }

    /// Returns the host whose output it was, if that is in reach.
    pub fn on_fetch_failed(
        &mut self,
        view: BlobView,
        fleet: &Fleet,
        blob: Blob,
        why: String,
    ) -> Option<NodeId> {
        if view.controllers.membership.members.len() == 1 && view.blobs.check_stored(blob).is_ok() {
            self.lost.insert(blob);
        }
        let host = view
            .blobs
            .get(&blob)
            .and_then(|row| view.jobs.current_claim(row.origin?))
            .map(|claim| claim.node);
        let host = host.filter(|host| fleet[host].is_heard())?;
        let failure = self.failures.entry(blob).or_default();
        *failure = (failure.0 + 1, why);
        Some(host)
    }

    /// How far the output of a claim has come. If nobody offers it yet, the claim does.
    pub fn upload(
        &self,
        view: BlobView,
        blob: Blob,
        fence: Fence,
        commands: &mut Vec<BlobCommand>,
    ) -> Upload {
        if view.blobs.check_stored(blob).is_ok() {
            return Upload::Stored;
        }
        let origin = view
            .blobs
            .get(&blob)
            .and_then(|row| row.origin)
            .filter(|origin| view.jobs.current_claim(*origin).is_some());
        if let Some((_, why)) =
            self.failures.get(&blob).filter(|(tries, _)| origin == Some(fence) && *tries >= FETCHES)
        {
            return Upload::Failed(why.clone());
        } else if let Err(error) = view.blobs.may_announce(&[blob]) {
            return Upload::Failed(error.to_string());
        }
        // Another claim with the very same output may be offering it already.
        if origin.is_none() {
            commands.push(BlobCommand::Offer { blob, fence });
        }
        Upload::UnderWay
    }

    /// The leadership `began` then.
    pub fn plan(&mut self, io: &Io, view: BlobView, began: Instant) -> Vec<BlobCommand> {
        let Staging { holders, gained, lost, suspects, sweep_at, .. } = self;
        let mut commands: Vec<_> = std::mem::take(lost).into_iter().map(BlobCommand::Lost).collect();
        for blob in std::mem::take(gained) {
            let holders = holders.get(&blob).filter(|holders| view.controllers.is_quorum(holders)).cloned();
            commands.extend(holders.map(|holders| BlobCommand::Stored { blob, holders }));
        }
        if io.now >= *sweep_at && !view.blobs.is_empty() {
            *sweep_at = io.now + if io.now < began + SECOND_SWEEP { SECOND_SWEEP } else { SWEEP_EVERY };
            let before =
                std::mem::replace(suspects, view.blobs.unnamed(view.workloads, view.jobs, view.schedules));
            let doomed: Vec<_> = before.intersection(suspects).copied().collect();
            commands.extend((!doomed.is_empty()).then_some(BlobCommand::Drop(doomed)));
        }
        commands
    }
}
