//! The keeper's main thread, from start to finish. It keeps the deadlines, and so never touches the disk.

use std::ffi::OsStr;
use std::io::{self, PipeReader, Read, Write};
use std::os::fd::{AsFd, BorrowedFd};
use std::os::unix::ffi::OsStrExt;
use std::os::unix::net::{UnixListener, UnixStream};
use std::os::unix::process::CommandExt;

use std::process::{Command, Stdio};
use std::sync::Arc;
use std::sync::atomic::{AtomicBool, Ordering};
use std::time::Duration;

use moorline_kernel::base::{Instant, units};
use moorline_kernel::model::Exit;
use rustix::event::{PollFd, PollFlags, Timespec};
use rustix::io::FdFlags;
use rustix::process::{self, Pid, Signal, WaitOptions};
use signal_hook::consts::{SIGCHLD, SIGHUP, SIGINT, SIGTERM};
use zeroize::Zeroizing;

use super::disk_writer::DiskWriter;
use super::memory::MemoryWatch;
use super::protocol::{self, FromKeeper, LaunchSpec, ToKeeper};
use super::tree;
use crate::sys::machine::monotonic;

/// How often memory is measured, and a lease looked at: `poll` does not count the machine's sleep.
const WATCH: Duration = Duration::from_millis(100);
/// How often the kill is repeated, for processes that were forked while it went round.
const KILL_AGAIN: Duration = Duration::from_millis(5);
/// How often processes that are to pause are looked at.
const PAUSING: Duration = Duration::from_millis(1);
/// How often a figure for memory that is on its way is looked for.
const MEASURING: Duration = Duration::from_millis(10);

struct Pause {
    until: Instant,
    /// Every process has been seen to have stopped.
    confirmed: bool,
}

struct Keeper {
    launch_spec: LaunchSpec,
    host: Option<UnixStream>,
    received: Vec<u8>,
    listener: Option<UnixListener>,
    output: Option<PipeReader>,
    /// A check has none.
    disk_writer: Option<DiskWriter>,
    memory: Option<MemoryWatch>,
    signals: UnixStream,
    terminated: Arc<AtomicBool>,
    /// Until it is reaped, its id and its group's cannot be reused.
    child: Option<Pid>,
    status: Option<Exit>,
    /// Why the keeper ended it, which outranks its status.
    verdict: Option<Exit>,
    kill_at: Option<Instant>,
    pause: Option<Pause>,
    measure_at: Instant,
    /// How the run ended, once the host may be told.
    exit: Option<Exit>,
}

pub(super) fn main() -> io::Result<()> {
    // Out of the host's session, so that its terminal's signals do not reach here.
    let _ = process::setsid();
    #[cfg(target_os = "linux")]
    process::set_child_subreaper(Some(process::getpid()))?;
    close_inherited();
    let mut host = UnixStream::from(io::stdin().as_fd().try_clone_to_owned()?);
    let mut received = Vec::new();
    let launch_spec = loop {
        match protocol::take(&mut received)? {
            Some(ToKeeper::Run(launch_spec)) => break *launch_spec,
            Some(_) => return Err(io::ErrorKind::InvalidData.into()),
            None => fill(&mut host, &mut received)?,
        }
    };
    let listener = launch_spec
        .dirs
        .as_ref()
        .map(|_| io::stdout().as_fd().try_clone_to_owned().map(UnixListener::from))
        .transpose()?;
    let (signals, wake) = UnixStream::pair()?;
    wake.set_nonblocking(true)?;
    let terminated = Arc::new(AtomicBool::new(false));
    signal_hook::flag::register(SIGTERM, terminated.clone())?;
    for signal in [SIGCHLD, SIGTERM, SIGINT, SIGHUP] {
        signal_hook::low_level::pipe::register(signal, wake.try_clone()?)?;
    }
    let mut keeper = Keeper {
        disk_writer: launch_spec.dirs.clone().map(|dirs| DiskWriter::new(dirs, wake)),
        memory: launch_spec.memory_limit.map(MemoryWatch::new),
        launch_spec,
        host: Some(host),
        received,
        listener,
        output: None,
        signals,
        terminated,
        child: None,
        status: None,
        verdict: None,
        kill_at: None,
        pause: None,
        measure_at: monotonic(),
        exit: None,
    };
    let exit = keeper.run();
    keeper.report(exit);
    Ok(())
}

