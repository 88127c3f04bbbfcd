//! What the leader has heard from each node. None of it is stored.

use std::collections::{BTreeMap, BTreeSet};
use std::time::Duration;

use super::delivery::Delivery;
use crate::api::{Health, Status};
use crate::base::{Addr, Digest, Error, Instant, NodeId, Signed, Site, Timers};
use crate::ledger::{Command, Ledger, NodeCommand, Phase};
use crate::limits;
use crate::model::{
    Facts, Fence, MoveAfter, Parting, Presence, Template, Topic, Version, Vitals, VolumeId, VolumeProgress,
};
use crate::wire::{Observed, Session};

/// While most hosts are silent, the work of one of them is moved this often.
const BRAKE: Duration = Duration::from_secs(5);

/// How long a host that has to dial in may take to notice that a leader is back.
pub(super) const REDIAL: Duration = Duration::from_secs(3);
/// The longest that a new leader waits for a host before it preempts.
const ROLL_CALL: Duration = Duration::from_secs(10);
/// Hosts that are preferred for having a package.
const WARM: usize = 8;

pub(super) struct Fleet {
    pub contacts: BTreeMap<NodeId, Contact>,
    /// Silence before this instant counts against nobody: the leader was not there to hear.
    pub listening_since: Instant,
    /// When each node's health is next in question.
    pub timers: Timers<NodeId>,
    pub watches: BTreeMap<Fence, Watch>,
    /// Hosts that have yet to be sent a change.
    pub undelivered: BTreeSet<NodeId>,
    pub changed_rows: BTreeSet<NodeId>,
    /// Nodes whose word may differ from their row.
    pub spoke: BTreeSet<NodeId>,
    /// Nodes that the ledger does not know, by when they were last noticed.
    pub strangers: Timers<NodeId>,
    stranger_count: usize,
    /// Hosts whose `Duties` are out of date.
    restock: BTreeSet<NodeId>,
    healthy: usize,
    /// Hosts that hold work, are not healthy, and have not been given up on.
    silent: BTreeSet<NodeId>,
    next_move: Option<Instant>,
    /// The hosts that say that they have each package.
    warm: BTreeSet<(Digest, NodeId)>,
}

pub(super) struct Contact {
    /// The nonce of a greeting that has not been answered.
    pub offer: Option<u64>,
    pub live: Option<Live>,
    pub facts: Option<Facts>,
    pub presence: Option<Presence>,
    pub heard: Option<Instant>,
    pub health: Health,
    /// The last pair that an event told of.
    pub announced: Option<(Status, Health)>,
    pub seen: Option<Seen>,
    pub vitals: Option<Box<Vitals>>,
    pub problem: Option<Error>,
    pub found_at: Option<Addr>,
    /// Where it says that it can be dialled.
    pub advertised: Option<Addr>,
    pub listening: Vec<Addr>,
    /// That of its session, or the one that is being recorded before it gets one. A Seed has none.
    pub site: Option<Site>,
    /// The other live process with its key that was last turned away, and when.
    pub twin: Option<(Site, Instant)>,
    /// The membership that it knocked with, until it is greeted.
    pub membership: Version,
    pub duties: Duties,
    /// The heartbeat interval that the host was last told.
    pub interval: Duration,
    /// A drain's deadline, and when this leader first knew of it.
    pub drain: Option<(Duration, Instant)>,
    stranger: bool,
    given_up: bool,
}

pub(super) struct Live {
    pub session: Session,
    pub seq: u64,
    pub report: u64,
    pub delivery: Delivery<Version, Fence>,
    pub routes: Delivery<u64, (Topic, Fence)>,
    /// The key to seal to.
    pub opener: NodeId,
    pub next_join: Instant,
}

/// A host's latest report.
pub(super) struct Seen {
    pub stored: Version,
    pub store_failing: bool,
    /// Each with the time since which it has been in that state.
    pub instances: BTreeMap<Fence, (Observed, Instant)>,
    /// Each with the fence of its duty.
    pub volumes: BTreeMap<VolumeId, (u64, VolumeProgress)>,
    pub parting: Option<Signed<Parting>>,
    pub packages: Vec<Digest>,
}

/// What a host's active instances ask of the leader.
#[derive(Clone, Copy)]
pub(super) struct Duties {
    pub any: bool,
    pub leases: bool,
    pub interval: Duration,
}

/// The leader's own record of an instance that has not ended.
#[derive(Clone, Copy)]
pub(super) struct Watch {
    /// When it entered its phase or, if that was in an earlier leadership, when this one began.
    pub since: Instant,
    /// A version of the ledger that has it.
    pub placed_by: Version,
    /// No lease that the host holds was counted from later than this.
    pub leased_at: Instant,
    /// The leader has decided that its lease is over, and must never renew it.
    pub revoked: bool,
}

