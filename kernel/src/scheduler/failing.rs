//! Hosts that keep failing one kind of job. A host that fails at once would otherwise go through a whole queue
//! while the others are busy with their first jobs.

use std::collections::BTreeMap;
use std::time::Duration;

use crate::base::{Instant, Name, NodeId};
use crate::model::{KindId, Outcome, Refusal, Retry};

/// Failures in a row from which a host rests between jobs.
const STREAK: u32 = 3;
/// The first rest. It doubles with each failure, this many times.
const REST: Duration = Duration::from_secs(1);
const DOUBLINGS: u32 = 5;
/// How long a host rests although no other has finished such a job yet. After that the jobs are more likely at fault.
const BENEFIT: Duration = Duration::from_secs(10);
/// How long a failure, or another host's success, is remembered.
const MEMORY: Duration = Duration::from_secs(300);
/// Streaks that are followed. A further one is not.
const STREAKS: usize = 16_384;

#[derive(Debug, Default)]
pub(crate) struct Failing(BTreeMap<(KindId, NodeId), Streak>);

#[derive(Debug)]
struct Streak {
    job: Name,
    failures: u32,
    why: String,
    began: Instant,
    /// Its last failure, or the last job that it was given.
    last: Instant,
    /// When another host last finished such a job, since this began.
    outdone: Option<Instant>,
    /// How many they have finished.
    successes: u32,
}

impl Streak {
    fn is_outdone(&self, now: Instant) -> bool {
        self.failures >= STREAK && self.outdone.is_some_and(|at| now < at + MEMORY)
    }
}

impl Failing {
    pub fn on_end(
        &mut self,
        now: Instant,
        (kind, job): (KindId, &Name),
        node: NodeId,
        outcome: &Outcome,
        retry: Retry,
    ) {
        let why = match outcome {
            Outcome::Finished(exit) if exit.is_success() => return self.on_success(now, kind, node),
            // The job has said that the fault is its own, or an outside system's.
            Outcome::Finished(_) if matches!(retry, Retry::Never | Retry::After(_)) => return,
            Outcome::Finished(exit) => exit.to_string(),
            Outcome::Refused(Refusal::CannotStart(why)) => why.clone(),
            _ => return,
        };
        if self.0.len() >= STREAKS {
            self.0.retain(|_, streak| now < streak.last + MEMORY);
        }
        let has_room = self.0.len() < STREAKS;
        match self.0.get_mut(&(kind, node)).filter(|streak| now < streak.last + MEMORY) {
            Some(streak) => {
                streak.failures += 1;
                streak.why = why;
                streak.last = now;
            }
            None if has_room => {
                let streak = Streak {
                    job: job.clone(),
                    failures: 1,
                    why,
                    began: now,
                    last: now,
                    outdone: None,
                    successes: 0,
                };
                self.0.insert((kind, node), streak);
            }
            None => {}
        }
    }

    fn on_success(&mut self, now: Instant, kind: KindId, node: NodeId) {
        self.0.remove(&(kind, node));
        for (_, streak) in self.0.range_mut((kind, NodeId::LEAST)..).take_while(|((of, _), _)| *of == kind) {
            streak.outdone = Some(now);
            streak.successes = streak.successes.saturating_add(1);
        }
    }

    /// No host could start some job, so the fault was not with these.
    pub fn excuse(&mut self, kind: KindId, hosts: &[NodeId]) {
        for node in hosts {
            if let Some(streak) = self.0.get_mut(&(kind, *node)) {
                streak.failures = streak.failures.saturating_sub(1);
            }
        }
    }

    /// So that a resting host is tried with one job at a time.
    pub fn on_claim(&mut self, now: Instant, kind: KindId, node: NodeId) {
        if let Some(streak) = self.0.get_mut(&(kind, node)) {
            streak.last = now;
        }
    }

    pub fn is_failing(&self, now: Instant, kind: KindId, node: NodeId) -> bool {
        self.0
            .get(&(kind, node))
            .is_some_and(|streak| streak.failures >= STREAK && now < streak.last + MEMORY)
    }

    /// The hosts that should get no such job now, each with when its rest ends.
    pub fn resting(&self, now: Instant, kind: KindId) -> impl Iterator<Item = (NodeId, Instant)> {
        let streaks = self.0.range((kind, NodeId::LEAST)..).take_while(move |((of, _), _)| *of == kind);
        streaks.filter_map(move |((_, node), streak)| {
            let until = streak.last + REST * (1 << streak.failures.checked_sub(STREAK)?.min(DOUBLINGS));
            let until = if streak.is_outdone(now) { until } else { until.min(streak.began + BENEFIT) };
            (now < until).then_some((*node, until))
        })
    }

    /// By host.
    pub fn problems(&self, now: Instant) -> BTreeMap<NodeId, String> {
        let shown = self.0.iter().filter(|(_, streak)| {
            streak.is_outdone(now) && streak.successes >= STREAK && now < streak.last + MEMORY
        });
        let problem = |Streak { job, failures, why, .. }: &Streak| {
            format!(
                "it has failed {failures} jobs `{job}` in a row that other hosts finish, and gets few of them: {why}"
            )
        };
        shown.map(|((_, node), streak)| (*node, problem(streak))).collect()
    }
}
