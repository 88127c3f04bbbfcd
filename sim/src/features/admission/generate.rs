//! How a generated operator lets hosts in.

use moorline::{JoinPolicy, Tier};

use super::actions::SEAT;
use crate::scenario::Action;
use crate::scenario::generator::Generator;

/// A token, something that may spoil it, and hosts that race for it.
pub(crate) fn invitations(generator: &mut Generator) {
    let Some(host) = generator.host() else { return };
    let tiers = [Tier::Paired, Tier::Pinned];
    let mut name = format!("i{}", generator.dice.range(0..=2));
    let mut tier = *generator.dice.pick(&tiers);
    let foreign = generator.dice.percent(20);
    if !foreign && generator.dice.percent(10) {
        name = SEAT.into();
        tier = Tier::Pinned;
    }
    if foreign {
        let tier = *generator.dice.pick(&tiers);
        generator.add(0, Action::Federate { tier });
    }
    if generator.dice.percent(15) {
        let policy = *generator.dice.pick(&[JoinPolicy::Both, JoinPolicy::Both, JoinPolicy::Secret]);
        generator.add(0, Action::Secret { tier });
        generator.spell(Action::Policy { policy }, Action::Policy { policy: JoinPolicy::Invitation });
        generator.add(100, Action::Policy { policy });
        name = "secret".into();
    } else {
        let uses = *generator.dice.pick(&[1, 1, 2]);
        let life_s = *generator.dice.pick(&[2, 60, 86_400]);
        generator.add(0, Action::Invite { name: name.clone(), tier, uses, life_s, foreign });
    }

    let spoiler = match generator.dice.range(0..=9) {
        0 | 1 => Some(Action::RevokeInvitation { name: name.clone() }),
        2 | 3 => Some(Action::Rotate { grace_s: *generator.dice.pick(&[0, 1, 60]) }),
        4 => Some(Action::Secret { tier: Tier::Discovered }),
        5 => Some(Action::Federate { tier: Tier::Discovered }),
        6 => Some(Action::Elect { unaware_ms: 2000 }),
        _ => None,
    };
    let spoiled_ms = generator.dice.range(200..=1200);
    let joined_ms = *generator.dice.pick(&[700, 700, 3000]);
    if let Some(action) = spoiler {
        generator.add(spoiled_ms, action);
    }

    if generator.dice.percent(50) {
        generator.add(0, Action::Wipe { node: host.clone(), keep_key: false });
    }
    let rival = if generator.setup.stranger { "x0".to_owned() } else { host.clone() };
    for node in [host.clone(), rival] {
        generator.add(joined_ms, Action::Join { node, name: name.clone() });
    }
    // A host that is removed tries a token from before that.
    if generator.dice.percent(25) {
        let name = String::from("spare");
        generator.add(0, Action::Invite { name: name.clone(), tier, uses: 1, life_s: 60, foreign: false });
        generator.add(joined_ms + 1500, Action::Dismiss { node: host.clone() });
        generator.add(joined_ms + 2500, Action::Join { node: host, name });
    }
}