impl Fleet {
    pub fn new(now: Instant) -> Self {
        Self {
            contacts: BTreeMap::new(),
            listening_since: now,
            timers: Timers::default(),
            watches: BTreeMap::new(),
            undelivered: BTreeSet::new(),
            changed_rows: BTreeSet::new(),
            spoke: BTreeSet::new(),
            strangers: Timers::default(),
            stranger_count: 0,
            restock: BTreeSet::new(),
            healthy: 0,
            silent: BTreeSet::new(),
            next_move: None,
            warm: BTreeSet::new(),
        }
    }

    /// The node's contact, made if need be. A stranger may push the oldest stranger out.
    pub fn contact(&mut self, now: Instant, ledger: &Ledger, node: NodeId) -> &mut Contact {
        let stranger = !ledger.nodes.contains_key(&node);
        let fresh = !self.contacts.contains_key(&node);
        let contact = self.contacts.entry(node).or_insert_with(Contact::new);
        if std::mem::replace(&mut contact.stranger, stranger) != stranger {
            self.stranger_count = if stranger { self.stranger_count + 1 } else { self.stranger_count - 1 };
            self.strangers.cancel(&node);
        }
        if stranger {
            if self.stranger_count > limits::STRANGERS {
                let oldest = self.strangers.pop(now).expect("strangers were noticed in the past");
                self.remove(oldest);
            }
            self.strangers.set(node, now);
        } else if fresh {
            for (fence, _) in ledger.instances_on(node) {
                self.on_instance(now, ledger, fence, node);
            }
            self.restock.insert(node);
            self.restock(ledger);
        }
        self.contacts.get_mut(&node).expect("it was just made")
    }

    pub fn live(&mut self, node: NodeId) -> Option<&mut Live> {
        self.contacts.get_mut(&node)?.live.as_mut()
    }

    pub fn remove(&mut self, node: NodeId) {
        self.set_health(node, Health::Offline);
        self.stranger_count -=
            usize::from(self.contacts.remove(&node).is_some_and(|contact| contact.stranger));
        self.strangers.cancel(&node);
        self.timers.cancel(&node);
    }

    pub fn on_instance(&mut self, now: Instant, ledger: &Ledger, fence: Fence, node: NodeId) {
        if ledger.instances.get(&fence).is_some_and(|row| !row.is_ended()) {
            let watch =
                Watch { since: now, placed_by: ledger.cluster.version, leased_at: now, revoked: false };
            self.watches.entry(fence).or_insert(watch).since = now;
        } else {
            self.watches.remove(&fence);
        }
        self.on_assignment(fence, node);
    }

    /// An instance or a claim of the host's has changed.
    pub fn on_assignment(&mut self, fence: Fence, node: NodeId) {
        if let Some(live) = self.live(node) {
            live.delivery.changed(fence);
            self.undelivered.insert(node);
        }
        self.restock.insert(node);
    }

    /// These hosts' workloads may have new timings.
    pub fn reconsider(&mut self, nodes: impl Iterator<Item = NodeId>) {
        self.restock.extend(nodes);
    }

    pub fn restock(&mut self, ledger: &Ledger) {
        for node in std::mem::take(&mut self.restock) {
            let mut duties = Duties::NONE;
            for (_, row) in ledger.instances_on(node).filter(|(_, row)| row.phase == Phase::Active) {
                let move_after = ledger.workloads[&row.workload].spec.move_after;
                if let MoveAfter::Silence(silence) = move_after.unwrap_or(ledger.cluster.timing.move_after) {
                    duties.interval = duties.interval.min(silence / 4);
                }
                duties.interval = duties.interval.min(row.lease.map_or(Duration::MAX, |lease| lease / 5));
                (duties.any, duties.leases) = (true, duties.leases || row.lease.is_some());
            }
            duties.interval =
                ledger.claims_on(node).map(|(_, claim)| claim.lease / 5).fold(duties.interval, Duration::min);
            if let Some(contact) = self.contacts.get_mut(&node) {
                contact.duties = duties;
                let health = contact.health;
                self.set_health(node, health);
            }
        }
    }

    pub fn set_health(&mut self, node: NodeId, health: Health) {
        let Some(contact) = self.contacts.get_mut(&node) else { return };
        self.healthy -= usize::from(contact.health == Health::Healthy);
        self.healthy += usize::from(health == Health::Healthy);
        contact.health = health;
        contact.given_up &= health != Health::Healthy;
        if health != Health::Healthy && contact.duties.any && !contact.given_up {
            self.silent.insert(node);
        } else {
            self.silent.remove(&node);
        }
    }

