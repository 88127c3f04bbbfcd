//! The library in an application's own process.

use std::collections::BTreeMap;
use std::sync::{Arc, Mutex};

use moorline::{
    BoxError, Check, Context, ErrorCode, Event, Fence, Health, InstanceState, Keeper, Node, NodeBuilder,
    Peer, Plane, RestartPolicy, Runtime, Tier, Workload, read_workloads,
};
use moorline_tests::{Fleet, PATIENCE, eventually};
use tokio::sync::mpsc;

use crate::support::*;

async fn idle(ctx: Context) {
    ctx.stopped().await;
}

async fn controller(fleet: &Fleet) -> Node {
    Node::controller(fleet.path("controller")).listen("127.0.0.1:0").no_host().start().await.unwrap()
}

/// Starts a host that dials the controller, lists it, and waits until it is healthy.
async fn join(controller: &Node, host: NodeBuilder) -> Node {
    let host = host.obey(contact(controller)).start().await.unwrap();
    let plane = controller.plane();
    plane.add_peer(Peer::by_key(host.id(), Tier::Paired)).await.unwrap();
    let healthy = async || plane.node(host.id()).await.ok().filter(|node| node.health == Health::Healthy);
    eventually("the host", healthy).await;
    host
}

async fn run(plane: &Plane, workload: Workload) {
    let deployment = plane.apply(workload).await.unwrap();
    tokio::time::timeout(PATIENCE, deployment.ready()).await.unwrap().unwrap();
}

