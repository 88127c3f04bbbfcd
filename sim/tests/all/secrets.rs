//! Who gets a secret. The built-in invariants check every value that is sent or used.

use moorline::{DataKeyInfo, ErrorCode, Peer};
use moorline_kernel::api::{NewSecret, Reply, Request, SecretRequest};
use moorline_kernel::limits;

use super::*;

const SET: &str = "set-secret name=db/password workload= list=[] quoted=false roll=false";

/// `h0` is paired, and `h1` and `h2` are pinned.
fn tiers(controllers: usize) -> Sim {
    let mut sim = Sim::new(Setup::new(1).controllers(controllers).hosts(3));
    let tiers = [("h0", Tier::Paired), ("h1", Tier::Pinned), ("h2", Tier::Pinned)];
    sim.apply_peers(tiers.map(|(name, tier)| Peer::new(name, tier))).unwrap();
    sim
}

fn keeper(replicas: u32) -> Workload {
    web(replicas).require("name not in c1, c2").secret("PASSWORD", "db/password")
}

fn data_key(sim: &mut Sim) -> (u32, u32) {
    let Ok(Reply::Vault(DataKeyInfo { oldest_generation, generation, .. })) =
        sim.call(Request::Secret(SecretRequest::DataKey))
    else {
        panic!("the leader did not answer");
    };
    (oldest_generation, generation)
}

fn fences(sim: &Sim) -> Vec<moorline::Fence> {
    sim.running().iter().map(|run| run.fence).collect()
}

#[test]
fn work_waits_for_its_secret_and_then_runs_only_on_pinned_hosts() {
    let mut sim = tiers(1);
    sim.apply(keeper(4).min_tier(Tier::Paired)).unwrap();
    assert!(sim.why_pending().contains("the secret `db/password` is not set"));
    sim.say(SET);
    assert_eq!(sim.places(), ["h1", "h1", "h2", "h2"]);

    sim.say("remove-secret name=db/password");
    sim.say("scale name=web replicas=5");
    assert!(sim.why_pending().contains("is not set"));
    assert_eq!(sim.running().len(), 4);
    let info = sim.secret("db/password").unwrap();
    let receipts: Vec<_> = info.receipts.iter().map(|receipt| (receipt.revision, receipt.removed)).collect();
    assert_eq!((info.present, info.revision, receipts), (false, 2, vec![(1, false), (2, true)]));
}

#[test]
fn limits_keep_a_secret_from_other_workloads_and_hosts() {
    let mut sim = tiers(1);
    sim.say("set-secret name=db/password workload=web list=[h0,h2] quoted=false roll=false");
    sim.deploy(keeper(2));
    sim.deploy(keeper(1).every_host());
    assert_eq!(sim.places(), ["h2"]);

    sim.apply(keeper(1).named("thief")).unwrap();
    assert!(sim.why_pending().contains("limited to other workloads"));
    sim.say("set-secret name=db/password workload= list=[h0] quoted=false roll=false");
    assert!(sim.why_pending().contains("not allowed one of its secrets"));
    assert_eq!(sim.places(), ["h2"]);
}

#[test]
fn a_host_that_is_demoted_between_the_placement_and_its_question_is_refused() {
    let mut sim = tiers(1);
    sim.say(SET);
    sim.say("disk node=h1 fault=slow");
    sim.pause("h1", secs(1));
    sim.apply(keeper(1).require("name == h1")).unwrap();
    sim.run_for(Duration::from_millis(100)).unwrap();
    sim.say("set-tier node=h1 tier=paired");
    sim.run_for(secs(10)).unwrap();
    let Ok(Reply::Instances(all)) = sim.call(Request::Instances { workload: None, ended: true }) else {
        panic!()
    };
    assert_eq!(
        all[0].reason.as_deref(),
        Some("refused: the secret `db/password` goes only to `pinned` hosts")
    );
    assert_eq!(sim.running(), []);
}

#[test]
fn a_host_reboots_offline_with_the_value_that_it_had_and_only_a_roll_replaces_it() {
    let mut sim = tiers(1);
    sim.say(SET);
    sim.deploy(keeper(1).require("name == h1").move_after(None));
    let before = fences(&sim);
    sim.say(SET);
    sim.isolate("h1");
    sim.power_off("h1");
    sim.restart("h1");
    sim.run_for(secs(5)).unwrap();
    assert_eq!(fences(&sim), before);

    sim.heal();
    sim.say(&SET.replace("roll=false", "roll=true"));
    sim.until_state(WorkloadState::Ready);
    assert!(fences(&sim) > before && sim.running().len() == 1);
}

