//! The files in `examples/`: PostgreSQL, Redis, nginx, gunicorn and Celery, under the default isolation.

use std::fs;
use std::io::{Read, Write};
use std::net::TcpStream;
use std::os::unix::fs::PermissionsExt;
use std::path::Path;
use std::process::Command;
use std::sync::atomic::{AtomicBool, Ordering};

use moorline_tests::{Fleet, Member, Outcome, private_network, until};

use crate::postgres::Stop;
use crate::support::*;

fn node_with_examples(fleet: &Fleet) -> Member {
    private_network();
    let copy =
        |from: &Path, to| Outcome::of(Command::new("cp").arg("-r").arg(from).arg(fleet.path(to))).text();
    copy(&Path::new(env!("CARGO_MANIFEST_DIR")).join("../examples"), "examples");
    copy(
        std::env::var("MOORLINE_TEST_APPS").expect("it names where pip has put gunicorn and Celery").as_ref(),
        "apps",
    );
    fs::create_dir(fleet.path("bin")).unwrap();
    for name in ["gunicorn", "celery"] {
        let script =
            format!("#!/bin/sh\nPYTHONPATH={} exec python3 -m {name} \"$@\"", fleet.path("apps").display());
        fs::set_permissions(fleet.write(&format!("bin/{name}"), script), fs::Permissions::from_mode(0o755))
            .unwrap();
    }
    let mut node = fleet.member("solo");
    node.start_with("up --listen 127.0.0.1:0", |command| {
        command.env("PATH", format!("{}:/usr/sbin:/usr/bin:/bin", fleet.path("bin").display()));
    });
    node
}

fn get(path: &str) -> std::io::Result<String> {
    let mut socket = TcpStream::connect("127.0.0.1:80")?;
    socket.write_all(format!("GET {path} HTTP/1.0\r\n\r\n").as_bytes())?;
    let mut answer = String::new();
    socket.read_to_string(&mut answer).map(|_| answer)
}

#[test]
#[ignore = "needs root, and Debian's PostgreSQL"]
fn postgresql_runs_confined_and_keeps_its_rows() {
    let fleet = confined_fleet();
    let node = node_with_examples(&fleet);
    node.feed("secret set db-password", "hunter2").json();
    node.json("apply examples/postgres.toml --wait --timeout 100s");
    let ask = |query: &str| {
        Outcome::of(Command::new("psql").args(["postgres://postgres:hunter2@127.0.0.1", "-XAtqc", query]))
            .text()
    };
    ask("create table t as select 7");
    node.json("stop db --wait");
    assert_has(output(&node, "db").join("\n"), &["fast shutdown", "database system is shut down"]);
    node.json("start db --wait");
    assert_eq!(ask("table t"), "7\n");
}

#[test]
#[ignore = "needs root, Debian's nginx and Redis, and gunicorn and Celery"]
fn a_rollout_and_a_new_nginx_configuration_fail_no_request() {
    let fleet = confined_fleet();
    let node = node_with_examples(&fleet);
    node.json("apply examples/redis.toml examples/shop.toml --wait --timeout 100s");
    let shows = |text: &str| until(text, || get("/").ok().filter(|answer| answer.contains(text)));
    let edit = |file: &str, from: &str, to: &str| {
        fleet.write(file, fs::read_to_string(fleet.path(file)).unwrap().replace(from, to));
        node.json("apply examples/shop.toml --wait --timeout 100s");
    };
    shows("Hello from the shop");

    let stopped = AtomicBool::new(false);
    std::thread::scope(|scope| {
        let _stop = Stop(&stopped);
        for _ in 0..2 {
            scope.spawn(|| {
                while !stopped.load(Ordering::Relaxed) {
                    assert_has(get("/").unwrap(), &["200 OK", "from the shop"]);
                    std::thread::sleep(seconds(0.005));
                }
            });
        }
        edit("examples/shop.env", "Hello", "Welcome");
        shows("Welcome from the shop");
        edit("examples/nginx.conf", "X-Front one", "X-Front two");
        shows("X-Front: two");
    });
    let front = node.json("ps front --all");
    assert!(front.as_array().unwrap().len() == 1 && front[0]["restarts"] == 0);

    assert_has(get("/order").unwrap(), &["200 OK"]);
    let has_said = |word: &str| output(&node, "worker").iter().any(|line| line.ends_with(word));
    until("the task", || has_said("packing").then_some(()));
    node.json("stop worker --wait");
    assert!(has_said("packed"));
}
