//! A volume's steps, by hand or by a cutover, with those of its writer.

use super::state::Ledger;
use crate::base::{Error, Name, NodeId};
use crate::cluster::{Detail, Doubt, Step};
use crate::features::cutovers::CutoverCommand;
use crate::features::volumes::{Stage, VolumeCommand, VolumeView};
use crate::model::{Cause, Tier};

pub(super) fn run_volume(ledger: &mut Ledger, step: &mut Step, command: VolumeCommand) -> Result<(), Error> {
    let view = ledger.volume_view();
    match command {
        VolumeCommand::Create { name, node, path } => {
            view.may_create_volume(&name, node, path.as_deref())?;
            ledger.volumes.create(step, &ledger.nodes, &name, node, path);
        }
        VolumeCommand::Move { names, to } => {
            names.iter().try_for_each(|name| view.may_move(name, to, names.len()))?;
            for name in &names {
                begin_move(ledger, step, name, to);
            }
        }
        VolumeCommand::Delete(name) => {
            view.may_delete(&name)?;
            ledger.volumes.delete(step, &ledger.nodes, &name)?;
        }
        VolumeCommand::Reclaim { name, node } => {
            view.may_reclaim(&name, node)?;
            ledger.volumes.reclaim(step, &ledger.nodes, &name, node);
        }
        VolumeCommand::Done { name, node, fence } => {
            ledger.volumes.on_done(step, &ledger.nodes, &name, node, fence)
        }
        VolumeCommand::Grant { name, .. } if view.writer_of(&name).is_some() => {}
        VolumeCommand::Grant { name, fence, grant } => {
            ledger.volumes.grant(step, &ledger.nodes, &name, fence, grant)
        }
        VolumeCommand::Consume { name, receipt } => {
            ledger.volumes.consume(step, &ledger.nodes, &name, &receipt)?
        }
    }
    Ok(())
}

pub(super) fn run_cutover(
    ledger: &mut Ledger,
    step: &mut Step,
    name: &Name,
    command: CutoverCommand,
) -> Result<(), Error> {
    let Ledger { cluster, nodes, workloads, instances, secrets, volumes, cutovers, .. } = ledger;
    let view = VolumeView { cluster, nodes, workloads, instances, secrets, volumes };
    match command {
        CutoverCommand::Edit { mutation, digest, revision, edits } => {
            cutovers.edit(step, view, name, (mutation, digest), revision, edits)?
        }
        CutoverCommand::Start { revision } => {
            if let Some(directories) = cutovers.may_start(view, name, revision)? {
                for (volume, node, path) in directories {
                    volumes.create(step, nodes, &volume, node, Some(path));
                }
                cutovers.start(step, name);
            }
        }
        CutoverCommand::Advance { from, challenge, evidence } => {
            for (volume, to) in cutovers.advance(step, view, name, from, challenge, &evidence) {
                if ledger.volume_view().may_move(&volume, to, 1).is_ok() {
                    begin_move(ledger, step, &volume, to);
                }
            }
        }
        CutoverCommand::Delete => {
            for volume in cutovers.delete(step, view, name)? {
                volumes.forget(step, nodes, &volume);
            }
        }
    }
    Ok(())
}

fn begin_move(ledger: &mut Ledger, step: &mut Step, name: &Name, to: NodeId) {
    let row = &ledger.volumes[name];
    if row.destination() != to
        && row.home != to
        && let Some((writer, _)) = ledger.volume_view().writer_of(name)
    {
        ledger.instances.retract(step, writer, Cause::Handoff);
    }
    ledger.volumes.begin_move(step, &ledger.nodes, name, to);
}

/// If the host has lost its tier, or is retiring, nothing more is sent to it.
pub(crate) fn call_off_moves_to(ledger: &mut Ledger, step: &mut Step, node: NodeId) {
    let coming = ledger.volumes.on(node).filter(|(_, row)| {
        row.target() == Some(node)
            && (ledger.nodes[&node].tier < Tier::Paired || ledger.nodes[&node].retirement.is_some())
    });
    for (name, home) in coming.map(|(name, row)| (name.clone(), row.home)).collect::<Vec<_>>() {
        begin_move(ledger, step, &name, home);
    }
}

/// The host's key is revoked, so it will do nothing more.
pub(crate) fn abandon_volumes(ledger: &mut Ledger, step: &mut Step, node: NodeId) {
    for name in ledger.volumes.on(node).map(|(name, _)| name.clone()).collect::<Vec<_>>() {
        let row = &ledger.volumes[&name];
        if row.home == node && row.stage != Stage::Deleting {
            ledger.retirements.note_quarantine(node, &name);
        }
        match row.stage {
            Stage::Creating | Stage::Ready | Stage::Moving { .. } if row.home == node => {
                let doubt = Doubt::HostGone(ledger.nodes.name_of(node));
                quarantine(ledger, step, &name, doubt);
            }
            _ => ledger.volumes.write_off_copy(step, &ledger.nodes, &name, node),
        }
    }
}

fn quarantine(ledger: &mut Ledger, step: &mut Step, name: &Name, doubt: Doubt) {
    if let Some((writer, _)) = ledger.volume_view().writer_of(name) {
        ledger.instances.retract_for(step, writer, Cause::Handoff, Detail::WriterQuarantined(writer));
    }
    ledger.volumes.quarantine(step, &ledger.nodes, name, doubt);
}

/// The ledger may be out of date. A handoff may have finished since, so that to go on with it, or to delete
/// what was left over, could destroy the only good copy.
pub(crate) fn doubt_volumes(ledger: &mut Ledger, step: &mut Step) {
    for (name, row) in ledger.volumes.clone() {
        match row.stage {
            // The host would still have the directory, and no memory of having given it up.
            Stage::Ready if row.path().is_some() => {
                quarantine(ledger, step, &name, Doubt::AdoptedBeforeRecovery)
            }
            Stage::Ready | Stage::Quarantined(_) => ledger.volumes.recheck(step, &ledger.nodes, &name),
            _ => quarantine(ledger, step, &name, Doubt::ChangingAtRecovery),
        }
    }
}
