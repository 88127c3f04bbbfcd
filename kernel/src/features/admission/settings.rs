//! The ways in: the join policy, the join secret, and whose signatures count on an invitation.

use std::time::Duration;

use minicbor::{Decode, Encode};

use crate::api::SigningKeyInfo;
use crate::base::{ClusterId, Error, ErrorCode};
use crate::cluster::{Detail, HeldKey, Step, damaged};
use crate::limits;
use crate::model::{JoinPolicy, Tier};

#[derive(Clone, Debug, Default, Encode, Decode)]
pub struct JoinSettings {
    #[n(0)]
    pub policy: JoinPolicy,
    /// Absent until the cluster is founded.
    #[n(1)]
    pub(crate) signer: Option<HeldKey>,
    /// Earlier signing keys that are in their grace period.
    #[n(2)]
    retired: Vec<SigningKeyInfo>,
    #[n(3)]
    pub secret: Option<(HeldKey, Tier)>,
    /// The latest expiry of another cluster's invitation that has been dropped. If the leader's clock goes
    /// back, that one must not come back as new, with its revocation and its uses forgotten.
    #[n(4)]
    pub(crate) forgotten_ms: u64,
}

#[derive(Clone, Debug, PartialEq, Encode, Decode)]
pub struct Federation {
    #[n(0)]
    pub cluster: ClusterId,
    #[n(1)]
    pub keys: Vec<SigningKeyInfo>,
    #[n(2)]
    pub tier: Tier,
}

impl JoinSettings {
    pub fn signer(&self) -> Result<&HeldKey, Error> {
        self.signer.as_ref().ok_or_else(damaged)
    }

    /// The grace bounds every earlier key, so one rotation without any ends them all.
    pub(super) fn rotate(&mut self, step: &mut Step, key: HeldKey, grace: Duration) -> Result<(), Error> {
        let now_ms = step.time_ms;
        let end = now_ms.saturating_add(grace.as_millis() as u64);
        let shortened = |old: SigningKeyInfo| SigningKeyInfo {
            until_ms: Some(old.until_ms.map_or(end, |until| until.min(end))),
            ..old
        };
        let mut retired: Vec<_> =
            self.signing_keys(now_ms).map(shortened).filter(|old| is_valid(old, now_ms)).collect();
        if retired.len() > limits::SIGNING_KEYS {
            let message = format!(
                "{} keys are in their grace period already; wait, or give no grace",
                limits::SIGNING_KEYS
            );
            return Err(ErrorCode::Limit.with(message));
        }
        retired.reverse();
        step.record("rotate", "signing key", Detail::SigningKey { key: key.public, grace });
        self.signer = Some(key);
        self.retired = retired;
        Ok(())
    }

    pub(crate) fn signing_keys(&self, now_ms: u64) -> impl Iterator<Item = SigningKeyInfo> {
        let current = self.signer.iter().map(|held| SigningKeyInfo { key: held.public, until_ms: None });
        current.chain(self.retired.iter().rev().filter(move |key| is_valid(key, now_ms)).cloned())
    }
}

pub(crate) fn is_valid(key: &SigningKeyInfo, now_ms: u64) -> bool {
    key.until_ms.is_none_or(|until| now_ms < until)
}
