//! `doctor`. It changes nothing, and contacts only the node's own ports or, for a remote operator, the controllers.

use std::collections::BTreeMap;
use std::net::{SocketAddr, TcpListener, UdpSocket};
use std::os::unix::fs::MetadataExt;
use std::path::Path;
use std::process::ExitCode;
use std::time::Duration;

use moorline::{
    ControllerState, Error, ErrorCode, Health, Isolation, IsolationInfo, LocalInfo, NodeInfo, Plane, Result,
    Role, Status, Tier, VolumeInfo, VolumeState,
};
use serde::Serialize;
use serde_json::json;

use self::Verdict::{Failed, Fine, Warning};
use crate::cluster::Route;
use crate::output::{Output, size};
use crate::{operators, trouble};

/// Troubles, or names, that are spelled out.
const SHOWN: usize = 10;
const PATIENCE: Duration = Duration::from_secs(5);
const REMEDY: &str = "allow user namespaces or Landlock, run the node as root in /var/lib/moorline, or give it --isolation none";
const NO_QUORUM: &str =
    "start the other controllers; if they are gone for good, see `moorline controllers recover --help`";
const LOW_DISK: u64 = 1 << 30;
/// With less than this, a node has no room for its reserve and its stores to grow.
const FULL_DISK: u64 = 4 << 20;

#[derive(Clone, Copy, Debug, PartialEq, Serialize)]
#[serde(rename_all = "lowercase")]
enum Verdict {
    #[serde(rename = "ok")]
    Fine,
    Warning,
    Failed,
}

#[derive(Debug, Serialize)]
struct Finding {
    check: &'static str,
    status: Verdict,
    message: String,
    fix: Option<String>,
}

#[derive(Default)]
struct Findings(Vec<Finding>);

pub async fn run(route: Route, listen: SocketAddr, out: Output) -> ExitCode {
    let mut found = Findings::default();
    match &route {
        Route::Node(dir) => found.this_machine(dir, listen).await,
        remote => found.access(remote).await,
    }
    let failed = found.0.iter().find(|finding| finding.status == Failed);
    let mut value = json!({"ok": failed.is_none(), "checks": found.0});
    if let Some(finding) = failed {
        value["error"] = json!(Error::new(ErrorCode::Failed, &finding.message));
    }
    out.show(&value, || found.0.iter().map(describe).collect::<Vec<_>>().join("\n"));
    ExitCode::from(u8::from(failed.is_some()))
}

fn describe(Finding { check, status, message, fix }: &Finding) -> String {
    let status = match status {
        Fine => "ok",
        Warning => "warning",
        Failed => "FAILED",
    };
    let fix = fix.as_ref().map(|fix| format!("\n{:22}fix: {fix}", "")).unwrap_or_default();
    format!("{status:9}{check:13}{}{fix}", message.replace('\n', " "))
}

impl Findings {
    fn add(&mut self, check: &'static str, status: Verdict, message: impl ToString) {
        self.0.push(Finding { check, status, message: message.to_string(), fix: None });
    }

    /// For the last finding.
    fn fix(&mut self, fix: impl ToString) {
        self.0.last_mut().expect("a fix follows its finding").fix = Some(fix.to_string());
    }

    async fn access(&mut self, route: &Route) {
        let plane = match route.connect().await {
            Ok(plane) => plane,
            Err(error) => return self.add("access", Failed, error),
        };
        match plane.stale().whoami().await {
            Ok(me) => self.add("access", Fine, format_args!("logged in as {}", operators::summary(&me))),
            Err(error) => return self.add("access", Failed, error),
        }
        if let Err(error) = self.cluster(&plane).await {
            self.add("quorum", Failed, error);
            self.fix(NO_QUORUM);
        }
    }

    async fn this_machine(&mut self, dir: &Path, listen: SocketAddr) {
        self.permissions(dir);
        let asked = tokio::time::timeout(PATIENCE, async {
            let plane = Plane::attach(dir).await?;
            Ok((plane.this_node().await?, plane))
        });
        let hung = |_| {
            Err(Error::new(
                ErrorCode::Timeout,
                "the node is running, and has not answered in 5s; is it paused?",
            ))
        };
        match asked.await.unwrap_or_else(hung) {
            Ok((local, plane)) => {
                self.own_ports(&local).await;
                self.node(&local);
                if let Some(isolation) = &local.isolation {
                    self.isolation(isolation);
                }
                if local.role == Role::Controller
                    && let Err(error) = self.cluster(&plane).await
                {
                    self.add("quorum", Failed, error);
                    let is_mixed = local.controllers.iter().any(|link| link.problem.is_some());
                    self.fix(if is_mixed { "run the same release on every controller" } else { NO_QUORUM });
                }
            }
            Err(error) if error.code() == ErrorCode::NotRunning => {
                self.add("node", Warning, error);
                self.free_port(listen);
                self.disk_of_stopped_node(dir);
            }
            Err(error) if error.code() == ErrorCode::Incompatible => self.add("versions", Failed, error),
            Err(error) => self.add("node", Failed, error),
        }
    }

