//! Workloads and questions that several subjects use.

use std::path::{Path, PathBuf};
use std::process::{Command, Stdio};
use std::time::Duration;

use moorline::Node;
use moorline_kernel::limits;
use moorline_tests::{Fleet, Member, Outcome, PATIENCE, Process, until, until_eq};
use moorline_transport::{Config, Endpoint};
use serde_json::{Value, json};

/// Leaves a line in `NAME.starts` and stays.
pub const IDLE: &str = "note; exec sleep 600";
/// As `IDLE`, and holds a lock for life. The kernel, not a sampler, so finds any second owner.
pub const SOLE: &str =
    r#"exec 9>"$OUT/lock"; flock -n 9 || echo "$MOORLINE_FENCE" >>"$OUT/overlaps"; note; exec sleep 600"#;

pub fn fleet() -> Fleet {
    // A long run can be given a copy, which no later build replaces.
    Fleet::new(
        std::env::var_os("MOORLINE_PROGRAM").unwrap_or(env!("CARGO_BIN_EXE_moorline-under-test").into()),
    )
}

pub fn confined_fleet() -> Fleet {
    Fleet::confined(fleet().program())
}

/// Runs a script as a job with these further keys, and returns what it printed.
#[track_caller]
pub fn shell_job(fleet: &Fleet, controller: &Member, script: &str, mut keys: Value) -> String {
    keys["command"] = json!(["sh", "-c", format!("({script}\n) >$MOORLINE_OUTPUT; true")]);
    fleet.write("job.json", keys.to_string());
    let id = controller.json("job submit job.json --wait")["id"].clone();
    controller.json(&format!("job output {id}"))["output"].as_str().unwrap_or_default().to_owned()
}

/// The binary that `variable` names, or else the one that `script` builds.
pub fn other_release(variable: &str, script: &str) -> PathBuf {
    if let Some(path) = std::env::var_os(variable) {
        return path.into();
    }
    // Not through `Outcome`, whose patience is shorter than a build.
    let script = Path::new(env!("CARGO_MANIFEST_DIR")).join(script);
    let built = Command::new(&script).stderr(Stdio::inherit()).output().unwrap();
    assert!(built.status.success(), "{} failed", script.display());
    String::from_utf8(built.stdout).unwrap().trim_end().into()
}

pub fn seconds(seconds: f64) -> Duration {
    Duration::from_secs_f64(seconds)
}

/// Writes `NAME.toml`: a shell script, and then `rest`. The script has the fleet's directory in `$OUT`,
/// and the function `note`, which records a [`Start`].
pub fn workload(fleet: &Fleet, name: &str, script: &str, rest: &str) {
    let note =
        r#"echo "$MOORLINE_REPLICA $MOORLINE_FENCE $MOORLINE_NODE $$" >>"$OUT/$MOORLINE_WORKLOAD.starts""#;
    let command = json!(["sh", "-c", format!("note() {{ {note}; }}; {script}")]);
    let out = json!(fleet.path(""));
    fleet.write(
        &format!("{name}.toml"),
        format!("name = '{name}'\ncommand = {command}\nenv.OUT = {out}\n{rest}"),
    );
}

/// Writes the workload, applies it, and waits until it is ready.
#[track_caller]
pub fn deploy(fleet: &Fleet, controller: &Member, name: &str, script: &str, rest: &str) {
    workload(fleet, name, script, rest);
    controller.json(&format!("apply {name}.toml --wait --timeout 60s"));
}

/// A process's own record of its start.
#[derive(Clone, Debug, PartialEq)]
pub struct Start {
    pub replica: u32,
    pub fence: u64,
    pub node: String,
    pub process: Process,
}

pub fn starts(fleet: &Fleet, name: &str) -> Vec<Start> {
    let parse = |line: String| {
        let [replica, fence, node, id] = line.split(' ').collect::<Vec<_>>()[..] else { return None };
        let process = Process(id.parse().ok()?);
        Some(Start { replica: replica.parse().ok()?, fence: fence.parse().ok()?, node: node.into(), process })
    };
    fleet.lines(&format!("{name}.starts")).into_iter().filter_map(parse).collect()
}

