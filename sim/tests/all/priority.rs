//! Who goes first, who is preempted, and for whom room is held. Each host has four cores.

use moorline::RestartPolicy;
use moorline_kernel::api::{Reply, Request};

use super::placement::{hosts, places, work};
use super::*;

fn names(sim: &Sim) -> Vec<String> {
    let mut names: Vec<_> = sim.running().into_iter().map(|run| run.workload).collect();
    names.sort();
    names
}

fn preempted(sim: &Sim) -> u64 {
    sim.coverage().counts().find(|(name, _)| *name == "state/instance-preempted").unwrap().1
}

fn urgent(cpu: f64) -> Workload {
    work("urgent").cpu(cpu).priority(10).preempt(true)
}

/// It ends by itself after a second.
fn job(name: &str, cpu: f64) -> Workload {
    work(name).cpu(cpu).env("SIM", "finish").restart(RestartPolicy::Never)
}

/// Four one-core jobs a second, which never leave the host empty. Returns how long `big` waited.
fn wait_behind_a_stream(big: Workload) -> Duration {
    let mut sim = hosts(1);
    // The stream is the older workload, and so goes first among equals.
    sim.apply(job("stream", 1.0).replicas(0)).unwrap();
    sim.apply(job("impossible", 5.0).priority(100)).unwrap();
    let mut asked = None;
    for count in 1..1000 {
        sim.act(&format!("scale name=stream replicas={count}").parse().unwrap());
        if count == 20 {
            assert!(sim.running().len() >= 3, "the impossible job is in the way");
            asked = Some(sim.now());
            sim.apply(big.clone()).unwrap();
        }
        for _ in 0..5 {
            sim.run_for(Duration::from_millis(50)).unwrap();
            if !places(&sim, "big").is_empty() {
                let waited = sim.now() - asked.unwrap();
                sim.run_until(secs(3), |sim| places(sim, "stream").len() == 4).unwrap();
                assert_eq!(preempted(&sim), 0);
                return waited;
            }
        }
    }
    panic!("it starves");
}

#[test]
fn a_large_job_behind_a_stream_of_small_ones_has_a_bounded_wait_and_an_impossible_one_blocks_nobody() {
    assert!(wait_behind_a_stream(job("big", 4.0).priority(10)) < secs(2));
    assert!((secs(30)..secs(33)).contains(&wait_behind_a_stream(job("big", 4.0))));
}

#[test]
fn one_eviction_makes_room_and_the_room_is_held_while_small_work_keeps_arriving() {
    let mut sim = hosts(1);
    for (name, cpu) in [("a", 2.0), ("b", 1.0), ("c", 0.5)] {
        sim.deploy(work(name).cpu(cpu).stop_grace(secs(8)));
    }
    sim.say("runtime node=h0 fault=ignore-stops");
    sim.apply(urgent(2.5)).unwrap();
    for number in 0..4 {
        // Each would fit in the half core that is free. The last even has the same priority.
        sim.apply(work(&format!("small{number}")).cpu(0.5).priority(if number == 3 { 10 } else { 0 }))
            .unwrap();
        sim.run_for(secs(1)).unwrap();
    }
    for (name, why) in
        [("small0", "1 host is holding room for `urgent`"), ("urgent", "room is held for it on h0")]
    {
        let summary = sim.explain(name, None).unwrap().summary;
        assert!(summary.contains(why), "{summary}");
    }

    // A new leader finds the same room.
    sim.crash("c0");
    sim.restart("c0");
    sim.say("runtime node=h0 fault=none");
    sim.run_for(secs(600)).unwrap();
    assert_eq!((names(&sim), preempted(&sim)), (["b", "c", "urgent"].map(String::from).into(), 1));
}

