//! What a host does with its runs, how soon things happen, and what is shown of them.

use moorline_kernel::format::TableId;
use moorline_kernel::model::Exit;

use super::*;
use crate::check::views::{self, Truth};
use crate::features::placement::supervision::neglected;
use crate::machine::runtime::Stage;

fn restart_at_once(world: &mut World) {
    let (fence, instance) = world.machines[H0].runtime.instances().first_key_value().unwrap();
    let (fence, assignment) = (fence.get(), instance.assignment.clone());
    world.act(&"kill node=h0".parse().unwrap());
    world.launch(H0, assignment, fence);
}

#[test]
fn a_run_is_started_again_only_as_its_policy_says() {
    fires("restarts-back-off", "started again after", restart_at_once);
    fires("restarts-follow-the-policy", "started again, although", |world| {
        world.say("apply name=web replicas=1 cpu=3 zone=a restart=never");
        restart_at_once(world);
    });
}

#[test]
fn a_run_is_stopped_only_for_a_reason_and_with_its_grace() {
    let run = RunId { fence: Fence::new(1), restarts: 0 };
    let stop = |seconds| {
        move |world: &mut World| {
            world.command(H0, RuntimeCommand::Stop { run, grace: Duration::from_secs(seconds) })
        }
    };
    fires("stops-are-graceful", "before its grace", stop(1));
    fires("healthy-work-stays", "nothing called for that", stop(3));
}

#[test]
fn a_run_that_has_ended_is_not_left_so() {
    let mut world = calm();
    assert_eq!(neglected(world.now(), &world.machines[H0]), Ok(()));
    world.machines[H0].runtime.instances_mut().values_mut().next().unwrap().stage =
        Stage::Ended(Exit::Code(1));
    world.wait(30);
    assert!(neglected(world.now(), &world.machines[H0]).unwrap_err().contains("has been over"));
}

#[test]
fn jobs_time_out() {
    fires("jobs-time-out", "ran for", |world| {
        world.say("submit count=1 ms=12000");
        let all = world.machines.iter_mut().flat_map(|machine| machine.runtime.instances_mut().values_mut());
        for attempt in all.filter_map(|instance| instance.assignment.attempt.as_mut()) {
            Arc::make_mut(attempt).timeout = Some(Duration::from_secs(1));
        }
        world.wait(10);
    });
}

#[test]
fn calm_clusters_are_prompt() {
    fires("calm-clusters-are-prompt", "Answer", |world| {
        world.expect_a_scenario();
        world.act(&"scale name=web replicas=2".parse().unwrap());
        world.set_disk_fault(C0, DiskFault::Crawling);
    });
}

#[test]
fn ledgers_are_their_rows() {
    fires("ledgers-are-their-rows", "its store", |world| {
        let mut records = world.machines[C0].disk.records().clone();
        records.remove(&TableId::Workloads.key(&Name::lossy("web"))).unwrap();
        world.machines[C0].disk.replace_records(records);
        world.check_ledger(C0, true);
    });
}

#[test]
fn what_was_shown_before_a_change_is_no_longer_true() {
    let mut world = calm();
    world.say("apply name=web replicas=1 zone=a serves=true");
    let Ok(Reply::Nodes(nodes)) = world.call(Request::Nodes) else { panic!("it leads") };
    let reads = views::reads(&world.checkers.model).into_iter();
    let shown = Vec::from_iter(reads.filter_map(|read| Some((read.clone(), world.call(read).ok()?))));
    let untrue = |world: &World| {
        let (scene, checkers) = (world.scene(), &world.checkers);
        let truth = Truth {
            scene: &scene,
            model: &checkers.model,
            queue: &checkers.queue,
            broken: &[],
            nodes: &nodes,
        };
        Vec::from_iter(shown.iter().filter_map(|(read, reply)| truth.check(read, reply).err())).join("\n")
    };
    assert_eq!(untrue(&world), "");
    world.say("apply name=web replicas=1 zone=b serves=true");
    world.say("submit count=1");
    let found = untrue(&world);
    for what in ["the instances on h0", "instance 3", "the endpoints of `web`", "the jobs:", "in each state"]
    {
        assert!(found.contains(what), "{what} is missing from {found}");
    }
}

#[test]
fn every_controller_serves() {
    let mut world = World::new(&Setup::new(1).controllers(3).hosts(0), false);
    world.boot_all();
    world.wait(5);
    assert_eq!(world.read_from_every_controller(&[]), Ok(()));
    world.isolate("c1");
    let (invariant, why) = world.read_from_every_controller(&[]).unwrap_err();
    assert_eq!(invariant, "every-controller-serves");
    assert!(why.contains("quorum"), "{why}");
}

#[test]
fn a_stale_read_of_one_thing_does_without_a_survey_of_the_rest() {
    let mut world = calm();
    world.say("apply name=db replicas=1 cpu=9");
    world.say("apply name=api replicas=1 after=db");
    world.say("drain node=h0 deadline_s=1");
    // With a full disk, it cannot lead again.
    world.set_disk_fault(C0, DiskFault::Full);
    world.say("crash node=c0 aim=now");
    world.say("restart node=c0");
    let api = Some(Name::lossy("api"));
    for (read, reason) in [
        (Request::Workloads { only: api.clone() }, "it starts after `db`, which is not ready"),
        (Request::Instances { workload: api, ended: false }, "it starts after `db`"),
        (Request::Node { node: "h0".into() }, "web/0 is down: a stale read cannot tell why"),
    ] {
        let shown = format!("{:?}", world.call_on(C0, Request::Stale(Box::new(read))));
        assert!(shown.contains(reason), "{shown}");
    }
}
