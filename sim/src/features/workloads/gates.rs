//! What holds a new version back, as `docs/workloads.md` describes it: the workloads in `after`, the job in
//! `update.before`, and its canaries. A version is known by its variable `VERSION`.

use std::collections::BTreeMap;

use moorline::{InstanceInfo, JobState};
use moorline_kernel::base::Name;
use moorline_kernel::ledger::{BeforeJob, GateCommand, WorkloadCommand, WorkloadRow};
use moorline_kernel::model::{Fence, JobId, Replicas, Template, Version};

use crate::base::Node;
use crate::base::coverage::Sign;
use crate::base::findings::Findings;
use crate::features::jobs::queue::Queue;
use crate::model::Model;
use crate::model::workloads::Workload;
use crate::ports::scene::Scene;

#[derive(Default)]
pub(crate) struct Gates {
    workloads: BTreeMap<Name, Gated>,
    /// For each placement, the versions that it could not have been given, with the invariant that says so.
    barred: BTreeMap<Fence, BTreeMap<String, &'static str>>,
    /// The placements that were made for a canary, or for a replica that canaries held back.
    during_canaries: BTreeMap<Fence, bool>,
    /// The last entry in which an operator had a command.
    asked_in: Version,
}

#[derive(Default)]
struct Gated {
    versions: BTreeMap<String, Holds>,
    latest: String,
    /// It is new or was stopped, and the workloads in its `after` have yet to be ready.
    is_starting: bool,
    /// Some version has been ready everywhere. Only then does another have canaries.
    has_settled: bool,
}

#[derive(Default)]
struct Holds {
    after: bool,
    /// Its jobs so far, of which one has to succeed.
    before: Option<Vec<JobId>>,
    canaries: Option<u32>,
    /// A rollback from it leaves it held. A further one is the operator's word to go back to it.
    was_left: bool,
}

fn version(template: &Template) -> Option<&String> {
    template.env.get("VERSION")
}

impl Gates {
    pub fn note_operator_command(&mut self, scene: &Scene) {
        self.asked_in = scene.next_entry();
    }

    /// Gives the command to the model, and follows what it does there.
    pub fn apply(
        &mut self,
        scene: &Scene,
        model: &mut Model,
        findings: &mut Findings,
        command: &WorkloadCommand,
    ) {
        let names: Vec<&Name> = match command {
            WorkloadCommand::Apply { specs, .. } => specs.iter().map(|spec| &spec.name).collect(),
            WorkloadCommand::Start { workload } | WorkloadCommand::Unload { workload } => vec![workload],
            _ => Vec::new(),
        };
        let before = Vec::from_iter(names.iter().map(|name| model.workloads.get(name).cloned()));
        model.workloads.apply(command);
        for (name, old) in names.into_iter().zip(before) {
            match model.workloads.get(name) {
                Some(new) => self.workloads.entry(name.clone()).or_default().follow(old.as_ref(), new),
                None => drop(self.workloads.remove(name)),
            }
        }
        match command {
            // One that an operator's command has overtaken may have come to nothing.
            WorkloadCommand::Settle { workload, .. } if self.asked_in != scene.next_entry() => {
                self.workloads.entry(workload.clone()).or_default().has_settled = true;
            }
            WorkloadCommand::Promote { workload } if let Some(gated) = self.workloads.get_mut(workload) => {
                let held = gated.versions.get_mut(&gated.latest).and_then(|holds| holds.canaries.take());
                if held.is_some() {
                    findings.hit(Sign::Promoted);
                }
            }
            WorkloadCommand::Rollback { workload } if let Some(gated) = self.workloads.get_mut(workload) => {
                for (version, holds) in &mut gated.versions {
                    if std::mem::replace(&mut holds.was_left, true) || *version != gated.latest {
                        holds.after = false;
                        holds.canaries = None;
                    }
                }
            }
            _ => {}
        }
    }

    pub fn check_command(
        &mut self,
        scene: &Scene,
        model: &mut Model,
        queue: &mut Queue,
        findings: &mut Findings,
        (name, command): (Name, GateCommand),
    ) {
        let gated = self.workloads.entry(name.clone()).or_default();
        let holds = gated.versions.entry(gated.latest.clone()).or_default();
        match command {
            GateCommand::Proceed => {
                let others =
                    model.workloads.get(&name).into_iter().flat_map(|own| own.spec.after.iter().flatten());
                if let Some(other) = others.into_iter().find(|other| !has_run(scene, model, other)) {
                    findings.violate(
                        "starts-come-after",
                        None,
                        format!("`{name}` went ahead, and `{other}` did not run"),
                    );
                }
                findings.hit(Sign::StartedAfter);
                gated.is_starting = false;
                holds.after = false;
            }
            GateCommand::Run(job) => {
                if holds.after || gated.is_starting {
                    findings.violate(
                        "starts-come-after",
                        None,
                        format!("the job of `{name}` did not wait for its `after`"),
                    );
                }
                let made = queue.submit(scene, model, findings, vec![*job], None);
                if let Some(jobs) = &mut holds.before {
                    jobs.extend(made);
                }
            }
            GateCommand::Conclude => findings.hit(if holds.awaits_a_job(queue) {
                Sign::BeforeFailed
            } else {
                Sign::BeforeSucceeded
            }),
        }
    }

