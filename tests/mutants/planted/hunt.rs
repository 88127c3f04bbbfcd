//! Copied beside the simulator: tries each planted bug on the seeds in which it would make a difference.
//!
//! Most bugs survive most seeds. So they are tried in groups, which grow as their
//! bugs survive, and a group that fails is halved. A bug counts as caught only when a seed fails with no other on.
//! Halving takes many runs, so the cheapest seeds come first, and catch the crudest bugs. A subtle one shows only where
//! its feature is really used, so its other seeds are those that reach the rarest lines of its file.

use std::cmp::Reverse;
use std::collections::{BTreeMap, BTreeSet};
use std::sync::Mutex;
use std::sync::atomic::{AtomicUsize, Ordering};

use moorline_kernel::planted::{self, Run};
use moorline_sim::{Outcome, Scenario};

/// Larger groups fail too often for two bugs that each remove one of two safeguards.
const LARGEST_GROUP: usize = 16;

/// The seeds that a bug is given for being cheap.
const CHEAP_TRIES: usize = 3;

/// A group that does this many times the work of a sound run is halved at once. Most are waiting out a deadline for liveness.
const SUSPECT: u64 = 3;
/// Many more steps than any run takes to reach that deadline.
const ENDLESS: u64 = 500_000_000;

struct Hunt<'a> {
    /// The steps that each seed takes with no bug on.
    costs: Vec<u64>,
    /// A line about each bug, by its number.
    lines: Vec<&'a str>,
    /// The bugs that have yet to be caught.
    survivors: Mutex<BTreeMap<usize, Record>>,
}

#[derive(Default)]
struct Record {
    /// So many seeds.
    survived: usize,
    /// It would have every group that it joins halved, and so is tried alone.
    is_slow: bool,
}

impl Hunt<'_> {
    fn try_group(&self, group: &[usize], seed: usize) {
        let most_steps = if group.len() > 1 { SUSPECT * self.costs[seed] } else { ENDLESS };
        let Run { result: outcome, felt, steps } = run(group, most_steps, seed);
        let struck = Vec::from_iter(group.iter().copied().filter(|bug| felt[*bug]));
        match (outcome.violation, &struck[..]) {
            (_, []) => {}
            (None, _) => {
                let mut survivors = self.survivors.lock().unwrap();
                for bug in struck {
                    survivors.entry(bug).and_modify(|record| {
                        record.survived += 1;
                        record.is_slow |= steps > SUSPECT * self.costs[seed];
                    });
                }
            }
            (Some(violation), [bug]) if group.len() == 1 => {
                if self.survivors.lock().unwrap().remove(bug).is_some() {
                    println!("caught by {} in seed {seed}\t{}", violation.invariant, self.lines[*bug]);
                }
            }
            (Some(_), _) => {
                for half in struck.chunks(struck.len().div_ceil(2)) {
                    self.try_group(half, seed);
                }
            }
        }
    }

    /// Groups of those that have yet to be caught. Neighbours in the source would hide each other, so each seed mixes them anew.
    fn groups(&self, seed: usize, bugs: &[usize]) -> Vec<Vec<usize>> {
        let mut by_size = BTreeMap::<usize, Vec<usize>>::new();
        let survivors = self.survivors.lock().unwrap();
        for bug in bugs {
            let Some(Record { survived, is_slow }) = survivors.get(bug) else { continue };
            let size = if *is_slow { 1 } else { (4 + 4 * survived).next_power_of_two() };
            by_size.entry(size.min(LARGEST_GROUP)).or_default().push(*bug);
        }
        let mut groups = Vec::new();
        for (size, mut bugs) in by_size {
            bugs.sort_by_cached_key(|bug| *blake3::hash(format!("{seed} {bug}").as_bytes()).as_bytes());
            groups.extend(bugs.chunks(size).map(<[_]>::to_vec));
        }
        groups
    }
}

