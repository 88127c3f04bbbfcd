//! Moving everything under the data key to a new generation of it.
//!
//! `Begin` seals a new generation to the controllers, beside the old. `Move` re-encrypts some values. `Finish`
//! drops the old generations once nothing is under them. Every value can be opened after each step, and the
//! ledger alone says which step is next, so any leader can carry on.

use std::collections::BTreeMap;

use serde::{Deserialize, Serialize};

use super::{Ledger, Step};
use crate::access::Credential;
use crate::api::DataKeyInfo;
use crate::base::{Encrypted, Error, ErrorCode, NodeId, Wrap};
use crate::model::SecretName;

#[derive(Clone, Debug, Serialize, Deserialize)]
pub struct Vault {
    /// The data key, for each controller.
    pub wraps: BTreeMap<NodeId, Wrap>,
    /// The generations in each wrap.
    pub oldest: u32,
    pub newest: u32,
    /// Another is to begin.
    pub due: bool,
    /// The highest revision of a secret whose row has been dropped. A new one starts above it.
    pub(super) forgotten_revision: u64,
}

#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub enum RotationCommand {
    Ask,
    Begin(BTreeMap<NodeId, Wrap>),
    Move(Vec<(Slot, Encrypted)>),
    Finish(BTreeMap<NodeId, Wrap>),
}

/// A place in the ledger that holds something encrypted.
#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub enum Slot {
    SigningKey,
    JoinSecret,
    Ingress,
    Secret(SecretName),
}

impl Vault {
    pub(super) const EMPTY: Self =
        Self { wraps: BTreeMap::new(), oldest: 1, newest: 1, due: false, forgotten_revision: 0 };

    pub(crate) fn info(&self) -> DataKeyInfo {
        DataKeyInfo { generation: self.newest + u32::from(self.due), oldest_generation: self.oldest }
    }

    /// Whether these can take the place of the present wraps.
    fn fits(&self, wraps: &BTreeMap<NodeId, Wrap>, generation: u32) -> bool {
        wraps.keys().eq(self.wraps.keys()) && wraps.values().all(|wrap| wrap.generation == generation)
    }
}

impl Ledger {
    pub(super) fn run_rotation(&mut self, command: RotationCommand, step: &mut Step) {
        let newest = self.cluster.vault.newest;
        match command {
            RotationCommand::Ask => {
                self.cluster.vault.due = true;
                self.record(step, "rotate", "data key", "asked for".into());
            }
            RotationCommand::Begin(wraps) if self.cluster.vault.fits(&wraps, newest + 1) => {
                let vault = &mut self.cluster.vault;
                (vault.wraps, vault.newest, vault.due) = (wraps, newest + 1, false);
                self.record(step, "rotate", "data key", format!("generation {} begun", newest + 1));
            }
            RotationCommand::Move(values) => {
                for (slot, value) in values.into_iter().filter(|(_, value)| value.generation == newest) {
                    self.slot_mut(&slot)
                        .filter(|old| old.generation < newest)
                        .into_iter()
                        .for_each(|old| *old = value.clone());
                }
            }
            RotationCommand::Finish(wraps)
                if self.cluster.vault.fits(&wraps, newest) && self.unrotated().next().is_none() =>
            {
                (self.cluster.vault.wraps, self.cluster.vault.oldest) = (wraps, newest);
                self.record(step, "rotate", "data key", format!("generation {newest} alone remains"));
            }
            RotationCommand::Begin(_) | RotationCommand::Finish(_) => {}
        }
    }

    /// What is under an earlier generation than the newest, each with its purpose.
    pub fn unrotated(&self) -> impl Iterator<Item = (Slot, String, &Encrypted)> {
        let (door, ingress) = (&self.cluster.door, &self.cluster.ingress);
        let held = [
            (Slot::SigningKey, door.signer.as_ref()),
            (Slot::JoinSecret, door.secret.as_ref().map(|(key, _)| key)),
        ];
        let held = held.into_iter().filter_map(|(slot, key)| Some((slot, key?.purpose(), &key?.secret)));
        let ingress =
            ingress.holder.iter().map(|(_, value)| (Slot::Ingress, Credential::PURPOSE.to_owned(), value));
        let is_old = |value: &Encrypted| value.generation < self.cluster.vault.newest;
        let secrets = self.secrets.iter().filter_map(move |(name, row)| {
            row.value
                .as_ref()
                .filter(|value| is_old(value))
                .map(|value| (Slot::Secret(name.clone()), name.purpose(), value))
        });
        held.chain(ingress).filter(move |(_, _, value)| is_old(value)).chain(secrets)
    }

    fn slot_mut(&mut self, slot: &Slot) -> Option<&mut Encrypted> {
        match slot {
            Slot::SigningKey => Some(&mut self.cluster.door.signer.as_mut()?.secret),
            Slot::JoinSecret => Some(&mut self.cluster.door.secret.as_mut()?.0.secret),
            Slot::Ingress => Some(&mut self.cluster.ingress.holder.as_mut()?.1),
            Slot::Secret(name) => self.secrets.get_mut(name)?.value.as_mut(),
        }
    }

    /// A command may have waited through a whole rotation. What it holds could then never be opened.
    pub(super) fn check_generation(&self, value: &Encrypted) -> Result<(), Error> {
        (value.generation >= self.cluster.vault.oldest).then_some(()).ok_or_else(rotated)
    }
}

pub(super) fn rotated() -> Error {
    ErrorCode::Busy.with("the data key was rotated meanwhile, and nothing was changed; ask again")
}
