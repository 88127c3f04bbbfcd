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
}

#[derive(Debug, Default)]
pub(super) struct Finished {
    pub by_serial: BTreeMap<u64, JobId>,
    pub bytes: usize,
    /// The room that they take among the blobs, by [`share`].
    pub outputs: u64,
}

impl Index {
    pub fn finished(&self) -> usize {
        self.plain.by_serial.len() + self.keyed.by_serial.len()
    }

    /// Counts a job in, or out.
    pub fn tally(&mut self, id: JobId, row: &JobRow, kind: &JobKind, add: bool) {
        let step = |count: &mut u64| *count = if add { *count + 1 } else { *count - 1 };
        let finished = if row.order.key.is_some() { &mut self.keyed } else { &mut self.plain };
        match &row.stage {
            JobStage::Ready if add => _ = self.ready.insert((row.kind, id)),
            JobStage::Ready => _ = self.ready.remove(&(row.kind, id)),
            JobStage::Delayed { .. } if add => _ = self.delayed.insert(id),
            JobStage::Delayed { .. } => _ = self.delayed.remove(&id),
            JobStage::Finished { serial, .. } if add => _ = finished.by_serial.insert(*serial, id),
            JobStage::Finished { serial, .. } => _ = finished.by_serial.remove(serial),
            JobStage::Claimed(_) => {}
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

/// What its output takes of the room for blobs. A small one counts for more, since their number is limited too.
pub(crate) fn share(row: &JobRow) -> u64 {
    row.output()
        .and_then(Payload::blob)
        .map_or(0, |blob| blob.size.max(limits::ALL_BLOB_BYTES / limits::BLOBS as u64))
}

pub(super) fn weight(row: &JobRow) -> usize {
    row.order.weight() + row.output().map_or(0, Payload::weight)
}
