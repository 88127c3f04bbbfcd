//! The queue: jobs from their submission until they are pruned, and the claims on them.
//!
//! A job is its own record, and is not in the audit chain, whose history a busy queue would push out in seconds.
//!
//! A token is current while the job's stage names it, and only a current one has any effect on the job. A claim can
//! outlast that: it holds its room until its host has stopped it, or its lease has run out.

use std::cell::LazyCell;
use std::collections::{BTreeMap, BTreeSet};
use std::ops::{Bound, Deref};
use std::sync::Arc;
use std::time::Duration;

use super::index::Index;
use super::retention;
use super::rows::{ClaimRow, End, JobRow, JobStage, Past, Queue, Turn};
use crate::api::{Event, JobState, QueueInfo};
use crate::base::{Error, ErrorCode, NodeId, clip, units};
use crate::cluster::{Change, ClusterRow, Detail, Nodes, Step};
use crate::format::TableId;
use crate::io::{Rows, Single, Table};
use crate::limits;
use crate::model::{
    Assignment, Attempt, Blob, Exit, Fence, Isolation, JobId, JobKind, JobResult, KindId, Outcome, Payload,
    Refusal, Retry, Slice, Submission, Template,
};

/// Hosts that a job remembers having been refused by.
const REFUSERS: usize = 8;
/// How long a job stands aside once a host has failed to start it for a second time.
const UNABLE_AGAIN: Duration = Duration::from_secs(5);

#[derive(Debug)]
pub struct Jobs {
    // Large rows are boxed, since keys that rise leave a map's nodes half empty.
    rows: Table<JobId, Box<JobRow>>,
    kinds: Table<KindId, JobKind>,
    claims: Table<Fence, Box<ClaimRow>>,
    queue: Single<Queue>,
    index: Index,
    claims_by_host: BTreeSet<(NodeId, Fence)>,
}

impl Jobs {
    pub(crate) fn new() -> Self {
        Self {
            rows: Table::new(TableId::Jobs),
            kinds: Table::new(TableId::JobKinds),
            claims: Table::new(TableId::Claims),
            queue: Single::new(TableId::Queue, Queue::NEW),
            index: Index::default(),
            claims_by_host: BTreeSet::new(),
        }
    }

    pub(crate) fn tables(&mut self) -> [&mut dyn Rows; 4] {
        [&mut self.queue, &mut self.kinds, &mut self.rows, &mut self.claims]
    }

    pub fn kinds(&self) -> &BTreeMap<KindId, JobKind> {
        &self.kinds
    }

    pub fn claims(&self) -> &BTreeMap<Fence, Box<ClaimRow>> {
        &self.claims
    }

    pub fn queue(&self) -> &Queue {
        &self.queue
    }

    pub(crate) fn set_limits(
        &mut self,
        step: &mut Step,
        capacity: Option<u32>,
        keep: Option<u32>,
        keep_for: Option<Duration>,
    ) {
        let queue = self.queue.edit();
        queue.capacity = capacity.unwrap_or(queue.capacity);
        queue.keep = keep.unwrap_or(queue.keep);
        queue.keep_for = keep_for.unwrap_or(queue.keep_for);
        step.record(
            "queue",
            "cluster",
            Detail::Queue { capacity: queue.capacity, keep: queue.keep, keep_for: queue.keep_for },
        );
    }

    /// Jobs of a new epoch get numbers above any that the lost history could have given.
    pub(crate) fn begin_epoch(&mut self, cluster: &ClusterRow) {
        self.queue.edit().last_job = JobId::new(cluster.epoch_fence().get());
    }

    /// Its delay is over.
    pub(crate) fn wake(&mut self, step: &mut Step, id: JobId) {
        if self.index.delayed.contains(&id) {
            self.restage(step, id, JobStage::Ready);
        }
    }

