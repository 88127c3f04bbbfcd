use futures::future::BoxFuture;
use moorline_kernel::api::{PeerInfo, Request, SyncReport};
use moorline_kernel::base::{Error, ErrorCode, NodeId};
use moorline_kernel::model::{Selector, Tier};

use super::peer::{self, Peer};
use super::{Plane, ask};
use crate::mistakes::Mistakes;

/// A sync of the peer list that has not begun. Await it.
#[derive(Debug)]
#[must_use = "nothing happens until this is awaited"]
pub struct ApplyPeers {
    plane: Plane,
    peers: Vec<Peer>,
    keep: Vec<String>,
    prune_invited: bool,
    dry_run: bool,
}

impl Plane {
    /// Replaces the peer list. Listed hosts get their tier, and other known hosts drop to `discovered`,
    /// unless they came with a token.
    ///
    /// Demotions take effect first. The listed addresses are then dialled side by side for up to five
    /// seconds. A peer that could not be learned is in the report, is not an error, and is retried.
    pub fn apply_peers(&self, peers: impl IntoIterator<Item = Peer>) -> ApplyPeers {
        ApplyPeers {
            plane: self.clone(),
            peers: peers.into_iter().collect(),
            keep: Vec::new(),
            prune_invited: false,
            dry_run: false,
        }
    }

    /// Adds an entry, or replaces the one for its address, and syncs. A watched peer file is edited.
    pub async fn add_peer(&self, peer: Peer) -> Result<SyncReport, Error> {
        ask!(self, Request::AddPeer(peer.entry()?), Synced)
    }

    /// Removes the entry with this address, or else every entry that resolves to the node with this id
    /// or name, and syncs. Addresses stay bound to their keys. It also ends an invited host's membership.
    pub async fn remove_peer(&self, addr_or_node: &str) -> Result<SyncReport, Error> {
        let node = match peer::selector(addr_or_node) {
            Ok(Selector::Key(key)) => key,
            addr => match async { self.remove_entry(addr?).await }.await {
                Err(error) if matches!(error.code(), ErrorCode::NotFound | ErrorCode::Invalid) => {
                    self.node(addr_or_node).await.map_err(|_| error)?.id
                }
                result => return result,
            },
        };
        let mut entries = self.peers().await?;
        entries.retain(|entry| entry.node == Some(node));
        // A key has the lowest tier of its entries, so in any other order it would rise for a moment.
        entries.sort_by_key(|entry| std::cmp::Reverse(entry.tier));
        let mut result = Err(ErrorCode::NotFound.with(format!("{addr_or_node} is not in the peer list")));
        for entry in entries {
            if entry.invited {
                return ask!(self, Request::Dismiss(node), Synced);
            }
            let selector = entry.addr.map_or(Ok(Selector::Key(node)), |addr| peer::selector(&addr))?;
            match self.remove_entry(selector).await {
                Ok(report) => result = Ok(report),
                Err(error) if error.code() == ErrorCode::NotFound => {}
                Err(error) => return Err(error),
            }
        }
        result
    }

    async fn remove_entry(&self, selector: Selector) -> Result<SyncReport, Error> {
        ask!(self, Request::RemovePeer(selector), Synced)
    }

    /// Drops an address's binding, so that the next key to answer there is trusted on first use.
    pub async fn forget_peer(&self, addr: &str) -> Result<SyncReport, Error> {
        ask!(self, Request::ForgetPeer(addr.parse()?), Synced)
    }

    /// The peer list, with what each entry resolves to.
    pub async fn peers(&self) -> Result<Vec<PeerInfo>, Error> {
        ask!(self, Request::Peers, Peers)
    }

    /// Changes a known node's tier until the next sync. Says whether the node was known.
    pub async fn set_tier(&self, node: NodeId, tier: Tier) -> Result<bool, Error> {
        ask!(self, Request::SetTier { node, tier }, Known)
    }
}

impl ApplyPeers {
    /// Leaves alone the keys known at these addresses, unless an entry resolves to them. Use it when
    /// the source of the list could not say anything about them.
    pub fn keep(mut self, addrs: impl IntoIterator<Item = impl Into<String>>) -> Self {
        self.keep.extend(addrs.into_iter().map(Into::into));
        self
    }

    /// If `true`, also demotes the invited hosts that the list does not name.
    pub fn prune_invited(self, prune_invited: bool) -> Self {
        Self { prune_invited, ..self }
    }

    /// If `true`, only reports the changes that need no dial, and makes none.
    pub fn dry_run(self, dry_run: bool) -> Self {
        Self { dry_run, ..self }
    }
}

impl IntoFuture for ApplyPeers {
    type Output = Result<SyncReport, Error>;
    type IntoFuture = BoxFuture<'static, Self::Output>;

    fn into_future(self) -> Self::IntoFuture {
        Box::pin(async move {
            let mut mistakes = Mistakes::default();
            let entries = self.peers.iter().filter_map(|peer| mistakes.note(peer.entry())).collect();
            let keep = self.keep.iter().filter_map(|addr| mistakes.note(addr.parse())).collect();
            mistakes.check()?;
            ask!(
                self.plane,
                Request::ApplyPeers {
                    entries,
                    keep,
                    prune_invited: self.prune_invited,
                    dry_run: self.dry_run
                },
                Synced
            )
        })
    }
}
