//! Claims: which job is on which host, under which token, and what its attempts have cost.
//!
//! A token is current while the job's stage names it, and only a current one has any effect on the job. A claim can
//! outlast that: it holds its room until its host has stopped it, or its lease has run out.

use std::sync::Arc;
use std::time::Duration;

use serde::{Deserialize, Serialize};

use super::jobs::delayed;
use super::{Change, End, JobStage, Ledger, Step};
use crate::base::{Error, ErrorCode, NodeId};
use crate::limits;
use crate::model::{
    Assignment, Attempt, AttemptPhase, Exit, Fence, JobId, JobResult, KindId, Outcome, Priority, Refusal,
    Retry, Slice, Version,
};

/// Hosts that a job remembers having been refused by.
const REFUSERS: usize = 8;

#[derive(Clone, Debug, Serialize, Deserialize)]
pub struct ClaimRow {
    pub job: JobId,
    pub kind: KindId,
    pub priority: Priority,
    pub node: NodeId,
    pub assignment: Assignment,
    pub lease: Duration,
    /// Its token has been stale since this version.
    pub stopping: Option<Version>,
}

#[derive(Clone, Debug, Default, Serialize, Deserialize)]
pub struct Past {
    pub attempts: u32,
    deferrals: u32,
    /// The last few, oldest first.
    pub turns: Vec<Turn>,
    /// Those whose owners have refused it since its last turn, and what the last of them said.
    pub refusers: Vec<NodeId>,
    pub refusal: Option<Refusal>,
    /// Of the last turn.
    pub exit: Option<Exit>,
    pub phases: Vec<(AttemptPhase, Duration)>,
}

#[derive(Clone, Debug, Serialize, Deserialize)]
pub struct Turn {
    pub fence: Fence,
    pub node: NodeId,
    pub claimed_ms: u64,
    pub ending: Option<String>,
}

impl Ledger {
    pub(super) fn claim(
        &mut self,
        step: &mut Step,
        job: JobId,
        fence: Fence,
        node: NodeId,
        gpus: Vec<Slice>,
    ) -> Result<(), Error> {
        let (row, host) = (self.job(job)?, self.known(node)?);
        let kind = &self.job_kinds[&row.kind];
        let number = row.past.as_ref().map_or(0, |past| past.attempts) + 1;
        let attempt = Attempt { job, number, input: row.order.input.clone(), timeout: row.order.timeout };
        let (workload, template, attempt) =
            (kind.name.clone(), kind.template_for(&row.order), Some(Arc::new(attempt)));
        let assignment = Assignment {
            fence,
            workload,
            replica: 0,
            template: template.clone(),
            lease: None,
            gpus,
            attempt,
        };

        let fits = |facts| self.usage(node).shortfall_of(facts, assignment.reservation()).is_none();
        if row.stage != JobStage::Ready
            || fence <= self.cluster.last_fence
            || !host.admits(template.min_tier())
            || !host.facts.as_deref().is_some_and(fits)
            || self.secret_withheld(&kind.name, &template, node).is_some()
        {
            return Err(ErrorCode::Conflict.with(format!("{} cannot claim job {job}", host.name)));
        }
        self.check_package(&template)?;

        let lease = template.lease.unwrap_or(self.cluster.timing.lease);
        let claim = ClaimRow {
            job,
            kind: row.kind,
            priority: kind.priority,
            node,
            assignment,
            lease,
            stopping: None,
        };
        self.cluster.last_fence = fence;
        self.expose(node, &template);
        self.claims.insert(fence, Box::new(claim));
        step.outcome.changes.push(Change::Claim { fence, node });

        let past = self.past(job);
        (past.attempts, past.exit) = (number, None);
        past.phases.clear();
        past.turns.reserve_exact(1);
        past.turns.push(Turn { fence, node, claimed_ms: step.time_ms, ending: None });
        self.restage(step, job, JobStage::Claimed(fence));
        self.index_claim(fence)
    }

