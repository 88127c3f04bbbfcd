//! A ledger that may be out of date becomes the start of a new epoch, and catches up with the hosts.

use std::collections::BTreeSet;

use super::{Adoptee, Goal, InstanceRow, Ledger, Outcome, RecoveryCommand, Step};
use crate::base::{Error, Identity, NodeId};
use crate::model::{self, Assignment, Fence, JobId, Membership, Version};

/// A fence holds its epoch above this many bits.
const FENCE_BITS: u32 = 40;

impl Ledger {
    /// Begins `epoch`, with `identity`, which has a seat, as the only controller and an empty log.
    pub(crate) fn recover(&mut self, identity: &Identity, epoch: u32, recovery: u64, time_ms: u64) {
        let step = &mut Step { actor: "recovery", time_ms, outcome: &mut Outcome::default() };
        let (me, from) = (identity.id(), self.cluster.version);
        self.cluster.version = Version { epoch, index: 0 };
        self.cluster.last_fence = self.epoch_fence();
        let asked =
            self.workloads.values().flat_map(|row| row.templates.values()).map(|template| template.lease);
        let leases =
            self.instances.values().map(|row| row.lease).chain(asked).chain([self.cluster.recovering]);
        (self.cluster.changing, self.cluster.recovering) =
            (None, leases.max().flatten().max(Some(self.cluster.timing.lease)));
        let detail = format!("epoch {epoch}, from entry {} of epoch {}", from.index, from.epoch);
        self.record(step, "recover", "cluster", detail);

        let mut seats = self.cluster.membership.seats.clone();
        for (other, seat) in seats.extract_if(.., |node, _| *node != me) {
            self.make_host(step, other, seat);
        }
        let membership = Membership { version: self.cluster.version, recovery, seats };
        let link = membership.endorsed_by(identity, self.cluster.id);
        self.set_membership(membership, link);

        // Each may have had a successor since, with a higher fence, so none can go on.
        let exclusive = self.instances.iter().filter(|(_, row)| row.lease.is_some());
        for fence in exclusive.map(|(fence, _)| *fence).collect::<Vec<_>>() {
            self.end_instance(step, fence, model::Outcome::LeaseExpired);
        }
        // A claim may have ended since, and its host have forgotten it, so none can go on either.
        self.cluster.queue.last_job = JobId::new(self.epoch_fence().get());
        for fence in self.claims.keys().copied().collect::<Vec<_>>() {
            self.recall(step, fence, "the cluster was recovered");
            self.end_claim(step, fence, model::Outcome::Stopped, Default::default());
        }
        // A backup has no blobs, and the quorum that had one need not have included this controller.
        for blob in self.blobs.keys().copied().collect::<Vec<_>>() {
            self.doubt_blob(step, blob);
        }
        self.doubt_volumes(step);
        for node in self.nodes.keys().copied().collect::<Vec<_>>() {
            let row = self.node_mut(step, node);
            row.unsurveyed = !row.revoked;
        }
    }

    /// Every fence of an earlier epoch is below this.
    pub(super) fn epoch_fence(&self) -> Fence {
        Fence::new(u64::from(self.cluster.version.epoch) << FENCE_BITS)
    }

    /// An instance that was placed in the part of history that is lost, if it can be taken on. Only what
    /// the ledger itself describes can be, or a host could bring work of its own into the cluster.
    pub(crate) fn adoptee(&self, node: NodeId, assignment: &Assignment) -> Option<Adoptee> {
        let Assignment { fence, workload, replica, template, lease, gpus, .. } = assignment;
        let row = self.workloads.get(workload).filter(|row| row.goal == Goal::Running)?;
        let (revision, _) = row.templates.iter().rfind(|(_, known)| *known == template)?;
        let trusted = self.nodes.get(&node)?.tier >= template.min_tier();
        let devices = gpus.len() == template.gpu.as_ref().map_or(0, |ask| ask.count as usize);
        let fits = trusted
            && devices
            && lease.is_none()
            && !template.exclusive
            && template.volumes.is_empty()
            && self.is_lost_fence(*fence);
        fits.then(|| Adoptee {
            fence: *fence,
            workload: workload.clone(),
            replica: *replica,
            revision: *revision,
            gpus: gpus.clone(),
        })
    }

    fn is_lost_fence(&self, fence: Fence) -> bool {
        fence < self.epoch_fence() && !self.instances.contains_key(&fence)
    }

    pub(super) fn run_recovery(&mut self, command: RecoveryCommand, step: &mut Step) -> Result<(), Error> {
        match command {
            RecoveryCommand::Adopt { node, held, unknown } if self.known(node)?.unsurveyed => {
                self.node_mut(step, node).unsurveyed = false;
                self.adopt(step, node, held.into_iter().collect(), unknown);
            }
            RecoveryCommand::Adopt { .. } => {}
            RecoveryCommand::Finish => self.cluster.recovering = None,
        }
        Ok(())
    }

    fn adopt(&mut self, step: &mut Step, node: NodeId, held: BTreeSet<Fence>, unknown: Vec<Adoptee>) {
        let gone = self
            .instances_on(node)
            .map(|(fence, _)| fence)
            .filter(|fence| *fence < self.epoch_fence() && !held.contains(fence));
        for fence in gone.collect::<Vec<_>>() {
            self.end_instance(step, fence, model::Outcome::Withdrawn);
        }
        for Adoptee { fence, workload, replica, revision, gpus } in unknown {
            let wanted = self
                .workloads
                .get(&workload)
                .is_some_and(|row| row.goal == Goal::Running && row.templates.contains_key(&revision));
            if wanted && self.is_lost_fence(fence) {
                let row = InstanceRow::new(workload, replica, revision, node, gpus);
                self.add_instance(
                    step,
                    fence,
                    row,
                    "adopt",
                    format!("fence {fence}, on {}", self.name_of(node)),
                );
            }
        }
        let strays = held.iter().filter(|fence| !self.instances.contains_key(fence)).count();
        let detail = format!("it has {} instances; {strays} are unknown, and are stopped", held.len());
        self.record(step, "survey", &node.to_string(), detail);
    }
}
