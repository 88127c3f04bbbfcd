//! Rules, strategies, devices, `explain` and `rebalance`. Hosts with odd numbers have two GPUs of 12 GiB.

use std::collections::BTreeMap;

use moorline::{FactValue, Origin, Strategy, Update};
use moorline_kernel::api::{Reply, Request};

use super::*;

pub fn hosts(count: usize) -> Sim {
    let mut sim = fleet(count);
    sim.say("disable node=c0");
    sim
}

pub fn work(name: &str) -> Workload {
    Workload::process(name, ["run"])
}

pub fn places(sim: &Sim, workload: &str) -> Vec<String> {
    sim.running().into_iter().filter(|run| run.workload == workload).map(|run| run.node).collect()
}

/// How many instances each host in use has, in order.
fn counts(sim: &Sim) -> Vec<usize> {
    let mut counts = BTreeMap::<_, usize>::new();
    sim.places().into_iter().for_each(|node| *counts.entry(node).or_default() += 1);
    let mut counts: Vec<_> = counts.into_values().collect();
    counts.sort();
    counts
}

#[test]
fn six_workloads_of_one_group_spread_evenly_and_pack_onto_the_fewest_hosts() {
    for (strategy, expected) in [(None, vec![2, 2, 2]), (Some(Strategy::Pack), vec![2, 4])] {
        let mut sim = hosts(3);
        for number in 0..6 {
            sim.deploy(
                strategy
                    .into_iter()
                    .fold(work(&format!("w{number}")).cpu(1.0).spread_group("six"), Workload::strategy),
            );
        }
        assert_eq!(counts(&sim), expected);
    }
    // It is the group that is spread, and not only the load.
    let mut sim = hosts(3);
    sim.deploy(work("ballast").replicas(9).host("h0"));
    (0..6).for_each(|number| drop(sim.deploy(work(&format!("w{number}")).spread_group("six"))));
    assert_eq!(counts(&sim), [2, 2, 11]);
}

#[test]
fn overlapping_preferences_give_one_stable_result() {
    let mut sim = hosts(4);
    let rules = ["zone == b", "name in h1, h2", "gpu.count >= 1", "name != h3"];
    let before = sim.deploy(rules.into_iter().fold(work("w").replicas(3), Workload::prefer));
    assert_eq!(sim.places(), ["h1"; 3]);
    assert_eq!(sim.rebalance().unwrap(), []);
    sim.run_for(secs(3600)).unwrap();
    assert_eq!(sim.running(), before);
}

#[test]
fn gpu_work_starts_at_once_beside_a_busy_gpu_host() {
    let mut sim = hosts(10);
    let busy = sim.deploy(work("busy").gpu(2.0))[0].node.clone();
    sim.apply(work("next").gpu(1.0)).unwrap();
    sim.run_until(Duration::from_millis(200), |sim| sim.running().len() == 2).unwrap();
    assert_ne!(places(&sim, "next"), [busy]);
}

#[test]
fn gpus_are_given_device_by_device_and_shares_pack() {
    let mut sim = hosts(4);
    sim.apply(work("large").gpu_memory(24 << 30)).unwrap();
    assert!(sim.why_pending().contains("4 hosts are short of 24.0 GiB of one GPU"));
    let lack = sim.explain("large", None).unwrap().nearest[0].lacks[0].clone();
    assert_eq!((&*lack.resource, lack.needed / lack.free), ("gpu_memory", 2.0));
    sim.say("unload name=large");
    // What has run before is no reason to break into a second device.
    sim.deploy(work("earlier").gpu(0.6).replicas(2));
    sim.say("unload name=earlier");

    let thirds = sim.deploy(work("thirds").gpu_memory(4 << 30).replicas(3));
    assert!(thirds.iter().all(|run| (&run.node, &run.gpus) == (&thirds[0].node, &thirds[0].gpus)));
    sim.deploy(work("pair").gpu(2.0).gpu_model("SIM"));
    sim.deploy(work("most").gpu(0.6));
    sim.apply(work("half").gpu(0.5)).unwrap();
    sim.run_for(secs(1)).unwrap();
    assert_eq!(
        sim.explain("half", None).unwrap().nearest[0].lacks[0].message,
        "needs 0.5 of one GPU; it has at most 0.4 free on one"
    );

    let mut sim = hosts(4);
    sim.deploy(work("apart").gpu(0.25).replicas(4).strategy(Strategy::Spread));
    let mut devices: Vec<_> = sim.running().into_iter().map(|run| (run.node, run.gpus)).collect();
    devices.dedup();
    assert_eq!(devices.len(), 4);
}

