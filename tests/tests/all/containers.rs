//! What a container has and lacks: as root, as a user with subordinate ids, and as one without.

use std::fs;
use std::io::Read;
use std::os::unix::process::CommandExt;
use std::path::Path;

use moorline_tests::{Fleet, Member, Mounts, column, private_network, until, until_eq};
use serde_json::{Value, json};

use crate::images::assert_unpacks_as_umoci_does;
use crate::support::*;

const NOBODY: u32 = 65534;

#[derive(Clone, Copy, Debug, PartialEq)]
enum Ids {
    Root,
    Subordinate,
    One,
}

/// Gives `nobody` subordinate ids, in this thread's view of the machine.
fn subordinate_ids(fleet: &Fleet) -> Mounts {
    let mut mounts = Mounts::private();
    for list in ["/etc/subuid", "/etc/subgid"] {
        mounts
            .cover(list.as_ref(), &fleet.write("subordinates", "other:100000:65536\nnobody:200000:65536\n"));
    }
    mounts
}

fn start(node: &mut Member, ids: Ids, args: &str, cdi: &Path) {
    let user = if ids == Ids::Root { 0 } else { NOBODY };
    for path in [node.dir.clone(), node.dir.join("key"), node.dir.join("lock")] {
        std::os::unix::fs::chown(path, Some(user), Some(user)).unwrap();
    }
    node.start_with(args, |command| {
        let withheld = if ids == Ids::One { "subordinate-ids" } else { "" };
        command
            .uid(user)
            .gid(user)
            .env("MOORLINE_WITHHOLD", withheld)
            .env("MOORLINE_CDI", cdi)
            .env("PATH", "/usr/bin:/bin");
    });
}

fn node(fleet: &Fleet, ids: Ids, flags: &str) -> Member {
    let mut node = fleet.member(&format!("{ids:?}").to_lowercase());
    start(&mut node, ids, &format!("up --listen 127.0.0.1:0 {flags}"), &fleet.path("cdi"));
    let expected = ["root", "subordinate-ids", "one-id"][ids as usize];
    assert_eq!(node.sees(&node)["isolation"]["containers"], expected);
    node
}

