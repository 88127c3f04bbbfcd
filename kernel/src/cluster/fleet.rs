//! What the leader has heard from all nodes, and the health that follows from it. None of it is stored.

use std::collections::{BTreeMap, BTreeSet, VecDeque};
use std::ops::Deref;
use std::time::Duration;

use super::contact::{Contact, Demands, Live};
use super::nodes::{NodeCommand, NodeRow, Nodes};
use super::view::ClusterView;
use crate::api::{Event, Health};
use crate::base::{Addr, Digest, Error, ErrorCode, Instant, Name, NodeId, Timers, clip};
use crate::io::Io;
use crate::limits;
use crate::model::{Fence, Hold, MoveAfter, Session, Template};

/// While most hosts are silent, the work of one of them is moved this often.
const BRAKE: Duration = Duration::from_secs(5);

/// How long a host that has to dial in may take to notice that a leader is back.
pub(crate) const REDIAL: Duration = Duration::from_secs(3);

/// The longest that a new leader waits for a host before it preempts.
const ROLL_CALL: Duration = Duration::from_secs(10);
const FIRST_REPORTS: Duration = Duration::from_millis(300);

/// Hosts that are preferred for having a package.
const WARM: usize = 8;

/// When a node is offline in a cluster whose `move_after` is `never`.
const OFFLINE_AFTER: Duration = Duration::from_secs(60);

pub(crate) struct Fleet {
    pub(super) contacts: BTreeMap<NodeId, Contact>,
    /// When this leadership began.
    began: Instant,
    /// Silence before this instant counts against nobody: the leader was not there to hear.
    listening_since: Instant,
    /// When each node's health is next in question.
    timers: Timers<NodeId>,
    /// Hosts that have yet to be sent a change of their assignments.
    pub(super) undelivered: BTreeSet<NodeId>,
    /// Nodes whose word may differ from their row.
    pub(super) spoke: BTreeSet<NodeId>,
    /// Nodes that the ledger does not know, by when they were last noticed.
    strangers: Timers<NodeId>,
    stranger_count: usize,
    healthy: usize,
    /// Hosts that hold work, are not healthy, and have not been given up on.
    silent: BTreeSet<NodeId>,
    next_move: Option<Instant>,
    /// The hosts that say that they have each package.
    warm: BTreeSet<(Digest, NodeId)>,
    pub(super) news: VecDeque<News>,
}

/// What the leader's other parts have to hear of.
pub(crate) enum News {
    SessionBegan(NodeId),
    /// Something has changed that bears on what the node may be given, or may keep.
    Changed(NodeId),
    /// The node was reached, and cannot be worked with.
    Problem(NodeId),
    /// A copy of the node is connected, so the original has to be looked for.
    Impersonated(NodeId),
    /// A refusal that concerns a listed peer, for the operator.
    Refusal {
        subject: String,
        error: Error,
    },
}

impl Fleet {
    pub fn new(now: Instant) -> Self {
        Self {
            contacts: BTreeMap::new(),
            began: now,
            listening_since: now,
            timers: Timers::default(),
            undelivered: BTreeSet::new(),
            spoke: BTreeSet::new(),
            strangers: Timers::default(),
            stranger_count: 0,
            healthy: 0,
            silent: BTreeSet::new(),
            next_move: None,
            warm: BTreeSet::new(),
            news: VecDeque::new(),
        }
    }

    /// For a read with no leader, which has heard from nobody.
    pub fn unheard(io: &Io, nodes: &Nodes) -> Self {
        let contact = |(id, row): (&NodeId, &NodeRow)| {
            let health = match row.facts {
                _ if *id == io.me => Health::Healthy,
                Some(_) if !row.revoked => Health::Stale,
                _ => Health::Offline,
            };
            let drain = if let Some(Hold::Draining { deadline }) = row.hold {
                Some((deadline, io.now))
            } else {
                None
            };
            (*id, Contact { health, drain, ..Contact::new() })
        };
        Self { contacts: nodes.iter().map(contact).collect(), ..Self::new(io.now) }
    }

