//! How a generated operator keeps and moves volumes.

use crate::scenario::generator::Generator;
use crate::scenario::{Action, Aim, Deployment};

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
    match generator.dice.range(0..=9) {
        0 => {
            for name in ["store", "rival"] {
                generator.add(0, Action::Unload { name: name.into() });
            }
            generator.add(500, Action::DeleteVolume { name: name() });
        }
        1 | 2 => generator.add(0, Action::Apply(writer)),
        3 => {
            let plan = || "plan".to_owned();
            let node = generator.node();
            generator.add(0, Action::Apply(writer));
            generator.add(0, Action::DeleteCutover { name: plan() });
            generator.add(
                600,
                Action::PlanCutover { name: plan(), volume: name(), workload: String::new(), node },
            );
            generator.add(700, Action::StartCutover { name: plan() });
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
    let after_ms = 800 + generator.dice.range(0..=700);
    generator.add(800, Action::MoveVolume { name: "data".into(), node: target.clone() });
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
        _ => {}
    }
}
