//! Who may ask for what.

use moorline_kernel::api::{AdmissionRequest, Permission, Principal, Remote, Request};
use moorline_kernel::base::{ErrorCode, Identity};
use moorline_kernel::model::Fence;
use moorline_kernel::port::{CallId, Input};

use crate::bench::{Bench, CONTROLLER};

fn is_forbidden(leader: &mut Bench, permission: Permission, request: Request) -> bool {
    let principal = Principal { origin: None, operator: None, name: "test".into(), permission };
    leader.handle(Input::Call { id: CallId(1), principal, request: Box::new(request) });
    matches!(leader.replies.pop(), Some(Err(error)) if error.code() == ErrorCode::Forbidden && error.to_string().contains("`test`"))
}

#[test]
fn a_viewer_writes_nothing_whatever_it_asks() {
    let mut leader = Bench::new(CONTROLLER);
    let entries = leader.entries.len();
    for line in include_str!("../golden/requests.jsonl").lines() {
        let request: Request = serde_json::from_str(line).unwrap();
        let needs = request.needs();
        // To log in changes nothing but the caller's own key.
        assert!(!needs.writes || needs.permission > Permission::View || line.contains("Login"), "{line}");
        assert_eq!(
            is_forbidden(&mut leader, Permission::View, request),
            needs.permission > Permission::View,
            "{line}"
        );
    }
    assert_eq!(leader.entries.len(), entries);
}

#[test]
fn only_an_administrator_reads_what_lets_its_holder_in() {
    let mut leader = Bench::new(CONTROLLER);
    let credentials = || [Request::Backup, Request::Admission(AdmissionRequest::Secret)];
    for request in
        credentials().into_iter().chain(credentials().map(|request| Request::Stale(request.into())))
    {
        assert!(is_forbidden(&mut leader, Permission::Operate, request));
    }
    for request in credentials() {
        assert!(!is_forbidden(&mut leader, Permission::Administer, request));
    }
}

#[test]
fn a_remote_caller_that_the_ledger_does_not_know_gets_nothing() {
    let mut leader = Bench::new(CONTROLLER);
    let machine = Identity::from_secret(&[77; 32]).id();
    let entries = leader.entries.len();
    for fence in [None, Some(Fence::new(1))] {
        for line in include_str!("../golden/requests.jsonl").lines() {
            let principal = Principal::remote(Remote { machine, fence });
            leader.handle(Input::Call {
                id: CallId(1),
                principal,
                request: serde_json::from_str(line).unwrap(),
            });
            let refusal = leader.replies.pop().and_then(Result::err).map(|error| error.code());
            assert!(
                matches!(refusal, Some(ErrorCode::Forbidden | ErrorCode::NotController)),
                "{line}: {refusal:?}"
            );
        }
    }
    assert_eq!(leader.entries.len(), entries);
}
