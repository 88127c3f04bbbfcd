//! The queue as `docs/jobs.md` describes it, worked out from the committed entries in the plainest way.

use std::collections::{BTreeMap, BTreeSet};
use std::time::Duration;

use moorline::{Error, JobState, Tier};
use moorline_kernel::api::Reply;
use moorline_kernel::base::{Digest, Name, NodeId};
use moorline_kernel::ledger::{Hold, JobCommand, JobStage, Ledger};
use moorline_kernel::limits;
use moorline_kernel::model::{
    Blob, Exit, Fence, JobId, JobKind, JobResult, Order, Outcome, Payload, Priority, Refusal, Retry,
    Revocation, Submission, Template,
};

use crate::base::Node;
use crate::base::coverage::Sign;
use crate::base::findings::Findings;
use crate::features::jobs::blobs::StoredBlobs;
use crate::features::jobs::claims::{Claim, Claims};
use crate::features::jobs::retention::Retention;
use crate::features::placement::check::check_preemption;
use crate::features::placement::failover::check_calm_host;
use crate::machine::runtime::CANNOT_START;
use crate::model::Model;
use crate::model::placements::Placement;
use crate::ports::scene::Scene;

pub(crate) struct Queue {
    jobs: BTreeMap<JobId, Job>,
    last: u64,
    pub claims: Claims,
    pub blobs: StoredBlobs,
    revoked: BTreeSet<Revocation>,
    /// How each job has finished, pruned or not, and the output that was accepted.
    results: BTreeMap<JobId, (JobState, Option<Payload>)>,
    retention: Retention,
    capacity: u32,
}

pub(crate) struct Job {
    pub kind: JobKind,
    pub order: Order,
    pub state: JobState,
    pub attempts: u32,
    pub token: Option<Fence>,
    /// The hosts that could not start it since its last attempt.
    pub unable: BTreeSet<NodeId>,
    deferrals: u32,
    /// The name of the running work that submitted it, and its job if it has one.
    submitter: Option<(Name, Option<JobId>)>,
}

impl Default for Queue {
    fn default() -> Self {
        Self {
            jobs: BTreeMap::new(),
            last: 0,
            claims: Claims::default(),
            blobs: StoredBlobs::default(),
            revoked: BTreeSet::new(),

            results: BTreeMap::new(),
            retention: Retention::default(),
            capacity: limits::JOBS_QUEUED,
        }
    }
}

impl Queue {
    pub fn jobs(&self) -> &BTreeMap<JobId, Job> {
        &self.jobs
    }

    pub fn results(&self) -> &BTreeMap<JobId, (JobState, Option<Payload>)> {
        &self.results
    }

    /// The blobs that the log says a quorum has.
    pub fn stored(&self) -> &BTreeSet<Blob> {
        self.blobs.all()
    }

    /// The job that was submitted `back` jobs before the latest.
    pub fn latest(&self, back: u32) -> JobId {
        JobId::new(self.last.saturating_sub(back.into()))
    }

    /// Checks a preemption, and queues the victim again if it is a job.
    pub fn preempt(
        &mut self,
        scene: &Scene,
        model: &mut Model,
        findings: &mut Findings,
        fence: Fence,
        by: &Name,
        urgent: Option<Priority>,
    ) {
        let victim = self.claims.get(&fence).and_then(|claim| self.jobs.get(&claim.job));
        check_preemption(model, findings, fence, victim.map(|job| job.kind.priority), by, urgent);
        self.recall(scene, model, fence);
    }

    pub fn is_revoked(&self, template: &Template) -> bool {
        !self.revoked.is_empty() && template.revocations().any(|one| self.revoked.contains(&one))
    }

    pub fn is_revoked_package(&self, id: Digest) -> bool {
        self.revoked.contains(&Revocation::Package(id))
    }

    pub fn keeps_too_many(&self) -> bool {
        self.retention.keeps_too_many(&self.needed())
    }

