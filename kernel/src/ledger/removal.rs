//! A host's word ceases to count: it is retired, its key is revoked, or its key turns up at another site.

use super::execution::end_instance;
use super::state::Ledger;
use super::tiers::set_tier;
use super::volumes::{abandon_volumes, call_off_moves_to};
use crate::api::RetirementState;
use crate::base::{Error, ErrorCode, Name, NodeId, Site};
use crate::cluster::{Change, Detail, NodeKind, NodeRow, Step};
use crate::features::retirement::RetireCommand;
use crate::features::volumes::VolumeView;
use crate::model::{Cause, Hold, Outcome, Tier};

pub(super) fn run_retire(ledger: &mut Ledger, step: &mut Step, command: RetireCommand) -> Result<(), Error> {
    match command {
        RetireCommand::Begin { node, lost, if_generation, deadline } => {
            let Ledger { cluster, nodes, workloads, instances, secrets, volumes, retirements, .. } = ledger;
            retirements.may_retire(nodes, node, lost, if_generation)?;
            retirements.begin(
                step,
                VolumeView { cluster, nodes, workloads, instances, secrets, volumes },
                node,
                lost,
            );
            nodes.edit(step, node).retirement = Some(RetirementState::Retiring);
            if lost {
                return revoke(ledger, step, node);
            }
            nodes.edit(step, node).hold = Some(Hold::Draining { deadline });
            call_off_moves_to(ledger, step, node);
            step.changes.push(Change::Volumes(node));
        }
        RetireCommand::Release { node, receipt } => {
            if ledger.retirements.may_release(ledger.volume_view(), &ledger.reservations, node, &receipt) {
                ledger.retirements.release(node, receipt);
                revoke(ledger, step, node)?;
            }
        }
        RetireCommand::Finish(node) => {
            if ledger.retirements.retiring().contains(&node)
                && ledger.nodes.is_revoked(node)
                && ledger.reservations.of(node).instances == 0
            {
                ledger.nodes.edit(step, node).retirement = Some(RetirementState::Retired);
                ledger.retirements.finish(step, node);
            }
        }
        RetireCommand::Forget(node) => {
            if ledger.retirements.forget(step, &ledger.nodes, node)? {
                ledger.secrets.forget_exposures(node);
            }
        }
    }
    Ok(())
}

/// The row stays, under a name that nobody wants, so that nothing can make the key known afresh.
pub(super) fn revoke(ledger: &mut Ledger, step: &mut Step, node: NodeId) -> Result<(), Error> {
    let name = ledger.nodes.name_of(node);
    match ledger.nodes.get(&node) {
        Some(row) if row.revoked => return Ok(()),
        Some(row) if row.kind == NodeKind::Controller => {
            return Err(ErrorCode::Conflict
                .with(format!("{name} is a controller; run `moorline controllers remove {name}` first")));
        }
        Some(row) if row.kind != NodeKind::Host => {
            return Err(ErrorCode::Conflict
                .with(format!("{name} is a Seed, whose key is its controller's; demote it instead")));
        }
        _ => ledger.nodes.check_room_for(node)?,
    }
    // The keys of a former controller's Seeds follow from its own.
    let owned = |(_, row): &(&NodeId, &NodeRow)| {
        !row.revoked && matches!(row.kind, NodeKind::Seed { owner, .. } if owner == node)
    };
    for key in ledger.nodes.iter().filter(owned).map(|(id, _)| *id).chain([node]).collect::<Vec<_>>() {
        shut_out(ledger, step, key);
    }
    Ok(())
}

fn shut_out(ledger: &mut Ledger, step: &mut Step, node: NodeId) {
    let name = ledger.nodes.name_of(node);
    ledger.retirements.note_revocation(step, &ledger.instances, node);
    set_tier(ledger, step, node, Tier::Discovered);
    let row = ledger.nodes.edit(step, node);
    row.revoked = true;
    row.invited = false;
    row.hold = None;
    row.unsurveyed = false;
    ledger.nodes.rename(step, node, &Name::lossy(&format!("revoked.{name}")));
    step.record("revoke", &node.to_string(), Detail::KeyOf(name.clone()));

    // Its word no longer counts. Exclusive work has to wait for its lease; the rest can be written off.
    for (fence, exclusive) in ledger.instances.unended_on(node) {
        ledger.instances.retract(step, fence, Cause::Revoked);
        if !exclusive {
            end_instance(ledger, step, fence, Outcome::Stopped);
        }
    }

    abandon_volumes(ledger, step, node);
    // A successor that came first had to take a suffix.
    let heir = ledger.nodes.iter().find(|(_, row)| {
        row.tier > Tier::Discovered && row.facts.as_ref().is_some_and(|facts| facts.name == name)
    });
    if let Some((&heir, _)) = heir {
        ledger.nodes.rename(step, heir, &name);
    }
}

/// The machine has rebooted, or this is a copy of it. In the second case the original may be running
/// its exclusive instances still, whatever the copy says, so only their leases can end them.
pub(super) fn arrive(
    ledger: &mut Ledger,
    step: &mut Step,
    node: NodeId,
    site: Site,
    vouched: bool,
) -> Result<(), Error> {
    ledger.nodes.known(node)?;
    if ledger.nodes.edit(step, node).site.replace(site).is_none_or(|old| old == site) || vouched {
        return Ok(());
    }

    for (fence, _) in ledger.instances.unended_on(node).into_iter().filter(|(_, exclusive)| *exclusive) {
        ledger.instances.displace(step, fence);
    }
    Ok(())
}
