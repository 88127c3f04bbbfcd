//! What a generated operator does.

use moorline::Tier;

use super::Generator;
use crate::world::Dice;
use crate::{Action, Behaviour, Deployment};

const WORKLOADS: [&str; 4] = ["web", "db", "agent", "picky"];

fn crowd(deployment: &mut Deployment, dice: &mut Dice) {
    let [with, apart] =
        [10, 15].map(|percent| if dice.percent(percent) { *dice.pick(&WORKLOADS) } else { "" });
    let may_follow = !deployment.every_host && with != deployment.name && with != apart;
    *deployment = Deployment {
        cpu: *dice.pick(&[0, 1, 2, 3, 4]),
        gpu: *dice.pick(&[0, 0, 0, 300, 500, 1000, 2000]),
        priority: *dice.pick(&[-1, 0, 0, 1, 2]),
        preempt: dice.percent(60),
        protected: dice.percent(15),
        pack: dice.percent(20),
        grouped: dice.percent(25),
        with: if may_follow { with } else { "" }.into(),
        apart: apart.into(),
        reserved: dice.percent(20),
        ..deployment.clone()
    };
}

impl Generator {
    pub(super) fn peers(&mut self) {
        let (mut list, mut keep) = (Vec::new(), Vec::new());
        for host in &self.hosts {
            let tier = self.dice.pick(&["paired", "paired", "paired", "pinned", "pinned", "discovered"]);
            let hidden = self.scenario.setup.dial_only.contains(host);
            match self.dice.range(0..=9) {
                0 => {}
                1 => keep.push(host.clone()),
                2..=7 if hidden => list.push(format!("{host}/{tier}/key-only")),
                2..=6 => list.push(format!("{host}/{tier}")),
                7 => list.extend([format!("{host}/{tier}"), format!("{host}/paired/key-only")]),
                _ => list.push(format!("{host}/{tier}/key")),
            }
        }
        self.add(0, Action::Peers { list, keep });
    }

    pub(super) fn tiers(&mut self) {
        let action = match (self.node(), self.dice.percent(40)) {
            (node, true) => Action::Forget { node },
            (node, false) => Action::SetTier {
                node,
                tier: *self.dice.pick(&[Tier::Discovered, Tier::Paired, Tier::Pinned]),
            },
        };
        self.add(0, action);
    }

    pub(super) fn deploy(&mut self) {
        let name = *self.dice.pick(&WORKLOADS);
        let known = self.deployed.iter().position(|deployment| deployment.name == name);
        let old = known.map(|index| self.deployed.swap_remove(index));
        let version = old.as_ref().map_or(1, |old| old.version + 1);
        let dice = &mut self.dice;
        let mut deployment = old.filter(|_| dice.percent(75)).unwrap_or_else(|| Deployment {
            name: name.into(),
            replicas: dice.range(1..=5) as u32,
            every_host: dice.percent(if name == "agent" { 70 } else { 3 }),
            task: dice.percent(25),
            lease_s: if dice.percent(if name == "db" { 90 } else { 10 }) {
                *dice.pick(&[2, 5, 15])
            } else {
                0
            },
            move_after_s: *dice.pick(&[0, 0, 0, 1, 10]),
            cpu: *dice.pick(&[0, 0, 1, 1, 3]),
            port: *dice.pick(&[0, 0, 0, 0, 80]),
            pinned: dice.percent(15),
            zone: dice.pick(&["", "", "", "", "a", "b"]).to_string(),
            serves: dice.percent(40),
            calls: if dice.percent(40) { *dice.pick(&WORKLOADS) } else { "" }.into(),
            checked: dice.percent(40),
            surge: *dice.pick(&[0, 1, 3]),
            unavailable: *dice.pick(&[0, 0, 2]),
            ..Deployment::default()
        });
        if self.crowded && (version == 1 || dice.percent(30)) {
            crowd(&mut deployment, dice);
        }
        let bad = [Behaviour::Crash, if deployment.checked { Behaviour::Hang } else { Behaviour::Crash }];
        deployment.behaviour = if dice.percent(15) { *dice.pick(&bad) } else { Behaviour::Good };
        deployment.version = version;
        self.deployed.push(deployment.clone());
        self.add(0, Action::Apply(deployment));
    }

    pub(super) fn lifecycle(&mut self) {
        let name = self.dice.pick(&self.deployed).name.clone();
        let action = match self.dice.range(0..=6) {
            0 | 1 => Action::Scale { name, replicas: self.dice.range(0..=7) as u32 },
            2 => return self.spell(Action::Stop { name: name.clone() }, Action::Start { name }),
            3 => Action::Stop { name },
            4 => Action::Unload { name },
            5 => Action::Rollback { name },
            _ => Action::Timing { move_after_s: self.dice.range(2..=12) as u32, lease_s: 15 },
        };
        self.add(0, action);
    }

    pub(super) fn seats(&mut self) {
        let node = self.node();
        if self.dice.percent(15) {
            return self.add(0, Action::Recover { node });
        }
        if self.dice.percent(35) {
            return self.add(0, Action::RemoveController { node });
        }
        self.add(0, Action::SetTier { node: node.clone(), tier: Tier::Pinned });
        self.add(300, Action::AddController { node });
        if self.dice.percent(40) {
            let (founder, after_ms) =
                (self.dice.pick(&self.nodes[..self.scenario.setup.controllers]).clone(), self.length());
            self.add(2000 + after_ms, Action::RemoveController { node: founder });
        }
    }

    pub(super) fn reads(&mut self) {
        let move_after_s = self.dice.range(4..=12) as u32;
        self.add(0, Action::Timing { move_after_s, lease_s: 15 });
        for after_ms in [30, 200, 1000] {
            self.add(after_ms, Action::Read);
        }
    }

    pub(super) fn placement(&mut self) {
        let (node, name) = (self.node(), self.dice.pick(&self.deployed).name.clone());
        let label = |key: &str, value: &str| Action::Label {
            node: node.clone(),
            key: key.into(),
            value: value.into(),
        };
        match self.dice.range(0..=6) {
            0 => self.spell(label("reserved", "team"), label("reserved", "")),
            1 => {
                let zone = *self.dice.pick(&["a", "b", ""]);
                self.add(0, label("zone", zone))
            }
            2 => self.add(0, Action::Explain { name }),
            // A drain leaves the cluster uneven.
            3 => {
                self.add(0, Action::Drain { node: node.clone(), deadline_s: 10 });
                self.add(8000, Action::Enable { node });
                self.add(12_000, Action::Rebalance);
            }
            // One workload follows another, which then moves.
            4 => {
                let pair = |name: &str, with: &str, zone: &str| {
                    let (name, with, zone) = (name.into(), with.into(), zone.into());
                    Action::Apply(Deployment { name, with, zone, replicas: 1, ..Deployment::default() })
                };
                self.add(0, pair("cache", "origin", ""));
                self.spell(pair("origin", "", "a"), pair("origin", "", "b"));
            }
            _ => self.add(0, Action::Rebalance),
        }
    }

    pub(super) fn ingress(&mut self) {
        let name = self.dice.pick(&self.deployed).name.clone();
        self.add(0, Action::Ingress { name });
    }

    pub(super) fn status(&mut self) {
        let (node, deadline_s) = (self.node(), self.dice.range(1..=40) as u32);
        let begin = match self.dice.percent(70) {
            true => Action::Drain { node: node.clone(), deadline_s },
            false => Action::Disable { node: node.clone() },
        };
        self.spell(begin, Action::Enable { node });
    }
}