    /// All of them, or none. `may_run` is asked about each submission that brings a new job.
    pub(crate) fn submit(
        &mut self,
        step: &mut Step,
        batch: Vec<Submission>,
        may_run: impl Fn(&Submission) -> Result<(), Error>,
    ) -> Result<Vec<JobId>, Error> {
        let kinds: Vec<_> = batch.iter().map(|submission| submission.kind.id()).collect();
        self.may_submit(step, &batch, &kinds, may_run)?;
        let actor = Arc::<str>::from(&*step.actor);
        let mut ids = Vec::new();
        for (Submission { kind: shared, orders }, kind) in batch.into_iter().zip(kinds) {
            let keyed_kind = LazyCell::new(|| shared.id_for_keys());
            for order in orders {
                if let Some(id) = order.key.as_ref().and_then(|key| self.index.keys.get(key)) {
                    ids.push(*id);
                    continue;
                }
                if !self.kinds.contains_key(&kind) {
                    self.kinds.insert(kind, shared.clone());
                }
                let id = JobId::new(self.queue.last_job.get() + 1);
                let [fingerprint, meaning] = order.fingerprints(|| *keyed_kind);
                let stage = delayed(step, order.delay);
                let row = JobRow {
                    kind,
                    order,
                    fingerprint,
                    actor: actor.clone(),
                    submitted_ms: step.time_ms,
                    stage,
                    past: None,
                    meaning,
                };
                self.queue.edit().last_job = id;
                self.rows.insert(id, Box::new(row));
                self.index_job(id)?;
                step.changes.push(Change::Job(id, kind));
                ids.push(id);
            }
        }
        Ok(ids)
    }

    fn may_submit(
        &self,
        step: &Step,
        batch: &[Submission],
        kinds: &[KindId],
        may_run: impl Fn(&Submission) -> Result<(), Error>,
    ) -> Result<(), Error> {
        let mut count = 0;
        let mut keyed = false;
        let mut bytes = 0;
        let mut new_kinds = BTreeSet::new();
        let mut keys = BTreeMap::new();
        for (submission, kind) in batch.iter().zip(kinds) {
            let before = count;
            let keyed_kind = LazyCell::new(|| submission.kind.id_for_keys());
            for order in &submission.orders {
                if let Some(key) = &order.key {
                    let own = order.fingerprints(|| *keyed_kind);
                    let known =
                        self.index.keys.get(key).map(|id| [self.rows[id].fingerprint, self.rows[id].meaning]);
                    match known.or_else(|| keys.insert(key, own)) {
                        Some(theirs)
                            if theirs
                                .iter()
                                .zip(own)
                                .any(|(theirs, own)| own.is_some() && *theirs == own) =>
                        {
                            continue;
                        }
                        Some(_) => {
                            let key = clip(key, 80);
                            return Err(ErrorCode::Conflict.with(format!(
                                "a different job has the key `{key}`; nothing was submitted"
                            )));
                        }
                        None => {}
                    }
                }
                count += 1;
                keyed |= order.key.is_some();
                bytes += order.weight();
            }
            if count > before {
                may_run(submission)?;
                if !self.has_unfinished(*kind) && new_kinds.insert(kind) {
                    bytes += submission.kind.template.weight();
                }
            }
        }
        let capacity = self.queue.capacity;
        let full = if count > 0 && self.rows.len() - self.index.finished() + count > capacity as usize {
            format!("{capacity} unfinished jobs; wait, or raise that with `moorline job queue --capacity N`")
        } else if keyed
            && !step.of_release_1
            && let Some(limit) = retention::keyed_limit(&self.queue, &self.index)
        {
            limit
        } else if self.index.bytes + bytes > limits::JOB_BYTES {
            format!("{} of text and small inputs", units::size(limits::JOB_BYTES as u64))
        } else if self.index.live_kinds + new_kinds.len() > limits::JOB_KINDS {
            format!(
                "{} kinds of job, which differ in more than arguments, variables and input",
                limits::JOB_KINDS
            )
        } else {
            return Ok(());
        };
        Err(ErrorCode::QueueFull.with(format!("nothing was submitted, since the queue holds at most {full}")))
    }

    pub(crate) fn cancel(&mut self, step: &mut Step, id: JobId) -> Result<(), Error> {
        let row = self.find(&step.cluster, id)?;
        match (row.state(), &row.stage) {
            (JobState::Cancelled, _) => return Ok(()),
            (state, JobStage::Finished { .. }) => {
                return Err(ErrorCode::Conflict.with(format!("job {id} has {state} already")));
            }
            (_, JobStage::Claimed(fence)) => self.stop_claim(step, *fence, "the job was cancelled"),
            _ => {}
        }
        self.finish(step, id, End::Cancelled);
        Ok(())
    }

    /// Fails a job if `may_run` refuses its kind, as when its package has been revoked.
    pub(crate) fn condemn(
        &mut self,
        step: &mut Step,
        id: JobId,
        may_run: impl Fn(&Template) -> Result<(), Error>,
    ) {
        let Some(row) = self.rows.get(&id).filter(|row| row.end().is_none()) else { return };
        let Err(error) = may_run(&self.kinds[&row.kind].template) else { return };
        if let JobStage::Claimed(fence) = row.stage {
            self.stop_claim(step, fence, error.message());
        }
        self.finish(step, id, End::Failed(error.to_string()));
    }

