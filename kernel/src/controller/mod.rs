//! A controller: applies the log to its ledger and, while it leads, runs the cluster.
//!
//! Three jobs are kept apart. [`reconcile`] decides what should exist, [`placement`](crate::placement) where it goes,
//! and [`delivery`] how a host hears of it.

mod admission;
mod backups;
mod calls;
mod candidates;
mod claims;
mod cutovers;
mod delivery;
mod directory;
mod explain;
mod fellows;
mod fleet;
mod job_views;
mod joins;
mod leader;
mod node_views;
mod objections;
mod parcels;
mod peer_files;
mod probes;
mod proposals;
mod queue;
mod quorum;
mod rebalance;
mod reconcile;
mod recovery;
mod refusals;
mod requests;
mod retirement;
mod seating;
mod secrets;
mod sessions;
mod sites;
mod staging;
mod stock;
mod syncs;
mod transfers;
mod trial;
mod volumes;
mod workload_views;

use std::time::Duration;

use self::backups::Backups;
use self::calls::Calls;
use self::fellows::Fellows;
use self::leader::Leader;
use self::stock::Stock;
use self::transfers::Transfers;
use crate::api::Event;
use crate::base::codec::{self, Kind};
use crate::base::{Addr, ClusterId, Entropy, Error, ErrorCode, Identity, Instant, Name, NodeId};
use crate::io::Io;
use crate::journal::Ticket;
use crate::ledger::{Body, Change, Entry, FirstKeys, Founding, Ledger};
use crate::model::{Blob, Tier, Version};
use crate::placement::Hooks;
use crate::port::{Effect, LogCommand, LogEvent, Members};
use crate::wire::{Heartbeat, Message, ToController, ToHost, ToPeerController};

/// The log is what makes a change durable, so its rows can follow at leisure.
const STORE_DELAY: Duration = Duration::from_secs(1);
/// Unless this many have changed, which keeps the step that encodes them short, and its batch small.
const STORE_ROWS: usize = 8192;
/// Under load, events share a message to the other controllers.
const RELAY_GAP: Duration = Duration::from_millis(50);
const BEGIN_RETRY: Duration = Duration::from_secs(1);

#[derive(Clone, Debug)]
pub struct ControllerConfig {
    /// The controllers of a cluster that is founded at this start. Empty if the node was started as a host.
    pub founders: Vec<Founder>,
    /// Audit records between checkpoints, in such a cluster.
    pub audit_span: u32,
    /// A longer message to another controller goes in pieces of this size.
    pub chunk_bytes: usize,
    /// A log entry holds commands up to this size, or else a single one.
    pub entry_bytes: usize,
    /// A snapshot or a backup is made in pages of this size.
    pub page_bytes: usize,
    pub hooks: Hooks,
    /// Those that the store has at this start.
    pub blobs: Vec<Blob>,
}

#[derive(Clone, Debug)]
pub struct Founder {
    id: NodeId,
    opener: NodeId,
    name: Name,
}

impl Founder {
    pub fn new(identity: &Identity, name: Name) -> Self {
        Self { id: identity.id(), opener: identity.opener().id(), name }
    }
}

impl ControllerConfig {
    fn founding(&self, entropy: &mut Entropy) -> Founding {
        Founding {
            cluster: ClusterId(entropy.bytes()),
            controllers: self.founders.iter().map(|founder| (founder.id, founder.name.clone())).collect(),
            audit_span: self.audit_span,
            keys: Box::new(FirstKeys::new(
                self.founders.iter().map(|founder| (founder.id, founder.opener)),
                entropy,
            )),
        }
    }
}

pub(crate) struct Controller {
    identity: Identity,
    config: ControllerConfig,
    seeds: Vec<(NodeId, Name, Tier)>,
    ledger: Ledger,
    role: Role,
    calls: Calls,
    fellows: Fellows,
    transfers: Transfers,
    backups: Backups,
    stock: Stock,
    /// One that joins has no log until it has stored a ledger for the log to go on from.
    log_is_open: bool,
    /// What the log last said, for a leadership that begins later.
    members: Option<Members>,
    stalled: Option<Error>,
    store_at: Option<Instant>,
    /// The index that the rows on their way to the store are true at.
    storing: Vec<(Ticket, u64)>,
}

