//! A node's account of itself.

use std::collections::BTreeMap;

use crate::api::{ControllerLink, LocalInfo, Role};
use crate::base::ClusterId;
use crate::controller::Controller;
use crate::host::Host;
use crate::io::Io;
use crate::wire::Standing;

pub(crate) fn describe(
    io: &Io,
    disk_free: Option<u64>,
    controller: Option<&Controller>,
    host: Option<&Host>,
) -> LocalInfo {
    let named =
        BTreeMap::from_iter(host.into_iter().flat_map(|host| host.enrolment().named().iter().cloned()));
    let members = match controller.map(|controller| controller.membership(io)).or(io.membership.membership())
    {
        Some(membership) => {
            membership.members.iter().map(|(id, member)| (*id, member.addr.clone())).collect()
        }
        None => named.clone(),
    };
    let link = |(id, addr): (_, Option<_>)| ControllerLink {
        id,
        addr: addr.or_else(|| named.get(&id)?.clone()).map(|addr| addr.to_string()),
        connected: io.can_reach(id),
        problem: io.links.version_mismatch(id).or_else(|| host?.mismatch(id).cloned()),
    };
    let (instances, jobs) = host.map_or((0, 0), Host::holdings);
    let leads = controller.is_some_and(Controller::leads).then_some(io.me);
    LocalInfo {
        id: io.me,
        role: if controller.is_some() { Role::Controller } else { Role::Host },
        version: env!("CARGO_PKG_VERSION").into(),
        listening: io.addresses.listening().iter().map(ToString::to_string).collect(),
        controllers: members.into_iter().map(link).collect(),
        leader: leads.or_else(|| host?.leader(io)),
        instances,
        jobs,
        disk_free,
        disk_failing: io.journal.is_failing() || controller.is_some_and(|controller| controller.is_stalled()),
        refused_messages: io.refused_messages(),
        isolation: host.and_then(|host| host.facts().isolation.as_deref().cloned()),
        forming: None,
    }
}

/// What it tells a controller that is about to recover `cluster`. A node of another has nothing to say.
pub(crate) fn standing(
    io: &Io,
    cluster: ClusterId,
    controller: Option<&Controller>,
    host: Option<&Host>,
) -> Standing {
    let own = io
        .membership
        .cluster()
        .or(controller.map(|controller| controller.ledger().cluster.id))
        .or_else(|| host?.enrolment().cluster());
    let is_ours = own == Some(cluster);
    let voter = controller.filter(|controller| is_ours && controller.log_is_open());
    Standing {
        epoch: if is_ours { io.membership.version().epoch } else { 0 },
        votes: voter.is_some(),
        leader: voter
            .and_then(|controller| controller.leader(io))
            .or_else(|| host.filter(|_| is_ours)?.leader(io)),
    }
}
