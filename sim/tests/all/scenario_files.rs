//! Scenarios as text, shrinking, and the report.

use moorline::ErrorCode;
use moorline_sim::Scenario;

/// A keeper that ignores its lease, among much that does not matter.
const NOISY: &str = "setup seed=3 controllers=3 hosts=4 stranger=true
    0.7s peers list=[h0/paired,h1/paired,h2/paired,h3/paired] keep=[]
    1s apply name=web version=1 replicas=3 checked=true cpu=1
    2s apply name=db version=1 replicas=7 lease_s=2
    3s weather loss=5 duplicate=5 reorder=0 delay_ms=2
    4s runtime node=h1 fault=ignore-leases
    5s drift node=h2 percent=1
    6s scale name=web replicas=5
    7s crash node=h1 aim=now
    9s replay count=10
    30s settle broken=[]";

#[test]
fn a_generated_scenario_reads_back_and_runs_the_same() {
    for seed in 0..200 {
        let scenario = Scenario::generate(seed);
        let read: Scenario = scenario.to_string().parse().unwrap();
        assert_eq!(read, scenario);
        assert!(seed > 5 || read.run() == scenario.run());
    }
}

#[test]
fn every_mistake_in_a_file_is_named_with_its_line() {
    let text = "\u{feff}setup seed=1 controllers=1 hosts=1\r\n\r\n1s crash node=h9 aim=now # no\r\n2s explode\r\nheal";
    let error = text.parse::<Scenario>().unwrap_err();
    let lines: Vec<_> = error.message().lines().map(|line| &line[..line.len().min(33)]).collect();
    assert_eq!(error.code(), ErrorCode::InvalidFile);
    assert_eq!(
        lines,
        [
            "line 3: there is no node `h9`",
            "line 4: unknown variant `explode`",
            "line 5: write a time, then an act"
        ]
    );
}

#[test]
fn a_failure_shrinks_to_its_cause() {
    let shrunk = NOISY.parse::<Scenario>().unwrap().shrink();
    assert_eq!(shrunk.run().violation.unwrap().invariant, "one-exclusive-owner");
    let text = shrunk.to_string();
    let verbs: Vec<_> = text.lines().skip(1).map(|line| line.split(' ').nth(1).unwrap()).collect();
    assert_eq!(verbs, ["peers", "apply", "runtime", "crash", "settle"], "{text}");
}

#[test]
fn the_report_is_one_page_with_a_lane_for_each_node_and_text_stays_text() {
    let page = format!("{NOISY}\n8s stop name=<script>").parse::<Scenario>().unwrap().report();
    for part in [">c2</text>", ">h3</text>", "one-exclusive-owner", "db/0 #", "&lt;script&gt;"] {
        assert!(page.contains(part), "{part}");
    }
    assert!(!page.contains("<script") && !page.contains("http") && !page.contains("src="));
}
