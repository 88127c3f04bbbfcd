//! The log port. This models Raft's contract, not Raft: one order of entries, one leader in a term,
//! and no commit or confirmation without a quorum that the leader can reach.

use std::mem::{replace, take};
use std::time::Duration;

use moorline_kernel::base::{Error, ErrorCode, NodeId};
use moorline_kernel::port::{Input, LogCommand, LogEvent, Members};

use crate::base::Node;
use crate::base::context::Context;
use crate::base::coverage::Sign;
use crate::base::event::{Event, LogStep, Proposal};
use crate::machine::Machine;
use crate::ports::network::Network;
use crate::scenario::DiskFault;

#[derive(Default)]
pub(crate) struct Log {
    entries: Vec<Vec<u8>>,
    copies: Vec<Replica>,
    members: Members,
    leader: Option<Node>,
    term: u64,
    /// Proposals that found no quorum. A later leader may yet commit them.
    limbo: Vec<Proposal>,
    /// The percentage of proposals that are lost, and of those that commit late.
    lose: u8,
    late: u8,
    review_due: bool,
    epoch: u32,
    /// Proposals of earlier terms belong to the log of an earlier epoch.
    first_term: u64,
    /// When the present members were asked for. An earlier request cannot overtake that one.
    members_asked_at: Duration,
    news: Vec<News>,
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

/// What the log has done that the checkers have yet to see.
pub(crate) enum News {
    /// The entry at `position`, which was proposed at `made_at`, has been committed.
    Committed {
        position: usize,
        made_at: Duration,
    },
    MembersChanged {
        old: Members,
    },
    /// The leader has stepped down, since it is no longer to vote.
    SteppedDown,
}

/// Which machines can hear each other.
#[derive(Clone, Copy)]
pub(crate) struct Links<'a> {
    pub machines: &'a [Machine],
    pub network: &'a Network,
}

impl Links<'_> {
    fn in_touch(&self, a: Node, b: Node) -> bool {
        self.machines[a].is_awake()
            && self.machines[b].is_awake()
            && self.network.carries(a, b)
            && self.network.carries(b, a)
    }
}

impl Log {
    pub fn leader(&self) -> Option<Node> {
        self.leader
    }

    pub fn epoch(&self) -> u32 {
        self.epoch
    }

    pub fn entry(&self, position: usize) -> &[u8] {
        &self.entries[position]
    }

    pub fn set_faults(&mut self, lose: u8, late: u8) {
        self.lose = lose;
        self.late = late;
    }

    pub fn is_reliable(&self) -> bool {
        self.lose == 0 && self.late == 0
    }

    pub fn take_news(&mut self) -> Vec<News> {
        take(&mut self.news)
    }

    pub fn add_founder(&mut self, node: Node, id: NodeId) {
        self.open(node, id, 0);
        self.members.voters.insert(id);
    }

