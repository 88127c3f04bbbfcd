//! A node's account of itself.

use std::collections::BTreeMap;

use crate::api::{ControllerLink, LocalInfo, Role};
use crate::controller::Controller;
use crate::host::Host;
use crate::io::Io;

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
    }
}
