//! The keeper's main thread, from start to finish. It keeps the deadlines, and so never touches the disk.

use std::io::{self, PipeReader, Read, Write};
use std::os::fd::{AsFd, BorrowedFd, OwnedFd};
use std::os::unix::net::{UnixListener, UnixStream};
use std::sync::Arc;
use std::sync::atomic::{AtomicBool, Ordering};
use std::time::Duration;

use moorline_kernel::base::{Instant, Name};
use moorline_kernel::model::{Exit, Isolation};
use rustix::event::{PollFd, PollFlags, Timespec};
use rustix::io::FdFlags;
use rustix::process::{self, Signal};
use signal_hook::consts::{SIGCHLD, SIGHUP, SIGINT, SIGTERM};
use zeroize::Zeroizing;

use super::disk_writer::DiskWriter;
use super::family::Family;
use super::last_words::LastWords;
use super::launch_spec::{Ids, LaunchSpec, Pids};
use super::limits::{Breach, Watch, cgroup};
use super::protocol::{self, FromKeeper, Hello, ToKeeper};
use super::spawn::Streams;
use super::{descriptors, probe, spawn};
use crate::sys::machine::monotonic;

/// How often a lease is looked at: `poll` does not count the machine's sleep.
const WATCH: Duration = Duration::from_millis(100);
/// How often the kill is repeated, for processes that were forked while it went round, and orphans are looked for.
const AGAIN: Duration = Duration::from_millis(5);
/// How often processes that are to pause are looked at.
const PAUSING: Duration = Duration::from_millis(1);

const LEFT_BEHIND: &str = "it exited with code 0 and left processes in the background, which were killed; run it in \
                           the foreground";

const ONE_ID: &str = "seems to need several users, for which its host has no subordinate ids. Install uidmap there, run \
                      `usermod --add-subuids 100000-165535 --add-subgids 100000-165535 USER`, and restart the node";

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
    last_words: LastWords,
    /// Present if it runs a container.
    ids: Option<Ids>,
    proxies: Vec<(Name, Vec<OwnedFd>)>,
    signals: UnixStream,
    terminated: Arc<AtomicBool>,
    family: Family,
    /// These two are present once the command has started. A check is not watched.
    hello: Option<Hello>,
    watch: Option<Watch>,
    status: Option<Exit>,
    /// Why the keeper ended it, which outranks its status.
    verdict: Option<Exit>,
    overflowed: bool,
    kill_at: Option<Instant>,
    pause: Option<Pause>,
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
            Some(ToKeeper::Probe { state, allowed, account }) => {
                return host.write_all(&protocol::frame(&FromKeeper::Probed(probe::layers(
                    state, allowed, account,
                ))));
            }
            Some(ToKeeper::Chore(ids, chore)) => {
                return host.write_all(&protocol::frame(&FromKeeper::Done(chore.run(ids))));
            }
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
    let for_the_disk = wake.try_clone()?;
    let mut keeper = Keeper {
        disk_writer: launch_spec.dirs.clone().map(|dirs| DiskWriter::new(dirs, for_the_disk)),
        ids: launch_spec.program.container().map(|container| container.ids),
        launch_spec,
        host: Some(host),
        received,
        listener,
        output: None,
        last_words: LastWords::default(),
        proxies: Vec::new(),
        signals,
        terminated,
        family: Family::default(),
        hello: None,
        watch: None,
        status: None,
        verdict: None,
        overflowed: false,
        kill_at: None,
        pause: None,
        exit: None,
    };
    let exit = keeper.run(wake);
    if let Some(group) = &keeper.launch_spec.bounds.cgroup {
        cgroup::remove(group.as_ref());
    }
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

