use std::collections::BTreeMap;
use std::sync::Arc;

use super::ask::Ask;
use super::clearing::{self, Clearing};
use super::hold::Hold;
use super::hooks::Hooks;
use super::host::Listing;
use super::outlook::Outlook;
use super::pool::Pools;
use super::rating::Rater;
use super::room::{Need, Shape};
use super::score::{Choice, Objection, Unplaced};
use super::spread::Spread;
use crate::api::Lack;
use crate::base::{Name, NodeId};
use crate::model::{Assignment, Fence, KindId, Reservation, Template, Usage};

/// Shapes whose needs are remembered. One more empties the cache.
const SHAPES: usize = 4096;

#[derive(Debug, Default)]
pub struct Engine {
    rater: Rater,
    /// The number of each model and size of device.
    kinds: BTreeMap<(String, u64), u32>,
    needs: BTreeMap<Shape, Arc<Need>>,
    pools: Pools,
}

impl Engine {
    pub fn new(hooks: Hooks) -> Self {
        Self { rater: Rater::new(hooks), ..Self::default() }
    }

    /// A copy to try things out on.
    pub fn fork(&self) -> Self {
        Self { rater: self.rater.fork(), kinds: self.kinds.clone(), ..Self::default() }
    }

    /// Adds a host, or brings it up to date. `remains` says whether an instance still holds room.
    pub fn set_host(&mut self, id: NodeId, listing: Listing, usage: &Usage, remains: impl Fn(Fence) -> bool) {
        let known = self.rater.hosts.get(id).filter(|host| host.listing == listing);
        let unchanged = known.is_some_and(|host| host.usage == *usage);
        if known.is_none() {
            let kinds = listing.facts.gpus.iter().map(|gpu| self.kind(&gpu.model, gpu.memory)).collect();
            self.rater.hosts.list(id, listing, kinds);
        }
        for hold in self.rater.hosts.holds_mut(id) {
            hold.forget_unless(&remains);
        }
        if !unchanged {
            self.rater.hosts.change(id, |held| held.clone_from(usage));
        }
    }

    fn kind(&mut self, model: &str, memory: u64) -> u32 {
        let next = self.kinds.len() as u32;
        let kind = *self.kinds.entry((model.to_owned(), memory)).or_insert(next);
        if kind == next {
            self.rater.mix.add_kind(model, memory);
            self.forget_needs();
        }
        kind
    }

    /// How often a host or a class has been looked at, so that a caller can bound the work of one step.
    pub fn looks(&self) -> usize {
        self.rater.looks()
    }

    /// The CPU and memory that are not reserved on a host.
    pub fn free(&self, node: NodeId) -> Option<(u64, u64)> {
        let free = self.rater.hosts.get(node).map(|host| host.usage.free(&host.listing.facts.capacity))?;
        Some((free.cpu_millis, free.memory))
    }

    /// Whether the host takes new work, and could run one more job.
    pub fn has_slot(&self, node: NodeId) -> bool {
        self.rater.hosts.get(node).is_some_and(|host| {
            host.listing.open && host.usage.reserved.slots() < host.listing.facts.concurrency()
        })
    }

    /// The hosts that take new work, in the order that breaks ties.
    pub fn open_hosts(&self) -> impl Iterator<Item = NodeId> {
        self.rater.hosts.iter().filter(|host| host.listing.open).map(|host| host.id)
    }

    /// Takes the room that was chosen, and learns from the work.
    pub fn place(&mut self, ask: &Ask, choice: &Choice) {
        self.occupy(choice.node, choice.reservation(ask));
        self.learn(ask.template);
    }

    pub fn occupy(&mut self, node: NodeId, reservation: Reservation) {
        self.rater.hosts.change(node, |usage| usage.add(reservation));
    }

    pub fn vacate(&mut self, node: NodeId, fence: Fence, reservation: Reservation) {
        for hold in self.rater.hosts.holds_mut(node) {
            hold.forget_unless(|other| other != fence);
        }
        self.rater.hosts.change(node, |usage| usage.remove(reservation));
    }

