//! Bytes that only one key can read: HPKE (RFC 9180) over X25519.

use ed25519_dalek::{SigningKey, VerifyingKey};
use hpke::aead::ChaCha20Poly1305;
use hpke::kdf::HkdfSha256;
use hpke::kem::X25519HkdfSha256;
use hpke::rand_core::SeedableRng;
use hpke::{Deserializable, OpModeR, OpModeS, Serializable};
use minicbor::{Decode, Encode};
use rand_chacha::ChaCha20Rng;
use serde::{Deserialize, Serialize};
use zeroize::Zeroizing;

use super::{Identity, NodeId, codec};

#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize, Encode, Decode)]
pub struct Sealed {
    #[cbor(n(0), with = "minicbor::bytes")]
    encapsulated: [u8; 32],
    #[serde(with = "codec::bytes")]
    #[cbor(n(1), with = "minicbor::bytes")]
    ciphertext: Vec<u8>,
}

impl Sealed {
    /// Seals to the X25519 form of `to`, which must be a key that never signs: a recovery key, or a
    /// node's [`Identity::opener`]. `purpose` must be the same to open it. `entropy` must be fresh and secret.
    pub fn new(to: NodeId, purpose: &str, plain: &[u8], entropy: [u8; 32]) -> Self {
        let point = VerifyingKey::from_bytes(to.as_bytes()).expect("an id is a point").to_montgomery();
        let key = Deserializable::from_bytes(point.as_bytes()).expect("any 32 bytes are an X25519 key");
        let (encapsulated, ciphertext) =
            hpke::single_shot_seal_with_rng::<ChaCha20Poly1305, HkdfSha256, X25519HkdfSha256>(
                &OpModeS::Base,
                &key,
                purpose.as_bytes(),
                plain,
                &[],
                &mut ChaCha20Rng::from_seed(entropy),
            )
            .expect("only a weak key fails, and no id is one");
        Self { encapsulated: encapsulated.to_bytes().into(), ciphertext }
    }

    pub fn open(&self, identity: &Identity, purpose: &str) -> Option<Zeroizing<Vec<u8>>> {
        let key =
            Deserializable::from_bytes(&SigningKey::from_bytes(&identity.secret()).to_scalar_bytes()).ok()?;
        let encapsulated = Deserializable::from_bytes(&self.encapsulated).ok()?;
        hpke::single_shot_open::<ChaCha20Poly1305, HkdfSha256, X25519HkdfSha256>(
            &OpModeR::Base,
            &key,
            &encapsulated,
            purpose.as_bytes(),
            &self.ciphertext,
            &[],
        )
        .ok()
        .map(Zeroizing::new)
    }
}
