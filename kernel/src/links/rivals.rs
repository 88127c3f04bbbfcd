//! One key, connected from two sites: a machine that has rebooted, or two machines with one disk image.
//!
//! Whoever connected first is listened to, and is probed. If it echoes, it was alive after its rival had
//! started, which no reboot can explain. If it stays silent or its connection breaks, the rival takes over.

use std::time::Duration;

use super::{LinkEvent, Links, Timer};
use crate::base::codec::{self, Kind};
use crate::base::{Instant, NodeId, Site};
use crate::port::ConnId;
use crate::wire::{Message, ToHost};

const PROBE_EVERY: Duration = Duration::from_millis(500);
/// Counted rather than timed, so that a pause of this node is held against nobody.
const PROBES: u32 = 6;

#[derive(Debug)]
pub(super) struct Rivals {
    pub conns: Vec<ConnId>,
    /// When the first of them connected, which no earlier echo can have said.
    nonce: u64,
    /// Absent once there was an echo. From then on only a full silence unseats the first.
    probes_left: Option<u32>,
}

impl Links {
    /// The connections of the key's rivals, which one is about to join.
    pub(super) fn challenge(&mut self, now: Instant, peer: NodeId) -> &mut Vec<ConnId> {
        self.timers.set_by(Timer::Probe(peer), now);
        let first = || Rivals { conns: Vec::new(), nonce: now.as_micros(), probes_left: Some(PROBES) };
        &mut self.rivals.entry(peer).or_insert_with(first).conns
    }

    pub(super) fn probe(&mut self, now: Instant, peer: NodeId) {
        let Some(rivals) = self.rivals.get_mut(&peer) else { return };
        self.timers.set(Timer::Probe(peer), now + PROBE_EVERY);
        match &mut rivals.probes_left {
            None => self.events.push_back(LinkEvent::Twins(peer)),
            Some(0) => self.unseat(peer),
            Some(left) => {
                *left -= 1;
                let probe = codec::encode(Kind::Message, &Message::Probe(rivals.nonce));
                self.send(peer, probe);
            }
        }
    }

    pub fn on_echo(&mut self, peer: NodeId, nonce: u64) {
        if let Some(rivals) = self.rivals.get_mut(&peer).filter(|rivals| rivals.nonce == nonce) {
            rivals.probes_left = None;
            self.events.push_back(LinkEvent::Twins(peer));
        }
    }

    /// The site that would take over.
    pub fn heir(&self, peer: NodeId) -> Option<Site> {
        Some(self.conns[self.rivals.get(&peer)?.conns.last()?].site)
    }

    /// Closes the connections that are listened to.
    pub fn unseat(&mut self, peer: NodeId) {
        self.peers.get(&peer).cloned().unwrap_or_default().into_iter().for_each(|conn| self.close(conn));
    }

    /// Tells each rival that it is one.
    pub fn rebuff(&mut self, peer: NodeId) {
        for conn in self.rivals.get(&peer).map(|rivals| rivals.conns.clone()).unwrap_or_default() {
            let bytes =
                codec::encode(Kind::Message, &Message::ToHost(ToHost::Duplicate(self.conns[&conn].site)));
            self.transmit(conn, bytes);
        }
    }

    /// Listens to the newest rival, if there is one. Older ones are closed, since they may be its own past.
    pub(super) fn promote(&mut self, peer: NodeId) -> bool {
        let Some(site) = self.heir(peer) else { return false };
        let conns = self.rivals.remove(&peer).into_iter().flat_map(|rivals| rivals.conns);
        let (heirs, others): (Vec<_>, Vec<_>) = conns.partition(|conn| self.conns[conn].site == site);
        self.peers.insert(peer, heirs);
        others.into_iter().for_each(|conn| self.close(conn));
        self.events.push_back(LinkEvent::Opened(peer));
        true
    }

    pub(super) fn forget_rival(&mut self, peer: NodeId, conn: ConnId) {
        let Some(rivals) = self.rivals.get_mut(&peer) else { return };
        rivals.conns.retain(|&other| other != conn);
        if rivals.conns.is_empty() {
            self.rivals.remove(&peer);
        }
    }
}