enum Role {
    Following {
        leader: Option<NodeId>,
    },
    /// Once its own `Begin` is applied, it has seen every entry that will ever count before it.
    TakingOver {
        term: u64,
        leadership: u64,
        propose_at: Instant,
    },
    Leading(Box<Leader>),
}

impl Controller {
    pub fn new(
        io: &mut Io,
        identity: Identity,
        mut config: ControllerConfig,
        seeds: Vec<(NodeId, Name, Tier)>,
        ledger: Ledger,
    ) -> Self {
        let log_is_open = ledger.is_founded() || !io.allegiance.has_joined();
        let (fellows, mut transfers) = (Fellows::new(io.now, config.chunk_bytes), Transfers::default());
        if !log_is_open {
            transfers.want(io.now);
        }
        Self {
            stock: Stock::new(io, &ledger, std::mem::take(&mut config.blobs)),
            identity,
            config,
            seeds,
            ledger,
            fellows,
            transfers,
            backups: Backups::new(),
            log_is_open,
            members: None,
            stalled: None,
            role: Role::Following { leader: None },
            calls: Calls::new(io),
            store_at: None,
            storing: Vec::new(),
        }
    }

    pub fn log_is_open(&self) -> bool {
        self.log_is_open
    }

    pub fn leads(&self) -> bool {
        matches!(self.role, Role::Leading(_))
    }

    /// Whether its log can store or commit nothing, for want of disks that work.
    pub fn is_stalled(&self) -> bool {
        self.stalled.is_some()
    }

    pub fn ledger(&self) -> &Ledger {
        &self.ledger
    }

    pub fn on_log(&mut self, io: &mut Io, event: LogEvent) {
        match event {
            LogEvent::Leading { term } => {
                self.transfers.stop_fetching();
                self.take_over(io, term);
            }
            LogEvent::Following { leader } => self.set_role(io, Role::Following { leader }),
            LogEvent::Committed { index, .. } if index <= self.ledger.cluster.version.index => {}
            LogEvent::Committed { index, bytes } => match codec::decode(Kind::Entry, &bytes) {
                Ok(entry) => self.on_committed(io, index, entry),
                // Skipping it would leave this ledger silently different from the others.
                Err(error) => {
                    let error =
                        ErrorCode::Incompatible.with(format!("log entry {index} cannot be applied: {error}"));
                    io.effects.push_back(Effect::Halt(Err(error)));
                }
            },
            LogEvent::Confirmed { id, leading } => {
                if let Role::Leading(leader) = &mut self.role {
                    leader.on_confirmed(io, &self.ledger, id, leading);
                }
            }
            LogEvent::Members(members) => {
                self.with_leader(|leader, _| leader.seating.members = Some(members.clone()));
                self.members = Some(members);
            }
            LogEvent::Stalled(why) => {
                self.with_leader(|leader, _| leader.stalled = why.clone());
                self.stalled = why;
            }
            LogEvent::Behind if self.storing.is_empty() && self.store_at.is_none() => {
                // The log may only have missed hearing how far the store is.
                io.effects
                    .push_back(Effect::Log(LogCommand::Compact { index: self.ledger.cluster.version.index }));
                self.transfers.want(io.now);
            }
            LogEvent::Behind => {}
            LogEvent::Send { to, bytes } => self.tell(io, to, ToPeerController::Log(bytes)),
            LogEvent::Failed(error) => io.effects.push_back(Effect::Halt(Err(error))),
        }
    }

    fn take_over(&mut self, io: &mut Io, term: u64) {
        let role = Role::TakingOver { term, leadership: io.entropy.u64() | 1, propose_at: io.now };
        self.set_role(io, role);
    }

    fn set_role(&mut self, io: &mut Io, role: Role) {
        if let Role::Leading(leader) = std::mem::replace(&mut self.role, role) {
            tracing::info!("no longer leading");
            leader.resign(io);
        }
    }

    fn on_ledger_changed(&mut self, io: &mut Io) {
        self.store_at.get_or_insert(io.now + STORE_DELAY);
        io.allegiance.adopt(&mut io.journal, self.ledger.cluster.id, &self.ledger.cluster.membership);
    }

