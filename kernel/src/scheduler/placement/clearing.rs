//! Making room: the fewest instances that have to leave a host, and holding what they leave behind.

use std::sync::Arc;

use super::outlook::Outlook;
use super::room::{Need, Shape};
use super::{Ask, Engine, Unplaced};
use crate::base::{Name, NodeId};
use crate::model::{Assignment, Fence, KindId, Reservation, Slice, Template, Usage};

/// Sets that are tried on one host for a smaller one than the greedy choice.
const TRIES: usize = 2_000;

/// A waiting replica's hold on the room that some instances are to leave.
#[derive(Clone, Debug, PartialEq)]
pub struct Hold {
    pub workload: Name,
    pub kind: Option<KindId>,
    pub priority: i32,
    /// It also holds against work of its own priority.
    pub firm: bool,
    template: Arc<Template>,
    gpus: Vec<Slice>,
    pub(super) leaving: Vec<Assignment>,
}

#[derive(Debug)]
pub struct Clearing {
    pub node: NodeId,
    /// The positions of the chosen among the candidates, in order.
    pub chosen: Vec<usize>,
    pub hold: Hold,
}

impl Hold {
    pub fn is_for(&self, workload: &Name, kind: Option<KindId>) -> bool {
        (&self.workload, self.kind) == (workload, kind)
    }

    pub(super) fn binds(&self, ask: &Ask) -> bool {
        !self.is_for(ask.workload, ask.kind)
            && (ask.priority < self.priority || (self.firm && ask.priority == self.priority))
    }

    pub(super) fn reservation(&self) -> Reservation<'_> {
        Reservation { workload: &self.workload, template: &self.template, gpus: &self.gpus }
    }

    pub(super) fn forget_unless(&mut self, remains: impl Fn(Fence) -> bool) {
        self.leaving.retain(|leaving| remains(leaving.fence));
    }
}

impl Engine {
    /// Whether the host would take the replica if it were empty.
    pub fn could_ever_take(&self, ask: &Ask, node: NodeId) -> bool {
        self.host(node).is_some_and(|host| {
            host.welcomes(ask).is_ok()
                && Usage::NONE.shortfall(&host.listing.facts, ask.workload, ask.template).is_none()
        })
    }

    /// How one more replica comes to fit on the host, beside those that the workload holds room for.
    ///
    /// The instances in `going` are leaving anyway. Of the `candidates`, the fewest are chosen, and among
    /// as few the earliest. `effort` counts the sets that are tried. Past `TRIES` of them, or if not
    /// `thorough`, the choice may not be the smallest, but none of the chosen could stay.
    pub fn clearing(
        &self,
        ask: &Ask,
        node: NodeId,
        (going, candidates): (&[Assignment], &[Assignment]),
        thorough: bool,
        effort: &mut usize,
    ) -> Result<Clearing, Unplaced> {
        let host = self.host(node).filter(|_| self.could_ever_take(ask, node)).ok_or(Unplaced::NoHost)?;
        let slot = self.slots[&node];
        let mut outlook = Outlook::new(host, ask);
        host.holds
            .iter()
            .filter(|hold| hold.is_for(ask.workload, ask.kind))
            .for_each(|hold| outlook.assume(hold));
        for other in going.iter().chain(candidates) {
            outlook.lose(other.fence, other.reservation());
        }
        *effort += 1 + candidates.len();
        outlook.check().and_then(|()| self.is_wanted(ask, host)).map_err(|_| Unplaced::NoHost)?;
        self.gate(ask, slot).map_err(|_| Unplaced::Gated)?;

        let present: Vec<_> = (0..candidates.len()).filter(|at| outlook.has(candidates[*at].fence)).collect();
        let mut search = Search { outlook, candidates, tries: if thorough { TRIES } else { 0 } };
        let greedy = search.greedy(&present);
        for at in greedy.iter() {
            search.keep(*at);
        }
        let fewer = (1..greedy.len()).find_map(|count| search.exactly(count, &present));
        *effort += if thorough { TRIES - search.tries } else { 0 };
        let chosen = fewer.unwrap_or_else(|| {
            for at in greedy.iter() {
                search.lose(*at);
            }
            greedy
        });

        let gpus = search.outlook.devices(self, &Need::new(0, Shape::of(ask.template), &self.kinds));
        let mut leaving: Vec<_> =
            going.iter().chain(chosen.iter().map(|at| &candidates[*at])).cloned().collect();
        leaving.sort_by_key(|leaving| leaving.fence);
        let workload = ask.workload.clone();
        let template = ask.template.clone();
        Ok(Clearing {
            node,
            chosen,
            hold: Hold {
                workload,
                kind: ask.kind,
                priority: ask.priority,
                firm: false,
                template,
                gpus,
                leaving,
            },
        })
    }

    pub fn hold(&mut self, node: NodeId, hold: Hold) {
        self.hosts[self.slots[&node] as usize].holds.push(hold);
    }

    /// Ends the workload's holds on the host, and returns them.
    pub fn release(&mut self, node: NodeId, workload: &Name, kind: Option<KindId>) -> Vec<Hold> {
        self.hosts[self.slots[&node] as usize]
            .holds
            .extract_if(.., |hold| hold.is_for(workload, kind))
            .collect()
    }

    pub fn holds(&self, node: NodeId) -> &[Hold] {
        self.host(node).map_or(&[], |host| &host.holds)
    }
}

struct Search<'a> {
    outlook: Outlook<'a>,
    candidates: &'a [Assignment],
    tries: usize,
}

impl Search<'_> {
    fn lose(&mut self, at: usize) {
        self.outlook.lose(self.candidates[at].fence, self.candidates[at].reservation());
    }

    fn keep(&mut self, at: usize) {
        self.outlook.keep(self.candidates[at].fence, self.candidates[at].reservation());
    }

    /// With all of them gone, takes back each that can stay, from the last. Returns the others.
    fn greedy(&mut self, all: &[usize]) -> Vec<usize> {
        let mut chosen = Vec::new();
        for &at in all.iter().rev() {
            self.keep(at);
            if self.outlook.check().is_err() {
                self.lose(at);
                chosen.insert(0, at);
            }
        }
        chosen
    }

    /// The earliest `count` of `among` whose leaving is enough. If there are such, they are left gone.
    fn exactly(&mut self, count: usize, among: &[usize]) -> Option<Vec<usize>> {
        if count == 0 {
            return self.outlook.check().is_ok().then(Vec::new);
        }
        let candidates = self.candidates;
        let alike = |a: usize, b: usize| {
            let a = &candidates[a];
            let b = &candidates[b];
            Arc::ptr_eq(&a.template, &b.template) && (&a.workload, &a.gpus) == (&b.workload, &b.gpus)
        };
        for (position, &at) in among.iter().enumerate().take((among.len() + 1).saturating_sub(count)) {
            if position > 0 && alike(among[position - 1], at) {
                continue;
            }
            self.tries = self.tries.checked_sub(1)?;
            self.lose(at);
            if let Some(mut rest) = self.exactly(count - 1, &among[position + 1..]) {
                rest.insert(0, at);
                return Some(rest);
            }
            self.keep(at);
        }
        None
    }
}
