//! Concurrent writers, while controllers are killed, frozen and cut off, and their disks fail. `MOORLINE_FAULTS` sets
//! the number of faults.

use std::collections::BTreeMap;
use std::path::PathBuf;
use std::sync::atomic::{AtomicBool, AtomicU32, Ordering};
use std::time::{Duration, Instant};

use moorline::{ErrorCode, Plane};
use moorline_tests::{Fault, Member, Network, leader, until_eq};

use crate::support::*;

/// Each write scales a stopped workload to a number of its own, so the audit log lists them in order.
struct Write {
    value: u32,
    began: Instant,
    ended: Instant,
    result: Result<(), ErrorCode>,
}

#[derive(Clone, Copy)]
enum Trouble {
    Kill,
    Freeze,
    Partition,
    Disk(Fault),
}

/// As many as share no factor with the numbers of victims and of lengths, so that every combination comes up.
const TROUBLES: [Trouble; 9] = [
    Trouble::Kill,
    Trouble::Disk(Fault::FailedSyncs),
    Trouble::Freeze,
    Trouble::Disk(Fault::PowerCut),
    Trouble::Partition,
    Trouble::Disk(Fault::Full),
    Trouble::Disk(Fault::FailedWrites),
    Trouble::Disk(Fault::Stall),
    Trouble::Disk(Fault::PowerCut),
];

fn write_until(done: &AtomicBool, next: &AtomicU32, dir: PathBuf, pause: Duration) -> Vec<Write> {
    let runtime = tokio::runtime::Builder::new_current_thread().enable_all().build().unwrap();
    let mut writes = Vec::new();
    while !done.load(Ordering::Relaxed) {
        let (value, began) = (next.fetch_add(1, Ordering::Relaxed), Instant::now());
        let result = runtime.block_on(async { Plane::attach(&dir).await?.scale("register", value).await });
        writes.push(Write {
            value,
            began,
            ended: Instant::now(),
            result: result.map_err(|error| error.code()),
        });
        std::thread::sleep(pause);
    }
    writes
}

/// The values in this controller's own copy. With the others stopped, nobody else can answer.
fn own_order(controller: &mut Member) -> Vec<u32> {
    controller.restart();
    let audit = controller.json("audit --stale");
    controller.terminate();
    let scales = audit.as_array().unwrap().iter().filter(|record| record["action"] == "scale");
    scales
        .map(|record| record["detail"].as_str().unwrap().rsplit(' ').next().unwrap().parse().unwrap())
        .collect()
}