    fn on_committed(&mut self, io: &mut Io, index: u64, entry: Entry) {
        let outcome = self.ledger.apply(index, entry);
        self.on_ledger_changed(io);
        for change in &outcome.changes {
            match change {
                Change::Node(node) => _ = io.reviews.insert(*node),
                Change::Blob(blob) => self.stock.review(io, &self.ledger, *blob),
                _ => {}
            }
        }
        for event in &outcome.events {
            if let Event::Tier(change) = event
                && change.to == Tier::Discovered
            {
                io.effects.push_back(Effect::Distrust(change.node));
            }
        }
        let leadership = self.ledger.cluster.leadership.number;
        if let Role::TakingOver { propose_at, .. } = &mut self.role
            && self.ledger.cluster.leadership.began.index == index
        {
            *propose_at = io.now;
        }
        match &mut self.role {
            Role::TakingOver { term, leadership: mine, .. } if *mine == leadership => {
                tracing::info!(term = *term, "leading");
                let (identity, hooks) = (self.identity.clone(), self.config.hooks.clone());
                let mut leader = Leader::new(io, &self.ledger, *term, identity, &self.seeds, hooks);
                (leader.seating.members, leader.stalled) = (self.members.clone(), self.stalled.clone());
                self.fellows.heard.iter().for_each(|(id, (at, ping))| leader.seating.hear(*id, *at, ping));
                self.role = Role::Leading(Box::new(leader));
            }
            Role::Leading(leader) if leader.leadership == leadership => {
                leader.on_applied(io, &self.ledger, outcome)
            }
            Role::Leading(leader) => {
                let term = leader.term;
                self.take_over(io, term);
            }
            Role::TakingOver { .. } | Role::Following { .. } => {}
        }
    }

    pub fn on_message(&mut self, io: &mut Io, from: NodeId, message: ToController) {
        match (&mut self.role, message) {
            _ if self.ledger.is_revoked(from) => io.tell_host(from, ToHost::Revoked(from)),
            (Role::Leading(leader), message) => leader.on_message(io, &self.ledger, from, message),
            (_, ToController::Knock(membership) | ToController::Heartbeat(Heartbeat { membership, .. })) => {
                self.send_chain(io, from, membership);
                io.tell_host(from, ToHost::Standby);
            }
            _ => {}
        }
    }

    /// A Seed on another controller speaks through that controller, and only to the leader.
    pub fn on_seed(&mut self, io: &mut Io, via: NodeId, seed: NodeId, message: ToController) {
        match io.remote_seeds.get(&seed) {
            Some(owner) if *owner == via => self.on_message(io, seed, message),
            _ => io.send(via, &Message::ToSeed(seed, ToHost::Standby)),
        }
    }

    fn with_leader(&mut self, act: impl FnOnce(&mut Leader, &Ledger)) {
        if let Role::Leading(leader) = &mut self.role {
            act(leader, &self.ledger);
        }
    }

    pub fn on_lost(&mut self, io: &mut Io, peer: NodeId) {
        self.with_leader(|leader, ledger| leader.on_lost(io, ledger, peer));
    }

    pub fn on_answered(&mut self, io: &mut Io, addr: Addr, result: Result<NodeId, Error>) {
        self.fellows.dialling.remove(&addr);
        self.with_leader(|leader, ledger| leader.on_answered(io, ledger, addr, result));
    }

    pub fn on_discovered(&mut self, io: &mut Io, peer: NodeId, addr: Addr) {
        self.with_leader(|leader, ledger| leader.on_discovered(io, ledger, peer, addr));
    }

    pub fn on_twins(&mut self, io: &mut Io, peer: NodeId) {
        self.with_leader(|leader, ledger| leader.on_twins(io, ledger, peer));
    }

    pub fn on_misread(&mut self, io: &mut Io, peer: NodeId) {
        self.with_leader(|leader, ledger| leader.on_misread(io, ledger, peer));
    }

    pub fn on_problem(&mut self, io: &mut Io, peer: NodeId, problem: Error) {
        self.with_leader(|leader, ledger| leader.on_problem(io, ledger, peer, problem));
    }

    /// The process stood still, so the silence of others proves nothing.
    pub fn on_stall(&mut self, io: &Io) {
        self.with_leader(|leader, _| leader.fleet.listening_since = io.now);
    }

