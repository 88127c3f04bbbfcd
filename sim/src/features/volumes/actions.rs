//! The operator's calls about volumes and cutovers.

use std::time::Duration;

use moorline_kernel::api::{CutoverRequest, Heading, Request, SnapshotRequest, VolumeRequest};
use moorline_kernel::base::Name;
use moorline_kernel::ledger::{Stage, Subject};

use crate::features::volumes::check::VolumesModel;
use crate::machine::Machine;
use crate::model::Model;
use crate::ports::scene::Scene;
use crate::scenario::Action;

/// The call that the action stands for, if it is one of these.
pub(crate) fn request(scene: &Scene, action: &Action) -> Option<Request> {
    Some(match action {
        Action::MoveVolume { name, node } => Request::Volume(VolumeRequest::Move {
            names: vec![Name::lossy(name)],
            to: scene.id(node).to_string(),
        }),
        Action::DeleteVolume { name } | Action::RemoveVolume { name } => {
            let now = matches!(action, Action::DeleteVolume { .. });
            Request::Volume(VolumeRequest::Remove { name: Name::lossy(name), copy: None, now })
        }
        Action::Snapshot { name } => {
            Request::Snapshot(SnapshotRequest::Take { name: Name::lossy(name), to: None, for_export: false })
        }
        Action::ScheduleSnapshots { name, every_s, kept } => Request::Snapshot(SnapshotRequest::Schedule {
            name: Name::lossy(name),
            every: (*every_s > 0).then(|| Duration::from_secs((*every_s).into())),
            keep: *kept,
        }),
        Action::RemoveSnapshot { name } => {
            let all = scene.leader_ledger().into_iter().flat_map(|ledger| ledger.volumes.snapshots().iter());
            let number = all.filter(|(id, _)| *id.name == **name).map(|(id, _)| id.number).max().unwrap_or(1);
            Request::Snapshot(SnapshotRequest::Remove { name: Name::lossy(name), number })
        }
        Action::RestoreVolume { name } => {
            Request::Volume(VolumeRequest::Restore { name: Name::lossy(name), snapshot: None, to: None })
        }
        Action::ImportVolume { name } => {
            Request::Volume(VolumeRequest::Import { name: Name::lossy(name), node: None })
        }
        Action::Evacuate { node } => {
            Request::Evacuate { node: scene.id(node).to_string(), deadline: Duration::from_secs(30) }
        }
        Action::PlanCutover { name, volume, workload, node } => {
            let subjects = [(volume, Subject::Volume as fn(Name) -> Subject), (workload, Subject::Workload)];
            let edit = |(name, kind): (&String, fn(Name) -> Subject)| {
                (kind(Name::lossy(name)), Some(Heading { to: scene.id(node).to_string(), from: None }))
            };
            let edits = subjects.into_iter().filter(|(name, _)| !name.is_empty()).map(edit).collect();
            Request::Cutover(CutoverRequest::Edit {
                name: Name::lossy(name),
                mutation: Name::lossy("first"),
                revision: 0,
                edits,
            })
        }
        Action::StartCutover { name } => {
            Request::Cutover(CutoverRequest::Start { name: Name::lossy(name), revision: 1 })
        }
        Action::DeleteCutover { name } => Request::Cutover(CutoverRequest::Delete(Name::lossy(name))),
        _ => return None,
    })
}

/// The operator looks for the newest copy of a volume that is quarantined or was removed, on a host that is still trusted.
pub(crate) fn reclaim(scene: &Scene, model: &Model, volumes: &VolumesModel, name: &str) -> Option<Request> {
    let name = Name::lossy(name);
    let ledger = scene.leader_ledger()?;
    let (id, home) = match ledger.volumes.get(&name) {
        Some(row) => matches!(row.stage, Stage::Quarantined(_)).then_some((row.id, row.home))?,
        None => ledger
            .volumes
            .loose()
            .named(&name)
            .find(|(_, copy)| copy.whole)
            .map(|((_, host, id), _)| (*id, *host))?,
    };
    let content = |machine: &Machine| machine.volumes.copies().get(&id).copied();
    let newest = scene.machines.iter().max_by_key(|machine| (content(machine), machine.id() == home))?;
    let request = VolumeRequest::Reclaim { name, node: newest.id().to_string(), copy: Some(id) };
    volumes.holds_latest(model, newest, id).then_some(Request::Volume(request))
}
