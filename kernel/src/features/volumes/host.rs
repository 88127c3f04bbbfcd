//! A host's volume assignments. It makes each durable before it acts on it, so a crash cannot take it back to one
//! that it had given up. It keeps a volume's writers apart by itself, whatever the leader believes of them, and has
//! them hold still for the last changes of a snapshot.

use std::collections::BTreeMap;
use std::time::Duration;

use crate::base::{ClusterId, Error, Identity, Instant, Name, NodeId, Timers, clip, units};
use crate::format::TableId;
use crate::io::{Io, Ticket, read_rows};
use crate::limits;
use crate::model::{
    Holdings, Part, Session, Taken, Template, VolumeAssignment, VolumeId, VolumeProgress, VolumeReceipt,
};
use crate::port::{Effect, Records, RuntimeCommand};

/// After a failure. It doubles, up to 32 times as long.
const RETRY: Duration = Duration::from_millis(250);

/// After a refusal, which the leader has long acted on unless it is out of reach.
const RETRY_REFUSED: Duration = Duration::from_secs(60);

pub(crate) struct HostVolumes {
    host: NodeId,
    held: BTreeMap<VolumeId, Held>,
    retries: Timers<VolumeId>,
    holdings: Holdings,
    /// One at a time, so that no writer waits for another's changes to be sent.
    capture: Option<Capture>,
}

/// The last changes of a snapshot, for which its volume has to hold still.
struct Capture {
    /// Of the assignment that sends them.
    id: VolumeId,
    volume: Name,
    until: Instant,
    asked: bool,
}

/// How far a volume's writers are from holding still. The furthest counts.
#[derive(Clone, Copy, PartialEq, Eq, PartialOrd, Ord)]
pub(crate) enum Writing {
    No,
    PausedUntil(Instant),
    Yes,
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
    pub fn load(host: NodeId, holdings: Holdings, records: &Records) -> Result<Self, Error> {
        let mut volumes =
            Self { host, held: BTreeMap::new(), retries: Timers::default(), holdings, capture: None };
        for record in read_rows::<(NodeId, VolumeId), VolumeAssignment>(records, TableId::HostVolumes) {
            let ((owner, id), assignment) = record?;
            volumes.held.extend((owner == host).then(|| (id, Held::new(assignment, Ticket::default()))));
        }
        Ok(volumes)
    }

    pub fn deadline(&self) -> Option<Instant> {
        self.retries.next().into_iter().chain(self.capture.as_ref().map(|capture| capture.until)).min()
    }

    pub fn holdings(&self) -> Holdings {
        self.holdings.clone()
    }

    /// The volume that nothing may write to just now, and until when at the latest.
    pub fn must_be_still(&self) -> Option<(&Name, Instant)> {
        self.capture.as_ref().map(|capture| (&capture.volume, capture.until))
    }

    pub fn writable(&self) -> impl Iterator<Item = &VolumeAssignment> {
        let open = |held: &&Held| {
            held.assignment.part == Part::Write
                && held.progress == VolumeProgress::Done
                && held.disputed.is_none()
        };
        self.held.values().filter(open).map(|held| &held.assignment)
    }

