//! One node, as a process of the real command.

use std::fs::{self, File};
use std::io::{Seek, Write};
use std::net::SocketAddr;
use std::path::{Path, PathBuf};
use std::process::Command;

use rustix::process::Signal;
use serde_json::Value;

use crate::{FaultyDisk, Fleet, Lines, Outcome, Place, Process, column, until, until_eq};

/// Set for the node, and so for its keepers, which outlive it.
const NODE_MARK: &str = "MOORLINE_TEST_MEMBER";
/// Set by Moorline for each instance, to a path in the state directory.
const INSTANCE_MARK: &str = "MOORLINE_INSTANCE";

/// Dropping it kills the node, its keepers and its workloads. In a failing test it also prints the log.
#[derive(Debug)]
pub struct Member {
    pub name: String,
    pub id: String,
    pub dir: PathBuf,
    /// The multiaddrs of its last start.
    pub listen: Vec<String>,
    fleet: Fleet,
    place: Option<Place>,
    disk: Option<FaultyDisk>,
    args: String,
    running: Option<Lines>,
}

impl Member {
    pub(crate) fn new(fleet: Fleet, name: &str) -> Self {
        let dir = fleet.path(name);
        let id = moorline::Node::identity(&dir).expect("a key can be made").to_string();
        Self {
            name: name.into(),
            id,
            dir,
            listen: Vec::new(),
            fleet,
            place: None,
            disk: None,
            args: String::new(),
            running: None,
        }
    }

    /// Its next start, and the commands on its directory, use this program.
    pub fn switch_to(&mut self, program: &Path) {
        self.fleet = self.fleet.with_program(program);
    }

    /// Has it run in a network namespace.
    pub fn at(mut self, place: Place) -> Self {
        self.place = Some(place);
        self
    }

    /// Puts its state directory on a disk that fails when it is told to.
    pub fn on_faulty_disk(mut self) -> Self {
        self.disk = Some(FaultyDisk::new(&self.dir));
        self
    }

    pub fn disk(&self) -> &FaultyDisk {
        self.disk.as_ref().expect("it is on a faulty disk")
    }

    #[track_caller]
    pub fn started(mut self, args: &str) -> Self {
        self.start(args);
        self
    }

    /// Runs `up ...` or `host ...`, and returns once the node is ready.
    #[track_caller]
    pub fn start(&mut self, args: &str) {
        self.start_with(args, |_| {});
    }

    /// Like [`start`](Self::start), with a last word on the command.
    #[track_caller]
    pub fn start_with(&mut self, args: &str, adjust: impl FnOnce(&mut Command)) {
        if let Err(said) = self.try_start(args, adjust) {
            panic!("{} did not start: {said}", self.name);
        }
    }

    /// The error is what it printed in place of its ready line.
    #[track_caller]
    pub fn try_start(&mut self, args: &str, adjust: impl FnOnce(&mut Command)) -> Result<(), Value> {
        assert!(self.running.is_none(), "{} is running", self.name);
        assert!(
            self.place.is_some() || ["--listen", "@", "--join"].iter().any(|flag| args.contains(flag)),
            "it would listen on every interface"
        );
        let log = File::options().create(true).append(true).open(self.dir.with_added_extension("log"));
        let mut command = self.command(self.place.as_ref(), &format!("{args} --name {}", self.name));
        command.envs(self.disk.iter().flat_map(FaultyDisk::variables));
        adjust(command.env(NODE_MARK, &self.dir).stderr(log.expect("the log can be opened")));
        let ready = self.running.insert(Lines::of(&mut command)).next().unwrap_or_default();
        if ready["id"] != self.id {
            self.running = None;
            return Err(ready);
        }
        self.listen = serde_json::from_value(ready["listen"].clone()).expect("`listen` is a list");
        self.args = args.to_owned();
        Ok(())
    }

    /// Starts it as it was last started, on the port that it had.
    #[track_caller]
    pub fn restart(&mut self) {
        let again = |arg: &str| if arg.ends_with(":0") { self.addr() } else { arg.to_owned() };
        self.start(&self.args.split_whitespace().map(again).collect::<Vec<_>>().join(" "));
    }

