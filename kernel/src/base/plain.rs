use std::fmt;
use std::ops::Deref;

use serde::{Deserialize, Deserializer, Serialize, Serializer};
use zeroize::Zeroizing;

use super::codec;

/// A secret's value. It has no `Display`, its `Debug` shows nothing, and it is zeroed when it is dropped.
#[derive(Clone, PartialEq, Eq)]
pub struct Plain(Zeroizing<Vec<u8>>);

impl Plain {
    /// The envelope of a value that holds a secret.
    pub fn encode<T: Serialize>(kind: codec::Kind, value: &T) -> Self {
        codec::encode_exactly(kind, value).into()
    }
}

impl<T: Into<Zeroizing<Vec<u8>>>> From<T> for Plain {
    fn from(bytes: T) -> Self {
        Self(bytes.into())
    }
}

impl Deref for Plain {
    type Target = [u8];

    fn deref(&self) -> &[u8] {
        &self.0
    }
}

impl fmt::Debug for Plain {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.write_str("Plain(..)")
    }
}

impl Serialize for Plain {
    fn serialize<S: Serializer>(&self, serializer: S) -> Result<S::Ok, S::Error> {
        match serializer.is_human_readable() {
            true => serializer.serialize_str(&Zeroizing::new(hex::encode(&**self))),
            false => serializer.serialize_bytes(self),
        }
    }
}

impl<'de> Deserialize<'de> for Plain {
    fn deserialize<D: Deserializer<'de>>(deserializer: D) -> Result<Self, D::Error> {
        if !deserializer.is_human_readable() {
            return codec::bytes::deserialize(deserializer).map(Self::from);
        }
        let text = Zeroizing::new(String::deserialize(deserializer)?);
        let mut bytes = Zeroizing::new(vec![0; text.len() / 2]);
        // The decoder's own error would quote a part of the value.
        hex::decode_to_slice(&*text, &mut bytes)
            .map_err(|_| serde::de::Error::custom("a value is not hex"))?;
        Ok(Self(bytes))
    }
}
