//! How a host hears what it should run: its whole desired set, then deltas, and the whole set again
//! whenever its heartbeats show that it has missed something.

use std::collections::BTreeSet;
use std::time::Duration;

use super::leader::Leader;
use crate::base::Instant;
use crate::io::Io;
use crate::ledger::Ledger;
use crate::model::Fence;
use crate::wire::{Desired, ToHost};

/// How long a message may be on its way before it counts as lost. Each repeat doubles this, so a
/// large set on a slow link is not sent faster than it can arrive.
const PATIENCE: Duration = Duration::from_millis(250);
const DOUBLINGS: u32 = 5;

/// One host's progress through a state that has versions `V`, and parts `K` that change.
#[derive(Debug)]
pub(super) struct Delivery<V, K> {
    /// What the host will have once all that was sent arrives. Without it, everything is sent.
    sent: Option<V>,
    /// The oldest version that the host has not acknowledged, and when that was sent.
    awaited: Option<(V, Instant)>,
    repeats: u32,
    changed: BTreeSet<K>,
    /// Something has changed that every message holds.
    touched: bool,
}

impl<V: Copy + Ord, K: Ord> Delivery<V, K> {
    pub fn new() -> Self {
        Self { sent: None, awaited: None, repeats: 0, changed: BTreeSet::new(), touched: false }
    }

    pub fn changed(&mut self, part: K) {
        self.changed.insert(part);
    }

    /// Whether the host has acknowledged all that there is.
    pub fn is_settled(&self) -> bool {
        self.sent.is_some() && self.awaited.is_none() && self.changed.is_empty()
    }

    pub fn touch(&mut self) {
        self.touched = true;
    }

    /// Has the next message be everything.
    pub fn restart(&mut self) {
        self.sent = None;
    }

    /// Counts `version` as sent, if there is anything to send. Returns the version that the message is a
    /// delta to, and the parts in it. Without such a version, it must hold everything.
    pub fn next(&mut self, now: Instant, reachable: bool, version: V) -> Option<(Option<V>, BTreeSet<K>)> {
        if !reachable {
            *self = Self::new();
            return None;
        }
        if !std::mem::take(&mut self.touched) && self.sent.is_some() && self.changed.is_empty() {
            return None;
        }
        self.awaited.get_or_insert((version, now));
        Some((self.sent.replace(version), std::mem::take(&mut self.changed)))
    }

    pub fn needs_resend(&mut self, now: Instant, received: V) -> bool {
        match self.awaited {
            Some((version, _)) if received >= version => {
                self.awaited = self.sent.filter(|sent| received < *sent).map(|sent| (sent, now));
                self.repeats = 0;
            }
            Some((_, at)) if now >= at + PATIENCE * (1 << self.repeats.min(DOUBLINGS)) => {
                (self.sent, self.awaited, self.repeats) = (None, None, self.repeats + 1);
            }
            _ => {}
        }
        self.sent.is_none()
    }
}

impl Leader {
    pub fn deliver(&mut self, io: &mut Io, ledger: &Ledger) {
        while let Some(host) = self.fleet.undelivered.pop_first() {
            let live = self.fleet.live(host);
            let Some(live) = live.filter(|_| ledger.nodes.get(&host).is_some_and(|row| !row.unsurveyed))
            else {
                continue;
            };
            let version = ledger.cluster.version;
            let Some((base, changed)) = live.delivery.next(io.now, io.can_reach(host), version) else {
                continue;
            };
            let fences: Vec<Fence> = match base {
                Some(_) => changed.into_iter().collect(),
                None => {
                    let claims = ledger.claims_on(host).map(|(fence, _)| fence);
                    ledger.instances_on(host).map(|(fence, _)| fence).chain(claims).collect()
                }
            };
            let mut desired = Desired {
                host,
                session: live.session,
                base,
                version,
                run: vec![],
                keep: vec![],
                forget: vec![],
                owed: ledger.retirements.get(&host).map(|record| record.owed.clone()),
                volumes: ledger.volumes_on(host).map(|(name, row)| row.duty(name, host)).collect(),
            };
            for fence in fences {
                match ledger.held_by(host, fence) {
                    Some(assignment) => desired.run.push(assignment),
                    None if ledger.instances.contains_key(&fence) || ledger.claims.contains_key(&fence) => {
                        desired.keep.push(fence)
                    }
                    None => desired.forget.push(fence),
                }
            }
            io.tell_host(host, ToHost::Desired(self.identity.sign(ledger.cluster.id, &desired)));
        }
    }
}
