//! Turns a seed into a scenario. Each seed picks the cluster's size, which kinds of fault are on, and
//! their rates, so that one kind is not always drowned by the others.

mod admission;
mod jobs;
mod operations;
mod secrets;
mod volumes;

use std::time::Duration;

use super::{Action, Aim, Deployment, DiskFault, RuntimeFault, Scenario, Setup};
use crate::world::Dice;

/// Each adds one burst of actions at the generator's present time.
type Kind = fn(&mut Generator);

const FAULTS: &[Kind] = &[
    Generator::weather,
    Generator::partition,
    Generator::disconnect,
    Generator::crash,
    Generator::shutdown,
    Generator::pause,
    Generator::clocks,
    Generator::disk,
    Generator::wipe,
    Generator::log,
    Generator::leader,
    Generator::runtime,
    Generator::impostor,
    Generator::replay,
    Generator::lie,
    Generator::relocate,
    Generator::clone_disk,
];
const OPERATIONS: &[Kind] = &[
    Generator::peers,
    Generator::tiers,
    Generator::lifecycle,
    Generator::status,
    Generator::seats,
    Generator::reads,
    Generator::placement,
    Generator::invitations,
    Generator::revocation,
    Generator::ingress,
    Generator::secrets,
    Generator::volumes,
    Generator::retirement,
    Generator::jobs,
    Generator::packages,
    Generator::upgrades,
];

struct Generator {
    dice: Dice,
    scenario: Scenario,
    now_ms: u64,
    nodes: Vec<String>,
    hosts: Vec<String>,
    deployed: Vec<Deployment>,
    /// Its workloads compete for room, and have rules about each other.
    crowded: bool,
}

impl Scenario {
    /// The scenario of a seed. What a seed means changes with the code, so keep the scenario instead.
    pub fn generate(seed: u64) -> Self {
        let mut dice = Dice::new(seed, 1);
        let (controllers, hosts) = (*dice.pick(&[1, 1, 1, 3, 3, 5]), dice.range(1..=6) as usize);
        let setup = Setup::new(seed).controllers(controllers).hosts(hosts).stranger();
        Self::generate_for(Setup { discovery: dice.percent(40), ..setup })
    }

    /// The scenario of the setup's seed, on the setup's machines.
    pub fn generate_for(mut setup: Setup) -> Self {
        let mut dice = Dice::new(setup.seed, 2);
        let nodes: Vec<_> = setup.names().into_iter().filter(|name| name != "x0").collect();
        let hosts = nodes[setup.controllers..].to_vec();
        for host in &hosts {
            match dice.range(0..=4) {
                0 => setup.dial_out.push(host.clone()),
                1 => setup.dial_only.push(host.clone()),
                _ => {}
            }
        }
        let (crowded, scenario) = (dice.percent(40), Self::new(setup));
        let mut generator =
            Generator { dice, scenario, now_ms: 700, nodes, hosts, deployed: Vec::new(), crowded };
        generator.run();
        generator.scenario
    }
}

impl Generator {
    fn run(&mut self) {
        self.peers();
        for _ in 0..self.dice.range(1..=3) {
            self.now_ms += self.dice.range(0..=1000);
            self.deploy();
        }
        let (kinds, gap_ms): (Vec<Kind>, u64) = match self.dice.range(0..=9) {
            // Two calm climates, for the invariants that only hold while hosts are healthy.
            0 => (vec![Self::deploy, Self::deploy, Self::placement], 40_000),
            1 => (vec![Self::leader, Self::leader, Self::jobs], 40_000),
            _ => {
                let share = self.dice.range(15..=70) as u8;
                let on = FAULTS.iter().chain(OPERATIONS).copied().filter(|_| self.dice.percent(share));
                let weighted: Vec<_> = on.chain([Self::deploy as Kind]).collect();
                let kinds = weighted
                    .into_iter()
                    .flat_map(|kind| vec![kind; self.dice.range(1..=3) as usize])
                    .collect();
                (kinds, *self.dice.pick(&[1000, 4000, 12_000]))
            }
        };
        for _ in 0..self.dice.range(4..=if gap_ms > 12_000 { 6 } else { 40 }) {
            self.now_ms += self.dice.range(0..=gap_ms);
            self.dice.pick(&kinds)(self);
        }
        self.now_ms += self.dice.range(0..=10_000);
        let end = Duration::from_millis(self.now_ms);
        self.scenario.steps.retain(|(time, _)| *time <= end);
        // Only as much is healed as liveness needs: a quorum, and some of the hosts.
        let minority = &self.nodes[..self.scenario.setup.controllers / 2];
        let broken = minority.iter().chain(&self.hosts).filter(|_| self.dice.percent(20)).cloned().collect();
        self.add(0, Action::Settle { broken });
    }

    fn add(&mut self, after_ms: u64, action: Action) {
        self.scenario.push(Duration::from_millis(self.now_ms + after_ms), action);
    }

    /// Adds a fault now, and its end a while later.
    fn spell(&mut self, begin: Action, end: Action) {
        let length = self.length();
        self.add(0, begin);
        self.add(length, end);
    }

    /// Lengths on both sides of the heartbeat, the failure timeout and the leases.
    fn length(&mut self) -> u64 {
        let longest = *self.dice.pick(&[300, 3000, 8000, 25_000, 60_000]);
        self.dice.range(1..=longest)
    }

    fn node(&mut self) -> String {
        self.dice.pick(&self.nodes).clone()
    }

    fn host(&mut self) -> Option<String> {
        (!self.hosts.is_empty()).then(|| self.dice.pick(&self.hosts).clone())
    }

