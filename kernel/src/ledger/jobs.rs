//! The queue: jobs from their submission until they are pruned. What happens while a host has one is in `claims.rs`.
//!
//! A job is its own record, and is not in the audit chain, whose history a busy queue would push out in seconds.

use std::collections::{BTreeMap, BTreeSet};
use std::ops::Bound;
use std::sync::Arc;
use std::time::Duration;

use serde::{Deserialize, Serialize};

use super::{Change, JobCommand, Ledger, Past, Step};
use crate::api::{Event, JobState, QueueInfo, Reply};
use crate::base::{Digest, Error, ErrorCode, clip, units};
use crate::limits;
use crate::model::{Blob, Fence, JobId, JobKind, KindId, Order, Payload, Submission};

#[derive(Clone, Debug, Serialize, Deserialize)]
pub struct JobRow {
    pub kind: KindId,
    /// Its input goes when it finishes.
    pub order: Order,
    /// Of the kind and the whole order, if it has a key.
    fingerprint: Option<[u8; 16]>,
    pub actor: Arc<str>,
    pub submitted_ms: u64,
    pub stage: JobStage,
    /// Absent until its first claim, as it is for most of a long queue.
    pub past: Option<Box<Past>>,
}

#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub enum JobStage {
    /// The leader says when that is over, by its monotonic clock as far as it can.
    Delayed {
        since_ms: u64,
        wait: Duration,
    },
    Ready,
    Claimed(Fence),
    /// `serial` rises with each job that finishes.
    Finished {
        serial: u64,
        at_ms: u64,
        end: Box<End>,
    },
}

#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub enum End {
    Succeeded(Payload),
    Failed(String),
    Cancelled,
}

#[derive(Clone, Debug, Serialize, Deserialize)]
pub struct Queue {
    pub(super) last_job: JobId,
    finished: u64,
    pub capacity: u32,
    pub keep: u32,
    pub keep_for: Duration,
}

#[derive(Debug, Default)]
pub(super) struct Index {
    ready: BTreeSet<(KindId, JobId)>,
    delayed: BTreeSet<JobId>,
    /// By serial.
    finished: BTreeMap<u64, JobId>,
    keys: BTreeMap<String, JobId>,
    /// Each kind's jobs, and those of them that are unfinished.
    kinds: BTreeMap<KindId, (u64, u64)>,
    live_kinds: usize,
    /// By state, in the order of `JobState`.
    counts: [u64; 5],
    /// Of unfinished jobs, and of finished ones. A kind counts with the first while it has any such job.
    bytes: [usize; 2],
    blobs: BTreeMap<Blob, u64>,
    /// The room that finished jobs take among the blobs, by [`share`].
    outputs: u64,
}

impl Queue {
    pub(super) const NEW: Self = Self {
        last_job: JobId::new(0),
        finished: 0,
        capacity: limits::JOBS_QUEUED,
        keep: limits::JOBS_KEPT,
        keep_for: limits::JOBS_KEPT_FOR,
    };
}

impl JobRow {
    pub fn state(&self) -> JobState {
        match (&self.stage, self.end()) {
            (_, Some(End::Succeeded(_))) => JobState::Succeeded,
            (_, Some(End::Failed(_))) => JobState::Failed,
            (_, Some(End::Cancelled)) => JobState::Cancelled,
            (JobStage::Claimed(_), None) => JobState::Running,
            (_, None) => JobState::Queued,
        }
    }

    pub fn end(&self) -> Option<&End> {
        if let JobStage::Finished { end, .. } = &self.stage { Some(end) } else { None }
    }

    pub fn output(&self) -> Option<&Payload> {
        if let End::Succeeded(output) = self.end()? { Some(output) } else { None }
    }
}

