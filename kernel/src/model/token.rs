//! What lets a host in: an invitation, or the shared join secret, as one word to paste.
//!
//! A token is signed terms and a secret key. The terms name that key's public half, and a host proves that it
//! holds the other. So the secret crosses no wire, and a cluster that is shown a token cannot use it elsewhere.

use std::fmt;
use std::str::FromStr;

use data_encoding::BASE32_NOPAD_NOCASE;
use minicbor::{Decode, Encode};
use serde::de::DeserializeOwned;
use serde::{Deserialize, Serialize};

use super::Tier;
use crate::base::codec::{self, DecodeError, Kind};
use crate::base::{Addr, ClusterId, Error, ErrorCode, Identity, Name, NodeId, Signable, Signed};
use crate::limits;

const PREFIX: &str = "moorline1";
pub(super) const OPERATOR_PREFIX: &str = "operator-moorline1";
/// Goes before the token of a controller-to-be, which has to listen from its first start. It grants nothing.
const SEAT: &str = "controller-";
const CHECKSUM: usize = 5;

#[derive(Clone, PartialEq, Eq, Serialize, Deserialize, Encode, Decode)]
pub struct Token {
    #[n(0)]
    pub pass: Pass,
    #[cbor(n(1), with = "minicbor::bytes")]
    secret: [u8; 32],
}

/// The part of a token that a host shows.
#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize, Encode, Decode)]
pub struct Pass {
    #[n(0)]
    pub issuer: ClusterId,
    #[n(1)]
    signer: NodeId,
    #[n(2)]
    terms: Signed<Terms>,
}

#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub struct Terms {
    /// The public half of the token's secret.
    pub holder: NodeId,
    pub controllers: Vec<(NodeId, Vec<Addr>)>,
    /// Absent from the token of a join secret.
    pub offer: Option<Offer>,
}

impl Signable for Terms {
    const DOMAIN: &'static str = "moorline/invitation/1";
    type Encoding = crate::base::codec::Fixed;
}

#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize, Encode, Decode)]
pub struct Offer {
    #[n(0)]
    pub name: Option<Name>,
    #[n(1)]
    pub tier: Tier,
    #[n(2)]
    pub expires_ms: u64,
    #[n(3)]
    pub uses: u32,
}

/// The key that the holder of a token wants let in.
#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub struct Applicant(pub NodeId);

impl Signable for Applicant {
    const DOMAIN: &'static str = "moorline/applicant/1";
    type Encoding = crate::base::codec::Fixed;
}

