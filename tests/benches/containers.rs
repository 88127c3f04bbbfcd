//! How soon a container runs, beside `podman run`; and what spreading a large layer over many hosts costs. It needs root,
//! with podman, crun, docker-registry, umoci, skopeo and iproute2.

use std::process::Command;
use std::time::{Duration, Instant, SystemTime};

use moorline::{Job, Plane};
use moorline_tests::{Fleet, Outcome, Registry, private_network};

const STARTS: usize = 41;
const HOSTS: usize = 30;
const MIB: u64 = 1 << 20;
const LAYER: u64 = 256 * MIB;

/// BusyBox's `date` has no fractions, so the image gets this machine's.
const ADD_DATE: &str = "rm bin/date; cp /bin/date bin; cp --parents -L $(ldd /bin/date | grep -o '/[^ ]*') .";
const READ_THE_CLOCK: &str = "exec /bin/date +%s%N";

/// From the moment given until the one that the container has printed.
fn since(began: SystemTime, printed: &str) -> Duration {
    (SystemTime::UNIX_EPOCH + Duration::from_nanos(printed.trim().parse().unwrap()))
        .duration_since(began)
        .unwrap()
}

async fn start(fleet: &Fleet, image: &str) {
    let node = fleet.up("solo", "");
    let plane = Plane::attach(&node.dir).await.unwrap();
    let podman = |args: &[&str]| {
        let mut command = Command::new("podman");
        command.arg("--root").arg(fleet.path("podman")).arg("--runroot").arg(fleet.path("podman-run"));
        command.args("--runtime crun --cgroup-manager cgroupfs --events-backend none".split(' '));
        Outcome::of(command.args(args)).text()
    };
    podman(&["pull", "--quiet", "--tls-verify=false", image]);
    let flags =
        "run --rm --network none --cgroups disabled --ulimit nofile=1024:1024 --ulimit nproc=1024:1024";
    plane.submit(Job::image(image).args(["true"])).await.unwrap().result().await.unwrap();
    // Under its tag, the registry would be asked each time, which podman does not do.
    let pinned = format!("{image}@{}", plane.images().await.unwrap()[0].digest);
    let mut times = [const { Vec::new() }; 4];
    for _ in 0..STARTS {
        let began = SystemTime::now();
        let job = Job::image(&pinned).args(["sh", "-c", &format!("{READ_THE_CLOCK} >$MOORLINE_OUTPUT")]);
        let printed = plane.submit(job).await.unwrap().result().await.unwrap();
        times[1].push(began.elapsed().unwrap());
        times[0].push(since(began, str::from_utf8(&printed).unwrap()));

        let began = SystemTime::now();
        let printed = podman(&Vec::from_iter(flags.split(' ').chain([image, "sh", "-c", READ_THE_CLOCK])));
        times[3].push(began.elapsed().unwrap());
        times[2].push(since(began, &printed));
    }
    let [ours_runs, ours_done, theirs_runs, theirs_done] =
        times.map(|mut all| all.select_nth_unstable(STARTS / 2).1.as_secs_f64() * 1e3);
    for (until, ours, theirs) in [("it runs", ours_runs, theirs_runs), ("its result", ours_done, theirs_done)]
    {
        println!(
            "a container until {until}, median of {STARTS}: {ours:.1} ms, and {theirs:.0} ms with podman ({:.1} times)",
            theirs / ours
        );
    }
}

fn spread(fleet: &Fleet, image: &str) {
    let controller = fleet.up("controller", "--no-host");
    let hosts = Vec::from_iter(
        (0..HOSTS).map(|n| fleet.joined(&format!("h{n}"), &controller, "--listen 127.0.0.1:0")),
    );
    fleet.write(
        "large.toml",
        format!("name = 'large'\nimage = '{image}'\nreplicas = 'every-host'\ncommand = ['sleep', '600']"),
    );
    controller.json("apply large.toml");
    let began = Instant::now();
    while controller.json("workloads")[0]["ready"] != HOSTS {
        assert!(began.elapsed() < Duration::from_secs(600));
        std::thread::sleep(Duration::from_millis(500));
    }
    let peak = |host: &moorline_tests::Member| {
        host.process().status("VmHWM").unwrap().trim_end_matches(" kB").parse::<u64>().unwrap()
    };
    println!(
        "{} MiB ran on {HOSTS} hosts after {:.0?}; the controller sent {:.2} copies; the largest peak of a host was {} MiB",
        LAYER / MIB,
        began.elapsed(),
        controller.bytes_served() as f64 / LAYER as f64,
        hosts.iter().map(peak).max().unwrap() >> 10
    );
}

#[tokio::main(flavor = "current_thread")]
async fn main() {
    private_network();
    let mut mounts = moorline_tests::Mounts::private();
    // Neither side makes cgroups, which would be the machine's.
    mounts.small_disk("/sys/fs/cgroup".as_ref(), "1m");
    let fleet = Fleet::confined(env!("CARGO_BIN_EXE_moorline-under-test").as_ref());
    fleet.base_image();
    fleet.add_layer("base", "large", &format!("head -c {LAYER} /dev/urandom >large"));
    fleet.add_layer("base", "clock", ADD_DATE);
    let registry = Registry::start(&fleet, "");
    start(&fleet, &registry.push("oci:layout:clock", "clock", "")).await;
    spread(&fleet, &registry.push("oci:layout:large", "large", ""));
}
