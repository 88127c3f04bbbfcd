//! How long finished jobs are kept.
//!
//! A job with a key stays for the whole of `keep_for`, by the cluster's uptime, so further keyed jobs are refused once
//! there are too many. Others give way to newer ones.

use std::collections::BTreeMap;
use std::time::Duration;

use super::index::{Finished, Index, share, weight};
use super::rows::{JobRow, JobStage, Queue};
use crate::base::units;
use crate::cluster::LONGEST_TICK;
use crate::limits;
use crate::model::JobId;

/// Marks in one `keep_for`. A job may be kept for one such part longer.
const MARKS: u32 = 64;

type JobRows = BTreeMap<JobId, Box<JobRow>>;

/// How often the ledger has to be told the time.
pub(super) fn tick_period(queue: &Queue) -> Duration {
    (queue.keep_for / MARKS).clamp(Duration::from_secs(1), LONGEST_TICK)
}

/// Notes that so many jobs had `finished` by this uptime.
pub(super) fn mark(queue: &mut Queue, uptime: Duration, finished: u64) {
    let keep_for = queue.keep_for;
    let marks = queue.marks.get_or_insert_default();
    if marks.last().is_none_or(|(count, at)| *count < finished && *at + keep_for / MARKS <= uptime) {
        marks.push((finished, uptime));
    }
    let expired = marks.partition_point(|(_, at)| *at + keep_for <= uptime);
    marks.drain(..expired.saturating_sub(1));
}

/// The jobs that should go now, up to what one command takes.
pub(super) fn prunable(queue: &Queue, index: &Index, rows: &JobRows, uptime: Duration) -> Vec<JobId> {
    let marks = queue.marks.iter().flatten();
    let expired =
        marks.take_while(|(_, at)| *at + queue.keep_for <= uptime).last().map_or(0, |(count, _)| *count);
    let keyed = index.keyed.by_serial.range(..=expired).map(|(_, id)| *id);
    let Finished { by_serial, bytes, outputs } = &index.plain;
    let oldest = Oldest {
        excess: by_serial.len().saturating_sub(queue.keep as usize),
        bytes: *bytes,
        outputs: *outputs,
    };
    let plain = oldest.take(by_serial.values().copied(), rows, |row| row.serial() <= Some(expired));
    keyed.chain(plain).take(limits::COMMANDS_PER_ENTRY).collect()
}

/// What release 1 pruned at this time. Its log entries may still be applied.
pub(super) fn prunable_by_wall_clock(
    queue: &Queue,
    index: &Index,
    rows: &JobRows,
    now_ms: u64,
) -> Vec<JobId> {
    let Index { plain, keyed, .. } = index;
    let first =
        [plain, keyed].into_iter().flat_map(|some| some.by_serial.iter().take(limits::COMMANDS_PER_ENTRY));
    let oldest = Oldest {
        excess: index.finished().saturating_sub(queue.keep as usize),
        bytes: plain.bytes + keyed.bytes,
        outputs: plain.outputs + keyed.outputs,
    };
    let is_old = |row: &JobRow| matches!(row.stage, JobStage::Finished { at_ms, .. } if u128::from(now_ms.saturating_sub(at_ms)) >= queue.keep_for.as_millis());
    oldest
        .take(BTreeMap::from_iter(first).into_values().copied(), rows, is_old)
        .take(limits::COMMANDS_PER_ENTRY)
        .collect()
}

/// The limit that keeps a further keyed job out, if one does.
pub(super) fn keyed_limit(queue: &Queue, index: &Index) -> Option<String> {
    let Finished { by_serial, bytes, outputs } = &index.keyed;
    let most = if by_serial.len() >= queue.keep as usize {
        format!("{} finished jobs with a key; raise that with `moorline job queue --keep N`", queue.keep)
    } else if *bytes > limits::JOB_BYTES {
        format!("{} of text and small results of jobs with a key", units::size(limits::JOB_BYTES as u64))
    } else if *outputs > limits::ALL_BLOB_BYTES / 4 {
        format!("{} of large results of jobs with a key", units::size(limits::ALL_BLOB_BYTES / 4))
    } else {
        return None;
    };
    Some(format!("{most}. Each is kept for {}, which --keep-for sets", units::duration(queue.keep_for)))
}

/// By how much some finished jobs are too many, and what they weigh.
struct Oldest {
    excess: usize,
    bytes: usize,
    outputs: u64,
}

impl Oldest {
    /// The first of them, until the rest are within the limits and none `is_old`.
    fn take(
        mut self,
        ids: impl Iterator<Item = JobId>,
        rows: &JobRows,
        is_old: impl Fn(&JobRow) -> bool,
    ) -> impl Iterator<Item = JobId> {
        ids.take_while(move |id| {
            let row = &rows[id];
            let over = self.excess > 0
                || self.bytes > limits::JOB_BYTES
                || self.outputs > limits::ALL_BLOB_BYTES / 2;
            self.excess = self.excess.saturating_sub(1);
            self.bytes = self.bytes.saturating_sub(weight(row));
            self.outputs -= share(row);
            over || is_old(row)
        })
    }
}
