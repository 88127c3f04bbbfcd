//! The log port: each controller runs the production [`Replica`], with openraft in it, on its machine's clock and a
//! simulated disk. Its messages go through the kernels and the simulated network.

pub(crate) mod disk;
mod history;

use std::collections::{BTreeMap, BTreeSet};
use std::mem::take;
use std::time::Duration;

use moorline_kernel::LogStart;
use moorline_kernel::base::NodeId;
use moorline_kernel::port::{LogCommand, LogEvent, Members};
use moorline_raft::{Content, DiskReply, Output, Replica, Settings};

use self::disk::LogDisk;
use self::history::History;
use crate::base::Node;
use crate::base::context::Context;
use crate::base::coverage::Sign;
use crate::base::event::{Event, LogStep};
use crate::machine::Machine;
use crate::ports::network::Network;
use crate::scenario::Aim;

#[derive(Default)]
pub(crate) struct Log {
    epoch: u32,
    founders: BTreeSet<NodeId>,
    copies: BTreeMap<Node, LogCopy>,
    history: History,
    /// The latest that was elected, even if it has since gone down.
    leader: Option<Node>,
    /// The percentage of proposals that are lost, and of those that commit late.
    lose: u8,
    late: u8,
    news: Vec<News>,
    /// When each round of confirmation began that has yet to end, and the latest one that a quorum answered.
    rounds: BTreeMap<(Node, u64), Duration>,
    confirmed_from: Duration,
    /// When the first last had a message from the second.
    heard: BTreeMap<(NodeId, NodeId), Duration>,
}

/// One node's log.
struct LogCopy {
    id: NodeId,
    disk: LogDisk,
    running: Option<Running>,
}

struct Running {
    replica: Replica,
    wake_at: Option<Duration>,
    /// Replies of the disk that wait for a pause to end.
    replies: Vec<DiskReply>,
    /// The term in which it was last told that it leads, while it does.
    term: Option<u64>,
    /// It knows of another that leads.
    follows: bool,
    /// The last entry that its kernel has, and its proposals since.
    applied: u64,
    in_flight: usize,
    /// The last entry that its store has been said to have, and how many entries gather before a compaction.
    stored: u64,
    compact_every: u64,
    /// Until then, its kernel hears nothing of leaders or entries. They wait here.
    unaware_until: Duration,
    withheld: Vec<LogEvent>,
    /// When its last events arrive, so that later ones cannot overtake them.
    clear_at: Duration,
}

/// What the log has done that the checkers have yet to see.
pub(crate) enum News {
    /// The entry at `index`, which was proposed at `made_at`, has been committed.
    Committed {
        index: u64,
        made_at: Duration,
    },
    MembersChanged {
        old: Members,
    },
    /// The leader has been asked to make way.
    SteppingDown,
    /// A leader has been elected after another, or again.
    Reelected(Node),
}

/// The machines, and which of them can hear each other.
#[derive(Clone, Copy)]
pub(crate) struct Links<'a> {
    pub machines: &'a [Machine],
    pub network: &'a Network,
}

impl Log {
    pub fn leader(&self) -> Option<Node> {
        self.leader
    }

    pub fn epoch(&self) -> u32 {
        self.epoch
    }

    pub fn entry(&self, index: u64) -> &[u8] {
        self.history.entry(index)
    }

    /// Of the last entry of the ledger that was committed.
    pub fn last_index(&self) -> u64 {
        self.history.last_index()
    }

    pub fn after(&self, index: u64) -> Vec<(u64, Vec<u8>)> {
        self.history.after(index).map(|(index, bytes)| (*index, bytes.clone())).collect()
    }

    pub fn members(&self) -> &Members {
        self.history.members()
    }

    /// The voters that still have their logs.
    pub fn voters(&self) -> impl Iterator<Item = Node> + Clone {
        self.copies.iter().filter(|(_, copy)| self.members().voters.contains(&copy.id)).map(|(node, _)| *node)
    }

    /// Whether those that count are a majority of the voters, and of any that a change under way is bringing.
    pub fn is_quorum(&self, counts: impl Fn(Node) -> bool) -> bool {
        let counted = || self.copies.iter().filter(|(node, _)| counts(**node)).map(|(_, copy)| copy);
        let is_majority =
            |set: &BTreeSet<NodeId>| counted().filter(|copy| set.contains(&copy.id)).count() > set.len() / 2;
        let latest = counted().filter_map(|copy| copy.running.as_ref()?.replica.voters());
        let mut changes = latest.filter(|(index, _)| *index >= self.history.members_index());
        is_majority(&self.members().voters) && changes.all(|(_, sets)| sets.iter().all(is_majority))
    }

