//! The envelope around everything that is sent or stored: version, kind, length, body.
//!
//! The bodies here are postcard, for what is small and fixed. Postcard is positional, so such a struct is frozen once
//! it is released, and an enum only gains variants at its end. What has to grow is in [`format`](crate::format).

use std::io::{self, Read};

use serde::Serialize;
use serde::de::DeserializeOwned;

const HEADER: usize = 6;

/// What an envelope holds, so that bytes of one kind are never read as another.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Kind {
    Message = 1,
    Entry = 2,
    /// A sealed value, or the mark of a whole copy of a volume.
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
    /// A row of the store.
    Row = 13,
    /// A signed message.
    Statement = 14,
}

impl Kind {
    /// The version that this build writes. Nodes [agree](crate::protocol) on that of messages.
    pub const fn version(self) -> u8 {
        match self {
            Self::Message | Self::Entry | Self::RaftMessage | Self::Backup => 2,
            Self::Record
            | Self::Signed
            | Self::RaftEntry
            | Self::RaftState
            | Self::Keeper
            | Self::Token
            | Self::Stream
            | Self::Package
            | Self::Row
            | Self::Statement => 1,
        }
    }
}

/// How a signed value becomes the bytes that its signature covers.
pub trait Encoding<T> {
    fn encode(value: &T) -> Vec<u8>;
    fn decode(bytes: &[u8]) -> Result<T, DecodeError>;
}

/// Postcard.
#[derive(Debug)]
pub struct Fixed;

impl<T: Serialize + DeserializeOwned> Encoding<T> for Fixed {
    fn encode(value: &T) -> Vec<u8> {
        encode(Kind::Signed, value)
    }

    fn decode(bytes: &[u8]) -> Result<T, DecodeError> {
        decode(Kind::Signed, bytes)
    }
}

#[derive(Debug, PartialEq, Eq, thiserror::Error)]
pub enum DecodeError {
    #[error("it has format version {0}, which this build does not read")]
    Version(u8),
    #[error("it holds something that only a newer Moorline knows")]
    Newer,
    #[error("it is malformed")]
    Malformed,
}

pub fn encode<T: Serialize>(kind: Kind, value: &T) -> Vec<u8> {
    encode_into(Vec::with_capacity(64), kind, value)
}

/// The buffer never grows, which would leave a copy of the bytes behind.
pub(super) fn encode_exactly<T: Serialize>(kind: Kind, value: &T) -> Vec<u8> {
    let size = postcard::serialize_with_flavor(value, postcard::ser_flavors::Size::default());
    encode_into(Vec::with_capacity(HEADER + size.expect("our types encode")), kind, value)
}

fn encode_into<T: Serialize>(buffer: Vec<u8>, kind: Kind, value: &T) -> Vec<u8> {
    envelope(buffer, kind, |bytes| postcard::to_extend(value, bytes).expect("our types encode"))
}

/// Has `write` append a body to its header, in an empty buffer.
pub(crate) fn envelope(mut buffer: Vec<u8>, kind: Kind, write: impl FnOnce(Vec<u8>) -> Vec<u8>) -> Vec<u8> {
    buffer.extend([kind.version(), kind as u8, 0, 0, 0, 0]);
    let mut bytes = write(buffer);
    let length = u32::try_from(bytes.len() - HEADER).expect("limits keep values below 4 GiB");
    bytes[2..HEADER].copy_from_slice(&length.to_le_bytes());
    bytes
}

pub fn decode<T: DeserializeOwned>(kind: Kind, bytes: &[u8]) -> Result<T, DecodeError> {
    decode_bare(current_body(kind, bytes)?)
}

/// The body of an envelope of the version that this build writes.
pub(crate) fn current_body(kind: Kind, bytes: &[u8]) -> Result<&[u8], DecodeError> {
    match bytes.first_chunk::<HEADER>() {
        Some([version, ..]) if *version != kind.version() => Err(DecodeError::Version(*version)),
        _ => body(kind, bytes),
    }
}

/// The body of an envelope of any version.
pub(crate) fn body(kind: Kind, bytes: &[u8]) -> Result<&[u8], DecodeError> {
    let ([_, found, length @ ..], body) =
        bytes.split_first_chunk::<HEADER>().ok_or(DecodeError::Malformed)?;
    if *found != kind as u8 || u32::from_le_bytes(*length) as usize != body.len() {
        return Err(DecodeError::Malformed);
    }
    Ok(body)
}

/// The next envelope, or as much of it as there is. Anything of another kind, or longer, is refused on its first bytes.
pub fn read_envelope(kind: Kind, source: &mut impl Read, longest: u64) -> io::Result<Vec<u8>> {
    let mut bytes = Vec::new();
    source.take(HEADER as u64).read_to_end(&mut bytes)?;
    let length = match bytes.first_chunk::<HEADER>() {
        Some([_, found, length @ ..]) if *found == kind as u8 => Some(u64::from(u32::from_le_bytes(*length))),
        _ => None,
    };
    let length = length.filter(|length| *length <= longest).ok_or(io::ErrorKind::InvalidData)?;
    source.take(length).read_to_end(&mut bytes).map(|_| bytes)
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
