//! How a generated operator submits jobs, and ships packages.

use moorline::Tier;

use crate::scenario::generator::Generator;
use crate::scenario::{Action, Batch, Conduct, Deployment, RuntimeFault};

const PACKAGES: [&str; 5] = ["app", "backup", "ci", "image-a", "image-b"];

pub(crate) fn jobs(generator: &mut Generator) {
    let mut batch = random_batch(generator);
    let node = generator.node();
    let after_ms = generator.dice.range(0..=u64::from(batch.ms) + 100);
    match generator.dice.range(0..=14) {
        0 => {
            let [capacity, keep, keep_for_s] =
                [[6, 1000], [2, 1000], [20, 9000]].map(|choices| *generator.dice.pick(&choices));
            generator.add(0, Action::Queue { capacity, finished: keep, keep_for_s });
        }
        1 => generator.add(after_ms, Action::Submit(batch.clone())),
        2 | 3 => generator.add(after_ms, Action::CancelJob { back: 0 }),
        4 | 5 => {
            let ms = generator.length() as u32;
            generator.add(after_ms, Action::Pause { node: node.clone(), ms });
        }
        6 => {
            generator.add(after_ms, Action::Disable { node: node.clone() });
            generator.add(after_ms + 5000, Action::Enable { node: node.clone() });
        }
        // Every host loses its outputs, between a job's report and the controller's fetch.
        7 => {
            batch.large_output = true;
            for node in generator.setup.names() {
                for turn in 0..8 {
                    generator
                        .add(u64::from(batch.ms) + turn * 30, Action::LoseOutputs { node: node.clone() });
                }
            }
        }
        // The jobs are cancelled while their inputs are on the way.
        8 if batch.large_input => {
            for back in 0..batch.count {
                generator.add(u64::from(back + 1) * 40, Action::CancelJob { back });
            }
        }
        // More keys than are kept.
        11 => {
            generator.add(0, Action::Queue { capacity: 1000, finished: 2, keep_for_s: 20 });
            for (after_ms, key) in [(100, "first"), (2000, "second")] {
                generator
                    .add(after_ms, Action::Submit(Batch { key: key.into(), count: 2, ..Batch::default() }));
            }
        }
        // A host that wakes from a pause is given jobs while those that it has lost still hold its room.
        12 => {
            batch = Batch { count: 9, cpu: 4, ms: 12_000, lease_s: 2, ..Batch::default() };
            let fault = |fault| Action::Runtime { node: node.clone(), fault };
            generator.add(0, fault(RuntimeFault::IgnoreStops));
            generator.add(500, Action::Pause { node: node.clone(), ms: 4000 });
            generator.add(10_000, fault(RuntimeFault::None));
        }
        // One host is broken, or all are for long enough to be tried.
        9 | 10 => {
            let fault = *generator.dice.pick(&[RuntimeFault::FailStarts, RuntimeFault::FailJobs]);
            let (broken, ms) = match generator.dice.percent(40) {
                true => (generator.nodes.clone(), 15_000),
                false => (vec![node.clone()], generator.length()),
            };
            for node in broken {
                generator.add(0, Action::Runtime { node: node.clone(), fault });
                generator.add(ms, Action::Runtime { node, fault: RuntimeFault::None });
            }
        }
        _ => {}
    }
    if !batch.secret.is_empty() {
        generator.add(0, Action::SetTier { node, tier: Tier::Pinned });
        generator.add(
            0,
            Action::SetSecret {
                name: batch.secret.clone(),
                workload: String::new(),
                list: Vec::new(),
                quoted: false,
                roll: false,
            },
        );
    }
    generator.add(0, Action::Submit(batch));
}

/// More parents than there are slots, one that waits for them, and perhaps a cancellation.
pub(crate) fn families(generator: &mut Generator) {
    let (count, children, generations) = *generator.dice.pick(&[(1, 3, 0), (2, 2, 1), (9, 1, 0), (14, 1, 0)]);
    let handler = generator.dice.percent(50);
    let lease_s = *generator.dice.pick(&[0, 2, 5]);
    generator.add(
        0,
        Action::Submit(Batch {
            name: "parent".into(),
            count,
            children,
            generations,
            handler,
            lease_s,
            ..Batch::default()
        }),
    );
    generator.add(200, Action::Submit(Batch { after: 2, ..Batch::default() }));
    if generator.dice.percent(40) {
        let after_ms = generator.dice.range(0..=400);
        let back = generator.dice.range(0..=u64::from(count * children)) as u32;
        generator.add(after_ms, Action::CancelJob { back });
    }
}

