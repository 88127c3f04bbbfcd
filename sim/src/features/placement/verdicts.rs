//! A leader that has proposed an instance's end renews its lease no more, since that entry may commit at any time.

use std::collections::BTreeMap;
use std::time::Duration;

use moorline_kernel::base::codec::Kind;
use moorline_kernel::format::numbered;
use moorline_kernel::ledger::{Body, Command, Entry, InstanceCommand};
use moorline_kernel::model::Fence;
use moorline_kernel::port::{Effect, LogCommand, NetCommand};
use moorline_kernel::wire::{Message, ToHost};

use crate::base::Node;
use crate::base::findings::Findings;
use crate::ports::scene::Scene;

/// By proposer and fence: the leadership that proposed the end, and when.
#[derive(Default)]
pub(crate) struct Verdicts(BTreeMap<(Node, Fence), (u64, Duration)>);

impl Verdicts {
    pub fn check_effect(&mut self, scene: &Scene, findings: &mut Findings, node: Node, effect: &Effect) {
        match effect {
            Effect::Log(LogCommand::Propose(bytes)) => self.note_proposal(scene.now, node, bytes),
            Effect::Net(NetCommand::Send { bytes, .. }) if !self.0.is_empty() => {
                self.check_message(scene, findings, node, bytes)
            }
            _ => {}
        }
    }

    fn note_proposal(&mut self, now: Duration, node: Node, bytes: &[u8]) {
        let Ok(Entry { leadership, body: Body::Commands { commands, .. }, .. }) =
            numbered::decode(Kind::Entry, bytes)
        else {
            return;
        };
        for (_, command) in commands {
            if let Command::Instance(InstanceCommand::End { fence, .. }) = command {
                self.0.insert((node, fence), (leadership, now));
            }
        }
    }

    fn check_message(&mut self, scene: &Scene, findings: &mut Findings, node: Node, bytes: &[u8]) {
        let machine = &scene.machines[node];
        let ledger = machine.ledger();
        self.0.retain(|(proposer, fence), (leadership, _)| {
            *proposer != node
                || ledger.is_some_and(|ledger| {
                    ledger.cluster.leadership.number == *leadership
                        && ledger.instances.get(fence).is_some_and(|row| !row.is_ended())
                })
        });
        if self.0.keys().any(|(proposer, _)| *proposer == node)
            && let Ok(Message::ToHost(ToHost::Lease { fences, .. })) = machine.protocol().read(bytes)
            && let Some(fence) = fences
                .iter()
                .find(|fence| self.0.get(&(node, **fence)).is_some_and(|(_, at)| *at < scene.now))
        {
            findings.violate(
                "leases-end-for-good",
                Some(node),
                format!("the lease of fence {fence} was renewed after its end was proposed"),
            );
        }
    }
}
