//! What the real machine says about itself: its clock, its facts and its vitals.

use std::io;
use std::path::Path;
use std::sync::Arc;
use std::sync::atomic::{AtomicBool, AtomicU64, Ordering};
use std::time::SystemTime;

use moorline_kernel::base::{Instant, Name, Now};
use moorline_kernel::model::{Facts, Resources, Vitals};

use sysinfo::System;

use super::os;

/// Fills in a fresh reading of the machine.
pub type Sampler = Box<dyn FnMut(&mut Vitals) + Send>;

pub(crate) fn monotonic() -> Instant {
    Instant::from_micros(os::monotonic().as_micros() as u64)
}

/// The clocks of this machine, as the kernel takes them.
pub fn now() -> Now {
    let wall = SystemTime::UNIX_EPOCH.elapsed().unwrap_or_default();
    Now { mono: monotonic(), wall_ms: wall.as_millis() as u64 }
}

/// Differs after each boot. Linux's id also differs between clones that boot in the same second.
pub(crate) fn boot() -> String {
    std::fs::read_to_string("/proc/sys/kernel/random/boot_id")
        .unwrap_or_else(|_| format!("{:?}", System::boot_time()))
}

/// The tightest cap on the memory of this process's cgroup, or of one above it. `groups` is `/proc/self/cgroup`.
///
/// A group need not have a file of its own, and a container may see its own group at the root, under any path.
fn memory_cap(root: &Path, groups: &str) -> Option<u64> {
    let caps = groups.lines().filter_map(|line| {
        let (controllers, group) = line.split_once(':')?.1.split_once(':')?;
        let (tree, file) = match controllers {
            "" => (root.to_owned(), "memory.max"),
            _ if controllers.split(',').any(|name| name == "memory") => {
                (root.join("memory"), "memory.limit_in_bytes")
            }
            _ => return None,
        };
        let cap =
            |group: &Path| std::fs::read_to_string(tree.join(group).join(file)).ok()?.trim().parse().ok();
        Path::new(group.trim_start_matches('/')).ancestors().filter_map(cap).min()
    });
    caps.min()
}

/// Inside a container or a service with limits, the capacity is what those allow.
pub(crate) fn facts() -> Facts {
    let memory = System::new().map_or(0, |mut system| {
        system.refresh_memory();
        let groups = std::fs::read_to_string("/proc/self/cgroup").unwrap_or_default();
        memory_cap(Path::new("/sys/fs/cgroup"), &groups).unwrap_or(u64::MAX).min(system.total_memory())
    });
    let cores = std::thread::available_parallelism().map_or(1, usize::from);
    let name = Name::lossy(&os::host_name());
    Facts {
        capacity: Resources { cpu_millis: cores as u64 * 1000, memory, custom: Default::default() },

        probed: Facts::BUILT_IN.into_iter().filter(|key| *key != "name").map(String::from).collect(),
        ..Facts::new(name, Name::lossy(std::env::consts::OS), Name::lossy(std::env::consts::ARCH))
    }
}

/// Bytes of this process that are in memory, where the system tells.
fn resident() -> Option<u64> {
    let status = std::fs::read_to_string("/proc/self/status").ok()?;
    let kib: u64 = status
        .lines()
        .find_map(|line| line.strip_prefix("VmRSS:")?.trim().strip_suffix(" kB"))?
        .parse()
        .ok()?;
    Some(kib << 10)
}

/// Memory is short once the machine has less than a twentieth left, or this process has nine tenths of `capacity`.
pub(crate) fn sampler(disk_free: Arc<AtomicU64>, capacity: u64, memory_is_short: Arc<AtomicBool>) -> Sampler {
    let mut system = System::new();
    Box::new(move |vitals| {
        let Ok(system) = &mut system else { return };
        system.refresh_memory();
        system.refresh_cpu_usage();
        vitals.cpu_percent = system.global_cpu_usage().clamp(0.0, 100.0);
        vitals.memory_used = system.used_memory();
        let is_capped =
            || capacity < system.total_memory() && resident().is_some_and(|bytes| bytes > capacity / 10 * 9);
        memory_is_short
            .store(system.available_memory() < system.total_memory() / 20 || is_capped(), Ordering::Relaxed);
        vitals.disk_free = disk_free.load(Ordering::Relaxed);
    })
}

/// The socket is never accepted on; it only makes the system choose.
pub(crate) fn pick_port(previous: Option<u16>) -> io::Result<u16> {
    crate::sys::loopback::bind(previous.unwrap_or(0))
        .or_else(|_| crate::sys::loopback::bind(0))
        .map(|bound| bound.port)
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn the_tightest_cgroup_on_the_way_up_caps_memory() {
        let root = tempfile::tempdir().unwrap();
        for (file, cap) in [
            ("slice/memory.max", "1000\n"),
            ("slice/unit/memory.max", "max\n"),
            ("slice/small/memory.max", "500\n"),
            ("memory/memory.limit_in_bytes", "700\n"),
        ] {
            let path = root.path().join(file);
            std::fs::create_dir_all(path.parent().unwrap()).and_then(|()| std::fs::write(path, cap)).unwrap();
        }
        let cap = |groups| memory_cap(root.path(), groups);
        assert_eq!(cap("0::/slice/unit/leaf\n"), Some(1000));
        assert_eq!(cap("0::/slice/small\n"), Some(500));
        assert_eq!(cap("5:cpu:/slice\n4:memory:/docker/abc\n0::/\n"), Some(700));
        assert_eq!(cap("0::/\n"), None);
    }
}
