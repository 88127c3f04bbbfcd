//! Moving a volume of 1 GiB under a writer, beside release 1; and what its second snapshot sends.
//!
//! The hosts are processes of the command. The writer is this program, as `handoff write VOLUME LOG`.

use std::fs::{self, File};
use std::io::{Read, Write};
use std::os::unix::fs::FileExt;
use std::path::{Path, PathBuf};

use std::time::{Duration, Instant, SystemTime};

use moorline_tests::{Fleet, Member, until, until_eq};
use serde_json::json;

const MIB: u64 = 1 << 20;
const FILES: u64 = 16;
const FILE_BYTES: u64 = 64 * MIB;
const PAGE: u64 = 8192;
const RUNS: usize = 5;

fn random(bytes: u64) -> Vec<u8> {
    let mut all = vec![0; bytes as usize];
    File::open("/dev/urandom").unwrap().read_exact(&mut all).unwrap();
    all
}

/// Gives a mebibyte of one file new bytes every 20 ms, in turn, and notes the time of each write.
fn write(volume: &Path, log: &Path) -> ! {
    let file = File::options().write(true).open(volume.join("0")).unwrap();
    let mut log = File::options().create(true).append(true).open(log).unwrap();
    let noise = random(2 * MIB);
    for turn in 0.. {
        let start = (turn * 4099 % MIB) as usize;
        file.write_all_at(&noise[start..][..MIB as usize], turn * MIB % FILE_BYTES).unwrap();
        let line = format!("{}\n", SystemTime::UNIX_EPOCH.elapsed().unwrap().as_micros());
        log.write_all(line.as_bytes()).unwrap();
        std::thread::sleep(Duration::from_millis(20));
    }
    unreachable!()
}

struct Cluster {
    fleet: Fleet,
    controller: Member,
    hosts: [Member; 2],
}

impl Cluster {
    fn new(program: impl Into<PathBuf>) -> Self {
        let fleet = Fleet::new(program);
        let (controller, hosts) = fleet.cluster(["", ""]);
        controller.json("volume create data h0 --wait");
        let cluster = Self { fleet, controller, hosts };
        for number in 0..FILES {
            let path = cluster.volume().join(number.to_string());
            fs::write(&path, random(FILE_BYTES)).unwrap();
            File::open(path).unwrap().sync_all().unwrap();
        }
        let command = json!([
            std::env::current_exe().unwrap(),
            "write",
            "{{volume.data}}",
            cluster.fleet.path("writes")
        ]);
        cluster
            .fleet
            .write("writer.toml", format!("name = 'writer'\nvolumes = ['data']\ncommand = {command}"));
        cluster.controller.json("apply writer.toml");
        cluster.controller.json("stop writer --wait");
        cluster
    }

    fn volume(&self) -> PathBuf {
        let info = self.controller.json("volume show data");
        let host = self.hosts.iter().find(|host| info["node"] == host.id).unwrap();
        host.dir.join(info["path"].as_str().unwrap())
    }

    /// How long the command takes under the writer, and the longest that the writer goes without a write.
    fn under_writer(&self, command: &str) -> (Duration, Duration) {
        let writes =
            || Vec::from_iter(self.fleet.lines("writes").iter().filter_map(|line| line.parse::<u64>().ok()));
        let await_writes =
            |count: usize| until("the writer", || Some(writes()).filter(|all| all.len() >= count));
        self.fleet.write("writes", "");
        self.controller.json("start writer --wait");
        await_writes(100);
        let began = Instant::now();
        self.controller.json(command);
        let took = began.elapsed();
        let times = await_writes(writes().len() + 10);
        self.controller.json("stop writer --wait");
        until_eq(json!([]), || self.controller.json("volume show data")["leftovers"].clone());
        (took, Duration::from_micros(times.windows(2).map(|pair| pair[1] - pair[0]).max().unwrap()))
    }

    fn print_memory(&self, release: &str) {
        for host in &self.hosts {
            println!(
                "peak resident memory of {}, {release}: {}",
                host.name,
                host.process().status("VmHWM").unwrap()
            );
        }
    }
}

fn moves(new: &Cluster) {
    let old = Cluster::new(moorline_tests::release_1());
    let mut ratios = Vec::new();
    for run in 0..RUNS {
        let command = format!("volume move data --to h{} --wait", 1 - run % 2);
        let (old_move, old_down) = old.under_writer(&command);
        let (new_move, new_down) = new.under_writer(&command);
        println!(
            "release 1 took {old_move:.2?}, with the writer down for {old_down:.2?}; this took {new_move:.2?}, down for {new_down:.2?}"
        );
        ratios.push(new_down.as_secs_f64() / old_down.as_secs_f64());
    }
    ratios.sort_by(f64::total_cmp);
    println!(
        "the downtime is {:.2} of release 1's, as a median; from {:.2} to {:.2}",
        ratios[RUNS / 2],
        ratios[0],
        ratios[RUNS - 1]
    );
    old.print_memory("release 1");
}

fn snapshots(cluster: &Cluster) {
    let sent = || cluster.controller.json("volume snapshot data")["bytes_sent"].as_f64().unwrap();
    let first = sent();
    let volume = cluster.volume();
    for number in 0..FILES {
        let file = File::options().write(true).open(volume.join(number.to_string())).unwrap();
        for offset in (0..FILE_BYTES).step_by(100 * PAGE as usize) {
            file.write_all_at(&random(PAGE), offset).unwrap();
        }
    }
    println!(
        "after a change of every hundredth page, a snapshot sends {:.2}% of what the first did",
        100.0 * sent() / first
    );
    let (took, paused) = cluster.under_writer("volume snapshot data");
    println!("under the writer, one takes {took:.2?}, with the writer paused for {paused:.2?}");
}

fn main() {
    if let [_, verb, volume, log] = &Vec::from_iter(std::env::args_os())[..]
        && verb == "write"
    {
        write(Path::new(volume), Path::new(log));
    }
    let cluster = Cluster::new(env!("CARGO_BIN_EXE_moorline-under-test"));
    moves(&cluster);
    cluster.print_memory("after the moves");
    snapshots(&cluster);
    cluster.print_memory("after the snapshots");
}
