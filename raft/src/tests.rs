use std::time::Duration;

use openraft::testing::log::{StoreBuilder, Suite};
use openraft::{AsyncRuntime, StorageError};

use crate::disk::DiskReply;
use crate::executor::Executor;
use crate::machine::Machine;
use crate::memory::MemoryDisk;
use crate::output::{Output, Outputs};
use crate::storage::Storage;
use crate::types::{Types, Voter};

impl From<u64> for Voter {
    fn from(number: u64) -> Self {
        let mut key = [0; 32];
        key[24..].copy_from_slice(&number.to_be_bytes());
        Self(key)
    }
}

/// Makes logs that keep this many bytes of durable entries in memory.
struct Fresh(usize);

impl StoreBuilder<Types, Storage, Machine> for Fresh {
    async fn build(&self) -> Result<((), Storage, Machine), StorageError<Types>> {
        let mut disk = MemoryDisk::new(0);
        let outputs = Outputs::default();
        let storage = Storage::new(disk.head().unwrap(), outputs.clone());
        let machine = Machine::new(storage.clone(), outputs.clone(), u64::MAX);
        let (served, cache_bytes) = (storage.clone(), self.0);
        let _serving = Executor::spawn(async move {
            loop {
                served.begin_write();
                while let Some(output) = outputs.pop() {
                    let Output::Disk(request) = output else { continue };
                    match disk.serve(request) {
                        DiskReply::Written(bytes) => {
                            served.on_written(bytes);
                            served.trim(u64::MAX, cache_bytes);
                        }
                        DiskReply::Read(rows) => served.on_read(rows),
                        other => panic!("{other:?}"),
                    }
                }
                Executor::sleep(Duration::from_millis(1)).await;
            }
        });
        Ok(((), storage, machine))
    }
}

#[test]
fn openrafts_storage_suite_passes_with_entries_in_memory_and_on_the_disk() {
    for cache_bytes in [0, 100, usize::MAX] {
        Executor::seeded(0).block_on(Suite::test_all(Fresh(cache_bytes))).unwrap();
    }
}