    pub fn open(&mut self, node: Node, id: NodeId, applied: usize) {
        self.erase(node);

        self.copies.push(Replica {
            node,
            id,
            believes: None,
            members: None,
            stalled: false,
            unaware_until: Duration::ZERO,
            delivered: applied,
            compacted: applied,
            clear_at: Duration::ZERO,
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

    fn has_quorum(&self, links: Links, node: Node) -> bool {
        let writes = |node: Node| links.machines[node].disk.fault().takes_records();
        writes(node)
            && self.voters().any(|voter| voter == node)
            && self.is_quorum(|voter| links.in_touch(node, voter) && writes(voter))
    }

    fn leads(&self, links: Links, node: Node, term: u64) -> bool {
        // A voter that needs a snapshot can elect a leader, but can take no entry from it.
        let copy = |node| self.copies.iter().find(|copy| copy.node == node);
        let purged = copy(node).map_or(0, |copy| copy.compacted);
        let takes = |voter| {
            links.in_touch(node, voter)
                && copy(voter).is_some_and(|copy| copy.delivered.max(copy.compacted) >= purged)
        };
        self.leader == Some(node)
            && self.term == term
            && self.has_quorum(links, node)
            && self.is_quorum(takes)
    }

    pub fn command(&mut self, cx: &mut Context, links: Links, node: Node, command: LogCommand) {
        let slow = links.machines[node].disk.fault() == DiskFault::Slow;
        let mut delay = if slow { cx.dice.millis(50..=2000) } else { cx.dice.micros(300..=4000) };
        if let LogCommand::Open { applied } = command
            && applied.epoch == self.epoch
        {
            self.open(node, links.machines[node].id(), applied.index as usize);
        }
        if let LogCommand::SetAside { .. } = command {
            cx.send(delay, links.machines[node].host(), Input::Log(LogEvent::SetAside));
        }
        let Some(voter) = self.copy(node) else { return };
        match command {
            LogCommand::Compact { index } => voter.compacted = voter.compacted.max(index as usize),
            LogCommand::Open { .. } => self.schedule_review(cx),
            LogCommand::Erase | LogCommand::SetAside { .. } => {
                self.erase(node);
                self.schedule_review(cx);
            }
            // The model needs no messages of its own.
            LogCommand::Receive { .. } => {}
            LogCommand::SetMembers { term, members } => {
                if members != self.members && !cx.dice.percent(self.lose) {
                    cx.after(
                        delay,
                        Event::Log(LogStep::SetMembers { node, term, members, asked_at: cx.now() }),
                    );
                }
            }
            LogCommand::Confirm { id, term } => {
                cx.after(
                    delay,
                    Event::Log(LogStep::Confirm { node, life: links.machines[node].life(), id, term }),
                );
            }
            LogCommand::Propose(bytes) => {
                cx.trace.update(&bytes);
                let proposal = Proposal {
                    from: node,
                    term: voter.believes.map_or(0, |(_, term)| term),
                    made_at: cx.now(),
                    bytes,
                };
                if self.leader != Some(node) {
                    cx.hit(Sign::DeposedProposal);
                }
                if cx.dice.percent(self.lose) {
                    return cx.hit(Sign::ProposalLost);
                }
                let late = cx.dice.percent(self.late);
                if late {
                    delay += cx.dice.millis(500..=15_000);
                }
                cx.after(delay, Event::Log(LogStep::Commit { proposal, late }));
            }
        }
    }

    pub fn step(&mut self, cx: &mut Context, links: Links, step: LogStep) {
        match step {
            LogStep::Commit { proposal, .. } if proposal.term < self.first_term => {}
            // A late proposal is taken up by whoever leads by then, as a forwarded proposal would be.
            LogStep::Commit { proposal, late } => match self.leader {
                Some(leader) if late && self.leads(links, leader, self.term) => {
                    cx.hit(Sign::ProposalLate);
                    self.commit(cx, links, proposal);
                }
                _ if self.leads(links, proposal.from, proposal.term) => self.commit(cx, links, proposal),
                Some(leader) if leader == proposal.from && self.term == proposal.term => {
                    cx.hit(Sign::NoQuorum);
                    self.limbo.push(proposal);
                }
                _ => {}
            },
            LogStep::Confirm { node, life, id, term } if life == links.machines[node].life() => {
                let leading = self.is_heard(links, node, term);
                self.tell(cx, links, node, LogEvent::Confirmed { id, leading });
            }
            LogStep::SetMembers { asked_at, .. } if asked_at < self.members_asked_at => {}
            LogStep::SetMembers { node, term, members, .. }
                if self.leads(links, node, term) && !members.voters.contains(&links.machines[node].id()) =>
            {
                self.news.push(News::SteppedDown);
                self.depose(cx, links, Duration::ZERO);
            }
            LogStep::SetMembers { node, term, members, asked_at } if self.leads(links, node, term) => {
                self.members_asked_at = asked_at;
                let old = replace(&mut self.members, members);
                self.news.push(News::MembersChanged { old });
                self.replicate(cx, links);

                self.schedule_review(cx);
            }
            LogStep::Confirm { .. } | LogStep::SetMembers { .. } => {}
            LogStep::Review => self.review(cx, links),
        }
    }

    fn commit(&mut self, cx: &mut Context, links: Links, proposal: Proposal) {
        self.news.push(News::Committed { position: self.entries.len(), made_at: proposal.made_at });
        self.entries.push(proposal.bytes);
        self.replicate(cx, links);
    }

    fn tell(&mut self, cx: &mut Context, links: Links, node: Node, event: LogEvent) {
        let arrival = cx.now() + cx.dice.micros(50..=1000);
        let Some(voter) = self.copy(node) else { return };
        voter.clear_at = voter.clear_at.max(arrival);
        let delay = voter.clear_at - cx.now();
        cx.send(delay, links.machines[node].host(), Input::Log(event));
    }

    /// Brings every controller in touch with the leader up to date.
    fn replicate(&mut self, cx: &mut Context, links: Links) {
        let Some(leader) = self.leader else { return };
        let term = self.term;
        let end = self.entries.len();
        let purged = self.copy(leader).expect("a leader has a log").compacted;
        for position in 0..self.copies.len() {
            let Replica { node, id, unaware_until, delivered, compacted, .. } = self.copies[position];
            let member = self.members.voters.contains(&id) || self.members.learners.contains(&id);
            if !member || !links.in_touch(leader, node) || cx.now() < unaware_until {
                continue;
            }
            let copy = &mut self.copies[position];
            let members = Some(self.members.clone()).filter(|members| copy.members.as_ref() != Some(members));
            copy.members = Some(self.members.clone());
            let news = copy.believes.replace((leader, term)) != Some((leader, term));
            let stalled = take(&mut copy.stalled);
            let following = LogEvent::Following { leader: Some(links.machines[leader].id()) };
            let role = news.then_some(if node == leader { LogEvent::Leading { term } } else { following });
            for event in [stalled.then_some(LogEvent::Stalled(None)), role, members.map(LogEvent::Members)]
                .into_iter()
                .flatten()
            {
                self.tell(cx, links, node, event);
            }
            if delivered.max(compacted) < purged {
                cx.hit(Sign::Snapshot);
                self.tell(cx, links, node, LogEvent::Behind);
                self.schedule_review(cx);
                continue;
            }
            self.copies[position].delivered = end;
            for index in delivered.max(compacted.min(purged))..end {
                self.tell(
                    cx,
                    links,
                    node,
                    LogEvent::Committed { index: index as u64 + 1, bytes: self.entries[index].clone() },
                );
            }
        }
    }

    /// Whether the leader reaches a quorum, whatever the state of their disks.
    fn is_heard(&self, links: Links, node: Node, term: u64) -> bool {
        self.leader == Some(node) && self.term == term && self.is_quorum(|voter| links.in_touch(node, voter))
    }

    /// Called when nobody can commit. A leader whose voters answer but cannot write stays, and is told that
    /// the log has stalled. Otherwise each controller may or may not notice that it has no leader.
    fn go_without_a_quorum(&mut self, cx: &mut Context, links: Links) {
        let stalled = self.leader.filter(|leader| self.is_heard(links, *leader, self.term));
        for position in 0..self.copies.len() {
            let copy = &mut self.copies[position];
            let node = copy.node;
            if stalled == Some(node) && copy.believes.is_some() && !replace(&mut copy.stalled, true) {
                cx.hit(Sign::LogStalled);
                self.tell(
                    cx,
                    links,
                    node,
                    LogEvent::Stalled(Some(Error::new(ErrorCode::Io, "the disk is full"))),
                );
            } else if stalled.is_none() && cx.dice.percent(60) && copy.believes.take().is_some() {
                self.tell(cx, links, node, LogEvent::Following { leader: None });
            }
        }
    }

    /// Schedules a fresh look at who can lead, after an election timeout.
    pub fn schedule_review(&mut self, cx: &mut Context) {
        if !self.copies.is_empty() && !replace(&mut self.review_due, true) {
            let timeout =
                if self.copies.len() == 1 { cx.dice.millis(1..=5) } else { cx.dice.millis(150..=600) };
            cx.after(timeout, Event::Log(LogStep::Review));
        }
    }

    fn review(&mut self, cx: &mut Context, links: Links) {
        self.review_due = false;
        let holds = self.leader.is_some_and(|leader| self.has_quorum(links, leader));
        if !holds && !self.elect(cx, links, None) {
            return self.go_without_a_quorum(cx, links);
        }
        let able = self.leader.is_some_and(|leader| self.leads(links, leader, self.term));
        for proposal in if able { take(&mut self.limbo) } else { Vec::new() } {
            if cx.dice.percent(70) {
                self.commit(cx, links, proposal);
            }
        }
        self.replicate(cx, links);
    }

    /// Has a controller with a quorum lead in a new term. Says whether there was one.
    fn elect(&mut self, cx: &mut Context, links: Links, except: Option<Node>) -> bool {
        let able: Vec<Node> =
            self.voters().filter(|node| Some(*node) != except && self.has_quorum(links, *node)).collect();
        if able.is_empty() {
            return false;
        }
        let winner = *cx.dice.pick(&able);
        if self.leader.replace(winner).is_some() {
            cx.hit(Sign::Election);
        }
        self.term += 1;
        self.copy(winner).expect("it is a voter").unaware_until = Duration::ZERO;
        cx.timeline.mark(cx.now(), Some(winner), || format!("leads in term {}", self.term));
        true
    }

    pub fn depose(&mut self, cx: &mut Context, links: Links, unaware: Duration) {
        if let Some(old) = self.leader
            && self.elect(cx, links, Some(old))
        {
            self.copy(old).expect("it is a voter").unaware_until = cx.now() + unaware;
            cx.after(unaware, Event::Log(LogStep::Review));
            self.review(cx, links);
        }
    }

    /// The node's process has ended. If it is back before an election, it keeps its term.
    pub fn restart(&mut self, cx: &mut Context, node: Node) {
        if let Some(voter) = self.copy(node) {
            voter.believes = None;
            voter.members = None;
            voter.stalled = false;
            voter.unaware_until = Duration::ZERO;
            voter.delivered = voter.compacted;
            self.schedule_review(cx);
        }
    }

    pub fn inform_all(&mut self, cx: &mut Context) {
        for voter in &mut self.copies {
            voter.unaware_until = Duration::ZERO;
        }
        self.schedule_review(cx);
    }
}
