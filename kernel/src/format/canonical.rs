//! The bytes under a hash that is stored. No new field changes them for a value that does not use it.

use minicbor::Encode;

use super::release_1::{self, Shape};
use crate::base::Digest;

/// A value that release 1 could hold has release 1's bytes, so the hashes that it stored still match.
pub(crate) fn bytes(shape: Shape, value: &impl Encode<()>) -> Vec<u8> {
    let numbered = minicbor::to_vec(value).expect("our types encode");
    // No postcard value begins with a number this long, so the two forms never coincide.
    release_1::to_postcard(shape, &numbered).unwrap_or_else(|| [&[0xff; 17], &numbered[..]].concat())
}

pub(crate) fn digest(purpose: &str, shape: Shape, value: &impl Encode<()>) -> Digest {
    Digest(blake3::derive_key(purpose, &bytes(shape, value)))
}
