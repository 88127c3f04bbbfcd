//! The network port. It is harsher than TCP: within one connection, it loses, repeats and reorders.

use std::collections::{BTreeMap, BTreeSet};
use std::time::Duration;

use moorline_kernel::base::{Addr, NodeId};
use moorline_kernel::limits;
use moorline_kernel::port::{ConnId, DialId, Input, NetCommand, NetEvent, PeerPolicy};

use super::{Event, Node, World};
use crate::coverage::Sign;

/// A dial that gets no answer is sent again this often, as a SYN is, up to `DIAL_TRIES` times.
const RETRANSMIT: Duration = Duration::from_secs(1);
const DIAL_TRIES: u8 = 5;
/// How often a key that is sought is looked up.
const LOOKUP: Duration = Duration::from_secs(3);
/// Messages kept for replaying.
const RECORDED: usize = 128;

#[derive(Default)]
pub(crate) struct Network {
    pub addresses: BTreeMap<Addr, Node>,
    /// The links that carry nothing, each from one node to another.
    pub cuts: BTreeSet<(Node, Node)>,
    /// Nodes that are cut off from all others.
    pub isolated: BTreeSet<Node>,
    pub weather: Weather,
    pub discovery: bool,
    regards: BTreeMap<(Node, NodeId), PeerPolicy>,
    /// Each with the number of its search.
    sought: BTreeMap<(Node, NodeId), u64>,
    searches: u64,
    /// The open ends of connections. The two ends of one differ in their lowest bit.
    ends: BTreeMap<u64, End>,
    opened: u64,
    recorded: Vec<(Node, Node, Vec<u8>)>,
}

#[derive(Clone, Copy, Default, PartialEq)]
pub(crate) struct Weather {
    pub loss: u8,
    pub duplicate: u8,
    pub reorder: u8,
    pub delay_ms: u32,
}

struct End {
    node: Node,
    peer: Node,
    /// When the last message that was sent from here in order arrives.
    clear_at: Duration,
}

pub(crate) enum Step {
    Dial {
        from: Node,
        life: u64,
        dial: DialId,
        addr: Addr,
        tries: u8,
    },
    /// `bytes` reach the end `to` or, without any, the news that the other end has closed.
    Arrive {
        to: u64,
        from: Node,
        at: Node,
        bytes: Option<Vec<u8>>,
    },
    Lookup {
        node: Node,
        peer: NodeId,
        search: u64,
    },
    Flap {
        node: Node,
        period: Duration,
        left: u16,
        heals: u64,
    },
}

impl Network {
    pub fn carries(&self, from: Node, to: Node) -> bool {
        from == to
            || !(self.cuts.contains(&(from, to))
                || self.isolated.contains(&from)
                || self.isolated.contains(&to))
    }

    /// The node's process has ended.
    pub fn forget(&mut self, node: Node) {
        self.regards.retain(|(owner, _), _| *owner != node);
        self.sought.retain(|(owner, _), _| *owner != node);
    }

    pub fn regard(&self, node: Node, peer: NodeId) -> PeerPolicy {
        self.regards.get(&(node, peer)).copied().unwrap_or_default()
    }

    pub fn address_of(&self, node: Node) -> Option<&Addr> {
        self.addresses.iter().find(|(_, at)| **at == node).map(|(addr, _)| addr)
    }

    pub fn is_perfect(&self) -> bool {
        self.cuts.is_empty() && self.isolated.is_empty() && self.weather == Weather::default()
    }
}

impl World {
    fn latency(&mut self) -> Duration {
        self.dice.micros(100..=1000 + u64::from(self.network.weather.delay_ms) * 1000)
    }

    pub(super) fn network_command(&mut self, node: Node, command: NetCommand) {
        match command {
            NetCommand::Dial { dial, addr } => {
                self.trace.update(addr.host().as_bytes());
                let (delay, life) = (self.latency() * 2, self.machines[node].life);
                self.after(delay, Event::Network(Step::Dial { from: node, life, dial, addr, tries: 1 }));
            }
            NetCommand::Send { conn, bytes } => {
                if let Some(peer) = self.network.ends.get(&conn.0).map(|end| end.peer) {
                    self.check_version(node, peer, &bytes);
                }
                self.trace.update(&bytes);
                self.send_on(conn.0, bytes);
            }
            NetCommand::Close { conn } => self.close_end(conn.0, true),
            NetCommand::PeerPolicy { peer, regard } => {
                self.network.regards.insert((node, peer), regard);
                self.check_regard(node, peer, regard);
            }
            NetCommand::Seek { peer, wanted: true } if self.network.discovery => {
                self.network.searches += 1;
                self.network.sought.insert((node, peer), self.network.searches);
                self.after(
                    LOOKUP,
                    Event::Network(Step::Lookup { node, peer, search: self.network.searches }),
                );
            }
            NetCommand::Seek { peer, .. } => drop(self.network.sought.remove(&(node, peer))),
        }
    }