    fn weather(&mut self) {
        let [loss, duplicate, reorder] = [(); 3].map(|()| *self.dice.pick(&[0, 5, 30]));
        let begin = Action::Weather { loss, duplicate, reorder, delay_ms: *self.dice.pick(&[2, 50, 900]) };
        self.spell(begin, Action::Weather { loss: 0, duplicate: 0, reorder: 0, delay_ms: 0 });
    }

    fn partition(&mut self) {
        if self.dice.percent(20) {
            let flap =
                Action::Flap { node: self.node(), period_ms: self.dice.range(200..=6000) as u32, times: 4 };
            return self.add(0, flap);
        }
        // Nodes on neither side reach both, which makes the partition partial.
        let (mut a, mut b) = (Vec::new(), Vec::new());
        for node in &self.nodes {
            match self.dice.range(0..=4) {
                0 | 1 => a.push(node.clone()),
                2 | 3 => b.push(node.clone()),
                _ => {}
            }
        }
        let one_way = self.dice.percent(30);
        self.spell(Action::Partition { a, b, one_way }, Action::Heal);
    }

    fn disconnect(&mut self) {
        let node = self.node();
        self.add(0, Action::Disconnect { node });
    }

    fn crash(&mut self) {
        let (node, aim) =
            (self.node(), *self.dice.pick(&[Aim::Now, Aim::BeforeSync, Aim::AfterSync, Aim::BeforeSend]));
        let end = Action::Restart { node: node.clone() };
        let begin =
            if self.dice.percent(35) { Action::Reboot { node, aim } } else { Action::Crash { node, aim } };
        self.spell(begin, end);
        if aim != Aim::Now {
            // An aimed crash needs a write to aim at.
            self.dice.pick(&[Self::deploy, Self::lifecycle])(self);
        }
    }

    fn shutdown(&mut self) {
        let (node, all) = (self.node(), self.dice.percent(40));
        self.spell(Action::Shutdown { node: node.clone(), all }, Action::Restart { node });
    }

    fn pause(&mut self) {
        let action = Action::Pause { node: self.node(), ms: self.length() as u32 };
        self.add(0, action);
    }

    fn clocks(&mut self) {
        let action = match (self.node(), self.dice.percent(50)) {
            (node, true) => Action::Drift { node, percent: *self.dice.pick(&[-4, -1, 1, 4]) },
            (node, false) => {
                Action::WallJump { node, seconds: *self.dice.pick(&[-3600, 3600, -2_000_000_000]) }
            }
        };
        self.add(0, action);
    }

    fn disk(&mut self) {
        let (node, fault) = (
            self.node(),
            *self.dice.pick(&[
                DiskFault::Slow,
                DiskFault::Full,
                DiskFault::Failing,
                DiskFault::Hung,
                DiskFault::Crowded,
            ]),
        );
        self.spell(Action::Disk { node: node.clone(), fault }, Action::Disk { node, fault: DiskFault::None });
    }

    fn wipe(&mut self) {
        let Some(node) = self.host() else { return };
        let keep_key = self.dice.percent(50);
        self.spell(Action::Wipe { node: node.clone(), keep_key }, Action::Restart { node });
    }

    fn log(&mut self) {
        let [lose, late] = [(); 2].map(|()| *self.dice.pick(&[0, 20, 50]));
        self.spell(Action::Log { lose, late }, Action::Log { lose: 0, late: 0 });
    }

    fn leader(&mut self) {
        let node = self.dice.pick(&self.nodes[..self.scenario.setup.controllers]).clone();
        let (length, restart) = (self.length() as u32, Action::Restart { node: node.clone() });
        match self.dice.range(0..=3) {
            0 => self.add(0, Action::Elect { unaware_ms: length }),
            1 => self.add(0, Action::Pause { node, ms: length }),
            2 => self.spell(Action::Crash { node, aim: Aim::Now }, restart),
            _ => self.spell(Action::Reboot { node, aim: Aim::Now }, restart),
        }
    }

    fn runtime(&mut self) {
        use RuntimeFault::{FailStarts, HangStarts, IgnoreStops, LateExits};
        let (node, fault) = (self.node(), *self.dice.pick(&[FailStarts, HangStarts, IgnoreStops, LateExits]));
        self.spell(
            Action::Runtime { node: node.clone(), fault },
            Action::Runtime { node: node.clone(), fault: RuntimeFault::None },
        );
        self.add(1, Action::Kill { node });
    }

    fn impostor(&mut self) {
        let (Some(a), Some(other)) = (self.host(), self.host()) else { return };
        let b = if self.scenario.setup.stranger && self.dice.percent(60) { "x0".into() } else { other };
        if self.dice.percent(20) {
            return self.add(0, Action::Announce { node: a, at: b });
        }
        self.spell(Action::Swap { a: a.clone(), b: b.clone() }, Action::Swap { a, b });
    }

    fn replay(&mut self) {
        self.add(0, Action::Replay { count: 40 });
    }

    fn relocate(&mut self) {
        let Some(node) = self.host() else { return };
        self.add(0, Action::Move { node });
    }

    fn clone_disk(&mut self) {
        let Some(node) = self.host() else { return };
        self.add(0, Action::Clone { node });
    }

    /// One machine at a time, and then perhaps the release that drops the old protocol.
    fn upgrades(&mut self) {
        let (names, gap_ms) = (self.scenario.setup.names(), *self.dice.pick(&[20, 700, 3000]));
        let count = self.dice.range(1..=2 * names.len() as u64) as usize;
        let first = self.dice.range(0..=names.len() as u64) as usize;
        for (turn, node) in (0..).zip(names.iter().cycle().skip(first).take(count)) {
            self.add(turn * gap_ms, Action::Upgrade { node: node.clone() });
        }
    }

    fn lie(&mut self) {
        let Some(node) = self.host() else { return };
        self.add(0, Action::Lie { node });
    }
}
