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
    if generator.dice.percent(20) {
        let edited = generator.dice.percent(30);
        return generator.add(0, Action::PeerFile { list, edited });
    }
    generator.add(0, Action::Peers { list, keep });
}

pub(crate) fn tiers(generator: &mut Generator) {
    let node = generator.node();
    let is_listable = generator.hosts.contains(&node) && !generator.setup.dial_only.contains(&node);
    let tier = *generator.dice.pick(&[Tier::Discovered, Tier::Paired, Tier::Pinned]);
    let action = match generator.dice.range(0..=9) {
        0 | 1 if is_listable => Action::AddPeer { node, tier },
        2 => Action::RemovePeer { node },
        3..=5 => Action::Forget { node },
        _ => Action::SetTier { node, tier },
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
