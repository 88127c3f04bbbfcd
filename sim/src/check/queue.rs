//! The queue as `docs/jobs.md` describes it, worked out from the committed entries in the plainest way.

use std::collections::{BTreeMap, BTreeSet, VecDeque};
use std::time::Duration;

use moorline::{JobState, Tier};
use moorline_kernel::api::{BlobRequest, Request};
use moorline_kernel::base::NodeId;
use moorline_kernel::ledger::{Hold, JobCommand};
use moorline_kernel::limits;
use moorline_kernel::model::{
    Blob, Exit, Fence, JobId, JobKind, JobResult, Order, Outcome, Payload, Refusal, Retry, Revocation,
    Submission, Template, Version,
};
use moorline_kernel::port::CallId;

use super::model::Placement;
use crate::coverage::Sign;
use crate::world::World;

pub(crate) struct Queue {
    pub jobs: BTreeMap<JobId, Job>,
    pub last: u64,
    /// Every claim there has been.
    pub claims: BTreeMap<Fence, Claim>,
    pub stored: BTreeSet<Blob>,
    pub revoked: BTreeSet<Revocation>,
    /// The newest entry that any controller has applied. Nobody can know of a later one.
    pub applied: Version,
    /// Each question whether a blob may be read: its token, and whether that was known to be stale when it was asked.
    pub reads: BTreeMap<CallId, (Fence, bool)>,
    /// How each job has finished, pruned or not, and the output that was accepted.
    pub results: BTreeMap<JobId, (JobState, Option<Payload>)>,
    /// Oldest first, each with its time.
    finished: VecDeque<(JobId, u64)>,
    limits: (u32, u32, Duration),
}

pub(crate) struct Job {
    pub kind: JobKind,
    pub order: Order,
    pub state: JobState,
    pub attempts: u32,
    pub token: Option<Fence>,
    deferrals: u32,
}

pub(crate) struct Claim {
    pub job: JobId,
    pub node: NodeId,
    /// The entry that made its token stale.
    pub stale_at: Option<Version>,
    /// It still holds room.
    pub open: bool,
    /// The output of a run that really succeeded under it.
    result: Option<Payload>,
}

impl Default for Queue {
    fn default() -> Self {
        let (jobs, last, claims, stored, revoked, applied, reads, results, finished) = Default::default();
        let limits = (limits::JOBS_QUEUED, limits::JOBS_KEPT, limits::JOBS_KEPT_FOR);
        Self { jobs, last, claims, stored, revoked, applied, reads, results, finished, limits }
    }
}

impl Queue {
    pub fn note_result(&mut self, fence: Fence, output: Payload) {
        self.claims.get_mut(&fence).into_iter().for_each(|claim| claim.result = Some(output.clone()));
    }

    pub fn note_call(&mut self, call: CallId, request: &Request) {
        if let Request::Blob(BlobRequest::MayRead { fence: Some(fence), .. }) = request {
            let stale = |claim: &Claim| claim.stale_at.is_some_and(|entry| entry <= self.applied);
            self.reads.extend(self.claims.get(fence).map(|claim| (call, (*fence, stale(claim)))));
        }
    }

    pub fn is_revoked(&self, template: &Template) -> bool {
        !self.revoked.is_empty()
            && template
                .package
                .iter()
                .any(|package| package.revocations().any(|one| self.revoked.contains(&one)))
    }

    fn finish(&mut self, id: JobId, state: JobState, output: Option<Payload>, time_ms: u64) {
        self.jobs.get_mut(&id).expect("it is unfinished").state = state;
        self.results.insert(id, (state, output));
        self.finished.push_back((id, time_ms));
    }

    fn tokens(&self) -> Vec<Fence> {
        self.jobs.values().filter_map(|job| job.token).collect()
    }
}

