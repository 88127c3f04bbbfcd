//! What it would take to make room for a replica on one host: whom to preempt, or to wait for.
//!
//! A victim always has a lower priority than its preemptor, so preemption cannot go in a circle.

use std::cmp::Reverse;
use std::collections::BTreeSet;

use super::placement::Hold;
use crate::base::NodeId;
use crate::features::workloads::Phase;
use crate::ledger::Ledger;
use crate::model::{Assignment, Cause, Fence, Priority};
use crate::scheduler::placement::{Ask, Engine, Unplaced};

/// After this much effort, one search settles for victims of which none could be spared.
const THOROUGH: usize = 200_000;

/// The search for room of one workload, or of one kind of job.
pub(crate) struct RoomSearch<'a> {
    pub ledger: &'a Ledger,
    pub ask: &'a Ask<'a>,
    pub priority: Priority,
    /// It has waited for so long that work of its own priority may no longer pass it.
    pub overtaken: bool,
    /// Instances and claims that the engine does not have.
    pub gone: &'a BTreeSet<Fence>,
    pub effort: usize,
    /// The application's gate refused a host on which room could have been made.
    pub gated: bool,
}

/// A way to make room for one replica on one host.
pub(crate) struct Offer {
    pub node: NodeId,
    pub cost: Cost,
    pub victims: Vec<Fence>,
    pub hold: Hold,
}

impl Offer {
    /// Whether all that is in the way is stopping, or will be told to at once.
    pub fn is_imminent(&self) -> bool {
        self.cost.awaited() == 0
    }
}

/// Lower is better, field by field.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, PartialOrd, Ord)]
pub(crate) struct Cost {
    /// Instances to wait for that end only when they are told to, and those that end by themselves.
    lasting: usize,
    finite: usize,
    victims: usize,
    highest_victim: Option<i32>,
    oldest_victim: Reverse<Option<Fence>>,
}

impl Cost {
    fn awaited(self) -> usize {
        self.lasting + self.finite
    }
}

impl RoomSearch<'_> {
    pub fn offer(&mut self, engine: &Engine, node: NodeId) -> Option<Offer> {
        self.offer_behind(engine, node, Cost::default())
    }

    /// For one more replica on a host where the last took the offer that cost `ahead`. The engine takes all that the
    /// earlier ones wait for to be gone, so this one waits for it too.
    pub fn offer_behind(&mut self, engine: &Engine, node: NodeId, ahead: Cost) -> Option<Offer> {
        self.effort += 1;
        engine.could_ever_take(self.ask, node).then_some(())?;
        let ledger = self.ledger;
        let level = self.priority.level;
        let mut going = Vec::new();
        let mut others = Vec::new();
        self.effort += ledger.reservations.of(node).instances as usize;
        let company = &self.ask.template.placement.together_with;
        for (fence, row) in
            ledger.instances.on(node).filter(|(fence, row)| !row.is_ended() && !self.gone.contains(fence))
        {
            let theirs = ledger.workloads[&row.workload].spec.priority;
            let finite = ledger.workloads.template_of(row).is_finite();
            let own = row.workload == *self.ask.workload && self.ask.kind.is_none();
            let lower = theirs.level < level;
            match row.phase {
                // That room is for the instance's own successor.
                Phase::Stopping { cause: Cause::Outdated, .. } if !own && !lower => {}
                Phase::Stopping { .. } => going.push(ledger.workloads.assignment(fence, row)),
                _ if company.contains(&row.workload) => {}
                _ if lower || (self.overtaken && finite && !own && theirs.level == level) => {
                    others.push((theirs, ledger.workloads.assignment(fence, row)))
                }
                _ => {}
            }
        }
        for (_, claim) in ledger.jobs.claims_on(node).filter(|(fence, _)| !self.gone.contains(fence)) {
            let theirs = claim.priority;
            let own = self.ask.kind == Some(claim.kind);
            if claim.stopping.is_some() {
                going.push(claim.assignment.clone());
            } else if theirs.level < level || (self.overtaken && !own && theirs.level == level) {
                others.push((theirs, claim.assignment.clone()));
            }
        }
        // The youngest has the least to lose.
        others.sort_by_key(|(theirs, other)| (theirs.level, Reverse(other.fence)));
        let mut clear = |others: &[&(Priority, Assignment)]| {
            let candidates: Vec<_> = others.iter().map(|(_, other)| other.clone()).collect();
            let thorough = self.effort < THOROUGH;
            let clearing = engine.clearing(self.ask, node, (&going, &candidates), thorough, &mut self.effort);
            self.gated |= matches!(clearing, Err(Unplaced::Gated));
            clearing.ok()
        };
        let preempt = self.priority.preempt && ahead.awaited() == 0;
        let weak: Vec<_> =
            others.iter().filter(|(theirs, _)| theirs.preemptible && theirs.level < level).collect();
        if let Some(mut clearing) = preempt.then(|| clear(&weak)).flatten() {
            let victims: Vec<_> = clearing.chosen.iter().map(|at| weak[*at].1.fence).collect();
            let highest_victim = clearing.chosen.last().map(|at| weak[*at].0.level);
            let oldest_victim = Reverse(victims.iter().min().copied());
            let cost = Cost { victims: victims.len(), highest_victim, oldest_victim, ..Cost::default() };
            clearing.hold.firm = true;
            return Some(Offer { node, cost, victims, hold: clearing.hold });
        }
        // Nobody is preempted while the room would still depend on others, who may never leave.
        let mut awaited: Vec<_> = others.iter().collect();
        awaited.sort_by_key(|(_, other)| (!other.template.is_finite(), other.fence));
        let mut clearing = (!going.is_empty() || !awaited.is_empty()).then(|| clear(&awaited))??;
        let finite = clearing.chosen.iter().filter(|at| awaited[**at].1.template.is_finite()).count();
        let lasting = ahead.lasting + clearing.chosen.len() - finite;
        // Its equals are not kept out for a wait that may never end.
        clearing.hold.firm = self.overtaken && lasting == 0;
        let cost = Cost { lasting, finite: ahead.finite + finite, ..Cost::default() };
        Some(Offer { node, cost, victims: Vec::new(), hold: clearing.hold })
    }
}