    pub(crate) fn give_up(&mut self, step: &mut Step, id: JobId) {
        let ready = self.rows.get(&id).filter(|row| row.stage == JobStage::Ready);
        if let Some(why) = ready.and_then(|row| row.past.as_ref()?.refusal.as_ref()) {
            self.finish(step, id, End::Failed(format!("no host can start it: {why}")));
        }
    }

    fn finish(&mut self, step: &mut Step, id: JobId, end: End) {
        self.queue.edit().finished += 1;
        let serial = self.queue.finished;
        let at_ms = step.time_ms;
        self.restage(step, id, JobStage::Finished { serial, at_ms, end: Box::new(end) });
    }

    /// Every change of stage passes here.
    fn restage(&mut self, step: &mut Step, id: JobId, stage: JobStage) {
        let row = self.rows.get_mut(&id).expect("the caller found it");
        let kind = &self.kinds[&row.kind];
        let before = row.state();
        self.index.tally(id, row, kind, false);
        row.stage = stage;
        if row.end().is_some() {
            row.order.input = Payload::default();
        }
        self.index.tally(id, row, kind, true);
        step.changes.push(Change::Job(id, row.kind));
        step.events.extend((row.state() != before).then(|| Event::Job { id, state: row.state() }));
    }

    /// How often the ledger has to be told the time, while a finished job waits for that.
    pub(crate) fn tick_period(&self) -> Option<Duration> {
        (self.index.finished() > 0).then(|| retention::tick_period(&self.queue))
    }

    /// The jobs that have ever finished.
    pub(crate) fn finished(&self) -> u64 {
        self.queue.finished
    }

    pub(crate) fn on_tick(&mut self, uptime: Duration, finished: u64) {
        retention::mark(self.queue.edit(), uptime, finished);
    }

    pub(crate) fn prunable(&self, uptime: Duration) -> Vec<JobId> {
        retention::prunable(&self.queue, &self.index, &self.rows, uptime)
    }

    pub(crate) fn prune(&mut self, uptime: Duration) {
        for id in self.prunable(uptime) {
            self.drop_finished(id);
        }
    }

    pub(crate) fn prune_by_wall_clock(&mut self, now_ms: u64) {
        for id in retention::prunable_by_wall_clock(&self.queue, &self.index, &self.rows, now_ms) {
            self.drop_finished(id);
        }
    }

    fn drop_finished(&mut self, id: JobId) {
        let row = self.rows.remove(&id).expect("it is indexed");
        self.index.tally(id, &row, &self.kinds[&row.kind], false);
        if let Some(key) = &row.order.key {
            self.index.keys.remove(key);
        }
        if self.index.kinds[&row.kind].0 == 0 {
            self.index.kinds.remove(&row.kind);
            self.kinds.remove(&row.kind);
        }
    }

    pub(crate) fn index_job(&mut self, id: JobId) -> Result<(), Error> {
        let row = &self.rows[&id];
        let lost = || ErrorCode::Damaged.with(format!("job {id} has lost its kind"));
        self.index.tally(id, row, self.kinds.get(&row.kind).ok_or_else(lost)?, true);
        self.index.keys.extend(row.order.key.clone().map(|key| (key, id)));
        Ok(())
    }

    pub(crate) fn find(&self, cluster: &ClusterRow, id: JobId) -> Result<&JobRow, Error> {
        let missing = || {
            let kept = "`moorline job queue` shows how long finished jobs are kept";
            ErrorCode::NotFound.with(match id.get() {
                number if number == 0 || id > self.queue.last_job => format!("there is no job {id}"),
                number if number > cluster.epoch_fence().get() => {
                    format!("job {id} has finished, and was pruned; {kept}")
                }
                _ => format!("job {id} was pruned, or was lost in a recovery; {kept}"),
            })
        };
        self.rows.get(&id).map(Box::as_ref).ok_or_else(missing)
    }

    /// The oldest job of the kind that could be claimed, leaving out those up to `after`.
    pub(crate) fn next_ready(&self, kind: KindId, after: JobId) -> Option<JobId> {
        let next = self.index.ready.range((Bound::Excluded((kind, after)), Bound::Unbounded)).next();
        next.filter(|(of, _)| *of == kind).map(|(_, id)| *id)
    }

    pub(crate) fn has_unfinished(&self, kind: KindId) -> bool {
        self.index.kinds.get(&kind).is_some_and(|(_, unfinished)| *unfinished > 0)
    }

