//! Room for replicas that fit nowhere: whom to preempt or wait for, and holding what they leave.
//!
//! A hold is never stored. It is worked out again whenever its workload is looked at, and instances that
//! are already stopping count as gone. So a new leader finds the same room, with no further victim.
//!
//! A victim always has a lower priority than its preemptor, so preemption cannot go in a circle.

use std::cmp::Reverse;
use std::collections::{BTreeMap, BTreeSet};

use super::plan::Planner;
use super::progress::{Need, Search, Shun};
use crate::base::NodeId;
use crate::ledger::{Cause, Command, InstanceCommand, Ledger, Phase};
use crate::limits;
use crate::model::{Assignment, Fence, Priority, Refusal};
use crate::placement::{Ask, Engine, Hold};

/// After this much effort, one search settles for victims of which none could be spared.
const THOROUGH: usize = 200_000;

/// One workload's search for room.
pub(in crate::controller) struct Seeker<'a> {
    pub ledger: &'a Ledger,
    pub ask: &'a Ask<'a>,
    pub priority: Priority,
    /// It has waited for so long that work of its own priority may no longer pass it.
    pub overtaken: bool,
    /// Instances that the engine does not have.
    pub gone: &'a BTreeSet<Fence>,
    pub effort: usize,
}

/// A way to make room for one replica on one host.
pub(in crate::controller) struct Offer {
    pub node: NodeId,
    pub cost: Cost,
    pub victims: Vec<Fence>,
    hold: Hold,
}

/// Lower is better, field by field.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, PartialOrd, Ord)]
pub(in crate::controller) struct Cost {
    /// Instances to wait for that end only when they are told to, and those that end by themselves.
    lasting: usize,
    finite: usize,
    victims: usize,
    highest_victim: Option<i32>,
}

impl Seeker<'_> {
    pub fn offer(&mut self, engine: &Engine, node: NodeId) -> Option<Offer> {
        self.effort += 1;
        engine.could_ever_take(self.ask, node).then_some(())?;
        let (ledger, level) = (self.ledger, self.priority.level);
        let (mut going, mut others) = (Vec::new(), Vec::new());
        let company = &self.ask.template.placement.together_with;
        for (fence, row) in
            ledger.instances_on(node).filter(|(fence, row)| !row.is_ended() && !self.gone.contains(fence))
        {
            let (theirs, finite) =
                (ledger.workloads[&row.workload].spec.priority, ledger.template_of(row).is_finite());
            let (own, lower) = (row.workload == *self.ask.workload, theirs.level < level);
            match row.phase {
                // That room is for the instance's own successor.
                Phase::Stopping { cause: Cause::Outdated, .. } if !own && !lower => {}
                Phase::Stopping { .. } => going.push(ledger.assignment(fence, row)),
                _ if company.contains(&row.workload) => {}
                _ if lower || (self.overtaken && finite && !own && theirs.level == level) => {
                    others.push((theirs, ledger.assignment(fence, row)))
                }
                _ => {}
            }
        }
        // The youngest has the least to lose.
        others.sort_by_key(|(theirs, other)| (theirs.level, Reverse(other.fence)));
        let mut clear = |others: &[&(Priority, Assignment)]| {
            let candidates: Vec<_> = others.iter().map(|(_, other)| other.clone()).collect();
            let thorough = self.effort < THOROUGH;
            engine.clearing(self.ask, node, (&going, &candidates), thorough, &mut self.effort)
        };
        let (preempt, firm) = (self.priority.preempt, self.overtaken);
        let weak: Vec<_> =
            others.iter().filter(|(theirs, _)| theirs.preemptible && theirs.level < level).collect();
        if let Some(mut clearing) = preempt.then(|| clear(&weak)).flatten() {
            let victims: Vec<_> = clearing.chosen.iter().map(|at| weak[*at].1.fence).collect();
            let highest_victim = clearing.chosen.last().map(|at| weak[*at].0.level);
            let cost = Cost { victims: victims.len(), highest_victim, ..Cost::default() };
            clearing.hold.firm = true;
            return Some(Offer { node, cost, victims, hold: clearing.hold });
        }
        // Nobody is preempted while the room would still depend on others, who may never leave.
        let mut awaited: Vec<_> = others.iter().collect();
        awaited.sort_by_key(|(_, other)| (!other.template.is_finite(), other.fence));
        let mut clearing = (!going.is_empty() || !awaited.is_empty()).then(|| clear(&awaited))??;
        let finite = clearing.chosen.iter().filter(|at| awaited[**at].1.template.is_finite()).count();
        clearing.hold.firm = firm;
        let cost = Cost { lasting: clearing.chosen.len() - finite, finite, ..Cost::default() };
        Some(Offer { node, cost, victims: Vec::new(), hold: clearing.hold })
    }
}

