//! Connections by key: who is connected, which dials are out, and when to give up on either.

use std::collections::{BTreeMap, BTreeSet, VecDeque};
use std::time::Duration;

use crate::base::codec::{DecodeError, Kind};
use crate::base::{Addr, Error, ErrorCode, Instant, NodeId, Site, Timers, clip, units};
use crate::format::numbered;
use crate::limits;
use crate::port::{ConnId, DialId, NetCommand, NetEvent, PeerPolicy};
use crate::protocol::Protocol;
use crate::wire::{Message, ToHost};

#[derive(Debug)]
pub(crate) struct Links {
    me: NodeId,
    protocol: Protocol,
    conns: BTreeMap<ConnId, Conn>,
    /// A key's connections, all from one site. Messages go out on the last, which was most recently opened or heard.
    peers: BTreeMap<NodeId, Vec<ConnId>>,
    rivals: BTreeMap<NodeId, Rivals>,
    /// Keys that may have become something else to this node.
    reviews: BTreeSet<NodeId>,
    policies: BTreeMap<NodeId, PeerPolicy>,
    /// Connections that keys which are no members have dialled.
    strangers: BTreeSet<ConnId>,
    sought: BTreeSet<NodeId>,
    dials: BTreeMap<DialId, Addr>,
    next_dial: u64,
    timers: Timers<Timer>,
    commands: VecDeque<NetCommand>,
    events: VecDeque<LinkEvent>,
}

#[derive(Debug)]
struct Conn {
    peer: NodeId,
    site: Site,
    opened: Instant,
    heard: Instant,
    dialled: Option<Addr>,
    /// What the far end has said that it speaks.
    speaks: Option<Protocol>,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord)]
enum Timer {
    Silence(ConnId),
    Dial(DialId),
    Probe(NodeId),
}

#[derive(Debug)]
pub(crate) enum LinkEvent {
    /// Who answered our own dial at `addr`.
    Answered {
        addr: Addr,
        result: Result<NodeId, Error>,
    },
    Opened(NodeId),
    /// The key's last connection has closed.
    Lost(NodeId),
    /// Two live processes have the key. It repeats while that lasts.
    Twins(NodeId),
    /// What a process with the key has sent that is not the one that is listened to.
    FromRival(Vec<u8>),
    /// The key could not read what it was sent before it was heard, and can read what follows.
    Misread(NodeId),
    /// The key speaks no version of the protocol that this node does. It repeats with each message.
    Incompatible(NodeId, Error),
    Received {
        peer: NodeId,
        bytes: Vec<u8>,
    },
    Discovered {
        peer: NodeId,
        addr: Addr,
    },
}

impl Links {
    pub fn new(me: NodeId, protocol: Protocol) -> Self {
        Self {
            me,
            protocol,
            conns: BTreeMap::new(),
            peers: BTreeMap::new(),
            rivals: BTreeMap::new(),
            reviews: BTreeSet::new(),
            policies: BTreeMap::new(),
            strangers: BTreeSet::new(),
            sought: BTreeSet::new(),
            dials: BTreeMap::new(),
            next_dial: 0,
            timers: Timers::default(),
            commands: VecDeque::new(),
            events: VecDeque::new(),
        }
    }

    pub fn handle(&mut self, now: Instant, event: NetEvent) {
        match event {
            NetEvent::Connected { conn, peer, site, dial } => {
                let dialled = dial.and_then(|dial| self.finish_dial(dial, Ok(peer)));
                if peer == self.me || (dial.is_some() && dialled.is_none()) {
                    return self.commands.push_back(NetCommand::Close { conn });
                }
                self.open(conn, Conn { peer, site, opened: now, heard: now, dialled, speaks: None });
            }
            NetEvent::DialFailed { dial, reason } => {
                self.finish_dial(dial, Err(ErrorCode::Unreachable.with(clip(&reason, limits::TEXT_BYTES))));
            }
            NetEvent::DialedSelf { dial } => drop(self.finish_dial(dial, Ok(self.me))),
            NetEvent::Received { conn, bytes } => {
                let Some(state) = self.conns.get_mut(&conn) else { return };
                let (speaks, envelope) = Protocol::unframe(&bytes).unzip();
                state.heard = now;
                state.speaks = speaks;
                let peer = state.peer;
                if envelope.and_then(<[u8]>::first).is_some_and(|version| !self.protocol.speaks(*version)) {
                    self.transmit(conn, Vec::new());
                }
                let misread = envelope.is_some_and(<[u8]>::is_empty)
                    && speaks.is_some_and(|theirs| self.protocol.agree(theirs).is_some());
                let conns = self.peers.get_mut(&peer).expect("every key is indexed");
                if !conns.contains(&conn) {
                    self.events.push_back(LinkEvent::FromRival(bytes));
                } else {
                    conns.sort_by_key(|&other| other == conn);
                    self.events.push_back(if misread {
                        LinkEvent::Misread(peer)
                    } else {
                        LinkEvent::Received { peer, bytes }
                    });
                }
            }
            NetEvent::Listening(_) => {}
            NetEvent::Closed { conn } => self.forget(conn),
            NetEvent::Discovered { peer, addr } => {
                self.events.push_back(LinkEvent::Discovered { peer, addr })
            }
        }
    }

