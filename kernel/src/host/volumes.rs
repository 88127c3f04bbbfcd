//! A host's duties to volumes. It makes each durable before it acts on it, so a crash cannot take it back to one
//! that it had given up. It keeps a volume's writers apart by itself, whatever the leader believes of them.

use std::collections::BTreeMap;
use std::time::Duration;

use super::Host;
use super::instance::{Instance, Life, State};
use crate::base::{Error, Instant, NodeId, Timers, clip};
use crate::io::Io;
use crate::journal::{self, Space, Ticket};
use crate::limits;
use crate::model::{Part, VolumeAssignment, VolumeId, VolumeProgress, VolumeReceipt};
use crate::port::{Records, RuntimeCommand};
use crate::wire::Session;

/// After a failure. It doubles, up to 32 times as long.
const RETRY: Duration = Duration::from_millis(250);

#[derive(Default)]
pub(super) struct Volumes {
    held: BTreeMap<VolumeId, Held>,
    retries: Timers<VolumeId>,
}

struct Held {
    duty: VolumeAssignment,
    written: Ticket,
    standing: VolumeProgress,
    /// The port has the duty, or has answered it.
    asked: bool,
    failures: u32,
    /// The fence of an earlier duty that the leader wants back, as one that was recovered from a backup may.
    disputed: Option<u64>,
}

impl Held {
    fn new(duty: VolumeAssignment, written: Ticket) -> Self {
        Self {
            duty,
            written,
            standing: VolumeProgress::Working(0),
            asked: false,
            failures: 0,
            disputed: None,
        }
    }
}

impl Volumes {
    pub fn load(host: NodeId, records: &Records) -> Result<Self, Error> {
        let mut volumes = Self::default();
        for record in journal::read::<(NodeId, VolumeId), VolumeAssignment>(records, Space::HostVolumes) {
            let ((owner, id), duty) = record?;
            volumes.held.extend((owner == host).then(|| (id, Held::new(duty, Ticket::default()))));
        }
        Ok(volumes)
    }

    pub fn deadline(&self) -> Option<Instant> {
        self.retries.next()
    }

    pub fn writable(&self) -> impl Iterator<Item = &VolumeAssignment> {
        let open = |held: &&Held| {
            held.duty.part == Part::Write && held.standing == VolumeProgress::Done && held.disputed.is_none()
        };
        self.held.values().filter(open).map(|held| &held.duty)
    }

    /// Whether another host is to fetch one from here.
    pub fn lends(&self) -> bool {
        self.held.values().any(|held| matches!(held.duty.part, Part::Lend(_)))
    }

    pub fn report(&self) -> Vec<(VolumeId, u64, VolumeProgress)> {
        let moved_on = "this host has since been told otherwise, by a ledger that was lost; find the true copy, and reclaim it";
        let one = |(id, held): (&VolumeId, &Held)| match held.disputed {
            Some(fence) => (*id, fence, VolumeProgress::Failed(moved_on.into())),
            None => (*id, held.duty.fence, held.standing.clone()),
        };
        self.held.iter().map(one).collect()
    }
}

impl Host {
    pub(super) fn take_duties(&mut self, io: &mut Io, duties: Vec<VolumeAssignment>) {
        let mut before = std::mem::take(&mut self.volumes.held);
        if before.is_empty() && duties.is_empty() {
            return;
        }
        for duty in duties.into_iter().take(limits::VOLUMES_PER_HOST) {
            let (id, fence) = (duty.id, duty.fence);
            let held = match before.remove(&id) {
                Some(held) if held.duty == duty => held,
                Some(held) if held.duty.fence > fence => Held { disputed: Some(fence), ..held },
                _ => {
                    let written = io.journal.write(Space::HostVolumes, &(self.id, id), Some(&duty));
                    Held::new(duty, written)
                }
            };
            self.volumes.held.insert(id, held);
        }
        for (id, Held { duty, .. }) in before {
            io.journal.write::<_, VolumeAssignment>(Space::HostVolumes, &(self.id, id), None);
            self.command(io, RuntimeCommand::Volume(VolumeAssignment { part: Part::Keep, ..duty }));
        }
        io.reviews.extend(self.controllers(io));
        self.uplink.touch();
    }

