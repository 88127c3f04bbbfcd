//! The command line's grammar.

use std::net::SocketAddr;
use std::path::PathBuf;
use std::time::Duration;

use clap::{Parser, Subcommand};
use moorline::{Isolation, NodeId, Protection, Tier, parse_duration, parse_size};

use crate::actors::{ActorVerb, StateVerb};
use crate::admission::AdmissionVerb;
use crate::apply::FileVerb;
use crate::cluster::ClusterFlags;
use crate::cutovers::CutoverVerb;
use crate::exec::Exec;
use crate::http::address;
use crate::images::ImageVerb;
use crate::instances::InstanceVerb;
use crate::jobs::JobVerb;
use crate::label::label;
use crate::nodes::{NodeVerb, TimingFlags};
use crate::operators::{ClustersVerb, OperatorsVerb};
use crate::packages::{Pack, PackageVerb};
use crate::placement::PlacementVerb;
use crate::schedules::ScheduleVerb;
use crate::secrets::SecretVerb;
use crate::services::ServiceVerb;
use crate::sim::SimVerb;
use crate::volumes::VolumeVerb;
use crate::workloads::WorkloadVerb;

/// Run work on a fleet of machines, with no server beside it.
#[derive(Debug, Parser)]
#[command(name = "moorline", version, after_help = "Start with `moorline demo`.")]
pub struct Args {
    #[command(flatten)]
    pub cluster: ClusterFlags,
    /// Print one JSON value, or one a line from a streaming command
    #[arg(long, global = true)]
    pub json: bool,
    /// Read without a quorum. What is shown may be out of date
    #[arg(long, global = true)]
    pub stale: bool,
    #[command(subcommand)]
    pub verb: Verb,
}

