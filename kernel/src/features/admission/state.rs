//! Invitations, and what a token gets the key that shows it. `docs/joining.md` states the rules.

use std::collections::BTreeMap;
use std::time::Duration;

use minicbor::{Decode, Encode};

use super::settings::{Federation, JoinSettings, is_valid};
use crate::api::{FederationInfo, InvitationInfo, InvitationState, JoinInfo, Reply, SigningKeyInfo};
use crate::base::{ClusterId, Error, ErrorCode, Name, NodeId};
use crate::cluster::{ClusterView, Detail, HeldKey, NodeKind, Nodes, Step, Vault};
use crate::features::trust::Trust;
use crate::format::TableId;
use crate::io::{Rows, Single, Table};
use crate::limits;
use crate::model::{Entitlement, JoinPolicy, Stub, Tier, TokenId, Version};

#[derive(Debug)]
pub struct Admissions {
    settings: Single<JoinSettings>,
    invitations: Table<TokenId, InvitationRow>,
    /// The keys that each invitation has let in.
    redemptions: Table<(TokenId, NodeId), ()>,
    federations: Table<Name, Federation>,
}

/// Another cluster's invitation gets a row when it is first redeemed or revoked here.
#[derive(Clone, Debug, Encode, Decode)]
pub struct InvitationRow {
    #[n(0)]
    pub stub: Stub,
    #[n(1)]
    pub used: u32,
    #[n(2)]
    pub revoked: bool,
    /// When this cluster made it. Release 1 did not note that.
    #[n(3)]
    made: Option<Version>,
    /// Its hosts become controllers.
    #[n(4)]
    controller: Option<bool>,
}

