//! A host that has proved a token asks to join: the leader proposes that, or tells it why not.

use super::proposals::{Proposals, Waiter};
use super::refusals::Refusals;
use crate::api::Event;
use crate::base::{Error, NodeId};
use crate::cluster::{Fleet, NodeCommand};
use crate::features::admission::AdmissionCommand;
use crate::io::Io;
use crate::ledger::{Command, Ledger};
use crate::model::{Entitlement, Session};
use crate::wire::ToHost;

/// Returns the verdict, if there is one without a change to the ledger.
pub(super) fn consider(
    io: &mut Io,
    ledger: &Ledger,
    fleet: &Fleet,
    (proposals, refusals): (&mut Proposals, &mut Refusals),
    (node, session): (NodeId, Session),
    entitlement: Entitlement,
) -> Option<Result<(), Error>> {
    let admissions = &ledger.admissions;
    let verdict =
        match admissions.verdict(ledger.cluster_view(), &ledger.trust, node, &entitlement, io.wall_ms) {
            Ok(None) => return Some(Ok(())),
            Ok(Some(_)) => admissions.check_not_removed(&ledger.nodes, node, &entitlement),
            Err(error) => Err(error),
        };
    if let Err(error) = verdict {
        let token = admissions.recognises(ledger.cluster.id, &entitlement, io.wall_ms);
        refusals.refuse_join(io, proposals, node, token, &error);
        return Some(Err(error));
    }
    if proposals.has_room_for(node) {
        let command = Command::Admission(AdmissionCommand::Redeem { node, entitlement });
        proposals.push(None, command, Waiter::Join(node, session));
        // In the same entry, so that the cluster knows it by its name as soon as it has joined.
        if let Some(facts) = fleet[&node].facts.as_deref().cloned() {
            proposals.offer(Command::Node(NodeCommand::Describe { node, facts: Box::new(facts) }));
        }
    }
    None
}

/// The ledger has taken the token, or refused it.
pub(super) fn conclude(
    io: &mut Io,
    ledger: &Ledger,
    fleet: &Fleet,
    (node, session): (NodeId, Session),
    result: Result<(), Error>,
) {
    if let Some(row) = ledger.nodes.get(&node).filter(|_| result.is_ok()) {
        io.emit(Event::Node {
            node,
            name: row.name.to_string(),
            status: row.status(),
            health: fleet[&node].health,
        });
    }
    io.tell_host(node, ToHost::Verdict { session, result });
}
