//! Calls from running work, and from the application on a host. The ledger says what each may do.

use crate::api::{BlobRequest, ImageRequest, JobRequest, Remote, Request, StateRequest};
use crate::base::{Error, ErrorCode};
use crate::features::jobs::JobCommand;
use crate::ledger::{Command, Holder, Ledger};
use crate::model::Tier;

pub(super) fn authorize(
    ledger: &Ledger,
    Remote { machine, fence }: Remote,
    request: &Request,
) -> Result<(), Error> {
    // Each item in these has a fence, which opens nothing for another machine than its own.
    if let Request::State(
        StateRequest::Read { machine: named, .. } | StateRequest::Write { machine: named, .. },
    ) = request
    {
        return match *named == machine && fence.is_none() {
            true => Ok(()),
            false => {
                Err(ErrorCode::Forbidden.with("only the node that runs an instance can ask for its state"))
            }
        };
    }
    let is_trusted = || ledger.nodes.get(&machine).is_some_and(|row| row.tier > Tier::Discovered);
    match request {
        Request::Blob(BlobRequest::Sharers { host, .. }) if fence.is_none() && *host == machine => {
            return Ok(());
        }
        Request::Blob(BlobRequest::MayShare { .. }) if fence.is_none() && is_trusted() => return Ok(()),
        _ => {}
    }
    let Some(fence) = fence else {
        return match ledger.nodes.get(&machine).is_some_and(|row| row.is_member()) {
            true => Ok(()),
            false => {
                Err(ErrorCode::NotController.with("this node is only a host; ask one of its controllers"))
            }
        };
    };
    let holder = Holder::of(ledger, machine, fence)?;
    match request {
        // These two are checked again as they are applied, since the fence may be stale by then.
        Request::Job(JobRequest::Submit(batch)) => {
            batch.iter().try_for_each(|one| holder.adopt(&mut one.kind.clone(), &one.orders))
        }
        Request::Job(JobRequest::Cancel(job)) => holder.check_own(*job),
        Request::Job(JobRequest::Show(job) | JobRequest::Await(job) | JobRequest::Logs { job, .. }) => {
            holder.check_readable(*job)
        }
        Request::Blob(BlobRequest::Stock(_)) if holder.may_submit_any() => Ok(()),
        Request::Image(ImageRequest::Find(digest)) if holder.runs_image(*digest) => Ok(()),
        _ => Err(ErrorCode::Forbidden
            .with("running work can only submit the jobs in its `may_submit`, and follow those")),
    }
}

/// The command, under the caller's fence.
pub(super) fn fenced(Remote { machine, fence }: Remote, command: Command) -> Command {
    match (fence, command) {
        (Some(fence), Command::Job(JobCommand::Submit(batch))) => {
            Command::Job(JobCommand::SubmitChildren { machine, fence, batch })
        }
        (Some(fence), Command::Job(JobCommand::Cancel(job))) => {
            Command::Job(JobCommand::CancelChild { machine, fence, job })
        }
        (_, command) => command,
    }
}