    /// Whether another node may open a stream to this one about a volume.
    pub fn lends(&self) -> bool {
        self.held.values().any(|held| {
            matches!(held.assignment.part, Part::Lend(_) | Part::Send { .. } | Part::Serve(..) | Part::Import)
        }) || !self.holdings.snapshots.is_empty()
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
        for assignment in assigned.into_iter().take(limits::VOLUME_ASSIGNMENTS) {
            let id = assignment.id;
            let fence = assignment.fence;
            let held = match before.remove(&id) {
                Some(held) if held.assignment == assignment => held,
                Some(held) if held.assignment.fence > fence && is_about_the_volume(&assignment.part) => {
                    Held { disputed: Some(fence), ..held }
                }
                _ => {
                    self.retries.cancel(&id);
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

    /// Asks the runtime for what is due. Says whether the volume that has to hold still has changed.
    pub fn flush(&mut self, io: &mut Io, writing: impl Fn(&Name) -> Writing) -> bool {
        while let Some(id) = self.retries.pop(io.now) {
            let failed = |held: &&mut Held| {
                matches!(held.progress, VolumeProgress::Failed(_) | VolumeProgress::Refused(_))
            };
            if let Some(held) = self.held.get_mut(&id).filter(failed) {
                held.asked = false;
            }
        }
        let is_due = |held: &&Held| {
            let VolumeAssignment { name, part, .. } = &held.assignment;
            let needs_quiet = || match part {
                Part::Lend(_) | Part::Receive { .. } | Part::Mirror(_) | Part::Delete => true,
                // A writer of that name may have the copy that has taken this one's place.
                Part::Release => self.writable().all(|other| other.name != *name),
                _ => false,
            };
            !held.asked
                && io.journal.is_durable(held.written)
                && !(needs_quiet() && writing(name) != Writing::No)
        };
        for assignment in
            self.held.values().filter(is_due).map(|held| held.assignment.clone()).collect::<Vec<_>>()
        {
            self.held.get_mut(&assignment.id).expect("it was just found").asked = true;
            let copy = (assignment.name.clone(), assignment.id);
            match assignment.part {
                Part::Mirror(_) | Part::Receive { .. } => _ = self.holdings.copies.insert(copy, false),
                Part::Create | Part::Restore(_) | Part::Import if assignment.path.is_none() => {
                    _ = self.holdings.copies.entry(copy).or_default()
                }
                _ => {}
            }
            self.command(io, RuntimeCommand::Volume(assignment));
        }
        self.follow_capture(io, writing)
    }

    fn follow_capture(&mut self, io: &mut Io, writing: impl Fn(&Name) -> Writing) -> bool {
        let wants_one = |held: &Held| {
            matches!(held.assignment.part, Part::Send { snapshot: true, .. })
                && held.progress == VolumeProgress::CaughtUp
        };
        let Some(capture) = &mut self.capture else {
            let next = self.held.values().find(|held| wants_one(held)).map(|held| &held.assignment);
            let until = io.now + limits::SNAPSHOT_PAUSE;
            self.capture =
                next.map(|next| Capture { id: next.id, volume: next.name.clone(), until, asked: false });
            return self.capture.is_some();
        };
        let Capture { id, until, .. } = *capture;
        if !self.held.get(&id).is_some_and(wants_one) {
            self.capture = None;
        } else if until <= io.now {
            let why =
                format!("its last changes took over {} to send", units::duration(limits::SNAPSHOT_PAUSE));
            self.end_capture(io, VolumeProgress::Refused(why));
            self.capture = None;
        } else if !capture.asked
            && [Writing::No, Writing::PausedUntil(until)].contains(&writing(&capture.volume))
        {
            capture.asked = true;
            self.command(io, RuntimeCommand::Capture { id, until });
        }
        self.capture.is_none()
    }

    /// A paused writer is about to go on, so what is being sent for a snapshot must not count.
    pub fn spoil_capture(&mut self, io: &mut Io) {
        self.end_capture(io, VolumeProgress::Failed("its writer was stopped meanwhile".into()));
    }

    fn end_capture(&mut self, io: &mut Io, why: VolumeProgress) {
        let Some(held) = self.capture.as_ref().and_then(|capture| self.held.get(&capture.id)) else { return };
        let assignment = held.assignment.clone();
        if held.progress == VolumeProgress::CaughtUp {
            self.on_progress(io, assignment.id, assignment.fence, why);
            // Its answer is for no assignment that is held.
            self.command(
                io,
                RuntimeCommand::Volume(VolumeAssignment { part: Part::Keep, fence: 0, ..assignment }),
            );
        }
    }

    /// Says whether that was news.
    pub fn on_progress(&mut self, io: &mut Io, id: VolumeId, fence: u64, progress: VolumeProgress) -> bool {
        use VolumeProgress::{CaughtUp, Done, Failed, Listed, Offering, Refused, Stored, Working};
        let Some(held) = self.held.get_mut(&id).filter(|held| held.assignment.fence == fence) else {
            return false;
        };
        let VolumeAssignment { name, part, path, .. } = &held.assignment;
        let copy = (name.clone(), id);
        match (part, &progress) {
            // It is from before the capture was ended.
            (Part::Send { .. }, CaughtUp | Offering(_) | Working(_)) if self.retries.contains(&id) => {
                return false;
            }
            (_, Working(_)) if matches!(held.progress, Listed(_) | Offering(_) | CaughtUp) => return false,
            (Part::Create | Part::Write | Part::Receive { .. } | Part::Restore(_) | Part::Import, Done)
                if path.is_none() =>
            {
                self.holdings.copies.insert(copy, true);
            }
            (Part::Delete | Part::Release, Done) => _ = self.holdings.copies.remove(&copy),
            (Part::Store(snapshot, _), Stored { bytes, .. }) => {
                self.holdings
                    .snapshots
                    .insert(snapshot.clone(), Taken { time_ms: io.wall_ms, bytes: *bytes });
            }
            (Part::Discard(snapshot), Done) => _ = self.holdings.snapshots.remove(snapshot),
            _ => {}
        }
        if let Some(capture) = self.capture.as_mut().filter(|capture| capture.id == id) {
            // Another capture may be asked for before the writer has been let go.
            capture.asked = false;
        }
        held.progress = match progress {
            Failed(why) => {
                tracing::warn!(volume = %name, %why, "trying again");
                self.retries.set(id, io.now + RETRY * (1 << held.failures.min(5)));
                held.failures += 1;
                Failed(clip(&why, limits::TEXT_BYTES))
            }
            Refused(why) => {
                tracing::warn!(volume = %name, %why, "cannot copy a volume");
                self.retries.set(id, io.now + RETRY_REFUSED);
                Refused(clip(&why, 2 * limits::TEXT_BYTES))
            }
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

/// Whether the part says who has the volume's true copy, which a ledger that is out of date must not take back.
fn is_about_the_volume(part: &Part) -> bool {
    !matches!(part, Part::Send { .. } | Part::Serve(..) | Part::Store(..) | Part::Discard(_) | Part::Release)
}
