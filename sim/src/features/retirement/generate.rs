//! How a generated operator retires hosts.

use crate::scenario::Action;
use crate::scenario::generator::Generator;

/// A host that is retired as lost may only be cut off, and come back.
pub(crate) fn retirement(generator: &mut Generator) {
    let Some(node) = generator.host().filter(|_| generator.dice.percent(50)) else { return };
    let retire = |lost| Action::Retire { node: node.clone(), lost };
    if generator.dice.percent(50) {
        let others = generator.nodes.iter().filter(|other| **other != node).cloned().collect();
        generator.add(0, Action::Partition { a: vec![node.clone()], b: others, one_way: false });
        let lost_ms = generator.dice.range(2000..=9000);
        let healed_ms = 9000 + generator.length();
        generator.add(lost_ms, retire(true));
        generator.add(healed_ms, Action::Heal);
    }
    if generator.dice.percent(70) {
        generator.add(100, retire(false));
    }
    generator.add(20_000, Action::ForgetRetired { node });
}
