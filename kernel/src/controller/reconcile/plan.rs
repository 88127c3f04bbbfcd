//! Turns one workload's surveys into commands, within its update limits.

use std::collections::BTreeMap;

use super::progress::{Need, Progress, Summary};
use super::survey::{Member, Survey, Surveyor};
use crate::base::{Instant, Name, NodeId, Timers};
use crate::controller::fleet::Fleet;
use crate::controller::placement::{self, Ask, Candidates, Score};
use crate::ledger::{Cause, Command, InstanceCommand, Ledger, WorkloadCommand, WorkloadRow};
use crate::limits;
use crate::model::Fence;

pub(super) struct Planner<'a> {
    pub now: Instant,
    pub ledger: &'a Ledger,
    pub fleet: &'a mut Fleet,
    pub candidates: &'a mut Candidates,
    pub ordinals: &'a BTreeMap<u32, NodeId>,
    pub timers: &'a mut Timers<(Name, Option<u32>)>,
    pub name: &'a Name,
    pub row: &'a WorkloadRow,
    pub progress: &'a mut Progress,
    pub commands: &'a mut Vec<Command>,
    pub last_fence: &'a mut Fence,
}

impl Planner<'_> {
    pub fn run(mut self) {
        let before = self.commands.len();
        // Spreading and the limits need the totals of every replica, so all surveys come first.
        while self.has_room()
            && let Some(replica) = self.progress.dirty.pop_first()
        {
            if let Some(reason) = self.review(replica) {
                return self.abandon(reason);
            }
        }
        self.progress.spread.begin_plan();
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

        let give_up_at = self.give_up_at();
        if give_up_at.is_some_and(|at| at <= self.now) {
            let why = placement::explain(self.ledger, self.fleet, self.row.template(), None, &|_| None);
            return self.abandon(format!("no replica could be placed in time: {why}"));
        }
        let pardons = self.progress.shunned.values().map(|shun| shun.until).filter(|until| *until > self.now);
        if let Some(at) = pardons.filter(|_| self.progress.is_starved()).chain(give_up_at).min() {
            self.timers.set((self.name.clone(), None), at);
        }
        // Replicas that have never had room say nothing against the revision.
        let totals = self.progress.totals;
        let proven = totals.ready > 0 && totals.failed + totals.unavailable == 0;
        if proven
            && totals.unsettled as usize <= self.progress.vacant.len()
            && self.row.settled != Some(self.row.revision)
            && self.commands.len() == before
        {
            let settle = WorkloadCommand::Settle { workload: self.name.clone(), revision: self.row.revision };
            self.commands.push(Command::Workload(settle));
        }
    }

    /// When a rollout that has nowhere to begin is abandoned. Hosts that are offline do not start this clock.
    fn give_up_at(&mut self) -> Option<Instant> {
        let Progress { totals, stuck, replicas, .. } = &*self.progress;
        let hopeless = self.may_abandon()
            && totals.ready == 0
            && (self.row.spares_unsuited() && totals.wanted == 0
                || stuck.iter().any(|replica| replicas[replica].need == Need::Replacement));
        let since = &mut self.progress.hopeless_since;
        *since = hopeless.then(|| since.unwrap_or(self.now));
        since.map(|since| since + self.row.spec.update.deadline)
    }

    fn has_room(&self) -> bool {
        self.commands.len() < limits::COMMANDS_PER_ENTRY
    }

    fn may_abandon(&self) -> bool {
        self.row.is_rolling() && self.row.spec.update.auto_rollback
    }

    fn abandon(&mut self, reason: String) {
        let command =
            WorkloadCommand::Abandon { workload: self.name.clone(), revision: self.row.revision, reason };
        self.commands.push(Command::Workload(command));
    }

    fn survey(&mut self, replica: u32) -> Survey {
        let Self { now, ledger, ordinals, name, row, .. } = *self;
        Surveyor { now, ledger, fleet: self.fleet, ordinals, name, row }.survey(replica)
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
        let progress = &mut *self.progress;
        progress.set(replica, survey.summary);
        for member in survey.members.iter().filter(|member| member.cause == Some(Cause::Failing)) {
            progress.failing_on(self.now, member.node);
        }
        match survey.summary.need {
            Need::Instance if survey.displaced => drop(progress.displaced.insert(replica)),
            Need::Instance if survey.members.is_empty() && survey.only.is_none() => {
                progress.vacant.insert(replica);
                progress.try_vacant = true;
            }
            Need::Instance => drop(progress.needy.insert(replica)),
            Need::Replacement => drop(progress.queued.insert(replica)),
            Need::Nothing | Need::Predecessor => {}
        }
        survey.abandon.filter(|_| self.may_abandon())
    }

    /// Gives an instance to a replica that nothing serves. Says whether a host would do.
    fn fill(&mut self, replica: u32) -> bool {
        let survey = self.survey(replica);
        if survey.summary.need != Need::Instance {
            // A deadline has passed since it was filed.
            self.review(replica);
            return true;
        }
        if let Some(stray) = survey.stray() {
            // This replica's own host is bare, so no update limit is a reason to wait.
            let may_overlap = !stray.exclusive && !self.row.template().exclusive && survey.members.len() == 1;
            match self.choose(&survey, None, false).filter(|_| may_overlap) {
                Some((_, node)) => self.place(replica, &survey, node),
                None => self.stop(replica, &survey, stray),
            }
            return true;
        }
        let broken = survey.members.iter().find(|member| member.heard);
        let mut choice = self.choose(&survey, broken, true);
        if choice.is_none() && broken.is_none() {
            choice = self.choose(&survey, None, false);
        }
        let Some((_, node)) = choice else {
            if survey.refused && self.may_abandon() {
                self.abandon(format!("replica {replica} was refused, and no other host can take it"));
            }
            return false;
        };
        match broken {
            // It serves nobody, so it goes first, and its room can be used again.
            Some(member) => self.stop(replica, &survey, member),
            None => {
                if self.row.template().exclusive {
                    survey.members.iter().for_each(|member| self.stop(replica, &survey, member));
                }
                self.place(replica, &survey, node);
            }
        }
        true
    }

    /// Replaces an instance that serves. Says whether the next in the queue may be tried.
    fn replace(&mut self, replica: u32) -> bool {
        let (update, totals) = (self.row.spec.update, self.progress.totals);
        let max_surge = update.max_surge.unwrap_or(totals.wanted.div_ceil(4));
        // A replica that cannot surge would never move if nothing were allowed to be unavailable.
        let may_stop = totals.unavailable < update.max_unavailable.max(1);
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
        let Some((best, _)) = self.choose(&survey, Some(old), true) else {
            self.progress.queued.remove(&replica);
            self.progress.stuck.insert(replica);
            return true;
        };
        let may_overlap =
            !old.exclusive && !self.row.template().exclusive && survey.only.is_none() && max_surge > 0;
        // A surge to a worse host would leave the workload less even than it was.
        let beside = may_overlap
            .then(|| self.choose(&survey, None, true))
            .flatten()
            .filter(|(score, _)| *score <= best);
        match beside {
            Some((_, node)) if totals.surging < max_surge => self.place(replica, &survey, node),
            Some(_) if totals.unavailable >= update.max_unavailable => return false,
            None if !may_stop => return false,
            _ => self.stop(replica, &survey, old),
        }
        true
    }

    fn choose(
        &mut self,
        survey: &Survey,
        frees: Option<&Member>,
        avoid_failures: bool,
    ) -> Option<(Score, NodeId)> {
        let (now, ledger, shunned) = (self.now, self.ledger, &self.progress.shunned);
        let ask = Ask {
            template: self.row.template(),
            shunned: &|node| {
                shunned.get(&node).is_some_and(|s| s.until > now && (avoid_failures || s.refusal.is_some()))
            },
            only: survey.only,
            home: survey.summary.home,
            previous: survey.previous,
            frees: frees.map(|member| (member.node, &**ledger.template_of(&ledger.instances[&member.fence]))),
        };
        self.candidates.choose(ledger, &mut self.progress.spread, &ask)
    }

    fn place(&mut self, replica: u32, survey: &Survey, node: NodeId) {
        *self.last_fence = self.last_fence.next();
        let (fence, workload, revision) = (*self.last_fence, self.name.clone(), self.row.revision);
        self.commands.push(Command::Instance(InstanceCommand::Place {
            fence,
            workload,
            replica,
            revision,
            node,
        }));
        self.candidates.reserve(self.ledger, node, self.row.template());
        let surging = survey.summary.need == Need::Replacement;
        let summary = Summary {
            home: Some(node),
            surging,
            unavailable: !surging,
            need: Need::Nothing,
            ..survey.summary
        };
        self.progress.set(replica, summary);
    }

    fn stop(&mut self, replica: u32, survey: &Survey, member: &Member) {
        let cause = member.cause.unwrap_or(Cause::Surplus);
        self.commands.push(Command::Instance(InstanceCommand::Stop { fence: member.fence, cause }));
        self.progress.set(replica, Summary { unavailable: true, need: Need::Predecessor, ..survey.summary });
    }
}
