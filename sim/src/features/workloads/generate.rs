//! How a generated operator deploys, scales and stops workloads.

use moorline::RestartPolicy;

use crate::base::dice::Dice;
use crate::features::isolation::generate as isolation;
use crate::scenario::generator::Generator;
use crate::scenario::{Action, Behaviour, Conduct, Deployment};

const WORKLOADS: [&str; 4] = ["web", "db", "agent", "picky"];

pub(crate) fn deploy(generator: &mut Generator) {
    let name = *generator.dice.pick(&WORKLOADS);
    let known = generator.deployed.iter().position(|deployment| deployment.name == name);
    let old = known.map(|index| generator.deployed.swap_remove(index));
    if let Some(reloaded) = old.as_ref().and_then(|old| isolation::reload(old, &mut generator.dice)) {
        generator.deployed.push(reloaded.clone());
        return generator.add(0, Action::Apply(reloaded));
    }
    let version = old.as_ref().map_or(1, |old| old.version + 1);
    let dice = &mut generator.dice;
    let mut deployment = old.filter(|_| dice.percent(75)).unwrap_or_else(|| Deployment {
        name: name.into(),
        replicas: dice.range(1..=5) as u32,
        every_host: dice.percent(if name == "agent" { 70 } else { 3 }),
        task: dice.percent(25),
        lease_s: if dice.percent(if name == "db" { 90 } else { 10 }) { *dice.pick(&[2, 5, 15]) } else { 0 },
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
        stays: dice.percent(5),
        ..Deployment::default()
    });
    if version == 1 || dice.percent(20) {
        deployment = isolation::vary(deployment, dice);
    }
    if generator.crowded && (version == 1 || dice.percent(30)) {
        crowd(&mut deployment, dice);
    }
    if generator.gated && (version == 1 || dice.percent(50)) {
        gate(&mut deployment, dice);
    }
    let hangs = if deployment.checked { Behaviour::Hang } else { Behaviour::Crash };
    let ends = [Behaviour::Crash, hangs, hangs, Behaviour::CrashLate, Behaviour::Finish];
    deployment.behaviour = if dice.percent(18) { *dice.pick(&ends) } else { Behaviour::Good };
    deployment.restart = match deployment.behaviour {
        Behaviour::Good => None,
        _ => *dice.pick(&[None, None, Some(RestartPolicy::OnFailure), Some(RestartPolicy::Never)]),
    };
    deployment.version = version;
    deployment.app = *dice.pick(&[0, 0, 0, 0, 9, 10]);
    generator.deployed.push(deployment.clone());
    let is_held = deployment.canary > 0;
    generator.add(0, Action::Apply(deployment));
    if is_held && generator.dice.percent(60) {
        let later_ms = generator.length();
        let name = name.to_owned();
        let word =
            if generator.dice.percent(70) { Action::Promote { name } } else { Action::Rollback { name } };
        generator.add(later_ms, word);
    }
}

pub(crate) fn lifecycle(generator: &mut Generator) {
    let name = generator.dice.pick(&generator.deployed).name.clone();
    let action = match generator.dice.range(0..=8) {
        0 | 1 => Action::Scale { name, replicas: generator.dice.range(0..=7) as u32 },
        2 => return generator.spell(Action::Stop { name: name.clone() }, Action::Start { name }),
        3 => Action::Stop { name },
        4 => Action::Unload { name },
        5 => Action::Rollback { name },
        6 => Action::RestartWorkload { name },
        7 => Action::RestartReplica { name, replica: generator.dice.range(0..=2) as u32 },
        _ => Action::Timing { move_after_s: generator.dice.range(2..=12) as u32, lease_s: 15 },
    };
    generator.add(0, action);
}

fn gate(deployment: &mut Deployment, dice: &mut Dice) {
    let other = *dice.pick(&WORKLOADS);
    let is_alone = other == deployment.name || dice.percent(55);
    deployment.after = if is_alone { "" } else { other }.into();
    deployment.canary = *dice.pick(&[0, 1, 1, 2]);
    deployment.before_ms = if deployment.task { 0 } else { *dice.pick(&[0, 0, 50, 4000]) };
    deployment.before = if dice.percent(25) { Conduct::Fail } else { Conduct::Succeed };
}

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
