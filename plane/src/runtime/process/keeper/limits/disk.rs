//! The room that a run's directories take.

use std::collections::BTreeSet;
use std::ffi::OsString;
use std::fs;
use std::os::unix::fs::MetadataExt;
use std::path::PathBuf;
use std::time::{Duration, Instant};

use super::findings::{Breach, Shared};

const SOONEST: Duration = Duration::from_millis(100);
const LATEST: Duration = Duration::from_secs(10);
/// Bytes a second that no writer is taken to exceed. The next look comes before it could use up what is left.
const FASTEST: f64 = 2e9;
/// A disk is nearly full with less free than a twentieth of it, or than this if that is less.
const LOW: u64 = 1 << 30;

pub(super) fn watch(shared: &Shared) {
    let bounds = &shared.bounds;
    loop {
        let began = Instant::now();
        let verdict = match bounds.limits.disk {
            Some(limit) => {
                let used = usage(&bounds.scratch) + usage(&bounds.volumes);
                limit.checked_sub(used).ok_or(Breach::Disk(limit))
            }
            None => room_for(&bounds.scratch),
        };
        match verdict {
            Err(breach) => return shared.alert(|found| found.breach = Some(breach)),
            // A large tree is walked a tenth of the time at most.
            Ok(left) => std::thread::sleep(
                Duration::from_secs_f64(left as f64 / FASTEST)
                    .clamp(SOONEST, LATEST)
                    .max(began.elapsed() * 10),
            ),
        }
    }
}

/// What is left before the disk is nearly full. From then on, a run that holds a tenth of the disk is taken for the cause.
fn room_for(scratch: &[OsString]) -> Result<u64, Breach> {
    let disk = scratch.first().and_then(|dir| rustix::fs::statvfs(dir).ok());
    let Some(disk) = disk.filter(|disk| disk.f_blocks > 0) else { return Ok(u64::MAX) };
    let size = disk.f_blocks.saturating_mul(disk.f_frsize);
    let free = disk.f_bavail.saturating_mul(disk.f_frsize);
    match free.checked_sub(LOW.min(size / 20)) {
        Some(left) => Ok(left),
        None => Some(usage(scratch))
            .filter(|held| *held > size / 10)
            .map_or(Ok(0), |held| Err(Breach::FullDisk(held))),
    }
}

/// Blocks, not lengths, and each file once. It follows no link, and keeps to each root's file system.
fn usage(roots: &[OsString]) -> u64 {
    let mut linked = BTreeSet::new();
    let mut bytes = 0;
    for root in roots {
        let Ok(device) = fs::metadata(root).map(|meta| meta.dev()) else { continue };
        let mut dirs = vec![PathBuf::from(root)];
        while let Some(dir) = dirs.pop() {
            for entry in fs::read_dir(dir).into_iter().flatten().flatten() {
                let Some(meta) = entry.metadata().ok().filter(|meta| meta.dev() == device) else { continue };
                if meta.is_dir() {
                    dirs.push(entry.path());
                }
                if meta.is_dir() || meta.nlink() == 1 || linked.insert((device, meta.ino())) {
                    bytes += meta.blocks() * 512;
                }
            }
        }
    }
    bytes
}
