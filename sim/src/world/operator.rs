//! The operator: makes calls on the controllers, and keeps the answers.

use std::collections::{BTreeMap, BTreeSet};
use std::time::Duration;

use moorline::{Error, ErrorCode, NodeId, Tier};
use moorline_kernel::api::{Reply, Request};
use moorline_kernel::model::PeerEntry;
use moorline_kernel::port::{CallId, Input};

use super::{Node, World, address};
use crate::coverage::Sign;

/// Longer than any chain of the kernel's own deadlines.
const PATIENCE: Duration = Duration::from_secs(40);

#[derive(Default)]
pub(crate) struct Operator {
    calls: u64,
    /// Each with its node, and whether success means that the ledger has changed.
    pub waiting: BTreeMap<CallId, (Node, bool)>,
    /// The answer that a script is waiting for.
    awaited: Option<(CallId, Option<Result<Reply, Error>>)>,
    /// How often everything has been mended, which calls off faults that would repeat.
    pub settles: u64,
    /// The keys that are controllers, or have been asked to be.
    pub seated: BTreeSet<NodeId>,
}

impl Operator {
    /// Whom the audit log will name for the next call.
    pub fn next_actor(&self) -> String {
        format!("call {}", self.calls + 1)
    }

    pub fn forget_calls_to(&mut self, node: Node) {
        self.waiting.retain(|_, (to, _)| *to != node);
    }
}

/// A node's name, its tier, and whether the entry has its address and its key.
pub(crate) fn parse_entry(text: &str) -> Result<(&str, Tier, bool, bool), String> {
    let (name, tier, addr, key) = match text.split('/').collect::<Vec<_>>()[..] {
        [name, tier] => (name, tier, true, false),
        [name, tier, "key"] => (name, tier, true, true),
        [name, tier, "key-only"] => (name, tier, false, true),
        _ => return Err(format!("`{text}` is not NODE/TIER, NODE/TIER/key or NODE/TIER/key-only")),
    };
    Ok((name, tier.parse().map_err(|error: Error| error.to_string())?, addr, key))
}

impl World {
    pub(super) fn entry(&self, text: &str) -> PeerEntry {
        match parse_entry(text).unwrap_or_else(|why| panic!("{why}")) {
            (name, tier, _, false) => PeerEntry::FirstUse { addr: address(name), tier },
            (name, tier, addr, true) => PeerEntry::Keyed {
                addr: addr.then(|| address(name)),
                key: self.machines[self.node(name)].id,
                tier,
            },
        }
    }

    /// Makes a call without waiting. Nothing comes of it if no controller is up.
    pub(super) fn request(&mut self, request: Request) -> Option<CallId> {
        self.likely_leader().map(|node| self.request_of(node, request))
    }

    /// Makes a call on any controller that is up, which has to find the leader itself.
    pub(super) fn request_anywhere(&mut self, request: Request) -> Option<CallId> {
        self.any_controller().map(|node| self.request_of(node, request))
    }

    pub(super) fn any_controller(&mut self) -> Option<Node> {
        let up: Vec<Node> = self.log.voters().filter(|node| self.machines[*node].is_up()).collect();
        if up.len() < 2 || !self.dice.percent(60) {
            return self.likely_leader();
        }
        let node = *self.dice.pick(&up);
        if self.log.leader != Some(node) {
            self.coverage.hit(Sign::Forwarded);
        }
        Some(node)
    }

    fn likely_leader(&self) -> Option<Node> {
        self.log.leader.into_iter().chain(self.log.voters()).find(|node| self.machines[*node].is_up())
    }

    pub fn request_of(&mut self, node: Node, request: Request) -> CallId {
        let actor = self.operator.next_actor();
        self.operator.calls += 1;
        let id = CallId(self.operator.calls);
        let writes = !request.is_read()
            && !matches!(request, Request::Shutdown(_) | Request::AddController { .. } | Request::Blob(_));
        self.operator.waiting.insert(id, (node, writes));
        if let Request::AddController { node } = &request {
            self.operator.seated.extend(
                node.parse::<NodeId>().ok().or_else(|| Some(self.machines[*self.names.get(node)?].id)),
            );
        }
        self.checkers.model.queue.note_call(id, &request);
        if request == Request::Timing {
            self.checkers.calls.begin_read(id);
        }
        self.send(Duration::ZERO, node, Input::Call { id, actor, request: Box::new(request) });
        id
    }

    /// Makes a call, and runs the world until it is answered.
    pub fn call(&mut self, request: Request) -> Result<Reply, Error> {
        // A cluster that has just been made has yet to elect anyone.
        let deadline = self.now + PATIENCE;
        while self.log.leader.is_none() && self.step(deadline) {}
        let id =
            self.request(request).ok_or_else(|| Error::new(ErrorCode::NotRunning, "no controller is up"))?;
        self.operator.awaited = Some((id, None));
        while self.operator.waiting.contains_key(&id) && self.step(deadline) {}
        match (self.operator.awaited.take().and_then(|(_, reply)| reply), &self.violation) {
            (_, Some(violation)) => Err(Error::new(ErrorCode::Failed, violation.to_string())),
            (Some(reply), None) => reply,
            (None, None) => Err(Error::new(ErrorCode::Unconfirmed, "the controller did not answer")),
        }
    }

    pub(super) fn on_reply(&mut self, id: CallId, reply: Result<Reply, Error>) {
        let Some((node, writes)) = self.operator.waiting.remove(&id) else {
            return self.violate("calls-are-answered", None, format!("call {} was answered twice", id.0));
        };
        match &reply {
            Ok(_) if writes => self.check_acknowledged(node, id),
            Ok(Reply::Timing(timing)) => self.check_read(node, id, *timing),
            Err(error) if error.code() == ErrorCode::Unconfirmed => self.coverage.hit(Sign::Unconfirmed),
            _ => {}
        }
        self.check_job_reply(node, id, &reply);
        self.follow_up(id, &reply);
        self.follow_up_jobs(node, id, &reply);
        if let Some((_, slot)) = self.operator.awaited.as_mut().filter(|(awaited, _)| *awaited == id) {
            *slot = Some(reply);
        }
    }
}
