//! While nothing is wrong, each step follows the one before it at once.
//!
//! Heartbeats, retries and the leader's tick hide a wake-up that was forgotten: all still converges, a little later.

use std::collections::BTreeMap;
use std::time::Duration;

use moorline_kernel::api::{JobRequest, Request};
use moorline_kernel::ledger::{Command, InstanceCommand, JobCommand};
use moorline_kernel::model::Fence;
use moorline_kernel::port::CallId;

use crate::base::Node;
use crate::base::findings::Findings;
use crate::features::placement::failover::is_findable;
use crate::machine::runtime::Stage;
use crate::model::Model;
use crate::ports::scene::Scene;

/// Several commits and writes on a sound disk, and less than the leader's tick.
const PROMPT: Duration = Duration::from_millis(150);

/// Until then the founders are still electing, and meeting their hosts.
const FOUNDING: Duration = Duration::from_secs(4);

/// What is to happen next.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub(crate) enum Step {
    Answer(CallId),
    Start(Fence),
    Stop(Fence),
    /// The log records that it has ended.
    End(Fence),
}

#[derive(Default)]
pub(crate) struct Pace {
    is_watched: bool,
    /// The steps that became due in a calm cluster: when, and after how many disturbances.
    due: BTreeMap<Step, (Duration, u64)>,
}

impl Pace {
    /// Only a scenario is held to a pace. A script may have hooks and real nodes, which take their own time.
    pub fn watch(&mut self) {
        self.is_watched = true;
    }

    fn expect(&mut self, scene: &Scene, model: &Model, step: Step) {
        if self.is_watched && scene.now > FOUNDING && model.calm.is_all_calm(scene) {
            self.due.entry(step).or_insert((scene.now, model.calm.disturbances()));
        }
    }

    pub fn check(&mut self, scene: &Scene, model: &Model, findings: &mut Findings, step: Step) {
        if let Some((due, disturbances)) = self.due.remove(&step)
            && disturbances == model.calm.disturbances()
            && scene.now > due + PROMPT
        {
            let message = format!("{step:?} took {:?}, and nothing was wrong", scene.now - due);
            findings.violate("calm-clusters-are-prompt", None, message);
        }
    }

    pub fn note_call(&mut self, scene: &Scene, model: &Model, call: CallId, request: &Request) {
        let waits_for_others = request.changes_controllers()
            || matches!(
                request,
                Request::ApplyPeers { .. }
                    | Request::ApplyPeerFile { .. }
                    | Request::AddPeer(_)
                    | Request::Logs { .. }
                    | Request::Job(JobRequest::Await(_))
                    | Request::Shutdown(_)
                    | Request::HandOver { .. }
            );
        if !waits_for_others {
            self.expect(scene, model, Step::Answer(call));
        }
    }

    pub fn check_command(
        &mut self,
        scene: &Scene,
        model: &Model,
        findings: &mut Findings,
        command: &Command,
    ) {
        match *command {
            _ if !self.is_watched => {}
            Command::Instance(InstanceCommand::Place { fence, .. })
            | Command::Job(JobCommand::Claim { fence, .. }) => {
                // The fence of a placement that the ledger has refused is given out again.
                self.due.remove(&Step::Start(fence));
                self.expect(scene, model, Step::Start(fence));
            }
            Command::Instance(
                InstanceCommand::Stop { fence, .. } | InstanceCommand::Preempt { fence, .. },
            )
            | Command::Job(JobCommand::Preempt { fence, .. }) => {
                let host = model.placements.get(&fence).and_then(|one| scene.holders_of(one.node).next());
                if host.is_some_and(|host| is_findable(scene, model, host.node())) {
                    self.expect(scene, model, Step::Stop(fence));
                }
            }
            Command::Instance(InstanceCommand::End { fence, .. })
            | Command::Job(JobCommand::End { fence, .. }) => {
                self.check(scene, model, findings, Step::End(fence))
            }
            _ => {}
        }
    }

    pub fn check_start(
        &mut self,
        scene: &Scene,
        model: &Model,
        findings: &mut Findings,
        node: Node,
        fence: Fence,
    ) {
        let assignment = &scene.machines[node].runtime.instances()[&fence].assignment;
        if assignment.blobs().next().is_none() && assignment.template.volumes.is_empty() {
            self.check(scene, model, findings, Step::Start(fence));
        }
    }

    /// A run has been told to stop, or has ended.
    pub fn note_run(&mut self, scene: &Scene, model: &Model, node: Node, fence: Fence) {
        let instance = &scene.machines[node].runtime.instances()[&fence];
        let is_last = match &instance.assignment.attempt {
            Some(_) => scene.machines[node]
                .runtime
                .job_result(fence, true)
                .is_some_and(|r| r.output.blob().is_none()),
            None => model.placements.get(&fence).is_some_and(|placement| placement.retracted),
        };
        if self.is_watched
            && is_last
            && matches!(instance.stage, Stage::Ended(_))
            && is_findable(scene, model, node)
        {
            self.expect(scene, model, Step::End(fence));
        }
    }
}
