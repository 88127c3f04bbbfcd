//! Invitations, and what a token gets the key that shows it. `docs/joining.md` states the rules.

use serde::{Deserialize, Serialize};

use super::{Ledger, NodeKind, Step};
use crate::api::{InvitationInfo, InvitationState};
use crate::base::{Error, ErrorCode, NodeId};
use crate::limits;
use crate::model::{Entitlement, JoinPolicy, Stub, Tier, TokenId};

/// Another cluster's invitation gets a row when it is first redeemed or revoked here.
#[derive(Clone, Debug, Serialize, Deserialize)]
pub struct InvitationRow {
    pub stub: Stub,
    pub used: u32,
    pub revoked: bool,
}

impl Ledger {
    pub(super) fn register(&mut self, step: &mut Step, stub: Stub) -> Result<InvitationInfo, Error> {
        self.ceiling(&stub, step.time_ms)?;
        let (id, offer) = (stub.id, &stub.offer);
        let name = offer.name.as_ref().map(|name| format!("{name}, ")).unwrap_or_default();
        let detail = format!("{name}tier {}, uses {}", offer.tier, offer.uses);
        self.invitation_mut(step, stub)?;
        self.record(step, "invite", &id.to_string(), detail);
        Ok(self.invitation_info(&self.invitations[&id], step.time_ms))
    }

    pub(super) fn revoke_invitation(&mut self, step: &mut Step, stub: Stub) -> Result<InvitationInfo, Error> {
        let id = stub.id;
        if !std::mem::replace(&mut self.invitation_mut(step, stub)?.revoked, true) {
            self.record(step, "revoke", &id.to_string(), "invitation".into());
        }
        Ok(self.invitation_info(&self.invitations[&id], step.time_ms))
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
            expired.into_iter().for_each(|old| self.drop_invitation(old));
            self.invitations.insert(id, InvitationRow { stub, used: 0, revoked: false });
        }
        Ok(self.invitations.get_mut(&id).expect("it is there"))
    }

    fn drop_invitation(&mut self, Stub { id, issuer, offer, .. }: Stub) {
        self.invitations.remove(&id);
        let redeemed =
            self.redemptions.range((id, NodeId::LEAST)..).map(|(key, ())| *key).take_while(|key| key.0 == id);
        for key in redeemed.collect::<Vec<_>>() {
            self.redemptions.remove(&key);
        }
        if issuer != self.cluster.id {
            self.cluster.door.forgotten_ms = offer.expires_ms.max(self.cluster.door.forgotten_ms);
        }
    }

    pub(super) fn redeem(
        &mut self,
        step: &mut Step,
        node: NodeId,
        entitlement: Entitlement,
    ) -> Result<(), Error> {
        let Some(tier) = self.verdict(node, &entitlement, step.time_ms)? else { return Ok(()) };
        self.check_room(usize::from(!self.nodes.contains_key(&node)), 0)?;
        let detail = match entitlement {
            Entitlement::Secret(_) => "with the join secret".into(),
            Entitlement::Invitation(stub) => {
                let id = stub.id;
                self.invitation_mut(step, stub)?.used += 1;
                self.redemptions.insert((id, node), ());
                format!("with the invitation {id}")
            }
        };
        self.record(step, "admit", &node.to_string(), detail);
        self.set_tier(step, node, tier);
        self.node_mut(step, node).invited = true;
        Ok(())
    }

    /// The tier that redeeming would give the node. Nothing, if it is a member that the token does nothing for.
    pub(crate) fn verdict(
        &self,
        node: NodeId,
        entitlement: &Entitlement,
        now_ms: u64,
    ) -> Result<Option<Tier>, Error> {
        self.check_not_revoked(node)?;
        let (offered, row) = (self.offered_tier(node, entitlement, now_ms), self.nodes.get(&node));
        let held = row.map_or(Tier::Discovered, |row| row.tier);
        // What the operator has said about this very key outranks a token that anyone could hold.
        let decided = self.resolved.contains_key(&node)
            || row.is_some_and(|row| row.overridden || row.kind != NodeKind::Host);
        match offered {
            Ok(tier) if tier > held && !decided => Ok(Some(tier)),
            _ if held > Tier::Discovered => Ok(None),
            Ok(_) => Err(ErrorCode::Conflict
                .with(format!("the operator has made {node} `discovered`, which no token changes"))),
            Err(error) => Err(error),
        }
    }

    /// The token's id, if this cluster or one that it trusts made it. Anyone can make others.
    pub(crate) fn recognises(&self, entitlement: &Entitlement, now_ms: u64) -> Option<TokenId> {
        match entitlement {
            Entitlement::Invitation(stub) => (self.invitations.contains_key(&stub.id)
                || self.ceiling(stub, now_ms).is_ok())
            .then_some(stub.id),
            Entitlement::Secret(id) => self
                .cluster
                .door
                .secret
                .as_ref()
                .map(|(key, _)| TokenId::of(self.cluster.id, key.public))
                .filter(|own| own == id),
        }
    }

    fn offered_tier(&self, node: NodeId, entitlement: &Entitlement, now_ms: u64) -> Result<Tier, Error> {
        let (door, refused) = (&self.cluster.door, |why: &str| Err(ErrorCode::TokenRefused.with(why)));
        let stub = match (entitlement, &door.secret) {
            (Entitlement::Invitation(stub), _) => stub,
            _ if door.policy == JoinPolicy::Invitation => {
                return refused("this cluster accepts only invitations, and no join secret");
            }
            (Entitlement::Secret(id), Some((key, tier)))
                if *id == TokenId::of(self.cluster.id, key.public) =>
            {
                return Ok(*tier);
            }
            (Entitlement::Secret(_), _) => return refused("that is not this cluster's present join secret"),
        };
        let (id, row) = (stub.id, self.invitations.get(&stub.id));
        let foreign = stub.issuer != self.cluster.id;
        if row.is_some_and(|row| row.revoked) {
            return Err(ErrorCode::InvitationRevoked.with(format!("the invitation {id} was revoked")));
        }
        if door.policy == JoinPolicy::Secret {
            return refused("this cluster accepts only its join secret, and no invitation");
        }
        let tier = self.ceiling(stub, now_ms)?.min(stub.offer.tier);
        let forgotten_ms = if foreign && row.is_none() { door.forgotten_ms } else { 0 };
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

    pub(crate) fn invitation_info(&self, row: &InvitationRow, now_ms: u64) -> InvitationInfo {
        let Stub { id, issuer, offer, .. } = &row.stub;
        let state = match () {
            _ if row.revoked => InvitationState::Revoked,
            _ if row.used >= offer.uses => InvitationState::Used,
            _ if offer.expires_ms <= now_ms => InvitationState::Expired,
            _ if self.ceiling(&row.stub, now_ms).is_err() => InvitationState::Void,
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
            issuer: (*issuer != self.cluster.id).then(named),
        }
    }
}
