//! The whole ledger, out and in, a page at a time. No step encodes or decodes more, so a controller that
//! copies a large ledger goes on applying entries and answering heartbeats in between.

use serde::{Deserialize, Serialize};

use super::table::Rows;
use super::{ClusterRow, FEATURE_LEVEL, Ledger};
use crate::base::codec::{self, Kind};
use crate::base::{Error, ErrorCode};
use crate::journal::{Journal, Space};
use crate::port::Records;

/// What a row costs a page beside its bytes, so that rows which are skipped fill it too.
const ROW_COST: usize = 24;

/// The ledger as it was when this was opened. Until it is read to its end or closed, the ledger keeps the
/// original of each unread row that changes.
#[derive(Debug)]
pub(crate) struct Snapshot {
    pub id: u64,
    cluster: Option<Row>,
}

/// One record, as the store holds it.
#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub struct Row {
    #[serde(with = "codec::bytes")]
    pub key: Vec<u8>,
    #[serde(with = "codec::bytes")]
    pub value: Vec<u8>,
}

#[derive(Debug)]
pub(crate) struct Page {
    pub rows: Vec<Row>,
    pub last: bool,
    room: usize,
}

impl Page {
    pub(super) fn new(bytes: usize) -> Self {
        Self { rows: Vec::new(), last: false, room: bytes }
    }

    pub(super) fn is_full(&self) -> bool {
        self.room == 0
    }

    pub(super) fn add(&mut self, row: Option<Row>) {
        let bytes = row.as_ref().map_or(0, |row| row.key.len() + row.value.len());
        self.room = self.room.saturating_sub(ROW_COST + bytes);
        self.rows.extend(row);
    }
}

impl Ledger {
    /// In the order of their spaces, which puts each row after those that it refers to.
    fn tables(&mut self) -> [&mut dyn Rows; 22] {
        [
            &mut self.nodes,
            &mut self.peers,
            &mut self.bindings,
            &mut self.workloads,
            &mut self.instances,
            &mut self.audit,
            &mut self.checkpoints,
            &mut self.memberships,
            &mut self.receipts,
            &mut self.invitations,
            &mut self.redemptions,
            &mut self.federations,
            &mut self.secrets,
            &mut self.exposures,
            &mut self.volumes,
            &mut self.retirements,
            &mut self.cutovers,
            &mut self.job_kinds,
            &mut self.jobs,
            &mut self.claims,
            &mut self.blobs,
            &mut self.revocations,
        ]
    }

    /// Writes the changed rows, together with the version that they are true at.
    pub(crate) fn flush(&mut self, journal: &mut Journal) {
        journal.write(Space::Cluster, &(), Some(&self.cluster));
        self.tables().into_iter().for_each(|table| table.flush(journal));
    }

    /// The rows that have changed since.
    pub(crate) fn unflushed(&mut self) -> usize {
        self.tables().into_iter().map(|table| table.unflushed()).sum()
    }

    pub(crate) fn open_snapshot(&mut self, id: u64) -> Snapshot {
        self.tables().into_iter().for_each(|table| table.open(id));
        let cluster = Row { key: Space::Cluster.key(&()), value: codec::encode(Kind::Record, &self.cluster) };
        Snapshot { id, cluster: Some(cluster) }
    }

    /// The next rows: `bytes` of them, and at most one row more.
    pub(crate) fn read_snapshot(&mut self, snapshot: &mut Snapshot, bytes: usize) -> Page {
        let mut page = Page::new(bytes);
        page.add(snapshot.cluster.take());
        page.last = self.tables().into_iter().all(|table| table.read(snapshot.id, &mut page));
        page
    }

    pub(crate) fn close_snapshot(&mut self, snapshot: Snapshot) {
        self.tables().into_iter().for_each(|table| table.close(snapshot.id));
    }

    /// The ledger that a store holds.
    pub fn load(records: &Records) -> Result<Self, Error> {
        let mut ledger = Self::empty();
        for (key, value) in records.range(..vec![Space::LEDGER_END]) {
            ledger.load_row(key, value)?;
        }
        Ok(ledger.finish_loading())
    }

    /// Takes the rows in the order of their spaces.
    pub(crate) fn load_row(&mut self, key: &[u8], value: &[u8]) -> Result<(), Error> {
        let newer = || ErrorCode::Incompatible.with("the ledger uses features of a newer Moorline");
        match Space::of_ledger(key).ok_or_else(newer)? {
            Space::Cluster => {
                self.cluster = Space::Cluster.decode::<(), ClusterRow>(key, value)?.1;
                (self.cluster.feature_level <= FEATURE_LEVEL).then_some(()).ok_or_else(newer)
            }
            Space::Nodes => {
                self.nodes.load(key, value).map(|(id, row)| _ = self.names.insert(row.name.clone(), id))
            }
            Space::Peers => self.peers.load(key, value).map(drop),
            Space::Bindings => self.bindings.load(key, value).map(drop),
            Space::Workloads => self.workloads.load(key, value).map(|(name, row)| {
                let template = row.templates.get(&row.revision);
                self.with_needs.extend(template.is_some_and(|template| template.has_needs()).then_some(name));
                row.templates
                    .values_mut()
                    .chain([&mut row.spec.template])
                    .for_each(|one| self.templates.share(one))
            }),
            Space::Instances => {
                self.instances.load(key, value).map(|row| row.0).and_then(|fence| self.index_instance(fence))
            }
            Space::Audit => self.audit.load(key, value).map(drop),
            Space::Checkpoints => self.checkpoints.load(key, value).map(drop),
            Space::Memberships => self.memberships.load(key, value).map(drop),
            Space::Receipts => self.receipts.load(key, value).map(drop),
            Space::Invitations => self.invitations.load(key, value).map(drop),
            Space::Redemptions => self.redemptions.load(key, value).map(drop),
            Space::Federations => self.federations.load(key, value).map(drop),
            Space::Secrets => self.secrets.load(key, value).map(drop),
            Space::Exposures => self.exposures.load(key, value).map(drop),
            Space::Volumes => {
                self.volumes.load(key, value).map(|row| row.0).map(|name| self.index_volume(&name))
            }
            Space::Retirements => self
                .retirements
                .load(key, value)
                .map(|(node, record)| self.retiring.extend((!record.is_over()).then_some(node))),
            Space::Cutovers => self.cutovers.load(key, value).map(drop),
            Space::JobKinds => self.job_kinds.load(key, value).map(drop),
            Space::Jobs => self.jobs.load(key, value).map(|row| row.0).and_then(|id| self.index_job(id)),
            Space::Claims => {
                self.claims.load(key, value).map(|row| row.0).and_then(|fence| self.index_claim(fence))
            }
            Space::Blobs => self.blobs.load(key, value).map(|row| row.0).map(|blob| self.index_blob(blob)),
            Space::Revocations => self.revocations.load(key, value).map(drop),
            Space::HostVolumes | Space::Enrolments | Space::HostInstances | Space::VerifiedMembership => {
                Err(newer())
            }
        }
    }

    pub(crate) fn finish_loading(mut self) -> Self {
        self.index_peers();
        self
    }
}