#[test]
fn the_fewest_victims_of_the_lowest_priority_are_taken_and_go_elsewhere_if_they_can() {
    let mut sim = hosts(4);
    sim.deploy(work("many").cpu(1.0).replicas(4).priority(-5).host("h0"));
    sim.deploy(work("dear").cpu(4.0).priority(5).host("h1"));
    sim.deploy(work("cheap").cpu(3.0).priority(1).prefer("name == h2"));
    sim.deploy(work("safe").cpu(1.0).priority(-9).preemptible(false).host("h3"));
    sim.deploy(urgent(4.0));
    assert_eq!(
        (places(&sim, "urgent"), places(&sim, "cheap"), preempted(&sim)),
        (vec!["h2".into()], vec!["h3".into()], 1)
    );
}

#[test]
fn nothing_is_preempted_without_leave_or_by_an_equal_or_in_vain() {
    let mut sim = hosts(2);
    sim.deploy(work("low").cpu(2.0).replicas(4));
    let before = sim.running();
    sim.apply(work("polite").cpu(2.0).priority(5)).unwrap();
    sim.apply(work("equal").cpu(2.0).preempt(true)).unwrap();
    sim.apply(urgent(5.0)).unwrap();
    sim.run_for(secs(120)).unwrap();
    assert_eq!(sim.running(), before);

    // Room that comes free goes to the highest priority that fits.
    sim.say("scale name=low replicas=3");
    sim.run_for(secs(5)).unwrap();
    assert_eq!(names(&sim), ["low", "low", "low", "polite"]);
}

#[test]
fn a_host_that_refuses_the_preemptor_loses_its_work_only_once() {
    let mut sim = hosts(2);
    sim.say("disable node=h0");
    sim.deploy(work("low").cpu(4.0));
    sim.apply(urgent(4.0).named("picky")).unwrap();
    sim.run_for(secs(3600)).unwrap();
    assert_eq!((names(&sim), preempted(&sim)), (vec!["low".into()], 1));
}

#[test]
fn an_update_that_grows_preempts_and_a_preemptor_spares_its_own_company() {
    let mut sim = hosts(1);
    sim.deploy(urgent(1.0));
    sim.deploy(work("low").cpu(3.0));
    sim.apply(urgent(2.0).exclusive()).unwrap();
    sim.run_for(secs(60)).unwrap();
    assert_eq!(
        (names(&sim), preempted(&sim), sim.instances().unwrap()[1].revision),
        (vec!["urgent".into()], 1, 2)
    );

    sim.apply(work("top").cpu(3.0).priority(20).preempt(true).together_with("urgent")).unwrap();
    sim.run_for(secs(60)).unwrap();
    assert_eq!(preempted(&sim), 1);
}

#[test]
fn waiting_work_is_woken_by_the_change_and_costs_nothing_meanwhile() {
    let mut sim = hosts(1);
    sim.deploy(work("first").cpu(4.0));
    sim.apply(work("second").cpu(4.0).priority(1)).unwrap();
    sim.run_for(secs(5)).unwrap();
    let stored = sim.disk_bytes("c0");
    sim.run_for(secs(3600)).unwrap();
    assert_eq!(sim.disk_bytes("c0"), stored);
    sim.act(&"unload name=first".parse().unwrap());
    sim.run_until(secs(11), |sim| sim.running().is_empty()).unwrap();
    sim.run_until(Duration::from_millis(200), |sim| names(sim) == ["second"]).unwrap();
}

