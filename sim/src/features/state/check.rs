//! Each replica has one value, which its instances write and read, present and former ones alike.
//!
//! A value is the tag of its write, so the log's order of the writes says what may be read when.

use std::collections::BTreeMap;

use moorline::Error;
use moorline_kernel::api::{Reply, StateRequest};
use moorline_kernel::base::{Name, NodeId};
use moorline_kernel::ledger::{Ledger, StateCommand};
use moorline_kernel::model::{
    Bytes, EntryName, EntryPath, Fence, Found, KeyWrite, StateBatch, Wanted, Written,
};
use moorline_kernel::port::CallId;

use crate::base::Node;
use crate::base::coverage::Sign;
use crate::base::findings::Findings;
use crate::features::secrets::check::MARKER;
use crate::model::Model;
use crate::ports::scene::Scene;
use crate::scenario::Action;

const NAME: &str = "value";

type Replica = (Name, u32);

#[derive(Default)]
pub(crate) struct StateModel {
    registers: BTreeMap<Replica, Register>,
    /// Every write that was sent. A tag is its position, from 1.
    sent: Vec<(NodeId, StateBatch<Bytes>)>,
    calls: BTreeMap<CallId, (Replica, Call)>,
    /// The writes in the log, and the oldest generation of the key, when each controller's ledger was last looked at.
    looks: BTreeMap<Node, (usize, u32)>,
}

#[derive(Default)]
struct Register {
    /// The tags of the writes that the log has under a fence that may have been current, each once.
    logged: Vec<u64>,
    /// How many of those a read must reflect.
    visible: usize,
}

enum Call {
    Write { tag: u64 },
    Read { visible: usize },
}

fn value(tag: u64) -> Bytes {
    [MARKER, &tag.to_be_bytes()].concat().into()
}

impl StateModel {
    /// The call that the action stands for, and the machine that makes it.
    pub fn request(
        &mut self,
        model: &Model,
        call: CallId,
        action: &Action,
    ) -> Option<(NodeId, StateRequest)> {
        let (machine, batch) = match action {
            Action::RepeatStateWrite { back } => self.sent.iter().nth_back(*back as usize)?.clone(),
            Action::WriteState { name, back } | Action::ReadState { name, back } => {
                let mut theirs =
                    model.placements.all().iter().filter(|(_, placement)| *placement.replica.0 == **name);
                let (&fence, placement) = theirs.nth_back(*back as usize)?;
                let register = self.registers.entry(placement.replica.clone()).or_default();
                let machine = placement.node;
                if let Action::ReadState { .. } = action {
                    self.calls
                        .insert(call, (placement.replica.clone(), Call::Read { visible: register.visible }));
                    return Some((
                        machine,
                        StateRequest::Read { machine, reads: vec![(fence, Wanted::Value(NAME.into()))] },
                    ));
                }
                let tag = self.sent.len() as u64 + 1;
                let write = KeyWrite {
                    key: Bytes::default(),
                    changes: vec![(EntryName::Value(NAME.into()), Some(value(tag)))],
                    wake_ms: None,
                };
                self.sent.push((
                    machine,
                    StateBatch { fence, after: register.last_visible(), tag, writes: vec![write] },
                ));
                self.sent.last()?.clone()
            }
            _ => return None,
        };
        self.calls.insert(
            call,
            (model.placements.get(&batch.fence)?.replica.clone(), Call::Write { tag: batch.tag }),
        );
        Some((machine, StateRequest::Write { machine, batches: vec![batch] }))
    }

    pub fn check_command(&mut self, model: &Model, command: StateCommand) {
        let StateCommand::Write { batches, .. } = command else { return };
        for batch in batches.into_iter().filter(|batch| !is_stale(model, batch.fence)) {
            // The writes of real nodes are checked by their own tests.
            if let Some(register) = self.registers.get_mut(&model.placements.all()[&batch.fence].replica)
                && !register.logged.contains(&batch.tag)
            {
                register.logged.push(batch.tag);
            }
        }
    }

    pub fn check_reply(
        &mut self,
        findings: &mut Findings,
        node: Node,
        id: CallId,
        reply: &Result<Reply, Error>,
    ) {
        let Some((replica, call)) = self.calls.remove(&id) else { return };
        let register = self.registers.entry(replica).or_default();
        let verdict = match (call, reply) {
            (Call::Write { tag }, Ok(Reply::Written(written))) => match written[0] {
                Written::Applied(_) => {
                    findings.hit(Sign::StateWritten);
                    register.observe(Some(&value(tag)), 0)
                }
                Written::Stale => return findings.hit(Sign::StateFenced),
                Written::Overtaken => return findings.hit(Sign::StateOvertaken),
            },
            (Call::Read { visible }, Ok(Reply::Found(found))) if let Found::Entries(entries) = &found[0] => {
                register.observe(entries.first().map(|(_, value)| &**value), visible)
            }
            _ => Ok(()),
        };
        if let Err((invariant, why)) = verdict {
            findings.violate(invariant, Some(node), why);
        }
    }

    /// A controller has applied the whole log.
    pub fn check_ledger(
        &mut self,
        scene: &Scene,
        findings: &mut Findings,
        node: Node,
        ledger: &Ledger,
        thorough: bool,
    ) {
        // Opening the key is slow, so only a look that could find something new is taken.
        let look = (self.registers.values().map(|register| register.logged.len()).sum(), ledger.vault.oldest);
        if self.sent.is_empty() || self.looks.insert(node, look) == Some(look) && !thorough {
            return;
        }
        let Ok(key) = ledger.vault.data_key(scene.machines[node].identity()) else { return };
        for ((workload, replica), register) in &mut self.registers {
            let path = EntryPath {
                workload: workload.clone(),
                replica: *replica,
                key: Bytes::default(),
                name: EntryName::Value(NAME.into()),
            };
            let stored = ledger.state.entries().get(&path);
            if stored.is_some_and(|value| value.generation > 1) {
                findings.hit(Sign::StateUnderALaterKey);
            }
            let plain = stored.and_then(|value| key.decrypt(&path.purpose(), value));
            if let Err((invariant, why)) =
                register.observe(plain.as_deref().map(Vec::as_slice), register.visible)
            {
                findings.violate(invariant, Some(node), format!("{workload}/{replica}: {why}"));
            }
        }
    }
}

impl Register {
    fn last_visible(&self) -> u64 {
        self.logged[..self.visible].last().copied().unwrap_or(0)
    }

    /// A value has been seen, at a time when at least so many writes were `visible`.
    fn observe(&mut self, seen: Option<&[u8]>, visible: usize) -> Result<(), (&'static str, String)> {
        let count = match seen {
            Some(seen) => {
                1 + self.logged.iter().position(|tag| *value(*tag) == *seen).ok_or((
                    "state-is-fenced",
                    "a value that was written under a stale fence has taken effect".into(),
                ))?
            }
            None => 0,
        };
        if count < visible {
            return Err((
                "state-is-linearizable",
                format!("the value is that of write {count}, and write {visible} had been seen"),
            ));
        }
        self.visible = self.visible.max(count);
        Ok(())
    }
}

/// Whether it has certainly ended, or has a successor that certainly has not.
fn is_stale(model: &Model, fence: Fence) -> bool {
    let Some(own) = model.placements.get(&fence) else { return true };
    let mut later = model.placements.all().range(Fence::new(fence.get() + 1)..).map(|(_, other)| other);
    own.ended || later.any(|other| other.replica == own.replica && !other.ended && !other.recovered)
}