/// Closes what the application left open across `exec`. This process's own descriptors, a tokio
/// runtime's among them, are all close-on-exec, which is how the two are told apart.
fn close_inherited() {
    let listing = std::fs::read_dir("/dev/fd").into_iter().flatten().flatten();
    let open: Vec<i32> = listing.filter_map(|entry| entry.file_name().to_str()?.parse().ok()).collect();
    for fd in open.into_iter().filter(|fd| *fd > 2) {
        // SAFETY: asking for flags is harmless whether or not the number is still open. A descriptor
        // without the flag was inherited, so nothing in this process owns it.
        unsafe {
            if rustix::io::fcntl_getfd(BorrowedFd::borrow_raw(fd))
                .is_ok_and(|flags| !flags.contains(FdFlags::CLOEXEC))
            {
                rustix::io::close(fd);
            }
        }
    }
}

fn fill(stream: &mut UnixStream, buffer: &mut Vec<u8>) -> io::Result<()> {
    let mut chunk = Zeroizing::new([0; 4096]);
    match stream.read(&mut *chunk)? {
        0 => Err(io::ErrorKind::UnexpectedEof.into()),
        length => {
            // A launch spec holds secrets, and a buffer that grew in place would leave a copy of them behind.
            if buffer.capacity() < buffer.len() + length {
                let old = Zeroizing::new(std::mem::replace(
                    buffer,
                    Vec::with_capacity(2 * (buffer.len() + length)),
                ));
                buffer.extend_from_slice(&old);
            }
            buffer.write_all(&chunk[..length])
        }
    }
}

impl Keeper {
    fn run(&mut self) -> Exit {
        if self.launch_spec.lease.is_some_and(|lease| lease.stop_at <= monotonic()) {
            return Exit::LeaseExpired;
        }
        if let Err(error) = self.spawn() {
            return Exit::failed(&format!("cannot start `{}`: {error}", self.launch_spec.args[0]));
        }
        self.greet();
        while self.reap() {
            self.obey();
            let wait = self.enforce(monotonic());
            self.wait(wait);
        }
        while self.copy_output() {}
        self.output = None;
        self.verdict.take().or(self.status.take()).unwrap_or(Exit::Lost)
    }

    /// The host is told once the output and the exit are on the disk, or sooner if that has stalled. The keeper then
    /// stays until they are, in case the host has to ask again.
    fn report(&mut self, exit: Exit) {
        if let Some(disk_writer) = &mut self.disk_writer {
            disk_writer.finish(protocol::frame(&(self.launch_spec.run, &exit)).to_vec());
        }
        while self
            .disk_writer
            .as_ref()
            .is_some_and(|disk_writer| !disk_writer.is_finished() && !disk_writer.is_stalled())
        {
            self.wait(Some(WATCH));
        }
        self.tell(&FromKeeper::Exited(exit.clone()));
        self.exit = Some(exit);
        while self.disk_writer.as_ref().is_some_and(|disk_writer| !disk_writer.is_finished()) {
            self.wait(None);
        }
    }

    fn spawn(&mut self) -> io::Result<()> {
        let secrets = std::mem::take(&mut self.launch_spec.secrets);
        let launch_spec = &self.launch_spec;
        let mut command = Command::new(&launch_spec.args[0]);
        command
            .args(&launch_spec.args[1..])
            .env_clear()
            .envs(&launch_spec.env)
            .current_dir(&launch_spec.home)
            .process_group(0);
        command.envs(secrets.iter().map(|(variable, value)| (variable, OsStr::from_bytes(value))));
        command.stdin(Stdio::null()).stdout(Stdio::null()).stderr(Stdio::null());
        if launch_spec.dirs.is_some() {
            let (reader, writer) = io::pipe()?;
            rustix::io::ioctl_fionbio(&reader, true)?;
            command.stdout(writer.try_clone()?).stderr(writer);
            self.output = Some(reader);
        }
        if let Some((uid, gid)) = launch_spec.user {
            command.uid(uid).gid(gid);
        }
        // SAFETY: between fork and exec, the closure only makes system calls that are async-signal-safe.
        unsafe {
            command.pre_exec(|| {
                // A signal that the application ignored, as under `nohup`, would stay ignored.
                for signal in 1..32 {
                    libc::signal(signal, libc::SIG_DFL);
                }
                // Nothing would enforce the lease if the keeper were killed and the command ran on.
                #[cfg(target_os = "linux")]
                process::set_parent_process_death_signal(Some(Signal::KILL))?;
                Ok(())
            });
        }
        self.child = Some(Pid::from_child(&command.spawn()?));
        Ok(())
    }

