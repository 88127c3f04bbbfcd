//! Calls about operators.

use std::time::Duration;

use super::state::{Grant, OperatorCommand, Operators};
use crate::api::{OperatorRequest, Reply};
use crate::base::{Error, ErrorCode, Name, NodeId};
use crate::cluster::Handling::{self, Answer, Propose};
use crate::cluster::{ClusterView, Fleet};
use crate::io::Io;
use crate::limits;
use crate::model::OperatorRole;

/// How long a token works if it is given no life.
const TOKEN_LIFE: Duration = Duration::from_secs(24 * 3600);

/// `caller` is the key of the remote operator who asks, if it is one.
pub(crate) fn handle(
    (io, view, fleet): (&Io, ClusterView, &Fleet),
    operators: &Operators,
    caller: Option<NodeId>,
    request: OperatorRequest,
) -> Result<Handling<OperatorCommand>, Error> {
    let now_ms = io.wall_ms;
    let own = || caller.ok_or_else(|| ErrorCode::NotFound.with("the caller is no remote operator"));
    Ok(match request {
        OperatorRequest::Invite { prefix: Some(_), role, .. } if role != OperatorRole::Deploy => {
            return Err(ErrorCode::Invalid.with("only the role `deploy` can be limited to a prefix"));
        }
        OperatorRequest::Invite { life: Some(life), .. }
            if !(Duration::from_secs(1)..=limits::INVITATION_LIFE).contains(&life) =>
        {
            return Err(ErrorCode::Invalid.with("access lasts from 1s to ten years"));
        }
        OperatorRequest::Invite { key, name, role, prefix, life } => {
            let after = |life: Duration| now_ms + life.as_millis() as u64;
            let name = name.unwrap_or_else(|| Name::lossy(&format!("{role}-{}", &key.to_hex()[..8])));
            let token_expires_ms = after(life.unwrap_or(TOKEN_LIFE));
            Propose(OperatorCommand::Invite(
                key,
                Grant { name, role, prefix, token_expires_ms, expires_ms: life.map(after) },
            ))
        }
        OperatorRequest::Login(key) => Propose(OperatorCommand::Login { token: own()?, key }),
        OperatorRequest::Revoke(name) => Propose(OperatorCommand::Revoke(name)),
        OperatorRequest::Whoami => Answer(Reply::Operators(Vec::from_iter(operators.info(own()?, now_ms)))),
        OperatorRequest::List => {
            let mut all =
                Vec::from_iter(operators.keys().into_iter().filter_map(|key| operators.info(key, now_ms)));
            all.sort_by(|a, b| a.name.cmp(&b.name));
            Answer(Reply::Operators(all))
        }
        OperatorRequest::Contacts => {
            let members = view.controllers.membership.members.keys();
            Answer(Reply::Contacts(members.map(|id| (*id, fleet.addresses(io, view, *id))).collect()))
        }
    })
}
