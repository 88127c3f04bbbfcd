//! Disks that hang, and disks that are full but for their reserve.

use moorline::{ErrorCode, JobState};
use moorline_kernel::api::Request;

use super::*;

#[test]
fn a_host_whose_disk_hangs_shows_it_and_what_it_was_given_runs_elsewhere_once() {
    let mut sim = fleet(2);
    sim.say("disable node=c0");
    sim.act(&"disk node=h0 fault=hung".parse().unwrap());
    sim.apply(web(4)).unwrap();
    for _ in 0..4 {
        sim.act(&"submit ms=100".parse().unwrap());
    }
    sim.run_for(secs(10)).unwrap();
    assert_eq!((sim.places(), sim.node("h0").problem.unwrap().code()), (vec!["h1".into(); 4], ErrorCode::Io));

    sim.say("disk node=h0 fault=none");
    sim.run_for(secs(10)).unwrap();
    assert_eq!((sim.places().len(), sim.node("h0").problem), (4, None));
    assert!(sim.jobs().unwrap().iter().all(|job| (job.state, job.attempts) == (JobState::Succeeded, 1)));
}

#[test]
fn an_idle_host_finds_out_by_itself_that_its_disk_hangs() {
    let mut sim = fleet(1);
    sim.say("disk node=h0 fault=hung");
    sim.run_for(secs(26)).unwrap();
    assert_eq!(sim.node("h0").problem.unwrap().code(), ErrorCode::Io);
}

#[test]
fn new_work_is_refused_once_most_controllers_are_full_and_work_can_still_be_removed() {
    let mut sim = Sim::new(Setup::new(1).controllers(3).hosts(1));
    sim.trust_all().unwrap();
    let leader = sim.leader().unwrap().to_owned();
    sim.say(&format!("disk node={leader} fault=crowded"));
    sim.deploy(web(1));

    sim.say(&format!("disk node={} fault=crowded", if leader == "c0" { "c1" } else { "c0" }));
    assert_eq!(sim.apply(web(2)).unwrap_err().code(), ErrorCode::Io);
    sim.call(Request::Unload { workload: "web".parse().unwrap() }).unwrap();
    sim.run_until(secs(5), |sim| sim.running().is_empty()).unwrap();
}

#[test]
fn exclusive_work_that_a_hung_disk_has_swallowed_starts_elsewhere_after_its_lease() {
    let mut sim = fleet(2);
    sim.act(&"disk node=h0 fault=hung".parse().unwrap());
    sim.deploy(web(1).exclusive().prefer("name == h0"));
    assert!(sim.places() == ["h1"] && sim.now() < secs(30), "{:?}", sim.now());
}
