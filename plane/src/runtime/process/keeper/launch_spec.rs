//! What a keeper is told to run. It goes only to a keeper that has just been started, so it can change freely.

use std::collections::BTreeMap;
use std::ffi::OsString;
use std::net::SocketAddrV4;
use std::path::PathBuf;
use std::time::Duration;

use moorline_kernel::base::Name;
use moorline_kernel::model::{Isolation, Limits, Ports, Secrets, Signal};
use moorline_kernel::port::{LeaseEnd, RunId};
use serde::{Deserialize, Serialize};

#[derive(Clone, Debug, Serialize, Deserialize)]
pub(crate) struct LaunchSpec {
    pub run: RunId,
    pub ports: Ports,
    pub program: Program,
    pub bounds: Bounds,
    pub stop_signal: Signal,
    pub grace: Duration,
    pub lease: Option<LeaseEnd>,
    /// It is started again however it ends, so its exit status decides nothing.
    pub stays: bool,
    /// An instance has directories, and a listener as the keeper's standard output. A check has neither.
    pub dirs: Option<Dirs>,
    /// It is an operator's command. Its three standard files wait on the keeper's standard output, which is a socket.
    pub attached: Option<Attached>,
}

#[derive(Clone, Copy, Debug, PartialEq, Serialize, Deserialize)]
pub(crate) enum Attached {
    Pipes,
    Terminal,
}

/// The process itself.
#[derive(Clone, Debug, Default, Serialize, Deserialize)]
pub(crate) struct Program {
    pub args: Vec<String>,
    pub env: BTreeMap<String, OsString>,
    /// Further variables.
    pub secrets: Secrets,
    pub home: OsString,
    /// Absent if it is the node's own.
    pub account: Option<Account>,
    pub capabilities: Vec<String>,
    /// The ports that lead to its targets. The keeper holds them open, and lends them to whichever node is running.
    pub proxies: Vec<(Name, u16)>,
    /// Absent if it is not confined.
    pub walls: Option<Walls>,
}

#[derive(Clone, Debug, Serialize, Deserialize)]
pub(crate) struct Account {
    pub name: String,
    pub uid: u32,
    pub gid: u32,
    pub groups: Vec<u32>,
    pub shell: String,
    /// Whether the system's list of users has it.
    pub listed: bool,
}

#[derive(Clone, Debug, Default, Serialize, Deserialize)]
pub(crate) struct Walls {
    pub strict: bool,
    pub layers: Layers,
    /// The state directory.
    pub state: OsString,
    /// Other directories that hold others' files.
    pub hidden: Vec<OsString>,
    /// Its own directories, which it may read, and those that it may write to as well.
    pub readable: Vec<OsString>,
    pub own: Vec<OsString>,
    /// As the workload names them.
    pub writable: Vec<OsString>,
    /// What it sees as `/tmp`.
    pub tmp: Option<OsString>,
    /// Its keeper's socket, which lies in one of its own directories.
    pub socket: Option<OsString>,
    /// The most that `/dev/shm` may hold.
    pub shared_memory: Option<u64>,
    pub gpus: Vec<String>,
    /// The ports that lead into a private network.
    pub published: Vec<Published>,
    /// A check runs in the namespaces of its instance.
    pub beside: Option<Pids>,
    /// With one, it sees nothing of the host's but what that lists.
    pub container: Option<Container>,
}

#[derive(Clone, Copy, Debug, Serialize, Deserialize)]
pub(crate) struct Published {
    pub outer: u16,
    pub inner: u16,
    /// Otherwise it is opened only on loopback.
    pub is_public: bool,
}

