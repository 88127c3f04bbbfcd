//! Where an instance goes. The engine is a pure function of the hosts that it has been told of, the GPU
//! work that it has placed, and the request.
//!
//! The policy is [`Engine::rate`]: a host is either objected to, or gets a [`Score`]. [`Engine::scan`] rates
//! every host. [`Engine::choose`] finds the same winner through the index in `pool.rs`.

mod clearing;
mod hooks;
mod mix;
mod outlook;
mod pool;
mod rating;
mod room;
mod spread;

use std::cell::Cell;
use std::collections::{BTreeMap, BTreeSet};
use std::sync::Arc;

pub use self::clearing::{Clearing, Hold};
pub use self::hooks::{Candidate, Hooks};
use self::mix::Mix;
use self::pool::Pools;
pub use self::rating::{Objection, Score};
use self::room::{Need, Room, Shape};
pub use self::spread::Spread;
use crate::base::{Name, NodeId};
use crate::model::{Facts, Fence, KindId, Labels, Profile, Reservation, Slice, Template, Tier, Usage};

/// Shapes whose needs are remembered. One more empties the cache.
const SHAPES: usize = 4096;

/// A host's position in the engine. The lowest wins a tie.
type Slot = u32;

#[derive(Debug, Default)]
pub struct Engine {
    hosts: Vec<Host>,
    slots: BTreeMap<NodeId, Slot>,
    /// Each host under the number of its last change, so that an index can catch up when it is next used.
    changes: BTreeMap<u64, Slot>,
    /// Rises when a host's listing changes, as against its usage.
    listings: u64,
    /// The number of each model and size of device.
    kinds: BTreeMap<(String, u64), u32>,
    mix: Mix,
    needs: BTreeMap<Shape, Arc<Need>>,
    pools: Pools,
    hooks: Hooks,
    looks: Cell<usize>,
}

#[derive(Clone, Debug, PartialEq, Eq)]
pub struct Listing {
    pub name: Name,
    pub tier: Tier,
    pub facts: Arc<Facts>,
    /// The operator's.
    pub labels: Labels,
    /// Whether it takes new work now.
    pub open: bool,
}

#[derive(Clone, Debug)]
struct Host {
    id: NodeId,
    listing: Listing,
    /// Of each of its devices.
    kinds: Vec<u32>,
    usage: Usage,
    room: Arc<Room>,
    holds: Vec<Hold>,
    changed: u64,
}

/// One replica's request.
#[derive(Clone, Copy)]
pub struct Ask<'a> {
    pub workload: &'a Name,
    /// Present for a job, whose name does not tell it from others.
    pub kind: Option<KindId>,
    pub template: &'a Arc<Template>,
    pub priority: i32,
    /// No other host is considered.
    pub only: Option<NodeId>,
    /// The only hosts that its secrets and its volumes allow.
    pub entitled: Option<&'a BTreeSet<NodeId>>,
    /// Where the workloads in `together_with` are, in that order.
    pub company: &'a [&'a Spread],
    /// Hosts to leave out.
    pub avoided: Option<&'a dyn Fn(NodeId) -> bool>,
    /// Where the replica is counted now, so that it is not spread away from itself.
    pub home: Option<NodeId>,
    /// Hosts that already hold the replica's files, best first.
    pub cached: &'a [NodeId],
    /// An instance to treat as gone, and its host.
    pub frees: Option<(NodeId, Fence, Reservation<'a>)>,
}

#[derive(Clone, Debug, PartialEq, Eq)]
pub struct Choice {
    pub node: NodeId,
    pub gpus: Vec<Slice>,
    pub score: Score,
}

#[derive(Clone, Debug, PartialEq, Eq)]
pub enum Unplaced {
    NoHost,
    /// The application's gate refused every host that would do. It may think again at any time.
    Gated,
}

impl Choice {
    pub fn reservation<'a>(&'a self, ask: &Ask<'a>) -> Reservation<'a> {
        Reservation { workload: ask.workload, template: ask.template, gpus: &self.gpus }
    }
}

impl Listing {
    fn profile(&self) -> Profile<'_> {
        Profile { name: &self.name, facts: &self.facts, labels: &self.labels }
    }
}

