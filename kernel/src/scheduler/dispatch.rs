//! Gives queued jobs to hosts. The jobs of one kind wait in one line, and only the first of each line is ever looked
//! at, so the cost of a claim does not depend on the length of the queue.
//!
//! A line whose first job fits nowhere is passed by the others, until it holds room as a waiting workload would.

use std::cmp::Reverse;
use std::collections::{BTreeMap, BTreeSet};
use std::ops::Bound;
use std::time::Duration;

use super::avoidance;
use super::candidates::{Candidates, Wish};
use super::census::Census;
use super::failing::Failing;
use super::plan::Effort;
use super::preemption::{Offer, RoomSearch};
use super::progress::Progress;
use super::room::LOOK_AGAIN;
use crate::base::{Instant, Name, NodeId, Timers};
use crate::cluster::Fleet;
use crate::features::jobs::{ClaimRow, Ending, JobCommand};
use crate::ledger::{Command, Ledger};
use crate::limits;
use crate::model::{Fence, JobId, JobKind, KindId, Outcome, Priority, Refusal};
use crate::scheduler::placement::{Ask, Engine, Spread};

/// A line that waits is also looked at by the clock, for what no host's change announces: a gate, a secret, company,
/// or work to hold room against. The pause doubles from `LOOK_AGAIN`, this many times.
const DOUBLINGS: u32 = 4;
/// The least time between searches of every host for room to hold, unless the last one found victims.
const SEARCH_GAP: Duration = Duration::from_millis(500);
/// How long a host is given no job of a kind after refusing one: for lack of room, and for any other reason.
const CROWDED: Duration = Duration::from_millis(250);
const UNWILLING: Duration = Duration::from_secs(1);
/// With more openings than this, asking the index costs less than checking each of them.
const FEW: usize = 16;

/// A line's place in the order of service: the highest priority, then the deepest children, then the oldest job.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord)]
struct Rank {
    level: Reverse<i32>,
    depth: Reverse<u8>,
    job: JobId,
    kind: KindId,
}

#[derive(Debug, Default)]
pub(crate) struct Lines {
    /// One for each kind that has an unfinished job.
    lines: BTreeMap<KindId, Line>,
    /// Kinds whose jobs have changed in the ledger.
    touched: BTreeSet<KindId>,
    /// Lines whose first job is yet to be tried, and those whose first job fitted nowhere.
    fresh: BTreeSet<Rank>,
    stalled: BTreeSet<Rank>,
    /// Hosts to put to the stalled lines that come after `passed`.
    openings: BTreeSet<NodeId>,
    passed: Option<Rank>,
    timers: Timers<KindId>,
    failing: Failing,
}

#[derive(Debug)]
struct Line {
    name: Name,
    priority: Priority,
    depth: u8,
    /// Absent while none of its jobs is ready.
    rank: Option<Rank>,
    /// Since when it has been stalled, and how often the clock has had it looked at since.
    waiting: Option<(Instant, u32)>,
    hold: Option<NodeId>,
    search_at: Instant,
    /// Hosts that have just refused one of its jobs.
    avoided: BTreeMap<NodeId, Instant>,
    /// Hosts whose refusal no victim would mend, and that have run none of its jobs since. Victims there could be
    /// stopped for nothing, again and again.
    spared: BTreeSet<NodeId>,
}

/// The jobs' part in one plan.
pub(crate) struct Dispatch<'a> {
    pub now: Instant,
    pub ledger: &'a Ledger,
    pub fleet: &'a Fleet,
    pub candidates: &'a mut Candidates,
    pub lines: &'a mut Lines,
    pub workloads: &'a BTreeMap<Name, Box<Progress>>,
    pub census: &'a mut Census,
    /// For the next plan.
    pub openings: &'a mut BTreeSet<NodeId>,
    pub gone: &'a BTreeSet<Fence>,
    pub commands: &'a mut Vec<Command>,
    pub last_fence: &'a mut Fence,
    pub effort: &'a mut Effort,
}

impl Lines {
    pub fn touch(&mut self, kind: KindId) {
        self.touched.insert(kind);
    }

