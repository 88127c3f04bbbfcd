//! Typed values as JSON, which has no NaN and no infinity. serde_json writes `null` for those, and
//! that would come back as an error far from its cause, or as `None`.

use std::collections::BTreeMap;

use moorline_kernel::base::Digest;
use serde::ser::{self, Error as _, Serialize};
use serde_json::Error;
use serde_json::value::RawValue;

/// As deep as serde_json lets a handler read.
const DEPTH: usize = 128;

pub(crate) fn encode(value: &impl Serialize) -> Result<Vec<u8>, Error> {
    let bytes = serde_json::to_vec(value)?;
    if bytes.windows(4).any(|word| word == b"null") {
        value.serialize(FiniteFloats)?;
    }
    Ok(bytes)
}

/// The order of a map's keys must not make an equal configuration a new revision.
pub(crate) fn canonical(mut config: serde_json::Value) -> String {
    config.sort_all_objects();
    config.to_string()
}

/// A digest of JSON that does not depend on the order of any object's keys, which a `HashMap` picks at random.
pub(crate) fn meaning(json: &[u8]) -> Option<Digest> {
    let mut hasher = blake3::Hasher::new_derive_key("moorline/job-input/1");
    hash_in_order(serde_json::from_slice(json).ok()?, DEPTH, &mut hasher)?;
    Some(hasher.finalize().into())
}

/// Numbers stay as they were written, since a `Value` would round the long ones.
fn hash_in_order(value: &RawValue, depth: usize, hasher: &mut blake3::Hasher) -> Option<()> {
    let text = value.get();
    if text.starts_with('{') {
        hasher.update(b"{");
        for (key, value) in serde_json::from_str::<BTreeMap<String, &RawValue>>(text).ok()? {
            serde_json::to_writer(&mut *hasher, &key).ok()?;
            hash_in_order(value, depth.checked_sub(1)?, hasher)?;
        }
    } else if text.starts_with('[') {
        hasher.update(b"[");
        for item in serde_json::from_str::<Vec<&RawValue>>(text).ok()? {
            hash_in_order(item, depth.checked_sub(1)?, hasher)?;
        }
    } else {
        hasher.update(text.as_bytes());
    }
    hasher.update(b";");
    Some(())
}

/// Walks a value, and writes nothing.
#[derive(Clone, Copy)]
struct FiniteFloats;

type Checked<T = ()> = Result<T, Error>;

/// Methods that have nothing to check.
macro_rules! pass {
    ($output:ty = $value:expr; $($method:ident($($argument:ty),*))*) => {$(
        fn $method(self, $(_: $argument),*) -> Checked<$output> {
            Ok($value)
        }
    )*};
}

/// Implements one of serde's traits for the parts of a compound value.
macro_rules! parts {
    ($($compound:ident { $($method:ident($($key:ty)?))* })*) => {$(
        impl ser::$compound for FiniteFloats {
            type Ok = ();
            type Error = Error;

            $(fn $method<T: Serialize + ?Sized>(&mut self, $(_: $key,)? value: &T) -> Checked {
                value.serialize(*self)
            })*

            fn end(self) -> Checked {
                Ok(())
            }
        }
    )*};
}

parts! {
    SerializeSeq { serialize_element() }
    SerializeTuple { serialize_element() }
    SerializeTupleStruct { serialize_field() }
    SerializeTupleVariant { serialize_field() }
    SerializeMap { serialize_key() serialize_value() }
    SerializeStruct { serialize_field(&'static str) }
    SerializeStructVariant { serialize_field(&'static str) }
}

impl ser::Serializer for FiniteFloats {
    type Ok = ();
    type Error = Error;
    type SerializeSeq = Self;
    type SerializeTuple = Self;
    type SerializeTupleStruct = Self;
    type SerializeTupleVariant = Self;
    type SerializeMap = Self;
    type SerializeStruct = Self;
    type SerializeStructVariant = Self;

    fn serialize_f32(self, number: f32) -> Checked {
        self.serialize_f64(number.into())
    }

    fn serialize_f64(self, number: f64) -> Checked {
        if number.is_finite() {
            Ok(())
        } else {
            Err(Error::custom(format_args!("it holds the number {number}")))
        }
    }

    fn serialize_some<T: Serialize + ?Sized>(self, value: &T) -> Checked {
        value.serialize(self)
    }

    fn serialize_newtype_struct<T: Serialize + ?Sized>(self, _: &'static str, value: &T) -> Checked {
        value.serialize(self)
    }

    fn serialize_newtype_variant<T: Serialize + ?Sized>(
        self,
        _: &'static str,
        _: u32,
        _: &'static str,
        value: &T,
    ) -> Checked {
        value.serialize(self)
    }

    pass! { () = ();
        serialize_bool(bool) serialize_char(char) serialize_str(&str) serialize_bytes(&[u8])
        serialize_i8(i8) serialize_i16(i16) serialize_i32(i32) serialize_i64(i64) serialize_i128(i128)
        serialize_u8(u8) serialize_u16(u16) serialize_u32(u32) serialize_u64(u64) serialize_u128(u128)
        serialize_none() serialize_unit() serialize_unit_struct(&'static str)
        serialize_unit_variant(&'static str, u32, &'static str)
    }

    pass! { Self = Self;
        serialize_seq(Option<usize>) serialize_map(Option<usize>) serialize_tuple(usize)
        serialize_struct(&'static str, usize) serialize_tuple_struct(&'static str, usize)
        serialize_tuple_variant(&'static str, u32, &'static str, usize)
        serialize_struct_variant(&'static str, u32, &'static str, usize)
    }
}

#[cfg(test)]
mod tests {
    use std::collections::BTreeMap;

    use super::*;

    #[test]
    fn every_float_comes_back_as_it_was_or_is_refused() {
        let floats: Vec<f64> =
            (0..2000).map(|i| f64::from(i).sqrt() / 7.0).chain([f64::MIN_POSITIVE, f64::MAX]).collect();
        assert_eq!(serde_json::from_slice::<Vec<f64>>(&encode(&floats).unwrap()).unwrap(), floats);

        assert_eq!(encode(&(None::<f64>, "null", 1.5)).unwrap(), br#"[null,"null",1.5]"#);
        assert_eq!(encode(&Some(f64::NAN)).unwrap_err().to_string(), "it holds the number NaN");
        assert!(encode(&BTreeMap::from([("deep", vec![Ok::<_, ()>((1, f32::NEG_INFINITY))])])).is_err());
    }

    #[test]
    fn only_the_order_of_keys_leaves_the_meaning_alone() {
        let of = |json: &str| meaning(json.as_bytes()).unwrap();
        assert_eq!(of(r#"[{"a":1,"b":{"x":[],"y":2}}]"#), of(r#"[{"b":{"y":2,"x":[]},"a":1}]"#));
        let distinct = [
            "[1,2]",
            "[2,1]",
            "[12]",
            "[[1],2]",
            "[[1,2]]",
            "{}",
            "[]",
            r#"{"a":1}"#,
            r#"{"a":"1"}"#,
            "100000000000000000000001",
            "100000000000000000000002",
        ];
        assert_eq!(std::collections::BTreeSet::from(distinct.map(of)).len(), distinct.len());
        assert_eq!(meaning(b"not JSON"), None);
        assert_eq!(meaning(["[".repeat(5000), "]".repeat(5000)].concat().as_bytes()), None);
    }
}