    fn send_on(&mut self, conn: u64, bytes: Vec<u8>) {
        let Some(&End { node, peer, .. }) = self.network.ends.get(&conn) else { return };
        // Long messages are the signed ones, and the most worth replaying.
        if self.dice.percent(if bytes.len() > 80 { 50 } else { 2 }) {
            if self.network.recorded.len() == RECORDED {
                self.network.recorded.swap_remove(self.dice.range(0..=RECORDED as u64 - 1) as usize);
            }
            self.network.recorded.push((node, peer, bytes.clone()));
        }
        if self.dice.percent(self.network.weather.loss) {
            return self.coverage.hit(Sign::MessageLost);
        }
        if self.dice.percent(self.network.weather.duplicate) {
            self.coverage.hit(Sign::MessageDuplicated);
            self.transmit(conn, Some(bytes.clone()));
        }
        self.transmit(conn, Some(bytes));
    }

    fn transmit(&mut self, conn: u64, bytes: Option<Vec<u8>>) {
        let mut delay = self.latency();
        let end = self.network.ends.get_mut(&conn).expect("the sender's end is open");
        if self.dice.percent(self.network.weather.reorder) {
            self.coverage.hit(Sign::MessageReordered);
            delay += self.dice.millis(0..=1500);
        } else {
            end.clear_at = end.clear_at.max(self.now + delay);
            delay = end.clear_at - self.now;
        }
        let step = Step::Arrive { to: conn ^ 1, from: end.node, at: end.peer, bytes };
        self.after(delay, Event::Network(step));
    }

    /// `tell` says whether the other end is sent word of it.
    fn close_end(&mut self, conn: u64, tell: bool) {
        if tell && self.network.ends.contains_key(&conn) {
            self.transmit(conn, None);
        }
        if let Some(end) = self.network.ends.remove(&conn) {
            self.send(Duration::ZERO, end.node, Input::Net(NetEvent::Closed { conn: ConnId(conn) }));
        }
    }

    pub(super) fn drop_connections(&mut self, node: Node, tell: bool) {
        let own = self.network.ends.iter().filter(|(_, end)| end.node == node);
        for conn in own.map(|(conn, _)| *conn).collect::<Vec<_>>() {
            if self.machines[node].is_up() {
                self.close_end(conn, tell);
            } else {
                if tell {
                    self.transmit(conn, None);
                }
                self.network.ends.remove(&conn);
            }
        }
    }

    pub(super) fn network_step(&mut self, step: Step) {
        match step {
            Step::Dial { from, life, dial, addr, tries } if life == self.machines[from].life => {
                self.dial(from, dial, addr, tries)
            }
            Step::Dial { .. } => {}
            Step::Arrive { from, at, .. }
                if !self.network.carries(from, at) || !self.machines[at].powered => {}
            Step::Arrive { to, from, at, bytes } => match (self.network.ends.contains_key(&to), bytes) {
                (true, Some(bytes))
                    if bytes.len() > limits::STRANGER_FRAME_BYTES
                        && !self.network.regard(at, self.machines[from].id).member =>
                {
                    self.close_end(to, true)
                }
                (true, Some(bytes)) => {
                    self.deliver(at, Input::Net(NetEvent::Received { conn: ConnId(to), bytes }))
                }
                (true, None) => self.close_end(to, false),
                (false, Some(_)) => {
                    let reset = Event::Network(Step::Arrive { to: to ^ 1, from: at, at: from, bytes: None });
                    let delay = self.latency();
                    self.after(delay, reset);
                }
                (false, None) => {}
            },
            Step::Flap { node, period, left, heals } if heals == self.operator.settles => {
                if left % 2 == 0 {
                    self.network.isolated.insert(node)
                } else {
                    self.network.isolated.remove(&node)
                };
                self.network_changed();
                if left > 1 {
                    self.after(period, Event::Network(Step::Flap { node, period, left: left - 1, heals }));
                }
            }
            Step::Flap { .. } => {}
            Step::Lookup { node, peer, search }
                if self.network.sought.get(&(node, peer)) == Some(&search) =>
            {
                self.after(LOOKUP, Event::Network(Step::Lookup { node, peer, search }));
                let found = self
                    .machines
                    .iter()
                    .position(|machine| machine.id == peer && machine.is_awake() && !machine.dial_only);
                if let Some(addr) = found
                    .filter(|at| self.network.carries(*at, node))
                    .and_then(|at| self.network.address_of(at))
                    .cloned()
                {
                    self.coverage.hit(Sign::FoundAgain);
                    self.deliver(node, Input::Net(NetEvent::Discovered { peer, addr }));
                }
            }
            Step::Lookup { .. } => {}
        }
    }