#[tokio::test]
async fn a_task_runs_where_it_is_registered_and_sees_its_context() {
    let fleet = fleet();
    let controller = controller(&fleet).await;
    let _without = join(&controller, Node::host(fleet.path("without"))).await;
    let (tell, mut told) = mpsc::unbounded_channel();
    let indexer = move |ctx: Context| {
        let tell = tell.clone();
        async move {
            ctx.log(format_args!("{} {:?} {:?}", ctx.workload(), ctx.args(), ctx.env("SHARD")));
            ctx.set_ready(true);
            ctx.stopped().await;
            tell.send((ctx.node(), ctx.fence())).unwrap();
        }
    };
    let host = join(&controller, Node::host(fleet.path("with")).task("indexer", indexer)).await;
    let plane = controller.plane();
    run(&plane, Workload::task("indexer").args(["fast"]).env("SHARD", "7").readiness(Check::reported()))
        .await;
    let fence = plane.instances(None).await.unwrap()[0].fence.unwrap();
    assert_eq!(plane.logs("indexer").next().await.unwrap().unwrap().line, r#"indexer ["fast"] Some("7")"#);
    plane.stop("indexer").await.unwrap();
    assert_eq!(told.recv().await, Some((host.id(), fence)));
    assert_eq!(host.plane().nodes().await.unwrap_err().code(), ErrorCode::NotController);

    plane.apply(Workload::process("shell", ["true"])).await.unwrap();
    let reason = async || {
        plane.instances(Some("shell")).await.unwrap().pop()?.reason.filter(|r| r.contains("process"))
    };
    assert_has(eventually("the reason", reason).await, &["2 hosts"]);
}

#[tokio::test]
async fn a_panic_fails_its_instance_and_nothing_else() {
    let fleet = fleet();
    let fragile = |ctx: Context| async move {
        assert!(ctx.restarts() > 0, "out of cheese");
        ctx.set_ready(true);
        ctx.stopped().await;
    };
    let node = Node::controller(fleet.path("solo")).task("fragile", fragile).start().await.unwrap();
    let (plane, workload) = (node.plane(), Workload::task("fragile").readiness(Check::reported()));
    let once = plane.apply(workload.clone().named("once").restart(RestartPolicy::Never)).await.unwrap();
    let error = once.ready().await.unwrap_err();
    assert_eq!(error.code(), ErrorCode::Failed);
    assert_has(error.message(), &["panicked: out of cheese"]);
    run(&plane, workload.backoff(seconds(0.01), seconds(1.0))).await;
    assert_eq!(plane.instances(Some("fragile")).await.unwrap()[0].restarts, 1);
}

#[tokio::test]
async fn a_task_that_ignores_its_stop_or_stops_reporting_is_dropped() {
    let fleet = fleet();
    let held = Arc::new(());
    let weak = Arc::downgrade(&held);
    let stuck = move |_| {
        let held = weak.upgrade();
        async move { drop((held, std::future::pending::<()>().await)) }
    };
    let node = Node::controller(fleet.path("solo")).task("stuck", stuck).start().await.unwrap();
    let silent = Check::reported().interval(seconds(0.05)).start_grace(seconds(0.0));
    let workload =
        Workload::task("stuck").liveness(silent).stop_grace(seconds(0.1)).restart(RestartPolicy::Never);
    node.plane().apply(workload).await.unwrap();
    let failed = async || {
        node.plane().all_instances(None).await.unwrap().pop().filter(|i| i.state == InstanceState::Failed)
    };
    assert_has(eventually("the failure", failed).await.reason.unwrap(), &["liveness"]);
    assert_eq!(Arc::strong_count(&held), 1);
}

/// Stands for something that outlives the node, such as a container engine: fence to times adopted.
#[derive(Clone, Default)]
struct Engine(Arc<Mutex<BTreeMap<Fence, u32>>>);

impl Engine {
    fn boxes(&self) -> Vec<(Fence, u32)> {
        self.0.lock().unwrap().clone().into_iter().collect()
    }
}

impl Runtime for Engine {
    async fn run(&self, ctx: Context) -> Result<(), BoxError> {
        self.0.lock().unwrap().entry(ctx.fence()).and_modify(|adopted| *adopted += 1).or_default();
        ctx.stopped().await;
        Ok(())
    }

    async fn stop(&self, fence: Fence) -> Result<(), BoxError> {
        self.0.lock().unwrap().remove(&fence);
        Ok(())
    }

    async fn survivors(&self) -> Result<Vec<Fence>, BoxError> {
        Ok(self.0.lock().unwrap().keys().copied().collect())
    }
}

#[tokio::test]
async fn a_custom_runtime_adopts_what_is_wanted_and_stops_the_rest() {
    let (fleet, engine) = (fleet(), Engine::default());
    let start =
        async || Node::controller(fleet.path("solo")).runtime("box", engine.clone()).start().await.unwrap();
    let node = start().await;
    run(&node.plane(), Workload::custom("web", "box")).await;
    let fence = node.plane().instances(None).await.unwrap()[0].fence.unwrap();
    node.shutdown().await.unwrap();
    assert_eq!(engine.boxes(), [(fence, 0)]);

    engine.0.lock().unwrap().insert(Fence::new(999), 0);
    let node = start().await;
    eventually("adoption", async || (engine.boxes() == [(fence, 1)]).then_some(())).await;
    node.stop_all().await.unwrap();
    assert_eq!(engine.boxes(), []);
}

#[tokio::test]
async fn work_that_an_owner_refuses_goes_to_the_next_host() {
    let fleet = fleet();
    let controller = controller(&fleet).await;
    let host = |name: &str| Node::host(fleet.path(name)).name(name).task("miner", idle);
    let _picky =
        join(&controller, host("picky").admit(|work| Err(format!("no {} here", work.workload())))).await;
    let _broken = join(&controller, host("broken").admit(|_| panic!("a bug in the hook"))).await;
    let willing = join(&controller, host("willing")).await;
    let plane = controller.plane();
    run(&plane, Workload::task("miner").prefer("name != willing")).await;
    assert_eq!(plane.instances(None).await.unwrap()[0].node, Some(willing.id()));
    assert_has(format!("{:?}", plane.audit(0).await.unwrap()), &["no miner here", "the hook panicked"]);
}

#[tokio::test]
async fn one_labelled_host_does_not_draw_all_of_a_spread_workload() {
    let fleet = fleet();
    let controller = controller(&fleet).await;
    let host = |name: &str| Node::host(fleet.path(name)).name(name).task("web", idle);
    let _hosts = [join(&controller, host("a").label("rack", "1")).await, join(&controller, host("b")).await];
    let plane = controller.plane();
    run(&plane, Workload::task("web").replicas(4).spread("rack")).await;
    let instances = plane.instances(None).await.unwrap();
    assert_eq!(instances.iter().filter(|i| i.node_name.as_deref() == Some("a")).count(), 2);
}

#[tokio::test]
async fn a_slow_reader_of_events_is_told_how_many_it_missed() {
    let fleet = fleet();
    let node = controller(&fleet).await;
    let (plane, mut slow) = (node.plane(), node.plane().events());
    let workloads = (0..9000).map(|n| Workload::task("idle").named(&format!("w{n}")).replicas(0));
    plane.apply_all(workloads).await.unwrap();
    let mut prompt = plane.events();
    plane.stop("w7").await.unwrap();
    node.shutdown().await.unwrap();

    let is_stop = |event: &Event| matches!(event, Event::Workload { workload, action, .. } if workload == "w7" && action == "stop");
    let (mut recent, mut kept) = (Vec::new(), Vec::new());
    while let Some(event) = prompt.next().await {
        recent.push(event);
    }
    let Some(Event::Missed { count, .. }) = slow.next().await else { panic!("nothing was missed") };
    while let Some(event) = slow.next().await {
        kept.push(event);
    }
    assert!(count >= 9000 - 8192, "{count}");
    assert_eq!(kept.len(), 8192);
    assert!(kept.ends_with(&recent) && recent.iter().any(is_stop));
}

#[tokio::test]
async fn events_over_the_admin_socket_begin_when_they_are_asked_for() {
    let fleet = fleet();
    let node = fleet.up("solo", "");
    let plane = Plane::attach(&node.dir).await.unwrap();
    let mut events = plane.events();
    plane.apply(Workload::task("first").replicas(0)).await.unwrap();
    let applied = async {
        loop {
            if let Event::Workload { workload, .. } = events.next().await.unwrap() {
                break workload;
            }
        }
    };
    assert_eq!(tokio::time::timeout(PATIENCE / 4, applied).await.unwrap(), "first");
}

#[tokio::test]
async fn a_bad_vital_is_dropped_and_counted_and_costs_no_heartbeat() {
    let fleet = fleet();
    let controller = controller(&fleet).await;
    let host = join(&controller, Node::host(fleet.path("host"))).await;
    let long = "k".repeat(49);
    let bad =
        [("x", 1.0), ("Upper", 1.0), (&long, 1.0), ("nan", f64::NAN), ("inf", f64::INFINITY), ("big", -2e15)];
    assert!(bad.iter().all(|(key, value)| !host.set_vital(key, *value)));
    assert!((0..16).all(|n| host.set_vital(&format!("v{n}"), 1e15)));
    assert!(!host.set_vital("seventeenth", 1.0) && host.set_vital("v0", -0.5));
    let heard = async || {
        controller
            .plane()
            .node(host.id())
            .await
            .ok()
            .filter(|n| n.vitals.as_ref().is_some_and(|v| v.dropped > 0))
    };
    let info = eventually("the vitals", heard).await;
    let vitals = info.vitals.unwrap();
    assert_eq!((vitals.dropped, vitals.extra.len(), vitals.extra["v0"]), (7, 16, -0.5));
    assert!(info.health == Health::Healthy && vitals.memory_used > 0 && vitals.disk_free > 0);
}

#[tokio::test]
async fn dropping_a_node_stops_its_tasks_and_leaves_its_processes_for_the_next_start() {
    let fleet = fleet();
    let member = fleet.member("solo");
    let (tell, mut told) = mpsc::unbounded_channel();
    let task = move |ctx: Context| {
        let tell = tell.clone();
        async move {
            tell.send("started")?;
            ctx.stopped().await;
            tell.send("stopped")
        }
    };
    let builder = || {
        Node::controller(&member.dir)
            .processes(Keeper::at(fleet.program()))
            .isolation(moorline::Isolation::None)
            .task("task", task.clone())
    };
    let node = builder().start().await.unwrap();
    assert_eq!(node.listen_addrs(), [""; 0]);
    workload(&fleet, "web", IDLE, "");
    run(&node.plane(), read_workloads(fleet.path("web.toml")).unwrap().remove(0)).await;
    run(&node.plane(), Workload::task("task")).await;
    let ([start], old) = (started(&fleet, "web"), node.plane());

    drop(node);
    let node = builder().start().await.unwrap();
    assert_eq!(old.nodes().await.unwrap_err().code(), ErrorCode::NotRunning);
    for word in ["started", "stopped", "started"] {
        assert_eq!(tokio::time::timeout(PATIENCE, told.recv()).await.unwrap(), Some(word));
    }
    node.plane().ready("web").await.unwrap();
    assert_eq!(alive(&fleet, "web"), std::slice::from_ref(&start));
    node.stop_all().await.unwrap();
    assert!(!start.process.exists());
}

#[tokio::test]
async fn a_host_is_known_by_its_name_once_it_has_joined_and_a_wait_that_runs_out_says_why() {
    fn shareable<T: Send + Sync + 'static>(value: T) -> T {
        value
    }
    let fleet = fleet();
    let node = shareable(Node::controller(fleet.path("c")).listen("127.0.0.1:0")).start().await.unwrap();
    let (plane, token) = (shareable(node.plane()), node.plane().invite().await.unwrap().token);
    let mut events = plane.events();
    let _host = shareable(
        tokio::spawn(Node::host(fleet.path("h")).name("ash").join(token).start()).await.unwrap().unwrap(),
    );
    assert_eq!(plane.node("ash").await.unwrap().health, moorline::Health::Healthy);
    for told in ["node ash: discovered -> paired", "node ash: online, healthy"] {
        assert_eq!(events.next().await.unwrap().to_string(), told);
    }
    let deployment = shareable(plane.apply(Workload::task("mistyped")).await.unwrap());
    assert_has(
        deployment.ready_within(seconds(0.1)).await.unwrap_err().message(),
        &["0 of 1", "task:mistyped"],
    );
}
