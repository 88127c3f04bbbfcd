//! What narrows a node's work is remembered until it is lifted by name.

use moorline::{ErrorCode, Node, Protection};
use moorline_tests::{Member, until_eq};
use serde_json::{Value, json};

use crate::support::*;

fn narrowed(controller: &Member, host: &Member) -> Value {
    let row = controller.sees(host);
    json!([
        row["packages_only"],
        row["trusted_signers"],
        row["capacity"]["memory"] == 256 << 20,
        row["concurrency"] == 1
    ])
}

#[test]
fn a_restart_without_the_flags_keeps_them_and_only_lift_drops_one() {
    let fleet = fleet();
    let mut controller = fleet.up("controller", "--no-host");
    let signer = fleet.member("signer").id.clone();
    let flags =
        format!("--packages-only --trust-signer {signer} --capacity cpu=64,memory=256MiB --concurrency 1");
    let mut host = fleet.joined("host", &controller, &flags);
    let (plain, listen) = (format!("host --controller {}", controller.contact()), controller.addr());
    let before = json!([true, [signer], true, true]);
    until_eq(before.clone(), || narrowed(&controller, &host));

    controller.terminate();
    controller.start(&format!("up --listen {listen}"));
    host.terminate();
    host.start(&format!("{plain} --capacity cpu=64 --label start=2"));
    until_eq("2", || controller.sees(&host)["labels"]["start"].clone());
    assert_eq!(
        (narrowed(&controller, &host), &controller.sees(&controller)["runtimes"]),
        (before, &json!([]))
    );
    assert_has(host.log(), &["keeping --packages-only", "--lift packages-only"]);

    host.terminate();
    host.start(&format!("{plain} --capacity cpu=64 --lift packages-only,capacity --lift concurrency"));
    let after = json!([false, [signer], false, false]);
    until_eq(after.clone(), || narrowed(&controller, &host));
    host.terminate();
    host.start(&format!("{plain} --capacity cpu=64 --label start=4"));
    until_eq("4", || controller.sees(&host)["labels"]["start"].clone());
    assert_eq!(narrowed(&controller, &host), after);
    assert_has(
        host.run("host --lift everything").error(2, "invalid"),
        &["run-as, isolation, min-isolation, packages-only"],
    );
}

#[tokio::test]
async fn a_node_that_kept_to_loopback_does_not_open_to_the_world_and_a_hook_is_not_forgotten() {
    let dir = fleet();
    let node = || Node::controller(dir.path("node"));
    node().listen("127.0.0.1:0").admit(|_| Ok(())).start().await.unwrap().shutdown().await.unwrap();

    let refusal = node().start().await.unwrap_err();
    assert_eq!(refusal.code(), ErrorCode::Conflict);
    assert_has(refusal.message(), &["admission hook", "--lift admit"]);
    // A start that fails changes nothing.
    assert!(node().lift(Protection::Admit).run_as("no such user").start().await.is_err());
    assert!(node().start().await.is_err());

    let started = node().lift(Protection::Admit).listen_by_default().start().await.unwrap();
    assert!(started.listen_addrs()[0].starts_with("/ip4/127.0.0.1/"));
    started.shutdown().await.unwrap();

    std::fs::write(dir.path("node/protections.json"), "").unwrap();
    assert_eq!(node().start().await.unwrap_err().code(), ErrorCode::Damaged);
}

#[test]
#[ignore = "needs root, to change user"]
fn work_does_not_come_to_run_as_root_by_a_restart() {
    let fleet = fleet();
    std::fs::set_permissions(fleet.path(""), std::os::unix::fs::PermissionsExt::from_mode(0o755)).unwrap();
    let mut node = fleet.up("solo", "--run-as nobody");
    let user = |node: &Member| {
        fleet.write("job.json", json!({"command": ["sh", "-c", "id -un >$MOORLINE_OUTPUT"]}).to_string());
        let id = node.json("job submit --wait job.json")["id"].clone();
        node.json(&format!("job output {id}"))["output"].clone()
    };
    node.terminate();
    node.start("up --listen 127.0.0.1:0");
    assert_eq!(user(&node), "nobody\n");

    // As release 1 left it.
    node.terminate();
    std::fs::remove_file(node.dir.join("protections.json")).unwrap();
    assert_has(node.run("up --listen 127.0.0.1:0").error(1, "conflict"), &["another user", "--lift run-as"]);
    node.start("up --listen 127.0.0.1:0 --lift run-as");
    assert_eq!(user(&node), "root\n");
}

#[test]
fn no_host_ends_the_work_of_an_earlier_start() {
    let fleet = fleet();
    let mut node = fleet.up("solo", "");
    fleet.write("s.toml", "name = 's'\ncommand = ['sh', '-c', 'echo $$; exec sleep 600']");
    node.json("apply s.toml --wait");
    let pid = moorline_tests::until("its pid", || output(&node, "s").pop());
    node.terminate();
    node.start("up --no-host --listen 127.0.0.1:0");
    until_eq(false, || std::path::Path::new("/proc").join(&pid).exists());
    until_eq(true, || node.json("ps").to_string().contains("--no-host"));
}

#[test]
#[ignore = "needs root, to change user"]
fn work_that_ran_as_root_is_restarted_as_the_user_that_is_named_later() {
    let fleet = fleet();
    std::fs::set_permissions(fleet.path(""), std::os::unix::fs::PermissionsExt::from_mode(0o755)).unwrap();
    let mut node = fleet.up("solo", "");
    fleet.write("s.toml", "name = 's'\ncommand = ['sh', '-c', 'id -un; exec sleep 600']");
    node.json("apply s.toml --wait");
    for _ in 0..2 {
        node.terminate();
        node.start("up --run-as nobody --listen 127.0.0.1:0");
        until_eq("ready", || node.json("workloads")[0]["state"].clone());
        until_eq(["root", "nobody"].map(String::from).to_vec(), || output(&node, "s"));
    }
}

#[test]
fn a_setting_that_is_both_given_and_lifted_is_refused() {
    let fleet = fleet();
    let node = fleet.member("node");
    for (args, setting) in [
        ("up --no-host", "no-host"),
        ("host --packages-only", "packages-only"),
        ("up --concurrency 1", "concurrency"),
        ("host", "listen"),
    ] {
        let refusal = node.run(&format!("{args} --listen 127.0.0.1:0 --lift {setting}")).error(2, "invalid");
        assert_has(refusal, &[&format!("`--lift {setting}` contradicts `--{setting}`")]);
    }
}
