//! The log port. This models Raft's contract, not Raft: one order of entries, one leader in a term,
//! and no commit or confirmation without a quorum that the leader can reach.

use std::time::Duration;

use moorline_kernel::port::{Input, LogCommand, LogEvent};

use super::{Event, Node, World};
use crate::DiskFault;
use crate::coverage::Sign;

#[derive(Default)]
pub(crate) struct Log {
    entries: Vec<Vec<u8>>,
    voters: Vec<Voter>,
    pub leader: Option<Node>,
    term: u64,
    /// Proposals that found no quorum. A later leader may yet commit them.
    limbo: Vec<Proposal>,
    pub lose: u8,
    pub late: u8,
    review_due: bool,
}

#[derive(Default)]
struct Voter {
    node: Node,
    /// The leader and term that its kernel was last told of.
    believes: Option<(Node, u64)>,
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
    Review,
}

impl Log {
    pub fn add_voter(&mut self, node: Node) {
        self.voters.push(Voter { node, ..Voter::default() });
    }

    pub fn voters(&self) -> impl Iterator<Item = Node> + Clone {
        self.voters.iter().map(|voter| voter.node)
    }

    pub fn len(&self) -> u64 {
        self.entries.len() as u64
    }

    fn voter(&mut self, node: Node) -> Option<&mut Voter> {
        self.voters.iter_mut().find(|voter| voter.node == node)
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
        let writes = |node: Node| self.machines[node].disk.fault != DiskFault::Full;
        writes(node)
            && self.log.voters().filter(|voter| self.in_touch(node, *voter) && writes(*voter)).count()
                > self.log.voters.len() / 2
    }

    fn leads(&self, node: Node, term: u64) -> bool {
        self.log.leader == Some(node) && self.log.term == term && self.has_quorum(node)
    }

    pub(super) fn log_command(&mut self, node: Node, command: LogCommand) {
        let slow = self.machines[node].disk.fault == DiskFault::Slow;
        let mut delay = if slow { self.dice.millis(50..=2000) } else { self.dice.micros(300..=4000) };
        let voter = self.log.voter(node).expect("only controllers use the log");
        match command {
            LogCommand::Compact { index } => voter.compacted = voter.compacted.max(index as usize),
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
            // A late one is taken up by whoever leads by then, as a forwarded proposal would be.
            Step::Commit { proposal, late } => match self.log.leader {
                Some(leader) if late && self.has_quorum(leader) => {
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
                let leading = self.leads(node, term);
                self.tell(node, LogEvent::Confirmed { id, leading });
            }
            Step::Confirm { .. } => {}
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
        let voter = self.log.voter(node).expect("only controllers are told");
        voter.clear_at = voter.clear_at.max(arrival);
        let delay = voter.clear_at - self.now;
        self.send(delay, node, Input::Log(event));
    }

    /// Brings every controller in touch with the leader up to date.
    fn replicate(&mut self) {
        let Some(leader) = self.log.leader else { return };
        for position in 0..self.log.voters.len() {
            let Voter { node, unaware_until, delivered, .. } = self.log.voters[position];
            if !self.in_touch(leader, node) || self.now < unaware_until {
                continue;
            }
            let (term, end) = (self.log.term, self.log.entries.len());
            self.log.voters[position].delivered = end;
            if self.log.voters[position].believes.replace((leader, term)) != Some((leader, term)) {
                let following = LogEvent::Following { leader: Some(self.machines[leader].id) };
                self.tell(node, if node == leader { LogEvent::Leading { term } } else { following });
            }
            for index in delivered..end {
                self.tell(
                    node,
                    LogEvent::Committed { index: index as u64 + 1, bytes: self.log.entries[index].clone() },
                );
            }
        }
    }

    /// Something has changed that bears on who can lead.
    pub(super) fn log_changed(&mut self) {
        if !self.log.voters.is_empty() && !std::mem::replace(&mut self.log.review_due, true) {
            let timeout = if self.log.voters.len() == 1 {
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
            return;
        }
        for proposal in std::mem::take(&mut self.log.limbo) {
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
        self.log.voter(winner).expect("it is a voter").unaware_until = Duration::ZERO;
        self.timeline.mark(self.now, Some(winner), || format!("leads in term {}", self.log.term));
        true
    }

    pub(super) fn depose(&mut self, unaware: Duration) {
        if let Some(old) = self.log.leader
            && self.elect(Some(old))
        {
            self.log.voter(old).expect("it is a voter").unaware_until = self.now + unaware;
            self.after(unaware, Event::Log(Step::Review));
            self.review();
        }
    }

    /// The node's process has ended. If it is back before an election, it keeps its term.
    pub(super) fn log_restarts(&mut self, node: Node) {
        if let Some(voter) = self.log.voter(node) {
            (voter.believes, voter.delivered, voter.unaware_until) = (None, voter.compacted, Duration::ZERO);
            self.log_changed();
        }
    }

    pub(super) fn inform_all(&mut self) {
        self.log.voters.iter_mut().for_each(|voter| voter.unaware_until = Duration::ZERO);
        self.log_changed();
    }
}
