//! What a cluster that has converged must show, and how quiet it must be.
//!
//! A kernel that repeats everything for ever, or tells nobody of a change, still converges. These checks name it.

use std::collections::{BTreeMap, BTreeSet};

use moorline::{CutoverState, Event, Health, InstanceInfo, InstanceState, JobId, JobState, NodeInfo};
use moorline_kernel::base::NodeId;
use moorline_kernel::ledger::{AuditCommand, Command, InstanceCommand};
use moorline_kernel::model::{Fence, Version};
use moorline_kernel::port::{Effect, NetCommand};
use moorline_kernel::wire::{Message, ToController, ToHost};

use crate::base::Node;
use crate::features::jobs::queue::Queue;
use crate::model::Model;
use crate::ports::scene::Scene;

/// An invariant, and how it does not hold yet.
pub(crate) type Unrest = (&'static str, String);

#[derive(Default)]
pub(crate) struct Rest {
    /// The first that began, and whether another has since.
    leadership: Option<(u64, bool)>,
    /// What the leader's events last said.
    told_health: BTreeMap<NodeId, Health>,
    told_ready: BTreeMap<Fence, bool>,
    told_jobs: BTreeMap<JobId, JobState>,
    /// The epoch in which a new data key became due, and a generation that must go.
    spent_key: Option<(u32, u32)>,
    watch: Option<Watch>,
}

/// Listens for messages and commands that only a change should cause.
struct Watch {
    /// Some workload can never be at rest.
    restless: bool,
    healthy: BTreeSet<NodeId>,
    log_end: Version,
    heard: Option<String>,
    committed: Option<String>,
}

impl Rest {
    pub fn note_leadership(&mut self, leadership: u64) {
        let (first, has_changed) = self.leadership.get_or_insert((leadership, false));
        *has_changed |= *first != leadership;
    }

    /// The operator has asked for a rotation, or a controller has left with the key.
    pub fn note_spent_key(&mut self, scene: &Scene) {
        if let Some(ledger) = scene.leader_ledger() {
            self.spent_key = Some((scene.log.epoch(), ledger.vault.newest));
        }
    }

    pub fn note_effect(&mut self, scene: &Scene, node: Node, effect: &Effect) {
        match effect {
            Effect::Event(_) if scene.log.leader() != Some(node) => {}
            Effect::Event(Event::Node { node, health, .. }) => {
                self.told_health.insert(*node, *health);
            }
            Effect::Event(Event::Instance(InstanceInfo { fence: Some(fence), ready, .. })) => {
                self.told_ready.insert(*fence, *ready);
            }
            Effect::Event(Event::Job { id, state, .. }) => {
                self.told_jobs.insert(*id, *state);
            }
            Effect::Net(NetCommand::Send { conn, bytes }) => {
                if let Some(watch) = self.watch.as_mut().filter(|watch| !watch.restless)
                    && let Some(peer) = scene.network.peer_of(*conn)
                {
                    watch.note_message(scene, node, peer, bytes);
                }
            }
            _ => {}
        }
    }

    pub fn note_command(&mut self, scene: &Scene, queue: &Queue, command: &Command) {
        let Some(watch) = &mut self.watch else { return };
        let is_cutting_over = || {
            let mut plans = scene.leader_ledger().into_iter().flat_map(|ledger| ledger.cutovers.values());
            plans.any(|plan| plan.state == CutoverState::Draining)
        };
        let has_a_cause = match command {
            Command::Tick { .. } | Command::Snapshot(_) | Command::Audit(AuditCommand::Checkpoint(_)) => true,
            // A cutover whose destination has no room tries again now and then.
            Command::Instance(InstanceCommand::Move(_) | InstanceCommand::Stay(_)) if is_cutting_over() => {
                true
            }
            Command::Instance(_) | Command::State(_) => watch.restless,
            Command::Job(_) | Command::Blob(_) => queue.jobs().values().any(|job| !job.state.is_finished()),
            _ => false,
        };
        if !has_a_cause {
            watch.committed = Some(format!("the log still gets {command:?}"));
        }
    }

    /// Compares what the leader shows with the machines, and with its own events.
    pub fn check_shown(
        &self,
        scene: &Scene,
        (model, queue): (&Model, &Queue),
        nodes: &[NodeInfo],
        instances: &[InstanceInfo],
    ) -> Result<(), Unrest> {
        for node in nodes.iter().filter(|node| node.health == Health::Healthy) {
            let mut holders = scene.holders_of(node.id).peekable();
            let is_down = holders.peek().is_some() && holders.all(|machine| !machine.is_up());
            if is_down || model.trust.is_revoked(node.id) {
                return Err(("health-is-true", format!("{} is shown as healthy", node.name)));
            }
        }
        if let (Some((epoch, spent)), Some(ledger)) = (self.spent_key, scene.leader_ledger())
            && epoch == scene.log.epoch()
            && ledger.vault.oldest <= spent
        {
            return Err(("data-keys-rotate", format!("generation {spent} of the data key is still in use")));
        }
        // Events are lost with a leader.
        if matches!(self.leadership, Some((_, true))) {
            return Ok(());
        }
        let is_misreported =
            |node: &&NodeInfo| self.told_health.get(&node.id).is_some_and(|told| *told != node.health);
        let known = |node: &&NodeInfo| model.trust.nodes().contains_key(&node.id);
        if let Some(node) = nodes.iter().filter(known).find(is_misreported) {
            return Err((
                "events-tell-changes",
                format!("no event said that {} is {}", node.name, node.health),
            ));
        }
        let mut finished = queue.jobs().iter().filter(|(_, job)| job.state.is_finished());
        if let Some((id, job)) = finished.find(|(id, job)| self.told_jobs.get(id) != Some(&job.state)) {
            return Err(("events-tell-changes", format!("no event said that job {id} has {}", job.state)));
        }
        let serving = instances.iter().filter(|info| info.ready && info.state == InstanceState::Running);
        match serving.filter_map(|info| info.fence).find(|fence| self.told_ready.get(fence) != Some(&true)) {
            Some(fence) => {
                Err(("events-tell-changes", format!("no event said that instance {fence} is ready")))
            }
            None => Ok(()),
        }
    }

    pub fn begin_watch(&mut self, scene: &Scene, nodes: &[NodeInfo], restless: bool) {
        let healthy = nodes.iter().filter(|node| node.health == Health::Healthy).map(|node| node.id);
        self.watch = Some(Watch {
            restless,
            healthy: healthy.collect(),
            log_end: scene.next_entry(),
            heard: None,
            committed: None,
        });
    }

    /// The log grows only with cause. If it has not grown since the watch began, the leader and its healthy hosts had nothing new to say.
    pub fn end_watch(&mut self, scene: &Scene) -> Result<(), Unrest> {
        match self.watch.take() {
            Some(Watch { committed: Some(what), .. }) => Err(("rest-is-quiet", what)),
            Some(Watch { log_end, heard: Some(what), .. }) if log_end == scene.next_entry() => {
                Err(("rest-is-quiet", what))
            }
            _ => Ok(()),
        }
    }
}

impl Watch {
    fn note_message(&mut self, scene: &Scene, from: Node, to: Node, bytes: &[u8]) {
        let (host, what) = match scene.machines[from].protocol().read(bytes) {
            Ok(Message::ToHost(ToHost::Hello { .. })) => (to, "is greeted"),
            Ok(Message::ToHost(ToHost::Desired(_))) => (to, "is sent its assignments"),
            Ok(Message::ToHost(ToHost::Routes(_))) => (to, "is sent its routes"),
            Ok(Message::ToController(ToController::Heartbeat(beat))) if beat.report.is_some() => {
                (from, "reports")
            }
            _ => return,
        };
        let host = &scene.machines[host];
        if self.healthy.contains(&host.id()) {
            self.heard = Some(format!("{} {what} again, although nothing has changed", host.name()));
        }
    }
}
