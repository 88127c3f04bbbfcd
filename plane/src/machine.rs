//! What the real machine says about itself: its clock, its facts and its vitals.

use std::io;
use std::net::{Ipv4Addr, TcpListener};
use std::path::PathBuf;
use std::time::SystemTime;

use moorline_kernel::base::{Instant, Name, Now};
use moorline_kernel::model::{Facts, Resources};

use sysinfo::System;

use crate::os;
use crate::ports::Sampler;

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
        vitals.disk_free = os::disk_free(&state);
    })
}

/// The socket is never accepted on; it only makes the system choose.
pub(crate) fn pick_port(previous: Option<u16>) -> io::Result<u16> {
    let bind = |port| TcpListener::bind((Ipv4Addr::LOCALHOST, port));
    Ok(bind(previous.unwrap_or(0)).or_else(|_| bind(0))?.local_addr()?.port())
}
