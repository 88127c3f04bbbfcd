//! The same, for secrets, volumes, recoveries and retirement.

use moorline_kernel::ledger::{CutoverCommand, RetireCommand};
use moorline_kernel::model::{Evidence, Part, Parting, VolumeAssignment, VolumeId};

use super::*;
use crate::features::recovery::check::check_lookout;
use crate::features::secrets::check::secret_value;

fn with_secret(world: &mut World) {
    world.say("set-secret name=token workload= list=[] quoted=false roll=false");
}

/// `store` has written to `data` on h1. Returns that host's volume assignment.
pub(super) fn with_volume(world: &mut World) -> VolumeAssignment {
    world.say("apply name=store replicas=1 zone=b volume=data");
    let volumes = &world.machines[H1].volumes;
    let id = *volumes.copies().keys().next().unwrap();
    volumes.assignment(id).unwrap().clone()
}

#[test]
fn a_secret_that_is_plain_or_undue_or_unreadable_is_caught() {
    let value = secret_value(&"token".parse().unwrap(), "call 4");
    fires("secrets-go-to-the-entitled", "plain", |world| {
        with_secret(world);
        world.perform(C0, Effect::Log(LogCommand::Propose(value.clone())));
    });
    fires("secrets-go-to-the-entitled", "never entitled", |world| {
        with_secret(world);
        let secrets = [("SECRET".into(), value.clone().into())].into();
        world.check(|checkers, scene, findings| {
            checkers.secrets.check_secrets(scene, &checkers.model, findings, H0, Fence::new(1), &secrets)
        });
    });

    let mut world = calm();
    let before = Ledger::load(world.machines[C0].disk.records()).unwrap();
    with_secret(&mut world);
    assert_eq!(
        world.checkers.secrets.unreadable_secret(
            &world.scene(),
            C0,
            &Ledger::load(world.machines[C0].disk.records()).unwrap()
        ),
        None
    );
    assert!(world.checkers.secrets.unreadable_secret(&world.scene(), C0, &before).is_some());
}

#[test]
fn a_second_writer_or_writable_copy_is_caught() {
    fires("one-writer-per-volume", "writable here and on h1", |world| {
        let assignment = with_volume(world);
        world.command(H0, RuntimeCommand::Volume(assignment));
    });
    fires("one-writer-per-volume", "under its writer", |world| {
        let assignment = VolumeAssignment { part: Part::Lend(world.machines[H0].id()), ..with_volume(world) };
        world.command(H1, RuntimeCommand::Volume(assignment));
    });
    fires("one-writer-per-volume", "which another on h1 has", |world| {
        let assignment = with_volume(world);
        let first = world.machines[H0].runtime.instances_mut().get_mut(&Fence::new(1)).unwrap();
        Arc::make_mut(&mut first.assignment.template).volumes.insert(assignment.name.clone());
        world.check(|checkers, scene, findings| {
            checkers.volumes.check_writer(scene, &checkers.model, findings, H0, Fence::new(1), &[assignment])
        });
    });
}

#[test]
fn a_volume_that_is_rolled_back_or_destroyed_is_caught() {
    fires("volumes-keep-their-data", "Some(0) of its 1 writes", |world| {
        let assignment = with_volume(world);
        world.machines[H1].volumes.roll_back(assignment.id);
        world.say("kill node=h1");
    });
    fires("volumes-keep-their-data", "the last copy", |world| {
        let assignment = VolumeAssignment { part: Part::Delete, ..with_volume(world) };
        world.say("stop name=store");
        world.command(H1, RuntimeCommand::Volume(assignment));
    });
}

#[test]
fn an_early_retirement_and_old_evidence_are_caught() {
    fires("retired-never-returns", "still runs something", |world| {
        let host = &world.machines[H0];
        let cluster = world.checkers.admission.cluster();
        let receipt = host.identity().sign(cluster, &Parting { removed: Vec::new() });
        world.forge(Command::Retire(RetireCommand::Release { node: host.id(), receipt }));
    });
    fires("retired-never-returns", "lease", |world| {
        world.say("apply name=db replicas=1 zone=b lease_s=15");
        world.forge(Command::Retire(RetireCommand::Finish(world.machines[H1].id())));
    });
    fires("cutovers-rest-on-evidence", "another challenge", |world| {
        let host = &world.machines[H0];
        let cluster = world.checkers.admission.cluster();
        let said = Evidence { challenge: 1, writable: Vec::new(), ready: Vec::new() };
        let from = moorline::CutoverState::Prepared;
        let evidence = vec![(host.id(), host.identity().sign(cluster, &said))];
        world.forge(Command::Cutover(
            Name::lossy("plan"),
            CutoverCommand::Advance { from, challenge: 2, evidence },
        ));
    });
}

