//! Volumes on a simulated disk. A copy's content is the number of runs that have written to it.

use std::collections::BTreeMap;
use std::time::Duration;

use moorline::NodeId;
use moorline_kernel::model::{Header, Part, VolumeAssignment, VolumeId, VolumeProgress};
use moorline_kernel::port::RuntimeEvent;

use crate::base::context::{Context, Host};
use crate::base::event::{Event, VolumeStep};
use crate::scenario::DiskFault;

/// Steps in a transfer, between which it may break.
const CHUNKS: u64 = 4;

#[derive(Default)]
pub(crate) struct VolumeStore {
    /// Whole copies.
    copies: BTreeMap<VolumeId, u64>,
    /// The chunks that have arrived of a manifest.
    partial: BTreeMap<VolumeId, (Header, u64)>,
    /// The last assignment that the port was given for each volume.
    assignments: BTreeMap<VolumeId, Given>,
    given: u64,
}

struct Given {
    assignment: VolumeAssignment,
    /// The life of the process that gave it.
    life: u64,
    /// Tells its steps from those of an earlier assignment.
    number: u64,
}

/// A whole copy that was deleted, or is being overwritten.
pub(crate) struct Loss {
    pub assignment: VolumeAssignment,
    pub content: u64,
}

impl VolumeStore {
    pub fn copies(&self) -> &BTreeMap<VolumeId, u64> {
        &self.copies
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

    pub fn assign(&mut self, cx: &mut Context, host: Host, disk: DiskFault, assignment: VolumeAssignment) {
        self.given += 1;
        let step = VolumeStep { node: host.node, id: assignment.id, number: self.given };
        self.assignments.insert(assignment.id, Given { assignment, life: host.life, number: self.given });
        schedule(cx, disk, step);
    }

    /// Does the next part of an assignment. `in_reach` says whether the source of a transfer can be reached.
    pub fn step(
        &mut self,
        cx: &mut Context,
        host: Host,
        disk: DiskFault,
        step: VolumeStep,
        in_reach: bool,
    ) -> Option<Loss> {
        let id = step.id;
        let given = self
            .assignments
            .get(&id)
            .filter(|given| given.life == host.life && given.number == step.number)?;
        let assignment = given.assignment.clone();
        let (progress, lost) = match self.work_on(&assignment, disk, in_reach) {
            Ok(done) => done,
            Err(why) => (VolumeProgress::Failed(why.into()), None),
        };
        if matches!(progress, VolumeProgress::Working(_)) {
            schedule(cx, disk, step);
        }
        cx.report(Duration::ZERO, host, RuntimeEvent::Volume { id, fence: assignment.fence, progress });
        lost.map(|content| Loss { assignment, content })
    }

    /// Also returns the content of a whole copy that this destroyed.
    fn work_on(
        &mut self,
        assignment: &VolumeAssignment,
        disk: DiskFault,
        in_reach: bool,
    ) -> Result<(VolumeProgress, Option<u64>), &'static str> {
        let id = assignment.id;
        let content = self.copies.get(&id).copied().ok_or("there is no such directory");
        match &assignment.part {
            Part::Create | Part::Receive { .. } if !disk.takes_files() => return Err("the disk is full"),
            Part::Create => {
                self.copies.entry(id).or_default();
            }
            Part::Write => {
                content?;
            }
            Part::Keep => {}
            Part::Lend(_) => return Ok((VolumeProgress::Listed(header(assignment, content?)), None)),
            Part::Delete => {
                self.partial.remove(&id);
                return Ok((VolumeProgress::Done, self.copies.remove(&id)));
            }
            Part::Receive { header, .. } if self.partial.get(&id) == Some(&(*header, CHUNKS)) => {}
            Part::Receive { .. } if !in_reach => return Err("the source is out of reach"),
            Part::Receive { header, .. } => {
                let replaced = self.copies.remove(&id);
                return Ok((self.receive_chunk(id, *header), replaced));
            }
        }
        Ok((VolumeProgress::Done, None))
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

fn schedule(cx: &mut Context, disk: DiskFault, step: VolumeStep) {
    let delay = cx.dice.millis(1..=if disk == DiskFault::Slow { 2000 } else { 150 });
    cx.after(delay, Event::Volume(step));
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
