//! The policy that the kernel has set for each peer.

use std::collections::HashMap;
use std::sync::Arc;

use libp2p::PeerId;
use parking_lot::Mutex;

/// What a peer is allowed, and is used for.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub struct PeerPolicy {
    /// The limits on strangers do not apply to it.
    pub member: bool,
    /// This node relays for the peer.
    pub relayed: bool,
    /// The peer is tried as a relay.
    pub relay: bool,
    /// A reservation is kept there.
    pub reserve: bool,
    /// The peer's connections from any other site get no streams.
    pub site: Option<u64>,
}

#[derive(Clone, Debug, Default)]
pub(crate) struct PeerPolicies(Arc<Mutex<HashMap<PeerId, PeerPolicy>>>);

impl PeerPolicies {
    pub fn of(&self, peer: &PeerId) -> PeerPolicy {
        self.0.lock().get(peer).copied().unwrap_or_default()
    }

    pub fn set(&self, peer: PeerId, policy: PeerPolicy) {
        if policy == PeerPolicy::default() {
            self.0.lock().remove(&peer)
        } else {
            self.0.lock().insert(peer, policy)
        };
    }
}
