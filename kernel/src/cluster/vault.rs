//! The cluster's data key, which the ledger holds only sealed to each controller.

use std::collections::BTreeMap;
use std::ops::Deref;

use minicbor::{Decode, Encode};

use super::audit_detail::Detail;
use super::step::Step;
use crate::api::DataKeyInfo;
use crate::base::{DataKey, Encrypted, Entropy, Error, ErrorCode, Identity, NodeId, Wrap};
use crate::format::TableId;
use crate::io::{Rows, Single};

#[derive(Debug)]
pub struct Vault(Single<VaultRow>);

#[derive(Clone, Debug, Encode, Decode)]
pub struct VaultRow {
    /// The data key, for each controller.
    #[n(0)]
    pub wraps: BTreeMap<NodeId, Wrap>,
    /// The generations in each wrap.
    #[n(1)]
    pub oldest: u32,
    #[n(2)]
    pub newest: u32,
    /// Another is to begin.
    #[n(3)]
    pub due: bool,
}

/// What a cluster is founded with.
#[derive(Clone, Debug, PartialEq, Encode, Decode)]
pub struct FirstKeys {
    #[n(0)]
    wraps: BTreeMap<NodeId, Wrap>,
    #[n(1)]
    pub signer: HeldKey,
}

/// An Ed25519 key whose secret half is encrypted under the data key.
#[derive(Clone, Debug, PartialEq, Encode, Decode)]
pub struct HeldKey {
    #[n(0)]
    pub public: NodeId,
    #[n(1)]
    pub secret: Encrypted,
}

impl Vault {
    pub(crate) fn new() -> Self {
        Self(Single::new(
            TableId::Vault,
            VaultRow { wraps: BTreeMap::new(), oldest: 1, newest: 1, due: false },
        ))
    }

    pub(crate) fn tables(&mut self) -> [&mut dyn Rows; 1] {
        [&mut self.0]
    }

    pub fn data_key(&self, controller: &Identity) -> Result<DataKey, Error> {
        self.wraps
            .get(&controller.id())
            .and_then(|wrap| DataKey::unwrap(wrap, controller))
            .ok_or_else(damaged)
    }

    /// Returns the first signing key.
    pub(crate) fn found(&mut self, keys: FirstKeys) -> HeldKey {
        self.0.edit().wraps = keys.wraps;
        keys.signer
    }

    pub(crate) fn add_controller(&mut self, node: NodeId, wrap: Wrap) {
        self.0.edit().wraps.insert(node, wrap);
    }

    /// It knows the data key, so that must change.
    pub(crate) fn remove_controller(&mut self, node: NodeId) {
        let row = self.0.edit();
        row.wraps.remove(&node);
        row.due = true;
    }

    pub(crate) fn ask_for_rotation(&mut self, step: &mut Step) {
        self.0.edit().due = true;
        step.record("rotate", "data key", Detail::RotationAsked);
    }

    pub(crate) fn begin_rotation(&mut self, step: &mut Step, wraps: BTreeMap<NodeId, Wrap>) {
        let newest = self.newest + 1;
        if self.fits(&wraps, newest) {
            *self.0.edit() = VaultRow { wraps, oldest: self.oldest, newest, due: false };
            step.record("rotate", "data key", Detail::RotationBegun(newest));
        }
    }

    /// Nothing is under an earlier generation any more.
    pub(crate) fn finish_rotation(&mut self, step: &mut Step, wraps: BTreeMap<NodeId, Wrap>) {
        if self.fits(&wraps, self.newest) {
            let row = self.0.edit();
            row.wraps = wraps;
            row.oldest = row.newest;
            step.record("rotate", "data key", Detail::RotationDone(row.newest));
        }
    }

    pub(crate) fn info(&self) -> DataKeyInfo {
        DataKeyInfo { generation: self.newest + u32::from(self.due), oldest_generation: self.oldest }
    }

    /// Whether these can take the place of the present wraps.
    fn fits(&self, wraps: &BTreeMap<NodeId, Wrap>, generation: u32) -> bool {
        wraps.keys().eq(self.wraps.keys()) && wraps.values().all(|wrap| wrap.generation == generation)
    }

    /// A command may have waited through a whole rotation. What it holds could then never be opened.
    pub(crate) fn check_generation(&self, value: &Encrypted) -> Result<(), Error> {
        (value.generation >= self.oldest).then_some(()).ok_or_else(rotated)
    }
}

impl Deref for Vault {
    type Target = VaultRow;

    fn deref(&self) -> &VaultRow {
        &self.0
    }
}

impl FirstKeys {
    /// Each founder comes with its opener.
    pub fn new(founders: impl Iterator<Item = (NodeId, NodeId)>, entropy: &mut Entropy) -> Self {
        let key = DataKey::new(entropy.bytes());
        let wraps = founders.map(|(node, opener)| (node, key.wrap(opener, entropy))).collect();
        Self { wraps, signer: HeldKey::new(&key, entropy) }
    }
}

impl HeldKey {
    pub fn new(key: &DataKey, entropy: &mut Entropy) -> Self {
        let identity = Identity::from_secret(&entropy.bytes());
        let public = identity.id();
        Self { public, secret: key.encrypt(&purpose(public), &identity.secret(), entropy) }
    }

    pub(crate) fn purpose(&self) -> String {
        purpose(self.public)
    }

    pub fn open(&self, key: &DataKey) -> Result<Identity, Error> {
        let secret = key.decrypt(&self.purpose(), &self.secret).and_then(|secret| secret[..].try_into().ok());
        secret.map(|secret| Identity::from_secret(&secret)).ok_or_else(damaged)
    }
}

fn purpose(public: NodeId) -> String {
    format!("moorline/held-key/1 {public}")
}

pub(crate) fn damaged() -> Error {
    ErrorCode::Damaged.with("this controller cannot open the cluster's data key, or what is kept under it")
}

pub(crate) fn rotated() -> Error {
    ErrorCode::Busy.with("the data key was rotated meanwhile, and nothing was changed; ask again")
}
