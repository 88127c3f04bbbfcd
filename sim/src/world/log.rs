//! The log port. This models Raft's contract, not Raft: one order of entries, one leader in a term,
//! and no commit or confirmation without a quorum that the leader can reach.

use std::mem::{replace, take};
use std::time::Duration;

use moorline_kernel::base::{Error, ErrorCode, NodeId};
use moorline_kernel::port::Members;

use moorline_kernel::port::{Input, LogCommand, LogEvent};

use super::{Event, Node, World};
use crate::DiskFault;
use crate::coverage::Sign;

#[derive(Default)]
pub(crate) struct Log {
    entries: Vec<Vec<u8>>,
    copies: Vec<Replica>,
    members: Members,
    pub leader: Option<Node>,
    term: u64,
    /// Proposals that found no quorum. A later leader may yet commit them.
    limbo: Vec<Proposal>,
    pub lose: u8,
    pub late: u8,
    review_due: bool,
    pub epoch: u32,
    /// Proposals of earlier terms belong to the log of an earlier epoch.
    first_term: u64,
    /// When the present members were asked for. An earlier request cannot overtake that one.
    members_asked_at: Duration,
}

/// One node's open log.
struct Replica {
    node: Node,
    id: NodeId,
    /// The leader and term that its kernel was last told of.
    believes: Option<(Node, u64)>,
    members: Option<Members>,
    stalled: bool,
    unaware_until: Duration,
    delivered: usize,
    compacted: usize,
    /// When its last event arrives, so that later ones cannot overtake it.
    clear_at: Duration,
}

pub(crate) struct Proposal {
    from: Node,
    term: u64,
    made_at: Duration,
    bytes: Vec<u8>,
}

pub(crate) enum Step {
    Commit { proposal: Proposal, late: bool },
    Confirm { node: Node, life: u64, id: u64, term: u64 },
    SetMembers { node: Node, term: u64, members: Members, asked_at: Duration },
    Review,
}

impl Log {
    pub fn add_founder(&mut self, node: Node, id: NodeId) {
        self.open(node, id, 0);
        self.members.voters.insert(id);
    }

    pub fn open(&mut self, node: Node, id: NodeId, applied: usize) {
        self.erase(node);
        let (believes, members, stalled, unaware_until, clear_at) = Default::default();
        self.copies.push(Replica {
            node,
            id,
            believes,
            members,
            stalled,
            unaware_until,
            delivered: applied,
            compacted: applied,
            clear_at,
        });
    }

    pub fn after(&self, index: u64) -> Vec<(u64, Vec<u8>)> {
        (1..).zip(self.entries.iter().cloned()).skip(index as usize).collect()
    }

    /// An empty log, with one voter.
    pub fn begin_epoch(&mut self, epoch: u32, node: Node, id: NodeId) {
        let Self { term, lose, late, review_due, .. } = *self;
        *self = Self { term, first_term: term + 1, lose, late, review_due, epoch, ..Self::default() };
        self.add_founder(node, id);
    }

    pub fn erase(&mut self, node: Node) {
        self.copies.retain(|copy| copy.node != node);
        self.leader.take_if(|leader| *leader == node);
    }

    /// The voters that still have their logs.
    pub fn voters(&self) -> impl Iterator<Item = Node> + Clone {
        self.copies.iter().filter(|copy| self.members.voters.contains(&copy.id)).map(|copy| copy.node)
    }

    pub fn members(&self) -> &Members {
        &self.members
    }

    pub fn is_quorum(&self, counts: impl Fn(Node) -> bool) -> bool {
        self.voters().filter(|voter| counts(*voter)).count() > self.members.voters.len() / 2
    }

    pub fn len(&self) -> u64 {
        self.entries.len() as u64
    }

    pub fn is_open(&self, node: Node) -> bool {
        self.copies.iter().any(|copy| copy.node == node)
    }

    fn copy(&mut self, node: Node) -> Option<&mut Replica> {
        self.copies.iter_mut().find(|copy| copy.node == node)
    }
}

impl World {
    fn in_touch(&self, a: Node, b: Node) -> bool {
        self.machines[a].is_awake()
            && self.machines[b].is_awake()
            && self.network.carries(a, b)
            && self.network.carries(b, a)
    }

    fn has_quorum(&self, node: Node) -> bool {
        let writes = |node: Node| self.machines[node].disk.fault.takes_records();
        writes(node)
            && self.log.voters().any(|voter| voter == node)
            && self.log.is_quorum(|voter| self.in_touch(node, voter) && writes(voter))
    }

    fn leads(&self, node: Node, term: u64) -> bool {
        // A voter that needs a snapshot can elect a leader, but can take no entry from it.
        let copy = |node| self.log.copies.iter().find(|copy| copy.node == node);
        let purged = copy(node).map_or(0, |copy| copy.compacted);
        let takes = |voter| {
            self.in_touch(node, voter)
                && copy(voter).is_some_and(|copy| copy.delivered.max(copy.compacted) >= purged)
        };
        self.log.leader == Some(node)
            && self.log.term == term
            && self.has_quorum(node)
            && self.log.is_quorum(takes)
    }