    fn permissions(&mut self, dir: &Path) {
        let me = rustix::process::geteuid();
        let before = self.0.len();
        // With `--run-as`, others may pass through the directory.
        let files = ["key", "signing.key", "store.redb", "log.redb", "admin.sock"]
            .map(|name| (dir.join(name), 0o077));
        for (path, forbidden) in [(dir.to_owned(), 0o022)].into_iter().chain(files) {
            let quoted = format!("'{}'", path.display().to_string().replace('\'', r"'\''"));
            match path.metadata() {
                Err(error) if error.kind() == std::io::ErrorKind::NotFound => {}
                Err(error) => {
                    return self.add("permissions", Failed, format_args!("{}: {error}", path.display()));
                }
                Ok(meta) if meta.uid() != me.as_raw() && !me.is_root() => {
                    self.add(
                        "permissions",
                        Failed,
                        format_args!("{} belongs to user {}", path.display(), meta.uid()),
                    );
                    return self.fix("run this as that user, or give another --dir");
                }
                Ok(meta) if meta.mode() & forbidden != 0 => {
                    self.add(
                        "permissions",
                        Failed,
                        format_args!("{} is open to other users", path.display()),
                    );
                    self.fix(format_args!("chmod {} {quoted}", if meta.is_dir() { "go-w" } else { "go=" }));
                }
                Ok(_) => {}
            }
        }
        if self.0.len() == before {
            let state = if dir.exists() { "is kept from other users" } else { "does not exist yet" };
            self.add("permissions", Fine, format_args!("{} {state}", dir.display()));
        }
    }

    fn free_port(&mut self, addr: SocketAddr) {
        match TcpListener::bind(addr).map(drop).and_then(|()| UdpSocket::bind(addr)) {
            Ok(_) => self.add("ports", Fine, format_args!("{addr} is free, for TCP and UDP")),
            Err(error) => {
                self.add("ports", Failed, format_args!("a node could not listen on {addr}: {error}"));
                self.fix("start it with another --listen");
            }
        }
    }

    async fn own_ports(&mut self, local: &LocalInfo) {
        if local.listening.is_empty() {
            let status = if local.role == Role::Controller { Warning } else { Fine };
            return self.add("ports", status, "it only dials out, so no other node can dial it");
        }
        for addr in local.listening.iter().filter_map(|addr| addr.parse::<SocketAddr>().ok()) {
            match tokio::time::timeout(Duration::from_secs(2), tokio::net::TcpStream::connect(addr)).await {
                Ok(Ok(_)) if addr.ip().is_loopback() => self.add(
                    "ports",
                    Warning,
                    format_args!("it listens on {addr}, which no other machine can reach"),
                ),
                Ok(Ok(_)) => self.add("ports", Fine, format_args!("{addr} answers on this machine")),
                _ => self.add(
                    "ports",
                    Failed,
                    format_args!("{addr} does not answer, even on this machine; is there a firewall?"),
                ),
            }
        }
    }

    fn disk_of_stopped_node(&mut self, dir: &Path) {
        // A directory that does not exist yet will be on the disk of its nearest ancestor.
        let dir = Path::new(".").join(dir);
        let disk = dir.ancestors().find_map(|path| rustix::fs::statvfs(path).ok());
        // Some file systems report no size at all.
        let Some(disk) = disk.filter(|disk| disk.f_blocks > 0) else { return };
        let free = disk.f_bavail.saturating_mul(disk.f_frsize);
        if free < FULL_DISK {
            self.add(
                "disk",
                Failed,
                format_args!("the disk of the state directory is full, with {} free", size(free)),
            );
            self.fix("free some room, or start the node and `moorline unload` the work that fills it");
        } else {
            self.free_disk(free);
        }
    }

    fn free_disk(&mut self, free: u64) {
        let status = if free < LOW_DISK { Warning } else { Fine };
        self.add("disk", status, format_args!("{} is free", size(free)));
    }

