//! Founding a cluster, and adding and removing controllers.

use super::command::Founding;
use super::state::Ledger;
use super::tiers::set_tier;
use crate::base::{Error, NodeId};
use crate::cluster::{Detail, MemberChange, MemberCommand, NodeKind, Step, rotated};
use crate::format::Level;
use crate::model::{Member, Tier};

pub(super) fn found(ledger: &mut Ledger, step: &mut Step, founding: Founding) {
    let cluster = ledger.cluster.edit();
    cluster.id = founding.cluster;
    cluster.level = Level::FIRST;
    ledger.audit.found(founding.audit_span);
    ledger.admissions.found(ledger.vault.found(*founding.keys));
    step.record("found", &hex::encode(founding.cluster.0), Detail::Nothing);
    for (node, name) in founding.controllers {
        ledger.nodes.ensure(step, node);
        ledger.controllers.add_founder(node);
        ledger.nodes.edit(step, node).kind = NodeKind::Controller;
        ledger.nodes.rename(step, node, &name);
        set_tier(ledger, step, node, Tier::Pinned);
    }
}

pub(super) fn run(ledger: &mut Ledger, step: &mut Step, command: MemberCommand) -> Result<(), Error> {
    match command {
        MemberCommand::Add { node, membership, link, wrap } => {
            ledger.controllers.may_add(&ledger.nodes, node)?;
            ledger.nodes.check_level(node, ledger.cluster.level)?;
            if wrap.generation != ledger.vault.newest {
                return Err(rotated());
            }
            ledger.controllers.add(node, membership, link)?;
            ledger.vault.add_controller(node, wrap);
            let row = ledger.nodes.edit(step, node);
            row.kind = NodeKind::Controller;
            row.to_be_controller = None;
            step.record("controller", &node.to_string(), Detail::Joining);
        }
        MemberCommand::Promoted(node) => {
            if ledger.controllers.changing == Some(MemberChange::Joining(node)) {
                ledger.controllers.set_changing(None);
                step.record("controller", &node.to_string(), Detail::Voting);
            }
        }
        MemberCommand::Remove(node) => {
            ledger.controllers.may_remove(&ledger.nodes, node)?;
            ledger.controllers.set_changing(Some(MemberChange::Leaving(node)));
            step.record("controller", &node.to_string(), Detail::Leaving);
        }
        MemberCommand::Amend { membership, link } => {
            let mut gone = ledger.controllers.membership.members.clone();
            ledger.controllers.amend(membership, link)?;
            gone.retain(|node, _| !ledger.controllers.membership.members.contains_key(node));
            for (node, member) in gone {
                ledger.controllers.set_changing(None);
                make_host(ledger, step, node, member);
            }
        }
    }
    Ok(())
}

/// It keeps its tier until the next sync.
pub(crate) fn make_host(ledger: &mut Ledger, step: &mut Step, node: NodeId, member: Member) {
    let row = ledger.nodes.edit(step, node);
    row.kind = NodeKind::Host;
    // A founder was never dialled, and from now on it has to be.
    row.addr = row.addr.take().or(member.addr);
    ledger.trust.forget_file(node);
    ledger.vault.remove_controller(node);
    step.record("controller", &node.to_string(), Detail::Removed);
}
