//! Streams between workloads, and who is told of whom.

use std::io::ErrorKind;

use moorline::{BoxError, Context, Error, ErrorCode, Node, NodeBuilder, Plane, Seed, Stream, Tier, Workload};
use moorline_kernel::api::{Reply, Request};
use moorline_sim::{Cluster, Setup, Sim};
use tokio::io::{AsyncReadExt, AsyncWriteExt};
use tokio::sync::mpsc;
use tokio::time::sleep;

use crate::{Script, fleet, secs, web};

/// Tells each caller its own replica and the caller's workload, and then echoes.
async fn echo(ctx: Context) -> Result<(), BoxError> {
    let (mut incoming, replica) = (ctx.listen("api")?, ctx.replica());
    let serve = async {
        while let Some(mut stream) = incoming.accept().await {
            tokio::spawn(async move {
                stream
                    .write_all(format!("{replica} {}\n", stream.workload().unwrap_or("-")).as_bytes())
                    .await?;
                let (mut reader, mut writer) = tokio::io::split(stream);
                tokio::io::copy(&mut reader, &mut writer).await
            });
        }
    };
    tokio::select! { biased; () = ctx.stopped() => {}, () = serve => {} }
    Ok(())
}

async fn greeting(stream: Result<Stream, Error>) -> String {
    let (mut stream, mut text) = (stream.unwrap(), String::new());
    stream.shutdown().await.unwrap();
    stream.read_to_string(&mut text).await.unwrap();
    text.trim().into()
}

/// A controller, and the hosts `a` and `b`. The task `lend` hands its context to the test.
struct Mesh {
    cluster: Cluster,
    plane: Plane,
    lent: mpsc::UnboundedReceiver<Context>,
    nodes: Vec<Node>,
}

fn mesh(boss: fn() -> NodeBuilder, test: impl AsyncFn(&mut Mesh)) {
    let outcome = Cluster::run_twice(1, async |cluster| {
        let (lend, lent) = mpsc::unbounded_channel();
        let mut nodes = vec![cluster.start("boss", boss().no_host()).await.unwrap()];
        let plane = nodes[0].plane();
        for name in ["a", "b"] {
            let (lend, token) = (lend.clone(), plane.invite().await.unwrap().token);
            let host = Node::host("").join(token).task("echo", echo).task("lend", move |ctx| {
                lend.send(ctx.clone()).unwrap();
                ctx.stopped()
            });
            nodes.push(cluster.start(name, host).await.unwrap());
        }
        test(&mut Mesh { cluster, plane, lent, nodes }).await
    });
    assert_eq!(outcome, Ok(()));
}

fn plain() -> NodeBuilder {
    Node::controller("")
}

impl Mesh {
    async fn deploy(&self, workload: Workload) {
        self.plane.apply(workload).await.unwrap().ready().await.unwrap();
    }

    /// `echo` on `b`, and a caller on `a`.
    async fn pair(&mut self, caller: Workload) -> Context {
        self.deploy(Workload::task("echo").port("api", None).require("name == b")).await;
        self.deploy(caller.require("name == a")).await;
        self.lent.recv().await.unwrap()
    }
}

fn client() -> Workload {
    Workload::task("lend").connects_to("echo")
}

#[test]
fn a_task_reaches_what_it_declares_and_nothing_else_and_instances_take_turns() {
    mesh(plain, async |mesh| {
        let ctx = mesh.pair(client()).await;
        mesh.deploy(Workload::task("echo").port("api", None).replicas(2)).await;
        mesh.deploy(Workload::task("echo").named("other").port("api", None).port("admin", None)).await;
        sleep(secs(1)).await;

        let mut answers =
            [greeting(ctx.connect("echo").await).await, greeting(ctx.connect("echo:api").await).await];
        answers.sort();
        assert_eq!(answers, ["0 lend", "1 lend"]);
        assert_eq!(ctx.connect("other:api").await.unwrap_err().code(), ErrorCode::Forbidden);
        assert_eq!(ctx.connect("echo:nope").await.unwrap_err().code(), ErrorCode::NotFound);

        assert_eq!(greeting(mesh.plane.connect("other:api").await).await, "0 -");
        assert_eq!(mesh.plane.connect("other").await.unwrap_err().code(), ErrorCode::Ambiguous);
        assert_eq!(mesh.plane.connect("lend").await.unwrap_err().code(), ErrorCode::NotFound);
        let host = mesh.nodes[1].plane();
        assert!(greeting(host.connect("echo").await).await.ends_with("lend"));
        assert_eq!(host.connect("other:api").await.unwrap_err().code(), ErrorCode::Forbidden);
    });
}

