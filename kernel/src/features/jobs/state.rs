//! The queue: jobs from their submission until they are pruned, and the claims on them.
//!
//! A job is its own record, and is not in the audit chain, whose history a busy queue would push out in seconds.
//!
//! A token is current while the job's stage names it, and only a current one has any effect on the job. A claim can
//! outlast that: it holds its room until its host has stopped it, or its lease has run out.

use std::cell::LazyCell;
use std::collections::{BTreeMap, BTreeSet};
use std::ops::{Bound, Deref, RangeInclusive};
use std::sync::Arc;
use std::time::Duration;

use super::index::Index;
use super::outcome::{self, Next};
use super::rows::{ClaimRow, End, JobRow, JobStage, Past, Queue, Turn};
use super::{intake, retention};
use crate::api::{Event, JobState, QueueInfo};
use crate::base::{Error, ErrorCode, Hint, NodeId};
use crate::cluster::{Change, ClusterRow, Detail, Nodes, Step};
use crate::format::TableId;
use crate::io::{Rows, Single, Table};
use crate::limits;
use crate::model::{
    Assignment, Attempt, Blob, Fence, Isolation, JobId, JobKind, JobResult, KindId, Outcome, Payload, Slice,
    Submission, Template,
};

#[derive(Debug)]
pub struct Jobs {
    // Large rows are boxed, since keys that rise leave a map's nodes half empty.
    rows: Table<JobId, Box<JobRow>>,
    kinds: Table<KindId, JobKind>,
    claims: Table<Fence, Box<ClaimRow>>,
    queue: Single<Queue>,
    index: Index,
    claims_by_host: BTreeSet<(NodeId, Fence)>,
    /// The claims that have given up their slots.
    waiting_parents: BTreeSet<(NodeId, Fence)>,
    /// Of the last submission.
    last_kind: Hint<Option<KindId>>,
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
            waiting_parents: BTreeSet::new(),
            last_kind: Hint(None),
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
        let kinds: Vec<_> = batch.iter().map(|submission| self.kind_id(&submission.kind)).collect();
        intake::check((&self.queue, &self.index, &self.rows), step, &batch, &kinds, may_run)?;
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
                let [fingerprint, meaning] =
                    order.fingerprints(|| *keyed_kind).map(|digest| Some(Box::new(digest?.into())));
                let awaited = BTreeSet::from_iter(order.after().iter().copied());
                let left = awaited.iter().filter(|other| self.rows[other].output().is_none()).count() as u32;
                let failed = awaited
                    .into_iter()
                    .find(|other| self.rows[other].end().is_some() && self.rows[other].output().is_none());
                let stage = if left > 0 { JobStage::Blocked(left) } else { delayed(step, order.delay) };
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
                if let Some(other) = failed {
                    self.finish(step, id, self.failure_after(other));
                }
                ids.push(id);
            }
        }
        Ok(ids)
    }

    /// Submissions mostly repeat the last one's kind, and comparing is much cheaper than hashing.
    fn kind_id(&mut self, kind: &JobKind) -> KindId {
        let repeated = self.last_kind.0.filter(|last| self.kinds.get(last) == Some(kind));
        *self.last_kind.0.insert(repeated.unwrap_or_else(|| kind.id()))
    }

    /// Its children are cancelled with it, and theirs.
    pub(crate) fn cancel(&mut self, step: &mut Step, id: JobId) -> Result<(), Error> {
        match self.find(&step.cluster, id)?.state() {
            state @ (JobState::Succeeded | JobState::Failed) => {
                return Err(ErrorCode::Conflict.with(format!("job {id} has {state} already")));
            }
            JobState::Queued | JobState::Running | JobState::Cancelled => {}
        }
        let mut family = vec![id];
        let mut next = 0;
        while let Some(&parent) = family.get(next) {
            family.extend(self.index.children_of(parent));
            next += 1;
        }
        // The newest go first, so that one which waits for a sibling is cancelled, and does not fail.
        family.sort_unstable();
        for id in family.into_iter().rev() {
            match self.rows[&id].stage {
                JobStage::Finished { .. } => continue,
                JobStage::Claimed(fence) => self.stop_claim(step, fence, "the job was cancelled"),
                JobStage::Ready | JobStage::Delayed { .. } | JobStage::Blocked(_) => {}
            }
            self.finish(step, id, End::Cancelled);
        }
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

    /// The jobs that wait for it come one closer to their turn, or fail with it.
    fn finish(&mut self, step: &mut Step, id: JobId, end: End) {
        self.record_end(step, id, end);
        let mut ended = vec![id];
        while let Some(id) = ended.pop() {
            for other in self.index.dependents_of(id).collect::<Vec<_>>() {
                match self.rows[&other].stage {
                    JobStage::Blocked(_) if self.rows[&id].output().is_none() => {
                        self.record_end(step, other, self.failure_after(id));
                        ended.push(other);
                    }
                    JobStage::Blocked(1) => {
                        self.restage(step, other, delayed(step, self.rows[&other].order.delay))
                    }
                    JobStage::Blocked(left) => self.restage(step, other, JobStage::Blocked(left - 1)),
                    _ => {}
                }
            }
        }
    }

    fn failure_after(&self, other: JobId) -> End {
        let how = if self.rows[&other].state() == JobState::Cancelled { "was cancelled" } else { "failed" };
        End::Failed(format!("job {other}, which it waited for, {how}"))
    }

    fn record_end(&mut self, step: &mut Step, id: JobId, end: End) {
        self.queue.edit().finished += 1;
        let serial = self.queue.finished;
        let at_ms = step.time_ms;
        self.restage(step, id, JobStage::Finished { serial, at_ms, end: Box::new(end) });
        self.index.set_needs(id, &self.rows, false);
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
        self.index.set_needs(id, &self.rows, row.end().is_none());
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
        self.index.has_unfinished(kind)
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
        let attempt = Attempt {
            job,
            number,
            input: row.order.input.clone(),
            timeout: row.order.timeout,
            after: Some(row.order.after().to_vec()).filter(|after| !after.is_empty()),
            scheduled_ms: row.order.slot().map(|(_, slot)| *slot),
        };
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
        self.waiting_parents.remove(&(node, fence));

        step.changes.push(Change::Claim { fence, node });
        if claim.stopping.is_some() {
            return;
        }

        let max_attempts = self.rows[&job].order.attempts;
        let restart = claim.assignment.template.restart;
        match outcome::judge(self.past(job), node, (max_attempts, restart), outcome, result) {
            Next::Wait(wait) => self.restage(step, job, delayed(step, wait)),
            Next::GiveUp => {
                self.restage(step, job, JobStage::Ready);
                self.give_up(step, job);
            }
            Next::End(end) => self.finish(step, job, end),
        }
    }

    /// The claim keeps its memory and its devices, and gives up its slot and its cores.
    pub(crate) fn yield_slot(&mut self, step: &mut Step, fence: Fence) {
        let claim = self.claims.get_mut(&fence).expect("the caller found it");
        claim.assignment.template = Arc::new(claim.assignment.template.while_waiting());
        step.changes.push(Change::Claim { fence, node: claim.node });
    }

    /// The hosts that have as many waiting parents as they may, for one more of this depth.
    pub(crate) fn crowded_hosts(&self, depth: u8) -> impl Iterator<Item = NodeId> {
        let most = limits::WAITING_PARENTS as usize + 16 * usize::from(depth);
        let hosts: BTreeSet<_> = self.waiting_parents.iter().map(|(node, _)| *node).collect();
        hosts.into_iter().filter(move |node| self.waiting_parents.range(fences_on(*node)).count() >= most)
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
        self.waiting_parents.extend((!claim.has_slot()).then_some((claim.node, fence)));

        Ok(())
    }

    pub(crate) fn current_claim(&self, fence: Fence) -> Option<&ClaimRow> {
        self.claims.get(&fence).map(Box::as_ref).filter(|claim| claim.stopping.is_none())
    }

    pub(crate) fn claims_on(&self, node: NodeId) -> impl Iterator<Item = (Fence, &ClaimRow)> {
        self.claims_by_host.range(fences_on(node)).map(|(_, fence)| (*fence, &*self.claims[fence]))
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

fn fences_on(node: NodeId) -> RangeInclusive<(NodeId, Fence)> {
    (node, Fence::new(0))..=(node, Fence::new(u64::MAX))
}
