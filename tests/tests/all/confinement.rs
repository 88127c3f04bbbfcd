//! The walls around a process: as root and as an ordinary user, and with each layer withheld.

use std::fs;
use std::io::{Read, Write};
use std::net::{TcpListener, TcpStream};
use std::os::unix::fs::{MetadataExt, PermissionsExt};
use std::os::unix::process::CommandExt;
use std::path::Path;

use moorline_tests::{Fleet, Member, Mounts, column, private_network, until, until_eq};
use serde_json::json;

use crate::support::*;

const NOBODY: u32 = 65534;

/// A controller with default flags. `user` is its own.
fn node(fleet: &Fleet, user: u32, withheld: &str, flags: &str) -> Member {
    let mut node = fleet.member("solo");
    for path in [node.dir.clone(), node.dir.join("key"), node.dir.join("lock")] {
        std::os::unix::fs::chown(path, Some(user), Some(user)).unwrap();
    }
    node.start_with(&format!("up --listen 127.0.0.1:0 {flags}"), |command| {
        command.uid(user).gid(user).env("MOORLINE_WITHHOLD", withheld).env("PATH", "/usr/bin:/bin");
    });
    node
}

/// Tries each wall, and prints the name of each that gave way.
const ATTEMPTS: &str = r#"try() { (eval "$2") >/dev/null 2>&1 && echo "$1"; }
    try key 'cat "$OUT/solo/key"'
    try store 'cat "$OUT/solo/store.redb"'
    try listing 'ls "$OUT/solo/instances/"'
    try admin '"$OUT/moorline" --dir "$OUT/solo" nodes'
    try volume 'cat "$VOLUME/rows"'
    try secret 'cat /proc/[0-9]*/environ | grep -a hunter2'
    try secret-file 'cat "$OUT"/solo/instances/1/secret.FILE'
    try write 'touch "$OUT/owned/planted"'
    try signal 'kill -0 $NODE'
    try privilege '! grep "NoNewPrivs:.1" /proc/self/status || ! grep "CapEff:.0*$" /proc/self/status'
    try processes 'grep -a listen /proc/$NODE/cmdline'
    must() { (eval "$2") >/dev/null || echo "cannot: $1"; }
    must own 'touch "$HOME/a" "$MOORLINE_CACHE/b" "$TMPDIR/c" && mkdir "$HOME/d" && mv "$HOME/a" "$HOME/d"'
    must shm 'touch /dev/shm/moorline-test-$$ && rm /dev/shm/moorline-test-$$'
    must writable 'touch "$OUT/shared/file"'
    must read 'cat "$OUT/owned/public" /etc/os-release'
    must streams 'echo -n >/dev/stderr'"#;

