//! How a generated operator reads while the leader changes.

use crate::scenario::Action;
use crate::scenario::generator::Generator;

pub(crate) fn reads(generator: &mut Generator) {
    let move_after_s = generator.dice.range(4..=12) as u32;
    generator.add(0, Action::Timing { move_after_s, lease_s: 15 });
    for after_ms in [30, 200, 1000] {
        generator.add(after_ms, Action::Read);
    }
    let (after_ms, stale) = (generator.length(), generator.dice.percent(40));
    generator.add(after_ms, Action::Look { stale });
}
