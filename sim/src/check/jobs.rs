//! Invariants about jobs, blobs and packages, held against the model in `queue.rs`.

use moorline::{Error, ErrorCode, JobState, Tier};
use moorline_kernel::api::Reply;
use moorline_kernel::ledger::{BlobCommand, JobStage, Ledger};
use moorline_kernel::model::{Blob, Fence, Template};
use moorline_kernel::port::{Cached, CallId};

use crate::coverage::Sign;
use crate::world::{Instance, Machine, Node, Stage, World};

/// Whether its owner lets it run the template's package.
pub(super) fn trusts(machine: &Machine, template: &Template) -> bool {
    let signers = &machine.facts.code.signers;
    signers.is_empty()
        || template.package.iter().all(|package| package.signatures.keys().any(|key| signers.contains(key)))
}

impl World {
    /// For a ledger that has applied the whole log.
    pub(super) fn differing_jobs(&self, ledger: &Ledger) -> Option<(&'static str, String)> {
        let queue = &self.checkers.model.queue;
        if !ledger.jobs.keys().eq(queue.jobs.keys()) {
            return Some((
                "no-job-lost",
                format!("it has the jobs {:?}, and not {:?}", ledger.jobs.keys(), queue.jobs.keys()),
            ));
        }
        queue.jobs.iter().zip(ledger.jobs.values()).find_map(|((id, job), row)| {
            let (token, attempts) = (
                if let JobStage::Claimed(fence) = row.stage { Some(fence) } else { None },
                row.past.as_ref().map_or(0, |past| past.attempts),
            );
            if row.end().map(|_| (row.state(), row.output()))
                != queue.results.get(id).map(|(state, output)| (*state, output.as_ref()))
            {
                Some((
                    "one-accepted-result",
                    format!(
                        "job {id} is {} with {:?}, and not {:?}",
                        row.state(),
                        row.output(),
                        queue.results.get(id)
                    ),
                ))
            } else if token != job.token {
                Some(("no-stale-token", format!("job {id} has the token {token:?}, and not {:?}", job.token)))
            } else {
                (attempts != job.attempts).then(|| {
                    (
                        "attempts-are-charged",
                        format!("job {id} has had {attempts} attempts, and not {}", job.attempts),
                    )
                })
            }
        })
    }

    pub fn check_job_reply(&mut self, node: Node, call: CallId, reply: &Result<Reply, Error>) {
        let queue = &mut self.checkers.model.queue;
        let (invariant, why) = match (queue.reads.remove(&call), reply) {
            (Some((_, true)), Err(error)) if error.code() == ErrorCode::Forbidden => {
                return self.coverage.hit(Sign::StaleRead);
            }
            // A controller may read any blob.
            (Some((fence, true)), Ok(_)) if !self.operator.seated.contains(&queue.claims[&fence].node) => {
                ("no-stale-token", format!("a blob was to be read under the stale token {fence}"))
            }
            (Some((fence, _)), Err(error))
                if error.code() == ErrorCode::Forbidden && queue.claims[&fence].stale_at.is_none() =>
            {
                ("no-stale-token", format!("the current token {fence} was refused"))
            }
            (_, Ok(Reply::Submitted(ids)))
                if let Some(id) =
                    ids.iter().find(|id| !queue.jobs.contains_key(id) && !queue.results.contains_key(id)) =>
            {
                ("no-job-lost", format!("job {id} was acknowledged, and is not in the log"))
            }
            (_, Ok(Reply::Job(found)))
                if found.0.state.is_finished()
                    && queue.results.get(&found.0.id) != Some(&(found.0.state, found.1.clone())) =>
            {
                (
                    "one-accepted-result",
                    format!("job {} was shown as {}, with {:?}", found.0.id, found.0.state, found.1),
                )
            }
            _ => return,
        };
        self.violate(invariant, Some(node), why);
    }

    /// Whether the sender had applied the entry that made the token stale.
    pub(super) fn knew_it_was_stale(&self, sender: Node, fence: Fence) -> bool {
        let stale_at = self.checkers.model.queue.claims.get(&fence).and_then(|claim| claim.stale_at);
        let ledger = self.machines[sender].kernel().and_then(|kernel| kernel.ledger());
        stale_at.zip(ledger).is_some_and(|(stale_at, ledger)| ledger.cluster.version >= stale_at)
    }

    pub(super) fn check_blob_command(&mut self, command: BlobCommand) {
        let model = &mut self.checkers.model;
        match command {
            BlobCommand::Stored { blob, .. } => {
                // One that is joining or leaving does not count.
                let has = |machine: &&Machine| {
                    model.seats.now.contains_key(&machine.id) && machine.depot.blobs.contains(&blob)
                };
                let (holders, voters) = (
                    self.machines.iter().filter(has).count(),
                    model.seats.now.len() - usize::from(model.seats.changed && model.seats.now.len() > 1),
                );
                model.queue.stored.insert(blob);
                if holders <= voters / 2 && self.checkers.machines.iter().all(|notes| !notes.wiped) {
                    self.violate(
                        "blobs-reach-a-quorum",
                        None,
                        format!("{blob} counts as stored, on {holders} of {voters} controllers"),
                    );
                }
            }
            BlobCommand::Drop(blobs) => blobs.iter().for_each(|blob| _ = model.queue.stored.remove(blob)),
            BlobCommand::Lost(blob) => _ = model.queue.stored.remove(&blob),
            BlobCommand::Announce(_) | BlobCommand::Offer { .. } => {}
        }
    }

