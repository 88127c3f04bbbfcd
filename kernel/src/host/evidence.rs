//! What a host signs about itself: for its retirement, and for a cutover.

use super::Host;
use super::instance::{Instance, Life, State};
use crate::base::{NodeId, Signed};
use crate::io::Io;
use crate::model::{Evidence, Parting};
use crate::wire::{Activity, ToController};

impl Host {
    pub(super) fn parting(&self, io: &Io) -> Option<Signed<Parting>> {
        let (removed, (cluster, _)) = (self.enrolment.owed.clone()?, self.enrolment.cluster?);
        let is_gone = |instance: &Instance| {
            matches!((&instance.state, &instance.stored.life), (State::Idle { .. }, Life::Over(_)))
                && io.journal.is_durable(instance.written)
        };
        let cleared = io.journal.is_durable(self.enrolment_ticket)
            && self.instances.values().all(|instance| is_gone(instance));
        cleared.then(|| self.identity.sign(cluster, &Parting { removed }))
    }

    /// A host that cannot write to its disk vouches for nothing.
    pub(super) fn on_challenge(&self, io: &mut Io, leader: NodeId, challenge: u64) {
        let Some((cluster, _)) = self.enrolment.cluster.filter(|_| !io.journal.is_stalled()) else { return };
        let is_ready = |instance: &Instance| {
            instance.observe(io).is_some_and(|observed| observed.activity == Activity::Ready)
        };
        let evidence = Evidence {
            challenge,
            writable: self.volumes.writable().map(|duty| (duty.id, duty.fence)).collect(),
            ready: self
                .instances
                .values()
                .filter(|instance| is_ready(instance))
                .map(|instance| instance.fence)
                .collect(),
        };
        io.tell_controller(self.id, leader, ToController::Evidence(self.identity.sign(cluster, &evidence)));
    }
}
