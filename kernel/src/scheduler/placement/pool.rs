//! The index, which finds the best host without rating the others.
//!
//! A [`Pool`] has the hosts that suit one set of rules, in classes of equal room. For each shape that is
//! asked for, it ranks the classes by how well the shape fits. A search goes down the ranking, and stops as
//! soon as nothing further down could win.
//!
//! Nothing is kept up to date. A pool catches up with the hosts that have changed when it is next searched,
//! and a ranking with the classes that are new. So a class that came and went in between costs nothing.

use std::cmp::Reverse;
use std::collections::{BTreeMap, BTreeSet, BinaryHeap};
use std::sync::Arc;

use super::ask::Ask;
use super::rating::Rater;
use super::room::{Fit, Need, Room};
use super::score::{COLD, Score, Slot};
use super::spread::{Spread, Standing};
use crate::model::Template;

/// Sets of rules that have a pool. The one that was used longest ago gives way.
const POOLS: usize = 64;
/// Entries in all rankings. One more empties them all.
const ENTRIES: usize = 4 << 20;

/// The last was used most recently.
#[derive(Debug, Default)]
pub(super) struct Pools(Vec<Pool>);

#[derive(Debug)]
struct Pool {
    /// Any template with these rules.
    rules: Arc<Template>,
    /// The last of the engine's changes that it has seen.
    seen: u64,
    /// By a serial number, which rises.
    classes: BTreeMap<u64, Class>,
    serial: u64,
    by_room: BTreeMap<(u32, Arc<Room>), u64>,
    /// By slot; 0 for a host that does not suit.
    class_of: Vec<u64>,
    /// By the number of the need.
    rankings: BTreeMap<usize, Ranking>,
    entries: usize,
    /// The values that its hosts have for one fact, as of a count of the engine's listings.
    domains: Option<(String, u64, BTreeSet<String>)>,
}

#[derive(Debug)]
struct Class {
    unmet_preferences: u32,
    room: Arc<Room>,
    worth: Option<f32>,
    hosts: BTreeSet<Slot>,
}

#[derive(Debug, Default)]
struct Ranking {
    /// The serial of the last class that it has seen.
    seen: u64,
    /// Classes that are gone stay until they reach the top.
    heap: BinaryHeap<Reverse<Entry>>,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord)]
struct Entry {
    unmet_preferences: u32,
    fit: Fit,
    fingerprint: u64,
    class: u64,
}

impl Pools {
    pub fn forget_rankings(&mut self) {
        for pool in &mut self.0 {
            pool.rankings.clear();
            pool.entries = 0;
            for class in pool.classes.values_mut() {
                class.worth = None;
            }
        }
    }

    /// The best score, given the best of the hosts that the request names.
    pub fn search(
        &mut self,
        rater: &Rater,
        ask: &Ask,
        need: &Need,
        spread: &mut Spread,
        best: Option<Score>,
    ) -> Option<Score> {
        let pool = self.select(ask.template);
        pool.catch_up(rater);
        pool.rank(rater, need);
        let best = pool.search(rater, ask, need, spread, best);
        if let Some(best) = best.filter(|_| is_plain(ask)) {
            spread.floor = best.standing;
        }
        best
    }

    /// Moves the template's pool to the end, making it if need be.
    fn select(&mut self, template: &Arc<Template>) -> &mut Pool {
        if self.0.iter().map(|pool| pool.entries).sum::<usize>() > ENTRIES {
            self.forget_rankings();
        }
        let same = |pool: &Pool| {
            let a = &pool.rules.placement;
            let b = &template.placement;
            pool.rules.runtime == template.runtime
                && pool.rules.min_tier() == template.min_tier()
                && pool.rules.is_barred_like(template)
                && (&a.require, &a.prefer, &a.host) == (&b.require, &b.prefer, &b.host)
        };
        match self.0.iter().rposition(same) {
            Some(at) => self.0[at..].rotate_left(1),
            None => {
                self.0.drain(..self.0.len().saturating_sub(POOLS - 1));
                self.0.push(Pool::new(template.clone()));
            }
        }
        self.0.last_mut().expect("it was just put there")
    }
}