    /// Notes how a claim has ended.
    pub fn on_end(&mut self, now: Instant, claim: &ClaimRow, Ending { outcome, result, .. }: &Ending) {
        let ClaimRow { kind, node, .. } = *claim;
        let Some(line) = self.lines.get_mut(&kind) else { return };
        if claim.stopping.is_none() {
            self.failing.on_end(now, (kind, &line.name), node, outcome, result.retry);
        }
        match outcome {
            // That may be down to this one job's command.
            Outcome::Refused(Refusal::CannotStart(_)) => {}
            Outcome::Refused(refusal) => {
                let pause = if matches!(refusal, Refusal::Room(_)) { CROWDED } else { UNWILLING };
                line.avoided.insert(node, now + pause);
                line.spared.extend(refusal.is_beyond_preemption().then_some(node));
            }
            Outcome::Finished(_) => _ = line.spared.remove(&node),
            _ => {}
        }
    }

    pub fn failing(&self) -> &Failing {
        &self.failing
    }

    /// The host on which room is held for the kind.
    pub fn hold_of(&self, kind: KindId) -> Option<NodeId> {
        self.lines.get(&kind)?.hold
    }

    pub(crate) fn begin_plan(
        &mut self,
        now: Instant,
        ledger: &Ledger,
        engine: &mut Engine,
        census: &mut Census,
        openings: &mut BTreeSet<NodeId>,
    ) {
        for kind in std::mem::take(&mut self.touched) {
            let first = ledger.jobs.next_ready(kind, JobId::default());
            if !self.lines.contains_key(&kind) && ledger.jobs.has_unfinished(kind) {
                let JobKind { name, priority, depth, .. } = ledger.jobs.kinds()[&kind].clone();
                census.count_workload(priority.level, true, true);
                self.lines.insert(
                    kind,
                    Line {
                        name,
                        priority,
                        depth: depth.unwrap_or(0),
                        rank: None,
                        waiting: None,
                        hold: None,
                        search_at: now,
                        avoided: BTreeMap::new(),
                        spared: BTreeSet::new(),
                    },
                );
            }
            let Some(line) = self.lines.get_mut(&kind) else { continue };
            if first.is_none() {
                line.waiting = None;
                openings.extend(line.release(kind, engine, census));
            }
            if line.rank.map(|rank| rank.job) != first {
                self.list(kind, first);
            }
            if !ledger.jobs.has_unfinished(kind) {
                census.count_workload(
                    self.lines.remove(&kind).expect("it was just read").priority.level,
                    true,
                    false,
                );
            }
        }
        while let Some(kind) = self.timers.pop(now) {
            if let Some((_, looks)) = self.lines.get_mut(&kind).and_then(|line| line.waiting.as_mut()) {
                *looks += 1;
            }
            self.retry(kind);
        }
        if !self.stalled.is_empty() && !openings.is_empty() {
            self.passed = None;
            self.openings.extend(openings.iter());
            for kind in openings.iter().flat_map(|node| engine.holds(*node)).filter_map(|hold| hold.kind) {
                self.retry(kind);
            }
        }
    }

    /// Makes `first` the line's first job, to be tried.
    fn list(&mut self, kind: KindId, first: Option<JobId>) {
        let line = self.lines.get_mut(&kind).expect("the caller found it");
        if let Some(old) = std::mem::replace(
            &mut line.rank,
            first.map(|job| Rank {
                level: Reverse(line.priority.level),
                depth: Reverse(line.depth),
                job,
                kind,
            }),
        ) && !self.fresh.remove(&old)
        {
            self.stalled.remove(&old);
        }
        self.fresh.extend(line.rank);
        self.timers.cancel(&kind);
    }

    fn retry(&mut self, kind: KindId) {
        let stalled =
            self.lines.get(&kind).and_then(|line| line.rank).filter(|rank| self.stalled.remove(rank));
        self.fresh.extend(stalled);
    }

    fn next_stalled(&self) -> Option<Rank> {
        let after = self.passed.map_or(Bound::Unbounded, Bound::Excluded);
        self.stalled.range((after, Bound::Unbounded)).next().copied().filter(|_| !self.openings.is_empty())
    }

