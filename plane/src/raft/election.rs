//! Who is alive: when to hold an election, and whether a leader still has its quorum.
//!
//! openraft 0.9 has no pre-vote, so a controller that comes back from a partition would depose a healthy
//! leader. Its leader never notices a lost quorum. And it confirms leadership in the task that waits for
//! the disk, so a full disk would end every lease. This adds all three, with no I/O of its own.

use std::collections::{BTreeMap, BTreeSet, VecDeque};
use std::time::Duration;

use moorline_kernel::base::ErrorCode;
use moorline_kernel::port::LogEvent;
use openraft::{LeaderId, LogId, Vote};
use serde::{Deserialize, Serialize};
use tokio::time::Instant;

use super::format::{Position, StoredVote};
use super::types::Voter;

const BEAT: Duration = Duration::from_millis(200);
/// The silence after which a leader is given up, by itself and by the others.
pub(super) const SILENCE: Duration = Duration::from_millis(1000);
/// The most that is added at random before an election, or between tries at one.
const JITTER: Duration = Duration::from_millis(300);
/// How often the time that an election is given may double.
const DOUBLINGS: u32 = 3;

#[derive(Serialize, Deserialize)]
pub(super) enum ElectionMessage {
    /// A leader that cannot commit still asks who is there, but `claims` nothing, so others may elect.
    Alive {
        round: u64,
        vote: StoredVote,
        claims: bool,
    },
    /// `outvoted` says that the sender has since voted for a later leader.
    Here {
        round: u64,
        outvoted: bool,
        stalled: bool,
    },
    PreVote {
        round: u64,
        last: Option<Position>,
    },
    PreVoteGranted {
        round: u64,
    },
}

/// What openraft and the disk are doing.
pub(super) struct Facts {
    pub me: Voter,
    /// Set before a vote is stored, and so before anyone can count it.
    pub vote: Vote<Voter>,
    pub leads: bool,
    pub last: Option<LogId<Voter>>,
    /// Two sets while the membership changes.
    pub voters: Vec<BTreeSet<Voter>>,
    pub members: BTreeSet<Voter>,
    /// Why this node cannot write.
    pub stalled: Option<String>,
}

impl Facts {
    fn is_quorum(&self, counts: impl Fn(Voter) -> bool) -> bool {
        !self.voters.is_empty()
            && self.voters.iter().all(|set| set.iter().filter(|v| counts(**v)).count() > set.len() / 2)
    }

    fn others(&self) -> impl Iterator<Item = Voter> {
        self.members.iter().copied().filter(|member| *member != self.me)
    }
}

pub(super) enum Action {
    Send(Voter, ElectionMessage),
    Tell(LogEvent),
    Elect,
    /// Has openraft send an empty append, which spreads the commit index and finds a later leader.
    Heartbeat,
}

#[derive(Clone, Copy, PartialEq)]
enum VolumeProgress {
    Leading { term: u64 },
    Following(Option<Voter>),
}

struct Round {
    number: u64,
    began: Instant,
    vote: Vote<Voter>,
    confirms: Option<u64>,
    here: BTreeSet<Voter>,
}

/// An election waits for four writes, one after another. On slow disks, each would be cut short by the next for
/// ever, unless those that fail made the next more patient.
struct Ballot {
    /// Whom this node last voted for. Absent until the first step.
    candidate: Option<LeaderId<Voter>>,
    /// The elections that it has voted in since it last knew a leader.
    undecided: u32,
    /// Until then it helps to start no other.
    open_until: Instant,
}

impl Ballot {
    fn stretch(&self, time: Duration) -> Duration {
        time * (1 << self.undecided.min(DOUBLINGS))
    }
}

pub(super) struct Election {
    pub actions: Vec<Action>,
    next_round: u64,
    rounds: VecDeque<Round>,
    beat_at: Instant,
    /// When the last round that each answered began, under which vote, and whether it could write.
    heard: BTreeMap<Voter, (Instant, Vote<Voter>, bool)>,
    /// The leader whose claim was last heard, and when.
    leader: Option<(Voter, Instant)>,
    elect_at: Instant,
    poll: Option<(u64, BTreeSet<Voter>)>,
    ballot: Ballot,
    told: (VolumeProgress, bool),
    /// Until then it claims nothing, so that another is elected.
    yields_until: Instant,
}

