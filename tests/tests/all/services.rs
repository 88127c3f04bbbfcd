//! Streams over real connections: `forward`, processes' loopback ports, the ingress gateway and the relay.

use std::io::{ErrorKind, Read, Write};
use std::net::{Ipv4Addr, Shutdown, SocketAddr, TcpListener, TcpStream};

use moorline::{Node, NodeId, Workload};
use moorline_tests::{Fleet, Member, PATIENCE, column, until, until_eq};
use moorline_transport::{Event, PeerPolicy, Transport};
use serde_json::json;
use tokio::io::{AsyncReadExt, AsyncWriteExt};

use crate::support::*;

/// Deploys `echo` on this host. The test itself listens on the instance's port, as the process could.
fn echo(fleet: &Fleet, controller: &Member, host: &str) {
    serve(fleet, controller, host, |socket| drop(std::io::copy(&mut &socket, &mut &socket)));
}

fn serve(fleet: &Fleet, controller: &Member, host: &str, each: impl Fn(TcpStream) + Clone + Send + 'static) {
    deploy(fleet, controller, "echo", IDLE, &format!("ports.api = 'auto'\nplacement.host = '{host}'"));
    let listener = TcpListener::bind((Ipv4Addr::LOCALHOST, port_of(controller, "echo", "api"))).unwrap();
    std::thread::spawn(move || {
        for socket in listener.incoming().flatten() {
            let each = each.clone();
            std::thread::spawn(move || each(socket));
        }
    });
}

fn dial(addr: SocketAddr) -> std::io::Result<TcpStream> {
    TcpStream::connect(addr).and_then(|socket| socket.set_read_timeout(Some(PATIENCE)).map(|()| socket))
}

/// Sends the bytes, ends that direction, and returns all that comes back.
fn exchange(addr: SocketAddr, bytes: &[u8]) -> std::io::Result<Vec<u8>> {
    let (socket, mut back) = (dial(addr)?, Vec::new());
    std::thread::scope(|scope| {
        scope.spawn(|| (&socket).write_all(bytes).and_then(|()| socket.shutdown(Shutdown::Write)));
        (&socket).read_to_end(&mut back)
    })?;
    Ok(back)
}

#[test]
fn forward_carries_megabytes_and_hundreds_of_connections_directly_and_through_the_relay() {
    let fleet = fleet();
    let controller = fleet.up("controller", "--no-host");
    let (_server, client) =
        (fleet.joined("server", &controller, ""), fleet.joined("client", &controller, ""));
    echo(&fleet, &controller, "server");
    assert_has(client.run("forward echo 0").error(1, "forbidden"), &["connects_to"]);
    workload(&fleet, "typo", IDLE, "connects_to = ['ehco', 'echo:http', 'echo']");
    assert_has(
        controller.run("apply typo.toml --dry-run").stderr,
        &["`ehco`, but there is no such workload", "no such port"],
    );
    controller.run("forward nothing 0").error(1, "not-found");
    assert_has(controller.run("forward echo:http 0").error(1, "not-found"), &["echo:api"]);
    deploy(&fleet, &controller, "caller", IDLE, "connects_to = 'echo'\nplacement.host = 'client'");
    assert_eq!(client.json("resolve echo")[0]["addrs"], json!([]));

    let bytes: Vec<u8> = (0..2_000_000u32).map(|n| (n % 251) as u8).collect();
    for (node, connections) in [(&controller, 300), (&client, 300)] {
        let (_command, addr) = node.forward("echo");
        assert!(exchange(addr, &bytes).unwrap() == bytes);
        let mut all: Vec<_> = (0..connections).map(|_| dial(addr).unwrap()).collect();
        all.iter_mut().for_each(|socket| socket.write_all(b"x").unwrap());
        all.iter_mut().for_each(|socket| socket.read_exact(&mut [0]).unwrap());
    }

    let ((mut command, addr), mut watch) =
        (controller.forward("echo"), controller.stream("resolve echo --watch"));
    assert_eq!(column(&watch.next().unwrap(), "workload"), ["echo"]);
    controller.json("stop echo --wait");
    assert_eq!(watch.next(), Some(json!([])));
    assert_eq!(dial(addr).unwrap().read(&mut [0]).unwrap_err().kind(), ErrorKind::ConnectionReset);
    controller.json("down");
    assert_eq!(command.status(), Some(1));
}