#[derive(Debug, Subcommand)]
pub enum Verb {
    /// Run a controller and three hosts on loopback, and show what they do
    Demo {
        /// A workload file to place instead of the built-in one
        file: Option<PathBuf>,
    },
    /// Show the node's identity, creating it if needed
    Id {
        /// Make a cloned machine a new node, with no controller and no work
        #[arg(long)]
        reset: bool,
    },
    /// Run a controller with its own host, and apply workload files
    Up(Up),
    /// Run a host
    Host(Host),
    /// Print a new secret for `up --members`
    ClusterSecret,
    /// Stop the running node and every instance on it
    Down {
        /// First have its work and its leadership moved away, as for an upgrade. Work that cannot move carries on
        #[arg(long)]
        hand_over: bool,
        /// How long to wait for that
        #[arg(long, value_name = "TIME", default_value = "1m", requires = "hand_over", value_parser = parse_duration)]
        timeout: Duration,
    },
    /// Check, apply, edit or show the peer list
    #[command(subcommand)]
    Peers(PeersVerb),
    #[command(flatten)]
    Admission(AdmissionVerb),
    /// List every known node
    Nodes,
    /// Show, label, drain, disable, enable, retire or revoke a node
    #[command(subcommand)]
    Node(NodeVerb),
    /// List, add or remove controllers, or recover from a lost quorum
    #[command(subcommand)]
    Controllers(ControllersVerb),
    /// Write an encrypted backup of all but the volumes, or check one
    Backup(Backup),
    /// Fill a new state directory from a backup, as the cluster's only controller
    Restore {
        /// The backup
        file: PathBuf,
        /// The file with the key that the backup is sealed to
        #[arg(long, value_name = "FILE")]
        recovery_key: PathBuf,
        #[command(flatten)]
        epoch: Epoch,
    },
    #[command(flatten)]
    Workload(WorkloadVerb),
    #[command(flatten)]
    File(FileVerb),
    #[command(flatten)]
    Instance(InstanceVerb),
    /// Run a command inside an instance, in its confinement and with its variables
    Exec(Exec),
    /// Operate a cluster from this directory, with a key of its own. --cluster names it
    Login {
        /// What `moorline invite --operator` printed [default: read it from standard input]
        token: Option<String>,
    },
    /// List, choose or forget the clusters that this directory has logged in to
    #[command(subcommand)]
    Clusters(ClustersVerb),
    /// List or revoke the remote operators
    #[command(subcommand)]
    Operators(OperatorsVerb),
    #[command(flatten)]
    Placement(PlacementVerb),
    #[command(flatten)]
    Service(ServiceVerb),
    /// Submit, follow or cancel work that runs to completion
    #[command(subcommand)]
    Job(JobVerb),
    /// Apply, list, pause or remove jobs that are made again and again
    #[command(subcommand)]
    Schedule(ScheduleVerb),
    /// Call an actor
    #[command(subcommand)]
    Actor(ActorVerb),
    /// List or delete the state that tasks and actors keep
    #[command(subcommand)]
    State(StateVerb),
    /// Make a signed package of a directory
    Pack(Pack),
    /// Verify, list or revoke packages
    #[command(subcommand)]
    Package(PackageVerb),
    /// List or revoke container images
    #[command(subcommand)]
    Image(ImageVerb),
    /// Set, list or remove secrets, or rotate the key that they are under
    #[command(subcommand)]
    Secret(SecretVerb),
    /// List, move, export, import or remove volumes, and take and restore their snapshots
    #[command(subcommand)]
    Volume(VolumeVerb),
    /// Move many volumes and workloads as one plan
    #[command(subcommand)]
    Cutover(CutoverVerb),
    /// Show or set how patient the cluster is with silent hosts
    Timing(TimingFlags),
    /// Show or verify the audit log
    Audit(Audit),
    /// Print events as they happen
    Events,
    /// Serve a live, read-only page about the cluster, and print its address
    Ui {
        /// An address or a port on loopback [default: any free port]
        #[arg(long, value_name = "ADDR", default_value = "0", hide_default_value = true, value_parser = address)]
        listen: SocketAddr,
    },
    /// Print readings for Prometheus, or serve them
    Metrics {
        /// Serve them at /metrics, to whoever can reach this address. A bare port is on loopback
        #[arg(long, value_name = "ADDR", value_parser = address)]
        listen: Option<SocketAddr>,
    },
    /// Check ports, permissions, reachability, versions and the quorum. It changes nothing
    Doctor {
        /// If no node is running, the address that one is to listen on
        #[arg(long, value_name = "ADDR", default_value = "0.0.0.0:7420", value_parser = address)]
        listen: SocketAddr,
    },
    /// Print a script that has a shell complete these commands
    Completions {
        /// The shell
        #[arg(ignore_case = true)]
        shell: clap_complete::Shell,
    },
    /// Run the deterministic simulator
    #[command(subcommand)]
    Sim(SimVerb),
}

#[derive(Debug, Subcommand)]
pub enum ControllersVerb {
    /// Show the controllers, and which one leads
    Ls,
    /// Make a running, pinned host a controller too, and wait until it votes
    Add {
        node: String,
        /// Stop waiting after this long. It goes on joining
        #[arg(long, value_name = "TIME", default_value = "5m", value_parser = parse_duration)]
        timeout: Duration,
    },
    /// Make a controller only a host again, even if it is dead or leads
    #[command(alias = "rm")]
    Remove {
        node: String,
        /// Stop waiting after this long. It goes on leaving
        #[arg(long, value_name = "TIME", default_value = "1m", value_parser = parse_duration)]
        timeout: Duration,
    },
    /// Make this stopped controller the only one, when the others are gone for good
    Recover {
        #[command(flatten)]
        epoch: Epoch,
        /// Even if the others have a quorum. They give up all that this one has missed
        #[arg(long)]
        force: bool,
    },
}

#[derive(Debug, clap::Args)]
pub struct Epoch {
    /// The new recovery epoch, if hosts have already seen the next one
    #[arg(long, value_name = "N")]
    pub epoch: Option<u32>,
}