/// A fleet with `base.tar`, and with `app.tar`, whose settings are all made.
fn with_images() -> (Fleet, Mounts) {
    let fleet = confined_fleet();
    fleet.base_image();
    fleet.add_layer(
        "base",
        "app",
        "mkdir -p srv/data; chown 1000:1001 srv/data; chmod 750 srv/data; echo old >etc/app.conf",
    );
    fleet.sh(r#"umoci config --image layout:app --config.user app --config.workingdir /srv --config.stopsignal SIGUSR1 \
            --config.volume /srv/data --config.volume /spool/ --config.env A=image --config.env B=image --config.entrypoint sh --config.entrypoint -c \
            --config.cmd 'echo $(id) $PWD $HOME $A $B >$MOORLINE_OUTPUT'
        for name in base app; do skopeo copy --quiet oci:layout:$name oci-archive:$name.tar; done"#);
    let mounts = subordinate_ids(&fleet);
    (fleet, mounts)
}

#[track_caller]
fn job(fleet: &Fleet, node: &Member, keys: Value) -> String {
    fleet.write("job.json", keys.to_string());
    let id = node.json("job submit job.json --wait")["id"].clone();
    node.json(&format!("job output {id}"))["output"].as_str().unwrap_or_default().trim().to_owned()
}

#[test]
#[ignore = "needs root, umoci, skopeo and uidmap"]
fn an_images_settings_are_honoured_and_a_workloads_go_over_them() {
    let (fleet, _mounts) = with_images();
    for ids in [Ids::Root, Ids::Subordinate, Ids::One] {
        let node = node(&fleet, ids, "");
        let said = job(&fleet, &node, json!({"image": "app.tar"}));
        let groups = if ids == Ids::One { "" } else { " groups=50(extra),1001(app)" };
        assert_eq!(
            said,
            format!("uid=1000(app) gid=1001(app){groups} /srv /home/app image image"),
            "{ids:?}"
        );
        let args = ["echo $(id -u):$(id -g) $PWD $A $B $(cat $MOORLINE_INPUT) >$MOORLINE_OUTPUT"];
        let own = json!({"image": "app.tar", "args": args, "user": "5:extra", "workdir": "/new", "env": {"B": "own"}, "input": "in"});
        assert_eq!(job(&fleet, &node, own), "5:50 /new image own in", "{ids:?}");
        assert_eq!(
            shell_job(&fleet, &node, "echo $0 $PYTHONUNBUFFERED", json!({"image": "app.tar"})),
            "sh 1\n"
        );

        fleet.write(
            "job.json",
            json!({"image": "base.tar", "command": ["absent"], "attempts": 1}).to_string(),
        );
        assert_has(node.run("job submit job.json --wait").error(1, "failed"), &["The image lacks it"]);
    }
}

#[test]
#[ignore = "needs root, umoci, skopeo and uidmap"]
fn a_container_is_checked_reloaded_adopted_and_stopped_as_any_process() {
    let (fleet, _mounts) = with_images();
    for ids in [Ids::Root, Ids::Subordinate, Ids::One] {
        let mut node = node(&fleet, ids, "");
        node.feed("secret set pw", "hunter2").json();
        let apply = |node: &Member, text: &str| {
            let script = "trap 'cat /etc/app.conf' HUP; trap 'echo stopping; exit' USR1; touch /spool/x && touch /tmp/ready
                echo $(cat /run/pw $OTHER) >>data/runs; echo $(stat -c %u:%a data) $(cat data/runs) >/dev/stderr
                while :; do sleep 0.05; done";
            let workload = json!({
                "name": "app", "image": "app.tar", "args": [script], "exclusive": true, "limits": {"memory": "64MiB"},
                "volumes": {"data": "/srv/data"},
                "secrets": {"PW": {"file": "pw", "path": "/run/pw"}, "OTHER": {"file": "pw"}},
                "files": {"/etc/app.conf": {"text": text, "on_change": "SIGHUP"}},
                "readiness": {"command": ["test", "-O", "/tmp/ready", "-a", "-d", "data"], "interval": "50ms"},
            });
            fleet.write("app.json", workload.to_string());
            let warnings = node.json("apply app.json --wait --timeout 60s")[0]["warnings"].to_string();
            assert!(warnings.contains("keeps data in /spool,") && !warnings.contains("/srv"), "{warnings}");
        };
        apply(&node, "one\n");
        let fence = node.json("ps app")[0]["fence"].clone();
        node.kill();
        let args = format!("up --listen {}", node.addr());
        start(&mut node, ids, &args, &fleet.path("cdi"));
        apply(&node, "two\n");
        until_eq(["1000:750 hunter2hunter2", "two"], || output(&node, "app"));
        assert_eq!(node.json("ps app")[0]["fence"], fence);

        let export = node.run(&format!("volume export data {ids:?}.tar"));
        if ids == Ids::Subordinate {
            assert_has(export.error(1, "failed"), &["subordinate id"]);
        } else {
            export.json();
        }

        node.json("stop app --wait");
        assert_eq!(output(&node, "app").last().unwrap(), "stopping");
        node.json("start app --wait");
        assert!(output(&node, "app").contains(&"1000:750 hunter2hunter2 hunter2hunter2".into()));
        node.json("unload app --wait");
        node.json("volume rm data --now");
        node.json(&format!("image revoke {}", "0".repeat(64)));
        let left = |folder| fs::read_dir(node.dir.join(folder)).unwrap().count();
        until_eq([0; 4], || ["instances", "cache", "packages", "volumes"].map(left));
    }
}

#[test]
#[ignore = "needs root, umoci, skopeo and uidmap"]
fn a_containers_root_reaches_nothing_of_its_host() {
    let (fleet, _mounts) = with_images();
    let attempts = r#"try() { (eval "$2") >/dev/null 2>&1 && echo "$1"; }
        try state 'ls "$MOORLINE_INSTANCE"'
        try init 'cat /proc/1/environ || ls /proc/1/root/'
        try signal 'kill -0 $NODE'
        try device 'mknod /tmp/disk b 254 0'
        try mount 'mount -t tmpfs none /tmp'
        try namespace 'unshare -U true'
        try setting 'exec 3>>/proc/sys/kernel/core_pattern'
        try hostname 'hostname "$(hostname)"'
        try given 'touch /moorline/given/planted'
        try earlier 'test -e /bin/changed'
        touch /bin/changed /moorline/cache/file /dev/shm/file || echo cannot"#;
    for ids in [Ids::Root, Ids::Subordinate, Ids::One] {
        let node = node(&fleet, ids, "");
        for _ in 0..2 {
            let keys = json!({"image": "base.tar", "env": {"NODE": node.process().0}});
            assert_eq!(shell_job(&fleet, &node, attempts, keys), "", "{ids:?}");
        }
    }
}

#[test]
#[ignore = "needs root, umoci, skopeo and uidmap"]
fn in_private_networks_two_have_one_port_and_a_target_answers_under_its_name() {
    let (fleet, _mounts) = with_images();
    for ids in [Ids::Root, Ids::One] {
        let node = node(&fleet, ids, "");
        let server = |name: &str, script: &str, targets: &[&str]| {
            json!({
                "name": name, "image": "base.tar", "network": "private", "ports": {"sql": 5432}, "connects_to": targets,
                "command": ["nc", "-ll", "-p", "{{port.sql}}", "-e", "sh", "-c", script],
                "readiness": {"tcp": "sql", "interval": "100ms"},
            })
        };
        let mut db = server("db", "echo db", &[]);
        db["replicas"] = json!(2);
        fleet.write(
            "all.json",
            json!({"workload": [db, server("pool", "echo pool $(sleep 1 | nc db 5432)", &["db"])]})
                .to_string(),
        );
        node.json("apply all.json --wait --timeout 60s");
        let mut answer = String::new();
        let port = port_of(&node, "pool", "sql");
        std::net::TcpStream::connect(("127.0.0.1", port)).unwrap().read_to_string(&mut answer).unwrap();
        assert_eq!(answer, "pool db\n");
        // It was not published.
        assert!(std::net::TcpStream::connect(("127.0.0.2", port)).is_err());

        fleet.write("lost.json", server("lost", "true", &["absent"]).to_string());
        assert_has(node.run("apply lost.json").error(2, "invalid"), &["apply that first"]);
    }
}

#[test]
#[ignore = "needs root, umoci, skopeo and uidmap"]
fn a_gpu_comes_with_what_its_cdi_file_lists() {
    let (fleet, _mounts) = with_images();
    let dir = fleet.path("").display().to_string();
    fleet.sh(r#"mkdir cdi; echo library >libmock.so.1; cat >hook <<'END'
#!/bin/sh
bundle=$(sed 's/.*"bundle":"\([^"]*\)".*/\1/')
root=$(sed 's/.*"path":"\([^"]*\)".*/\1/' "$bundle/config.json")
test -e "$root/lib/$1" && ln -s "$1" "$root/lib/$NAME"
END
        chmod +x hook"#);
    for ids in [Ids::Root, Ids::One] {
        let _ = fs::remove_file(fleet.path("cdi/mock.yaml"));
        let node = node(&fleet, ids, "--gpu model=mock,count=1");
        let script =
            "echo $DRIVER $CARD $(cat /lib/libmock.so) $(ls /dev/mock*) $(head -c1 /dev/mock0 | wc -c)";
        let keys = json!({"image": "base.tar", "resources": {"gpu": 1}});
        fleet.write(
            "job.json",
            json!({"image": "base.tar", "resources": {"gpu": 1}, "command": ["true"]}).to_string(),
        );
        assert_has(node.run("job submit job.json --wait").error(1, "failed"), &["no CDI file names the GPU"]);

        let id = node.sees(&node)["gpus"][0]["id"].clone();
        fleet.write(
            "cdi/mock.yaml",
            format!(
                "cdiVersion: 0.5.0
kind: example.com/gpu
containerEdits:
  env: [DRIVER=1]
  mounts:
  - {{hostPath: {dir}libmock.so.1, containerPath: /lib/libmock.so.1, options: [ro, bind]}}
  hooks:
  - {{hookName: createContainer, path: {dir}hook, args: [hook, libmock.so.1], env: [NAME=libmock.so]}}
devices:
- name: {id}
  containerEdits: {{env: [CARD=first], deviceNodes: [{{path: /dev/mock0, hostPath: /dev/zero}}]}}
- name: other
  containerEdits: {{env: [CARD=other], deviceNodes: [{{path: /dev/mock1, hostPath: /dev/zero}}]}}"
            ),
        );
        assert_eq!(shell_job(&fleet, &node, script, keys), "1 first library /dev/mock0 1\n");
    }
}

#[test]
#[ignore = "needs root, buildah, umoci, uidmap, and Debian's PostgreSQL and nginx"]
fn the_example_runs_on_three_hosts_as_root_and_as_an_ordinary_user() {
    private_network();
    let fleet = confined_fleet();
    let example = Path::new(env!("CARGO_MANIFEST_DIR")).join("../examples/containers");
    fleet.sh(&format!("cp -r {}/. .; ./build.sh", example.display()));
    let _mounts = subordinate_ids(&fleet);
    let registry = moorline_tests::Registry::start(&fleet, "");
    fleet.sh("skopeo copy --quiet oci-archive:db.tar oci:layout:db");
    assert_unpacks_as_umoci_does(
        &fleet,
        &fleet.up("solo", ""),
        &registry.push("oci:layout:db", "postgres", ""),
        "layout:db",
    );

    for ids in [Ids::Root, Ids::Subordinate] {
        let controller = fleet.up(&format!("c{}", ids as u8), "--no-host");
        let _hosts = [0, 1, 2].map(|n| {
            let mut host = fleet.member(&format!("h{}-{n}", ids as u8));
            start(
                &mut host,
                ids,
                &format!("host --listen 127.0.0.1:0 --join {}", controller.invite("--tier pinned")),
                Path::new(""),
            );
            host
        });
        controller.feed("secret set db-password", "hunter2").json();
        controller.json("apply site.toml --wait --timeout 60s");
        let mut placed = column(&controller.json("ps"), "node");
        placed.sort();
        placed.dedup();
        assert_eq!(placed.len(), 3);
        let visit = || fleet.sh("busybox wget -qO- http://127.0.0.2:8080/");
        assert_eq!(visit(), "visit 1\n");
        controller.json("stop db --wait");
        assert_has(output(&controller, "db").join("\n"), &["received fast shutdown request"]);
        controller.json("start db --wait");
        assert_eq!(visit(), "visit 2\n");
        controller.json("unload proxy --wait");
    }

    let node = node(&fleet, Ids::One, "");
    node.feed("secret set db-password", "hunter2").json();
    node.json("apply site.toml");
    until("the advice", || node.json("ps db").to_string().contains("usermod --add-subuids").then_some(()));
}

#[test]
fn what_compose_would_take_is_read_the_same_or_refused() {
    let fleet = fleet();
    let check = |keys: &str| {
        fleet.write("w.toml", format!("name = 'db'\nimage = 'postgres:17'\n{keys}"));
        fleet.run("check w.toml --json")
    };
    let plain = check("workdir = '/srv'\nvolumes.data = '/data'").json();
    assert_eq!(check("workdir = '/srv/'\nvolumes.data = '/data/'").json(), plain);
    for (keys, message) in [
        ("volumes.data = '/data:rw'", "with no options"),
        ("volumes.data = '/'", "the whole container"),
        ("volumes.data = '/proc/x'", "that the host provides"),
        ("volumes.data = '/data'\nfiles.'/data/conf'.text = ''", "hidden by a volume"),
        ("entrypoint = ['sh']", "did you mean `command`"),
        ("ports.sql = 5432\npublish.sql = 5432", "needs network"),
        ("isolation = 'none'", "always confined"),
    ] {
        assert_has(check(keys).error(2, "invalid-file"), &[message]);
    }
}

#[test]
#[ignore = "needs root, umoci, skopeo and uidmap"]
fn a_command_runs_inside_the_container_as_its_user() {
    let (fleet, _mounts) = with_images();
    for ids in [Ids::Root, Ids::Subordinate, Ids::One] {
        let node = node(&fleet, ids, "");
        let keys = json!({"name": "app", "image": "app.tar", "args": ["echo mine >/tmp/mark; echo up; exec sleep 600"]});
        fleet.write("app.json", keys.to_string());
        node.json("apply app.json --wait --timeout 60s");
        until_eq(["up"], || output(&node, "app"));
        let said =
            crate::exec::shell(&node, "app", "echo $(id -un) $PWD $A $(cat /etc/app.conf /tmp/mark)").text();
        assert_eq!(said, "app /srv image old mine\n", "{ids:?}");
    }
}
