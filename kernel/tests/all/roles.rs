//! What a remote operator of each role may ask.
//!
//! `golden/requests.jsonl` has every kind of request, as `formats` checks. Each needs a rule here.

use std::collections::BTreeSet;
use std::sync::Arc;
use std::time::Duration;

use moorline_kernel::api::{JobRequest, OperatorRequest, Principal, Reply, Request};
use moorline_kernel::base::{Error, ErrorCode, Name, NodeId};
use moorline_kernel::model::{Isolation, OperatorRole, RuntimeKind, Spec, Template};
use moorline_kernel::port::{CallId, Input};
use serde_json::Value;

use crate::bench::{Bench, CONTROLLER};
use crate::key;

/// Any role may ask these.
const READ: &str = "Controllers Ingress Nodes Node Peers ThisNode Timing VerifyAudit Audit Addresses Explain \
    Instances Workloads History Logs Resolve Admission/Federations Admission/Invitations Admission/Policy \
    Admission/Export Cutover/List Job/Queue Job/Await Job/List Job/Logs Job/Show Job/Waiting Package/List \
    Package/Revocations Secret/DataKey Secret/List Secret/Show Snapshot/List Volume/Removed Volume/List Schedule/List \
    State/List Image/List Operator/List Operator/Whoami Operator/Contacts Operator/Login";
/// These take `deploy`, and a name with the operator's prefix.
const DEPLOY_NAMED: &str = "Apply Definition Scale Stop Start Unload Rollback Restart Promote Rebalance MayReach MayExport \
    Job/Submit Secret/Set Secret/Remove Volume/Create Volume/Import Volume/Move Volume/Reclaim Volume/Remove \
    Volume/Restore Snapshot/Take Snapshot/Schedule Snapshot/Remove Schedule/SetPaused Schedule/Run Schedule/Remove \
    State/Remove Image/MayPull";
/// These take `deploy`. Their samples name nothing, or nothing that exists.
const DEPLOY: &str =
    "Blob/Stock Image/Find Image/Layers Image/Architectures Job/Cancel Exec MayImport Schedule/Apply";
const ADMIN: &str = "Backup MoreBackup KeepBlobs AddController RemoveController AddPeer RemovePeer ForgetPeer ApplyPeers \
    ApplyPeerFile Dismiss SetTier SetHold Evacuate Label RevokeNode Retire ForgetRetired SetIngress SetTiming \
    Admission/Secret Admission/WipeSecret Admission/Draft Admission/Import \
    Admission/NewSecret Admission/Register Admission/RegisterController Admission/Revoke Admission/RevokeToken \
    Admission/Rotate Admission/SetPolicy Admission/Unfederate Cutover/Edit Cutover/Start Cutover/Delete Job/SetLimits \
    Package/Revoke Package/RevokeFiles Secret/Rotate Operator/Invite Operator/Revoke State/Read State/Write";
/// These are about one machine, or a host's own to ask.
const NOBODY: &str =
    "Joined Shutdown/StopAll Shutdown/Restart HandOver Blob/MayRead Blob/MayShare Blob/Sharers";

/// Such as `Job/Cancel`. A stale read is of the kind that it wraps.
fn kind(request: &Value) -> String {
    let tag = |value: &Value| {
        value.as_str().map_or_else(|| value.as_object().unwrap().keys().next().unwrap().clone(), Into::into)
    };
    let groups =
        "Admission Blob Cutover Image Job Operator Package Schedule Secret Shutdown Snapshot State Volume";
    match &*tag(request) {
        "Stale" => kind(&request["Stale"]),
        name if groups.split(' ').any(|group| group == name) => format!("{name}/{}", tag(&request[name])),
        name => name.into(),
    }
}

fn operator() -> NodeId {
    key(9).id()
}

fn leader_with(role: OperatorRole, prefix: Option<&str>, life: Option<Duration>) -> Bench {
    let mut leader = Bench::new(CONTROLLER);
    let (name, prefix) = (Some(Name::lossy("me")), prefix.map(Name::lossy));
    leader
        .call(Request::Operator(OperatorRequest::Invite { key: operator(), name, role, prefix, life }))
        .unwrap()
        .unwrap();
    leader
}

fn ask(leader: &mut Bench, request: Request) -> Option<Result<Reply, Error>> {
    leader.handle(Input::Call {
        id: CallId(99),
        principal: Principal::operator(operator()),
        request: Box::new(request),
    });
    leader.replies.pop()
}

/// The message, if it was forbidden.
fn refusal(leader: &mut Bench, request: Request) -> Option<String> {
    ask(leader, request)?
        .err()
        .filter(|error| error.code() == ErrorCode::Forbidden)
        .map(|error| error.to_string())
}

