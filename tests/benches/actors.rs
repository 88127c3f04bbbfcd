//! Calls to actors in other processes, their memory, and their writes. The last line is JSON, for `versus_actors`.

use std::io::{BufRead, BufReader};
use std::path::Path;
use std::process::{Child, Command, Stdio};
use std::time::{Duration, Instant};

use futures::future::{poll_fn, try_join_all};
use futures::{AsyncReadExt, AsyncWriteExt, StreamExt, TryStreamExt, stream};
use libp2p::core::muxing::{StreamMuxerBox, StreamMuxerExt, SubstreamBox};
use libp2p::core::transport::{Boxed, DialOpts, ListenerId, PortUse, TransportEvent};
use libp2p::core::{Endpoint, upgrade};
use libp2p::{PeerId, Transport, identity, noise, tcp, yamux};
use moorline::{Actor, ActorContext, ActorType, BoxError, Node, Plane, Workload};
use moorline_tests::{ClosedPort, Process};
use serde_json::json;

/// Stores so many bytes, if any.
const PROBE: ActorType<usize, ()> = ActorType::new("probe");
const SECRET: &str = "5f0c9e1b7a3d48e2916cb04fa7d25e83c1b96f047e2a8d53b0c4719fe6a32d85";
const SPAN: Duration = Duration::from_secs(10);

struct Probe;

impl Actor for Probe {
    type Request = usize;
    type Reply = ();

    async fn call(&mut self, ctx: &ActorContext, bytes: usize) -> Result<(), BoxError> {
        if bytes > 0 {
            ctx.state().put_bytes("value", &vec![7; bytes]).await?;
        }
        Ok(())
    }
}

/// TCP with Noise and yamux, with no swarm around it.
fn bare_transport() -> Boxed<(PeerId, StreamMuxerBox)> {
    let noise = noise::Config::new(&identity::Keypair::generate_ed25519()).unwrap();
    tcp::tokio::Transport::default()
        .upgrade(upgrade::Version::V1)
        .authenticate(noise)
        .multiplex(yamux::Config::default())
        .boxed()
}

fn keep_polling(mut muxer: StreamMuxerBox) {
    tokio::spawn(async move { while poll_fn(|cx| muxer.poll_unpin(cx)).await.is_ok() {} });
}

/// Prints its address, and echoes one stream.
async fn bare_echo() {
    let mut transport = bare_transport();
    transport.listen_on(ListenerId::next(), "/ip4/127.0.0.1/tcp/0".parse().unwrap()).unwrap();
    let mut muxer = loop {
        match transport.select_next_some().await {
            TransportEvent::NewAddress { listen_addr, .. } => println!("{listen_addr}"),
            TransportEvent::Incoming { upgrade, .. } => break upgrade.await.unwrap().1,
            _ => {}
        }
    };
    let mut stream = poll_fn(|cx| muxer.poll_inbound_unpin(cx)).await.unwrap();
    keep_polling(muxer);
    let mut message = [0; 32];
    while stream.read_exact(&mut message).await.is_ok() {
        stream.write_all(&message).await.unwrap();
        stream.flush().await.unwrap();
    }
}

async fn bare_stream(addr: &str) -> SubstreamBox {
    let options = DialOpts { role: Endpoint::Dialer, port_use: PortUse::New };
    let (_, mut muxer) = bare_transport().dial(addr.trim().parse().unwrap(), options).unwrap().await.unwrap();
    let stream = poll_fn(|cx| muxer.poll_outbound_unpin(cx)).await.unwrap();
    keep_polling(muxer);
    stream
}

/// Controllers that have the shards, each in a process, and a member in this one that has none.
struct Rig {
    node: Node,
    others: Vec<Child>,
    _dir: tempfile::TempDir,
    _port: ClosedPort,
}

fn member(dir: &Path, members: &str, listen: &str) -> moorline::NodeBuilder {
    Node::member(dir).members(members.split(',')).cluster_secret(SECRET).listen(listen)
}

impl Rig {
    async fn new(controllers: u8) -> Self {
        let dir = tempfile::tempdir().unwrap();
        let port = ClosedPort::reserve();
        let address = |number: u8| format!("127.0.0.{}:{}", number + 2, port.addr.port());
        let members = Vec::from_iter((0..controllers).map(address)).join(",");
        let spawn = |number: u8| {
            let mut command = Command::new(std::env::current_exe().unwrap());
            command
                .env("MEMBER_DIR", dir.path().join(number.to_string()))
                .env("MEMBERS", &members)
                .env("LISTEN", address(number));
            command.stdin(Stdio::piped()).stdout(Stdio::piped()).spawn().unwrap()
        };
        let others = (0..controllers).map(spawn).collect();
        let node = member(&dir.path().join("caller"), &members, &address(controllers)).start().await.unwrap();
        node.plane().apply(Workload::actors(PROBE).shards(256)).await.unwrap().ready().await.unwrap();
        // The shards even out, if a host came late.
        tokio::time::sleep(Duration::from_secs(3)).await;
        Self { node, others, _dir: dir, _port: port }
    }

