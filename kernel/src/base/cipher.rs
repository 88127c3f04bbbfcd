//! The cluster's data key, and what is encrypted under it: XChaCha20-Poly1305, with random nonces.

use std::collections::BTreeMap;
use std::fmt;

use chacha20poly1305::XChaCha20Poly1305;
use chacha20poly1305::aead::{Aead, KeyInit, Payload};
use minicbor::{Decode, Encode};
use zeroize::Zeroizing;

use super::codec::{self, Kind};
use super::{Entropy, Identity, NodeId, Plain, Sealed};

const WRAP: &str = "moorline/data-key/1";

/// The newest generation of the key and, during a rotation, the earlier ones that values are still under.
/// It exists only in the memory of a controller that is using it.
pub struct DataKey(BTreeMap<u32, Plain>);

#[derive(Clone, Debug, PartialEq, Eq, Encode, Decode)]
pub struct Encrypted {
    #[n(0)]
    pub generation: u32,
    #[cbor(n(1), with = "minicbor::bytes")]
    nonce: [u8; 24],
    #[cbor(n(2), with = "minicbor::bytes")]
    ciphertext: Vec<u8>,
}

/// The data key, sealed to one controller.
#[derive(Clone, Debug, PartialEq, Eq, Encode, Decode)]
pub struct Wrap {
    /// The controller's [`Identity::opener`].
    #[n(0)]
    pub to: NodeId,
    /// The newest in it.
    #[n(1)]
    pub generation: u32,
    #[n(2)]
    sealed: Sealed,
}

impl DataKey {
    /// The first generation.
    pub fn new(random: [u8; 32]) -> Self {
        Self(BTreeMap::new()).with_next(random)
    }

    pub fn with_next(mut self, random: [u8; 32]) -> Self {
        self.0.insert(self.generation() + 1, Zeroizing::new(random).to_vec().into());
        self
    }

    pub fn without_earlier(mut self) -> Self {
        Self(self.0.pop_last().into_iter().collect())
    }

    fn generation(&self) -> u32 {
        self.0.last_key_value().map_or(0, |(generation, _)| *generation)
    }

    pub fn wrap(&self, to: NodeId, entropy: &mut Entropy) -> Wrap {
        let sealed = Sealed::new(to, WRAP, &Plain::encode(Kind::Record, &self.0), entropy.bytes());
        Wrap { to, generation: self.generation(), sealed }
    }

    pub fn unwrap(wrap: &Wrap, controller: &Identity) -> Option<Self> {
        let key = Self(codec::decode(Kind::Record, &wrap.sealed.open(&controller.opener(), WRAP)?).ok()?);
        key.cipher(wrap.generation).filter(|_| key.generation() == wrap.generation).map(|_| key)
    }

    /// `purpose` must be the same to decrypt it, so that one value cannot be put in another's place.
    pub fn encrypt(&self, purpose: &str, plain: &[u8], entropy: &mut Entropy) -> Encrypted {
        let generation = self.generation();
        let nonce = entropy.bytes();
        let cipher = self.cipher(generation).expect("a key has its newest generation");
        let payload = Payload { msg: plain, aad: purpose.as_bytes() };
        let ciphertext = cipher.encrypt(&nonce.into(), payload).expect("values are far below 256 GiB");
        Encrypted { generation, nonce, ciphertext }
    }

    pub fn decrypt(&self, purpose: &str, value: &Encrypted) -> Option<Zeroizing<Vec<u8>>> {
        let payload = Payload { msg: &value.ciphertext, aad: purpose.as_bytes() };
        self.cipher(value.generation)?.decrypt(&value.nonce.into(), payload).ok().map(Zeroizing::new)
    }

    fn cipher(&self, generation: u32) -> Option<XChaCha20Poly1305> {
        XChaCha20Poly1305::new_from_slice(self.0.get(&generation)?).ok()
    }
}

impl Encrypted {
    pub(crate) fn weight(&self) -> usize {
        self.ciphertext.len() + 32
    }

    /// The bytes that it opens to, which is without Poly1305's tag.
    pub(crate) fn plain_len(&self) -> usize {
        self.ciphertext.len().saturating_sub(16)
    }
}

impl fmt::Debug for DataKey {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.write_str("DataKey(..)")
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_value_opens_only_for_its_controller_and_its_purpose() {
        let [ours, theirs] = [1, 2].map(|n| Identity::from_secret(&[n; 32]));
        let entropy = &mut Entropy::new(&[3; 32]);
        let key = DataKey::new([4; 32]);
        let wrap = key.wrap(ours.opener().id(), entropy);
        let value = key.encrypt("a", b"plain", entropy);

        assert!(DataKey::unwrap(&wrap, &theirs).is_none());
        let key = DataKey::unwrap(&wrap, &ours).unwrap();
        assert_eq!(*key.decrypt("a", &value).unwrap(), b"plain");
        assert!(key.decrypt("b", &value).is_none() && DataKey::new([5; 32]).decrypt("a", &value).is_none());
    }

    #[test]
    fn a_generation_opens_what_is_under_it_until_it_is_dropped_and_nothing_later() {
        let first = || DataKey::new([1; 32]);
        let entropy = &mut Entropy::new(&[3; 32]);
        let old = first().encrypt("a", b"old", entropy);
        let both = first().with_next([2; 32]);
        let new = both.encrypt("a", b"new", entropy);
        let opens = |key: &DataKey| [&old, &new].map(|value| key.decrypt("a", value).is_some());
        assert_eq!([opens(&first()), opens(&both)], [[true, false], [true, true]]);
        assert_eq!(opens(&both.without_earlier()), [false, true]);
    }
}