fn samples() -> impl Iterator<Item = (String, Request)> {
    let lines = include_str!("../golden/requests.jsonl").lines();
    lines.map(|line| {
        (kind(&serde_json::from_str(line).unwrap()), confined(serde_json::from_str(line).unwrap()))
    })
}

/// The samples' work is release 1's, which has no isolation.
fn confined(mut request: Request) -> Request {
    let templates = match &mut request {
        Request::Apply { specs, .. } => specs.iter_mut().map(|spec| &mut spec.template).collect(),
        Request::Job(JobRequest::Submit(batch)) => {
            batch.iter_mut().map(|one| &mut one.kind.template).collect()
        }
        _ => Vec::new(),
    };
    for template in templates {
        Arc::make_mut(template).process_mut().confinement.isolation = None;
    }
    request
}

#[test]
fn every_request_has_a_rule_and_every_role_keeps_to_it() {
    let rules = [READ, DEPLOY, DEPLOY_NAMED, ADMIN, NOBODY]
        .map(|kinds| BTreeSet::from_iter(kinds.split_whitespace()));
    let roles = [
        (OperatorRole::Read, None),
        (OperatorRole::Deploy, Some("mine-")),
        (OperatorRole::Deploy, None),
        (OperatorRole::Admin, None),
    ];
    let mut wrong = Vec::new();
    for (kind, request) in samples() {
        let least = rules
            .iter()
            .position(|kinds| kinds.contains(&*kind))
            .unwrap_or_else(|| panic!("{kind} has no rule"));
        for (rank, (role, prefix)) in roles.into_iter().enumerate() {
            let mut leader = leader_with(role, prefix, None);
            let refusal = refusal(&mut leader, request.clone());
            if refusal.is_some() != (rank < least) {
                wrong.push(format!("{kind} as {role} {prefix:?}: {refusal:?}"));
            }
        }
    }
    assert_eq!(wrong, [""; 0]);
    assert_eq!(
        rules.iter().map(BTreeSet::len).sum::<usize>(),
        samples().map(|(kind, _)| kind).collect::<BTreeSet<_>>().len()
    );
}

#[test]
fn an_operator_that_is_revoked_expired_or_unknown_gets_nothing() {
    let mut revoked = leader_with(OperatorRole::Admin, None, None);
    revoked.call(Request::Operator(OperatorRequest::Revoke(Name::lossy("me")))).unwrap().unwrap();
    let mut expired = leader_with(OperatorRole::Admin, None, Some(Duration::from_secs(5)));
    assert_eq!(refusal(&mut expired, Request::Nodes), None);
    expired.now.wall_ms += 5_000;
    for mut leader in [revoked, expired, Bench::new(CONTROLLER)] {
        let entries = leader.entries.len();
        for (kind, request) in samples() {
            assert!(refusal(&mut leader, request).is_some(), "{kind}");
        }
        assert_eq!(leader.entries.len(), entries);
    }
}

fn apply(edit: impl FnOnce(&mut Template)) -> Request {
    let mut spec = Spec::new(Name::lossy("mine-web"), RuntimeKind::Process);
    let template = Arc::make_mut(&mut spec.template);
    template.args = vec!["true".into()];
    edit(template);
    Request::Apply { specs: vec![spec], force: false, dry_run: false, terms: None }
}

#[test]
fn a_deployers_work_stays_confined_and_within_its_prefix() {
    let mut leader = leader_with(OperatorRole::Deploy, Some("mine-"), None);
    type Edit = fn(&mut Template);
    let refused: [(&str, Edit); 5] = [
        ("`isolation` is `none`", |work| work.process_mut().confinement.isolation = Some(Isolation::None)),
        ("`user`", |work| work.process_mut().confinement.user = Some("root".into())),
        ("`writable`", |work| work.process_mut().confinement.writable.extend(["/etc".into()])),
        ("`theirs`", |work| work.volumes.extend([Name::lossy("theirs")])),
        ("`theirs`", |work| {
            work.connects_to.extend(["theirs".parse::<moorline_kernel::model::Target>().unwrap()])
        }),
    ];
    for (words, edit) in refused {
        let refusal = refusal(&mut leader, apply(edit)).unwrap_or_default();
        assert!(refusal.contains(words), "{words}: {refusal}");
    }
    let strict = apply(|work| work.process_mut().confinement.isolation = Some(Isolation::Strict));
    ask(&mut leader, strict).unwrap().unwrap();
    assert!(refusal(&mut leader, apply(|_| {})).unwrap().contains("lower the `isolation`"));
}