impl<'a> Ask<'a> {
    /// For a replica with no past, at the default priority.
    pub fn new(workload: &'a Name, template: &'a Arc<Template>) -> Self {
        let (priority, only, entitled, company, avoided, home, cached, frees) = Default::default();
        Self {
            workload,
            kind: None,
            template,
            priority,
            only,
            entitled,
            company,
            avoided,
            home,
            cached,
            frees,
        }
    }
}

impl std::fmt::Debug for Ask<'_> {
    fn fmt(&self, f: &mut std::fmt::Formatter<'_>) -> std::fmt::Result {
        f.debug_struct("Ask").field("workload", self.workload).finish_non_exhaustive()
    }
}

impl Engine {
    pub fn new(hooks: Hooks) -> Self {
        Self { hooks, ..Self::default() }
    }

    /// A copy to try things out on.
    pub fn fork(&self) -> Self {
        Self {
            hosts: self.hosts.clone(),
            slots: self.slots.clone(),
            changes: self.changes.clone(),
            kinds: self.kinds.clone(),
            mix: self.mix.clone(),
            ..Self::new(self.hooks.clone())
        }
    }

    /// Adds a host, or brings it up to date. `remains` says whether an instance still holds room.
    pub fn set_host(&mut self, id: NodeId, listing: Listing, usage: &Usage, remains: impl Fn(Fence) -> bool) {
        let slot = *self.slots.entry(id).or_insert(self.hosts.len() as Slot);
        let known = self.hosts.get(slot as usize).map(|host| (host.listing == listing, host.usage == *usage));
        if known.is_none() {
            let (kinds, usage, room, holds, changed) = Default::default();
            self.hosts.push(Host { id, listing: listing.clone(), kinds, usage, room, holds, changed });
        }
        for hold in self.hosts[slot as usize].holds.iter_mut() {
            hold.forget_unless(&remains);
        }
        if known.is_none_or(|(same_listing, _)| !same_listing) {
            let kinds = listing.facts.gpus.iter().map(|gpu| self.kind(&gpu.model, gpu.memory)).collect();
            let host = &mut self.hosts[slot as usize];
            host.listing = listing;
            host.kinds = kinds;
            self.listings += 1;
        }
        if known != Some((true, true)) {
            self.change(slot, |held| held.clone_from(usage));
        }
    }

    fn kind(&mut self, model: &str, memory: u64) -> u32 {
        let next = self.kinds.len() as u32;
        let kind = *self.kinds.entry((model.to_owned(), memory)).or_insert(next);
        if kind == next {
            self.mix.add_kind(model, memory);
            self.forget_needs();
        }
        kind
    }

    fn change(&mut self, slot: Slot, edit: impl FnOnce(&mut Usage)) {
        let host = &mut self.hosts[slot as usize];
        edit(&mut host.usage);
        host.room = Arc::new(Room::of(host, std::slice::from_ref(&host.usage)));
        let next = self.changes.last_key_value().map_or(1, |(last, _)| last + 1);
        self.changes.remove(&std::mem::replace(&mut host.changed, next));
        self.changes.insert(next, slot);
    }

    fn host(&self, node: NodeId) -> Option<&Host> {
        self.slots.get(&node).map(|slot| &self.hosts[*slot as usize])
    }

    /// How often a host or a class has been looked at, so that a caller can bound the work of one step.
    pub fn looks(&self) -> usize {
        self.looks.get()
    }

    fn look(&self, times: usize) {
        self.looks.update(|looks| looks.wrapping_add(times));
    }

    /// The CPU and memory that are not reserved on a host.
    pub fn free(&self, node: NodeId) -> Option<(u64, u64)> {
        let free = self.host(node).map(|host| host.usage.free(&host.listing.facts.capacity))?;
        Some((free.cpu_millis, free.memory))
    }

    /// Whether the host takes new work, and could run one more job.
    pub fn has_slot(&self, node: NodeId) -> bool {
        self.host(node).is_some_and(|host| {
            host.listing.open && host.usage.reserved.slots() < host.listing.facts.concurrency()
        })
    }

