//! Each checker is shown a world that has gone wrong, and must say so.

mod data;
mod jobs;
mod log;
mod mended;
mod operators;
mod supervision;
mod trust;

use std::sync::Arc;
use std::time::Duration;

use moorline::Tier;
use moorline_kernel::access::Access;
use moorline_kernel::api::{Reply, Request};
use moorline_kernel::base::codec::Kind;
use moorline_kernel::base::{DataKey, Entropy, Name};
use moorline_kernel::format::numbered;
use moorline_kernel::ledger::{
    AdmissionCommand, AuditCommand, Body, Cause, Command, Entry, InstanceCommand, Ledger, TrustCommand,
    WorkloadCommand,
};
use moorline_kernel::model::{Assignment, Entitlement, Fence, Notice, Outcome, Replicas, TokenId, Topic};
use moorline_kernel::port::{
    CallId, Effect, Input, Launch, LeaseEnd, LogCommand, LogEvent, NetCommand, PeerPolicy, RunId,
    RuntimeCommand,
};
use moorline_kernel::wire::{Message, ToController};

use super::World;
use crate::base::event::Event;
use crate::base::{Node, address};
use crate::features::workloads::hand_over::check_handed_over;
use crate::operator::Pending;
use crate::ports::scene::Scene;
use crate::{DiskFault, Scenario, Setup};

const C0: Node = 0;
const H0: Node = 1;
const H1: Node = 2;
const X0: Node = 3;

/// A calm cluster in which `web` runs on h0, with three of its four cores.
fn calm() -> World {
    let mut world = World::new(&Setup::new(1).hosts(2).stranger(), false);
    world.boot_all();
    world.say("peers list=[h0/paired,h1/paired] keep=[]");
    world.say("disable node=c0");
    world.say("apply name=web replicas=1 cpu=3 zone=a");
    world
}

impl World {
    fn say(&mut self, line: &str) {
        self.wait(1);
        self.act(&line.parse().unwrap());
        self.wait(5);
    }

    fn wait(&mut self, seconds: u64) {
        self.run_to(self.now() + Duration::from_secs(seconds));
    }

    /// Shows the checkers an entry that no kernel proposed.
    fn forge(&mut self, command: Command) {
        let bytes = self.next_entry(command);
        self.check(|checkers, scene, findings| checkers.check_entry(scene, findings, &bytes, scene.now));
    }

    fn next_entry(&self, command: Command) -> Vec<u8> {
        let sequence = &self.checkers.model.sequence;
        let entry = Entry {
            leadership: sequence.leadership(),
            time_ms: 0,
            body: Body::Commands { seq: sequence.next(), commands: vec![(None, command)] },
        };
        numbered::encode(Kind::Entry, &entry)
    }

    fn place(&mut self, fence: u64, replica: u32, node: Node) {
        let fence = Fence::new(fence);
        let workload = Name::lossy("web");
        let node = self.machines[node].id();
        self.forge(Command::Instance(InstanceCommand::Place {
            gpus: vec![],
            fence,
            workload,
            replica,
            revision: 1,
            node,
        }));
    }

    fn first(&self) -> Assignment {
        self.machines[H0].runtime.instances()[&Fence::new(1)].assignment.clone()
    }

    fn launch(&mut self, node: Node, assignment: Assignment, fence: u64) {
        let run = RunId { fence: Fence::new(fence), restarts: 0 };
        self.command(
            node,
            RuntimeCommand::Start(Launch {
                run,
                assignment,
                ports: Default::default(),
                lease: None,
                secrets: Default::default(),
                survived: false,
                isolation: moorline::Isolation::Standard,
                backends: Default::default(),
                volumes: Vec::new(),
            }),
        );
    }

    fn command(&mut self, node: Node, command: RuntimeCommand) {
        self.perform(node, Effect::Runtime { host: self.machines[node].id(), command });
    }
}

