//! Backups in the making. The caller asks for one page at a time, so that a large ledger holds up nothing.

use std::collections::BTreeMap;
use std::time::Duration;

use crate::api::Reply;
use crate::backup::Writer;
use crate::base::{Error, ErrorCode, Identity, Instant, NodeId};
use crate::io::Io;
use crate::ledger::Ledger;
use crate::limits;

/// How long the caller may take to ask for the next page.
const IDLE: Duration = Duration::from_secs(20);

pub(crate) struct Backups {
    page_bytes: usize,
    /// Each with when it is given up.
    open: BTreeMap<u64, (Writer, Instant)>,
}

impl Backups {
    pub fn new(page_bytes: usize) -> Self {
        Self { page_bytes, open: BTreeMap::new() }
    }

    pub fn begin(
        &mut self,
        io: &mut Io,
        ledger: &mut Ledger,
        identity: &Identity,
        recovery_key: NodeId,
    ) -> Result<Reply, Error> {
        if self.open.len() >= limits::BACKUPS {
            return Err(ErrorCode::Busy.with(format!("{} backups are being made already", limits::BACKUPS)));
        }
        let id = io.entropy.u64();
        let writer = Writer::new(ledger, id, identity, recovery_key, io.wall_ms, io.entropy.bytes());
        self.open.insert(id, (writer, io.now));
        self.next_page(io, ledger, identity, id)
    }

    pub fn next_page(
        &mut self,
        io: &Io,
        ledger: &mut Ledger,
        identity: &Identity,
        id: u64,
    ) -> Result<Reply, Error> {
        let gone = || ErrorCode::Timeout.with("the backup was interrupted; make it again");
        let (mut writer, _) = self.open.remove(&id).ok_or_else(gone)?;
        let (bytes, last) = writer.write(ledger, identity, self.page_bytes);
        if !last {
            self.open.insert(id, (writer, io.now + IDLE));
        }
        Ok(Reply::Backup { bytes, more: (!last).then_some(id) })
    }

    pub fn expire(&mut self, now: Instant, ledger: &mut Ledger) {
        for (_, (writer, _)) in self.open.extract_if(.., |_, (_, until)| *until <= now) {
            writer.abandon(ledger);
        }
    }
}