    pub(super) fn log_command(&mut self, node: Node, command: LogCommand) {
        let slow = self.machines[node].disk.fault == DiskFault::Slow;
        let mut delay = if slow { self.dice.millis(50..=2000) } else { self.dice.micros(300..=4000) };
        if let LogCommand::Open { applied } = command
            && applied.epoch == self.log.epoch
        {
            self.log.open(node, self.machines[node].id, applied.index as usize);
        }
        let Some(voter) = self.log.copy(node) else { return };
        match command {
            LogCommand::Compact { index } => voter.compacted = voter.compacted.max(index as usize),
            LogCommand::Open { .. } => self.log_changed(),
            LogCommand::Erase => {
                self.log.erase(node);
                self.log_changed();
            }
            // The model needs no messages of its own.
            LogCommand::Receive { .. } => {}
            LogCommand::SetMembers { term, members } => {
                if members != self.log.members && !self.dice.percent(self.log.lose) {
                    self.after(
                        delay,
                        Event::Log(Step::SetMembers { node, term, members, asked_at: self.now }),
                    );
                }
            }
            LogCommand::Confirm { id, term } => {
                self.after(
                    delay,
                    Event::Log(Step::Confirm { node, life: self.machines[node].life, id, term }),
                );
            }
            LogCommand::Propose(bytes) => {
                self.trace.update(&bytes);
                let proposal = Proposal {
                    from: node,
                    term: voter.believes.map_or(0, |(_, term)| term),
                    made_at: self.now,
                    bytes,
                };
                if self.log.leader != Some(node) {
                    self.coverage.hit(Sign::DeposedProposal);
                }
                if self.dice.percent(self.log.lose) {
                    return self.coverage.hit(Sign::ProposalLost);
                }
                let late = self.dice.percent(self.log.late);
                if late {
                    delay += self.dice.millis(500..=15_000);
                }
                self.after(delay, Event::Log(Step::Commit { proposal, late }));
            }
        }
    }

    pub(super) fn log_step(&mut self, step: Step) {
        match step {
            Step::Commit { proposal, .. } if proposal.term < self.log.first_term => {}
            // A late one is taken up by whoever leads by then, as a forwarded proposal would be.
            Step::Commit { proposal, late } => match self.log.leader {
                Some(leader) if late && self.leads(leader, self.log.term) => {
                    self.coverage.hit(Sign::ProposalLate);
                    self.commit(proposal);
                }
                _ if self.leads(proposal.from, proposal.term) => self.commit(proposal),
                Some(leader) if leader == proposal.from && self.log.term == proposal.term => {
                    self.coverage.hit(Sign::NoQuorum);
                    self.log.limbo.push(proposal);
                }
                _ => {}
            },
            Step::Confirm { node, life, id, term } if life == self.machines[node].life => {
                let leading = self.is_heard(node, term);
                self.tell(node, LogEvent::Confirmed { id, leading });
            }
            Step::SetMembers { asked_at, .. } if asked_at < self.log.members_asked_at => {}
            Step::SetMembers { node, term, members, .. }
                if self.leads(node, term) && !members.voters.contains(&self.machines[node].id) =>
            {
                self.trouble_leader();
                self.depose(Duration::ZERO);
            }
            Step::SetMembers { node, term, members, asked_at } if self.leads(node, term) => {
                self.log.members_asked_at = asked_at;
                let old = replace(&mut self.log.members, members);
                self.check_members(&old);
                self.trouble_leader();
                self.replicate();

                self.log_changed();
            }
            Step::Confirm { .. } | Step::SetMembers { .. } => {}
            Step::Review => self.review(),
        }
    }

    fn commit(&mut self, proposal: Proposal) {
        self.check_entry(&proposal.bytes, proposal.made_at);
        self.log.entries.push(proposal.bytes);
        self.replicate();
    }

    fn tell(&mut self, node: Node, event: LogEvent) {
        let arrival = self.now + self.dice.micros(50..=1000);
        let Some(voter) = self.log.copy(node) else { return };
        voter.clear_at = voter.clear_at.max(arrival);
        let delay = voter.clear_at - self.now;
        self.send(delay, node, Input::Log(event));
    }

