//! What the kernel is told of who leads and whether anything can be committed, and when a leader makes way.
//!
//! openraft holds the elections. This only reads their outcome, with one exception: a follower knows its leader by
//! that leader's messages, since openraft stands still while a full disk refuses its vote.

use std::collections::{BTreeMap, BTreeSet};
use std::time::Duration;

use moorline_kernel::base::{ErrorCode, Instant};
use moorline_kernel::port::LogEvent;

use crate::message::Message;
use crate::output::Outputs;
use crate::types::{LogId, Membership, Metrics, Vote, Voter, is_quorum};

/// The silence after which another controller is given up, before it is stretched.
pub(crate) const SILENCE: Duration = Duration::from_millis(1100);

/// What openraft and the disk are doing.
pub(crate) struct Facts<'a> {
    pub now: Instant,
    pub silence: Duration,
    pub metrics: &'a Metrics,
    /// It was elected, and has not voted since.
    pub is_elected: bool,
    /// openraft's quorum check holds, so it takes proposals.
    pub has_quorum: bool,
    /// Why this node cannot write.
    pub stalled: Option<&'a str>,
}

impl Facts<'_> {
    fn membership(&self) -> &Membership {
        self.metrics.membership_config.membership()
    }

    /// How far the voter's log is durable, as the leader knows it.
    fn matched(&self, voter: Voter) -> Option<LogId> {
        *self.metrics.replication.as_ref()?.get(&voter)?
    }
}

#[derive(Clone, Copy, PartialEq)]
enum Role {
    Leading { term: u64 },
    Following(Option<Voter>),
}

/// What a peer last said of itself.
struct Peer {
    heard: Instant,
    stalled: bool,
    leaving: bool,
}

/// How far this node is with its orderly stop.
#[derive(Clone, Copy, PartialEq)]
enum Leaving {
    Asked,
    /// Enough of the others are there to go on, and it waits for them to have its log up to `index`. Until then, they could
    /// commit nothing without it.
    Preparing {
        index: Option<u64>,
        until: Instant,
    },
    /// It has asked another to take over, and waits to hear from that one.
    Waiting {
        until: Instant,
    },
    Done,
}

pub(crate) struct Leadership {
    me: Voter,
    peers: BTreeMap<Voter, Peer>,
    /// The leader that was last heard, and when.
    leader: Option<(Vote, Instant)>,
    /// The voters that are to remain, if this node is not one of them.
    heirs: Option<BTreeSet<Voter>>,
    /// The vote under which it has asked another to take over. It does not lead under that one again.
    given_up: Option<Vote>,
    leaving: Option<Leaving>,
    role: Role,
    is_stalled: bool,
}

impl Leadership {
    pub fn new(me: Voter) -> Self {
        Self {
            me,
            peers: BTreeMap::new(),
            leader: None,
            heirs: None,
            given_up: None,
            leaving: None,
            role: Role::Following(None),
            is_stalled: false,
        }
    }

    /// The term in which the kernel has been told that it leads.
    pub fn term(&self) -> Option<u64> {
        if let Role::Leading { term } = self.role { Some(term) } else { None }
    }

    pub fn is_leaving(&self) -> bool {
        self.leaving.is_some()
    }

    pub fn on_message(&mut self, now: Instant, from: Voter, message: &Message) {
        self.peers.insert(from, Peer { heard: now, stalled: message.stalled, leaving: message.leaving });
    }

    /// A leader has sent something, under a vote that is no lower than this node's. Says whether it is the latest.
    pub fn on_leader(&mut self, now: Instant, vote: Vote) -> bool {
        let is_latest = self.leader.is_none_or(|(known, _)| known <= vote);
        if is_latest {
            self.leader = Some((vote, now));
        }
        is_latest
    }

    /// A leader that removed itself, and crashed halfway, could neither stand nor be outvoted. So its successor does it.
    pub fn make_way_for(&mut self, heirs: BTreeSet<Voter>) {
        self.heirs = Some(heirs);
    }

    pub fn leave(&mut self) {
        self.leaving.get_or_insert(Leaving::Asked);
    }

    fn heard(&self, facts: &Facts, voter: Voter) -> Option<&Peer> {
        self.peers.get(&voter).filter(|peer| facts.now < peer.heard + facts.silence)
    }

    fn is_fit(&self, facts: &Facts, voter: Voter) -> bool {
        voter != self.me && self.heard(facts, voter).is_some_and(|peer| !peer.stalled && !peer.leaving)
    }