#[test]
#[ignore = "needs root and iproute2, for network namespaces"]
fn no_acknowledged_write_is_lost_and_all_agree_on_one_order() {
    let faults: usize = std::env::var("MOORLINE_FAULTS").map_or(12, |count| count.parse().unwrap());
    let (network, fleet) = (Network::new(3), fleet());
    let start = |n: usize, args: &str| {
        fleet
            .member(&format!("c{n}"))
            .at(network.place(n))
            .on_faulty_disk()
            .started(&format!("{args} --listen {}:7420", network.place(n).ip))
    };
    let mut all = vec![start(0, "up")];
    for n in [1, 2] {
        all.push(start(n, &format!("host --controller {}", all[0].id)));
        all[0].add_controller(&all[n]);
    }
    deploy(
        &fleet,
        &all[0],
        "sole",
        &format!("trap '' TERM; {SOLE}"),
        "exclusive = true\nlease = '2s'\nmove_after = '1s'",
    );
    deploy(&fleet, &all[0], "register", IDLE, "replicas = 0");
    all[0].json("stop register");

    // All the writes of a long run must fit in the audit log.
    let pause = seconds((faults as f64 * 0.0006).max(0.15));
    let (done, next) = (&AtomicBool::new(false), &AtomicU32::new(1));
    let writes: Vec<Write> = std::thread::scope(|scope| {
        let dirs = all.iter().flat_map(|member| [member.dir.clone(), member.dir.clone()]);
        let writers: Vec<_> =
            dirs.map(|dir| scope.spawn(move || write_until(done, next, dir, pause))).collect();
        let faulting = std::panic::catch_unwind(std::panic::AssertUnwindSafe(|| {
            for fault in 0..faults {
                // Mostly the leader, sometimes a follower, and sometimes both, which ends the quorum.
                let first = leader(&all);
                let victims = [&[first][..], &[first], &[(first + 1) % 3], &[first, (first + 2) % 3]]
                    [fault % 4]
                    .to_vec();
                let length = seconds([2.0, 4.5, 0.7, 3.0, 1.3][fault % 5]);
                let trouble = TROUBLES[fault % TROUBLES.len()];
                for &n in &victims {
                    match trouble {
                        Trouble::Kill => all[n].kill(),
                        Trouble::Freeze => all[n].freeze(),
                        Trouble::Partition => network.partition(&victims),
                        // It begins somewhere inside one of the next commits.
                        Trouble::Disk(kind) => all[n].disk().plan(kind, (fault % 7) as u64, Duration::MAX),
                    }
                }
                std::thread::sleep(length);
                for &n in &victims {
                    match trouble {
                        Trouble::Kill => all[n].restart(),
                        Trouble::Freeze => all[n].thaw(),
                        Trouble::Partition => network.heal(),
                        Trouble::Disk(Fault::PowerCut) => {
                            all[n].cut_power(fault % 2 == 1);
                            all[n].restart();
                        }
                        Trouble::Disk(_) => all[n].disk().heal(),
                    }
                }
                std::thread::sleep(seconds(1.0));
            }
        }));
        done.store(true, Ordering::Relaxed);
        let writes = writers.into_iter().flat_map(|writer| writer.join().unwrap()).collect();
        faulting.map_or_else(|panic| std::panic::resume_unwind(panic), |()| writes)
    });

    // In a long run, the id of an earlier owner's process may have been given to another.
    let is_owner =
        |start: &&Start| start.process.env().get("MOORLINE_FENCE") == Some(&start.fence.to_string());
    until_eq(1, || alive(&fleet, "sole").iter().filter(is_owner).count());
    let owners: Vec<u64> = starts(&fleet, "sole").iter().map(|start| start.fence).collect();
    assert!(owners.is_sorted() && fleet.lines("overlaps").is_empty(), "{owners:?}");
    // A backup is made from the controller's own copy, once that is up to date.
    for member in &all {
        until_eq(Some(0), || member.run("backup saved --recovery-key key").status);
    }
    for member in &mut all {
        member.terminate();
        member.cut_power(false);
    }
    let orders: Vec<_> = all.iter_mut().map(own_order).collect();
    assert!(orders[0] == orders[1] && orders[1] == orders[2], "the controllers disagree");

    let position: BTreeMap<u32, usize> = orders[0].iter().copied().zip(0..).collect();
    assert_eq!(position.len(), orders[0].len(), "a write took effect twice");
    let mut results = BTreeMap::<&str, usize>::new();
    for write in &writes {
        *results.entry(write.result.map_or_else(ErrorCode::as_str, |()| "acknowledged")).or_default() += 1;
        match write.result {
            Ok(()) => {
                assert!(position.contains_key(&write.value), "{} was acknowledged, and is lost", write.value)
            }
            Err(ErrorCode::NoQuorum | ErrorCode::Io) => {
                assert!(!position.contains_key(&write.value), "{} was refused", write.value)
            }
            Err(code) => assert!(matches!(code, ErrorCode::Unconfirmed | ErrorCode::NotRunning), "{code}"),
        }
    }
    let mut applied: Vec<&Write> =
        writes.iter().filter(|write| position.contains_key(&write.value)).collect();
    applied.sort_by_key(|write| position[&write.value]);
    let mut latest_start = applied[0].began;
    for write in applied {
        assert!(
            write.result.is_err() || write.ended >= latest_start,
            "{} is behind a later write",
            write.value
        );
        latest_start = latest_start.max(write.began);
    }
    println!("{faults} faults, {} exclusive owners, writes: {results:?}", owners.len());
    assert!(results["acknowledged"] > faults);
}