    /// Brings every controller in touch with the leader up to date.
    fn replicate(&mut self) {
        let Some(leader) = self.log.leader else { return };
        let (term, end) = (self.log.term, self.log.entries.len());
        let purged = self.log.copy(leader).expect("a leader has a log").compacted;
        for position in 0..self.log.copies.len() {
            let Replica { node, id, unaware_until, delivered, compacted, .. } = self.log.copies[position];
            let member = self.log.members.voters.contains(&id) || self.log.members.learners.contains(&id);
            if !member || !self.in_touch(leader, node) || self.now < unaware_until {
                continue;
            }
            let copy = &mut self.log.copies[position];
            let members =
                Some(self.log.members.clone()).filter(|members| copy.members.as_ref() != Some(members));
            copy.members = Some(self.log.members.clone());
            let (news, stalled) =
                (copy.believes.replace((leader, term)) != Some((leader, term)), take(&mut copy.stalled));
            let following = LogEvent::Following { leader: Some(self.machines[leader].id) };
            let role = news.then_some(if node == leader { LogEvent::Leading { term } } else { following });
            for event in [stalled.then_some(LogEvent::Stalled(None)), role, members.map(LogEvent::Members)]
                .into_iter()
                .flatten()
            {
                self.tell(node, event);
            }
            if delivered.max(compacted) < purged {
                self.coverage.hit(Sign::Snapshot);
                self.tell(node, LogEvent::Behind);
                self.log_changed();
                continue;
            }
            self.log.copies[position].delivered = end;
            for index in delivered.max(compacted.min(purged))..end {
                self.tell(
                    node,
                    LogEvent::Committed { index: index as u64 + 1, bytes: self.log.entries[index].clone() },
                );
            }
        }
    }

    /// Whether the leader reaches a quorum, whatever the state of their disks.
    fn is_heard(&self, node: Node, term: u64) -> bool {
        self.log.leader == Some(node)
            && self.log.term == term
            && self.log.is_quorum(|voter| self.in_touch(node, voter))
    }

    /// Nobody can commit. A leader that lacks only disks stays; other controllers may notice, or not.
    fn go_without_a_quorum(&mut self) {
        let stalled = self.log.leader.filter(|leader| self.is_heard(*leader, self.log.term));
        for position in 0..self.log.copies.len() {
            let copy = &mut self.log.copies[position];
            let node = copy.node;
            if stalled == Some(node) && copy.believes.is_some() && !replace(&mut copy.stalled, true) {
                self.coverage.hit(Sign::LogStalled);
                self.tell(node, LogEvent::Stalled(Some(Error::new(ErrorCode::Io, "the disk is full"))));
            } else if stalled.is_none() && self.dice.percent(60) && copy.believes.take().is_some() {
                self.tell(node, LogEvent::Following { leader: None });
            }
        }
    }

    /// Something has changed that bears on who can lead.
    pub(super) fn log_changed(&mut self) {
        if !self.log.copies.is_empty() && !replace(&mut self.log.review_due, true) {
            let timeout = if self.log.copies.len() == 1 {
                self.dice.millis(1..=5)
            } else {
                self.dice.millis(150..=600)
            };
            self.after(timeout, Event::Log(Step::Review));
        }
    }

    fn review(&mut self) {
        self.log.review_due = false;
        let holds = self.log.leader.is_some_and(|leader| self.has_quorum(leader));
        if !holds && !self.elect(None) {
            return self.go_without_a_quorum();
        }
        let able = self.log.leader.is_some_and(|leader| self.leads(leader, self.log.term));
        for proposal in if able { take(&mut self.log.limbo) } else { Vec::new() } {
            if self.dice.percent(70) {
                self.commit(proposal);
            }
        }
        self.replicate();
    }

    /// Has a controller with a quorum lead in a new term. Says whether there was one.
    fn elect(&mut self, except: Option<Node>) -> bool {
        let able: Vec<Node> =
            self.log.voters().filter(|node| Some(*node) != except && self.has_quorum(*node)).collect();
        if able.is_empty() {
            return false;
        }
        let winner = *self.dice.pick(&able);
        if self.log.leader.replace(winner).is_some() {
            self.coverage.hit(Sign::Election);
        }
        self.log.term += 1;
        self.log.copy(winner).expect("it is a voter").unaware_until = Duration::ZERO;
        self.timeline.mark(self.now, Some(winner), || format!("leads in term {}", self.log.term));
        true
    }

    pub(super) fn depose(&mut self, unaware: Duration) {
        if let Some(old) = self.log.leader
            && self.elect(Some(old))
        {
            self.log.copy(old).expect("it is a voter").unaware_until = self.now + unaware;
            self.after(unaware, Event::Log(Step::Review));
            self.review();
        }
    }

    /// The node's process has ended. If it is back before an election, it keeps its term.
    pub(super) fn log_restarts(&mut self, node: Node) {
        if let Some(voter) = self.log.copy(node) {
            (voter.believes, voter.members, voter.stalled, voter.unaware_until) = Default::default();
            voter.delivered = voter.compacted;
            self.log_changed();
        }
    }

    pub(super) fn inform_all(&mut self) {
        self.log.copies.iter_mut().for_each(|voter| voter.unaware_until = Duration::ZERO);
        self.log_changed();
    }
}
