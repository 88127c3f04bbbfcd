//! Waiting work is never polled. It is looked at again when a host changes in a way that could help it.

use super::Reconciler;
use crate::base::{Instant, Name, NodeId};
use crate::ledger::Ledger;
use crate::limits;
use crate::placement::{Engine, Objection};

/// With more openings than this, asking the index costs less than checking each of them.
const FEW: usize = 16;

impl Reconciler {
    pub fn on_opening(&mut self, node: NodeId) {
        if !self.starved.is_empty() || self.census.has_holds() {
            self.openings.insert(node);
        }
    }

    pub(super) fn wake(&mut self, now: Instant, ledger: &Ledger, engine: &Engine) {
        while let Some((name, replica)) = self.timers.pop(now) {
            match replica {
                Some(replica) => self.touch(&name, replica),
                None => {
                    self.workloads.get_mut(&name).into_iter().for_each(|progress| progress.searched = None);
                    self.retry(&name);
                }
            }
        }
        for name in std::mem::take(&mut self.wandered) {
            for follower in self.followers.get(&name).into_iter().flatten() {
                let progress = self.workloads.get_mut(follower).expect("it follows");
                progress.dirty.extend(progress.replicas.keys());
                self.dirty.insert((progress.rank, follower.clone()));
            }
        }
        let openings = Vec::from_iter(std::mem::take(&mut self.openings));
        if openings.is_empty() {
            return;
        }
        for hold in openings.iter().flat_map(|node| engine.holds(*node)) {
            self.retry(&hold.workload);
        }
        let helped = |name: &Name| {
            let (row, progress) = (&ledger.workloads[name], &self.workloads[name]);
            let level = row.spec.priority.level;
            let seeks = self.census.may_hold(level, progress.is_overtaken(now));
            if openings.len() > FEW || (progress.crowded_out && self.census.holds_from(level) < limits::HOLDS)
            {
                return Some((name.clone(), None));
            }
            let wish = self.wish(ledger, name, row);
            let ask = wish.ask(None);
            // A replica that is stuck may have an instance of its own to give up, and a seeker has others'.
            let helps = |node: &NodeId| match seeks || !progress.stuck.is_empty() {
                true => engine.could_ever_take(&ask, *node),
                false => engine.objection(&ask, *node).is_none_or(|why| matches!(why, Objection::Gated(_))),
            };
            let leads: Vec<_> = openings.iter().copied().filter(helps).collect();
            (!leads.is_empty()).then(|| (name.clone(), Some(leads)))
        };
        for (name, leads) in self.starved.iter().filter_map(helped).collect::<Vec<_>>() {
            let progress = self.workloads.get_mut(&name).expect("it is starved");
            match leads {
                Some(leads) => progress.leads.extend(leads),
                None => progress.searched = None,
            }
            self.retry(&name);
        }
    }

    pub(super) fn retry(&mut self, name: &Name) {
        if let Some(progress) = self.workloads.get_mut(name) {
            progress.retry();
            self.dirty.insert((progress.rank, name.clone()));
        }
    }
}
