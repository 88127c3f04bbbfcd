//! How generated members start, lose their disks, and are given new lists.

use crate::scenario::generator::Generator;
use crate::scenario::{Action, Aim};

/// They start in any order, and the founding itself is struck.
pub(crate) fn first_start(generator: &mut Generator) {
    let last_ms = *generator.dice.pick(&[0, 20, 600, 5000]);
    for node in generator.nodes.clone() {
        let starts_ms = generator.dice.range(0..=last_ms);
        generator.add_at(0, Action::Crash { node: node.clone(), aim: Aim::Now });
        generator.add_at(starts_ms, Action::Restart { node });
    }
    for _ in 0..generator.dice.range(0..=4) {
        let node = generator.dice.pick(&generator.nodes[..generator.setup.controllers]).clone();
        let spread_ms = *generator.dice.pick(&[15, 300]);
        let at_ms = generator.dice.range(last_ms / 2..=last_ms + spread_ms);
        let aim = *generator.dice.pick(&[Aim::Now, Aim::BeforeSync, Aim::AfterSync, Aim::BeforeSend]);
        let restart = Action::Restart { node: node.clone() };
        let (begin, end) = match generator.dice.range(0..=3) {
            0 => (Action::Crash { node, aim }, restart),
            1 => {
                let b = generator.nodes.iter().filter(|other| **other != node).cloned().collect();
                (Action::Partition { a: vec![node], b, one_way: generator.dice.percent(30) }, Action::Heal)
            }
            _ => (Action::Wipe { node, keep_key: generator.dice.percent(50) }, restart),
        };
        let length_ms = generator.dice.range(0..=spread_ms * 10);
        generator.add_at(at_ms, begin);
        generator.add_at(at_ms + length_ms, end);
    }
    generator.wait(last_ms);
}

pub(crate) fn wipe_member(generator: &mut Generator) {
    let node = generator.node();
    let keep_key = generator.dice.percent(50);
    generator.spell(Action::Wipe { node: node.clone(), keep_key }, Action::Restart { node });
}

/// A machine at a time gets the new list. Lists that have no member in common would rightly found two clusters.
pub(crate) fn relist(generator: &mut Generator) {
    let mut list = vec![generator.nodes[0].clone()];
    let others = generator.nodes[1..].iter().filter(|_| generator.dice.percent(50));
    list.extend(others.take(4).cloned());
    let mut nodes = generator.nodes.clone();
    let mut after_ms = 0;
    while !nodes.is_empty() {
        let node = nodes.swap_remove(generator.dice.range(0..=nodes.len() as u64 - 1) as usize);
        generator.add(after_ms, Action::Members { node, list: list.clone() });
        after_ms += generator.dice.range(0..=4000);
    }
}