    /// Those that wait for it fail, unless it has succeeded.
    fn finish(&mut self, id: JobId, state: JobState, output: Option<Payload>, now: Duration) {
        self.record(id, state, output, now);
        let mut failed = Vec::from_iter((state != JobState::Succeeded).then_some(id));
        while let Some(id) = failed.pop() {
            for other in Vec::from_iter(self.waiting_for(id)) {
                self.record(other, JobState::Failed, None, now);
                failed.push(other);
            }
        }
    }

    fn record(&mut self, id: JobId, state: JobState, output: Option<Payload>, now: Duration) {
        let job = self.jobs.get_mut(&id).expect("it is unfinished");
        job.state = state;
        self.retention.add(now, id, job.order.key.is_some(), output.as_ref());
        self.results.insert(id, (state, output));
    }

    fn waiting_for(&self, id: JobId) -> impl Iterator<Item = JobId> {
        self.jobs
            .iter()
            .filter(move |(_, job)| !job.state.is_finished() && job.order.after().contains(&id))
            .map(|(id, _)| *id)
    }

    /// Whether a job that it waits for has yet to succeed.
    pub fn is_blocked(&self, job: &Job) -> bool {
        job.order
            .after()
            .iter()
            .any(|other| !matches!(self.results.get(other), Some((JobState::Succeeded, _))))
    }

    fn children_of(&self, parent: JobId) -> impl Iterator<Item = (&JobId, &Job)> {
        self.jobs
            .iter()
            .filter(move |(_, job)| job.submitter.as_ref().is_some_and(|(_, job)| *job == Some(parent)))
    }

    pub fn has_unfinished_children(&self, parent: JobId) -> bool {
        self.children_of(parent).any(|(_, job)| !job.state.is_finished())
    }

    /// The name and the job of the work that runs under a fence, unless that is stale.
    fn holder(&self, model: &Model, fence: Fence) -> Option<(Name, Option<JobId>)> {
        let placement = model
            .placements
            .get(&fence)
            .filter(|placement| model.trust.tier(placement.node) > Tier::Discovered)?;
        match self.claims.get(&fence) {
            Some(claim) => claim.stale_at.is_none().then(|| (placement.replica.0.clone(), Some(claim.job))),
            None => (!placement.ended).then(|| (placement.replica.0.clone(), None)),
        }
    }

    /// With all its descendants.
    pub fn cancel(&mut self, scene: &Scene, model: &mut Model, findings: &mut Findings, id: JobId) {
        let Some(job) =
            self.jobs.get(&id).filter(|job| !matches!(job.state, JobState::Succeeded | JobState::Failed))
        else {
            return;
        };
        if job.token.is_some() {
            findings.hit(Sign::JobCancelled);
        }
        if self.has_unfinished_children(id) {
            findings.hit(Sign::ChildCancelled);
        }
        let mut family = BTreeSet::from([id]);
        // A child has a higher number than its parent.
        for (other, job) in self.jobs.range(id..) {
            if job
                .submitter
                .as_ref()
                .and_then(|(_, parent)| *parent)
                .is_some_and(|parent| family.contains(&parent))
            {
                family.insert(*other);
            }
        }
        for id in family.into_iter().rev() {
            self.give_up(scene, model, id, JobState::Cancelled);
        }
    }

    pub fn tick(&mut self, passed: Duration, finished: u64) {
        self.retention.tick(passed, finished);
    }

    fn tokens(&self) -> Vec<Fence> {
        self.jobs.values().filter_map(|job| job.token).collect()
    }

