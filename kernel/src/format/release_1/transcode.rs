//! Between postcard and numbered fields, by the shape of the bytes alone.

use minicbor::data::Type;
use minicbor::{Decoder, Encoder};
use serde::{Deserialize, Serialize};

#[derive(Clone, Copy, Debug)]
pub(crate) enum Shape {
    Bool,
    Unsigned,
    Signed,
    Text,
    Bytes,
    /// So many bytes.
    Fixed(usize),
    Optional(&'static Shape),
    List(&'static Shape),
    Map(&'static Shape, &'static Shape),
    Tuple(&'static [Shape]),
    Struct(&'static [Shape]),
    /// The fields of each variant.
    Enum(&'static [&'static [Shape]]),
}

const NULL: u8 = 0xf6;

fn take<'a, T: Deserialize<'a>>(bytes: &mut &'a [u8]) -> Option<T> {
    let (value, rest) = postcard::take_from_bytes(bytes).ok()?;
    *bytes = rest;
    Some(value)
}

/// Takes one value off the front of `old`.
pub(super) fn to_numbered(shape: Shape, old: &mut &[u8]) -> Option<Vec<u8>> {
    let mut encoder = Encoder::new(Vec::new());
    match shape {
        Shape::Bool => encoder.bool(take(old)?).ok()?,
        Shape::Unsigned => encoder.u64(take(old)?).ok()?,
        Shape::Signed => encoder.i64(take(old)?).ok()?,
        Shape::Text => encoder.str(take(old)?).ok()?,
        Shape::Bytes => encoder.bytes(take(old)?).ok()?,
        Shape::Fixed(length) => encoder.bytes(old.split_off(..length)?).ok()?,
        Shape::Optional(inner) => {
            return if take(old)? { to_numbered(*inner, old) } else { Some(vec![NULL]) };
        }
        Shape::List(item) => {
            let count = take(old)?;
            append(encoder.array(count).ok()?, (0..count).map(|_| *item), old)?
        }
        Shape::Map(key, value) => {
            let count = take(old)?;
            append(encoder.map(count).ok()?, (0..count).flat_map(|_| [*key, *value]), old)?
        }
        Shape::Tuple(items) => append(encoder.array(items.len() as u64).ok()?, items.iter().copied(), old)?,
        Shape::Struct(fields) => return with_fields(Vec::new(), fields, old),
        Shape::Enum(variants) => {
            let number: usize = take(old)?;
            return with_fields(vec![minicbor::to_vec(number).ok()?], variants.get(number)?, old);
        }
    };
    Some(encoder.into_writer())
}

fn append<'a>(
    encoder: &'a mut Encoder<Vec<u8>>,
    shapes: impl Iterator<Item = Shape>,
    old: &mut &[u8],
) -> Option<&'a mut Encoder<Vec<u8>>> {
    for shape in shapes {
        encoder.writer_mut().extend(to_numbered(shape, old)?);
    }
    Some(encoder)
}

fn with_fields(mut items: Vec<Vec<u8>>, fields: &[Shape], old: &mut &[u8]) -> Option<Vec<u8>> {
    for field in fields {
        items.push(to_numbered(*field, old)?);
    }
    Some(array_of(items))
}

/// A struct of these encoded fields.
pub(super) fn array_of(mut fields: Vec<Vec<u8>>) -> Vec<u8> {
    while fields.pop_if(|field| *field == [NULL]).is_some() {}
    let mut encoder = Encoder::new(Vec::new());
    encoder.array(fields.len() as u64).expect("a vector takes any write");
    encoder.writer_mut().extend(fields.concat());
    encoder.into_writer()
}

/// Nothing, if the value has a field or a variant that the shape lacks.
pub(crate) fn to_postcard(shape: Shape, numbered: &[u8]) -> Option<Vec<u8>> {
    let mut old = Vec::with_capacity(numbered.len());
    write(shape, &mut Decoder::new(numbered), &mut old).map(|()| old)
}

fn put(old: &mut Vec<u8>, value: impl Serialize) -> Option<()> {
    postcard::to_io(&value, old).ok().map(drop)
}

fn write(shape: Shape, decoder: &mut Decoder, old: &mut Vec<u8>) -> Option<()> {
    match shape {
        Shape::Bool => put(old, decoder.bool().ok()?),
        Shape::Unsigned => put(old, decoder.u64().ok()?),
        Shape::Signed => put(old, decoder.i64().ok()?),
        Shape::Text => put(old, decoder.str().ok()?),
        Shape::Bytes => put(old, decoder.bytes().ok()?),
        Shape::Fixed(_) => decoder.bytes().ok().map(|bytes| old.extend(bytes)),
        Shape::Optional(_) if decoder.datatype().ok()? == Type::Null => {
            decoder.skip().ok().and(put(old, false))
        }
        Shape::Optional(inner) => put(old, true).and_then(|()| write(*inner, decoder, old)),
        Shape::List(item) => {
            let count = decoder.array().ok()??;
            put(old, count)?;
            (0..count).try_for_each(|_| write(*item, decoder, old))
        }
        Shape::Map(key, value) => {
            let count = decoder.map().ok()??;
            put(old, count)?;
            (0..count).flat_map(|_| [key, value]).try_for_each(|shape| write(*shape, decoder, old))
        }
        Shape::Tuple(fields) | Shape::Struct(fields) => {
            write_fields(fields, decoder.array().ok()??, decoder, old)
        }
        Shape::Enum(variants) => {
            let present = decoder.array().ok()??.checked_sub(1)?;
            let number = decoder.u32().ok()?;
            put(old, number)?;
            write_fields(variants.get(number as usize)?, present, decoder, old)
        }
    }
}

fn write_fields(fields: &[Shape], present: u64, decoder: &mut Decoder, old: &mut Vec<u8>) -> Option<()> {
    let (present, absent) = fields.split_at_checked(present as usize)?;
    present.iter().try_for_each(|field| write(*field, decoder, old))?;
    absent.iter().try_for_each(|_| put(old, false))
}
