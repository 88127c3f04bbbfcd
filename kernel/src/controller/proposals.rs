//! The leader's way to the log: one entry in flight, and everything that waits shares the next.

use std::collections::VecDeque;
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

#[derive(Debug, Default)]
pub(crate) struct Proposals {
    /// What is left of a plan that was too large for one entry.
    planned: VecDeque<Command>,
    queue: VecDeque<(Option<String>, Command, Waiter)>,
    in_flight: Option<(Instant, Vec<Waiter>)>,
    proposed_at: Instant,
    /// How many commands the next entry waits for, and until when.
    gathering: Option<(usize, Instant)>,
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
}

impl Proposals {
    pub fn push(&mut self, actor: Option<String>, command: Command, waiter: Waiter) {
        self.queue.push_back((actor, command, waiter));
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

    /// A new plan is made only from a ledger that has all of the last.
    pub fn wants_plan(&self) -> bool {
        self.planned.is_empty()
    }

    pub fn is_idle(&self) -> bool {
        self.in_flight.is_none() && self.gathering.is_none()
    }

    /// The plan goes first, in as many entries as it takes, so it meets exactly the ledger that it was made from.
    pub fn propose(
        &mut self,
        io: &mut Io,
        leadership: u64,
        seq: u64,
        plan: Vec<Command>,
        entry_bytes: usize,
    ) {
        self.planned.extend(plan);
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
            let asker = actor.map(|actor| Asker { actor, call: waiter.caller().map(|caller| caller.call) });
            commands.push((asker, command));
            waiters.push(waiter);
        }
        if !commands.is_empty() {
            self.in_flight = Some((io.now + limits::COMMIT_DEADLINE, waiters));
            self.proposed_at = io.now;
            propose(io, leadership, Body::Commands { seq, commands });
        }
    }

    /// The entry in flight has been applied.
    ///
    /// Busy callers come back as soon as they are answered. If the next entry left at once they would just
    /// miss it, and two halves of them would take turns. So it waits for them, for a part of a commit.
    pub fn landed(&mut self, now: Instant) -> Vec<Waiter> {
        let waiters = self.in_flight.take().map(|(_, waiters)| waiters).unwrap_or_default();
        let callers = waiters.iter().filter_map(Waiter::caller).count();
        let wait = LONGEST_WAIT.min((now - self.proposed_at) / 2);
        self.gathering = (callers >= CROWD).then_some((callers + self.queue.len(), now + wait));
        waiters
    }

    /// Whether the next entry may be made now.
    pub fn is_due(&mut self, now: Instant) -> bool {
        self.gathering.take_if(|(commands, until)| self.queue.len() >= *commands || now >= *until);
        self.is_idle()
    }

    pub fn gathers_until(&self) -> Option<Instant> {
        self.gathering.map(|(_, until)| until)
    }

    pub fn deadline(&self) -> Option<Instant> {
        self.in_flight.as_ref().map(|(deadline, _)| *deadline)
    }

    pub fn is_overdue(&self, now: Instant) -> bool {
        self.deadline().is_some_and(|deadline| deadline <= now)
    }

    /// The entry in flight waits for a disk, however long that takes. Its callers cannot.
    pub fn stall(&mut self, io: &mut Io, why: &Error) {
        let doubt = ErrorCode::Unconfirmed.with(format!("the change may yet take effect: {why}"));
        if let Some((deadline, waiters)) = &mut self.in_flight {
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
    }

    /// Callers try again under the next leadership, by when the entry in flight has counted or never will.
    pub fn abandon(self, io: &mut Io) {
        let waiters = self
            .in_flight
            .into_iter()
            .flat_map(|(_, waiters)| waiters)
            .chain(self.queue.into_iter().map(|(_, _, waiter)| waiter));
        for caller in waiters.filter_map(|waiter| waiter.caller()) {
            io.answer(caller, Err(deposed()));
        }
    }
}

impl Waiter {
    fn caller(&self) -> Option<Caller> {
        if let Self::Call(caller) | Self::Sync(caller, _) = self { Some(*caller) } else { None }
    }
}

pub(crate) fn propose(io: &mut Io, leadership: u64, body: Body) {
    let bytes = numbered::encode(Kind::Entry, &Entry { leadership, time_ms: io.wall_ms, body });
    io.push(Effect::Log(LogCommand::Propose(bytes)));
}
