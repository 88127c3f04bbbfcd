//! The operator's calls to retire a host.

use std::time::Duration;

use moorline_kernel::api::Request;

use crate::ports::scene::Scene;
use crate::scenario::Action;

/// The call that the action stands for, if it is one of these.
pub(crate) fn request(scene: &Scene, action: &Action) -> Option<Request> {
    Some(match action {
        Action::Retire { node, lost } => Request::Retire {
            node: scene.id(node).to_string(),
            lost: *lost,
            if_generation: None,
            deadline: Duration::from_secs(20),
        },
        Action::ForgetRetired { node } => Request::ForgetRetired { node: scene.id(node).to_string() },
        _ => return None,
    })
}
