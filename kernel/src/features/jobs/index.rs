//! What follows from the jobs' rows, kept so that no question takes a look at all of them.

use std::collections::{BTreeMap, BTreeSet};

use super::rows::{JobRow, JobStage};
use crate::limits;
use crate::model::{Blob, JobId, JobKind, KindId, Payload};

#[derive(Debug, Default)]
pub(super) struct Index {
    pub ready: BTreeSet<(KindId, JobId)>,
    pub delayed: BTreeSet<JobId>,
    /// The finished jobs without a key, and those with one.
    pub plain: Finished,
    pub keyed: Finished,
    pub keys: BTreeMap<String, JobId>,
    /// Each kind's jobs, and those of them that are unfinished.
    pub kinds: BTreeMap<KindId, (u64, u64)>,
    pub live_kinds: usize,
    /// By state, in the order of `JobState`.
    pub counts: [u64; 5],
    /// Of unfinished jobs. A kind counts here while it has any, and otherwise with the `plain` ones.
    pub bytes: usize,
    pub blobs: BTreeMap<Blob, u64>,
    /// Each job with the unfinished ones that name it in `after`. It is not pruned while there are any.
    dependents: BTreeSet<(JobId, JobId)>,
    children: BTreeSet<(JobId, JobId)>,
}

#[derive(Debug, Default)]
pub(super) struct Finished {
    /// Without those whose results others need.
    pub by_serial: BTreeMap<u64, JobId>,
    pub bytes: usize,
    /// The room that they take among the blobs, by [`share`].
    pub outputs: u64,
}

impl Index {
    pub fn finished(&self) -> usize {
        self.plain.by_serial.len() + self.keyed.by_serial.len()
    }

    pub fn unfinished(&self) -> usize {
        let [queued, running, ..] = self.counts;
        (queued + running) as usize
    }

    pub fn has_unfinished(&self, kind: KindId) -> bool {
        self.kinds.get(&kind).is_some_and(|(_, unfinished)| *unfinished > 0)
    }

    pub fn dependents_of(&self, id: JobId) -> impl Iterator<Item = JobId> {
        paired_with(&self.dependents, id)
    }

    pub fn children_of(&self, id: JobId) -> impl Iterator<Item = JobId> {
        paired_with(&self.children, id)
    }

    /// Notes that an unfinished job needs the results of those that it waits for, or that it no longer does.
    pub fn set_needs(&mut self, id: JobId, rows: &BTreeMap<JobId, Box<JobRow>>, needs: bool) {
        for &other in rows[&id].order.after() {
            set(&mut self.dependents, (other, id), needs);
            let is_needed = self.dependents_of(other).next().is_some();
            if let Some(row) = rows.get(&other)
                && let Some(serial) = row.serial()
            {
                let finished = if row.order.key.is_some() { &mut self.keyed } else { &mut self.plain };
                match is_needed {
                    true => finished.by_serial.remove(&serial),
                    false => finished.by_serial.insert(serial, other),
                };
            }
        }
    }

    /// Counts a job in, or out.
    pub fn tally(&mut self, id: JobId, row: &JobRow, kind: &JobKind, add: bool) {
        let step = |count: &mut u64| *count = if add { *count + 1 } else { *count - 1 };
        let is_needed = self.dependents_of(id).next().is_some();
        if let Some(parent) = row.order.submitter().and_then(|submitter| submitter.job) {
            set(&mut self.children, (parent, id), add);
        }
        let finished = if row.order.key.is_some() { &mut self.keyed } else { &mut self.plain };
        match &row.stage {
            JobStage::Ready if add => _ = self.ready.insert((row.kind, id)),
            JobStage::Ready => _ = self.ready.remove(&(row.kind, id)),
            JobStage::Delayed { .. } if add => _ = self.delayed.insert(id),
            JobStage::Delayed { .. } => _ = self.delayed.remove(&id),
            JobStage::Finished { serial, .. } if add && !is_needed => {
                _ = finished.by_serial.insert(*serial, id)
            }
            JobStage::Finished { serial, .. } => _ = finished.by_serial.remove(serial),
            JobStage::Claimed(_) | JobStage::Blocked(_) => {}
        }
        step(&mut self.counts[row.state() as usize]);
        finished.outputs = if add { finished.outputs + share(row) } else { finished.outputs - share(row) };
        let bytes = if row.end().is_some() { &mut finished.bytes } else { &mut self.bytes };
        *bytes = if add { *bytes + weight(row) } else { *bytes - weight(row) };
        if let Some(blob) = row.output().unwrap_or(&row.order.input).blob() {
            step(self.blobs.entry(blob).or_default());
            if self.blobs[&blob] == 0 {
                self.blobs.remove(&blob);
            }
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
            if let Some(side) = before {
                *[&mut self.bytes, &mut self.plain.bytes][side] -= kind.template.weight();
            }
            if let Some(side) = after {
                *[&mut self.bytes, &mut self.plain.bytes][side] += kind.template.weight();
            }
            self.live_kinds =
                self.live_kinds + usize::from(after == Some(0)) - usize::from(before == Some(0));
        }
    }
}

fn paired_with(pairs: &BTreeSet<(JobId, JobId)>, id: JobId) -> impl Iterator<Item = JobId> {
    pairs.range((id, JobId::new(0))..=(id, JobId::new(u64::MAX))).map(|(_, other)| *other)
}

fn set(pairs: &mut BTreeSet<(JobId, JobId)>, pair: (JobId, JobId), present: bool) {
    if present {
        pairs.insert(pair);
    } else {
        pairs.remove(&pair);
    }
}

/// What its output takes of the room for blobs. A small one counts for more, since their number is limited too.
pub(crate) fn share(row: &JobRow) -> u64 {
    row.output()
        .and_then(Payload::blob)
        .map_or(0, |blob| blob.size.max(limits::ALL_BLOB_BYTES / limits::BLOBS as u64))
}

pub(super) fn weight(row: &JobRow) -> usize {
    row.order.weight() + row.output().map_or(0, Payload::weight)
}