impl World {
    pub(super) fn check_job_command(&mut self, command: JobCommand, made_at: Duration) {
        let (queue, time_ms) = (&mut self.checkers.model.queue, self.checkers.model.time_ms);
        match command {
            JobCommand::Submit(batch) => self.model_submit(batch),
            JobCommand::Cancel(id) => {
                if queue.jobs.get(&id).is_some_and(|job| job.token.is_some()) {
                    self.coverage.hit(Sign::JobCancelled);
                }
                self.model_finish(id, JobState::Cancelled);
            }
            JobCommand::SetLimits { capacity, keep, keep_for } => {
                queue.limits = (
                    capacity.unwrap_or(queue.limits.0),
                    keep.unwrap_or(queue.limits.1),
                    keep_for.unwrap_or(queue.limits.2),
                )
            }
            JobCommand::Wake(_) => {}
            JobCommand::Claim { job, fence, node, .. } => self.model_claim(job, fence, node),
            JobCommand::End { fence, outcome, harvest } => self.model_end(fence, outcome, harvest, made_at),
            JobCommand::Preempt { fence, by } => {
                let by = queue.jobs.get(&by).map(|job| (job.kind.name.clone(), job.kind.priority));
                by.into_iter()
                    .for_each(|(name, priority)| self.check_preemption(fence, &name, Some(priority)));
            }
            JobCommand::Condemn(id)
                if queue.jobs.get(&id).is_some_and(|job| queue.is_revoked(&job.kind.template)) =>
            {
                self.model_finish(id, JobState::Failed)
            }
            JobCommand::Condemn(id) => self.violate(
                "no-job-lost",
                None,
                format!("job {id} was given up, and its package is not revoked"),
            ),
            JobCommand::Prune => {
                for _ in 0..limits::COMMANDS_PER_ENTRY {
                    let outputs =
                        queue.finished.iter().filter_map(|(id, _)| queue.results[id].1.as_ref()?.blob());
                    let bytes: u64 = outputs
                        .map(|blob| blob.size.max(limits::ALL_BLOB_BYTES / limits::BLOBS as u64))
                        .sum();
                    let many =
                        queue.finished.len() > queue.limits.1 as usize || bytes > limits::ALL_BLOB_BYTES / 2;
                    let goes = |(_, at_ms): &mut (_, u64)| {
                        many || Duration::from_millis(time_ms.saturating_sub(*at_ms)) >= queue.limits.2
                    };
                    let Some((id, _)) = queue.finished.pop_front_if(goes) else { break };
                    queue.jobs.remove(&id);
                    self.coverage.hit(Sign::JobPruned);
                }
            }
        }
    }

    fn model_submit(&mut self, batch: Vec<Submission>) {
        let queue = &mut self.checkers.model.queue;
        let mut new: Vec<Job> = Vec::new();
        for submission in &batch {
            for order in &submission.orders {
                match order
                    .key
                    .as_ref()
                    .and_then(|_| queue.jobs.values().chain(&new).find(|job| job.order.key == order.key))
                {
                    Some(job) if (&job.kind, &job.order) == (&submission.kind, order) => {
                        self.coverage.hit(Sign::JobRepeated)
                    }
                    Some(_) => return,
                    None => new.push(Job {
                        kind: submission.kind.clone(),
                        order: order.clone(),
                        state: JobState::Queued,
                        attempts: 0,
                        token: None,
                        deferrals: 0,
                    }),
                }
            }
        }
        if !new.is_empty() && queue.jobs.len() - queue.finished.len() + new.len() > queue.limits.0 as usize {
            return self.coverage.hit(Sign::QueueFull);
        }
        if batch.iter().all(|one| {
            !queue.is_revoked(&one.kind.template) && one.blobs().all(|blob| queue.stored.contains(&blob))
        }) {
            for job in new {
                queue.last += 1;
                queue.jobs.insert(JobId::new(queue.last), job);
            }
        }
    }

