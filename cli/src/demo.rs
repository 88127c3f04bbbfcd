//! `demo`: a controller and three hosts, as real processes on loopback.

use std::io::{BufRead, BufReader};
use std::os::unix::process::CommandExt;
use std::path::{Path, PathBuf};
use std::process::{Child, Command, Stdio};
use std::time::{Duration, Instant};

use moorline::{
    Error, ErrorCode, InstanceInfo, Isolation, Node, NodeId, Peer, Plane, Result, Tier, Workload,
    WorkloadState, read_workloads,
};
use serde_json::json;

use crate::output::{Output, io_error, note};
use crate::process::interruption;
use crate::{instances, nodes, peers};

const PATIENCE: Duration = Duration::from_secs(30);
const HELLO: &str =
    "echo \"hello from replica $MOORLINE_REPLICA, under fence $MOORLINE_FENCE\"; exec sleep 600";

pub async fn run(file: Option<PathBuf>, out: Output) -> Result<()> {
    let workloads = match file {
        Some(file) => read_workloads(file)?,
        None => vec![Workload::process("hello", ["sh", "-c", HELLO]).replicas(2)],
    };
    let mut interrupted = interruption()?;
    // Kept, since its own removal would go into whatever the work has mounted.
    let root = tempfile::Builder::new().prefix("moorline-demo-").tempdir().map_err(io_error)?.keep();
    let mut demo = Demo { root: &root, members: Vec::new(), out };
    let result = tokio::select! {
        result = demo.perform(workloads) => result,
        () = interrupted() => Err(failed("interrupted")),
    };
    demo.clear_up().await;
    out.show(&result?, || "\nEverything has been stopped and removed. Next: `moorline up --help`.".into());
    Ok(())
}

struct Demo<'a> {
    root: &'a Path,
    members: Vec<Member>,
    out: Output,
}

struct Member {
    name: &'static str,
    process: Child,
}

fn failed(why: impl Into<String>) -> Error {
    Error::new(ErrorCode::Failed, why)
}

/// Asks until there is an answer.
async fn until<T>(what: &str, ask: impl AsyncFn() -> Result<Option<T>>) -> Result<T> {
    let began = Instant::now();
    while began.elapsed() < PATIENCE {
        if let Some(answer) = ask().await? {
            return Ok(answer);
        }
        tokio::time::sleep(Duration::from_millis(20)).await;
    }
    Err(failed(format!("gave up waiting for {what}")))
}

