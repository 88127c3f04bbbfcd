//! The network port. It is harsher than TCP: within one connection, it loses, repeats and reorders.

use std::collections::{BTreeMap, BTreeSet};
use std::time::Duration;

use moorline_kernel::base::{Addr, NodeId};
use moorline_kernel::limits;
use moorline_kernel::port::{ConnId, DialId, Input, NetCommand, NetEvent, PeerPolicy};

use crate::base::context::Context;
use crate::base::coverage::Sign;
use crate::base::event::{Event, Flap, NetworkStep};
use crate::base::{Node, address};
use crate::machine::Machine;

/// A dial that gets no answer is sent again this often, as a SYN is, up to `DIAL_TRIES` times.
const RETRANSMIT: Duration = Duration::from_secs(1);

const DIAL_TRIES: u8 = 5;

/// How often a key that is sought is looked up.
const LOOKUP: Duration = Duration::from_secs(3);

/// Messages kept for replaying.
const RECORDED: usize = 128;

#[derive(Default)]
pub(crate) struct Network {
    addresses: BTreeMap<Addr, Node>,
    /// The links that carry nothing, each from one node to another.
    cuts: BTreeSet<(Node, Node)>,
    /// Nodes that are cut off from all others.
    isolated: BTreeSet<Node>,
    weather: Weather,
    discovery: bool,
    peer_policies: BTreeMap<(Node, NodeId), PeerPolicy>,
    /// The keys that each node is looking for, with a number that tells the search from earlier ones.
    sought: BTreeMap<(Node, NodeId), u64>,
    searches: u64,
    /// The open ends of connections. The two ends of one differ in their lowest bit.
    ends: BTreeMap<u64, End>,
    opened: u64,
    /// How often every fault has been mended.
    mends: u64,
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

/// What a step of the network brings about.
#[derive(Default)]
pub(crate) struct Arrivals {
    /// A dial was answered: who dialled, where, and the key that was there.
    pub answered: Option<(Node, Addr, NodeId)>,
    /// To be delivered at once, in this order.
    pub inputs: Vec<(Node, Input)>,
}

impl Network {
    pub fn new(discovery: bool) -> Self {
        Self { discovery, ..Self::default() }
    }

    pub fn has_discovery(&self) -> bool {
        self.discovery
    }

    pub fn is_isolated(&self, node: Node) -> bool {
        self.isolated.contains(&node)
    }

    pub fn node_at(&self, addr: &Addr) -> Option<Node> {
        self.addresses.get(addr).copied()
    }

    /// The node at the far end of an open connection.
    pub fn peer_of(&self, conn: ConnId) -> Option<Node> {
        self.ends.get(&conn.0).map(|end| end.peer)
    }

    pub fn carries(&self, from: Node, to: Node) -> bool {
        from == to
            || !(self.cuts.contains(&(from, to))
                || self.isolated.contains(&from)
                || self.isolated.contains(&to))
    }

    /// The node's process has ended.
    pub fn forget(&mut self, node: Node) {
        self.peer_policies.retain(|(owner, _), _| *owner != node);
        self.sought.retain(|(owner, _), _| *owner != node);
    }

    pub fn peer_policy(&self, node: Node, peer: NodeId) -> PeerPolicy {
        self.peer_policies.get(&(node, peer)).copied().unwrap_or_default()
    }

    fn address_of(&self, node: Node) -> Option<&Addr> {
        self.addresses.iter().find(|(_, at)| **at == node).map(|(addr, _)| addr)
    }

    pub fn is_perfect(&self) -> bool {
        self.cuts.is_empty() && self.isolated.is_empty() && self.weather == Weather::default()
    }

    pub fn add_machine(&mut self, machine: &Machine) {
        self.addresses.insert(address(machine.name()), machine.node());
    }

    pub fn set_weather(&mut self, weather: Weather) {
        self.weather = weather;
    }

    pub fn cut(&mut self, from: Node, to: Node) {
        self.cuts.insert((from, to));
    }

    pub fn isolate(&mut self, node: Node) {
        self.isolated.insert(node);
    }

    /// Ends every partition.
    pub fn heal(&mut self) {
        self.cuts.clear();
        self.isolated.clear();
    }

