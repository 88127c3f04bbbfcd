//! The operator's calls about who may join. Keys are made and opened here, before anything is proposed.

use std::time::Duration;

use super::leader::Leader;
use super::requests::Handling::{self, Answer, Propose};
use crate::api::{AdmissionRequest, InvitationInfo, JoinToken, Reply, TrustBundle};
use crate::base::{Addr, Entropy, Error, ErrorCode, Identity, NodeId, clip};
use crate::io::Io;
use crate::ledger::{AdmissionCommand, Command, Federation, HeldKey, Ledger};
use crate::limits;
use crate::model::{JoinPolicy, Offer, Stub, Tier, Token};

impl Leader {
    pub fn admission(
        &self,
        io: &Io,
        ledger: &Ledger,
        request: AdmissionRequest,
        entropy: &mut Entropy,
    ) -> Result<Handling, Error> {
        let (door, now_ms) = (&ledger.cluster.door, io.wall_ms);
        let mut new_key = || ledger.data_key(&self.identity).map(|key| HeldKey::new(&key, entropy));
        let command = match request {
            AdmissionRequest::Draft { name, tier, life, uses } => {
                check_tier(tier)?;
                check_life("an invitation lasts from 1s to ten years", life, Duration::from_secs(1))?;
                if !(1..=limits::NODES).contains(&(uses as usize)) {
                    return Err(
                        ErrorCode::Invalid.with(format!("an invitation has 1 to {} uses", limits::NODES))
                    );
                }
                if door.policy == JoinPolicy::Secret {
                    return Err(
                        ErrorCode::Conflict.with("the join policy is `secret`, which accepts no invitation")
                    );
                }
                let offer = Offer { name, tier, expires_ms: now_ms + life.as_millis() as u64, uses };
                return self.token(io, ledger, &Identity::from_secret(&entropy.bytes()), Some(offer));
            }
            AdmissionRequest::Secret => {
                let missing = || {
                    ErrorCode::NotFound
                        .with("there is no join secret; make one with `moorline join-secret new`")
                };
                let (secret, _) = door.secret.as_ref().ok_or_else(missing)?;
                return self.token(io, ledger, &secret.open(&ledger.data_key(&self.identity)?)?, None);
            }
            AdmissionRequest::Invitations => {
                let mut all: Vec<_> =
                    ledger.invitations.values().map(|row| ledger.invitation_info(row, now_ms)).collect();
                all.sort_by_key(|info: &InvitationInfo| info.expires_ms);
                return Ok(Answer(Reply::Invitations(all)));
            }
            AdmissionRequest::Policy => return Ok(Answer(Reply::Join(ledger.join_info(now_ms)))),
            AdmissionRequest::Federations => {
                return Ok(Answer(Reply::Federations(ledger.federation_infos())));
            }
            AdmissionRequest::Export { name } => {
                let cluster = hex::encode(ledger.cluster.id.0);
                let name = name.map_or_else(|| format!("cluster-{}", &cluster[..8]), |name| name.to_string());
                return Ok(Answer(Reply::Bundle(TrustBundle {
                    name,
                    cluster,
                    keys: door.signing_keys(now_ms).collect(),
                })));
            }
            AdmissionRequest::Register(stub) => AdmissionCommand::Invite(stub),
            AdmissionRequest::Revoke(which) => AdmissionCommand::Revoke(find(ledger, &which)?.clone()),
            AdmissionRequest::RevokeToken(stub) => AdmissionCommand::Revoke(stub),
            AdmissionRequest::Rotate { grace } => {
                check_life("a grace lasts at most ten years", grace, Duration::ZERO)?;
                AdmissionCommand::Rotate { key: new_key()?, grace }
            }
            AdmissionRequest::SetPolicy(policy) => AdmissionCommand::SetPolicy(policy),
            AdmissionRequest::NewSecret { tier } => {
                AdmissionCommand::SetSecret { tier: check_tier(tier)?, key: new_key()? }
            }
            AdmissionRequest::WipeSecret => AdmissionCommand::WipeSecret,
            AdmissionRequest::Import { bundle, tier } => {
                let (name, cluster) = bundle.validate()?;
                AdmissionCommand::Import {
                    name,
                    federation: Federation { cluster, keys: bundle.keys, tier: check_tier(tier)? },
                }
            }
            AdmissionRequest::Unfederate(name) => AdmissionCommand::Unfederate(name),
        };
        Ok(Propose(Command::Admission(command)))
    }

    fn token(
        &self,
        io: &Io,
        ledger: &Ledger,
        holder: &Identity,
        offer: Option<Offer>,
    ) -> Result<Handling, Error> {
        let seats = ledger.cluster.membership.seats.keys();
        let controllers: Vec<(NodeId, Vec<Addr>)> =
            seats.map(|id| (*id, self.addresses(io, ledger, *id))).collect();
        if controllers.iter().all(|(_, addrs)| addrs.is_empty()) {
            return Err(ErrorCode::Conflict
                .with("no controller has an address that a host could dial; start one with --listen"));
        }
        let signer = ledger.cluster.door.signer()?.open(&ledger.data_key(&self.identity)?)?;
        let token = Token::new(ledger.cluster.id, &signer, holder, controllers, offer);
        Ok(Answer(Reply::Token(JoinToken(token.to_text()))))
    }
}

fn check_tier(tier: Tier) -> Result<Tier, Error> {
    let useless = || ErrorCode::Invalid.with("a token gives the tier `paired` or `pinned`");
    (tier > Tier::Discovered).then_some(tier).ok_or_else(useless)
}

fn check_life(rule: &str, life: Duration, least: Duration) -> Result<(), Error> {
    (least..=limits::INVITATION_LIFE)
        .contains(&life)
        .then_some(())
        .ok_or_else(|| ErrorCode::Invalid.with(rule))
}

/// By the start of its id, or by its name. Of several with one name, the one that is still of use.
fn find<'a>(ledger: &'a Ledger, text: &str) -> Result<&'a Stub, Error> {
    let start = text.trim().to_ascii_lowercase();
    let meant = |stub: &Stub| {
        stub.offer.name.as_deref() == Some(text)
            || (start.len() >= limits::ID_PART && stub.id.to_string().starts_with(&start))
    };
    let mut found: Vec<_> = ledger.invitations.values().filter(|row| meant(&row.stub)).collect();
    if found.len() > 1 && found.iter().any(|row| !row.revoked && row.used < row.stub.offer.uses) {
        found.retain(|row| !row.revoked && row.used < row.stub.offer.uses);
    }
    match found[..] {
        [row] => Ok(&row.stub),
        [a, b, ..] => Err(ErrorCode::Ambiguous.with(format!(
            "`{}` matches both {} and {}",
            clip(text, 80),
            a.stub.id,
            b.stub.id
        ))),
        [] => Err(ErrorCode::NotFound
            .with(format!("there is no invitation `{}`; `moorline invite ls` shows them", clip(text, 40)))),
    }
}