    pub(super) fn flush_volumes(&mut self, io: &mut Io) {
        while let Some(id) = self.volumes.retries.pop(io.now) {
            let failed = |held: &&mut Held| matches!(held.standing, VolumeProgress::Failed(_));
            self.volumes.held.get_mut(&id).filter(failed).into_iter().for_each(|held| held.asked = false);
        }
        let is_due = |held: &&Held| {
            let needs_quiet = matches!(held.duty.part, Part::Lend(_) | Part::Receive { .. } | Part::Delete);
            !held.asked
                && io.journal.is_durable(held.written)
                && !(needs_quiet && self.instances.values().any(|i| i.may_write(&held.duty)))
        };
        for duty in
            self.volumes.held.values().filter(is_due).map(|held| held.duty.clone()).collect::<Vec<_>>()
        {
            self.volumes.held.get_mut(&duty.id).expect("it was just found").asked = true;
            self.command(io, RuntimeCommand::Volume(duty));
        }
    }

    pub(super) fn on_volume(&mut self, io: &mut Io, id: VolumeId, fence: u64, standing: VolumeProgress) {
        let Some(held) = self.volumes.held.get_mut(&id).filter(|held| held.duty.fence == fence) else {
            return;
        };
        held.standing = match standing {
            VolumeProgress::Failed(why) => {
                tracing::warn!(volume = %held.duty.name, %why, "trying again");
                self.volumes.retries.set(id, io.now + RETRY * (1 << held.failures.min(5)));
                held.failures += 1;
                VolumeProgress::Failed(clip(&why, limits::TEXT_BYTES))
            }
            VolumeProgress::Working(_) if matches!(held.standing, VolumeProgress::Listed(_)) => return,
            standing => standing,
        };
        self.uplink.touch();
        self.advance_writers(io);
    }

    /// The leader has confirmed these since it heard that the copies are whole.
    pub(super) fn sign_for_volumes(&mut self, session: Session, grants: &[(VolumeId, u64)]) {
        let Some((cluster, _)) = self.enrolment.cluster else { return };
        for &(id, fence) in grants {
            if let Some(held) = self.volumes.held.get_mut(&id)
                && let Part::Receive { header, session: granted, .. } = held.duty.part
                && (held.duty.fence, granted, &held.standing) == (fence, session, &VolumeProgress::Done)
            {
                held.standing =
                    VolumeProgress::Received(self.identity.sign(cluster, &VolumeReceipt { header, fence }));
                self.uplink.touch();
            }
        }
    }

    /// Those that were waiting for a volume, or for its last writer, may be able to start.
    pub(super) fn advance_writers(&mut self, io: &Io) {
        let waits = |instance: &&Instance| {
            matches!(instance.state, State::Idle { .. })
                && instance.assignment().is_some_and(|a| !a.template.volumes.is_empty())
        };
        if !self.volumes.held.is_empty() {
            self.instances
                .values()
                .map(Box::as_ref)
                .filter(waits)
                .for_each(|instance| self.timers.set(instance.fence, io.now));
        }
    }

    /// The duties of an instance's volumes, of those that it may write to.
    fn volumes_of(&self, instance: &Instance) -> impl Iterator<Item = &VolumeAssignment> {
        self.volumes
            .writable()
            .filter(|duty| instance.assignment().is_some_and(|a| a.template.volumes.contains(&duty.name)))
    }

    /// A survivor goes on with its volumes before they have been looked for again.
    pub(super) fn volumes_to_launch(&self, instance: &Instance) -> Vec<VolumeAssignment> {
        let named = |duty: &&VolumeAssignment| {
            duty.part == Part::Write
                && instance.assignment().is_some_and(|a| a.template.volumes.contains(&duty.name))
        };
        self.volumes.held.values().map(|held| &held.duty).filter(named).cloned().collect()
    }

    pub(super) fn has_its_volumes(&self, instance: &Instance) -> bool {
        let named = instance.assignment().map_or(0, |assignment| assignment.template.volumes.len());
        let is_free = |duty: &&VolumeAssignment| {
            self.instances.values().all(|other| other.fence == instance.fence || !other.may_write(duty))
        };
        named == 0 || self.volumes_of(instance).filter(is_free).count() == named
    }
}

impl Instance {
    /// Nothing is known of what an orphan writes to.
    fn may_write(&self, duty: &VolumeAssignment) -> bool {
        !matches!(self.state, State::Idle { .. })
            && match &self.stored.life {
                Life::Assigned(assignment) => assignment.template.volumes.contains(&duty.name),
                Life::Orphaned => true,
                Life::Over(_) => false,
            }
    }
}
