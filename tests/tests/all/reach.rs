//! Discovery, changing addresses, NAT and the relay, in private networks.

use std::io::{BufRead, BufReader, Read, Write};
use std::net::{Ipv4Addr, TcpStream};
use std::time::Instant;

use moorline_tests::{Network, PATIENCE, until_eq};
use serde_json::json;

use crate::support::*;

#[test]
#[ignore = "needs root and iproute2, for network namespaces"]
fn a_host_found_by_mdns_is_discovered_and_gets_nothing() {
    let (network, fleet) = (Network::new(2), fleet());
    let listen = |n| format!("--mdns --listen {}:0", network.place(n).ip);
    let controller =
        fleet.member("controller").at(network.place(0)).started(&format!("up --no-host {}", listen(0)));
    let host = fleet.member("found").at(network.place(1));
    let host = host.started(&format!("host --controller {} {}", controller.id, listen(1)));
    until_eq("discovered", || controller.sees(&host)["tier"].clone());
    assert_eq!(controller.sees(&host)["addr"], host.addr());
    workload(&fleet, "web", IDLE, "placement.min_tier = 'discovered'");
    controller.run("apply web.toml --timeout 2s").error(1, "timeout");
    assert_eq!(starts(&fleet, "web"), []);

    // Listing its key is enough, since the announcement says where it is.
    controller.json(&format!("peers add {}", host.id));
    assert_eq!(started::<1>(&fleet, "web")[0].node, host.id);
}

#[test]
#[ignore = "needs root and iproute2, for network namespaces"]
fn a_host_and_its_controller_find_each_other_by_mdns_after_either_changes_address() {
    let (mut network, fleet) = (Network::new(2), fleet());
    let flags = "--mdns --listen 0.0.0.0:7420";
    let controller =
        fleet.member("controller").at(network.place(0)).started(&format!("up --no-host {flags}"));
    let host = fleet
        .member("host")
        .at(network.place(1))
        .started(&format!("host --join {} {flags}", controller.invite("")));

    for machine in [1, 0] {
        network.readdress(machine, Ipv4Addr::new(192, 0, 2, 100 + machine as u8));
        until_eq(false, || controller.sees(&host)["health"] == "healthy");
        until_eq("healthy", || controller.sees(&host)["health"].clone());
    }
}

#[test]
#[ignore = "needs root and iproute2, for network namespaces"]
fn kademlia_finds_a_host_across_subnets_and_again_when_its_address_changes() {
    let (mut network, fleet) = (Network::routed(3, &[]), fleet());
    let start = |n: usize, name: &str, args: &str| {
        fleet.member(name).at(network.place(n)).started(&format!("{args} --listen 0.0.0.0:7420"))
    };
    // The bootstrap point is a host of no cluster, with no flag for it.
    let _point = start(0, "point", "host");
    let controller = start(1, "controller", "up --no-host --bootstrap 10.0.0.2");
    let host = start(2, "far", &format!("host --controller {} --bootstrap 10.0.0.2", controller.id));

    until_eq([json!("discovered"), json!("10.2.0.2:7420")], || {
        ["tier", "addr"].map(|field| controller.sees(&host)[field].clone())
    });
    controller.json(&format!("peers add {}", &host.id[40..]));
    deploy(&fleet, &controller, "web", IDLE, "move_after = 'never'");

    network.readdress(2, Ipv4Addr::new(10, 2, 0, 77));
    until_eq("10.2.0.77:7420", || controller.sees(&host)["addr"].clone());
    until_eq("healthy", || controller.sees(&host)["health"].clone());
    controller.json("scale web 2 --wait");
    assert!(started::<2>(&fleet, "web").iter().all(|start| start.node == host.id));
}

/// Answers `GET /N` with N blocks of 64 KiB, one a second, each filled with its number.
const SERVER: &str = r#"
import http.server, os, time
class Slow(http.server.BaseHTTPRequestHandler):
    def do_GET(self):
        self.send_response(200)
        self.end_headers()
        for block in range(int(self.path[1:])):
            self.wfile.write(bytes([block]) * 65536)
            time.sleep(1)
server = http.server.socketserver.ThreadingTCPServer(("127.0.0.1", int(os.environ["MOORLINE_PORT_HTTP"])), Slow)
server.serve_forever()
"#;

