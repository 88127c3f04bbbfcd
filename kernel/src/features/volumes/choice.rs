//! Chooses a host for a snapshot, or for a volume that is restored or imported, where the operator names none.

use super::rules::VolumeView;
use crate::base::{Error, ErrorCode, Name, NodeId};
use crate::cluster::Fleet;

/// The first of the `preferred` that `fits`, or else the one with the emptiest disk.
fn best(
    view: VolumeView,
    fleet: &Fleet,
    preferred: &[NodeId],
    fits: impl Fn(NodeId) -> Result<(), Error>,
) -> Result<NodeId, String> {
    let is_working = |host: &&NodeId| fleet.get(*host).is_some_and(|contact| contact.is_working());
    if let Some(host) = preferred.iter().filter(is_working).find(|host| fits(**host).is_ok()) {
        return Ok(*host);
    }
    let hosts = || view.nodes.keys().filter(is_working).copied();
    let emptiest = hosts()
        .filter(|host| fits(*host).is_ok())
        .max_by_key(|host| fleet[host].vitals.as_ref().map(|vitals| vitals.disk_free));
    emptiest.ok_or_else(|| {
        let reasons: Vec<_> =
            hosts().filter_map(|host| fits(host).err()).take(3).map(|error| error.to_string()).collect();
        if reasons.is_empty() { "none is in reach".into() } else { reasons.join("; ") }
    })
}

/// The host with its last snapshot comes first, since that has to be sent only what has changed.
pub(super) fn snapshot_host(
    view: VolumeView,
    fleet: &Fleet,
    name: &Name,
    for_export: bool,
    has_refused: &dyn Fn(NodeId) -> bool,
) -> Result<NodeId, Error> {
    let row = view.volumes.find(name)?;
    view.may_snapshot(name, row.home, true)?;
    if !fleet[&row.home].is_heard() {
        return Err(ErrorCode::Unreachable
            .with(format!("{} has `{name}`, and is out of reach", view.nodes.name_of(row.home))));
    }
    let last = view
        .volumes
        .snapshots()
        .kept(name, row.lineage())
        .map(|(_, snapshot)| snapshot.host)
        .filter(|host| *host != row.home)
        .last();
    let preferred: Vec<_> = last.into_iter().chain(for_export.then_some(row.home)).collect();
    let fits = |host| view.may_snapshot(name, host, for_export);
    let willing =
        |host| if has_refused(host) { Err(ErrorCode::Conflict.with("it has refused")) } else { fits(host) };
    if !for_export
        && !view
            .nodes
            .keys()
            .any(|host| *host != row.home && fleet.get(host).is_some_and(|contact| contact.is_working()))
    {
        return Err(ErrorCode::Conflict.with(format!(
            "no other host is there to keep a snapshot of `{name}`; `moorline volume export` needs none"
        )));
    }
    best(view, fleet, &preferred, willing).or_else(|_| best(view, fleet, &preferred, fits)).map_err(|why| {
        ErrorCode::Conflict.with(format!("no other host can keep a snapshot of `{name}`: {why}"))
    })
}

/// It has to suit the workloads that name the volume, and to have their other volumes.
pub(super) fn new_home(
    view: VolumeView,
    fleet: &Fleet,
    name: &Name,
    near: Option<NodeId>,
) -> Result<NodeId, Error> {
    let group = view.group_of(name);
    let homes =
        [name].into_iter().chain(&group).filter_map(|name| view.volumes.get(name)).map(|row| row.home);
    let preferred: Vec<_> = homes.chain(near).collect();
    let fits = |host| view.may_keep_volumes(host, 1).and_then(|()| check_fit(view, fleet, name, host));
    best(view, fleet, &preferred, fits)
        .map_err(|why| ErrorCode::Conflict.with(format!("no host can take `{name}`: {why}")))
}

/// Another volume whose host is gone is no objection, since that is going to be restored too.
pub(super) fn check_fit(view: VolumeView, fleet: &Fleet, name: &Name, host: NodeId) -> Result<(), Error> {
    let follows = |other: &Name| {
        other == name || view.volumes.get(other).is_none_or(|row| !fleet[&row.home].is_heard())
    };
    for user in view.workloads.users_of(name) {
        let template = view.workloads[user].template();
        let apart = template
            .volumes
            .iter()
            .find(|other| !follows(other) && view.volumes[*other].destination() != host);
        if let Some(why) =
            view.misfit(template, host).or(apart.map(|other| format!("its volume `{other}` is elsewhere")))
        {
            return Err(ErrorCode::Conflict
                .with(format!("`{user}` could not run on {}: {why}", view.nodes.name_of(host))));
        }
    }
    Ok(())
}
