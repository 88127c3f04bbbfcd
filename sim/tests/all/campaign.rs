//! Fixed seeds, the regressions, and the promise that a seed always means one run.

use moorline_sim::{Campaign, Scenario};

#[test]
fn a_thousand_seeds_pass_and_reach_every_fault_and_rare_state() {
    let summary = Campaign::new(0..1000).run(|_| {});
    assert_eq!(summary.seeds, 1000);
    assert!(summary.failures.is_empty(), "{:#?}", summary.failures);
    assert_eq!(summary.coverage.missed(), [""; 0]);
}

#[test]
fn every_regression_passes() {
    let files: Vec<_> =
        std::fs::read_dir("tests/regressions").unwrap().map(|file| file.unwrap().path()).collect();
    assert!(!files.is_empty());
    for file in files {
        assert_eq!(Scenario::read(&file).unwrap().run().violation, None, "{}", file.display());
    }
}

#[test]
fn the_trace_depends_on_the_seeds_and_not_on_the_threads() {
    let hash = |seeds, threads| Campaign::new(seeds).threads(threads).run(|_| {}).trace_hash;
    assert_eq!(hash(0..20, 1), hash(0..20, 2));
    assert_ne!(hash(0..20, 2), hash(1..21, 2));
}

#[test]
fn a_campaign_ends_at_its_limit_of_failures_and_a_shrink_at_its_limit_of_time() {
    let broken = |seed| {
        format!("setup seed={seed} controllers=1 hosts=1\n1s peers list=[h0/paired] keep=[]\n2s runtime node=h0 fault=ignore-leases\n3s apply name=db replicas=2 lease_s=5\n6s crash node=h0 aim=now\n40s heal").parse::<Scenario>().unwrap()
    };
    let summary = Campaign::new(0..u64::MAX).scenarios(broken).max_failures(3).run(|_| {});
    assert_eq!(summary.failures.len(), 3);
    let failing = broken(summary.failures[0].seed);
    assert_eq!(failing.shrink_within(std::time::Duration::ZERO), failing);
}
