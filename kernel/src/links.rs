//! Connections by key: who is connected, which dials are out, and when to give up on either.

use std::collections::{BTreeMap, BTreeSet, VecDeque};

use crate::base::{Addr, Error, ErrorCode, Instant, NodeId, Timers, clip, units};
use crate::limits;
use crate::port::{ConnId, DialId, NetCommand, NetEvent};

#[derive(Debug)]
pub(crate) struct Links {
    me: NodeId,
    conns: BTreeMap<ConnId, Conn>,
    /// A key's connections. Messages go out on the last, which was most recently opened or heard.
    peers: BTreeMap<NodeId, Vec<ConnId>>,
    strangers: BTreeSet<ConnId>,
    dials: BTreeMap<DialId, Addr>,
    next_dial: u64,
    timers: Timers<Timer>,
    commands: VecDeque<NetCommand>,
    events: VecDeque<LinkEvent>,
}

#[derive(Debug)]
struct Conn {
    peer: NodeId,
    heard: Instant,
    dialled: Option<Addr>,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord)]
enum Timer {
    Silence(ConnId),
    Dial(DialId),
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
    pub fn new(me: NodeId) -> Self {
        Self {
            me,
            conns: BTreeMap::new(),
            peers: BTreeMap::new(),
            strangers: BTreeSet::new(),
            dials: BTreeMap::new(),
            next_dial: 0,
            timers: Timers::default(),
            commands: VecDeque::new(),
            events: VecDeque::new(),
        }
    }

    pub fn handle(&mut self, now: Instant, event: NetEvent, is_member: impl Fn(NodeId) -> bool) {
        match event {
            NetEvent::Connected { conn, peer, dial } => {
                let dialled = dial.and_then(|dial| self.finish_dial(dial, Ok(peer)));
                if peer == self.me || (dial.is_some() && dialled.is_none()) {
                    return self.commands.push_back(NetCommand::Close { conn });
                }
                if dialled.is_none() && !is_member(peer) {
                    self.strangers.insert(conn);
                }
                self.open(conn, Conn { peer, heard: now, dialled });
                while self.strangers.len() > limits::STRANGERS {
                    let oldest = self.strangers.pop_first().expect("the set is not empty");
                    // It may have been listed since it connected.
                    if !is_member(self.conns[&oldest].peer) {
                        self.close(oldest);
                    }
                }
            }
            NetEvent::DialFailed { dial, reason } => {
                self.finish_dial(dial, Err(ErrorCode::Unreachable.with(clip(&reason, limits::TEXT_BYTES))));
            }
            NetEvent::DialedSelf { dial } => drop(self.finish_dial(dial, Ok(self.me))),
            NetEvent::Received { conn, bytes } => {
                let Some(state) = self.conns.get_mut(&conn) else { return };
                state.heard = now;
                let conns = self.peers.get_mut(&state.peer).expect("every connection is indexed");
                conns.sort_by_key(|&other| other == conn);
                self.events.push_back(LinkEvent::Received { peer: state.peer, bytes });
            }
            NetEvent::Closed { conn } => self.forget(conn),
            NetEvent::Discovered { peer, addr } => {
                self.events.push_back(LinkEvent::Discovered { peer, addr })
            }
        }
    }

    fn open(&mut self, id: ConnId, conn: Conn) {
        self.timers.set(Timer::Silence(id), conn.heard + limits::SILENCE);
        self.events.push_back(LinkEvent::Opened(conn.peer));
        let conns = self.peers.entry(conn.peer).or_default();
        conns.push(id);
        let surplus = (conns.len() > limits::CONNECTIONS_PER_PEER).then(|| conns[0]);
        self.conns.insert(id, conn);
        if let Some(oldest) = surplus {
            self.close(oldest);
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
        let conns = self.peers.get_mut(&peer).expect("every connection is indexed");
        conns.retain(|&other| other != conn);
        if conns.is_empty() {
            self.peers.remove(&peer);
            self.events.push_back(LinkEvent::Lost(peer));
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

    pub fn can_dial(&self) -> bool {
        self.dials.len() < limits::DIALS
    }

    /// Drops the message if there is no connection.
    pub fn send(&mut self, peer: NodeId, bytes: Vec<u8>) {
        if let Some(&conn) = self.peers.get(&peer).and_then(|conns| conns.last()) {
            self.commands.push_back(NetCommand::Send { conn, bytes });
        }
    }

    pub fn disconnect(&mut self, peer: NodeId) {
        for conn in self.peers.get(&peer).cloned().unwrap_or_default() {
            self.close(conn);
        }
    }

    pub fn is_connected(&self, peer: NodeId) -> bool {
        self.peers.contains_key(&peer)
    }

    /// Whether `peer` is on a connection that we dialled to `addr`.
    pub fn is_connected_at(&self, peer: NodeId, addr: &Addr) -> bool {
        self.peers
            .get(&peer)
            .into_iter()
            .flatten()
            .any(|conn| self.conns[conn].dialled.as_ref() == Some(addr))
    }

    pub fn peers(&self) -> impl Iterator<Item = NodeId> {
        self.peers.keys().copied()
    }

    pub fn tick(&mut self, now: Instant) {
        while let Some(timer) = self.timers.pop(now) {
            match timer {
                Timer::Dial(dial) => drop(self.finish_dial(dial, Err(no_answer()))),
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
