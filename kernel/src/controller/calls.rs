//! The calls made on this controller. Each goes to whichever controller leads, and is tried again
//! across changes of leader under one [`Caller`], which the ledger lets take effect once.

use std::collections::{BTreeMap, BTreeSet};
use std::time::Duration;

use super::leader::Leader;
use super::{Controller, Role, proposals};
use crate::api::{Reply, Request};
use crate::base::{Error, ErrorCode, Instant, NodeId, Timers};
use crate::io::Io;
use crate::ledger::{CallKey, Caller};
use crate::limits;
use crate::model::Version;
use crate::port::CallId;
use crate::wire::ToPeerController;

/// A forwarded call or its answer may have been lost with a connection.
const RESEND: Duration = Duration::from_secs(2);
/// The pause after finding that a controller does not lead, or not yet.
const PAUSE: Duration = Duration::from_millis(25);

pub(super) struct Calls {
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
    actor: String,
    request: Request,
    deadline: Instant,
    sent: bool,
    /// For a backup, how new this controller's ledger must be.
    barrier: Option<Version>,
}

#[derive(Clone, Copy, PartialEq)]
enum Route {
    Nowhere,
    /// This controller is about to lead.
    Soon,
    Here {
        leadership: u64,
    },
    Via(NodeId),
}

impl Calls {
    pub fn new(io: &mut Io) -> Self {
        let (pending, writes, timers) = Default::default();
        Self {
            boot: io.entropy.u64(),
            next: 0,
            pending,
            writes,
            timers,
            route: Route::Nowhere,
            routed_since: io.now,
        }
    }

    fn push(&mut self, io: &mut Io, id: CallId, actor: String, request: Request) {
        if self.pending.len() >= limits::CALLS {
            return io.reply(id, Err(proposals::busy()));
        }
        self.next += 1;
        self.writes.extend((!request.is_read()).then_some(self.next));
        let deadline = io.now + limits::CALL_DEADLINE;
        self.pending.insert(self.next, Call { id, actor, request, deadline, sent: false, barrier: None });
        self.timers.set(self.next, io.now);
    }

    fn finish(&mut self, io: &mut Io, seq: u64, reply: Result<Reply, Error>) {
        self.timers.cancel(&seq);
        self.writes.remove(&seq);
        if let Some(call) = self.pending.remove(&seq) {
            io.reply(call.id, reply);
        }
    }

    pub fn fail_all(self, io: &mut Io, error: &Error) {
        self.pending.into_values().for_each(|call| io.reply(call.id, Err(error.clone())));
    }

    pub fn deadline(&self) -> Option<Instant> {
        self.timers.next()
    }

    pub fn len(&self) -> usize {
        self.pending.len()
    }
}

impl Controller {
    pub fn on_call(&mut self, io: &mut Io, id: CallId, actor: String, request: Request) {
        match request {
            Request::MoreBackup(backup) => {
                let reply = self.continue_backup(io, backup);
                io.reply(id, reply);
            }
            request => self.calls.push(io, id, actor, request),
        }
    }

    pub(super) fn flush_calls(&mut self, io: &mut Io) {
        let route = match &self.role {
            Role::Leading(leader) => Route::Here { leadership: leader.leadership },
            Role::TakingOver { .. } => Route::Soon,
            Role::Following { leader } => leader.map_or(Route::Nowhere, Route::Via),
        };
        let calls = &mut self.calls;
        if std::mem::replace(&mut calls.route, route) != route {
            calls.routed_since = io.now;
            calls.pending.keys().for_each(|seq| calls.timers.set(*seq, io.now));
        }
        while let Some(seq) = self.calls.timers.pop(io.now) {
            self.attend(io, seq);
        }
    }