#[test]
fn a_cluster_at_rest_is_held_to_its_events_and_to_silence() {
    let mut world = calm();
    let Ok(Reply::Nodes(nodes)) = world.call(Request::Nodes) else { panic!("it leads") };
    let Ok(Reply::Instances(mut instances)) = world.call(Request::Instances { workload: None, ended: false })
    else {
        panic!("it leads")
    };
    let broken = |world: &World, instances: &[_]| {
        let found = world.checkers.rest.check_shown(
            &world.scene(),
            (&world.checkers.model, &world.checkers.queue),
            &nodes,
            instances,
        );
        found.err().map(|(invariant, _)| invariant)
    };
    assert_eq!(broken(&world, &instances), None);
    instances[0].fence = Some(Fence::new(9));
    assert_eq!(broken(&world, &instances), Some("events-tell-changes"));
    world.check(|checkers, scene, _| checkers.rest.note_spent_key(scene));
    assert_eq!(broken(&world, &[]), Some("data-keys-rotate"));

    let mut heard = |fault: &str| {
        world.check(|checkers, scene, _| checkers.rest.begin_watch(scene, &nodes, false));
        world.say(fault);
        world.check(|checkers, scene, _| checkers.rest.end_watch(scene)).err().map(|(invariant, _)| invariant)
    };
    assert_eq!([heard("read"), heard("disconnect node=h1")], [None, Some("rest-is-quiet")]);
    assert_eq!(heard("label node=h1 key=rack value=a"), Some("rest-is-quiet"));
    world.end_process(H1, true);
    assert_eq!(broken(&world, &[]), Some("health-is-true"));
}

#[track_caller]
fn fires(invariant: &str, message: &str, sabotage: impl FnOnce(&mut World)) {
    let mut world = calm();
    assert_eq!(world.violation(), None);
    sabotage(&mut world);
    world.wait(5);
    let found = world.violation().expect("nothing fired");
    assert!(found.invariant == invariant && found.message.contains(message), "{found}");
}

fn place_and_launch(node: Node, replica: u32) -> impl FnOnce(&mut World) {
    move |world| {
        world.place(2, replica, node);
        world.launch(node, world.first(), 2);
    }
}

#[test]
fn capacity_and_constraints() {
    fires("capacity-and-constraints", "`zone == a` does not hold", place_and_launch(H1, 0));
    fires("capacity-and-constraints", "no room", place_and_launch(H0, 0));
}

#[test]
fn devices_and_neighbours() {
    let launch = |edit: fn(&mut Assignment)| {
        move |world: &mut World| {
            world.say("apply name=web replicas=1 gpu=600");
            let mut twin = world.machines[H1].runtime.instances().values().next().unwrap().assignment.clone();
            edit(&mut twin);
            world.place(9, 0, H1);
            world.launch(H1, twin, 9);
        }
    };
    fires("capacity-and-constraints", "no room", launch(|_| {}));
    fires("capacity-and-constraints", "no room", launch(|twin| twin.gpus.clear()));
    fn placement(twin: &mut Assignment) -> &mut moorline_kernel::model::Placement {
        twin.gpus[0].device = Name::lossy("GPU-1");
        &mut std::sync::Arc::make_mut(&mut twin.template).placement
    }
    fires(
        "capacity-and-constraints",
        "no room",
        launch(|twin| placement(twin).apart_from.push(Name::lossy("web"))),
    );
    fires(
        "capacity-and-constraints",
        "`db` was not",
        launch(|twin| placement(twin).together_with.push(Name::lossy("db"))),
    );
    fires("capacity-and-constraints", "reserved", |world| {
        world.say("label node=h0 key=reserved value=team");
        place_and_launch(H0, 0)(world);
    });
}

#[test]
fn preemption_follows_priority() {
    fires("preemption-follows-priority", "preempted fence 1", |world| {
        world.say("apply name=db replicas=0 preempt=true");
        world.forge(Command::Instance(InstanceCommand::Preempt {
            fence: Fence::new(1),
            by: Name::lossy("db"),
        }));
    });
}

