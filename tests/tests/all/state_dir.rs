//! The state directory: private, locked, and never mistaken for a new one.

use std::collections::BTreeMap;
use std::fs::{self, Permissions};
use std::os::unix::fs::PermissionsExt;
use std::path::Path;

use moorline_tests::{Fleet, Member, column};
use redb::{Database, ReadableTable, TableDefinition};

use crate::support::*;

const UP: &str = "up --listen 127.0.0.1:0";

fn mode(path: &Path) -> u32 {
    fs::metadata(path).unwrap().permissions().mode() & 0o777
}

fn files(dir: &Path) -> BTreeMap<String, Vec<u8>> {
    let entries = fs::read_dir(dir).unwrap().flatten();
    entries.filter_map(|e| Some((e.file_name().into_string().ok()?, fs::read(e.path()).ok()?))).collect()
}

/// A stopped controller with the workload `needle`, scaled to nothing.
fn used(fleet: &Fleet) -> Member {
    let mut node = fleet.up("solo", "--no-host");
    deploy(fleet, &node, "needle", IDLE, "replicas = 0");
    node.json("stop needle");
    node.json("start needle");
    node.terminate();
    node
}

/// The error of a start that must fail. A node that starts instead is ended, and fails the test.
#[track_caller]
fn refusal(node: &Member, args: &str, code: &str, case: &str) -> String {
    let mut start = node.stream(args);
    let answer = start.next().unwrap_or_default();
    assert_eq!(answer["error"]["code"], code, "{case}: {answer}");
    assert_eq!(start.status(), Some(1));
    answer["error"]["message"].as_str().unwrap().to_owned()
}

#[test]
fn the_directory_and_its_files_are_the_owners_alone() {
    let fleet = fleet();
    let mut node = fleet.up("solo", "");
    assert_eq!(mode(&node.dir), 0o700);
    for name in ["key", "store.redb", "log.redb", "admin.sock"] {
        assert_eq!(mode(&node.dir.join(name)), 0o600, "{name}");
    }
    node.terminate();
    fs::set_permissions(node.dir.join("key"), Permissions::from_mode(0o644)).unwrap();
    node.restart();
    assert_eq!(mode(&node.dir.join("key")), 0o600);
}

#[test]
fn a_directory_has_one_node_and_one_role() {
    let fleet = fleet();
    let mut node = fleet.up("solo", "");
    assert_has(refusal(&node, UP, "locked", "running"), &[node.dir.to_str().unwrap()]);
    assert_eq!(node.sees(&node)["health"], "healthy");
    node.kill();
    assert_has(refusal(&node, "host --listen 127.0.0.1:0", "conflict", "role"), &["controller"]);
    node.run("id --reset").error(1, "conflict");
    node.restart();
}

#[test]
fn a_path_too_long_for_a_socket_address_works() {
    let fleet = fleet();
    let mut node = fleet.member("deep");
    node.dir = fleet.path(&"d".repeat(150));
    fs::rename(fleet.path("deep"), &node.dir).unwrap();
    node.start(UP);
    deploy(&fleet, &node, "web", IDLE, "");
    let [start] = started(&fleet, "web");
    node.kill();
    node.restart();
    node.json("stop web --wait");
    assert!(!start.process.is_running());
}

#[test]
fn a_damaged_file_is_named_and_never_replaced() {
    type Damage = fn(&[u8]) -> Option<Vec<u8>>;
    let damages: [(&str, Damage); 4] = [
        ("missing", |_| None),
        ("empty", |_| Some(Vec::new())),
        ("cut", |bytes| Some(bytes[..bytes.len() / 3].to_vec())),
        ("scrambled", |bytes| Some(bytes.iter().map(|byte| byte ^ 0x5a).collect())),
    ];
    let fleet = fleet();
    let mut node = used(&fleet);
    let whole = files(&node.dir);
    for name in ["key", "format", "store.redb", "log.redb"] {
        for (how, damage) in damages {
            let (path, damaged) = (node.dir.join(name), damage(&whole[name]));
            damaged.as_ref().map_or_else(|| fs::remove_file(&path), |bytes| fs::write(&path, bytes)).unwrap();
            assert_has(refusal(&node, UP, "damaged", &format!("{how} {name}")), &[path.to_str().unwrap()]);
            assert!(fs::read(&path).ok() == damaged, "{how} {name} was rewritten");
            whole.iter().for_each(|(name, bytes)| fs::write(node.dir.join(name), bytes).unwrap());
        }
    }
    node.restart();
    assert_eq!(column(&node.json("workloads"), "name"), ["needle"]);
}

