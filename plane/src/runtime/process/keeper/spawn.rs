//! Starts the command: what happens between the keeper's `fork` and the command's `exec`.

use std::collections::VecDeque;
use std::ffi::OsStr;
use std::io::{self, PipeReader, PipeWriter, Write};
use std::os::fd::OwnedFd;
use std::os::unix::ffi::OsStrExt;
use std::os::unix::net::UnixStream;
use std::os::unix::process::CommandExt;
use std::process::{Command, Stdio};

use moorline_kernel::base::Name;
use rustix::process::{Pid, Resource, Rlimit, WaitOptions};
use serde::{Deserialize, Serialize};

use super::confine::{self, Side};
use super::launch_spec::{Account, Attached, Bounds, Program};
use super::limits::cgroup;
use super::{descriptors, protocol};
use crate::sys::{loopback, step};

/// A command that runs.
pub(super) struct Child {
    pub main: Pid,
    /// The first process of its namespace, which ends the whole namespace once the pipe is closed.
    pub init: Option<(Pid, PipeWriter)>,
    pub output: Option<PipeReader>,
    pub proxies: Vec<(Name, Vec<OwnedFd>)>,
}

/// What the forked process tells the keeper.
#[derive(Serialize, Deserialize)]
enum Report {
    /// With so many listeners.
    Proxy(Name, usize),
    /// It has made a namespace, and its part is played by these.
    Forked {
        init: Option<i32>,
        main: i32,
    },
    Failed(String),
}

/// Runs in place of the command, once all else is done, and gives the exit status.
pub(super) type Trial = fn(&Program) -> i32;

/// Where the command's standard files lead.
pub(super) enum Streams {
    Nowhere,
    Logged,
    Attached(Attached, [OwnedFd; 3]),
}

/// The error is the reason to show.
pub(super) fn start(
    program: Program,
    bounds: Bounds,
    streams: Streams,
    trial: Option<Trial>,
) -> Result<Child, String> {
    let name = program.args[0].clone();
    let confined = program.walls.is_some();
    let is_container = program.container().is_some();
    let file = std::path::Path::new(&program.home).join(&name);
    try_start(program, bounds, streams, trial).map_err(|error| {
        let hint = match error.kind() {
            io::ErrorKind::NotFound | io::ErrorKind::PermissionDenied
                if name.split('/').next().is_some_and(|start| start.contains(' ')) =>
            {
                ". No shell reads it; give each word apart, or begin with `sh` and `-c`"
            }
            io::ErrorKind::NotFound if is_container => {
                ". The image lacks it, or the interpreter that it names"
            }
            _ if is_container => "",
            // The search reports this, and not the absence, if any directory on the way was closed to it.
            io::ErrorKind::PermissionDenied if confined && !name.contains('/') => {
                ". No directory of its PATH that it may enter has such a program; check the name, or see `user`"
            }
            io::ErrorKind::PermissionDenied if confined => ". It is confined; see `user`",
            io::ErrorKind::NotFound if name.contains('/') && begins_with_a_bad_line(&file) => {
                ". Its `#!` line ends in a carriage return; save it with LF line ends"
            }
            io::ErrorKind::NotFound if confined && name.starts_with('/') => {
                ". It is confined, so the host may have that path and hide it; see `writable` and `isolation`"
            }
            _ => "",
        };
        format!("cannot start `{name}`: {error}{hint}")
    })
}

fn begins_with_a_bad_line(script: &std::path::Path) -> bool {
    let mut start = [0; 256];
    let _ = crate::sys::os::open_warily(script).and_then(|mut file| io::Read::read(&mut file, &mut start));
    start.starts_with(b"#!")
        && start.split(|byte| *byte == b'\n').next().is_some_and(|line| line.ends_with(b"\r"))
}

