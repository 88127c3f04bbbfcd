use std::fmt::Display;
use std::time::Duration;

use futures::future::BoxFuture;
use moorline_kernel::api::{
    AdmissionRequest as Ask, FederationInfo, InvitationInfo, JoinInfo, JoinToken, Request, TrustBundle,
};
use moorline_kernel::base::{Error, ErrorCode};
use moorline_kernel::model::{Entitlement, JoinPolicy, Stub, Tier, Token};
use serde::Serialize;

use super::{Plane, ask};

/// An invitation that has not been made. Await it.
#[derive(Debug)]
#[must_use = "nothing happens until this is awaited"]
pub struct Invite {
    plane: Plane,
    name: Option<String>,
    tier: Tier,
    life: Duration,
    uses: u32,
    controller: bool,
}

/// A new invitation. This is the only time that its token can be had.
#[derive(Clone, Debug, Serialize)]
#[non_exhaustive]
pub struct Invitation {
    /// What a host [joins](crate::NodeBuilder::join) with.
    pub token: JoinToken,
    /// What the cluster keeps.
    #[serde(flatten)]
    pub info: InvitationInfo,
}

impl Plane {
    /// Makes a token that lets one host in as `paired`, within 24 hours.
    pub fn invite(&self) -> Invite {
        Invite {
            plane: self.clone(),
            name: None,
            tier: Tier::Paired,
            life: Duration::from_secs(24 * 3600),
            uses: 1,
            controller: false,
        }
    }

    /// The invitations, by expiry. Those that have expired are dropped when another is made.
    pub async fn invitations(&self) -> Result<Vec<InvitationInfo>, Error> {
        ask!(self, Request::Admission(Ask::Invitations), Invitations)
    }

    /// Ends an invitation for good, given its name, the start of its id, or its token. Hosts that it has let
    /// in stay. Only the token names another cluster's invitation that has yet to be used here.
    pub async fn revoke_invitation(&self, which: &str) -> Result<InvitationInfo, Error> {
        // No name or id is nearly as long as a token.
        let ask =
            if which.len() > 64 { Ask::RevokeToken(stub_of(which)?) } else { Ask::Revoke(which.into()) };
        ask!(self, Request::Admission(ask), Invitation)
    }

    /// Signs invitations with a new key from now on. Those of every earlier key hold for `grace` at most.
    pub async fn rotate_signing_key(&self, grace: Duration) -> Result<JoinInfo, Error> {
        ask!(self, Request::Admission(Ask::Rotate { grace }), Join)
    }

    /// The ways into the cluster.
    pub async fn join_info(&self) -> Result<JoinInfo, Error> {
        ask!(self, Request::Admission(Ask::Policy), Join)
    }

    /// Says which ways in are accepted. One that includes the join secret needs that to exist.
    pub async fn set_join_policy(&self, policy: JoinPolicy) -> Result<JoinInfo, Error> {
        ask!(self, Request::Admission(Ask::SetPolicy(policy)), Join)
    }

    /// Makes a join secret in place of any other. While the policy accepts it, it lets in any number of
    /// hosts at this tier, and never expires.
    pub async fn new_join_secret(&self, tier: Tier) -> Result<JoinToken, Error> {
        self.order(Request::Admission(Ask::NewSecret { tier })).await?;
        self.join_secret().await
    }

    /// The join secret, as a token with the controllers' present addresses.
    pub async fn join_secret(&self) -> Result<JoinToken, Error> {
        ask!(self, Request::Admission(Ask::Secret), Token)
    }

    /// Deletes the join secret, if there is one. Fails with `conflict` while the policy needs it.
    pub async fn wipe_join_secret(&self) -> Result<JoinInfo, Error> {
        ask!(self, Request::Admission(Ask::WipeSecret), Join)
    }

    /// What another cluster imports in order to accept this one's invitations. Without a `name`, the bundle
    /// has one made from the cluster's id.
    pub async fn export_bundle(&self, name: Option<&str>) -> Result<TrustBundle, Error> {
        ask!(self, Request::Admission(Ask::Export { name: name.map(str::parse).transpose()? }), Bundle)
    }

    /// Accepts another cluster's invitations here, giving at most `tier`. It replaces a bundle of that name.
    pub async fn import_bundle(&self, bundle: TrustBundle, tier: Tier) -> Result<Vec<FederationInfo>, Error> {
        ask!(self, Request::Admission(Ask::Import { bundle, tier }), Federations)
    }

    /// Drops the bundle of this name, if there is one. Hosts that came in under it stay.
    pub async fn remove_bundle(&self, name: &str) -> Result<Vec<FederationInfo>, Error> {
        ask!(self, Request::Admission(Ask::Unfederate(name.parse()?)), Federations)
    }

    /// The clusters whose invitations are accepted here.
    pub async fn federations(&self) -> Result<Vec<FederationInfo>, Error> {
        ask!(self, Request::Admission(Ask::Federations), Federations)
    }

    /// Refuses a node's key for good, moves its work, and frees its name. `node` is a name, four or more
    /// characters that only one id has, or a whole id, which need never have been seen.
    pub async fn revoke_node(&self, node: impl Display) -> Result<(), Error> {
        self.order(Request::RevokeNode { node: node.to_string() }).await
    }
}

fn stub_of(token: &str) -> Result<Stub, Error> {
    let pass = token.parse::<Token>()?.pass;
    match pass.terms().map(|terms| pass.entitlement(terms)) {
        Some(Entitlement::Invitation(stub)) => Ok(stub),
        _ => Err(ErrorCode::Invalid.with("that is a join secret, which `moorline join-secret wipe` ends")),
    }
}

impl Invite {
    /// The tier that it gives: `paired` or `pinned`.
    pub fn tier(self, tier: Tier) -> Self {
        Self { tier, ..self }
    }

    /// Makes each host that joins with it a voting controller, at the tier `pinned`. Such a host listens on port 7420, unless it is
    /// given an address. Fails with `conflict` in a cluster whose controllers are [listed](crate::NodeBuilder::members).
    pub fn controller(self) -> Self {
        Self { controller: true, tier: Tier::Pinned, ..self }
    }

    /// How long it can be redeemed for, up to ten years.
    pub fn expires_in(self, life: Duration) -> Self {
        Self { life, ..self }
    }

    /// How many hosts it lets in.
    pub fn uses(self, uses: u32) -> Self {
        Self { uses, ..self }
    }

    /// A name to list and revoke it by. A host whose owner gave it no name takes this one.
    pub fn name(self, name: impl Into<String>) -> Self {
        Self { name: Some(name.into()), ..self }
    }
}

impl IntoFuture for Invite {
    type Output = Result<Invitation, Error>;
    type IntoFuture = BoxFuture<'static, Self::Output>;

    fn into_future(self) -> Self::IntoFuture {
        let Self { plane, name, tier, life, uses, controller } = self;
        Box::pin(async move {
            let name = name.as_deref().map(str::parse).transpose()?;
            let token = ask!(plane, Request::Admission(Ask::Draft { name, tier, life, uses }), Token)?;
            let stub = stub_of(token.as_str())?;
            let (register, token) = match controller {
                true => (Ask::RegisterController(stub), token.for_a_controller()),
                false => (Ask::Register(stub), token),
            };
            let info = ask!(plane, Request::Admission(register), Invitation)?;
            Ok(Invitation { token, info })
        })
    }
}
