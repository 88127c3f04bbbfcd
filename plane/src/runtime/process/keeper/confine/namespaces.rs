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
use std::net::{TcpListener, UdpSocket};
use std::os::fd::{AsFd, AsRawFd};

use rustix::process::{self, DumpableBehavior, Pid, PidfdFlags};
use rustix::thread::{ThreadNameSpaceType, UnshareFlags};

use super::{privileges, relay};
use crate::runtime::process::keeper::launch_spec::{Pids, Program};
use crate::runtime::process::keeper::tree;
use crate::sys::step;

/// This process has entered them, and its children will be in the one for process ids.
pub(crate) struct Namespaces {
    needs_init: bool,
    /// Opened in the host's network.
    published: Vec<TcpListener>,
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
    kinds.set(UnshareFlags::NEWUSER, !uid.is_root());
    kinds.set(UnshareFlags::NEWNET, walls.strict);
    let mut published = Vec::new();
    if let Some(pids) = walls.beside {
        join(pids, kinds).map_err(step("entering its instance"))?;
    } else {
        published = relay::listen(&walls.published)?;
        // SAFETY: the table of descriptors is not among what is unshared.
        unsafe { rustix::thread::unshare_unsafe(kinds) }
            .map_err(io::Error::from)
            .map_err(step("making namespaces"))?;
        if !uid.is_root() {
            std::fs::write("/proc/self/setgroups", "deny")?;
            std::fs::write("/proc/self/uid_map", format!("{0} {0} 1", uid.as_raw()))?;
            std::fs::write("/proc/self/gid_map", format!("{0} {0} 1", gid.as_raw()))?;
        }
        if walls.strict {
            raise_loopback().map_err(step("making its network"))?;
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

fn raise_loopback() -> io::Result<()> {
    let socket = UdpSocket::bind("0.0.0.0:0")?;
    // SAFETY: zeroes are a valid request, and the call only reads it.
    let result = unsafe {
        let mut request: libc::ifreq = std::mem::zeroed();
        request.ifr_name[..2].copy_from_slice(&b"lo".map(|letter| letter as libc::c_char));
        request.ifr_ifru.ifru_flags = libc::IFF_UP as libc::c_short;
        libc::ioctl(socket.as_raw_fd(), libc::SIOCSIFFLAGS as _, &request)
    };
    if result == 0 { Ok(()) } else { Err(io::Error::last_os_error()) }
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

fn be_init(mut alive: &PipeReader, published: Vec<TcpListener>) -> ! {
    let mut kept: Vec<_> = published.iter().map(AsRawFd::as_raw_fd).chain([alive.as_raw_fd()]).collect();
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
