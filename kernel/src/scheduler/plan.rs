//! Turns one workload's surveys into commands, within its update limits.

use std::collections::{BTreeMap, BTreeSet};
use std::time::Duration;

use super::candidates::{Candidates, Wish};
use super::census::Census;
use super::leases::Leases;
use super::objections::Objections;
use super::progress::{Need, Progress, Summary};
use super::survey::{Survey, Surveyed, Surveyor};
use crate::api::Health;
use crate::base::{Instant, Name, NodeId, Timers};
use crate::cluster::Fleet;
use crate::features::workloads::{Failures, InstanceCommand, WorkloadCommand, WorkloadRow};
use crate::ledger::{Command, Ledger};
use crate::limits;
use crate::model::{Cause, Fence};
use crate::scheduler::placement::{Ask, Choice, Engine, Spread, Unplaced};

/// Nothing tells the leader when the application's gate has changed its mind. It is asked again after
/// this long, doubling up to 32 times as long.
const GATE_RETRY: Duration = Duration::from_millis(500);

pub(crate) struct Planner<'a> {
    pub now: Instant,
    pub ledger: &'a Ledger,
    pub fleet: &'a mut Fleet,
    pub leases: &'a mut Leases,
    pub candidates: &'a mut Candidates,
    pub ordinals: &'a BTreeMap<u32, NodeId>,
    pub timers: &'a mut Timers<(Name, Option<u32>)>,
    pub census: &'a mut Census,
    pub openings: &'a mut BTreeSet<NodeId>,
    pub name: &'a Name,
    pub row: &'a WorkloadRow,
    /// What the present revision asks, and what the one for held replicas does.
    pub wishes: (&'a Wish<'a>, Option<&'a Wish<'a>>),
    /// The one of those that is being placed.
    pub wish: &'a Wish<'a>,
    pub progress: &'a mut Progress,
    pub group: Option<&'a mut Spread>,
    pub commands: &'a mut Vec<Command>,
    pub last_fence: &'a mut Fence,
    pub effort: &'a mut Effort,
    /// The claims that this plan ends, which the engine no longer has.
    pub gone: &'a BTreeSet<Fence>,
    /// A replica has come to a host, or was kept from every host by the gate alone.
    pub arrived: bool,
    pub gated: bool,
    /// The plan was full before it had done.
    pub unfinished: bool,
}

/// What one plan has looked at. A long one is cut short, so that heartbeats are answered.
pub(crate) struct Effort {
    /// Replicas and instances.
    pub items: usize,
    looks_before: usize,
}

impl Effort {
    const MOST: usize = 50_000;

    pub fn new(engine: &Engine) -> Self {
        Self { items: 0, looks_before: engine.looks() }
    }

    pub fn is_spent(&self, engine: &Engine) -> bool {
        self.items + engine.looks().wrapping_sub(self.looks_before) / 4 >= Self::MOST
    }
}