/// The bugs to try on each seed. `felt` says which bugs each would feel.
fn deal(lines: &[&str], bugs: &[usize], felt: &[Vec<bool>], cheapest_first: &[usize]) -> Vec<Vec<usize>> {
    let tries = setting("MOORLINE_TRIES", 12);
    let file_of = |bug: usize| lines[bug].split(':').next();
    let seeds_of = Vec::from_iter((0..lines.len()).map(|bug| felt.iter().filter(|felt| felt[bug]).count()));
    let mut dealt = vec![Vec::new(); felt.len()];
    for of_one_file in bugs.chunk_by(|a, b| file_of(*a) == file_of(*b)) {
        let neighbours =
            Vec::from_iter((0..lines.len()).filter(|bug| file_of(*bug) == file_of(of_one_file[0])));
        let rarity = |seed: &usize| {
            let reached = neighbours.iter().filter(|bug| felt[*seed][**bug]);
            Reverse(reached.map(|bug| felt.len() / seeds_of[*bug]).sum::<usize>())
        };
        let mut rarest_first = cheapest_first.to_vec();
        rarest_first.sort_by_cached_key(rarity);
        for &bug in of_one_file {
            let feels = |seed: &&usize| felt[**seed][bug];
            let cheap = cheapest_first.iter().filter(feels).take(CHEAP_TRIES);
            for seed in BTreeSet::from_iter(cheap.chain(rarest_first.iter().filter(feels).take(tries))) {
                dealt[*seed].push(bug);
            }
        }
    }
    dealt
}

fn run(bugs: &[usize], most_steps: u64, seed: usize) -> Run<Outcome> {
    planted::with(bugs, most_steps, || Scenario::generate(seed as u64).run())
}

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
                .stack_size(2 * planted::DEEPEST)
                .spawn_scoped(scope, worker)
                .expect("a thread starts");
        }
    });
}

fn main() {
    let text = std::fs::read_to_string("bugs.txt").expect("the planter has written it");
    let lines = Vec::from_iter(text.lines());
    let parts = Vec::from_iter(std::env::args().skip(1));
    let is_wanted = |bug: &usize| parts.is_empty() || parts.iter().any(|part| lines[*bug].contains(part));
    let bugs = Vec::from_iter((0..lines.len()).filter(is_wanted));

    let seeds = setting("MOORLINE_SEEDS", 1000);
    let sound = Mutex::new(BTreeMap::new());
    on_every_core(seeds, |seed| {
        let Run { result, mut felt, steps } = run(&[], u64::MAX, seed);
        if let Some(violation) = result.violation {
            eprintln!("seed {seed} is left out, since it fails with no bug on: {violation}");
            felt.fill(false);
        }
        sound.lock().unwrap().insert(seed, (steps, felt));
    });
    let (costs, felt): (Vec<_>, Vec<_>) = sound.into_inner().unwrap().into_values().unzip();
    let hunt = Hunt {
        costs,
        lines,
        survivors: Mutex::new(bugs.iter().map(|bug| (*bug, Record::default())).collect()),
    };

    std::panic::set_hook(Box::new(|_| {}));
    let mut cheapest_first = Vec::from_iter(0..seeds);
    cheapest_first.sort_by_key(|seed| hunt.costs[*seed]);
    let dealt = deal(&hunt.lines, &bugs, &felt, &cheapest_first);
    on_every_core(seeds, |rank| {
        let seed = cheapest_first[rank];
        if rank % 100 == 0 {
            eprintln!("{rank} of {seeds} seeds");
        }
        for group in hunt.groups(seed, &dealt[seed]) {
            hunt.try_group(&group, seed);
        }
    });

    let survivors = hunt.survivors.lock().unwrap();
    let mut unreached = 0;
    for (bug, Record { survived, is_slow }) in survivors.iter() {
        if felt.iter().any(|felt| felt[*bug]) {
            let note = if *is_slow { ", and slow" } else { "" };
            println!("MISSED in {survived} tries{note}\t{}", hunt.lines[*bug]);
        } else {
            unreached += 1;
            println!("not reached\t{}", hunt.lines[*bug]);
        }
    }
    let (caught, missed) = (bugs.len() - survivors.len(), survivors.len() - unreached);
    println!("{caught} caught, {missed} missed, {unreached} not reached");
}