    /// The kinds that have an unfinished job.
    pub(crate) fn live_kinds(&self) -> impl Iterator<Item = (KindId, &JobKind)> {
        self.kinds.iter().filter(|(id, _)| self.has_unfinished(**id)).map(|(id, kind)| (*id, kind))
    }

    pub(crate) fn delayed(&self) -> impl Iterator<Item = JobId> {
        self.index.delayed.iter().copied()
    }

    /// Whether it is the input of an unfinished job, or the output of one that is kept.
    pub(crate) fn is_payload(&self, blob: &Blob) -> bool {
        self.index.blobs.contains_key(blob)
    }

    /// The inputs and results that are blobs.
    pub(crate) fn payloads(&self) -> impl Iterator<Item = Blob> {
        self.index.blobs.keys().copied()
    }

    /// With the number of blobs, and their bytes.
    pub(crate) fn queue_info(&self, (blobs, blob_bytes): (u64, u64)) -> QueueInfo {
        let [queued, running, succeeded, failed, cancelled] = self.index.counts;
        let Queue { capacity, keep, keep_for, finished, .. } = *self.queue;
        QueueInfo {
            queued,
            running,
            succeeded,
            failed,
            cancelled,
            finished,
            capacity,
            keep,
            keep_for_seconds: keep_for.as_secs(),
            blobs,
            blob_bytes,
            unconfined: self
                .live_kinds()
                .filter(|(_, kind)| kind.template.isolation() == Some(Isolation::None))
                .map(|(_, kind)| kind.name.to_string())
                .collect(),
        }
    }

    /// What a host would be given for the job's next attempt.
    pub(crate) fn next_attempt(&self, job: JobId, fence: Fence, gpus: Vec<Slice>) -> Assignment {
        let row = &self.rows[&job];
        let kind = &self.kinds[&row.kind];
        let number = row.past.as_ref().map_or(0, |past| past.attempts) + 1;
        let attempt = Attempt { job, number, input: row.order.input.clone(), timeout: row.order.timeout };
        Assignment {
            fence,
            workload: kind.name.clone(),
            replica: 0,
            template: kind.template_for(&row.order),
            lease: None,
            gpus,
            attempt: Some(Arc::new(attempt)),
        }
    }

    /// Gives a ready job to a host that has been found fit for it.
    pub(crate) fn claim(&mut self, step: &mut Step, job: JobId, node: NodeId, assignment: Assignment) {
        let fence = assignment.fence;
        let kind = self.rows[&job].kind;
        let lease = assignment.template.lease.unwrap_or(step.cluster.timing.lease);
        let claim = ClaimRow {
            job,
            kind,
            priority: self.kinds[&kind].priority,
            node,
            assignment,
            lease,
            stopping: None,
        };
        self.claims.insert(fence, Box::new(claim));
        step.changes.push(Change::Claim { fence, node });

        let past = self.past(job);
        past.attempts += 1;
        past.exit = None;
        past.phases.clear();
        past.turns.reserve_exact(1);
        past.turns.push(Turn { fence, node, claimed_ms: step.time_ms, ending: None });
        self.restage(step, job, JobStage::Claimed(fence));
    }