impl Planner<'_> {
    pub fn run(&mut self) {
        let before = self.commands.len();
        // Spreading and the limits need the totals of every replica, so all surveys come first.
        while self.has_room()
            && let Some(replica) = self.progress.dirty.pop_first()
        {
            if let Some(reason) = self.review(replica) {
                return self.abandon(reason);
            }
        }
        self.group.as_deref_mut().unwrap_or(&mut self.progress.spread).refresh();
        // The displaced go first, or another replica could take the room that they gave up.
        while self.has_room()
            && let Some(replica) =
                self.progress.displaced.pop_first().or_else(|| self.progress.needy.pop_first())
        {
            if !self.fill(replica) {
                self.progress.stuck.insert(replica);
            }
        }
        while self.has_room()
            && let Some(&replica) = self.progress.vacant.first().filter(|_| self.progress.try_vacant)
        {
            self.progress.try_vacant = self.fill(replica);
        }
        while self.has_room()
            && let Some(&replica) = self.progress.queued.first()
            && self.replace(replica)
        {}

        // What has not been tried yet is not known to be waiting.
        if !self.has_room() {
            self.unfinished = true;
            return;
        }
        // Room is held for one revision at a time, and first for the replicas that nothing serves.
        if let Some(&replica) = self.progress.vacant.first().or(self.progress.stuck.first()) {
            self.turn_to(replica);
        }
        self.make_room();
        self.wish = self.wishes.0;
        let give_up_at = self.give_up_at();
        if give_up_at.is_some_and(|at| at <= self.now) {
            let ask = self.wish.ask(None);
            let cluster = (self.ledger, &*self.fleet, &self.candidates.engine);
            let why = Objections::find(cluster, &ask, None, None).sentence();
            return self.abandon(format!("no replica could be placed in time: {why}"));
        }
        if let Some(at) = self.retry_at().into_iter().chain(give_up_at).min() {
            self.timers.set_by((self.name.clone(), None), at);
        }
        // Replicas that have never had room say nothing against the revision.
        let totals = self.progress.totals;
        let proven = totals.ready > 0 && totals.failed + totals.unavailable == 0;
        if proven
            && totals.unsettled as usize <= self.progress.vacant.len()
            && self.row.gate.is_none()
            && self.row.settled != Some(self.row.revision)
            && self.commands.len() == before
        {
            let settle = WorkloadCommand::Settle { workload: self.name.clone(), revision: self.row.revision };
            self.commands.push(Command::Workload(settle));
        }
    }

    /// When time alone could help a replica that waits.
    fn retry_at(&mut self) -> Option<Instant> {
        let progress = &mut *self.progress;
        progress.gated = if progress.is_starved() { progress.gated + u32::from(self.gated) } else { 0 };
        let gate = self.gated.then(|| self.now + GATE_RETRY * (1 << progress.gated.saturating_sub(1).min(5)));
        let overtaken = progress
            .waiting_since
            .map(|since| since + limits::OVERTAKEN)
            .filter(|_| self.census.has_finite());
        let pardons = progress.avoided.values().map(|backoff| backoff.until);
        pardons.chain(gate).chain(overtaken).filter(|at| *at > self.now && progress.is_starved()).min()
    }

    /// When a rollout that has nowhere to begin is abandoned. Hosts that are offline do not start this clock.
    fn give_up_at(&mut self) -> Option<Instant> {
        let Progress { totals, stuck, replicas, .. } = &*self.progress;
        let has_begun = match &self.row.gate {
            Some(gate) => gate.holds_all() || totals.updated > 0,
            None => totals.ready > 0,
        };
        let hopeless = self.may_abandon()
            && !has_begun
            && (self.row.spares_unsuited() && totals.wanted == 0
                || stuck.iter().any(|replica| {
                    !self.row.holds(*replica)
                        && replicas.get(replica).is_some_and(|summary| summary.need == Need::Replacement)
                }));
        let since = &mut self.progress.hopeless_since;
        *since = hopeless.then(|| since.unwrap_or(self.now));
        since.map(|since| since + self.row.spec.update.deadline)
    }

    fn turn_to(&mut self, replica: u32) {
        self.wish = self.wishes.1.filter(|_| self.row.holds(replica)).unwrap_or(self.wishes.0);
    }

    fn has_room(&self) -> bool {
        self.commands.len() < limits::COMMANDS_PER_ENTRY && !self.effort.is_spent(&self.candidates.engine)
    }

    fn may_abandon(&self) -> bool {
        let may_run = |revision| self.ledger.packages.check(&self.row.templates[&revision]).is_ok();
        self.row.is_rolling() && self.row.spec.update.auto_rollback && self.row.settled.is_some_and(may_run)
    }

    fn abandon(&mut self, reason: String) {
        let command =
            WorkloadCommand::Abandon { workload: self.name.clone(), revision: self.row.revision, reason };
        self.commands.push(Command::Workload(command));
    }

    fn set(&mut self, replica: u32, summary: Summary) {
        let home = self.progress.set(replica, summary);
        if home != summary.home {
            if let Some(group) = &mut self.group {
                group.moved(home, summary.home);
            }
            self.arrived |= summary.home.is_some();
        }
    }

    pub(crate) fn survey(&mut self, replica: u32) -> Survey {
        let Self { now, ledger, ordinals, name, row, .. } = *self;
        Surveyor {
            now,
            ledger,
            fleet: self.fleet,
            leases: self.leases,
            ordinals,
            name,
            row,
            company: self.wishes.1.filter(|_| row.holds(replica)).unwrap_or(self.wishes.0).ask(None).company,
        }
        .survey(replica)
    }

    /// Surveys a replica and files it under what it needs. Returns why the rollout has failed, if it has.
    fn review(&mut self, replica: u32) -> Option<String> {
        let survey = self.survey(replica);
        let key = (self.name.clone(), Some(replica));
        match survey.wake_at {
            Some(at) => self.timers.set(key, at),
            None => self.timers.cancel(&key),
        }
        self.commands.extend(survey.commands.into_iter().map(Command::Instance));
        self.effort.items += 1;
        self.set(replica, survey.summary);
        let progress = &mut *self.progress;
        for member in survey.members.iter().filter(|member| member.cause == Some(Cause::Failing)) {
            progress.failing_on(self.now, member.node);
        }
        match survey.summary.need {
            Need::Instance if survey.displaced => drop(progress.displaced.insert(replica)),
            // A canary does not ask the same as the others.
            Need::Instance
                if survey.members.is_empty()
                    && survey.only.is_none()
                    && self.row.holds(replica) == self.row.gate.is_some() =>
            {
                progress.vacant.insert(replica);
                progress.try_vacant = true;
            }
            Need::Instance => drop(progress.needy.insert(replica)),
            Need::Replacement => drop(progress.queued.insert(replica)),
            Need::Nothing | Need::Predecessor | Need::Gate => {}
        }
        survey.abandon.filter(|_| self.may_abandon())
    }

    /// Gives an instance to a replica that nothing serves. Says whether a host would do.
    fn fill(&mut self, replica: u32) -> bool {
        self.turn_to(replica);
        let survey = self.survey(replica);
        if survey.summary.need != Need::Instance {
            // A deadline has passed since it was filed.
            self.review(replica);
            return true;
        }
        if let Some(stray) = survey.stray() {
            // This replica's own host is bare, so no update limit is a reason to wait.
            let may_overlap =
                !stray.exclusive && !self.row.template_for(replica).exclusive && survey.members.len() == 1;
            match self.choose(replica, &survey, None, false).filter(|_| may_overlap) {
                Some(choice) => self.place(replica, &survey, choice),
                None => self.stop(replica, &survey, stray),
            }
            return true;
        }
        let broken = survey.members.iter().find(|member| member.heard);
        let mut choice =
            self.choose_target(replica, &survey).or_else(|| self.choose(replica, &survey, broken, true));
        if choice.is_none() && broken.is_none() && !self.progress.avoided.is_empty() {
            choice = self.choose(replica, &survey, None, false);
        }
        let Some(choice) = choice else {
            if survey.refused && self.may_abandon() {
                self.abandon(format!("replica {replica} was refused, and no other host can take it"));
            }
            return false;
        };
        match broken {
            // It serves nobody, so it goes first, and its room can be used again.
            Some(member) => self.stop(replica, &survey, member),
            None => {
                if self.row.template_for(replica).exclusive {
                    for member in &survey.members {
                        self.stop(replica, &survey, member);
                    }
                }
                self.place(replica, &survey, choice);
            }
        }
        true
    }

    /// Replaces an instance that serves. Says whether the next in the queue may be tried.
    fn replace(&mut self, replica: u32) -> bool {
        self.turn_to(replica);
        let update = self.row.spec.update;
        let totals = self.progress.totals;
        let max_surge = update.max_surge.unwrap_or(totals.wanted.div_ceil(4));
        let may_stop = totals.unavailable < self.row.spec.may_be_stopped();
        if totals.surging >= max_surge && !may_stop {
            return false;
        }
        let survey = self.survey(replica);
        let (Need::Replacement, Some(old)) =
            (survey.summary.need, survey.members.iter().find(|member| member.ready))
        else {
            self.review(replica);
            return true;
        };
        let moving = old.cause == Some(Cause::Rebalanced);
        let best = match moving {
            true => self.choose_target(replica, &survey),
            false => self.choose(replica, &survey, Some(old), true),
        };
        let Some(best) = best else {
            self.progress.queued.remove(&replica);
            // A new leader hears the hosts one after another.
            let target = survey.target.and_then(|target| self.fleet.get(&target));
            let expected = target.is_some_and(|host| !host.is_heard() && host.health != Health::Offline);
            match moving {
                true if expected => {
                    self.timers.set_by((self.name.clone(), Some(replica)), self.now + limits::HEARTBEAT)
                }
                true => self.commands.push(Command::Instance(InstanceCommand::Stay(old.fence))),
                false => _ = self.progress.stuck.insert(replica),
            }
            return true;
        };
        let alone = old.exclusive
            || self.row.template_for(replica).exclusive
            || !self.row.template_for(replica).volumes.is_empty();
        let may_overlap = !alone && survey.only.is_none() && max_surge > 0;
        let standing = best.score.standing;
        let beside = match (may_overlap, moving) {
            (false, _) => None,
            (true, true) => Some(best),
            // A surge to a worse host would leave the workload less even than it was.
            (true, false) => {
                self.choose(replica, &survey, None, true).filter(|choice| choice.score.standing <= standing)
            }
        };
        match beside {
            Some(choice) if totals.surging < max_surge => self.place(replica, &survey, choice),
            Some(_) if totals.unavailable >= update.max_unavailable => return false,
            None if !may_stop => return false,
            _ => self.stop(replica, &survey, old),
        }
        true
    }

    /// The host that `rebalance` picked, if it can still take the replica.
    fn choose_target(&mut self, replica: u32, survey: &Survey) -> Option<Choice> {
        let target = survey.target.filter(|_| survey.only.is_none())?;
        self.choose(
            replica,
            &Survey { only: Some(target), summary: survey.summary, ..Survey::default() },
            None,
            true,
        )
    }

    fn choose(
        &mut self,
        replica: u32,
        survey: &Survey,
        frees: Option<&Surveyed>,
        avoid_failures: bool,
    ) -> Option<Choice> {
        let now = self.now;
        let ledger = self.ledger;
        let avoided = &self.progress.avoided;
        let is_avoided = |node| {
            avoided.get(&node).is_some_and(|s| s.until > now && (avoid_failures || s.refusal.is_some()))
        };
        let ask = Ask {
            avoided: (!avoided.is_empty()).then_some(&is_avoided),
            home: survey.summary.home,
            cached: &self
                .fleet
                .warm_for(self.row.template_for(replica), ledger.instances.caches(self.name, replica)),
            frees: frees.map(|old| {
                (old.node, old.fence, ledger.workloads.reservation_of(&ledger.instances[&old.fence]))
            }),
            ..self.wish.ask(survey.only)
        };
        let choice = self
            .candidates
            .engine
            .choose(&ask, self.group.as_deref_mut().unwrap_or(&mut self.progress.spread));
        self.gated |= choice == Err(Unplaced::Gated);
        choice.ok()
    }

    fn place(&mut self, replica: u32, survey: &Survey, choice: Choice) {
        self.candidates.place(&self.wish.ask(None), &choice);
        *self.last_fence = self.last_fence.next();
        let fence = *self.last_fence;
        let workload = self.name.clone();
        let revision = self.row.revision_for(replica).expect("a replica with none needs no instance");
        let Choice { node, gpus, .. } = choice;
        self.commands.push(Command::Instance(InstanceCommand::Place {
            fence,
            workload,
            replica,
            revision,
            node,
            gpus,
        }));
        let surging = survey.summary.need == Need::Replacement;
        let summary = Summary {
            home: Some(node),
            surging,
            unavailable: !surging,
            need: Need::Nothing,
            ..survey.summary
        };
        self.set(replica, summary);
    }

    fn stop(&mut self, replica: u32, survey: &Survey, member: &Surveyed) {
        let cause = member.cause.unwrap_or(Cause::Surplus);
        if cause == Cause::Failing
            && let Some((observed, _)) = self.fleet[&member.node].observed(member.fence)
            && let Some(last_exit) = observed.last_exit.clone()
        {
            let failures = Failures { runs: observed.restarts.max(observed.failures), last_exit };
            self.commands.push(Command::Instance(InstanceCommand::NoteFailures(member.fence, failures)));
        }
        self.commands.push(Command::Instance(InstanceCommand::Stop { fence: member.fence, cause }));
        self.set(replica, Summary { unavailable: true, need: Need::Predecessor, ..survey.summary });
    }
}