    pub fn check_job_command(
        &mut self,
        scene: &Scene,
        model: &mut Model,
        findings: &mut Findings,
        command: JobCommand,
        made_at: Duration,
    ) {
        match command {
            JobCommand::Submit(batch) => _ = self.submit(scene, model, findings, batch, None),
            JobCommand::SubmitChildren { fence, batch, .. } => match self.holder(model, fence) {
                Some(holder) => _ = self.submit(scene, model, findings, batch, Some(holder)),
                None => findings.hit(Sign::StaleParent),
            },
            JobCommand::Cancel(id) => self.cancel(scene, model, findings, id),
            JobCommand::CancelChild { fence, job, .. } => {
                if self.holder(model, fence).is_some() {
                    self.cancel(scene, model, findings, job);
                }
            }
            JobCommand::Yield(fence) => {
                if self.claims.yield_slot(fence) {
                    findings.hit(Sign::SlotYielded);
                }
            }
            JobCommand::SetLimits { capacity, keep, keep_for } => {
                self.capacity = capacity.unwrap_or(self.capacity);
                self.retention.set_limits(keep, keep_for);
            }
            JobCommand::Wake(_) => {}
            JobCommand::Claim { job, fence, node, .. } => {
                self.claim(scene, model, findings, job, fence, node)
            }
            JobCommand::End { fence, outcome, result } => {
                let expired = outcome == Outcome::LeaseExpired;
                if self.end_claim(scene, model, findings, fence, outcome, result) && expired {
                    findings.hit(Sign::ClaimExpired);
                    check_calm_host(scene, model, findings, self.claims[&fence].node, fence, made_at);
                }
            }
            JobCommand::Preempt { fence, by } => {
                let by = self.jobs.get(&by).map(|job| (job.kind.name.clone(), job.kind.priority));
                if let Some((name, priority)) = by {
                    self.preempt(scene, model, findings, fence, &name, Some(priority));
                }
            }
            JobCommand::Condemn(id)
                if self.jobs.get(&id).is_some_and(|job| self.is_revoked(&job.kind.template)) =>
            {
                self.give_up(scene, model, id, JobState::Failed)
            }
            JobCommand::Condemn(id) => findings.violate(
                "no-job-lost",
                None,
                format!("job {id} was given up, and its package is not revoked"),
            ),
            JobCommand::Prune => {
                for id in self.retention.prune(findings, &self.needed()) {
                    self.jobs.remove(&id);
                }
            }
            JobCommand::PruneByWallClock => {
                findings.violate("keys-are-kept", None, "jobs were pruned by a wall clock".into())
            }
            JobCommand::GiveUp(id) => {
                if self
                    .jobs
                    .get(&id)
                    .is_some_and(|job| job.state == JobState::Queued && !job.unable.is_empty())
                {
                    findings.hit(Sign::JobGivenUp);
                    self.give_up(scene, model, id, JobState::Failed);
                }
            }
        }
    }

    /// Returns the last job that it made, if it made any.
    pub fn submit(
        &mut self,
        scene: &Scene,
        model: &mut Model,
        findings: &mut Findings,
        batch: Vec<Submission>,
        submitter: Option<(Name, Option<JobId>)>,
    ) -> Option<JobId> {
        let is_like = |job: &Job| {
            submitter.as_ref().is_none_or(|(name, own)| {
                job.submitter
                    .as_ref()
                    .is_some_and(|(other, theirs)| name == other && own.is_some() == theirs.is_some())
            })
        };
        let mut new: Vec<Job> = Vec::new();
        for submission in &batch {
            for order in &submission.orders {
                match order
                    .key
                    .as_ref()
                    .and_then(|_| self.jobs.values().chain(&new).find(|job| job.order.key == order.key))
                {
                    Some(job) if (&job.kind, &job.order) == (&submission.kind, order) && is_like(job) => {
                        findings.hit(Sign::JobRepeated)
                    }
                    Some(_) => return None,
                    None if order.after().iter().any(|other| !self.jobs.contains_key(other)) => return None,
                    None => new.push(Job {
                        kind: submission.kind.clone(),
                        order: order.clone(),
                        state: JobState::Queued,
                        attempts: 0,
                        token: None,
                        unable: BTreeSet::new(),
                        deferrals: 0,
                        submitter: submitter.clone(),
                    }),
                }
            }
        }
        if !new.is_empty() && self.jobs.len() - self.retention.count() + new.len() > self.capacity as usize {
            findings.hit(Sign::QueueFull);
            return None;
        } else if new.iter().any(|job| job.order.key.is_some()) && self.retention.refuses_keys(&self.needed())
        {
            findings.hit(Sign::KeysFull);
            return None;
        }
        let may_run = |one: &Submission| {
            !self.is_revoked(&one.kind.template) && one.blobs().all(|blob| self.stored().contains(&blob))
        };
        if new.is_empty() || !batch.iter().all(may_run) {
            return None;
        }
        for job in new {
            self.last += 1;
            let id = JobId::new(self.last);
            let is_doomed =
                job.order.after().iter().any(|other| {
                    self.results.get(other).is_some_and(|(state, _)| *state != JobState::Succeeded)
                });
            self.jobs.insert(id, job);
            if is_doomed {
                findings.hit(Sign::DependencyFailed);
                self.give_up(scene, model, id, JobState::Failed);
            }
        }
        Some(JobId::new(self.last))
    }

