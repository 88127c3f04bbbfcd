//! Three controllers and three hosts under churn, for half an hour or `MINUTES`. One host is killed again and again. The
//! other nodes must not grow.

use std::path::Path;
use std::time::{Duration, Instant};

use futures::future::join_all;
use moorline::{Job, Plane, Secret, Workload};
use moorline_tests::{Fleet, Member, leader};

const UNITS: [&str; 3] = ["KiB resident", "descriptors", "KiB on disk"];
/// How far the last third's mean may lie above the middle third's. The first fills the bounded histories.
const SLACK: f64 = 1.05;
/// Threads come and go with the work, so they have a ceiling instead.
const THREADS: u32 = 64;

fn disk(path: &Path) -> u64 {
    let within = std::fs::read_dir(path).into_iter().flatten().flatten().map(|entry| disk(&entry.path()));
    within.sum::<u64>()
        + path.symlink_metadata().map_or(0, |meta| std::os::unix::fs::MetadataExt::blocks(&meta) / 2)
}

fn sample(member: &Member) -> [f64; 3] {
    let process = member.process();
    let resident = process.status("VmRSS").unwrap().trim_end_matches(" kB").trim().parse().unwrap();
    [
        resident,
        std::fs::read_dir(format!("/proc/{}/fd", process.0)).unwrap().count() as f64,
        disk(&member.dir) as f64,
    ]
}

/// Returns how many jobs succeeded.
async fn churn(plane: &Plane, round: u32) -> moorline::Result<usize> {
    plane.set_secret(Secret::new("token", round.to_string())).await?;
    let web = Workload::process("web", ["sh", "-c", "seq 2000; exec sleep 600"]).secret("TOKEN", "token");
    plane.apply(web.env("ROUND", (round / 3).to_string()).replicas(3 + round / 3 % 4)).await?;
    plane.apply(Workload::process(&format!("brief-{round}"), ["sleep", "600"]).exclusive()).await?;
    plane.apply(Workload::process("idle", ["true"]).replicas(0)).await?;
    join_all((0..300).map(|_| plane.start("idle"))).await;
    // Every output differs, and every one has the same size: numbers of seven digits.
    let job = |n: u32| {
        Job::command(["sh", "-c", "seq $0 $(($0 + 2000)) >$MOORLINE_OUTPUT"])
            .args([(1_000_000 + round * 20 + n).to_string()])
    };
    let jobs = plane.submit_all((0..20).map(|n| job(n).attempts(10).lease(Duration::from_secs(3)))).await?;
    let results = join_all(jobs.iter().map(|job| job.result())).await;
    plane.unload(&format!("brief-{round}")).await?;
    results.into_iter().collect::<Result<Vec<_>, _>>().map(|outputs| outputs.len())
}

#[tokio::main(flavor = "current_thread")]
async fn main() {
    let span = Duration::from_secs(60 * std::env::var("MINUTES").map_or(30, |text| text.parse().unwrap()));
    let fleet = Fleet::new(env!("CARGO_BIN_EXE_moorline-under-test"));
    let mut members = fleet.controllers(3);
    let token = members[0].invite("--tier pinned --uses 3");
    members.extend(
        ["h0", "h1", "victim"].map(|name| fleet.member(name).started(&format!("host --join {token}"))),
    );
    let (mut victim, plane) = (members.pop().unwrap(), Plane::attach(&members[0].dir).await.unwrap());
    plane.queue().keep(200).await.unwrap();

    let (began, mut thirds) = (Instant::now(), [const { Vec::new() }; 3]);
    let (mut round, mut jobs, mut failed, mut threads) = (0, 0, 0, 0);
    while let Some(third) = thirds.get_mut((began.elapsed().as_secs() * 3 / span.as_secs()) as usize) {
        round += 1;
        let (work, pace) = (churn(&plane, round), tokio::time::sleep(Duration::from_secs(2)));
        let fault = async {
            tokio::time::sleep(Duration::from_millis(300)).await;
            match round % 20 {
                5 => victim.kill(),
                12 => victim.power_off(),
                8 | 17 => victim.restart(),
                0 => {
                    let frozen = &members[leader(&members[..3])];
                    frozen.freeze();
                    tokio::time::sleep(Duration::from_secs(3)).await;
                    frozen.thaw();
                }
                _ => {}
            }
        };
        match tokio::join!(work, pace, fault).0 {
            Ok(count) => jobs += count,
            Err(error) => failed += (println!("round {round}: {error}"), 1).1,
        }
        third.push(Vec::from_iter(members.iter().map(sample)));
        threads = members.iter().map(|member| member.process().threads()).fold(threads, u32::max);
    }

    println!("{round} rounds, of which {failed} met an error; {jobs} jobs; the mean of each third:");
    let mut flat = true;
    for (node, member) in members.iter().enumerate() {
        for (column, unit) in UNITS.iter().enumerate() {
            let means = thirds
                .each_ref()
                .map(|third| third.iter().map(|all| all[node][column]).sum::<f64>() / third.len() as f64);
            println!("{}: {means:.0?} {unit}; {:.2}", member.name, means[2] / means[1]);
            flat &= means[2] <= means[1] * SLACK;
        }
    }
    println!("at most {threads} threads in one node");
    assert!(flat && threads <= THREADS, "something grows");
}
