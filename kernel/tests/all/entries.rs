//! The size of a log entry.

use moorline_kernel::api::{Principal, Request};
use moorline_kernel::base::{ErrorCode, Name};
use moorline_kernel::limits;
use moorline_kernel::model::{RuntimeKind, Spec};
use moorline_kernel::port::{CallId, Input};

use crate::bench::{Bench, CONTROLLER};

/// Of about a tenth of a mebibyte each.
fn apply(names: std::ops::Range<u64>) -> Input {
    let spec = |number| {
        let mut spec = Spec::new(Name::lossy(&format!("w{number}")), RuntimeKind::Process);
        std::sync::Arc::make_mut(&mut spec.template).args = vec!["x".repeat(100 << 10)];
        spec
    };
    let (id, specs) = (CallId(names.start), names.map(spec).collect());
    Input::Call {
        id,
        principal: Principal::administrator("test"),
        request: Box::new(Request::Apply { specs, force: false, dry_run: false, terms: None }),
    }
}

#[test]
fn calls_that_wait_together_are_spread_over_entries_by_their_bytes() {
    let mut leader = Bench::new(CONTROLLER);
    for call in 0..12 {
        leader.kernel.handle(leader.now, apply(call * 10..call * 10 + 10));
    }
    leader.wait(0);
    assert!(leader.replies.len() == 12 && leader.replies.iter().all(Result::is_ok));
    let largest = *leader.entries.iter().max().unwrap();
    assert!((limits::ENTRY_BYTES / 2..limits::ENTRY_BYTES + 4096).contains(&largest), "{largest}");
}

#[test]
fn one_call_that_is_too_large_for_any_entry_is_refused() {
    let mut leader = Bench::new(CONTROLLER);
    leader.handle(apply(0..700));
    assert_eq!(leader.replies[0].as_ref().unwrap_err().code(), ErrorCode::Limit);
}
