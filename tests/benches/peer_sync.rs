//! What a sync of the peer list costs as it grows, and what stalled peers cost a good one.

use std::net::TcpListener;
use std::time::{Duration, Instant};

use moorline::{Health, Node, Peer, Tier};
use moorline_kernel::base::Identity;
use moorline_kernel::limits::DIAL_DEADLINE;

const ROUNDS: usize = 5;

async fn median(measure: impl AsyncFn() -> Duration) -> f64 {
    let mut times = Vec::new();
    for _ in 0..ROUNDS {
        times.push(measure().await);
    }
    times.sort();
    times[ROUNDS / 2].as_secs_f64() * 1000.0
}

/// A first sync on a new controller. Each entry has its own key, and its own loopback address at a
/// closed port, so each is stored, bound, audited, dialled and reported.
async fn sync(entries: u32) -> Duration {
    let dir = tempfile::tempdir().unwrap();
    let node = Node::controller(&dir).start().await.unwrap();
    let closed = TcpListener::bind("127.0.0.1:0").unwrap().local_addr().unwrap().port();
    let peer = |number: u32| {
        let [.., high, low] = number.to_be_bytes();
        let key = Identity::from_secret(&std::array::from_fn(|at| [high, low][at % 2])).id();
        Peer::new(format!("127.1.{high}.{low}:{closed}"), Tier::Paired).with_key(key)
    };
    let peers: Vec<_> = (1..=entries).map(peer).collect();
    let began = Instant::now();
    let report = node.plane().apply_peers(peers).await.unwrap();
    let took = began.elapsed();
    assert_eq!((report.changes.len(), report.failed.len()), (entries as usize, entries as usize));
    assert!(took < DIAL_DEADLINE, "the deadline cut the sync short");
    node.stop_all().await.unwrap();
    took
}

/// From the start of a sync until the good peer, which is dialled last, can be placed on.
async fn good_peer(stalled: usize) -> Duration {
    let dirs = [(); 2].map(|()| tempfile::tempdir().unwrap());
    let controller = Node::controller(&dirs[0]).start().await.unwrap();
    let host = Node::host(&dirs[1]).obey(controller.id()).listen("127.0.0.2:0").start().await.unwrap();
    let listeners: Vec<_> = (0..stalled).map(|_| TcpListener::bind("127.0.0.1:0").unwrap()).collect();
    let addrs = listeners.iter().map(|listener| listener.local_addr().unwrap().to_string());
    let peers = addrs.chain([host.listen_addrs()[0].clone()]).map(|addr| Peer::new(addr, Tier::Paired));

    let (plane, began) = (controller.plane(), Instant::now());
    let sync = tokio::spawn(plane.apply_peers(peers).into_future());
    while !plane.node(host.id()).await.is_ok_and(|n| (n.tier, n.health) == (Tier::Paired, Health::Healthy)) {
        tokio::time::sleep(Duration::from_millis(1)).await;
    }
    let took = began.elapsed();
    assert_eq!(sync.await.unwrap().unwrap().failed.len(), stalled);
    for node in [host, controller] {
        node.stop_all().await.unwrap();
    }
    took
}

#[tokio::main]
async fn main() {
    let (small, large) =
        (median(async || sync(1_000).await).await, median(async || sync(10_000).await).await);
    println!("sync: 1,000 entries {small:.0} ms, 10,000 entries {large:.0} ms, ratio {:.1}", large / small);
    let (alone, crowded) =
        (median(async || good_peer(0).await).await, median(async || good_peer(200).await).await);
    let share = (crowded - alone) / DIAL_DEADLINE.as_millis() as f64;
    println!(
        "good peer: alone {alone:.0} ms, after 200 stalled {crowded:.0} ms, a delay of {share:.3} dial deadlines"
    );
}
