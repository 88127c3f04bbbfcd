//! Shards and a task that keep state, beside whatever else the scenario does.

use crate::base::dice::Dice;
use crate::scenario::generator::Generator;
use crate::scenario::{Action, Deployment};

/// Spreads its actions over the time so far.
pub(crate) fn state(generator: &mut Generator, dice: &mut Dice) {
    let end_ms = generator.now_ms().max(2000);
    let shards =
        Deployment { name: "shard".into(), shards: dice.range(1..=8) as u32, ..Deployment::default() };
    let notes = Deployment { name: "notes".into(), replicas: 1, task: true, ..Deployment::default() };
    for deployment in [shards, notes] {
        generator.add_at(1000, Action::Apply(deployment.clone()));
        generator.add_at(dice.range(1000..=end_ms), Action::Apply(Deployment { version: 1, ..deployment }));
    }
    // An owner that has ended has no successor for a while.
    let stop_ms = dice.range(1000..=end_ms);
    generator.add_at(stop_ms, Action::Stop { name: "notes".into() });
    generator.add_at(stop_ms + 500, Action::WriteState { name: "notes".into(), back: 0 });
    generator.add_at(stop_ms + 1000, Action::Start { name: "notes".into() });
    for _ in 0..dice.range(5..=25) {
        let name = dice.pick(&["shard", "notes"]).to_string();
        let back = *dice.pick(&[0, 0, 0, 1, 2, 5]);
        let mut at_ms = dice.range(1000..=end_ms);
        for _ in 0..dice.range(1..=4) {
            let action = match dice.range(0..=15) {
                0 => Action::RotateDataKey,
                1..=2 => Action::RepeatStateWrite { back: dice.range(0..=3) as u32 },
                3..=7 => Action::ReadState { name: name.clone(), back },
                _ => Action::WriteState { name: name.clone(), back },
            };
            generator.add_at(at_ms, action);
            at_ms += *dice.pick(&[0, 3, 50]);
        }
    }
}