    /// Whether the node's log has an entry that it should long have dropped, since its store includes it.
    pub fn is_overgrown(&self, node: Node) -> bool {
        let Some(LogCopy { disk, running: Some(running), .. }) = self.copies.get(&node) else { return false };
        let old = running.stored.checked_sub(3 * running.compact_every);
        old.is_some_and(|index| disk.durable.entry(index).is_some())
    }

    pub fn confirmed_from(&self) -> Duration {
        self.confirmed_from
    }

    pub fn set_faults(&mut self, lose: u8, late: u8) {
        self.lose = lose;
        self.late = late;
    }

    /// As if no message had ever arrived.
    #[cfg(test)]
    pub fn forget_messages(&mut self) {
        self.heard.clear();
    }

    pub fn is_reliable(&self) -> bool {
        self.lose == 0 && self.late == 0
    }

    pub fn take_news(&mut self) -> Vec<News> {
        take(&mut self.news)
    }

    pub fn add_founder(&mut self, node: Node, id: NodeId) {
        self.copies.insert(node, LogCopy { id, disk: LogDisk::new(self.epoch), running: None });
        self.founders.insert(id);
        self.history.add_founder(id);
    }

    /// An empty log, with one voter. Those of earlier epochs run no more.
    pub fn begin_epoch(&mut self, epoch: u32, node: Node, id: NodeId) {
        *self = Self {
            lose: self.lose,
            late: self.late,
            epoch,
            confirmed_from: self.confirmed_from,
            ..Self::default()
        };
        self.add_founder(node, id);
    }

    pub fn erase(&mut self, node: Node) {
        self.copies.remove(&node);
        self.leader.take_if(|leader| *leader == node);
        if self.copies.is_empty() && self.last_index() == 0 {
            // The only one to have founded is gone, so the members begin again.
            self.founders.clear();
            self.history = History::default();
        }
    }

    pub fn exists(&self, node: Node) -> bool {
        self.copies.contains_key(&node)
    }

    fn running(&mut self, node: Node) -> Option<&mut Running> {
        self.copies.get_mut(&node)?.running.as_mut()
    }

    /// Opens the log that goes with the machine's store, as a real node does.
    pub fn start(&mut self, cx: &mut Context, machine: &Machine, start: LogStart) {
        let (node, id) = (machine.node(), machine.id());
        let now = machine.clock().mono(cx.now());
        let mut violate =
            |why: &str| cx.findings.violate("acknowledged-changes-survive", Some(node), why.into());
        if start.applied.epoch < self.epoch {
            return;
        } else if !start.joining && !self.exists(node) {
            return violate("it is a controller, and its log is gone");
        }
        if start.joining && start.applied.index == 0 && !start.founders.is_empty() && self.founders.is_empty()
        {
            // The members have founded a cluster by themselves.
            self.founders.clone_from(&start.founders);
            for founder in &start.founders {
                self.history.add_founder(*founder);
            }
        }
        let founders = match start.applied.index == 0 && !start.joining && self.founders.contains(&id) {
            true => self.founders.clone(),
            false => start.founders,
        };
        let mut settings = Settings::new(id, start.applied.index, founders, cx.dice.range(0..=u64::MAX));
        // Mostly small, so that runs reach snapshots, and entries that are only on the disk.
        settings.compact_every = *cx.dice.pick(&[2, 8, 8, settings.compact_every]);
        settings.cache_bytes = *cx.dice.pick(&[0, 2048, settings.cache_bytes]);
        settings.heavy_bytes = *cx.dice.pick(&[1024, settings.heavy_bytes]);
        let copy = self.copies.entry(node).or_insert_with(|| LogCopy {
            id,
            disk: LogDisk::new(self.epoch),
            running: None,
        });
        let head = copy.disk.durable.head().expect("it wrote that itself");
        let compact_every = settings.compact_every;
        let Some(replica) = Replica::open(now, settings, head) else {
            return violate("its log does not continue from its store");
        };
        copy.running = Some(Running {
            replica,
            wake_at: None,
            replies: Vec::new(),
            term: None,
            follows: false,
            applied: start.applied.index,
            in_flight: 0,
            stored: 0,
            compact_every,
            unaware_until: Duration::ZERO,
            withheld: Vec::new(),
            clear_at: Duration::ZERO,
        });
        cx.after(Duration::ZERO, Event::Log(LogStep::Wake(node)));
    }

