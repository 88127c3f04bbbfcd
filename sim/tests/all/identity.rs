//! One key on two machines, and one machine at a new address.

use moorline::{ErrorCode, Health, Tier};
use moorline_kernel::api::{Reply, Request};
use moorline_sim::{Setup, Sim};

use crate::{Script, secs, web};

fn conflicts(sim: &mut Sim) -> usize {
    let Ok(Reply::Audit(records)) = sim.call(Request::Audit { after: 0, limit: 4096 }) else { panic!() };
    records.iter().filter(|record| record.detail.starts_with("duplicate-identity")).count()
}

fn dialling(hosts: usize) -> Sim {
    let mut sim = Sim::new(Setup::new(1).hosts(hosts).dial_only("h0"));
    sim.trust_all().unwrap();
    sim
}

#[test]
fn a_clone_is_named_once_and_neither_takes_nor_doubles_work_even_when_the_leader_restarts() {
    let mut sim = dialling(1);
    sim.apply(web(1).named("db").exclusive()).unwrap();
    let before = sim.deploy(web(2));
    sim.say("clone node=h0");
    sim.run_for(secs(5)).unwrap();
    let problem = sim.node("h0").problem.unwrap();
    assert!(
        problem.code() == ErrorCode::DuplicateIdentity && problem.message().contains("moorline id --reset")
    );

    sim.invariant("no-flapping", move |sim| {
        (sim.running() == before).then_some(()).ok_or(format!("{:?}", sim.running()))
    });
    sim.run_for(secs(300)).unwrap();
    assert_eq!((conflicts(&mut sim), sim.node("h0").health), (1, Health::Healthy));
    for _ in 0..8 {
        sim.crash("c0");
        sim.say("restart node=c0");
        sim.run_for(secs(20)).unwrap();
        assert_eq!(sim.node("h0").problem.map(|problem| problem.code()), Some(ErrorCode::DuplicateIdentity));
    }
}

#[test]
fn a_clone_of_a_host_that_is_cut_off_does_not_shorten_its_lease() {
    let mut sim = dialling(2);
    sim.deploy(web(1).exclusive().prefer("name == h0"));
    sim.isolate("h0");
    sim.say("clone node=h0");
    sim.run_for(secs(10)).unwrap();
    assert_eq!((sim.node("h0").health, sim.places()), (Health::Healthy, vec!["h0".into()]));
    sim.run_until(secs(15), |sim| sim.running().iter().any(|run| run.node != "h0")).unwrap();
}

#[test]
fn restarts_and_reboots_raise_no_conflict_even_with_old_messages_in_flight() {
    let mut sim = dialling(2);
    sim.deploy(web(2));
    sim.say("weather loss=0 duplicate=30 reorder=30 delay_ms=200");
    for (round, host) in ["h0", "h1"].into_iter().cycle().take(40).enumerate() {
        if round % 4 < 2 {
            sim.crash(host)
        } else {
            sim.power_off(host)
        }
        sim.restart(host);
        sim.say("replay count=20");
        sim.run_for(secs(3)).unwrap();
    }
    sim.settle().unwrap();
    assert_eq!((conflicts(&mut sim), sim.node("h0").problem), (0, None));
}

#[test]
fn a_trusted_host_that_moves_is_found_by_its_key_and_an_announcement_binds_nothing() {
    let mut sim = Sim::new(Setup::new(1).hosts(2).stranger().discovery());
    sim.say("move node=h1");
    sim.say("peers list=[h0/pinned,h1/paired] keep=[]");
    sim.say("move node=h0");
    sim.say("announce node=x0 at=h1");
    sim.run_for(secs(20)).unwrap();

    let moved = sim.node("h0");
    assert_eq!(
        (moved.tier, moved.health, moved.addr.as_deref()),
        (Tier::Pinned, Health::Healthy, Some("h0-new:7420"))
    );
    let Ok(Reply::Peers(peers)) = sim.call(Request::Peers) else { panic!() };
    assert_eq!((sim.node("x0").tier, peers[1].node), (Tier::Discovered, None));
}

#[test]
fn a_waiting_clone_does_not_take_over_while_the_original_restarts_or_reboots() {
    for dials in [true, false] {
        let mut sim = if dials { dialling(1) } else { crate::fleet(1) };
        sim.deploy(web(2));
        sim.say("clone node=h0");
        sim.run_for(secs(5)).unwrap();
        sim.invariant("idle-clone", |sim| {
            sim.places().iter().all(|place| place == "h0").then_some(()).ok_or("it works".into())
        });
        for fault in [
            "crash node=h0 aim=now",
            "shutdown node=h0 all=false",
            "disconnect node=h0",
            "reboot node=h0 aim=now",
        ] {
            sim.say(fault);
            sim.run_for(secs(15)).unwrap();
            sim.restart("h0");
            sim.run_for(secs(20)).unwrap();
            assert_eq!((sim.places().len(), sim.node("h0").health), (2, Health::Healthy), "{fault}");
        }
    }
}
