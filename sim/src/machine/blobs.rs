//! Blobs and packages on simulated disks. A blob has no bytes: a machine has it, or has not.

use std::collections::{BTreeMap, BTreeSet};
use std::time::Duration;

use moorline_kernel::model::{Blob, Fence, Template};
use moorline_kernel::port::{BlobEvent, Cached, Input, RuntimeEvent, Source};

use crate::base::Node;
use crate::base::context::{Context, Host};
use crate::base::coverage::Sign;
use crate::base::event::{BlobStep, Event, Transfer};
use crate::scenario::DiskFault;

/// How often a host tries all the sources of a blob before it gives up.
const ROUNDS: u32 = 8;

#[derive(Default)]
pub(crate) struct BlobStore {
    /// The blobs that it holds as a controller.
    blobs: BTreeSet<Blob>,
    packages: Vec<Cached>,
    /// What it has fetched as a host, and serves to others.
    shared: BTreeMap<Cached, Blob>,
    /// The hosts that the leader has named to each transfer.
    sharers: BTreeMap<(Fence, Blob), Vec<Source>>,
    /// The claims that have their input, and the outputs that claims have left.
    inputs: BTreeSet<Fence>,
    outputs: BTreeMap<Fence, Blob>,
    /// The transfers under way, each with a number that tells it from an earlier one.
    fetches: BTreeMap<Blob, u64>,
    artifact_fetches: BTreeMap<Fence, u64>,
    begun: u64,
}

impl BlobStore {
    pub fn holding(blobs: BTreeSet<Blob>) -> Self {
        Self { blobs, ..Self::default() }
    }
    pub fn blobs(&self) -> &BTreeSet<Blob> {
        &self.blobs
    }

    pub fn packages(&self) -> &[Cached] {
        &self.packages
    }

    pub fn inputs(&self) -> &BTreeSet<Fence> {
        &self.inputs
    }

    pub fn outputs(&self) -> &BTreeMap<Fence, Blob> {
        &self.outputs
    }

    /// Whether it has the blob, as a controller, as a host that shares it, or as the output of the claim that the source names.
    pub fn serves(&self, blob: Blob, source: &Source) -> bool {
        self.blobs.contains(&blob)
            || self.shared.values().any(|shared| *shared == blob)
            || source.fence.is_some_and(|fence| self.outputs.get(&fence) == Some(&blob))
    }

    pub fn put(&mut self, cx: &mut Context, host: Host, disk: DiskFault, blob: Blob) {
        if disk.takes_files() {
            self.blobs.insert(blob);
            cx.send(Duration::ZERO, host, Input::Blob(BlobEvent::Held(blob)));
        }
    }

    /// Says whether it had the blob.
    pub fn delete(&mut self, cx: &mut Context, host: Host, blob: Blob) -> bool {
        self.fetches.remove(&blob);
        cx.send(Duration::ZERO, host, Input::Blob(BlobEvent::Gone(blob)));
        self.blobs.remove(&blob)
    }

    /// The blobs of the template's code that its cache lacks.
    pub fn lacking(&self, template: &Template) -> Vec<(Cached, Blob)> {
        template
            .cached("x86_64")
            .zip(template.code_blobs())
            .filter(|(cached, _)| !self.packages.contains(cached))
            .collect()
    }

    pub fn set_sharers(&mut self, fence: Fence, blob: Blob, sharers: Vec<Source>) {
        if self.artifact_fetches.contains_key(&fence) {
            self.sharers.insert((fence, blob), sharers);
        }
    }

    pub fn sharers(&self, fence: Fence, blob: Blob) -> &[Source] {
        self.sharers.get(&(fence, blob)).map_or(&[], Vec::as_slice)
    }

    pub fn keep_output(&mut self, fence: Fence, blob: Blob) {
        self.outputs.insert(fence, blob);
    }

    pub fn lose_outputs(&mut self) {
        self.outputs.clear();
    }

