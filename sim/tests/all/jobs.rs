//! Claims, attempts and the queue. The built-in invariants hold every step to a model of the queue.

use moorline::{ErrorCode, JobInfo, JobState};
use moorline_kernel::api::{JobRequest, Reply, Request};

use super::*;

/// Hosts that run two jobs at once, and a controller that runs none.
fn pool(hosts: usize) -> Sim {
    let mut sim = fleet(hosts);
    sim.say("disable node=c0");
    sim
}

fn job(sim: &mut Sim, id: usize) -> JobInfo {
    sim.jobs().unwrap().into_iter().find(|job| job.id.get() == id as u64).unwrap()
}

fn summary(sim: &mut Sim, id: usize) -> (JobState, u32, Vec<String>) {
    let job = job(sim, id);
    (job.state, job.attempts, job.claims.into_iter().map(|claim| claim.node_name).collect())
}

fn states(sim: &mut Sim) -> Vec<JobState> {
    sim.jobs().unwrap().iter().map(|job| job.state).collect()
}

fn on(hosts: &[&str]) -> Vec<String> {
    hosts.iter().map(|host| host.to_string()).collect()
}

#[test]
fn a_healthy_job_that_lasts_ten_leases_is_renewed_by_itself_and_runs_once() {
    let mut sim = pool(1);
    sim.say("submit ms=20000 lease_s=2");
    sim.run_for(secs(21)).unwrap();
    assert_eq!(summary(&mut sim, 1), (JobState::Succeeded, 1, on(&["h0"])));
}

#[test]
fn a_frozen_hosts_result_does_not_replace_anothers_and_the_host_takes_new_work() {
    let mut sim = pool(2);
    sim.say("disable node=h1");
    sim.say("submit ms=3000 lease_s=2");
    sim.say("enable node=h1");
    sim.pause("h0", secs(12));
    sim.run_for(secs(10)).unwrap();
    let settled = job(&mut sim, 1);
    assert_eq!(summary(&mut sim, 1), (JobState::Succeeded, 2, on(&["h0", "h1"])));

    sim.run_for(secs(10)).unwrap();
    sim.say("submit require=name==h0");
    assert_eq!((job(&mut sim, 1), summary(&mut sim, 2)), (settled, (JobState::Succeeded, 1, on(&["h0"]))));
}

#[test]
fn a_job_that_finishes_and_one_that_is_cancelled_during_a_partition_both_settle_after_it() {
    let mut sim = pool(1);
    sim.say("submit ms=3000 lease_s=60");
    sim.say("submit ms=900000 lease_s=60");
    sim.isolate("h0");
    sim.say("cancel-job back=0");
    sim.run_for(secs(30)).unwrap();
    assert_eq!((states(&mut sim), sim.running().len()), (vec![JobState::Running, JobState::Cancelled], 1));

    sim.heal();
    sim.run_for(secs(15)).unwrap();
    assert_eq!(summary(&mut sim, 1), (JobState::Succeeded, 1, on(&["h0"])));
    assert_eq!(
        (job(&mut sim, 2).state, sim.running(), sim.node("h0").jobs),
        (JobState::Cancelled, vec![], 0)
    );
}

#[test]
fn a_stale_token_is_refused_even_where_the_job_is_claimed_again_and_harms_nothing_beside_it() {
    let mut sim = pool(1);
    sim.say("submit ms=6000 lease_s=2");
    sim.say("submit name=steady ms=60000 lease_s=60");
    sim.isolate("h0");
    sim.run_for(secs(8)).unwrap();
    sim.heal();
    sim.run_for(secs(60)).unwrap();
    let again = job(&mut sim, 1);
    let Ok(Reply::Job(found)) = sim.call(Request::Job(JobRequest::Show(again.id))) else { panic!() };
    assert_eq!(
        found.1.unwrap(),
        moorline_kernel::model::Payload::of(again.claims[1].fence.to_string().as_bytes())
    );
    assert_eq!(summary(&mut sim, 1), (JobState::Succeeded, 2, on(&["h0", "h0"])));
    assert_eq!(summary(&mut sim, 2), (JobState::Succeeded, 1, on(&["h0"])));
}

