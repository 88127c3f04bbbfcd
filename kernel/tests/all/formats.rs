//! What lets a format grow.

use std::time::Duration;

use minicbor::{Decode, Encode};
use moorline_kernel::base::codec::{DecodeError, Kind};
use moorline_kernel::format::numbered;
use moorline_kernel::limits;

#[derive(Debug, PartialEq, Encode, Decode)]
struct Older {
    #[n(0)]
    name: String,
}

#[derive(Debug, PartialEq, Encode, Decode)]
struct Newer {
    #[n(0)]
    name: String,
    #[n(1)]
    colour: Option<u8>,
}

#[test]
fn a_new_field_changes_no_bytes_until_it_is_used_and_is_then_refused_by_an_older_reader() {
    let newer = |colour| numbered::encode(Kind::Row, &vec![Newer { name: "a".into(), colour }]);
    assert_eq!(newer(None), numbered::encode(Kind::Row, &vec![Older { name: "a".into() }]));
    assert_eq!(numbered::decode::<Vec<Older>>(Kind::Row, &newer(Some(0))), Err(DecodeError::Newer));
}

/// Controllers of two releases apply the same entries, so they must refuse the same ones. To change one of these,
/// give it a level, and keep the old value for a cluster below that.
#[test]
fn the_limits_that_the_ledger_enforces_are_those_of_release_1() {
    assert_eq!(limits::ALL_BLOB_BYTES, 64 << 30);
    assert_eq!(limits::ATTEMPTS, 3);
    assert_eq!(limits::AUDIT_CHECKPOINTS, 16);
    assert_eq!(limits::BLOBS, 250_000);
    assert_eq!(limits::BLOB_BYTES, 4 << 30);
    assert_eq!(limits::CALL_SESSIONS, 64);
    assert_eq!(limits::CONTROLLERS, 7);
    assert_eq!(limits::CUTOVERS, 16);
    assert_eq!(limits::CUTOVER_ITEMS, 4_096);
    assert_eq!(limits::DEFERRAL, Duration::from_secs(24 * 3600));
    assert_eq!(limits::DEFERRALS, 20);
    assert_eq!(limits::FEDERATIONS, 64);
    assert_eq!(limits::HISTORY_PER_REPLICA, 3);
    assert_eq!(limits::INVITATIONS, 10_000);
    assert_eq!(limits::JOB_BYTES, 512 << 20);
    assert_eq!(limits::JOB_KINDS, 20_000);
    assert_eq!(limits::MEMBERSHIPS, 256);
    assert_eq!(limits::NODES, 100_000);
    assert_eq!(limits::PEERS, 50_000);
    assert_eq!(limits::REVOCATIONS, 10_000);
    assert_eq!(limits::SECRETS, 50_000);
    assert_eq!(limits::SECRET_RECEIPTS, 64);
    assert_eq!(limits::VOLUMES, 50_000);
    assert_eq!(limits::WORKLOADS, 200_000);
}
