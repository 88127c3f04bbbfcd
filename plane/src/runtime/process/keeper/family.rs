//! A run's processes as its keeper deals with them: signals, pauses, and collecting them as they end.

use std::io::PipeWriter;

use moorline_kernel::model::{self, Exit};
use rustix::process::{self, Pid, Signal, WaitOptions};

use super::tree;

#[derive(Default)]
pub(super) struct Family {
    /// Until it is reaped, its id and its group's cannot be reused.
    main: Option<Pid>,
    init: Option<(Pid, PipeWriter)>,
    /// Whether they have been told to hold still.
    held: bool,
}

/// What has become of them since the last look.
pub(super) struct Reaped {
    /// The main process has just ended.
    pub exit: Option<Exit>,
    pub any_left: bool,
}

impl Family {
    pub fn new(main: Pid, init: Option<(Pid, PipeWriter)>) -> Self {
        Self { main: Some(main), init, held: false }
    }

    /// Whether it waits for processes whose end no signal will announce, since they are the children of `init`.
    pub fn has_orphans(&self) -> bool {
        self.main.is_none() && self.init.is_some()
    }

    pub fn reap(&mut self) -> Reaped {
        let mut exit = None;
        let any_left = loop {
            match process::wait(WaitOptions::NOHANG) {
                Ok(Some((pid, status))) if Some(pid) == self.main => {
                    exit = status
                        .exit_status()
                        .map(Exit::Code)
                        .or(status.terminating_signal().map(Exit::Signal));
                    // Without `/proc`, the group is the only way to the rest.
                    #[cfg(not(target_os = "linux"))]
                    self.signal_all(Signal::KILL);
                    self.main = None;
                }
                Ok(Some((pid, _))) => drop(self.init.take_if(|(init, _)| *init == pid)),
                Err(rustix::io::Errno::INTR) => {}
                Ok(None) => break true,
                Err(_) => break false,
            }
        };
        if self.has_orphans() && self.members().is_empty() {
            self.kill();
        }
        Reaped { exit, any_left }
    }

    /// The command's processes, parents first.
    pub fn members(&self) -> Vec<Pid> {
        let mut all = tree::descendants(&[process::getpid()]);
        all.retain(|pid| self.init.as_ref().is_none_or(|(init, _)| init != pid));
        all
    }

    /// Once the main process has ended, this reaches nobody.
    pub fn signal_main(&self, signal: model::Signal) {
        let signal = match signal {
            model::Signal::Int => Signal::INT,
            model::Signal::Quit => Signal::QUIT,
            model::Signal::Hup => Signal::HUP,
            model::Signal::Usr1 => Signal::USR1,
            model::Signal::Usr2 => Signal::USR2,
            model::Signal::Winch => Signal::WINCH,
            model::Signal::Kill => Signal::KILL,
            _ => Signal::TERM,
        };
        let _ = self.main.map(|main| process::kill_process(main, signal));
    }

    pub fn signal_all(&self, signal: Signal) {
        let outside = |pid: &Pid| self.main.is_none() || process::getpgid(Some(*pid)).ok() != self.main;
        let strays: Vec<Pid> = self.members().into_iter().filter(outside).collect();
        let _ = self.main.map(|group| process::kill_process_group(group, signal));
        for pid in strays {
            let _ = process::kill_process(pid, signal);
        }
    }

    /// The end of `init` ends its whole namespace at once, however fast that forks.
    pub fn kill(&self) {
        match &self.init {
            Some((init, _)) => _ = process::kill_process(*init, Signal::KILL),
            None => self.signal_all(Signal::KILL),
        }
    }

    pub fn hold(&mut self) {
        self.held = true;
        self.signal_all(Signal::STOP);
    }

    pub fn is_held(&self) -> bool {
        self.held
    }

    pub fn release(&mut self) {
        if std::mem::take(&mut self.held) {
            self.signal_all(Signal::CONT);
        }
    }

    /// A process that has stopped forks no other, so a second list that is the same is all that there are.
    pub fn is_still(&self) -> bool {
        let members = self.members();
        members.iter().all(|pid| tree::is_still(*pid)) && members == self.members()
    }
}
