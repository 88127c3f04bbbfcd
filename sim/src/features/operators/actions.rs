//! The calls about operators, and who makes a call.

use std::time::Duration;

use moorline_kernel::api::{OperatorRequest, Request};
use moorline_kernel::base::{Identity, Name, NodeId};

use crate::scenario::Action;

/// One of a remote operator's two keys.
#[derive(Clone)]
pub(crate) struct Credential {
    pub name: Name,
    pub key: NodeId,
}

impl Credential {
    pub fn of(name: &str, is_token: bool) -> Self {
        let secret = blake3::hash(format!("operator {name} {is_token}").as_bytes());
        Self { name: Name::lossy(name), key: Identity::from_secret(secret.as_bytes()).id() }
    }

    /// Whom the audit log names for its calls.
    pub fn actor(&self) -> String {
        format!("operator {}", self.name)
    }
}

/// The call that the action stands for, if it is one of these.
pub(crate) fn request(action: &Action) -> Option<Request> {
    Some(Request::Operator(match action {
        Action::InviteOperator { name, role, prefix, life_s } => OperatorRequest::Invite {
            key: Credential::of(name, true).key,
            name: Some(Name::lossy(name)),
            role: *role,
            prefix: (!prefix.is_empty()).then(|| Name::lossy(prefix)),
            life: (*life_s > 0).then(|| Duration::from_secs((*life_s).into())),
        },
        Action::Login { name } => OperatorRequest::Login(Credential::of(name, false).key),
        Action::RevokeOperator { name } => OperatorRequest::Revoke(Name::lossy(name)),
        _ => return None,
    }))
}
