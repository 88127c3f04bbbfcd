//! How a generated operator drains, labels and rebalances hosts.

use crate::scenario::generator::Generator;
use crate::scenario::{Action, Deployment};

pub(crate) fn placement(generator: &mut Generator) {
    let node = generator.node();
    let name = generator.dice.pick(&generator.deployed).name.clone();
    let label =
        |key: &str, value: &str| Action::Label { node: node.clone(), key: key.into(), value: value.into() };
    match generator.dice.range(0..=6) {
        0 => generator.spell(label("reserved", "team"), label("reserved", "")),
        1 => {
            let zone = *generator.dice.pick(&["a", "b", ""]);
            generator.add(0, label("zone", zone))
        }
        2 => generator.add(0, Action::Explain { name }),
        // A drain leaves the cluster uneven.
        3 => {
            generator.add(0, Action::Drain { node: node.clone(), deadline_s: 10 });
            generator.add(8000, Action::Enable { node });
            generator.add(12_000, Action::Rebalance);
        }
        // One workload follows another, which then moves.
        4 => {
            let pair = |name: &str, with: &str, zone: &str| {
                let name = name.into();
                let with = with.into();
                let zone = zone.into();
                Action::Apply(Deployment { name, with, zone, replicas: 1, ..Deployment::default() })
            };
            generator.add(0, pair("cache", "origin", ""));
            generator.spell(pair("origin", "", "a"), pair("origin", "", "b"));
        }
        _ => generator.add(0, Action::Rebalance),
    }
}

pub(crate) fn status(generator: &mut Generator) {
    let node = generator.node();
    let deadline_s = generator.dice.range(1..=40) as u32;
    let begin = match generator.dice.percent(70) {
        true => Action::Drain { node: node.clone(), deadline_s },
        false => Action::Disable { node: node.clone() },
    };
    generator.spell(begin, Action::Enable { node });
}