#[test]
fn a_dry_run_names_the_very_victims() {
    let mut sim = hosts(3);
    sim.deploy(work("low").cpu(1.0).replicas(12));
    let before = sim.instances().unwrap();
    let specs = vec![urgent(2.0).into_spec().unwrap()];
    let Ok(Reply::Applied(mut applied)) =
        sim.call(Request::Apply { specs, force: false, dry_run: true, terms: None })
    else {
        panic!()
    };
    let summary = applied.remove(0).placement.unwrap().explanation.unwrap().summary;
    sim.apply(urgent(2.0)).unwrap();
    sim.run_for(secs(2)).unwrap();
    let gone: Vec<_> =
        sim.instances().unwrap().into_iter().filter(|i| i.node.is_none()).map(|i| i.replica).collect();
    let wanted = format!("preempt low/{}, low/{} on {}", gone[1], gone[0], places(&sim, "urgent")[0]);
    assert!(summary.ends_with(&wanted), "{summary}; {wanted}");
    // Any other host would lose an instance that is older than both.
    let youngest = |host| Vec::from_iter(before.iter().filter(|i| i.node == host).map(|i| i.replica).skip(2));
    assert_eq!(Some(gone), before.iter().map(|i| youngest(i.node)).max());
}

#[test]
fn a_new_leader_preempts_nothing_until_it_has_heard_the_hosts() {
    let mut sim = hosts(2);
    sim.deploy(work("low").cpu(4.0).host("h0"));
    sim.crash("c0");
    sim.pause("h1", secs(2));
    sim.restart("c0");
    sim.deploy(urgent(4.0));
    assert_eq!((places(&sim, "urgent"), preempted(&sim)), (vec!["h1".into()], 0));
}

#[test]
fn a_follower_preempts_once_its_company_has_arrived_however_many_others_hold_room() {
    let mut sim = hosts(2);
    sim.deploy(work("low").cpu(3.0).host("h0"));
    sim.deploy(work("lasting").cpu(0.01).replicas(400).host("h1"));
    sim.apply(work("patient").cpu(0.01).replicas(300).priority(10).host("h1")).unwrap();
    sim.apply(urgent(3.0).together_with("db")).unwrap();
    sim.run_for(secs(60)).unwrap();
    sim.apply(work("db").host("h0")).unwrap();
    sim.run_for(secs(5)).unwrap();
    assert_eq!((places(&sim, "urgent"), preempted(&sim)), (vec!["h0".into()], 1));
}

#[test]
fn a_wait_for_work_that_never_ends_does_not_keep_equals_out_however_long_it_lasts() {
    let mut sim = hosts(1);
    sim.deploy(work("low").cpu(3.0).priority(-1));
    sim.apply(work("large").cpu(4.0)).unwrap();
    sim.run_for(secs(60)).unwrap();
    // Whatever has it looked at again.
    sim.apply(work("large").cpu(4.0).replicas(2)).unwrap();
    sim.run_for(secs(1)).unwrap();
    sim.apply(work("small").cpu(1.0)).unwrap();
    sim.run_for(secs(1)).unwrap();
    assert_eq!(names(&sim), ["low", "small"]);
}

#[test]
fn a_second_replica_behind_such_a_wait_keeps_no_equal_out_either() {
    let mut sim = hosts(1);
    sim.deploy(work("low").cpu(3.0).priority(-1));
    sim.apply(work("large").cpu(2.0).replicas(2)).unwrap();
    sim.run_for(secs(60)).unwrap();
    sim.apply(work("large").cpu(2.0).replicas(3)).unwrap();
    sim.run_for(secs(1)).unwrap();
    sim.apply(work("small").cpu(1.0)).unwrap();
    sim.run_for(secs(1)).unwrap();
    assert_eq!(names(&sim), ["low", "small"]);
}

#[test]
fn a_second_replica_preempts_nothing_while_the_first_still_waits_on_that_host() {
    let mut sim = hosts(1);
    sim.deploy(work("safe").cpu(3.0).preemptible(false));
    sim.deploy(work("weak").cpu(1.0));
    sim.apply(urgent(2.0).replicas(2)).unwrap();
    sim.run_for(secs(60)).unwrap();
    assert_eq!((names(&sim), preempted(&sim)), (["safe", "weak"].map(String::from).into(), 0));

    sim.say("unload name=safe");
    sim.run_for(secs(60)).unwrap();
    assert_eq!((names(&sim), preempted(&sim)), (["urgent", "urgent"].map(String::from).into(), 1));
}

