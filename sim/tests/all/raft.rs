//! What the log promises, with the real Raft on simulated disks and links. The times are virtual.

use moorline_kernel::api::Request;

use super::*;

const CONTROLLERS: [&str; 3] = ["c0", "c1", "c2"];

fn millis(ms: u64) -> Duration {
    Duration::from_millis(ms)
}

/// Three controllers, and exclusive work with a short lease on a host.
fn trio(seed: u64) -> Sim {
    let mut sim = Sim::new(Setup::new(seed).controllers(3).hosts(1));
    sim.run_for(secs(1)).unwrap();
    sim.trust_all().unwrap();
    sim.deploy(Workload::process("db", ["db"]).exclusive().lease(secs(5)).require("name == h0"));
    sim.run_for(secs(2)).unwrap();
    sim
}

fn leader(sim: &Sim) -> String {
    sim.leader().unwrap().into()
}

fn set_disks(sim: &mut Sim, nodes: &[&str], fault: &str) {
    for node in nodes {
        sim.act(&format!("disk node={node} fault={fault}").parse().unwrap());
    }
}

/// Returns how long it took.
fn write(sim: &mut Sim) -> Result<Duration, moorline::Error> {
    let began = sim.now();
    sim.call(Request::Start { workload: "db".parse().unwrap() }).map(|_| sim.now() - began)
}

/// Returns how long it took until another led.
fn replace_leader(sim: &mut Sim, action: &str) -> Duration {
    let old = leader(sim);
    let began = sim.now();
    sim.act(&action.replace("LEADER", &old).parse().unwrap());
    sim.run_until(secs(60), |sim| sim.leader() != Some(&old)).unwrap();
    // Its kernel hears of it a moment later.
    sim.run_for(millis(1)).unwrap();
    sim.now() - began
}

#[test]
fn a_leader_that_stops_or_is_removed_hands_over_and_one_that_dies_is_replaced_after_a_second() {
    for seed in 0..5 {
        for (action, longest) in [
            ("shutdown node=LEADER all=false", millis(50)),
            ("remove-controller node=LEADER", millis(600)),
            ("crash node=LEADER aim=now", millis(1150)),
        ] {
            let mut sim = trio(seed);
            let before = sim.running();
            let took = replace_leader(&mut sim, action);
            assert!(took < longest, "{action}: {took:?}");
            assert!(write(&mut sim).unwrap() < millis(30), "{action}");
            sim.run_for(secs(10)).unwrap();
            assert_eq!(sim.running(), before);
        }
    }
}

#[test]
fn a_controller_that_returns_deposes_nobody() {
    for seed in 0..5 {
        let mut sim = trio(seed);
        let old = leader(&sim);
        replace_leader(&mut sim, "crash node=LEADER aim=now");
        sim.run_for(secs(3)).unwrap();
        let elections = count(&sim, "fault/leader-change");
        sim.restart(&old);
        sim.run_for(secs(5)).unwrap();
        sim.isolate(&old);
        sim.run_for(secs(20)).unwrap();
        sim.heal();
        sim.run_for(secs(20)).unwrap();
        assert_eq!(count(&sim, "fault/leader-change"), elections);
    }
}

#[test]
fn a_leader_that_is_heard_and_hears_nobody_is_replaced() {
    let mut sim = trio(1);
    let others =
        CONTROLLERS.iter().filter(|name| **name != leader(&sim)).copied().collect::<Vec<_>>().join(",");
    let took = replace_leader(&mut sim, &format!("partition a=[{others}] b=[LEADER] one_way=true"));
    assert!(took < secs(3), "{took:?}");
}

#[test]
fn full_or_hung_disks_end_no_lease() {
    for (seed, fault) in (0..6).zip(["full", "hung"].into_iter().cycle()) {
        let mut sim = trio(seed);
        let before = (sim.running(), leader(&sim));
        set_disks(&mut sim, &CONTROLLERS, fault);
        write(&mut sim).unwrap_err();
        sim.run_for(secs(60)).unwrap();
        assert_eq!((sim.running(), leader(&sim)), before, "{fault}");
        set_disks(&mut sim, &CONTROLLERS, "none");
        sim.run_for(secs(2)).unwrap();
        write(&mut sim).unwrap();
    }
}

