//! Operating a cluster from a directory with no node, under a role.

use std::io::{Read, Write};
use std::net::TcpStream;
use std::process::Command;

use moorline::{ErrorCode, Logins, OperatorRole, Plane};
use moorline_tests::{Outcome, column, leader, until, until_eq};

use crate::support::*;

#[test]
fn an_admin_does_everything_from_afar_and_through_a_change_of_leader() {
    let fleet = fleet();
    let mut controllers = fleet.controllers(3);
    let ann = fleet.operator("ann", &controllers[0], "--role admin");
    deploy(&fleet, &ann, "web", "echo hello; exec sleep 600", "replicas = 3");
    until_eq(3, || output(&ann, "web").len());
    ann.feed("secret set key", "value").json();
    assert_eq!(
        shell_job(&fleet, &ann, "echo $KEY", serde_json::json!({"secrets": {"KEY": "key"}})),
        "value\n"
    );
    ann.json("backup ours.backup --recovery-key recovery.key");
    fleet.run("backup ours.backup --verify").text();
    assert_has(ann.run("metrics").text(), &["moorline_quorum 1"]);
    assert_has(ann.json("doctor").to_string(), &["logged in as ann", "3 of 3 controllers"]);
    ann.run("down").error(1, "forbidden");

    let mut events = ann.stream("events");
    let first = leader(&controllers);
    controllers[first].power_off();
    ann.json("scale web 1 --wait --timeout 60s");
    until("an event from the next leader", || {
        ann.json("scale web 1");
        std::iter::from_fn(|| events.next_within(seconds(0.2))).find(|event| event["action"] == "scale")
    });
    let audit = ann.json("audit");
    let applied = audit.as_array().unwrap().iter().find(|record| record["action"] == "apply").unwrap();
    assert_eq!(applied["actor"], "operator ann");
}

#[test]
fn a_login_follows_the_controllers_to_new_addresses() {
    let fleet = fleet();
    let mut first = fleet.up("first", "");
    let ann = fleet.operator("ann", &first, "--role admin");
    let second = fleet.host("second", &first, "");
    let _worker = fleet.joined("worker", &first, "");
    deploy(&fleet, &ann, "web", IDLE, "placement.host = 'worker'");
    ann.add_controller(&second);
    ann.json("controllers remove first");
    first.power_off();
    assert_eq!(column(&ann.json("controllers ls"), "name"), ["second"]);
    until_eq(Some(0), || ann.run("exec web -- true").status);
}

#[test]
fn a_reader_sees_state_and_logs_and_no_variable_file_token_or_backup() {
    let fleet = fleet();
    let controller = fleet.up("boss", "");
    deploy(
        &fleet,
        &controller,
        "web",
        "echo hello; exec sleep 600",
        "env.HUSH = 'marker'\nvolumes = ['data']",
    );
    let reader = fleet.operator("reader", &controller, "--role read");
    until_eq(["hello"], || output(&reader, "web"));
    for args in [
        "ps",
        "top",
        "workloads",
        "history web",
        "explain web",
        "nodes",
        "node show boss",
        "audit",
        "operators ls",
        "volume ls",
    ] {
        assert!(!reader.run(args).text().contains("marker"), "{args}");
    }
    for args in [
        "show web",
        "definition web",
        "diff web.toml",
        "exec web -- env",
        "volume export data data.tar",
        "invite",
        "invite --operator --role admin",
        "join-secret show",
        "backup ours.backup --recovery-key recovery.key",
        "stop web",
        "job submit -- true",
    ] {
        assert_has(reader.run(args).error(1, "forbidden"), &["`reader` has the role `read`"]);
    }
}

#[test]
fn a_deployer_keeps_to_its_prefix() {
    let fleet = fleet();
    let controller = fleet.up("boss", "");
    deploy(&fleet, &controller, "bank", IDLE, "ports.api = 'auto'");
    controller.feed("secret set bank-key", "value").json();
    let theirs = controller.json("job submit --name bank-audit -- sleep 600")["id"].clone();
    let ci = fleet.operator("ci", &controller, "--role deploy --prefix shop-");
    ci.feed("secret set shop-key", "value").json();
    deploy(&fleet, &ci, "shop-web", IDLE, "secrets.KEY = 'shop-key'\nvolumes = ['shop-data']");
    ci.json("job submit --wait --name shop-job -- true");
    ci.json("exec shop-web -- true");
    for rest in [
        "secrets.KEY = 'bank-key'",
        "connects_to = ['bank']",
        "volumes = ['data']",
        "isolation = 'none'",
        "user = 'root'",
        "writable = ['/etc']",
    ] {
        workload(&fleet, "shop-web", IDLE, rest);
        ci.run("apply shop-web.toml").error(1, "forbidden");
    }
    let cancel = format!("job cancel {theirs}");
    for args in [
        "apply bank.toml",
        "show bank",
        "restart bank",
        "exec bank -- true",
        "forward bank:api 127.0.0.1:0",
        &cancel,
        "secret rm bank-key",
        "node tier boss paired",
    ] {
        ci.run(args).error(1, "forbidden");
    }
}

