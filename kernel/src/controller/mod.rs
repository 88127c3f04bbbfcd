//! A controller: applies the log to its ledger and, while it leads, runs the cluster.
//!
//! Three jobs are kept apart. [`reconcile`] decides what should exist, [`placement`] where it goes,
//! and [`delivery`] how a host hears of it.

mod calls;
mod delivery;
mod fleet;
mod leader;
mod leases;
mod placement;
mod probes;
mod proposals;
mod reconcile;
mod sessions;
mod syncs;
mod views;

use std::collections::VecDeque;
use std::time::Duration;

use self::leader::Leader;
use crate::api::Request;
use crate::base::codec::{self, Kind};
use crate::base::{Addr, ClusterId, Error, ErrorCode, Identity, Instant, Name, NodeId};
use crate::io::Io;
use crate::journal::Ticket;
use crate::ledger::{Body, Entry, Founding, Ledger};
use crate::limits;
use crate::model::Tier;
use crate::port::{CallId, Effect, LogCommand, LogEvent, Records};
use crate::wire::{ToController, ToHost};

/// The log is what makes a change durable, so its rows can follow at leisure.
const STORE_DELAY: Duration = Duration::from_secs(1);
const BEGIN_RETRY: Duration = Duration::from_secs(1);

#[derive(Clone, Debug)]
pub struct ControllerConfig {
    /// The controllers of a cluster that is founded at this start.
    pub founders: Vec<(NodeId, Name)>,
    /// Audit records between checkpoints, in such a cluster.
    pub audit_span: u32,
}

pub(crate) struct Controller {
    identity: Identity,
    config: ControllerConfig,
    seeds: Vec<(NodeId, Name, Tier)>,
    ledger: Ledger,
    role: Role,
    /// Calls that wait for this controller to lead, each until its deadline.
    early_calls: VecDeque<(Instant, CallId, String, Request)>,
    store_at: Option<Instant>,
    /// The index that the rows on their way to the store are true at.
    storing: Option<(Ticket, u64)>,
}

enum Role {
    Following {
        leader: Option<NodeId>,
    },
    /// Once its own `Begin` is applied, it has seen every entry that will ever count before it.
    TakingOver {
        term: u64,
        reign: u64,
        propose_at: Instant,
    },
    Leading(Box<Leader>),
}

impl Controller {
    pub fn new(
        identity: Identity,
        config: ControllerConfig,
        seeds: Vec<(NodeId, Name, Tier)>,
        records: &Records,
    ) -> Result<Self, Error> {
        Ok(Self {
            identity,
            config,
            seeds,
            ledger: Ledger::load(records)?,
            role: Role::Following { leader: None },
            early_calls: VecDeque::new(),
            store_at: None,
            storing: None,
        })
    }

    pub fn ledger(&self) -> &Ledger {
        &self.ledger
    }

    pub fn on_log(&mut self, io: &mut Io, event: LogEvent) {
        match event {
            LogEvent::Leading { term } => self.take_over(io, term),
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
            LogEvent::Failed(error) => io.effects.push_back(Effect::Halt(Err(error))),
        }
    }

    fn take_over(&mut self, io: &mut Io, term: u64) {
        let role = Role::TakingOver { term, reign: io.entropy.u64() | 1, propose_at: io.now };
        self.set_role(io, role);
    }

    fn set_role(&mut self, io: &mut Io, role: Role) {
        if let Role::Leading(leader) = std::mem::replace(&mut self.role, role) {
            tracing::info!("no longer leading");
            leader.resign(io);
        }
    }

    fn on_committed(&mut self, io: &mut Io, index: u64, entry: Entry) {
        let outcome = self.ledger.apply(index, entry);
        self.store_at.get_or_insert(io.now + STORE_DELAY);
        let reign = self.ledger.cluster.reign.number;
        if let Role::TakingOver { propose_at, .. } = &mut self.role
            && self.ledger.cluster.reign.began.index == index
        {
            *propose_at = io.now;
        }
        match &mut self.role {
            Role::TakingOver { term, reign: mine, .. } if *mine == reign => {
                tracing::info!(term = *term, "leading");
                let leader = Leader::new(io, &self.ledger, *term, self.identity.clone(), &self.seeds);
                self.role = Role::Leading(Box::new(leader));
            }
            Role::Leading(leader) if leader.reign == reign => leader.on_applied(io, &self.ledger, outcome),
            Role::Leading(leader) => {
                let term = leader.term;
                self.take_over(io, term);
            }
            Role::TakingOver { .. } | Role::Following { .. } => {
                outcome.events.into_iter().for_each(|event| io.emit(event));
            }
        }
    }

