use std::cmp::Ordering;
use std::fmt;
use std::marker::PhantomData;
use std::str::FromStr;

use ed25519_dalek::{Signature, Signer, SigningKey, VerifyingKey};

use minicbor::{Decode, Encode};
use serde::{Deserialize, Deserializer, Serialize, Serializer};

use super::codec::{self, Encoding};
use super::{Error, ErrorCode, Name, clip};

/// A node's public Ed25519 key.
///
/// It is shown as the libp2p peer id (`12D3KooW...`), and parsed from that or from 64 hex digits.
#[derive(Clone, Copy, PartialEq, Eq, Hash, Encode, Decode)]
#[cbor(transparent)]
pub struct NodeId(#[cbor(n(0), with = "minicbor::bytes")] [u8; 32]);

/// An identity multihash of 36 bytes, holding the protobuf of an Ed25519 key of 32.
const PEER_ID_PREFIX: [u8; 6] = [0x00, 0x24, 0x08, 0x01, 0x12, 0x20];

impl NodeId {
    /// The start of a range. It is no key.
    pub(crate) const LEAST: Self = Self([0; 32]);

    /// The id of this public key. Refuses a weak key, for which anyone could forge signatures.
    pub fn from_bytes(key: [u8; 32]) -> Result<Self, Error> {
        match VerifyingKey::from_bytes(&key) {
            Ok(point) if point.is_weak() => {
                Err(ErrorCode::Invalid.with("this is a weak key, for which anyone could sign"))
            }
            Ok(_) => Ok(Self(key)),
            Err(_) => Err(ErrorCode::Invalid.with("this is not an Ed25519 public key; check for a typo")),
        }
    }

    /// The public key.
    pub fn as_bytes(&self) -> &[u8; 32] {
        &self.0
    }

    /// The public key as 64 hex digits.
    pub fn to_hex(&self) -> String {
        hex::encode(self.0)
    }
}

/// The order of the bytes. Nearly every map is keyed by these, and the first eight bytes settle it without a call to `memcmp`.
impl Ord for NodeId {
    #[inline]
    fn cmp(&self, other: &Self) -> Ordering {
        let start = |id: &Self| u64::from_be_bytes(*id.0.first_chunk().expect("a key is longer"));
        start(self).cmp(&start(other)).then_with(|| self.0.cmp(&other.0))
    }
}

impl PartialOrd for NodeId {
    #[inline]
    fn partial_cmp(&self, other: &Self) -> Option<Ordering> {
        Some(self.cmp(other))
    }
}

impl FromStr for NodeId {
    type Err = Error;

    fn from_str(text: &str) -> Result<Self, Error> {
        let text = text.trim();
        let mut key = [0; 32];
        if hex::decode_to_slice(text, &mut key).is_ok() {
            return Self::from_bytes(key);
        }
        let mut id = [0; 38];
        if text.len() == 52 && bs58::decode(text).onto(&mut id) == Ok(38) && id.starts_with(&PEER_ID_PREFIX) {
            key.copy_from_slice(&id[6..]);
            return Self::from_bytes(key);
        }
        Err(ErrorCode::Invalid.with(format!(
            "`{}` is not a node key: write the id that `moorline id` shows (12D3KooW...), or 64 hex digits",
            clip(text, 80)
        )))
    }
}

impl fmt::Display for NodeId {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.pad(&bs58::encode([&PEER_ID_PREFIX[..], &self.0].concat()).into_string())
    }
}

impl fmt::Debug for NodeId {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        fmt::Display::fmt(self, f)
    }
}

impl Serialize for NodeId {
    fn serialize<S: Serializer>(&self, serializer: S) -> Result<S::Ok, S::Error> {
        if serializer.is_human_readable() {
            serializer.collect_str(self)
        } else {
            self.0.serialize(serializer)
        }
    }
}

impl<'de> Deserialize<'de> for NodeId {
    fn deserialize<D: Deserializer<'de>>(deserializer: D) -> Result<Self, D::Error> {
        if deserializer.is_human_readable() {
            String::deserialize(deserializer)?.parse().map_err(serde::de::Error::custom)
        } else {
            <[u8; 32]>::deserialize(deserializer).map(Self)
        }
    }
}

/// The random number that a cluster's first ledger entry fixes.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, Serialize, Deserialize, Encode, Decode)]
#[cbor(transparent)]
pub struct ClusterId(#[cbor(n(0), with = "minicbor::bytes")] pub [u8; 16]);

/// Where a key is in use: one state directory, during one boot of its machine. The directory's lock lets
/// one process at a time run there, so two processes with one key and one site never overlap.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Encode, Decode)]
#[cbor(transparent)]
pub struct Site(#[n(0)] pub u64);

/// A node's private key.
#[derive(Clone)]
pub struct Identity(SigningKey);

impl Identity {
    pub fn from_secret(secret: &[u8; 32]) -> Self {
        Self(SigningKey::from_bytes(secret))
    }

    pub fn secret(&self) -> [u8; 32] {
        self.0.to_bytes()
    }

    pub fn id(&self) -> NodeId {
        NodeId(self.0.verifying_key().to_bytes())
    }

    /// The key of this controller's Seed. Deriving it leaves no second secret to store or lose.
    pub fn seed(&self, name: &Name) -> Self {
        let material = [&self.secret()[..], name.as_bytes()].concat();
        Self::from_secret(&blake3::derive_key("moorline seed key v1", &material))
    }

    /// The key that opens what is sealed to this node. It is not the one that signs.
    pub fn opener(&self) -> Self {
        Self::from_secret(&blake3::derive_key("moorline opener key v1", &self.secret()))
    }

    pub fn sign<T: Signable>(&self, cluster: ClusterId, value: &T) -> Signed<T> {
        let body = T::Encoding::encode(value);
        let signature = self.0.sign(&covered::<T>(cluster, &body)).to_bytes().to_vec();
        Signed { body, signature, kind: PhantomData }
    }
}

impl fmt::Debug for Identity {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_tuple("Identity").field(&self.id()).finish()
    }
}

/// A statement that is signed under a domain of its own, so that it cannot pass as another kind.
pub trait Signable: Sized {
    const DOMAIN: &'static str;
    type Encoding: Encoding<Self>;
}

/// The original bytes of a statement, and a signature over its domain, its cluster and those bytes.
#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize, Encode, Decode)]
#[serde(bound = "")]
pub struct Signed<T> {
    #[serde(with = "codec::bytes")]
    #[cbor(n(0), with = "minicbor::bytes")]
    body: Vec<u8>,
    #[serde(with = "codec::bytes")]
    #[cbor(n(1), with = "minicbor::bytes")]
    signature: Vec<u8>,
    #[cbor(skip)]
    kind: PhantomData<T>,
}

impl<T: Signable> Signed<T> {
    /// The statement, if `signer` made it for `cluster`.
    pub fn open(&self, signer: NodeId, cluster: ClusterId) -> Option<T> {
        let signature = Signature::from_slice(&self.signature).ok()?;
        let key = VerifyingKey::from_bytes(&signer.0).ok()?;
        key.verify_strict(&covered::<T>(cluster, &self.body), &signature).ok()?;
        T::Encoding::decode(&self.body)
            .inspect_err(|error| tracing::debug!(%signer, %error, "a signed statement cannot be read"))
            .ok()
    }
}

fn covered<T: Signable>(cluster: ClusterId, body: &[u8]) -> Vec<u8> {
    [T::DOMAIN.as_bytes(), &[0], &cluster.0, blake3::hash(body).as_bytes()].concat()
}