    fn greet(&mut self) {
        if cfg!(target_os = "linux") {
            self.tell(&FromKeeper::CanPause);
        }
        self.tell(&FromKeeper::Running {
            run: self.launch_spec.run,
            ports: self.launch_spec.ports.clone(),
            lease: self.launch_spec.lease,
        });
        if let Some(exit) = self.exit.clone() {
            self.tell(&FromKeeper::Exited(exit));
        }
    }

    /// A few short messages go on a connection, and any other is an answer, so this cannot block on a frozen host.
    fn tell(&mut self, message: &FromKeeper) {
        let _ = self.host.as_mut().map(|host| host.write_all(&protocol::frame(message)));
    }

    /// Collects the children that have ended. Says whether any are left.
    fn reap(&mut self) -> bool {
        loop {
            match process::wait(WaitOptions::NOHANG) {
                Ok(Some((pid, status))) if Some(pid) == self.child => {
                    self.status = status
                        .exit_status()
                        .map(Exit::Code)
                        .or(status.terminating_signal().map(Exit::Signal));
                    // What the command leaves behind gets no grace, unless it is in the middle of one.
                    self.kill_at.get_or_insert_with(monotonic);
                    #[cfg(not(target_os = "linux"))]
                    self.signal_all(Signal::KILL);
                    self.child = None;
                }
                Ok(Some(_)) | Err(rustix::io::Errno::INTR) => {}
                Ok(None) => return true,
                Err(_) => return false,
            }
        }
    }

    fn obey(&mut self) {
        while let Ok(Some(message)) = protocol::take(&mut self.received) {
            match message {
                ToKeeper::Stop { grace } => {
                    self.stop(monotonic() + grace, None);
                    self.resume();
                }
                ToKeeper::Pause { until } => self.pause = Some(Pause { until, confirmed: false }),
                ToKeeper::Resume => self.resume(),
                // A renewal that comes after the deadline revives nothing.
                ToKeeper::Renew(lease)
                    if self.launch_spec.lease.is_some_and(|old| monotonic() < old.stop_at) =>
                {
                    self.launch_spec.lease = self.launch_spec.lease.max(Some(lease));
                }
                ToKeeper::Renew(_) | ToKeeper::Run(_) => {}
            }
        }
    }

    fn stop(&mut self, kill_at: Instant, verdict: Option<Exit>) {
        if self.kill_at.is_none() {
            self.signal_all(Signal::TERM);
            self.verdict = verdict;
        }
        self.kill_at = Some(self.kill_at.map_or(kill_at, |sooner| sooner.min(kill_at)));
    }

    fn resume(&mut self) {
        if self.pause.take().is_some() {
            self.signal_all(Signal::CONT);
        }
    }

    /// Returns when to look again. A stop that the keeper begins by itself waits for the pause, or kills.
    fn keep_paused(&mut self, now: Instant) -> Option<Instant> {
        let Pause { until, confirmed } = *self.pause.as_ref()?;
        if until <= now || self.host.is_none() {
            self.resume();
            return None;
        } else if confirmed {
            return Some(until);
        }
        self.signal_all(Signal::STOP);
        // A process that has stopped forks no other, so a second list that is the same is all that there are.
        let all = || tree::descendants(&[process::getpid()]);
        let processes = all();
        if !(processes.iter().all(|pid| tree::is_still(*pid)) && processes == all()) {
            return Some(now + PAUSING);
        }
        self.pause = Some(Pause { until, confirmed: true });
        self.tell(&FromKeeper::Paused { until });
        Some(until)
    }

