//! Every libp2p connection, whether or not the kernel knows of it: which to put a stream on, and which to close.

use std::collections::{HashMap, VecDeque};
use std::sync::Arc;
use std::time::Duration;

use libp2p::swarm::ConnectionId;
use libp2p::{Multiaddr, PeerId};
use tokio::time::Instant;
use tokio_util::sync::CancellationToken;

use crate::policy::PeerPolicies;

/// Connections of strangers that carry nothing of ours are closed once this many newer ones have come,
/// or after `LOITER`. The kernel bounds those that have a control stream.
const NEWER: usize = 512;
const LOITER: Duration = Duration::from_secs(60);
/// Streams on one connection. Past `MUXED`, which a relay's circuits count towards too, yamux closes it.
pub(crate) const STREAMS: usize = 1024;
pub(crate) const MUXED: u32 = 4096;

#[derive(Default)]
pub(crate) struct Pool {
    all: HashMap<ConnectionId, Pooled>,
    by_peer: HashMap<PeerId, Vec<ConnectionId>>,
    newest: VecDeque<ConnectionId>,
}

pub(crate) struct Pooled {
    pub handle: Handle,
    pub remote: Multiaddr,
    pub dialled: bool,
    pub relayed: bool,
    pub control: bool,
    /// Known once a control stream is open.
    pub site: Option<u64>,
    /// A stream failed to open on it.
    pub suspect: bool,
    /// A liveness probe has been sent, and is not yet answered.
    pub probing: bool,
    used_at: Instant,
}

/// While a clone of it lives, the connection is in use.
#[derive(Clone, Debug)]
pub(crate) struct Handle {
    pub id: ConnectionId,
    pub peer: PeerId,
    /// yamux never wakes the streams of a connection that this end has closed, so they watch this too.
    pub closed: CancellationToken,
    uses: Arc<()>,
}

impl Pooled {
    fn uses(&self) -> usize {
        Arc::strong_count(&self.handle.uses) - 1
    }

    fn is_idle_stranger(&self, policies: &PeerPolicies) -> bool {
        self.uses() == 0 && !policies.of(&self.handle.peer).member
    }
}

impl Pool {
    pub fn add(
        &mut self,
        id: ConnectionId,
        peer: PeerId,
        remote: Multiaddr,
        dialled: bool,
        relayed: bool,
    ) -> Handle {
        let handle = Handle { id, peer, closed: CancellationToken::new(), uses: Arc::default() };
        let used_at = Instant::now();
        self.all.insert(
            id,
            Pooled {
                handle: handle.clone(),
                remote,
                dialled,
                relayed,
                control: false,
                site: None,
                suspect: false,
                probing: false,
                used_at,
            },
        );
        self.by_peer.entry(peer).or_default().push(id);
        self.newest.push_back(id);
        handle
    }

    pub fn remove(&mut self, id: ConnectionId, peer: PeerId) {
        if let Some(pooled) = self.all.remove(&id) {
            pooled.handle.closed.cancel();
        }
        let others = self.by_peer.entry(peer).or_default();
        others.retain(|other| *other != id);
        if others.is_empty() {
            self.by_peer.remove(&peer);
        }
    }

    pub fn get_mut(&mut self, id: ConnectionId) -> Option<&mut Pooled> {
        self.all.get_mut(&id)
    }

    /// A direct connection before a relayed one, and one that carries no heartbeats before one that does.
    pub fn pick(&self, peer: &PeerId, site: Option<u64>) -> Option<Handle> {
        let all = self.by_peer.get(peer)?.iter().rev().map(|id| &self.all[id]);
        let fit = all
            .filter(|pooled| pooled.site.zip(site).is_none_or(|(its, wanted)| its == wanted))
            .filter(|pooled| !pooled.handle.closed.is_cancelled())
            .filter(|pooled| pooled.uses() < STREAMS && (pooled.control || !pooled.suspect));
        fit.min_by_key(|pooled| (pooled.relayed, pooled.control)).map(|pooled| pooled.handle.clone())
    }

    /// The connections to probe: those that carry streams, or have failed to. The kernel checks those that carry its
    /// frames.
    pub fn take_due_for_probe(&mut self) -> Vec<ConnectionId> {
        let mut due = Vec::new();
        for pooled in self.all.values_mut().filter(|pooled| !pooled.control && !pooled.probing) {
            pooled.probing = pooled.uses() > 0 || pooled.suspect;
            due.extend(pooled.probing.then_some(pooled.handle.id));
        }
        due
    }

    /// The connection that has to make way for the newest, if any.
    pub fn displaced(&mut self, policies: &PeerPolicies) -> Option<ConnectionId> {
        let full = self.newest.len() > NEWER;
        let oldest = self.newest.pop_front_if(|_| full)?;
        self.all.get(&oldest)?.is_idle_stranger(policies).then_some(oldest)
    }

    pub fn expired(&mut self, policies: &PeerPolicies) -> Vec<ConnectionId> {
        let now = Instant::now();
        for pooled in self.all.values_mut() {
            if !pooled.is_idle_stranger(policies) {
                pooled.used_at = now;
            }
        }
        self.all
            .values()
            .filter(|pooled| pooled.used_at + LOITER <= now)
            .map(|pooled| pooled.handle.id)
            .collect()
    }
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::policy::PeerPolicy;

    fn anyone() -> PeerId {
        libp2p::identity::Keypair::generate_ed25519().public().to_peer_id()
    }

    #[tokio::test(start_paused = true)]
    async fn idle_strangers_make_way_and_expire_while_members_and_streams_stay() {
        let mut pool = Pool::default();
        let policies = PeerPolicies::default();
        let id = ConnectionId::new_unchecked;
        let member = anyone();
        policies.set(member, PeerPolicy { member: true, ..PeerPolicy::default() });
        pool.add(id(0), member, Multiaddr::empty(), false, false);
        let _stream = pool.add(id(1), anyone(), Multiaddr::empty(), false, false);

        for number in 2..2000 {
            pool.add(id(number), anyone(), Multiaddr::empty(), false, false);
            if let Some(old) = pool.displaced(&policies) {
                pool.remove(old, pool.all[&old].handle.peer);
            }
        }
        assert_eq!((pool.all.len(), pool.expired(&policies).len()), (NEWER + 2, 0));

        tokio::time::advance(LOITER).await;
        let expired = pool.expired(&policies);
        assert!(expired.len() == NEWER && !expired.contains(&id(0)) && !expired.contains(&id(1)));
    }
}
