//! Operators as `docs/operators.md` describes them: each keeps to its role, and one whose access has ended gets nothing.

use std::collections::{BTreeMap, BTreeSet};

use moorline::{Error, ErrorCode, Isolation, OperatorRole, OperatorState};
use moorline_kernel::api::Reply;
use moorline_kernel::base::{Name, NodeId};
use moorline_kernel::ledger::{
    BlobCommand, Command, InstanceCommand, JobCommand, Ledger, OperatorCommand, OperatorGrant,
    ScheduleCommand, SecretCommand, SnapshotCommand, VolumeCommand, WorkloadCommand,
};
use moorline_kernel::model::Template;
use moorline_kernel::port::CallId;

use crate::base::Node;
use crate::base::coverage::Sign;
use crate::base::findings::Findings;

#[derive(Default)]
pub(crate) struct Operators {
    keys: BTreeMap<NodeId, Key>,
    /// The keys whose revocation has been acknowledged.
    known_revoked: BTreeSet<NodeId>,
    /// Operators' calls that have yet to be answered, and whether each was made with such a key.
    calls: BTreeMap<CallId, bool>,
    /// Each change that was asked for without access: who asked, and the time of its entry.
    void: BTreeSet<(String, u64)>,
    /// The same, of those that were asked for with it.
    valid: BTreeSet<(String, u64)>,
}

struct Key {
    grant: OperatorGrant,
    is_token: bool,
    /// It was revoked, or spent.
    has_ended: bool,
}

impl Key {
    fn works(&self, now_ms: u64) -> bool {
        let expires_ms =
            if self.is_token { Some(self.grant.token_expires_ms) } else { self.grant.expires_ms };
        !self.has_ended && expires_ms.is_none_or(|end| now_ms < end)
    }
}

impl Operators {
    /// An operator's command is being committed. Says whether it is to take effect.
    pub fn admits(&mut self, findings: &mut Findings, key: NodeId, now_ms: u64, command: &Command) -> bool {
        let Some(found) = self.keys.get(&key) else {
            findings.violate(
                "roles-hold",
                None,
                format!("{key} is no operator's key, and its command is in the log"),
            );
            return false;
        };
        let OperatorGrant { name, role, .. } = &found.grant;
        if !allows(&found.grant, command) {
            findings.violate(
                "roles-hold",
                None,
                format!("`{name}` has the role {role}, and the log has its {command:?}"),
            );
        }
        let works = found.works(now_ms);
        findings.hit(if works { Sign::OperatorActed } else { Sign::RevokedInFlight });
        if works { &mut self.valid } else { &mut self.void }.insert((format!("operator {name}"), now_ms));
        works
    }

    pub fn apply(&mut self, findings: &mut Findings, now_ms: u64, command: OperatorCommand) {
        match command {
            OperatorCommand::Invite(key, grant) => {
                let is_taken =
                    self.keys.values().any(|other| other.grant.name == grant.name && other.works(now_ms));
                if !is_taken {
                    self.keys.entry(key).or_insert(Key { grant, is_token: true, has_ended: false });
                }
            }
            OperatorCommand::Login { token, key } => {
                if !self.keys.contains_key(&key)
                    && let Some(token) = self.keys.get_mut(&token).filter(|one| one.is_token)
                {
                    token.has_ended = true;
                    let grant = token.grant.clone();
                    self.keys.insert(key, Key { grant, is_token: false, has_ended: false });
                    findings.hit(Sign::LoggedIn);
                }
            }
            OperatorCommand::Revoke(name) => {
                for key in self.keys.values_mut().filter(|key| key.grant.name == name) {
                    key.has_ended = true;
                }
            }
        }
    }

    pub fn note_call(&mut self, call: CallId, key: NodeId) {
        self.calls.insert(call, self.known_revoked.contains(&key));
    }