    fn model_claim(&mut self, id: JobId, fence: Fence, node: NodeId) {
        let model = &mut self.checkers.model;
        let Some(job) = model.queue.jobs.get_mut(&id).filter(|job| job.state == JobState::Queued) else {
            return self.violate(
                "one-accepted-result",
                None,
                format!("job {id} was claimed, and is not queued"),
            );
        };
        (job.state, job.token, job.attempts) = (JobState::Running, Some(fence), job.attempts + 1);
        let (replica, host) = ((job.kind.name.clone(), 0), model.nodes.get(&node).cloned());
        let most = host.as_ref().and_then(|host| host.facts.as_ref()).map_or(0, |facts| facts.concurrency());
        let theirs = || model.queue.claims.values().filter(|claim| claim.node == node);
        let (held, again) = (
            theirs().filter(|claim| claim.open).count(),
            theirs().any(|claim| claim.job == id && claim.stale_at.is_some()),
        );
        // A host may start a claim after its expiry, which it has not heard of. So no placement of a claim ever ends.
        let neighbours = Default::default();
        let placement = Placement {
            neighbours,
            node,
            host,
            replica,
            wanted: true,
            launched: false,
            retracted: false,
            ended: false,
            ended_in: None,
            recovered: true,
        };
        let used = model.placements.insert(fence, placement).is_some_and(|other| other.launched);
        model.note_placed(fence);
        if model
            .queue
            .claims
            .insert(fence, Claim { job: id, node, stale_at: None, open: true, result: None })
            .is_some()
            || used
        {
            self.violate("no-stale-token", None, format!("the token {fence} was given out twice"));
        } else if held >= most as usize {
            self.violate(
                "concurrency-holds",
                None,
                format!("{node} was given job {id} beside {held} others"),
            );
        } else if again {
            self.coverage.hit(Sign::ClaimedAgain);
        }
    }

    fn model_end(&mut self, fence: Fence, outcome: Outcome, harvest: JobResult, made_at: Duration) {
        let Some(claim) = self.checkers.model.queue.claims.get_mut(&fence) else { return };
        claim.open = false;
        let (node, real) = (claim.node, claim.result.clone());
        let succeeded = matches!(&outcome, Outcome::Finished(exit) if exit.is_success());
        let Some(id) = self.take_token(fence) else {
            return succeeded
                .then_some(Sign::StaleResult)
                .into_iter()
                .for_each(|sign| self.coverage.hit(sign));
        };
        let (queue, time_ms) = (&mut self.checkers.model.queue, self.checkers.model.time_ms);
        let job = queue.jobs.get_mut(&id).expect("it had the token");
        let retry = match &outcome {
            Outcome::Refused(refusal) => {
                job.attempts -= 1;
                return matches!(refusal, Refusal::Room(_))
                    .then_some(Sign::ClaimCrowdedOut)
                    .into_iter()
                    .for_each(|sign| self.coverage.hit(sign));
            }
            _ if succeeded => {
                self.coverage.hit(if job.attempts > 1 { Sign::JobRetried } else { Sign::JobSucceeded });
                // The results of a real node's own code do not pass through the simulator's hands.
                let scripted = job.order.env.contains_key("SIM_JOB");
                queue.finish(id, JobState::Succeeded, Some(harvest.output.clone()), time_ms);
                return match harvest.output.blob() {
                    _ if scripted && real != Some(harvest.output) => self.violate(
                        "one-accepted-result",
                        None,
                        format!("job {id} succeeded with what no run under {fence} returned"),
                    ),
                    Some(blob) if !queue.stored.contains(&blob) => self.violate(
                        "blobs-reach-a-quorum",
                        None,
                        format!("the output of job {id} is not stored"),
                    ),
                    Some(_) => self.coverage.hit(Sign::OutputStored),
                    None => {}
                };
            }
            Outcome::Finished(Exit::Failed(why)) if why.starts_with("it timed out") => {
                (self.coverage.hit(Sign::JobTimedOut), harvest.retry).1
            }
            Outcome::Finished(Exit::Failed(why)) if why.starts_with("its output") => {
                (self.coverage.hit(Sign::OutputLost), harvest.retry).1
            }
            Outcome::Finished(exit) if *exit != Exit::Lost => harvest.retry,
            _ => Retry::Passing,
        };
        if matches!(retry, Retry::After(_)) && job.deferrals < limits::DEFERRALS {
            (job.deferrals, job.attempts) = (job.deferrals + 1, job.attempts - 1);
            self.coverage.hit(Sign::JobDeferred);
        } else if retry == Retry::Never || (retry == Retry::Unsaid && job.order.attempts.is_none()) {
            queue.finish(id, JobState::Failed, None, time_ms);
        } else if job.attempts >= job.order.attempts.unwrap_or(3) {
            queue.finish(id, JobState::Failed, None, time_ms);
            self.coverage.hit(Sign::JobOutOfAttempts);
        }
        if outcome == Outcome::LeaseExpired {
            self.coverage.hit(Sign::ClaimExpired);
            self.check_calm_host(node, fence, made_at);
        }
    }