#[test]
fn nothing_is_preempted_for_a_package_until_the_cache_has_room_for_it() {
    for verb in ["apply replicas=1", "submit ms=900000"] {
        let mut sim = Sim::new(Setup::new(1).hosts(0));
        for line in
            ["name=first package=app priority=9", "name=second package=ci priority=9", "name=victim cpu=3"]
        {
            sim.say(&format!("apply {line} replicas=1"));
            sim.run_for(secs(1)).unwrap();
        }
        sim.say(&format!("{verb} name=urgent cpu=2 priority=5 preempt=true package=backup"));
        sim.run_for(secs(600)).unwrap();
        assert_eq!(
            (names(&sim), preempted(&sim)),
            (["first", "second", "victim"].map(String::from).into(), 0)
        );

        sim.say("unload name=second");
        sim.run_for(secs(20)).unwrap();
        assert_eq!(
            (names(&sim), preempted(&sim)),
            (["first", "urgent"].map(String::from).into(), 1),
            "{verb}"
        );
    }
}

#[test]
fn an_update_whose_two_packages_do_not_fit_the_cache_stops_the_old_one_first() {
    let mut sim = Sim::new(Setup::new(1).hosts(0));
    for line in ["name=first package=app", "name=second package=ci", "name=second version=2 package=backup"] {
        sim.say(&format!("apply {line} replicas=1"));
        sim.run_for(secs(20)).unwrap();
    }
    let second = sim.instances().unwrap().remove(1);
    assert_eq!((names(&sim), second.revision), (["first", "second"].map(String::from).into(), 2));
}

#[test]
fn a_victim_s_package_counts_as_gone_from_the_cache() {
    let mut sim = Sim::new(Setup::new(1).hosts(0));
    for line in ["name=first package=app priority=9", "name=victim package=ci"] {
        sim.say(&format!("apply {line} replicas=1"));
        sim.run_for(secs(1)).unwrap();
    }
    sim.say("apply name=urgent replicas=1 cpu=2 priority=5 preempt=true package=backup");
    sim.run_for(secs(20)).unwrap();
    assert_eq!((names(&sim), preempted(&sim)), (["first", "urgent"].map(String::from).into(), 1));
}

#[test]
fn a_job_that_a_full_disk_refused_preempts_there_once_the_disk_works() {
    let mut sim = hosts(1);
    sim.say("disk node=h0 fault=full");
    sim.say("submit name=urgent ms=900000 cpu=2 priority=5 preempt=true");
    sim.run_for(secs(60)).unwrap();
    let reason = sim.jobs().unwrap().remove(0).reason.unwrap();
    assert!(reason.contains("it was refused") && reason.contains("disk"), "{reason}");

    // Work that outranks the job takes the host first, and then gives up its rank.
    sim.apply(work("victim").cpu(4.0).priority(9)).unwrap();
    sim.say("disk node=h0 fault=none");
    sim.run_until(secs(60), |sim| names(sim) == ["victim"]).unwrap();
    sim.apply(work("victim").cpu(4.0)).unwrap();
    sim.run_for(secs(20)).unwrap();
    assert_eq!((names(&sim), preempted(&sim)), (vec!["urgent".into()], 1));
}

#[test]
fn a_job_that_two_owners_refuse_costs_its_victim_its_place_only_once() {
    let mut sim = fleet(4);
    for node in ["c0", "h0", "h2"] {
        sim.say(&format!("disable node={node}"));
    }
    sim.apply(work("victim").cpu(4.0).require("name == h3")).unwrap();
    sim.run_for(secs(1)).unwrap();
    sim.say("submit name=picky cpu=4 priority=5 preempt=true");
    sim.run_for(secs(1800)).unwrap();
    assert_eq!(preempted(&sim), 1);
    assert_eq!(names(&sim), ["victim"]);
}
