//! Copied beside the simulator: tries each planted bug on the seeds in which it would make a difference.

use std::sync::Mutex;
use std::sync::atomic::{AtomicUsize, Ordering};

use moorline_kernel::planted;
use moorline_sim::Scenario;

/// A bug that recurses for ever has to reach the limit on spinning first, since an overflow would end the whole hunt.
const STACK: usize = 8 << 30;

/// `MOORLINE_SEEDS` are run with no bug on, and each bug is then given up to `MOORLINE_TRIES` of those.
fn setting(name: &str, default: usize) -> usize {
    std::env::var(name).map_or(default, |text| text.parse().expect("it is a whole number"))
}

fn on_every_core(count: usize, work: impl Fn(usize) + Sync) {
    let next = AtomicUsize::new(0);
    std::thread::scope(|scope| {
        for _ in 0..std::thread::available_parallelism().map_or(1, usize::from) {
            let worker = || {
                while let Some(number) =
                    Some(next.fetch_add(1, Ordering::Relaxed)).filter(|number| *number < count)
                {
                    work(number);
                }
            };
            std::thread::Builder::new()
                .stack_size(STACK)
                .spawn_scoped(scope, worker)
                .expect("a thread starts");
        }
    });
}

fn main() {
    let bugs = std::fs::read_to_string("bugs.txt").expect("the planter has written it");
    let parts: Vec<_> = std::env::args().skip(1).collect();
    let is_wanted = |line: &str| parts.is_empty() || parts.iter().any(|part| line.contains(part));
    let bugs: Vec<_> = bugs.lines().enumerate().filter(|(_, line)| is_wanted(line)).collect();
    let run = |bug, seed: usize| planted::with(bug, || Scenario::generate(seed as u64).run());

    let seeds = setting("MOORLINE_SEEDS", 1000);
    let sound = Mutex::new(vec![(String::new(), Vec::new()); seeds]);
    on_every_core(seeds, |seed| {
        let (outcome, felt) = run(None, seed);
        assert_eq!(outcome.violation, None, "seed {seed} fails with no bug on");
        sound.lock().unwrap()[seed] = (outcome.trace_hash, felt);
    });
    let (hashes, felt): (Vec<_>, Vec<_>) = sound.into_inner().unwrap().into_iter().unzip();

    std::panic::set_hook(Box::new(|_| {}));
    let tries = setting("MOORLINE_TRIES", 20);
    let [caught, missed, harmless, unreached] = [(); 4].map(|()| AtomicUsize::new(0));
    on_every_core(bugs.len(), |number| {
        let (bug, line) = bugs[number];
        let seeds: Vec<_> =
            (0..seeds).filter(|seed| felt[*seed].get(bug) == Some(&true)).take(tries).collect();
        let mut changed = 0;
        let found = seeds.iter().find_map(|seed| {
            let (outcome, _) = run(Some(bug), *seed);
            changed += usize::from(outcome.trace_hash != hashes[*seed]);
            Some((seed, outcome.violation?))
        });
        let (count, verdict) = match found {
            Some((seed, violation)) => (&caught, format!("caught by {} in seed {seed}", violation.invariant)),
            None if seeds.is_empty() => (&unreached, "not reached".into()),
            None if changed == 0 => (&harmless, format!("no effect in {} seeds", seeds.len())),
            None => (&missed, format!("MISSED, though it changed {changed} of {} seeds", seeds.len())),
        };
        count.fetch_add(1, Ordering::Relaxed);
        println!("{verdict}\t{line}");
    });
    println!("{caught:?} caught, {missed:?} missed, {harmless:?} with no effect, {unreached:?} not reached");
}