    fn open(&mut self, id: ConnId, conn: Conn) {
        let peer = conn.peer;
        let now = conn.opened;
        let rival = self.site(peer).is_some_and(|site| site != conn.site);
        self.timers.set(Timer::Silence(id), now + limits::SILENCE);
        self.conns.insert(id, conn);
        self.seek(peer, false);
        let conns = if rival {
            self.challenge(now, peer)
        } else {
            self.events.push_back(LinkEvent::Opened(peer));
            self.peers.entry(peer).or_default()
        };
        conns.push(id);
        if let Some(oldest) = (conns.len() > limits::CONNECTIONS_PER_PEER).then(|| conns[0]) {
            self.close(oldest);
        }
        if self.policies.contains_key(&peer) {
            self.count_strangers(peer);
        }
    }

    /// Says what a connected key is to this node. It is owed after each `Opened`.
    pub fn set_policy(&mut self, peer: NodeId, policy: PeerPolicy) {
        if !self.is_connected(peer) || self.policies.get(&peer) == Some(&policy) {
            return;
        }
        if self.policies.insert(peer, policy).unwrap_or_default() != policy {
            self.commands.push_back(NetCommand::PeerPolicy { peer, policy });
        }
        self.count_strangers(peer);
    }

    fn count_strangers(&mut self, peer: NodeId) {
        for conn in self.conns_of(peer).collect::<Vec<_>>() {
            match self.policies[&peer].member || self.conns[&conn].dialled.is_some() {
                true => self.strangers.remove(&conn),
                false => self.strangers.insert(conn),
            };
        }
        while let Some(&oldest) = self.strangers.first().filter(|_| self.strangers.len() > limits::STRANGERS)
        {
            self.close(oldest);
        }
    }

    /// Its rivals' too.
    fn conns_of(&self, peer: NodeId) -> impl Iterator<Item = ConnId> {
        let rivals = self.rivals.get(&peer).map(|rivals| &rivals.conns);
        rivals.into_iter().chain(self.peers.get(&peer)).flatten().copied()
    }

    /// Has the network look for a key, until it connects or is no longer wanted.
    pub fn seek(&mut self, peer: NodeId, wanted: bool) {
        let changed = if wanted { self.sought.insert(peer) } else { self.sought.remove(&peer) };
        if changed {
            self.commands.push_back(NetCommand::Seek { peer, wanted });
        }
    }

    fn finish_dial(&mut self, dial: DialId, result: Result<NodeId, Error>) -> Option<Addr> {
        let addr = self.dials.remove(&dial)?;
        self.timers.cancel(&Timer::Dial(dial));
        self.events.push_back(LinkEvent::Answered { addr: addr.clone(), result });
        Some(addr)
    }

    fn close(&mut self, conn: ConnId) {
        self.commands.push_back(NetCommand::Close { conn });
        self.forget(conn);
    }

