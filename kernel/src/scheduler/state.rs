//! All that the leader's other parts see of the scheduler.

use std::cell::Cell;
use std::collections::BTreeSet;

use super::candidates::Candidates;
use super::reconciler::Reconciler;
use super::views::Schedule;
use crate::base::{Instant, Name, NodeId};
use crate::cluster::Fleet;
use crate::features::jobs::Ending;
use crate::features::workloads::InstanceRow;
use crate::ledger::{Command, Ledger};
use crate::model::{Fence, KindId};
use crate::scheduler::placement::{Ask, Hooks, Spread};

pub(crate) struct Scheduler {
    candidates: Candidates,
    reconciler: Reconciler,
}

impl Scheduler {
    /// The caller goes on to tell it of each node.
    pub fn new(now: Instant, ledger: &Ledger, fleet: &Fleet, hooks: Hooks) -> Self {
        let mut scheduler =
            Self { candidates: Candidates::new(ledger, fleet, hooks), reconciler: Reconciler::default() };
        scheduler.learn(now, ledger, ledger.workloads.keys());
        for (kind, _) in ledger.jobs.live_kinds() {
            scheduler.on_job(kind);
        }
        scheduler
    }

    /// Knows of no host and no workload.
    pub fn empty() -> Self {
        Self { candidates: Candidates::empty(), reconciler: Reconciler::default() }
    }

    /// For a read with no leader: how these workloads stand by the ledger alone.
    pub fn recorded<'a>(
        now: Instant,
        ledger: &'a Ledger,
        fleet: &mut Fleet,
        names: impl IntoIterator<Item = &'a Name>,
    ) -> Self {
        // Why a workload waits may be the state of those in its `after`.
        let mut surveyed = BTreeSet::new();
        for name in names {
            surveyed.insert(name);
            let row = ledger.workloads.get(name);
            surveyed.extend(row.and_then(|row| row.spec.after.as_ref()).into_iter().flatten());
        }
        let mut scheduler = Self {
            candidates: Candidates::new(ledger, fleet, Hooks::default()),
            reconciler: Reconciler::default(),
        };
        scheduler.learn(now, ledger, surveyed.into_iter());
        scheduler.reconciler.survey_all(now, ledger, fleet);
        scheduler
    }

    fn learn<'a>(&mut self, now: Instant, ledger: &Ledger, names: impl Iterator<Item = &'a Name>) {
        self.reconciler
            .ordinals
            .extend(ledger.nodes.iter().filter_map(|(id, row)| Some((row.ordinal?, *id))));
        for name in names {
            for (fence, _) in ledger.instances.of(name) {
                self.reconciler.leases.on_instance(now, ledger, fence);
            }
            self.on_workload(ledger, name);
        }
    }

    pub fn on_workload(&mut self, ledger: &Ledger, name: &Name) {
        self.reconciler.on_workload(ledger, &mut self.candidates, name);
    }

    /// Its row has been added, changed or dropped.
    pub fn on_instance(
        &mut self,
        now: Instant,
        ledger: &Ledger,
        fence: Fence,
        node: NodeId,
        (workload, replica): (&Name, u32),
    ) {
        self.reconciler.leases.on_instance(now, ledger, fence);
        self.reconciler.touch(workload, replica);
        self.candidates.touch(node);
        self.reconciler.on_instance(now, node, workload, ledger.instances.get(&fence).map(Box::as_ref));
    }

    /// Its host has said something new of it.
    pub fn on_observed(&mut self, row: &InstanceRow) {
        self.reconciler.touch(&row.workload, row.replica);
    }

    pub fn on_job(&mut self, kind: KindId) {
        self.reconciler.lines.touch(kind);
    }

    pub fn on_claim(&mut self, node: NodeId, current: bool) {
        self.candidates.touch(node);
        self.reconciler.on_claim(node, current);
    }

    pub fn on_node(&mut self, ledger: &Ledger, node: NodeId) {
        self.candidates.touch(node);
        self.reconciler.on_node(ledger, node);
    }

    /// The host may be able to take more than before.
    pub fn on_opening(&mut self, node: NodeId) {
        self.reconciler.on_opening(node);
    }

    /// Renews the leases of the host's active instances, and returns those. A quorum has confirmed this leader.
    pub fn renew_leases(&mut self, now: Instant, ledger: &Ledger, host: NodeId) -> Vec<Fence> {
        self.reconciler.leases.renew(now, ledger, host)
    }

    /// `ended` are the claims that end earlier in the same entry, so that their room is used again without a pause.
    pub fn plan(
        &mut self,
        now: Instant,
        ledger: &Ledger,
        fleet: &mut Fleet,
        ended: &[Ending],
    ) -> Vec<Command> {
        for ending in ended {
            self.reconciler.lines.on_end(now, &ledger.jobs.claims()[&ending.fence], ending);
        }
        let gone = ended.iter().map(|ending| ending.fence).collect();
        self.reconciler.plan(now, ledger, fleet, &mut self.candidates, &gone)
    }

    /// The best host for a workload's volumes, of those that `takes` allows. Without a workload, the emptiest disk.
    pub fn choose_home(
        &mut self,
        ledger: &Ledger,
        fleet: &Fleet,
        user: Option<&Name>,
        takes: &dyn Fn(&NodeId) -> bool,
    ) -> Option<NodeId> {
        let mut hosts: BTreeSet<_> = self.candidates.engine.open_hosts().filter(takes).collect();
        let Some(user) = user else {
            return hosts
                .into_iter()
                .max_by_key(|host| fleet[host].vitals.as_ref().map(|vitals| vitals.disk_free));
        };
        let row = &ledger.workloads[user];
        hosts.retain(|host| ledger.secrets.kept_from(row.template(), *host).is_none());
        let ask = Ask {
            priority: row.spec.priority.level,
            entitled: Some(&hosts),
            ..Ask::new(user, row.template())
        };
        Some(self.candidates.engine.choose(&ask, &mut Spread::default()).ok()?.node)
    }

    pub fn has_unsurveyed(&self) -> bool {
        self.reconciler.has_unsurveyed()
    }

    pub fn view<'a>(&'a self, fleet: &'a Fleet, leads: bool) -> Schedule<'a> {
        Schedule {
            fleet,
            candidates: &self.candidates,
            reconciler: &self.reconciler,
            leads,
            looks: Cell::new(0),
        }
    }

    pub fn deadline(&self) -> Option<Instant> {
        self.reconciler.deadline()
    }

    pub fn footprint(&self) -> usize {
        self.reconciler.footprint()
    }
}