#[test]
fn acknowledged_changes_survive_and_calls_are_answered_once() {
    fires("acknowledged-changes-survive", "is not in the log", |world| {
        world.operator.expect(CallId(99), Pending { node: C0, writes: true });
        world.perform(C0, Effect::Reply { id: CallId(99), reply: Ok(Reply::Done) });
    });
    fires("acknowledged-changes-survive", "`web` is not as it was last set", |world| {
        let scale = WorkloadCommand::Scale { workload: Name::lossy("web"), replicas: Replicas::Count(2) };
        world.checkers.model.workloads.apply(&scale);
        world.say("label node=h0 key=a value=b");
    });
    fires("acknowledged-changes-survive", "entry", |world| {
        world.say("scale name=web replicas=2");
        world.say("disk node=c0 fault=lying");
        world.say("scale name=web replicas=3");
        world.say("crash node=c0 aim=now");
        world.say("restart node=c0");
    });
    fires("calls-are-answered", "twice", |world| {
        world.perform(C0, Effect::Reply { id: CallId(1), reply: Ok(Reply::Done) })
    });
    fires("calls-are-answered", "still waiting", |world| {
        world.operator.expect(CallId(0), Pending { node: C0, writes: false });
        world.say("settle broken=[]");
    });
}

#[test]
fn removed_work_never_returns() {
    fires("removed-work-never-returns", "ended for good", |world| {
        world.say("disk node=h0 fault=lying");
        world.say("unload name=web");
        world.say("crash node=c0 aim=now");
        world.say("reboot node=h0 aim=now");
        world.say("restart node=h0");
    });
}

#[test]
fn durable_before_visible() {
    fires("durable-before-visible", "no durable record", |world| {
        world.machines[H0].disk.replace_records(Default::default());
        world.say("disk node=h0 fault=full");
        world.say("kill node=h0");
    });
}

#[test]
fn state_is_bounded() {
    fires("state-is-bounded", "items in memory", |world| {
        for _ in 0..200 {
            let peer = moorline_kernel::base::Identity::from_secret(&world.cx.dice.bytes()).id();
            world.deliver(
                C0,
                Input::Net(moorline_kernel::port::NetEvent::Discovered { peer, addr: address("x0") }),
            );
        }
        world.say("scale name=web replicas=1");
    });
}

#[test]
fn one_exclusive_owner_and_fences_rise() {
    for fault in ["runtime node=h1 fault=ignore-leases", "drift node=h1 percent=-50"] {
        fires("one-exclusive-owner", "still ran on h1", |world| {
            world.say(fault);
            world.say("apply name=db replicas=1 lease_s=5");
            world.say("crash node=h1 aim=now");
        });
    }
    fires("fences-rise", "fence 1 was given out after 1", |world| world.place(1, 1, H1));
}

#[test]
fn healthy_work_stays() {
    fires("healthy-work-stays", "nothing was wrong", |world| {
        world.forge(Command::Instance(InstanceCommand::Stop { fence: Fence::new(1), cause: Cause::Lost }))
    });
}

#[test]
fn rollout_keeps_its_limits() {
    fires("rollout-keeps-its-limits", "0 serving", |world| {
        world.say("enable node=c0");
        world.say("apply name=api replicas=1 version=1 zone=b");
        world.act(&"apply name=api replicas=1 version=2 zone=b checked=true".parse().unwrap());
        world.run_to(world.now() + Duration::from_millis(100));
        let run = RunId { fence: Fence::new(2), restarts: 0 };
        world.runtime_command(H1, RuntimeCommand::Stop { run, grace: Duration::ZERO });
    });
}

#[test]
fn work_converges_and_placement_settles() {
    fires("work-converges", "web/0 does not run", |world| {
        world.machines[H0].runtime.instances_mut().clear();
        world.say("settle broken=[]");
    });
    fires("placement-settles", "keep moving", |world| {
        world.checkers.model.placements.note_change(Duration::MAX);
        world.say("settle broken=[]");
    });
}

#[test]
fn no_orphans_no_halt_no_panic_and_time_passes() {
    fires("no-orphans", "given up while it ran", |world| {
        world.command(H0, RuntimeCommand::Release { fence: Fence::new(1) })
    });
    fires("no-halt", "cannot be applied", |world| {
        world.perform(C0, Effect::Log(LogCommand::Propose(vec![9; 9])))
    });
    fires("time-passes", "without end", |world| {
        for _ in 0..100_000 {
            let input = Input::Log(LogEvent::Confirmed { id: 0, leading: false });
            world.cx.after(Duration::ZERO, Event::Input { node: H0, life: u64::MAX, input });
        }
    });
    let scenario = Scenario::new(Setup::new(1)).at(Duration::ZERO, "kill node=h7".parse().unwrap());
    assert_eq!(scenario.run().violation.unwrap().invariant, "no-panic");
}

