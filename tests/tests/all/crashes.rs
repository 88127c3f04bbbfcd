//! `kill -9` of the controller, in the middle of whatever it is doing.

use std::collections::BTreeMap;
use std::time::Duration;

use moorline::{ErrorCode, Peer, Plane, Tier, read_workloads};
use moorline_tests::{Fleet, Member, column, until_eq};
use tokio::sync::watch;

use crate::support::*;

const ROUNDS: usize = 16;

/// What the controller has told its operator.
#[derive(Default)]
struct Told {
    applied: Vec<String>,
    /// Address to key.
    bindings: BTreeMap<String, String>,
    /// Workload to fence and host.
    placements: BTreeMap<String, String>,
}

/// Makes changes until the controller dies, counting the steps that it begins.
async fn operate(
    fleet: &Fleet,
    plane: &Plane,
    host: &Member,
    told: &mut Told,
    step: watch::Sender<usize>,
) -> moorline::Result<()> {
    step.send_modify(|step| *step += 1);
    if plane.add_peer(Peer::new(host.addr(), Tier::Paired)).await?.failed.is_empty() {
        told.bindings.insert(host.addr(), host.id.clone());
    }
    for n in 0.. {
        let name = format!("{}-{n}", host.name);
        workload(fleet, &name, IDLE, "move_after = 'never'");
        step.send_modify(|step| *step += 1);
        plane.apply_all(read_workloads(fleet.path(&format!("{name}.toml")))?).await?;
        told.applied.push(name);
        for instance in plane.instances(None).await? {
            if let Some((fence, node)) = instance.fence.zip(instance.node) {
                let placement = format!("{fence} {node}");
                let earlier = told.placements.insert(instance.workload, placement.clone());
                assert!(earlier.is_none_or(|earlier| earlier == placement));
            }
        }
    }
    Ok(())
}

#[tokio::test]
async fn a_killed_controller_loses_nothing_acknowledged_and_starts_nothing_twice() {
    let fleet = fleet();
    let mut controller = fleet.up("controller", "");
    let hosts: Vec<_> = (0..ROUNDS).map(|n| fleet.host(&format!("h{n}"), &controller, "")).collect();
    let mut told = Told::default();
    for (round, host) in hosts.iter().enumerate() {
        let plane = Plane::attach(&controller.dir).await.unwrap();
        let ((step, mut steps), node) = (watch::channel(0), controller.process());
        // The kill sweeps over the steps, and over the milliseconds that one takes.
        let kill = async {
            let _ = steps.wait_for(|step| *step > round % 4).await;
            tokio::time::sleep(Duration::from_millis([0, 3, 8, 20][round / 4])).await;
            node.signal(rustix::process::Signal::KILL);
        };
        let (ended, ()) = tokio::join!(operate(&fleet, &plane, host, &mut told, step), kill);
        let error = ended.unwrap_err();
        assert!(matches!(error.code(), ErrorCode::Unconfirmed | ErrorCode::NotRunning), "{error:?}");
        controller.kill();
        controller.restart();

        let (names, peers) = (column(&controller.json("workloads"), "name"), controller.json("peers ls"));
        assert!(told.applied.iter().all(|name| names.contains(name)), "{:?} {names:?}", told.applied);
        // The audit log shows a binding that was lost and then made afresh.
        let audit = controller.json("audit");
        let bound = BTreeMap::from_iter(column(&peers, "addr").into_iter().zip(column(&peers, "node")));
        for (addr, key) in &told.bindings {
            assert_eq!(bound.get(addr), Some(key));
            let binds = |r: &&serde_json::Value| r["action"] == "bind" && r["subject"] == *addr;
            assert_eq!(audit.as_array().unwrap().iter().filter(binds).count(), 1);
        }
    }

    assert!(
        told.applied.len() >= ROUNDS / 2 && told.bindings.len() >= ROUNDS / 2 && !told.placements.is_empty()
    );
    let names = column(&controller.json("workloads"), "name");
    until_eq(vec!["running"; names.len()], || column(&controller.json("ps"), "state"));
    for name in names {
        let [start] = started(&fleet, &name);
        assert!(start.process.is_running());
        let placement = format!("{} {}", start.fence, start.node);
        assert_eq!(told.placements.get(&name).unwrap_or(&placement), &placement);
    }
    controller.json("audit verify");
}

#[test]
fn a_first_start_that_is_killed_at_any_moment_can_be_repeated() {
    let fleet = fleet();
    for (n, file) in
        ["lock", "log.redb.new", "log.redb", "store.redb.new", "store.redb", "format", "admin.sock"]
            .iter()
            .enumerate()
    {
        let mut node = fleet.member(&format!("n{n}"));
        let first = node.stream("up --listen 127.0.0.1:0");
        // A draft lasts a few milliseconds, which only a busy loop can catch.
        let began = std::time::Instant::now();
        while !node.dir.join(file).exists() && !node.dir.join("admin.sock").exists() {
            assert!(began.elapsed() < moorline_tests::PATIENCE);
            std::thread::yield_now();
        }
        drop(first);
        node.start("up --listen 127.0.0.1:0");
        assert_eq!(node.sees(&node)["health"], "healthy");
        node.json("audit verify");
    }
}
