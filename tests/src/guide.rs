//! Follows a guide in the manual, by doing what its blocks of code say.
//!
//! | A block | Is |
//! |---|---|
//! | `sh` | Run by bash. A first line `# on b` names the machine, and with `leave it running` it gets a terminal of its own |
//! | `text` | Lines that the block before must have printed |
//! | `rust PATH` | A part of that file of the checkout |
//! | Any other language, and a `PATH` | Saved as that file |
//!
//! Each machine has its own state directory. They share the working directory, so no file has to be copied.

use std::fs;
use std::os::unix::process::CommandExt;
use std::path::{Path, PathBuf};
use std::process::{Child, Command, Stdio};
use std::time::{Duration, Instant};

use rustix::process::{Pid, Signal, kill_process_group};

use crate::{Fleet, Network, Outcome};

/// For one block, which may have to compile something.
const PATIENCE: Duration = Duration::from_secs(600);
const MACHINES: [&str; 3] = ["a", "b", "c"];

/// Someone who follows a guide. When dropped, they stop all that they have started.
#[derive(Debug)]
pub struct Reader {
    fleet: Fleet,
    /// Without one, every machine is this one.
    network: Option<Network>,
    dir: PathBuf,
    terminals: Vec<Child>,
}

impl Reader {
    /// The fleet must be [confined](Fleet::confined), which gives the command its name.
    pub fn new(fleet: Fleet, dir: &Path) -> Self {
        Self { fleet, network: None, dir: dir.into(), terminals: Vec::new() }
    }

    /// Gives each machine a network namespace, which needs root.
    pub fn on_three_machines(fleet: Fleet) -> Self {
        Self { network: Some(Network::new(3)), dir: fleet.path(""), fleet, terminals: Vec::new() }
    }

    pub fn follow(&mut self, guide: &str) {
        let checkout = Path::new(env!("CARGO_MANIFEST_DIR")).join("..");
        let page = fs::read_to_string(checkout.join("docs/guides").join(guide)).expect("it is a guide");
        let mut printed = String::new();
        for block in page.split("```").skip(1).step_by(2) {
            let (info, text) = block.split_once('\n').expect("a block has lines");
            let (language, named) = info.split_once(' ').unwrap_or((info, ""));
            match language {
                "sh" => printed = self.run(text),
                "text" => {
                    for line in text.lines() {
                        assert!(printed.contains(line), "`{line}` is not in:\n{printed}");
                    }
                }
                "rust" => {
                    let source = fs::read_to_string(checkout.join(named)).expect("it names its file");
                    assert!(source.contains(text), "{guide} differs from {named}");
                }
                _ => {
                    let path = self.dir.join(named);
                    fs::create_dir_all(path.parent().expect("it is a file")).expect("it is writable");
                    fs::write(path, text).expect("it is writable");
                }
            }
        }
    }

    /// Returns what it printed. One that is left running has only to print its first line.
    fn run(&mut self, script: &str) -> String {
        let first_line = script.lines().next().expect("a block is not empty");
        let is_named = |machine: &&str| first_line.starts_with(&format!("# on {machine}"));
        let mut shell = self.shell(MACHINES.iter().position(is_named).unwrap_or(0), script);
        if !first_line.contains("leave it running") {
            let outcome = Outcome::within(PATIENCE, &mut shell);
            assert_eq!(outcome.status, Some(0), "{script}{outcome:#?}");
            return outcome.stdout + &outcome.stderr;
        }
        let screen = self.fleet.path(&format!("terminal-{}", self.terminals.len()));
        shell.stdout(fs::File::create(&screen).expect("it is writable")).process_group(0);
        self.terminals.push(shell.spawn().expect("bash starts"));
        let terminal = self.terminals.last_mut().expect("it was just opened");
        let began = Instant::now();
        loop {
            let printed = fs::read_to_string(&screen).expect("it is text");
            if printed.contains('\n') {
                return printed;
            }
            assert!(terminal.try_wait().expect("it is our child").is_none(), "{script}has ended");
            assert!(began.elapsed() < PATIENCE, "{script}prints nothing");
            std::thread::sleep(Duration::from_millis(20));
        }
    }

    fn shell(&self, machine: usize, script: &str) -> Command {
        let bash = Path::new("bash");
        let mut shell = match &self.network {
            Some(network) => network.place(machine).command(bash),
            None => Command::new(bash),
        };
        shell.args(["-eo", "pipefail", "-c", script]).current_dir(&self.dir).stdin(Stdio::null());
        // What cargo tells a test about its package would have the guide's cargo build some crates again.
        for (name, _) in std::env::vars() {
            if ["MOORLINE_", "CARGO_PKG_", "CARGO_MANIFEST_"].iter().any(|start| name.starts_with(start)) {
                shell.env_remove(name);
            }
        }
        let path = std::env::var("PATH").expect("there is a PATH");
        shell.env("PATH", format!("{}:{path}", self.fleet.path("").display()));
        shell.env("XDG_STATE_HOME", self.fleet.path(MACHINES[machine]));
        shell
    }
}

impl Drop for Reader {
    fn drop(&mut self) {
        // After a failure, instances may still run, and they would outlive their nodes.
        for machine in 0..MACHINES.len() {
            Outcome::of(&mut self.shell(machine, "moorline down"));
        }
        for terminal in &mut self.terminals {
            let _ = kill_process_group(Pid::from_child(terminal), Signal::KILL);
            let _ = terminal.wait();
        }
    }
}
