//! The faults that a generated scenario may have.

use crate::scenario::generator::Generator;
use crate::scenario::{Action, Aim, Deployment, DiskFault, RuntimeFault};

use crate::features::trust::generate::controllers;
use crate::features::workloads::generate::{deploy, lifecycle};

pub(crate) const FAULTS: &[fn(&mut Generator)] = &[
    weather, partition, disconnect, crash, shutdown, pause, clocks, disk, wipe, log, leader, runtime,
    impostor, replay, lie, relocate, clone_disk, log_crash, lost_owner,
];

/// Those that leave keys, addresses and the peer list alone.
pub(crate) const MEMBERS_FAULTS: &[fn(&mut Generator)] =
    &[weather, partition, disconnect, crash, shutdown, pause, clocks, disk, log, leader, replay];

fn weather(generator: &mut Generator) {
    let [loss, duplicate, reorder] = [(); 3].map(|()| *generator.dice.pick(&[0, 5, 30]));
    let begin = Action::Weather { loss, duplicate, reorder, delay_ms: *generator.dice.pick(&[2, 50, 900]) };
    generator.spell(begin, Action::Weather { loss: 0, duplicate: 0, reorder: 0, delay_ms: 0 });
}

fn partition(generator: &mut Generator) {
    if generator.dice.percent(20) {
        let flap = Action::Flap {
            node: generator.node(),
            period_ms: generator.dice.range(200..=6000) as u32,
            times: 4,
        };
        return generator.add(0, flap);
    }
    // Nodes on neither side reach both, which makes the partition partial.
    let mut a = Vec::new();
    let mut b = Vec::new();
    for node in &generator.nodes {
        match generator.dice.range(0..=4) {
            0 | 1 => a.push(node.clone()),
            2 | 3 => b.push(node.clone()),
            _ => {}
        }
    }
    let one_way = generator.dice.percent(30);
    generator.spell(Action::Partition { a, b, one_way }, Action::Heal);
}

fn disconnect(generator: &mut Generator) {
    let node = generator.node();
    generator.add(0, Action::Disconnect { node });
}

fn crash(generator: &mut Generator) {
    let node = generator.node();
    let aim = *generator.dice.pick(&[Aim::Now, Aim::BeforeSync, Aim::AfterSync, Aim::BeforeSend]);
    let end = Action::Restart { node: node.clone() };
    let begin =
        if generator.dice.percent(35) { Action::Reboot { node, aim } } else { Action::Crash { node, aim } };
    generator.spell(begin, end);
    if aim != Aim::Now {
        // An aimed crash needs a write to aim at.
        generator.dice.pick(&[deploy, lifecycle])(generator);
    }
}

fn shutdown(generator: &mut Generator) {
    let node = generator.node();
    let begin = match generator.dice.percent(40) {
        true => Action::HandOver { node: node.clone() },
        false => Action::Shutdown { node: node.clone(), all: generator.dice.percent(40) },
    };
    generator.spell(begin, Action::Restart { node });
}

fn pause(generator: &mut Generator) {
    let action = Action::Pause { node: generator.node(), ms: generator.length() as u32 };
    generator.add(0, action);
}

/// A host's process dies under exclusive work, which only its keeper can then stop, perhaps while the clocks are as far
/// apart as they may be.
fn lost_owner(generator: &mut Generator) {
    let Some(node) = generator.host() else { return };
    let lease_s = *generator.dice.pick(&[5, 20]);
    let owner =
        Deployment { name: "owner".into(), replicas: 3, lease_s, move_after_s: 3, ..Deployment::default() };
    generator.add(0, Action::Apply(owner.clone()));
    if generator.dice.percent(30) {
        for other in generator.nodes.clone() {
            generator.add(0, Action::Drift { percent: if other == node { -4 } else { 4 }, node: other });
        }
    }
    generator.wait(4000);
    generator.add(0, Action::Crash { node: node.clone(), aim: Aim::Now });
    // Its instance is then asked to stop, and cannot answer.
    match generator.dice.range(0..=4) {
        0 => generator.add(100, Action::Drain { node: node.clone(), deadline_s: 1 }),
        1 => {
            generator.add(100, Action::Stop { name: owner.name.clone() });
            generator.add(300, Action::Start { name: owner.name });
        }
        _ => {}
    }
    generator.add(u64::from(lease_s) * 1500, Action::Restart { node });
}

