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