#[test]
fn no_lease_runs_out_for_want_of_a_leader() {
    let mut sim = pool(1);
    sim.say("submit ms=40000 lease_s=2");
    sim.power_off("c0");
    sim.run_for(secs(10)).unwrap();
    sim.restart("c0");
    sim.run_for(secs(40)).unwrap();
    assert_eq!(summary(&mut sim, 1), (JobState::Succeeded, 1, on(&["h0"])));
}

#[test]
fn a_new_leader_gives_a_silent_host_time_to_dial_and_then_a_whole_lease() {
    let mut sim = pool(1);
    sim.say("submit ms=900000 lease_s=10");
    sim.power_off("h0");
    sim.crash("c0");
    sim.restart("c0");
    for (seconds, state) in [(12, JobState::Running), (3, JobState::Queued)] {
        sim.run_for(secs(seconds)).unwrap();
        assert_eq!(states(&mut sim), [state]);
    }
}

#[test]
fn a_host_loses_its_claims_when_it_is_no_longer_trusted_and_at_no_other_change_of_tier() {
    let mut sim = pool(1);
    sim.say("submit ms=900000 lease_s=60");
    for (tier, state) in
        [("pinned", JobState::Running), ("paired", JobState::Running), ("discovered", JobState::Queued)]
    {
        sim.say(&format!("set-tier node=h0 tier={tier}"));
        let job = job(&mut sim, 1);
        assert_eq!((job.state, job.claims.len()), (state, 1), "{tier}");
    }
}

#[test]
fn an_output_that_its_host_loses_costs_an_attempt_and_is_never_shown() {
    for (attempts, state) in [("attempts=1", JobState::Failed), ("", JobState::Succeeded)] {
        let mut sim = pool(1);
        sim.say(&format!("submit ms=2000 lease_s=600 large_output=true {attempts}"));
        sim.isolate("h0");
        sim.run_for(secs(5)).unwrap();
        sim.say("lose-outputs node=h0");
        sim.heal();
        sim.run_for(secs(120)).unwrap();
        let job = job(&mut sim, 1);
        let Ok(Reply::Job(found)) = sim.call(Request::Job(JobRequest::Show(job.id))) else { panic!() };
        let succeeded = state == JobState::Succeeded;
        assert_eq!((job.state, job.attempts), (state, 1 + u32::from(succeeded)));
        assert_eq!(found.1.is_some_and(|output| output.blob().is_some()), succeeded);
        assert!(succeeded || job.reason.unwrap().contains("its output could not be stored"));
    }
}

#[test]
fn what_each_kind_of_failure_costs() {
    let cases = [
        ("conduct=fail", JobState::Failed, 1, "code 1"),
        ("conduct=fail attempts=2", JobState::Failed, 2, "code 1"),
        ("conduct=stumble", JobState::Succeeded, 2, ""),
        ("conduct=stumble attempts=1", JobState::Failed, 1, "code 1"),
        ("conduct=kill-host", JobState::Failed, 3, "lost"),
        ("conduct=throttled", JobState::Failed, 3, "code 1"),
        ("ms=9000 timeout_s=2", JobState::Failed, 1, "timed out after 2s"),
    ];
    for (fields, state, attempts, reason) in cases {
        let mut sim = pool(1);
        sim.say(&format!("submit {fields}"));
        sim.run_for(secs(90)).unwrap();
        let job = job(&mut sim, 1);
        assert_eq!((job.state, job.attempts), (state, attempts), "{fields}");
        assert!(job.reason.unwrap_or_default().contains(reason), "{fields}");
        assert_eq!(
            count(&sim, "state/rate-limit-costs-no-attempt"),
            if fields.contains("throttled") { 20 } else { 0 }
        );
    }
}

