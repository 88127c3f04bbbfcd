//! How a generated operator lets hosts in, and throws them out.

use moorline::{JoinPolicy, Tier};

use super::Generator;
use crate::Action;

impl Generator {
    /// A token, something that may spoil it, and hosts that race for it.
    pub(super) fn invitations(&mut self) {
        let Some(host) = self.host() else { return };
        let tiers = [Tier::Paired, Tier::Pinned];
        let (mut name, tier) = (format!("i{}", self.dice.range(0..=2)), *self.dice.pick(&tiers));
        let foreign = self.dice.percent(20);
        if foreign {
            let tier = *self.dice.pick(&tiers);
            self.add(0, Action::Federate { tier });
        }
        if self.dice.percent(15) {
            let policy = *self.dice.pick(&[JoinPolicy::Both, JoinPolicy::Both, JoinPolicy::Secret]);
            self.add(0, Action::Secret { tier });
            self.spell(Action::Policy { policy }, Action::Policy { policy: JoinPolicy::Invitation });
            self.add(100, Action::Policy { policy });
            name = "secret".into();
        } else {
            let (uses, life_s) = (*self.dice.pick(&[1, 1, 2]), *self.dice.pick(&[2, 60, 86_400]));
            self.add(0, Action::Invite { name: name.clone(), tier, uses, life_s, foreign });
        }

        let spoiler = match self.dice.range(0..=9) {
            0 | 1 => Some(Action::RevokeInvitation { name: name.clone() }),
            2 | 3 => Some(Action::Rotate { grace_s: *self.dice.pick(&[0, 1, 60]) }),
            4 => Some(Action::Secret { tier: Tier::Discovered }),
            5 => Some(Action::Federate { tier: Tier::Discovered }),
            6 => Some(Action::Elect { unaware_ms: 2000 }),
            _ => None,
        };
        let (spoiled_ms, joined_ms) = (self.dice.range(200..=1200), *self.dice.pick(&[700, 700, 3000]));
        spoiler.into_iter().for_each(|action| self.add(spoiled_ms, action));

        if self.dice.percent(50) {
            self.add(0, Action::Wipe { node: host.clone(), keep_key: false });
        }
        let rival = if self.scenario.setup.stranger { "x0".to_owned() } else { host.clone() };
        for node in [host, rival] {
            self.add(joined_ms, Action::Join { node, name: name.clone() });
        }
    }

    /// A host that is retired as lost may only be cut off, and come back.
    pub(super) fn retirement(&mut self) {
        let Some(node) = self.host().filter(|_| self.dice.percent(50)) else { return };
        let retire = |lost| Action::Retire { node: node.clone(), lost };
        if self.dice.percent(50) {
            let others = self.nodes.iter().filter(|other| **other != node).cloned().collect();
            self.add(0, Action::Partition { a: vec![node.clone()], b: others, one_way: false });
            let (lost_ms, healed_ms) = (self.dice.range(2000..=9000), 9000 + self.length());
            self.add(lost_ms, retire(true));
            self.add(healed_ms, Action::Heal);
        }
        if self.dice.percent(70) {
            self.add(100, retire(false));
        }
        self.add(20_000, Action::ForgetRetired { node });
    }

    pub(super) fn revocation(&mut self) {
        let Some(node) = self.host() else { return };
        match self.dice.range(0..=3) {
            0 => self.add(0, Action::Revoke { node }),
            1 if self.scenario.setup.stranger => self.add(0, Action::Dismiss { node: "x0".into() }),
            _ => self.add(0, Action::Dismiss { node }),
        }
    }
}
