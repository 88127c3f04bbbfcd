//! Hosts and leaders that die, freeze or are cut off.

use moorline::{Health, Status};
use moorline_kernel::api::Request;
use moorline_kernel::model::Timing;
use moorline_sim::{Setup, Sim};

use crate::{Script, fleet, secs, web};

/// Two controllers and a host against a controller and the owner.
fn split_with_the_owner_in_the_minority(exclusive: bool) -> Sim {
    let mut sim = Sim::new(Setup::new(1).controllers(3).hosts(2));
    sim.trust_all().unwrap();
    let workload = web(1).require("name in h0, h1").prefer("name == h0");
    sim.deploy(if exclusive { workload.exclusive() } else { workload });
    assert_eq!(sim.places(), ["h0"]);
    let leader = sim.leader().unwrap().to_owned();
    let majority: Vec<_> = ["c0", "c1", "c2", "h1"].into_iter().filter(|name| *name != leader).collect();
    sim.partition(&[&leader, "h0"], &majority);
    sim
}

#[test]
fn an_isolated_owner_stops_before_its_replacement_starts() {
    let mut sim = split_with_the_owner_in_the_minority(true);
    let old = sim.running()[0].fence;
    sim.invariant("never-two", |sim| (sim.running().len() < 2).then_some(()).ok_or("two".into()));
    sim.run_until(secs(15), |sim| sim.running().is_empty()).unwrap();
    sim.run_until(secs(20), |sim| sim.places() == ["h1"]).unwrap();
    sim.settle().unwrap();
    assert!(sim.running()[0].fence > old);
}

#[test]
fn ordinary_work_comes_back_to_one_and_never_through_zero() {
    let mut sim = split_with_the_owner_in_the_minority(false);
    sim.invariant("never-zero", |sim| (!sim.running().is_empty()).then_some(()).ok_or("none".into()));
    sim.run_until(secs(15), |sim| sim.places() == ["h0", "h1"]).unwrap();
    sim.heal();
    sim.run_for(secs(60)).unwrap();
    assert_eq!(sim.running().len(), 1);
}

#[test]
fn a_replica_on_a_dead_host_runs_elsewhere_within_five_seconds() {
    let mut sim = fleet(2);
    let old = sim.deploy(web(1)).remove(0);
    sim.power_off(&old.node);
    sim.run_until(secs(5), |sim| sim.running().len() == 1).unwrap();
    assert_eq!(sim.running()[0].replica, old.replica);
    assert_eq!((sim.node(&old.node).status, sim.node(&old.node).health), (Status::Online, Health::Offline));
}

#[test]
fn move_after_is_the_workloads_or_else_the_clusters() {
    let mut sim = fleet(2);
    sim.call(Request::SetTiming(Timing::POOR_LINKS)).unwrap();
    let near = || web(1).prefer("name == h0");
    sim.deploy(near().named("patient"));
    sim.deploy(near().named("hasty").move_after(secs(10)));
    sim.deploy(near().named("rooted").move_after(None));
    sim.power_off("h0");
    for (seconds, running) in [(8, 0), (3, 1), (105, 1), (10, 2), (3600, 2)] {
        sim.run_for(secs(seconds)).unwrap();
        assert_eq!(sim.running().len(), running, "at {:?}", sim.now());
    }
}

#[test]
fn exclusive_work_waits_out_a_move_after_that_is_longer_than_its_lease() {
    let mut sim = fleet(2);
    sim.deploy(web(1).exclusive().lease(secs(5)).move_after(secs(60)).prefer("name == h0"));
    sim.power_off("h0");
    sim.run_for(secs(58)).unwrap();
    assert!(sim.running().is_empty());
    sim.run_until(secs(4), |sim| sim.places() == ["h1"]).unwrap();
}

#[test]
fn a_new_leader_gives_a_host_that_it_cannot_dial_time_to_dial_in() {
    let mut sim = Sim::new(Setup::new(1).hosts(2).dial_only("h0"));
    sim.say("peers list=[h0/paired/key-only,h1/paired] keep=[]");
    sim.run_for(secs(5)).unwrap();
    assert_eq!(sim.deploy(web(1).move_after(secs(10)).prefer("name == h0"))[0].node, "h0");
    sim.power_off("h0");
    sim.crash("c0");
    sim.restart("c0");
    sim.run_for(secs(12)).unwrap();
    assert!(sim.running().is_empty());
    sim.run_until(secs(3), |sim| sim.places() == ["h1"]).unwrap();
}