    /// Whether a crash with this aim could strike in the node's write to its log.
    pub fn is_exposed_to(&self, node: Node, aim: Aim) -> bool {
        self.copies.get(&node).is_some_and(|copy| copy.disk.is_exposed_to(aim))
    }

    /// The node's process ends. `lands` says what becomes of a write in progress, or else that is left to chance.
    pub fn stop(&mut self, cx: &mut Context, machine: &Machine, lands: Option<bool>) {
        if let Some(copy) = self.copies.get_mut(&machine.node())
            && copy.running.take().is_some()
        {
            let lands = lands.unwrap_or_else(|| cx.dice.percent(50));
            copy.disk.interrupt(cx, lands && machine.disk.fault().takes_records());
        }
    }

    pub fn command(&mut self, cx: &mut Context, links: Links, node: Node, command: LogCommand) {
        let machine = &links.machines[node];
        let answer = |cx: &mut Context, event| {
            let step = LogStep::Tell { node, life: machine.life(), events: vec![event] };
            cx.after(Duration::from_millis(2), Event::Log(step));
        };
        match &command {
            LogCommand::Open { applied, founders } => {
                self.stop(cx, machine, None);
                return self.start(
                    cx,
                    machine,
                    LogStart { applied: *applied, founders: founders.clone(), joining: true },
                );
            }
            LogCommand::Erase => return self.erase(node),
            LogCommand::SetAside { .. } => {
                answer(cx, LogEvent::SetAside);
                return self.erase(node);
            }
            LogCommand::Propose(bytes) => {
                cx.trace.update(bytes);
                self.history.on_proposal(cx.now(), bytes);
                if self.leader != Some(node) {
                    cx.hit(Sign::DeposedProposal);
                }
                if cx.dice.percent(self.lose) {
                    return cx.hit(Sign::ProposalLost);
                } else if cx.dice.percent(self.late) {
                    let delay = cx.dice.millis(500..=15_000);
                    return cx
                        .after(delay, Event::Log(LogStep::Late { epoch: self.epoch, bytes: bytes.clone() }));
                }
                if let Some(running) = self.running(node) {
                    running.in_flight += 1;
                    if running.in_flight > 2 {
                        cx.hit(Sign::Pipelined);
                    }
                }
            }
            LogCommand::SetMembers { .. } if cx.dice.percent(self.lose) => return,
            LogCommand::SetMembers { members, .. } if !members.voters.contains(&machine.id()) => {
                self.news.push(News::SteppingDown)
            }
            LogCommand::Confirm { id, term } => {
                self.rounds.insert((node, *id), cx.now());
                self.history.on_confirm(node, (*term, machine.id()), *id)
            }
            LogCommand::Compact { index } => {
                if let Some(running) = self.running(node) {
                    running.applied = running.applied.max(*index);
                    running.stored = *index;
                }
            }
            LogCommand::SetMembers { .. } | LogCommand::HandOver | LogCommand::Receive { .. } => {}
        }
        self.submit(cx, links, node, command);
    }

    fn submit(&mut self, cx: &mut Context, links: Links, node: Node, command: LogCommand) {
        let machine = &links.machines[node];
        if let LogCommand::Receive { from, .. } = &command {
            self.heard.insert((machine.id(), *from), cx.now());
        }
        if let Some(running) = self.running(node).filter(|_| machine.is_awake()) {
            running.replica.command(machine.clock().mono(cx.now()), command);
            self.run(cx, links, node);
        }
    }

    pub fn step(&mut self, cx: &mut Context, links: Links, step: LogStep) {
        match step {
            LogStep::Wake(node) => {
                let now = cx.now();
                // One that an earlier wake has made needless is dropped.
                if let Some(running) =
                    self.running(node).filter(|running| running.wake_at.is_none_or(|at| at <= now))
                {
                    running.wake_at = None;
                    self.run(cx, links, node);
                }
            }
            LogStep::Disk { node, .. } => {
                let machine = &links.machines[node];
                if let Some(LogCopy { disk, running: Some(running), .. }) = self.copies.get_mut(&node)
                    && let Some(reply) = disk.finish(cx, machine.host(), machine.disk.fault())
                {
                    running.replies.push(reply);
                    self.run(cx, links, node);
                }
            }
            // It is taken up by whoever leads by then, as a forwarded proposal would be.
            LogStep::Late { epoch, bytes } => {
                if let Some(leader) = self.leader.filter(|_| epoch == self.epoch) {
                    cx.hit(Sign::ProposalLate);
                    self.submit(cx, links, leader, LogCommand::Propose(bytes));
                }
            }
            LogStep::Carry { from, to, bytes } if links.network.carries(from, to) => {
                self.submit(cx, links, to, LogCommand::Receive { from: links.machines[from].id(), bytes })
            }
            LogStep::Carry { .. } | LogStep::Tell { .. } => {}
        }
    }