    pub fn flush(&mut self, io: &mut Io) {
        self.flush_fellows(io);
        self.flush_stock(io);
        self.expire_backups(io.now);
        if let Role::Leading(leader) = &self.role
            && leader.proposals.is_overdue(io.now)
            && self.stalled.is_none()
        {
            // The entry may yet be committed. A new leadership settles it one way or the other.
            self.take_over(io, leader.term);
        }
        self.flush_answers(io);
        self.flush_calls(io);
        match &mut self.role {
            Role::Leading(leader) => leader.flush(io, &self.ledger, self.config.entry_bytes),
            Role::TakingOver { leadership, propose_at, .. } if *propose_at <= io.now => {
                *propose_at = io.now + BEGIN_RETRY;
                let founding = (!self.ledger.is_founded()).then(|| self.config.founding(&mut io.entropy));
                proposals::propose(
                    io,
                    *leadership,
                    Body::Begin { after: self.ledger.cluster.leadership.began, founding },
                );
            }
            Role::TakingOver { .. } | Role::Following { .. } => {}
        }
        self.flush_answers(io);
        self.relay_events(io);
        if let Some((_, index)) =
            self.storing.extract_if(.., |(ticket, _)| io.journal.is_durable(*ticket)).last()
        {
            let command = match std::mem::replace(&mut self.log_is_open, true) {
                true => LogCommand::Compact { index },
                false => LogCommand::Open { applied: Version { index, ..self.ledger.cluster.version } },
            };
            if !self.transfers.is_lending() || matches!(self.role, Role::Following { .. }) {
                io.effects.push_back(Effect::Log(command));
            }
        }
        if self.store_at.is_some_and(|at| at <= io.now || self.ledger.unflushed() >= STORE_ROWS) {
            self.store_ledger(io);
        }
    }

    /// Passes the leader's events on to the other controllers, whose readers see the same stream.
    fn relay_events(&mut self, io: &mut Io) {
        let waiting = io.relayed.as_ref().is_some_and(|events| !events.is_empty());
        if waiting && io.now < self.fellows.relay_at {
            return;
        }
        if waiting {
            self.fellows.relay_at = io.now + RELAY_GAP;
        }
        let relaying = matches!(self.role, Role::Leading(_)) && self.membership(io).seats.len() > 1;
        let events = std::mem::replace(&mut io.relayed, relaying.then(Vec::new)).unwrap_or_default();
        for other in if events.is_empty() { Vec::new() } else { self.others(io) } {
            self.tell(io, other, ToPeerController::Events(events.clone()));
        }
    }

    /// This node is no longer a controller.
    pub fn retire(mut self, io: &mut Io) {
        tracing::info!("no longer a controller");
        self.set_role(io, Role::Following { leader: None });
        self.flush_answers(io);
        io.relayed = None;
        let error =
            ErrorCode::NotController.with("this node has been removed from the controllers; ask one of them");
        self.calls.fail_all(io, &error);
        self.stock.clear(io);
        io.allegiance.inherit(&mut io.journal, &self.ledger.memberships);
        io.journal.replace_ledger(Default::default());
    }

    pub fn store_ledger(&mut self, io: &mut Io) {
        if self.store_at.take().is_some() {
            self.ledger.flush(&mut io.journal);
            // While the disk is slow, only the oldest and the newest matter.
            self.storing.truncate(1);
            self.storing.push((io.journal.latest(), self.ledger.cluster.version.index));
        }
    }

    pub fn deadline(&self, io: &Io) -> Option<Instant> {
        let role = match &self.role {
            Role::Following { .. } => None,
            Role::TakingOver { propose_at, .. } => Some(*propose_at),
            Role::Leading(leader) => leader.deadline(&self.ledger),
        };
        [
            role,
            self.store_at,
            self.calls.deadline(),
            self.stock.deadline(),
            io.relayed.as_ref().filter(|events| !events.is_empty()).map(|_| self.fellows.relay_at),
            (self.membership(io).seats.len() > 1).then_some(self.fellows.ping_at),
        ]
        .into_iter()
        .flatten()
        .min()
    }

    pub fn footprint(&self) -> usize {
        self.calls.len()
            + self.fellows.parcels.len()
            + self.transfers.len()
            + self.stock.len()
            + if let Role::Leading(leader) = &self.role { leader.footprint() } else { 0 }
    }
}
