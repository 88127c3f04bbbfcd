//! How a host hears what it should run: its whole desired set, then deltas, and the whole set again
//! whenever its heartbeats show that it has missed something.

use std::collections::BTreeSet;
use std::time::Duration;

use super::leader::Leader;
use crate::base::Instant;
use crate::io::Io;
use crate::ledger::{Ledger, Phase};
use crate::model::{Fence, Version};
use crate::wire::{Desired, ToHost};

/// How long a message may be on its way before it counts as lost. Each repeat doubles this, so a
/// large set on a slow link is not sent faster than it can arrive.
const PATIENCE: Duration = Duration::from_millis(250);
const DOUBLINGS: u32 = 5;

#[derive(Debug, Default)]
pub(super) struct Delivery {
    /// What the host will have once all that was sent arrives. Without it, everything is sent.
    sent: Option<Version>,
    /// The oldest version that the host has not acknowledged, and when that was sent.
    awaited: Option<(Version, Instant)>,
    repeats: u32,
    changed: BTreeSet<Fence>,
}

impl Delivery {
    pub fn changed(&mut self, fence: Fence) {
        self.changed.insert(fence);
    }

    pub fn needs_resend(&mut self, now: Instant, received: Version) -> bool {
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
            let live = self.fleet.contacts.get_mut(&host).and_then(|contact| contact.live.as_mut());
            let Some(live) = live.filter(|_| ledger.nodes.get(&host).is_some_and(|row| !row.unsurveyed))
            else {
                continue;
            };
            let delivery = &mut live.delivery;
            let changed = std::mem::take(&mut delivery.changed);
            if !io.can_reach(host) {
                *delivery = Delivery::default();
                continue;
            }
            let fences: Vec<Fence> = match delivery.sent {
                Some(_) if changed.is_empty() => continue,
                Some(_) => changed.into_iter().collect(),
                None => ledger.instances_on(host).map(|(fence, _)| fence).collect(),
            };
            let version = ledger.cluster.version;
            let base = delivery.sent.replace(version);
            delivery.awaited.get_or_insert((version, io.now));
            let mut desired = Desired {
                host,
                session: live.session,
                base,
                version,
                run: vec![],
                keep: vec![],
                forget: vec![],
            };
            for fence in fences {
                match ledger.instances.get(&fence) {
                    Some(row) if row.phase == Phase::Active => {
                        desired.run.push(ledger.assignment(fence, row))
                    }
                    Some(_) => desired.keep.push(fence),
                    None => desired.forget.push(fence),
                }
            }
            io.tell_host(host, ToHost::Desired(self.identity.sign(ledger.cluster.id, &desired)));
        }
    }
}