    /// Acts on the deadlines that have come, and returns how long until the next.
    fn enforce(&mut self, now: Instant) -> Option<Duration> {
        if self.terminated.swap(false, Ordering::Relaxed) {
            // The machine is shutting down, which says nothing about the command.
            self.stop(now + self.launch_spec.grace, Some(Exit::Lost));
        }
        if let Some(lease) = self.launch_spec.lease.filter(|lease| lease.stop_at <= now) {
            self.stop(lease.kill_at, Some(Exit::LeaseExpired));
        }
        if let Some(memory) = self.memory.as_mut().filter(|_| self.measure_at <= now) {
            let exceeded = memory.is_exceeded().then_some(memory.limit);
            self.measure_at = now + if memory.is_measuring() { MEASURING } else { WATCH };
            if let Some(limit) = exceeded {
                self.stop(
                    now,
                    Some(Exit::failed(&format!("it passed its memory limit of {}", units::size(limit)))),
                );
            }
        }
        if self.kill_at.is_some_and(|at| at <= now) {
            self.signal_all(Signal::KILL);
            return Some(KILL_AGAIN);
        }
        let lease = self.launch_spec.lease.map(|lease| lease.stop_at).filter(|at| *at > now);
        let pause = self.keep_paused(now);
        [self.kill_at, lease, pause, self.launch_spec.memory_limit.map(|_| self.measure_at)]
            .into_iter()
            .flatten()
            .min()
            .map(|at| (at - now).min(WATCH))
    }

    fn signal_all(&self, signal: Signal) {
        let outside = |pid: &Pid| self.child.is_none() || process::getpgid(Some(*pid)).ok() != self.child;
        let strays: Vec<Pid> = tree::descendants(&[process::getpid()]).into_iter().filter(outside).collect();
        let _ = self.child.map(|group| process::kill_process_group(group, signal));
        for pid in strays {
            let _ = process::kill_process(pid, signal);
        }
    }

    fn wait(&mut self, timeout: Option<Duration>) {
        let behind = self.disk_writer.as_ref().is_some_and(|disk_writer| !disk_writer.wants_output());
        // No event says that the disk has stalled, so wake up to check.
        let timeout = if behind { timeout.or(Some(WATCH)) } else { timeout };
        let sources = [
            Some(self.signals.as_fd()),
            self.host.as_ref().map(AsFd::as_fd),
            self.listener.as_ref().map(AsFd::as_fd),
            self.output.as_ref().filter(|_| !behind).map(AsFd::as_fd),
        ];
        let mut fds: Vec<_> = sources.iter().flatten().map(|fd| PollFd::new(fd, PollFlags::IN)).collect();
        let _ = rustix::event::poll(
            &mut fds,
            timeout.and_then(|timeout| Timespec::try_from(timeout).ok()).as_ref(),
        );
        let mut ready = fds.iter().map(|fd| !fd.revents().is_empty());
        let [signal, message, caller, output] =
            sources.map(|source| source.is_some() && ready.next() == Some(true));

        if signal {
            let _ = self.signals.read(&mut [0; 256]);
        }
        if message && self.host.as_mut().is_some_and(|host| fill(host, &mut self.received).is_err()) {
            self.host = None;
            if self.listener.is_none() {
                self.stop(monotonic(), None);
            }
        }
        if let Some((host, _)) =
            self.listener.as_ref().filter(|_| caller).and_then(|listener| listener.accept().ok())
        {
            self.obey();
            self.resume();
            self.host = Some(host);
            self.received = Vec::new();
            self.greet();
        }
        if output {
            self.copy_output();
        }
    }

    /// Says whether there was any.
    fn copy_output(&mut self) -> bool {
        let (Some(reader), Some(disk_writer)) = (&mut self.output, &mut self.disk_writer) else {
            return false;
        };
        let mut chunk = [0; 16 << 10];
        match reader.read(&mut chunk) {
            Ok(0) => self.output = None,
            Ok(length) => {
                disk_writer.append(&chunk[..length]);
                return true;
            }
            Err(_) => {}
        }
        false
    }
}
