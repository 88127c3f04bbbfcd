//! The leader's own record of each instance that has not ended, and of the leases that it has granted.
//!
//! [`cluster::quorum`](crate::cluster) has the argument for their safety.

use std::collections::BTreeMap;
use std::time::Duration;

use crate::base::{Instant, NodeId};
use crate::cluster::outwait;
use crate::features::workloads::Phase;
use crate::ledger::Ledger;
use crate::model::{Fence, Version};

#[derive(Debug, Default)]
pub(crate) struct Leases(BTreeMap<Fence, Watch>);

/// The leader's own record of an instance that has not ended.
#[derive(Clone, Copy, Debug)]
pub(crate) struct Watch {
    /// When it entered its phase or, if that was in an earlier leadership, when this one began.
    pub since: Instant,
    /// A version of the ledger that has it.
    pub placed_by: Version,
    /// No lease that the host holds was counted from later than this.
    pub leased_at: Instant,
    /// The leader has decided that its lease is over, and must never renew it.
    pub revoked: bool,
}

impl Leases {
    pub fn on_instance(&mut self, now: Instant, ledger: &Ledger, fence: Fence) {
        if ledger.instances.get(&fence).is_some_and(|row| !row.is_ended()) {
            let watch =
                Watch { since: now, placed_by: ledger.cluster.version, leased_at: now, revoked: false };
            self.0.entry(fence).or_insert(watch).since = now;
        } else {
            self.0.remove(&fence);
        }
    }

    pub fn watch(&self, fence: Fence) -> Watch {
        self.0[&fence]
    }

    /// Renews the leases of the host's active instances and of its shards that are finishing their calls, and returns those. A quorum has confirmed this leader.
    pub fn renew(&mut self, now: Instant, ledger: &Ledger, host: NodeId) -> Vec<Fence> {
        let mut fences = Vec::new();
        for (fence, row) in ledger.instances.on(host) {
            if row.lease.is_some()
                && let Some(watch) = self.0.get_mut(&fence).filter(|watch| !watch.revoked)
                && (row.phase == Phase::Active
                    || ledger.leased_grace(row).is_some_and(|grace| now < watch.since + grace))
            {
                watch.leased_at = now;
                fences.push(fence);
            }
        }
        fences
    }

    /// It is never renewed again.
    pub fn revoke(&mut self, fence: Fence) {
        self.0.get_mut(&fence).expect("it is watched").revoked = true;
    }

    pub fn len(&self) -> usize {
        self.0.len()
    }
}

impl Watch {
    /// When the instance has certainly stopped. That covers the grants of earlier leaders, since no watch is older than
    /// this leadership, and any pause of this one, during which it granted nothing.
    pub fn lease_over_at(&self, lease: Duration) -> Instant {
        self.leased_at + outwait(lease)
    }
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::base::codec::Kind;
    use crate::base::{Identity, Name};
    use crate::features::workloads::InstanceRow;
    use crate::format::{TableId, numbered};

    /// Its end may commit at any moment, and its successor would then start beside it.
    #[test]
    fn a_revoked_lease_is_not_renewed_though_its_instance_is_still_active() {
        let host = Identity::from_secret(&[1; 32]).id();
        let fence = Fence::new(1);
        let mut row = InstanceRow::new(Name::lossy("db"), 0, 1, host, Vec::new());
        row.lease = Some(Duration::from_secs(5));
        let mut ledger = Ledger::empty();
        let [table] = ledger.instances.tables();
        table.load(&TableId::Instances.key(&fence), &numbered::encode(Kind::Row, &row)).unwrap();
        ledger.instances.index(fence);
        let mut leases = Leases::default();
        leases.on_instance(Instant::default(), &ledger, fence);

        let renewed_at = Instant::from_micros(1);
        assert_eq!(leases.renew(renewed_at, &ledger, host), [fence]);
        leases.revoke(fence);
        assert_eq!(leases.renew(Instant::from_micros(2), &ledger, host), []);
        assert_eq!(leases.watch(fence).leased_at, renewed_at);
    }
}
