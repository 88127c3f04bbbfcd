//! The leader's way to the log: one entry in flight, and everything that waits shares the next.

use std::collections::VecDeque;
use std::time::Duration;

use crate::base::codec::{self, Kind};
use crate::base::{Addr, Error, ErrorCode, Instant, NodeId};
use crate::io::Io;
use crate::ledger::{Asker, Body, Caller, Command, Entry};
use crate::limits;
use crate::model::Selector;
use crate::port::{Effect, LogCommand};
use crate::wire::Session;

/// With fewer callers than this, an entry never waits for more.
const CROWD: usize = 8;
const LONGEST_WAIT: Duration = Duration::from_millis(2);

#[derive(Debug, Default)]
pub(super) struct Proposals {
    /// What is left of a plan that was too large for one entry.
    planned: VecDeque<Command>,
    queue: VecDeque<(Option<String>, Command, Origin)>,
    in_flight: Option<(Instant, Vec<Origin>)>,
    proposed_at: Instant,
    /// How many commands the next entry waits for, and until when.
    gathering: Option<(usize, Instant)>,
}

/// Who waits for a command's result.
#[derive(Debug)]
pub(super) enum Origin {
    Nobody,
    Call(Caller),
    /// A call that goes on to wait for dials.
    Sync(Caller, Scope),
    Answer(Addr),
    Join(NodeId, Session),
}

/// The entries that a call waits for.
#[derive(Debug)]
pub(super) enum Scope {
    All,
    One(Selector),
    None,
}

impl Proposals {
    pub fn push(&mut self, actor: Option<String>, command: Command, origin: Origin) {
        self.queue.push_back((actor, command, origin));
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
            bytes += codec::size(command);
            first || bytes <= entry_bytes
        };
        let (mut commands, mut origins) = (Vec::new(), Vec::new());
        while let Some(command) = self.planned.pop_front_if(|command| fits(command)) {
            commands.push((None, command));
            origins.push(Origin::Nobody);
        }
        let most = if self.planned.is_empty() { commands.len() + limits::COMMANDS_PER_ENTRY } else { 0 };
        while commands.len() < most
            && let Some((actor, command, origin)) = self.queue.pop_front_if(|(_, command, _)| fits(command))
        {
            let asker = actor.map(|actor| Asker { actor, call: origin.caller().map(|caller| caller.call) });
            commands.push((asker, command));
            origins.push(origin);
        }
        if !commands.is_empty() {
            self.in_flight = Some((io.now + limits::COMMIT_DEADLINE, origins));
            self.proposed_at = io.now;
            propose(io, leadership, Body::Commands { seq, commands });
        }
    }

    /// The entry in flight has been applied.
    ///
    /// Busy callers come back as soon as they are answered. If the next entry left at once they would just
    /// miss it, and two halves of them would take turns. So it waits for them, for a part of a commit.
    pub fn landed(&mut self, now: Instant) -> Vec<Origin> {
        let origins = self.in_flight.take().map(|(_, origins)| origins).unwrap_or_default();
        let callers = origins.iter().filter_map(Origin::caller).count();
        let wait = LONGEST_WAIT.min((now - self.proposed_at) / 2);
        self.gathering = (callers >= CROWD).then_some((callers + self.queue.len(), now + wait));
        origins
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
        if let Some((deadline, origins)) = &mut self.in_flight {
            *deadline = io.now + limits::COMMIT_DEADLINE;
            for origin in origins {
                if let Some(caller) = origin.caller() {
                    *origin = Origin::Nobody;
                    io.answer(caller, Err(doubt.clone()));
                }
            }
        }
        self.queue.retain(|(_, _, origin)| {
            origin.caller().map(|caller| io.answer(caller, Err(refused(why)))).is_none()
        });
    }

    /// Callers try again under the next leadership, by when the entry in flight has counted or never will.
    pub fn abandon(self, io: &mut Io) {
        let origins = self
            .in_flight
            .into_iter()
            .flat_map(|(_, origins)| origins)
            .chain(self.queue.into_iter().map(|(_, _, origin)| origin));
        origins.filter_map(|origin| origin.caller()).for_each(|caller| io.answer(caller, Err(deposed())));
    }
}

impl Origin {
    fn caller(&self) -> Option<Caller> {
        if let Self::Call(caller) | Self::Sync(caller, _) = self { Some(*caller) } else { None }
    }
}

pub(super) fn refused(stalled: &Error) -> Error {
    stalled.code().with(format!("nothing was changed: {stalled}"))
}

pub(super) fn propose(io: &mut Io, leadership: u64, body: Body) {
    let bytes = codec::encode(Kind::Entry, &Entry { leadership, time_ms: io.wall_ms, body });
    io.effects.push_back(Effect::Log(LogCommand::Propose(bytes)));
}

pub(super) fn busy() -> Error {
    ErrorCode::Busy.with(format!("{} calls are waiting already", limits::CALLS))
}

pub(super) fn deposed() -> Error {
    ErrorCode::NotLeader.with("this controller does not lead")
}