fn attached_files() -> io::Result<[OwnedFd; 3]> {
    let mut files = std::collections::VecDeque::new();
    descriptors::receive(io::stdout(), &mut Vec::new(), &mut files)?;
    Vec::from(files).try_into().map_err(|_| io::ErrorKind::InvalidData.into())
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
    fn run(&mut self, wake: UnixStream) -> Exit {
        if self.launch_spec.lease.is_some_and(|lease| lease.stop_at <= monotonic()) {
            return Exit::LeaseExpired;
        }
        if let Err(why) = self.spawn(wake) {
            return Exit::failed(&why);
        }
        self.greet();
        while self.reap() {
            self.obey();
            let wait = self.enforce(monotonic());
            self.wait(wait);
        }
        while self.copy_output() {}
        self.output = None;
        self.proxies.clear();
        self.verdict.take().unwrap_or_else(|| self.explained_status())
    }

    /// How the command ended by itself, with what the keeper knows of the cause.
    fn explained_status(&mut self) -> Exit {
        let bounds = &self.launch_spec.bounds;
        let group = bounds.cgroup.as_ref().map(std::path::Path::new);
        let is_confined = self.hello.is_some_and(|hello| hello.isolation > Isolation::None);
        let out_of_memory = || bounds.memory.filter(|_| group.is_some_and(cgroup::ran_out_of_memory));
        let out_of_pids = || bounds.pids().filter(|_| group.is_some_and(cgroup::refused_a_fork));
        match self.status.take().unwrap_or(Exit::Lost) {
            Exit::Code(0) => Exit::Code(0),
            _ if let Some(breach) =
                out_of_memory().map(Breach::Memory).or(out_of_pids().map(Breach::Pids)) =>
            {
                Exit::failed(&breach.reason())
            }
            Exit::Code(code) if self.ids == Some(Ids::One) && self.last_words.speak_of_other_users() => {
                Exit::failed(&format!("exited with code {code}, and {ONE_ID}"))
            }
            Exit::Code(code) if is_confined && self.ids.is_none() && self.last_words.speak_of_a_denial() => {
                Exit::Denied(code)
            }
            status => status,
        }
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
        if self.overflowed {
            self.tell(&FromKeeper::Overflowed);
        }
        self.tell(&FromKeeper::Exited(exit.clone()));
        self.exit = Some(exit);
        while self.disk_writer.as_ref().is_some_and(|disk_writer| !disk_writer.is_finished()) {
            self.wait(None);
        }
    }

    fn spawn(&mut self, wake: UnixStream) -> Result<(), String> {
        let program = std::mem::take(&mut self.launch_spec.program);
        let isolation = program.isolation();
        let bounds = self.launch_spec.bounds.clone();
        let is_instance = self.launch_spec.dirs.is_some();
        let streams = match self.launch_spec.attached {
            Some(kind) => Streams::Attached(
                kind,
                attached_files().map_err(|error| format!("its files did not arrive: {error}"))?,
            ),
            None if is_instance => Streams::Logged,
            None => Streams::Nowhere,
        };
        let is_watched = !matches!(streams, Streams::Nowhere);
        let child = spawn::start(program, bounds.clone(), streams, None)?;
        let pids = Pids { keeper: process::getpid().as_raw_pid(), main: child.main.as_raw_pid() };
        let init = child.init.as_ref().map(|(pid, _)| *pid);
        self.hello = Some(Hello { pids, isolation });
        self.watch =
            (is_watched && cfg!(target_os = "linux")).then(|| Watch::new(bounds, init, wake, monotonic()));
        self.family = Family::new(child.main, child.init);
        self.output = child.output;
        self.proxies = child.proxies;
        Ok(())
    }

    fn greet(&mut self) {
        if let Some(hello) = self.hello {
            self.tell(&FromKeeper::Hello(hello));
        }
        if let Some(host) = &self.host {
            for (name, listeners) in &self.proxies {
                let message = FromKeeper::Proxy(name.clone(), listeners.len());
                let _ = descriptors::send(host, &protocol::frame(&message), listeners);
            }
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
        let reaped = self.family.reap();
        let Some(status) = reaped.exit else { return reaped.any_left };
        if self.kill_at.is_some() {
            // It has had its turn at winding the others down, and they have what is left of the grace.
            self.family.signal_all(Signal::TERM);
        } else {
            self.kill_at = Some(monotonic());
            if status.is_success() && reaped.any_left && !self.family.members().is_empty() {
                self.note_left_behind();
            }
        }
        self.status = Some(status);
        reaped.any_left
    }

    fn note_left_behind(&mut self) {
        if self.launch_spec.stays {
            self.verdict = Some(Exit::failed(LEFT_BEHIND));
            return;
        }
        // Its success stands, so only its log can tell.
        self.copy_output();
        if let Some(disk_writer) = &mut self.disk_writer {
            let gap = if self.last_words.end_a_line() { "" } else { "\n" };
            disk_writer.append(format!("{gap}({LEFT_BEHIND})\n").as_bytes());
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
                ToKeeper::Signal(signal) => self.family.signal_main(signal),
                ToKeeper::Measure => {
                    let consumption = self.watch.as_ref().and_then(|watch| watch.findings().consumption);
                    self.tell(&FromKeeper::Measured(consumption.unwrap_or_default()));
                }
                ToKeeper::Renew(_) | ToKeeper::Run(_) | ToKeeper::Probe { .. } | ToKeeper::Chore(..) => {}
            }
        }
    }

    fn stop(&mut self, kill_at: Instant, verdict: Option<Exit>) {
        if self.kill_at.is_none() {
            self.family.signal_main(self.launch_spec.stop_signal);
            self.verdict = verdict;
        }
        self.kill_at = Some(self.kill_at.map_or(kill_at, |sooner| sooner.min(kill_at)));
    }

    fn resume(&mut self) {
        if self.pause.take().is_some() {
            self.family.release();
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
        self.family.hold();
        if !self.family.is_still() {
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
        let findings = self.watch.as_ref().map(Watch::findings).unwrap_or_default();
        if let Some(breach) = findings.breach {
            self.overflowed = matches!(breach, Breach::Disk(_) | Breach::FullDisk(_));
            self.stop(now, Some(Exit::failed(&breach.reason())));
        }
        if self.kill_at.is_some_and(|at| at <= now) {
            self.family.kill();
            return Some(AGAIN);
        }
        let lease = self.launch_spec.lease.map(|lease| lease.stop_at).filter(|at| *at > now);
        let pause = self.keep_paused(now);
        // A run that is stopping needs its grace.
        let throttle = findings.throttled_until.filter(|until| *until > now && self.kill_at.is_none());
        match (pause, throttle) {
            (None, None) => self.family.release(),
            (None, Some(_)) if !self.family.is_held() => self.family.hold(),
            _ => {}
        }
        let watch = self.watch.as_mut().and_then(|watch| watch.poll(now));
        let orphans = self.family.has_orphans().then(|| now + AGAIN);
        let next = [self.kill_at, lease, pause, throttle, watch, orphans].into_iter().flatten().min();
        next.map(|at| (at - now).min(WATCH))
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
                self.last_words.add(&chunk[..length]);
                return true;
            }
            Err(_) => {}
        }
        false
    }
}
