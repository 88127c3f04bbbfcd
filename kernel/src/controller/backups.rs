//! Backups in the making. The caller asks for one page at a time, so that a large ledger holds up nothing.

use std::collections::BTreeMap;
use std::time::Duration;

use crate::api::{BackupPage, Reply};
use crate::base::{Error, ErrorCode, Instant};
use crate::io::Io;
use crate::ledger::{Ledger, Snapshot};
use crate::limits;

/// How long the caller may take to ask again.
const IDLE: Duration = Duration::from_secs(20);

pub(crate) struct Backups {
    page_bytes: usize,
    /// Each with when it is given up.
    open: BTreeMap<u64, (Snapshot, Instant)>,
    blobs_kept_until: Instant,
}

impl Backups {
    pub fn new(page_bytes: usize) -> Self {
        Self { page_bytes, open: BTreeMap::new(), blobs_kept_until: Instant::default() }
    }

    pub fn begin(&mut self, io: &mut Io, ledger: &mut Ledger) -> Result<Reply, Error> {
        if self.open.len() >= limits::BACKUPS {
            return Err(ErrorCode::Busy.with(format!("{} backups are being made already", limits::BACKUPS)));
        }
        let opening = Some((ledger.summary(io.wall_ms), Vec::from_iter(ledger.needed_blobs())));
        let snapshot = ledger.open_snapshot(io.entropy.u64());
        Ok(Reply::Backup(Box::new(BackupPage { opening, ..self.page(io.now, ledger, snapshot) })))
    }

    pub fn next_page(&mut self, now: Instant, ledger: &mut Ledger, id: u64) -> Result<Reply, Error> {
        let gone = || ErrorCode::Timeout.with("the backup was interrupted; make it again");
        let (snapshot, _) = self.open.remove(&id).ok_or_else(gone)?;
        Ok(Reply::Backup(Box::new(self.page(now, ledger, snapshot))))
    }

    fn page(&mut self, now: Instant, ledger: &mut Ledger, mut snapshot: Snapshot) -> BackupPage {
        self.keep_blobs(now);
        let page = ledger.read_snapshot(&mut snapshot, self.page_bytes);
        let more = (!page.last).then_some(snapshot.id);
        self.open.extend(more.map(|id| (id, (snapshot, now + IDLE))));
        BackupPage { opening: None, rows: page.rows, more }
    }

    pub fn keep_blobs(&mut self, now: Instant) {
        self.blobs_kept_until = now + IDLE;
    }

    pub fn needs_blobs(&self, now: Instant) -> bool {
        now < self.blobs_kept_until
    }

    pub fn expire(&mut self, now: Instant, ledger: &mut Ledger) {
        for (_, (snapshot, _)) in self.open.extract_if(.., |_, (_, until)| *until <= now) {
            ledger.close_snapshot(snapshot);
        }
    }
}
