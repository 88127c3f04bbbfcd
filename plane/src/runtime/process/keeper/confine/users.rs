//! User namespaces, in which a node that is not root has root's authority over its own.

use std::io::{self, Read, Write};
use std::process::{Command, Stdio};

use rustix::process::{self, Pid, WaitOptions};
use rustix::thread::UnshareFlags;

use crate::runtime::process::keeper::launch_spec::Ids;

/// Makes these namespaces. With [`Ids::One`], the node's user and group become `only`.
pub(super) fn unshare(kinds: UnshareFlags, ids: Ids, only: (u32, u32)) -> io::Result<()> {
    let (uid, gid) = (process::geteuid().as_raw(), process::getegid().as_raw());
    // SAFETY: the table of descriptors is not among what is unshared.
    let unshare = |kinds| io::Result::Ok(unsafe { rustix::thread::unshare_unsafe(kinds) }?);
    match ids {
        Ids::Root => unshare(kinds),
        Ids::One => {
            unshare(kinds | UnshareFlags::NEWUSER)?;
            std::fs::write("/proc/self/setgroups", "deny")?;
            std::fs::write("/proc/self/uid_map", format!("{} {uid} 1", only.0))?;
            std::fs::write("/proc/self/gid_map", format!("{} {gid} 1", only.1))
        }
        Ids::Subordinate { uids, gids } => {
            // Only these two programs may map them, and only from outside.
            let me = std::process::id();
            let (mut entered, mut tell) = io::pipe()?;
            let map = move || {
                entered.read_exact(&mut [0])?;
                let start = |(program, own, (first, count)): (&str, u32, (u32, u32))| {
                    let numbers = [me, 0, own, 1, 1, first, count].map(|number| number.to_string());
                    Command::new(program).args(numbers).stdin(Stdio::null()).spawn()
                };
                for mapper in [("newuidmap", uid, uids), ("newgidmap", gid, gids)].map(start) {
                    if !mapper?.wait()?.success() {
                        return Err(io::Error::other("newuidmap or newgidmap refused the subordinate ids"));
                    }
                }
                Ok(())
            };
            let helper = Forked::start(map)?;
            let unshared = unshare(kinds | UnshareFlags::NEWUSER);
            tell.write_all(&[0])?;
            unshared.and(helper.finish().map_err(io::Error::other))
        }
    }
}

/// Does the work as a container's root, in a process and a mount namespace of its own.
pub(crate) fn as_root(ids: Ids, work: impl FnOnce() -> io::Result<()>) -> Result<(), String> {
    let enter = || unshare(UnshareFlags::NEWNS, ids, (0, 0)).and_then(|()| work());
    Forked::start(enter).map_err(|error| error.to_string())?.finish()
}

/// A copy of this process that does one thing, and says what went wrong.
struct Forked(Pid, io::PipeReader);

impl Forked {
    fn start(work: impl FnOnce() -> io::Result<()>) -> io::Result<Self> {
        let (report, mut tell) = io::pipe()?;
        // SAFETY: the work makes system calls and allocates, and takes no lock that a thread of a keeper's could hold.
        match unsafe { libc::fork() } {
            -1 => Err(io::Error::last_os_error()),
            0 => {
                let result = work().inspect_err(|error| _ = write!(tell, "{error}"));
                // SAFETY: it only ends the process.
                unsafe { libc::_exit(result.is_err().into()) }
            }
            child => Ok(Self(Pid::from_raw(child).expect("a child's id is positive"), report)),
        }
    }

    fn finish(self) -> Result<(), String> {
        let why = io::read_to_string(self.1).unwrap_or_default();
        match rustix::io::retry_on_intr(|| process::waitpid(Some(self.0), WaitOptions::empty())) {
            Ok(Some((_, status))) if status.exit_status() == Some(0) => Ok(()),
            _ if why.is_empty() => Err("the keeper's helper was killed".into()),
            _ => Err(why),
        }
    }
}