    async fn stop(mut self) {
        self.node.stop_all().await.unwrap();
        for other in &mut self.others {
            other.kill().and_then(|()| other.wait()).unwrap();
        }
    }
}

/// Microseconds for a call and for a bare round trip to the same process, by turns.
async fn round_trips(plane: &Plane, bare: &mut SubstreamBox) -> [f64; 2] {
    let actor = plane.actor(PROBE, "one");
    let mut times = [Vec::new(), Vec::new()];
    for turn in 0..40_000 {
        let side = turn / 1000 % 2;
        let began = Instant::now();
        if side == 0 {
            actor.call(&0).await.unwrap();
        } else {
            bare.write_all(&[0; 32]).await.unwrap();
            bare.flush().await.unwrap();
            bare.read_exact(&mut [0; 32]).await.unwrap();
        }
        times[side].push(began.elapsed());
    }
    times.map(|mut all| all.select_nth_unstable(10_000).1.as_secs_f64() * 1e6)
}

/// Calls a second, from 1,000 callers that each wait for their reply.
async fn rate(plane: &Plane, key: fn(u32) -> String, bytes: usize) -> f64 {
    let began = Instant::now();
    let caller = |number| {
        let actor = plane.actor(PROBE, key(number));
        tokio::spawn(async move {
            let mut calls = 0.0;
            while began.elapsed() < SPAN {
                actor.call(&bytes).await.unwrap();
                calls += 1.0;
            }
            calls
        })
    };
    try_join_all((0..1000).map(caller)).await.unwrap().iter().sum::<f64>() / began.elapsed().as_secs_f64()
}

/// The resident bytes that each of a million idle activations adds to its node.
async fn idle_bytes(plane: &Plane, owner: Process) -> f64 {
    let resident = || owner.status("VmRSS").unwrap().trim_end_matches(" kB").parse::<f64>().unwrap() * 1024.0;
    let before = resident();
    let activate = |number| plane.actor(PROBE, format!("tenant-{number}@example.com")).call(&0);
    stream::iter(0..1_000_000).map(activate).buffer_unordered(4096).try_collect::<()>().await.unwrap();
    (resident() - before) / 1e6
}

/// Each process has one thread, since there are more of them than cores.
#[tokio::main(flavor = "current_thread")]
async fn main() {
    if let Some(dir) = std::env::var_os("MEMBER_DIR") {
        let [members, listen] = ["MEMBERS", "LISTEN"].map(|name| std::env::var(name).unwrap());
        let _node =
            member(dir.as_ref(), &members, &listen).actor(PROBE, async |_| Ok(Probe)).start().await.unwrap();
        tokio::spawn(bare_echo());
        return drop(tokio::task::spawn_blocking(|| std::io::read_to_string(std::io::stdin())).await);
    }
    let mut rig = Rig::new(1).await;
    let plane = rig.node.plane();
    let mut addr = String::new();
    BufReader::new(rig.others[0].stdout.as_mut().unwrap()).read_line(&mut addr).unwrap();
    let mut bare = bare_stream(&addr).await;
    let caller = plane.clone();
    let [call_us, bare_us] =
        tokio::spawn(async move { round_trips(&caller, &mut bare).await }).await.unwrap();
    println!(
        "a call takes {call_us:.0} µs, and a bare round trip {bare_us:.0} µs: {:.2} times as long",
        call_us / bare_us
    );
    let calls_per_second = rate(&plane, |_| "one".into(), 0).await;
    println!("one actor takes {calls_per_second:.0} pipelined calls a second");
    let activation_bytes = idle_bytes(&plane, Process(rig.others[0].id())).await;
    println!("an idle activation takes {activation_bytes:.0} bytes");
    rig.stop().await;

    let rig = Rig::new(3).await;
    let writes_per_second = rate(&rig.node.plane(), |number| number.to_string(), 1024).await;
    println!("three controllers take {writes_per_second:.0} writes of 1 KiB a second");
    rig.stop().await;
    println!("{}", json!({"calls_per_second": calls_per_second, "writes_per_second": writes_per_second}));
}