#[derive(Debug, clap::Args)]
pub struct Backup {
    /// The backup
    pub file: PathBuf,
    /// The recovery key's file, which the first backup makes, or just the key's public half
    #[arg(long, value_name = "FILE|ID", required_unless_present = "verify")]
    pub recovery_key: Option<PathBuf>,
    /// Make that file if it is missing, although earlier backups have another key
    #[arg(long, conflicts_with = "verify")]
    pub new_key: bool,
    /// Check the backup instead, with no node running
    #[arg(long)]
    pub verify: bool,
}

#[derive(Debug, clap::Args)]
pub struct Up {
    /// Workload files, or folders of them, to apply
    pub files: Vec<PathBuf>,
    /// Run no work on this node
    #[arg(long)]
    pub no_host: bool,
    /// Form a cluster with the machines at these addresses, which become its controllers. One that is not listed joins as a host
    #[arg(long, value_name = "ADDR,...", value_delimiter = ',')]
    pub members: Vec<String>,
    /// The file with what `moorline cluster-secret` printed
    #[arg(long, value_name = "FILE")]
    pub cluster_secret_file: Option<PathBuf>,
    #[command(flatten)]
    pub node: NodeFlags,
}

#[derive(Debug, clap::Args)]
pub struct Host {
    /// A controller to obey; with an address, the host dials it. Repeatable, and remembered
    #[arg(long, value_name = "ID[@ADDR]")]
    pub controller: Vec<String>,
    /// Join a cluster with a token from `moorline invite` or `moorline join-secret`. Remembered
    #[arg(long, value_name = "TOKEN", env = "MOORLINE_JOIN", hide_env_values = true)]
    pub join: Option<String>,
    /// The same, from a file, which keeps the token out of the process list
    #[arg(long, value_name = "FILE")]
    pub join_file: Option<PathBuf>,
    #[command(flatten)]
    pub node: NodeFlags,
}

#[derive(Debug, clap::Args)]
pub struct NodeFlags {
    /// The node's name [default: the machine's]
    #[arg(long)]
    pub name: Option<String>,
    /// An address to listen on. Repeatable [default: port 7420 of every address, unless a host dials out]
    #[arg(long, value_name = "ADDR")]
    pub listen: Vec<String>,
    /// Where others dial this node [default: where it listens]
    #[arg(long, value_name = "ADDR")]
    pub advertise: Option<String>,
    /// A peer file to apply whenever it changes, while this node is a controller
    #[arg(long, value_name = "FILE")]
    pub peers: Option<PathBuf>,
    /// The version of what is installed here, which rules see as app.version
    #[arg(long, value_name = "VERSION")]
    pub app_version: Option<String>,
    /// A label for workloads' rules. Repeatable
    #[arg(long, value_name = "KEY=VALUE", value_parser = label)]
    pub label: Vec<(String, String)>,
    /// Override what was probed, as in cpu=4,memory=8GiB,slots=2
    #[arg(long)]
    pub capacity: Vec<String>,
    /// What the host keeps for itself [default: cpu=0.1,memory=256MiB of what was probed]
    #[arg(long, value_name = "CAPACITY")]
    pub reserve: Vec<String>,
    /// Declare a GPU that nvidia-smi does not find, as in model=m3,memory=24GiB; also id= or count=. Repeatable
    #[arg(long)]
    pub gpu: Vec<String>,
    /// How far to confine processes that name no level: none, standard or strict [default: standard]
    #[arg(long, value_name = "LEVEL", env = "MOORLINE_ISOLATION")]
    pub isolation: Option<Isolation>,
    /// Run no process with less isolation than this
    #[arg(long, value_name = "LEVEL")]
    pub min_isolation: Option<Isolation>,
    /// Run every process as this user, whatever it asks for
    #[arg(long, value_name = "USER")]
    pub run_as: Option<String>,
    /// How many jobs to run at once, from 1 to 64 [default: one for each CPU]
    #[arg(long, value_name = "N")]
    pub concurrency: Option<u32>,
    /// Run a package only if this key, or another that is given, has signed it. Repeatable
    #[arg(long, value_name = "KEY")]
    pub trust_signer: Vec<NodeId>,
    /// Refuse bare commands, `moorline exec`, and variables that a package does not name
    #[arg(long)]
    pub packages_only: bool,
    /// Refuse `moorline exec` in this node's instances
    #[arg(long)]
    pub no_exec: bool,
    /// Pass on the instances' lines: to journald, or as JSON lines to tcp:HOST:PORT, unix:SOCKET or file:PATH
    #[arg(long, value_name = "SINK")]
    pub ship_logs: Option<String>,
    /// The most that unpacked packages may take [default: 10GiB]
    #[arg(long, value_name = "SIZE", value_parser = parse_size)]
    pub package_cache: Option<u64>,
    /// Drop a setting that is remembered from an earlier start: run-as, isolation, min-isolation,
    /// packages-only, no-exec, trust-signer, no-host, listen, capacity, reserve, concurrency, package-cache or admit. Repeatable
    #[arg(long, value_name = "SETTING", value_delimiter = ',')]
    pub lift: Vec<Protection>,
    /// Let the operator adopt directories below this one as volumes
    #[arg(long, value_name = "DIR")]
    pub adopt_under: Option<PathBuf>,
    /// Announce this node on the local network, and show the hosts found there
    #[arg(long)]
    pub mdns: bool,
    /// Find nodes, and be found, through the node at this address. Repeatable
    #[arg(long, value_name = "ADDR")]
    pub bootstrap: Vec<String>,
    /// How long the leader should wait for this node after SIGINT or SIGTERM [default: 30s]
    #[arg(long, value_name = "TIME", value_parser = parse_duration)]
    pub restart_grace: Option<Duration>,
    /// Serve /metrics for Prometheus, to whoever can reach this address. A bare port is on loopback
    #[arg(long, value_name = "ADDR", value_parser = address)]
    pub metrics: Option<SocketAddr>,
    /// A TOML or JSON file with settings that no flag gives
    #[arg(long, value_name = "FILE")]
    pub config: Option<PathBuf>,
}

