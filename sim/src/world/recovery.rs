//! What an operator does to a stopped controller: a backup, a restore, and a recovery with or without a look first.

use std::time::Duration;

use moorline_kernel::api::{Reply, Request, VolumeRequest};
use moorline_kernel::backup::{Lookout, Recovery};
use moorline_kernel::base::Error;
use moorline_kernel::ledger::Ledger;

use moorline_kernel::protocol::Protocol;

use crate::base::Node;
use crate::base::coverage::Sign;
use crate::features::recovery::Backup;
use crate::features::recovery::check::{check_doubts, check_lookout, unlisted_copy};
use crate::machine::Process;
use crate::world::World;

/// How long hosts have, after a restore, to have all that they hold listed.
const LISTING: Duration = Duration::from_secs(120);

/// The node's own ledger, if it is a controller that could recover the cluster.
fn survivor(world: &World, node: Node) -> Option<Ledger> {
    let machine = &world.machines[node];
    let votes =
        world.checkers.model.members.contains(machine.id()) && world.log.voters().any(|voter| voter == node);
    let is_member = |ledger: &Ledger| ledger.controllers.membership.members.contains_key(&machine.id());
    Ledger::load(machine.disk.records())
        .ok()
        .filter(|ledger| votes && is_member(ledger) && !world.checkers.is_restored())
}

fn stop_controllers(world: &mut World) {
    for node in 0..world.machines.len() {
        if world.checkers.model.members.ever_contained(world.machines[node].id())
            && world.machines[node].is_up()
        {
            world.end_process(node, false);
        }
    }
}

/// Makes the node, which is stopped, the only controller.
fn begin_epoch(world: &mut World, node: Node, ledger: Ledger, tail: &[(u64, Vec<u8>)]) {
    world.check(|checkers, scene, _| checkers.recoveries.note_recovery(scene, &checkers.model, node));
    if ledger.volumes.values().any(|row| row.target().is_some()) {
        world.cx.hit(Sign::RecoveredInAMove);
    }
    let machine = &mut world.machines[node];
    let recovery = Recovery {
        identity: machine.identity(),
        level: machine.facts().level(),
        epoch: Some(world.log.epoch() + 1),
        random: world.cx.dice.range(1..=u64::MAX - 1),
        time_ms: 0,
        blobs: machine.blob_store.blobs(),
    };
    let (batch, recovered) = recovery.run(ledger, tail).expect("it is a member");
    machine.disk.sync(batch);
    let ledger = Ledger::load(machine.disk.records()).expect("it has just been written");
    check_doubts(&mut world.cx.findings, node, &ledger);
    world.checkers.recoveries.note_recovered(world.cx.now(), &ledger);
    world.log.begin_epoch(recovered.epoch, node, recovered.id);
    world.checkers.model.calm.trouble_network(world.cx.now());
}

/// Recovers the cluster from one controller's own copy.
///
/// Stops every controller first, as the operator is told to. The survivor is taken to have the whole log, so the
/// checkers can go on demanding that nothing is lost.
pub(super) fn recover(world: &mut World, node: Node) {
    let Some(ledger) = survivor(world, node) else { return };
    stop_controllers(world);
    let tail = world.log.after(ledger.cluster.version.index);
    begin_epoch(world, node, ledger, &tail);
    world.checkers.model.recover(world.machines[node].id());
    world.check(|checkers, scene, _| checkers.queue.recover(scene, &mut checkers.model, scene.log.epoch()));
    world.cx.hit(Sign::Recovery);
    world.boot(node);
}

/// Stops the node and has it look for the other controllers. It recovers the cluster unless it finds that alive.
pub(super) fn ask_to_recover(world: &mut World, node: Node) {
    // The lookout of a later release would speak that release's protocol.
    let Some(ledger) = survivor(world, node).filter(|_| world.machines[node].protocol() == Protocol::CURRENT)
    else {
        return world.boot(node);
    };
    world.end_process(node, false);
    let Some(verdict) = look_out(world, node, &ledger) else { return };
    world.check(|checkers, scene, findings| {
        check_lookout(scene, &checkers.model, findings, (node, &ledger), &verdict)
    });
    world.end_process(node, false);
    if verdict.is_ok() {
        recover(world, node);
    }
    world.boot(node);
}