fn clocks(generator: &mut Generator) {
    let action = match (generator.node(), generator.dice.percent(50)) {
        (node, true) => Action::Drift { node, percent: *generator.dice.pick(&[-4, -1, 1, 4]) },
        (node, false) => {
            Action::WallJump { node, seconds: *generator.dice.pick(&[-3600, 3600, -2_000_000_000]) }
        }
    };
    generator.add(0, action);
}

fn disk(generator: &mut Generator) {
    let node = generator.node();
    let fault = *generator.dice.pick(&[
        DiskFault::Slow,
        DiskFault::Crawling,
        DiskFault::Full,
        DiskFault::Failing,
        DiskFault::Hung,
        DiskFault::Crowded,
    ]);
    generator
        .spell(Action::Disk { node: node.clone(), fault }, Action::Disk { node, fault: DiskFault::None });
}

fn wipe(generator: &mut Generator) {
    let Some(node) = generator.host() else { return };
    let keep_key = generator.dice.percent(50);
    generator.spell(Action::Wipe { node: node.clone(), keep_key }, Action::Restart { node });
}

fn log(generator: &mut Generator) {
    let [lose, late] = [(); 2].map(|()| *generator.dice.pick(&[0, 20, 50]));
    generator.spell(Action::Log { lose, late }, Action::Log { lose: 0, late: 0 });
}

/// A controller crashes as it makes or receives a snapshot, or as the members change.
fn log_crash(generator: &mut Generator) {
    let node = generator.dice.pick(&generator.nodes[..generator.setup.controllers]).clone();
    let restart = Action::Restart { node: node.clone() };
    let in_snapshot = generator.dice.percent(50);
    if in_snapshot && generator.dice.percent(50) {
        // It falls behind first.
        generator.add(0, Action::Crash { node: node.clone(), aim: Aim::Now });
        for _ in 0..4 {
            generator.wait(2500);
            deploy(generator);
        }
        generator.add(0, restart.clone());
    }
    let aim = if in_snapshot { Aim::InSnapshot } else { Aim::InMemberChange };
    generator.spell(Action::Crash { node, aim }, restart);
    if in_snapshot { deploy(generator) } else { controllers(generator) }
}

pub(super) fn leader(generator: &mut Generator) {
    let node = generator.dice.pick(&generator.nodes[..generator.setup.controllers]).clone();
    let length = generator.length() as u32;
    let restart = Action::Restart { node: node.clone() };
    match generator.dice.range(0..=4) {
        4 => generator.spell(Action::Shutdown { node, all: false }, restart),
        0 => generator.add(0, Action::Elect { unaware_ms: length }),
        1 => generator.add(0, Action::Pause { node, ms: length }),
        2 => generator.spell(Action::Crash { node, aim: Aim::Now }, restart),
        _ => generator.spell(Action::Reboot { node, aim: Aim::Now }, restart),
    }
}

fn runtime(generator: &mut Generator) {
    use RuntimeFault::{FailStarts, HangStarts, IgnoreStops, LateExits};
    let node = generator.node();
    let fault = *generator.dice.pick(&[FailStarts, HangStarts, IgnoreStops, LateExits]);
    generator.spell(
        Action::Runtime { node: node.clone(), fault },
        Action::Runtime { node: node.clone(), fault: RuntimeFault::None },
    );
    generator.add(1, Action::Kill { node });
}

fn impostor(generator: &mut Generator) {
    let (Some(a), Some(other)) = (generator.host(), generator.host()) else { return };
    let b = if generator.setup.stranger && generator.dice.percent(60) { "x0".into() } else { other };
    if generator.dice.percent(20) {
        return generator.add(0, Action::Announce { node: a, at: b });
    }
    generator.spell(Action::Swap { a: a.clone(), b: b.clone() }, Action::Swap { a, b });
}

fn replay(generator: &mut Generator) {
    generator.add(0, Action::Replay { count: 40 });
}

fn lie(generator: &mut Generator) {
    let Some(node) = generator.host() else { return };
    let lie = if generator.dice.percent(60) { Action::Lie { node } } else { Action::Usurp { node } };
    generator.add(0, lie);
}

fn relocate(generator: &mut Generator) {
    let Some(node) = generator.host() else { return };
    generator.add(0, Action::Move { node });
}

fn clone_disk(generator: &mut Generator) {
    let Some(node) = generator.host() else { return };
    generator.add(0, Action::Clone { node });
}