#[derive(Debug, Subcommand)]
pub enum PeersVerb {
    /// Read a peer file, with no node running
    Check {
        /// The peer file: TOML, JSON or plain text
        file: PathBuf,
    },
    /// Replace the peer list, and sync. Peers that do not answer are retried
    Apply {
        /// The peer file: TOML, JSON or plain text
        file: PathBuf,
        /// Also demote the invited hosts that the file does not name
        #[arg(long)]
        prune_invited: bool,
        /// Only show the tier changes that need no dial
        #[arg(long)]
        dry_run: bool,
    },
    /// Add an entry, or replace the one for its address
    Add {
        /// As a line of a peer file: an address, a key or both, and perhaps a tier. A node that
        /// `moorline nodes` shows stands for its key
        #[arg(required = true, num_args = 1..=3, value_name = "ADDR|NODE [TIER] [KEY]")]
        words: Vec<String>,
        /// discovered, paired or pinned [default: paired]
        #[arg(long)]
        tier: Option<Tier>,
        /// Give the tier to this key only
        #[arg(long)]
        key: Option<NodeId>,
    },
    /// Remove an entry, or an invited host. An address stays bound to its key
    #[command(alias = "rm")]
    Remove {
        /// An entry's address, or a node for every entry that resolves to it
        #[arg(value_name = "ADDR|NODE")]
        which: String,
    },
    /// Drop an address's binding, so that the next key to answer there is trusted
    Forget {
        /// The address
        addr: String,
    },
    /// Show the list, and what each entry resolves to
    Ls,
}

#[derive(Debug, clap::Args)]
pub struct Audit {
    /// Only the records after this position
    #[arg(long, value_name = "SEQ", default_value_t = 0)]
    pub after: u64,
    #[command(subcommand)]
    pub verb: Option<AuditVerb>,
}

#[derive(Debug, Subcommand)]
pub enum AuditVerb {
    /// Check every hash and signed checkpoint
    Verify,
}
