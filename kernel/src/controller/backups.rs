//! Backups in the making. The caller asks for one page at a time, so that a large ledger holds up nothing.

use std::collections::BTreeMap;
use std::time::Duration;

use super::Controller;
use crate::api::Reply;
use crate::backup::Writer;
use crate::base::{Error, ErrorCode, Instant, NodeId};
use crate::io::Io;
use crate::limits;

/// How long the caller may take to ask for the next page.
const IDLE: Duration = Duration::from_secs(20);

pub(super) type Backups = BTreeMap<u64, (Writer, Instant)>;

impl Controller {
    pub(super) fn begin_backup(&mut self, io: &mut Io, recovery_key: NodeId) -> Result<Reply, Error> {
        if self.backups.len() >= limits::BACKUPS {
            return Err(ErrorCode::Busy.with(format!("{} backups are being made already", limits::BACKUPS)));
        }
        let id = io.entropy.u64();
        let writer =
            Writer::new(&mut self.ledger, id, &self.identity, recovery_key, io.wall_ms, io.entropy.bytes());
        self.backups.insert(id, (writer, io.now));
        self.continue_backup(io, id)
    }

    pub(super) fn continue_backup(&mut self, io: &Io, id: u64) -> Result<Reply, Error> {
        let gone = || ErrorCode::Timeout.with("the backup was interrupted; make it again");
        let (mut writer, _) = self.backups.remove(&id).ok_or_else(gone)?;
        let (bytes, last) = writer.write(&mut self.ledger, &self.identity, self.config.page_bytes);
        if !last {
            self.backups.insert(id, (writer, io.now + IDLE));
        }
        Ok(Reply::Backup { bytes, more: (!last).then_some(id) })
    }

    pub(super) fn expire_backups(&mut self, now: Instant) {
        for (_, (writer, _)) in self.backups.extract_if(.., |_, (_, until)| *until <= now) {
            writer.abandon(&mut self.ledger);
        }
    }
}