fn broken(world: &World) -> Option<&str> {
    world.violation().map(|violation| &violation.invariant[..])
}

#[test]
fn versions_are_common() {
    fires("versions-are-common", "wrote in protocol 3", |world| {
        world.machines[H0].set_protocol(moorline_kernel::protocol::Protocol { oldest: 3, newest: 3 });
        world.end_process(H0, false);
        world.boot(H0);
    });
}

#[test]
fn levels_are_common() {
    fires("levels-are-common", "above its own 2", |world| {
        world.forge(Command::RaiseLevel(moorline_kernel::format::Level(3)))
    });
}

#[test]
fn a_needless_election_a_short_wait_for_a_lease_and_a_storm_are_caught() {
    fires("calm-leaders-stay", "nothing was wrong", |world| {
        world.wait(40);
        world.check(|checkers, scene, findings| checkers.model.calm.check_election(scene, findings, C0));
    });
    fires("leases-allow-for-drift", "taken to be over", |world| {
        world.say("apply name=db replicas=1 lease_s=20");
        world.say("crash node=h1 aim=now");
        world.forge(Command::Instance(InstanceCommand::End {
            fence: Fence::new(2),
            outcome: Outcome::LeaseExpired,
        }));
    });
    fires("leases-end-for-good", "ended while it ran", |world| {
        world.say("apply name=db replicas=1 lease_s=20");
        world.forge(Command::Instance(InstanceCommand::End {
            fence: Fence::new(2),
            outcome: Outcome::LeaseExpired,
        }));
    });
    fires("leases-end-for-good", "after its end was proposed", |world| {
        world.say("apply name=db replicas=1 lease_s=20");
        let end = InstanceCommand::End { fence: Fence::new(2), outcome: Outcome::LeaseExpired };
        let proposal = Effect::Log(LogCommand::Propose(world.next_entry(Command::Instance(end))));
        world.check(|checkers, scene, findings| checkers.check_effect(scene, findings, C0, &proposal));
        world.wait(10);
    });
    fires("leases-rest-on-a-quorum", "no quorum", |world| {
        world.say("apply name=db replicas=1 lease_s=20");
        world.say("crash node=c0 aim=now");
        let kill_at = world.machines[H1].clock().mono(world.now()) + Duration::from_secs(19);
        let lease = LeaseEnd { stop_at: kill_at, kill_at };
        world.command(H1, RuntimeCommand::Renew { fence: Fence::new(2), lease });
    });
    fires("no-storm", "without end", |world| {
        world.expect_a_scenario();
        for micros in 0..500_000 {
            world.cx.after(Duration::from_micros(micros), Event::Resume(H0));
        }
    });
}

#[test]
fn changes_take_effect() {
    fires("changes-take-effect", "no `rollback` of web", |world| {
        let request = moorline_kernel::api::Request::Rollback { workload: Name::lossy("web") };
        world.check(|checkers, scene, _| checkers.note_call(scene, CallId(99), &request));
        world.operator.expect(CallId(99), Pending { node: C0, writes: false });
        world.perform(C0, Effect::Reply { id: CallId(99), reply: Ok(Reply::Done) });
    });
    fires("one-exclusive-owner", "has no lease", |world| {
        let mut unleased = world.first();
        let template = Arc::make_mut(&mut unleased.template);
        template.exclusive = true;
        template.resources.cpu_millis = 0;
        world.place(2, 0, H0);
        world.launch(H0, unleased, 2);
    });
}

#[test]
fn hand_overs_wait() {
    fires("hand-overs-wait", "still runs", |world| {
        world.say("apply name=db replicas=2");
        world.wait(60);
        world.check(|checkers, scene, findings| check_handed_over(scene, &checkers.model, findings, H1));
    });
}
