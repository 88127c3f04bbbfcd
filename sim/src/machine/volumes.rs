//! Volumes and snapshots on a simulated disk. A copy's content is the number of writes that it has had.

use std::collections::BTreeMap;
use std::time::Duration;

use moorline::NodeId;
use moorline_kernel::base::{ClusterId, Identity, Instant, Name};
use moorline_kernel::model::{
    Feed, Header, Holdings, Part, SnapshotId, Taken, VolumeAssignment, VolumeId, VolumeProgress,
    VolumeReceipt,
};
use moorline_kernel::port::RuntimeEvent;

use crate::base::context::{Context, Host};
use crate::base::coverage::Sign;
use crate::base::event::{Event, VolumeStep};
use crate::scenario::DiskFault;

/// Steps in a transfer, between which it may break.
const CHUNKS: u64 = 4;

/// The content of every tar file that is imported.
const IMPORTED: u64 = 1000;

#[derive(Default)]
pub(crate) struct VolumeStore {
    /// Whole copies.
    copies: BTreeMap<VolumeId, u64>,
    /// Of every directory, whole or not.
    names: BTreeMap<VolumeId, Name>,
    /// The chunks that have arrived of a manifest.
    partial: BTreeMap<VolumeId, (Header, u64)>,
    snapshots: BTreeMap<SnapshotId, u64>,
    /// The last assignment that the port was given for each id.
    assignments: BTreeMap<VolumeId, Given>,
    given: u64,
}

struct Given {
    assignment: VolumeAssignment,
    /// The life of the process that gave it.
    life: u64,
    /// Tells its steps from those of an earlier assignment.
    number: u64,
    /// What has arrived from its feed.
    chunks: u64,
    offer: Option<Offer>,
    /// It has a further step to come, and so a further report.
    is_working: bool,
}

/// How far the sending side of a feed is.
#[derive(Clone, Copy, PartialEq)]
pub(crate) enum Offer {
    /// The files are sent as they are, however they change meanwhile.
    Live,
    AwaitsCapture,
    /// The last changes are on their way. The volume had the content `from` when they set out.
    Capturing {
        from: u64,
        until: Instant,
    },
    /// This content can be had whole.
    Still(u64),
}

/// What a step has done that others have to know.
pub(crate) enum Deed {
    /// A directory that was not there has been made, empty.
    Made,
    /// A whole copy with this content was deleted, or is being overwritten.
    Destroyed(u64),
    /// The volume was made of a snapshot or a tar file with this content.
    Filled(u64),
    /// The last changes for a snapshot were sent. The volume had the content `from` before, and `to` after.
    Captured {
        volume: VolumeId,
        from: u64,
        to: u64,
    },
    Stored(SnapshotId),
    Discarded(SnapshotId),
    /// The taker has caught up, so the sender of this feed is to capture.
    CaughtUp(Feed),
}

/// What a step has come to.
type Outcome = Result<(VolumeProgress, Option<Deed>), VolumeProgress>;

fn failed(why: &str) -> VolumeProgress {
    VolumeProgress::Failed(why.into())
}

impl VolumeStore {
    pub fn copies(&self) -> &BTreeMap<VolumeId, u64> {
        &self.copies
    }

