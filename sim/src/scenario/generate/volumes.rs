//! How a generated operator keeps and moves volumes.

use super::Generator;
use crate::{Action, Aim, Deployment};

impl Generator {
    pub(super) fn volumes(&mut self) {
        let (name, dice) = (|| "data".to_owned(), &mut self.dice);
        let writer = Deployment {
            name: dice.pick(&["store", "store", "store", "rival"]).to_string(),
            version: dice.range(1..=2) as u32,
            replicas: 1,
            task: dice.percent(25),
            lease_s: *dice.pick(&[0, 0, 5]),
            volume: name(),
            ..Deployment::default()
        };
        match self.dice.range(0..=9) {
            0 => {
                ["store", "rival"]
                    .into_iter()
                    .for_each(|name| self.add(0, Action::Unload { name: name.into() }));
                self.add(500, Action::DeleteVolume { name: name() });
            }
            1 | 2 => self.add(0, Action::Apply(writer)),
            3 => {
                let (plan, node) = (|| "plan".to_owned(), self.node());
                self.add(0, Action::Apply(writer));
                self.add(0, Action::DeleteCutover { name: plan() });
                self.add(
                    600,
                    Action::PlanCutover { name: plan(), volume: name(), workload: String::new(), node },
                );
                self.add(700, Action::StartCutover { name: plan() });
            }
            _ => {
                self.add(0, Action::Apply(writer));
                self.handoff();
            }
        }
        self.add(3000, Action::ReclaimVolume { name: name() });
    }

    /// With a blow to one of the parties, or a change of mind, somewhere in it.
    fn handoff(&mut self) {
        let (target, other, after_ms) = (self.node(), self.node(), 800 + self.dice.range(0..=700));
        self.add(800, Action::MoveVolume { name: "data".into(), node: target.clone() });
        let node = if self.dice.percent(40) { target } else { other };
        let aim = *self.dice.pick(&[Aim::Now, Aim::BeforeSync, Aim::AfterSync, Aim::BeforeSend]);
        match self.dice.range(0..=7) {
            0 | 1 => self.add(after_ms, Action::MoveVolume { name: "data".into(), node }),
            2 => self.add(after_ms, Action::Elect { unaware_ms: 1500 }),
            3 if self.dice.percent(30) => self.add(after_ms, Action::Recover { node: "c0".into() }),
            4 | 5 => {
                self.add(after_ms, Action::Reboot { node: node.clone(), aim });
                self.add(after_ms + 1500, Action::Restart { node });
            }
            _ => {}
        }
    }
}
