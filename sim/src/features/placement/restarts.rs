//! A process that keeps ending is not started again at once.

use std::collections::BTreeMap;
use std::time::Duration;

use moorline_kernel::model::Fence;

use crate::base::Node;
use crate::base::findings::Findings;
use crate::ports::scene::Scene;

/// For each process: the life of its node in which it was last started, and when.
#[derive(Default)]
pub(crate) struct Restarts(BTreeMap<(Node, Fence), (u64, Duration)>);

impl Restarts {
    pub fn check_start(&mut self, scene: &Scene, findings: &mut Findings, node: Node, fence: Fence) {
        let machine = &scene.machines[node];
        let instance = &machine.runtime.instances()[&fence];
        // A task is also restarted for a snapshot, with no pause.
        if !instance.is_process() {
            return;
        }
        let restart = instance.assignment.template.restart;
        let least = restart.backoff.min(restart.max_backoff) * 100 / 105;
        if let Some((life, at)) = self.0.insert((node, fence), (machine.life(), scene.now))
            && life == machine.life()
            && scene.now < at + least
        {
            let message = format!("instance {fence} was started again after {:?}", scene.now - at);
            findings.violate("restarts-back-off", Some(node), message);
        }
    }
}
