//! Finds and ends what an instance has running, without its keeper's help.
//!
//! A process can overwrite its environment, as nginx does, leave its session, and close its descriptors. It keeps its
//! resource limits, and Linux has enforced none on file locks since 2.4. So each keeper is given a number there that
//! stands for its instance, and all its descendants inherit it. No process id is stored, so a reused one cannot be
//! mistaken for a stray.

use std::ffi::OsStr;
use std::fs;
use std::io;
use std::os::unix::ffi::OsStrExt;
use std::path::Path;

use moorline_kernel::base::NodeId;
use rustix::io::Errno;
use rustix::process::{Pid, Signal, kill_process};

use super::keeper::tree;

/// Names an instance's directory in its environment. It finds the processes that could not be given the number.
pub(super) const VARIABLE: &str = "MOORLINE_INSTANCE";

pub(super) struct Mark {
    number: u64,
    variables: [Vec<u8>; 2],
}

impl Mark {
    /// Nodes in different containers may have the same directory.
    pub fn new(node: NodeId, instance: &Path) -> Self {
        let variable = |name: &str, value: &OsStr| [name.as_bytes(), b"=", value.as_bytes()].concat();
        let variables =
            [variable(VARIABLE, instance.as_os_str()), variable("MOORLINE_NODE", node.to_string().as_ref())];
        let hash = blake3::hash(&variables.concat());
        let number =
            u64::from_le_bytes(*hash.as_bytes().first_chunk().expect("a hash is longer")) >> 2 | 1 << 62;
        Self { number, variables }
    }

    /// Marks a keeper. Call it before the keeper starts its command, which then inherits the mark.
    pub fn put_on(&self, keeper: Pid) {
        #[cfg(target_os = "linux")]
        crate::sys::os::set_soft_limit(keeper, rustix::process::Resource::Locks, self.number);
        #[cfg(not(target_os = "linux"))]
        let _ = keeper;
    }

    fn is_on(&self, pid: Pid) -> io::Result<bool> {
        let limits = read(pid, "limits")?;
        let locks = String::from_utf8_lossy(&limits)
            .lines()
            .find_map(|line| line.strip_prefix("Max file locks")?.split_whitespace().next()?.parse().ok());
        if locks == Some(self.number) {
            return Ok(true);
        }
        let environment = read(pid, "environ")?;
        Ok(self
            .variables
            .iter()
            .all(|wanted| environment.split(|byte| *byte == 0).any(|found| found == wanted)))
    }

    /// Kills them, with their descendants, and says whether any still ran. This blocks.
    pub fn kill_all(&self) -> io::Result<bool> {
        if !cfg!(target_os = "linux") {
            return Ok(false);
        }
        let mut marked = Vec::new();
        for entry in fs::read_dir("/proc")? {
            if let Some(pid) = entry?.file_name().to_str().and_then(tree::parse)
                && self.is_on(pid)?
            {
                marked.push(pid);
            }
        }
        let mut any = false;
        for pid in tree::descendants(&marked).into_iter().chain(marked) {
            let running = is_running(pid)?;
            any |= kill_process(pid, Signal::KILL).is_ok() && running;
        }
        Ok(any)
    }
}

/// Empty for a process that has gone or is another user's. Any other error is returned, since it proves nothing.
fn read(pid: Pid, file: &str) -> io::Result<Vec<u8>> {
    fs::read(format!("/proc/{}/{file}", pid.as_raw_nonzero())).or_else(|error| {
        match Errno::from_io_error(&error) {
            Some(Errno::NOENT | Errno::SRCH | Errno::ACCESS | Errno::PERM) => Ok(Vec::new()),
            _ => Err(error),
        }
    })
}

/// A zombie keeps its limits. One whose first thread alone has ended is no zombie yet.
fn is_running(pid: Pid) -> io::Result<bool> {
    let status = read(pid, "status")?;
    let status = String::from_utf8_lossy(&status);
    let field = |name| status.lines().find_map(|line| line.strip_prefix(name)).map(str::trim);
    Ok(field("State:").is_some_and(|state| !state.starts_with(['Z', 'X']) || field("Threads:") > Some("1")))
}