#[derive(Clone, Debug, Serialize, Deserialize)]
pub(crate) struct Container {
    pub ids: Ids,
    /// The user and the group that it starts as.
    pub user: (u32, u32),
    /// From the top down.
    pub layers: Vec<PathBuf>,
    /// An empty directory, for what it changes of them.
    pub scratch: PathBuf,
    pub binds: Vec<Bind>,
    /// Its image names them as volumes, and so need not have them.
    pub directories: Vec<PathBuf>,
    /// Each replaces what the image has there. A file that is reached by a link can be replaced while it runs.
    pub links: Vec<(PathBuf, PathBuf)>,
    /// Where else in a private network its local proxies listen.
    pub targets: Vec<(Name, SocketAddrV4)>,
    pub hooks: Vec<Hook>,
}

/// Whose ids the users in a container have.
#[derive(Clone, Copy, Debug, PartialEq, Serialize, Deserialize)]
pub(crate) enum Ids {
    /// The node is root, and they are the machine's own.
    Root,
    /// Root is the node's user, and the others have these ranges of its subordinate ids, each a start and a count.
    Subordinate { uids: (u32, u32), gids: (u32, u32) },
    /// There is one user, who is the node's.
    One,
}

#[derive(Clone, Debug, Serialize, Deserialize)]
pub(crate) struct Bind {
    pub source: PathBuf,
    pub target: PathBuf,
    pub kind: BindKind,
}

#[derive(Clone, Copy, Debug, PartialEq, Serialize, Deserialize)]
pub(crate) enum BindKind {
    ReadOnly,
    Writable,
    Device,
    /// While it is empty, it gets the owner and the mode that the image has there, or else its user.
    Volume,
    /// It gets its user.
    Cache,
    /// It gets its user, with what is in it.
    Claim,
}

/// A program of the host's, which a device needs to have run on the container's root.
#[derive(Clone, Debug, Serialize, Deserialize)]
pub(crate) struct Hook {
    pub path: String,
    /// With its name first.
    pub args: Vec<String>,
    pub env: Vec<String>,
}

/// What a machine can confine a process with.
#[derive(Clone, Copy, Debug, Default, PartialEq, Serialize, Deserialize)]
pub(crate) struct Layers {
    /// For mounts, process ids and System V objects.
    pub namespaces: bool,
    /// Also for the network, with a root directory of its own.
    pub private_network: bool,
    /// The version of Landlock, or 0.
    pub landlock: u8,
    /// Each workload can have a uid of its own.
    pub uid: bool,
    pub seccomp: bool,
    pub containers: Option<Ids>,
}

#[derive(Clone, Copy, Debug, Serialize, Deserialize)]
pub(crate) struct Pids {
    pub keeper: i32,
    pub main: i32,
}

/// What the run may use.
#[derive(Clone, Debug, Default, Serialize, Deserialize)]
pub(crate) struct Bounds {
    pub memory: Option<u64>,
    pub limits: Limits,
    /// The group to make for it. Without one, the keeper measures.
    pub cgroup: Option<OsString>,
    /// What can be emptied without loss, and what cannot.
    pub scratch: Vec<OsString>,
    pub volumes: Vec<OsString>,
    /// The limit on processes and threads that applies if it names none. Only a confined run has it, and only such a run
    /// is kept from filling the disk.
    pub default_pids: Option<u64>,
}

#[derive(Clone, Debug, Serialize, Deserialize)]
pub(crate) struct Dirs {
    pub instance: OsString,
    pub logs: OsString,
}

impl Program {
    pub fn isolation(&self) -> Isolation {
        match &self.walls {
            None => Isolation::None,
            Some(walls) if walls.strict => Isolation::Strict,
            Some(_) => Isolation::Standard,
        }
    }

    pub fn container(&self) -> Option<&Container> {
        self.walls.as_ref()?.container.as_ref()
    }

    pub fn uid(&self) -> u32 {
        self.account.as_ref().map_or_else(|| rustix::process::geteuid().as_raw(), |account| account.uid)
    }
}

impl Bounds {
    pub fn pids(&self) -> Option<u64> {
        self.limits.pids.or(self.default_pids)
    }
}
