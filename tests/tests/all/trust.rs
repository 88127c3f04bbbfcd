//! Who is trusted, over real libp2p connections.

use moorline_kernel::limits;
use moorline_tests::{Member, PATIENCE, column, until, until_eq};
use moorline_transport::{Event, Transport};
use tokio::sync::mpsc;

use crate::support::*;

fn tier(controller: &Member, host: &Member) -> String {
    controller.sees(host)["tier"].as_str().unwrap_or("unknown").to_owned()
}

/// The message of the one failure in a sync, which must be a key mismatch.
#[track_caller]
fn mismatch(controller: &Member, sync: &str) -> String {
    let failed = &controller.json(sync)["failed"];
    assert_eq!(column(failed, "code"), ["key-mismatch"]);
    column(failed, "message").remove(0)
}

#[test]
fn work_reaches_hosts_over_tcp_and_over_quic_alone() {
    let fleet = fleet();
    let controller = fleet.up("controller", "--no-host");
    let tcp = fleet.host("tcp", &controller, "");
    let quic = format!("host --controller {} --listen /ip4/127.0.0.1/udp/0/quic-v1", controller.id);
    let quic = fleet.member("quic").started(&quic);
    assert!(quic.listen.iter().all(|addr| addr.ends_with("/quic-v1")), "{:?}", quic.listen);
    fleet.write("peers", format!("{}\n{}/p2p/{} pinned\n", tcp.listen[0], quic.listen[0], quic.id));
    assert_eq!(column(&controller.json("peers apply peers")["failed"], "message"), [""; 0]);
    assert_eq!([tier(&controller, &tcp), tier(&controller, &quic)], ["paired", "pinned"]);
    deploy(&fleet, &controller, "web", IDLE, "replicas = 'every-host'");
    let [a, b] = started(&fleet, "web");
    assert_ne!(a.node, b.node);
    deploy(&fleet, &controller, "vault", IDLE, "replicas = 2\nplacement.min_tier = 'pinned'");
    assert_eq!(started(&fleet, "vault").map(|start| start.node), [quic.id.as_str(); 2]);
}

#[test]
fn a_pin_refuses_every_other_key() {
    let fleet = fleet();
    let controller = fleet.up("controller", "--no-host");
    let (wanted, other) = (fleet.member("wanted"), fleet.host("other", &controller, ""));
    let message = mismatch(&controller, &format!("peers add {} pinned {}", other.addr(), wanted.id));
    assert_has(message, &[&wanted.id, &other.id]);
    assert_eq!(tier(&controller, &other), "unknown");
}

#[test]
fn listing_pinned_without_a_key_warns_with_the_line_to_write() {
    let fleet = fleet();
    let controller = fleet.up("controller", "--no-host");
    let host = fleet.host("gpu1", &controller, "");
    let added = controller.run(&format!("peers add {} pinned", host.addr()));
    assert_has(&added.stderr, &["warning", &host.addr(), &host.id]);
    assert_eq!(tier(&controller, &host), "pinned");
}

#[test]
fn an_impostor_inherits_nothing_and_the_host_keeps_its_tier_elsewhere() {
    let fleet = fleet();
    let controller = fleet.up("controller", "--no-host");
    let mut a = fleet.host("a", &controller, "");
    let port = a.addr();
    fleet.write("peers", &port);
    controller.json("peers apply peers");
    a.terminate();
    let b = fleet.member("b").started(&format!("host --controller {} --listen {port}", controller.id));
    assert_has(mismatch(&controller, "peers apply peers"), &[&a.id, &b.id, &format!("peers forget {port}")]);
    assert_eq!(controller.sees(&a)["problem"]["code"], "key-mismatch");
    assert_eq!(tier(&controller, &b), "unknown");

    a.start(&format!("host --controller {}", controller.contact()));
    deploy(&fleet, &controller, "web", IDLE, "replicas = 2");
    assert_eq!(started(&fleet, "web").map(|start| start.node), [a.id.as_str(); 2]);
    assert_eq!(tier(&controller, &a), "paired");
    assert_eq!(b.workers(), []);
}

#[test]
fn a_binding_outlives_a_restart_and_its_entry_until_it_is_forgotten() {
    let fleet = fleet();
    let mut controller = fleet.up("controller", "--no-host");
    let mut a = fleet.host("a", &controller, "");
    let port = a.addr();
    controller.json(&format!("peers add {port}"));
    controller.json(&format!("peers remove {port}"));
    controller.kill();
    a.kill();
    let b = fleet.member("b").started(&format!("host --controller {} --listen {port}", controller.id));
    controller.restart();
    // Another spelling of the same address.
    assert_has(mismatch(&controller, &format!("peers add {}", b.listen[0])), &[&a.id, &b.id]);
    assert_eq!(column(&controller.json(&format!("peers forget {port}"))["failed"], "message"), [""; 0]);
    assert_eq!([tier(&controller, &a), tier(&controller, &b)], ["discovered", "paired"]);
}

