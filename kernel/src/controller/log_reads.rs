//! Requests for logs that a host has yet to answer.

use std::collections::BTreeMap;

use crate::api::Reply;
use crate::base::{ErrorCode, Instant, NodeId};
use crate::cluster::deposed;
use crate::io::Io;
use crate::ledger::Ledger;
use crate::limits;
use crate::model::{Caller, Fence, LogChunk};
use crate::wire::ToHost;

#[derive(Debug, Default)]
pub(crate) struct LogReads(BTreeMap<u64, (Caller, NodeId, Instant)>);

impl LogReads {
    pub fn ask(&mut self, io: &mut Io, caller: Caller, host: NodeId, fence: Fence, offset: u64) {
        let id = io.entropy.u64();
        self.0.insert(id, (caller, host, io.now + limits::DIAL_DEADLINE));
        io.tell_host(host, ToHost::ReadLogs { id, fence, offset });
    }

    pub fn answer(&mut self, io: &mut Io, from: NodeId, read: u64, mut chunk: LogChunk) {
        if let Some(&(call, ..)) = self.0.get(&read).filter(|(_, host, _)| *host == from) {
            self.0.remove(&read);
            chunk.bytes.truncate(limits::LOG_CHUNK_BYTES);
            chunk.marks.take_if(|marks| marks.len() > LogChunk::MARKS);
            io.answer(call, Ok(Reply::Logs(chunk)));
        }
    }

    pub fn expire(&mut self, io: &mut Io, ledger: &Ledger) {
        let now = io.now;
        for (_, (call, host, _)) in self.0.extract_if(.., |_, (_, _, deadline)| *deadline <= now) {
            io.answer(
                call,
                Err(ErrorCode::Unreachable.with(format!("{} did not answer", ledger.nodes.name_of(host)))),
            );
        }
    }

    pub fn abandon(&mut self, io: &mut Io) {
        for (call, ..) in std::mem::take(&mut self.0).into_values() {
            io.answer(call, Err(deposed()));
        }
    }
}