    /// Ends every fault, and isolates `broken`.
    pub fn mend(&mut self, broken: &[Node]) {
        self.mends += 1;
        self.weather = Weather::default();
        self.cuts.clear();
        self.isolated = broken.iter().copied().collect();
    }

    pub fn relocate(&mut self, machine: &Machine) {
        self.addresses.retain(|_, at| *at != machine.node());
        self.addresses.insert(new_address(machine), machine.node());
    }

    pub fn swap(&mut self, a: Node, b: Node) {
        for node in self.addresses.values_mut().filter(|node| [a, b].contains(node)) {
            *node = if *node == a { b } else { a };
        }
    }

    /// Gives a machine its own address again. Where there is discovery, a host that has moved stays there,
    /// and has to be found.
    pub fn restore_address(&mut self, cx: &mut Context, machines: &[Machine], node: Node) {
        let home = address(machines[node].name());
        let new = new_address(&machines[node]);
        if self.discovery && self.addresses.contains_key(&new) {
            self.addresses.insert(new, node);
            self.addresses.remove(&home);
            return;
        }
        self.addresses.remove(&new);
        if self.addresses.insert(home, node) != Some(node) {
            self.drop_connections(cx, machines, node, true);
        }
    }

    pub fn begin_flap(&self, node: Node, period: Duration, times: u8) -> Flap {
        Flap { node, period, left: u16::from(times.max(1)) * 2, mends: self.mends }
    }

    /// Takes the node's links down or up. Says whether it did, which it does not once the network has
    /// been mended.
    pub fn flap(&mut self, flap: &Flap) -> bool {
        if flap.mends != self.mends {
            return false;
        }
        if flap.left.is_multiple_of(2) {
            self.isolated.insert(flap.node);
        } else {
            self.isolated.remove(&flap.node);
        }
        true
    }

    fn latency(&self, cx: &mut Context) -> Duration {
        cx.dice.micros(100..=1000 + u64::from(self.weather.delay_ms) * 1000)
    }

    pub fn command(&mut self, cx: &mut Context, machines: &[Machine], node: Node, command: NetCommand) {
        match command {
            NetCommand::Dial { dial, addr } => {
                cx.trace.update(addr.host().as_bytes());
                let delay = self.latency(cx) * 2;
                let life = machines[node].life();
                cx.after(delay, Event::Network(NetworkStep::Dial { from: node, life, dial, addr, tries: 1 }));
            }
            NetCommand::Send { conn, bytes } => {
                cx.trace.update(&bytes);
                self.send_on(cx, conn.0, bytes);
            }
            NetCommand::Close { conn } => self.close_end(cx, machines, conn.0, true),
            NetCommand::PeerPolicy { peer, policy } => {
                self.peer_policies.insert((node, peer), policy);
            }
            NetCommand::Seek { peer, wanted: true } if self.discovery => {
                self.searches += 1;
                self.sought.insert((node, peer), self.searches);
                cx.after(LOOKUP, Event::Network(NetworkStep::Lookup { node, peer, search: self.searches }));
            }
            NetCommand::Seek { peer, .. } => {
                self.sought.remove(&(node, peer));
            }
        }
    }

    /// Sends a message that the node's kernel did not make, on each of its connections.
    pub fn forge(&mut self, cx: &mut Context, machines: &[Machine], node: Node, envelope: &[u8]) {
        let own = self.ends.iter().filter(|(_, end)| end.node == node);
        for (conn, peer) in Vec::from_iter(own.map(|(conn, end)| (*conn, end.peer))) {
            let frame = machines[node].protocol().frame(Some(machines[peer].protocol()), envelope.to_vec());
            cx.hit(Sign::Usurper);
            self.transmit(cx, conn, Some(frame));
        }
    }

