//! The leader's part in storing blobs: it counts who has each, says who may read one, and drops those that nothing
//! names. Each controller's own part is in `stock.rs`.

use std::collections::{BTreeMap, BTreeSet};
use std::time::Duration;

use super::leader::Leader;
use super::requests::Handling::{self, Answer, Propose};
use crate::api::{BlobRequest, PackageInfo, PackageRequest, Reply};
use crate::base::{Error, ErrorCode, Instant, NodeId};
use crate::io::Io;
use crate::ledger::{BlobCommand, Command, Ledger};
use crate::limits;
use crate::model::{Blob, Fence, Version};

/// A blob is dropped once two sweeps in a row have found that nothing names it, and nobody has asked for it between.
const SWEEP_EVERY: Duration = Duration::from_secs(60);
/// A leader's suspects go with it, so its second sweep comes early. Or short leaderships would never drop anything.
const SECOND_SWEEP: Duration = Duration::from_secs(10);

#[derive(Default)]
pub(super) struct Staging {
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
    pub fn on_holding(&mut self, ledger: &Ledger, from: NodeId, held: &[(Blob, Version)]) {
        for (blob, announced) in held {
            if ledger.blobs.get(blob).is_some_and(|row| !row.stored && row.announced == *announced) {
                self.holders.entry(*blob).or_default().insert(from);
                self.gained.insert(*blob);
            }
        }
    }

    pub fn spare(&mut self, blobs: &[Blob]) {
        blobs.iter().for_each(|blob| _ = self.suspects.remove(blob));
    }

    pub fn failure(&self, blob: Blob) -> Option<(u32, &str)> {
        self.failures.get(&blob).map(|(tries, why)| (*tries, why.as_str()))
    }

    pub fn len(&self) -> usize {
        self.holders.len() + self.failures.len() + self.suspects.len()
    }
}

impl Leader {
    pub fn blob_call(&self, ledger: &Ledger, request: BlobRequest) -> Result<Handling, Error> {
        match request {
            BlobRequest::Stock(blobs) if blobs.len() > 2 * limits::JOB_BATCH => {
                Err(ErrorCode::Limit.with("too many blobs at once"))
            }
            BlobRequest::Stock(blobs) if blobs.iter().all(|blob| ledger.blobs.contains_key(blob)) => {
                Ok(Answer(Reply::Lacking(
                    blobs.into_iter().filter(|blob| ledger.staging.contains(blob)).collect(),
                )))
            }
            BlobRequest::Stock(blobs) => Ok(Propose(Command::Blob(BlobCommand::Announce(blobs)))),
            BlobRequest::MayRead { peer, blob, fence } => {
                match fence.is_some_and(|fence| may_read(ledger, peer, blob, fence)) {
                    true => Ok(Answer(Reply::Done)),
                    false => Err(ErrorCode::Forbidden.with("its token is stale, or is not for that blob")),
                }
            }
        }
    }

    pub fn package_call(&self, ledger: &Ledger, request: PackageRequest) -> Handling {
        match request {
            PackageRequest::List => {
                let distinct: BTreeMap<_, _> =
                    ledger.packages().map(|package| ((&package.head.name, package.blob), package)).collect();
                Answer(Reply::Packages(
                    distinct.into_values().map(|package| PackageInfo::from(&**package)).collect(),
                ))
            }
            PackageRequest::Revocations => Answer(Reply::Revocations(ledger.revocations())),
            PackageRequest::Revoke(what) => Propose(Command::RevokeCode(what)),
        }
    }

    pub fn on_blob(&mut self, ledger: &Ledger, blob: Blob) {
        self.staging.failures.remove(&blob);
        self.staging.suspects.remove(&blob);
        if !ledger.staging.contains(&blob) {
            self.staging.holders.remove(&blob);
        }
        self.claims.due.append(&mut self.claims.uploading);
    }

    pub fn on_fetch_failed(&mut self, ledger: &Ledger, blob: Blob, why: String) {
        if ledger.cluster.membership.seats.len() == 1 && ledger.check_stored(blob).is_ok() {
            self.staging.lost.insert(blob);
        }
        let host =
            ledger.blobs.get(&blob).and_then(|row| ledger.current_claim(row.origin?)).map(|claim| claim.node);
        if let Some(host) = host.filter(|host| self.fleet.contacts[host].is_heard()) {
            let failure = self.staging.failures.entry(blob).or_default();
            *failure = (failure.0 + 1, why);
            self.claims.due.insert(host);
        }
    }

    pub fn plan_blobs(&mut self, io: &Io, ledger: &Ledger, commands: &mut Vec<Command>) {
        let Staging { holders, gained, lost, suspects, sweep_at, .. } = &mut self.staging;
        commands.extend(std::mem::take(lost).into_iter().map(|blob| Command::Blob(BlobCommand::Lost(blob))));
        for blob in std::mem::take(gained) {
            let holders = holders.get(&blob).filter(|holders| ledger.is_quorum(holders)).cloned();
            commands.extend(holders.map(|holders| Command::Blob(BlobCommand::Stored { blob, holders })));
        }
        if io.now >= *sweep_at && !ledger.blobs.is_empty() {
            *sweep_at = io.now + if io.now < self.began + SECOND_SWEEP { SECOND_SWEEP } else { SWEEP_EVERY };
            let before = std::mem::replace(suspects, ledger.unnamed_blobs());
            let doomed: Vec<_> = before.intersection(suspects).copied().collect();
            commands.extend((!doomed.is_empty()).then_some(Command::Blob(BlobCommand::Drop(doomed))));
        }
    }
}

fn may_read(ledger: &Ledger, peer: NodeId, blob: Blob, fence: Fence) -> bool {
    let host = ledger
        .instances
        .get(&fence)
        .map(|row| row.node)
        .or(ledger.claims.get(&fence).map(|claim| claim.node));
    let held = host
        .filter(|host| ledger.machine_of(*host) == peer && !ledger.is_revoked(peer))
        .and_then(|host| ledger.held_by(host, fence));
    held.is_some_and(|assignment| assignment.blobs().any(|named| named == blob))
}
