//! Which blobs the controllers are to store, and which a quorum of them has.
//!
//! A blob is announced, which has each controller fetch it. Once a majority has it on disk it is stored, and only
//! then can a job or a workload name it.

use std::collections::{BTreeMap, BTreeSet};
use std::ops::Deref;
use std::sync::Arc;

use minicbor::{Decode, Encode};

use crate::api::Reply;
use crate::base::{Error, ErrorCode, NodeId, units};
use crate::cluster::{Change, Controllers, Step};
use crate::features::jobs::Jobs;
use crate::features::schedules::Schedules;
use crate::features::workloads::Workloads;
use crate::format::TableId;
use crate::io::{Rows, Table};
use crate::limits;
use crate::model::{Blob, Fence, Template, Version};

#[derive(Debug)]
pub struct Blobs {
    rows: Table<Blob, BlobRow>,
    /// Those that a quorum has yet to store.
    staging: BTreeSet<Blob>,
    bytes: u64,
}

#[derive(Clone, Debug, Encode, Decode)]
pub struct BlobRow {
    /// So that a controller's word about a copy from before the blob was last dropped does not count.
    #[n(0)]
    pub announced: Version,
    /// The claim whose output it is. Its host has it, for as long as the token is current.
    #[n(1)]
    pub origin: Option<Fence>,
    #[n(2)]
    pub stored: bool,
}