    pub fn on_call(&mut self, io: &mut Io, id: CallId, actor: String, request: Request) {
        match &mut self.role {
            Role::Leading(leader) => leader.on_call(io, &self.ledger, id, actor, request),
            _ if self.early_calls.len() >= limits::CALLS => io.reply(id, Err(proposals::busy())),
            _ => self.early_calls.push_back((io.now + limits::COMMIT_DEADLINE, id, actor, request)),
        }
    }

    pub fn on_message(&mut self, io: &mut Io, from: NodeId, message: ToController) {
        match (&mut self.role, message) {
            (Role::Leading(leader), message) => leader.on_message(io, &self.ledger, from, message),
            (_, ToController::Knock | ToController::Heartbeat(_)) => io.tell_host(from, ToHost::Standby),
            _ => {}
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
        self.with_leader(|leader, ledger| leader.on_answered(io, ledger, addr, result));
    }

    pub fn on_discovered(&mut self, io: &mut Io, peer: NodeId, addr: Addr) {
        self.with_leader(|leader, ledger| leader.on_discovered(io, ledger, peer, addr));
    }

    pub fn on_problem(&mut self, io: &mut Io, peer: NodeId, problem: Error) {
        self.with_leader(|leader, ledger| leader.on_problem(io, ledger, peer, problem));
    }

    /// The process stood still, so the silence of others proves nothing.
    pub fn on_stall(&mut self, io: &Io) {
        self.with_leader(|leader, _| leader.fleet.listening_since = io.now);
    }

    pub fn flush(&mut self, io: &mut Io) {
        self.flush_early_calls(io);
        if let Role::Leading(leader) = &self.role
            && leader.proposals.is_overdue(io.now)
        {
            // The entry may yet be committed. A new reign settles it one way or the other.
            self.take_over(io, leader.term);
        }
        match &mut self.role {
            Role::Leading(leader) => leader.flush(io, &self.ledger),
            Role::TakingOver { reign, propose_at, .. } if *propose_at <= io.now => {
                *propose_at = io.now + BEGIN_RETRY;
                let founding = Founding {
                    cluster: ClusterId(io.entropy.bytes()),
                    controllers: self.config.founders.clone(),
                    audit_span: self.config.audit_span,
                };
                proposals::propose(
                    io,
                    *reign,
                    Body::Begin { after: self.ledger.cluster.reign.began, founding },
                );
            }
            Role::TakingOver { .. } | Role::Following { .. } => {}
        }
        if let Some((_, index)) = self.storing.take_if(|(ticket, _)| io.journal.is_durable(*ticket)) {
            io.effects.push_back(Effect::Log(LogCommand::Compact { index }));
        }
        if self.store_at.is_some_and(|at| at <= io.now) {
            self.store_ledger(io);
        }
    }

    fn flush_early_calls(&mut self, io: &mut Io) {
        let undecided = matches!(self.role, Role::TakingOver { .. } | Role::Following { leader: None });
        while let Some((_, id, actor, request)) =
            self.early_calls.pop_front_if(|call| !undecided || call.0 <= io.now)
        {
            let why = match &mut self.role {
                Role::Leading(leader) => {
                    leader.on_call(io, &self.ledger, id, actor, request);
                    continue;
                }
                Role::Following { leader: Some(leader) } => format!("{leader} does"),
                _ => "no leader was found in time".to_owned(),
            };
            io.reply(id, Err(ErrorCode::NotLeader.with(format!("this controller does not lead; {why}"))));
        }
    }

    pub fn store_ledger(&mut self, io: &mut Io) {
        if self.store_at.take().is_some() {
            self.ledger.flush(&mut io.journal);
            self.storing.get_or_insert((io.journal.latest(), self.ledger.cluster.version.index));
        }
    }

    pub fn deadline(&self) -> Option<Instant> {
        let role = match &self.role {
            Role::Following { .. } => None,
            Role::TakingOver { propose_at, .. } => Some(*propose_at),
            Role::Leading(leader) => leader.deadline(),
        };
        [role, self.store_at, self.early_calls.front().map(|call| call.0)].into_iter().flatten().min()
    }

    pub fn footprint(&self) -> usize {
        self.early_calls.len() + if let Role::Leading(leader) = &self.role { leader.footprint() } else { 0 }
    }
}
