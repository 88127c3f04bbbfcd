//! Controllers of different releases, and a command and its node, exchange calls and events as JSON. The files under
//! `tests/golden` have every kind of each, as a release wrote it. A released line never changes; a new kind adds one.

use std::collections::BTreeSet;

use moorline_kernel::api::*;
use moorline_kernel::base::Error;
use serde::Serialize;
use serde::de::DeserializeOwned;
use serde_json::{Value, json};

/// A later release may add fields, and nothing else.
fn keeps(now: &Value, then: &Value) -> bool {
    match (now, then) {
        (Value::Object(now), Value::Object(then)) => {
            then.iter().all(|(key, then)| now.get(key).is_some_and(|now| keeps(now, then)))
        }
        (Value::Array(now), Value::Array(then)) => {
            now.len() == then.len() && now.iter().zip(then).all(|(now, then)| keeps(now, then))
        }
        _ => now == then,
    }
}

/// Checks that each line is read, and written again with nothing lost.
fn check<T: Serialize + DeserializeOwned>(file: &str) -> Vec<Value> {
    let check_line = |line: &str| {
        let value: T = serde_json::from_str(line).unwrap_or_else(|error| panic!("{line}: {error}"));
        let now: Value = serde_json::from_str(&serde_json::to_string(&value).unwrap()).unwrap();
        let then = serde_json::from_str(line).unwrap();
        assert!(keeps(&now, &then), "{line} became {now}");
        then
    };
    file.lines().map(check_line).collect()
}

/// Serde names an enum's variants when it refuses `unknown`, which must have the tag `?`.
fn variants<T: DeserializeOwned>(unknown: Value) -> BTreeSet<String> {
    let refusal = serde_json::from_value::<T>(unknown).err().unwrap().to_string();
    refusal.split('`').skip(3).step_by(2).map(Into::into).collect()
}

/// Checks that every variant of `T` is at `pointer` in some line.
#[track_caller]
fn covers<T: DeserializeOwned>(lines: &[Value], pointer: &str) {
    let tag =
        |value: &Value| value.as_str().map(Into::into).or_else(|| value.as_object()?.keys().next().cloned());
    let seen: BTreeSet<_> = lines.iter().filter_map(|line| tag(line.pointer(pointer)?)).collect();
    assert_eq!(seen, variants::<T>(json!("?")));
}

#[test]
fn every_request_keeps_its_form() {
    let lines = check::<Request>(include_str!("../golden/requests.jsonl"));
    covers::<Request>(&lines, "");
    covers::<AdmissionRequest>(&lines, "/Admission");
    covers::<SecretRequest>(&lines, "/Secret");
    covers::<VolumeRequest>(&lines, "/Volume");
    covers::<SnapshotRequest>(&lines, "/Snapshot");
    covers::<CutoverRequest>(&lines, "/Cutover");
    covers::<JobRequest>(&lines, "/Job");
    covers::<moorline_kernel::api::ScheduleRequest>(&lines, "/Schedule");
    covers::<BlobRequest>(&lines, "/Blob");
    covers::<PackageRequest>(&lines, "/Package");
    covers::<ImageRequest>(&lines, "/Image");
    covers::<moorline_kernel::api::OperatorRequest>(&lines, "/Operator");
    covers::<moorline_kernel::api::StateRequest>(&lines, "/State");
    covers::<Departure>(&lines, "/Shutdown");
}

#[test]
fn every_reply_keeps_its_form() {
    covers::<Reply>(&check::<Result<Reply, Error>>(include_str!("../golden/replies.jsonl")), "/Ok");
}

#[test]
fn every_event_keeps_its_form() {
    let lines = check::<Event>(include_str!("../golden/events.jsonl"));
    let seen: BTreeSet<_> = lines.iter().map(|line| line["event"].as_str().unwrap().to_owned()).collect();
    assert_eq!(seen, variants::<Event>(json!({"event": "?"})));
}