fn random_batch(generator: &mut Generator) -> Batch {
    use Conduct::{Fail, KillHost, Stumble, Succeed, Throttled};
    let dice = &mut generator.dice;
    let conduct = *dice.pick(&[
        Succeed, Succeed, Succeed, Succeed, Succeed, Succeed, Fail, Stumble, Stumble, Throttled, KillHost,
    ]);
    let few = matches!(conduct, Throttled | KillHost);
    let mut rarely =
        |percent, text: &str| if dice.percent(percent) { text.to_owned() } else { String::new() };
    let name = rarely(15, "picky");
    // A job may have the name of a workload that a secret is limited to.
    let name = if name.is_empty() { rarely(10, "vault") } else { name };
    let key = rarely(25, "k");
    let secret = rarely(15, "token");
    let packed = rarely(30, "yes");
    Batch {
        name,
        key,
        secret,
        conduct,
        count: if few { 1 } else { *dice.pick(&[1, 2, 5, 9]) },
        ms: if few { 20 } else { *dice.pick(&[0, 20, 900, 4000, 12_000]) },
        handler: dice.percent(40),
        cpu: *dice.pick(&[0, 0, 0, 1, 2, 4, 5]),
        priority: *dice.pick(&[0, 0, 0, -1, 5]),
        preempt: dice.percent(25),
        attempts: *dice.pick(&[0, 0, 1, 2]),
        lease_s: *dice.pick(&[0, 2, 5]),
        timeout_s: *dice.pick(&[0, 0, 0, 3]),
        delay_s: *dice.pick(&[0, 0, 0, 4]),
        package: if packed.is_empty() { packed } else { dice.pick(&PACKAGES).to_string() },
        require: String::new(),
        large_input: dice.percent(25),
        large_output: dice.percent(30),
        huge_output: dice.percent(3),
        after: *dice.pick(&[0, 0, 0, 0, 1, 3]),
        ..Batch::default()
    }
}

pub(crate) fn packages(generator: &mut Generator) {
    if generator.dice.percent(20) {
        let name = generator.dice.pick(&["app", "ci", "image-a", "alice", "bob"]).to_string();
        return generator.add(0, Action::RevokePackage { name });
    }
    let version = generator.dice.range(1..=2) as u32;
    let replicas = generator.dice.range(1..=3) as u32;
    let name = "shipped".into();
    let package = generator.dice.pick(&["app", "image-a"]).to_string();
    let lease_s = *generator.dice.pick(&[0, 0, 5]);
    generator.add(
        0,
        Action::Apply(Deployment { name, version, replicas, package, lease_s, ..Deployment::default() }),
    );
    let first = generator.dice.range(0..=2) as usize;
    for &package in &PACKAGES[first..first + 3] {
        let batch = Batch { package: package.into(), handler: false, ..random_batch(generator) };
        let after_ms = generator.dice.range(0..=3000);
        generator.add(after_ms, Action::Submit(batch));
    }
}

/// On a slow network, each job is cancelled a little later in its life than the one before. So some cancellation
/// overtakes a parent's children, or a host's request for an input.
pub(crate) fn racing_cancellations(generator: &mut Generator) {
    let weather = |delay_ms| Action::Weather { loss: 0, duplicate: 0, reorder: 0, delay_ms };
    let parent = Batch { name: "parent".into(), count: 1, children: 1, ..Batch::default() };
    let reader = Batch { count: 1, ms: 900, large_input: true, ..Batch::default() };
    generator.add(2900, weather(50));
    for (turn, batch) in (0..32).zip([parent, reader].into_iter().cycle()) {
        let at_ms = 3000 + turn * 500;
        generator.add(at_ms, Action::Submit(batch));
        generator.add(at_ms + 20 + turn * 10, Action::CancelJob { back: 0 });
    }
    generator.add(19_500, weather(0));
}
