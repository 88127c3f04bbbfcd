//! Which machines have been left in peace, for the invariants that promise more to those.

use std::collections::BTreeMap;
use std::time::Duration;

use crate::base::Node;
use crate::base::coverage::Sign;
use crate::base::findings::Findings;
use crate::ports::scene::Scene;
use crate::scenario::{DiskFault, RuntimeFault};

/// How long a fault's effects can last: a connection's silence, then a dial's backoff and its deadline.
pub(crate) const AFTERMATH: Duration = Duration::from_secs(30);

const FOUNDING: Duration = Duration::from_secs(2);

/// When each machine, the network or the log, and the leadership were last disturbed.
#[derive(Default)]
pub(crate) struct Calm {
    machines_troubled_at: BTreeMap<Node, Duration>,
    network_troubled_at: Duration,
    leader_troubled_at: Duration,
    disturbances: u64,
}

impl Calm {
    pub fn trouble(&mut self, scene: &Scene, findings: &mut Findings, node: Node) {
        self.machines_troubled_at.insert(node, scene.now);
        self.disturb();
        if scene.log.leader() == Some(node) {
            self.trouble_leader(scene, findings);
        }
    }

    pub fn trouble_network(&mut self, now: Duration) {
        self.network_troubled_at = now;
        self.disturb();
    }

    pub fn trouble_leader(&mut self, scene: &Scene, findings: &mut Findings) {
        if self.is_past(self.leader_troubled_at, scene.now) && self.is_network_calm(scene, scene.now) {
            findings.hit(Sign::CalmLeaderLoss);
        }
        self.trouble_leader_until(scene.now);
        self.disturb();
    }

    /// A deposed leader is trouble for as long as it takes itself for the leader.
    pub fn trouble_leader_until(&mut self, at: Duration) {
        self.leader_troubled_at = self.leader_troubled_at.max(at);
    }

    /// A leader has been elected after another. The founders all stand at once, so that may happen as they begin.
    pub fn check_election(&mut self, scene: &Scene, findings: &mut Findings, node: Node) {
        if scene.now > FOUNDING && self.is_all_calm(scene) {
            findings.violate("calm-leaders-stay", Some(node), "it was elected, and nothing was wrong".into());
        }
        self.disturb();
    }

    /// Counts something that a rollout under way cannot be held to answer for.
    pub fn disturb(&mut self) {
        self.disturbances += 1;
    }

    pub fn troubled_at(&self, node: Node) -> Duration {
        self.machines_troubled_at.get(&node).copied().unwrap_or_default()
    }

    pub fn disturbances(&self) -> u64 {
        self.disturbances
    }

    /// Whether the effects of some trouble are over by `at`.
    /// Nothing counts as trouble at time zero, when every machine boots.
    fn is_past(&self, troubled_at: Duration, at: Duration) -> bool {
        troubled_at.is_zero() || troubled_at + AFTERMATH <= at
    }

    pub fn is_network_calm(&self, scene: &Scene, at: Duration) -> bool {
        scene.network.is_perfect() && scene.log.is_reliable() && self.is_past(self.network_troubled_at, at)
    }

    pub fn is_leader_calm(&self, at: Duration) -> bool {
        self.is_past(self.leader_troubled_at, at)
    }

    pub fn is_calm(&self, scene: &Scene, node: Node, at: Duration) -> bool {
        let machine = &scene.machines[node];
        machine.is_awake()
            && !machine.is_about_to_stop()
            && (machine.disk.fault(), machine.runtime.fault()) == (DiskFault::None, RuntimeFault::None)
            && scene.is_at_home(node)
            && self.is_past(self.troubled_at(node), at)
    }

    pub fn is_all_calm(&self, scene: &Scene) -> bool {
        self.is_network_calm(scene, scene.now)
            && self.is_leader_calm(scene.now)
            && (0..scene.machines.len()).all(|node| {
                if scene.is_spare(node) {
                    scene.twin().is_none()
                } else {
                    self.is_calm(scene, node, scene.now)
                }
            })
    }
}
