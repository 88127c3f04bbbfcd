//! A log's disk. It has the faults of its machine's.

use std::collections::VecDeque;
use std::time::Duration;

use moorline_raft::{Change, Content, DiskReply, DiskRequest, MemoryDisk};

use crate::base::context::{Context, Host};
use crate::base::coverage::Sign;
use crate::base::event::{Event, LogStep};
use crate::scenario::{Aim, DiskFault};

const RETRY: Duration = Duration::from_millis(500);

pub(crate) struct LogDisk {
    /// What it has called durable.
    pub durable: MemoryDisk,
    /// What would really survive a crash, if it lies.
    truth: Option<MemoryDisk>,
    /// The first is being served.
    requests: VecDeque<DiskRequest>,
}

impl LogDisk {
    pub fn new(epoch: u32) -> Self {
        Self { durable: MemoryDisk::new(epoch), truth: None, requests: VecDeque::new() }
    }

    pub fn submit(&mut self, cx: &mut Context, host: Host, fault: DiskFault, request: DiskRequest) {
        self.requests.push_back(request);
        if self.requests.len() == 1 {
            self.begin(cx, host, fault);
        }
    }

    fn begin(&self, cx: &mut Context, host: Host, fault: DiskFault) {
        let delay = match self.requests.front() {
            None => return,
            Some(DiskRequest::Read { .. }) => {
                cx.hit(Sign::LogRead);
                cx.dice.micros(20..=500)
            }
            Some(DiskRequest::Write(_)) => fault.write_time(&mut cx.dice),
        };
        cx.after(delay, Event::Log(LogStep::Disk { node: host.node, life: host.life }));
    }

    /// Tries to finish the first request. Returns what the log is to be told, if anything.
    pub fn finish(&mut self, cx: &mut Context, host: Host, fault: DiskFault) -> Option<DiskReply> {
        let writes = matches!(self.requests.front()?, DiskRequest::Write(_));
        let is_refused =
            writes && (fault == DiskFault::Full || (fault == DiskFault::Failing && cx.dice.percent(50)));
        if is_refused || fault == DiskFault::Hung {
            cx.after(RETRY, Event::Log(LogStep::Disk { node: host.node, life: host.life }));
            return is_refused.then(|| DiskReply::Refused("the disk is full, or failing".into()));
        }
        if fault != DiskFault::Lying {
            self.truth = None;
        } else if self.truth.is_none() {
            self.truth = Some(self.durable.clone());
        }
        let request = self.requests.pop_front()?;
        let appended = last_appended(&request);
        let reply = self.durable.serve(request);
        if let Some(index) = appended.filter(|index| self.durable.entry(index + 1).is_some()) {
            let message = format!("entry {index} was replaced, and those after it were left on the disk");
            cx.findings.violate("conflicts-are-cut-off", Some(host.node), message);
        }
        self.begin(cx, host, fault);
        Some(reply)
    }

    /// Whether a crash with this aim could strike in the write in progress.
    pub fn is_exposed_to(&self, aim: Aim) -> bool {
        let Some(DiskRequest::Write(changes)) = self.requests.front() else { return false };
        let changes_members = |change: &Change| matches!(change, Change::Append(_, row) if matches!(Content::read(row), Ok((1.., Content::Members))));
        match aim {
            Aim::BeforeSync | Aim::AfterSync => true,
            Aim::InSnapshot => changes.iter().any(Change::is_snapshot),
            Aim::InMemberChange => changes.iter().any(changes_members),
            Aim::Now | Aim::BeforeSend => false,
        }
    }

    /// The process has ended. The write in progress `lands`, or is lost whole.
    pub fn interrupt(&mut self, cx: &mut Context, lands: bool) {
        if let Some(DiskRequest::Write(changes)) = std::mem::take(&mut self.requests).pop_front() {
            if lands {
                self.durable.write(changes);
            } else {
                cx.hit(Sign::LogWriteLost);
            }
        }
        if let Some(truth) = self.truth.take() {
            self.durable = truth;
        }
    }
}

fn last_appended(request: &DiskRequest) -> Option<u64> {
    let DiskRequest::Write(changes) = request else { return None };
    changes
        .iter()
        .rev()
        .find_map(|change| if let Change::Append(index, _) = change { Some(*index) } else { None })
}