/// Nothing, if the machine is stopped meanwhile.
fn look_out(world: &mut World, node: Node, ledger: &Ledger) -> Option<Result<(), Error>> {
    let machine = &mut world.machines[node];
    machine.start(Process::Command(Vec::new()));
    let mut lookout = Lookout::new(machine.clock().mono(world.cx.now()), machine.id(), ledger, None);
    while world.violation().is_none() {
        let clock = world.machines[node].clock();
        let now = clock.mono(world.now());
        for event in world.machines[node].take_net_events()? {
            lookout.handle(now, event);
        }
        if let Some(verdict) = lookout.flush(now) {
            return Some(verdict);
        }
        while let Some(command) = lookout.poll_command() {
            world.network.command(&mut world.cx, &world.machines, node, command);
        }
        let wake_at = world.now() + clock.until(world.now(), lookout.deadline());
        if !world.step(wake_at) {
            world.run_to(wake_at);
        }
    }
    None
}

/// Copies what the leader has on its disk.
pub(super) fn back_up(world: &mut World) {
    if let Some(node) = world.log.leader().filter(|node| survivor(world, *node).is_some()) {
        let machine = &world.machines[node];
        let records = machine.disk.records().clone();
        world.backup =
            Some(Backup { node, key: machine.id(), records, blobs: machine.blob_store.blobs().clone() });
    }
}

/// Every controller stops, and the machine that the backup is of is replaced by an empty one that has only that.
pub(super) fn restore_backup(world: &mut World) {
    let Some(backup) = world.backup.take().filter(|backup| world.machines[backup.node].id() == backup.key)
    else {
        return;
    };
    let node = backup.node;
    let ledger = Ledger::load(&backup.records).expect("it was read when it was taken");
    // The operator would install the newest release.
    if ledger.cluster.level > world.machines[node].facts().level() {
        return;
    }
    stop_controllers(world);
    outwait_longer_leases(world, &ledger);
    world.end_process(node, true);
    world.checkers.model.damage.note_wipe(node);
    world.checkers.note_restore(&ledger);
    world.machines[node].replace_hardware(backup.blobs);
    begin_epoch(world, node, ledger, &[]);
    world.cx.hit(Sign::BackupRestored);
    world.boot(node);
}

/// As the manual tells an operator to, if a lease was lengthened after the backup was made.
fn outwait_longer_leases(world: &mut World, backup: &Ledger) {
    let asked = backup
        .workloads
        .values()
        .flat_map(|row| row.templates.values())
        .filter_map(|template| template.lease);
    let known = asked.fold(backup.cluster.timing.lease, Duration::max);
    let running = world.machines.iter().flat_map(|machine| machine.runtime.instances().values());
    if let Some(longest) =
        running.filter_map(|instance| instance.assignment.lease).max().filter(|lease| *lease > known)
    {
        world.run_to(world.now() + longest);
        stop_controllers(world);
    }
}

/// In a restored cluster that has been mended, the leader comes to list all that its hosts hold.
pub(super) fn check_listing(world: &mut World) {
    let deadline = world.now() + LISTING;
    while world.violation().is_none() {
        world.run_to(world.now() + Duration::from_secs(30));
        let replies = [
            Request::Nodes,
            Request::Volume(VolumeRequest::List { only: None }),
            Request::Volume(VolumeRequest::Removed),
        ]
        .map(|request| world.call(request));
        let unlisted = match replies {
            [Ok(Reply::Nodes(nodes)), Ok(Reply::Volumes(listed)), Ok(Reply::Volumes(removed))] => {
                unlisted_copy(&world.scene(), &world.checkers.model, &nodes, &[listed, removed].concat())
            }
            _ => Some("no leader answers".into()),
        };
        match unlisted {
            None => return,
            Some(why) if world.now() >= deadline => world.violate("copies-are-listed", None, why),
            Some(_) => {}
        }
    }
}