    fn forget(&mut self, conn: ConnId) {
        let Some(Conn { peer, .. }) = self.conns.remove(&conn) else { return };
        self.timers.cancel(&Timer::Silence(conn));
        self.strangers.remove(&conn);
        self.forget_rival(peer, conn);
        let conns = self.peers.get_mut(&peer).expect("every key is indexed");
        conns.retain(|&other| other != conn);
        if !conns.is_empty() {
            return;
        }
        self.events.push_back(LinkEvent::Lost(peer));
        if !self.promote(peer) {
            self.peers.remove(&peer);
            if self.policies.remove(&peer).is_some_and(|policy| policy != PeerPolicy::default()) {
                self.commands.push_back(NetCommand::PeerPolicy { peer, policy: PeerPolicy::default() });
            }
        }
    }

    /// Always followed by one `Answered`, within the dial deadline.
    pub fn dial(&mut self, now: Instant, addr: Addr) {
        self.next_dial += 1;
        let dial = DialId(self.next_dial);
        self.dials.insert(dial, addr.clone());
        self.timers.set(Timer::Dial(dial), now + limits::DIAL_DEADLINE);
        self.commands.push_back(NetCommand::Dial { dial, addr });
    }

    pub fn read(&self, frame: &[u8]) -> Result<Message, DecodeError> {
        self.protocol.read(frame)
    }

    /// Has the node say again what these keys are to it.
    pub fn review(&mut self, peers: impl IntoIterator<Item = NodeId>) {
        self.reviews.extend(peers);
    }

    pub fn poll_review(&mut self) -> Option<NodeId> {
        self.reviews.pop_first()
    }

    pub fn can_dial(&self) -> bool {
        self.dials.len() < limits::DIALS
    }

    /// Drops the message if there is no connection.
    pub fn send(&mut self, peer: NodeId, bytes: Vec<u8>) {
        if let Some(&conn) = self.peers.get(&peer).and_then(|conns| conns.last()) {
            self.transmit(conn, bytes);
        }
    }

    fn transmit(&mut self, conn: ConnId, envelope: Vec<u8>) {
        let bytes = self.protocol.frame(self.conns[&conn].speaks, envelope);
        self.commands.push_back(NetCommand::Send { conn, bytes });
    }

    /// Present if the peer speaks no version of the protocol that this node does.
    pub fn version_mismatch(&self, peer: NodeId) -> Option<Error> {
        self.protocol.version_mismatch(peer, self.conns[self.peers.get(&peer)?.last()?].speaks?)
    }

    pub fn disconnect(&mut self, peer: NodeId) {
        for conn in self.conns_of(peer).collect::<Vec<_>>() {
            self.close(conn);
        }
    }

    /// Closes the newest connection that was dialled to `addr`, if `peer` has an older one from there.
    pub fn close_repeat(&mut self, peer: NodeId, addr: &Addr) {
        let conns = self.peers.get(&peer).into_iter().flatten().copied();
        let there = Vec::from_iter(conns.filter(|conn| self.conns[conn].dialled.as_ref() == Some(addr)));
        if let [_, .., newest] = there[..] {
            self.close(newest);
        }
    }

    pub fn is_connected(&self, peer: NodeId) -> bool {
        self.peers.contains_key(&peer)
    }

    pub fn has_several(&self, peer: NodeId) -> bool {
        self.peers.get(&peer).is_some_and(|conns| conns.len() > 1)
    }

    /// Whether `peer` is on a connection that we dialled to `addr`.
    pub fn is_connected_at(&self, peer: NodeId, addr: &Addr) -> bool {
        self.conns_of(peer).any(|conn| self.conns[&conn].dialled.as_ref() == Some(addr))
    }

    /// Where the process that is listened to answered our dial.
    pub fn dialled(&self, peer: NodeId) -> Option<&Addr> {
        self.peers.get(&peer)?.iter().find_map(|conn| self.conns[conn].dialled.as_ref())
    }

    pub fn site(&self, peer: NodeId) -> Option<Site> {
        Some(self.conns[self.peers.get(&peer)?.last()?].site)
    }

    pub fn peers(&self) -> impl Iterator<Item = NodeId> {
        self.peers.keys().copied()
    }

    pub fn tick(&mut self, now: Instant) {
        while let Some(timer) = self.timers.pop(now) {
            match timer {
                Timer::Dial(dial) => drop(self.finish_dial(dial, Err(no_answer()))),
                Timer::Probe(peer) => self.probe(now, peer),
                Timer::Silence(conn)
                    if self.strangers.contains(&conn)
                        && self.conns[&conn].opened + limits::STRANGER_LIFE <= now =>
                {
                    self.close(conn)
                }
                Timer::Silence(conn) => match self.conns[&conn].heard + limits::SILENCE {
                    due if due <= now => self.close(conn),
                    due => self.timers.set(timer, due),
                },
            }
        }
    }