    /// Whether a silent host's work may be moved now; if not, when to ask again. When most hosts fall
    /// silent together the fault is more likely the leader's, and moving everything would do harm.
    pub fn give_up_on(&mut self, now: Instant, node: NodeId) -> Result<(), Instant> {
        if !self.silent.contains(&node) {
            return Ok(());
        }
        if self.silent.len() >= 3 && self.silent.len() > self.healthy - self.stranger_count.min(self.healthy)
        {
            match self.next_move {
                Some(at) if now < at => return Err(at),
                _ => self.next_move = Some(now + BRAKE),
            }
        }
        self.silent.remove(&node);
        self.contacts.get_mut(&node).expect("a silent host has a contact").given_up = true;
        Ok(())
    }

    /// Whether a host that has yet to report to this leader may have room, or victims that are already stopping.
    pub fn awaits_hosts(&self, now: Instant, ledger: &Ledger) -> bool {
        let expected = |(node, contact): (&NodeId, &Contact)| {
            contact.seen.is_none()
                && contact.health != Health::Offline
                && ledger.nodes.get(node).is_some_and(|row| row.facts.is_some())
        };
        self.is_calling_roll(now) && self.contacts.iter().any(expected)
    }

    pub fn is_calling_roll(&self, now: Instant) -> bool {
        now < self.listening_since + ROLL_CALL
    }

    pub fn set_warm(&mut self, node: NodeId, before: &[Digest], now: &[Digest]) {
        if before != now {
            before.iter().for_each(|id| _ = self.warm.remove(&(*id, node)));
            self.warm.extend(now.iter().map(|id| (*id, node)));
        }
    }

    /// The hosts that have a replica's `caches`, and after them a few that have its package.
    pub fn warm_for(&self, template: &Template, mut caches: Vec<NodeId>) -> Vec<NodeId> {
        if let Some(id) = template.package.as_ref().map(|package| package.head.id()) {
            let hosts = self.warm.range((id, NodeId::LEAST)..).take_while(|(other, _)| *other == id);
            caches.extend(hosts.map(|(_, node)| *node).take(WARM));
        }
        caches
    }

    /// Commands that bring the rows up to date with what their nodes have said.
    pub fn unrecorded(&mut self, ledger: &Ledger, me: NodeId) -> Vec<Command> {
        let mut commands = Vec::new();
        while commands.len() < limits::COMMANDS_PER_ENTRY
            && let Some(node) = self.spoke.pop_first()
        {
            let (Some(contact), Some(row)) =
                (self.contacts.get(&node), ledger.nodes.get(&node).filter(|row| !row.revoked))
            else {
                continue;
            };
            if let Some(site) = contact.site.filter(|site| row.site != Some(*site)) {
                commands.push(Command::Node(NodeCommand::Arrive { node, site, vouched: node == me }));
            }
            if let Some(facts) = contact.facts.as_ref().filter(|facts| row.facts.as_deref() != Some(facts)) {
                commands.push(Command::Node(NodeCommand::Describe { node, facts: Box::new(facts.clone()) }));
            }
            if let Some(presence) = contact.presence.filter(|presence| *presence != row.presence) {
                commands.push(Command::Node(NodeCommand::SetPresence { node, presence }));
            }
        }
        commands
    }

    pub fn footprint(&self) -> usize {
        self.contacts.len() + self.watches.len() + self.undelivered.len() + self.spoke.len()
    }
}

impl Contact {
    fn new() -> Self {
        Self {
            offer: None,
            live: None,
            facts: None,
            presence: None,
            heard: None,
            health: Health::Offline,
            announced: None,
            seen: None,
            vitals: None,
            problem: None,
            found_at: None,
            advertised: None,
            listening: Vec::new(),
            site: None,
            twin: None,
            membership: Version::default(),
            duties: Duties::NONE,
            interval: limits::HEARTBEAT,
            drain: None,
            stranger: false,
            given_up: false,
        }
    }

    /// Whether it is on time and has said what it runs.
    pub fn is_heard(&self) -> bool {
        self.health == Health::Healthy && self.seen.is_some()
    }

    pub fn is_working(&self) -> bool {
        self.is_heard() && self.seen.as_ref().is_some_and(|seen| !seen.store_failing)
    }

    pub fn observed(&self, fence: Fence) -> Option<&(Observed, Instant)> {
        self.seen.as_ref()?.instances.get(&fence)
    }
}

impl Duties {
    const NONE: Self = Self { any: false, leases: false, interval: limits::HEARTBEAT };
}