#[test]
fn work_without_a_gpu_does_not_strand_one() {
    let mut sim = hosts(2);
    sim.deploy(work("model").gpu(0.5).cpu(1.0));
    sim.deploy(work("ballast").cpu(2.0).host("h0"));
    sim.deploy(work("plain").cpu(2.0));
    assert_eq!(places(&sim, "plain"), ["h0"]);
}

#[test]
fn the_operators_labels_win_and_a_rule_can_insist_on_them() {
    let mut sim = hosts(2);
    sim.apply(work("w").require("operator:zone == a")).unwrap();
    assert!(sim.why_pending().contains("2 hosts are not matching `operator:zone == a`"));
    sim.say("label node=h1 key=zone value=a");
    assert_eq!(sim.places(), ["h1"]);
    let fact =
        |sim: &mut Sim| sim.node("h1").facts.remove("zone").map(|fact| (fact.value, fact.origin)).unwrap();
    assert_eq!(fact(&mut sim), (FactValue::Text("a".into()), Origin::Operator));
    sim.say("label node=h1 key=zone value=");
    assert_eq!(
        (fact(&mut sim), sim.places()),
        ((FactValue::Text("b".into()), Origin::Claimed), vec!["h1".into()])
    );
}

#[test]
fn a_reserved_host_takes_only_work_that_asks_for_it() {
    let mut sim = hosts(2);
    sim.say("label node=h1 key=reserved value=ml");
    sim.say("label node=h0 key=reserved value=False");
    sim.deploy(work("plain").replicas(2).require("reserved != web"));
    sim.deploy(work("other").replicas(2).prefer("reserved == web"));
    sim.deploy(work("agent").every_host());
    assert_eq!(sim.places(), ["h0"; 5]);
    sim.deploy(work("ml").require("reserved == ml"));
    sim.deploy(work("named").host(sim.id("h1")));
    sim.deploy(work("agent").every_host().prefer("reserved exists"));
    assert_eq!(counts(&sim), [3, 5]);
}

#[test]
fn work_stays_apart_whichever_comes_first_and_follows_its_company() {
    let mut sim = hosts(3);
    sim.apply(work("cache").together_with("db")).unwrap();
    assert!(sim.why_pending().contains("3 hosts are without `db`"));
    sim.deploy(work("db").apart_from("noisy").host("h0"));
    sim.deploy(work("noisy").replicas(4).require("name != h2"));
    assert_eq!((places(&sim, "cache"), places(&sim, "noisy")), (vec!["h0".into()], vec!["h1".into(); 4]));

    sim.deploy(work("db").apart_from("noisy").require("name != h0"));
    sim.run_for(secs(5)).unwrap();
    assert_eq!([places(&sim, "db"), places(&sim, "cache")], [["h2"]; 2]);

    sim.apply(work("single").replicas(4).apart_from("single")).unwrap();
    assert!(sim.why_pending().contains("3 hosts are running `single`, which it must be apart from"));
}

#[test]
fn a_replica_returns_to_the_host_that_has_its_cache() {
    let mut sim = hosts(3);
    let first = sim.deploy(work("w").cpu(1.0))[0].node.clone();
    sim.say("stop name=w");
    sim.apply(work("ballast").cpu(2.0).host(&first)).unwrap();
    sim.run_for(secs(2)).unwrap();
    sim.say("start name=w");
    assert_eq!(places(&sim, "w"), [first]);
}