impl Election {
    /// `random` keeps this start's rounds, and its timing, apart from any other's.
    pub fn new(now: Instant, random: u64, alone: bool) -> Self {
        let told = (VolumeProgress::Following(None), false);
        let mut election = Self {
            actions: Default::default(),
            next_round: random >> 1,
            rounds: Default::default(),
            beat_at: now,
            heard: Default::default(),
            leader: None,
            elect_at: now,
            poll: None,
            ballot: Ballot { candidate: None, undecided: 0, open_until: now },
            yields_until: now,
            told,
        };
        if !alone {
            election.postpone(now, SILENCE);
        }
        election
    }

    fn postpone(&mut self, now: Instant, by: Duration) {
        self.next_round += 1;
        let scrambled = (self.next_round.wrapping_mul(0x9e37_79b9_7f4a_7c15) >> 56) as u32;
        self.elect_at = self.elect_at.max(now + by + JITTER * scrambled / 256);
    }

    /// A new vote, for itself or for another, opens an election. A committed one is for its winner.
    fn note_vote(&mut self, now: Instant, facts: &Facts) {
        let candidate = facts.vote.leader_id;
        let new = self.ballot.candidate.replace(candidate).is_some_and(|last| last != candidate);
        if new && !facts.vote.committed {
            let patience = self.ballot.stretch(SILENCE);
            self.ballot.open_until = now + patience;
            self.poll = None;
            self.ballot.undecided += 1;
            self.postpone(now, patience);
        }
    }

    /// There is a leader, so the next election comes after the usual silence, however long this one was given.
    fn close_ballot(&mut self, now: Instant) {
        if std::mem::take(&mut self.ballot.undecided) > 0 {
            self.ballot.open_until = now;
            self.elect_at = now;
        }
        self.postpone(now, SILENCE);
    }

    pub fn give_way(&mut self, now: Instant) {
        self.yields_until = now + SILENCE * 3;
    }

    fn is_leading(&self) -> bool {
        matches!(self.told.0, VolumeProgress::Leading { .. })
    }

    /// Asks a quorum, now, whether this node still leads in `term`.
    pub fn confirm(&mut self, now: Instant, facts: &Facts, id: u64, term: u64) {
        match self.told.0 == (VolumeProgress::Leading { term })
            && facts.leads
            && facts.vote.leader_id.term == term
        {
            true => self.begin_round(now, facts, Some(id)),
            false => self.actions.push(Action::Tell(LogEvent::Confirmed { id, leading: false })),
        }
    }

    fn begin_round(&mut self, now: Instant, facts: &Facts, confirms: Option<u64>) {
        self.next_round += 1;
        let round = self.next_round;
        let vote = facts.vote;
        let claims = self.is_leading();
        self.rounds.push_back(Round { number: round, began: now, vote, confirms, here: [facts.me].into() });
        self.actions.extend(
            facts
                .others()
                .map(|to| Action::Send(to, ElectionMessage::Alive { round, vote: (&vote).into(), claims })),
        );
    }

    pub fn on_message(&mut self, now: Instant, facts: &Facts, from: Voter, beat: ElectionMessage) {
        match beat {
            ElectionMessage::Alive { round, vote, claims } => {
                let outvoted = facts.vote.leader_id > Vote::from(vote).leader_id;
                if claims && !outvoted {
                    self.leader = Some((from, now));
                    self.poll = None;
                    self.close_ballot(now);
                }
                self.actions.push(Action::Send(
                    from,
                    ElectionMessage::Here { round, outvoted, stalled: facts.stalled.is_some() },
                ));
            }
            ElectionMessage::Here { outvoted: true, .. } => self.actions.push(Action::Heartbeat),
            ElectionMessage::Here { round, stalled, .. } => {
                if let Some(round) = self.rounds.iter_mut().find(|asked| asked.number == round) {
                    round.here.insert(from);
                    self.heard.insert(from, (round.began, round.vote, !stalled));
                }
            }
            ElectionMessage::PreVote { round, last } => {
                let content = self.is_leading()
                    || now < self.ballot.open_until
                    || self.leader.is_some_and(|(_, at)| now < at + SILENCE - BEAT / 2);
                if !content && facts.stalled.is_none() && last.map(Into::into) >= facts.last {
                    self.postpone(now, self.ballot.stretch(BEAT));
                    self.actions.push(Action::Send(from, ElectionMessage::PreVoteGranted { round }));
                }
            }
            ElectionMessage::PreVoteGranted { round } => {
                if let Some((asked, willing)) = &mut self.poll
                    && *asked == round
                {
                    willing.insert(from);
                }
            }
        }
    }