    fn dial(&mut self, from: Node, dial: DialId, addr: Addr, tries: u8) {
        let failed = |reason: &str| Input::Net(NetEvent::DialFailed { dial, reason: reason.into() });
        let Some(&to) = self.network.addresses.get(&addr) else {
            return self.deliver(from, failed("nothing is there"));
        };
        let target = &self.machines[to];
        if target.dial_only {
            self.coverage.hit(Sign::DialBlocked);
        }
        let open = self.network.carries(from, to)
            && self.network.carries(to, from)
            && target.powered
            && !target.dial_only;
        if !open
            || target.paused.is_some()
            || self.machines[from].paused.is_some()
            || self.dice.percent(self.network.weather.loss)
        {
            let again = Step::Dial { from, life: self.machines[from].life, dial, addr, tries: tries + 1 };
            return if tries < DIAL_TRIES {
                self.after(RETRANSMIT, Event::Network(again))
            } else {
                self.send(RETRANSMIT * 2, from, failed("no answer"))
            };
        }
        if !target.is_up() {
            return self.deliver(from, failed("connection refused"));
        }
        if self.machines[from].controller || self.checkers.model.seats.ever.contains(&self.machines[from].id)
        {
            self.checkers.model.answered(&addr, target.id);
        }
        if from == to {
            return self.deliver(from, Input::Net(NetEvent::DialedSelf { dial }));
        }
        self.network.opened += 2;
        let conn = self.network.opened;
        for (conn, node, peer) in [(conn, from, to), (conn + 1, to, from)] {
            self.network.ends.insert(conn, End { node, peer, clear_at: self.now });
        }
        for (conn, node, peer, dial) in [(conn, from, to, Some(dial)), (conn + 1, to, from, None)] {
            self.deliver(
                node,
                Input::Net(NetEvent::Connected {
                    conn: ConnId(conn),
                    peer: self.machines[peer].id,
                    site: self.machines[peer].site,
                    dial,
                }),
            );
        }
    }

    /// Whether a stream could be opened now and, if so, whether it would need a relay.
    pub fn stream_path(&self, from: Node, to: Node, addrs: &[Addr]) -> Option<bool> {
        let network = &self.network;
        let linked = |a: Node, b: Node| {
            network.carries(a, b)
                && network.carries(b, a)
                && self.machines[a].is_up()
                && self.machines[b].is_up()
        };
        let regard = |node: Node, peer: Node| network.regard(node, self.machines[peer].id);
        let dialled =
            !self.machines[to].dial_only && addrs.iter().any(|addr| network.addresses.get(addr) == Some(&to));
        if linked(from, to)
            && (from == to || dialled || network.ends.values().any(|end| (end.node, end.peer) == (from, to)))
        {
            return Some(false);
        }
        let serves = |relay: Node, end: Node| linked(relay, end) && regard(relay, end).relayed;
        let relays = |relay: Node| {
            regard(from, relay).relay && regard(to, relay).reserve && serves(relay, from) && serves(relay, to)
        };
        (0..self.machines.len()).any(relays).then_some(true)
    }

    pub(super) fn flap(&mut self, node: Node, period: Duration, times: u8) {
        self.coverage.hit(Sign::Flap);
        self.network_step(Step::Flap {
            node,
            period,
            left: u16::from(times.max(1)) * 2,
            heals: self.operator.settles,
        });
    }

    /// Sends old messages again from their senders: mostly to the same node, sometimes to another.
    pub(super) fn replay(&mut self, count: u8) {
        for _ in 0..if self.network.recorded.is_empty() { 0 } else { count } {
            let (from, to, bytes) = self.dice.pick(&self.network.recorded).clone();
            let astray = self.dice.percent(25);
            let mut ends = self.network.ends.iter().rev();
            if let Some((&conn, _)) = ends.find(|(_, end)| end.node == from && (end.peer == to) != astray) {
                self.coverage.hit(Sign::MessageReplayed);
                self.transmit(conn, Some(bytes));
            }
        }
    }

    pub fn network_changed(&mut self) {
        self.trouble_network();
        self.log_changed();
    }
}
