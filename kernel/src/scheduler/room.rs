//! Holding room for replicas that fit nowhere.
//!
//! A hold is never stored. It is worked out again whenever its workload is looked at, and instances that
//! are already stopping count as gone. So a new leader finds the same room once it has heard that host, and
//! it preempts nothing until it has heard them all.

use std::collections::{BTreeMap, BTreeSet};
use std::time::Duration;

use super::placement::Hold;
use super::plan::Planner;
use super::preemption::{Cost, Offer, RoomSearch};
use super::progress::{Backoff, Need, Search};
use crate::base::NodeId;
use crate::features::workloads::InstanceCommand;
use crate::ledger::Command;
use crate::limits;
use crate::model::{Refusal, Replicas};
use crate::scheduler::placement::Ask;

/// How often a new leader looks, while it waits for its hosts before it preempts.
pub(crate) const LOOK_AGAIN: Duration = Duration::from_millis(250);

impl Planner<'_> {
    /// Brings the workload's holds into line with the replicas that wait.
    pub(crate) fn make_room(&mut self) {
        let name = self.name;
        let priority = self.row.spec.priority;
        let hosts = std::mem::take(&mut self.progress.holds);
        self.census.count_holds(priority, hosts.len(), 0);
        let engine = &mut self.candidates.engine;
        let before: BTreeMap<_, _> = BTreeSet::from_iter(hosts.iter().copied())
            .into_iter()
            .map(|node| (node, engine.release(node, name, None)))
            .collect();
        let starved = self.progress.is_starved();
        self.progress.waiting_since = starved.then(|| self.progress.waiting_since.unwrap_or(self.now));
        let leads = std::mem::take(&mut self.progress.leads);
        if self.census.may_hold(priority.level, self.progress.is_overtaken(self.now))
            && (starved || !hosts.is_empty())
        {
            self.seek(&before, leads, hosts.len());
        } else {
            self.progress.searched = None;
        }
        self.census.count_holds(priority, 0, self.progress.holds.len());
        let now = |node| self.candidates.engine.holds(node).iter().filter(|hold| hold.is_for(name, None));
        self.openings
            .extend(before.iter().filter(|(node, holds)| !now(**node).eq(*holds)).map(|(node, _)| *node));
    }

    /// How many of the replicas, which could go to any host, should have room held.
    fn wants(&mut self, held: usize) -> usize {
        let mut waiting = self.progress.vacant.len();
        let mut replacing = false;
        for replica in self.progress.stuck.iter().copied().take(limits::HOLDS).collect::<Vec<_>>() {
            let survey = self.survey(replica);
            replacing |= survey.summary.need == Need::Replacement;
            // One that fails where it is would most likely fail in a victim's place too.
            waiting +=
                usize::from(survey.summary.need == Need::Instance && !survey.members.iter().any(|m| m.heard));
        }
        // Room that was made for an update is kept until the limits let it be used, and the old instance stops.
        let stopping = self.progress.replicas.iter().filter(|(_, summary)| summary.need == Need::Predecessor);
        let queued = held > 0 && !self.progress.queued.is_empty();
        waiting + stopping.take(held).count().max((replacing || queued).into())
    }

    /// The hosts on which an `every-host` replica waits.
    fn bare_hosts(&self) -> impl Iterator<Item = NodeId> {
        let waits =
            |replica: &&u32| self.progress.replicas.get(replica).is_some_and(|s| s.need == Need::Instance);
        let hosts = self.progress.stuck.iter().filter(waits).filter_map(|replica| self.ordinals.get(replica));
        hosts.copied().filter(|node| !self.ledger.reservations.of(*node).has(self.name))
    }

    fn seek(&mut self, before: &BTreeMap<NodeId, Vec<Hold>>, leads: BTreeSet<NodeId>, held: usize) {
        let everywhere = self.row.replicas == Replicas::EveryHost;
        let bare: BTreeSet<_> = if everywhere { self.bare_hosts().collect() } else { BTreeSet::new() };
        let waiting = if everywhere { bare.len() } else { self.wants(held) };
        let ledger = self.ledger;
        let mut priority = self.row.spec.priority;
        let mut overtaken = self.progress.is_overtaken(self.now);
        let wanted = waiting.min(self.census.holds_left(priority));
        self.progress.crowded_out = wanted < waiting;
        if wanted == 0 {
            self.progress.searched = None;
            return;
        }
        let defers = priority.preempt && self.fleet.awaits_hosts(self.now, &ledger.nodes);
        if defers {
            // It holds against its equals meanwhile, as it will once it has victims.
            priority.preempt = false;
            overtaken = true;
            self.timers.set_by((self.name.clone(), None), self.now + LOOK_AGAIN);
        }
        // A host that would refuse it again would only cost its victims their place, again and again.
        let lasts = |backoff: &Backoff| {
            backoff.until > self.now || backoff.refusal.as_ref().is_some_and(Refusal::is_beyond_preemption)
        };
        let avoided = |node| self.progress.avoided.get(&node).is_some_and(lasts);
        let ask = Ask { avoided: Some(&avoided), ..self.wish.ask(None) };
        let gone = self.gone;
        let mut search = RoomSearch { ledger, ask: &ask, priority, overtaken, gone, effort: 0, gated: false };
        let engine = &mut self.candidates.engine;
        let mut holds = Vec::new();
        let mut victims = BTreeSet::new();
        let eligible = |node: &NodeId| !everywhere || bare.contains(node);

        let rank = |offer: Offer| ((offer.cost, !before.contains_key(&offer.node), offer.node), offer);
        let known: BTreeSet<_> = before.keys().copied().chain(leads).collect();
        let first = known.iter().copied().filter(eligible);
        let mut offers: BTreeMap<_, _> =
            first.filter_map(|node| search.offer(engine, node)).map(rank).collect();
        // The last search of every host still stands if it was for as many replicas, and lost no host since.
        let stands = |search: &Search| search.overtaken == overtaken && search.wanted >= wanted;
        let intact = offers.keys().filter(|(_, new, _)| !new).count() == before.len();
        let mut searched = intact && self.progress.searched.as_ref().is_some_and(stands);
        while holds.len() < wanted {
            // Only room that is already on its way is as good as anything that a search could find.
            if !searched && offers.first_key_value().is_none_or(|((cost, ..), _)| *cost != Cost::default()) {
                let all = ask.only.map_or_else(|| engine.open_hosts().collect(), |only| vec![only]);
                let others = all.into_iter().filter(|node| !known.contains(node)).filter(eligible);
                offers.extend(others.filter_map(|node| search.offer(engine, node)).map(rank));
                searched = true;
            }
            let Some((_, Offer { node, cost, victims: more, mut hold })) = offers.pop_first() else { break };
            victims.extend(more);
            hold.firm |= defers;
            engine.hold(node, hold);
            holds.push(node);
            if holds.len() < wanted && !everywhere {
                offers.extend(search.offer_behind(engine, node, cost).map(rank));
            }
        }
        self.effort.items += search.effort;
        self.gated |= search.gated;
        let kept = before.keys().all(|node| holds.contains(node));
        self.progress.searched = (searched && kept).then_some(Search { overtaken, wanted });
        self.progress.holds = holds;
        let preempt = |fence| Command::Instance(InstanceCommand::Preempt { fence, by: self.name.clone() });
        self.commands.extend(victims.into_iter().map(preempt));
    }
}
