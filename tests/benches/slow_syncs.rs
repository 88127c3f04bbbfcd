//! Writes a second on three controllers whose disks are slow to sync, beside release 1.

use std::path::{Path, PathBuf};
use std::time::{Duration, Instant};

use moorline::Plane;
use moorline_tests::{Fleet, Member, leader, release_1};
use tokio::io::{AsyncBufReadExt, AsyncWriteExt, BufReader};
use tokio::net::UnixStream;

const SYNC: Duration = Duration::from_millis(10);
const WRITERS: usize = 64;
const SPAN: Duration = Duration::from_secs(5);
const RUNS: usize = 5;

/// Both use the admin socket, with a connection for each call.
#[derive(Clone)]
enum Client {
    Current(Plane),
    /// This library cannot attach to it.
    Release1(PathBuf),
}

impl Client {
    async fn write(&self, workload: &str) {
        match self {
            Self::Current(plane) => plane.start(workload).await.unwrap(),
            Self::Release1(socket) => {
                let mut stream = BufReader::new(UnixStream::connect(socket).await.unwrap());
                let call = serde_json::json!({"Call": {"Start": {"workload": workload}}});
                stream.write_all(format!("{call}\n").as_bytes()).await.unwrap();
                let mut reply = String::new();
                stream.read_line(&mut reply).await.unwrap();
                assert!(reply.starts_with(r#"{"Ok""#), "{reply}");
            }
        }
    }

    /// Each writer pauses for a random time, of up to `longest_pause`, before each write.
    async fn measure(&self, longest_pause: Duration) -> Figures {
        let began = Instant::now();
        let write = move |client: Self, writer: usize| async move {
            let mut count = 0;
            let mut waited = Duration::ZERO;
            while began.elapsed() < SPAN {
                let random = blake3::hash(format!("{writer} {count}").as_bytes()).as_bytes()[0];
                tokio::time::sleep(longest_pause * random.into() / 255).await;
                let asked = Instant::now();
                client.write(&format!("w{writer}")).await;
                waited += asked.elapsed();
                count += 1;
            }
            (count, waited)
        };
        let writers = (0..WRITERS).map(|writer| tokio::spawn(write(self.clone(), writer)));
        let all: Vec<(u32, Duration)> = futures::future::try_join_all(writers).await.unwrap();
        let total: u32 = all.iter().map(|(count, _)| count).sum();
        let waited: Duration = all.iter().map(|(_, waited)| waited).sum();
        Figures {
            rate: f64::from(total) / began.elapsed().as_secs_f64(),
            syncs: (waited / total).div_duration_f64(SYNC),
        }
    }
}

#[derive(Clone, Copy)]
struct Figures {
    /// Writes a second.
    rate: f64,
    /// The mean time of a write, over that which is added to a sync.
    syncs: f64,
}

/// The leader comes first.
fn cluster(program: &Path) -> Vec<Member> {
    let fleet = Fleet::new(program).with_slow_syncs(SYNC);
    let mut all = fleet.controllers(3);
    for writer in 0..WRITERS {
        fleet.write("idle.toml", format!("name = 'w{writer}'\ncommand = ['true']\nreplicas = 0"));
        all[0].json("apply idle.toml");
    }
    let leader = leader(&all);
    all.swap(0, leader);
    all
}

#[tokio::main]
async fn main() {
    let old_cluster = cluster(&release_1());
    let new_cluster = cluster(env!("CARGO_BIN_EXE_moorline-under-test").as_ref());
    let old = Client::Release1(old_cluster[0].dir.join("admin.sock"));
    let new = Client::Current(Plane::attach(&new_cluster[0].dir).await.unwrap());
    for longest_pause in [SYNC / 2, SYNC, SYNC * 2] {
        let mut runs = Vec::new();
        for _ in 0..RUNS {
            runs.push((old.measure(longest_pause).await, new.measure(longest_pause).await));
        }
        runs.sort_by(|a, b| (a.1.rate / a.0.rate).total_cmp(&(b.1.rate / b.0.rate)));
        let (old, new) = runs[RUNS / 2];
        println!(
            "pauses of up to {longest_pause:?}: release 1 {:.0} writes/s of {:.1} syncs, this {:.0} of {:.1}, {:.2} times",
            old.rate,
            old.syncs,
            new.rate,
            new.syncs,
            new.rate / old.rate
        );
    }
}