    /// Makes the token stale, and queues its job again. Nothing, if it was stale already.
    fn take_token(&mut self, fence: Fence) -> Option<JobId> {
        let (model, entry) =
            (&mut self.checkers.model, Version { epoch: self.log.epoch, index: self.log.len() + 1 });
        let claim = model.queue.claims.get_mut(&fence).filter(|claim| claim.stale_at.is_none())?;
        let job = model.queue.jobs.get_mut(&claim.job)?;
        (claim.stale_at, job.token, job.state) = (Some(entry), None, JobState::Queued);
        model.placements.get_mut(&fence)?.retracted = true;
        Some(claim.job)
    }

    /// Says whether the token was current.
    pub(super) fn model_recall(&mut self, fence: Fence) -> bool {
        let job = self.take_token(fence).and_then(|id| self.checkers.model.queue.jobs.get_mut(&id));
        job.map(|job| job.attempts -= 1).is_some()
    }

    fn model_finish(&mut self, id: JobId, state: JobState) {
        let Some(job) = self.checkers.model.queue.jobs.get(&id).filter(|job| !job.state.is_finished()) else {
            return;
        };
        job.token.into_iter().for_each(|fence| _ = self.take_token(fence));
        self.checkers.model.queue.finish(id, state, None, self.checkers.model.time_ms);
    }

    /// After any command that may have disabled or demoted a host.
    pub(super) fn recall_from_the_refused(&mut self) {
        for fence in self.checkers.model.queue.tokens() {
            let host = self.checkers.model.nodes.get(&self.checkers.model.queue.claims[&fence].node);
            if host.is_none_or(|host| host.tier == Tier::Discovered || host.hold == Some(Hold::Disabled))
                && self.model_recall(fence)
            {
                self.coverage.hit(Sign::ClaimRecalled);
            }
        }
    }

    pub(super) fn model_revocation(&mut self, what: Revocation) {
        let queue = &mut self.checkers.model.queue;
        if !queue.revoked.insert(what) {
            return;
        }
        let holding = queue.claims.values().filter(|claim| claim.open).map(|claim| claim.job);
        let doomed: Vec<_> = holding
            .filter(|id| {
                queue.jobs.get(id).is_some_and(|job| {
                    job.kind
                        .template
                        .package
                        .iter()
                        .any(|package| package.revocations().any(|one| one == what))
                })
            })
            .collect();
        let running = self
            .machines
            .iter()
            .flat_map(|machine| machine.runtime.instances.values())
            .any(|one| one.is_live() && queue.is_revoked(&one.assignment.template));
        running.then_some(Sign::PackageRecalled).into_iter().for_each(|sign| self.coverage.hit(sign));
        doomed.into_iter().for_each(|id| self.model_finish(id, JobState::Failed));
    }

    pub fn recover_queue(&mut self, epoch: u32) {
        self.checkers.model.queue.tokens().into_iter().for_each(|fence| _ = self.model_recall(fence));
        let queue = &mut self.checkers.model.queue;
        queue.claims.values_mut().for_each(|claim| claim.open = false);
        queue.stored.clear();
        queue.last = u64::from(epoch) << 40;
    }
}