    pub fn note_placed(&mut self, model: &Model, queue: &Queue, fence: Fence) {
        let (name, replica) = &model.placements.all()[&fence].replica;
        let Some(gated) = self.workloads.get(name) else { return };
        let is_counted = model.workloads.get(name).is_some_and(|own| own.replicas != Replicas::EveryHost);
        let is_canary = |holds: &Holds| holds.canaries.filter(|_| is_counted).map(|count| *replica < count);
        let barred = gated.versions.iter().filter_map(|(version, holds)| {
            let invariant = if gated.is_starting || holds.after {
                "starts-come-after"
            } else if holds.awaits_a_job(queue) {
                "updates-wait-for-their-job"
            } else if is_canary(holds) == Some(false) {
                "canaries-hold"
            } else {
                return None;
            };
            Some((version.clone(), invariant))
        });
        self.barred.insert(fence, barred.collect());
        self.during_canaries
            .extend(gated.versions.get(&gated.latest).and_then(is_canary).map(|is| (fence, is)));
    }

    /// A runtime has been told to start something that is not running.
    pub fn check_start(&mut self, scene: &Scene, findings: &mut Findings, node: Node, fence: Fence) {
        let assignment = &scene.machines[node].runtime.instances()[&fence].assignment;
        let (Some(barred), Some(version)) = (self.barred.remove(&fence), version(&assignment.template))
        else {
            return;
        };
        if let Some(invariant) = barred.get(version) {
            let message = format!(
                "{}/{} was given version {version}, which was held",
                assignment.workload, assignment.replica
            );
            findings.violate(invariant, Some(node), message);
        } else if let Some(is_canary) = self.during_canaries.remove(&fence) {
            findings.hit(if is_canary { Sign::CanaryStarted } else { Sign::ReplicaHeld });
        }
    }
}

impl Gated {
    fn follow(&mut self, old: Option<&Workload>, new: &Workload) {
        let spec = &new.spec;
        if new.running && old.is_none_or(|old| !old.running) {
            self.is_starting = true;
        }
        self.is_starting &= spec.after.is_some();
        let Some(version) = version(&spec.template) else { return };
        self.latest = version.clone();
        let canaries = spec.update.canary.filter(|_| self.has_settled);
        let first = || Holds { after: true, before: Some(Vec::new()), canaries, was_left: false };
        let holds = self.versions.entry(version.clone()).or_insert_with(first);
        holds.after &= spec.after.is_some();
        holds.before.take_if(|_| spec.before.is_none());
        holds.canaries = holds.canaries.zip(canaries).map(|(before, now)| before.max(now));
    }
}

impl Holds {
    fn awaits_a_job(&self, queue: &Queue) -> bool {
        let has_succeeded = |job| matches!(queue.results().get(job), Some((JobState::Succeeded, _)));
        self.before.as_ref().is_some_and(|jobs| !jobs.iter().any(has_succeeded))
    }
}

/// Whether it is wanted, and has an instance that was started and is not known to have ended.
fn has_run(scene: &Scene, model: &Model, name: &Name) -> bool {
    let mut own = model.placements.all().values().filter(|one| one.replica.0 == *name && one.launched);
    model.workloads.get(name).is_some_and(|workload| workload.running)
        && own.any(|one| one.succeeded || one.ended_in.is_none_or(|entry| entry == scene.log_len))
}

/// Once all is mended, only a job that cannot run or has failed, or a workload that is not ready, holds another back.
pub(crate) fn unsettled_gate(
    model: &Model,
    queue: &Queue,
    row: &WorkloadRow,
    shown: &[InstanceInfo],
) -> Result<(), String> {
    let Some(gate) = &row.gate else { return Ok(()) };
    let is_ready = |name: &Name| {
        let mut own = shown.iter().filter(|one| one.workload == **name).peekable();
        let revision = own.peek().map(|first| first.revision);
        let is_plain =
            |other: &Workload| other.running && other.spec.after.is_none() && other.spec.before.is_none();
        revision.is_some()
            && model.workloads.get(name).is_some_and(is_plain)
            && own.all(|one| one.ready && Some(one.revision) == revision)
    };
    let has_a_reason = match &gate.before {
        _ if gate.after => !row.spec.after.iter().flatten().all(is_ready),
        Some(BeforeJob::Made(job)) => queue.jobs().get(job).is_some_and(|job| !job.state.is_finished()),
        Some(BeforeJob::Failed(_)) => true,
        Some(BeforeJob::Due) | None => false,
    };
    if has_a_reason { Ok(()) } else { Err(format!("`{}` is still held, by {gate:?}", row.spec.name)) }
}