    /// Its first address, as `ip:port`.
    pub fn addr(&self) -> String {
        let parts: Vec<_> = self.listen[0].split('/').collect();
        format!("{}:{}", parts[2], parts[4])
    }

    /// `ID@ADDR`, for the `--controller` of a host that dials out.
    pub fn contact(&self) -> String {
        format!("{}@{}", self.id, self.addr())
    }

    /// What it has written to standard error, over all its starts.
    pub fn log(&self) -> String {
        fs::read_to_string(self.dir.with_added_extension("log")).unwrap_or_default()
    }

    fn command(&self, place: Option<&Place>, args: &str) -> Command {
        let (own, rest) = args.split_at(args.find(" -- ").unwrap_or(args.len()));
        let mut command = self.fleet.command(place, own);
        command.arg("--json").arg("--dir").arg(&self.dir).args(rest.split_whitespace());
        command
    }

    /// Runs a command on its directory, with `--json`.
    pub fn run(&self, args: &str) -> Outcome {
        Outcome::of(&mut self.command(None, args))
    }

    /// A command on its directory, without `--json`. Its last words are passed as they are.
    pub fn plain(&self, args: &str, last: &[&str]) -> Command {
        let mut command = self.fleet.command(None, "");
        command.arg("--dir").arg(&self.dir).args(args.split_whitespace()).args(last);
        command
    }

    /// Runs a command with this on its standard input.
    pub fn feed(&self, args: &str, input: impl AsRef<[u8]>) -> Outcome {
        let mut file = tempfile::tempfile().expect("there is a temporary directory");
        file.write_all(input.as_ref()).and_then(|()| file.rewind()).expect("it is writable");
        Outcome::of(self.command(None, args).stdin(file))
    }

    /// Runs a command that must succeed.
    #[track_caller]
    pub fn json(&self, args: &str) -> Value {
        self.run(args).json()
    }

    /// Starts a streaming command.
    pub fn stream(&self, args: &str) -> Lines {
        Lines::of(&mut self.command(None, args))
    }

    /// A token from `invite` with these flags.
    #[track_caller]
    pub fn invite(&self, flags: &str) -> String {
        self.json(&format!("invite {flags}"))["token"].as_str().expect("a token is text").to_owned()
    }

    /// Starts `forward` on a free port of loopback.
    #[track_caller]
    pub fn forward(&self, target: &str) -> (Lines, SocketAddr) {
        let mut command = self.stream(&format!("forward {target} 127.0.0.1:0"));
        let ready = command.next().unwrap_or_default();
        (
            command,
            serde_json::from_value(ready["listen"].clone())
                .unwrap_or_else(|_| panic!("`forward` said {ready}")),
        )
    }

    /// Lists a running host as `pinned`, and makes it a controller.
    #[track_caller]
    pub fn add_controller(&self, host: &Member) {
        self.json(&format!("peers add {} pinned {}", host.addr(), host.id));
        until_eq("healthy", || self.sees(host)["health"].clone());
        self.json(&format!("controllers add {}", host.name));
    }

