//! The whole ledger, out and in, a page at a time. No step encodes or decodes more, so a controller that
//! copies a large ledger goes on applying entries and answering heartbeats in between.

use super::state::Ledger;
use crate::base::{Error, ErrorCode};
use crate::format::{Level, TableId};
use crate::io::{Journal, RowPage};
use crate::port::{Changes, Records};

/// The ledger as it was when this was opened. Until it is read to its end or closed, the ledger keeps the
/// original of each unread row that changes.
#[derive(Debug)]
pub(crate) struct Snapshot {
    pub id: u64,
}

impl Ledger {
    /// Writes the changed rows, among which is the version that they are true at.
    pub(crate) fn flush(&mut self, journal: &mut Journal) {
        for table in self.tables() {
            table.flush(journal);
        }
    }

    /// The rows that have changed since.
    pub(crate) fn unflushed(&mut self) -> usize {
        self.tables().map(|table| table.unflushed()).sum()
    }

    pub(crate) fn open_snapshot(&mut self, id: u64) -> Snapshot {
        for table in self.tables() {
            table.open(id);
        }
        Snapshot { id }
    }

    /// The next rows: `bytes` of them, and at most one row more.
    pub(crate) fn read_snapshot(&mut self, snapshot: &mut Snapshot, bytes: usize) -> RowPage {
        let mut page = RowPage::new(bytes);
        page.last = self.tables().all(|table| table.read(snapshot.id, &mut page));
        page
    }

    pub(crate) fn close_snapshot(&mut self, snapshot: Snapshot) {
        for table in self.tables() {
            table.close(snapshot.id);
        }
    }

    /// In one step, however large it is.
    pub(crate) fn all_rows(&mut self) -> Changes {
        let mut snapshot = self.open_snapshot(0);
        self.read_snapshot(&mut snapshot, usize::MAX)
            .rows
            .into_iter()
            .map(|row| (row.key, Some(row.value)))
            .collect()
    }

    /// The ledger that a store holds.
    pub fn load(records: &Records) -> Result<Self, Error> {
        let mut ledger = Self::empty();
        for (key, value) in records.range(..vec![TableId::LEDGER_END]) {
            ledger.load_row(key, value)?;
        }
        Ok(ledger.finish_loading())
    }

    /// Takes each row after those that it refers to.
    pub(crate) fn load_row(&mut self, key: &[u8], value: &[u8]) -> Result<(), Error> {
        let newer = || ErrorCode::Incompatible.with("the ledger uses features of a newer Moorline");
        let table = self.tables().find(|table| key.starts_with(&table.id().prefix())).ok_or_else(newer)?;
        let id = table.id();
        table.load(key, value)?;
        self.index(id, key)
    }

    pub(crate) fn finish_loading(mut self) -> Self {
        self.trust.index();
        self
    }

    /// A build must not act on a ledger of a level that it lacks.
    pub(crate) fn check_level(&self, own: Level) -> Result<(), Error> {
        if self.cluster.level > own {
            let message = format!(
                "the ledger is at level {}, and this Moorline knows level {own}; upgrade it",
                self.cluster.level
            );
            return Err(ErrorCode::Incompatible.with(message));
        }
        Ok(())
    }
}
