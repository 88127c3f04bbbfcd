//! The calls made on this controller. Each goes to whichever controller leads, and is tried again
//! across changes of leader under one [`Caller`], which the ledger lets take effect once.

use std::collections::{BTreeMap, BTreeSet};
use std::time::Duration;

use super::handling::{busy, refused};
use super::peers::PeerControllers;
use super::view::ClusterView;
use crate::api::{Principal, Reply, Request};
use crate::base::{Error, ErrorCode, Instant, NodeId, Timers};
use crate::io::Io;
use crate::limits;
use crate::model::{CallKey, Caller, Version};
use crate::port::CallId;
use crate::wire::ToPeerController;

/// A forwarded call or its answer may have been lost with a connection.
const RESEND: Duration = Duration::from_secs(2);

/// The pause after finding that a controller does not lead, or not yet.
const PAUSE: Duration = Duration::from_millis(25);

pub(crate) struct Calls {
    boot: u64,
    next: u64,
    pending: BTreeMap<u64, Call>,
    /// Those of them that may leave a receipt. A read that waits for long must not hold back their pruning.
    writes: BTreeSet<u64>,
    timers: Timers<u64>,
    route: Route,
    routed_since: Instant,
}

struct Call {
    id: CallId,
    principal: Principal,
    request: Request,
    deadline: Instant,
    sent: bool,
    /// For a backup, how new this controller's ledger must be.
    barrier: Option<Version>,
}

/// Where calls go.
#[derive(Clone, Copy, PartialEq)]
pub(crate) enum Route {
    Nowhere,
    /// This controller is about to lead.
    Soon,
    Here {
        leadership: u64,
    },
    Via(NodeId),
}

/// A call that this controller has to answer itself.
pub(crate) enum Due {
    /// As the leader.
    Serve { caller: Caller, principal: Principal, request: Request },
    /// From its own copy of the ledger, through [`Calls::finish`].
    Read { caller: Caller, request: Request },
}

impl Calls {
    pub fn new(io: &mut Io) -> Self {
        Self {
            boot: io.entropy.u64(),
            next: 0,
            pending: BTreeMap::new(),
            writes: BTreeSet::new(),
            timers: Timers::default(),
            route: Route::Nowhere,
            routed_since: io.now,
        }
    }

    pub(crate) fn push(&mut self, io: &mut Io, id: CallId, principal: Principal, request: Request) {
        if self.pending.len() >= limits::CALLS {
            return io.reply(id, Err(busy()));
        }
        self.next += 1;
        self.writes.extend((!request.is_read()).then_some(self.next));
        let deadline = io.now + limits::CALL_DEADLINE;
        self.pending.insert(self.next, Call { id, principal, request, deadline, sent: false, barrier: None });
        self.timers.set(self.next, io.now);
    }

    pub(crate) fn finish(&mut self, io: &mut Io, seq: u64, reply: Result<Reply, Error>) {
        self.timers.cancel(&seq);
        self.writes.remove(&seq);
        if let Some(call) = self.pending.remove(&seq) {
            io.reply(call.id, reply);
        }
    }

    pub fn fail_all(self, io: &mut Io, error: &Error) {
        for call in self.pending.into_values() {
            io.reply(call.id, Err(error.clone()));
        }
    }

    pub fn deadline(&self) -> Option<Instant> {
        self.timers.next()
    }

    pub fn len(&self) -> usize {
        self.pending.len()
    }

    pub fn set_route(&mut self, now: Instant, route: Route) {
        if std::mem::replace(&mut self.route, route) != route {
            self.routed_since = now;
            for seq in self.pending.keys() {
                self.timers.set(*seq, now);
            }
        }
    }

    /// Sends on or gives up the calls that are due, until one is for this controller. `stalled` says why its log can
    /// commit nothing.
    pub fn poll(
        &mut self,
        io: &mut Io,
        view: ClusterView,
        peers: &mut PeerControllers,
        stalled: Option<&Error>,
    ) -> Option<Due> {
        while let Some(seq) = self.timers.pop(io.now) {
            if let Some(due) = self.attend(io, view, peers, stalled, seq) {
                return Some(due);
            }
        }
        None
    }

