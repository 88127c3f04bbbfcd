//! The cluster's data key, which the ledger holds only sealed to each controller, and the keys kept under it.

use std::collections::BTreeMap;

use serde::{Deserialize, Serialize};

use super::Ledger;
use crate::base::{DataKey, Encrypted, Entropy, Error, ErrorCode, Identity, NodeId, Wrap};

/// What a cluster is founded with.
#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub struct FirstKeys {
    wraps: BTreeMap<NodeId, Wrap>,
    pub signer: HeldKey,
}

/// An Ed25519 key whose secret half is encrypted under the data key.
#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub struct HeldKey {
    pub public: NodeId,
    pub(super) secret: Encrypted,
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

    pub(super) fn purpose(&self) -> String {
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

impl Ledger {
    pub(super) fn take_first_keys(&mut self, FirstKeys { wraps, signer }: FirstKeys) {
        (self.cluster.vault.wraps, self.cluster.door.signer) = (wraps, Some(signer));
    }

    pub fn data_key(&self, controller: &Identity) -> Result<DataKey, Error> {
        self.cluster
            .vault
            .wraps
            .get(&controller.id())
            .and_then(|wrap| DataKey::unwrap(wrap, controller))
            .ok_or_else(damaged)
    }
}