impl Pool {
    fn new(rules: Arc<Template>) -> Self {
        Self {
            rules,
            seen: 0,
            classes: BTreeMap::new(),
            serial: 0,
            by_room: BTreeMap::new(),
            class_of: Vec::new(),
            rankings: BTreeMap::new(),
            entries: 0,
            domains: None,
        }
    }
    fn catch_up(&mut self, rater: &Rater) {
        self.class_of.resize(rater.hosts.len(), 0);
        for (change, slot) in rater.hosts.changed_after(self.seen) {
            self.seen = change;
            rater.look(1);
            let host = &rater.hosts[slot];
            let old = std::mem::take(&mut self.class_of[slot as usize]);
            if self
                .classes
                .get_mut(&old)
                .is_some_and(|class| class.hosts.remove(&slot) && class.hosts.is_empty())
            {
                let class = self.classes.remove(&old).expect("it was just read");
                self.by_room.remove(&(class.unmet_preferences, class.room));
            }
            let Ok(unmet_preferences) = host.suits(&self.rules) else { continue };
            let serial =
                *self.by_room.entry((unmet_preferences, host.room.clone())).or_insert(self.serial + 1);
            self.serial = self.serial.max(serial);
            let new =
                || Class { unmet_preferences, room: host.room.clone(), worth: None, hosts: BTreeSet::new() };
            self.classes.entry(serial).or_insert_with(new).hosts.insert(slot);
            self.class_of[slot as usize] = serial;
        }
    }

    fn rank(&mut self, rater: &Rater, need: &Need) {
        let Ranking { seen, heap } = self.rankings.entry(need.number).or_default();
        let before = heap.len();
        if before > 2 * self.classes.len() + 64 {
            heap.retain(|entry| self.classes.contains_key(&entry.0.class));
        }
        heap.extend(self.classes.range_mut(*seen + 1..).filter_map(|(serial, class)| {
            rater.look(1);
            let (fit, _) = class.room.fit(need, &rater.mix, &mut class.worth)?;
            let Class { unmet_preferences, ref room, .. } = *class;
            Some(Reverse(Entry { unmet_preferences, fit, fingerprint: room.fingerprint, class: *serial }))
        }));
        *seen = self.serial;
        self.entries = self.entries + heap.len() - before;
    }

    /// The fewest replicas that any of its domains has.
    fn least_in_domain(&mut self, rater: &Rater, ask: &Ask, spread: &Spread) -> u32 {
        let Some(key) = &ask.template.placement.spread else { return 0 };
        self.domains.take_if(|(other, listings, _)| other != key || *listings != rater.hosts.listings());
        let (_, _, domains) = self.domains.get_or_insert_with(|| {
            let slots = self.classes.values().flat_map(|class| &class.hosts);
            let values = slots.map(|slot| rater.hosts[*slot].domain(key).into_owned());
            (key.clone(), rater.hosts.listings(), values.collect())
        });
        rater.look(domains.len());
        domains.iter().map(|domain| rater.in_domain(ask, spread, key, domain)).min().unwrap_or(0)
    }

    fn search(
        &mut self,
        rater: &Rater,
        ask: &Ask,
        need: &Need,
        spread: &mut Spread,
        mut best: Option<Score>,
    ) -> Option<Score> {
        let in_domain = self.least_in_domain(rater, ask, spread);
        let floor = if is_plain(ask) { spread.floor } else { Standing::default() };
        let heap = &mut self.rankings.get_mut(&need.number).expect("it was just ranked").heap;
        let mut passed = Vec::new();
        let before = heap.len();
        let on_host = spread.least_on_host;
        let mut least = u32::MAX;
        'search: while let Some(&Reverse(entry)) = heap.peek() {
            let Entry { unmet_preferences, fit, fingerprint, class } = entry;
            let class = self.classes.get(&class);
            let standing = floor.max(Standing { unmet_preferences, in_domain, on_host });
            // A class that would stand better than the floor has been found to have no host that will do.
            for &slot in class
                .filter(|_| unmet_preferences >= floor.unmet_preferences)
                .into_iter()
                .flat_map(|c| &c.hosts)
            {
                // Nothing from here on scores better than this.
                let bound = Score { standing, application: Reverse(0), cold: COLD, fit, fingerprint, slot };
                let host = &rater.hosts[slot];
                let score = Score {
                    standing: rater.standing(ask, spread, host, unmet_preferences),
                    fit: rater.among_the_others(fit, need, host, &host.room),
                    ..bound
                };
                least = least.min(score.standing.on_host);
                rater.look(1);
                let rated = ask.frees.is_some_and(|(node, ..)| node == host.id);
                if !rated && best.is_none_or(|best| score < best) && rater.admits(ask, host).is_ok() {
                    best = Some(score);
                }
                if best.is_some_and(|best| best <= bound) {
                    break 'search;
                }
            }
            passed.extend(heap.pop().filter(|_| class.is_some()));
        }
        if heap.is_empty() && least < u32::MAX {
            spread.least_on_host = least;
        }
        heap.extend(passed);
        self.entries = self.entries + heap.len() - before;
        best
    }
}

/// Whether it asks the same as any other replica of its workload would.
fn is_plain(ask: &Ask) -> bool {
    ask.home.is_none() && ask.frees.is_none() && ask.avoided.is_none()
}
