//! The ways in: the join policy, the join secret, and whose signatures count on an invitation.

use std::time::Duration;

use serde::{Deserialize, Serialize};

use super::{AdmissionCommand, HeldKey, Ledger, Step, vault};
use crate::api::{FederationInfo, JoinInfo, Reply, SigningKeyInfo};
use crate::base::{ClusterId, Error, ErrorCode, Name, units};
use crate::limits;
use crate::model::{JoinPolicy, Stub, Tier};

#[derive(Clone, Debug, Default, Serialize, Deserialize)]
pub struct JoinSettings {
    pub policy: JoinPolicy,
    /// Absent until the cluster is founded.
    pub(super) signer: Option<HeldKey>,
    /// Earlier signing keys that are in their grace period.
    retired: Vec<SigningKeyInfo>,
    pub secret: Option<(HeldKey, Tier)>,
    /// The latest expiry of another cluster's invitation that has been dropped. If the leader's clock goes
    /// back, that one must not come back as new, with its revocation and its uses forgotten.
    pub(super) forgotten_ms: u64,
}

#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub struct Federation {
    pub cluster: ClusterId,
    pub keys: Vec<SigningKeyInfo>,
    pub tier: Tier,
}

impl JoinSettings {
    pub fn signer(&self) -> Result<&HeldKey, Error> {
        self.signer.as_ref().ok_or_else(vault::damaged)
    }

    pub(crate) fn signing_keys(&self, now_ms: u64) -> impl Iterator<Item = SigningKeyInfo> {
        let current = self.signer.iter().map(|held| SigningKeyInfo { key: held.public, until_ms: None });
        current.chain(self.retired.iter().rev().filter(move |key| is_valid(key, now_ms)).cloned())
    }
}

fn is_valid(key: &SigningKeyInfo, now_ms: u64) -> bool {
    key.until_ms.is_none_or(|until| now_ms < until)
}

impl Ledger {
    pub(super) fn run_admission(
        &mut self,
        command: AdmissionCommand,
        step: &mut Step,
    ) -> Result<Reply, Error> {
        if let AdmissionCommand::Rotate { key, .. } | AdmissionCommand::SetSecret { key, .. } = &command {
            self.check_generation(&key.secret)?;
        }
        let door = &mut self.cluster.door;
        match command {
            AdmissionCommand::Invite(stub) => return self.register(step, stub).map(Reply::Invitation),
            AdmissionCommand::Revoke(stub) => {
                return self.revoke_invitation(step, stub).map(Reply::Invitation);
            }
            AdmissionCommand::Redeem { node, entitlement } => {
                return self.redeem(step, node, entitlement).map(|()| Reply::Done);
            }
            AdmissionCommand::Import { name, federation } => return self.import(step, name, federation),
            AdmissionCommand::Unfederate(name) => {
                if self.federations.remove(&name).is_some() {
                    self.record(step, "unfederate", &name, String::new());
                }
                return Ok(Reply::Federations(self.federation_infos()));
            }
            AdmissionCommand::Rotate { key, grace } => self.rotate(step, key, grace)?,
            AdmissionCommand::SetPolicy(policy)
                if policy != JoinPolicy::Invitation && door.secret.is_none() =>
            {
                return Err(ErrorCode::Conflict
                    .with("there is no join secret; make one with `moorline join-secret new`"));
            }
            AdmissionCommand::SetPolicy(policy) => {
                let before = std::mem::replace(&mut door.policy, policy);
                self.record(step, "join-policy", "cluster", format!("{before} -> {policy}"));
            }
            AdmissionCommand::SetSecret { key, tier } => {
                door.secret = Some((key, tier));
                self.record(step, "join-secret", "cluster", format!("new, for the tier {tier}"));
            }
            AdmissionCommand::WipeSecret if door.policy != JoinPolicy::Invitation => {
                let policy = door.policy;
                let message = format!(
                    "the join policy `{policy}` needs the secret; run `moorline join-policy invitation` first"
                );
                return Err(ErrorCode::Conflict.with(message));
            }
            AdmissionCommand::WipeSecret => {
                if door.secret.take().is_some() {
                    self.record(step, "join-secret", "cluster", "wiped".into());
                }
            }
        }
        Ok(Reply::Join(self.join_info(step.time_ms)))
    }