    fn claim(
        &mut self,
        scene: &Scene,
        model: &mut Model,
        findings: &mut Findings,
        id: JobId,
        fence: Fence,
        node: NodeId,
    ) {
        match self.jobs.get(&id) {
            Some(job) if self.is_blocked(job) => {
                return findings.violate(
                    "dependencies-come-first",
                    None,
                    format!("job {id} was claimed before those that it waits for had succeeded"),
                );
            }
            Some(job) if !job.order.after().is_empty() => findings.hit(Sign::DependencyMet),
            _ => {}
        }
        let Some(job) = self.jobs.get_mut(&id).filter(|job| job.state == JobState::Queued) else {
            return findings.violate(
                "one-accepted-result",
                None,
                format!("job {id} was claimed, and is not queued"),
            );
        };
        job.state = JobState::Running;
        job.token = Some(fence);
        job.attempts += 1;
        let replica = (job.kind.name.clone(), 0);
        if !job.kind.template.connects_to.is_empty() {
            model.placements.note_hosted(node, job.kind.name.clone());
        }
        let host = model.trust.nodes().get(&node).cloned();
        let most = host.as_ref().and_then(|host| host.facts.as_ref()).map_or(0, |facts| facts.concurrency());
        // A host may start a claim after its expiry, which it has not heard of. So no placement of a
        // claim ever ends.

        let placement = Placement {
            neighbours: model.neighbours(node, scene.log_len),
            node,
            host,
            replica,
            wanted: true,
            launched: false,
            retracted: false,
            ended: false,
            lapsed: false,
            succeeded: false,
            ended_in: None,
            recovered: true,
        };
        if model.placements.insert(fence, placement).is_some_and(|other| other.launched) {
            findings.violate("no-stale-token", None, format!("the token {fence} was given out twice"));
        }
        self.claims.add(findings, fence, id, node, most);
    }

