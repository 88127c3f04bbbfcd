//! A change that was acknowledged has been made, as the audit log shows.
//!
//! Most invariants say what must not happen, and so would pass a ledger that answers a call and does nothing.

use std::collections::BTreeMap;

use moorline::{Error, WorkloadChange};
use moorline_kernel::api::{AdmissionRequest, Reply, Request, ScheduleRequest, SecretRequest, VolumeRequest};
use moorline_kernel::base::Name;
use moorline_kernel::ledger::{Hold, Ledger};
use moorline_kernel::port::CallId;

use crate::base::Node;
use crate::base::findings::Findings;
use crate::ports::scene::Scene;

/// The calls that have yet to be answered, each with the last audit record from before it was made.
#[derive(Default)]
pub(crate) struct Effects(BTreeMap<CallId, (Request, u64)>);

impl Effects {
    pub fn note_call(&mut self, scene: &Scene, call: CallId, request: &Request) {
        let last = scene.whole_ledger().and_then(|ledger| ledger.audit.keys().next_back());
        if let Some(last) = last.filter(|_| !request.is_read() && !matches!(request, Request::Job(_))) {
            self.0.insert(call, (request.clone(), *last));
        }
    }

    pub fn check_reply(
        &mut self,
        scene: &Scene,
        findings: &mut Findings,
        (node, call): (Node, CallId),
        reply: &Result<Reply, Error>,
    ) {
        let (Some((request, last)), Ok(reply), Some(ledger)) =
            (self.0.remove(&call), reply, scene.whole_ledger())
        else {
            return;
        };
        // Older records have been pruned.
        if !ledger.audit.contains_key(&last) {
            return;
        }
        for (action, subject) in records_due(ledger, &request, reply) {
            let mut since = ledger.audit.range(last + 1..).map(|(_, row)| row);
            if !since.any(|row| *row.action == *action && *row.subject == *subject) {
                let message =
                    format!("call {} succeeded, and the audit log has no `{action}` of {subject}", call.0);
                findings.violate("changes-take-effect", Some(node), message);
            }
        }
    }
}

/// Each as its action and its subject.
fn records_due(ledger: &Ledger, request: &Request, reply: &Reply) -> Vec<(&'static str, String)> {
    let one = |action, name: &Name| vec![(action, name.to_string())];
    match (request, reply) {
        (_, Reply::Applied(all)) => {
            let changed =
                all.iter().filter(|one| one.change != WorkloadChange::Unchanged && one.warnings.is_empty());
            changed.map(|one| ("apply", one.workload.clone())).collect()
        }
        (_, Reply::Synced(report)) => {
            report.changes.iter().map(|change| ("tier", change.node.to_string())).collect()
        }
        (Request::Scale { workload, .. }, _) => one("scale", workload),
        (Request::Stop { workload }, _) => one("stop", workload),
        (Request::Start { workload }, _) => one("start", workload),
        (Request::Unload { workload }, _) => one("unload", workload),
        (Request::Rollback { workload }, _) => one("rollback", workload),
        (Request::Promote { workload }, _) => one("promote", workload),
        (Request::Restart { workload, replica: None }, _) => one("restart", workload),
        (Request::Schedule(ScheduleRequest::Run(name)), _) => one("run", name),
        (Request::Schedule(ScheduleRequest::Remove(name)), _) => one("unschedule", name),
        (Request::Restart { workload, replica: Some(replica) }, _) => {
            vec![("restart", format!("{workload}/{replica}"))]
        }
        (Request::Label { node, .. }, _) => vec![("label", node.clone())],
        (Request::SetHold { node, hold: None }, _) => vec![("enable", node.clone())],
        (Request::SetHold { node, hold: Some(Hold::Disabled) }, _) => vec![("disable", node.clone())],
        (Request::SetHold { node, hold: Some(Hold::Draining { .. }) }, _) => vec![("drain", node.clone())],
        (Request::Admission(AdmissionRequest::Rotate { .. }), _) => vec![("rotate", "signing key".into())],
        (Request::Admission(AdmissionRequest::NewSecret { .. }), _) => {
            vec![("join-secret", "cluster".into())]
        }
        (Request::Admission(AdmissionRequest::SetPolicy(_)), _) => vec![("join-policy", "cluster".into())],
        (Request::Secret(SecretRequest::Set(all)), _) => {
            all.iter().map(|secret| ("secret", secret.name.to_string())).collect()
        }
        (
            Request::Volume(
                VolumeRequest::Import { name, .. }
                | VolumeRequest::Restore { name, .. }
                | VolumeRequest::Reclaim { name, .. }
                | VolumeRequest::Remove { name, .. },
            ),
            _,
        ) => one("volume", name),
        (Request::Volume(VolumeRequest::Move { names, to }), _) => {
            let is_elsewhere = |name: &&Name| {
                let bound_for = ledger.volumes.get(*name).map(|row| row.target().unwrap_or(row.home));
                to.parse().is_ok_and(|to| bound_for != Some(to))
            };
            names.iter().filter(is_elsewhere).map(|name| ("volume", name.to_string())).collect()
        }
        _ => Vec::new(),
    }
}
