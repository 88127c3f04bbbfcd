//! A process's own namespaces, and the first process in them.
//!
//! ```text
//! keeper ── init       pid 1: adopts orphans, and takes the namespace with it when the keeper goes
//!        └─ command    pid 2: an ordinary process, whose status the keeper gets itself
//! ```
//!
//! Both are forked by a process in between, which then exits. The command must not be pid 1, which ignores every signal
//! that it has no handler for.

use std::io::{self, PipeReader, Read};
use std::os::fd::{AsFd, AsRawFd};

use rustix::process::{self, DumpableBehavior, Pid, PidfdFlags};
use rustix::thread::{ThreadNameSpaceType, UnshareFlags};

use super::relay::{self, Listener};
use super::{network, privileges, users};
use crate::runtime::process::keeper::launch_spec::{Ids, Pids, Program};
use crate::runtime::process::keeper::tree;
use crate::sys::step;

/// This process has entered them, and its children will be in the one for process ids.
pub(crate) struct Namespaces {
    needs_init: bool,
    /// Opened in the host's network.
    published: Vec<Listener>,
}

pub(crate) enum Side {
    Parent { init: Option<i32>, main: i32 },
    Command,
}

pub(crate) fn enter(program: &Program) -> io::Result<Option<Namespaces>> {
    let Some(walls) = program.walls.as_ref().filter(|walls| walls.layers.namespaces) else { return Ok(None) };
    let uid = process::geteuid();
    let gid = process::getegid();
    let mut kinds = UnshareFlags::NEWNS | UnshareFlags::NEWPID | UnshareFlags::NEWIPC;
    kinds.set(UnshareFlags::NEWNET, walls.strict);
    let mut published = Vec::new();
    if let Some(pids) = walls.beside {
        kinds.set(UnshareFlags::NEWUSER, !uid.is_root());
        join(pids, kinds).map_err(step("entering its instance"))?;
    } else {
        published = relay::listen(&walls.published)?;
        let (ids, only) = match &walls.container {
            Some(container) => (container.ids, container.user),
            None => (if uid.is_root() { Ids::Root } else { Ids::One }, (uid.as_raw(), gid.as_raw())),
        };
        users::unshare(kinds, ids, only).map_err(step("making namespaces"))?;
        if walls.strict {
            network::raise_loopback().map_err(step("making its network"))?;
        }
        if walls.strict && walls.container.is_some() {
            network::allow_low_ports().map_err(step("making its network"))?;
        }
    }
    // What is forked next is a copy of the keeper, with the node's variables in it.
    process::set_dumpable_behavior(DumpableBehavior::NotDumpable)?;
    Ok(Some(Namespaces { needs_init: walls.beside.is_none(), published }))
}

fn join(Pids { keeper, main }: Pids, kinds: UnshareFlags) -> io::Result<()> {
    let gone = || io::Error::other("it has ended");
    let main = Pid::from_raw(main).ok_or_else(gone)?;
    let handle = process::pidfd_open(main, PidfdFlags::empty())?;
    // Asked once the handle is open, so that it cannot be another process with the same id.
    if tree::parent(main) != Pid::from_raw(keeper) {
        return Err(gone());
    }
    let kinds = ThreadNameSpaceType::from_bits_retain(kinds.bits());
    Ok(rustix::thread::move_into_thread_name_spaces(handle.as_fd(), kinds)?)
}

impl Namespaces {
    /// The keeper holds the other end of `alive`.
    pub fn fork(self, alive: &PipeReader) -> io::Result<Side> {
        let mut init = None;
        if self.needs_init {
            init = fork()?;
            if init.is_none() {
                be_init(alive, self.published);
            }
        }
        Ok(fork()?.map_or(Side::Command, |main| Side::Parent { init, main }))
    }
}

/// Returns the child's id in the parent.
fn fork() -> io::Result<Option<i32>> {
    // SAFETY: this process is itself a fresh fork, and so has one thread.
    match unsafe { libc::fork() } {
        -1 => Err(io::Error::last_os_error()),
        child => Ok(Some(child).filter(|child| *child > 0)),
    }
}

fn be_init(mut alive: &PipeReader, published: Vec<Listener>) -> ! {
    let mut kept: Vec<_> =
        published.iter().map(|(listener, _)| listener.as_raw_fd()).chain([alive.as_raw_fd()]).collect();
    kept.sort_unstable();
    let mut first = 0;
    for next in kept.into_iter().chain([i32::MAX]) {
        if first < next {
            // SAFETY: this function never returns, so nothing that owned one of these is used or dropped.
            unsafe { libc::syscall(libc::SYS_close_range, first, next - 1, 0) };
        }
        first = next.saturating_add(1);
    }
    // SAFETY: no handler is involved. The kernel then reaps the orphans itself.
    unsafe { libc::signal(libc::SIGCHLD, libc::SIG_IGN) };
    if privileges::keep_only(rustix::thread::CapabilitySet::empty())
        .and_then(|()| relay::start(published))
        .is_ok()
    {
        let _ = alive.read_to_end(&mut Vec::new());
    }
    // SAFETY: it only ends the process.
    unsafe { libc::_exit(0) }
}