#[test]
fn a_server_learns_of_a_client_that_has_gone_and_a_client_of_a_node_that_has() {
    let fleet = fleet();
    let controller = fleet.up("controller", "--no-host");
    let (_server, (ended, endings)) = (fleet.joined("server", &controller, ""), std::sync::mpsc::channel());
    serve(&fleet, &controller, "server", move |mut socket| {
        while socket.write_all(&[0; 4096]).is_ok() {}
        let _ = ended.send(());
    });

    let (command, addr) = controller.forward("echo");
    let mut socket = dial(addr).unwrap();
    socket.shutdown(Shutdown::Write).unwrap();
    socket.read_exact(&mut [0; 100]).unwrap();
    drop(socket);
    endings.recv_timeout(PATIENCE).unwrap();

    let mut socket = dial(addr).unwrap();
    socket.read_exact(&mut [0; 100]).unwrap();
    drop(command);
    assert_eq!(socket.read_to_end(&mut Vec::new()).unwrap_err().kind(), ErrorKind::ConnectionReset);
    endings.recv_timeout(PATIENCE).unwrap();
}

#[test]
fn streams_go_to_the_original_and_never_to_its_clone() {
    let fleet = fleet();
    let controller = fleet.up("controller", "--no-host");
    let (mut server, client) =
        (fleet.joined("server", &controller, ""), fleet.joined("client", &controller, ""));
    echo(&fleet, &controller, "server");
    deploy(&fleet, &controller, "caller", IDLE, "connects_to = 'echo'\nplacement.host = 'client'");
    let copy = clone_of(&fleet, &mut server, &controller);
    until("the copy to give up", || copy.log().find("id --reset"));
    until_eq("duplicate-identity", || controller.sees(&server)["problem"]["code"].clone());

    for node in [&controller, &client] {
        let (_command, addr) = node.forward("echo");
        assert_eq!(exchange(addr, b"hello").unwrap(), b"hello");
    }
}

#[test]
fn a_process_finds_its_target_on_a_loopback_port_that_outlasts_a_restart_of_its_node() {
    let fleet = fleet();
    let controller = fleet.up("controller", "--no-host");
    let (_server, mut client) = (
        fleet.joined("server", &controller, "--listen 127.0.0.1:0"),
        fleet.joined("client", &controller, ""),
    );
    echo(&fleet, &controller, "server");
    let script =
        r#"echo "$MOORLINE_PORT_TO_ECHO {{port.to.echo}}" >"$OUT/local_proxy"; note; exec sleep 600"#;
    deploy(&fleet, &controller, "caller", script, "connects_to = ['echo']\nplacement.host = 'client'");
    started::<1>(&fleet, "caller");
    let ports: Vec<u16> =
        fleet.lines("local_proxy")[0].split(' ').map(|port| port.parse().unwrap()).collect();
    let local_proxy = SocketAddr::from((Ipv4Addr::LOCALHOST, ports[0]));
    assert_eq!((ports[1], exchange(local_proxy, b"hello").unwrap()), (ports[0], b"hello".to_vec()));

    client.terminate();
    client.restart();
    until("the local proxy to open again", || {
        exchange(local_proxy, b"again").ok().filter(|back| back == b"again")
    });
    started::<1>(&fleet, "caller");
    controller.run("resolve caller").error(1, "not-found");

    // The hosts reach each other directly, and need the controller no longer.
    controller.freeze();
    assert_eq!(exchange(local_proxy, b"alone").unwrap(), b"alone");
}

