//! The operator: picks a controller, makes calls on it, and keeps track of the answers.

use std::collections::{BTreeMap, BTreeSet};
use std::time::Duration;

use moorline::{Error, NodeId};
use moorline_kernel::api::{Principal, Remote};
use moorline_kernel::api::{Reply, Request};
use moorline_kernel::port::{CallId, Input};

use crate::base::Node;
use crate::base::context::Context;
use crate::base::coverage::Sign;
use crate::machine::Machine;
use crate::ports::log::Log;

#[derive(Default)]
pub(crate) struct Operator {
    calls: u64,
    waiting: BTreeMap<CallId, Pending>,
    /// The call that a script is waiting for, and its answer once that has come.
    awaited: Option<(CallId, Option<Result<Reply, Error>>)>,
    controllers: BTreeSet<NodeId>,
}

#[derive(Clone, Copy)]
pub(crate) enum Caller {
    /// Whoever may open the controller's admin socket.
    Local,
    Work(Remote),
    /// A remote operator, by its key.
    Operator(NodeId),
}

/// A call that has not been answered.
pub(crate) struct Pending {
    pub node: Node,
    /// Whether success means that the ledger has changed.
    pub writes: bool,
}

impl Operator {
    /// Whom the audit log will name for the next call.
    pub fn next_actor(&self) -> String {
        format!("call {}", self.calls + 1)
    }

    /// The keys that are controllers, or have been asked to be.
    pub fn controllers(&self) -> &BTreeSet<NodeId> {
        &self.controllers
    }

    pub fn add_controller(&mut self, key: NodeId) {
        self.controllers.insert(key);
    }

    pub fn waiting(&self) -> &BTreeMap<CallId, Pending> {
        &self.waiting
    }

    /// The leader if it is up, or else any controller that is.
    pub fn likely_leader(log: &Log, machines: &[Machine]) -> Option<Node> {
        log.leader().into_iter().chain(log.voters()).find(|node| machines[*node].is_up())
    }

    /// Often a follower, which then has to find the leader itself.
    pub fn any_controller(cx: &mut Context, log: &Log, machines: &[Machine]) -> Option<Node> {
        let up: Vec<Node> = log.voters().filter(|node| machines[*node].is_up()).collect();
        if up.len() < 2 || !cx.dice.percent(60) {
            return Self::likely_leader(log, machines);
        }
        let node = *cx.dice.pick(&up);
        if log.leader() != Some(node) {
            cx.hit(Sign::Forwarded);
        }
        Some(node)
    }

    pub fn next_call(&self) -> CallId {
        CallId(self.calls + 1)
    }

    /// Makes a call without waiting.
    pub fn call(
        &mut self,
        cx: &mut Context,
        machines: &[Machine],
        node: Node,
        request: Request,
        caller: Caller,
    ) -> CallId {
        let actor = self.next_actor();
        let principal = match caller {
            Caller::Local => Principal::administrator(actor),
            Caller::Work(origin) => Principal { name: actor, ..Principal::remote(origin) },
            Caller::Operator(key) => Principal::operator(key),
        };
        let id = self.next_call();
        self.calls += 1;
        // The log does not tell one call of a remote operator from another.
        let writes = !request.is_read()
            && principal.operator.is_none()
            && !matches!(
                request,
                Request::Shutdown(_)
                    | Request::ApplyPeerFile { .. }
                    | Request::HandOver { .. }
                    | Request::AddController { .. }
                    | Request::Blob(_)
            );
        self.expect(id, Pending { node, writes });
        if let Request::AddController { node: name } = &request {
            let by_name =
                || machines.iter().find(|machine| machine.name() == name).map(|machine| machine.id());
            self.controllers.extend(name.parse::<NodeId>().ok().or_else(by_name));
        }
        cx.send(
            Duration::ZERO,
            machines[node].host(),
            Input::Call { id, principal, request: Box::new(request) },
        );
        id
    }

    pub fn expect(&mut self, id: CallId, pending: Pending) {
        self.waiting.insert(id, pending);
    }

    /// The call has been answered. Returns nothing if it had been already.
    pub fn finish(&mut self, id: CallId) -> Option<Pending> {
        self.waiting.remove(&id)
    }

    pub fn forget_calls_to(&mut self, node: Node) {
        self.waiting.retain(|_, pending| pending.node != node);
    }

    /// Has the answer to this call kept for [`take_answer`](Self::take_answer).
    pub fn await_answer(&mut self, id: CallId) {
        self.awaited = Some((id, None));
    }

    pub fn keep_if_awaited(&mut self, id: CallId, reply: Result<Reply, Error>) {
        if let Some((awaited, slot)) = &mut self.awaited
            && *awaited == id
        {
            *slot = Some(reply);
        }
    }

    pub fn take_answer(&mut self) -> Option<Result<Reply, Error>> {
        self.awaited.take()?.1
    }
}