#[test]
fn a_host_that_names_another_controller_is_not_enrolled_and_tells_nothing() {
    let fleet = fleet();
    let (controller, rival) = (fleet.up("controller", "--no-host"), fleet.member("rival"));
    let mut host = fleet.host("private-name", &rival, "--label secret=yes");
    let failed = &controller.json(&format!("peers add {}", host.addr()))["failed"];
    assert_eq!(column(failed, "code"), ["not-enrolled"]);
    assert_has(&column(failed, "message")[0], &["moorline host --controller", &controller.id]);
    let row = controller.sees(&host);
    assert_eq!(row["problem"]["code"], "not-enrolled");
    assert!(!row.to_string().contains("private-name") && !row.to_string().contains("secret"), "{row}");
    workload(&fleet, "web", IDLE, "");
    controller.run("apply web.toml --timeout 300ms").error(1, "timeout");

    host.terminate();
    host.start(&format!("host --controller {} --listen {}", controller.id, host.addr()));
    assert_eq!(started::<1>(&fleet, "web")[0].node, host.id);
    assert!(controller.sees(&host)["problem"].is_null());
}

#[test]
fn a_host_that_dials_in_gets_nothing_until_its_key_is_listed() {
    let fleet = fleet();
    let controller = fleet.up("controller", "--no-host");
    let mut host = fleet.member("nat").started(&format!("host --controller {}", controller.contact()));
    assert_eq!(host.listen, [""; 0]);
    until_eq("discovered", || tier(&controller, &host));
    workload(&fleet, "web", IDLE, "placement.min_tier = 'discovered'");
    controller.run("apply web.toml --timeout 500ms").error(1, "timeout");
    assert_eq!(starts(&fleet, "web"), []);

    controller.json(&format!("peers add {}", host.json("id")["key"].as_str().unwrap()));
    assert_eq!(started::<1>(&fleet, "web")[0].node, host.id);

    // The controller and its address are remembered.
    host.kill();
    host.start("host --listen 127.0.0.1:0");
    controller.json("scale web 2 --wait --timeout 60s");
    started::<2>(&fleet, "web");
}

#[test]
fn a_demoted_host_keeps_its_work_and_gets_no_more() {
    let fleet = fleet();
    let (controller, [host]) = fleet.cluster([""]);
    deploy(&fleet, &controller, "web", "echo up; note; exec sleep 600", "restart.backoff = '20ms'");
    let [first] = started(&fleet, "web");
    controller.json("peers remove h0");
    assert_eq!(tier(&controller, &host), "discovered");
    first.process.signal(rustix::process::Signal::KILL);
    assert_eq!(started::<2>(&fleet, "web")[1].fence, first.fence);
    until_eq(["up", "up"], || output(&controller, "web"));
    controller.run("scale web 2 --timeout 500ms").error(1, "timeout");
    controller.json("unload web --wait");
    until_eq([], || host.workers());
    started::<2>(&fleet, "web");
}

#[tokio::test(flavor = "multi_thread")]
async fn an_oversized_or_malformed_frame_costs_only_its_sender() {
    let fleet = fleet();
    let (controller, [host]) = fleet.cluster([""]);
    let (sender, mut events) = mpsc::channel(64);
    let (stranger, _) = Transport::start(bare_transport(), sender, Some).await.unwrap();
    for (dial, node) in (1..).zip([&controller, &host]) {
        stranger.dial(dial, endpoint(node));
        loop {
            match tokio::time::timeout(PATIENCE, events.recv()).await.unwrap().unwrap() {
                Event::Connected { conn, .. } => stranger.send(conn, vec![0; limits::FRAME_BYTES + 1]),
                Event::Closed { .. } => break,
                Event::Received { .. } => {}
                other => panic!("{other:?}"),
            }
        }
        until("the refusal to be logged", || node.log().find("frame that is too large"));
    }
    stranger.dial(3, endpoint(&host));
    let Some(Event::Connected { conn, .. }) = events.recv().await else { panic!("the host is gone") };
    stranger.send(conn, b"not a message".to_vec());
    until_eq(1, || controller.sees(&host)["vitals"]["refused_messages"].clone());

    deploy(&fleet, &controller, "web", IDLE, "");
    assert_eq!(started::<1>(&fleet, "web")[0].node, host.id);
}

#[test]
fn removing_a_node_takes_all_its_entries_and_never_raises_it() {
    let fleet = fleet();
    let (controller, [host]) = fleet.cluster([""]);
    fleet.write("both", format!("{} pinned\n{} paired\n", host.addr(), host.id));
    controller.json("peers apply both");
    controller.json(&format!("peers remove {}", host.id));
    assert_eq!(controller.sees(&host)["tier"], "discovered");
    assert!(!controller.json("audit").to_string().contains("paired -> pinned"));
}
