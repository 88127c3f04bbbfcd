//! The store port.

use std::sync::Arc;

use moorline_kernel::port::{Batch, Input, Records, StoreEvent};

use super::{Event, Node, World};
use crate::coverage::Sign;
use crate::{Aim, DiskFault};

#[derive(Default)]
pub(crate) struct Disk {
    /// What would survive a crash.
    pub records: Records,
    pub fault: DiskFault,
    writing: Option<Batch>,
    /// What a lying disk has called durable.
    cached: Vec<Batch>,
}

impl Disk {
    pub(super) fn sync(&mut self, batch: Batch) {
        for Batch { clear_below, changes } in self.cached.drain(..).chain([batch]) {
            if clear_below > 0 {
                self.records = self.records.split_off(&vec![clear_below]);
            }
            for (key, value) in Arc::unwrap_or_clone(changes) {
                match value {
                    Some(value) => self.records.insert(key, value),
                    None => self.records.remove(&key),
                };
            }
        }
    }

    /// Whether it has told its node that it holds this key.
    pub fn claims(&self, key: &[u8]) -> bool {
        self.records.contains_key(key) || self.cached.iter().any(|batch| batch.changes.contains_key(key))
    }
}

impl World {
    pub(super) fn begin_write(&mut self, node: Node, batch: Batch) {
        for (key, value) in batch.changes.iter() {
            self.trace.update(key).update(value.as_deref().unwrap_or_default());
        }
        let machine = &mut self.machines[node];
        assert!(
            machine.disk.writing.replace(batch).is_none(),
            "a second batch was sent before the first was answered"
        );
        let (life, slow) = (machine.life, machine.disk.fault == DiskFault::Slow);
        let delay = if slow { self.dice.millis(50..=2000) } else { self.dice.micros(200..=3000) };
        if slow {
            self.coverage.hit(Sign::SlowWrite);
        }
        self.after(delay, Event::Disk { node, life });
    }

    pub(super) fn finish_write(&mut self, node: Node) {
        if self.strike(node, Aim::BeforeSync) {
            return;
        }
        let disk = &mut self.machines[node].disk;
        let Some(batch) = disk.writing.take() else { return };
        let mut event = StoreEvent::Durable;
        match disk.fault {
            DiskFault::Lying => disk.cached.push(batch),
            DiskFault::Full => {
                self.coverage.hit(Sign::FullDisk);
                event = StoreEvent::Failed("no space left on device".into());
            }
            DiskFault::Failing if self.dice.percent(50) => {
                self.coverage.hit(Sign::FailedWrite);
                event = StoreEvent::Failed("input/output error".into());
                if self.dice.percent(50) {
                    disk.sync(batch);
                }
            }
            _ => disk.sync(batch),
        }
        if !self.strike(node, Aim::AfterSync) {
            self.deliver(node, Input::Store(event));
        }
    }

    /// An orderly exit waits for the write in progress.
    pub fn drain_disk(&mut self, node: Node) {
        let disk = &mut self.machines[node].disk;
        if let Some(batch) =
            disk.writing.take().filter(|_| matches!(disk.fault, DiskFault::None | DiskFault::Slow))
        {
            disk.sync(batch);
        }
    }

    pub(super) fn lose_unsynced(&mut self, node: Node) {
        let disk = &mut self.machines[node].disk;
        disk.cached.clear();
        if disk.writing.take().is_some() {
            self.coverage.hit(Sign::UnsyncedLost);
        }
    }
}