#[test]
fn an_empty_volume_beside_the_real_one_is_caught() {
    fires("no-empty-volume", "h1 has its data", |world| {
        let assignment = VolumeAssignment { id: VolumeId(7), part: Part::Create, ..with_volume(world) };
        world.command(H0, RuntimeCommand::Volume(assignment));
    });
}

#[test]
fn a_torn_snapshot_and_one_that_is_deleted_early_are_caught() {
    fires("snapshots-are-of-one-moment", "captured", |world| {
        with_volume(world);
        world.say("label node=h0 key=zone value=b");
        world.act(&"snapshot name=data".parse().unwrap());
        let end = world.now() + Duration::from_secs(5);
        while world.step(end) {
            let runtime = &mut world.machines[H1].runtime;
            for fence in runtime.instances().keys().copied().collect::<Vec<_>>() {
                runtime.resume(fence);
            }
        }
    });
    fires("snapshots-are-kept", "0 newer", |world| {
        let assignment = with_volume(world);
        world.say("label node=h0 key=zone value=b");
        world.say("snapshot name=data");
        let id = world.machines[H0].volumes.holdings().snapshots.into_keys().next().unwrap();
        world.command(
            H0,
            RuntimeCommand::Volume(VolumeAssignment { id: id.slot(), part: Part::Discard(id), ..assignment }),
        );
    });
}

#[test]
fn a_copy_that_is_not_listed_after_a_restore_is_caught() {
    fires("copies-are-listed", "h0 has", |world| {
        let assignment = VolumeAssignment {
            id: VolumeId(7),
            name: Name::lossy("other"),
            part: Part::Create,
            ..with_volume(world)
        };
        world.say("backup");
        world.say("restore-backup");
        world.command(H0, RuntimeCommand::Volume(VolumeAssignment { fence: u64::MAX, ..assignment }));
        world.say("settle broken=[]");
    });
}

#[test]
fn a_recovery_beside_a_quorum_and_a_deleted_ledger_are_caught() {
    let trio = || {
        let mut world = World::new(&Setup::new(1).controllers(3), false);
        world.boot_all();
        world.wait(40);
        world
    };
    let mut world = trio();
    let ledger = Ledger::load(world.machines[C0].disk.records()).unwrap();
    world.check(|checkers, scene, findings| {
        check_lookout(scene, &checkers.model, findings, (C0, &ledger), &Ok(()))
    });
    assert_eq!(world.violation().unwrap().invariant, "no-recovery-beside-a-quorum");

    let mut world = trio();
    world.say("recover node=c0");
    world.perform(1, Effect::Log(LogCommand::Erase));
    assert_eq!(world.violation().unwrap().invariant, "ledgers-are-set-aside");
}

#[test]
fn a_stale_read_of_state_and_a_write_that_a_fence_should_have_refused_are_caught() {
    use moorline_kernel::model::{Found, Written};

    let answer = |action: &'static str, reply: Reply| {
        move |world: &mut World| {
            world.say("apply name=db replicas=1 lease_s=20");
            world.say("write-state name=db back=0");
            let checkers = &mut world.checkers;
            checkers.state.request(&checkers.model, CallId(99), &action.parse().unwrap()).unwrap();
            checkers.state.check_reply(&mut world.cx.findings, C0, CallId(99), &Ok(reply));
        }
    };
    let nothing = Reply::Found(vec![Found::Entries(vec![])]);
    fires("state-is-linearizable", "write 1 had been seen", answer("read-state name=db back=0", nothing));
    let applied = Reply::Written(vec![Written::Applied(Default::default())]);
    fires("state-is-fenced", "has taken effect", answer("write-state name=db back=0", applied));
}