    /// The host has said how it ended, or its lease has run out. A quorum has any output: the leader plans a
    /// success only once the ledger says so, and ahead of any command that drops a blob.
    pub(crate) fn end_claim(&mut self, step: &mut Step, fence: Fence, outcome: Outcome, result: JobResult) {
        let Some(claim) = self.claims.remove(&fence) else { return };
        let ClaimRow { job, node, .. } = *claim.as_ref();
        self.claims_by_host.remove(&(node, fence));

        step.changes.push(Change::Claim { fence, node });
        if claim.stopping.is_some() {
            return;
        }

        let max_attempts = self.rows[&job].order.attempts;
        let restart = claim.assignment.template.restart;
        let backoff = |times: u32| {
            restart.backoff.saturating_mul(1 << times.saturating_sub(1).min(31)).min(restart.max_backoff)
        };

        let past = self.past(job);
        let (why, retry) = match outcome {
            Outcome::Refused(refusal @ Refusal::CannotStart(_)) => {
                past.turns.pop();
                past.attempts -= 1;
                past.refusal = Some(refusal);
                let wait = if past.note_unable(node) { Duration::ZERO } else { UNABLE_AGAIN };
                let is_last = past.unable().len() >= limits::UNABLE_HOSTS;
                self.restage(step, job, delayed(step, wait));
                if is_last {
                    self.give_up(step, job);
                }
                return;
            }
            Outcome::Refused(refusal) => {
                // Room is soon there again. Anything else is the host's standing answer, so other jobs go first.
                let stands = !matches!(refusal, Refusal::Room(_) | Refusal::Disk);
                past.refusers.extend(stands.then_some(node));
                past.refusers.drain(..past.refusers.len().saturating_sub(REFUSERS));
                past.turns.pop();
                past.attempts -= 1;
                past.refusal = Some(refusal);
                let wait = if stands { backoff(past.refusers.len() as u32) } else { Duration::ZERO };
                return self.restage(step, job, delayed(step, wait));
            }
            Outcome::Finished(exit) if exit.is_success() => {
                past.exit = Some(exit);
                past.phases = result.phases;
                past.end_turn("succeeded");
                return self.finish(step, job, End::Succeeded(result.output));
            }

            Outcome::Finished(exit) if exit != Exit::Lost => {
                (past.exit.insert(exit).to_string(), result.retry)
            }
            lost => (format!("lost: {lost}"), Retry::Passing),
        };
        past.phases = result.phases;
        past.end_turn(&why);
        let wait = match retry {
            Retry::After(wait) if past.deferrals < limits::DEFERRALS => {
                past.deferrals += 1;
                past.attempts -= 1;
                Some(wait.min(limits::DEFERRAL))
            }
            _ if past.attempts >= max_attempts.unwrap_or(limits::ATTEMPTS) => None,
            Retry::After(wait) => Some(wait.min(limits::DEFERRAL).max(backoff(past.attempts))),
            Retry::Passing => Some(backoff(past.attempts)),
            Retry::Unsaid => max_attempts.map(|_| backoff(past.attempts)),
            Retry::Never => None,
        };
        match wait {
            Some(wait) => self.restage(step, job, delayed(step, wait)),
            None => self.finish(step, job, End::Failed(why)),
        }
    }

    /// Makes a current token stale. The caller gives the job its next stage.
    fn stop_claim(&mut self, step: &mut Step, fence: Fence, why: &str) {
        let claim = self.claims.get_mut(&fence).expect("a claimed job has its claim");
        claim.stopping = Some(step.cluster.version);
        let ClaimRow { job, node, .. } = *claim.as_ref();
        self.past(job).end_turn(why);
        step.changes.push(Change::Claim { fence, node });
    }

    /// Takes a job back from its host, through no fault of its own, and so at no cost.
    pub(crate) fn recall(&mut self, step: &mut Step, fence: Fence, why: &str) {
        let Some(job) = self.current_claim(fence).map(|claim| claim.job) else { return };
        self.stop_claim(step, fence, why);
        self.past(job).attempts -= 1;
        self.restage(step, job, JobStage::Ready);
    }

    pub(crate) fn recall_all(&mut self, step: &mut Step, node: NodeId, why: &str) {
        for fence in self.claims_on(node).map(|(fence, _)| fence).collect::<Vec<_>>() {
            self.recall(step, fence, why);
        }
    }

    fn past(&mut self, job: JobId) -> &mut Past {
        self.rows.get_mut(&job).expect("a current claim has its job").past.get_or_insert_default()
    }

    pub(crate) fn index_claim(&mut self, nodes: &Nodes, fence: Fence) -> Result<(), Error> {
        let claim = &self.claims[&fence];
        let named = self.rows.get(&claim.job).is_some_and(|row| row.stage == JobStage::Claimed(fence));
        if named != claim.stopping.is_none() || !nodes.contains_key(&claim.node) {
            return Err(ErrorCode::Damaged.with(format!("claim {fence} has lost its job or its node")));
        }
        self.claims_by_host.insert((claim.node, fence));

        Ok(())
    }

    pub(crate) fn current_claim(&self, fence: Fence) -> Option<&ClaimRow> {
        self.claims.get(&fence).map(Box::as_ref).filter(|claim| claim.stopping.is_none())
    }

    pub(crate) fn claims_on(&self, node: NodeId) -> impl Iterator<Item = (Fence, &ClaimRow)> {
        let range = (node, Fence::new(0))..=(node, Fence::new(u64::MAX));
        self.claims_by_host.range(range).map(|(_, fence)| (*fence, &*self.claims[fence]))
    }
}

impl Deref for Jobs {
    type Target = BTreeMap<JobId, Box<JobRow>>;

    fn deref(&self) -> &Self::Target {
        &self.rows
    }
}

fn delayed(step: &Step, wait: Duration) -> JobStage {
    if wait.is_zero() { JobStage::Ready } else { JobStage::Delayed { since_ms: step.time_ms, wait } }
}
