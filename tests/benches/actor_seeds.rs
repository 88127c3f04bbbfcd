//! The campaign on actors that the simulator's tests run for a few seeds, for `FROM..TO` of them: 0..10000 by default.

#[path = "../../sim/tests/all/actors/counters.rs"]
mod counters;

fn main() {
    let range = std::env::args().nth(1).filter(|arg| arg != "--bench").unwrap_or("0..10000".into());
    let (from, to) = range.split_once("..").expect("the seeds are given as FROM..TO");
    let began = std::time::Instant::now();
    moorline_sim::Cluster::campaign(
        from.parse().unwrap()..to.parse().unwrap(),
        counters::counters_under_faults,
    )
    .unwrap();
    println!("seeds {range} pass, in {:.0?}", began.elapsed());
}