    /// Lets the node's replica act, unless its process is paused.
    pub fn run(&mut self, cx: &mut Context, links: Links, node: Node) {
        let machine = &links.machines[node];
        let Some(LogCopy { disk, running: Some(running), .. }) =
            self.copies.get_mut(&node).filter(|_| machine.is_awake())
        else {
            return;
        };
        let now = machine.clock().mono(cx.now());
        for reply in take(&mut running.replies) {
            running.replica.on_disk(now, reply);
        }
        running.replica.flush(now);
        if let Some(delay) = running.replica.deadline().map(|at| machine.clock().until(cx.now(), at))
            && running.wake_at.is_none_or(|set| cx.now() + delay < set)
        {
            running.wake_at = Some(cx.now() + delay);
            cx.after(delay, Event::Log(LogStep::Wake(node)));
        }
        let mut said = Vec::new();
        while let Some(output) = running.replica.poll_output() {
            match output {
                Output::Disk(request) => disk.submit(cx, machine.host(), machine.disk.fault(), request),
                Output::Event(event) => said.push(event),
                Output::Members { index, members } => {
                    self.news.extend(
                        self.history.on_members(index, &members).map(|old| News::MembersChanged { old }),
                    );
                    said.push(LogEvent::Members(members));
                }
            }
        }
        said.retain(|event| !self.carry_for_a_founder(cx, links, node, event));
        for event in &said {
            self.observe(cx, links, node, event);
        }
        self.tell(cx, machine, said);
    }

    /// A kernel carries the log's messages only within a cluster, so until two founders both have one, they get help.
    fn carry_for_a_founder(&self, cx: &mut Context, links: Links, from: Node, event: &LogEvent) -> bool {
        let LogEvent::Send { to, bytes } = event else { return false };
        let is_founding = |node: Node| {
            let machine = &links.machines[node];
            machine.is_founder()
                && machine
                    .kernel()
                    .and_then(|kernel| kernel.ledger())
                    .is_some_and(|ledger| !ledger.is_founded())
        };
        let Some((&to, _)) = self.copies.iter().find(|(_, copy)| copy.id == *to) else { return false };
        let needs_help = self.founders.len() > 1 && (is_founding(from) || is_founding(to));
        if needs_help {
            let delay = cx.dice.micros(100..=1000);
            cx.after(delay, Event::Log(LogStep::Carry { from, to, bytes: bytes.clone() }));
        }
        needs_help
    }

    fn observe(&mut self, cx: &mut Context, links: Links, node: Node, event: &LogEvent) {
        let running =
            self.copies.get_mut(&node).and_then(|copy| copy.running.as_mut()).expect("it has just run");
        match event {
            LogEvent::Leading { term } => {
                running.term = Some(*term);
                running.follows = false;
                if let Some(before) = self.history.on_leading((*term, links.machines[node].id())) {
                    self.leader = Some(node);
                    self.check_votes(cx, node, *term);
                    cx.timeline.mark(cx.now(), Some(node), || format!("leads in term {term}"));
                    if before.is_some() {
                        cx.hit(Sign::Election);
                        self.news.push(News::Reelected(node));
                    }
                }
            }
            LogEvent::Following { leader } => {
                running.follows = leader.is_some();
                running.in_flight = 0;
                if running.term.take().is_some()
                    && !self.is_quorum(|other| links.network.carries(other, node))
                {
                    cx.hit(Sign::NoQuorum);
                }
            }
            LogEvent::Committed { index, bytes } => {
                let applied = running.applied;
                running.applied = applied.max(*index);
                running.in_flight = running.in_flight.saturating_sub(1);
                if let Some(made_at) =
                    self.history.on_committed(&mut cx.findings, (node, applied), *index, bytes)
                {
                    self.check_durability(cx, node, *index, bytes);
                    self.news.push(News::Committed { index: *index, made_at });
                }
            }
            LogEvent::Confirmed { id, leading } => {
                if let Some(began) = self.rounds.remove(&(node, *id)).filter(|_| *leading) {
                    self.confirmed_from = self.confirmed_from.max(began);
                    self.check_confirmation(cx, node, began);
                }
                self.history.on_confirmed(&mut cx.findings, node, *id, *leading)
            }
            LogEvent::Behind => cx.hit(Sign::Snapshot),
            LogEvent::Stalled(Some(_)) => cx.hit(Sign::LogStalled),
            LogEvent::HandedOver if running.follows => cx.hit(Sign::HandedOver),
            _ => {}
        }
    }

