//! How a generated operator keeps secrets.

use moorline::Tier;

use crate::scenario::generator::Generator;
use crate::scenario::{Action, Aim, Deployment};

const SECRETS: [&str; 2] = ["db/password", "token"];

pub(crate) fn secrets(generator: &mut Generator) {
    let name = generator.dice.pick(&SECRETS).to_string();
    let node = generator.node();
    match generator.dice.range(0..=7) {
        0 => generator.add(0, Action::RemoveSecret { name }),
        // Two writers race.
        1 => {
            set_secret(generator, 0, &name);
            set_secret(generator, 0, &name);
        }
        2 | 3 => rotation(generator, &name, node),
        _ => use_secret(generator, name, node),
    }
}

fn set_secret(generator: &mut Generator, after_ms: u64, name: &str) {
    let workload =
        if generator.dice.percent(15) { *generator.dice.pick(&["vault", "web"]) } else { "" }.into();
    let list = if generator.dice.percent(25) { vec![generator.node(), generator.node()] } else { Vec::new() };
    let [quoted, roll] = [50, 40].map(|percent| generator.dice.percent(percent));
    generator.add(after_ms, Action::SetSecret { name: name.into(), workload, list, quoted, roll });
}

/// Rotates the data key, with a write and a fault in the middle of the rotation.
fn rotation(generator: &mut Generator, name: &str, node: String) {
    generator.add(0, Action::RotateDataKey);
    let [write_ms, fault_ms] = [(); 2].map(|()| generator.dice.range(0..=12));
    set_secret(generator, write_ms, name);
    if generator.dice.percent(50) {
        return generator.add(fault_ms, Action::Elect { unaware_ms: 500 });
    }
    generator.add(fault_ms, Action::Reboot { node: node.clone(), aim: Aim::Now });
    generator.add(1000, Action::Restart { node });
}

/// The host may lose its right to the secret just as it asks.
fn use_secret(generator: &mut Generator, name: String, node: String) {
    generator.add(0, Action::SetTier { node: node.clone(), tier: Tier::Pinned });
    set_secret(generator, 0, &name);
    let dice = &mut generator.dice;
    let deployment = Deployment {
        name: "vault".into(),
        version: dice.range(1..=3) as u32,
        replicas: dice.range(1..=3) as u32,
        every_host: dice.percent(15),
        task: dice.percent(30),
        lease_s: *dice.pick(&[0, 0, 5]),
        secret: name.clone(),
        ..Deployment::default()
    };
    generator.add(300, Action::Apply(deployment));
    let after_ms = 300 + generator.dice.range(0..=20);
    match generator.dice.range(0..=5) {
        0 => generator.add(after_ms, Action::SetTier { node, tier: Tier::Paired }),
        // What runs with the secret ends long after that was taken away.
        2 | 3 => {
            let demote = Action::SetTier { node: node.clone(), tier: Tier::Paired };
            let withhold = if generator.dice.percent(50) { demote } else { Action::RemoveSecret { name } };
            generator.add(2000, withhold);
            generator.add(33_000, Action::Kill { node });
        }
        1 => set_secret(generator, after_ms, &name),
        4 => set_secret(generator, 3000, &name),
        _ => {}
    }
}