    /// The directories of volumes that have this name, whole or not.
    pub fn named<'a>(&'a self, name: &'a Name) -> impl Iterator<Item = VolumeId> {
        self.names.iter().filter(move |(_, other)| *other == name).map(|(id, _)| *id)
    }

    pub fn holdings(&self) -> Holdings {
        let copy = |(id, name): (&VolumeId, &Name)| ((name.clone(), *id), self.copies.contains_key(id));
        Holdings {
            copies: self.names.iter().map(copy).collect(),
            snapshots: self.snapshots.keys().map(|id| (id.clone(), Taken::default())).collect(),
        }
    }

    pub fn assignment(&self, id: VolumeId) -> Option<&VolumeAssignment> {
        self.assignments.get(&id).map(|given| &given.assignment)
    }

    /// A run writes to the volume.
    pub fn write(&mut self, id: VolumeId) {
        if let Some(content) = self.copies.get_mut(&id) {
            *content += 1;
        }
    }

    #[cfg(test)]
    pub fn roll_back(&mut self, id: VolumeId) {
        self.copies.insert(id, 0);
    }

    /// Whether the process of this `life` has been told to lend exactly `wanted` to `peer`.
    pub fn lends(&self, life: u64, id: VolumeId, peer: NodeId, wanted: &Header) -> bool {
        let (Some(given), Some(content)) = (self.assignments.get(&id), self.copies.get(&id)) else {
            return false;
        };
        given.assignment.part == Part::Lend(peer)
            && given.life == life
            && header(&given.assignment, *content) == *wanted
    }

    /// What the process of this `life` would send to `peer` on the feed.
    pub fn offer(&self, life: u64, feed: &Feed, peer: NodeId) -> Option<Offer> {
        let given = self.assignments.get(&feed.id)?;
        let (Part::Send { to, .. } | Part::Serve(_, to)) = given.assignment.part else { return None };
        given.offer.filter(|_| (given.life, given.assignment.fence, to) == (life, feed.fence, peer))
    }

    pub fn assign(&mut self, cx: &mut Context, host: Host, disk: DiskFault, assignment: VolumeAssignment) {
        self.given += 1;
        let step = VolumeStep { node: host.node, id: assignment.id, number: self.given };
        let given = Given {
            assignment,
            life: host.life,
            number: self.given,
            chunks: 0,
            offer: None,
            is_working: true,
        };
        self.assignments.insert(step.id, given);
        schedule(cx, disk, step);
    }

    /// Reports each volume that is on its way as received, with a receipt that is wrong in one way.
    pub fn forge_receipts(&self, cx: &mut Context, host: Host, identity: &Identity, cluster: ClusterId) {
        for Given { assignment, .. } in
            self.assignments.values().filter(|given| given.life == host.life && given.is_working)
        {
            let Part::Receive { header, .. } = assignment.part else { continue };
            if self.copies.contains_key(&assignment.id) {
                continue;
            }
            let mut receipt = VolumeReceipt { header, fence: assignment.fence };
            let mut signer = identity.clone();
            match cx.dice.range(0..=2) {
                0 => receipt.fence -= 1,
                1 => receipt.header.digest = cx.dice.bytes(),
                _ => signer = Identity::from_secret(&cx.dice.bytes()),
            }
            cx.hit(Sign::ForgedReceipt);
            report(cx, host, assignment, VolumeProgress::Received(signer.sign(cluster, &receipt)));
        }
    }

    /// The taker of a snapshot comes no closer while the volume is written.
    pub fn on_caught_up(&mut self, cx: &mut Context, host: Host, feed: &Feed) {
        if let Some(given) =
            self.assignments.get_mut(&feed.id).filter(|given| given.offer == Some(Offer::Live))
        {
            given.offer = Some(Offer::AwaitsCapture);
            report(cx, host, &given.assignment, VolumeProgress::CaughtUp);
        }
    }

    pub fn capture(&mut self, cx: &mut Context, host: Host, disk: DiskFault, id: VolumeId, until: Instant) {
        if let Some(given) = self.assignments.get_mut(&id)
            && given.offer == Some(Offer::AwaitsCapture)
            && let Part::Send { volume, .. } = given.assignment.part
            && let Some(&from) = self.copies.get(&volume)
        {
            given.offer = Some(Offer::Capturing { from, until });
            schedule(cx, disk, VolumeStep { node: host.node, id, number: given.number });
        }
    }

    /// Does the next part of an assignment. `offer` is what its source, if it has one in reach, would send.
    pub fn step(
        &mut self,
        cx: &mut Context,
        host: Host,
        disk: DiskFault,
        step: VolumeStep,
        offer: Option<Offer>,
    ) -> Option<(VolumeAssignment, Deed)> {
        let given = self
            .assignments
            .get(&step.id)
            .filter(|given| given.life == host.life && given.number == step.number)?;
        let assignment = given.assignment.clone();
        let outcome = self.work_on(&assignment, host.clock.mono(cx.now()), disk, offer);
        let (progress, deed) = outcome.unwrap_or_else(|failure| (failure, None));
        let is_working = matches!(progress, VolumeProgress::Working(_));
        self.given(step.id).is_working = is_working;
        if is_working {
            schedule(cx, disk, step);
        }
        report(cx, host, &assignment, progress);
        deed.map(|deed| (assignment, deed))
    }

    fn work_on(
        &mut self,
        assignment: &VolumeAssignment,
        now: Instant,
        disk: DiskFault,
        offer: Option<Offer>,
    ) -> Outcome {
        let id = assignment.id;
        let content = self.content(id);
        let deed = match &assignment.part {
            Part::Keep => None,
            Part::Write => content.map(|_| None)?,
            Part::Lend(_) => return Ok((VolumeProgress::Listed(header(assignment, content?)), None)),
            Part::Send { volume, .. } => return self.send(id, *volume, now),
            Part::Serve(snapshot, _) => {
                let content =
                    *self.snapshots.get(snapshot).ok_or_else(|| failed("there is no such snapshot"))?;
                self.given(id).offer = Some(Offer::Still(content));
                return Ok((VolumeProgress::Offering(CHUNKS), None));
            }
            Part::Delete | Part::Release => {
                self.partial.remove(&id);
                self.names.remove(&id);
                self.copies.remove(&id).map(Deed::Destroyed)
            }
            Part::Discard(snapshot) => {
                self.snapshots.remove(snapshot).map(|_| Deed::Discarded(snapshot.clone()))
            }
            Part::Create | Part::Restore(_) | Part::Import if content.is_ok() => None,
            Part::Receive { header, .. } if self.partial.get(&id) == Some(&(*header, CHUNKS)) => None,
            Part::Store(snapshot, _) if self.snapshots.contains_key(snapshot) => return Ok((STORED, None)),
            Part::Create if !disk.takes_files() => return Err(failed("the disk is full")),
            _ if disk == DiskFault::Crowded => {
                return Err(VolumeProgress::Refused("there is no room".into()));
            }
            _ if !disk.takes_files() => return Err(failed("the disk is full")),
            Part::Create => {
                self.put(assignment, 0);
                Some(Deed::Made)
            }
            Part::Import => {
                self.put(assignment, IMPORTED);
                Some(Deed::Filled(IMPORTED))
            }
            Part::Receive { .. } | Part::Mirror(_) | Part::Restore(_) | Part::Store(..) => {
                return Ok(self.fetch(assignment, offer.ok_or_else(|| failed("the source is out of reach"))?));
            }
        };
        Ok((VolumeProgress::Done, deed))
    }

    fn content(&self, id: VolumeId) -> Result<u64, VolumeProgress> {
        self.copies.get(&id).copied().ok_or_else(|| failed("there is no such directory"))
    }

    fn given(&mut self, id: VolumeId) -> &mut Given {
        self.assignments.get_mut(&id).expect("a step is for an assignment")
    }

    fn put(&mut self, assignment: &VolumeAssignment, content: u64) {
        self.names.insert(assignment.id, assignment.name.clone());
        self.copies.insert(assignment.id, content);
    }

    fn send(&mut self, id: VolumeId, volume: VolumeId, now: Instant) -> Outcome {
        let to = self.content(volume)?;
        let (offer, deed) = match self.given(id).offer {
            Some(Offer::Capturing { from, until }) if now < until => {
                (Offer::Still(to), Some(Deed::Captured { volume, from, to }))
            }
            _ => (Offer::Live, None),
        };
        self.given(id).offer = Some(offer);
        Ok((VolumeProgress::Offering(CHUNKS), deed))
    }

    fn fetch(&mut self, assignment: &VolumeAssignment, offer: Offer) -> (VolumeProgress, Option<Deed>) {
        let id = assignment.id;
        self.given(id).chunks += 1;
        let chunks = self.given(id).chunks.min(CHUNKS);
        let working = VolumeProgress::Working(chunks);
        if !matches!(assignment.part, Part::Store(..)) {
            self.names.insert(id, assignment.name.clone());
        }
        match (&assignment.part, offer) {
            (Part::Receive { header, .. }, _) => {
                let replaced = self.copies.remove(&id).map(Deed::Destroyed);
                (self.receive_chunk(id, *header), replaced)
            }
            (Part::Mirror(_), _) => {
                self.partial.remove(&id);
                let progress = if chunks < CHUNKS { working } else { VolumeProgress::CaughtUp };
                (progress, self.copies.remove(&id).map(Deed::Destroyed))
            }
            _ if chunks < CHUNKS => (working, None),
            (Part::Store(snapshot, _), Offer::Still(content)) => {
                self.snapshots.insert(snapshot.clone(), content);
                (STORED, Some(Deed::Stored(snapshot.clone())))
            }
            (Part::Store(_, feed), _) => (working, Some(Deed::CaughtUp(feed.clone()))),
            (_, Offer::Still(content)) => {
                self.put(assignment, content);
                (VolumeProgress::Done, Some(Deed::Filled(content)))
            }
            _ => (working, None),
        }
    }

    fn receive_chunk(&mut self, id: VolumeId, header: Header) -> VolumeProgress {
        let chunks =
            1 + self.partial.get(&id).filter(|(old, _)| *old == header).map_or(0, |(_, chunks)| *chunks);
        self.partial.insert(id, (header, chunks));
        if chunks != CHUNKS {
            return VolumeProgress::Working(chunks);
        }
        self.copies.insert(id, header.entries);
        VolumeProgress::Done
    }
}

const STORED: VolumeProgress = VolumeProgress::Stored { bytes: CHUNKS, sent: CHUNKS };

fn schedule(cx: &mut Context, disk: DiskFault, step: VolumeStep) {
    let delay = cx.dice.millis(1..=if disk == DiskFault::Slow { 2000 } else { 150 });
    cx.after(delay, Event::Volume(step));
}

fn report(cx: &mut Context, host: Host, assignment: &VolumeAssignment, progress: VolumeProgress) {
    cx.report(
        Duration::ZERO,
        host,
        RuntimeEvent::Volume { id: assignment.id, fence: assignment.fence, progress },
    );
}

fn header(assignment: &VolumeAssignment, content: u64) -> Header {
    Header {
        volume: assignment.id,
        revision: assignment.fence,
        pages: 1,
        entries: content,
        bytes: CHUNKS,
        digest: [0; 32],
    }
}
