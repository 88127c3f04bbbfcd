//! Limits by cgroup v2, in a tree that the node has been given.
//!
//! The owner gives one by starting the node in a group called `node`. Each run then gets a group beside that. The node
//! never moves a process that it did not start.

use std::fs;
use std::io;
use std::path::{Path, PathBuf};

use crate::runtime::process::keeper::launch_spec::Bounds;

const ROOT: &str = "/sys/fs/cgroup";
const LEAF: &str = "node";
const PERIOD_MICROS: u64 = 100_000;

/// The group under which runs get theirs, once its controllers have been turned on.
pub(crate) fn delegated() -> Option<PathBuf> {
    let groups = fs::read_to_string("/proc/self/cgroup").ok()?;
    let own = Path::new(ROOT).join(groups.lines().find_map(|line| line.strip_prefix("0::/"))?);
    let parent = own.parent().filter(|_| own.ends_with(LEAF))?;
    write(parent, "cgroup.subtree_control", "+cpu +memory +pids").ok().map(|()| parent.to_owned())
}

/// Makes the group afresh, so that its counters are this run's, and moves this process into it.
pub(crate) fn enter(group: &Path, bounds: &Bounds) -> io::Result<()> {
    remove(group);
    fs::create_dir_all(group)?;
    if let Some(bytes) = bounds.memory {
        write(group, "memory.max", bytes)?;
        write(group, "memory.oom.group", 1)?;
        // A kernel without swap has no such file.
        let _ = write(group, "memory.swap.max", 0);
    }
    if let Some(millis) = bounds.limits.cpu_millis {
        write(group, "cpu.max", format!("{} {PERIOD_MICROS}", millis.saturating_mul(PERIOD_MICROS / 1000)))?;
    }
    if let Some(count) = bounds.pids() {
        // Two of Moorline's own are in the group for a moment. The kernel takes no more than it has ids.
        write(group, "pids.max", count.saturating_add(2).min(1 << 22))?;
    }
    write(group, "cgroup.procs", 0)
}

pub(crate) fn remove(group: &Path) {
    let _ = fs::remove_dir(group);
}

pub(crate) fn ran_out_of_memory(group: &Path) -> bool {
    has_happened(group, "memory.events", "oom ")
}

pub(crate) fn refused_a_fork(group: &Path) -> bool {
    has_happened(group, "pids.events", "max ")
}

fn has_happened(group: &Path, file: &str, event: &str) -> bool {
    let events = fs::read_to_string(group.join(file)).unwrap_or_default();
    events.lines().any(|line| line.strip_prefix(event).is_some_and(|count| count != "0"))
}

/// It creates nothing, so a tree that is no cgroup takes no write.
fn write(group: &Path, file: &str, value: impl ToString) -> io::Result<()> {
    let mut opened = fs::File::options().write(true).open(group.join(file))?;
    io::Write::write_all(&mut opened, value.to_string().as_bytes())
}
