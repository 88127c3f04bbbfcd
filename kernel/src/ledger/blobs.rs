//! Which blobs the controllers are to store, and which a quorum of them has.
//!
//! A blob is announced, which has each controller fetch it. Once a majority has it on disk it is stored, and only
//! then can a job or a workload name it.

use std::collections::BTreeSet;

use serde::{Deserialize, Serialize};

use super::{BlobCommand, Change, Ledger, MemberChange, Step};
use crate::api::Reply;
use crate::base::{Error, ErrorCode, NodeId, units};
use crate::limits;
use crate::model::{Blob, Fence, Version};

#[derive(Clone, Debug, Serialize, Deserialize)]
pub struct BlobRow {
    /// So that a controller's word about a copy from before the blob was last dropped does not count.
    pub announced: Version,
    /// The claim whose output it is. Its host has it, for as long as the token is current.
    pub origin: Option<Fence>,
    pub stored: bool,
}

impl Ledger {
    pub(super) fn run_blob(&mut self, command: BlobCommand, step: &mut Step) -> Result<Reply, Error> {
        match command {
            BlobCommand::Announce(blobs) => {
                self.may_announce(&blobs)?;
                blobs.iter().for_each(|blob| self.announce(step, *blob, None));
                return Ok(Reply::Lacking(
                    blobs.into_iter().filter(|blob| self.staging.contains(blob)).collect(),
                ));
            }
            BlobCommand::Offer { blob, fence } if self.current_claim(fence).is_some() => {
                self.may_announce(&[blob])?;
                self.announce(step, blob, Some(fence));
            }
            BlobCommand::Stored { blob, holders }
                if self.is_quorum(&holders) && self.staging.remove(&blob) =>
            {
                let row = self.blobs.get_mut(&blob).expect("it is indexed");
                (row.stored, row.origin) = (true, None);
                step.outcome.changes.push(Change::Blob(blob));
            }
            BlobCommand::Drop(blobs) => {
                let unnamed = self.unnamed_blobs();
                for blob in blobs.into_iter().filter(|blob| unnamed.contains(blob)) {
                    self.blob_bytes -= self.blobs.remove(&blob).map_or(0, |_| blob.size);
                    self.staging.remove(&blob);
                    step.outcome.changes.push(Change::Blob(blob));
                }
            }
            BlobCommand::Lost(blob) => self.doubt_blob(step, blob),
            BlobCommand::Offer { .. } | BlobCommand::Stored { .. } => {}
        }
        Ok(Reply::Done)
    }

    pub(crate) fn may_announce(&self, blobs: &[Blob]) -> Result<(), Error> {
        let new = || blobs.iter().filter(|blob| !self.blobs.contains_key(blob));
        let why = if blobs.iter().any(|blob| blob.size > limits::BLOB_BYTES) {
            format!("a package, an input or an output is at most {}", units::size(limits::BLOB_BYTES))
        } else if self.blobs.len() + new().count() > limits::BLOBS
            || self.blob_bytes + new().map(|blob| blob.size).sum::<u64>() > limits::ALL_BLOB_BYTES
        {
            let (count, bytes) = (limits::BLOBS, units::size(limits::ALL_BLOB_BYTES));
            format!(
                "a cluster stores at most {count} packages, inputs and outputs, of {bytes} in all; keep fewer finished jobs, with `moorline job queue`"
            )
        } else {
            return Ok(());
        };
        Err(ErrorCode::Limit.with(why))
    }

    fn announce(&mut self, step: &mut Step, blob: Blob, origin: Option<Fence>) {
        match self.blobs.get_mut(&blob) {
            Some(row) if row.stored || origin.is_none() => return,
            Some(row) => row.origin = origin,
            None => {
                self.blobs.insert(blob, BlobRow { announced: self.cluster.version, origin, stored: false });
                self.index_blob(blob);
            }
        }
        step.outcome.changes.push(Change::Blob(blob));
    }

    /// Until a quorum has shown again that it has the blob, the same bytes from a host or a caller are taken afresh.
    pub(super) fn doubt_blob(&mut self, step: &mut Step, blob: Blob) {
        if let Some(row) = self.blobs.get_mut(&blob).filter(|row| row.stored) {
            (row.stored, row.announced) = (false, self.cluster.version);
            self.staging.insert(blob);
            step.outcome.changes.push(Change::Blob(blob));
        }
    }

    pub(super) fn index_blob(&mut self, blob: Blob) {
        self.blob_bytes += blob.size;
        self.staging.extend((!self.blobs[&blob].stored).then_some(blob));
    }

    pub(crate) fn check_stored(&self, blob: Blob) -> Result<(), Error> {
        let lacking = || {
            ErrorCode::Conflict
                .with(format!("a quorum of controllers does not have the blob {blob}; nothing was changed"))
        };
        self.blobs.get(&blob).filter(|row| row.stored).map(drop).ok_or_else(lacking)
    }

    /// Of the controllers that vote, and will go on voting.
    pub(crate) fn is_quorum(&self, holders: &BTreeSet<NodeId>) -> bool {
        let changing =
            self.cluster.changing.map(|(MemberChange::Joining(node) | MemberChange::Leaving(node))| node);
        let voters = || self.cluster.membership.seats.keys().filter(|node| Some(**node) != changing);
        voters().filter(|node| holders.contains(node)).count() > voters().count() / 2
    }

    /// The blobs that no job, workload or claim needs. If any is a package, this looks at every workload.
    pub(crate) fn unnamed_blobs(&self) -> BTreeSet<Blob> {
        let arriving = |row: &BlobRow| row.origin.is_some_and(|fence| self.current_claim(fence).is_some());
        let unnamed = self.blobs.iter().filter(|(blob, row)| !self.is_payload(blob) && !arriving(row));
        let mut unnamed: BTreeSet<_> = unnamed.map(|(blob, _)| *blob).collect();
        if !unnamed.is_empty() {
            self.packages().for_each(|package| _ = unnamed.remove(&package.blob));
        }
        unnamed
    }
}
