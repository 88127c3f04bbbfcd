//! How a generated operator upgrades the machines.

use crate::scenario::Action;
use crate::scenario::generator::Generator;

/// One machine at a time, and then perhaps the release that drops the old protocol.
pub(crate) fn upgrades(generator: &mut Generator) {
    let names = generator.setup.names();
    let gap_ms = *generator.dice.pick(&[20, 700, 3000]);
    let count = generator.dice.range(1..=2 * names.len() as u64) as usize;
    let first = generator.dice.range(0..=names.len() as u64) as usize;
    for (turn, node) in (0..).zip(names.iter().cycle().skip(first).take(count)) {
        generator.add(turn * gap_ms, Action::Upgrade { node: node.clone() });
    }
}
