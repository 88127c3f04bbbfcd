//! The leader's way to the log.
//!
//! A plan must meet exactly the ledger that it was made from, so one is made only while no entry is in flight. Calls are
//! checked as they are applied, so their entries may follow others that are still in flight. That puts off the next plan,
//! and is allowed for longer the more often plans have come out empty.

use std::collections::{BTreeSet, VecDeque};
use std::time::Duration;

use crate::base::codec::Kind;
use crate::base::{Addr, Error, ErrorCode, Instant, NodeId};
use crate::cluster::{deposed, refused};
use crate::features::trust::Scope;
use crate::format::numbered;
use crate::io::Io;
use crate::ledger::{Asker, Body, Command, Entry};
use crate::limits;
use crate::model::{Caller, Session};
use crate::port::{Effect, LogCommand};

/// With fewer callers than this, an entry never waits for more.
const CROWD: usize = 8;

const LONGEST_WAIT: Duration = Duration::from_millis(2);

/// A log that is faster than this is limited by the processors, and gains more from calls that share an entry.
const SLOW: Duration = Duration::from_millis(4);

/// Entries that overlap are spread so that about this many are in flight.
const DEPTH: u32 = 32;

/// The longest that calls put off a plan, in commits and in all.
const LONGEST_STREAK: u32 = 64;
const LONGEST_DELAY: Duration = Duration::from_secs(1);
/// For commands, once a burst of them has passed.
const KEPT_ROOM: usize = 1024;

#[derive(Debug, Default)]
pub(crate) struct Proposals {
    /// What is left of a plan that was too large for one entry.
    planned: VecDeque<Command>,
    queue: VecDeque<(Option<String>, Command, Waiter)>,
    in_flight: VecDeque<InFlight>,
    /// The hosts that have a request in the queue or in flight.
    asking: BTreeSet<NodeId>,
    /// Bytes of state in the queue.
    queued_state: usize,
    /// How long the disks and the links take to commit an entry, as small ones show. It follows them down at once, and up by steps.
    latency: Duration,
    /// For how many commits the entries may overlap after the next plan, and until when they may now.
    streak: u32,
    overlaps_until: Instant,
    /// An entry has been applied since the last plan.
    has_landed: bool,
    /// How many commands the next entry waits for, and until when.
    gathering: Option<(usize, Instant)>,
}

#[derive(Debug)]
struct InFlight {
    proposed_at: Instant,
    deadline: Instant,
    waiters: Vec<Waiter>,
    state_bytes: usize,
}

/// Who waits for a command's result.
#[derive(Debug)]
pub(crate) enum Waiter {
    Nobody,
    Call(Caller),
    /// A call that goes on to wait for dials.
    Sync(Caller, Scope),
    Answer(Addr),
    Join(NodeId, Session),
    Inventory(NodeId),
}

impl Proposals {
    pub fn push(&mut self, actor: Option<String>, command: Command, waiter: Waiter) {
        self.asking.extend(waiter.host());
        self.queued_state += state_bytes(&command);
        self.queue.push_back((actor, command, waiter));
    }

    /// A host asks again until the ledger has its request, so behind a slow log its copies would fill the queue.
    pub fn has_room_for(&self, host: NodeId) -> bool {
        !self.is_full() && !self.asking.contains(&host)
    }

    /// Bytes of state that wait, or are in flight.
    pub fn state_backlog(&self) -> usize {
        self.queued_state + self.in_flight.iter().map(|entry| entry.state_bytes).sum::<usize>()
    }

    /// For a command that nobody waits for, and that can be dropped if too many do.
    pub fn offer(&mut self, command: Command) {
        if !self.is_full() {
            self.push(None, command, Waiter::Nobody);
        }
    }

    pub fn is_full(&self) -> bool {
        self.len() >= limits::CALLS
    }

    pub fn len(&self) -> usize {
        self.planned.len() + self.queue.len()
    }

    /// A new plan is made only from a ledger that has all of the last, and all that was proposed since.
    pub fn wants_plan(&self) -> bool {
        self.planned.is_empty() && self.in_flight.is_empty()
    }

    pub fn is_idle(&self) -> bool {
        self.in_flight.is_empty() && self.gathering.is_none()
    }

    /// The plan goes first, in as many entries as it takes.
    pub fn on_plan(&mut self, now: Instant, plan: Vec<Command>) {
        if !plan.is_empty() {
            self.streak = 0;
        } else if self.has_landed {
            self.streak = (self.streak * 2).clamp(1, LONGEST_STREAK);
        }
        self.has_landed = false;
        self.overlaps_until = now
            + if self.overlaps() { LONGEST_DELAY.min(self.latency * self.streak) } else { Duration::ZERO };
        self.planned.extend(plan);
    }