    /// Call it after every input, and by the time that it returns.
    pub fn step(&mut self, now: Instant, facts: &Facts) -> Instant {
        let was_leading = self.is_leading();
        self.report(now, facts);
        self.note_vote(now, facts);
        if facts.leads && (self.beat_at <= now || self.is_leading() != was_leading) {
            self.beat_at = now + BEAT;
            self.begin_round(now, facts, None);
            self.actions.extend((self.is_leading() && facts.members.len() > 1).then_some(Action::Heartbeat));
            self.close_ballot(now);
        }
        for round in &mut self.rounds {
            let confirmed = facts.vote == round.vote && facts.is_quorum(|voter| round.here.contains(&voter));
            if let Some(id) = round.confirms.take_if(|_| confirmed || round.began + SILENCE <= now) {
                self.actions.push(Action::Tell(LogEvent::Confirmed { id, leading: confirmed }));
            }
        }
        self.rounds.retain(|round| round.began + SILENCE > now && round.here.len() < facts.members.len());
        self.heard.retain(|voter, _| facts.members.contains(voter));
        if facts.leads {
            return self.beat_at;
        }
        if self.elect_at <= now {
            self.postpone(now, BEAT);
            let round = self.next_round;
            let last = facts.last.map(Into::into);
            if facts.stalled.is_none() && facts.voters.iter().any(|set| set.contains(&facts.me)) {
                self.poll = Some((round, [facts.me].into()));
                self.actions.extend(
                    facts.others().map(|to| Action::Send(to, ElectionMessage::PreVote { round, last })),
                );
            }
        }
        if self.poll.take_if(|(_, willing)| facts.is_quorum(|voter| willing.contains(&voter))).is_some() {
            self.postpone(now, SILENCE / 2);
            self.actions.push(Action::Elect);
        }
        self.elect_at.min(now + BEAT)
    }

    /// Tells the kernel who leads, and whether anything can be committed.
    fn report(&mut self, now: Instant, facts: &Facts) {
        let writes = |voter| match self.heard.get(&voter) {
            _ if voter == facts.me => Some(facts.stalled.is_none()),
            Some(&(at, vote, writes)) if vote == facts.vote && now < at + SILENCE + BEAT => Some(writes),
            _ => None,
        };
        let can_commit = facts.is_quorum(|voter| writes(voter) == Some(true));
        // A leader with a full disk steps down if the others can commit without it. If not, it stays, to keep leases
        // alive.
        let gives_way = (facts.stalled.is_some() && can_commit) || now < self.yields_until;
        let standing = match facts.leads && facts.is_quorum(|voter| writes(voter).is_some()) && !gives_way {
            true => VolumeProgress::Leading { term: facts.vote.leader_id.term },
            false => VolumeProgress::Following(
                self.leader.filter(|(_, at)| now < *at + SILENCE).map(|(leader, _)| leader),
            ),
        };
        let stalled = match standing {
            VolumeProgress::Leading { .. } => !can_commit,
            VolumeProgress::Following(_) => facts.stalled.is_some(),
        };
        let told = std::mem::replace(&mut self.told, (standing, stalled));
        if told.0 != standing {
            self.actions.push(Action::Tell(match standing {
                VolumeProgress::Leading { term } => LogEvent::Leading { term },
                VolumeProgress::Following(leader) => {
                    LogEvent::Following { leader: leader.and_then(Voter::id) }
                }
            }));
        }
        if told.1 != stalled {
            let why = facts
                .stalled
                .as_deref()
                .unwrap_or("too many of the other controllers cannot write to their disks");
            self.actions.push(Action::Tell(LogEvent::Stalled(stalled.then(|| ErrorCode::Io.with(why)))));
        }
    }
}

#[cfg(test)]
mod tests;
