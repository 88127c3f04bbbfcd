//! Which calls a leader takes on, and which it turns away before anything is proposed.

use std::collections::BTreeSet;

use super::reader::Reader;
use super::remote;
use super::requests::{self, Action};
use crate::api::{Principal, Request, StateRequest};
use crate::base::{Entropy, Error, ErrorCode, units};
use crate::cluster::{busy, deposed, refused};
use crate::format::{Level, numbered};
use crate::limits;
use crate::model::Caller;

#[derive(Default)]
pub(super) struct Intake {
    /// The calls that are taken and not answered, so that one which is sent again is not taken twice.
    serving: BTreeSet<(u64, u64)>,
}

/// What the leader cannot do just now.
#[derive(Clone, Copy)]
pub(super) struct Readiness<'a> {
    /// Why the log can commit nothing.
    pub stalled: Option<&'a Error>,
    /// The request tries placements or shows instances, and the leader has yet to hear what the hosts run.
    pub taking_stock: bool,
    pub lacking_blobs: u64,
    /// Bytes of state that have yet to be committed.
    pub state_backlog: usize,
    /// A list of members says who the controllers are.
    pub has_a_list: bool,
}

impl Intake {
    /// Says whether the call is new.
    pub fn take(&mut self, caller: Caller) -> bool {
        self.serving.insert((caller.call.boot, caller.call.seq))
    }

    pub fn on_answered(&mut self, caller: Caller) {
        self.serving.remove(&(caller.call.boot, caller.call.seq));
    }

    /// Returns what to do, and the room on disk that it takes. `not-leader` has the caller ask again in a moment.
    pub fn consider(
        &self,
        reader: &Reader,
        readiness: Readiness,
        (caller, principal): (Caller, &Principal),
        request: Request,
        entropy: &mut Entropy,
    ) -> Result<(Action, u64), Error> {
        let Reader { io, ledger, member_changes, .. } = *reader;
        let needs = request.needs();
        principal.check(needs)?;
        principal.origin.map_or(Ok(()), |origin| remote::authorize(ledger, origin, &request))?;
        if self.serving.len() > limits::CALLS {
            return Err(busy());
        } else if readiness.state_backlog >= limits::STATE_BACKLOG
            && matches!(request, Request::State(StateRequest::Write { .. }))
        {
            return Err(ErrorCode::Busy.with("the log has as much state to write as it takes at once"));
        } else if let Some(why) = readiness.stalled.filter(|_| needs.writes) {
            return Err(refused(why));
        } else if readiness.has_a_list && request.changes_controllers() {
            return Err(ErrorCode::Conflict.with("this cluster's controllers are its listed members; change the list on each of them, and restart them one by one"));
        } else if readiness.taking_stock {
            return Err(deposed());
        }

        let adds_records = request.adds_records();
        let action = match (requests::handle(reader, caller, request, entropy)?, principal.origin) {
            (Action::Propose(command), Some(origin)) => Action::Propose(remote::fenced(origin, command)),
            (action, _) => action,
        };
        let mut room = 0;
        match &action {
            Action::Propose(command) => {
                check_level(reader, command.level())?;
                let bytes = numbered::size(command);
                if bytes > limits::COMMAND_BYTES {
                    let most = units::size(limits::COMMAND_BYTES as u64);
                    return Err(
                        ErrorCode::Limit.with(format!("one call can change at most {most}; split it"))
                    );
                } else if adds_records {
                    room = member_changes.check_room(io, ledger.cluster_view(), bytes)?;
                }
            }

            Action::RemoveController(node) => {
                member_changes.check_blobs(io, ledger.cluster_view(), *node, readiness.lacking_blobs)?
            }
            _ => {}
        }
        Ok((action, room))
    }
}

/// A controller that lacks a command's level could not apply it.
fn check_level(&Reader { io, ledger, member_changes, .. }: &Reader, needed: Level) -> Result<(), Error> {
    if needed <= ledger.cluster.level {
        return Ok(());
    }
    let older = member_changes.below(io, ledger.cluster_view(), needed);
    // The level is about to rise.
    if older.is_empty() {
        return Err(deposed());
    }
    Err(ErrorCode::Incompatible.with(format!(
        "nothing was changed: that uses something which every controller has to know; upgrade {}",
        older.join(", ")
    )))
}