    /// Makes these hosts the peer list, each by address and key, and waits until they are healthy.
    #[track_caller]
    pub fn trust<'a>(&self, hosts: impl IntoIterator<Item = &'a Member> + Copy) {
        let entries: String =
            hosts.into_iter().map(|host| format!("{} {}\n", host.addr(), host.id)).collect();
        self.fleet.write("trusted", if entries.is_empty() { "[]" } else { &entries });
        assert_eq!(column(&self.json("peers apply trusted")["failed"], "message"), [""; 0]);
        for host in hosts {
            until_eq("healthy", || self.sees(host)["health"].clone());
        }
    }

    /// This controller's row of `nodes` for another member, or null.
    #[track_caller]
    pub fn sees(&self, other: &Member) -> Value {
        let nodes = self.json("nodes");
        nodes.as_array().into_iter().flatten().find(|row| row["id"] == other.id).cloned().unwrap_or_default()
    }

    /// What it has sent on the TCP connections that others have open to it. It needs iproute2.
    pub fn bytes_served(&self) -> u64 {
        let filter = format!("sport = :{}", self.addr().rsplit(':').next().expect("it has a port"));
        let ss = Path::new("ss");
        let mut command = self.place.as_ref().map_or_else(|| Command::new(ss), |place| place.command(ss));
        let sockets = Outcome::of(command.args(["-tinH", &filter])).text();
        sockets
            .split_whitespace()
            .filter_map(|field| field.strip_prefix("bytes_acked:")?.parse::<u64>().ok())
            .sum()
    }

    /// The node's own process.
    pub fn process(&self) -> Process {
        self.running.as_ref().expect("it is running").process()
    }

    /// Everything that its instances and their checks have running.
    pub fn workers(&self) -> Vec<Process> {
        self.marked(&[INSTANCE_MARK])
    }

    /// The node, its keepers and its workers.
    pub fn processes(&self) -> Vec<Process> {
        self.marked(&[NODE_MARK, INSTANCE_MARK])
    }

    fn marked(&self, marks: &[&str]) -> Vec<Process> {
        let ours = |(key, value): (&String, &String)| {
            marks.contains(&key.as_str()) && Path::new(value).starts_with(&self.dir)
        };
        Process::all().into_iter().filter(|process| process.env().iter().any(ours)).collect()
    }

    /// Whether it was started, and has not ended since.
    pub fn is_running(&self) -> bool {
        self.running.as_ref().is_some_and(|node| node.process().is_running())
    }

    /// Powers it off, loses what its faulty disk had not synced or, if `torn`, half of that, and heals the disk.
    pub fn cut_power(&mut self, torn: bool) {
        self.power_off();
        self.disk().lose_unsynced(torn);
        self.disk().heal();
    }

    /// SIGKILL to the node alone.
    pub fn kill(&mut self) {
        self.running = None;
    }

    /// SIGTERM to the node, which must exit with 0.
    #[track_caller]
    pub fn terminate(&mut self) {
        self.process().signal(Signal::TERM);
        assert_eq!(self.exited(), Some(0));
    }

    /// Waits for the node to end by itself, and returns its exit status.
    #[track_caller]
    pub fn exited(&mut self) -> Option<i32> {
        self.running.take().expect("it is running").status()
    }

    /// SIGSTOP to the node alone.
    pub fn freeze(&self) {
        self.process().signal(Signal::STOP);
        until("the node to freeze", || self.process().status("State").filter(|state| state.starts_with('T')));
    }

    pub fn thaw(&self) {
        self.process().signal(Signal::CONT);
    }

    /// SIGKILL to all its processes, as when a machine loses power.
    pub fn power_off(&mut self) {
        self.kill();
        // A process shows no environment in the middle of `exec`, so one empty look proves nothing.
        let mut empty_looks = 0;
        while empty_looks < 2 {
            let found = self.processes();
            // Stopped first, so that no keeper lives to record its command's end.
            for signal in [Signal::STOP, Signal::KILL] {
                for process in &found {
                    process.signal(signal);
                }
            }
            empty_looks = if found.is_empty() { empty_looks + 1 } else { 0 };
            std::thread::sleep(std::time::Duration::from_millis(5));
        }
    }
}

impl Drop for Member {
    fn drop(&mut self) {
        self.power_off();
        if std::thread::panicking() {
            let log = self.log();
            let lines: Vec<_> = log.lines().collect();
            let tail = lines[lines.len().saturating_sub(30)..].join("\n");
            eprintln!("--- {} ({})\n{tail}", self.name, self.id);
        }
    }
}

/// The position of the controller that leads, once one of those that are running says so of itself.
#[track_caller]
pub fn leader(controllers: &[Member]) -> usize {
    until("a leader", || {
        controllers.iter().position(|member| {
            let listed =
                member.running.as_ref().map(|_| member.run("controllers ls").stdout).unwrap_or_default();
            let listed: Vec<Value> = serde_json::from_str(&listed).unwrap_or_default();
            listed.iter().any(|row| row["id"] == member.id && row["leader"] == true)
        })
    })
}