#[test]
fn a_batch_with_one_stale_revision_or_one_bad_value_changes_nothing() {
    let mut sim = tiers(1);
    sim.say(SET);
    let mut set = |all: &[(&str, usize, Option<u64>)]| {
        let secret = |&(name, length, if_revision): &(&str, usize, _)| NewSecret {
            name: name.parse().unwrap(),
            value: vec![b'x'; length].into(),
            if_revision,
            workloads: None,
            hosts: None,
            roll: false,
        };
        sim.call(Request::Secret(SecretRequest::Set(all.iter().map(secret).collect()))).unwrap_err().code()
    };
    assert_eq!(set(&[("new", 1, Some(0)), ("db/password", 1, Some(0))]), ErrorCode::Conflict);
    assert_eq!(set(&[("new", 1, None), ("db/password", 1, Some(2))]), ErrorCode::Conflict);
    assert_eq!(set(&[("new", 1, None), ("new", 1, None)]), ErrorCode::Invalid);
    assert_eq!(set(&[("new", 1, None), ("empty", 0, None)]), ErrorCode::Invalid);
    assert_eq!(set(&[("new", limits::SECRET_BYTES + 1, None)]), ErrorCode::Limit);
    assert_eq!(["new", "db/password"].map(|name| sim.secret(name).unwrap().revision), [0, 1]);
}

#[test]
fn only_the_latest_receipts_are_kept_oldest_first() {
    let mut sim = tiers(1);
    (0..70).for_each(|_| sim.say(SET));
    let revisions: Vec<_> =
        sim.secret("db/password").unwrap().receipts.iter().map(|receipt| receipt.revision).collect();
    assert_eq!(revisions, Vec::from_iter(7..=70));
}

#[test]
fn a_rotation_finishes_whenever_its_leader_loses_power() {
    for (controllers, after_us) in
        [1, 3].into_iter().flat_map(|count| (0..12).map(move |step| (count, step * 1000)))
    {
        let mut sim = tiers(controllers);
        // More than one step can move.
        for number in 0..if (controllers, after_us) == (1, 4000) { 1000 } else { 1 } {
            sim.act(&SET.replace("db/password", &format!("s{number}")).parse().unwrap());
        }
        sim.say(SET);
        sim.call(Request::Secret(SecretRequest::Rotate)).unwrap();
        sim.run_for(Duration::from_micros(after_us)).unwrap();
        let leader = sim.leader().unwrap().to_owned();
        sim.power_off(&leader);
        sim.settle().unwrap();
        assert_eq!(data_key(&mut sim), (2, 2));
        assert_eq!(sim.deploy(keeper(1)).len(), 1);
    }
}

#[test]
fn a_new_controller_reads_every_secret_and_a_removal_rotates_the_key() {
    let mut sim = tiers(1);
    sim.say(SET);
    sim.say("add-controller node=h1");
    sim.run_for(secs(5)).unwrap();
    assert_eq!(data_key(&mut sim), (1, 1));
    sim.say("remove-controller node=c0");
    sim.run_for(secs(10)).unwrap();
    assert_eq!((data_key(&mut sim), sim.leader()), ((2, 2), Some("h1")));
    assert_eq!(sim.deploy(keeper(2)).len(), 2);
}

#[test]
fn what_runs_stays_when_its_secret_is_taken_away_and_nothing_starts_with_that_again() {
    for withhold in ["remove-secret name=db/password", "set-tier node=h1 tier=paired"] {
        let mut sim = tiers(1);
        sim.say(SET);
        let before = sim.deploy(keeper(1).require("name == h1"));
        let remove =
            SecretRequest::Remove { name: "db/password".parse().unwrap(), if_revision: None, force: false };
        assert_eq!(sim.call(Request::Secret(remove)).unwrap_err().code(), ErrorCode::Conflict);
        sim.say(withhold);
        assert_eq!(sim.running(), before);

        // The host alone has to know better, even after a restart.
        sim.isolate("h1");
        sim.power_off("h1");
        sim.restart("h1");
        sim.run_for(secs(10)).unwrap();
        assert_eq!(sim.running(), [], "{withhold}");
    }
}