#[test]
fn a_process_that_is_the_ingress_reaches_any_port_through_the_gateway_with_its_present_credential() {
    let fleet = fleet();
    let controller = fleet.up("controller", "--no-host");
    let (_server, edge) = (fleet.joined("server", &controller, ""), fleet.joined("edge", &controller, ""));
    echo(&fleet, &controller, "server");
    for name in ["proxy", "bystander"] {
        deploy(&fleet, &controller, name, IDLE, "placement.host = 'edge'");
    }
    let file = |name| started::<1>(&fleet, name)[0].process.env()["MOORLINE_INGRESS_FILE"].clone();
    let designate = |old: &str| {
        controller.json("ingress set proxy");
        until("a new credential", || std::fs::read_to_string(file("proxy")).ok().filter(|url| url != old))
    };
    let tunnel = |url: &str, host: &str| {
        let (credential, addr) = url.trim_start_matches("http://").split_once('@').unwrap();
        let basic = data_encoding::BASE64.encode(credential.as_bytes());
        let request =
            format!("CONNECT {host}:80 HTTP/1.1\r\nProxy-Authorization: Basic {basic}\r\n\r\nhello");
        String::from_utf8(exchange(addr.parse().unwrap(), request.as_bytes()).unwrap()).unwrap()
    };

    assert_has(controller.run("ingress set proxy --if-revision 2").error(1, "conflict"), &["revision 1"]);
    let first = designate("");
    for host in ["echo", "api.echo", "ECHO"] {
        assert_eq!(tunnel(&first, host), "HTTP/1.1 200 OK\r\n\r\nhello");
    }
    assert!(tunnel(&first, "nothing").contains(" 503 ") && tunnel(&first, "other.echo").contains(" 404 "));
    assert!(!std::fs::exists(file("bystander")).unwrap());

    controller.run("ingress set proxy --if-designation 0").error(1, "conflict");
    let second = designate(&first);
    assert!(tunnel(&first, "echo").contains(" 407 ") && tunnel(&second, "echo").ends_with("hello"));
    let credential = &second[15..79];
    assert!(!edge.log().contains(credential) && !controller.json("audit").to_string().contains(credential));

    assert_eq!(controller.json("ingress clear"), json!({"workload": null, "designation": 3}));
    until_eq(false, || std::fs::exists(file("proxy")).unwrap());
    assert!(tunnel(&second, "echo").contains(" 407 "));
}

#[tokio::test(flavor = "multi_thread")]
async fn the_relay_serves_only_members_and_a_host_gives_an_undeclared_member_nothing() {
    let fleet = fleet();
    let controller = fleet.up("controller", "--no-host");
    let server = fleet.joined("server", &controller, "");
    echo(&fleet, &controller, "server");
    let key = |member: &Member| *member.id.parse::<NodeId>().unwrap().as_bytes();

    let (sender, mut events) = tokio::sync::mpsc::channel(64);
    let (stranger, _) = Transport::start(bare_transport(), sender, Some).await.unwrap();
    stranger.dial(1, endpoint(&controller));
    assert!(matches!(events.recv().await, Some(Event::Connected { .. })));
    stranger.set_policy(key(&controller), PeerPolicy { relay: true, ..PeerPolicy::default() });
    assert_has(stranger.streams().open(key(&server), &[]).await.unwrap_err(), &["limit"]);

    controller.json(&format!(
        "peers add {}",
        moorline_kernel::base::Identity::from_secret(&bare_transport().secret).id()
    ));
    let mut stream = stranger.streams().open(key(&server), &[]).await.unwrap();
    assert_eq!(stream.read(&mut [0]).await.unwrap_or(0), 0);
}

