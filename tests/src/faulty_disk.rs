//! A state directory whose writes fail as a test says, by a library that its node and keepers preload.

#[path = "../faults/src/plan.rs"]
mod plan;

use std::ffi::OsString;
use std::fs::{self, File};
use std::os::unix::fs::FileExt;
use std::path::{Path, PathBuf};
use std::time::Duration;

pub use self::plan::Fault;
use self::plan::Word;

#[derive(Debug)]
pub struct FaultyDisk {
    dir: PathBuf,
    control: PathBuf,
    plan: File,
}

fn preload() -> (&'static str, OsString) {
    let library = std::env::current_exe().expect("it has a path").with_file_name("libmoorline_faults.so");
    assert!(library.exists(), "{} has not been built", library.display());
    ("LD_PRELOAD", library.into())
}

/// The variables under which each of a process's syncs takes this much longer.
pub(crate) fn slow_syncs(delay: std::time::Duration) -> [(&'static str, OsString); 2] {
    [preload(), (plan::SLOW_SYNCS, delay.as_millis().to_string().into())]
}

impl FaultyDisk {
    pub(crate) fn new(dir: &Path) -> Self {
        let control = dir.with_added_extension("faults");
        fs::create_dir(&control).expect("the fleet's directory is writable");
        let plan = File::options().read(true).write(true).create_new(true).open(control.join(plan::PLAN));
        let plan = plan.expect("the fleet's directory is writable");
        plan.set_len(plan::WORDS as u64 * 8).expect("the fleet's directory is writable");
        Self { dir: dir.into(), control, plan }
    }

    pub(crate) fn variables(&self) -> [(&'static str, OsString); 3] {
        [preload(), (plan::DISK, self.dir.clone().into()), (plan::CONTROL, self.control.clone().into())]
    }

    fn set(&self, word: Word, value: u64) {
        self.plan.write_all_at(&value.to_ne_bytes(), word as u64 * 8).expect("the plan is writable");
    }

    fn get(&self, word: Word) -> u64 {
        let mut bytes = [0; 8];
        self.plan.read_exact_at(&mut bytes, word as u64 * 8).expect("the plan is readable");
        u64::from_ne_bytes(bytes)
    }

    /// The fault begins once `after` more operations of its kind have passed.
    pub fn plan(&self, fault: Fault, after: u64, lasts: Duration) {
        self.heal();
        self.set(Word::Count, 0);
        self.set(Word::At, after);
        self.set(Word::Lasts, lasts.as_millis().try_into().unwrap_or(u64::MAX));
        self.set(Word::Fault, fault as u64);
    }

    /// The fault begins at the next operation, and lasts until it is healed.
    pub fn fail(&self, fault: Fault) {
        self.plan(fault, 0, Duration::MAX);
    }

    pub fn heal(&self) {
        self.set(Word::Fault, 0);
        self.set(Word::Began, 0);
    }

    pub fn has_struck(&self) -> bool {
        self.get(Word::Began) > 0
    }

    /// The operations that the planned fault could have begun at.
    pub fn operations(&self) -> u64 {
        self.get(Word::Count)
    }

    pub fn refuse_threads(&self, refuse: bool) {
        self.set(Word::NoThreads, refuse.into());
    }

    /// Puts every file back as its last good sync left it. If `torn`, every second write since then has landed too.
    pub(crate) fn lose_unsynced(&self, torn: bool) {
        let mut pending = vec![self.dir.clone()];
        while let Some(path) = pending.pop() {
            let meta = path.symlink_metadata().expect("nothing runs there");
            let shadow = self.control.join(plan::shadow_name(&meta));
            if meta.is_dir() {
                pending.extend(
                    fs::read_dir(&path).expect("it is readable").map(|entry| entry.expect("it is").path()),
                );
            } else if meta.is_file() && shadow.exists() {
                let cached = fs::read(&path).expect("it is");
                let mut durable = fs::read(&shadow).expect("it is");
                let dirty = fs::read(shadow.with_extension("dirty")).unwrap_or_default();
                for (offset, length) in plan::ranges(&dirty).step_by(2).filter(|_| torn) {
                    let range = offset as usize..(offset + length) as usize;
                    if range.end <= cached.len() {
                        durable.resize(durable.len().max(cached.len()), 0);
                        durable[range.clone()].copy_from_slice(&cached[range]);
                    }
                }
                fs::write(&path, durable).and_then(|()| fs::remove_file(&shadow)).expect("they are writable");
                let _ = fs::remove_file(shadow.with_extension("dirty"));
            }
        }
    }
}
