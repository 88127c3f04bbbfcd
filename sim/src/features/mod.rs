//! A folder for each feature. In it, `actions` turns a scenario's actions into calls, `generate` adds such
//! actions to a generated scenario, and the other files hold the feature's model and its invariants.

pub(crate) mod admission;
pub(crate) mod calls;
pub(crate) mod formation;
pub(crate) mod isolation;
pub(crate) mod jobs;
pub(crate) mod operators;
pub(crate) mod placement;
pub(crate) mod recovery;
pub(crate) mod retirement;
pub(crate) mod schedules;
pub(crate) mod secrets;
pub(crate) mod services;
pub(crate) mod state;
pub(crate) mod trust;
pub(crate) mod upgrades;
pub(crate) mod volumes;
pub(crate) mod workloads;

use moorline_kernel::api::Request;

use crate::features::jobs::queue::Queue;
use crate::ports::scene::Scene;
use crate::scenario::Action;

/// The call that an operator's action stands for. `actor` is whom the audit log will name for it.
pub(crate) fn request(scene: &Scene, queue: &Queue, actor: &str, action: &Action) -> Option<Request> {
    trust::actions::request(scene, action)
        .or_else(|| workloads::actions::request(action))
        .or_else(|| placement::actions::request(scene, action))
        .or_else(|| services::actions::request(scene, action))
        .or_else(|| secrets::actions::request(scene, actor, action))
        .or_else(|| volumes::actions::request(scene, action))
        .or_else(|| retirement::actions::request(scene, action))
        .or_else(|| jobs::actions::request(queue, action))
        .or_else(|| schedules::actions::request(action))
        .or_else(|| operators::actions::request(action))
}