    fn send_on(&mut self, cx: &mut Context, conn: u64, bytes: Vec<u8>) {
        let Some(&End { node, peer, .. }) = self.ends.get(&conn) else { return };
        // Long messages are the signed ones, and the most worth replaying.
        if cx.dice.percent(if bytes.len() > 80 { 50 } else { 2 }) {
            if self.recorded.len() == RECORDED {
                self.recorded.swap_remove(cx.dice.range(0..=RECORDED as u64 - 1) as usize);
            }
            self.recorded.push((node, peer, bytes.clone()));
        }
        if cx.dice.percent(self.weather.loss) {
            return cx.hit(Sign::MessageLost);
        }
        if cx.dice.percent(self.weather.duplicate) {
            cx.hit(Sign::MessageDuplicated);
            self.transmit(cx, conn, Some(bytes.clone()));
        }
        self.transmit(cx, conn, Some(bytes));
    }

    fn transmit(&mut self, cx: &mut Context, conn: u64, bytes: Option<Vec<u8>>) {
        let mut delay = self.latency(cx);
        let end = self.ends.get_mut(&conn).expect("the sender's end is open");
        if cx.dice.percent(self.weather.reorder) {
            cx.hit(Sign::MessageReordered);
            delay += cx.dice.millis(0..=1500);
        } else {
            end.clear_at = end.clear_at.max(cx.now() + delay);
            delay = end.clear_at - cx.now();
        }
        let step = NetworkStep::Arrive { to: conn ^ 1, from: end.node, at: end.peer, bytes };
        cx.after(delay, Event::Network(step));
    }

    /// Closes one end of a connection. With `tell`, the other end is notified.
    fn close_end(&mut self, cx: &mut Context, machines: &[Machine], conn: u64, tell: bool) {
        if tell && self.ends.contains_key(&conn) {
            self.transmit(cx, conn, None);
        }
        if let Some(end) = self.ends.remove(&conn) {
            cx.send(
                Duration::ZERO,
                machines[end.node].host(),
                Input::Net(NetEvent::Closed { conn: ConnId(conn) }),
            );
        }
    }

    pub fn drop_connections(&mut self, cx: &mut Context, machines: &[Machine], node: Node, tell: bool) {
        let own = self.ends.iter().filter(|(_, end)| end.node == node);
        for conn in own.map(|(conn, _)| *conn).collect::<Vec<_>>() {
            if machines[node].is_up() {
                self.close_end(cx, machines, conn, tell);
            } else {
                if tell {
                    self.transmit(cx, conn, None);
                }
                self.ends.remove(&conn);
            }
        }
    }

    pub fn step(&mut self, cx: &mut Context, machines: &[Machine], step: NetworkStep) -> Arrivals {
        let mut arrivals = Arrivals::default();
        match step {
            NetworkStep::Dial { from, life, dial, addr, tries } if life == machines[from].life() => {
                return self.dial(cx, machines, from, dial, addr, tries);
            }
            NetworkStep::Dial { .. } => {}
            NetworkStep::Arrive { from, at, .. } if !self.carries(from, at) || !machines[at].is_powered() => {
            }
            NetworkStep::Arrive { to, from, at, bytes } => match (self.ends.contains_key(&to), bytes) {
                (true, Some(bytes))
                    if bytes.len() > limits::STRANGER_FRAME_BYTES
                        && !self.peer_policy(at, machines[from].id()).member =>
                {
                    self.close_end(cx, machines, to, true)
                }
                (true, Some(bytes)) => {
                    arrivals.inputs.push((at, Input::Net(NetEvent::Received { conn: ConnId(to), bytes })))
                }
                (true, None) => self.close_end(cx, machines, to, false),
                (false, Some(_)) => {
                    let reset =
                        Event::Network(NetworkStep::Arrive { to: to ^ 1, from: at, at: from, bytes: None });
                    let delay = self.latency(cx);
                    cx.after(delay, reset);
                }
                (false, None) => {}
            },

            NetworkStep::Lookup { node, peer, search } if self.sought.get(&(node, peer)) == Some(&search) => {
                cx.after(LOOKUP, Event::Network(NetworkStep::Lookup { node, peer, search }));
                let found = machines.iter().position(|machine| {
                    machine.id() == peer && machine.is_awake() && !machine.is_dial_only()
                });
                if let Some(addr) =
                    found.filter(|at| self.carries(*at, node)).and_then(|at| self.address_of(at)).cloned()
                {
                    cx.hit(Sign::FoundAgain);
                    arrivals.inputs.push((node, Input::Net(NetEvent::Discovered { peer, addr })));
                }
            }
            NetworkStep::Lookup { .. } => {}
        }
        arrivals
    }