    /// The grace bounds every earlier key, so one rotation without any ends them all.
    fn rotate(&mut self, step: &mut Step, key: HeldKey, grace: Duration) -> Result<(), Error> {
        let (now_ms, end) = (step.time_ms, step.time_ms.saturating_add(grace.as_millis() as u64));
        let shortened = |old: SigningKeyInfo| SigningKeyInfo {
            until_ms: Some(old.until_ms.map_or(end, |until| until.min(end))),
            ..old
        };
        let door = &mut self.cluster.door;
        let mut retired: Vec<_> =
            door.signing_keys(now_ms).map(shortened).filter(|old| is_valid(old, now_ms)).collect();
        if retired.len() > limits::SIGNING_KEYS {
            let message = format!(
                "{} keys are in their grace period already; wait, or give no grace",
                limits::SIGNING_KEYS
            );
            return Err(ErrorCode::Limit.with(message));
        }
        retired.reverse();
        let detail = format!("to {}, with a grace of {}", key.public, units::duration(grace));
        (door.signer, door.retired) = (Some(key), retired);
        self.record(step, "rotate", "signing key", detail);
        Ok(())
    }

    fn import(&mut self, step: &mut Step, name: Name, federation: Federation) -> Result<Reply, Error> {
        if federation.cluster == self.cluster.id {
            return Err(ErrorCode::Conflict.with("that is this cluster's own bundle"));
        }
        if let Some((other, _)) = self.federation_of(federation.cluster).filter(|(other, _)| **other != name)
        {
            return Err(
                ErrorCode::Conflict.with(format!("that cluster is imported as `{other}`; remove that first"))
            );
        }
        if self.federations.len() >= limits::FEDERATIONS && !self.federations.contains_key(&name) {
            return Err(
                ErrorCode::Limit.with(format!("at most {} clusters can be imported", limits::FEDERATIONS))
            );
        }
        let detail =
            format!("cluster {}, up to the tier {}", hex::encode(federation.cluster.0), federation.tier);
        self.record(step, "federate", &name, detail);
        self.federations.insert(name, federation);
        Ok(Reply::Federations(self.federation_infos()))
    }

    pub(super) fn federation_of(&self, cluster: ClusterId) -> Option<(&Name, &Federation)> {
        self.federations.iter().find(|(_, federation)| federation.cluster == cluster)
    }

    /// The highest tier that the invitation's signer can give here.
    pub(super) fn ceiling(&self, stub: &Stub, now_ms: u64) -> Result<Tier, Error> {
        let signed = |key: &SigningKeyInfo| key.key == stub.signer && is_valid(key, now_ms);
        let why = match self.federation_of(stub.issuer) {
            Some((_, federation)) if federation.keys.iter().any(signed) => return Ok(federation.tier),
            Some((name, _)) => format!(
                "its key is not in the bundle of `{name}`, or its grace is over; import that cluster's bundle again"
            ),
            None if stub.issuer != self.cluster.id => {
                "it is another cluster's, whose bundle has not been imported here".into()
            }
            None if self.cluster.door.signing_keys(now_ms).any(|key| signed(&key)) => {
                return Ok(Tier::Pinned);
            }
            None => "the key that signed it has been rotated out; ask for a new one".into(),
        };
        Err(ErrorCode::TokenRefused.with(format!("the invitation is not accepted: {why}")))
    }

    pub(crate) fn join_info(&self, now_ms: u64) -> JoinInfo {
        let door = &self.cluster.door;
        let secret_tier = door.secret.as_ref().map(|(_, tier)| *tier);
        JoinInfo { policy: door.policy, secret_tier, signing_keys: door.signing_keys(now_ms).collect() }
    }

    pub(crate) fn federation_infos(&self) -> Vec<FederationInfo> {
        let info = |(name, Federation { cluster, keys, tier }): (&Name, &Federation)| FederationInfo {
            name: name.to_string(),
            cluster: hex::encode(cluster.0),
            keys: keys.clone(),
            tier: *tier,
        };
        self.federations.iter().map(info).collect()
    }
}