fn try_start(
    mut program: Program,
    bounds: Bounds,
    streams: Streams,
    trial: Option<Trial>,
) -> io::Result<Child> {
    let secrets = std::mem::take(&mut program.secrets);
    let mut command = Command::new(&program.args[0]);
    command.args(&program.args[1..]).env_clear().envs(&program.env);
    command.envs(secrets.iter().map(|(variable, value)| (variable, OsStr::from_bytes(value))));
    command.stdin(Stdio::null()).stdout(Stdio::null()).stderr(Stdio::null());
    let mut output = None;
    let has_terminal = matches!(streams, Streams::Attached(Attached::Terminal, _));
    if let Streams::Attached(_, [input, output, errors]) = streams {
        command.stdin(input).stdout(output).stderr(errors);
    } else if let Streams::Logged = streams {
        let (reader, writer) = io::pipe()?;
        rustix::io::ioctl_fionbio(&reader, true)?;
        // Otherwise `/dev/stderr` could not be opened. A container may become any user.
        if program.container().is_some() {
            rustix::fs::fchmod(&writer, rustix::fs::Mode::from_raw_mode(0o666))?;
        } else if let Some(Account { uid, gid, .. }) = program.account {
            let _ = std::os::unix::fs::fchown(&writer, Some(uid), Some(gid));
        }
        command.stdout(writer.try_clone()?).stderr(writer);
        output = Some(reader);
    }
    let (reports, mut report) = UnixStream::pair()?;
    let (alive, keeper_lives) = io::pipe()?;
    let prepare = move || {
        let entered = enter(&program, &bounds, &report, &alive).and_then(|()| match has_terminal {
            true => rustix::process::ioctl_tiocsctty(rustix::stdio::stdin())
                .map_err(io::Error::from)
                .map_err(step("taking its terminal")),
            false => Ok(()),
        });
        if let Err(error) = &entered {
            let _ = report.write_all(&protocol::frame(&Report::Failed(error.to_string())));
        } else if let Some(trial) = trial {
            exit(trial(&program));
        }
        entered
    };
    // SAFETY: the closure makes system calls and allocates, and takes no other lock. `fork` leaves the allocator usable,
    // and the keeper has yet to start a thread.
    unsafe { command.pre_exec(prepare) };
    let spawned = command.spawn();
    drop(command);

    let mut child = spawned.map(|forked| Child {
        main: Pid::from_child(&forked),
        init: None,
        output,
        proxies: Vec::new(),
    });
    let mut keeper_lives = Some(keeper_lives);
    let mut received = Vec::new();
    let mut files = VecDeque::new();
    reports.set_nonblocking(true)?;
    while descriptors::receive(&reports, &mut received, &mut files).is_ok_and(|length| length > 0) {}
    while let Some(report) = protocol::take(&mut received)? {
        match (report, &mut child) {
            (Report::Failed(why), _) => child = Err(io::Error::other(why)),
            (Report::Proxy(name, count), Ok(child)) => {
                child.proxies.push((name, files.drain(..count.min(files.len())).collect()))
            }
            (Report::Forked { init, main }, Ok(child)) => {
                child.main = Pid::from_raw(main).expect("a child's id is positive");
                child.init = init.and_then(Pid::from_raw).zip(keeper_lives.take());
            }
            (_, Err(_)) => {}
        }
    }
    if child.is_err() {
        drop(keeper_lives);
        reap_all();
    }
    child
}

/// Waits until this process has no child left.
pub(super) fn reap_all() {
    while matches!(rustix::process::wait(WaitOptions::empty()), Ok(_) | Err(rustix::io::Errno::INTR)) {}
}

fn exit(status: i32) -> ! {
    // SAFETY: it only ends the process.
    unsafe { libc::_exit(status) }
}

/// Returns in the process that is to become the command.
fn enter(program: &Program, bounds: &Bounds, mut report: &UnixStream, alive: &PipeReader) -> io::Result<()> {
    // A signal that the application ignored, as under `nohup`, would stay ignored.
    for signal in 1..=64 {
        // SAFETY: the default action needs no handler, and a number that is no signal is refused.
        unsafe { libc::signal(signal, libc::SIG_DFL) };
    }
    if let Some(group) = &bounds.cgroup {
        cgroup::enter(group.as_ref(), bounds).map_err(step("making its cgroup"))?;
    }
    let namespaces = confine::enter_namespaces(program)?;
    let mut named =
        confine::listen_as_targets(program).map_err(step("giving its targets their addresses"))?;
    for (name, port) in &program.proxies {
        let mut listeners =
            loopback::bind(*port).map_err(step(format_args!("opening the port `{name}`")))?.listeners;
        listeners.extend(named.extract_if(.., |(proxy, _)| proxy == name).map(|(_, listener)| listener));
        descriptors::send(
            report,
            &protocol::frame(&Report::Proxy(name.clone(), listeners.len())),
            &listeners,
        )?;
    }
    let has_namespaces = namespaces.is_some();
    if let Some(namespaces) = namespaces
        && let Side::Parent { init, main } = namespaces.fork(alive)?
    {
        let told = report.write_all(&protocol::frame(&Report::Forked { init, main }));
        exit(i32::from(told.is_err()));
    }
    rustix::process::setsid()?;
    if let Some(default) = bounds.default_pids.filter(|_| bounds.cgroup.is_none()) {
        // Measuring finds a fork bomb only after a while. This holds it until then.
        let most = default.max(bounds.limits.pids.unwrap_or(0)).saturating_mul(5) / 4;
        let most = Some(most.min(rustix::process::getrlimit(Resource::Nproc).maximum.unwrap_or(most)));
        rustix::process::setrlimit(Resource::Nproc, Rlimit { current: most, maximum: most })?;
    }
    confine::raise_walls(program)?;
    std::env::set_current_dir(&program.home).map_err(step("entering its working directory"))?;
    confine::drop_privileges(program, || program.account.as_ref().map_or(Ok(()), change_user))
        .map_err(step("changing its user"))?;
    // Nothing would enforce the lease if the keeper were killed and the command ran on. A change of user clears this.
    if !has_namespaces {
        #[cfg(target_os = "linux")]
        rustix::process::set_parent_process_death_signal(Some(rustix::process::Signal::KILL))?;
    }
    Ok(())
}

fn change_user(Account { uid, gid, groups, .. }: &Account) -> io::Result<()> {
    // SAFETY: the pointer is to so many ids.
    let failed = unsafe {
        libc::setgroups(groups.len() as _, groups.as_ptr()) != 0
            || libc::setgid(*gid) != 0
            || libc::setuid(*uid) != 0
    };
    if failed { Err(io::Error::last_os_error()) } else { Ok(()) }
}
