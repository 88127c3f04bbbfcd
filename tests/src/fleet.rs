//! A scratch directory, and the command that runs in it.

use std::fs;
use std::os::unix::fs::PermissionsExt;
use std::path::{Path, PathBuf};
use std::process::{Command, Stdio};
use std::sync::Arc;
use std::time::Duration;

use tempfile::TempDir;

use crate::{Member, Outcome, Place};

/// Commands run in its directory, so they can name its files by relative paths. Their arguments are
/// one string, split at spaces. The directory goes when the last clone and the last member have gone.
#[derive(Clone, Debug)]
pub struct Fleet {
    program: PathBuf,
    root: Arc<TempDir>,
    /// Otherwise its nodes have `--isolation none`, so that work can be watched through files in the directory.
    confined: bool,
    slow_syncs: Option<Duration>,
}

impl Fleet {
    /// Pass `env!("CARGO_BIN_EXE_moorline-under-test")`, which only a test or a benchmark can read.
    pub fn new(program: impl Into<PathBuf>) -> Self {
        let temp = std::env::temp_dir().canonicalize().expect("there is a temporary directory");
        let root =
            tempfile::Builder::new().prefix("moorline-test-").tempdir_in(temp).expect("it is writable");
        Self { program: program.into(), root: Arc::new(root), confined: false, slow_syncs: None }
    }

    /// A fleet whose nodes have the default isolation. Any user can read its directory, and run the copy of the program
    /// there. It is not under `/tmp`, which confined work would not see in any case.
    pub fn confined(program: &Path) -> Self {
        let root =
            tempfile::Builder::new().prefix("moorline-test-").tempdir_in("/var/tmp").expect("it is writable");
        fs::set_permissions(root.path(), fs::Permissions::from_mode(0o755)).expect("it is ours");
        let copy = root.path().join("moorline");
        // Not by this process: a descriptor open for writing, caught in another test's fork, would make it unrunnable.
        Outcome::of(Command::new("cp").args([program, &copy])).text();
        Self { program: copy, root: Arc::new(root), confined: true, slow_syncs: None }
    }

    /// The same directory, with another program.
    pub fn with_program(&self, program: &Path) -> Self {
        Self { program: program.into(), ..self.clone() }
    }

    /// Each sync of its nodes takes this much longer.
    pub fn with_slow_syncs(self, delay: Duration) -> Self {
        Self { slow_syncs: Some(delay), ..self }
    }

    pub fn program(&self) -> &Path {
        &self.program
    }

    pub fn path(&self, name: &str) -> PathBuf {
        self.root.path().join(name)
    }

    pub fn write(&self, name: &str, contents: impl AsRef<[u8]>) -> PathBuf {
        fs::write(self.path(name), contents).expect("the file can be written");
        self.path(name)
    }

    /// A file's lines; none if it is missing.
    pub fn lines(&self, name: &str) -> Vec<String> {
        fs::read_to_string(self.path(name)).unwrap_or_default().lines().map(str::to_owned).collect()
    }

    /// Runs a command that needs no node.
    pub fn run(&self, args: &str) -> Outcome {
        Outcome::of(&mut self.command(None, args))
    }

    /// A node with a key and a directory of this name, which has not been started.
    pub fn member(&self, name: &str) -> Member {
        Member::new(self.clone(), name)
    }

    /// A directory with no node, which has logged in as an operator whom `controller` invited with these flags.
    #[track_caller]
    pub fn operator(&self, name: &str, controller: &Member, flags: &str) -> Member {
        let operator = self.member(name);
        operator.json(&format!("login {}", controller.invite(&format!("--operator --name {name} {flags}"))));
        operator
    }

    /// A running controller on loopback.
    #[track_caller]
    pub fn up(&self, name: &str, flags: &str) -> Member {
        self.member(name).started(&format!("up --listen 127.0.0.1:0 {flags}"))
    }

    /// A running host that obeys `controller`, and waits on loopback to be dialled. It is not listed.
    #[track_caller]
    pub fn host(&self, name: &str, controller: &Member, flags: &str) -> Member {
        self.member(name)
            .started(&format!("host --listen 127.0.0.1:0 --controller {} {flags}", controller.id))
    }

    /// A running host that has joined with an invitation, and only dials out unless `flags` say otherwise.
    #[track_caller]
    pub fn joined(&self, name: &str, controller: &Member, flags: &str) -> Member {
        self.member(name).started(&format!("host --join {} {flags}", controller.invite("")))
    }

    /// A controller that runs no work, and healthy `paired` hosts `h0`, `h1`, ... with these flags.
    #[track_caller]
    pub fn cluster<const N: usize>(&self, flags: [&str; N]) -> (Member, [Member; N]) {
        let controller = self.up("controller", "--no-host");
        let hosts = std::array::from_fn(|n| self.host(&format!("h{n}"), &controller, flags[n]));
        controller.trust(&hosts);
        (controller, hosts)
    }

    /// Controllers `c0`, `c1`, ..., each with its own host.
    #[track_caller]
    pub fn controllers(&self, count: usize) -> Vec<Member> {
        let mut all = vec![self.up("c0", "")];
        for number in 1..count {
            let host = self.host(&format!("c{number}"), &all[0], "");
            all[0].add_controller(&host);
            all.push(host);
        }
        all
    }

    pub(crate) fn command(&self, place: Option<&Place>, args: &str) -> Command {
        let mut command = place.map_or_else(|| Command::new(&self.program), |p| p.command(&self.program));
        command.args(args.split_whitespace()).current_dir(self.root.path()).stdin(Stdio::null());
        // No command may reach the state directory of whoever runs the tests.
        command
            .env_remove("MOORLINE_JOIN")
            .env_remove("MOORLINE_LOGIN")
            .env_remove("MOORLINE_CLUSTER")
            .env("MOORLINE_DIR", self.path("default"))
            .env("TMPDIR", self.root.path());
        command.envs(self.slow_syncs.into_iter().flat_map(crate::faulty_disk::slow_syncs));
        if self.confined {
            command.env_remove("MOORLINE_ISOLATION");
        } else {
            command.env("MOORLINE_ISOLATION", "none");
        }
        command
    }
}