#[derive(Clone, Debug, PartialEq, Encode, Decode)]
#[cbor(flat)]
pub enum BlobCommand {
    /// A controller has these, or is about to.
    #[n(0)]
    Announce(#[n(0)] Vec<Blob>),
    /// The host of this claim has it, as its output.
    #[n(1)]
    Offer {
        #[n(0)]
        blob: Blob,
        #[n(1)]
        fence: Fence,
    },
    #[n(2)]
    Stored {
        #[n(0)]
        blob: Blob,
        #[n(1)]
        holders: BTreeSet<NodeId>,
    },
    #[n(3)]
    Drop(#[n(0)] Vec<Blob>),
    /// The only controller has lost its copy.
    #[n(4)]
    Lost(#[n(0)] Blob),
}

impl Blobs {
    pub(crate) fn new() -> Self {
        Self { rows: Table::new(TableId::Blobs), staging: BTreeSet::new(), bytes: 0 }
    }

    pub(crate) fn tables(&mut self) -> [&mut dyn Rows; 1] {
        [&mut self.rows]
    }

    /// Those that a quorum has yet to store.
    pub(crate) fn staging(&self) -> &BTreeSet<Blob> {
        &self.staging
    }

    /// How many there are, and their bytes.
    pub(crate) fn totals(&self) -> (u64, u64) {
        (self.rows.len() as u64, self.bytes)
    }

    pub(crate) fn run(
        &mut self,
        step: &mut Step,
        controllers: &Controllers,
        (workloads, jobs, schedules): (&Workloads, &Jobs, &Schedules),
        command: BlobCommand,
    ) -> Result<Reply, Error> {
        match command {
            BlobCommand::Announce(blobs) => {
                self.may_announce(&blobs)?;
                for blob in &blobs {
                    self.announce(step, *blob, None);
                }
                return Ok(Reply::Lacking(
                    blobs.into_iter().filter(|blob| self.staging.contains(blob)).collect(),
                ));
            }
            BlobCommand::Offer { blob, fence } if jobs.current_claim(fence).is_some() => {
                self.may_announce(&[blob])?;
                self.announce(step, blob, Some(fence));
            }
            BlobCommand::Stored { blob, holders }
                if controllers.is_quorum(&holders) && self.staging.remove(&blob) =>
            {
                let row = self.rows.get_mut(&blob).expect("it is indexed");
                row.stored = true;
                row.origin = None;
                step.changes.push(Change::Blob(blob));
            }
            BlobCommand::Drop(blobs) => {
                let unnamed = self.unnamed(workloads, jobs, schedules);
                for blob in blobs.into_iter().filter(|blob| unnamed.contains(blob)) {
                    self.bytes -= self.rows.remove(&blob).map_or(0, |_| blob.size);
                    self.staging.remove(&blob);
                    step.changes.push(Change::Blob(blob));
                }
            }
            BlobCommand::Lost(blob) => self.doubt(step, blob),
            BlobCommand::Offer { .. } | BlobCommand::Stored { .. } => {}
        }
        Ok(Reply::Done)
    }

    pub(crate) fn may_announce(&self, blobs: &[Blob]) -> Result<(), Error> {
        let new = || blobs.iter().filter(|blob| !self.rows.contains_key(blob));
        let why = if blobs.iter().any(|blob| blob.size > limits::BLOB_BYTES) {
            format!(
                "a package, a layer, an input or an output is at most {}",
                units::size(limits::BLOB_BYTES)
            )
        } else if self.rows.len() + new().count() > limits::BLOBS
            || self.bytes + new().map(|blob| blob.size).sum::<u64>() > limits::ALL_BLOB_BYTES
        {
            let count = limits::BLOBS;
            let bytes = units::size(limits::ALL_BLOB_BYTES);
            format!(
                "a cluster stores at most {count} packages, layers, inputs and outputs, of {bytes} in all; keep fewer finished jobs, with `moorline job queue`"
            )
        } else {
            return Ok(());
        };
        Err(ErrorCode::Limit.with(why))
    }

    fn announce(&mut self, step: &mut Step, blob: Blob, origin: Option<Fence>) {
        match self.rows.get_mut(&blob) {
            Some(row) if row.stored || origin.is_none() => return,
            Some(row) => row.origin = origin,
            None => {
                self.rows.insert(blob, BlobRow { announced: step.cluster.version, origin, stored: false });
                self.index(blob);
            }
        }
        step.changes.push(Change::Blob(blob));
    }

    /// Until a quorum has shown again that it has the blob, the same bytes from a host or a caller are taken afresh.
    pub(crate) fn doubt(&mut self, step: &mut Step, blob: Blob) {
        if let Some(row) = self.rows.get_mut(&blob).filter(|row| row.stored) {
            row.stored = false;
            row.announced = step.cluster.version;
            self.staging.insert(blob);
            step.changes.push(Change::Blob(blob));
        }
    }

    pub(crate) fn index(&mut self, blob: Blob) {
        self.bytes += blob.size;
        self.staging.extend((!self.rows[&blob].stored).then_some(blob));
    }

    pub(crate) fn check_stored(&self, blob: Blob) -> Result<(), Error> {
        let lacking = || {
            ErrorCode::Conflict
                .with(format!("a quorum of controllers does not have the blob {blob}; nothing was changed"))
        };
        self.rows.get(&blob).filter(|row| row.stored).map(drop).ok_or_else(lacking)
    }

    /// The blobs that no job, workload or claim needs. If any is a package, this looks at every workload.
    pub(crate) fn unnamed(
        &self,
        workloads: &Workloads,
        jobs: &Jobs,
        schedules: &Schedules,
    ) -> BTreeSet<Blob> {
        let arriving = |row: &BlobRow| row.origin.is_some_and(|fence| jobs.current_claim(fence).is_some());
        let unnamed = self.rows.iter().filter(|(blob, row)| !jobs.is_payload(blob) && !arriving(row));
        let mut unnamed: BTreeSet<_> = unnamed.map(|(blob, _)| *blob).collect();
        if !unnamed.is_empty() {
            // A job's image is kept for as long as the job, so that the next one need not pull it again.
            let images = jobs.kinds().values().map(|kind| &kind.template).filter(|one| one.image().is_some());
            let templates = templates_in_use(workloads, jobs).chain(images);
            for blob in templates.flat_map(|template| template.code_blobs()).chain(schedules.blobs()) {
                unnamed.remove(&blob);
            }
        }
        unnamed
    }
}

impl Deref for Blobs {
    type Target = BTreeMap<Blob, BlobRow>;

    fn deref(&self) -> &Self::Target {
        &self.rows
    }
}

/// Of every revision that is kept, and of every unfinished job.
pub(crate) fn templates_in_use<'a>(
    workloads: &'a Workloads,
    jobs: &'a Jobs,
) -> impl Iterator<Item = &'a Arc<Template>> {
    let templates = workloads.values().flat_map(|row| row.templates.values());
    templates.chain(jobs.live_kinds().map(|(_, kind)| &kind.template))
}
