//! What needs root: private networks, and processes of another user.

use std::fs::{self, Permissions};
use std::os::unix::fs::PermissionsExt;

use moorline_tests::{Member, Network, column, until, until_eq};

use crate::support::*;

#[test]
#[ignore = "needs root and iproute2, for network namespaces"]
fn a_partition_of_two_against_three_never_doubles_exclusive_work_nor_loses_ordinary_work() {
    let (network, fleet) = (Network::new(5), fleet());
    let start = |n: usize, args: &str| {
        let args = format!("{args} --listen {}:0", network.place(n).ip);
        fleet.member(&format!("n{n}")).at(network.place(n)).started(&args)
    };
    let controller = start(0, "up --no-host");
    let host = |n| start(n, &format!("host --controller {} --label far={}", controller.id, n >= 3));
    let hosts: [Member; 4] = [1, 2, 3, 4].map(host);
    controller.trust(&hosts);
    let is_far = |start: &Start| hosts[2..].iter().any(|host| host.id == start.node);
    let rest = "move_after = '2s'\nplacement.prefer = ['far == true']";
    deploy(&fleet, &controller, "web", IDLE, rest);
    deploy(
        &fleet,
        &controller,
        "sole",
        &format!("trap '' TERM; {SOLE}"),
        &format!("{rest}\nexclusive = true\nlease = '4s'"),
    );
    let ([web], [owner]) = (started(&fleet, "web"), started(&fleet, "sole"));
    assert!(is_far(&web) && is_far(&owner));

    network.partition(&[3, 4]);
    let ([_, stand_in], [_, successor]) = (started(&fleet, "web"), started(&fleet, "sole"));
    assert!(!is_far(&stand_in) && !is_far(&successor) && successor.fence > owner.fence);
    assert!(web.process.is_running() && !owner.process.is_running());
    until_eq("offline", || controller.sees(&hosts[3])["health"].clone());

    network.heal();
    until("one ordinary replica, and a healthy fleet", || {
        let running = alive(&fleet, "web").len();
        assert_ne!(running, 0);
        (running == 1 && hosts.iter().all(|host| controller.sees(host)["health"] == "healthy")).then_some(())
    });
    until_eq(["running"; 2], || column(&controller.json("ps"), "state"));
    // Nothing started after the heal, so the one that is left never paused.
    started::<2>(&fleet, "web");
    assert_eq!(alive(&fleet, "sole"), [successor]);
    assert_eq!(fleet.lines("overlaps"), [""; 0]);
}

#[test]
#[ignore = "needs root, to run a process as another user"]
fn a_process_run_as_another_user_cannot_read_the_nodes_key() {
    let fleet = fleet();
    fs::set_permissions(fleet.path(""), Permissions::from_mode(0o711)).unwrap();
    assert_has(
        fleet.run("up --listen 127.0.0.1:0 --run-as no-such-user --json").error(2, "invalid"),
        &["no-such-user"],
    );
    let node = fleet.up("solo", "--run-as nobody");
    let script = r#"id -un; id -G | wc -w; touch "$HOME/a" "$MOORLINE_CACHE/b" && echo writes
        for file in key store.redb log.redb admin.sock logs .; do [ -r "$OUT/solo/$file" ] && echo "reads $file"; done
        echo end; exec sleep 600"#;
    deploy(&fleet, &node, "web", script, "readiness.command = ['sh', '-c', '[ $(id -un) = nobody ]']");
    until_eq(["nobody", "1", "writes", "end"], || output(&node, "web"));
    assert!(!node.log().contains("run as root"));
    node.json("unload web --wait");
    assert_eq!(node.workers(), []);
    assert_has(fleet.up("careless", "").log(), &["run as root", "--isolation standard"]);
}
