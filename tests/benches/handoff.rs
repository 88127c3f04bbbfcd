//! Moving a volume of 1 GiB between two hosts, beside a bare libp2p stream of as many bytes.
//!
//! The hosts are processes of the command. The stream's two ends are in this process, a thread each.

use std::fs::File;
use std::io::Write;
use std::time::{Duration, Instant};

use moorline::Plane;
use moorline::ports::{Discovery, Network, Port, inbox};
use moorline_kernel::base::{Addr, Identity, Site};
use moorline_kernel::port::{NetCommand, PeerPolicy};
use moorline_tests::{Fleet, eventually};
use tokio::io::{AsyncReadExt, AsyncWriteExt};

const MIB: usize = 1 << 20;
const SIZE: usize = 1024 * MIB;
const RUNS: usize = 5;

/// One end, which takes the other for a member.
async fn end(number: u8) -> (Network, moorline::ports::Inputs) {
    let [me, other] = [number, 3 - number].map(|byte| Identity::from_secret(&[byte; 32]));
    let ((inbox, inputs), listen) = (inbox(), [Addr::parse_listen("127.0.0.1:0").unwrap()]);
    let discovery = Discovery { mdns: false, bootstrap: Vec::new(), advertise: None };
    let mut network = Network::start(&me, Site(0), &listen, &discovery, &inbox).await.unwrap();
    network.submit(NetCommand::PeerPolicy {
        peer: other.id(),
        policy: PeerPolicy { member: true, ..PeerPolicy::default() },
    });
    (network, inputs)
}

fn on_a_thread<T: Send + 'static>(
    work: impl AsyncFnOnce() -> T + Send + 'static,
) -> std::thread::JoinHandle<T> {
    std::thread::spawn(|| {
        tokio::runtime::Builder::new_current_thread().enable_all().build().unwrap().block_on(work())
    })
}

fn bare_stream() -> Duration {
    let (tell, told) = std::sync::mpsc::channel();
    let sender = on_a_thread(async move || {
        let (network, _inputs) = end(1).await;
        tell.send(network.listening()[0].clone()).unwrap();
        let (_, mut pipe) = network.carrier().accept().await.unwrap();
        let piece = vec![pipe.read_u8().await.unwrap(); MIB / 4];
        for _ in 0..SIZE / piece.len() {
            pipe.write_all(&piece).await.unwrap();
        }
        pipe.flush().await.unwrap();
        let _ = pipe.read_u8().await;
    });
    let addr: Addr = told.recv().unwrap().parse().unwrap();
    let receiver = on_a_thread(async move || {
        let (network, _inputs) = end(2).await;
        let (began, mut piece) = (Instant::now(), vec![0; MIB / 4]);
        let mut pipe =
            network.carrier().open(Identity::from_secret(&[1; 32]).id(), vec![addr]).await.unwrap();
        pipe.write_u8(7).await.and(pipe.flush().await).unwrap();
        for _ in 0..SIZE / piece.len() {
            pipe.read_exact(&mut piece).await.unwrap();
        }
        began.elapsed()
    });
    let took = receiver.join().unwrap();
    sender.join().unwrap();
    took
}

#[tokio::main(flavor = "current_thread")]
async fn main() {
    let fleet = Fleet::new(env!("CARGO_BIN_EXE_moorline-under-test"));
    let (controller, hosts) = fleet.cluster(["", ""]);
    let plane = Plane::attach(&controller.dir).await.unwrap();
    plane.create_volume("data", "h0").await.unwrap();
    let dir = hosts[0].dir.join(plane.volume_ready("data").await.unwrap().path);
    for number in 0..16 {
        let mut file = File::create(dir.join(number.to_string())).unwrap();
        (0..SIZE / 16 / MIB).for_each(|_| file.write_all(&vec![number; MIB]).unwrap());
        file.sync_all().unwrap();
    }

    let mut ratios = Vec::new();
    for run in 0..RUNS {
        let (bare, began) = (bare_stream(), Instant::now());
        plane.move_volumes(["data"], &hosts[1 - run % 2].name).await.unwrap();
        plane.volume_ready("data").await.unwrap();
        let moved = began.elapsed();
        println!("a bare stream took {bare:.2?}, and the move {moved:.2?}");
        ratios.push(bare.as_secs_f64() / moved.as_secs_f64());
        eventually("the old copy to go", async || {
            plane.volume("data").await.unwrap().leftovers.is_empty().then_some(())
        })
        .await;
    }
    ratios.sort_by(f64::total_cmp);
    println!(
        "the move's rate is {:.2} of the stream's, as a median; from {:.2} to {:.2}",
        ratios[RUNS / 2],
        ratios[0],
        ratios[RUNS - 1]
    );
    for host in &hosts {
        println!("peak resident memory of {}: {}", host.name, host.process().status("VmHWM").unwrap());
    }
}
