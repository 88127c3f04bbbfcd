//! The operator's calls about volumes and cutovers.

use moorline_kernel::api::{CutoverRequest, Heading, Request, VolumeRequest};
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
        Action::DeleteVolume { name } => Request::Volume(VolumeRequest::Delete(Name::lossy(name))),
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

/// The operator looks for the newest copy of a quarantined volume, on a host that is still trusted.
pub(crate) fn reclaim(scene: &Scene, model: &Model, volumes: &VolumesModel, name: &str) -> Option<Request> {
    let row =
        scene.leader_ledger()?.volumes.get(name).filter(|row| matches!(row.stage, Stage::Quarantined(_)))?;
    let content = |machine: &Machine| machine.volumes.copies().get(&row.id).copied();
    let newest = scene.machines.iter().max_by_key(|machine| (content(machine), machine.id() == row.home))?;
    if !volumes.holds_latest(model, newest, row.id) {
        return None;
    }
    Some(Request::Volume(VolumeRequest::Reclaim { name: Name::lossy(name), node: newest.id().to_string() }))
}
