//! The replicated log: its leader, its voters, and what a call may rely on.

use moorline_kernel::api::Principal;
use moorline_raft::{Change, DiskRequest};

use super::*;
use crate::ports::log::disk::LogDisk;

#[test]
fn a_leader_is_confirmed_only_by_a_majority_that_has_answered() {
    let mut world = World::new(&Setup::new(1).controllers(3).hosts(0), false);
    world.boot_all();
    world.wait(10);
    world.say("apply name=db replicas=1 lease_s=5");
    assert_eq!(world.violation(), None);
    let until = world.now() + Duration::from_secs(5);
    while world.step(until) {
        world.log.forget_messages();
    }
    let found = world.violation().expect("nothing fired");
    assert!(found.invariant == "deposed-leaders-know-it" && found.message.contains("no majority"), "{found}");
}

#[test]
fn reads_are_linearizable() {
    fires("reads-are-linearizable", "had been replaced", |world| {
        world.say("timing move_after_s=9 lease_s=15");
        let call = world.request_of(C0, moorline_kernel::api::Request::Timing);
        let reply = Ok(Reply::Timing(moorline_kernel::model::Timing::DEFAULT));
        world.perform(C0, Effect::Reply { id: call, reply });
    });
}

#[test]
fn calls_take_effect_once() {
    // A second try under another number gets past the ledger's receipts.
    fires("calls-take-effect-once", "2 times", |world| {
        for _ in 0..2 {
            let request = Box::new(world.operation(&"start name=web".parse().unwrap()).unwrap());
            world.operator.expect(CallId(99), Pending { node: C0, writes: true });
            world.deliver(
                C0,
                Input::Call { id: CallId(99), principal: Principal::administrator("call 99"), request },
            );
            world.wait(1);
        }
    });
}

#[test]
fn voters_are_the_operators() {
    fires("voters-are-the-operators", "without being a member", |world| {
        // As if the founder had not been a voter before.
        world.check(|checkers, scene, findings| checkers.check_members(scene, findings, &Default::default()));
    });
}

#[test]
fn removals_keep_a_quorum() {
    fires("removals-keep-a-quorum", "1 of the other 1", |world| {
        world.say("crash node=c0 aim=now");
        world.wait(20);
        world.check(|checkers, scene, findings| {
            let model = &checkers.model;
            model.members.check_removal(
                scene,
                (&model.calm, &model.damage),
                findings,
                scene.machines[H0].id(),
                scene.now,
            )
        });
    });
}

#[test]
fn a_command_that_is_committed_again_and_again_is_a_storm() {
    fires("no-storm", "21 times in a second", |world| {
        for log_len in 100..121 {
            let bytes = world.next_entry(Command::Instance(InstanceCommand::Stay(Fence::new(1))));
            world.check(|checkers, scene, findings| {
                checkers.check_entry(&Scene { log_len, ..*scene }, findings, &bytes, scene.now)
            });
        }
    });
}

#[test]
fn a_vote_that_is_on_no_disk_and_a_conflict_that_is_left_there_are_caught() {
    fires("votes-are-durable", "term 9", |world| world.log.check_votes(&mut world.cx, C0, 9));
    fires("conflicts-are-cut-off", "entry 1 was replaced", |world| {
        let host = world.machines[C0].host();
        let mut disk = LogDisk::new(0);
        for index in [1, 2, 1] {
            let write = DiskRequest::Write(vec![Change::Append(index, vec![0].into())]);
            disk.submit(&mut world.cx, host, DiskFault::None, write);
            disk.finish(&mut world.cx, host, DiskFault::None);
        }
    });
}