impl Planner<'_> {
    /// Brings the workload's holds into line with the replicas that wait.
    pub(super) fn make_room(&mut self) {
        let (name, level) = (self.name, self.row.spec.priority.level);
        let hosts = std::mem::take(&mut self.progress.holds);
        self.census.count_holds(level, hosts.len(), 0);
        let engine = &mut self.candidates.engine;
        let before: BTreeMap<_, _> = BTreeSet::from_iter(hosts.iter().copied())
            .into_iter()
            .map(|node| (node, engine.release(node, name)))
            .collect();
        let starved = self.progress.is_starved();
        self.progress.waiting_since = starved.then(|| self.progress.waiting_since.unwrap_or(self.now));
        let leads = std::mem::take(&mut self.progress.leads);
        if self.census.may_hold(level, self.progress.is_overtaken(self.now)) && (starved || !hosts.is_empty())
        {
            self.seek(&before, leads, hosts.len());
        } else {
            self.progress.searched = None;
        }
        self.census.count_holds(level, 0, self.progress.holds.len());
        let now = |node| self.candidates.engine.holds(node).iter().filter(|hold| hold.workload == *name);
        self.openings
            .extend(before.iter().filter(|(node, holds)| !now(**node).eq(*holds)).map(|(node, _)| *node));
    }

    /// How many replicas could go anywhere, and the hosts of those that could go to only one.
    fn wants(&mut self, held: usize) -> (usize, Vec<NodeId>) {
        let (mut anywhere, mut fixed, mut replacing) = (self.progress.vacant.len(), Vec::new(), false);
        for replica in self.progress.stuck.iter().copied().take(limits::HOLDS).collect::<Vec<_>>() {
            let survey = self.survey(replica);
            match (survey.summary.need, survey.only) {
                (Need::Replacement, None) => replacing = true,
                // One that fails where it is would most likely fail in a victim's place too.
                (Need::Instance, _) if survey.members.iter().any(|member| member.heard) => {}
                (Need::Instance, None) => anywhere += 1,
                (Need::Instance, Some(only)) => fixed.push(only),
                _ => {}
            }
        }
        // Room that was made for an update is kept while the old instance stops.
        let between = self.progress.replicas.iter().filter(|(_, summary)| summary.need == Need::Predecessor);
        let kept = if held > 0 && fixed.is_empty() { between.take(held).count() } else { 0 };
        (anywhere + kept.max(replacing.into()), fixed)
    }

    fn seek(&mut self, before: &BTreeMap<NodeId, Vec<Hold>>, leads: BTreeSet<NodeId>, held: usize) {
        let (anywhere, fixed) = self.wants(held);
        let (ledger, priority, overtaken) =
            (self.ledger, self.row.spec.priority, self.progress.is_overtaken(self.now));
        let allowed = limits::HOLDS.saturating_sub(self.census.holds_from(priority.level));
        // A host whose owner has refused it would only cost its victims their place, again and again.
        let lasts = |shun: &Shun| shun.until > self.now || matches!(shun.refusal, Some(Refusal::Owner(_)));
        let shunned = |node| self.progress.shunned.get(&node).is_some_and(lasts);
        let ask = Ask { shunned: Some(&shunned), ..self.wish.ask(None) };
        let mut seeker = Seeker { ledger, ask: &ask, priority, overtaken, gone: &BTreeSet::new(), effort: 0 };
        let (engine, mut holds, mut victims) = (&mut self.candidates.engine, Vec::new(), BTreeSet::new());
        let mut accept = |engine: &mut Engine, offer: Offer| {
            victims.extend(offer.victims);
            engine.hold(offer.node, offer.hold);
            holds.push(offer.node);
        };
        for node in fixed.iter().take(allowed) {
            seeker.offer(engine, *node).into_iter().for_each(|offer| accept(engine, offer));
        }

        let wanted = anywhere.min(allowed.saturating_sub(fixed.len()));
        let rank = |offer: Offer| ((offer.cost, !before.contains_key(&offer.node), offer.node), offer);
        let known: BTreeSet<_> = before.keys().copied().chain(leads).collect();
        let mut offers: BTreeMap<_, _> =
            known.iter().filter_map(|node| seeker.offer(engine, *node)).map(rank).collect();
        // The last search of every host still stands if it was for as many replicas, and lost no host since.
        let stands = |search: &Search| search.overtaken == overtaken && search.wanted >= wanted;
        let intact = before.keys().all(|node| offers.values().any(|offer| offer.node == *node));
        let (mut found, mut everywhere) = (0, intact && self.progress.searched.as_ref().is_some_and(stands));
        while found < wanted {
            // Only room that is already on its way is as good as anything that a search could find.
            if !everywhere && offers.first_key_value().is_none_or(|((cost, ..), _)| *cost != Cost::default())
            {
                let others = ask.only.map_or_else(|| engine.open_hosts().collect(), |only| vec![only]);
                offers.extend(
                    others
                        .into_iter()
                        .filter(|node| !known.contains(node))
                        .filter_map(|node| seeker.offer(engine, node))
                        .map(rank),
                );
                everywhere = true;
            }
            let Some(((_, _, node), offer)) = offers.pop_first() else { break };
            accept(engine, offer);
            found += 1;
            offers.extend((found < wanted).then(|| seeker.offer(engine, node)).flatten().map(rank));
        }
        *self.effort += seeker.effort;
        let kept = before.keys().all(|node| holds.contains(node));
        self.progress.searched = (everywhere && kept).then_some(Search { overtaken, wanted });
        self.progress.crowded_out = anywhere + fixed.len() > allowed;
        self.progress.holds = holds;
        let preempt = |fence| Command::Instance(InstanceCommand::Preempt { fence, by: self.name.clone() });
        self.commands.extend(victims.into_iter().map(preempt));
    }
}
