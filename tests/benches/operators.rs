//! `moorline ps` as a remote operator on loopback, beside the same command on the controller's own directory.

use std::time::{Duration, Instant};

use moorline_tests::{Fleet, Member};

const TURNS: usize = 100;

fn time(member: &Member) -> Duration {
    let began = Instant::now();
    assert_eq!(member.json("ps").as_array().map(Vec::len), Some(10));
    began.elapsed()
}

fn main() {
    let fleet = Fleet::new(env!("CARGO_BIN_EXE_moorline-under-test"));
    let controllers = fleet.controllers(3);
    let operator = fleet.operator("ann", &controllers[0], "--role read");
    fleet.write("web.toml", "name = 'web'\ncommand = ['sleep', '600']\nreplicas = 10");
    controllers[0].json("apply web.toml --wait --timeout 60s");

    let (mut local, mut remote): (Vec<_>, Vec<_>) =
        (0..TURNS).map(|_| (time(&controllers[0]), time(&operator))).unzip();
    local.sort();
    remote.sort();
    for (name, rank) in [("median", TURNS / 2), ("95th percentile", TURNS * 95 / 100)] {
        let (local, remote) = (local[rank], remote[rank]);
        println!(
            "{name}: local {local:.1?}, remote {remote:.1?}, which is {:.1?} more",
            remote.saturating_sub(local)
        );
    }
}
