//! The answers to `explain` and to a dry run.

use std::cmp::Reverse;

use super::objections::Objections;
use super::preemption::RoomSearch;
use super::progress::Need;
use super::trial::{Trial, Turn};
use super::views::Schedule;
use crate::api::{Applied, Explanation, Forecast, Lack, Miss, Scored, WorkloadChange};
use crate::base::{Error, ErrorCode, Name, NodeId};
use crate::features::workloads::Goal;
use crate::ledger::Ledger;
use crate::model::{Priority, Replicas, Spec};
use crate::scheduler::placement::{Ask, Choice};

/// Nearest misses that are shown.
const MISSES: usize = 5;
/// Workloads of one dry run that are explained. Each takes a look at every host.
const EXPLAINED: usize = 64;

impl Schedule<'_> {
    pub fn explain(&self, ledger: &Ledger, name: &Name, replica: Option<u32>) -> Result<Explanation, Error> {
        let row = ledger.workloads.loaded(name)?;
        let progress = &self.reconciler.workloads[name];
        let wanted = || progress.replicas.iter().filter(|(_, summary)| summary.wanted);
        let waiting =
            wanted().find(|(_, summary)| matches!(summary.need, Need::Instance | Need::Replacement));
        let chosen = replica.or(waiting.or_else(|| wanted().next()).map(|(replica, _)| *replica));
        let only = chosen.and_then(|replica| self.reconciler.ordinals.get(&replica).copied());
        let only = only.filter(|_| row.replicas == Replicas::EveryHost);
        if let Some(replica) = replica
            && !matches!(row.replicas, Replicas::Count(count) if replica < count)
            && only.is_none()
        {
            return Err(ErrorCode::NotFound.with(format!("`{name}` has no replica {replica}")));
        }
        let who = (name, row.template_for(chosen.unwrap_or(0)), row.spec.priority.level);
        let mut explanation = Trial::new(self, ledger)
            .turn(who, |turn| turn.explain(chosen.unwrap_or(0), only, row.spec.priority));
        if let Some(why) = self.gate_reason(ledger, name, row).filter(|_| row.holds(chosen.unwrap_or(0))) {
            explanation.summary = format!("{why}; {}", explanation.summary);
        }
        if row.goal == Goal::Stopped || row.replicas == Replicas::Count(0) {
            explanation.summary = format!("no replica is wanted now; if one were, {}", explanation.summary);
        }
        Ok(explanation)
    }

    /// What applying the workloads together would do.
    pub fn dry_run(&self, ledger: &Ledger, specs: &[Spec], force: bool) -> Vec<Applied> {
        let mut applied: Vec<_> =
            specs.iter().map(|spec| ledger.workloads.preview_apply(spec, force)).collect();
        // A spec that is unchanged does not undo `scale`, `stop` or `rollback`.
        let in_force = |(spec, applied): (&Spec, &Applied)| match ledger.workloads.get(&spec.name) {
            Some(row) if applied.change == WorkloadChange::Unchanged => {
                let replicas = if row.goal == Goal::Running { row.replicas } else { Replicas::Count(0) };
                Spec { replicas, template: row.template().clone(), ..spec.clone() }
            }
            _ => spec.clone(),
        };
        let specs: Vec<_> = specs.iter().zip(&applied).map(in_force).collect();
        let mut order: Vec<_> = (0..specs.len()).collect();
        // A workload that follows another is placed once that one has been.
        order.sort_by_key(|at| {
            (!specs[*at].template.placement.together_with.is_empty(), Reverse(specs[*at].priority.level))
        });
        let mut trial = Trial::new(self, ledger);
        for (position, at) in order.into_iter().enumerate() {
            let spec = &specs[at];
            let who = (&specs[at].name, &specs[at].template, specs[at].priority.level);
            applied[at].placement = Some(trial.turn(who, |turn| turn.forecast(spec, position < EXPLAINED)));
        }
        applied
    }
}