#[test]
fn a_leader_that_cannot_write_gives_way_to_those_that_can() {
    let mut sim = trio(1);
    let (before, old) = (sim.running(), leader(&sim));
    set_disks(&mut sim, &[&old], "full");
    write(&mut sim).unwrap();
    sim.run_for(secs(20)).unwrap();
    assert_ne!(leader(&sim), old);
    write(&mut sim).unwrap();
    assert_eq!(sim.running(), before);
}

#[test]
fn slow_disks_delay_an_election_and_their_patience_does_not_outlast_it() {
    for (seed, fault) in (0..10).zip(["slow", "crawling"].into_iter().cycle()) {
        let mut sim = trio(seed);
        let old = leader(&sim);
        set_disks(&mut sim, &CONTROLLERS, fault);
        let took = replace_leader(&mut sim, "crash node=LEADER aim=now");
        assert!(took < secs(20), "{took:?}");
        let took = write(&mut sim).unwrap();
        assert!(took < secs(15), "{took:?}");

        set_disks(&mut sim, &CONTROLLERS, "none");
        sim.restart(&old);
        sim.run_for(secs(10)).unwrap();
        let took = replace_leader(&mut sim, "crash node=LEADER aim=now");
        assert!(took < millis(1150), "{took:?}");
    }
}

#[test]
fn long_links_come_to_have_a_steady_leader() {
    for seed in 0..5 {
        let mut sim = trio(seed);
        sim.say("weather loss=0 duplicate=0 reorder=0 delay_ms=700");
        replace_leader(&mut sim, "crash node=LEADER aim=now");
        sim.run_for(secs(20)).unwrap();
        let elections = count(&sim, "fault/leader-change");
        for _ in 0..20 {
            write(&mut sim).unwrap();
            sim.run_for(secs(5)).unwrap();
        }
        assert_eq!(count(&sim, "fault/leader-change"), elections);
    }
}

#[test]
fn calls_do_not_wait_for_the_entries_in_flight() {
    let overlaps = |seed| {
        let mut sim = trio(seed);
        sim.say("weather loss=0 duplicate=0 reorder=0 delay_ms=50");
        for _ in 0..200 {
            sim.act(&"start name=db".parse().unwrap());
            sim.run_for(millis(10)).unwrap();
        }
        count(&sim, "state/several-entries-in-flight")
    };
    let counts = Vec::from_iter((0..10).map(overlaps));
    // One at a time, there would be none.
    assert!(counts.iter().all(|count| *count > 25), "{counts:?}");
}

#[test]
fn a_leader_that_stops_waits_for_the_controller_that_has_just_returned() {
    for seed in 0..5 {
        let mut sim = trio(seed);
        let first = leader(&sim);
        replace_leader(&mut sim, "shutdown node=LEADER all=false");
        for _ in 0..600 {
            write(&mut sim).unwrap();
        }
        sim.run_for(secs(2)).unwrap();
        sim.restart(&first);
        sim.run_for(millis(550)).unwrap();
        replace_leader(&mut sim, "shutdown node=LEADER all=false");
        let took = write(&mut sim).unwrap();
        assert!(took < millis(30), "{took:?}");
    }
}

#[test]
fn two_founders_go_on_whenever_the_third_is_lost_for_good() {
    for (seed, ms) in [1953, 1, 2].into_iter().flat_map(|seed| (8..24).map(move |ms| (seed, ms))) {
        for node in ["c0", "c1", "c2"] {
            let script = format!(
                "setup seed={seed} controllers=3 hosts=0 members=true\n0.{ms:03}s wipe node={node} keep_key=false\n1s settle broken=[]"
            );
            assert_eq!(script.parse::<moorline_sim::Scenario>().unwrap().run().violation, None, "{script}");
        }
    }
}
