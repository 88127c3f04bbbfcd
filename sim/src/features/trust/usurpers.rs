//! A host that passes itself off as a controller is neither obeyed nor told anything.

use std::collections::BTreeSet;

use moorline::Error;
use moorline_kernel::api::{Principal, Reply, Request};
use moorline_kernel::base::Identity;
use moorline_kernel::ledger::{CallKey, Caller, Ledger};
use moorline_kernel::model::{Chain, Version};
use moorline_kernel::port::CallId;
use moorline_kernel::wire::{Message, ToController, ToHost, ToPeerController};

use crate::base::Node;
use crate::base::findings::Findings;
use crate::model::Model;
use crate::ports::scene::Scene;

/// The calls that a usurper's application or work has made as if it were the operator, and that have yet to be refused.
#[derive(Default)]
pub(crate) struct UsurpersCalls(BTreeSet<CallId>);

impl UsurpersCalls {
    pub fn note_call(&mut self, call: CallId) {
        self.0.insert(call);
    }

    pub fn check_reply(
        &mut self,
        findings: &mut Findings,
        node: Node,
        call: CallId,
        reply: &Result<Reply, Error>,
    ) {
        if self.0.remove(&call) && reply.is_ok() {
            let message = format!("call {} came from a mere host, and was answered", call.0);
            findings.violate("usurpers-are-ignored", Some(node), message);
        }
    }
}

/// It greets as the leader of a membership that it has signed itself, asks for the ledger, and forwards a call.
pub(crate) fn pretences(usurper: &Identity, ledger: &Ledger) -> [Message; 3] {
    let cluster = ledger.cluster.id;
    let version = ledger.cluster.version;
    let mut membership = ledger.controllers.membership.successor();
    membership.members.insert(usurper.id(), Default::default());
    let hello = ToHost::Hello {
        leadership: Version { index: version.index + 1, ..version },
        recovery: membership.recovery,
        nonce: 0,
        chain: Chain { cluster, links: vec![membership.endorsed_by(usurper, cluster)] },
    };
    let call = ToPeerController::Call {
        caller: Caller { node: usurper.id(), call: CallKey { boot: 0, seq: 1, floor: 0 }, operator: None },
        principal: Principal::administrator("usurper"),
        request: serde_json::to_vec(&Request::Nodes).expect("a request encodes"),
    };
    let as_a_peer = |message| Message::ToPeerController { cluster, epoch: version.epoch, message };
    [Message::ToHost(hello), as_a_peer(ToPeerController::Fetch), as_a_peer(call)]
}

pub(crate) fn check_message(
    scene: &Scene,
    model: &Model,
    findings: &mut Findings,
    (from, to): (Node, Node),
    bytes: &[u8],
) {
    let usurper = &scene.machines[to];
    if !model.damage.has_usurped(usurper.id()) {
        return;
    }
    let taken_for = match scene.machines[from].protocol().read(bytes) {
        Ok(Message::ToController(ToController::NotEnrolled)) => return,
        Ok(Message::ToController(_)) => "its controller",
        Ok(Message::ToPeerController { .. }) => "a peer controller",
        _ => return,
    };
    let message = format!("it takes {} for {taken_for}", usurper.name());
    findings.violate("usurpers-are-ignored", Some(from), message);
}