    fn attend(&mut self, io: &mut Io, seq: u64) {
        let Calls { boot, pending, writes, timers, route, routed_since, .. } = &mut self.calls;
        let floor = writes.first().copied().unwrap_or(seq);
        let (call, caller) = (
            pending.get_mut(&seq).expect("it has a timer"),
            Caller { node: io.me, call: CallKey { boot: *boot, seq, floor } },
        );
        let leaderless = matches!(route, Route::Nowhere | Route::Soon);
        let deadline = match route {
            Route::Nowhere => call.deadline.min(*routed_since + limits::LEADERLESS),
            _ => call.deadline,
        };
        if call.barrier.is_some_and(|barrier| self.ledger.cluster.version >= barrier)
            || (leaderless && matches!(call.request, Request::Stale(_)))
        {
            let request = call.request.clone();
            let reply = self.read_own_copy(io, caller, request);
            return self.calls.finish(io, seq, reply);
        }
        if let Some(why) = self
            .stalled
            .as_ref()
            .filter(|_| leaderless && !call.sent && self.ledger.cluster.membership.seats.len() <= 1)
        {
            let error = proposals::refused(why);
            return self.calls.finish(io, seq, Err(error));
        }
        if io.now >= deadline {
            let doubt = call.sent && !call.request.is_read();
            let error = self.no_quorum(io, doubt);
            return self.calls.finish(io, seq, Err(error));
        }
        let next = match route {
            _ if call.barrier.is_some() => io.now + PAUSE,
            Route::Via(_) => io.now + RESEND,
            Route::Nowhere | Route::Soon | Route::Here { .. } => deadline,
        };
        timers.set(seq, next.min(deadline));
        let under_way = |leader| call.sent && self.fellows.parcels.is_busy_with(leader);
        if leaderless || call.barrier.is_some() || matches!(*route, Route::Via(leader) if under_way(leader)) {
            return;
        }
        call.sent = true;
        let (actor, request) = (call.actor.clone(), call.request.clone());
        match *route {
            Route::Via(leader) => {
                self.tell(io, leader, ToPeerController::Call { caller, actor, request: Box::new(request) })
            }
            _ => self.serve(io, caller, actor, request),
        }
    }

    fn no_quorum(&self, io: &Io, doubt: bool) -> Error {
        let all = self.membership(io).seats.len().max(1);
        let reached = 1 + self.others(io).into_iter().filter(|id| io.links.is_connected(*id)).count();
        let state = match reached > all / 2 {
            true => format!("{reached} of {all} controllers are connected here, and too few of them answer"),
            false => format!(
                "{reached} of {all} controllers are connected here, and a leader needs {}",
                all / 2 + 1
            ),
        };
        match doubt {
            true => ErrorCode::Unconfirmed.with(format!(
                "no quorum confirmed the change, which may or may not take effect; {state}"
            )),
            false => ErrorCode::NoQuorum.with(format!(
                "there is no quorum, so nothing was changed or read; {state}. A read can be asked for as stale"
            )),
        }
    }

    fn read_own_copy(&mut self, io: &mut Io, caller: Caller, request: Request) -> Result<Reply, Error> {
        match request {
            _ if !self.ledger.is_founded() => {
                Err(ErrorCode::NoQuorum.with("this controller has no ledger yet"))
            }
            Request::Stale(request) => self.read_own_copy(io, caller, *request),
            Request::Backup { recovery_key } => self.begin_backup(io, recovery_key),
            request => Leader::read_as_recorded(
                io,
                &self.ledger,
                &self.identity,
                &self.fellows.heard,
                caller,
                request,
            ),
        }
    }

    /// A call has arrived, from this controller or another.
    pub(super) fn serve(&mut self, io: &mut Io, caller: Caller, actor: String, request: Request) {
        match &mut self.role {
            Role::Leading(leader) => leader.on_call(io, &self.ledger, caller, actor, request),
            _ => io.answer(caller, Err(proposals::deposed())),
        }
    }

    pub(super) fn flush_answers(&mut self, io: &mut Io) {
        for (caller, reply) in std::mem::take(&mut io.answers) {
            self.with_leader(|leader, _| _ = leader.serving.remove(&(caller.call.boot, caller.call.seq)));
            match caller.node == io.me {
                true => self.on_answer(io, caller, reply),
                false => self.tell(io, caller.node, ToPeerController::Answer { caller, reply }),
            }
        }
    }

    pub(super) fn on_answer(&mut self, io: &mut Io, caller: Caller, reply: Result<Reply, Error>) {
        let calls = &mut self.calls;
        let Some(call) = calls.pending.get_mut(&caller.call.seq).filter(|_| caller.call.boot == calls.boot)
        else {
            return;
        };
        match reply {
            Err(error) if error.code() == ErrorCode::NotLeader => {
                calls.timers.set_by(caller.call.seq, io.now + PAUSE)
            }
            Ok(Reply::Reached(version)) => {
                call.barrier = Some(version);
                calls.timers.set(caller.call.seq, io.now);
            }
            reply => calls.finish(io, caller.call.seq, reply),
        }
    }
}