#[test]
fn watchers_hear_at_once_of_instances_that_come_and_go() {
    mesh(plain, async |mesh| {
        let ctx = mesh.pair(client()).await;
        let mut watches = [ctx.watch("echo").unwrap(), mesh.plane.watch("echo").await.unwrap()];
        for replicas in [1, 2, 1, 0] {
            mesh.plane.scale("echo", replicas).await.unwrap();
            let began = mesh.cluster.now();
            for watch in &mut watches {
                assert_eq!(watch.next().await.unwrap().len(), replicas as usize);
            }
            assert!(mesh.cluster.now() - began < secs(1) / 10);
        }
        assert_eq!(ctx.connect("echo").await.unwrap_err().code(), ErrorCode::Unreachable);
    });
}

#[test]
fn hosts_that_cannot_reach_each_other_use_the_controller_and_others_need_none() {
    mesh(plain, async |mesh| {
        let ctx = mesh.pair(client()).await;
        mesh.cluster.partition(&["a"], &["b"]);
        assert_eq!(greeting(ctx.connect("echo").await).await, "0 lend");
        mesh.cluster.crash("boss");
        assert_eq!(ctx.connect("echo").await.unwrap_err().code(), ErrorCode::Unreachable);
        mesh.cluster.heal();
        assert_eq!(greeting(ctx.connect("echo").await).await, "0 lend");
    });
}

#[test]
fn a_demoted_or_revoked_caller_loses_its_open_streams_and_opens_no_more() {
    for revoke in [false, true] {
        mesh(plain, async |mesh| {
            let ctx = mesh.pair(client().move_after(None)).await;
            let mut stream = ctx.connect("echo").await.unwrap();
            stream.read_exact(&mut [0; 7]).await.unwrap();

            // It is the target that enforces this, so the caller need not hear of it.
            mesh.cluster.partition(&["a"], &["boss"]);
            match revoke {
                true => mesh.plane.revoke_node("a").await.unwrap(),
                false => drop(mesh.plane.remove_peer("a").await.unwrap()),
            }
            assert_eq!(stream.read_u8().await.unwrap_err().kind(), ErrorKind::ConnectionReset);
            assert!(ctx.resolve("echo").unwrap().len() == 1 && ctx.connect("echo").await.is_err());
        });
    }
}

#[test]
fn callers_cut_their_streams_to_a_host_that_is_demoted_without_its_knowledge() {
    mesh(plain, async |mesh| {
        let ctx = mesh.pair(client()).await;
        let mut streams = [ctx.connect("echo").await.unwrap(), mesh.plane.connect("echo").await.unwrap()];
        mesh.cluster.partition(&["b"], &["boss"]);
        mesh.plane.remove_peer("b").await.unwrap();
        let began = mesh.cluster.now();
        for stream in &mut streams {
            assert_eq!(
                stream.read_to_end(&mut Vec::new()).await.unwrap_err().kind(),
                ErrorKind::ConnectionReset
            );
        }
        assert!(mesh.cluster.now() - began < secs(1) / 10);
    });
}

