//! Keys, and the peer ids that libp2p knows them by.

use libp2p::PeerId;
use libp2p::identity::{PublicKey, ed25519};

/// An Ed25519 public key.
pub type Key = [u8; 32];

pub(crate) fn peer_id(key: &Key) -> Option<PeerId> {
    Some(PublicKey::from(ed25519::PublicKey::try_from_bytes(key).ok()?).to_peer_id())
}

/// An Ed25519 peer id holds the key itself.
pub(crate) fn key_of(peer: &PeerId) -> Option<Key> {
    Some(PublicKey::try_decode_protobuf(peer.as_ref().digest()).ok()?.try_into_ed25519().ok()?.to_bytes())
}
