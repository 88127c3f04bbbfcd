//! The operator's choice of an ingress.

use moorline_kernel::api::Request;
use moorline_kernel::base::Name;

use crate::ports::scene::Scene;
use crate::scenario::Action;

/// The call that the action stands for, if it is one of these.
pub(crate) fn request(scene: &Scene, action: &Action) -> Option<Request> {
    Some(match action {
        Action::Ingress { name } => {
            let ledger = scene.leader_ledger();
            let revision =
                ledger.and_then(|ledger| ledger.workloads.get(&name[..])).map_or(1, |row| row.revision);
            let designation = ledger.map_or(0, |ledger| ledger.ingress.designation);
            Request::SetIngress { workload: Some((Name::lossy(name), revision)), designation }
        }
        _ => return None,
    })
}
