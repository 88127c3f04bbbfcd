//! Waiting work is never polled. It is looked at again when a host changes in a way that could help it.

use std::ops::Bound;

use super::progress::Rank;
use super::reconciler::Reconciler;
use crate::base::{Instant, Name, NodeId};
use crate::ledger::Ledger;
use crate::scheduler::placement::{Engine, Objection};

/// With more openings than this, asking the index costs less than checking each of them.
const FEW: usize = 16;
/// Workloads that are woken for one plan. The openings are put to the others once these have had their pick.
const AT_ONCE: usize = 1024;

impl Reconciler {
    pub fn on_opening(&mut self, node: NodeId) {
        self.openings.insert(node);
        self.woken = None;
    }

    pub(crate) fn wake(&mut self, now: Instant, ledger: &Ledger, engine: &Engine) {
        while let Some((name, replica)) = self.timers.pop(now) {
            match replica {
                Some(replica) => self.touch(&name, replica),
                None => self.retry_everywhere(&name),
            }
        }
        for name in std::mem::take(&mut self.wandered) {
            for follower in self.followers(&name).cloned().collect::<Vec<_>>() {
                let progress = self.workloads.get_mut(&follower).expect("it follows");
                progress.dirty.extend(progress.replicas.keys());
                self.retry_everywhere(&follower);
            }
        }
        let openings = Vec::from_iter(std::mem::take(&mut self.openings));
        let after = self.woken.take();
        for hold in openings.iter().flat_map(|node| engine.holds(*node)).filter(|hold| hold.kind.is_none()) {
            self.retry(&hold.workload);
        }
        let waiting = self.starved.range((after.map_or(Bound::Unbounded, Bound::Excluded), Bound::Unbounded));
        let helped =
            |key: &(Rank, Name)| Some((key.clone(), self.leads(now, ledger, engine, &key.1, &openings)?));
        let helped: Vec<_> =
            waiting.take_while(|_| !openings.is_empty()).filter_map(helped).take(AT_ONCE).collect();
        if let Some((last, _)) = helped.get(AT_ONCE - 1) {
            self.openings = openings.into_iter().collect();
            self.woken = Some(last.clone());
        }
        for ((_, name), leads) in helped {
            match leads {
                Leads::Anywhere => self.retry_everywhere(&name),
                Leads::These(hosts) => {
                    self.workloads.get_mut(&name).expect("it is starved").leads.extend(hosts);
                    self.retry(&name);
                }
            }
        }
    }

    /// Nothing, if none of the openings could help the workload.
    fn leads(
        &self,
        now: Instant,
        ledger: &Ledger,
        engine: &Engine,
        name: &Name,
        openings: &[NodeId],
    ) -> Option<Leads> {
        let row = &ledger.workloads[name];
        let progress = &self.workloads[name];
        let may_hold_more = self.census.holds_left(progress.priority) > 0;
        let seeks = self.census.may_hold(progress.priority.level, progress.is_overtaken(now))
            && (may_hold_more || !progress.holds.is_empty());
        if (progress.crowded_out && may_hold_more && !progress.priority.preempt)
            || (!seeks && openings.len() > FEW)
            || row.held_revision().is_some()
        {
            return Some(Leads::Anywhere);
        }
        let wish = self.wish(ledger, name, row, row.revision);
        let ask = wish.ask(None);
        // A replica that is stuck may have an instance of its own to give up, and a workload that looks for room has others'.
        let helps = |node: &NodeId| match seeks || !progress.stuck.is_empty() {
            true => engine.could_ever_take(&ask, *node),
            false => engine.objection(&ask, *node).is_none_or(|why| matches!(why, Objection::Gated(_))),
        };
        Some(openings.iter().copied().filter(helps).collect())
            .filter(|hosts: &Vec<_>| !hosts.is_empty())
            .map(Leads::These)
    }

    fn retry(&mut self, name: &Name) {
        if let Some(progress) = self.workloads.get_mut(name) {
            progress.retry();
            self.dirty.insert((progress.rank, name.clone()));
        }
    }

    /// What has changed is not about one host, so an earlier search for room no longer stands.
    pub(crate) fn retry_everywhere(&mut self, name: &Name) {
        if let Some(progress) = self.workloads.get_mut(name) {
            progress.searched = None;
        }
        self.retry(name);
    }
}

/// Where a waiting workload should look for room.
enum Leads {
    Anywhere,
    These(Vec<NodeId>),
}