impl Turn<'_> {
    fn forecast(&mut self, spec: &Spec, explained: bool) -> Forecast {
        let suits = |node: &NodeId| {
            let row = &self.ledger.nodes[node];
            let placement = &spec.template.placement;
            let suited =
                |host| spec.template.unsuited(*node, host).is_none() && !placement.is_shut_out_of(host);
            row.admits(spec.template.min_tier())
                && row.profile().is_some_and(suited)
                && self.ledger.secrets.kept_from(&spec.template, *node).is_none()
        };
        let replicas: Vec<(u32, Option<NodeId>)> = match spec.replicas {
            Replicas::Count(count) => (0..count).map(|replica| (replica, None)).collect(),
            Replicas::EveryHost => self
                .schedule
                .reconciler
                .ordinals
                .iter()
                .filter(|(_, node)| suits(node))
                .map(|(r, node)| (*r, Some(*node)))
                .collect(),
        };
        let mut forecast = Forecast { fitting: 0, waiting: 0, explanation: None };
        for &(replica, only) in &replicas {
            if self
                .instance(replica)
                .is_some_and(|(_, row)| *self.ledger.workloads.template_of(row) == spec.template)
            {
                forecast.fitting += 1;
                continue;
            } else if !self.may_go_on() {
                break;
            }
            let cached = self
                .schedule
                .fleet
                .warm_for(&spec.template, self.ledger.instances.caches(&spec.name, replica));
            let ask = Ask { cached: &cached, ..self.ask(replica, only) };
            let choice = self.choose(&ask);
            if explained && (forecast.explanation.is_none() || (choice.is_none() && forecast.waiting == 0)) {
                forecast.explanation = Some(self.explain(replica, only, spec.priority));
            }
            match choice {
                Some(choice) => {
                    self.place(&ask, &choice);
                    forecast.fitting += 1;
                }
                None => forecast.waiting += 1,
            }
        }
        if explained && replicas.is_empty() && spec.replicas == Replicas::EveryHost {
            forecast.explanation = Some(self.explain(0, None, spec.priority));
        }
        forecast
    }

    fn explain(&mut self, replica: u32, only: Option<NodeId>, priority: Priority) -> Explanation {
        let schedule = self.schedule;
        let ledger = self.ledger;
        let ask = self.ask(replica, only);
        let cached = schedule.fleet.warm_for(ask.template, ledger.instances.caches(ask.workload, replica));
        let progress = schedule.reconciler.workloads.get(ask.workload).map(|p| &**p);
        let ask = Ask { cached: &cached, ..ask };
        // A host's refusal was of the revision that the ledger has.
        let same = ledger.workloads.get(ask.workload).is_some_and(|row| row.template() == ask.template);
        let objections =
            Objections::find((ledger, schedule.fleet, self.engine), &ask, only, progress.filter(|_| same));
        let mut choices: Vec<_> =
            objections.willing().iter().filter_map(|node| self.rate(&ask, *node)).collect();
        choices.sort_by_key(|choice| choice.score);
        let scored = |choice: &Choice| Scored {
            node: choice.node,
            name: ledger.nodes.name_of(choice.node).to_string(),
            gpus: choice.gpus.iter().map(|slice| slice.device.to_string()).collect(),
            score: choice.score.parts(ask.template),
        };

        let miss = |node| Miss {
            node,
            name: ledger.nodes.name_of(node).to_string(),
            lacks: self.engine.lacks(&ask, node),
        };
        let mut nearest: Vec<_> =
            objections.short().map(miss).filter(|miss| !miss.lacks.is_empty()).collect();
        let missing =
            |miss: &Miss| miss.lacks.iter().map(|Lack { needed, free, .. }| 1.0 - free / needed).sum::<f64>();
        nearest.sort_by(|a, b| missing(a).total_cmp(&missing(b)).then_with(|| a.name.cmp(&b.name)));
        nearest.extend(objections.near_a_rule());
        nearest.truncate(MISSES);

        let summary = match choices.first() {
            Some(best) => {
                let can = choices.len();
                let all = objections.len();
                format!(
                    "{can} of {all} hosts can take it, and {} is the best",
                    ledger.nodes.name_of(best.node)
                )
            }
            None => {
                let remedy = progress.filter(|_| same).and_then(|progress| progress.held_room(ledger));
                let remedy = remedy.or_else(|| self.victims(&ask, priority)).map(|text| format!("; {text}"));
                format!(
                    "cannot place `{}`: {}{}",
                    ask.workload,
                    objections.sentence(),
                    remedy.unwrap_or_default()
                )
            }
        };
        let node = self.instance(replica).map(|(_, row)| row.node);
        Explanation {
            workload: ask.workload.to_string(),
            replica,
            node,
            node_name: node.map(|node| ledger.nodes.name_of(node).to_string()),
            summary,
            hosts: objections.len(),
            removed: objections.removals(),
            nearest,
            winner: choices.first().map(scored),
            runner_up: choices.get(1).map(scored),
        }
    }

    fn victims(&self, ask: &Ask, priority: Priority) -> Option<String> {
        let ask = &Ask { frees: None, ..*ask };
        let ledger = self.ledger;
        let mut search =
            RoomSearch { ledger, ask, priority, overtaken: false, gone: self.gone, effort: 0, gated: false };
        let hosts = self.engine.open_hosts().filter(|_| priority.preempt);
        let best = hosts
            .filter_map(|node| search.offer(self.engine, node))
            .min_by_key(|offer| (offer.cost, offer.node))?;
        let name = |fence| match ledger.instances.get(fence) {
            Some(row) => format!("{}/{}", row.workload, row.replica),
            None => format!("job {}", ledger.jobs.claims()[fence].job),
        };
        let victims: Vec<_> = best.victims.iter().map(name).collect();
        (!victims.is_empty()).then(|| {
            format!("it would preempt {} on {}", victims.join(", "), ledger.nodes.name_of(best.node))
        })
    }
}
