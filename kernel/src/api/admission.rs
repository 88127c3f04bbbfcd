use std::fmt;
use std::time::Duration;

use minicbor::{Decode, Encode};
use serde::{Deserialize, Serialize};

use crate::base::words::words;
use crate::base::{ClusterId, Error, ErrorCode, Name, NodeId, clip};
use crate::limits;
use crate::model::{JoinPolicy, Stub, Tier};

/// A call about who may join.
#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
#[serde(deny_unknown_fields)]
pub enum AdmissionRequest {
    /// Makes a token, which is worth nothing until it is registered. The two are apart because the
    /// ledger keeps the result of every change, and must never hold a token.
    Draft {
        name: Option<Name>,
        tier: Tier,
        life: Duration,
        uses: u32,
    },
    Register(Stub),
    /// The same, for one whose hosts are to become controllers.
    RegisterController(Stub),
    Invitations,
    /// By its name, or the start of its id.
    Revoke(String),
    RevokeToken(Stub),
    Rotate {
        grace: Duration,
    },
    Policy,
    SetPolicy(JoinPolicy),
    NewSecret {
        tier: Tier,
    },
    Secret,
    WipeSecret,
    Export {
        name: Option<Name>,
    },
    Import {
        bundle: TrustBundle,
        tier: Tier,
    },
    Unfederate(Name),
    Federations,
}

/// What a host is given to join with. Whoever has it can join, so `Debug` does not show it.
#[derive(Clone, PartialEq, Eq, Serialize, Deserialize)]
pub struct JoinToken(pub(crate) String);

impl JoinToken {
    #[doc(hidden)]
    #[must_use]
    pub fn for_a_controller(self) -> Self {
        Self(crate::model::Token::with_a_seat(&self.0))
    }
    /// The word to paste.
    pub fn as_str(&self) -> &str {
        &self.0
    }
}

impl AsRef<str> for JoinToken {
    fn as_ref(&self) -> &str {
        &self.0
    }
}

impl fmt::Display for JoinToken {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.write_str(&self.0)
    }
}

impl fmt::Debug for JoinToken {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.write_str("JoinToken(..)")
    }
}

/// An invitation, without its token.
#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
#[non_exhaustive]
pub struct InvitationInfo {
    /// A hash of the token, in hex.
    pub id: String,
    /// Its name, which a host that has none of its own takes.
    pub name: Option<String>,
    /// The tier that it offers.
    pub tier: Tier,
    /// Where it stands.
    pub state: InvitationState,
    /// When it expires by the leader's clock, in milliseconds since 1970.
    pub expires_ms: u64,
    /// How many hosts it can let in.
    pub uses: u32,
    /// How many it has.
    pub used: u32,
    /// The cluster that signed it, if that is another.
    pub issuer: Option<String>,
    /// Whether its hosts become controllers.
    #[serde(default, skip_serializing_if = "std::ops::Not::not")]
    pub controller: bool,
}

words! {
    /// Where an invitation stands.
    InvitationState {
        /// It can be redeemed.
        Open = "open",
        /// It has no use left.
        Used = "used",
        /// It is past its expiry.
        Expired = "expired",
        /// It was revoked.
        Revoked = "revoked",
        /// The key that signed it is no longer accepted.
        Void = "void",
    }
}

/// The ways into a cluster.
#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
#[non_exhaustive]
pub struct JoinInfo {
    /// Which are accepted.
    pub policy: JoinPolicy,
    /// The tier that the join secret gives, if there is one.
    pub secret_tier: Option<Tier>,
    /// The keys whose invitations are accepted, the current one first.
    pub signing_keys: Vec<SigningKeyInfo>,
}

/// The public half of a key that signs invitations.
#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize, Encode, Decode)]
#[serde(deny_unknown_fields)]
#[non_exhaustive]
pub struct SigningKeyInfo {
    /// The key.
    #[n(0)]
    pub key: NodeId,
    /// When its grace ends, in milliseconds since 1970. The current key has none.
    #[n(1)]
    pub until_ms: Option<u64>,
}

/// What another cluster needs in order to accept this one's invitations. It holds no secret.
///
/// It serializes as the JSON that `moorline federation import` reads.
#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
#[serde(deny_unknown_fields)]
#[non_exhaustive]
pub struct TrustBundle {
    /// The name that the cluster goes by. An importer keeps one bundle for each name.
    pub name: String,
    /// The cluster's id, in hex.
    pub cluster: String,
    /// The keys that sign its invitations.
    pub keys: Vec<SigningKeyInfo>,
}

impl TrustBundle {
    #[doc(hidden)]
    pub fn validate(&self) -> Result<(Name, ClusterId), Error> {
        let mut cluster = ClusterId::default();
        if hex::decode_to_slice(self.cluster.trim(), &mut cluster.0).is_err() {
            return Err(
                ErrorCode::Invalid.with(format!("`{}` is not a cluster's id", clip(&self.cluster, 80)))
            );
        }
        if !(1..=limits::SIGNING_KEYS + 1).contains(&self.keys.len()) {
            return Err(
                ErrorCode::Invalid.with(format!("a bundle has 1 to {} keys", limits::SIGNING_KEYS + 1))
            );
        }
        Ok((self.name.trim().parse()?, cluster))
    }
}

/// Another cluster, whose invitations are accepted here.
#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
#[non_exhaustive]
pub struct FederationInfo {
    /// The name in its bundle.
    pub name: String,
    /// Its id, in hex.
    pub cluster: String,
    /// The keys that sign its invitations.
    pub keys: Vec<SigningKeyInfo>,
    /// The highest tier that its invitations give here.
    pub tier: Tier,
}
