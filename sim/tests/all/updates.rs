//! Rolling updates and drains.

use std::cell::Cell;
use std::rc::Rc;

use moorline::{Check, Update, Workload, WorkloadState};
use moorline_kernel::api::{Reply, Request};
use moorline_sim::Sim;

use crate::{Script, fleet, secs, web};

fn version(replicas: u32, version: &str) -> Workload {
    web(replicas).env("VERSION", version).readiness(Check::tcp("80"))
}

fn versions(sim: &Sim) -> String {
    sim.running().iter().map(|run| run.env["VERSION"].as_str()).collect()
}

/// From now on: the most instances that run, and the fewest that serve.
fn watch_extremes(sim: &mut Sim) -> Rc<Cell<(usize, usize)>> {
    let extremes = Rc::new(Cell::new((0, usize::MAX)));
    let seen = extremes.clone();
    sim.invariant("note-extremes", move |sim| {
        let (running, (most, fewest)) = (sim.running(), seen.get());
        seen.set((most.max(running.len()), fewest.min(running.iter().filter(|run| run.serving).count())));
        Ok(())
    });
    extremes
}

#[test]
fn a_rollout_uses_its_limits_and_leaves_the_spread_even() {
    let limits = |surge, unavailable| Update::default().max_surge(surge).max_unavailable(unavailable);
    let variants: [(&dyn Fn(Workload) -> Workload, _); 6] = [
        (&|w| w, (8, 6)),
        (&|w| w.update(limits(1, 0)), (7, 6)),
        (&|w| w.update(limits(0, 3)), (6, 3)),
        (&|w| w.exclusive(), (6, 5)),
        // There is no room to surge.
        (&|w| w.cpu(2.0), (6, 5)),
        (&|w| w.spread("zone").update(limits(6, 0)), (12, 6)),
    ];
    for (number, (variant, expected)) in variants.into_iter().enumerate() {
        let mut sim = fleet(3);
        sim.deploy(variant(version(6, "1")));
        let (before, extremes) = (sim.places(), watch_extremes(&mut sim));
        sim.deploy(variant(version(6, "2")));
        let counts = |places: &[String]| {
            let mut counts =
                ["h0", "h1", "h2"].map(|host| places.iter().filter(|place| *place == host).count());
            counts.sort();
            counts
        };
        assert_eq!((versions(&sim), extremes.get()), ("222222".into(), expected), "variant {number}");
        assert_eq!(counts(&sim.places()), counts(&before), "variant {number}");
    }
}

#[test]
fn every_host_replicas_stop_first_and_one_at_a_time() {
    let mut sim = fleet(3);
    sim.deploy(version(1, "1").every_host());
    let extremes = watch_extremes(&mut sim);
    sim.deploy(version(1, "2").every_host());
    assert_eq!((versions(&sim), extremes.get()), ("222".into(), (3, 2)));
}

#[test]
fn a_failing_update_rolls_back_by_itself_and_costs_no_replica() {
    for (behaviour, reason) in
        [("crash", "failed 2 times: exited with code 1"), ("hang", "not ready within 5m")]
    {
        let mut sim = fleet(2);
        let before = sim.deploy(version(4, "1"));
        sim.apply(version(4, "2").env("SIM", behaviour)).unwrap();
        sim.until_state(WorkloadState::RolledBack);
        assert_eq!(sim.running(), before);
        assert!(sim.workloads().unwrap()[0].reasons[0].ends_with(reason), "{:?}", sim.workloads());
    }
}

#[test]
fn rollback_holds_until_a_different_spec_is_applied() {
    let mut sim = fleet(2);
    sim.deploy(version(2, "1"));
    sim.deploy(version(2, "2"));
    sim.say("rollback name=web");
    sim.deploy(version(2, "2"));
    assert_eq!(versions(&sim), "11");
    sim.deploy(version(2, "3"));
    assert_eq!(versions(&sim), "33");
}

#[test]
fn an_offline_host_holds_up_no_rollout_and_updates_when_it_returns() {
    let variants: [fn(Workload) -> Workload; 2] = [|w| w.every_host(), |w| w.move_after(None)];
    for variant in variants {
        let mut sim = fleet(3);
        sim.deploy(variant(version(3, "1")));
        sim.isolate("h0");
        sim.deploy(variant(version(3, "2")));
        assert_eq!(versions(&sim), "122");
        sim.heal();
        sim.run_until(secs(30), |sim| versions(sim) == "222").unwrap();
    }
}

fn blockers(sim: &mut Sim) -> Vec<String> {
    let Ok(Reply::Nodes(mut nodes)) = sim.call(Request::Node { node: "h0".into() }) else { panic!() };
    nodes.remove(0).blockers
}

#[test]
fn a_drain_starts_the_replacement_first_unless_it_is_exclusive() {
    for (workload, expected) in [(version(1, "1"), (2, 1)), (version(1, "1").exclusive(), (1, 0))] {
        let mut sim = fleet(2);
        sim.deploy(workload.prefer("name == h0"));
        let extremes = watch_extremes(&mut sim);
        sim.say("drain node=h0 deadline_s=60");
        assert_eq!((sim.places(), extremes.get()), (vec!["h1".into()], expected));
        assert_eq!(sim.node("h0").instances, 0);
    }
}