impl Index {
    /// Counts a job in, or out.
    fn tally(&mut self, id: JobId, row: &JobRow, kind: &JobKind, add: bool) {
        let step = |count: &mut u64| *count = if add { *count + 1 } else { *count - 1 };
        match &row.stage {
            JobStage::Ready if add => _ = self.ready.insert((row.kind, id)),
            JobStage::Ready => _ = self.ready.remove(&(row.kind, id)),
            JobStage::Delayed { .. } if add => _ = self.delayed.insert(id),
            JobStage::Delayed { .. } => _ = self.delayed.remove(&id),
            JobStage::Finished { serial, .. } if add => _ = self.finished.insert(*serial, id),
            JobStage::Finished { serial, .. } => _ = self.finished.remove(serial),
            JobStage::Claimed(_) => {}
        }
        step(&mut self.counts[row.state() as usize]);
        let (bytes, weight) = (
            &mut self.bytes[usize::from(row.end().is_some())],
            row.order.weight() + row.output().map_or(0, Payload::weight),
        );
        *bytes = if add { *bytes + weight } else { *bytes - weight };
        self.outputs = if add { self.outputs + share(row) } else { self.outputs - share(row) };
        if let Some(blob) = row.output().unwrap_or(&row.order.input).blob() {
            step(self.blobs.entry(blob).or_default());
            self.blobs.extract_if(blob..=blob, |_, count| *count == 0).for_each(drop);
        }

        let counts = self.kinds.entry(row.kind).or_default();
        let side = |(all, unfinished): (u64, u64)| (all > 0).then_some(usize::from(unfinished == 0));
        let before = side(*counts);
        step(&mut counts.0);
        if row.end().is_none() {
            step(&mut counts.1);
        }
        let after = side(*counts);
        if before != after {
            before.into_iter().for_each(|side| self.bytes[side] -= kind.template.weight());
            after.into_iter().for_each(|side| self.bytes[side] += kind.template.weight());
            self.live_kinds =
                self.live_kinds + usize::from(after == Some(0)) - usize::from(before == Some(0));
        }
    }
}

impl Ledger {
    pub(super) fn run_job(&mut self, command: JobCommand, step: &mut Step) -> Result<Reply, Error> {
        match command {
            JobCommand::Submit(batch) => return self.submit(step, batch).map(Reply::Submitted),
            JobCommand::Cancel(id) => self.cancel(step, id)?,
            JobCommand::SetLimits { capacity, keep, keep_for } => {
                let old = &self.cluster.queue;
                let (capacity, keep, keep_for) = (
                    capacity.unwrap_or(old.capacity),
                    keep.unwrap_or(old.keep),
                    keep_for.unwrap_or(old.keep_for),
                );
                self.cluster.queue = Queue { capacity, keep, keep_for, ..*old };
                let detail = format!(
                    "capacity {capacity}; keeps {keep} finished jobs for {}",
                    units::duration(keep_for)
                );
                self.record(step, "queue", "cluster", detail);
                return Ok(Reply::Queue(self.queue_info()));
            }
            JobCommand::Wake(id) if self.queue.delayed.contains(&id) => {
                self.restage(step, id, JobStage::Ready)
            }
            JobCommand::Wake(_) => {}
            JobCommand::Claim { job, fence, node, gpus } => self.claim(step, job, fence, node, gpus)?,
            JobCommand::End { fence, outcome, harvest } => self.end_claim(step, fence, outcome, harvest),
            JobCommand::Preempt { fence, by } => {
                let JobKind { name, priority, .. } = self.job_kinds[&self.job(by)?.kind].clone();
                self.preempt(step, fence, &name, priority)?;
            }
            JobCommand::Condemn(id) => self.condemn(step, id),
            JobCommand::Prune => (0..self.prunable(step.time_ms)).for_each(|_| self.prune()),
        }
        Ok(Reply::Done)
    }

    fn submit(&mut self, step: &mut Step, batch: Vec<Submission>) -> Result<Vec<JobId>, Error> {
        let kinds: Vec<_> = batch.iter().map(|submission| submission.kind.id()).collect();
        self.may_submit(&batch, &kinds)?;
        let (actor, mut ids) = (Arc::<str>::from(step.actor), Vec::new());
        for (Submission { kind: shared, orders }, kind) in batch.into_iter().zip(kinds) {
            for order in orders {
                if let Some(id) = order.key.as_ref().and_then(|key| self.queue.keys.get(key)) {
                    ids.push(*id);
                    continue;
                }
                if !self.job_kinds.contains_key(&kind) {
                    self.job_kinds.insert(kind, shared.clone());
                }
                let id = JobId::new(self.cluster.queue.last_job.get() + 1);
                let (fingerprint, stage) = (fingerprint(kind, &order), delayed(step, order.delay));
                let row = JobRow {
                    kind,
                    order,
                    fingerprint,
                    actor: actor.clone(),
                    submitted_ms: step.time_ms,
                    stage,
                    past: None,
                };
                self.cluster.queue.last_job = id;
                self.jobs.insert(id, Box::new(row));
                self.index_job(id)?;
                step.outcome.changes.push(Change::Job(id, kind));
                ids.push(id);
            }
        }
        Ok(ids)
    }

