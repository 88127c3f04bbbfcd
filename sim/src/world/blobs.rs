//! Blobs and packages on simulated disks. A blob has no bytes: a machine has it, or has not.

use std::collections::{BTreeMap, BTreeSet};
use std::time::Duration;

use moorline_kernel::api::{BlobRequest, Request};
use moorline_kernel::model::{Assignment, Blob, Fence};
use moorline_kernel::port::{BlobCommand, BlobEvent, Cached, Input, RuntimeEvent, Source};

use super::{Event, Node, World};
use crate::DiskFault;
use crate::coverage::Sign;

/// Rounds of its sources after which a host gives up.
const ROUNDS: u32 = 8;

#[derive(Default)]
pub(crate) struct Depot {
    /// As a controller.
    pub blobs: BTreeSet<Blob>,
    pub packages: Vec<Cached>,
    /// The claims that have their input, and the outputs that claims have left.
    pub inputs: BTreeSet<Fence>,
    pub outputs: BTreeMap<Fence, Blob>,
    /// What is under way, each with a number that tells it from an earlier one.
    fetches: BTreeMap<Blob, u64>,
    supplies: BTreeMap<Fence, u64>,
    begun: u64,
}

pub(crate) struct Step {
    node: Node,
    life: u64,
    number: u64,
    sources: Vec<Source>,
    what: What,
}

enum What {
    Fetch(Blob),
    Supply { assignment: Box<Assignment>, round: u32 },
}

impl World {
    pub(super) fn blob_command(&mut self, node: Node, command: BlobCommand) {
        let depot = &mut self.machines[node].depot;
        match command {
            BlobCommand::Fetch { blob, sources } => {
                depot.fetches.insert(blob, depot.begun + 1);
                self.begin_transfer(node, sources, What::Fetch(blob));
            }
            BlobCommand::Delete(blob) => {
                depot.fetches.remove(&blob);
                if depot.blobs.remove(&blob) {
                    self.check_deletion(node, blob);
                }
                self.send(Duration::ZERO, node, Input::Blob(BlobEvent::Gone(blob)));
            }
        }
    }

    /// As an application does, on the controller that it calls.
    pub(super) fn put_blob(&mut self, node: Node, blob: Blob) {
        if self.machines[node].disk.fault.takes_files() {
            self.machines[node].depot.blobs.insert(blob);
            self.send(Duration::ZERO, node, Input::Blob(BlobEvent::Held(blob)));
        }
    }

    pub(super) fn supply(&mut self, node: Node, assignment: Assignment, sources: Vec<Source>) {
        let depot = &mut self.machines[node].depot;
        depot.supplies.insert(assignment.fence, depot.begun + 1);
        self.begin_transfer(node, sources, What::Supply { assignment: Box::new(assignment), round: 1 });
    }

    pub(super) fn clear(&mut self, node: Node, fence: Fence) {
        let depot = &mut self.machines[node].depot;
        let _ = (depot.supplies.remove(&fence), depot.inputs.remove(&fence), depot.outputs.remove(&fence));
    }

    pub(super) fn evict(&mut self, node: Node, package: Cached) {
        self.coverage.hit(Sign::PackageEvicted);
        self.machines[node].depot.packages.retain(|other| *other != package);
        self.check_cache(node);
    }

    fn begin_transfer(&mut self, node: Node, sources: Vec<Source>, what: What) {
        let machine = &mut self.machines[node];
        machine.depot.begun += 1;
        let (step, slow) = (
            Step { node, life: machine.life, number: machine.depot.begun, sources, what },
            machine.disk.fault == DiskFault::Slow,
        );
        let delay = self.dice.millis(1..=if slow { 2000 } else { 100 });
        self.after(delay, Event::Blob(step));
    }

    /// The first of the sources that is in reach and has the blob.
    fn source_of(&self, node: Node, blob: Blob, sources: &[Source]) -> Option<Node> {
        let serves = |source: &Source, other: &Node| {
            let (machine, depot) = (&self.machines[*other], &self.machines[*other].depot);
            machine.id == source.node
                && machine.is_awake()
                && (depot.blobs.contains(&blob)
                    || source.fence.is_some_and(|fence| depot.outputs.get(&fence) == Some(&blob)))
                && self.stream_path(node, *other, &source.addrs).is_some()
        };
        let writable = self.machines[node].disk.fault.takes_files();
        sources
            .iter()
            .find_map(|source| (0..self.machines.len()).find(|other| writable && serves(source, other)))
    }

    fn ask_to_read(&mut self, source: Node, reader: Node, blob: Blob, fence: Fence) {
        let (peer, fence) = (self.machines[reader].id, Some(fence));
        self.request_of(source, Request::Blob(BlobRequest::MayRead { peer, blob, fence }));
    }

    pub(super) fn blob_step(&mut self, step: Step) {
        let (node, machine) = (step.node, &self.machines[step.node]);
        match step.what {
            _ if step.life != machine.life => {}
            What::Fetch(blob) if machine.depot.fetches.get(&blob) == Some(&step.number) => {
                match self.source_of(node, blob, &step.sources) {
                    Some(_) => self.put_blob(node, blob),
                    None => self.send(
                        Duration::ZERO,
                        node,
                        Input::Blob(BlobEvent::Failed(blob, "no source has it".into())),
                    ),
                }
            }
            What::Supply { assignment, round }
                if machine.depot.supplies.get(&assignment.fence) == Some(&step.number) =>
            {
                let (fence, package) = (assignment.fence, assignment.template.package.as_deref());
                let cached = package
                    .filter(|package| machine.depot.packages.contains(&(*package).into()))
                    .map(|package| package.blob);
                let found: Option<Vec<_>> = assignment
                    .blobs()
                    .filter(|blob| Some(*blob) != cached)
                    .map(|blob| Some((blob, self.source_of(node, blob, &step.sources)?)))
                    .collect();
                let Some(found) = found else {
                    let again = Step { what: What::Supply { assignment, round: round + 1 }, ..step };
                    return match round < ROUNDS {
                        true => self.after(Duration::from_millis(500), Event::Blob(again)),
                        false => self.report(
                            Duration::ZERO,
                            node,
                            RuntimeEvent::Supplied { fence, result: Err("no controller has it".into()) },
                        ),
                    };
                };
                // The copy does not wait for the controller's verdict, which is asked for only to be checked.
                for (blob, source) in found.into_iter().filter(|(_, source)| *source != node) {
                    self.ask_to_read(source, node, blob, fence);
                }
                let depot = &mut self.machines[node].depot;
                depot.packages.extend(package.filter(|_| cached.is_none()).map(Cached::from));
                depot.inputs.extend(assignment.attempt.is_some().then_some(fence));
                self.check_cache(node);
                self.report(Duration::ZERO, node, RuntimeEvent::Supplied { fence, result: Ok(()) });
            }
            // It was called off, and its request was on the way already.
            What::Supply { assignment, .. } => {
                for blob in assignment.blobs() {
                    if let Some(source) =
                        self.source_of(node, blob, &step.sources).filter(|source| *source != node)
                    {
                        self.ask_to_read(source, node, blob, assignment.fence);
                    }
                }
            }
            What::Fetch(_) => {}
        }
    }
}
