//! How a generated operator keeps secrets.

use moorline::Tier;

use super::Generator;
use crate::{Action, Aim, Deployment};

const SECRETS: [&str; 2] = ["db/password", "token"];

impl Generator {
    pub(super) fn secrets(&mut self) {
        let (name, node) = (self.dice.pick(&SECRETS).to_string(), self.node());
        match self.dice.range(0..=7) {
            0 => self.add(0, Action::RemoveSecret { name }),
            // Two writers race.
            1 => [0, 0].into_iter().for_each(|after_ms| self.set_secret(after_ms, &name)),
            2 | 3 => self.rotation(&name, node),
            _ => self.use_secret(name, node),
        }
    }

    fn set_secret(&mut self, after_ms: u64, name: &str) {
        let workload = if self.dice.percent(15) { *self.dice.pick(&["vault", "web"]) } else { "" }.into();
        let list = if self.dice.percent(25) { vec![self.node(), self.node()] } else { Vec::new() };
        let [quoted, roll] = [50, 40].map(|percent| self.dice.percent(percent));
        self.add(after_ms, Action::SetSecret { name: name.into(), workload, list, quoted, roll });
    }

    /// With a write and a fault in the middle of it.
    fn rotation(&mut self, name: &str, node: String) {
        self.add(0, Action::RotateDataKey);
        let [write_ms, fault_ms] = [(); 2].map(|()| self.dice.range(0..=12));
        self.set_secret(write_ms, name);
        if self.dice.percent(50) {
            return self.add(fault_ms, Action::Elect { unaware_ms: 500 });
        }
        self.add(fault_ms, Action::Reboot { node: node.clone(), aim: Aim::Now });
        self.add(1000, Action::Restart { node });
    }

    /// The host may lose its right to the secret just as it asks.
    fn use_secret(&mut self, name: String, node: String) {
        self.add(0, Action::SetTier { node: node.clone(), tier: Tier::Pinned });
        self.set_secret(0, &name);
        let dice = &mut self.dice;
        let deployment = Deployment {
            name: "vault".into(),
            version: dice.range(1..=3) as u32,
            replicas: dice.range(1..=3) as u32,
            every_host: dice.percent(15),
            task: dice.percent(30),
            lease_s: *dice.pick(&[0, 0, 5]),
            secret: name.clone(),
            ..Deployment::default()
        };
        self.add(300, Action::Apply(deployment));
        let after_ms = 300 + self.dice.range(0..=20);
        match self.dice.range(0..=3) {
            0 => self.add(after_ms, Action::SetTier { node, tier: Tier::Paired }),
            1 => self.set_secret(after_ms, &name),
            _ => {}
        }
    }
}