    fn may_submit(&self, batch: &[Submission], kinds: &[KindId]) -> Result<(), Error> {
        let (mut count, mut bytes, mut new_kinds, mut keys) = (0, 0, BTreeSet::new(), BTreeMap::new());
        for (submission, kind) in batch.iter().zip(kinds) {
            let before = count;
            for order in &submission.orders {
                if let (Some(key), own @ Some(_)) = (&order.key, fingerprint(*kind, order)) {
                    let known = self.queue.keys.get(key).map(|id| self.jobs[id].fingerprint);
                    match known.or_else(|| keys.insert(key, own)) {
                        Some(theirs) if theirs == own => continue,
                        Some(_) => {
                            let key = clip(key, 80);
                            return Err(ErrorCode::Conflict.with(format!(
                                "a different job has the key `{key}`; nothing was submitted"
                            )));
                        }
                        None => {}
                    }
                }
                (count, bytes) = (count + 1, bytes + order.weight());
            }
            if count > before {
                self.check_package(&submission.kind.template)?;
                submission.blobs().try_for_each(|blob| self.check_stored(blob))?;
                if !self.has_unfinished(*kind) && new_kinds.insert(kind) {
                    bytes += submission.kind.template.weight();
                }
            }
        }
        let capacity = self.cluster.queue.capacity;
        let full = if count > 0 && self.jobs.len() - self.queue.finished.len() + count > capacity as usize {
            format!("{capacity} unfinished jobs; wait, or raise that with `moorline job queue --capacity N`")
        } else if self.queue.bytes[0] + bytes > limits::JOB_BYTES {
            format!("{} of text and small inputs", units::size(limits::JOB_BYTES as u64))
        } else if self.queue.live_kinds + new_kinds.len() > limits::JOB_KINDS {
            format!(
                "{} kinds of job, which differ in more than arguments, variables and input",
                limits::JOB_KINDS
            )
        } else {
            return Ok(());
        };
        Err(ErrorCode::QueueFull.with(format!("nothing was submitted, since the queue holds at most {full}")))
    }