#[test]
fn a_workload_is_stopping_until_its_last_instance_has_gone() {
    let mut sim = fleet(1);
    sim.deploy(web(1).stop_grace(secs(8)));
    sim.say("runtime node=h0 fault=ignore-stops");
    sim.say("stop name=web");
    assert_eq!((sim.workloads().unwrap()[0].state, sim.running().len()), (WorkloadState::Stopping, 1));
    sim.until_state(WorkloadState::Stopped);
    assert_eq!(sim.running(), []);
}

#[test]
fn a_drain_without_room_names_its_blocker_and_ends_at_its_deadline() {
    let mut sim = fleet(1);
    sim.deploy(web(1).cpu(3.0).stop_grace(secs(8)));
    sim.say("runtime node=h0 fault=ignore-stops");
    sim.say("drain node=h0 deadline_s=60");
    let why = "web/0 (fence 1): cannot place `web`: 1 host is draining, 1 host is not matching `name != c0`";
    assert_eq!(blockers(&mut sim), [why]);
    sim.run_for(secs(58)).unwrap();
    assert!(sim.running()[0].serving);

    // It has been told to stop, and holds its room until it has gone.
    sim.run_for(secs(3)).unwrap();
    assert_eq!(blockers(&mut sim), ["web/0 (fence 1): it is stopping"]);
    assert_eq!((sim.running().len(), sim.node("h0").reserved.cpu), (1, 3.0));
    sim.run_until(secs(60), |sim| sim.running().is_empty()).unwrap();
    sim.run_for(secs(1)).unwrap();
    assert_eq!((sim.node("h0").instances, sim.node("h0").reserved.cpu), (0, 0.0));
}

#[test]
fn a_host_that_always_refuses_holds_up_no_update_of_every_host_work() {
    let mut sim = fleet(3);
    for version in ["1", "2"] {
        sim.apply(Workload::process("picky", ["picky", version]).every_host()).unwrap();
        sim.run_for(secs(60)).unwrap();
    }
    let instances = sim.instances().unwrap();
    let running = instances.iter().filter(|instance| instance.ready).map(|instance| instance.revision);
    assert_eq!(
        (running.collect::<Vec<_>>(), sim.places()),
        (vec![2; 3], ["c0", "h0", "h2"].map(String::from).into())
    );
}

#[test]
fn a_lost_replica_does_not_take_the_room_that_an_update_freed() {
    let mut sim = fleet(3);
    sim.deploy(version(3, "1").cpu(3.0));
    sim.power_off("h1");
    sim.run_for(secs(20)).unwrap();
    sim.deploy(version(3, "2").cpu(3.0));
    let instances = sim.instances().unwrap();
    assert_eq!(instances.iter().filter(|instance| instance.ready && instance.revision == 2).count(), 2);
}

#[test]
fn an_update_that_fits_nowhere_stops_nothing_and_is_rolled_back_at_its_deadline() {
    for shape in [|workload| workload, Workload::every_host] {
        let mut sim = fleet(2);
        sim.deploy(shape(version(2, "1")));
        let before = sim.deploy(shape(version(2, "2")));
        let typo = shape(version(2, "3")).require("os == linx");
        sim.apply(typo.update(Update::default().deadline(secs(30)))).unwrap();
        sim.run_for(secs(25)).unwrap();
        let waiting = sim.workloads().unwrap().remove(0);
        assert_eq!(waiting.state, WorkloadState::Converging);
        assert!(waiting.reasons[0].contains("not matching `os == linx`"), "{waiting:?}");
        sim.run_for(secs(10)).unwrap();
        assert_eq!(sim.workloads().unwrap()[0].state, WorkloadState::RolledBack);
        assert_eq!(sim.running(), before);

        sim.say("rollback name=web");
        assert_eq!(sim.workloads().unwrap()[0].revision, 1);
    }
}

#[test]
fn every_host_work_leaves_the_hosts_that_an_update_rules_out() {
    let mut sim = fleet(2);
    sim.deploy(version(1, "1").every_host());
    sim.deploy(version(1, "1").every_host().require("name != h1"));
    assert_eq!(sim.places(), ["h0"]);
}

#[test]
fn in_a_healthy_rollout_every_replica_counts_as_ready_and_the_updated_ones_apart() {
    let mut sim = fleet(2);
    sim.deploy(version(4, "1"));
    sim.apply(version(4, "2")).unwrap();
    let mut updated = Vec::new();
    while let workload = sim.workloads().unwrap().remove(0)
        && workload.state != WorkloadState::Ready
    {
        assert_eq!(workload.ready, 4);
        updated.push(workload.updated);
        sim.run_for(secs(1) / 100).unwrap();
    }
    updated.dedup();
    assert!(updated.is_sorted() && updated[0] == 0 && updated.len() > 2, "{updated:?}");
    assert_eq!(sim.workloads().unwrap()[0].updated, 4);
}