    /// Counts one instance towards the usual mix of GPU work.
    pub fn learn(&mut self, template: &Template) {
        if self.rater.mix.learn(template) {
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
        let rater = &self.rater;
        rater.count_domains(ask, spread);
        let rate = |node: &NodeId| rater.score(ask, &need, spread, rater.hosts.slot(*node)?).ok();
        let best = match (ask.only, ask.company.iter().min_by_key(|other| other.hosts.len())) {
            (Some(only), _) => rate(&only),
            (None, _) if let Some(entitled) = ask.entitled => entitled.iter().filter_map(rate).min(),
            (None, Some(other)) => other.hosts.keys().filter_map(rate).min(),
            (None, None) if rater.has_own_score() => rater.scores(ask, &need, spread).min(),
            (None, None) => {
                let own = ask.cached.iter().chain(&ask.home).chain(ask.frees.as_ref().map(|frees| &frees.0));
                let best = own.filter_map(rate).min();
                self.pools.search(rater, ask, &need, spread, best)
            }
        };
        let mut best = best.ok_or(Unplaced::NoHost)?;
        if rater.gate(ask, best.slot).is_err() {
            let mut others: Vec<_> =
                rater.scores(ask, &need, spread).filter(|score| *score != best).collect();
            others.sort();
            best = others
                .into_iter()
                .find(|score| rater.gate(ask, score.slot).is_ok())
                .ok_or(Unplaced::Gated)?;
        }
        Ok(rater.choice(ask, &need, best))
    }

    /// What [`choose`](Self::choose) gives without a gate, found by rating every host.
    pub fn scan(&mut self, ask: &Ask, spread: &mut Spread) -> Option<Choice> {
        let need = self.need(ask.template);
        self.rater.count_domains(ask, spread);
        self.rater.scores(ask, &need, spread).min().map(|best| self.rater.choice(ask, &need, best))
    }

    /// What becomes of the request on one host, the gate included.
    pub fn rate(&mut self, ask: &Ask, spread: &mut Spread, node: NodeId) -> Result<Choice, Objection> {
        let need = self.need(ask.template);
        let slot = self.rater.hosts.slot(node).ok_or(Objection::Closed)?;
        self.rater.count_domains(ask, spread);
        let score = self.rater.score(ask, &need, spread, slot)?;
        self.rater.gate(ask, slot).map(|()| self.rater.choice(ask, &need, score))
    }

    /// Why the host cannot take the replica, if it cannot. This costs much less than a score.
    pub fn objection(&self, ask: &Ask, node: NodeId) -> Option<Objection> {
        self.rater.objection(ask, node)
    }

    /// Everything that the host has too little of.
    pub fn lacks(&self, ask: &Ask, node: NodeId) -> Vec<Lack> {
        self.rater.hosts.get(node).map_or_else(Vec::new, |host| Outlook::new(host, ask).lacks())
    }

    /// Whether the host would take the replica if it were empty.
    pub fn could_ever_take(&self, ask: &Ask, node: NodeId) -> bool {
        self.rater.hosts.get(node).is_some_and(|host| host.could_ever_take(ask))
    }

    /// How one more replica comes to fit on the host, beside those that the workload holds room for.
    ///
    /// The instances in `going` are leaving anyway. Of the `candidates`, the fewest are chosen, and among
    /// as few the earliest. `effort` counts the sets that are tried. Past a limit on those, or if not
    /// `thorough`, the choice may not be the smallest, but none of the chosen could stay.
    pub fn clearing(
        &self,
        ask: &Ask,
        node: NodeId,
        (going, candidates): (&[Assignment], &[Assignment]),
        thorough: bool,
        effort: &mut usize,
    ) -> Result<Clearing, Unplaced> {
        let need = Need::new(0, Shape::of(ask.template), &self.kinds);
        clearing::find(&self.rater, ask, &need, node, (going, candidates), thorough, effort)
    }

    pub fn hold(&mut self, node: NodeId, hold: Hold) {
        self.rater.hosts.holds_mut(node).push(hold);
    }

    /// Ends the workload's holds on the host, and returns them.
    pub fn release(&mut self, node: NodeId, workload: &Name, kind: Option<KindId>) -> Vec<Hold> {
        self.rater.hosts.holds_mut(node).extract_if(.., |hold| hold.is_for(workload, kind)).collect()
    }

    pub fn holds(&self, node: NodeId) -> &[Hold] {
        self.rater.hosts.get(node).map_or(&[], |host| &host.holds)
    }
}