#[derive(Clone, Debug, PartialEq, Encode, Decode)]
#[cbor(flat)]
pub enum AdmissionCommand {
    #[n(0)]
    Invite(#[n(0)] Stub),
    #[n(1)]
    Revoke(#[n(0)] Stub),
    /// The leader has checked the signatures. Whether their keys count is checked here.
    #[n(2)]
    Redeem {
        #[n(0)]
        node: NodeId,
        #[n(1)]
        entitlement: Entitlement,
    },
    #[n(3)]
    Rotate {
        #[n(0)]
        key: HeldKey,
        #[n(1)]
        grace: Duration,
    },
    #[n(4)]
    SetPolicy(#[n(0)] JoinPolicy),
    #[n(5)]
    SetSecret {
        #[n(0)]
        key: HeldKey,
        #[n(1)]
        tier: Tier,
    },
    #[n(6)]
    WipeSecret,
    #[n(7)]
    Import {
        #[n(0)]
        name: Name,
        #[n(1)]
        federation: Federation,
    },
    #[n(8)]
    Unfederate(#[n(0)] Name),
    #[n(9)]
    InviteController(#[n(0)] Stub),
}

impl Admissions {
    pub(crate) fn new() -> Self {
        Self {
            settings: Single::new(TableId::JoinSettings, JoinSettings::default()),
            invitations: Table::new(TableId::Invitations),
            redemptions: Table::new(TableId::Redemptions),
            federations: Table::new(TableId::Federations),
        }
    }

    pub(crate) fn tables(&mut self) -> [&mut dyn Rows; 4] {
        [&mut self.settings, &mut self.invitations, &mut self.redemptions, &mut self.federations]
    }

    pub fn settings(&self) -> &JoinSettings {
        &self.settings
    }

    pub fn invitations(&self) -> &BTreeMap<TokenId, InvitationRow> {
        &self.invitations
    }

    pub fn federations(&self) -> &BTreeMap<Name, Federation> {
        &self.federations
    }

    pub(crate) fn found(&mut self, signer: HeldKey) {
        self.settings.edit().signer = Some(signer);
    }

    pub(crate) fn signer_mut(&mut self) -> Option<&mut HeldKey> {
        self.settings.edit().signer.as_mut()
    }

    pub(crate) fn join_secret_mut(&mut self) -> Option<&mut HeldKey> {
        self.settings.edit().secret.as_mut().map(|(key, _)| key)
    }

    /// Everything but a redemption, which goes on to change a tier.
    pub(crate) fn run(
        &mut self,
        step: &mut Step,
        vault: &Vault,
        command: AdmissionCommand,
    ) -> Result<Reply, Error> {
        if let AdmissionCommand::Rotate { key, .. } | AdmissionCommand::SetSecret { key, .. } = &command {
            vault.check_generation(&key.secret)?;
        }
        let settings = self.settings.edit();
        match command {
            AdmissionCommand::Invite(stub) => return self.register(step, stub, false).map(Reply::Invitation),
            AdmissionCommand::InviteController(stub) => {
                return self.register(step, stub, true).map(Reply::Invitation);
            }
            AdmissionCommand::Revoke(stub) => {
                return self.revoke_invitation(step, stub).map(Reply::Invitation);
            }
            AdmissionCommand::Redeem { .. } => unreachable!("the ledger sequences it"),
            AdmissionCommand::Import { name, federation } => return self.import(step, name, federation),
            AdmissionCommand::Unfederate(name) => {
                if self.federations.remove(&name).is_some() {
                    step.record("unfederate", &name, Detail::Nothing);
                }
                return Ok(Reply::Federations(self.federation_infos()));
            }
            AdmissionCommand::Rotate { key, grace } => settings.rotate(step, key, grace)?,
            AdmissionCommand::SetPolicy(policy)
                if policy != JoinPolicy::Invitation && settings.secret.is_none() =>
            {
                return Err(ErrorCode::Conflict
                    .with("there is no join secret; make one with `moorline join-secret new`"));
            }
            AdmissionCommand::SetPolicy(policy) => {
                let before = std::mem::replace(&mut settings.policy, policy);
                step.record("join-policy", "cluster", Detail::JoinPolicy { from: before, to: policy });
            }
            AdmissionCommand::SetSecret { key, tier } => {
                settings.secret = Some((key, tier));
                step.record("join-secret", "cluster", Detail::JoinSecret(tier));
            }
            AdmissionCommand::WipeSecret if settings.policy != JoinPolicy::Invitation => {
                let policy = settings.policy;
                let message = format!(
                    "the join policy `{policy}` needs the secret; run `moorline join-policy invitation` first"
                );
                return Err(ErrorCode::Conflict.with(message));
            }
            AdmissionCommand::WipeSecret => {
                if settings.secret.take().is_some() {
                    step.record("join-secret", "cluster", Detail::Wiped);
                }
            }
        }
        Ok(Reply::Join(self.join_info(step.time_ms)))
    }

    fn import(&mut self, step: &mut Step, name: Name, federation: Federation) -> Result<Reply, Error> {
        if federation.cluster == step.cluster.id {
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
        let detail = Detail::Federated(federation.cluster, federation.tier);
        step.record("federate", &name, detail);
        self.federations.insert(name, federation);
        Ok(Reply::Federations(self.federation_infos()))
    }

    fn federation_of(&self, cluster: ClusterId) -> Option<(&Name, &Federation)> {
        self.federations.iter().find(|(_, federation)| federation.cluster == cluster)
    }

    /// The highest tier that the invitation's signer can give here.
    fn ceiling(&self, cluster: ClusterId, stub: &Stub, now_ms: u64) -> Result<Tier, Error> {
        let signed = |key: &SigningKeyInfo| key.key == stub.signer && is_valid(key, now_ms);
        let why = match self.federation_of(stub.issuer) {
            Some((_, federation)) if federation.keys.iter().any(signed) => return Ok(federation.tier),
            Some((name, _)) => format!(
                "its key is not in the bundle of `{name}`, or its grace is over; import that cluster's bundle again"
            ),
            None if stub.issuer != cluster => {
                "it is another cluster's, whose bundle has not been imported here".into()
            }
            None if self.settings.signing_keys(now_ms).any(|key| signed(&key)) => {
                return Ok(Tier::Pinned);
            }
            None => "the key that signed it has been rotated out; ask for a new one".into(),
        };
        Err(ErrorCode::TokenRefused.with(format!("the invitation is not accepted: {why}")))
    }

    pub(crate) fn join_info(&self, now_ms: u64) -> JoinInfo {
        let settings = &self.settings;
        let secret_tier = settings.secret.as_ref().map(|(_, tier)| *tier);
        JoinInfo {
            policy: settings.policy,
            secret_tier,
            signing_keys: settings.signing_keys(now_ms).collect(),
        }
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

    fn register(&mut self, step: &mut Step, stub: Stub, controller: bool) -> Result<InvitationInfo, Error> {
        self.ceiling(step.cluster.id, &stub, step.time_ms)?;
        let id = stub.id;
        let detail = Detail::Invitation {
            name: stub.offer.name.clone(),
            tier: stub.offer.tier,
            uses: stub.offer.uses,
        };
        self.invitation_mut(step, stub)?.controller = controller.then_some(true);
        step.record(if controller { "invite-controller" } else { "invite" }, &id.to_string(), detail);
        Ok(self.invitation_info(step.cluster.id, &self.invitations[&id], step.time_ms))
    }

    fn revoke_invitation(&mut self, step: &mut Step, stub: Stub) -> Result<InvitationInfo, Error> {
        let id = stub.id;
        if !std::mem::replace(&mut self.invitation_mut(step, stub)?.revoked, true) {
            step.record("revoke", &id.to_string(), Detail::InvitationRevoked);
        }
        Ok(self.invitation_info(step.cluster.id, &self.invitations[&id], step.time_ms))
    }

    /// Its row, made if need be. Making one is when those that have expired are dropped.
    fn invitation_mut(&mut self, step: &Step, stub: Stub) -> Result<&mut InvitationRow, Error> {
        let id = stub.id;
        if !self.invitations.contains_key(&id) {
            let expired = self
                .invitations
                .values()
                .map(|row| &row.stub)
                .filter(|old| old.offer.expires_ms <= step.time_ms);
            let expired: Vec<_> = expired.cloned().collect();
            if self.invitations.len() - expired.len() >= limits::INVITATIONS {
                let message =
                    format!("{} invitations have yet to expire; give one several uses", limits::INVITATIONS);
                return Err(ErrorCode::Limit.with(message));
            }
            for old in expired {
                self.drop_invitation(step.cluster.id, old);
            }
            let made =
                Some(step.cluster.version).filter(|_| stub.issuer == step.cluster.id && !step.of_release_1);
            self.invitations
                .insert(id, InvitationRow { stub, used: 0, revoked: false, made, controller: None });
        }
        Ok(self.invitations.get_mut(&id).expect("it is there"))
    }

    fn drop_invitation(&mut self, cluster: ClusterId, Stub { id, issuer, offer, .. }: Stub) {
        self.invitations.remove(&id);
        let redeemed =
            self.redemptions.range((id, NodeId::LEAST)..).map(|(key, ())| *key).take_while(|key| key.0 == id);
        for key in redeemed.collect::<Vec<_>>() {
            self.redemptions.remove(&key);
        }
        if issuer != cluster {
            self.settings.edit().forgotten_ms = offer.expires_ms.max(self.settings.forgotten_ms);
        }
    }

    pub(crate) fn makes_a_controller(&self, entitlement: &Entitlement) -> bool {
        matches!(entitlement, Entitlement::Invitation(stub) if self.invitations.get(&stub.id).is_some_and(|row| row.controller.is_some()))
    }

    /// Counts one use of a token that has been found good.
    pub(crate) fn redeem(
        &mut self,
        step: &mut Step,
        node: NodeId,
        entitlement: Entitlement,
    ) -> Result<(), Error> {
        let invitation = match entitlement {
            Entitlement::Secret(_) => None,
            Entitlement::Invitation(stub) => {
                let id = stub.id;
                self.invitation_mut(step, stub)?.used += 1;
                self.redemptions.insert((id, node), ());
                Some(id)
            }
        };
        step.record("admit", &node.to_string(), Detail::Admitted(invitation));
        Ok(())
    }

    /// The tier that redeeming would give the node. Nothing, if it is a member that the token does nothing for.
    pub(crate) fn verdict(
        &self,
        view: ClusterView,
        trust: &Trust,
        node: NodeId,
        entitlement: &Entitlement,
        now_ms: u64,
    ) -> Result<Option<Tier>, Error> {
        view.nodes.check_not_revoked(node)?;
        let offered = self.offered_tier(view.cluster.id, node, entitlement, now_ms);
        let row = view.nodes.get(&node);
        let held = row.map_or(Tier::Discovered, |row| row.tier);
        // What the operator has said about this very key outranks a token that anyone could hold.
        let decided =
            trust.is_listed(node) || row.is_some_and(|row| row.overridden || row.kind != NodeKind::Host);
        match offered {
            Ok(tier) if tier > held && !decided => Ok(Some(tier)),
            _ if held > Tier::Discovered => Ok(None),
            Ok(_) => Err(ErrorCode::Conflict
                .with(format!("the operator has made {node} `discovered`, which no token changes"))),
            Err(error) => Err(error),
        }
    }

    /// A key that has lost its trust comes back only by something that the operator did afterwards. The ledger knows no
    /// `discovered` key that the operator did not make so.
    pub(crate) fn check_not_removed(
        &self,
        nodes: &Nodes,
        node: NodeId,
        entitlement: &Entitlement,
    ) -> Result<(), Error> {
        let Some(row) = nodes.get(&node).filter(|row| row.tier == Tier::Discovered) else { return Ok(()) };
        let made = match entitlement {
            Entitlement::Invitation(stub) => {
                self.invitations.get(&stub.id).and_then(|invitation| invitation.made)
            }
            Entitlement::Secret(_) => None,
        };
        if made > row.demoted {
            return Ok(());
        }
        let message =
            "this key was removed from the cluster; it needs an invitation that the cluster has made since";
        Err(ErrorCode::TokenRefused.with(message))
    }

    /// The token's id, if this cluster or one that it trusts made it. Anyone can make others.
    pub(crate) fn recognises(
        &self,
        cluster: ClusterId,
        entitlement: &Entitlement,
        now_ms: u64,
    ) -> Option<TokenId> {
        match entitlement {
            Entitlement::Invitation(stub) => (self.invitations.contains_key(&stub.id)
                || self.ceiling(cluster, stub, now_ms).is_ok())
            .then_some(stub.id),
            Entitlement::Secret(id) => self
                .settings
                .secret
                .as_ref()
                .map(|(key, _)| TokenId::of(cluster, key.public))
                .filter(|own| own == id),
        }
    }

    fn offered_tier(
        &self,
        cluster: ClusterId,
        node: NodeId,
        entitlement: &Entitlement,
        now_ms: u64,
    ) -> Result<Tier, Error> {
        let settings = &self.settings;
        let refused = |why: &str| Err(ErrorCode::TokenRefused.with(why));
        let stub = match (entitlement, &settings.secret) {
            (Entitlement::Invitation(stub), _) => stub,
            _ if settings.policy == JoinPolicy::Invitation => {
                return refused("this cluster accepts only invitations, and no join secret");
            }
            (Entitlement::Secret(id), Some((key, tier))) if *id == TokenId::of(cluster, key.public) => {
                return Ok(*tier);
            }
            (Entitlement::Secret(_), _) => return refused("that is not this cluster's present join secret"),
        };
        let id = stub.id;
        let row = self.invitations.get(&stub.id);
        let foreign = stub.issuer != cluster;
        if row.is_some_and(|row| row.revoked) {
            return Err(ErrorCode::InvitationRevoked.with(format!("the invitation {id} was revoked")));
        }
        if settings.policy == JoinPolicy::Secret {
            return refused("this cluster accepts only its join secret, and no invitation");
        }
        let tier = self.ceiling(cluster, stub, now_ms)?.min(stub.offer.tier);
        let forgotten_ms = if foreign && row.is_none() { settings.forgotten_ms } else { 0 };
        if stub.offer.expires_ms <= now_ms.max(forgotten_ms) {
            return Err(ErrorCode::InvitationExpired
                .with(format!("the invitation {id} has expired; ask for a new one")));
        }
        match row {
            Some(row) if row.stub != *stub => {
                refused("the invitation differs from the one that the cluster knows")
            }
            Some(row) if row.used >= stub.offer.uses || self.redemptions.contains_key(&(id, node)) => {
                Err(ErrorCode::InvitationUsed
                    .with(format!("the invitation {id} has been used; ask for a new one")))
            }
            None if !foreign => refused("this cluster has no record of the invitation; ask for a new one"),
            _ => Ok(tier),
        }
    }

    pub(crate) fn invitation_info(
        &self,
        cluster: ClusterId,
        row: &InvitationRow,
        now_ms: u64,
    ) -> InvitationInfo {
        let Stub { id, issuer, offer, .. } = &row.stub;
        let state = match () {
            _ if row.revoked => InvitationState::Revoked,
            _ if row.used >= offer.uses => InvitationState::Used,
            _ if offer.expires_ms <= now_ms => InvitationState::Expired,
            _ if self.ceiling(cluster, &row.stub, now_ms).is_err() => InvitationState::Void,
            _ => InvitationState::Open,
        };
        let named = || {
            self.federation_of(*issuer).map_or_else(|| hex::encode(issuer.0), |(name, _)| name.to_string())
        };
        InvitationInfo {
            id: id.to_string(),
            name: offer.name.as_ref().map(ToString::to_string),
            tier: offer.tier,
            state,
            expires_ms: offer.expires_ms,
            uses: offer.uses,
            used: row.used,
            issuer: (*issuer != cluster).then(named),
            controller: row.controller.is_some(),
        }
    }
}
