//! The wiring between a leader's parts that watch claims, store their outputs, and keep the queue's clocks.

use std::collections::BTreeSet;

use crate::base::{Addr, Instant, Name, NodeId};
use crate::cluster::{Contact, Fleet};
use crate::features::blobs::{Staging, Swarms};
use crate::features::jobs::{ClaimWatch, Ending, JobCommand, JobWaiters};
use crate::features::schedules::SlotClock;
use crate::io::Io;
use crate::ledger::{Command, Ledger};
use crate::model::{Blob, Caller, Fence, JobId, Tier, Version};
use crate::scheduler::Scheduler;

pub(super) struct JobWork {
    claims: ClaimWatch,
    waiters: JobWaiters,
    staging: Staging,
    swarms: Swarms,
    slots: SlotClock,
    /// The claims that await a child, and have yet to give up their slots.
    yields: BTreeSet<Fence>,
}

impl JobWork {
    pub fn new(io: &Io, ledger: &Ledger) -> Self {
        let mut work = Self {
            claims: ClaimWatch::default(),
            waiters: JobWaiters::new(io, &ledger.jobs),
            staging: Staging::default(),
            swarms: Swarms::default(),
            slots: SlotClock::new(&ledger.schedules),
            yields: BTreeSet::new(),
        };
        for (fence, claim) in ledger.jobs.claims() {
            work.on_claim(io.now, ledger, *fence, claim.node);
        }
        work
    }

    pub fn on_claim(&mut self, now: Instant, ledger: &Ledger, fence: Fence, host: NodeId) {
        self.claims.on_claim(now, ledger.cluster.version, &ledger.jobs, fence, host);
    }

    pub fn on_report(&mut self, now: Instant, ledger: &Ledger, host: NodeId, contact: &Contact) {
        self.claims.on_report(now, &ledger.jobs, host, contact);
    }

    /// Returns those who waited for the job, if it has finished.
    pub fn on_job(&mut self, now: Instant, ledger: &Ledger, id: JobId) -> Vec<Caller> {
        self.waiters.on_job(now, &ledger.jobs, id)
    }

    /// `fence` is the caller's, if that is running work.
    pub fn park(
        &mut self,
        now: Instant,
        ledger: &Ledger,
        job: JobId,
        (caller, fence): (Caller, Option<Fence>),
    ) {
        self.waiters.park(now, job, caller);
        self.yields.extend(
            fence.filter(|fence| ledger.jobs.current_claim(*fence).is_some_and(|claim| claim.has_slot())),
        );
    }

    pub fn on_schedule(&mut self, io: &Io, ledger: &Ledger, name: &Name) {
        self.slots.on_schedule(io, &ledger.schedules, name);
    }

    pub fn poll_impatient(&mut self, now: Instant) -> Option<(JobId, Vec<Caller>)> {
        self.waiters.poll_impatient(now)
    }

    pub fn on_blob(&mut self, ledger: &Ledger, blob: Blob) {
        self.staging.on_blob(ledger.blob_view(), blob);
        self.claims.on_blob();
    }

    pub fn on_holding(&mut self, ledger: &Ledger, from: NodeId, held: &[(Blob, Version)]) {
        self.staging.on_holding(ledger.blob_view(), from, held);
    }

    pub fn on_fetch_failed(&mut self, ledger: &Ledger, fleet: &Fleet, blob: Blob, why: String) {
        if let Some(host) = self.staging.on_fetch_failed(ledger.blob_view(), fleet, blob, why) {
            self.claims.touch(host);
        }
    }

    /// The hosts from which this one is to fetch the blob, with their addresses.
    pub fn sharers(
        &mut self,
        io: &Io,
        ledger: &Ledger,
        fleet: &Fleet,
        host: NodeId,
        blob: Blob,
    ) -> Vec<(NodeId, Vec<Addr>)> {
        let addresses = |node| fleet.addresses(io, ledger.cluster_view(), node);
        let can_serve = |node| {
            fleet.get(&node).is_some_and(Contact::is_heard)
                && ledger.nodes.get(&node).is_some_and(|row| row.tier > Tier::Discovered)
                && !addresses(node).is_empty()
        };
        self.swarms
            .join(io.now, blob, host, can_serve)
            .into_iter()
            .map(|node| (node, addresses(node)))
            .collect()
    }

    /// A caller is about to name these.
    pub fn spare(&mut self, blobs: &[Blob]) {
        self.staging.spare(blobs);
    }

    /// Ends the claims that are over, and has the scheduler plan with the room that they leave.
    pub fn plan_claims(
        &mut self,
        io: &Io,
        ledger: &Ledger,
        fleet: &mut Fleet,
        scheduler: &mut Scheduler,
    ) -> impl Iterator<Item = Command> + use<> {
        let mut offers = Vec::new();
        let upload = &mut |blob, fence| self.staging.upload(ledger.blob_view(), blob, fence, &mut offers);
        let ended = self.claims.plan(io, &ledger.nodes, &ledger.jobs, fleet, upload);
        let scheduled = scheduler.plan(io.now, ledger, fleet, &ended);
        let end =
            |Ending { fence, outcome, result }| Command::Job(JobCommand::End { fence, outcome, result });
        offers.into_iter().map(Command::Blob).chain(ended.into_iter().map(end)).chain(scheduled)
    }

    /// Adds what is due for blobs, parents, schedules, delays and finished jobs. `began` is when this leadership did.
    pub fn plan_upkeep(&mut self, io: &mut Io, ledger: &Ledger, began: Instant, plan: &mut Vec<Command>) {
        plan.extend(self.staging.plan(io, ledger.blob_view(), began).into_iter().map(Command::Blob));
        plan.extend(
            std::mem::take(&mut self.yields).into_iter().map(|fence| Command::Job(JobCommand::Yield(fence))),
        );
        plan.extend(self.slots.plan(io, &ledger.schedules, &ledger.jobs).into_iter().map(Command::Schedule));
        let jobs = self.waiters.plan(io, &ledger.jobs, ledger.cluster.uptime(), !plan.is_empty());
        plan.extend(jobs.into_iter().map(Command::Job));
    }

    pub fn abandon(self, io: &mut Io) {
        self.waiters.abandon(io);
    }

    pub fn deadline(&self) -> Option<Instant> {
        self.claims.deadline().into_iter().chain(self.waiters.deadline()).chain(self.slots.deadline()).min()
    }

    pub fn len(&self) -> usize {
        self.claims.len() + self.waiters.len() + self.staging.len()
    }
}