#[test]
fn a_refusal_for_lack_of_room_costs_no_attempt() {
    let mut sim = pool(1);
    sim.say("submit count=2 ms=900000 lease_s=2 attempts=1");
    sim.say("runtime node=h0 fault=late-exits");
    sim.isolate("h0");
    sim.run_for(secs(5)).unwrap();
    sim.say("submit attempts=1");
    sim.heal();
    sim.run_for(secs(30)).unwrap();
    assert!(count(&sim, "state/claim-refused-for-lack-of-room") > 0);
    assert_eq!(summary(&mut sim, 3), (JobState::Succeeded, 1, on(&["h0"])));
}

#[test]
fn a_job_that_an_owner_refuses_goes_elsewhere_or_waits_and_holds_up_no_other() {
    let mut sim = pool(2);
    sim.say("submit name=picky count=9 ms=100");
    sim.say("submit name=picky require=name==h1");
    sim.run_for(secs(20)).unwrap();
    assert!((1..=9).all(|id| summary(&mut sim, id) == (JobState::Succeeded, 1, on(&["h0"]))));
    assert!(job(&mut sim, 10).reason.unwrap().contains("admission hook said: no"));
    assert_eq!(job(&mut sim, 10).attempts, 0);
}

#[test]
fn an_idle_host_that_refuses_a_job_does_not_keep_it_from_preempting_on_another() {
    let mut sim = pool(2);
    sim.apply(web(1).cpu(4.0).require("name == h0")).unwrap();
    sim.run_for(secs(1)).unwrap();
    sim.say("submit name=picky cpu=4 ms=100 priority=5 preempt=true");
    sim.run_for(secs(20)).unwrap();
    assert_eq!(summary(&mut sim, 1), (JobState::Succeeded, 1, on(&["h0"])));
    assert_eq!(sim.places(), ["h0"]);
}

#[test]
fn a_draining_host_finishes_what_it_holds_and_a_disabled_one_is_refused() {
    let mut sim = pool(2);
    sim.say("submit count=4 ms=20000 lease_s=2");
    sim.say("drain node=h0 deadline_s=1");
    sim.say("disable node=h1");
    sim.say("submit");
    assert!(sim.node("h0").blockers.is_empty() && sim.places() == ["h0", "h0"]);
    sim.run_for(secs(30)).unwrap();
    let mut all: Vec<_> = (1..=5)
        .map(|id| summary(&mut sim, id))
        .map(|(state, attempts, hosts)| (state.to_string(), attempts, hosts.concat()))
        .collect();
    all.sort();
    let expected = [
        ("queued", 0, ""),
        ("queued", 0, "h1"),
        ("queued", 0, "h1"),
        ("succeeded", 1, "h0"),
        ("succeeded", 1, "h0"),
    ];
    assert_eq!(all, expected.map(|(state, attempts, hosts)| (state.to_owned(), attempts, hosts.to_owned())));
}

#[test]
fn a_retirement_waits_for_jobs_and_lists_the_secrets_that_they_had() {
    let mut sim = pool(1);
    sim.say("set-tier node=h0 tier=pinned");
    sim.say("set-secret name=token workload= list=[] quoted=false roll=false");
    sim.say("submit secret=token ms=40000");
    sim.say("retire node=h0 lost=false");
    sim.run_for(secs(30)).unwrap();
    assert_eq!(sim.node("h0").status, moorline::Status::Retiring);
    sim.run_for(secs(20)).unwrap();
    let Ok(Reply::Nodes(nodes)) = sim.call(Request::Node { node: "h0".into() }) else { panic!() };
    assert_eq!(
        (nodes[0].status, nodes[0].retirement.clone().unwrap().secrets),
        (moorline::Status::Retired, Some(vec!["token".into()]))
    );
    assert_eq!(states(&mut sim), [JobState::Succeeded]);
}

#[test]
fn a_secret_goes_only_to_a_pinned_host_and_to_no_job_if_it_is_limited_to_workloads() {
    let mut sim = pool(1);
    sim.say("set-secret name=token workload= list=[] quoted=false roll=false");
    sim.say("submit name=deploy secret=token");
    assert!(job(&mut sim, 1).reason.unwrap().contains("below tier `pinned`"));
    sim.say("set-tier node=h0 tier=pinned");
    sim.say("set-secret name=token workload=web list=[] quoted=false roll=false");
    sim.say("submit name=web secret=token");
    assert_eq!(states(&mut sim), [JobState::Succeeded, JobState::Queued]);
    assert!(job(&mut sim, 2).reason.unwrap().contains("limited to workloads"));
}