    fn cancel(&mut self, step: &mut Step, id: JobId) -> Result<(), Error> {
        let row = self.job(id)?;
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

    /// Fails a job whose package has been revoked.
    pub(super) fn condemn(&mut self, step: &mut Step, id: JobId) {
        let Some(row) = self.jobs.get(&id).filter(|row| row.end().is_none()) else { return };
        let Err(error) = self.check_package(&self.job_kinds[&row.kind].template) else { return };
        if let JobStage::Claimed(fence) = row.stage {
            self.stop_claim(step, fence, error.message());
        }
        self.finish(step, id, End::Failed(error.to_string()));
    }

    pub(super) fn finish(&mut self, step: &mut Step, id: JobId, end: End) {
        self.cluster.queue.finished += 1;
        let (serial, at_ms) = (self.cluster.queue.finished, step.time_ms);
        self.restage(step, id, JobStage::Finished { serial, at_ms, end: Box::new(end) });
    }

    /// Every change of stage passes here.
    pub(super) fn restage(&mut self, step: &mut Step, id: JobId, stage: JobStage) {
        let row = self.jobs.get_mut(&id).expect("the caller found it");
        let (kind, before) = (&self.job_kinds[&row.kind], row.state());
        self.queue.tally(id, row, kind, false);
        row.stage = stage;
        if row.end().is_some() {
            row.order.input = Payload::default();
        }
        self.queue.tally(id, row, kind, true);
        step.outcome.changes.push(Change::Job(id, row.kind));
        step.outcome.events.extend((row.state() != before).then(|| Event::Job { id, state: row.state() }));
    }

    /// How many of the finished jobs should go now, up to what one command takes.
    pub(crate) fn prunable(&self, now_ms: u64) -> usize {
        let (Queue { keep, keep_for, .. }, index) = (&self.cluster.queue, &self.queue);
        let (excess, mut bytes) = (index.finished.len().saturating_sub(*keep as usize), index.bytes[1]);
        let mut outputs = index.outputs;
        let goes = |(position, id): &(usize, &JobId)| {
            let row = &self.jobs[id];
            let JobStage::Finished { at_ms, .. } = row.stage else { return false };
            let heavy = bytes > limits::JOB_BYTES || outputs > limits::ALL_BLOB_BYTES / 2;
            outputs -= share(row);
            bytes = bytes.saturating_sub(row.order.weight() + row.output().map_or(0, Payload::weight));
            *position < excess || heavy || u128::from(now_ms.saturating_sub(at_ms)) >= keep_for.as_millis()
        };
        index.finished.values().enumerate().take(limits::COMMANDS_PER_ENTRY).take_while(goes).count()
    }

    fn prune(&mut self) {
        let id = *self.queue.finished.values().next().expect("it was counted");
        let row = self.jobs.remove(&id).expect("it is indexed");
        self.queue.tally(id, &row, &self.job_kinds[&row.kind], false);
        row.order.key.iter().for_each(|key| _ = self.queue.keys.remove(key));
        if self.queue.kinds[&row.kind].0 == 0 {
            self.queue.kinds.remove(&row.kind);
            self.job_kinds.remove(&row.kind);
        }
    }

    pub(super) fn index_job(&mut self, id: JobId) -> Result<(), Error> {
        let row = &self.jobs[&id];
        let lost = || ErrorCode::Damaged.with(format!("job {id} has lost its kind"));
        self.queue.tally(id, row, self.job_kinds.get(&row.kind).ok_or_else(lost)?, true);
        self.queue.keys.extend(row.order.key.clone().map(|key| (key, id)));
        Ok(())
    }

    pub(crate) fn job(&self, id: JobId) -> Result<&JobRow, Error> {
        let missing = || {
            let pruned =
                (self.epoch_fence().get() + 1..=self.cluster.queue.last_job.get()).contains(&id.get());
            let hint = if pruned { "; finished jobs are pruned, as `moorline job queue` shows" } else { "" };
            ErrorCode::NotFound.with(format!("there is no job {id}{hint}"))
        };
        self.jobs.get(&id).map(Box::as_ref).ok_or_else(missing)
    }

    /// The oldest job of the kind that could be claimed, leaving out those up to `after`.
    pub(crate) fn next_ready(&self, kind: KindId, after: JobId) -> Option<JobId> {
        let next = self.queue.ready.range((Bound::Excluded((kind, after)), Bound::Unbounded)).next();
        next.filter(|(of, _)| *of == kind).map(|(_, id)| *id)
    }

    pub(crate) fn has_unfinished(&self, kind: KindId) -> bool {
        self.queue.kinds.get(&kind).is_some_and(|(_, unfinished)| *unfinished > 0)
    }

    /// The kinds that have an unfinished job.
    pub(crate) fn live_kinds(&self) -> impl Iterator<Item = (KindId, &JobKind)> {
        self.job_kinds.iter().filter(|(id, _)| self.has_unfinished(**id)).map(|(id, kind)| (*id, kind))
    }

    pub(crate) fn delayed_jobs(&self) -> impl Iterator<Item = JobId> {
        self.queue.delayed.iter().copied()
    }

    /// Whether it is the input of an unfinished job, or the output of one that is kept.
    pub(super) fn is_payload(&self, blob: &Blob) -> bool {
        self.queue.blobs.contains_key(blob)
    }

    pub(crate) fn queue_info(&self) -> QueueInfo {
        let (
            [queued, running, succeeded, failed, cancelled],
            Queue { capacity, keep, keep_for, finished, .. },
        ) = (self.queue.counts, self.cluster.queue.clone());
        let (keep_for_seconds, blobs, blob_bytes) =
            (keep_for.as_secs(), self.blobs.len() as u64, self.blob_bytes);
        QueueInfo {
            queued,
            running,
            succeeded,
            failed,
            cancelled,
            finished,
            capacity,
            keep,
            keep_for_seconds,
            blobs,
            blob_bytes,
        }
    }
}

pub(super) fn delayed(step: &Step, wait: Duration) -> JobStage {
    if wait.is_zero() { JobStage::Ready } else { JobStage::Delayed { since_ms: step.time_ms, wait } }
}

/// What its output takes of the room for blobs. A small one counts for more, since their number is limited too.
fn share(row: &JobRow) -> u64 {
    row.output()
        .and_then(Payload::blob)
        .map_or(0, |blob| blob.size.max(limits::ALL_BLOB_BYTES / limits::BLOBS as u64))
}

fn fingerprint(kind: KindId, order: &Order) -> Option<[u8; 16]> {
    order.key.as_ref().map(|_| Digest::of("moorline/job-order/1", &(kind, order)).short())
}