#[test]
fn one_changed_byte_in_a_record_is_found() {
    let fleet = fleet();
    let node = used(&fleet);
    let whole = files(&node.dir);
    for name in ["store.redb", "log.redb"] {
        let mut bytes = whole[name].clone();
        let found: Vec<_> = (0..bytes.len()).filter(|at| bytes[*at..].starts_with(b"needle")).collect();
        assert!(!found.is_empty());
        found.into_iter().for_each(|at| bytes[at] = b'm');
        fs::write(node.dir.join(name), bytes).unwrap();
        assert_has(refusal(&node, UP, "damaged", name), &[name]);
        whole.iter().for_each(|(name, bytes)| fs::write(node.dir.join(name), bytes).unwrap());
    }
}

#[test]
fn a_key_with_one_wrong_digit_is_not_taken_for_a_new_node() {
    let fleet = fleet();
    let (mut controller, [mut host]) = fleet.cluster([""]);
    for (node, start) in [(&mut host, "host --listen 127.0.0.1:0"), (&mut controller, UP)] {
        node.terminate();
        let path = node.dir.join("key");
        let mut key = fs::read(&path).unwrap();
        key[5] = if key[5] == b'0' { b'1' } else { b'0' };
        fs::write(&path, key).unwrap();
        assert_has(refusal(node, start, "damaged", start), &[path.to_str().unwrap()]);
    }
}

#[test]
fn a_newer_format_is_refused_and_left_untouched() {
    let fleet = fleet();
    let node = used(&fleet);
    fs::write(node.dir.join("format"), "moorline 4 controller\n").unwrap();
    fs::write(node.dir.join("key"), "a key of a kind that is yet to come\n").unwrap();
    let before = files(&node.dir);
    for command in [UP, "host --listen 127.0.0.1:0", "id", "id --reset"] {
        assert_has(refusal(&node, command, "incompatible", command), &["format 4", "newer"]);
    }
    assert!(files(&node.dir) == before);
}

/// Rewrites or removes the audit record of the `stop`, as someone with the store and redb could.
fn tamper(node: &Member, remove: bool) {
    let database = Database::open(node.dir.join("store.redb")).unwrap();
    let transaction = database.begin_write().unwrap();
    let mut table = transaction.open_table(TableDefinition::<&[u8], &[u8]>::new("rows")).unwrap();
    let find = |(key, value): (redb::AccessGuard<&[u8]>, redb::AccessGuard<&[u8]>)| {
        let at = value.value().windows(12).position(|text| text == b"\x64stop\x66needle")?;
        Some((key.value().to_vec(), value.value().to_vec(), at))
    };
    let (key, mut value, at) = table.iter().unwrap().map(Result::unwrap).find_map(find).unwrap();
    value[at + 2] = b'h';
    drop(if remove { table.remove(&key[..]) } else { table.insert(&key[..], &value[..]) }.unwrap());
    drop(table);
    transaction.commit().unwrap();
}

#[test]
fn audit_verify_finds_a_record_that_was_edited_or_deleted_in_the_store() {
    for (remove, finding) in [(false, "has been edited"), (true, "is missing")] {
        let fleet = fleet();
        let mut node = used(&fleet);
        node.restart();
        let seq =
            column(&node.json("audit"), "action").iter().position(|action| action == "stop").unwrap() + 1;
        node.terminate();
        tamper(&node, remove);
        node.restart();
        assert_eq!(
            node.run("audit verify").error(1, "audit-broken"),
            format!("audit record {seq} {finding}")
        );
    }
}

#[test]
fn a_directory_with_someone_elses_logs_is_refused_and_left_whole() {
    let fleet = fleet();
    fs::create_dir_all(fleet.path("project/logs")).unwrap();
    let log = fleet.write("project/logs/app.log", "mine");
    for command in ["id --reset", UP] {
        assert_has(fleet.run(&format!("{command} --json --dir project")).error(1, "conflict"), &["`logs`"]);
    }
    assert_eq!(fs::read(log).unwrap(), b"mine");
}