    fn dial(
        &mut self,
        cx: &mut Context,
        machines: &[Machine],
        from: Node,
        dial: DialId,
        addr: Addr,
        tries: u8,
    ) -> Arrivals {
        let failed = |reason: &str| Input::Net(NetEvent::DialFailed { dial, reason: reason.into() });
        let refused = |reason: &str| Arrivals { answered: None, inputs: vec![(from, failed(reason))] };
        let Some(&to) = self.addresses.get(&addr) else {
            return refused("nothing is there");
        };
        let target = &machines[to];
        if target.is_dial_only() {
            cx.hit(Sign::DialBlocked);
        }
        let open =
            self.carries(from, to) && self.carries(to, from) && target.is_powered() && !target.is_dial_only();
        if !open || target.is_paused() || machines[from].is_paused() || cx.dice.percent(self.weather.loss) {
            let again = NetworkStep::Dial { from, life: machines[from].life(), dial, addr, tries: tries + 1 };
            if tries < DIAL_TRIES {
                cx.after(RETRANSMIT, Event::Network(again));
            } else {
                cx.send(RETRANSMIT * 2, machines[from].host(), failed("no answer"));
            }
            return Arrivals::default();
        }
        if !target.is_up() {
            return refused("connection refused");
        }
        let mut arrivals = Arrivals { answered: Some((from, addr, target.id())), inputs: Vec::new() };
        if from == to {
            arrivals.inputs.push((from, Input::Net(NetEvent::DialedSelf { dial })));
            return arrivals;
        }
        self.opened += 2;
        let conn = self.opened;
        for (conn, node, peer) in [(conn, from, to), (conn + 1, to, from)] {
            self.ends.insert(conn, End { node, peer, clear_at: cx.now() });
        }
        for (conn, node, peer, dial) in [(conn, from, to, Some(dial)), (conn + 1, to, from, None)] {
            let connected = NetEvent::Connected {
                conn: ConnId(conn),
                peer: machines[peer].id(),
                site: machines[peer].site(),
                dial,
            };
            arrivals.inputs.push((node, Input::Net(connected)));
        }
        arrivals
    }

    /// Whether a stream could be opened now and, if so, whether it would need a relay.
    pub fn stream_path(&self, machines: &[Machine], from: Node, to: Node, addrs: &[Addr]) -> Option<bool> {
        let linked = |a: Node, b: Node| {
            self.carries(a, b) && self.carries(b, a) && machines[a].is_up() && machines[b].is_up()
        };
        let policy = |node: Node, peer: Node| self.peer_policy(node, machines[peer].id());
        let dialled =
            !machines[to].is_dial_only() && addrs.iter().any(|addr| self.addresses.get(addr) == Some(&to));
        if linked(from, to)
            && (from == to || dialled || self.ends.values().any(|end| (end.node, end.peer) == (from, to)))
        {
            return Some(false);
        }
        let serves = |relay: Node, end: Node| linked(relay, end) && policy(relay, end).relayed;
        let relays = |relay: Node| {
            policy(from, relay).relay && policy(to, relay).reserve && serves(relay, from) && serves(relay, to)
        };
        (0..machines.len()).any(relays).then_some(true)
    }

    /// Sends old messages again from their senders: mostly to the same node, sometimes to another.
    pub fn replay(&mut self, cx: &mut Context, count: u8) {
        if self.recorded.is_empty() {
            return;
        }
        for _ in 0..count {
            let (from, to, bytes) = cx.dice.pick(&self.recorded).clone();
            let astray = cx.dice.percent(25);
            let mut ends = self.ends.iter().rev();
            if let Some((&conn, _)) = ends.find(|(_, end)| end.node == from && (end.peer == to) != astray) {
                cx.hit(Sign::MessageReplayed);
                self.transmit(cx, conn, Some(bytes));
            }
        }
    }
}

/// Where a machine is after it has moved.
fn new_address(machine: &Machine) -> Addr {
    address(&format!("{}-new", machine.name()))
}
