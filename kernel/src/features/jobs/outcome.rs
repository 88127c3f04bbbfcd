//! What the end of an attempt costs its job, and what becomes of the job. `docs/jobs.md` has the table.

use std::time::Duration;

use super::rows::{End, Past};
use crate::base::NodeId;
use crate::limits;
use crate::model::{Exit, JobResult, Outcome, Refusal, Restart, Retry};

/// Hosts that a job remembers having been refused by.
const REFUSERS: usize = 8;
/// How long a job stands aside once a host has failed to start it for a second time.
const UNABLE_AGAIN: Duration = Duration::from_secs(5);

pub(super) enum Next {
    Wait(Duration),
    /// Too many hosts could not start it.
    GiveUp,
    End(End),
}

pub(super) fn judge(
    past: &mut Past,
    node: NodeId,
    (max_attempts, restart): (Option<u32>, Restart),
    outcome: Outcome,
    result: JobResult,
) -> Next {
    let backoff = |times: u32| {
        restart.backoff.saturating_mul(1 << times.saturating_sub(1).min(31)).min(restart.max_backoff)
    };
    let (why, retry) = match outcome {
        Outcome::Refused(refusal @ Refusal::CannotStart(_)) => {
            refund(past, refusal);
            let wait = if past.note_unable(node) { Duration::ZERO } else { UNABLE_AGAIN };
            return if past.unable().len() >= limits::UNABLE_HOSTS { Next::GiveUp } else { Next::Wait(wait) };
        }
        Outcome::Refused(refusal) => {
            // Room is soon there again. Anything else is the host's standing answer, so other jobs go first.
            let stands = !matches!(refusal, Refusal::Room(_) | Refusal::Disk);
            past.refusers.extend(stands.then_some(node));
            past.refusers.drain(..past.refusers.len().saturating_sub(REFUSERS));
            refund(past, refusal);
            return Next::Wait(if stands { backoff(past.refusers.len() as u32) } else { Duration::ZERO });
        }
        Outcome::Finished(exit) if exit.is_success() => {
            past.exit = Some(exit);
            past.phases = result.phases;
            past.end_turn("succeeded");
            return Next::End(End::Succeeded(result.output));
        }
        Outcome::Finished(exit) if exit != Exit::Lost => (past.exit.insert(exit).to_string(), result.retry),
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
        Retry::Passing | Retry::Elsewhere => Some(backoff(past.attempts)),
        Retry::Unsaid => max_attempts.map(|_| backoff(past.attempts)),
        Retry::Never => None,
    };
    wait.map_or(Next::End(End::Failed(why)), Next::Wait)
}

/// A claim that was refused is no attempt.
fn refund(past: &mut Past, refusal: Refusal) {
    past.turns.pop();
    past.attempts -= 1;
    past.refusal = Some(refusal);
}