/// Waits for a workload's `N`th start, and fails if there have been more.
#[track_caller]
pub fn started<const N: usize>(fleet: &Fleet, name: &str) -> [Start; N] {
    let found =
        until(&format!("{N} starts of {name}"), || Some(starts(fleet, name)).filter(|s| s.len() >= N));
    found.try_into().unwrap_or_else(|found| panic!("{name} should have started {N} times: {found:#?}"))
}

/// The starts whose process still runs.
pub fn alive(fleet: &Fleet, name: &str) -> Vec<Start> {
    starts(fleet, name).into_iter().filter(|start| start.process.is_running()).collect()
}

/// The rows of `ps` with these arguments, without the readings, which change by themselves.
#[track_caller]
pub fn placed(controller: &Member, args: &str) -> Value {
    let mut rows = controller.json(&format!("ps {args}"));
    for row in rows.as_array_mut().unwrap() {
        row.as_object_mut()
            .unwrap()
            .retain(|key, _| !["cpu", "cpu_seconds", "memory"].contains(&key.as_str()));
    }
    rows
}

/// A port of the workload's first instance, once that has started.
#[track_caller]
pub fn port_of(controller: &Member, workload: &str, port: &str) -> u16 {
    until("its port", || controller.json(&format!("ps {workload}"))[0]["ports"][port].as_u64()) as u16
}

/// The lines that `logs` prints.
#[track_caller]
pub fn output(controller: &Member, name: &str) -> Vec<String> {
    let line = |line: &str| serde_json::from_str::<Value>(line).unwrap()["line"].as_str().unwrap().to_owned();
    controller.run(&format!("logs {name}")).text().lines().map(line).collect()
}

pub fn host_of<'a>(hosts: &'a mut [Member], start: &Start) -> &'a mut Member {
    hosts.iter_mut().find(|host| host.id == start.node).expect("it started on one of the hosts")
}

/// `ID@ADDR` of a controller in this process.
pub fn contact(node: &Node) -> String {
    format!("{}@{}", node.id(), node.listen_addrs()[0])
}

/// Restarts a host, and then starts `copy` on what its directory held in between.
pub fn clone_of(fleet: &Fleet, original: &mut Member, controller: &Member) -> Member {
    original.kill();
    Outcome::of(Command::new("cp").arg("-a").args([&original.dir, &fleet.path("copy")])).text();
    original.restart();
    until_eq("healthy", || controller.sees(original)["health"].clone());
    assert!(!controller.log().contains("duplicate-identity"));
    fleet.member("copy").started("host --listen 127.0.0.1:0")
}

/// For a libp2p node with no kernel behind it, which keeps to no limit.
pub fn bare_transport() -> Config {
    Config {
        secret: [7; 32],
        site: 0,
        listen: Vec::new(),
        mdns: false,
        bootstrap: Vec::new(),
        advertise: None,
        max_frame: limits::FRAME_BYTES * 2,
        max_stranger_frame: limits::FRAME_BYTES * 2,
        dial_deadline: PATIENCE,
        usable_key: |_| true,
    }
}

pub fn endpoint(member: &Member) -> Endpoint {
    Endpoint {
        host: "127.0.0.1".into(),
        port: member.addr().rsplit(':').next().unwrap().parse().unwrap(),
        quic: false,
    }
}

#[track_caller]
pub fn assert_has(text: impl AsRef<str>, parts: &[&str]) {
    for part in parts {
        assert!(text.as_ref().contains(part), "`{part}` is not in: {}", text.as_ref());
    }
}

/// The status of the answer to `METHOD PATH`, and all of it.
pub fn http(addr: &str, line: &str, host: &str) -> (u16, String) {
    let mut socket = std::net::TcpStream::connect(addr).unwrap();
    std::io::Write::write_all(&mut socket, format!("{line} HTTP/1.1\r\nHost: {host}\r\n\r\n").as_bytes())
        .unwrap();
    let answer = std::io::read_to_string(socket).unwrap();
    (answer[9..12].parse().unwrap(), answer)
}