    /// Whether the last plan was cut short.
    pub(crate) fn is_busy(&self) -> bool {
        !self.fresh.is_empty() || self.next_stalled().is_some()
    }

    pub(crate) fn deadline(&self) -> Option<Instant> {
        self.timers.next()
    }

    pub(crate) fn len(&self) -> usize {
        self.lines.len()
    }
}

impl Line {
    fn release(&mut self, kind: KindId, engine: &mut Engine, census: &mut Census) -> Option<NodeId> {
        let node = self.hold.take()?;
        engine.release(node, &self.name, Some(kind));
        census.count_holds(self.priority, 1, 0);
        Some(node)
    }
}

impl Dispatch<'_> {
    /// Serves the lines whose priority is above `level`.
    pub fn run(&mut self, level: Option<i32>) {
        while self.commands.len() < limits::COMMANDS_PER_ENTRY
            && !self.effort.is_spent(&self.candidates.engine)
        {
            let fresh = self.lines.fresh.first().copied();
            let stalled = self.lines.next_stalled();
            let Some(rank) = fresh.into_iter().chain(stalled).min() else {
                return self.lines.openings.clear();
            };
            if level.is_some_and(|level| rank.level.0 <= level) {
                return;
            }
            self.effort.items += 1;
            if Some(rank) == stalled {
                // A host with no slot left helps no job, so a busy cluster puts nothing to most lines.
                let engine = &self.candidates.engine;
                self.lines.passed = stalled;
                self.lines.openings.retain(|node| engine.has_slot(*node));
            }
            self.serve(rank, Some(rank) == stalled);
        }
    }

    fn serve(&mut self, rank @ Rank { job, kind: id, .. }: Rank, stalled: bool) {
        let Self { now, ledger, workloads, .. } = *self;
        let row = &ledger.jobs[&job];
        let kind = &ledger.jobs.kinds()[&id];
        let template = if stalled { kind.template.clone() } else { kind.template_for(&row.order) };
        if ledger.packages.check(&template).is_err() {
            return self.advance(id, job, JobCommand::Condemn(job));
        }
        let wish = Wish::new(ledger, (&kind.name, &template, kind.priority.level), |other| {
            Some(&workloads.get(other)?.spread)
        });
        let engine = &mut self.candidates.engine;
        let ask = Ask { kind: Some(id), ..wish.ask(None) };
        if stalled {
            let openings = &self.lines.openings;
            if openings.len() > FEW || openings.iter().any(|node| engine.objection(&ask, *node).is_none()) {
                self.lines.retry(id);
            }
            return;
        }

        let unable = row.past.as_ref().map_or(&[][..], |past| past.unable());
        if !unable.is_empty() && !avoidance::has_untried_host(ledger, self.fleet, engine, &ask, unable) {
            self.lines.failing.excuse(id, unable);
            return self.advance(id, job, JobCommand::GiveUp(job));
        }
        let line = self.lines.lines.get_mut(&id).expect("it has a rank");
        let held = line.release(id, engine, self.census);
        line.avoided.retain(|_, until| *until > now);
        let waiting = line.waiting.map_or(now, |(since, _)| since);
        let mut avoided = avoidance::passed_over(now, waiting, (engine, &self.lines.failing), &ask, row);
        avoided.extend(&line.avoided);
        if template.may_submit.is_some() {
            avoided.extend(ledger.jobs.crowded_hosts(line.depth).map(|node| (node, now + CROWDED)));
        }
        let refusers = row.past.as_ref().map_or(&[][..], |past| &past.refusers);
        let overtaken = line.waiting.is_some_and(|(since, _)| now >= since + limits::OVERTAKEN);
        let cached = self.fleet.warm_for(&template, Vec::new());
        let choose = |engine: &mut Engine, unable: &[NodeId], refusers: &[NodeId]| {
            let avoids =
                |node| avoided.contains_key(&node) || unable.contains(&node) || refusers.contains(&node);
            engine
                .choose(&Ask { avoided: Some(&avoids), cached: &cached, ..ask }, &mut Spread::default())
                .ok()
        };
        let mut choice = choose(engine, unable, refusers);
        let mut offer = None;
        if choice.is_none() {
            let avoids =
                |node| avoided.contains_key(&node) || unable.contains(&node) || refusers.contains(&node);
            offer = self.seek_room(&Ask { avoided: Some(&avoids), ..ask }, id, held, overtaken);
            // An owner who has refused this very job is asked again only if nobody else has room, or is about to.
            // Otherwise one idle host that always refuses would keep the job from ever preempting.
            // The same goes for a host that could not start it. If it still cannot, the job steps out of its line for a
            // while, so that those behind it are not kept from that host.
            if (!refusers.is_empty() || !unable.is_empty()) && !offer.as_ref().is_some_and(Offer::is_imminent)
            {
                choice = choose(&mut self.candidates.engine, &[], &[]);
            }
        }
        let line = self.lines.lines.get_mut(&id).expect("it has a rank");
        match choice {
            Some(choice) => {
                line.waiting = None;
                self.openings.extend(held);
                self.lines.failing.on_claim(now, id, choice.node);
                self.candidates.place(&ask, &choice);
                *self.last_fence = self.last_fence.next();
                self.advance(
                    id,
                    job,
                    JobCommand::Claim { job, fence: *self.last_fence, node: choice.node, gpus: choice.gpus },
                );
            }
            None => {
                let (_, looks) = *line.waiting.get_or_insert((now, 0));
                let retry_at = avoided
                    .values()
                    .copied()
                    .fold(now + LOOK_AGAIN * (1 << looks.min(DOUBLINGS)), Instant::min);
                self.lines.fresh.remove(&rank);
                self.lines.stalled.insert(rank);
                self.lines.timers.set_by(id, retry_at);
                self.hold_room(rank, held, offer);
            }
        }
    }

    /// The line is then ahead of the ledger, until the next plan.
    fn advance(&mut self, kind: KindId, job: JobId, command: JobCommand) {
        self.commands.push(Command::Job(command));
        self.lines.list(kind, self.ledger.jobs.next_ready(kind, job));
        self.lines.touch(kind);
    }

    /// Finds where room could be made for the line's first job: where it was `held`, unless another host is better.
    fn seek_room(&mut self, ask: &Ask, kind: KindId, held: Option<NodeId>, overtaken: bool) -> Option<Offer> {
        let line = self.lines.lines.get_mut(&kind).expect("it has a rank");
        let engine = &self.candidates.engine;
        let ledger = self.ledger;
        let gone = self.gone;
        let mut priority = line.priority;
        if !self.census.may_hold(priority.level, overtaken) || self.census.holds_left(priority) == 0 {
            return None;
        }
        let defers = priority.preempt && self.fleet.awaits_hosts(self.now, &ledger.nodes);
        priority.preempt &= !defers;
        let mut search = RoomSearch {
            ledger,
            ask,
            priority,
            overtaken: overtaken || defers,
            gone,
            effort: 0,
            gated: false,
        };
        let searches = self.now >= line.search_at;
        let others = engine.open_hosts().take_while(|_| searches).filter(|node| Some(*node) != held);
        let best = held
            .into_iter()
            .chain(others)
            .filter_map(|node| {
                search.priority.preempt = priority.preempt && !line.spared.contains(&node);
                search.offer(engine, node)
            })
            .min_by_key(|offer| offer.cost);
        if searches && best.as_ref().is_none_or(|offer| offer.victims.is_empty()) {
            line.search_at = self.now + SEARCH_GAP;
        }
        self.effort.items += search.effort;
        best
    }

    fn hold_room(&mut self, Rank { job, kind, .. }: Rank, held: Option<NodeId>, offer: Option<Offer>) {
        let line = self.lines.lines.get_mut(&kind).expect("it has a rank");
        if let Some(Offer { node, victims, hold, .. }) = offer {
            self.candidates.engine.hold(node, hold);
            line.hold = Some(node);
            self.census.count_holds(line.priority, 0, 1);
            self.commands.extend(
                victims.into_iter().map(|fence| Command::Job(JobCommand::Preempt { fence, by: job })),
            );
        }
        self.openings.extend(held.filter(|_| held != line.hold));
    }
}