    /// Forgets a claim's files, and calls off their transfer.
    pub fn clear(&mut self, fence: Fence) {
        self.artifact_fetches.remove(&fence);
        self.sharers.retain(|(of, _), _| *of != fence);
        self.inputs.remove(&fence);
        self.outputs.remove(&fence);
    }

    pub fn evict(&mut self, cx: &mut Context, package: Cached) {
        cx.hit(Sign::PackageEvicted);
        self.packages.retain(|other| *other != package);
        self.shared.remove(&package);
    }

    pub fn begin_transfer(
        &mut self,
        cx: &mut Context,
        host: Host,
        disk: DiskFault,
        sources: Vec<Source>,
        what: Transfer,
    ) {
        self.begun += 1;
        match &what {
            Transfer::Fetch(blob) => self.fetches.insert(*blob, self.begun),
            Transfer::Supply { assignment, .. } => self.artifact_fetches.insert(assignment.fence, self.begun),
        };
        let delay = cx.dice.millis(1..=if disk == DiskFault::Slow { 2000 } else { 100 });
        cx.after(
            delay,
            Event::Blob(BlobStep { node: host.node, life: host.life, number: self.begun, sources, what }),
        );
    }

    /// Ends a transfer, or tries again later. `sources` has a machine for each of its blobs that can be
    /// had now.
    pub fn step(
        &mut self,
        cx: &mut Context,
        host: Host,
        disk: DiskFault,
        step: BlobStep,
        sources: &BTreeMap<Blob, Node>,
    ) -> Progress {
        let mut progress = Progress::default();
        let (assignment, round) = match step.what {
            Transfer::Fetch(blob) if self.fetches.get(&blob) != Some(&step.number) => return progress,
            Transfer::Fetch(blob) => {
                if sources.contains_key(&blob) {
                    self.put(cx, host, disk, blob);
                } else {
                    cx.send(
                        Duration::ZERO,
                        host,
                        Input::Blob(BlobEvent::Failed(blob, "no source has it".into())),
                    );
                }
                return progress;
            }
            Transfer::Supply { assignment, round } => (assignment, round),
        };
        let fence = assignment.fence;
        let read = |blob: Blob| {
            let source = *sources.get(&blob)?;
            (source != host.node).then_some(Read { source, blob, fence })
        };
        if self.artifact_fetches.get(&fence) != Some(&step.number) {
            // The transfer was called off, but its requests were on the way already.
            progress.reads = assignment.blobs().filter_map(read).collect();
            return progress;
        }
        let code = self.lacking(&assignment.template);
        let input = assignment.attempt.as_ref().and_then(|attempt| attempt.input.blob());
        let needed: Vec<Blob> = code.iter().map(|(_, blob)| *blob).chain(input).collect();
        if needed.iter().all(|blob| sources.contains_key(blob)) {
            self.packages.extend(code.iter().map(|(cached, _)| *cached));
            self.shared.extend(code);
            if assignment.attempt.is_some() {
                self.inputs.insert(fence);
            }
            progress.reads = needed.into_iter().filter_map(read).collect();
            progress.supplied = Some(fence);
        } else if round < ROUNDS {
            let again = BlobStep { what: Transfer::Supply { assignment, round: round + 1 }, ..step };
            cx.after(Duration::from_millis(500), Event::Blob(again));
        } else {
            cx.report(
                Duration::ZERO,
                host,
                RuntimeEvent::Supplied { fence, result: Err("no controller has it".into()) },
            );
        }
        progress
    }
}

/// What a step of a transfer did that concerns others.
#[derive(Default)]
pub(crate) struct Progress {
    pub reads: Vec<Read>,
    /// The instance or claim that now has all its files. Its host has yet to be told.
    pub supplied: Option<Fence>,
}

/// A blob was asked of another machine, under a fence.
pub(crate) struct Read {
    pub source: Node,
    pub blob: Blob,
    pub fence: Fence,
}
