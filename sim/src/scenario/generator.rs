//! A scenario that is being generated, with what the features' generators share.

use std::collections::BTreeSet;
use std::time::Duration;

use crate::base::dice::Dice;
use crate::scenario::{Action, Deployment, Scenario, Setup};

pub(crate) struct Generator {
    pub dice: Dice,
    pub setup: Setup,
    /// Every machine but the stranger, controllers first.
    pub nodes: Vec<String>,
    /// Those of them that are not controllers.
    pub hosts: Vec<String>,
    pub deployed: Vec<Deployment>,
    /// Its workloads compete for room, and have rules about each other.
    pub crowded: bool,
    /// They have canaries and jobs before their updates, and start after each other.
    pub gated: bool,
    scenario: Scenario,
    now_ms: u64,
}

impl Generator {
    pub fn new(mut setup: Setup) -> Self {
        let mut dice = Dice::new(setup.seed, 2);
        let nodes: Vec<_> = setup.names().into_iter().filter(|name| name != "x0").collect();
        let hosts = nodes[setup.controllers..].to_vec();
        for host in hosts.iter().filter(|_| !setup.members) {
            match dice.range(0..=4) {
                0 => setup.dial_out.push(host.clone()),
                1 => setup.dial_only.push(host.clone()),
                _ => {}
            }
        }
        let crowded = dice.percent(40);
        let gated = dice.percent(25);
        let scenario = Scenario::new(setup.clone());
        Self { dice, setup, nodes, hosts, deployed: Vec::new(), crowded, gated, scenario, now_ms: 700 }
    }

    pub fn now_ms(&self) -> u64 {
        self.now_ms
    }

    /// Lets up to `longest_ms` pass.
    pub fn wait(&mut self, longest_ms: u64) {
        self.now_ms += self.dice.range(0..=longest_ms);
    }

    pub fn pass(&mut self, ms: u64) {
        self.now_ms += ms;
    }

    pub fn add(&mut self, after_ms: u64, action: Action) {
        self.scenario.push(Duration::from_millis(self.now_ms + after_ms), action);
    }

    /// Adds an action at a time since the start.
    pub fn add_at(&mut self, ms: u64, action: Action) {
        self.scenario.push(Duration::from_millis(ms), action);
    }

    /// Adds a fault now, and its end a while later.
    pub fn spell(&mut self, begin: Action, end: Action) {
        let length = self.length();
        self.add(0, begin);
        self.add(length, end);
    }

    /// Lengths on both sides of the heartbeat, the failure timeout and the leases.
    pub fn length(&mut self) -> u64 {
        let longest = *self.dice.pick(&[300, 3000, 8000, 25_000, 60_000]);
        self.dice.range(1..=longest)
    }

    pub fn node(&mut self) -> String {
        self.dice.pick(&self.nodes).clone()
    }

    pub fn host(&mut self) -> Option<String> {
        (!self.hosts.is_empty()).then(|| self.dice.pick(&self.hosts).clone())
    }

    /// Of the workloads that have been applied so far.
    pub fn applied_names(&self) -> BTreeSet<String> {
        let names = self.scenario.steps.iter().filter_map(|(_, action)| match action {
            Action::Apply(deployment) => Some(deployment.name.clone()),
            _ => None,
        });
        names.collect()
    }

    /// Drops the actions that are still to come.
    pub fn end(&mut self) {
        let end = Duration::from_millis(self.now_ms);
        self.scenario.steps.retain(|(time, _)| *time <= end);
    }

    /// Mends the cluster.
    pub fn settle(&mut self) {
        // Only as much is healed as liveness needs: a quorum, and some of the hosts.
        let minority = &self.nodes[..self.scenario.setup.controllers / 2];
        let share = if self.setup.members { 0 } else { 20 };
        let broken =
            minority.iter().chain(&self.hosts).filter(|_| self.dice.percent(share)).cloned().collect();
        self.add(0, Action::Settle { broken });
    }

    pub fn into_scenario(self) -> Scenario {
        self.scenario
    }
}
