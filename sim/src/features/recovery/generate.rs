//! How a generated operator recovers a cluster: rightly, by mistake, and from a backup that is out of date.

use crate::scenario::generator::Generator;
use crate::scenario::{Action, Aim, Deployment};

/// A follower is stopped, misses some changes, and is then recovered while the others may be well.
pub(crate) fn mistaken_recovery(generator: &mut Generator) {
    let node = generator.dice.pick(&generator.nodes[..generator.setup.controllers]).clone();
    let after_ms = generator.dice.range(0..=3000);
    generator.add(0, Action::Crash { node: node.clone(), aim: Aim::Now });
    generator.add(after_ms, Action::AskToRecover { node });
}

/// Restores the backup, applies again what has a volume, and starts the machines that were controllers.
pub(crate) fn restore(generator: &mut Generator) {
    generator.add(0, Action::RestoreBackup);
    for name in ["store", "rival"] {
        let writer =
            Deployment { name: name.into(), replicas: 1, volume: "data".into(), ..Deployment::default() };
        let after_ms = generator.dice.range(500..=20_000);
        generator.add(after_ms, Action::Apply(writer));
    }
    for node in generator.nodes.clone() {
        let after_ms = generator.dice.range(0..=25_000);
        generator.add(after_ms, Action::Restart { node });
    }
    generator.add(25_000, Action::Settle { broken: Vec::new() });
}
