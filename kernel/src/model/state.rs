//! The durable state of tasks and actors, as it is read and written.
//!
//! State belongs to a replica of a workload. Within that, each actor has a key, and an ordinary task has the empty one.

use std::fmt;
use std::ops::Deref;
use std::sync::Arc;

use minicbor::encode::{self, Write};
use minicbor::{Decode, Decoder, Encode, Encoder};
use serde::{Deserialize, Deserializer, Serialize, Serializer};

use super::Fence;
use crate::base::{Error, ErrorCode, Name, clip, codec, units};
use crate::limits;

/// A key or a value. It is cheap to clone, and its `Debug` shows only its length.
#[derive(Clone, Default, PartialEq, Eq, PartialOrd, Ord)]
pub struct Bytes(Arc<[u8]>);

/// One of the things that a key holds.
#[derive(Clone, Debug, PartialEq, Eq, PartialOrd, Ord, Serialize, Deserialize, Encode, Decode)]
#[cbor(flat)]
pub enum EntryName {
    #[n(0)]
    Value(#[n(0)] String),
    #[n(1)]
    Reminder(#[n(0)] String),
    /// The reply to the call whose id has this digest.
    #[n(2)]
    Call(#[cbor(n(0), with = "minicbor::bytes")] [u8; 16]),
}

/// Where one entry is in the ledger.
#[derive(Clone, Debug, PartialEq, Eq, PartialOrd, Ord, Serialize, Deserialize, Encode, Decode)]
pub struct EntryPath {
    #[n(0)]
    pub workload: Name,
    #[n(1)]
    pub replica: u32,
    #[n(2)]
    pub key: Bytes,
    #[n(3)]
    pub name: EntryName,
}

/// What one instance writes at once. `V` is a value, plain or encrypted.
///
/// A replica's batches form a chain, in which each names the tag of the one before. So a batch that is sent again takes
/// effect once, and one that a former run left on its way cannot land unnoticed behind the next run's back.
#[derive(Clone, Debug, PartialEq, Encode, Decode)]
pub struct StateBatch<V> {
    #[n(0)]
    pub fence: Fence,
    #[n(1)]
    pub after: u64,
    /// No two batches share one, and none has 0.
    #[n(2)]
    pub tag: u64,
    #[n(3)]
    pub writes: Vec<KeyWrite<V>>,
}

/// Changes to one key: all of them, or none.
#[derive(Clone, Debug, PartialEq, Encode, Decode)]
pub struct KeyWrite<V> {
    #[n(0)]
    pub key: Bytes,
    /// In the order of their names, each once. Without a value, the entry is deleted.
    #[n(1)]
    pub changes: Vec<(EntryName, Option<V>)>,
    /// When the key's owner wants to look at it next, in milliseconds since 1970.
    #[n(2)]
    pub wake_ms: Option<u64>,
}

/// What came of a batch.
#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize, Encode, Decode)]
#[cbor(flat)]
pub enum Written {
    /// But for the writes at these positions.
    #[n(0)]
    Applied(#[n(0)] Vec<(u32, Full)>),
    /// Its fence is not current.
    #[n(1)]
    Stale,
    /// Another batch has taken its place in the chain.
    #[n(2)]
    Overtaken,
}

/// What a write would have taken past its limit.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize, Encode, Decode)]
#[cbor(flat)]
pub enum Full {
    #[n(0)]
    Key,
    #[n(1)]
    Cluster,
}

/// What an instance reads of its replica's state.
#[derive(Clone, Debug, PartialEq, Encode, Decode)]
#[cbor(flat)]
pub enum Wanted {
    /// That of the last batch.
    #[n(0)]
    Tag,
    /// All that an actor's key holds.
    #[n(1)]
    Key(#[n(0)] Bytes),
    /// One of a task's values.
    #[n(2)]
    Value(#[n(0)] String),
    /// A task's values whose names begin so, without their bytes.
    #[n(3)]
    Names(#[n(0)] String),
    /// The keys from this one on that are to be woken.
    #[n(4)]
    Wakes(#[n(0)] Bytes),
}

#[derive(Clone, Debug, PartialEq, Encode, Decode)]
#[cbor(flat)]
pub enum Found {
    /// The fence is not current.
    #[n(0)]
    Stale,
    #[n(1)]
    Tag(#[n(0)] u64),
    /// In the order of their names.
    #[n(2)]
    Entries(#[n(0)] Vec<(EntryName, Bytes)>),
    /// With the key at which the next page begins.
    #[n(3)]
    Wakes(#[n(0)] Vec<(Bytes, u64)>, #[n(1)] Option<Bytes>),
}

impl EntryName {
    /// What an entry counts for against the limits.
    pub fn weight(&self, key: &[u8], value_bytes: usize) -> usize {
        limits::STATE_ENTRY_COST + key.len() + self.text().len() + value_bytes
    }

    fn text(&self) -> &str {
        match self {
            Self::Value(name) | Self::Reminder(name) => name,
            Self::Call(_) => "",
        }
    }

    /// Whether it can hold so many bytes.
    pub fn check(&self, value_bytes: usize) -> Result<(), Error> {
        let shown = || clip(self.text(), 80);
        let most = || units::size(limits::STATE_VALUE_BYTES as u64);
        let why = match self {
            _ if self.text().len() > limits::TEXT_BYTES => {
                format!("the name `{}` is longer than {} bytes", shown(), limits::TEXT_BYTES)
            }
            _ if value_bytes <= limits::STATE_VALUE_BYTES => return Ok(()),
            Self::Call(_) => format!("the reply to a call with an id takes at most {}", most()),
            _ => format!(
                "the value of `{}` has {value_bytes} bytes, and a value takes at most {}",
                shown(),
                most()
            ),
        };
        Err(ErrorCode::Limit.with(why))
    }
}

impl EntryPath {
    /// What its value is encrypted for, so that it opens nowhere else.
    pub fn purpose(&self) -> String {
        let path = postcard::to_stdvec(self).expect("our keys encode");
        format!("moorline/state/1 {}", blake3::hash(&path).to_hex())
    }
}

impl KeyWrite<Bytes> {
    pub fn weight(&self) -> usize {
        let weight = |(name, value): &(EntryName, Option<Bytes>)| {
            name.weight(&self.key, value.as_deref().map_or(0, <[u8]>::len))
        };
        limits::STATE_ENTRY_COST + self.changes.iter().map(weight).sum::<usize>()
    }

    pub fn validate(&self) -> Result<(), Error> {
        check_key(&self.key)?;
        if !self.changes.is_sorted_by(|(one, _), (next, _)| one < next) {
            return Err(ErrorCode::Invalid.with("the changes to a key are out of order"));
        }
        self.changes.iter().try_for_each(|(name, value)| name.check(value.as_deref().map_or(0, <[u8]>::len)))
    }
}

pub fn check_key(key: &[u8]) -> Result<(), Error> {
    if key.len() > limits::ACTOR_KEY_BYTES {
        return Err(ErrorCode::Limit.with(format!(
            "an actor's key takes at most {} bytes, and this has {}",
            limits::ACTOR_KEY_BYTES,
            key.len()
        )));
    }
    Ok(())
}

/// The shard of a key. State is stored under it, so this can never change.
pub fn shard_of(key: &[u8], shards: u32) -> u32 {
    let hash = u32::from_be_bytes(*blake3::hash(key).as_bytes().first_chunk().expect("a hash has 32 bytes"));
    ((u64::from(hash) * u64::from(shards)) >> 32) as u32
}

impl From<Full> for Error {
    fn from(full: Full) -> Self {
        let (whose, most) = match full {
            Full::Key => ("one actor or replica", limits::STATE_KEY_BYTES as u64),
            Full::Cluster => ("a cluster", limits::STATE_BYTES),
        };
        ErrorCode::Limit
            .with(format!("the state of {whose} takes at most {}; nothing was changed", units::size(most)))
    }
}

impl<T: Into<Arc<[u8]>>> From<T> for Bytes {
    fn from(bytes: T) -> Self {
        Self(bytes.into())
    }
}

impl Deref for Bytes {
    type Target = [u8];

    fn deref(&self) -> &[u8] {
        &self.0
    }
}

impl fmt::Debug for Bytes {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "Bytes({})", self.len())
    }
}

impl Serialize for Bytes {
    fn serialize<S: Serializer>(&self, serializer: S) -> Result<S::Ok, S::Error> {
        codec::bytes::serialize(self, serializer)
    }
}

impl<'de> Deserialize<'de> for Bytes {
    fn deserialize<D: Deserializer<'de>>(deserializer: D) -> Result<Self, D::Error> {
        codec::bytes::deserialize(deserializer).map(Self::from)
    }
}

impl<C> Encode<C> for Bytes {
    fn encode<W: Write>(&self, encoder: &mut Encoder<W>, _: &mut C) -> Result<(), encode::Error<W::Error>> {
        encoder.bytes(self)?.ok()
    }
}

impl<'b, C> Decode<'b, C> for Bytes {
    fn decode(decoder: &mut Decoder<'b>, _: &mut C) -> Result<Self, minicbor::decode::Error> {
        decoder.bytes().map(Self::from)
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_key_stays_in_its_shard_and_keys_spread_evenly() {
        // BLAKE3 of nothing begins with af 13 49 b9.
        assert_eq!([1, 256, 1024].map(|shards| shard_of(b"", shards)), [0, 0xaf, 0xaf13 >> 6]);
        let mut counts = [0; 7];
        for number in 0..70_000 {
            counts[shard_of(format!("tenant-{number}").as_bytes(), 7) as usize] += 1;
        }
        assert!(counts.iter().all(|count| (9_500..10_500).contains(count)), "{counts:?}");
    }
}