    pub fn poll_command(&mut self) -> Option<NetCommand> {
        self.commands.pop_front()
    }

    pub fn poll_event(&mut self) -> Option<LinkEvent> {
        self.events.pop_front()
    }

    pub fn has_events(&self) -> bool {
        !self.events.is_empty()
    }

    pub fn deadline(&self) -> Option<Instant> {
        self.timers.next()
    }
}

pub(crate) fn no_answer() -> Error {
    ErrorCode::Timeout.with(format!("no answer within {}", units::duration(limits::DIAL_DEADLINE)))
}

// One key, connected from two sites: a machine that has rebooted, or two machines with one disk image.
//
// Whoever connected first is listened to, and is probed. If it echoes, it was alive after its rival had started, which
// no reboot can explain. If it stays silent or its connection breaks, the rival takes over.

const PROBE_EVERY: Duration = Duration::from_millis(500);

/// Counted rather than timed, so that a pause of this node is held against nobody.
const PROBES: u32 = 6;

#[derive(Debug)]
struct Rivals {
    pub conns: Vec<ConnId>,
    /// When the first of them connected, which no earlier echo can have said.
    nonce: u64,
    /// Absent once there was an echo. From then on only a full silence displaces the first.
    probes_left: Option<u32>,
}

impl Links {
    /// The connections of the key's rivals, which one is about to join.
    fn challenge(&mut self, now: Instant, peer: NodeId) -> &mut Vec<ConnId> {
        self.timers.set_by(Timer::Probe(peer), now);
        let first = || Rivals { conns: Vec::new(), nonce: now.as_micros(), probes_left: Some(PROBES) };
        &mut self.rivals.entry(peer).or_insert_with(first).conns
    }

    fn probe(&mut self, now: Instant, peer: NodeId) {
        let Some(rivals) = self.rivals.get_mut(&peer) else { return };
        self.timers.set(Timer::Probe(peer), now + PROBE_EVERY);
        match &mut rivals.probes_left {
            None => self.events.push_back(LinkEvent::Twins(peer)),
            Some(0) => self.displace(peer),
            Some(left) => {
                *left -= 1;
                let probe = numbered::encode(Kind::Message, &Message::Probe(rivals.nonce));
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
    pub fn displace(&mut self, peer: NodeId) {
        for conn in self.peers.get(&peer).cloned().unwrap_or_default() {
            self.close(conn);
        }
    }

    /// Sends to every process with the key.
    pub fn send_to_all(&mut self, peer: NodeId, bytes: &[u8]) {
        for conn in self.conns_of(peer).collect::<Vec<_>>() {
            self.transmit(conn, bytes.to_vec());
        }
    }

    /// Tells each rival that it is one.
    pub fn rebuff(&mut self, peer: NodeId) {
        for conn in self.rivals.get(&peer).map(|rivals| rivals.conns.clone()).unwrap_or_default() {
            let bytes =
                numbered::encode(Kind::Message, &Message::ToHost(ToHost::Duplicate(self.conns[&conn].site)));
            self.transmit(conn, bytes);
        }
    }

    /// Listens to the newest rival, if there is one. Older ones are closed, since they may be its own past.
    fn promote(&mut self, peer: NodeId) -> bool {
        let Some(site) = self.heir(peer) else { return false };
        let conns = self.rivals.remove(&peer).into_iter().flat_map(|rivals| rivals.conns);
        let (heirs, others): (Vec<_>, Vec<_>) = conns.partition(|conn| self.conns[conn].site == site);
        self.peers.insert(peer, heirs);
        for conn in others {
            self.close(conn);
        }
        self.events.push_back(LinkEvent::Opened(peer));
        true
    }

    fn forget_rival(&mut self, peer: NodeId, conn: ConnId) {
        let Some(rivals) = self.rivals.get_mut(&peer) else { return };
        rivals.conns.retain(|&other| other != conn);
        if rivals.conns.is_empty() {
            self.rivals.remove(&peer);
        }
    }
}