    pub fn began(&self) -> Instant {
        self.began
    }

    pub fn listening_since(&self) -> Instant {
        self.listening_since
    }

    /// The process stood still, so the silence of others proves nothing.
    pub fn on_pause(&mut self, now: Instant) {
        self.listening_since = now;
    }

    pub fn poll_news(&mut self) -> Option<News> {
        self.news.pop_front()
    }

    pub fn raise(&mut self, subject: String, error: Error) {
        self.news.push_back(News::Refusal { subject, error });
    }

    /// The node's contact, made if need be. A stranger may push the oldest stranger out.
    pub(super) fn contact(&mut self, now: Instant, nodes: &Nodes, node: NodeId) -> &mut Contact {
        let stranger = !nodes.contains_key(&node);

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
        }
        self.contacts.get_mut(&node).expect("it was just made")
    }

    pub fn live(&mut self, node: NodeId) -> Option<&mut Live> {
        self.contacts.get_mut(&node)?.live.as_mut()
    }

    pub fn session(&self, node: NodeId) -> Option<Session> {
        Some(self.contacts.get(&node)?.live.as_ref()?.session)
    }

    pub fn remove(&mut self, node: NodeId) {
        self.set_health(node, Health::Offline);
        self.stranger_count -=
            usize::from(self.contacts.remove(&node).is_some_and(|contact| contact.stranger));
        self.strangers.cancel(&node);
        self.timers.cancel(&node);
    }

    /// Its owner may have mended it since.
    pub fn forget_problem(&mut self, node: NodeId) {
        if let Some(contact) = self.contacts.get_mut(&node) {
            contact.problem = None;
        }
    }

    /// An instance or a claim of the host's has changed.
    pub fn on_assignment(&mut self, fence: Fence, node: NodeId) {
        if let Some(live) = self.live(node) {
            live.delivery.changed(fence);
            self.undelivered.insert(node);
        }
    }

    /// Something has changed that each of its desired sets holds.
    pub fn redeliver(&mut self, node: NodeId) {
        if let Some(live) = self.live(node) {
            live.delivery.touch();
        }
        self.undelivered.insert(node);
    }

    pub fn poll_undelivered(&mut self) -> Option<NodeId> {
        self.undelivered.pop_first()
    }

    pub fn set_demands(&mut self, node: NodeId, demands: Demands) {
        if let Some(contact) = self.contacts.get_mut(&node) {
            contact.demands = demands;
            let health = contact.health;
            self.set_health(node, health);
        }
    }

    /// Another controller has shown that it is alive.
    pub fn on_ping(&mut self, io: &mut Io, view: ClusterView, node: NodeId, alive_until: Instant) {
        if let Some(contact) = self.contacts.get_mut(&node) {
            contact.pinged_until = Some(alive_until);
        }
        self.assess(io, view, node);
    }

    /// Works out the node's health, and when it is next in question.
    pub fn assess(&mut self, io: &mut Io, view: ClusterView, node: NodeId) {
        let Some(contact) = self.contacts.get_mut(&node) else { return };
        let row = view.nodes.get(&node);
        let stale_at =
            contact.heard.filter(|_| io.can_reach(node)).map(|heard| heard + contact.interval * 5 / 2);
        let stale_at =
            stale_at.or(contact.pinged_until.filter(|_| row.is_some_and(|row| row.facts.is_none())));
        let silence = match view.cluster.timing.move_after {
            MoveAfter::Silence(silence) => silence,
            MoveAfter::Never => OFFLINE_AFTER,
        };
        let expected = contact.heard.is_some() || row.is_some_and(|row| row.facts.is_some());
        let offline_at = contact.heard.unwrap_or_default().max(self.listening_since) + silence;
        let (health, until) = match stale_at {
            _ if view.nodes.is_revoked(node) => (Health::Offline, None),
            _ if node == io.me && !io.is_local(node) => (Health::Healthy, None),
            Some(at) if io.now < at => (Health::Healthy, Some(at)),
            _ if expected && io.now < offline_at => (Health::Stale, Some(offline_at)),
            _ => (Health::Offline, None),
        };
        let changed = health != contact.health;
        let now = row.map(|row| (row.status(), health));
        if let (Some(row), Some(old)) = (row, std::mem::replace(&mut contact.announced, now))
            && Some(old) != now
        {
            tracing::info!(node = %row.name, status = %row.status(), %health, "node");
            io.emit(Event::Node { node, name: row.name.to_string(), status: row.status(), health });
        }
        // A host that awaits its upgrade keeps its routes while it is offline, but only for so long.
        let upgrade = contact.awaits_upgrade_until().filter(|_| health == Health::Offline);
        match until.or(upgrade.filter(|at| io.now < *at)) {
            Some(at) => self.timers.set(node, at),
            None => self.timers.cancel(&node),
        }
        if changed {
            self.set_health(node, health);
        }
        if changed || upgrade.is_some_and(|at| at <= io.now) {
            self.news.push_back(News::Changed(node));
        }
    }

    /// Reassesses the nodes whose time has come, and forgets strangers that have not been noticed for long.
    pub fn flush(&mut self, io: &mut Io, view: ClusterView) {
        while let Some(node) = self.timers.pop(io.now) {
            self.assess(io, view, node);
        }
        while let Some(oldest) = self.strangers.next().filter(|at| *at + limits::STRANGER_LIFE <= io.now)
            && let Some(node) = self.strangers.pop(oldest)
        {
            self.remove(node);
        }
    }

    pub fn deadline(&self) -> Option<Instant> {
        self.timers.next()
    }

    fn set_health(&mut self, node: NodeId, health: Health) {
        let Some(contact) = self.contacts.get_mut(&node) else { return };
        self.healthy -= usize::from(contact.health == Health::Healthy);
        self.healthy += usize::from(health == Health::Healthy);
        contact.health = health;
        contact.given_up &= health != Health::Healthy;
        if health != Health::Healthy && contact.demands.any && !contact.given_up {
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
    pub fn awaits_hosts(&self, now: Instant, nodes: &Nodes) -> bool {
        let expected = |(node, contact): (&NodeId, &Contact)| {
            contact.seen.is_none()
                && contact.health != Health::Offline
                && nodes.get(node).is_some_and(|row| row.facts.is_some())
        };
        self.is_calling_roll(now) && self.contacts.iter().any(expected)
    }

    /// The same, but only for as long as hosts that are connected take to find a new leader. Their work would show as not ready.
    pub fn expects_reports(&self, now: Instant, nodes: &Nodes) -> bool {
        now < self.listening_since + FIRST_REPORTS && self.awaits_hosts(now, nodes)
    }

    pub fn is_calling_roll(&self, now: Instant) -> bool {
        now < self.listening_since + ROLL_CALL
    }

    pub(super) fn set_warm(&mut self, node: NodeId, before: &[Digest], now: &[Digest]) {
        if before != now {
            for id in before {
                self.warm.remove(&(*id, node));
            }
            self.warm.extend(now.iter().map(|id| (*id, node)));
        }
    }

    /// The hosts that have a replica's `caches`, and after them a few that have its package.
    pub fn warm_for(&self, template: &Template, mut caches: Vec<NodeId>) -> Vec<NodeId> {
        let variants = template.image().into_iter().flat_map(|image| image.variants.values());
        let top_layers = variants.filter_map(|variant| Some(variant.cached().last()?.id));
        for id in template.package.iter().map(|package| package.head.id()).chain(top_layers) {
            let hosts = self.warm.range((id, NodeId::LEAST)..).take_while(|(other, _)| *other == id);
            caches.extend(hosts.map(|(_, node)| *node).take(WARM));
        }
        caches
    }

    /// Commands that bring the rows up to date with what their nodes have said.
    pub fn unrecorded(&mut self, nodes: &Nodes, me: NodeId) -> Vec<NodeCommand> {
        let mut commands = Vec::new();
        while commands.len() < limits::COMMANDS_PER_ENTRY
            && let Some(node) = self.spoke.pop_first()
        {
            let (Some(contact), Some(row)) =
                (self.contacts.get(&node), nodes.get(&node).filter(|row| !row.revoked))
            else {
                continue;
            };
            if let Some(site) = contact.site.filter(|site| row.site != Some(*site)) {
                commands.push(NodeCommand::Arrive { node, site, vouched: node == me });
            }
            if let Some(facts) = contact.facts.as_deref().filter(|_| row.facts != contact.facts) {
                commands.push(NodeCommand::Describe { node, facts: Box::new(facts.clone()) });
            }
            if let Some(presence) = contact.presence.filter(|presence| *presence != row.presence) {
                commands.push(NodeCommand::SetPresence { node, presence });
            }
        }
        commands
    }

    /// A stranger is shown under the name that it would get, kept apart from other strangers' too.
    pub fn name_of(&self, nodes: &Nodes, id: NodeId) -> Name {
        match self.contacts.get(&id).and_then(|contact| contact.facts.as_ref()) {
            Some(facts) if !nodes.contains_key(&id) => {
                let strangers = self.strangers.keys().filter(|other| **other < id);
                let taken = strangers
                    .filter_map(|other| self.contacts[other].facts.as_ref())
                    .any(|f| f.name == facts.name);
                nodes.free_name(id, &facts.name, taken)
            }
            _ => nodes.name_of(id),
        }
    }

    /// A name, an id, or an unambiguous part of an id.
    pub fn find(&self, nodes: &Nodes, text: &str) -> Result<NodeId, Error> {
        let exact = text.parse().ok().or_else(|| nodes.named(text));
        let resembles = |id: &NodeId| {
            (text.len() >= limits::ID_PART && id.to_string().contains(text))
                || &*self.name_of(nodes, *id) == text
        };
        let found: Vec<_> = match exact {
            Some(id) => self.contacts.contains_key(&id).then_some(id).into_iter().collect(),
            None => self.contacts.keys().copied().filter(resembles).take(2).collect(),
        };
        match found[..] {
            [id] => Ok(id),
            [a, b, ..] => {
                Err(ErrorCode::Ambiguous.with(format!("`{}` matches both {a} and {b}", clip(text, 80))))
            }
            [] if text.len() < limits::ID_PART => Err(ErrorCode::NotFound.with(format!(
                "there is no node `{text}`; a part of an id needs {} characters",
                limits::ID_PART
            ))),
            [] => Err(ErrorCode::NotFound.with(format!("there is no node `{}`", clip(text, 80)))),
        }
    }

    /// Where others might dial a node, the likeliest first. An announcement, which anyone can make, is not passed on.
    pub fn addresses(&self, io: &Io, view: ClusterView, node: NodeId) -> Vec<Addr> {
        let contact = self.contacts.get(&node);
        let (advertised, listening) = match contact {
            _ if node == io.me => (io.addresses.advertised(), io.addresses.listening()),
            Some(contact) => (contact.advertised.as_ref(), &contact.listening[..]),
            None => (None, &[][..]),
        };
        let member = view.controllers.membership.members.get(&node).and_then(|member| member.addr.as_ref());
        let mut addrs = Vec::new();
        for addr in advertised.into_iter().chain(io.links.dialled(node)).chain(member).chain(listening) {
            if !addrs.contains(addr) && addrs.len() < limits::ADDRESSES {
                addrs.push(addr.clone());
            }
        }
        addrs
    }

    pub fn footprint(&self) -> usize {
        self.contacts.len() + self.undelivered.len() + self.spoke.len()
    }
}

impl Deref for Fleet {
    type Target = BTreeMap<NodeId, Contact>;

    fn deref(&self) -> &Self::Target {
        &self.contacts
    }
}
