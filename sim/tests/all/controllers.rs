//! Several controllers.

use moorline::Workload;

use super::*;

fn three() -> Sim {
    let mut sim = fleet(3);
    for host in ["h0", "h1"] {
        sim.say(&format!("set-tier node={host} tier=pinned"));
        sim.say(&format!("add-controller node={host}"));
        sim.run_for(secs(5)).unwrap();
    }
    sim
}

fn sole() -> Workload {
    Workload::process("db", ["db"]).exclusive().require("name == h2")
}

#[test]
fn a_change_of_leader_restarts_nothing() {
    let mut sim = three();
    sim.deploy(sole());
    let before = sim.deploy(web(2).require("name == h2"));
    for _ in 0..6 {
        let leader = sim.leader().unwrap().to_owned();
        sim.crash(&leader);
        sim.run_for(secs(20)).unwrap();
        assert_ne!(sim.leader(), Some(&*leader));
        sim.restart(&leader);
        sim.run_for(secs(5)).unwrap();
    }
    assert_eq!(sim.running(), before);
}

#[test]
fn a_host_follows_the_chain_past_the_removal_of_the_only_controller_that_it_named() {
    let mut sim = fleet(3);
    sim.power_off("h2");
    for (new, old) in [("h0", "c0"), ("h1", "h0")] {
        sim.say(&format!("set-tier node={new} tier=pinned"));
        for line in [format!("add-controller node={new}"), format!("remove-controller node={old}")] {
            sim.say(&line);
            sim.run_for(secs(5)).unwrap();
        }
        sim.power_off(old);
    }
    sim.restart("h2");
    assert_eq!((sim.deploy(sole()).len(), sim.leader()), (1, Some("h1")));
}

#[test]
fn a_recovery_keeps_ordinary_work_and_gives_exclusive_work_a_fence_of_the_new_epoch() {
    let mut sim = three();
    let ordinary = sim.deploy(web(2).require("name == h2"));
    sim.deploy(sole());
    sim.run_for(secs(2)).unwrap();
    sim.say("recover node=h1");
    sim.run_for(secs(14)).unwrap();
    assert_eq!(sim.running(), ordinary);
    sim.until_state(WorkloadState::Ready);
    assert_eq!(sim.running()[..2], ordinary);
    assert!(sim.instances().unwrap()[0].fence.unwrap().get() > 1 << 40);
}
