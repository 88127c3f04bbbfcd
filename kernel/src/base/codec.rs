//! The envelope around everything that is sent or stored: version, kind, length, postcard body.
//!
//! Postcard is not self-describing. A released struct is therefore frozen, an enum only gains
//! variants at its end, and no type is recursive.

use serde::Serialize;
use serde::de::DeserializeOwned;

use super::Plain;

/// The version of all that is stored or signed. Messages have [versions of their own](crate::protocol).
pub const VERSION: u8 = 1;
const HEADER: usize = 6;

/// What an envelope holds, so that bytes of one kind are never read as another.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Kind {
    Message = 1,
    Entry = 2,
    Record = 3,
    Signed = 4,
    RaftEntry = 5,
    RaftState = 6,
    Keeper = 7,
    RaftMessage = 8,
    Backup = 9,
    Token = 10,
    Stream = 11,
    Package = 12,
}

#[derive(Debug, PartialEq, Eq, thiserror::Error)]
pub enum DecodeError {
    #[error("it has format version {0}, and this build reads version {VERSION}")]
    Version(u8),
    #[error("it is malformed")]
    Malformed,
}

pub fn encode<T: Serialize>(kind: Kind, value: &T) -> Vec<u8> {
    encode_into(Vec::with_capacity(64), kind, value)
}

/// For what holds a secret. The buffer never grows, since that would leave a copy behind.
pub fn encode_plain<T: Serialize>(kind: Kind, value: &T) -> Plain {
    encode_into(Vec::with_capacity(HEADER + size(value)), kind, value).into()
}

/// The bytes that a value takes in a body.
pub fn size<T: Serialize>(value: &T) -> usize {
    postcard::serialize_with_flavor(value, postcard::ser_flavors::Size::default()).expect("our types encode")
}

fn encode_into<T: Serialize>(mut bytes: Vec<u8>, kind: Kind, value: &T) -> Vec<u8> {
    bytes.extend([VERSION, kind as u8, 0, 0, 0, 0]);
    let mut bytes = postcard::to_extend(value, bytes).expect("our types encode");
    let length = u32::try_from(bytes.len() - HEADER).expect("limits keep values below 4 GiB");
    bytes[2..HEADER].copy_from_slice(&length.to_le_bytes());
    bytes
}

pub fn decode<T: DeserializeOwned>(kind: Kind, bytes: &[u8]) -> Result<T, DecodeError> {
    match bytes.first_chunk::<HEADER>() {
        Some([version, ..]) if *version != VERSION => Err(DecodeError::Version(*version)),
        _ => decode_any_version(kind, bytes),
    }
}

pub(crate) fn decode_any_version<T: DeserializeOwned>(kind: Kind, bytes: &[u8]) -> Result<T, DecodeError> {
    let ([_, found, length @ ..], body) =
        bytes.split_first_chunk::<HEADER>().ok_or(DecodeError::Malformed)?;

    if *found != kind as u8 || u32::from_le_bytes(*length) as usize != body.len() {
        return Err(DecodeError::Malformed);
    }
    decode_bare(body)
}

/// Splits off the first of several envelopes that follow one another.
pub fn split_first(bytes: &[u8]) -> (&[u8], &[u8]) {
    let length = bytes.first_chunk::<HEADER>().map_or(0, |[_, _, length @ ..]| u32::from_le_bytes(*length));
    bytes.split_at(bytes.len().min((length as usize).saturating_add(HEADER)))
}

/// Reads a postcard value that fills `bytes` exactly.
pub(crate) fn decode_bare<T: DeserializeOwned>(bytes: &[u8]) -> Result<T, DecodeError> {
    match postcard::take_from_bytes(bytes) {
        Ok((value, [])) => Ok(value),
        _ => Err(DecodeError::Malformed),
    }
}

/// Serde for a `Vec<u8>` as one run of bytes rather than byte by byte.
pub mod bytes {
    use serde::{Deserializer, Serializer, de};

    pub fn serialize<S: Serializer>(bytes: &[u8], serializer: S) -> Result<S::Ok, S::Error> {
        if serializer.is_human_readable() {
            serializer.serialize_str(&hex::encode(bytes))
        } else {
            serializer.serialize_bytes(bytes)
        }
    }

    pub fn deserialize<'de, D: Deserializer<'de>>(deserializer: D) -> Result<Vec<u8>, D::Error> {
        if deserializer.is_human_readable() {
            hex::decode(<String as de::Deserialize>::deserialize(deserializer)?).map_err(de::Error::custom)
        } else {
            <&[u8] as de::Deserialize>::deserialize(deserializer).map(<[u8]>::to_vec)
        }
    }
}

/// For a field of an API type, which is made for JSON: `#[serde(with = "codec::json")]`.
pub mod json {
    use serde::de::{DeserializeOwned, Error as _};
    use serde::ser::Error as _;
    use serde::{Deserializer, Serialize, Serializer};

    pub fn serialize<T: Serialize, S: Serializer>(value: &T, serializer: S) -> Result<S::Ok, S::Error> {
        serializer.serialize_bytes(&serde_json::to_vec(value).map_err(S::Error::custom)?)
    }

    pub fn deserialize<'de, T: DeserializeOwned, D: Deserializer<'de>>(
        deserializer: D,
    ) -> Result<T, D::Error> {
        serde_json::from_slice(&super::bytes::deserialize(deserializer)?).map_err(D::Error::custom)
    }
}
