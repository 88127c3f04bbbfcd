use std::path::Path;

use moorline_kernel::base::{Addr, Error, NodeId};
use moorline_kernel::model::{PeerEntry, Selector, Tier};
use serde::{Serialize, Serializer};

use crate::files::peer_file::{self, looks_like_key};
use crate::files::text::Text;

/// One entry of a peer list: an address, a key or both, and the tier that it gets.
///
/// It serializes as an entry of a JSON peer file.
///
/// ```
/// # async fn example(plane: moorline::Plane, key: moorline::NodeId) -> moorline::Result<()> {
/// use moorline::{Peer, Tier};
///
/// let peers = [Peer::new("a.example", Tier::Paired), Peer::new("b.example", Tier::Pinned).with_key(key)];
/// for failure in plane.apply_peers(peers).await?.failed {
///     eprintln!("{}", failure.message);
/// }
/// # Ok(()) }
/// ```
#[derive(Clone, Debug, PartialEq, Eq)]
pub struct Peer {
    addr: Option<String>,
    key: Option<NodeId>,
    tier: Tier,
}

impl Peer {
    /// Trusts the first key that answers at `addr`: `host:port`, `[v6]:port`, a bare host (port 7420)
    /// or a multiaddr, whose `/p2p/` part is a key pin. The address is checked when the list is applied.
    pub fn new(addr: impl Into<String>, tier: Tier) -> Self {
        Self { addr: Some(addr.into()), key: None, tier }
    }

    /// Trusts a host that dials in, by its key alone.
    pub fn by_key(key: NodeId, tier: Tier) -> Self {
        Self { addr: None, key: Some(key), tier }
    }

    /// Gives the tier to this key only.
    #[must_use]
    pub fn with_key(self, key: NodeId) -> Self {
        Self { key: Some(key), ..self }
    }

    /// The address, if there is one.
    pub fn addr(&self) -> Option<&str> {
        self.addr.as_deref()
    }

    /// The pinned key, if there is one.
    pub fn key(&self) -> Option<NodeId> {
        self.key
    }

    /// The tier.
    pub fn tier(&self) -> Tier {
        self.tier
    }

    pub(crate) fn from_entry(entry: &PeerEntry) -> Self {
        Self { addr: entry.addr().map(Addr::to_string), key: entry.key(), tier: entry.tier() }
    }

    #[doc(hidden)]
    pub fn entry(&self) -> Result<PeerEntry, Error> {
        peer_file::entry(self.addr.as_deref(), self.key, self.tier)
    }
}

impl Serialize for Peer {
    fn serialize<S: Serializer>(&self, serializer: S) -> Result<S::Ok, S::Error> {
        serde_json::json!({"addr": self.addr, "tier": self.tier, "key": self.key.map(|key| key.to_hex())})
            .serialize(serializer)
    }
}

/// A key, or else an address.
pub(crate) fn selector(text: &str) -> Result<Selector, Error> {
    if looks_like_key(text.trim()) {
        text.parse().map(Selector::Key)
    } else {
        text.parse().map(Selector::Addr)
    }
}

/// Reads a peer file: TOML, JSON or plain text, told apart by content. This blocks.
///
/// The error lists every problem with its line. A file with no entries is invalid unless it says
/// `peer = []` or `[]`, because that is what an editor leaves for a moment while it saves.
pub fn read_peers(path: impl AsRef<Path>) -> Result<Vec<Peer>, Error> {
    Ok(peer_file::parse(&Text::read(path.as_ref())?)?.entries().iter().map(Peer::from_entry).collect())
}