#[test]
fn the_keeper_ends_an_exclusive_process_whose_host_is_killed_or_frozen() {
    for fault in ["crash node=h0 aim=now", "pause node=h0 ms=600000", "shutdown node=h0 all=false"] {
        let mut sim = fleet(2);
        sim.deploy(web(1).exclusive().lease(secs(5)).prefer("name == h0"));
        sim.say(fault);
        sim.run_until(secs(4), |sim| sim.running().is_empty()).unwrap();
        sim.run_until(secs(3), |sim| sim.places() == ["h1"]).unwrap();
    }
}

#[test]
fn a_paused_or_restarted_leader_moves_no_healthy_work() {
    let mut sim = fleet(3);
    sim.deploy(web(1).named("db").exclusive());
    let before = sim.deploy(web(3));
    sim.pause("c0", secs(9));
    sim.run_for(secs(60)).unwrap();
    sim.crash("c0");
    sim.run_for(secs(8)).unwrap();
    sim.restart("c0");
    sim.run_for(secs(60)).unwrap();
    assert_eq!(sim.running(), before);
}

#[test]
fn without_a_leader_exclusive_work_stops_and_returns_as_a_new_instance() {
    let mut sim = fleet(1);
    sim.deploy(web(1).named("db").exclusive());
    let before = sim.deploy(web(1));
    sim.crash("c0");
    sim.run_for(secs(15)).unwrap();
    assert_eq!(sim.running(), before[1..]);
    sim.settle().unwrap();
    assert_eq!(sim.running()[0], before[1]);
    assert!(sim.running()[1].fence > before[1].fence);
}

#[test]
fn wall_clocks_affect_neither_membership_nor_leases() {
    let mut sim = fleet(2);
    let before = sim.deploy(web(2).exclusive());
    for (node, seconds) in
        ["c0", "h0"].into_iter().flat_map(|n| [3600, -7200, -2_000_000_000].map(|s| (n, s)))
    {
        sim.say(&format!("wall-jump node={node} seconds={seconds}"));
        sim.run_for(secs(20)).unwrap();
    }
    // Both now start in 1970.
    for node in ["c0", "h0"] {
        sim.crash(node);
        sim.restart(node);
        sim.run_for(secs(20)).unwrap();
    }
    assert_eq!(sim.running(), before);
    assert!(sim.nodes().unwrap().iter().all(|node| node.health == Health::Healthy));
}

#[test]
fn when_most_hosts_vanish_their_work_moves_slowly() {
    let mut sim = fleet(8);
    sim.deploy(web(8));
    sim.partition(&["c0"], &["h1", "h2", "h3", "h4", "h5", "h6", "h7"]);
    let moved = |sim: &Sim| sim.running().len() - 8;
    sim.run_for(secs(7)).unwrap();
    assert_eq!(moved(&sim), 1);
    sim.run_for(secs(5)).unwrap();
    assert_eq!(moved(&sim), 2);
    sim.run_until(secs(30), |sim| moved(sim) == 7).unwrap();
}

#[test]
fn an_orderly_restart_moves_nothing_until_its_grace_is_over() {
    let mut sim = fleet(2);
    let before = sim.deploy(web(2));
    sim.say("shutdown node=h0 all=false");
    sim.run_for(secs(25)).unwrap();
    sim.say("restart node=h0");
    sim.run_for(secs(60)).unwrap();
    assert_eq!(sim.running(), before);

    sim.say("shutdown node=h0 all=false");
    sim.run_until(secs(31), |sim| sim.running().len() == 3).unwrap();
}

#[test]
fn a_host_reports_itself_offline_and_cannot_clear_what_the_operator_set() {
    let mut sim = fleet(2);
    sim.deploy(web(2));
    sim.say("shutdown node=h0 all=true");
    assert_eq!((sim.node("h0").status, sim.places()), (Status::Offline, vec!["h1".to_owned(); 2]));
    sim.say("disable node=h0");
    sim.say("restart node=h0");
    sim.say("scale name=web replicas=3");
    sim.run_for(secs(10)).unwrap();
    assert_eq!((sim.node("h0").status, sim.node("h0").health), (Status::Disabled, Health::Healthy));
    assert_eq!(sim.places(), ["h1"; 3]);
    sim.say("enable node=h0");
    assert_eq!(sim.node("h0").status, Status::Online);
}
