//! Mounts in a namespace of the test's own.

use std::path::{Path, PathBuf};
use std::process::Command;

use rustix::thread::UnshareFlags;

use crate::Outcome;

/// Only the calling thread sees them, with the threads and processes that it starts from now on. It needs root.
#[derive(Debug)]
pub struct Mounts(Vec<PathBuf>);

impl Mounts {
    pub fn private() -> Self {
        // SAFETY: only unsharing the table of descriptors is unsafe.
        unsafe { rustix::thread::unshare_unsafe(UnshareFlags::NEWNS) }.expect("this needs root");
        Outcome::of(Command::new("mount").args(["--make-rprivate", "/"])).text();
        Self(Vec::new())
    }

    /// Puts this file in the place of another.
    pub fn cover(&mut self, original: &Path, with: &Path) {
        Outcome::of(Command::new("mount").arg("--bind").args([with, original])).text();
        self.0.push(original.into());
    }

    /// Makes the directory, as a file system of this size, such as `16m`.
    pub fn small_disk(&mut self, dir: &Path, size: &str) {
        std::fs::create_dir_all(dir).expect("its parent is writable");
        Outcome::of(
            Command::new("mount")
                .args(["-t", "tmpfs", "-o", &format!("size={size},mode=700"), "tmpfs"])
                .arg(dir),
        )
        .text();
        self.0.push(dir.into());
    }
}

impl Drop for Mounts {
    fn drop(&mut self) {
        for dir in self.0.iter().rev() {
            let _ = Command::new("umount").arg("--lazy").arg(dir).output();
        }
    }
}