    pub fn check_reply(
        &mut self,
        findings: &mut Findings,
        node: Node,
        call: CallId,
        reply: &Result<Reply, Error>,
    ) {
        if let Ok(Reply::Operators(shown)) = reply {
            self.known_revoked
                .extend(shown.iter().filter(|one| one.state == OperatorState::Revoked).map(|one| one.key));
        }
        match (self.calls.remove(&call), reply) {
            (Some(true), Ok(_)) => findings.violate(
                "access-ends",
                Some(node),
                format!("call {} was answered, for a revoked operator", call.0),
            ),
            (Some(was_revoked), Err(error)) if error.code() == ErrorCode::Forbidden => {
                findings.hit(if was_revoked { Sign::RevokedRefused } else { Sign::OperatorRefused })
            }
            _ => {}
        }
    }

    /// What a ledger has done for an operator without access.
    pub fn void_effect(&self, ledger: &Ledger) -> Option<String> {
        self.void.difference(&self.valid).find_map(|(actor, time_ms)| {
            let has_acted = ledger.audit.values().any(|row| *row.actor == **actor && row.time_ms == *time_ms);
            has_acted.then(|| format!("{actor} changed something after its access had ended"))
        })
    }
}

fn allows(grant: &OperatorGrant, command: &Command) -> bool {
    let owns = |name: &str| grant.prefix.as_ref().is_none_or(|prefix| name.starts_with(&**prefix));
    let may_run = |name: &Name, template: &Template| {
        owns(name)
            && template.isolation() != Some(Isolation::None)
            && template.secret_names().all(|secret| owns(&secret.to_string()))
            && template.volumes.iter().all(|volume| owns(volume))
            && template.connects_to.iter().all(|target| owns(&target.workload))
            && template
                .placement
                .apart_from
                .iter()
                .chain(&template.placement.spread_group)
                .all(|other| owns(other))
    };
    match command {
        _ if grant.role == OperatorRole::Admin => true,
        Command::Operator(OperatorCommand::Login { .. }) => true,
        _ if grant.role == OperatorRole::Read => false,
        Command::Workload(WorkloadCommand::Apply { specs, .. }) => {
            let may_preempt = grant.prefix.is_none();
            specs
                .iter()
                .all(|spec| may_run(&spec.name, &spec.template) && (may_preempt || !spec.priority.preempt))
        }
        Command::Workload(
            WorkloadCommand::Scale { workload: name, .. }
            | WorkloadCommand::Stop { workload: name }
            | WorkloadCommand::Start { workload: name }
            | WorkloadCommand::Unload { workload: name }
            | WorkloadCommand::Rollback { workload: name }
            | WorkloadCommand::Restart { workload: name, .. }
            | WorkloadCommand::Promote { workload: name },
        )
        | Command::Schedule(
            ScheduleCommand::SetPaused { name, .. }
            | ScheduleCommand::Run(name)
            | ScheduleCommand::Remove(name),
        )
        | Command::Volume(
            VolumeCommand::Create { name, path: None, .. }
            | VolumeCommand::Remove { name, .. }
            | VolumeCommand::Reclaim { name, .. }
            | VolumeCommand::TakeOn { name, .. }
            | VolumeCommand::Delete(name)
            | VolumeCommand::Import { name, .. },
        )
        | Command::Snapshot(SnapshotCommand::Take { name, .. } | SnapshotCommand::Schedule { name, .. }) => {
            owns(name)
        }
        Command::Volume(VolumeCommand::Move { names, .. }) => names.iter().all(|name| owns(name)),
        Command::Volume(VolumeCommand::Restore { snapshot, .. }) => owns(&snapshot.name),
        Command::Job(JobCommand::Submit(batch)) => {
            batch.iter().all(|one| may_run(&one.kind.name, &one.kind.template))
        }
        Command::Schedule(ScheduleCommand::Apply { specs, .. }) => {
            specs.iter().all(|spec| may_run(&spec.kind.name, &spec.kind.template))
        }
        Command::Secret(SecretCommand::Write(writes)) => {
            writes.iter().all(|write| owns(&write.name.to_string()))
        }
        Command::Instance(InstanceCommand::Move(_)) => grant.prefix.is_none(),
        // The command does not have the job's name.
        Command::Job(JobCommand::Cancel(_)) => true,
        Command::Blob(BlobCommand::Announce(_)) => true,
        Command::Snapshot(SnapshotCommand::Remove(id)) => owns(&id.name),
        _ => false,
    }
}