    /// The hosts that take new work, in the order that breaks ties.
    pub fn open_hosts(&self) -> impl Iterator<Item = NodeId> {
        self.hosts.iter().filter(|host| host.listing.open).map(|host| host.id)
    }

    /// Takes the room that was chosen, and learns from the work.
    pub fn place(&mut self, ask: &Ask, choice: &Choice) {
        self.occupy(choice.node, choice.reservation(ask));
        self.learn(ask.template);
    }

    pub fn occupy(&mut self, node: NodeId, reservation: Reservation) {
        self.change(self.slots[&node], |usage| usage.add(reservation));
    }

    pub fn vacate(&mut self, node: NodeId, fence: Fence, reservation: Reservation) {
        let slot = self.slots[&node];
        self.hosts[slot as usize]
            .holds
            .iter_mut()
            .for_each(|hold| hold.forget_unless(|other| other != fence));
        self.change(slot, |usage| usage.remove(reservation));
    }

    /// Counts one instance towards the usual mix of GPU work.
    pub fn learn(&mut self, template: &Template) {
        if self.mix.learn(template) {
            self.pools.forget_rankings();
        }
    }

    fn forget_needs(&mut self) {
        self.needs.clear();
        self.pools.forget_rankings();
    }

    fn need(&mut self, template: &Template) -> Arc<Need> {
        let shape = Shape::of(template);
        if let Some(need) = self.needs.get(&shape) {
            return need.clone();
        }
        if self.needs.len() >= SHAPES {
            self.forget_needs();
        }
        let need = Arc::new(Need::new(self.needs.len(), shape.clone(), &self.kinds));
        self.needs.entry(shape).or_insert(need).clone()
    }

    /// The host with the best score, of those that the application's gate allows.
    pub fn choose(&mut self, ask: &Ask, spread: &mut Spread) -> Result<Choice, Unplaced> {
        let need = self.need(ask.template);
        self.count_domains(ask, spread);
        let rate = |node: &NodeId| self.score(ask, &need, spread, *self.slots.get(node)?).ok();
        let best = match (ask.only, ask.company.iter().min_by_key(|other| other.hosts.len())) {
            (Some(only), _) => rate(&only),
            (None, _) if let Some(entitled) = ask.entitled => entitled.iter().filter_map(rate).min(),
            (None, Some(other)) => other.hosts.keys().filter_map(rate).min(),
            (None, None) if self.hooks.score.is_some() => self.scores(ask, &need, spread).min(),
            (None, None) => {
                let own = ask.cached.iter().chain(&ask.home).chain(ask.frees.as_ref().map(|frees| &frees.0));
                let best = own.filter_map(rate).min();
                self.search(ask, &need, spread, best)
            }
        };
        let mut best = best.ok_or(Unplaced::NoHost)?;
        if self.gate(ask, best.slot).is_err() {
            let mut others: Vec<_> = self.scores(ask, &need, spread).filter(|score| *score != best).collect();
            others.sort();
            best =
                others.into_iter().find(|score| self.gate(ask, score.slot).is_ok()).ok_or(Unplaced::Gated)?;
        }
        Ok(self.choice(ask, &need, best))
    }

    /// What [`choose`](Self::choose) gives without a gate, found by rating every host.
    pub fn scan(&mut self, ask: &Ask, spread: &mut Spread) -> Option<Choice> {
        let need = self.need(ask.template);
        self.count_domains(ask, spread);
        self.scores(ask, &need, spread).min().map(|best| self.choice(ask, &need, best))
    }

    fn scores(&self, ask: &Ask, need: &Need, spread: &Spread) -> impl Iterator<Item = Score> {
        (0..self.hosts.len() as Slot).filter_map(move |slot| self.score(ask, need, spread, slot).ok())
    }

    /// What becomes of the request on one host, the gate included.
    pub fn rate(&mut self, ask: &Ask, spread: &mut Spread, node: NodeId) -> Result<Choice, Objection> {
        let need = self.need(ask.template);
        let slot = *self.slots.get(&node).ok_or(Objection::Closed)?;
        self.count_domains(ask, spread);
        let score = self.score(ask, &need, spread, slot)?;
        self.gate(ask, slot).map(|()| self.choice(ask, &need, score))
    }
}
