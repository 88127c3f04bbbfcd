//! The store port.

use std::sync::Arc;
use std::time::Duration;

use moorline_kernel::port::{Batch, Input, Records, StoreEvent};

use crate::base::context::{Context, Host};
use crate::base::coverage::Sign;
use crate::base::event::Event;
use crate::scenario::DiskFault;

const RETRY: Duration = Duration::from_millis(500);

#[derive(Default)]
pub(crate) struct Disk {
    /// What would survive a crash.
    records: Records,
    fault: DiskFault,
    writing: Option<Batch>,
    /// What a lying disk has called durable.
    cached: Vec<Batch>,
}

impl Disk {
    pub fn records(&self) -> &Records {
        &self.records
    }

    pub fn replace_records(&mut self, records: Records) {
        self.records = records;
    }

    pub fn fault(&self) -> DiskFault {
        self.fault
    }

    pub fn sync(&mut self, batch: Batch) {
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

    pub fn begin_write(&mut self, cx: &mut Context, host: Host, batch: Batch) {
        for (key, value) in batch.changes.iter() {
            cx.trace.update(key).update(value.as_deref().unwrap_or_default());
        }
        assert!(
            self.writing.replace(batch).is_none(),
            "a second batch was sent before the first was answered"
        );
        if self.fault == DiskFault::Slow {
            cx.hit(Sign::SlowWrite);
        }
        let delay = self.fault.write_time(&mut cx.dice);
        cx.after(delay, Event::Disk { node: host.node, life: host.life });
    }

    /// Tries to make the write in progress durable. Returns what the node is to be told, if anything.
    pub fn finish_write(&mut self, cx: &mut Context, host: Host) -> Option<StoreEvent> {
        let batch = self.writing.clone()?;
        let retry = Event::Disk { node: host.node, life: host.life };
        let refusal = match self.fault {
            DiskFault::Hung => {
                cx.hit(Sign::HungDisk);
                cx.after(RETRY, retry);
                return None;
            }
            DiskFault::Lying => {
                self.cached.push(batch);
                None
            }
            DiskFault::Full => {
                cx.hit(Sign::FullDisk);
                Some("no space left on device")
            }
            DiskFault::Failing if cx.dice.percent(50) => {
                cx.hit(Sign::FailedWrite);
                if cx.dice.percent(50) {
                    self.sync(batch);
                }
                Some("input/output error")
            }
            _ => {
                self.sync(batch);
                None
            }
        };
        match refusal {
            Some(why) => {
                cx.after(RETRY, retry);
                Some(StoreEvent::Stalled(why.into()))
            }
            None => {
                self.writing = None;
                Some(StoreEvent::Durable)
            }
        }
    }

    pub fn set_fault(&mut self, cx: &mut Context, host: Host, fault: DiskFault) {
        let before = std::mem::replace(&mut self.fault, fault);
        if before == DiskFault::Crowded && fault != before {
            cx.send(Duration::ZERO, host, Input::Store(StoreEvent::Room(u64::MAX)));
        }
        self.report_crowding(cx, host);
    }

    pub fn report_crowding(&self, cx: &mut Context, host: Host) {
        if self.fault == DiskFault::Crowded {
            cx.hit(Sign::CrowdedDisk);
            cx.send(Duration::ZERO, host, Input::Store(StoreEvent::Room(0)));
        }
    }

    /// An orderly exit waits for the write in progress.
    pub fn drain(&mut self) {
        if let Some(batch) = self.writing.take()
            && matches!(
                self.fault,
                DiskFault::None | DiskFault::Slow | DiskFault::Crawling | DiskFault::Crowded
            )
        {
            self.sync(batch);
        }
    }

    pub fn lose_unsynced(&mut self, cx: &mut Context) {
        self.cached.clear();
        if self.writing.take().is_some() {
            cx.hit(Sign::UnsyncedLost);
        }
    }
}