#[test]
fn explain_gives_the_removed_hosts_the_nearest_misses_and_the_score_in_parts() {
    let mut sim = hosts(5);
    for (host, cpu) in [("h0", 3.5), ("h2", 2.0), ("h4", 3.0)] {
        sim.deploy(work(&format!("on-{host}")).cpu(cpu).host(host));
    }
    let big = work("big").cpu(2.5).require("zone == a");
    sim.apply(big.clone()).unwrap();
    sim.run_for(secs(1)).unwrap();
    let why = sim.explain("big", None).unwrap();
    let removed: Vec<_> =
        why.removed.iter().map(|r| format!("{}: {}", r.reason, r.hosts.join(" "))).collect();
    assert_eq!(removed, ["disabled: c0", "not matching `zone == a`: h1 h3", "short of cpu: h0 h2 h4"]);
    let nearest: Vec<_> =
        why.nearest.iter().map(|miss| (&*miss.name, miss.lacks[0].needed, miss.lacks[0].free)).collect();
    assert_eq!((nearest, &why.winner), (vec![("h2", 2.5, 2.0), ("h4", 2.5, 1.0), ("h0", 2.5, 0.5)], &None));

    // A dry run counts the room that its own replicas take, and changes nothing.
    let specs = [big.cpu(1.0).replicas(2), work("rest").cpu(1.0).replicas(2).require("zone == a")];
    let specs = specs.map(|workload| workload.into_spec().unwrap()).into();
    let Ok(Reply::Applied(applied)) =
        sim.call(Request::Apply { specs, force: false, dry_run: true, terms: None })
    else {
        panic!()
    };
    let [big, rest] = [0, 1].map(|at| applied[at].placement.clone().unwrap());
    assert_eq!([big.fitting, big.waiting, rest.fitting, rest.waiting], [2, 0, 1, 1]);
    let explanation = big.explanation.unwrap();
    let shares = [explanation.winner, explanation.runner_up]
        .map(Option::unwrap)
        .map(|host| (host.name, host.score.iter().find(|part| part.name == "share-reserved").unwrap().value));
    assert_eq!(shares, [("h2".into(), 0.75), ("h4".into(), 1.0)]);
    assert!(rest.explanation.unwrap().summary.contains("3 hosts are short of cpu (most free: 0.5)"));
    sim.run_for(secs(5)).unwrap();
    assert_eq!(sim.running().len(), 3);
}

#[test]
fn rebalance_evens_out_a_cluster_within_the_update_limits_and_only_on_request() {
    let mut sim = hosts(3);
    ["h1", "h2"].into_iter().for_each(|host| sim.say(&format!("disable node={host}")));
    sim.deploy(work("web").replicas(9).update(Update::default().max_surge(1)));
    sim.deploy(work("db").replicas(3).exclusive());
    ["h1", "h2"].into_iter().for_each(|host| sim.say(&format!("enable node={host}")));
    sim.run_for(secs(600)).unwrap();
    assert_eq!(counts(&sim), [12]);

    sim.invariant("limits", |sim| {
        let of =
            |name: &str| sim.running().into_iter().filter(|run| run.workload == name).collect::<Vec<_>>();
        let serving = |name| of(name).iter().filter(|run| run.serving).count();
        let kept = serving("web") >= 9 && of("web").len() <= 10 && serving("db") >= 2 && of("db").len() <= 3;
        kept.then_some(()).ok_or_else(|| format!("{:?}", sim.running()))
    });
    assert_eq!(sim.rebalance().unwrap().len(), 8);
    // The moves are in the ledger, so the next leader finishes them.
    sim.crash("c0");
    sim.restart("c0");
    sim.run_for(secs(30)).unwrap();
    assert_eq!((counts(&sim), places(&sim, "db")), (vec![4; 3], ["h0", "h1", "h2"].map(String::from).into()));
    assert_eq!(sim.rebalance().unwrap(), []);
}

#[test]
fn a_rule_about_a_number_and_an_update_with_nowhere_to_go_are_explained() {
    let mut sim = hosts(1);
    sim.deploy(work("w"));
    sim.apply(work("w").require("memory.total >= 32GiB")).unwrap();
    sim.run_for(secs(1)).unwrap();
    assert!(
        sim.instances().unwrap()[0]
            .reason
            .as_ref()
            .unwrap()
            .starts_with("its replacement waits: cannot place")
    );
    let lack = &sim.explain("w", None).unwrap().nearest[0].lacks[0];
    assert_eq!(lack.message, "needs `memory.total >= 32GiB`; it has 8.0 GiB (claimed)");
}

#[test]
fn a_long_queue_is_woken_in_order_until_the_room_is_used() {
    let mut sim = hosts(1);
    sim.deploy(work("first").cpu(4.0));
    let queue = (0..2500).map(|n| work(&format!("q{n}")).cpu(if n < 2400 { 3.0 } else { 1.0 }));
    let specs = queue.map(|workload| workload.into_spec().unwrap()).collect();
    sim.call(Request::Apply { specs, force: false, dry_run: false, terms: None }).unwrap();
    sim.say("unload name=first");
    assert_eq!(sim.running().into_iter().map(|run| run.workload).collect::<Vec<_>>(), ["q0", "q2400"]);
}

#[test]
fn a_new_leader_hears_its_hosts_before_it_says_what_to_move() {
    let mut sim = hosts(2);
    sim.say("disable node=h1");
    sim.deploy(work("web").replicas(20));
    sim.say("enable node=h1");
    sim.crash("c0");
    sim.restart("c0");
    assert_eq!(sim.rebalance().unwrap().len(), 10);
}