#[test]
fn a_wide_job_waits_a_bounded_time_in_a_stream_of_narrow_ones_and_an_impossible_one_blocks_nobody() {
    for (priority, bound) in [(5, 6), (0, 40)] {
        let mut sim = pool(1);
        sim.say("submit name=impossible cpu=5 priority=9");
        sim.say("submit name=narrow cpu=1 ms=3000");
        // It is older than the stream, or more urgent, but never finds the host empty.
        sim.act(&format!("submit name=wide cpu=4 priority={priority}").parse().unwrap());
        sim.say("submit name=narrow cpu=1 ms=3000 count=200");
        sim.run_for(secs(bound)).unwrap();
        assert_eq!(
            states(&mut sim)[..3],
            [JobState::Queued, JobState::Succeeded, JobState::Succeeded],
            "{priority}"
        );
        assert!(job(&mut sim, 1).reason.unwrap().contains("short of cpu"));
        sim.run_for(secs(320)).unwrap();
        assert_eq!(job(&mut sim, 203).state, JobState::Succeeded);
    }
}

#[test]
fn jobs_and_workloads_share_one_order_of_priority() {
    let mut sim = pool(1);
    sim.say("submit name=narrow cpu=1 ms=3000");
    sim.say("submit name=narrow cpu=1 ms=3000 count=50");
    sim.apply(web(1).cpu(4.0).priority(1)).unwrap();
    sim.run_until(secs(4), |sim| sim.running().iter().any(|run| run.workload == "web")).unwrap();

    sim.say("submit name=urgent cpu=4 ms=5000 priority=2 preempt=true");
    assert_eq!(sim.running()[0].workload, "urgent");
    sim.apply(web(1).cpu(4.0).priority(3).preempt(true)).unwrap();
    sim.run_for(secs(2)).unwrap();
    assert_eq!((sim.running()[0].job, summary(&mut sim, 52)), (None, (JobState::Queued, 0, on(&["h0"]))));
}

#[test]
fn a_delay_outlasts_a_restart_and_no_jump_of_the_wall_clock_strands_it() {
    for (jump, due) in [(0, 60), (-1_000_000, 91)] {
        let mut sim = pool(1);
        sim.say("submit delay_s=60");
        sim.run_for(secs(28)).unwrap();
        sim.say(&format!("wall-jump node=c0 seconds={jump}"));
        sim.crash("c0");
        sim.restart("c0");
        sim.run_for(secs(due - 33)).unwrap();
        assert_eq!(states(&mut sim), [JobState::Queued]);
        sim.run_for(secs(5)).unwrap();
        assert_eq!(states(&mut sim), [JobState::Succeeded]);
    }
}

#[test]
fn a_key_and_a_full_queue_refuse_a_whole_batch_and_finished_jobs_are_pruned_by_count_and_age() {
    let mut sim = pool(1);
    sim.say("queue capacity=4 finished=3 keep_for_s=100");
    sim.say("submit key=k count=2 ms=5000");
    sim.say("submit key=k count=3 ms=5000");
    sim.say("submit key=k count=4 ms=1");
    sim.say("submit count=2");
    assert_eq!((sim.jobs().unwrap().len(), count(&sim, "state/queue-full")), (3, 1));
    sim.run_for(secs(50)).unwrap();
    sim.say("submit count=4");
    sim.run_for(secs(2)).unwrap();
    let ids = |sim: &mut Sim| Vec::from_iter(sim.jobs().unwrap().iter().map(|job| job.id.get()));
    assert_eq!((ids(&mut sim).len(), &ids(&mut sim)[..3]), (6, &[1, 2, 3][..]));
    sim.run_for(secs(70)).unwrap();
    assert!(ids(&mut sim).len() == 3 && ids(&mut sim)[0] > 3);
    let gone = sim.call(Request::Job(JobRequest::Show(moorline::JobId::new(1)))).unwrap_err();
    assert!(gone.code() == ErrorCode::NotFound && gone.message().contains("pruned"));
}

