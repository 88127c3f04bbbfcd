//! The operator's calls about secrets. Each value names the `actor` that set it, so that it can be traced.

use moorline_kernel::api::{NewSecret, Request, SecretRequest};
use moorline_kernel::base::Name;
use moorline_kernel::model::SecretName;

use crate::features::secrets::check::secret_value;
use crate::ports::scene::Scene;
use crate::scenario::Action;

/// The call that the action stands for, if it is one of these.
pub(crate) fn request(scene: &Scene, actor: &str, action: &Action) -> Option<Request> {
    let secret = |name: &str| name.parse::<SecretName>().unwrap_or_else(|error| panic!("{error}"));
    Some(match action {
        Action::SetSecret { name, workload, list, quoted, roll } => {
            let name = secret(name);
            let ledger = scene.leader_ledger();
            let revision = ledger.and_then(|ledger| ledger.secrets.get(&name)).map_or(0, |row| row.revision);
            Request::Secret(SecretRequest::Set(vec![NewSecret {
                value: secret_value(&name, actor).into(),
                name,
                if_revision: quoted.then_some(revision),
                workloads: Some((!workload.is_empty()).then(|| Name::lossy(workload)).into_iter().collect()),
                hosts: Some(list.iter().map(|host| scene.id(host).to_string()).collect()),
                roll: *roll,
            }]))
        }
        Action::RemoveSecret { name } => {
            Request::Secret(SecretRequest::Remove { name: secret(name), if_revision: None, force: true })
        }
        Action::RotateDataKey => Request::Secret(SecretRequest::Rotate),
        _ => return None,
    })
}