    fn node(&mut self, local: &LocalInfo) {
        match local.disk_free {
            _ if local.disk_failing => {
                let free =
                    local.disk_free.map(|free| format!(", with {} free", size(free))).unwrap_or_default();
                self.add(
                    "disk",
                    Failed,
                    format_args!("the disk of the state directory is full, failing or hung{free}"),
                );
                self.fix("if it is full, `moorline unload` the work that fills it, or free some room");
            }
            Some(free) => self.free_disk(free),
            None => {}
        }
        let own = env!("CARGO_PKG_VERSION");
        let status = if local.version == own { Fine } else { Warning };
        self.add("versions", status, format_args!("the node is {}, and this command {own}", local.version));
        for link in local.controllers.iter().filter(|link| link.id != local.id) {
            let place =
                link.addr.as_ref().map_or("which has to dial this node".into(), |addr| format!("at {addr}"));
            match &link.problem {
                Some(error) => self.add("versions", Failed, error),
                None if link.connected => {
                    self.add("reachability", Fine, format_args!("connected to the controller {}", link.id))
                }
                None => self.add(
                    "reachability",
                    Warning,
                    format_args!("not connected to the controller {}, {place}", link.id),
                ),
            }
        }
        match (local.role, local.leader) {
            (Role::Controller, _) => {}
            _ if let Some(obstacle) = &local.forming => {
                self.add("quorum", Failed, obstacle);
                self.fix("start every listed member, with the same --members and the same secret");
            }
            _ if local.controllers.is_empty() => {
                self.add("reachability", Failed, "this host obeys no controller");
                self.fix("start it with --join TOKEN");
            }
            (_, Some(leader)) => {
                self.add("quorum", Fine, format_args!("it is served by the leader {leader}"))
            }
            (_, None) => self.add(
                "quorum",
                Failed,
                "no leader is serving this host; run `moorline doctor` on a controller too",
            ),
        }
    }

    fn isolation(&mut self, isolation: &IsolationInfo) {
        let IsolationInfo { strongest, layers, leaves_open, .. } = isolation;
        let level = isolation.default.max(isolation.min);
        if level > *strongest {
            self.add(
                "isolation",
                Failed,
                format_args!("this machine cannot enforce `{level}`, so processes wait"),
            );
            self.fix(if *strongest == Isolation::None {
                REMEDY
            } else {
                "allow user namespaces, or run the node as root"
            });
        } else if level == Isolation::None {
            self.add("isolation", Warning, "processes that name no `isolation` are not confined");
            self.fix("start the node with --isolation standard");
        } else if leaves_open.is_empty() {
            self.add("isolation", Fine, format_args!("processes are `{level}`, by {layers}"));
        } else {
            self.add(
                "isolation",
                Warning,
                format_args!("processes are `{level}`, by {layers}, which leaves open {leaves_open}"),
            );
            self.fix(match isolation.only_user.is_none() && !layers.contains("uid") {
                true => {
                    "so that work can have uids of its own, use a state directory such as /var/lib/moorline"
                }
                false => "allow user namespaces, or run the node as root outside a container",
            });
        }
        self.add(
            "limits",
            Fine,
            if isolation.cgroups { "they are enforced by cgroups" } else { "they are enforced by measuring" },
        );
    }

    async fn unconfined(&mut self, plane: &Plane, nodes: &[NodeInfo]) -> Result<()> {
        let (workloads, queue) = tokio::try_join!(plane.workloads(), plane.queue().into_future())?;
        let bare = workloads.iter().filter(|workload| workload.isolation == Some(Isolation::None));
        let bare: Vec<_> = bare.map(|workload| &*workload.name).collect();
        if !bare.is_empty() {
            self.add(
                "isolation",
                Warning,
                format_args!("these workloads have isolation `none`: {}", shortened(&bare)),
            );
            self.fix("`moorline apply` each again, without `isolation = \"none\"`; those from release 1 need no edit");
        }
        if !queue.unconfined.is_empty() {
            let jobs = shortened(&Vec::from_iter(queue.unconfined.iter().map(String::as_str)));
            self.add(
                "isolation",
                Warning,
                format_args!("unfinished jobs of these names have isolation `none`: {jobs}"),
            );
        }
        let is_unable = |node: &&NodeInfo| {
            node.isolation.as_ref().is_some_and(|own| own.default.max(own.min) > own.strongest)
        };
        let unable: Vec<_> =
            nodes.iter().filter(|node| node.tier > Tier::Discovered).filter(is_unable).collect();
        if !unable.is_empty() {
            self.add(
                "isolation",
                Warning,
                format_args!("these hosts cannot enforce their level: {}", names(&unable)),
            );
            self.fix(REMEDY);
        }
        Ok(())
    }

