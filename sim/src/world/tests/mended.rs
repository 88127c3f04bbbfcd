//! What has been asked for, and is never done.

use moorline::CutoverState;
use moorline_kernel::ledger::{CutoverCommand, SnapshotCommand};

use super::data::with_volume;
use super::*;
use crate::features::upgrades::check::unsettled_level;
use crate::features::volumes::cutovers::{Cutovers, unsettled_cutovers};
use crate::features::volumes::mended::Mended;
use crate::machine::Leaving;

#[track_caller]
fn unsettles(message: &str, sabotage: impl FnOnce(&mut World)) {
    let mut world = calm();
    assert_eq!(world.unsettled(&[]).err(), None);
    sabotage(&mut world);
    let found = world.unsettled(&[]).expect_err("it has settled");
    assert!(found.contains(message), "{found}");
}

/// Both hosts suit `store`, whose volume is on h1.
fn with_a_movable_volume(world: &mut World) {
    with_volume(world);
    world.say("label node=h0 key=zone value=b");
    world.say("unload name=web");
}

/// Whether that is said at some moment after the action, and not in the end.
fn is_said_for_a_while(world: &mut World, action: &str, judge: impl Fn(&Mended) -> bool) -> bool {
    let is_said = |world: &World| {
        let core = Vec::from_iter(&world.machines[..X0]);
        judge(&Mended {
            model: &world.checkers.model,
            ledger: world.scene().leader_ledger().unwrap(),
            core: &core,
        })
    };
    world.act(&action.parse().unwrap());
    let end = world.now() + Duration::from_secs(20);
    let mut was_said = false;
    while world.step(end) {
        was_said |= is_said(world);
    }
    was_said && !is_said(world)
}

fn stored_ledger(world: &World) -> Ledger {
    Ledger::load(world.machines[C0].disk.records()).unwrap()
}

#[test]
fn a_restart_that_replaces_nothing_is_caught() {
    for replica in [None, Some(0)] {
        unsettles("web/0 is outdated", |world| {
            world
                .forge(Command::Workload(WorkloadCommand::Restart { workload: Name::lossy("web"), replica }));
        });
    }
}

#[test]
fn an_update_that_fails_is_unsettled_until_it_is_rolled_back() {
    let mut world = calm();
    world.wait(15);
    world.say("apply name=web version=2 replicas=1 zone=a checked=true behaviour=hang");
    assert!(world.unsettled(&[]).unwrap_err().contains("is not rolled back"));
    world.wait(60);
    assert_eq!(world.unsettled(&[]).err(), None);
}

#[test]
fn a_schedule_that_takes_no_snapshot_is_caught() {
    unsettles("is overdue", |world| {
        with_a_movable_volume(world);
        let every = Some(Duration::from_secs(10));
        world.forge(Command::Snapshot(SnapshotCommand::Schedule {
            name: Name::lossy("data"),
            every,
            keep: 1,
        }));
    });
}

#[test]
fn an_evacuation_is_unsettled_until_the_volume_has_left() {
    let mut world = calm();
    with_a_movable_volume(&mut world);
    assert!(is_said_for_a_while(&mut world, "evacuate node=h1", |mended| {
        mended.unsettled_volumes().is_err_and(|why| why.contains("has not been evacuated"))
    }));
}

#[test]
fn a_cutover_is_held_to_its_destination() {
    let mut world = calm();
    with_a_movable_volume(&mut world);
    world.say("plan-cutover name=plan volume=data workload= node=h0");
    assert!(is_said_for_a_while(&mut world, "start-cutover name=plan", |mended| unsettled_cutovers(mended)
        .is_err()));

    // It is said to end with the next entry, when the volume has gone back.
    world.say("move-volume name=data node=h1");
    let mut cutovers = Cutovers::default();
    let cluster = world.checkers.admission.cluster();
    let done = CutoverCommand::Advance { from: CutoverState::Draining, challenge: 0, evidence: Vec::new() };
    world.check(|_, scene, findings| {
        cutovers.check_command(scene, findings, cluster, (Name::lossy("plan"), done))
    });
    world.act(&"label node=h1 key=rack value=a".parse().unwrap());
    let end = world.now() + Duration::from_secs(1);
    let mut found = None;
    while found.is_none() && world.step(end) {
        found = cutovers.left_behind(&world.checkers.model, world.scene().leader_ledger().unwrap());
    }
    assert!(found.unwrap().contains("`data` is not at its destination"));
}

#[test]
fn a_level_that_does_not_rise_is_caught() {
    let mut world = calm();
    let before = stored_ledger(&world);
    world.say("upgrade node=c0");
    let verdict = |ledger| unsettled_level(&world.checkers.model.members, ledger, &[&world.machines[C0]]);
    assert!(verdict(&before).is_err());
    assert_eq!(verdict(world.scene().leader_ledger().unwrap()), Ok(()));
}

#[test]
fn hand_overs_end() {
    fires("hand-overs-end", "has not stopped", |world| {
        world.machines[H1].set_leaving(Some(Leaving::StayDown));
        world.wait(5);
    });
}

#[test]
fn recoveries_outwait_leases() {
    fires("recoveries-outwait-leases", "may run", |world| {
        let ledger = stored_ledger(world);
        let now = world.now();
        world.checkers.recoveries.note_recovered(now, &ledger);
        world.say("apply name=db replicas=1 lease_s=5");
    });
}

#[test]
fn routes_lead_to_the_ready() {
    fires("routes-lead-to-the-ready", "never been ready", |world| {
        world.say("apply name=db replicas=1 zone=b serves=true checked=true");
        let instance = world.machines[H1].runtime.instances_mut().values_mut().next().unwrap();
        Arc::make_mut(&mut instance.assignment.template).env.insert("SIM".into(), "hang".into());
        world.say("apply name=agent replicas=1 zone=a calls=db");
    });
}