/// Returns the layers in use, and what the process got through to.
fn breaches(user: u32, withheld: &str) -> (String, String) {
    let fleet = confined_fleet();
    for (dir, mode) in [("owned", 0o755), ("shared", 0o777)] {
        fs::create_dir(fleet.path(dir)).unwrap();
        fs::set_permissions(fleet.path(dir), fs::Permissions::from_mode(mode)).unwrap();
        std::os::unix::fs::chown(fleet.path(dir), Some(user), Some(user)).unwrap();
    }
    fleet.write("owned/public", "");
    let node = node(&fleet, user, withheld, "");
    node.feed("secret set pw --workload db", "hunter2").json();
    let rest = "volumes = ['data']\nsecrets = { PW = 'pw', FILE = { file = 'pw' } }\n\
                readiness = { command = ['sh', '-c', 'test -s $MOORLINE_VOLUME_DATA/rows'], interval = '50ms' }";
    deploy(&fleet, &node, "db", r#"cat "$FILE" >"$MOORLINE_VOLUME_DATA/rows"; exec sleep 600"#, rest);
    let volume = node.dir.join(node.json("volume show data")["path"].as_str().unwrap());
    assert_eq!(fs::read_to_string(volume.join("rows")).unwrap(), "hunter2");
    let env = json!({"OUT": fleet.path(""), "VOLUME": volume, "NODE": node.process().0});
    let said = shell_job(&fleet, &node, ATTEMPTS, json!({"env": env, "writable": [fleet.path("shared")]}));
    node.json("unload db --wait");
    assert_eq!(node.workers(), []);
    (node.sees(&node)["isolation"]["layers"].as_str().unwrap().into(), said.trim().replace('\n', " "))
}

#[test]
#[ignore = "needs root, namespaces and Landlock"]
fn each_layer_alone_holds_on_a_node_that_is_root() {
    assert_eq!(breaches(0, ""), ("namespaces,landlock,uid,seccomp".into(), "".into()));
    assert_eq!(breaches(0, "landlock,uid,seccomp"), ("namespaces".into(), "".into()));
    assert_eq!(breaches(0, "namespaces,landlock"), ("uid".into(), "processes".into()));
    assert_eq!(breaches(0, "namespaces"), ("landlock,uid".into(), "processes".into()));
    assert_landlock_holds(0);
}

#[test]
#[ignore = "needs root to change user, user namespaces and Landlock"]
fn each_layer_alone_holds_for_an_ordinary_user() {
    assert_eq!(breaches(NOBODY, ""), ("namespaces,landlock,seccomp".into(), "".into()));
    assert_eq!(breaches(NOBODY, "landlock"), ("namespaces,seccomp".into(), "".into()));
    assert_landlock_holds(NOBODY);
}

fn assert_landlock_holds(user: u32) {
    let (layers, open) = breaches(user, "namespaces,uid");
    // Signals are open before Landlock 6.
    assert_eq!((&*layers, open.trim_start_matches("signal ")), ("landlock", "processes"));
}

#[test]
#[ignore = "needs root, to change user"]
fn below_the_floor_work_waits_and_the_remedy_is_given() {
    let fleet = confined_fleet();
    let node = node(&fleet, NOBODY, "namespaces,landlock", "");
    workload(&fleet, "web", "exec sleep 600", "");
    node.json("apply web.toml");
    until("the reason", || node.json("explain web").to_string().contains("--isolation none").then_some(()));
    assert_has(node.run("doctor").stdout, &["cannot enforce `standard`", "allow user namespaces"]);
    assert_eq!(node.sees(&node)["facts"]["isolation"]["value"], "none");
    deploy(&fleet, &node, "web", "exec sleep 600", "isolation = 'none'");
    assert_has(node.run("doctor").stdout, &["have isolation `none`: web"]);
}

#[test]
#[ignore = "needs root and namespaces"]
fn strict_work_has_only_the_systems_files_and_its_own_ports() {
    private_network();
    for user in [0, NOBODY] {
        let fleet = confined_fleet();
        let node = node(&fleet, user, "", "");
        let outsider = TcpListener::bind("127.0.0.1:0").unwrap();
        let serve = "echo page >index.html; exec python3 -m http.server $MOORLINE_PORT_HTTP";
        let rest = "isolation = 'strict'\nports.http = 'auto'\nreadiness = { tcp = 'http', interval = '20ms' }\n\
                    liveness.command = ['bash', '-c', ': </dev/tcp/127.0.0.1/{{port.http}}']";
        deploy(&fleet, &node, "web", serve, rest);
        let address = format!("127.0.0.1:{}", node.json("ps")[0]["ports"]["http"]);
        assert_eq!(http(&address, "GET /", "web").0, 200);

        let script = format!(
            r#"for path in /var /home /root /run/user /dev/kmsg {}; do [ -e $path ] && echo "sees $path"; done
            bash -c ': </dev/tcp/127.0.0.1/{}' 2>/dev/null && echo "reaches the host"
            unshare --user true 2>/dev/null && echo unshares
            python3 -c "import urllib.request as r; print(r.urlopen('http://127.0.0.1:$MOORLINE_PORT_TO_WEB').read().decode())""#,
            fleet.path("web.toml").display(),
            outsider.local_addr().unwrap().port()
        );
        let said = shell_job(&fleet, &node, &script, json!({"isolation": "strict", "connects_to": ["web"]}));
        // The way to its own home leads through /var here.
        assert_eq!(said.trim(), "sees /var\npage");

        // The relay takes every connection, and so proves nothing.
        workload(&fleet, "mute", "exec sleep 600", rest);
        node.json("apply mute.toml");
        until("the check", || {
            node.json("ps mute")[0]["reason"].as_str()?.contains("not listening").then_some(())
        });
        assert_eq!(node.json("ps web")[0]["restarts"], 0);
    }
}

#[test]
#[ignore = "needs root and namespaces"]
fn a_volume_follows_its_workloads_uid_and_goes_back_on_a_rollback() {
    let fleet = confined_fleet();
    let node = node(&fleet, 0, "", "");
    let script = r#"cd "$MOORLINE_VOLUME_DATA" && mkdir -p d && id -un >>d/log && exec sleep 600"#;
    deploy(&fleet, &node, "db", script, "volumes = ['data']\nisolation = 'none'");
    let volume = node.dir.join(node.json("volume show data")["path"].as_str().unwrap());
    let owner = |path: &Path| path.symlink_metadata().unwrap().uid();
    std::os::unix::fs::symlink(fleet.path("db.toml"), volume.join("link")).unwrap();

    deploy(&fleet, &node, "db", script, "volumes = ['data']");
    assert!(owner(&volume.join("d/log")) >= 0x7000_0000 && owner(&fleet.path("db.toml")) == 0);
    node.json("rollback db --wait");
    assert_eq!(owner(&volume.join("d/log")), 0);
    deploy(&fleet, &node, "db", script, "volumes = ['data']\nuser = 'nobody'");
    assert_eq!(fs::read_to_string(volume.join("d/log")).unwrap(), "root\nmoorline-db\nroot\nnobody\n");
    deploy(&fleet, &node, "db", script, "volumes = ['data']\nisolation = 'none'");
    assert_eq!(owner(&volume.join("d/log")), 0);
}

#[test]
#[ignore = "needs root and namespaces"]
fn the_owners_floor_and_user_are_remembered_and_no_workload_lifts_them() {
    let fleet = confined_fleet();
    let mut node = node(&fleet, 0, "", "--isolation none");
    deploy(&fleet, &node, "web", "grep NoNewPrivs /proc/self/status; exec sleep 600", "");
    node.terminate();
    node.start("up --listen 127.0.0.1:0 --min-isolation standard");
    until_eq(["NoNewPrivs:\t0", "NoNewPrivs:\t1"], || output(&node, "web"));
    node.terminate();
    node.start("up --listen 127.0.0.1:0 --run-as nobody");
    for (key, reason) in [
        ("isolation = 'none'", "--min-isolation"),
        ("user = 'root'", "--run-as"),
        ("capabilities = ['net_raw']", "--run-as"),
    ] {
        workload(&fleet, "bold", "exec sleep 600", key);
        node.json("apply bold.toml");
        until(key, || node.json("ps bold")[0]["reason"].as_str()?.contains(reason).then_some(()));
    }
}

#[test]
#[ignore = "needs root and namespaces"]
fn a_denied_path_is_explained_and_a_killed_keeper_takes_its_namespace_along() {
    let fleet = confined_fleet();
    let node = node(&fleet, 0, "", "");
    workload(&fleet, "web", "touch /etc/planted", "restart = 'never'");
    node.json("apply web.toml");
    until_eq(["failed"], || column(&node.json("ps web"), "state"));
    assert_has(node.json("ps web")[0]["reason"].as_str().unwrap(), &["code 1", "`writable`", "`user`"]);

    deploy(&fleet, &node, "pair", "setsid sleep 600 & exec sleep 600", "restart = 'never'");
    let keeper = until("its keeper", || {
        node.processes().into_iter().find(|process| process.parent() == Some(node.process()))
    });
    node.freeze();
    keeper.signal(rustix::process::Signal::KILL);
    until_eq([], || node.workers());
}

#[test]
#[ignore = "needs root and namespaces"]
fn a_fork_bomb_and_a_disk_filler_harm_no_neighbour() {
    let fleet = confined_fleet();
    let mut mounts = Mounts::private();
    mounts.small_disk(&fleet.path("solo"), "256m");
    let node = node(&fleet, 0, "", "");
    deploy(&fleet, &node, "neighbour", "exec sleep 600", "");
    let reason = |name: &str, script: &str, rest: &str| {
        workload(&fleet, name, script, &format!("restart = 'never'\n{rest}"));
        // New work is refused until the node has seen that the disk has room again.
        until_eq(Some(0), || node.run(&format!("apply {name}.toml")).status);
        until_eq(["failed"], || column(&node.json(&format!("ps {name}")), "state"));
        node.json(&format!("ps {name}"))[0]["reason"].as_str().unwrap().to_owned()
    };
    assert_has(
        reason("filler", "cat /dev/zero >$MOORLINE_CACHE/f; exec sleep 600", ""),
        &["filling the host's disk"],
    );
    assert_eq!(fs::read_dir(node.dir.join("cache/filler")).into_iter().flatten().count(), 0);
    let bomb = "for n in $(seq 100); do sleep 600 & done; wait";
    assert_has(reason("bomb", bomb, "limits.pids = 20"), &["limit of 20 processes"]);
    let limit = shell_job(&fleet, &node, "awk '/processes/ { print $4 }' /proc/self/limits", json!({}));
    let most: u64 = fs::read_to_string("/proc/sys/kernel/pid_max").unwrap().trim().parse().unwrap();
    assert!(limit.trim().parse::<u64>().unwrap() < most / 4);
    assert_eq!(node.json("ps neighbour")[0]["restarts"], 0);
}

#[test]
#[ignore = "needs root and namespaces"]
fn an_outsider_that_takes_the_port_after_the_start_passes_no_check() {
    private_network();
    let fleet = confined_fleet();
    let node = node(&fleet, 0, "", "");
    let rest = "ports.http = 8080\nreadiness = { tcp = 'http', interval = '20ms' }";
    workload(&fleet, "web", "exec sleep 600", rest);
    node.json("apply web.toml");
    until_eq(["running"], || column(&node.json("ps"), "state"));
    let outsider = TcpListener::bind("127.0.0.1:8080").unwrap();
    until("the check", || node.json("ps")[0]["reason"].as_str()?.contains("not listening").then_some(()));
    drop(outsider);
    assert!(TcpStream::connect("127.0.0.1:8080").is_err());
}

#[test]
fn the_admin_socket_answers_only_those_who_can_read_the_key() {
    let fleet = fleet();
    let node = fleet.up("solo", "--no-host");
    for (password, code) in [("", "incompatible"), (&*"0".repeat(64), "forbidden")] {
        let mut socket = std::os::unix::net::UnixStream::connect(node.dir.join("admin.sock")).unwrap();
        socket.write_all(format!("{password}\"Events\"\n").as_bytes()).unwrap();
        let mut answer = String::new();
        socket.read_to_string(&mut answer).unwrap();
        assert_has(answer, &[code]);
    }
}