    /// Says whether an attempt under a current token came to nothing.
    fn end_claim(
        &mut self,
        scene: &Scene,
        model: &mut Model,
        findings: &mut Findings,
        fence: Fence,
        outcome: Outcome,
        result: JobResult,
    ) -> bool {
        let Some(claim) = self.claims.close(fence) else { return false };
        let real = claim.result.clone();
        let Claim { node: host, started_in, .. } = *claim;
        let succeeded = matches!(&outcome, Outcome::Finished(exit) if exit.is_success());
        let Some(id) = self.take_token(scene, model, fence) else {
            if succeeded {
                findings.hit(Sign::StaleResult);
            }
            return false;
        };
        let job = self.jobs.get_mut(&id).expect("it had the token");
        if !matches!(outcome, Outcome::Refused(_)) {
            job.unable.clear();
        }
        let retry = match &outcome {
            Outcome::Refused(refusal) => {
                job.attempts -= 1;
                match refusal {
                    Refusal::Room(_) => findings.hit(Sign::ClaimCrowdedOut),
                    Refusal::CannotStart(_) => {
                        job.unable.insert(host);
                        findings.hit(Sign::JobNotStarted);
                    }
                    _ => {}
                }
                return false;
            }
            // A host that has restarted since cannot tell how far the run had come.
            Outcome::Finished(Exit::Failed(why))
                if why == CANNOT_START
                    && scene
                        .machines
                        .iter()
                        .any(|machine| machine.id() == host && Some(machine.life()) == started_in)
                    && !model.damage.was_cloned(host) =>
            {
                findings.violate(
                    "attempts-are-charged",
                    None,
                    format!("job {id} was charged for a start that failed"),
                );
                return false;
            }
            _ if succeeded => {
                findings.hit(if job.attempts > 1 { Sign::JobRetried } else { Sign::JobSucceeded });
                // The results of a real node's own code do not pass through the simulator's hands.
                let scripted = job.order.env.contains_key("SIM_JOB");
                self.finish(id, JobState::Succeeded, Some(result.output.clone()), scene.now);
                match result.output.blob() {
                    _ if scripted && real != Some(result.output) => findings.violate(
                        "one-accepted-result",
                        None,
                        format!("job {id} succeeded with what no run under {fence} returned"),
                    ),
                    Some(blob) if !self.stored().contains(&blob) => findings.violate(
                        "blobs-reach-a-quorum",
                        None,
                        format!("the output of job {id} is not stored"),
                    ),
                    Some(_) => findings.hit(Sign::OutputStored),
                    None => {}
                }
                return false;
            }
            Outcome::Finished(Exit::Failed(why)) if why.starts_with("it timed out") => {
                findings.hit(Sign::JobTimedOut);
                result.retry
            }
            Outcome::Finished(Exit::Failed(why)) if why.starts_with("its output") => {
                findings.hit(Sign::OutputLost);
                result.retry
            }
            Outcome::Finished(exit) if *exit != Exit::Lost => result.retry,
            _ => Retry::Passing,
        };
        if matches!(retry, Retry::After(_)) && job.deferrals < limits::DEFERRALS {
            job.deferrals += 1;
            job.attempts -= 1;
            findings.hit(Sign::JobDeferred);
        } else if retry == Retry::Never || (retry == Retry::Unsaid && job.order.attempts.is_none()) {
            self.finish(id, JobState::Failed, None, scene.now);
        } else if job.attempts >= job.order.attempts.unwrap_or(3) {
            self.finish(id, JobState::Failed, None, scene.now);
            findings.hit(Sign::JobOutOfAttempts);
        }
        true
    }

    /// Makes the token stale, and queues its job again. Nothing, if it was stale already.
    fn take_token(&mut self, scene: &Scene, model: &mut Model, fence: Fence) -> Option<JobId> {
        let id = self.claims.get(&fence).filter(|claim| claim.stale_at.is_none())?.job;
        let job = self.jobs.get_mut(&id)?;
        self.claims.make_stale(fence, scene.next_entry());
        job.token = None;
        job.state = JobState::Queued;
        model.placements.retract(fence)?;
        Some(id)
    }

    /// Takes a claim back without charging its job an attempt. Says whether the token was current.
    fn recall(&mut self, scene: &Scene, model: &mut Model, fence: Fence) -> bool {
        let job = self.take_token(scene, model, fence).and_then(|id| self.jobs.get_mut(&id));
        job.map(|job| job.attempts -= 1).is_some()
    }

    fn give_up(&mut self, scene: &Scene, model: &mut Model, id: JobId, state: JobState) {
        let Some(job) = self.jobs.get(&id).filter(|job| !job.state.is_finished()) else {
            return;
        };
        if let Some(fence) = job.token {
            self.take_token(scene, model, fence);
        }
        self.finish(id, state, None, scene.now);
    }