    /// Whom this leader should ask to take over now. It is taken to do so.
    pub fn poll_successor(&mut self, facts: &Facts) -> Option<Voter> {
        let can_go_on = facts.is_elected && is_quorum(facts.membership(), |voter| self.is_fit(facts, voter));
        if self.leaving == Some(Leaving::Asked) && can_go_on {
            let index = facts.metrics.last_log_index;
            self.leaving = Some(Leaving::Preparing { index, until: facts.now + facts.silence * 2 });
        }
        let heirs = self.heirs.take();
        let successor = self.choose_successor(facts, heirs);
        if successor.is_some() {
            self.given_up = Some(facts.metrics.vote);
        }
        if matches!(self.leaving, Some(Leaving::Preparing { .. })) && successor.is_some() {
            self.leaving = Some(Leaving::Waiting { until: facts.now + facts.silence * 2 });
        }
        successor
    }

    fn choose_successor(&self, facts: &Facts, heirs: Option<BTreeSet<Voter>>) -> Option<Voter> {
        if !facts.is_elected || self.given_up == Some(facts.metrics.vote) {
            return None;
        }
        let is_fit = |voter| self.is_fit(facts, voter);
        // An election needs writes, and would end every lease if the others' disks were full too. So they must have
        // stored an entry that this one could not.
        let is_ahead = |voter| is_fit(voter) && facts.matched(voter) > facts.matched(self.me);
        let is_prepared = |index: Option<u64>| {
            is_quorum(facts.membership(), |voter| {
                is_fit(voter) && facts.matched(voter).map(|id| id.index) >= index
            })
        };
        let should = heirs.is_some()
            || matches!(self.leaving, Some(Leaving::Preparing { index, until }) if until <= facts.now || is_prepared(index))
            || (facts.stalled.is_some() && is_quorum(facts.membership(), is_ahead));
        if !should {
            return None;
        }
        let may = |voter: &Voter| is_fit(*voter) && heirs.as_ref().is_none_or(|heirs| heirs.contains(voter));
        let heard = |voter| self.peers.get(&voter).map(|peer| peer.heard);
        facts.membership().voter_ids().filter(may).max_by_key(|voter| (facts.matched(*voter), heard(*voter)))
    }

    /// Tells the kernel what has changed. Says whether this node has just begun to lead.
    pub fn report(&mut self, facts: &Facts, outputs: &Outputs) -> bool {
        let vote = facts.metrics.vote;
        let role = if facts.is_elected && facts.has_quorum && self.given_up != Some(vote) {
            Role::Leading { term: vote.leader_id.term }
        } else {
            let is_present =
                |(known, heard): &(Vote, Instant)| *known >= vote && facts.now < *heard + facts.silence;
            Role::Following(self.leader.filter(is_present).map(|(known, _)| known.leader_id.node_id))
        };
        let has_changed = std::mem::replace(&mut self.role, role) != role;
        if has_changed {
            self.peers.retain(|voter, _| facts.membership().get_node(voter).is_some());
            outputs.tell(match role {
                Role::Leading { term } => LogEvent::Leading { term },
                Role::Following(leader) => LogEvent::Following { leader: leader.and_then(Voter::id) },
            });
        }

        let is_stalled =
            if self.term().is_some() { self.lacks_disks(facts) } else { facts.stalled.is_some() };
        if std::mem::replace(&mut self.is_stalled, is_stalled) != is_stalled {
            let why =
                facts.stalled.unwrap_or("too many of the other controllers cannot write to their disks");
            outputs.tell(LogEvent::Stalled(is_stalled.then(|| ErrorCode::Io.with(why))));
        }

        let has_left = match self.leaving {
            Some(Leaving::Asked) => true,
            Some(Leaving::Preparing { until, .. } | Leaving::Waiting { until }) => {
                until <= facts.now || matches!(role, Role::Following(Some(_)))
            }
            Some(Leaving::Done) | None => false,
        };
        if has_left {
            self.leaving = Some(Leaving::Done);
            outputs.tell(LogEvent::HandedOver);
        }
        has_changed && self.term().is_some()
    }

    /// Whether a quorum answers, and too few of it can write. Such a leader stays, to keep leases alive.
    fn lacks_disks(&self, facts: &Facts) -> bool {
        let writes = |voter| match voter == self.me {
            true => Some(facts.stalled.is_none()),
            false => self.heard(facts, voter).map(|peer| !peer.stalled),
        };
        is_quorum(facts.membership(), |voter| writes(voter).is_some())
            && !is_quorum(facts.membership(), |voter| writes(voter) == Some(true))
    }

    /// A leader is woken by its heartbeats.
    pub fn deadline(&self, silence: Duration) -> Option<Instant> {
        let leader = self.leader.filter(|_| matches!(self.role, Role::Following(Some(_))));
        let leaving = match self.leaving {
            Some(Leaving::Preparing { until, .. } | Leaving::Waiting { until }) => Some(until),
            Some(Leaving::Asked | Leaving::Done) | None => None,
        };
        leader.map(|(_, heard)| heard + silence).into_iter().chain(leaving).min()
    }
}
