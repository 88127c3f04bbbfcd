//! A volume's steps, by hand or by a cutover, with those of its writer.

use super::state::Ledger;
use crate::api::Reply;
use crate::base::{Error, ErrorCode, Name, NodeId};
use crate::cluster::{Detail, Doubt, Step};
use crate::features::cutovers::CutoverCommand;
use crate::features::volumes::{MoveStep, SnapshotCommand, Stage, VolumeCommand, VolumeView};
use crate::model::{Cause, Fence, Tier};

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
            ledger.volumes.find(&name)?;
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
            ledger.volumes.advance(step, &ledger.nodes, &name, MoveStep::Grant { fence, grant });
        }
        VolumeCommand::Consume { name, receipt } => {
            ledger.volumes.find(&name)?;
            if !ledger.volumes.advance(step, &ledger.nodes, &name, MoveStep::Consume(receipt)) {
                return Err(ErrorCode::Conflict
                    .with(format!("the receipt for `{name}` is not for the grant that stands")));
            }
        }
        VolumeCommand::Route { name, fence, addrs } => {
            ledger.volumes.advance(step, &ledger.nodes, &name, MoveStep::Route { fence, addrs });
        }
        VolumeCommand::Freeze(volumes) => {
            let is_mirroring = |(name, fence): &(Name, u64)| {
                ledger
                    .volumes
                    .at(name, *fence)
                    .is_some_and(|row| matches!(row.stage, Stage::Mirroring { .. }))
            };
            if volumes.iter().all(is_mirroring) {
                for (name, _) in &volumes {
                    stop_writer(ledger, step, name);
                    ledger.volumes.advance(step, &ledger.nodes, name, MoveStep::Freeze);
                }
            }
        }
        VolumeCommand::Refuse { volumes, why } => {
            for (name, fence) in &volumes {
                refuse(ledger, step, name, *fence, &why);
            }
        }
        VolumeCommand::Thaw(volumes) => {
            for (name, fence) in &volumes {
                ledger.volumes.advance(step, &ledger.nodes, name, MoveStep::Thaw { fence: *fence });
            }
        }
        VolumeCommand::Remove { name, copy, now } => {
            if copy.is_none() && ledger.volumes.contains_key(&name) {
                view.may_delete(&name)?;
            }
            ledger.volumes.remove(step, &ledger.nodes, &name, copy, now)?;
        }
        VolumeCommand::TakeOn { name, node, copy } => {
            view.may_take_on(&name, node, copy)?;
            ledger.volumes.take_on(step, &ledger.nodes, &name, node, copy);
        }
        VolumeCommand::Import { name, node } => {
            view.may_import(&name, node)?;
            ledger.volumes.import(step, &ledger.nodes, &name, node);
        }
        VolumeCommand::Restore { snapshot, to } => {
            view.may_restore(&snapshot, to)?;
            let writer = stop_writer(ledger, step, &snapshot.name);
            ledger.volumes.restore(step, &ledger.nodes, snapshot, to, writer);
        }
        VolumeCommand::Stock { node, .. }
            if !ledger.nodes.contains_key(&node) || ledger.nodes.is_revoked(node) => {}
        VolumeCommand::Stock { node, found, gone } => {
            for (name, doubt) in ledger.volumes.take_stock(step, &ledger.nodes, node, found, gone) {
                let row = &ledger.volumes[&name];
                if row.stage == Stage::Ready && (row.unchecked || ledger.cluster.recovering.is_some()) {
                    quarantine(ledger, step, &name, doubt);
                }
            }
        }
    }
    Ok(())
}

pub(super) fn run_snapshot(
    ledger: &mut Ledger,
    step: &mut Step,
    command: SnapshotCommand,
) -> Result<Reply, Error> {
    if let SnapshotCommand::Take { name, on, for_export } = &command {
        ledger.volume_view().may_snapshot(name, *on, *for_export)?;
    }
    Ok(ledger.volumes.run_snapshot(step, &ledger.nodes, command)?.map_or(Reply::Done, Reply::Taking))
}

fn stop_writer(ledger: &mut Ledger, step: &mut Step, name: &Name) -> Option<Fence> {
    let (writer, _) = ledger.volume_view().writer_of(name)?;
    ledger.instances.retract(step, writer, Cause::Handoff);
    Some(writer)
}

/// A volume whose files did not arrive stays, in quarantine, if a workload would otherwise make an empty one.
fn refuse(ledger: &mut Ledger, step: &mut Step, name: &Name, fence: u64, why: &str) {
    match ledger.volumes.at(name, fence).map(|row| &row.stage) {
        Some(Stage::Mirroring { .. } | Stage::Moving { .. }) => {
            ledger.volumes.advance(step, &ledger.nodes, name, MoveStep::Refuse(why.into()));
        }
        Some(Stage::Importing) if ledger.volume_view().may_delete(name).is_ok() => {
            ledger.volumes.give_up(step, &ledger.nodes, name)
        }
        Some(Stage::Restoring { .. } | Stage::Importing) => {
            quarantine(ledger, step, name, Doubt::Unfinished(why.into()))
        }
        _ => {}
    }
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

/// Release 1 stopped the writer before it copied anything.
fn begin_move(ledger: &mut Ledger, step: &mut Step, name: &Name, to: NodeId) {
    let row = &ledger.volumes[name];
    let frozen = step.of_release_1;
    if frozen && row.destination() != to && row.home != to {
        stop_writer(ledger, step, name);
    }
    ledger.volumes.advance(step, &ledger.nodes, name, MoveStep::Begin { to, frozen });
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
            Stage::Restoring { from, .. } if from == node && row.home != node => {
                let doubt = Doubt::Unfinished(format!(
                    "{}, which has the snapshot, is gone",
                    ledger.nodes.name_of(node)
                ));
                quarantine(ledger, step, &name, doubt);
            }
            Stage::Quarantined(_) | Stage::Deleting => {
                ledger.volumes.write_off_copy(step, &ledger.nodes, &name, node)
            }
            _ if row.home == node => {
                let doubt = Doubt::HostGone(ledger.nodes.name_of(node));
                quarantine(ledger, step, &name, doubt);
            }
            _ => ledger.volumes.write_off_copy(step, &ledger.nodes, &name, node),
        }
    }
    ledger.volumes.forget_host(step, node);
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
    ledger.volumes.doubt_removals(step);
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