impl Demo<'_> {
    async fn perform(&mut self, mut workloads: Vec<Workload>) -> Result<serde_json::Value> {
        self.say("1. Start a controller and three hosts, as four processes on loopback.");
        let (controller, controller_addr) =
            self.start("controller", &["up", "--no-host", "--listen", "127.0.0.1:0"])?;
        let obey = controller.to_string();
        let dial = format!("{controller}@{controller_addr}");
        let (alpha, alpha_addr) =
            self.start("alpha", &["host", "--controller", &obey, "--listen", "127.0.0.1:0"])?;
        let (beta, beta_addr) =
            self.start("beta", &["host", "--controller", &obey, "--listen", "127.0.0.1:0"])?;
        let (gamma, _) = self.start("gamma", &["host", "--controller", &dial])?;
        let plane = Plane::attach(self.root.join("controller")).await?;

        self.say(
            "\n2. List alpha by address, to be trusted on first use, and beta by its key. Leave gamma out.",
        );
        let list = [Peer::new(&alpha_addr, Tier::Paired), Peer::new(&beta_addr, Tier::Pinned).with_key(beta)];
        plane.apply_peers(list.clone()).await?;
        until("gamma to dial in", async || Ok(plane.node("gamma").await.ok())).await?;
        self.show(&nodes::describe_all(&plane.nodes().await?));

        self.say("\n3. Place work. It runs on the trusted hosts only.");
        let local = Plane::attach(self.root.join("alpha")).await?.this_node().await?;
        if local.isolation.is_some_and(|isolation| isolation.strongest == Isolation::None) {
            self.show("This machine cannot confine a process, so the work runs with isolation = \"none\".");
            workloads = workloads.into_iter().map(|workload| workload.isolation(Isolation::None)).collect();
        }
        let names: Vec<String> =
            plane.apply_all(workloads).await?.into_iter().map(|applied| applied.workload).collect();
        let placed = settled(&plane, None).await?;
        self.show(&instances::describe(&placed));
        if placed.iter().any(|instance| instance.node == Some(gamma)) {
            return Err(failed("work was placed on a host that is not trusted"));
        }
        let output = output_of(&plane, &names).await;
        self.show(&output.join("\n"));
        if placed.iter().all(|instance| instance.node.is_none()) {
            return Err(failed("the demo's hosts can run none of this work"));
        }

        self.say("\n4. Kill alpha's machine. Work that it had moves to the host that is left.");
        let killed = Instant::now();
        self.kill_machine("alpha").await?;
        let moved = settled(&plane, Some(alpha)).await?;
        let failover = killed.elapsed().as_secs_f64();
        self.show(&format!("{}\n{failover:.1} s after the kill", instances::describe(&moved)));

        self.say("\n5. Start an impostor, with a key of its own, on alpha's port. It is refused.");
        let (impostor, _) =
            self.start("impostor", &["host", "--controller", &obey, "--listen", &alpha_addr])?;
        let refused = until("the impostor to be refused", async || {
            let report = plane.apply_peers(list.clone()).await?;
            Ok(report.failed.iter().any(|failure| failure.code == ErrorCode::KeyMismatch).then_some(report))
        })
        .await?;
        self.show(&peers::describe(&refused));
        if plane.node(impostor).await.is_ok_and(|node| node.tier != Tier::Discovered) {
            return Err(failed("the impostor was trusted"));
        }
        let nodes = plane.nodes().await?;
        Ok(
            json!({"nodes": nodes, "placed": placed, "output": output, "moved": moved, "failover_seconds": failover, "refused": refused.failed}),
        )
    }

    fn say(&self, text: &str) {
        if self.out.json { note(text) } else { self.out.done(text) }
    }

    fn show(&self, text: &str) {
        self.say(&text.lines().map(|line| format!("   {line}")).collect::<Vec<_>>().join("\n"));
    }

    /// Returns the node's id and its first address.
    fn start(&mut self, name: &'static str, args: &[&str]) -> Result<(NodeId, String)> {
        let dir = self.root.join(name);
        let mut command = Command::new(std::env::current_exe().map_err(io_error)?);
        command.args(args).args(["--json", "--name", name, "--dir"]).arg(&dir).process_group(0);
        let mut process = command
            .stdin(Stdio::null())
            .stdout(Stdio::piped())
            .stderr(Stdio::null())
            .spawn()
            .map_err(io_error)?;
        let ready = process.stdout.take().and_then(|stdout| BufReader::new(stdout).lines().next()?.ok());
        self.members.push(Member { name, process });
        let ready: serde_json::Value = serde_json::from_str(&ready.unwrap_or_default()).unwrap_or_default();
        if ready["id"].is_null() {
            return Err(failed(format!("{name} did not start: {}", ready["error"]["message"])));
        }
        let port = ready["listen"][0].as_str().and_then(|multiaddr| multiaddr.rsplit('/').next());
        Ok((Node::identity(dir)?, format!("127.0.0.1:{}", port.unwrap_or_default())))
    }

    /// Kills the node without warning. Its processes would outlive it, as they would not outlive a
    /// real machine, so they are ended by a start of the node that nobody can reach.
    async fn kill_machine(&mut self, name: &'static str) -> Result<()> {
        for mut member in self.members.extract_if(.., |member| member.name == name) {
            member.process.kill().and_then(|()| member.process.wait()).map_err(io_error)?;
        }
        Node::host(self.root.join(name)).start().await?.stop_all().await
    }

    /// Hosts first, so that the controller is there to hear them leave.
    async fn clear_up(&mut self) {
        while let Some(mut member) = self.members.pop() {
            if let Ok(plane) = Plane::attach(self.root.join(member.name)).await {
                let _ = plane.stop_node().await;
            }
            let _ = member.process.kill().and_then(|()| member.process.wait());
        }
        for dir in std::fs::read_dir(self.root).into_iter().flatten().flatten() {
            if let Err(error) = Node::delete_directory(dir.path()) {
                note(format_args!("warning: {error}"));
            }
        }
        let _ = std::fs::remove_dir(self.root);
    }
}

/// The instances, once none is on `dead` and each workload is ready; or as they are after a while,
/// since a user's file may ask for what these hosts do not have.
async fn settled(plane: &Plane, dead: Option<NodeId>) -> Result<Vec<InstanceInfo>> {
    let began = Instant::now();
    until("the work to settle", async || {
        let calm =
            plane.workloads().await?.iter().all(|workload| workload.state != WorkloadState::Converging);
        let instances = plane.instances(None).await?;
        let moved = dead.is_none() || instances.iter().all(|instance| instance.node != dead);
        Ok(((calm && moved) || began.elapsed() > PATIENCE / 3).then_some(instances))
    })
    .await
}

/// The first lines that the workloads print, within a second or two.
async fn output_of(plane: &Plane, workloads: &[String]) -> Vec<String> {
    let mut lines = Vec::new();
    for workload in workloads.iter().take(5) {
        let mut logs = plane.logs(workload).follow(true);
        let mut patience = Duration::from_secs(2);
        while lines.len() < 20
            && let Ok(Some(Ok(line))) = tokio::time::timeout(patience, logs.next()).await
        {
            lines.push(instances::describe_line(&line));
            patience = Duration::from_millis(400);
        }
    }
    lines
}
