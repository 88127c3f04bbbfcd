//! Values with numbered fields, in CBOR. A struct is an array in which a field's number is its position, and absent
//! fields at the end are left out. So each value has one encoding, which no later field changes.

use std::collections::BTreeMap;
use std::convert::Infallible;
use std::sync::Arc;

use minicbor::encode::{self, Write};
use minicbor::{Decode, Decoder, Encode, Encoder};
use serde::Serialize;
use serde::de::DeserializeOwned;

use crate::base::codec::{self, DecodeError, Encoding, Kind};

/// What can be written and read back.
pub trait Value: Encode<()> + for<'b> Decode<'b, ()> {}

impl<T: Encode<()> + for<'b> Decode<'b, ()>> Value for T {}

pub fn encode(kind: Kind, value: &impl Encode<()>) -> Vec<u8> {
    codec::envelope(Vec::with_capacity(128), kind, |mut bytes| {
        minicbor::encode(value, &mut bytes).expect("our types encode");
        bytes
    })
}

/// Fails with [`DecodeError::Newer`] if the bytes hold a field or a variant that this build would drop.
pub fn decode<T: Value>(kind: Kind, bytes: &[u8]) -> Result<T, DecodeError> {
    let body = codec::current_body(kind, bytes)?;
    let value = from_slice(body)?;
    // The decoder skips what it does not know, which leaves the value shorter than its bytes.
    if size(&value) != body.len() {
        return Err(DecodeError::Newer);
    }
    Ok(value)
}

/// Reads a body, and skips the fields that this build does not know.
pub(crate) fn from_slice<T: Value>(body: &[u8]) -> Result<T, DecodeError> {
    let mut decoder = Decoder::new(body);
    match decoder.decode() {
        Ok(value) if decoder.position() == body.len() => Ok(value),
        Err(error) if error.is_unknown_variant() => Err(DecodeError::Newer),
        _ => Err(DecodeError::Malformed),
    }
}

/// The bytes that a value takes in a body.
pub fn size(value: &impl Encode<()>) -> usize {
    let mut counter = Counter(0);
    minicbor::encode(value, &mut counter).expect("our types encode");
    counter.0
}

struct Counter(usize);

impl Write for Counter {
    type Error = Infallible;

    fn write_all(&mut self, bytes: &[u8]) -> Result<(), Infallible> {
        self.0 += bytes.len();
        Ok(())
    }
}

/// For a signed message of which no part may be dropped.
#[derive(Debug)]
pub struct Exact;

/// For a signed message whose newer fields an older reader has no use for.
#[derive(Debug)]
pub struct Lenient;

impl<T: Value> Encoding<T> for Exact {
    fn encode(value: &T) -> Vec<u8> {
        encode(Kind::Statement, value)
    }

    fn decode(bytes: &[u8]) -> Result<T, DecodeError> {
        decode(Kind::Statement, bytes)
    }
}

impl<T: Value> Encoding<T> for Lenient {
    fn encode(value: &T) -> Vec<u8> {
        encode(Kind::Statement, value)
    }

    fn decode(bytes: &[u8]) -> Result<T, DecodeError> {
        from_slice(codec::current_body(Kind::Statement, bytes)?)
    }
}

type Written<W> = Result<(), encode::Error<<W as Write>::Error>>;

/// For a field that is an `Arc<T>`.
pub(crate) mod shared {
    use super::*;

    pub fn encode<C, T: Encode<C>, W: Write>(
        value: &Arc<T>,
        encoder: &mut Encoder<W>,
        context: &mut C,
    ) -> Written<W> {
        T::encode(value, encoder, context)
    }

    pub fn decode<'b, C, T: Decode<'b, C>>(
        decoder: &mut Decoder<'b>,
        context: &mut C,
    ) -> Result<Arc<T>, minicbor::decode::Error> {
        T::decode(decoder, context).map(Arc::new)
    }
}

/// For a field that is an `Arc<str>`.
pub(crate) mod shared_text {
    use super::*;

    pub fn encode<C, W: Write>(text: &Arc<str>, encoder: &mut Encoder<W>, _: &mut C) -> Written<W> {
        encoder.str(text)?.ok()
    }

    pub fn decode<C>(decoder: &mut Decoder, _: &mut C) -> Result<Arc<str>, minicbor::decode::Error> {
        decoder.str().map(Arc::from)
    }
}

/// For a field that is an `Option<Arc<T>>`.
pub(crate) mod shared_option {
    use super::*;

    pub fn encode<C, T: Encode<C>, W: Write>(
        value: &Option<Arc<T>>,
        encoder: &mut Encoder<W>,
        context: &mut C,
    ) -> Written<W> {
        value.as_deref().encode(encoder, context)
    }

    pub fn decode<'b, C, T: Decode<'b, C>>(
        decoder: &mut Decoder<'b>,
        context: &mut C,
    ) -> Result<Option<Arc<T>>, minicbor::decode::Error> {
        Ok(Option::<T>::decode(decoder, context)?.map(Arc::new))
    }

    pub fn nil<T>() -> Option<Option<Arc<T>>> {
        Some(None)
    }

    pub fn is_nil<T>(value: &Option<Arc<T>>) -> bool {
        value.is_none()
    }
}

/// For a field that maps numbers to `Arc<T>`.
pub(crate) mod shared_map {
    use super::*;

    pub fn encode<C, T: Encode<C>, W: Write>(
        map: &BTreeMap<u32, Arc<T>>,
        encoder: &mut Encoder<W>,
        context: &mut C,
    ) -> Written<W> {
        encoder.map(map.len() as u64)?;
        map.iter().try_for_each(|(key, value)| encoder.u32(*key)?.encode_with(&**value, context)?.ok())
    }

    pub fn decode<'b, C, T: Decode<'b, C>>(
        decoder: &mut Decoder<'b>,
        context: &mut C,
    ) -> Result<BTreeMap<u32, Arc<T>>, minicbor::decode::Error> {
        decoder
            .map_iter_with(context)?
            .map(|entry| entry.map(|(key, value)| (key, Arc::new(value))))
            .collect()
    }
}

/// For a field of an API type, which is made for JSON.
pub mod json {
    use super::*;

    pub fn encode<C, W: Write>(value: &impl Serialize, encoder: &mut Encoder<W>, _: &mut C) -> Written<W> {
        encoder.bytes(&serde_json::to_vec(value).map_err(encode::Error::message)?)?.ok()
    }

    pub fn decode<C, T: DeserializeOwned>(
        decoder: &mut Decoder,
        _: &mut C,
    ) -> Result<T, minicbor::decode::Error> {
        serde_json::from_slice(decoder.bytes()?).map_err(minicbor::decode::Error::message)
    }
}

/// For a numbered value inside a request's JSON: `#[serde(with = "numbered::in_json")]`. It is read exactly.
pub(crate) mod in_json {
    use data_encoding::BASE64;
    use serde::de::Error as _;
    use serde::{Deserialize, Deserializer, Serializer};

    use super::*;

    pub fn serialize<S: Serializer>(value: &impl Value, serializer: S) -> Result<S::Ok, S::Error> {
        serializer.serialize_str(&BASE64.encode(&encode(Kind::Row, value)))
    }

    pub fn deserialize<'de, T: Value, D: Deserializer<'de>>(deserializer: D) -> Result<T, D::Error> {
        let bytes = BASE64.decode(String::deserialize(deserializer)?.as_bytes()).map_err(D::Error::custom)?;
        decode(Kind::Row, &bytes).map_err(D::Error::custom)
    }
}
