//! A disk for the simulator, and for tests.

use std::collections::BTreeMap;

use moorline_kernel::base::codec::DecodeError;

use crate::disk::{Change, DiskReply, DiskRequest, Row, within};
use crate::format::Head;

#[derive(Clone, Debug, Default)]
pub struct MemoryDisk {
    state: BTreeMap<String, Vec<u8>>,
    entries: BTreeMap<u64, Row>,
}

impl MemoryDisk {
    /// An empty log of a recovery epoch.
    pub fn new(epoch: u32) -> Self {
        let mut disk = Self::default();
        disk.write(vec![Change::epoch(epoch)]);
        disk
    }

    pub fn head(&self) -> Result<Head, DecodeError> {
        Head::read(&self.state, self.entries.values().next_back().map(|row| &row[..]), self.bytes())
    }

    pub fn entry(&self, index: u64) -> Option<&Row> {
        self.entries.get(&index)
    }

    fn bytes(&self) -> u64 {
        self.entries.values().map(|row| row.len() as u64).sum()
    }

    pub fn serve(&mut self, request: DiskRequest) -> DiskReply {
        match request {
            DiskRequest::Write(changes) => {
                self.write(changes);
                DiskReply::Written(self.bytes())
            }
            DiskRequest::Read { indexes, bytes } => {
                DiskReply::Read(within(bytes, self.entries.range(indexes).map(|(_, row)| row)))
            }
        }
    }

    pub fn write(&mut self, changes: Vec<Change>) {
        for change in changes {
            match change {
                Change::Put(key, value) => _ = self.state.insert(key.into(), value),
                Change::Append(index, row) => _ = self.entries.insert(index, row),
                Change::Remove(indexes) => self.entries.retain(|index, _| !indexes.contains(index)),
            }
        }
    }
}
