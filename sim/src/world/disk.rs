//! The store port.

use std::sync::Arc;
use std::time::Duration;

use moorline_kernel::port::{Batch, Input, Records, StoreEvent};

use super::{Event, Node, World};
use crate::coverage::Sign;
use crate::{Aim, DiskFault};

const RETRY: Duration = Duration::from_millis(500);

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
        let Some(batch) = disk.writing.clone() else { return };
        let refusal = match disk.fault {
            DiskFault::Hung => {
                self.coverage.hit(Sign::HungDisk);
                return self.retry_write(node);
            }
            DiskFault::Lying => {
                disk.cached.push(batch);
                None
            }
            DiskFault::Full => {
                self.coverage.hit(Sign::FullDisk);
                Some("no space left on device")
            }
            DiskFault::Failing if self.dice.percent(50) => {
                self.coverage.hit(Sign::FailedWrite);
                if self.dice.percent(50) {
                    disk.sync(batch);
                }
                Some("input/output error")
            }
            _ => {
                disk.sync(batch);
                None
            }
        };
        match refusal {
            Some(_) => self.retry_write(node),
            None => self.machines[node].disk.writing = None,
        }
        if !self.strike(node, Aim::AfterSync) {
            let event = refusal.map_or(StoreEvent::Durable, |why| StoreEvent::Stalled(why.into()));
            self.deliver(node, Input::Store(event));
        }
    }

    fn retry_write(&mut self, node: Node) {
        self.after(RETRY, Event::Disk { node, life: self.machines[node].life });
    }

    pub(super) fn set_disk_fault(&mut self, node: Node, fault: DiskFault) {
        let before = std::mem::replace(&mut self.machines[node].disk.fault, fault);
        if before == DiskFault::Crowded && fault != before {
            self.send(Duration::ZERO, node, Input::Store(StoreEvent::Room(u64::MAX)));
        }
        self.report_crowding(node);
        if before != fault {
            self.log_changed();
        }
    }

    pub(super) fn report_crowding(&mut self, node: Node) {
        if self.machines[node].disk.fault == DiskFault::Crowded {
            self.coverage.hit(Sign::CrowdedDisk);
            self.send(Duration::ZERO, node, Input::Store(StoreEvent::Room(0)));
        }
    }

    /// An orderly exit waits for the write in progress.
    pub fn drain_disk(&mut self, node: Node) {
        let disk = &mut self.machines[node].disk;
        if let Some(batch) = disk
            .writing
            .take()
            .filter(|_| matches!(disk.fault, DiskFault::None | DiskFault::Slow | DiskFault::Crowded))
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