    /// The node is the first to take an entry as committed. A disk that has since been erased may have had it.
    fn check_durability(&self, cx: &mut Context, node: Node, index: u64, bytes: &[u8]) {
        let lacks = |copy: &LogCopy| {
            let stored = copy.disk.durable.entry(index).and_then(|row| Content::read(row).ok());
            !matches!(stored, Some((_, Content::Ledger(stored))) if stored == bytes)
        };
        if !self.is_on_a_majority(node, lacks) {
            cx.findings.violate(
                "commits-are-durable",
                Some(node),
                format!("entry {index} is on too few disks"),
            );
        }
    }

    /// The node has been elected. A voter that forgot its vote in a crash could elect another in the same term.
    pub fn check_votes(&self, cx: &mut Context, node: Node, term: u64) {
        let lacks = |copy: &LogCopy| copy.disk.durable.head().is_ok_and(|head| head.term() < term);
        if !self.is_on_a_majority(node, lacks) {
            cx.findings.violate("votes-are-durable", Some(node), format!("term {term} is on too few disks"));
        }
    }

    fn is_on_a_majority(&self, node: Node, lacks: impl Fn(&LogCopy) -> bool) -> bool {
        self.holds_for_voters(node, |set| {
            let lacking = self.copies.values().filter(|copy| set.contains(&copy.id) && lacks(copy));
            set.len() - lacking.count() > set.len() / 2
        })
    }

    /// The node's log says that it still leads, in a round that `began` then.
    fn check_confirmation(&self, cx: &mut Context, node: Node, began: Duration) {
        let leader = self.copies[&node].id;
        let has_heard = |to, from| self.heard.get(&(to, from)).is_some_and(|at| *at >= began);
        let has_answered =
            |voter: &&NodeId| **voter == leader || (has_heard(**voter, leader) && has_heard(leader, **voter));
        if !self.holds_for_voters(node, |set| set.iter().filter(has_answered).count() > set.len() / 2) {
            cx.findings.violate(
                "deposed-leaders-know-it",
                Some(node),
                "it was confirmed, and no majority had answered it since it asked".into(),
            );
        }
    }

    /// For the committed voters, or for those of a change that the node knows of.
    fn holds_for_voters(&self, node: Node, holds: impl Fn(&BTreeSet<NodeId>) -> bool) -> bool {
        let latest = self.copies[&node].running.as_ref().and_then(|running| running.replica.voters());
        holds(&self.members().voters) || latest.is_some_and(|(_, sets)| sets.iter().any(holds))
    }

    fn tell(&mut self, cx: &mut Context, machine: &Machine, mut events: Vec<LogEvent>) {
        let running = self.running(machine.node()).expect("it has just run");
        if cx.now() < running.unaware_until {
            let is_news =
                |event: &mut LogEvent| !matches!(event, LogEvent::Send { .. } | LogEvent::Confirmed { .. });
            running.withheld.extend(events.extract_if(.., is_news));
        } else {
            events.splice(..0, take(&mut running.withheld));
        }
        if !events.is_empty() {
            running.clear_at = running.clear_at.max(cx.now() + cx.dice.micros(20..=300));
            let step = LogStep::Tell { node: machine.node(), life: machine.life(), events };
            cx.after(running.clear_at - cx.now(), Event::Log(step));
        }
    }

    /// Has the leader hand over, and keeps that from its kernel for a while.
    pub fn depose(&mut self, cx: &mut Context, links: Links, unaware: Duration) {
        let Some(old) = self.leader else { return };
        let mut members = self.members().clone();
        members.voters.remove(&links.machines[old].id());
        if let Some(running) = self.running(old).filter(|_| !members.voters.is_empty())
            && let Some(term) = running.term
        {
            running.unaware_until = cx.now() + unaware;
            self.submit(cx, links, old, LogCommand::SetMembers { term, members });
        }
    }

    pub fn inform_all(&mut self) {
        for running in self.copies.values_mut().filter_map(|copy| copy.running.as_mut()) {
            running.unaware_until = Duration::ZERO;
        }
    }
}