#[test]
fn a_long_stream_of_jobs_leaves_bounded_state() {
    let mut sim = pool(2);
    sim.say("queue capacity=1000 finished=20 keep_for_s=9000");
    let mut sizes = Vec::new();
    for _ in 0..6 {
        sim.say("submit count=500 handler=true large_output=true");
        sim.run_for(secs(400)).unwrap();
        sizes.push([sim.disk_bytes("c0"), sim.disk_bytes("h0")]);
    }
    assert!((0..2).all(|node| sizes[5][node] < sizes[1][node] * 11 / 10), "{sizes:?}");
    assert!(count(&sim, "state/blob-deleted") > 1000);
}

#[test]
fn blobs_that_nothing_names_are_deleted_though_no_leader_lasts_a_minute() {
    let mut sim = Sim::new(Setup::new(1).controllers(3).hosts(1));
    sim.trust_all().unwrap();
    sim.say("queue capacity=1000 finished=1 keep_for_s=9000");
    sim.say("submit count=6 large_output=true");
    for _ in 0..8 {
        sim.run_for(secs(30)).unwrap();
        let leader = sim.leader().unwrap().to_owned();
        sim.pause(&leader, secs(3));
    }
    assert!(count(&sim, "state/blob-deleted") > 0);
}

#[test]
fn blobs_that_were_accepted_outlive_the_controller_that_took_them() {
    let mut sim = Sim::new(Setup::new(1).controllers(3).hosts(1));
    sim.trust_all().unwrap();
    sim.act(
        &"submit package=app large_input=true large_output=true delay_s=5 require=name==h0".parse().unwrap(),
    );
    while sim.jobs().unwrap().is_empty() {}
    let leader = sim.leader().unwrap().to_owned();
    sim.power_off(&leader);
    sim.run_for(secs(30)).unwrap();
    let phases: Vec<_> = job(&mut sim, 1).phases.into_iter().map(|phase| phase.name).collect();
    assert_eq!(
        (states(&mut sim), phases),
        (vec![JobState::Succeeded], on(&["download", "execute", "upload", "submit"]))
    );
}

#[test]
fn a_revocation_stops_instances_and_jobs_and_reaches_a_host_that_was_cut_off() {
    for name in ["app", "alice"] {
        let mut sim = pool(2);
        sim.say("timing move_after_s=900 lease_s=900");
        sim.say("apply name=shipped replicas=2 package=app");
        sim.say("submit package=app ms=900000 count=6");
        sim.say("submit package=backup");
        sim.isolate("h1");
        sim.say(&format!("revoke-package name={name}"));
        sim.run_for(secs(5)).unwrap();
        assert_eq!(sim.places(), ["h1"; 3]);
        assert_eq!(states(&mut sim), [[JobState::Failed; 6].as_slice(), &[JobState::Succeeded]].concat());
        sim.heal();
        sim.run_for(secs(15)).unwrap();
        assert!(sim.running().is_empty() && sim.why_pending().contains("was revoked"));
    }
}

#[test]
fn a_host_takes_only_packages_that_its_owner_trusts() {
    let mut sim = pool(3);
    sim.say("submit package=backup require=name==h2");
    sim.say("submit package=app require=name==h2");
    assert_eq!(states(&mut sim), [JobState::Queued, JobState::Succeeded]);
    assert!(job(&mut sim, 1).reason.unwrap().contains("trusting none of the package's signers"));
}

#[test]
fn a_job_gets_its_secret_without_waiting_for_a_heartbeat() {
    let mut sim = pool(1);
    sim.say("set-tier node=h0 tier=pinned");
    sim.say("set-secret name=token workload= list=[] quoted=false roll=false");
    for id in 1..=5 {
        sim.say("submit secret=token");
        sim.run_for(Duration::from_millis(1230)).unwrap();
        let phases = job(&mut sim, id).phases;
        assert!(phases[0].name == "secret" && phases[0].seconds < 0.1, "{phases:?}");
    }
}

