//! Processes as `/proc` shows them.

use std::collections::BTreeMap;
use std::fs;
use std::time::Duration;

use rustix::process::{Pid, Signal, kill_process};

/// A process id, which may have ended since it was found.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub struct Process(pub u32);

impl Process {
    /// Every process on the machine, in order of id.
    pub fn all() -> Vec<Self> {
        let entries = fs::read_dir("/proc").expect("these tests need /proc").flatten();
        entries.filter_map(|entry| entry.file_name().to_str()?.parse().ok().map(Self)).collect()
    }

    fn read(self, file: &str) -> String {
        String::from_utf8_lossy(&fs::read(format!("/proc/{}/{file}", self.0)).unwrap_or_default()).into()
    }

    /// A line of its `status` file, such as `Name`, `State` or `Uid`, while it exists.
    pub fn status(self, field: &str) -> Option<String> {
        let status = self.read("status");
        status.lines().find_map(|line| Some(line.strip_prefix(field)?.strip_prefix(':')?.trim().to_owned()))
    }

    /// The environment that it was started with. A zombie has none.
    pub fn env(self) -> BTreeMap<String, String> {
        let text = self.read("environ");
        let variables = text.split('\0').filter_map(|variable| variable.split_once('='));
        variables.map(|(key, value)| (key.to_owned(), value.to_owned())).collect()
    }

    /// The processor time that it has used, in all its threads.
    pub fn cpu_time(self) -> Duration {
        let stat = self.read("stat");
        let fields = stat.rsplit(')').next().unwrap_or_default().split_whitespace();
        let ticks: u64 = fields.skip(11).take(2).filter_map(|field| field.parse::<u64>().ok()).sum();
        // Linux reports a hundred ticks a second on every architecture that Rust supports.
        Duration::from_millis(ticks * 10)
    }

    /// How many threads it has. It must exist.
    pub fn threads(self) -> u32 {
        self.status("Threads").and_then(|count| count.parse().ok()).expect("the process exists")
    }

    pub fn parent(self) -> Option<Self> {
        self.status("PPid")?.parse().ok().map(Self)
    }

    /// Whether it exists, if only as a zombie.
    pub fn exists(self) -> bool {
        self.status("State").is_some()
    }

    pub fn is_running(self) -> bool {
        self.status("State").is_some_and(|state| !state.starts_with(['Z', 'X']))
    }

    /// Does nothing to a process that has ended.
    pub fn signal(self, signal: Signal) {
        let _ = kill_process(Pid::from_raw(self.0 as i32).expect("ids are positive"), signal);
    }
}