    fn attend(
        &mut self,
        io: &mut Io,
        view: ClusterView,
        peers: &mut PeerControllers,
        stalled: Option<&Error>,
        seq: u64,
    ) -> Option<Due> {
        let floor = self.writes.first().copied().unwrap_or(seq);
        let call = self.pending.get_mut(&seq).expect("it has a timer");
        let caller = Caller {
            node: io.me,
            call: CallKey { boot: self.boot, seq, floor },
            operator: call.principal.operator,
        };
        let leaderless = matches!(self.route, Route::Nowhere | Route::Soon);
        let deadline = match self.route {
            Route::Nowhere => call.deadline.min(self.routed_since + limits::LEADERLESS),
            _ => call.deadline,
        };
        if call.barrier.is_some_and(|barrier| view.cluster.version >= barrier)
            || (leaderless && call.principal.origin.is_none() && matches!(call.request, Request::Stale(_)))
        {
            return Some(Due::Read { caller, request: call.request.clone() });
        }
        if let Some(why) =
            stalled.filter(|_| leaderless && !call.sent && view.controllers.membership.members.len() <= 1)
        {
            self.finish(io, seq, Err(refused(why)));
            return None;
        }
        if io.now >= deadline {
            let error = no_quorum(io, view, call.sent && !call.request.is_read());
            self.finish(io, seq, Err(error));
            return None;
        }

        let next = match self.route {
            _ if call.barrier.is_some() => io.now + PAUSE,
            Route::Via(_) => io.now + RESEND,
            Route::Nowhere | Route::Soon | Route::Here { .. } => deadline,
        };
        self.timers.set(seq, next.min(deadline));
        let under_way = matches!(self.route, Route::Via(leader) if call.sent && peers.is_busy_with(leader));
        if leaderless || call.barrier.is_some() || under_way {
            return None;
        }
        call.sent = true;
        let principal = call.principal.clone();
        let request = call.request.clone();
        let Route::Via(leader) = self.route else { return Some(Due::Serve { caller, principal, request }) };
        peers.tell(
            io,
            view,
            leader,
            ToPeerController::Call {
                caller,
                principal,
                request: serde_json::to_vec(&request).expect("our types encode"),
            },
        );
        None
    }

    pub(crate) fn on_answer(&mut self, io: &mut Io, caller: Caller, reply: Result<Reply, Error>) {
        let Some(call) = self.pending.get_mut(&caller.call.seq).filter(|_| caller.call.boot == self.boot)
        else {
            return;
        };
        match reply {
            Err(error) if error.code() == ErrorCode::NotLeader => {
                self.timers.set_by(caller.call.seq, io.now + PAUSE)
            }
            Ok(Reply::Reached(version)) => {
                call.barrier = Some(version);
                self.timers.set(caller.call.seq, io.now);
            }
            reply => self.finish(io, caller.call.seq, reply),
        }
    }
}

/// With `doubt`, a change has been sent and may yet take effect.
fn no_quorum(io: &Io, view: ClusterView, doubt: bool) -> Error {
    let all = view.newest_membership(io).members.len().max(1);
    let reached = 1 + view.other_controllers(io).into_iter().filter(|id| io.links.is_connected(*id)).count();
    let state = match reached > all / 2 {
        true => format!("{reached} of {all} controllers are connected here, and too few of them answer"),
        false => {
            format!("{reached} of {all} controllers are connected here, and a leader needs {}", all / 2 + 1)
        }
    };
    match doubt {
        true => ErrorCode::Unconfirmed
            .with(format!("no quorum confirmed the change, which may or may not take effect; {state}")),
        false => ErrorCode::NoQuorum.with(format!(
            "there is no quorum, so nothing was changed or read; {state}. A read can be asked for as stale"
        )),
    }
}