#[test]
fn revoking_an_operator_ends_its_open_streams() {
    let fleet = fleet();
    let controller = fleet.up("boss", "");
    deploy(&fleet, &controller, "web", "echo hello; exec sleep 600", "ports.api = 'auto'");
    // The test listens in the instance's place.
    let server = std::net::TcpListener::bind(("127.0.0.1", port_of(&controller, "web", "api"))).unwrap();
    let ann = fleet.operator("ann", &controller, "--role admin");
    let mut streams = ["logs web --follow", "exec web -- tail -f web.toml /proc/version", "events"]
        .map(|args| ann.stream(args));
    until("every stream to begin", || {
        controller.json("scale web 1");
        streams[2].next_within(seconds(0.2))
    });
    assert!(streams[..2].iter_mut().all(|stream| stream.next().is_some()));
    let (_forward, local) = ann.forward("web:api");
    let mut socket = TcpStream::connect(local).unwrap();
    socket.write_all(b"?").unwrap();
    let (mut served, _) = server.accept().unwrap();
    served.read_exact(&mut [0]).unwrap();

    controller.json("operators revoke ann");
    socket.set_read_timeout(Some(moorline_tests::PATIENCE)).unwrap();
    let end = socket.read(&mut [0]).map_err(|error| error.kind());
    assert!(matches!(end, Ok(0) | Err(std::io::ErrorKind::ConnectionReset)), "{end:?}");
    for stream in &mut streams {
        assert_eq!(stream.status(), Some(1));
    }
    until_eq(1, || controller.workers().len());
    assert_has(ann.run("ps").error(1, "forbidden"), &["revoked"]);
    assert_eq!(column(&controller.json("operators ls"), "state"), ["revoked"]);
}

#[test]
fn a_pipeline_needs_one_variable_and_leaves_nothing_and_its_access_expires() {
    let fleet = fleet();
    let controller = fleet.up("boss", "");
    let home = fleet.path("home");
    let run = |token: &str, args: &str| {
        let mut command = Command::new(fleet.program());
        Outcome::of(
            command
                .env_clear()
                .env("HOME", &home)
                .env("MOORLINE_LOGIN", token)
                .arg("--json")
                .args(args.split(' ')),
        )
    };
    let token = controller.invite("--operator --role deploy --expires 1h");
    for _ in 0..2 {
        run(&format!("{token}\r\n"), "job submit --wait -- true").json();
    }
    assert!(!home.exists());
    run(&token[..token.len() - 3], "ps").error(2, "invalid");
    run(&controller.invite(""), "ps").error(2, "invalid");
    let brief = controller.invite("--operator --role read --expires 1s");
    until("its expiry", || run(&brief, "ps").stdout.contains("has expired").then_some(()));
}

#[test]
fn a_directory_names_several_clusters_and_a_token_logs_in_once() {
    let fleet = fleet();
    let (desk, clusters) = (fleet.member("desk"), ["east", "west"].map(|name| fleet.up(name, "")));
    let tokens = clusters.each_ref().map(|controller| controller.invite("--operator --role read"));
    desk.json(&format!("login --cluster east {}", tokens[0]));
    desk.feed("login --cluster east", &tokens[1]).error(1, "conflict");
    desk.feed("login --cluster west", format!("{}\n", tokens[1])).json();
    desk.run(&format!("login --cluster west {}", clusters[1].invite("--operator --role read")))
        .error(1, "conflict");
    let seen = |args| column(&desk.json(args), "name");
    assert_eq!([seen("nodes"), seen("nodes --cluster west")], [["east"], ["west"]]);
    desk.json("clusters use west");
    assert_eq!(seen("nodes"), ["west"]);
    desk.json("clusters rm east");
    assert_eq!(seen("clusters ls"), ["west"]);
    desk.run("nodes --cluster east").error(1, "not-found");
    assert_has(
        fleet.member("thief").run(&format!("login {}", tokens[1])).error(1, "forbidden"),
        &["has been used"],
    );
}

#[tokio::test]
async fn a_program_operates_a_cluster_with_a_token_or_a_login() {
    let fleet = fleet();
    let controller = fleet.up("boss", "");
    let local = Plane::attach(&controller.dir).await.unwrap();
    let token = local.invite_operator(OperatorRole::Read).name("ann").await.unwrap().token;
    let by_token = Plane::remote(&token).await.unwrap();
    assert_eq!(by_token.nodes().await.unwrap()[0].name, "boss");
    let logins = Logins::at(fleet.path("desk"));
    logins.login("prod", &token).await.unwrap();
    assert_eq!(logins.plane("prod").await.unwrap().whoami().await.unwrap().name, "ann");
    assert_eq!(by_token.nodes().await.unwrap_err().code(), ErrorCode::Forbidden);
}