    /// The host has said how it ended, or its lease has run out.
    pub(super) fn end_claim(&mut self, step: &mut Step, fence: Fence, outcome: Outcome, harvest: JobResult) {
        let Some(claim) = self.claims.remove(&fence) else { return };
        let (job, node) = (claim.job, claim.node);
        self.claims_by_host.remove(&(node, fence));
        self.index.usage.get_mut(&node).expect("it held room").remove(claim.assignment.reservation());
        step.outcome.changes.push(Change::Claim { fence, node });
        if claim.stopping.is_some() {
            return;
        }

        let (given, restart) = (self.jobs[&job].order.attempts, claim.assignment.template.restart);
        let backoff = |times: u32| {
            restart.backoff.saturating_mul(1 << times.saturating_sub(1).min(31)).min(restart.max_backoff)
        };
        let kept = harvest.output.blob().is_none_or(|blob| self.check_stored(blob).is_ok());
        let past = self.past(job);
        let (why, retry) = match outcome {
            Outcome::Refused(refusal) => {
                // Room is soon there again. Anything else is the host's standing answer, so other jobs go first.
                let stands = !matches!(refusal, Refusal::Room(_) | Refusal::Disk);
                past.refusers.extend(stands.then_some(node));
                past.refusers.drain(..past.refusers.len().saturating_sub(REFUSERS));
                past.turns.pop();
                (past.attempts, past.refusal) = (past.attempts - 1, Some(refusal));
                let wait = if stands { backoff(past.refusers.len() as u32) } else { Duration::ZERO };
                return self.restage(step, job, delayed(step, wait));
            }
            Outcome::Finished(exit) if exit.is_success() && kept => {
                (past.exit, past.phases) = (Some(exit), harvest.phases);
                past.end_turn("succeeded");
                return self.finish(step, job, End::Succeeded(harvest.output));
            }
            Outcome::Finished(exit) if exit.is_success() => {
                ("its output was not stored".to_owned(), Retry::Passing)
            }
            Outcome::Finished(exit) if exit != Exit::Lost => {
                (past.exit.insert(exit).to_string(), harvest.retry)
            }
            lost => (format!("lost: {lost}"), Retry::Passing),
        };
        past.phases = harvest.phases;
        past.end_turn(&why);
        let wait = match retry {
            Retry::After(wait) if past.deferrals < limits::DEFERRALS => {
                (past.deferrals, past.attempts) = (past.deferrals + 1, past.attempts - 1);
                Some(wait.min(limits::DEFERRAL))
            }
            _ if past.attempts >= given.unwrap_or(limits::ATTEMPTS) => None,
            Retry::After(wait) => Some(wait.min(limits::DEFERRAL).max(backoff(past.attempts))),
            Retry::Passing => Some(backoff(past.attempts)),
            Retry::Unsaid => given.map(|_| backoff(past.attempts)),
            Retry::Never => None,
        };
        match wait {
            Some(wait) => self.restage(step, job, delayed(step, wait)),
            None => self.finish(step, job, End::Failed(why)),
        }
    }

    /// Makes a current token stale. The caller gives the job its next stage.
    pub(super) fn stop_claim(&mut self, step: &mut Step, fence: Fence, why: &str) {
        let claim = self.claims.get_mut(&fence).expect("a claimed job has its claim");
        claim.stopping = Some(self.cluster.version);
        let (job, node) = (claim.job, claim.node);
        self.past(job).end_turn(why);
        step.outcome.changes.push(Change::Claim { fence, node });
    }

    /// Takes a job back from its host, through no fault of its own, and so at no cost.
    pub(super) fn recall(&mut self, step: &mut Step, fence: Fence, why: &str) {
        let Some(job) = self.current_claim(fence).map(|claim| claim.job) else { return };
        self.stop_claim(step, fence, why);
        self.past(job).attempts -= 1;
        self.restage(step, job, JobStage::Ready);
    }

    pub(super) fn recall_all(&mut self, step: &mut Step, node: NodeId, why: &str) {
        for fence in self.claims_on(node).map(|(fence, _)| fence).collect::<Vec<_>>() {
            self.recall(step, fence, why);
        }
    }

    fn past(&mut self, job: JobId) -> &mut Past {
        self.jobs.get_mut(&job).expect("a current claim has its job").past.get_or_insert_default()
    }

    pub(super) fn index_claim(&mut self, fence: Fence) -> Result<(), Error> {
        let claim = &self.claims[&fence];
        let named = self.jobs.get(&claim.job).is_some_and(|row| row.stage == JobStage::Claimed(fence));
        if named != claim.stopping.is_none() || !self.nodes.contains_key(&claim.node) {
            return Err(ErrorCode::Damaged.with(format!("claim {fence} has lost its job or its node")));
        }
        self.claims_by_host.insert((claim.node, fence));
        self.index.usage.entry(claim.node).or_default().add(claim.assignment.reservation());
        Ok(())
    }

    pub(crate) fn current_claim(&self, fence: Fence) -> Option<&ClaimRow> {
        self.claims.get(&fence).map(Box::as_ref).filter(|claim| claim.stopping.is_none())
    }

    pub(crate) fn claims_on(&self, node: NodeId) -> impl Iterator<Item = (Fence, &ClaimRow)> {
        let range = (node, Fence::new(0))..=(node, Fence::new(u64::MAX));
        self.claims_by_host.range(range).map(|(_, fence)| (*fence, &*self.claims[fence]))
    }

    /// What the host is to run under this fence, if it is an active instance's there, or a current token.
    pub(crate) fn held_by(&self, host: NodeId, fence: Fence) -> Option<Assignment> {
        match (self.instances.get(&fence), self.current_claim(fence)) {
            (Some(row), _) if row.node == host && row.phase == super::Phase::Active => {
                Some(self.assignment(fence, row))
            }
            (_, Some(claim)) if claim.node == host => Some(claim.assignment.clone()),
            _ => None,
        }
    }
}

impl Past {
    fn end_turn(&mut self, why: &str) {
        self.turns.last_mut().expect("a claim is a turn").ending = Some(why.to_owned());
        self.turns.drain(..self.turns.len().saturating_sub(limits::JOB_HISTORY));
        (self.refusers, self.refusal) = Default::default();
    }
}
