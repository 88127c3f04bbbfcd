//! The leader's way to the log: one entry in flight, and everything that waits shares the next.

use std::collections::VecDeque;

use crate::base::codec::{self, Kind};
use crate::base::{Addr, Error, ErrorCode, Instant};
use crate::io::Io;
use crate::ledger::{Body, Command, Entry};
use crate::limits;
use crate::model::Selector;
use crate::port::{CallId, Effect, LogCommand};

#[derive(Debug, Default)]
pub(super) struct Proposals {
    queue: VecDeque<(Option<String>, Command, Origin)>,
    in_flight: Option<(Instant, Vec<Origin>)>,
}

/// Who waits for a command's result.
#[derive(Debug)]
pub(super) enum Origin {
    Nobody,
    Call(CallId),
    /// A call that goes on to wait for dials.
    Sync(CallId, Scope),
    Answer(Addr),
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
        self.queue.len()
    }

    pub fn is_idle(&self) -> bool {
        self.in_flight.is_none()
    }

    /// The plan goes first, so it meets exactly the ledger that it was made from.
    pub fn propose(&mut self, io: &mut Io, reign: u64, seq: u64, plan: Vec<Command>) {
        let queued = self.queue.drain(..self.queue.len().min(limits::COMMANDS_PER_ENTRY));
        let all = plan.into_iter().map(|command| (None, command, Origin::Nobody)).chain(queued);
        let (commands, origins): (Vec<_>, Vec<_>) =
            all.map(|(actor, command, origin)| ((actor, command), origin)).unzip();
        if !commands.is_empty() {
            self.in_flight = Some((io.now + limits::COMMIT_DEADLINE, origins));
            propose(io, reign, Body::Commands { seq, commands });
        }
    }

    /// The entry in flight has been applied.
    pub fn landed(&mut self) -> Vec<Origin> {
        self.in_flight.take().map(|(_, origins)| origins).unwrap_or_default()
    }

    pub fn deadline(&self) -> Option<Instant> {
        self.in_flight.as_ref().map(|(deadline, _)| *deadline)
    }

    pub fn is_overdue(&self, now: Instant) -> bool {
        self.deadline().is_some_and(|deadline| deadline <= now)
    }

    pub fn abandon(mut self, io: &mut Io) {
        let unconfirmed = ErrorCode::Unconfirmed
            .with("the log did not confirm the change, which may or may not take effect; look, or ask again");
        let proposed = self.landed().into_iter().map(|origin| (origin, unconfirmed.clone()));
        for (origin, error) in
            proposed.chain(self.queue.into_iter().map(|(_, _, origin)| (origin, deposed())))
        {
            if let Origin::Call(id) | Origin::Sync(id, _) = origin {
                io.reply(id, Err(error));
            }
        }
    }
}

pub(super) fn propose(io: &mut Io, reign: u64, body: Body) {
    let bytes = codec::encode(Kind::Entry, &Entry { reign, time_ms: io.wall_ms, body });
    io.effects.push_back(Effect::Log(LogCommand::Propose(bytes)));
}

pub(super) fn busy() -> Error {
    ErrorCode::Busy.with(format!("{} calls are waiting already", limits::CALLS))
}

pub(super) fn deposed() -> Error {
    ErrorCode::NotLeader.with("this controller stopped leading; nothing was changed")
}
