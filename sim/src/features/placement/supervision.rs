//! A host starts a run again only as its policy says, and stops it only for a reason and with its grace.

use std::collections::BTreeMap;
use std::time::Duration;

use moorline_kernel::ledger::Phase;
use moorline_kernel::model::{Exit, Fence, RestartPolicy};

use crate::base::Node;
use crate::base::findings::Findings;
use crate::machine::Machine;
use crate::machine::runtime::{Ending, Instance, Stage, behaviour};
use crate::model::Model;
use crate::ports::scene::Scene;
use crate::scenario::Behaviour;

/// A run that lasts a minute clears the count of failures. This allows for a fast clock.
const STABLE: Duration = Duration::from_secs(55);

/// More than a host needs to notice that something is due, and to do it.
const SLACK: Duration = Duration::from_secs(5);

/// The least real time in which a clock that is as fast as it may be counts this much.
fn at_least(length: Duration) -> Duration {
    length * 100 / 105
}

fn at_most(length: Duration) -> Duration {
    length * 105 / 100 + SLACK
}

/// What each machine's present process has done with each fence.
#[derive(Default)]
pub(crate) struct Supervision(BTreeMap<(Node, Fence), Record>);

struct Record {
    life: u64,
    /// The short runs in a row before this one.
    failures: u32,
    first_stop: Option<Duration>,
}

impl Supervision {
    pub fn check_start(
        &mut self,
        scene: &Scene,
        model: &Model,
        findings: &mut Findings,
        node: Node,
        fence: Fence,
    ) {
        let machine = &scene.machines[node];
        let instance = &machine.runtime.instances()[&fence];
        let before = self.0.remove(&(node, fence)).filter(|record| record.life == machine.life());
        let mut record = Record { life: machine.life(), failures: 0, first_stop: None };
        // A task is also restarted for a snapshot, with no pause.
        if let Some(Ending { exit, at, lasted }) =
            instance.previous.as_ref().filter(|_| instance.is_process())
        {
            let restart = instance.assignment.template.restart;
            let is_final = match restart.policy {
                RestartPolicy::Never => *exit != Exit::Lost,
                RestartPolicy::OnFailure => exit.is_success(),
                _ => false,
            };
            if is_final && !model.damage.was_wiped(node) {
                let message = format!("instance {fence} was started again, although it {exit}");
                findings.violate("restarts-follow-the-policy", Some(node), message);
            }
            if let Some(before) = before {
                let failures = if *lasted < STABLE { before.failures } else { 0 };
                let pause = restart.backoff.saturating_mul(1 << failures.min(31)).min(restart.max_backoff);
                if scene.now < *at + at_least(pause) {
                    let message = format!("instance {fence} was started again after {:?}", scene.now - *at);
                    findings.violate("restarts-back-off", Some(node), message);
                }
                record.failures = failures + 1;
            }
        }
        self.0.insert((node, fence), record);
    }

    /// The runtime is about to be told to stop it, and to kill it after `grace`.
    pub fn check_stop(
        &mut self,
        scene: &Scene,
        model: &Model,
        findings: &mut Findings,
        node: Node,
        (fence, grace): (Fence, Duration),
    ) {
        let machine = &scene.machines[node];
        let instance = machine.runtime.instances().get(&fence);
        // A lease may end at any time, and leaves what grace it can.
        let Some(instance) = instance.filter(|one| one.assignment.lease.is_none()) else { return };
        let Some(record) = self.0.get_mut(&(node, fence)).filter(|record| record.life == machine.life())
        else {
            return;
        };
        let first = *record.first_stop.get_or_insert(scene.now);
        if !instance.is_live() {
            return;
        }
        if scene.now + grace < first + at_least(instance.assignment.template.stop_grace) {
            let message = format!("instance {fence} is to be killed before its grace is over");
            findings.violate("stops-are-graceful", Some(node), message);
        } else if first == scene.now && !may_be_stopped(scene, model, machine, instance) {
            let message = format!("instance {fence} was stopped, and nothing called for that");
            findings.violate("healthy-work-stays", Some(node), message);
        }
    }
}

fn may_be_stopped(scene: &Scene, model: &Model, machine: &Machine, instance: &Instance) -> bool {
    let template = &instance.assignment.template;
    let row = scene.whole_ledger().and_then(|ledger| ledger.instances.get(&instance.run.fence));
    row.is_none_or(|row| row.phase != Phase::Active)
        || !model.calm.is_calm(scene, machine.node(), scene.now)
        || model.damage.was_cloned(machine.id())
        || behaviour(template) == Behaviour::Hang
        || (!instance.is_process() && !template.volumes.is_empty())
}

/// A run that its host should long have stopped, or started again.
pub(crate) fn neglected(now: Duration, machine: &Machine) -> Result<(), String> {
    for (fence, instance) in machine.runtime.instances() {
        let template = &instance.assignment.template;
        let failing = template.liveness.as_ref().filter(|_| behaviour(template) == Behaviour::Hang);
        let (since, limit, what) = match (&instance.stage, failing) {
            (Stage::Running { since }, Some(check)) => (
                *since,
                check.start_grace + check.interval * (check.failures + 1),
                "failing its liveness check",
            ),
            (Stage::Ended(_), _) if template.volumes.is_empty() => {
                (instance.changed_at, template.restart.max_backoff, "over")
            }
            _ => continue,
        };
        if now > since + at_most(limit) {
            return Err(format!(
                "instance {fence} on {} has been {what} for {:?}",
                machine.name(),
                now - since
            ));
        }
    }
    Ok(())
}

/// A run has ended. On a calm machine, an attempt at a job does not outlast its timeout.
pub(crate) fn check_end(scene: &Scene, model: &Model, findings: &mut Findings, node: Node, fence: Fence) {
    let instance = &scene.machines[node].runtime.instances()[&fence];
    let Some(timeout) = instance.assignment.attempt.as_ref().and_then(|attempt| attempt.timeout) else {
        return;
    };
    let lasted = scene.now - instance.started_at;
    if lasted > at_most(timeout) && model.calm.is_calm(scene, node, instance.started_at) {
        findings.violate("jobs-time-out", Some(node), format!("claim {fence} ran for {lasted:?}"));
    }
}