/// A hash of a token, from which the token cannot be made.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord, Serialize, Deserialize, Encode, Decode)]
#[cbor(transparent)]
pub struct TokenId(#[cbor(n(0), with = "minicbor::bytes")] [u8; 16]);

/// What the ledger knows of an invitation.
#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize, Encode, Decode)]
pub struct Stub {
    #[n(0)]
    pub id: TokenId,
    #[n(1)]
    pub issuer: ClusterId,
    #[n(2)]
    pub signer: NodeId,
    #[n(3)]
    pub offer: Offer,
}

/// What an applicant has proved that it holds.
#[derive(Clone, Debug, PartialEq, Eq, Encode, Decode)]
#[cbor(flat)]
pub enum Entitlement {
    #[n(0)]
    Invitation(#[n(0)] Stub),
    #[n(1)]
    Secret(#[n(0)] TokenId),
}

/// The ways in that a cluster accepts.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, Hash, Serialize, Deserialize, Encode, Decode)]
#[cbor(flat)]
#[serde(rename_all = "lowercase")]
#[non_exhaustive]
pub enum JoinPolicy {
    /// Invitations only.
    #[default]
    #[n(0)]
    Invitation,
    /// The join secret only.
    #[n(1)]
    Secret,
    /// Either.
    #[n(2)]
    Both,
}

impl Token {
    pub fn new(
        issuer: ClusterId,
        signer: &Identity,
        holder: &Identity,
        controllers: Vec<(NodeId, Vec<Addr>)>,
        offer: Option<Offer>,
    ) -> Self {
        let terms = signer.sign(issuer, &Terms { holder: holder.id(), controllers, offer });
        Self { pass: Pass { issuer, signer: signer.id(), terms }, secret: holder.secret() }
    }

    pub fn id(&self) -> TokenId {
        TokenId::of(self.pass.issuer, Identity::from_secret(&self.secret).id())
    }

    /// The proof that `node` holds this token, for `cluster` alone.
    pub fn prove(&self, cluster: ClusterId, node: NodeId) -> Signed<Applicant> {
        Identity::from_secret(&self.secret).sign(cluster, &Applicant(node))
    }

    /// Whether the word is that of an invitation for a controller.
    pub fn offers_a_seat(text: &str) -> bool {
        bare(text).starts_with(SEAT)
    }

    pub(crate) fn with_a_seat(text: &str) -> String {
        format!("{SEAT}{text}")
    }

    /// The word to paste. There is no `Display`, so that it cannot reach a log by accident.
    pub fn to_text(&self) -> String {
        to_word(PREFIX, self)
    }
}

pub(super) fn to_word(prefix: &str, token: &impl Serialize) -> String {
    let mut bytes = codec::encode(Kind::Token, token);
    bytes.extend(checksum(&bytes));
    format!("{prefix}{}", BASE32_NOPAD_NOCASE.encode(&bytes).to_ascii_lowercase())
}

/// Reads what follows a token's prefix.
pub(super) fn from_body<T: DeserializeOwned>(body: &str) -> Result<T, Error> {
    let bytes = BASE32_NOPAD_NOCASE.decode(body.as_bytes()).unwrap_or_default();
    let whole = bytes.split_last_chunk().filter(|(bytes, sum)| checksum(bytes) == **sum);
    let (bytes, _) = whole.ok_or_else(|| {
        invalid("its checksum is wrong, so it was cut short or changed; copy all of it again")
    })?;
    codec::decode(Kind::Token, bytes).map_err(|error| match error {
        DecodeError::Version(_) | DecodeError::Newer => {
            ErrorCode::Incompatible.with(format!("the token cannot be used: {error}"))
        }
        DecodeError::Malformed => invalid(&error.to_string()),
    })
}

pub(super) fn tidy(text: &str) -> Result<String, Error> {
    if text.len() > limits::TOKEN_CHARS { Err(invalid("it is far too long")) } else { Ok(bare(text)) }
}

fn invalid(why: &str) -> Error {
    ErrorCode::Invalid.with(format!("the token cannot be used: {why}"))
}

fn bare(text: &str) -> String {
    text.trim()
        .trim_matches(['"', '\'', '`', '“', '”', '‘', '’'])
        .split_whitespace()
        .collect::<String>()
        .to_ascii_lowercase()
}

fn checksum(bytes: &[u8]) -> [u8; CHECKSUM] {
    *blake3::hash(bytes).as_bytes().first_chunk().expect("a hash is longer")
}

/// Letter case, line breaks, and quotes around it make no difference. No error repeats the text.
impl FromStr for Token {
    type Err = Error;

    fn from_str(text: &str) -> Result<Self, Error> {
        let text = tidy(text)?;
        if text.starts_with(OPERATOR_PREFIX) {
            return Err(invalid(
                "it is an operator's, for `moorline login`; `moorline invite` prints one for a host",
            ));
        }
        let body = text
            .trim_start_matches(SEAT)
            .strip_prefix(PREFIX)
            .ok_or_else(|| invalid("it must start with `moorline1`; `moorline invite` prints one"))?;
        let token: Self = from_body(body)?;
        let holder = Identity::from_secret(&token.secret).id();
        let signed = token.pass.terms().is_some_and(|terms| terms.holder == holder);
        signed.then_some(token).ok_or_else(|| invalid("its signature is wrong"))
    }
}

impl fmt::Debug for Token {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "Token({})", self.id())
    }
}

impl Pass {
    /// The terms, if their signer made them. Whether that signer counts is for the ledger to say.
    pub fn terms(&self) -> Option<Terms> {
        self.terms.open(self.signer, self.issuer)
    }

    /// What these, its own terms, entitle a holder to.
    pub fn entitlement(&self, terms: Terms) -> Entitlement {
        let id = TokenId::of(self.issuer, terms.holder);
        let issuer = self.issuer;
        let signer = self.signer;
        terms.offer.map_or(Entitlement::Secret(id), |offer| {
            Entitlement::Invitation(Stub { id, issuer, signer, offer })
        })
    }
}

impl TokenId {
    pub fn of(issuer: ClusterId, holder: NodeId) -> Self {
        let hash = blake3::derive_key("moorline token id v1", &[&issuer.0[..], holder.as_bytes()].concat());
        Self(*hash.first_chunk().expect("a hash is longer"))
    }
}

impl fmt::Display for TokenId {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.pad(&hex::encode(self.0))
    }
}

impl fmt::Display for JoinPolicy {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.pad(match self {
            Self::Invitation => "invitation",
            Self::Secret => "secret",
            Self::Both => "both",
        })
    }
}

impl FromStr for JoinPolicy {
    type Err = Error;

    fn from_str(text: &str) -> Result<Self, Error> {
        let named = |policy: &Self| text.trim().eq_ignore_ascii_case(&policy.to_string());
        let unknown = || ErrorCode::Invalid.with("a join policy is `invitation`, `secret` or `both`");
        [Self::Invitation, Self::Secret, Self::Both].into_iter().find(named).ok_or_else(unknown)
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    fn token() -> Token {
        let [signer, holder] = [1, 2].map(|byte| Identity::from_secret(&[byte; 32]));
        Token::new(
            ClusterId([3; 16]),
            &signer,
            &holder,
            vec![(signer.id(), vec!["a:1".parse().unwrap()])],
            None,
        )
    }

    #[test]
    fn a_token_survives_being_mailed_and_quoted() {
        let text = token().to_text();
        let wrapped = format!("{}\r\n  {}\n", &text[..70], &text[70..]);
        for pasted in [text.to_uppercase(), format!(" \"{text}\"\n"), wrapped] {
            assert_eq!(pasted.parse(), Ok(token()));
        }
    }

    #[test]
    fn every_cut_and_every_changed_character_is_noticed() {
        let text = token().to_text();
        for at in 0..text.len() {
            let other = if &text[at..=at] == "a" { "b" } else { "a" };
            for damaged in [text[..at].to_owned(), format!("{}{other}{}", &text[..at], &text[at + 1..])] {
                assert_eq!(damaged.parse::<Token>().unwrap_err().code(), ErrorCode::Invalid, "at {at}");
            }
        }
    }

    #[test]
    fn terms_cannot_be_moved_to_another_cluster_or_secret() {
        let moved = Token { pass: Pass { issuer: ClusterId([4; 16]), ..token().pass }, ..token() };
        for forged in [moved, Token { secret: [9; 32], ..token() }] {
            assert!(forged.to_text().parse::<Token>().unwrap_err().message().contains("signature"));
        }
    }
}
