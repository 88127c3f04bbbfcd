//! Volumes on a simulated disk. A copy's content is the number of runs that have written to it.

use std::collections::BTreeMap;

use moorline_kernel::api::{Request, VolumeRequest};
use moorline_kernel::base::Name;
use moorline_kernel::ledger::Stage;
use moorline_kernel::model::{Header, Part, VolumeAssignment, VolumeId, VolumeProgress};
use moorline_kernel::port::RuntimeEvent;

use super::{Event, Machine, Node, World};
use crate::DiskFault;

/// Steps in a transfer, between which it may break.
const PIECES: u64 = 4;

#[derive(Default)]
pub(crate) struct Shelf {
    /// Whole copies.
    pub copies: BTreeMap<VolumeId, u64>,
    /// The pieces that have arrived of a manifest.
    partial: BTreeMap<VolumeId, (Header, u64)>,
    /// The last duty that the port was given, the life of the process that gave it, and a number for it.
    pub duties: BTreeMap<VolumeId, (VolumeAssignment, u64, u64)>,
    given: u64,
}

pub(crate) struct Step {
    node: Node,
    id: VolumeId,
    number: u64,
}

fn header(duty: &VolumeAssignment, content: u64) -> Header {
    Header {
        volume: duty.id,
        revision: duty.fence,
        pages: 1,
        entries: content,
        bytes: PIECES,
        digest: [0; 32],
    }
}

impl World {
    pub(super) fn take_duty(&mut self, node: Node, duty: VolumeAssignment) {
        self.check_duty(node, &duty);
        let machine = &mut self.machines[node];
        let (shelf, id) = (&mut machine.runtime.shelf, duty.id);
        shelf.given += 1;
        let number = shelf.given;
        shelf.duties.insert(id, (duty, machine.life, number));
        self.go_on(Step { node, id, number });
    }

    /// The operator looks for the newest copy of a quarantined volume, on a host that is still trusted.
    pub(super) fn reclaim(&mut self, name: &str) {
        let ledger = self.log.leader.and_then(|leader| self.machines[leader].kernel()?.ledger());
        let row = ledger
            .and_then(|ledger| ledger.volumes.get(name))
            .filter(|row| matches!(row.stage, Stage::Quarantined(_)));
        let newest = row.and_then(|row| {
            let content = |machine: &&Machine| machine.runtime.shelf.copies.get(&row.id).copied();
            self.machines
                .iter()
                .max_by_key(|machine| (content(machine), machine.id == row.home))
                .filter(|machine| content(machine).is_some() && self.holds_latest(machine, row.id))
        });
        if let Some(node) = newest.map(|machine| machine.id.to_string()) {
            self.request_anywhere(Request::Volume(VolumeRequest::Reclaim { name: Name::lossy(name), node }));
        }
    }

    fn go_on(&mut self, step: Step) {
        let longest = if self.machines[step.node].disk.fault == DiskFault::Slow { 2000 } else { 150 };
        let delay = self.dice.millis(1..=longest);
        self.after(delay, Event::Volume(step));
    }

    pub(super) fn volume_step(&mut self, step: Step) {
        let Step { node, id, number } = step;
        let machine = &self.machines[node];
        let current = machine
            .runtime
            .shelf
            .duties
            .get(&id)
            .filter(|(_, life, given)| (*life, *given) == (machine.life, number));
        let Some((duty, ..)) = current.filter(|_| machine.is_up()).cloned() else { return };
        let standing = self.work_on(node, &duty).unwrap_or_else(|why| VolumeProgress::Failed(why.into()));
        if matches!(standing, VolumeProgress::Working(_)) {
            self.go_on(step);
        }
        self.report(Default::default(), node, RuntimeEvent::Volume { id, fence: duty.fence, standing });
    }

    fn work_on(&mut self, node: Node, duty: &VolumeAssignment) -> Result<VolumeProgress, &'static str> {
        let machine = &mut self.machines[node];
        let (shelf, id) = (&mut machine.runtime.shelf, duty.id);
        let content = shelf.copies.get(&id).copied().ok_or("there is no such directory");
        match &duty.part {
            Part::Create | Part::Receive { .. } if !machine.disk.fault.takes_files() => {
                return Err("the disk is full");
            }
            Part::Create => _ = shelf.copies.entry(id).or_default(),
            Part::Write => _ = content?,
            Part::Keep => {}
            Part::Lend(_) => return Ok(VolumeProgress::Listed(header(duty, content?))),
            Part::Delete => {
                shelf.partial.remove(&id);
                shelf.copies.remove(&id).into_iter().for_each(|content| self.check_loss(node, duty, content));
            }
            Part::Receive { header, .. } if shelf.partial.get(&id) == Some(&(*header, PIECES)) => {}
            Part::Receive { from, addrs, header: wanted, .. } => {
                let me = machine.id;
                let lends = |source: &Node| {
                    let (machine, shelf) = (&self.machines[*source], &self.machines[*source].runtime.shelf);
                    let lent = shelf
                        .duties
                        .get(&id)
                        .filter(|(duty, life, _)| duty.part == Part::Lend(me) && *life == machine.life);
                    machine.id == *from
                        && lent
                            .zip(shelf.copies.get(&id))
                            .is_some_and(|((duty, ..), content)| header(duty, *content) == *wanted)
                        && self.stream_path(node, *source, addrs).is_some()
                };
                (0..self.machines.len()).find(lends).ok_or("the source is out of reach")?;
                return Ok(self.receive_piece(node, duty, *wanted));
            }
        }
        Ok(VolumeProgress::Done)
    }

    fn receive_piece(&mut self, node: Node, duty: &VolumeAssignment, header: Header) -> VolumeProgress {
        let shelf = &mut self.machines[node].runtime.shelf;
        let pieces = 1 + shelf
            .partial
            .get(&duty.id)
            .filter(|(old, _)| *old == header)
            .map_or(0, |(_, pieces)| *pieces);
        shelf.partial.insert(duty.id, (header, pieces));
        let replaced = shelf.copies.remove(&duty.id);
        if pieces == PIECES {
            shelf.copies.insert(duty.id, header.entries);
        }
        if let Some(content) = replaced {
            self.check_loss(node, duty, content);
        }
        if pieces == PIECES { VolumeProgress::Done } else { VolumeProgress::Working(pieces) }
    }
}
