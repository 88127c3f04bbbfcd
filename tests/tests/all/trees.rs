//! Making and comparing the files of a volume.

use std::collections::BTreeMap;
use std::ffi::{OsStr, OsString};
use std::fs::{self, File, Permissions};
use std::io::Read;
use std::os::unix::ffi::OsStrExt;
use std::os::unix::fs::{FileExt, MetadataExt, PermissionsExt, symlink};
use std::path::{Path, PathBuf};
use std::process::Command;
use std::time::{Duration, UNIX_EPOCH};

use moorline_tests::{Member, Outcome, until_eq};
use serde_json::{Value, json};

/// All that a copy of one file has to keep.
#[derive(Debug, PartialEq)]
pub struct Kept {
    mode: u32,
    modified: (i64, i64),
    names: u64,
    attributes: BTreeMap<OsString, Option<Vec<u8>>>,
    has_holes: bool,
    /// Or a link's target.
    pub content: Vec<u8>,
}

pub fn tree(root: &Path) -> BTreeMap<PathBuf, Kept> {
    let mut found = BTreeMap::new();
    let mut pending = vec![root.to_owned()];
    while let Some(path) = pending.pop() {
        let meta = fs::symlink_metadata(&path).unwrap();
        let mut content = Vec::new();
        if meta.is_dir() {
            pending.extend(fs::read_dir(&path).unwrap().map(|entry| entry.unwrap().path()));
        } else if meta.is_symlink() {
            content = fs::read_link(&path).unwrap().as_os_str().as_bytes().into();
        } else if meta.is_file() {
            content = fs::read(&path).unwrap();
        }
        let kept = Kept {
            mode: meta.mode(),
            modified: (meta.mtime(), meta.mtime_nsec()),
            names: if meta.is_dir() { 0 } else { meta.nlink() },
            attributes: xattr::list(&path)
                .unwrap()
                .map(|name| (name.clone(), xattr::get(&path, name).unwrap()))
                .collect(),
            has_holes: meta.blocks() * 512 + (1 << 20) < meta.len(),
            content,
        };
        found.insert(path.strip_prefix(root).unwrap().into(), kept);
    }
    found
}

/// Names the first file that differs, since a whole tree is too long to print.
#[track_caller]
pub fn assert_tree(root: &Path, wanted: &BTreeMap<PathBuf, Kept>) {
    let found = tree(root);
    if let Some(path) = wanted.keys().chain(found.keys()).find(|path| found.get(*path) != wanted.get(*path)) {
        panic!(
            "{path:?} is {:.400}\nand not {:.400}",
            format!("{:?}", found.get(path)),
            format!("{:?}", wanted.get(path))
        );
    }
}

/// In the form that Linux stores: the owner, the user 12345, the group, the mask and others.
fn acl() -> Vec<u8> {
    let mut bytes = 2u32.to_le_bytes().to_vec();
    for (tag, permissions, id) in
        [(1u16, 7u16, u32::MAX), (2, 5, 12345), (4, 5, u32::MAX), (16, 5, u32::MAX), (32, 0, u32::MAX)]
    {
        bytes.extend([&tag.to_le_bytes()[..], &permissions.to_le_bytes(), &id.to_le_bytes()].concat());
    }
    bytes
}

/// Small files, and one of everything that is awkward.
pub fn fill(root: &Path, files: usize, outside: &Path) {
    for number in 0..files {
        fs::create_dir_all(root.join(format!("d{}", number % 100))).unwrap();
        fs::write(root.join(format!("d{}/f{number}", number % 100)), number.to_string().repeat(number % 50))
            .unwrap();
    }
    fs::create_dir_all(root.join("empty/inner")).unwrap();
    fs::write(root.join(OsStr::from_bytes(b"\xff \n-odd")), "odd").unwrap();
    fs::write(root.join("long".repeat(60)), "long").unwrap();
    fs::write(root.join("large"), Vec::from_iter((0..3_000_000u32).map(|n| (n % 251) as u8))).unwrap();
    let sparse = File::create(root.join("sparse")).unwrap();
    sparse.write_all_at(b"in the middle", 3 << 20).and_then(|()| sparse.set_len(8 << 20)).unwrap();
    fs::hard_link(root.join("d1/f1"), root.join("hard")).unwrap();
    for (name, target) in
        [("near", Path::new("d1/f1")), ("dangling", Path::new("../nothing")), ("far", outside)]
    {
        symlink(target, root.join(name)).unwrap();
    }
    Outcome::of(Command::new("mkfifo").arg(root.join("queue"))).text();
    for (path, name, value) in [
        ("d2/f2", "user.checksum", b"a\0\n=\xff".to_vec()),
        ("d5", "user.empty", Vec::new()),
        ("d5", "user.a=b%3D%25", vec![1]),
        ("d5/f5", "system.posix_acl_access", acl()),
        ("d6", "system.posix_acl_default", acl()),
    ] {
        xattr::set(root.join(path), name, &value).unwrap();
    }
    File::open(root.join("d2/f2")).unwrap().set_modified(UNIX_EPOCH + Duration::new(1_000_000, 123)).unwrap();
    File::open(root.join("d7/f7")).unwrap().set_modified(UNIX_EPOCH - Duration::from_millis(1500)).unwrap();
    for (name, mode) in [("d2/f2", 0o400), ("d3/f3", 0o6751), ("d3", 0o3775), ("empty", 0o500)] {
        fs::set_permissions(root.join(name), Permissions::from_mode(mode)).unwrap();
    }
}

/// Bytes that have nothing in common with any others.
pub fn random(bytes: u64) -> Vec<u8> {
    let mut all = Vec::new();
    File::open("/dev/urandom").unwrap().take(bytes).read_to_end(&mut all).unwrap();
    all
}

/// Where the volume `data` is, or would be, on the host.
pub fn dir_of(controller: &Member, host: &Member) -> PathBuf {
    host.dir.join(controller.json("volume show data")["path"].as_str().unwrap())
}

pub fn on_disk(host: &Member) -> Vec<PathBuf> {
    fs::read_dir(host.dir.join("volumes")).into_iter().flatten().map(|entry| entry.unwrap().path()).collect()
}

/// Waits until `data` is ready on the host, and nowhere else.
pub fn arrived(controller: &Member, host: &Member) {
    until_eq(json!(["ready", host.id, []]), || {
        let info: Value =
            serde_json::from_str(&controller.run("volume show data").stdout).unwrap_or_default();
        json!([info["state"], info["node"], info["leftovers"]])
    });
}
