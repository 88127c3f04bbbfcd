//! What the real machine says about itself: its clock, its facts and its vitals.

use std::io;
use std::net::{Ipv4Addr, TcpListener};
use std::path::PathBuf;
use std::time::SystemTime;

use moorline_kernel::base::{Instant, Name, Now};
use moorline_kernel::model::{Facts, Resources};
use rustix::time::ClockId;
use sysinfo::System;

use crate::ports::Sampler;

/// A lease must run out while the machine sleeps. The reading is the same in every process of one
/// boot, so a keeper can be handed a deadline as it is.
pub(crate) fn monotonic() -> Instant {
    #[cfg(target_os = "linux")]
    let time = rustix::time::clock_gettime(ClockId::Boottime);
    #[cfg(not(target_os = "linux"))]
    let time = rustix::time::clock_gettime(ClockId::Monotonic);
    Instant::from_micros(time.tv_sec as u64 * 1_000_000 + time.tv_nsec as u64 / 1000)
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

/// Inside a container, the capacity is the container's.
pub(crate) fn facts(hosting: bool) -> Facts {
    let memory = System::new().map_or(0, |mut system| {
        system.refresh_memory();
        system.cgroup_limits().map_or(u64::MAX, |limits| limits.total_memory).min(system.total_memory())
    });
    let cores = std::thread::available_parallelism().map_or(1, usize::from);
    let name = Name::lossy(&System::host_name().unwrap_or_default());
    Facts {
        capacity: Resources { cpu_millis: cores as u64 * 1000, memory, custom: Default::default() },
        gpus: if hosting { crate::nvidia::devices() } else { Vec::new() },
        probed: Facts::BUILT_IN.into_iter().filter(|key| *key != "name").map(String::from).collect(),
        ..Facts::new(name, Name::lossy(std::env::consts::OS), Name::lossy(std::env::consts::ARCH))
    }
}

pub(crate) fn sampler(state: PathBuf) -> Sampler {
    let mut system = System::new();
    Box::new(move |vitals| {
        let Ok(system) = &mut system else { return };
        system.refresh_memory();
        system.refresh_cpu_usage();
        vitals.cpu_percent = system.global_cpu_usage().clamp(0.0, 100.0);
        vitals.memory_used = system.used_memory();
        vitals.disk_free =
            rustix::fs::statvfs(&state).map_or(0, |disk| disk.f_bavail.saturating_mul(disk.f_frsize));
    })
}

/// The socket is never accepted on; it only makes the system choose.
pub(crate) fn pick_port(previous: Option<u16>) -> io::Result<u16> {
    let bind = |port| TcpListener::bind((Ipv4Addr::LOCALHOST, port));
    Ok(bind(previous.unwrap_or(0)).or_else(|_| bind(0))?.local_addr()?.port())
}