#[test]
#[ignore = "needs root, iproute2 and nftables, for network namespaces with NAT; and Python"]
fn http_between_hosts_behind_nat_outlasts_the_default_limits_of_a_relay_and_ends_with_a_demotion() {
    let (network, fleet) = (Network::routed(3, &[1, 2]), fleet());
    let controller =
        fleet.member("controller").at(network.place(0)).started("up --no-host --listen 0.0.0.0:7420");
    // They listen, and tell each other where, in vain.
    let join = |n: usize, name: &str| {
        fleet
            .member(name)
            .at(network.place(n))
            .started(&format!("host --join {} --listen 0.0.0.0:7420", controller.invite("")))
    };
    let (_server, client) = (join(1, "server"), join(2, "client"));
    fleet.write("server.py", SERVER);
    let rest = "ports.http = 'auto'\nreadiness.tcp = 'http'\nplacement.host = 'server'";
    deploy(&fleet, &controller, "web", r#"exec python3 "$OUT/server.py""#, rest);
    deploy(&fleet, &controller, "caller", IDLE, "connects_to = ['web']\nplacement.host = 'client'");
    assert_eq!(client.json("resolve web")[0]["addrs"], json!(["10.1.0.2:7420"]));

    let ((_direct, direct), (_relayed, relayed)) = (controller.forward("web"), client.forward("web"));
    let get = |addr, blocks: u8| {
        let mut socket = TcpStream::connect(addr).unwrap();
        socket.set_read_timeout(Some(PATIENCE)).unwrap();
        write!(socket, "GET /{blocks} HTTP/1.0\r\n\r\n").unwrap();
        let mut reader = BufReader::new(socket);
        let head: Vec<_> =
            (&mut reader).lines().map(Result::unwrap).take_while(|line| !line.is_empty()).collect();
        assert_eq!(head[0], "HTTP/1.0 200 OK");
        reader
    };
    // libp2p's defaults end a circuit after two minutes or 128 KiB.
    let began = Instant::now();
    for (addr, blocks) in [(direct, 1), (relayed, 125)] {
        let mut body = Vec::new();
        get(addr, blocks).read_to_end(&mut body).unwrap();
        assert!(
            body == (0..blocks).flat_map(|block| [block; 65536]).collect::<Vec<_>>(),
            "{} bytes",
            body.len()
        );
    }
    assert!(began.elapsed() > seconds(125.0));

    let mut open = get(relayed, 200);
    controller.json("peers remove client");
    assert_eq!(open.read_to_end(&mut Vec::new()).unwrap_err().kind(), std::io::ErrorKind::ConnectionReset);
}

/// A controller, a host that runs `web`, and one whose work may reach that. Each is in a place of its own, and listens.
fn server_and_client(network: &Network, fleet: &moorline_tests::Fleet) -> [moorline_tests::Member; 3] {
    let start = |n: usize, name: &str, args: &str| {
        fleet.member(name).at(network.place(n)).started(&format!("{args} --listen 0.0.0.0:7420"))
    };
    let controller = start(0, "controller", "up --no-host");
    let [server, client] = [(1, "server"), (2, "client")]
        .map(|(n, name)| start(n, name, &format!("host --join {}", controller.invite(""))));
    fleet.write("server.py", SERVER);
    let rest = "ports.http = 'auto'\nreadiness.tcp = 'http'\nplacement.host = 'server'";
    deploy(fleet, &controller, "web", r#"exec python3 "$OUT/server.py""#, rest);
    deploy(fleet, &controller, "caller", IDLE, "connects_to = ['web']\nplacement.host = 'client'");
    [controller, server, client]
}

#[test]
#[ignore = "needs root, iproute2 and nftables, for network namespaces with NAT; and Python"]
fn two_hosts_behind_nats_punch_a_hole_and_later_streams_leave_the_relay() {
    let (network, fleet) = (Network::behind_nats(3), fleet());
    let [controller, _server, client] = server_and_client(&network, &fleet);
    assert_eq!(client.json("resolve web")[0]["addrs"], json!(["192.168.1.2:7420"]));

    let (_forward, addr) = client.forward("web");
    let relayed = || {
        let before = controller.bytes_served();
        let mut socket = TcpStream::connect(addr).unwrap();
        socket.set_read_timeout(Some(PATIENCE)).unwrap();
        write!(socket, "GET /1 HTTP/1.0\r\n\r\n").unwrap();
        assert!(socket.read_to_end(&mut Vec::new()).unwrap() > 65536);
        controller.bytes_served() - before > 65536
    };
    assert!(relayed());
    until_eq(false, relayed);
}

#[test]
#[ignore = "needs root and iproute2, for network namespaces"]
fn an_invitation_names_the_real_address_among_container_bridges() {
    let (network, fleet) = (Network::routed(2, &[]), fleet());
    // The last is known only by not having the default route.
    for (n, name) in
        ["docker0", "br-1", "br-2", "virbr0", "other0", "other1", "other2", "other3"].iter().enumerate()
    {
        network.run(1, &format!("ip link add {name} type veth peer name far{n}; ip addr add 10.0.{}.1/24 dev {name}; ip link set {name} up; ip link set far{n} up", n + 17));
    }
    let controller = fleet.member("controller").at(network.place(1)).started("up --no-host");
    let host =
        fleet.member("host").at(network.place(0)).started(&format!("host --join {}", controller.invite("")));
    until_eq("healthy", || controller.sees(&host)["health"].clone());
    assert_eq!(controller.addr(), "10.1.0.2:7420");
}

#[test]
#[ignore = "needs root and iproute2, for network namespaces"]
fn with_ipv6_alone_default_flags_join_and_mdns_finds() {
    let (network, fleet) = (Network::new(3), fleet());
    for n in 0..3 {
        network.run(n, &format!("ip -4 addr flush dev eth0; ip addr add fd00::{}/64 dev eth0 nodad", n + 1));
        network.run(n, "while ip addr show tentative | grep -q .; do sleep 0.1; done");
    }
    let start = |n: usize, args: &str| fleet.member(&format!("n{n}")).at(network.place(n)).started(args);
    let controller = start(0, "up --no-host --mdns");
    let joined =
        start(1, &format!("host --join {} --listen 0.0.0.0:7420 --listen [::]:7420", controller.invite("")));
    until_eq("healthy", || controller.sees(&joined)["health"].clone());
    let found = start(2, &format!("host --controller {} --mdns", controller.id));
    until_eq("[fd00::3]:7420", || controller.sees(&found)["addr"].clone());
}

#[test]
#[ignore = "needs root, iproute2 and nftables, for network namespaces; and Python"]
fn a_dead_connection_between_hosts_is_closed_and_streams_take_the_relay() {
    let (network, fleet) = (Network::new(3), fleet());
    let [_controller, _server, client] = server_and_client(&network, &fleet);
    let (_forward, addr) = client.forward("web");
    let get = |blocks: u8| {
        let mut socket = TcpStream::connect(addr).unwrap();
        socket.set_read_timeout(Some(PATIENCE)).unwrap();
        write!(socket, "GET /{blocks} HTTP/1.0\r\n\r\n").unwrap();
        socket.read_exact(&mut [0; 64]).map(|()| socket).unwrap()
    };

    let mut open = get(200);
    let server = network.place(1).ip;
    network.run(2, &format!("nft 'add table ip t; add chain ip t c {{ type filter hook input priority 0; }}; add rule ip t c ip saddr {server} drop'"));
    get(1);
    assert_eq!(open.read_to_end(&mut Vec::new()).unwrap_err().kind(), std::io::ErrorKind::ConnectionReset);
}

#[test]
#[ignore = "needs root, to set a host name in a namespace"]
fn the_longest_host_name_gives_a_name_that_begins_with_it() {
    let (fleet, name) = (fleet(), format!("{}.example", "gpu-node".repeat(7)));
    // SAFETY: only unsharing the table of descriptors is unsafe.
    unsafe { rustix::thread::unshare_unsafe(rustix::thread::UnshareFlags::NEWUTS) }.unwrap();
    rustix::system::sethostname(name.as_bytes()).unwrap();
    let nodes = tokio::runtime::Runtime::new().unwrap().block_on(async {
        moorline::Node::controller(fleet.path("node")).start().await.unwrap().plane().nodes().await.unwrap()
    });
    assert_eq!((name.len(), &*nodes[0].name), (64, &name[..63]));
}