    async fn cluster(&mut self, plane: &Plane) -> Result<()> {
        let (controllers, nodes, peers, volumes) =
            tokio::try_join!(plane.controllers(), plane.nodes(), plane.peers(), plane.volumes())?;
        let voters = || controllers.iter().filter(|one| one.state == ControllerState::Voting);
        let all = voters().count();
        let up = voters().filter(|one| one.reachable).count();
        let spare = crate::controllers::spare(all, up);
        let status = if up < all || all == 2 { Warning } else { Fine };
        self.add(
            "quorum",
            status,
            format_args!("{up} of {all} controllers answer, and {spare} more can fail"),
        );

        let expected = |node: &&NodeInfo| {
            node.tier > Tier::Discovered && !matches!(node.status, Status::Offline | Status::Retired)
        };
        let (healthy, silent): (Vec<_>, Vec<_>) =
            nodes.iter().filter(expected).partition(|node| node.health == Health::Healthy);
        match silent.len() {
            0 => self.add(
                "reachability",
                Fine,
                format_args!("every trusted node is healthy, {} in all", healthy.len()),
            ),
            count => self.add(
                "reachability",
                Warning,
                format_args!("not heard on time, {count} in all: {}", names(&silent)),
            ),
        }
        let mut versions = BTreeMap::<_, Vec<_>>::new();
        for (node, vitals) in nodes.iter().filter_map(|node| Some((node, node.vitals.as_ref()?))) {
            versions.entry(&vitals.version).or_default().push(node);
        }
        if versions.len() > 1 {
            let groups =
                versions.iter().take(SHOWN).map(|(version, nodes)| format!("{version} on {}", names(nodes)));
            self.add(
                "versions",
                Warning,
                format_args!("the fleet is mixed: {}", groups.collect::<Vec<_>>().join("; ")),
            );
        }
        let troubles = trouble::find(&controllers, &nodes, &peers);
        for trouble in troubles.iter().take(SHOWN) {
            let (check, status) = match trouble.code {
                None => ("trust", Warning),
                Some(ErrorCode::Unreachable | ErrorCode::Timeout) => ("reachability", Warning),
                Some(ErrorCode::Incompatible) => ("versions", Failed),
                Some(ErrorCode::Io) => ("disk", Failed),
                Some(ErrorCode::Failed) => ("jobs", Warning),
                Some(_) => ("trust", Failed),
            };
            if trouble.names_its_subject() {
                self.add(check, status, &trouble.message);
            } else {
                self.add(check, status, format_args!("{}: {}", trouble.subject, trouble.message));
            }
            if let Some(command) = &trouble.command {
                self.fix(command);
            }
        }
        if let more @ 1.. = troubles.len().saturating_sub(SHOWN) {
            self.add("trust", Warning, format_args!("and {more} more, which `moorline ui` shows"));
        }
        self.volumes(&volumes, &nodes);
        self.unconfined(plane, &nodes).await
    }

    fn volumes(&mut self, volumes: &[VolumeInfo], nodes: &[NodeInfo]) {
        let (unknown, known): (Vec<_>, Vec<_>) = volumes
            .iter()
            .filter(|volume| volume.state != VolumeState::Deleting)
            .partition(|volume| volume.state == VolumeState::Unknown);
        for volume in unknown.iter().take(SHOWN) {
            self.add(
                "volumes",
                Warning,
                format_args!(
                    "{} has a copy of `{}` that the ledger did not know",
                    volume.node_name, volume.name
                ),
            );
            self.fix("moorline volume ls");
        }
        let bare: Vec<_> = known
            .iter()
            .filter(|volume| volume.last_snapshot_ms.is_none())
            .map(|volume| &*volume.name)
            .collect();
        if let Some(first) = bare.first() {
            self.add(
                "snapshots",
                Warning,
                format_args!(
                    "these volumes have no snapshot on another host, and would be lost with their disk: {}",
                    shortened(&bare)
                ),
            );
            match nodes
                .iter()
                .filter(|node| node.tier > Tier::Discovered && !node.runtimes.is_empty())
                .count()
            {
                0 | 1 => self.fix(format_args!("moorline volume export {first} {first}.tar")),
                _ if known
                    .iter()
                    .any(|volume| volume.name == *first && volume.snapshot_every_seconds.is_some()) =>
                {
                    self.fix(format_args!("moorline volume snapshot {first}"))
                }
                _ => self.fix(format_args!("moorline volume snapshot {first} --every 1h")),
            }
        }
        for (volume, why) in
            known.iter().filter_map(|volume| Some((volume, volume.snapshot_problem.as_ref()?))).take(SHOWN)
        {
            self.add("snapshots", Warning, format_args!("`{}` has missed a snapshot: {why}", volume.name));
        }
    }
}

fn names(nodes: &[&NodeInfo]) -> String {
    shortened(&Vec::from_iter(nodes.iter().map(|node| &*node.name)))
}

fn shortened(names: &[&str]) -> String {
    let more = (names.len() > SHOWN).then_some("...");
    names.iter().copied().take(SHOWN).chain(more).collect::<Vec<_>>().join(", ")
}
