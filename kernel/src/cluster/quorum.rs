//! What a leader may do only once a quorum has confirmed that it still leads: answer a read, hand
//! out a secret, and grant a lease.
//!
//! A host counts its lease from when it sent the heartbeat that asked. The leader grants only after a
//! quorum has confirmed it, in a round that began after the heartbeat arrived, so any later leader
//! took over after the lease began. Each leader then waits a whole lease from its own last grant, or
//! from its own start, and so outwaits every lease that any leader gave.

use std::collections::{BTreeMap, VecDeque};
use std::time::Duration;

use super::handling::deposed;
use crate::api::Reply;
use crate::base::{Error, Instant, NodeId};
use crate::io::Io;
use crate::limits;
use crate::model::{Caller, Fence, Session};
use crate::port::{Effect, LogCommand};
use crate::wire::ToHost;

/// A slow round does not hold up the next for longer than this.
const OVERLAP: Duration = Duration::from_millis(200);

/// All that waits for one confirmation.
#[derive(Debug, Default)]
pub(crate) struct Round {
    pub leases: BTreeMap<NodeId, (Session, u64)>,
    pub secrets: BTreeMap<NodeId, (Session, Vec<Fence>)>,
    pub grants: BTreeMap<NodeId, Session>,
    /// Worked out before the round began, and so true at a moment when this controller led.
    answers: Vec<(Caller, Result<Reply, Error>)>,
    /// The same, for hosts, which ask again if they get none.
    verdicts: BTreeMap<NodeId, ToHost>,
}

impl Round {
    fn abandon(self, io: &mut Io) {
        for (caller, _) in self.answers {
            io.answer(caller, Err(deposed()));
        }
    }
}

#[derive(Debug, Default)]
pub(crate) struct Quorum {
    waiting: Round,
    rounds: VecDeque<(u64, Instant, Round)>,
}

impl Quorum {
    pub fn request_lease(&mut self, host: NodeId, session: Session, seq: u64) {
        self.waiting.leases.insert(host, (session, seq));
    }

    pub fn request_secrets(&mut self, host: NodeId, session: Session, fences: Vec<Fence>) {
        self.waiting.secrets.insert(host, (session, fences));
    }

    pub fn confirm_grants(&mut self, host: NodeId, session: Session) {
        self.waiting.grants.insert(host, session);
    }

    pub fn answer(&mut self, caller: Caller, reply: Result<Reply, Error>) {
        self.waiting.answers.push((caller, reply));
    }

    pub fn tell(&mut self, host: NodeId, verdict: ToHost) {
        self.waiting.verdicts.insert(host, verdict);
    }

    pub fn flush(&mut self, io: &mut Io, term: u64) {
        let overdue = |round: &mut (u64, Instant, Round)| round.1 + limits::LEADERLESS <= io.now;
        if let Some((_, _, round)) = self.rounds.pop_front_if(overdue) {
            round.abandon(io);
        }
        let Round { leases, secrets, grants, answers, verdicts } = &self.waiting;
        let idle = leases.is_empty()
            && secrets.is_empty()
            && grants.is_empty()
            && answers.is_empty()
            && verdicts.is_empty();
        if idle || self.rounds.back().is_some_and(|(_, began, _)| io.now < *began + OVERLAP) {
            return;
        }
        // Random, so that an answer to an earlier leadership's round cannot pass for this one's.
        let id = io.entropy.u64();
        self.rounds.push_back((id, io.now, std::mem::take(&mut self.waiting)));
        io.push(Effect::Log(LogCommand::Confirm { id, term }));
    }

    /// Sends the round's answers. Returns it, for the rest to be granted, if this controller still leads.
    pub fn on_confirmed(&mut self, io: &mut Io, id: u64, leading: bool) -> Option<Round> {
        let position = self.rounds.iter().position(|round| round.0 == id)?;
        let (_, _, mut round) = self.rounds.remove(position)?;
        if !leading {
            round.abandon(io);
            return None;
        }
        for (caller, reply) in round.answers.drain(..) {
            io.answer(caller, reply);
        }
        for (host, verdict) in std::mem::take(&mut round.verdicts) {
            io.tell_host(host, verdict);
        }
        Some(round)
    }

    pub fn abandon(self, io: &mut Io) {
        for (_, _, round) in self.rounds {
            round.abandon(io);
        }
        self.waiting.abandon(io);
    }
}

/// How long a leader waits for a lease to be over, if no clock runs more than 4% fast or slow.
pub(crate) fn outwait(lease: Duration) -> Duration {
    lease + lease / 10 + Duration::from_millis(250)
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_fast_leader_outwaits_a_slow_host_with_time_to_spare_and_not_by_much() {
        for lease in [1, 15, 3600].map(Duration::from_secs) {
            let waited = outwait(lease).div_f64(1.04);
            let lasted = lease.div_f64(0.96);
            assert!(waited > lasted + Duration::from_millis(200), "{lease:?}");
            assert!(waited < lasted.mul_f64(1.02) + Duration::from_millis(250), "{lease:?}");
        }
    }
}
