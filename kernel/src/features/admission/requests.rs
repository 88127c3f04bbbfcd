//! The operator's calls about who may join. Keys are made and opened here, before anything is proposed.

use std::time::Duration;

use super::settings::Federation;
use super::state::{AdmissionCommand, Admissions};
use crate::api::{AdmissionRequest, InvitationInfo, JoinToken, Reply, TrustBundle};
use crate::base::{Addr, Entropy, Error, ErrorCode, Identity, NodeId, clip};
use crate::cluster::Handling::{self, Answer, Propose};
use crate::cluster::{ClusterView, Fleet, HeldKey};
use crate::io::Io;
use crate::limits;
use crate::model::{JoinPolicy, Offer, Stub, Tier, Token};

/// What a call about joining reads.
pub(crate) struct AdmissionCall<'a> {
    pub io: &'a Io,
    pub view: ClusterView<'a>,
    pub admissions: &'a Admissions,
    pub fleet: &'a Fleet,
    pub identity: &'a Identity,
}

impl AdmissionCall<'_> {
    pub fn handle(
        &self,
        request: AdmissionRequest,
        entropy: &mut Entropy,
    ) -> Result<Handling<AdmissionCommand>, Error> {
        let Self { view, admissions, .. } = *self;
        let settings = admissions.settings();
        let now_ms = self.io.wall_ms;
        let mut new_key = || view.vault.data_key(self.identity).map(|key| HeldKey::new(&key, entropy));
        let command = match request {
            AdmissionRequest::Draft { name, tier, life, uses } => {
                check_tier(tier)?;
                check_life("an invitation lasts from 1s to ten years", life, Duration::from_secs(1))?;
                if !(1..=limits::NODES).contains(&(uses as usize)) {
                    return Err(
                        ErrorCode::Invalid.with(format!("an invitation has 1 to {} uses", limits::NODES))
                    );
                }
                if settings.policy == JoinPolicy::Secret {
                    return Err(
                        ErrorCode::Conflict.with("the join policy is `secret`, which accepts no invitation")
                    );
                }
                let offer = Offer { name, tier, expires_ms: now_ms + life.as_millis() as u64, uses };
                return self.token(&Identity::from_secret(&entropy.bytes()), Some(offer));
            }
            AdmissionRequest::Secret => {
                let missing = || {
                    ErrorCode::NotFound
                        .with("there is no join secret; make one with `moorline join-secret new`")
                };
                let (secret, _) = settings.secret.as_ref().ok_or_else(missing)?;
                return self.token(&secret.open(&view.vault.data_key(self.identity)?)?, None);
            }
            AdmissionRequest::Invitations => {
                let mut all: Vec<_> = admissions
                    .invitations()
                    .values()
                    .map(|row| admissions.invitation_info(view.cluster.id, row, now_ms))
                    .collect();
                all.sort_by_key(|info: &InvitationInfo| info.expires_ms);
                return Ok(Answer(Reply::Invitations(all)));
            }
            AdmissionRequest::Policy => return Ok(Answer(Reply::Join(admissions.join_info(now_ms)))),
            AdmissionRequest::Federations => {
                return Ok(Answer(Reply::Federations(admissions.federation_infos())));
            }
            AdmissionRequest::Export { name } => {
                let cluster = hex::encode(view.cluster.id.0);
                let name = name.map_or_else(|| format!("cluster-{}", &cluster[..8]), |name| name.to_string());
                return Ok(Answer(Reply::Bundle(TrustBundle {
                    name,
                    cluster,
                    keys: settings.signing_keys(now_ms).collect(),
                })));
            }
            AdmissionRequest::RegisterController(stub) if stub.offer.tier < Tier::Pinned => {
                return Err(ErrorCode::Invalid.with("an invitation for a controller gives the tier `pinned`"));
            }
            AdmissionRequest::RegisterController(stub) => AdmissionCommand::InviteController(stub),
            AdmissionRequest::Register(stub) => AdmissionCommand::Invite(stub),
            AdmissionRequest::Revoke(which) => AdmissionCommand::Revoke(find(admissions, &which)?.clone()),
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
        Ok(Propose(command))
    }

    fn token(&self, holder: &Identity, offer: Option<Offer>) -> Result<Handling<AdmissionCommand>, Error> {
        let Self { io, view, admissions, fleet, .. } = *self;
        let members = view.controllers.membership.members.keys();
        let controllers: Vec<(NodeId, Vec<Addr>)> =
            members.map(|id| (*id, fleet.addresses(io, view, *id))).collect();
        if controllers.iter().all(|(_, addrs)| addrs.is_empty()) {
            return Err(ErrorCode::Conflict
                .with("no controller has an address that a host could dial; start one with --listen"));
        }
        let signer = admissions.settings().signer()?.open(&view.vault.data_key(self.identity)?)?;
        let token = Token::new(view.cluster.id, &signer, holder, controllers, offer);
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
fn find<'a>(admissions: &'a Admissions, text: &str) -> Result<&'a Stub, Error> {
    let start = text.trim().to_ascii_lowercase();
    let meant = |stub: &Stub| {
        stub.offer.name.as_deref() == Some(text)
            || (start.len() >= limits::ID_PART && stub.id.to_string().starts_with(&start))
    };
    let mut found: Vec<_> = admissions.invitations().values().filter(|row| meant(&row.stub)).collect();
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
