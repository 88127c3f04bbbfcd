//! Whether the queue takes a batch: its keys, the jobs that it waits for, and the limits.

use std::cell::LazyCell;
use std::collections::{BTreeMap, BTreeSet};

use super::index::Index;
use super::retention;
use super::rows::{JobRow, Queue};
use crate::base::{Error, ErrorCode, clip, units};
use crate::cluster::Step;
use crate::limits;
use crate::model::{JobId, KindId, Order, Submission};

/// `may_run` is asked about each submission that brings a new job.
pub(super) fn check(
    (queue, index, rows): (&Queue, &Index, &BTreeMap<JobId, Box<JobRow>>),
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
                let fingerprints = |row: &JobRow| {
                    let stored = [&row.fingerprint, &row.meaning].map(|digest| Some(**digest.as_deref()?));
                    if may_repeat(order, row) { stored } else { [None; 2] }
                };
                let known = index.keys.get(key).map(|id| fingerprints(&rows[id]));
                match known.or_else(|| keys.insert(key, own)) {
                    Some(theirs)
                        if theirs.iter().zip(own).any(|(theirs, own)| own.is_some() && *theirs == own) =>
                    {
                        continue;
                    }
                    Some(_) => {
                        let key = clip(key, 80);
                        return Err(ErrorCode::Conflict
                            .with(format!("a different job has the key `{key}`; nothing was submitted")));
                    }
                    None => {}
                }
            }
            if let Some(other) = order.after().iter().find(|other| !rows.contains_key(other)) {
                return Err(ErrorCode::NotFound.with(format!(
                    "there is no job {other} to wait for, or it was pruned; nothing was submitted"
                )));
            }
            count += 1;
            keyed |= order.key.is_some();
            bytes += order.weight();
        }
        if count > before {
            may_run(submission)?;
            if !index.has_unfinished(*kind) && new_kinds.insert(kind) {
                bytes += submission.kind.template.weight();
            }
        }
    }
    let capacity = queue.capacity;
    let full = if count > 0 && index.unfinished() + count > capacity as usize {
        format!("{capacity} unfinished jobs; wait, or raise that with `moorline job queue --capacity N`")
    } else if keyed
        && !step.of_release_1
        && let Some(limit) = retention::keyed_limit(queue, index)
    {
        limit
    } else if index.bytes + bytes > limits::JOB_BYTES {
        format!("{} of text and small inputs", units::size(limits::JOB_BYTES as u64))
    } else if index.live_kinds + new_kinds.len() > limits::JOB_KINDS {
        format!(
            "{} kinds of job, which differ in more than arguments, variables and input",
            limits::JOB_KINDS
        )
    } else {
        return Ok(());
    };
    Err(ErrorCode::QueueFull.with(format!("nothing was submitted, since the queue holds at most {full}")))
}

/// Running work does not get at another's job by repeating its key.
fn may_repeat(order: &Order, earlier: &JobRow) -> bool {
    order.submitter().is_none_or(|own| earlier.order.submitter().is_some_and(|theirs| theirs.is_like(own)))
}
