//! A host's volume assignments. It makes each durable before it acts on it, so a crash cannot take it back to one
//! that it had given up. It keeps a volume's writers apart by itself, whatever the leader believes of them.

use std::collections::BTreeMap;
use std::time::Duration;

use crate::base::{ClusterId, Error, Identity, Instant, NodeId, Timers, clip};
use crate::format::TableId;
use crate::io::{Io, Ticket, read_rows};
use crate::limits;
use crate::model::{Part, Session, Template, VolumeAssignment, VolumeId, VolumeProgress, VolumeReceipt};
use crate::port::{Effect, Records, RuntimeCommand};

/// After a failure. It doubles, up to 32 times as long.
const RETRY: Duration = Duration::from_millis(250);

pub(crate) struct HostVolumes {
    host: NodeId,
    held: BTreeMap<VolumeId, Held>,
    retries: Timers<VolumeId>,
}

struct Held {
    assignment: VolumeAssignment,
    written: Ticket,
    progress: VolumeProgress,
    /// The port has the assignment, or has answered it.
    asked: bool,
    failures: u32,
    /// The fence of an earlier assignment that the leader wants back, as one that was recovered from a backup may.
    disputed: Option<u64>,
}

impl Held {
    fn new(assignment: VolumeAssignment, written: Ticket) -> Self {
        Self {
            assignment,
            written,
            progress: VolumeProgress::Working(0),
            asked: false,
            failures: 0,
            disputed: None,
        }
    }
}

impl HostVolumes {
    pub fn load(host: NodeId, records: &Records) -> Result<Self, Error> {
        let mut volumes = Self { host, held: BTreeMap::new(), retries: Timers::default() };
        for record in read_rows::<(NodeId, VolumeId), VolumeAssignment>(records, TableId::HostVolumes) {
            let ((owner, id), assignment) = record?;
            volumes.held.extend((owner == host).then(|| (id, Held::new(assignment, Ticket::default()))));
        }
        Ok(volumes)
    }

    pub fn deadline(&self) -> Option<Instant> {
        self.retries.next()
    }

    pub fn writable(&self) -> impl Iterator<Item = &VolumeAssignment> {
        let open = |held: &&Held| {
            held.assignment.part == Part::Write
                && held.progress == VolumeProgress::Done
                && held.disputed.is_none()
        };
        self.held.values().filter(open).map(|held| &held.assignment)
    }

    /// Whether another host is to fetch one from here.
    pub fn lends(&self) -> bool {
        self.held.values().any(|held| matches!(held.assignment.part, Part::Lend(_)))
    }

    pub fn report(&self) -> Vec<(VolumeId, u64, VolumeProgress)> {
        let moved_on = "this host has since been told otherwise, by a ledger that was lost; find the true copy, and reclaim it";
        let one = |(id, held): (&VolumeId, &Held)| match held.disputed {
            Some(fence) => (*id, fence, VolumeProgress::Failed(moved_on.into())),
            None => (*id, held.assignment.fence, held.progress.clone()),
        };
        self.held.iter().map(one).collect()
    }

    pub fn is_empty(&self) -> bool {
        self.held.is_empty()
    }

    /// Those of the template's that are this host's to write to, whether or not they have been found yet.
    pub fn named_by(&self, template: &Template) -> Vec<VolumeAssignment> {
        let named = |assignment: &&VolumeAssignment| {
            assignment.part == Part::Write && template.volumes.contains(&assignment.name)
        };
        self.held.values().map(|held| &held.assignment).filter(named).cloned().collect()
    }

    /// Replaces them all. Says whether it has, or had, any.
    pub fn assign(&mut self, io: &mut Io, assigned: Vec<VolumeAssignment>) -> bool {
        let mut before = std::mem::take(&mut self.held);
        if before.is_empty() && assigned.is_empty() {
            return false;
        }
        for assignment in assigned.into_iter().take(limits::VOLUMES_PER_HOST) {
            let id = assignment.id;
            let fence = assignment.fence;
            let held = match before.remove(&id) {
                Some(held) if held.assignment == assignment => held,
                Some(held) if held.assignment.fence > fence => Held { disputed: Some(fence), ..held },
                _ => {
                    let written = io.journal.write(TableId::HostVolumes, &(self.host, id), Some(&assignment));
                    Held::new(assignment, written)
                }
            };
            self.held.insert(id, held);
        }
        for (id, Held { assignment, .. }) in before {
            io.journal.write::<_, VolumeAssignment>(TableId::HostVolumes, &(self.host, id), None);
            self.command(io, RuntimeCommand::Volume(VolumeAssignment { part: Part::Keep, ..assignment }));
        }
        true
    }

    /// Asks the runtime for what is due. `is_written` says whether an instance may be writing to a volume.
    pub fn flush(&mut self, io: &mut Io, is_written: impl Fn(&VolumeAssignment) -> bool) {
        while let Some(id) = self.retries.pop(io.now) {
            let failed = |held: &&mut Held| matches!(held.progress, VolumeProgress::Failed(_));
            if let Some(held) = self.held.get_mut(&id).filter(failed) {
                held.asked = false;
            }
        }
        let is_due = |held: &&Held| {
            let needs_quiet =
                matches!(held.assignment.part, Part::Lend(_) | Part::Receive { .. } | Part::Delete);
            !held.asked
                && io.journal.is_durable(held.written)
                && !(needs_quiet && is_written(&held.assignment))
        };
        for assignment in
            self.held.values().filter(is_due).map(|held| held.assignment.clone()).collect::<Vec<_>>()
        {
            self.held.get_mut(&assignment.id).expect("it was just found").asked = true;
            self.command(io, RuntimeCommand::Volume(assignment));
        }
    }

    /// Says whether that was news.
    pub fn on_progress(&mut self, io: &mut Io, id: VolumeId, fence: u64, progress: VolumeProgress) -> bool {
        let Some(held) = self.held.get_mut(&id).filter(|held| held.assignment.fence == fence) else {
            return false;
        };
        held.progress = match progress {
            VolumeProgress::Failed(why) => {
                tracing::warn!(volume = %held.assignment.name, %why, "trying again");
                self.retries.set(id, io.now + RETRY * (1 << held.failures.min(5)));
                held.failures += 1;
                VolumeProgress::Failed(clip(&why, limits::TEXT_BYTES))
            }
            VolumeProgress::Working(_) if matches!(held.progress, VolumeProgress::Listed(_)) => return false,
            progress => progress,
        };
        true
    }

    /// The leader has confirmed these since it heard that the copies are whole.
    pub fn sign(
        &mut self,
        identity: &Identity,
        cluster: ClusterId,
        session: Session,
        grants: &[(VolumeId, u64)],
    ) {
        for &(id, fence) in grants {
            if let Some(held) = self.held.get_mut(&id)
                && let Part::Receive { header, session: granted, .. } = held.assignment.part
                && (held.assignment.fence, granted, &held.progress) == (fence, session, &VolumeProgress::Done)
            {
                held.progress =
                    VolumeProgress::Received(identity.sign(cluster, &VolumeReceipt { header, fence }));
            }
        }
    }

    fn command(&self, io: &mut Io, command: RuntimeCommand) {
        io.push(Effect::Runtime { host: self.host, command });
    }
}
