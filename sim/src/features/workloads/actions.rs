//! The operator's calls about workloads.

use moorline_kernel::api::Request;
use moorline_kernel::base::Name;
use moorline_kernel::model::{ApplyTerms, Replicas};

use crate::scenario::Action;

/// The call that the action stands for, if it is one of these.
pub(crate) fn request(action: &Action) -> Option<Request> {
    Some(match action {
        Action::Apply(deployment) => {
            let spec = deployment.spec().unwrap_or_else(|error| panic!("{error}"));
            let terms = (deployment.app > 0).then(|| ApplyTerms {
                app_version: format!("1.{}", deployment.app).parse().ok(),
                ..ApplyTerms::default()
            });
            Request::Apply { specs: vec![spec], force: false, dry_run: false, terms }
        }
        Action::Scale { name, replicas } => {
            Request::Scale { workload: Name::lossy(name), replicas: Replicas::Count(*replicas) }
        }
        Action::Stop { name } => Request::Stop { workload: Name::lossy(name) },
        Action::Start { name } => Request::Start { workload: Name::lossy(name) },
        Action::Unload { name } => Request::Unload { workload: Name::lossy(name) },
        Action::Rollback { name } => Request::Rollback { workload: Name::lossy(name) },
        Action::RestartWorkload { name } => Request::Restart { workload: Name::lossy(name), replica: None },
        Action::RestartReplica { name, replica } => {
            Request::Restart { workload: Name::lossy(name), replica: Some(*replica) }
        }
        Action::Promote { name } => Request::Promote { workload: Name::lossy(name) },
        _ => return None,
    })
}