#[tokio::test(flavor = "multi_thread")]
async fn a_task_takes_streams_itself_over_quic() {
    let fleet = fleet();
    let node = Node::controller(fleet.path("controller"))
        .no_host()
        .listen("/ip4/127.0.0.1/udp/0/quic-v1")
        .start()
        .await
        .unwrap();
    let host = Node::host(fleet.path("host")).join(node.plane().invite().await.unwrap().token).task(
        "greeter",
        async |ctx| {
            let mut stream = ctx.listen("api")?.accept().await.ok_or("the node has stopped")?;
            stream.write_all(stream.peer().to_string().as_bytes()).await?;
            drop(stream);
            ctx.stopped().await;
            Ok::<_, moorline::BoxError>(())
        },
    );
    let host = host.start().await.unwrap();
    node.plane().apply(Workload::task("greeter").port("api", None)).await.unwrap().ready().await.unwrap();

    let (mut stream, mut caller) = (node.plane().connect("greeter").await.unwrap(), String::new());
    stream.read_to_string(&mut caller).await.unwrap();
    assert_eq!((caller, stream.peer()), (node.id().to_string(), host.id()));
}

#[test]
fn a_server_on_ipv6_loopback_is_reached_over_ipv6() {
    let fleet = fleet();
    let controller = fleet.member("controller").started("up --no-host --listen [::1]:0");
    let _host = fleet.joined("host", &controller, "");
    workload(&fleet, "echo", IDLE, "ports.api = 'auto'\nreadiness.tcp = 'api'");
    controller.json("apply echo.toml");
    let listener = TcpListener::bind(("::1", port_of(&controller, "echo", "api"))).unwrap();
    std::thread::spawn(move || {
        listener.incoming().flatten().for_each(|socket| drop(std::io::copy(&mut &socket, &mut &socket)))
    });
    controller.json("apply echo.toml --wait");
    deploy(&fleet, &controller, "caller", IDLE, "connects_to = ['echo']");

    let (_forward, addr) = controller.forward("echo");
    assert_eq!(exchange(addr, b"hello").unwrap(), b"hello");
    let local_proxy =
        controller.json("ps caller")[0]["ports"].as_object().unwrap().values().next().unwrap().to_string();
    for ip in ["127.0.0.1", "[::1]"] {
        assert_eq!(exchange(format!("{ip}:{local_proxy}").parse().unwrap(), b"hello").unwrap(), b"hello");
    }
}

#[tokio::test(flavor = "multi_thread")]
async fn over_quic_streams_that_nobody_reads_hold_up_no_heartbeat() {
    let fleet = fleet();
    let node = Node::controller(fleet.path("controller")).no_host().listen("/ip4/127.0.0.1/udp/0/quic-v1");
    let node = node.start().await.unwrap();
    let (plane, (tell, mut told)) = (node.plane(), tokio::sync::mpsc::unbounded_channel());
    let flood = move |ctx: moorline::Context| {
        let tell = tell.clone();
        async move {
            let mut incoming = ctx.listen("api").unwrap();
            while let Some(mut stream) = incoming.accept().await {
                let tell = tell.clone();
                tokio::spawn(async move {
                    while let Ok(Ok(())) =
                        tokio::time::timeout(seconds(2.0), stream.write_all(&[0; 1 << 16])).await
                    {
                    }
                    tell.send(stream)
                });
            }
        }
    };
    let _host = Node::host(fleet.path("host"))
        .join(plane.invite().await.unwrap().token)
        .task("flood", flood)
        .start()
        .await
        .unwrap();
    plane.apply(Workload::task("flood").port("api", None)).await.unwrap().ready().await.unwrap();

    let mut blocked = Vec::new();
    for _ in 0..40 {
        blocked.push(plane.connect("flood").await.unwrap());
    }
    for _ in 0..40 {
        blocked.push(told.recv().await.unwrap());
    }
    // Both need the host's word, on the connection that those streams share.
    plane
        .apply(Workload::task("flood").named("second").port("api", None))
        .await
        .unwrap()
        .ready_within(seconds(9.0))
        .await
        .unwrap();
    plane.connect("second").await.unwrap().read_exact(&mut [0]).await.unwrap();
}