#[test]
fn a_timeout_does_not_start_over_with_its_host() {
    let mut sim = pool(1);
    sim.say("submit ms=13000 timeout_s=10");
    sim.run_for(secs(6)).unwrap();
    sim.crash("h0");
    sim.restart("h0");
    sim.run_for(secs(20)).unwrap();
    assert!(job(&mut sim, 1).reason.unwrap().contains("timed out after 10s"));
}

#[test]
fn kept_outputs_give_way_before_they_fill_the_room_for_blobs() {
    use moorline_kernel::limits::{ALL_BLOB_BYTES, BLOB_BYTES};
    let mut sim = pool(1);
    sim.say("submit count=12 huge_output=true");
    sim.run_for(secs(30)).unwrap();
    assert_eq!(states(&mut sim), [JobState::Succeeded; (ALL_BLOB_BYTES / 2 / BLOB_BYTES) as usize]);
}

#[test]
fn a_host_that_cannot_start_jobs_costs_them_nothing_and_they_fail_only_if_none_can() {
    let mut sim = pool(4);
    sim.say("runtime node=h0 fault=fail-starts");
    sim.say("submit count=100 ms=300");
    sim.run_for(secs(20)).unwrap();
    let jobs = sim.jobs().unwrap();
    assert!(jobs.iter().all(|job| (job.state, job.attempts) == (JobState::Succeeded, 1)), "{jobs:?}");
    assert!(sim.node("h0").problem.unwrap().message().contains("it cannot start"));

    sim.say("submit name=only require=name==h0");
    let last = job(&mut sim, 101);
    assert_eq!((last.state, last.attempts), (JobState::Failed, 0));
    assert!(last.reason.unwrap().contains("no host can start it"));
}

#[test]
fn a_host_that_fails_what_others_finish_gets_few_jobs_and_no_retry() {
    let mut sim = pool(4);
    sim.say("runtime node=h0 fault=fail-jobs");
    sim.say("submit count=100 ms=300 attempts=2");
    sim.run_for(secs(20)).unwrap();
    assert_eq!(states(&mut sim), [JobState::Succeeded; 100]);
    assert!(count(&sim, "fault/host-fails-every-job") <= 10);
    assert!(sim.node("h0").problem.is_some() && sim.node("h1").problem.is_none());
}

#[test]
fn a_key_holds_through_a_clock_that_jumps_and_a_burst_of_other_jobs() {
    let mut sim = pool(1);
    sim.say("queue capacity=100 finished=2 keep_for_s=600");
    sim.say("submit key=k");
    sim.say("wall-jump node=c0 seconds=172800");
    sim.say("submit count=20");
    sim.run_for(secs(580)).unwrap();
    sim.say("submit key=k");
    let kept: Vec<_> = sim.jobs().unwrap().iter().map(|job| job.id.get()).collect();
    assert_eq!((kept.len(), kept[0]), (3, 1));

    sim.say("submit key=second");
    sim.say("submit key=third");
    assert_eq!((count(&sim, "state/keyed-job-refused-at-the-limit"), sim.jobs().unwrap().len()), (1, 4));
    sim.run_for(secs(50)).unwrap();
    let gone = sim.call(Request::Job(JobRequest::Await(moorline::JobId::new(1)))).unwrap_err();
    assert!(gone.message().contains("was pruned"), "{gone}");
}

#[test]
fn jobs_that_no_host_can_start_are_held_against_none() {
    let mut sim = pool(2);
    for host in ["h0", "h1"] {
        sim.say(&format!("runtime node={host} fault=fail-starts"));
    }
    sim.say("submit count=6");
    sim.run_for(secs(15)).unwrap();
    sim.say("runtime node=h0 fault=none");
    sim.say("disable node=h1");
    sim.say("submit count=6");
    assert_eq!(states(&mut sim), [[JobState::Failed; 6], [JobState::Succeeded; 6]].concat());
    assert_eq!(sim.node("h1").problem, None);
}