#[test]
fn the_ingress_reaches_everything_under_a_credential_that_rotates_and_places_nothing() {
    mesh(plain, async |mesh| {
        let (ctx, plane) = (mesh.pair(Workload::task("lend")).await, mesh.plane.clone());
        mesh.deploy(Workload::task("lend").named("bystander").require("name == a")).await;
        let (bystander, before) = (mesh.lent.recv().await.unwrap(), plane.instances(None).await.unwrap());
        for (revision, designation) in [(2, 0), (1, 1)] {
            assert_eq!(
                plane.set_ingress("lend", revision, designation).await.unwrap_err().code(),
                ErrorCode::Conflict
            );
        }

        let mut gateways = Vec::new();
        for designation in [0, 1] {
            assert_eq!(plane.set_ingress("lend", 1, designation).await.unwrap().designation, designation + 1);
            sleep(secs(1)).await;
            gateways.push(ctx.ingress_gateway().unwrap());
            assert_eq!(greeting(ctx.connect("echo").await).await, "0 lend");
        }
        assert!(gateways[0] != gateways[1] && bystander.ingress_gateway().is_none());
        assert_eq!(bystander.connect("echo").await.unwrap_err().code(), ErrorCode::Forbidden);
        assert_eq!(plane.instances(None).await.unwrap(), before);

        plane.set_ingress("bystander", 1, 2).await.unwrap();
        sleep(secs(1)).await;
        assert_eq!(
            (ctx.ingress_gateway(), ctx.connect("echo").await.unwrap_err().code()),
            (None, ErrorCode::Forbidden)
        );
        plane.unload("bystander").await.unwrap();
        assert_eq!(plane.ingress().await.unwrap().workload, None);
    });
}

struct Echo;

impl moorline::Runtime for Echo {
    async fn run(&self, ctx: Context) -> Result<(), BoxError> {
        echo(ctx).await
    }
}

#[test]
fn an_instance_on_a_seed_is_reached_through_its_controller() {
    mesh(
        || plain().seed(Seed::new("camera", Tier::Paired).runtime("feed", Echo)),
        async |mesh| {
            mesh.deploy(Workload::custom("feed", "feed").port("api", None)).await;
            let ctx = mesh.pair(client().connects_to("feed")).await;
            assert_eq!(ctx.resolve("feed").unwrap()[0].via, mesh.nodes[0].id());
            assert_eq!(greeting(ctx.connect("feed").await).await, "0 lend");
        },
    );
}

fn deploy_trio(sim: &mut Sim) {
    sim.apply(web(1).port("api", None).require("name == h0")).unwrap();
    sim.apply(web(1).named("client").connects_to("web").require("name == h1")).unwrap();
    sim.deploy(web(1).named("other").port("api", None).require("name == h2"));
}

#[test]
fn only_the_hosts_concerned_are_told_and_a_lost_message_is_made_up_for() {
    let mut sim = fleet(3);
    deploy_trio(&mut sim);
    assert_eq!(["h1", "h2"].map(|host| sim.endpoints(host, "web").len()), [1, 0]);
    assert_eq!(sim.endpoints("h1", "other"), []);

    sim.say("partition a=[c0] b=[h1] one_way=true");
    sim.say("stop name=web");
    assert_eq!(sim.endpoints("h1", "web").len(), 1);
    sim.heal();
    sim.run_until(secs(3), |sim| sim.endpoints("h1", "web").is_empty()).unwrap();
}

#[test]
fn a_change_of_leader_never_empties_what_a_host_knows() {
    for seed in 0..10 {
        let mut sim = Sim::new(Setup::new(seed).controllers(3).hosts(3));
        sim.trust_all().unwrap();
        deploy_trio(&mut sim);
        sim.invariant("known", |sim| {
            (sim.endpoints("h1", "web").len() == 1).then_some(()).ok_or("it is gone".into())
        });
        let leader = sim.leader().unwrap().to_owned();
        sim.crash(&leader);
        sim.run_until(secs(10), |sim| sim.leader().is_some_and(|new| new != leader)).unwrap();
        let Reply::Endpoints(shown) =
            sim.call(Request::Resolve { workload: "web".parse().unwrap() }).unwrap()
        else {
            panic!()
        };
        assert_eq!(shown.len(), 1);
        sim.run_for(secs(30)).unwrap();
    }
}

#[test]
fn after_a_restart_without_a_leader_a_hosts_instances_reach_each_other() {
    let mut sim = fleet(1);
    sim.apply(web(1).port("api", None)).unwrap();
    sim.deploy(web(1).named("client").connects_to("web"));
    sim.power_off("c0");
    sim.power_off("h0");
    sim.say("restart node=h0");
    assert_eq!(sim.endpoints("h0", "web").len(), 1);
}
