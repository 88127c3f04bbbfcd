//! The cluster's data key, and what is encrypted under it: XChaCha20-Poly1305, with random nonces.

use std::fmt;

use chacha20poly1305::XChaCha20Poly1305;
use chacha20poly1305::aead::{Aead, KeyInit, Payload};
use serde::{Deserialize, Serialize};
use zeroize::Zeroizing;

use super::{Entropy, Identity, NodeId, Sealed, codec};

const WRAP: &str = "moorline/data-key/1";

/// It exists only in the memory of a controller that is using it.
pub struct DataKey(Zeroizing<[u8; 32]>);

#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub struct Encrypted {
    nonce: [u8; 24],
    #[serde(with = "codec::bytes")]
    ciphertext: Vec<u8>,
}

/// The data key, sealed to one controller.
#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub struct Wrap {
    /// The controller's [`Identity::opener`].
    pub to: NodeId,
    sealed: Sealed,
}

impl DataKey {
    pub fn new(random: [u8; 32]) -> Self {
        Self(Zeroizing::new(random))
    }

    pub fn wrap(&self, to: NodeId, entropy: &mut Entropy) -> Wrap {
        Wrap { to, sealed: Sealed::new(to, WRAP, &*self.0, entropy.bytes()) }
    }

    pub fn unwrap(wrap: &Wrap, controller: &Identity) -> Option<Self> {
        wrap.sealed.open(&controller.opener(), WRAP)?[..].try_into().ok().map(Self::new)
    }

    /// `purpose` must be the same to decrypt it, so that one value cannot be put in another's place.
    pub fn encrypt(&self, purpose: &str, plain: &[u8], entropy: &mut Entropy) -> Encrypted {
        let (nonce, payload) = (entropy.bytes(), Payload { msg: plain, aad: purpose.as_bytes() });
        let ciphertext = self.cipher().encrypt(&nonce.into(), payload).expect("values are far below 256 GiB");
        Encrypted { nonce, ciphertext }
    }

    pub fn decrypt(&self, purpose: &str, value: &Encrypted) -> Option<Zeroizing<Vec<u8>>> {
        let payload = Payload { msg: &value.ciphertext, aad: purpose.as_bytes() };
        self.cipher().decrypt(&value.nonce.into(), payload).ok().map(Zeroizing::new)
    }

    fn cipher(&self) -> XChaCha20Poly1305 {
        XChaCha20Poly1305::new((&*self.0).into())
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
        let ([ours, theirs], entropy) =
            ([1, 2].map(|n| Identity::from_secret(&[n; 32])), &mut Entropy::new(&[3; 32]));
        let key = DataKey::new([4; 32]);
        let (wrap, value) = (key.wrap(ours.opener().id(), entropy), key.encrypt("a", b"plain", entropy));

        assert!(DataKey::unwrap(&wrap, &theirs).is_none());
        let key = DataKey::unwrap(&wrap, &ours).unwrap();
        assert_eq!(*key.decrypt("a", &value).unwrap(), b"plain");
        assert!(key.decrypt("b", &value).is_none() && DataKey::new([5; 32]).decrypt("a", &value).is_none());
    }
}
