//! How a generated operator keeps and moves volumes.

use crate::scenario::generator::Generator;
use crate::scenario::{Action, Aim, Deployment, DiskFault};

pub(crate) fn volumes(generator: &mut Generator) {
    let name = || "data".to_owned();
    let dice = &mut generator.dice;
    let writer = Deployment {
        name: dice.pick(&["store", "store", "store", "rival"]).to_string(),
        version: dice.range(1..=2) as u32,
        replicas: 1,
        task: dice.percent(25),
        lease_s: *dice.pick(&[0, 0, 5]),
        volume: name(),
        ..Deployment::default()
    };
    match generator.dice.range(0..=15) {
        0 => {
            // Otherwise the removal is to be refused.
            let unloads = generator.dice.percent(75);
            for name in ["store", "rival"].into_iter().filter(|_| unloads) {
                generator.add(0, Action::Unload { name: name.into() });
            }
            let now = generator.dice.percent(50);
            generator.add(
                500,
                if now {
                    Action::DeleteVolume { name: name() }
                } else {
                    Action::RemoveVolume { name: name() }
                },
            );
            if generator.dice.percent(30) {
                generator.add(1500, Action::ImportVolume { name: name() });
            }
        }
        1 | 2 => generator.add(0, Action::Apply(writer)),
        3 => {
            let plan = || "plan".to_owned();
            let node = generator.node();
            generator.add(0, Action::Apply(writer));
            generator.add(0, Action::DeleteCutover { name: plan() });
            let others = ["", "", "web", "db", "agent"];
            let workload = generator.dice.pick(&others).to_string();
            generator.add(600, Action::PlanCutover { name: plan(), volume: name(), workload, node });
            generator.add(700, Action::StartCutover { name: plan() });
        }
        4..=8 => {
            generator.add(0, Action::Apply(writer));
            snapshots(generator);
        }
        9 => {
            let node = generator.node();
            generator.add(0, Action::Apply(writer));
            generator.spell(Action::Evacuate { node: node.clone() }, Action::Enable { node });
        }
        _ => {
            generator.add(0, Action::Apply(writer));
            handoff(generator);
        }
    }
    generator.add(3000, Action::ReclaimVolume { name: name() });
}

/// Moves the volume, and in the middle of that may reboot a party, change the leader or pick a new target.
fn handoff(generator: &mut Generator) {
    let target = generator.node();
    let other = generator.node();
    let after_ms = 800 + generator.dice.range(0..=1400);
    generator.add(800, Action::MoveVolume { name: "data".into(), node: target.clone() });
    if generator.dice.percent(25) {
        for turn in 0..8 {
            generator.add(1100 + turn * 150, Action::ForgeReceipt { node: target.clone() });
        }
    }
    let node = if generator.dice.percent(40) { target } else { other };
    let aim = *generator.dice.pick(&[Aim::Now, Aim::BeforeSync, Aim::AfterSync, Aim::BeforeSend]);
    match generator.dice.range(0..=7) {
        0 | 1 => generator.add(after_ms, Action::MoveVolume { name: "data".into(), node }),
        2 => generator.add(after_ms, Action::Elect { unaware_ms: 1500 }),
        3 if generator.dice.percent(30) => generator.add(after_ms, Action::Recover { node: "c0".into() }),
        4 | 5 => {
            generator.add(after_ms, Action::Reboot { node: node.clone(), aim });
            generator.add(after_ms + 1500, Action::Restart { node });
        }
        6 => {
            generator.add(after_ms.min(900), Action::Disk { node: node.clone(), fault: DiskFault::Crowded });
            generator.add(4000, Action::Disk { node, fault: DiskFault::None });
        }
        _ => {}
    }
}

/// Moves a volume back and forth. Each time the target falls silent a little later in the move, and so at some time in its last step.
pub(crate) fn stranded_moves(generator: &mut Generator) {
    let Some(targets) = generator.hosts.first_chunk::<2>().cloned() else { return };
    let writer =
        Deployment { name: "store".into(), replicas: 1, volume: "data".into(), ..Deployment::default() };
    generator.add(0, Action::Apply(writer));
    generator.pass(2000);
    for (turn, node) in (1..=8).zip(targets.into_iter().cycle()) {
        generator.add(0, Action::MoveVolume { name: "data".into(), node: node.clone() });
        generator.add(turn * 150, Action::Pause { node, ms: 7000 });
        generator.pass(12_000);
    }
}

/// Takes a backup while the volume is on the move, which then goes on.
pub(crate) fn backup_in_a_move(generator: &mut Generator) {
    let writer =
        Deployment { name: "store".into(), replicas: 1, volume: "data".into(), ..Deployment::default() };
    let node = generator.node();
    generator.add(0, Action::Apply(writer));
    generator.add(800, Action::MoveVolume { name: "data".into(), node });
    let after_ms = generator.dice.range(1000..=3000);
    generator.add(after_ms, Action::Backup);
}

/// Takes snapshots, with a fault in the middle of one, and may then restore the volume.
fn snapshots(generator: &mut Generator) {
    let name = || "data".to_owned();
    if generator.dice.percent(40) {
        let [every_s, kept] = [[0, 10], [1, 2]].map(|choices| *generator.dice.pick(&choices));
        generator.add(600, Action::ScheduleSnapshots { name: name(), every_s, kept });
    }
    generator.add(800, Action::Snapshot { name: name() });
    let node = generator.node();
    let after_ms = 800 + generator.dice.range(0..=900);
    match generator.dice.range(0..=7) {
        0 => generator.add(after_ms, Action::Kill { node }),
        1 => generator.add(after_ms, Action::Stop { name: "store".into() }),
        2 => generator.add(after_ms, Action::Pause { node, ms: 7000 }),
        3 => generator.add(after_ms, Action::MoveVolume { name: name(), node }),
        4 => {
            generator.add(after_ms, Action::Crash { node: node.clone(), aim: Aim::Now });
            generator.add(after_ms + 300, Action::Restart { node });
        }
        _ => {}
    }
    if generator.dice.percent(40) {
        let after_ms = 2000 + generator.length();
        generator.add(after_ms, Action::RestoreVolume { name: name() });
        if generator.dice.percent(30) {
            generator.add(after_ms + 50, Action::RemoveSnapshot { name: name() });
        }
    }
}
