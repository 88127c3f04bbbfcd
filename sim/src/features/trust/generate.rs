//! How a generated operator lists peers, sets tiers, revokes hosts and changes the controllers.

use moorline::Tier;

use crate::scenario::Action;
use crate::scenario::generator::Generator;

pub(crate) fn peers(generator: &mut Generator) {
    let mut list = Vec::new();
    let mut keep = Vec::new();
    for host in &generator.hosts {
        let tier = generator.dice.pick(&["paired", "paired", "paired", "pinned", "pinned", "discovered"]);
        let hidden = generator.setup.dial_only.contains(host);
        match generator.dice.range(0..=9) {
            0 => {}
            1 => keep.push(host.clone()),
            2..=7 if hidden => list.push(format!("{host}/{tier}/key-only")),
            2..=6 => list.push(format!("{host}/{tier}")),
            7 => list.extend([format!("{host}/{tier}"), format!("{host}/paired/key-only")]),
            _ => list.push(format!("{host}/{tier}/key")),
        }
    }
    generator.add(0, Action::Peers { list, keep });
}

pub(crate) fn tiers(generator: &mut Generator) {
    let action = match (generator.node(), generator.dice.percent(40)) {
        (node, true) => Action::Forget { node },
        (node, false) => Action::SetTier {
            node,
            tier: *generator.dice.pick(&[Tier::Discovered, Tier::Paired, Tier::Pinned]),
        },
    };
    generator.add(0, action);
}

pub(crate) fn controllers(generator: &mut Generator) {
    let node = generator.node();
    if generator.dice.percent(15) {
        return generator.add(0, Action::Recover { node });
    }
    if generator.dice.percent(35) {
        return generator.add(0, Action::RemoveController { node });
    }
    generator.add(0, Action::SetTier { node: node.clone(), tier: Tier::Pinned });
    generator.add(300, Action::AddController { node });
    if generator.dice.percent(40) {
        let founder = generator.dice.pick(&generator.nodes[..generator.setup.controllers]).clone();
        let after_ms = generator.length();
        generator.add(2000 + after_ms, Action::RemoveController { node: founder });
    }
}

pub(crate) fn revocation(generator: &mut Generator) {
    let Some(node) = generator.host() else { return };
    match generator.dice.range(0..=3) {
        0 => generator.add(0, Action::Revoke { node }),
        1 if generator.setup.stranger => generator.add(0, Action::Dismiss { node: "x0".into() }),
        _ => generator.add(0, Action::Dismiss { node }),
    }
}