    /// Takes back the claims of hosts that are disabled or no longer trusted.
    pub fn recall_from_the_refused(&mut self, scene: &Scene, model: &mut Model, findings: &mut Findings) {
        for fence in self.tokens() {
            let host = model.trust.nodes().get(&self.claims[&fence].node);
            if host.is_none_or(|host| host.tier == Tier::Discovered || host.hold == Some(Hold::Disabled))
                && self.recall(scene, model, fence)
            {
                findings.hit(Sign::ClaimRecalled);
            }
        }
    }

    /// The jobs whose results an unfinished one is to be given.
    fn needed(&self) -> BTreeSet<JobId> {
        let unfinished = self.jobs.values().filter(|job| !job.state.is_finished());
        unfinished.flat_map(|job| job.order.after()).copied().collect()
    }

    pub fn revoke(&mut self, scene: &Scene, model: &mut Model, findings: &mut Findings, what: Revocation) {
        if !self.revoked.insert(what) {
            return;
        }
        let holding = self.claims.values().filter(|claim| claim.open).map(|claim| claim.job);
        let doomed: Vec<_> = holding
            .filter(|id| {
                self.jobs.get(id).is_some_and(|job| job.kind.template.revocations().any(|one| one == what))
            })
            .collect();
        let running = scene
            .machines
            .iter()
            .flat_map(|machine| machine.runtime.instances().values())
            .any(|one| one.is_live() && self.is_revoked(&one.assignment.template));
        if running {
            findings.hit(Sign::PackageRecalled);
        }
        for id in doomed {
            self.give_up(scene, model, id, JobState::Failed);
        }
    }

    pub fn recover(&mut self, scene: &Scene, model: &mut Model, epoch: u32) {
        for fence in self.tokens() {
            self.recall(scene, model, fence);
        }
        self.claims.close_all();
        self.blobs = StoredBlobs::default();
        self.last = u64::from(epoch) << 40;
    }

    /// How the jobs of a ledger that has applied the whole log differ from the model's, if they do.
    pub fn differing_jobs(&self, ledger: &Ledger) -> Option<(&'static str, String)> {
        if !ledger.jobs.keys().eq(self.jobs.keys()) {
            return Some((
                "no-job-lost",
                format!("it has the jobs {:?}, and not {:?}", ledger.jobs.keys(), self.jobs.keys()),
            ));
        }
        self.jobs.iter().zip(ledger.jobs.values()).find_map(|((id, job), row)| {
            let token = if let JobStage::Claimed(fence) = row.stage { Some(fence) } else { None };
            let attempts = row.past.as_ref().map_or(0, |past| past.attempts);
            if row.end().map(|_| (row.state(), row.output()))
                != self.results.get(id).map(|(state, output)| (*state, output.as_ref()))
            {
                Some((
                    "one-accepted-result",
                    format!(
                        "job {id} is {} with {:?}, and not {:?}",
                        row.state(),
                        row.output(),
                        self.results.get(id)
                    ),
                ))
            } else if token != job.token {
                Some(("no-stale-token", format!("job {id} has the token {token:?}, and not {:?}", job.token)))
            } else {
                (attempts != job.attempts).then(|| {
                    (
                        "attempts-are-charged",
                        format!("job {id} has had {attempts} attempts, and not {}", job.attempts),
                    )
                })
            }
        })
    }

    pub fn check_job_reply(&self, findings: &mut Findings, node: Node, reply: &Result<Reply, Error>) {
        let (invariant, why) = match reply {
            Ok(Reply::Submitted(ids))
                if let Some(id) =
                    ids.iter().find(|id| !self.jobs.contains_key(id) && !self.results.contains_key(id)) =>
            {
                ("no-job-lost", format!("job {id} was acknowledged, and is not in the log"))
            }
            Ok(Reply::Job(found))
                if found.0.state.is_finished()
                    && self.results.get(&found.0.id) != Some(&(found.0.state, found.1.clone())) =>
            {
                (
                    "one-accepted-result",
                    format!("job {} was shown as {}, with {:?}", found.0.id, found.0.state, found.1),
                )
            }
            _ => return,
        };
        findings.violate(invariant, Some(node), why);
    }
}