    /// Makes the next entry, if any command waits. `applied` is the number of the leadership's last entry in the ledger.
    pub fn propose(&mut self, io: &mut Io, leadership: u64, applied: u64, entry_bytes: usize) {
        let mut bytes = 0;
        let mut fits = |command: &Command| {
            let first = bytes == 0;
            bytes += numbered::size(command);
            first || bytes <= entry_bytes
        };
        let mut commands = Vec::new();
        let mut waiters = Vec::new();
        while let Some(command) = self.planned.pop_front_if(|command| fits(command)) {
            commands.push((None, command));
            waiters.push(Waiter::Nobody);
        }
        let most = if self.planned.is_empty() { commands.len() + limits::COMMANDS_PER_ENTRY } else { 0 };
        while commands.len() < most
            && let Some((actor, command, waiter)) = self.queue.pop_front_if(|(_, command, _)| fits(command))
        {
            let asker = actor.map(|actor| Asker {
                actor,
                call: waiter.caller().map(|caller| caller.call),
                operator: waiter.caller().and_then(|caller| caller.operator),
            });
            commands.push((asker, command));
            waiters.push(waiter);
        }
        if self.queue.is_empty() {
            self.queue.shrink_to(KEPT_ROOM);
        }
        if !commands.is_empty() {
            let deadline = io.now + limits::COMMIT_DEADLINE;
            let state_bytes = commands.iter().map(|(_, command)| state_bytes(command)).sum();
            self.queued_state -= state_bytes;
            self.in_flight.push_back(InFlight { proposed_at: io.now, deadline, waiters, state_bytes });
            propose(io, leadership, Body::Commands { seq: applied + self.in_flight.len() as u64, commands });
        }
    }

    /// The oldest entry in flight has been applied.
    ///
    /// Busy callers come back as soon as they are answered. If the next entry left at once and none could follow it, they
    /// would just miss it, and two halves of them would take turns. So it waits for them, for a part of a commit.
    pub fn landed(&mut self, now: Instant) -> Vec<Waiter> {
        let Some(InFlight { proposed_at, waiters, .. }) = self.in_flight.pop_front() else {
            return Vec::new();
        };
        for host in waiters.iter().filter_map(Waiter::host) {
            self.asking.remove(&host);
        }
        let took = now - proposed_at;
        if waiters.len() < CROWD {
            self.latency = took.min(SLOW.max(self.latency * 2));
        }
        self.has_landed = true;
        let callers = waiters.iter().filter_map(Waiter::caller).count();
        if callers >= CROWD && self.in_flight.is_empty() && !self.overlaps() {
            self.gathering = Some((callers + self.queue.len(), now + LONGEST_WAIT.min(took / 2)));
        }
        waiters
    }

    fn overlaps(&self) -> bool {
        self.streak > 0 && self.latency > SLOW
    }

    /// When an entry may follow those in flight, if there is a command for it.
    fn follows_at(&self, now: Instant) -> Option<Instant> {
        let at = self.in_flight.back()?.proposed_at + self.latency / DEPTH;
        let has_room = self.in_flight.len() < 2 * DEPTH as usize && at.max(now) < self.overlaps_until;
        (has_room && self.len() > 0).then_some(at)
    }

    /// Whether the next entry may be made now.
    pub fn is_due(&mut self, now: Instant) -> bool {
        self.gathering.take_if(|(commands, until)| self.queue.len() >= *commands || now >= *until);
        self.is_idle() || self.follows_at(now).is_some_and(|at| at <= now)
    }

    /// When the next entry may be made, unless that waits for a commit.
    pub fn due_at(&self, now: Instant) -> Option<Instant> {
        self.gathering.map(|(_, until)| until).or(self.follows_at(now))
    }

    pub fn is_overdue(&self, now: Instant) -> bool {
        self.in_flight.front().is_some_and(|entry| entry.deadline <= now)
    }

    /// The entries in flight wait for a disk, however long that takes. Their callers cannot.
    pub fn stall(&mut self, io: &mut Io, why: &Error) {
        let doubt = ErrorCode::Unconfirmed.with(format!("the change may yet take effect: {why}"));
        self.overlaps_until = io.now;
        for InFlight { deadline, waiters, .. } in &mut self.in_flight {
            *deadline = io.now + limits::COMMIT_DEADLINE;
            for waiter in waiters {
                if let Some(caller) = waiter.caller() {
                    *waiter = Waiter::Nobody;
                    io.answer(caller, Err(doubt.clone()));
                }
            }
        }
        self.queue.retain(|(_, _, waiter)| {
            waiter.caller().map(|caller| io.answer(caller, Err(refused(why)))).is_none()
        });
        // Each write of state had a caller.
        self.queued_state = 0;
    }

    /// Callers try again under the next leadership, by when each entry in flight has counted or never will.
    pub fn abandon(self, io: &mut Io) {
        let waiters = self
            .in_flight
            .into_iter()
            .flat_map(|entry| entry.waiters)
            .chain(self.queue.into_iter().map(|(_, _, waiter)| waiter));
        for caller in waiters.filter_map(|waiter| waiter.caller()) {
            io.answer(caller, Err(deposed()));
        }
    }
}

impl Waiter {
    fn host(&self) -> Option<NodeId> {
        if let Self::Join(host, _) | Self::Inventory(host) = self { Some(*host) } else { None }
    }

    fn caller(&self) -> Option<Caller> {
        if let Self::Call(caller) | Self::Sync(caller, _) = self { Some(*caller) } else { None }
    }
}

fn state_bytes(command: &Command) -> usize {
    if let Command::State(command) = command { numbered::size(command) } else { 0 }
}

pub(crate) fn propose(io: &mut Io, leadership: u64, body: Body) {
    let bytes = numbered::encode(Kind::Entry, &Entry { leadership, time_ms: io.wall_ms, body });
    io.push(Effect::Log(LogCommand::Propose(bytes)));
}
