//! The operator's calls about where work may run, and when it moves.

use std::time::Duration;

use moorline_kernel::api::Request;
use moorline_kernel::base::Name;
use moorline_kernel::ledger::Hold;
use moorline_kernel::model::{MoveAfter, Timing};

use crate::ports::scene::Scene;
use crate::scenario::Action;

/// The call that the action stands for, if it is one of these.
pub(crate) fn request(scene: &Scene, action: &Action) -> Option<Request> {
    let hold = |node: &str, hold| Request::SetHold { node: scene.id(node).to_string(), hold };
    Some(match action {
        Action::Rebalance => Request::Rebalance { only: None, dry_run: false },
        Action::Explain { name } => Request::Explain { workload: Name::lossy(name), replica: None },
        Action::Label { node, key, value } => {
            let set = (!value.is_empty()).then(|| (key.clone(), value.clone())).into_iter().collect();
            Request::Label { node: scene.id(node).to_string(), set, remove: vec![key.clone()] }
        }
        Action::Drain { node, deadline_s } => {
            hold(node, Some(Hold::Draining { deadline: Duration::from_secs((*deadline_s).into()) }))
        }
        Action::Read => Request::Timing,
        Action::Disable { node } => hold(node, Some(Hold::Disabled)),
        Action::Enable { node } => hold(node, None),
        Action::Timing { move_after_s, lease_s } => Request::SetTiming(Timing {
            move_after: MoveAfter::Silence(Duration::from_secs((*move_after_s).into())),
            lease: Duration::from_secs((*lease_s).into()),
        }),
        _ => return None,
    })
}