    /// A controller has deleted its copy.
    pub fn check_deletion(&mut self, node: Node, blob: Blob) {
        self.coverage.hit(Sign::BlobDeleted);
        let (model, machine) = (&self.checkers.model, &self.machines[node]);
        let knows = machine.kernel().and_then(|kernel| kernel.ledger()).is_some();
        let needs = |(id, job): (_, &super::queue::Job)| {
            let output = model.queue.results.get(id).map(|(_, output)| output.as_ref());
            output.unwrap_or(Some(&job.order.input)).and_then(|payload| payload.blob()) == Some(blob)
        };
        let others = self
            .machines
            .iter()
            .filter(|other| model.seats.now.contains_key(&other.id) && other.depot.blobs.contains(&blob))
            .count();
        if knows
            && model.queue.jobs.iter().any(needs)
            && others <= model.seats.now.len() / 2
            && !model.seats.changed
        {
            self.violate("blobs-reach-a-quorum", Some(node), format!("it deleted {blob}, which a job needs"));
        }
    }

    pub fn check_cache(&mut self, node: Node) {
        let machine = &self.machines[node];
        let lacks = |one: &Instance| {
            one.is_live()
                && one
                    .assignment
                    .template
                    .package
                    .iter()
                    .any(|package| !machine.depot.packages.contains(&Cached::from(&**package)))
        };
        let bytes: u64 = machine.depot.packages.iter().map(|package| package.bytes).sum();
        if (bytes > machine.facts.code.cache || machine.runtime.instances.values().any(lacks))
            && !self.checkers.machines[node].wiped
        {
            self.violate(
                "cache-is-bounded",
                Some(node),
                format!("its cache has {bytes} bytes, or lacks a package that runs"),
            );
        }
    }

    /// A runtime has been told to start something that is not running.
    pub fn check_supplies(&mut self, node: Node, fence: Fence) {
        let (machine, wiped) = (&self.machines[node], self.checkers.machines[node].wiped);
        let (instance, depot) = (&machine.runtime.instances[&fence], &machine.depot);
        let (assignment, job) = (&instance.assignment, instance.assignment.attempt.as_ref());
        let running = machine
            .runtime
            .instances
            .values()
            .filter(|one| one.assignment.attempt.is_some() && !matches!(one.stage, Stage::Ended(_)));
        let placement = self.checkers.model.placements.get(&fence);
        let most = placement
            .and_then(|placement| placement.host.as_ref()?.facts.as_ref())
            .map_or(0, |facts| facts.concurrency());
        let (invariant, why) = if assignment
            .template
            .package
            .iter()
            .any(|package| !depot.packages.contains(&Cached::from(&**package)))
            || job.is_some_and(|attempt| {
                (instance.is_process() || attempt.input.blob().is_some()) && !depot.inputs.contains(&fence)
            }) {
            ("no-orphans", "without its package or its input")
        } else if !trusts(machine, &assignment.template) {
            ("signers-are-trusted", "from a package that its owner does not trust")
        } else if job.is_none() || wiped {
            return;
        } else if running.count() > most as usize {
            ("concurrency-holds", "beside as many jobs as its host takes")
        } else if placement.is_some_and(|placement| placement.launched) {
            ("attempts-are-charged", "twice under one claim")
        } else {
            return;
        };
        self.violate(invariant, Some(node), format!("fence {fence} was started {why}"));
    }

    /// Whether no controller in reach has the template's package, as after a recovery.
    pub(super) fn lacks_package(&self, core: &[&Machine], template: &Template) -> bool {
        let has = |machine: &&Machine, blob| {
            self.checkers.model.seats.now.contains_key(&machine.id) && machine.depot.blobs.contains(blob)
        };
        template.package.iter().any(|package| !core.iter().any(|machine| has(machine, &package.blob)))
    }

    /// Once all is mended, every job has finished that a host could take, and has left nothing behind. `takes` says
    /// whether one could.
    pub(super) fn unsettled_jobs(
        &self,
        core: &[&Machine],
        takes: impl Fn(&Machine, &super::queue::Job) -> bool,
    ) -> Result<(), String> {
        let model = &self.checkers.model;
        for (id, job) in model.queue.jobs.iter().filter(|(_, job)| !job.state.is_finished()) {
            if job.state == JobState::Running || model.queue.is_revoked(&job.kind.template) {
                return Err(format!("job {id} is still {}", job.state));
            } else if let Some(machine) = core.iter().find(|machine| takes(machine, job)) {
                return Err(format!("job {id} is queued, and {} could take it", machine.name));
            }
        }
        for machine in core.iter().filter(|machine| model.tier(machine.id) > Tier::Discovered) {
            let stays = |one: &Instance| {
                one.assignment.attempt.is_some() || model.queue.is_revoked(&one.assignment.template)
            };
            let tidy = (machine.depot.inputs.is_empty() && machine.depot.outputs.is_empty())
                || self.checkers.machines[self.node(&machine.name)].wiped;
            if !tidy
                || machine
                    .runtime
                    .instances
                    .values()
                    .any(|one| stays(one) && (one.is_live() || one.is_process()))
            {
                return Err(format!("{} still has a job, its files, or a revoked package", machine.name));
            }
        }
        let controllers: Vec<_> = core
            .iter()
            .filter(|machine| {
                model.seats.now.contains_key(&machine.id)
                    && machine.kernel().is_some_and(|kernel| kernel.ledger().is_some())
            })
            .collect();
        let holders =
            |blob: &Blob| controllers.iter().filter(|machine| machine.depot.blobs.contains(blob)).count();
        match model
            .queue
            .stored
            .iter()
            .find(|blob| !model.seats.changed && ![0, controllers.len()].contains(&holders(blob)))
        {
            Some(blob) => Err(format!("only some controllers have {blob}")),
            None => Ok(()),
        }
    }
}
