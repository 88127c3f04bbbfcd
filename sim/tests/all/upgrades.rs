//! Fleets of more than one release.

use super::*;

#[test]
fn a_fleet_is_upgraded_twice_one_machine_at_a_time_and_no_work_moves() {
    let mut sim = Sim::new(Setup::new(1).controllers(3).hosts(2));
    sim.trust_all().unwrap();
    let before = sim.deploy(web(4));
    for (turn, node) in ["h0", "c1", "c0", "h1", "c2"].repeat(2).into_iter().enumerate() {
        sim.say(&format!("upgrade node={node}"));
        sim.run_for(secs(5)).unwrap();
        sim.say("submit");
        assert_eq!(sim.jobs().unwrap()[turn].state, moorline::JobState::Succeeded);
        assert!(
            sim.nodes()
                .unwrap()
                .iter()
                .all(|node| node.health == moorline::Health::Healthy && node.problem.is_none())
        );
    }
    assert_eq!(sim.running(), before);
    assert!(!sim.coverage().missed().iter().any(|sign| sign.contains("protocol")));
}
