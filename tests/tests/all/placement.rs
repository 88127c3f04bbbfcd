//! Placement from the command line and from an application. Its decisions are tested in the simulator.

use std::os::unix::fs::PermissionsExt;
use std::sync::Arc;
use std::sync::atomic::{AtomicBool, Ordering};

use moorline::{BoxError, Context, Node, Runtime, Seed, Tier, Workload};
use moorline_tests::{Fleet, Member, PATIENCE, column, until_eq};
use serde_json::json;

use crate::support::*;

/// A controller with its own host, on a machine whose `nvidia-smi` is this script.
fn with_nvidia_smi(fleet: &Fleet, script: &str, flags: &str) -> Member {
    let program = fleet.write("nvidia-smi", format!("#!/bin/sh\n{script}\n"));
    std::fs::set_permissions(program, std::fs::Permissions::from_mode(0o755)).unwrap();
    let (mut node, path) =
        (fleet.member("solo"), format!("{}:{}", fleet.path("").display(), std::env::var("PATH").unwrap()));
    node.start_with(&format!("up --listen 127.0.0.1:0 {flags}"), |command| {
        command.env("PATH", path).env_remove("CUDA_VISIBLE_DEVICES");
    });
    node
}

#[test]
fn a_process_is_told_its_devices_which_nvidia_smi_found_or_the_owner_declared() {
    let fleet = fleet();
    let listing = "echo '0, GPU-aa, NVIDIA A10, 12288'; echo '1, GPU-bb, NVIDIA A10, 12288'";
    let mut node = with_nvidia_smi(&fleet, listing, "--gpu model=m3,memory=16GiB");
    assert_eq!(column(&node.json("nodes")[0]["gpus"], "id"), ["GPU-aa", "GPU-bb", "other-2"]);
    let devices = |name: &str| alive(&fleet, name)[0].process.env()["CUDA_VISIBLE_DEVICES"].clone();
    let run = |name: &str, resources: &str| {
        deploy(&fleet, &node, name, IDLE, &format!("[resources]\n{resources}"));
        started::<1>(&fleet, name);
    };

    workload(&fleet, "large", IDLE, "resources.gpu_memory = '24GiB'");
    let forecast = &node.json("apply large.toml --dry-run")[0]["placement"];
    assert_eq!(
        (&forecast["waiting"], &forecast["explanation"]["nearest"][0]["lacks"][0]["free"]),
        (&json!(1), &json!(16.0 * 1024f64.powi(3)))
    );
    run("pair", "gpu = 2\ngpu_model = 'a10'");
    run("share", "gpu = 0.25");
    run("none", "");
    assert_eq!(["pair", "share", "none"].map(devices), ["GPU-aa,GPU-bb", "other-2", ""]);

    // The devices stay taken across a restart.
    node.terminate();
    node.start_with("up --listen 127.0.0.1:0 --gpu model=A10,memory=12GiB,id=GPU-aa", |_| {});
    until_eq(vec!["1.0".to_owned()], || column(&node.json("nodes")[0]["gpus"], "reserved"));
    assert_has(node.json("nodes")[0]["problem"].to_string(), &["`GPU-bb`, which it no longer has"]);
}

#[test]
fn a_host_keeps_a_reserve_of_what_it_probed_and_says_where_each_fact_is_from() {
    let fleet = fleet();
    let node =
        with_nvidia_smi(&fleet, "echo 'NVIDIA-SMI has failed'; exit 9", "--capacity cpu=4 --label rack=7");
    assert_has(node.log(), &["NVIDIA-SMI has failed"]);
    let shown = node.json(&format!("node label {} zone=a audited=true", node.id));
    let kept = &shown["host_reserve"];
    assert_eq!(
        (&shown["capacity"]["cpu"], &kept["cpu"], &shown["gpus"]),
        (&json!(4.0), &json!(0.0), &json!([]))
    );
    let [offered, kept] = [&shown["capacity"], kept].map(|amounts| amounts["memory"].as_f64().unwrap());
    assert!(
        kept > 0.0
            && shown["facts"]["memory.total"]
                == json!({"value": (offered + kept) as u64, "origin": "probed"})
    );
    for (key, fact) in [
        ("cpu.cores", json!({"value": 4, "origin": "claimed"})),
        ("rack", json!({"value": 7, "origin": "claimed"})),
        ("audited", json!({"value": true, "origin": "operator"})),
    ] {
        assert_eq!(shown["facts"][key], fact);
    }
    assert_eq!(node.json(&format!("node label {} --remove zone", node.id))["labels"].get("zone"), None);
    assert_has(node.run(&format!("node label {} os=plan9", node.id)).error(2, "invalid"), &["built-in"]);

    fleet.write(
        "host.toml",
        "capacity.cpu = 4\nreserve.cpu = 1\ngpus = [{ model = 'm3', memory = '8GiB', count = 2 }]",
    );
    let shown = &fleet.up("configured", "--config host.toml").json("nodes")[0];
    assert_eq!((&shown["capacity"]["cpu"], &shown["facts"]["gpu.count"]["value"]), (&json!(3.0), &json!(2)));
    for (flags, advice) in [
        ("--gpu memory=8GiB", "needs a `model`"),
        ("--gpu model=a,memory=8G", "8GiB"),
        ("--capacity gpu=2", "--gpu"),
    ] {
        assert_has(
            fleet.run(&format!("up --json --listen 127.0.0.1:0 {flags}")).error(2, "invalid"),
            &[advice],
        );
    }
}

#[test]
fn urgent_work_preempts_explain_says_why_and_rebalance_moves_what_it_lists() {
    let fleet = fleet();
    let (controller, hosts) = fleet.cluster(["--capacity cpu=2", "--capacity cpu=2"]);
    controller.json("node disable h1");
    deploy(&fleet, &controller, "low", IDLE, "replicas = 2\nresources.cpu = 1");
    controller.json("node enable h1");
    assert_eq!(column(&controller.json("rebalance --dry-run"), "to_name"), ["h1"]);
    assert_eq!(column(&controller.json("rebalance low --wait --timeout 60s"), "replica"), ["1"]);
    until_eq(hosts.each_ref().map(|host| host.id.clone()), || {
        alive(&fleet, "low").into_iter().map(|s| s.node).collect::<Vec<_>>()
    });

    let urgent = "priority = 5\npreempt = true\nresources.cpu = 2\nplacement.host = 'h0'";
    workload(&fleet, "urgent", IDLE, urgent);
    let text = fleet.run(&format!("--dir {} apply urgent.toml --dry-run", controller.dir.display())).text();
    assert_has(
        text,
        &["it would preempt low/0 on h0", "1 not the host `h0`: h1", "h0: needs cpu 2; it has 1 free"],
    );
    deploy(&fleet, &controller, "urgent", IDLE, urgent);
    until_eq(["h1"; 2], || column(&controller.json("ps low"), "node_name"));
    assert_has(controller.json("audit").to_string(), &["preempted by `urgent`"]);
    let explained = controller.json("explain urgent");
    assert_eq!([&explained["winner"]["name"], &explained["node_name"]], ["h0"; 2]);
    assert_eq!(explained["node"], explained["winner"]["node"]);
    controller.run("explain urgent --replica 1").error(1, "not-found");
    controller.run("logs urgent --replica 1").error(1, "not-found");
}

#[test]
fn placement_keys_read_back_from_their_normal_form_and_mistakes_name_their_line() {
    let fleet = fleet();
    let check = |text: &str| {
        fleet.write("file", text);
        fleet.run("check file --json")
    };
    let full = "name = 'w'\ntask = 't'\npriority = -3\npreempt = true\npreemptible = false\n\
                [resources]\ngpu = 0.25\ngpu_model = ['A10', 'T4']\ngpu_memory = '12GiB'\n\
                [placement]\nrequire = ['operator:rack>=3', 'disk  exists']\nhost = 'a'\ntogether_with = 'db'\n\
                apart_from = ['w']\nspread_group = 'g'\nstrategy = 'Pack'";
    let normal = check(full).json();
    assert_eq!((&normal[0]["priority"], &normal[0]["resources"]["gpu"]), (&json!(-3), &json!(0.25)));
    assert_eq!(normal[0]["placement"]["require"], json!(["operator:rack >= 3", "disk exists"]));
    assert_eq!(check(&normal.to_string()).json(), normal);
    for (line, advice) in [
        ("resources.gpu = 1.5", "a whole number of devices"),
        ("resources.gpu = '1'", "without quotes"),
        ("resources.gpu_model = 'A10'", "needs `gpu` or `gpu_memory`"),
        ("resources = { gpu = 1, gpu_model = 'A10,T4' }", "as a list"),
        ("resources.custom.gpu = 1", "beside `custom`"),
        ("gpu = 1", "belongs under [resources]"),
        ("placement.priority = 1", "belongs beside `name`"),
        ("readiness.http = '/health'", "the path goes in `path`"),
        ("placement.strategy = 'binpack'", "\"pack\" or \"spread\""),
        ("placement.together_with = 'w'", "itself"),
        ("env.CUDA_VISIBLE_DEVICES = '0'", "ask for `gpu`"),
    ] {
        assert_has(
            check(&format!("name = 'w'\ntask = 't'\n{line}")).error(2, "invalid-file"),
            &["line 3", advice],
        );
    }
}

#[test]
fn sim_pack_writes_where_each_task_went() {
    let fleet = fleet();
    fleet.write("nodes.csv", "sn,cpu_milli,memory_mib,gpu,model\nn,4000,1024,2,T4\n");
    fleet.write(
        "tasks.csv",
        "name,cpu_milli,memory_mib,num_gpu,gpu_milli\na,1,1,1,500\nb,1,1,2,1000\nc,1,1,1,1000\n",
    );
    let figures = fleet.run("sim pack nodes.csv tasks.csv --out out.csv --json").json();
    assert_eq!(
        [&figures["placed"], &figures["unplaced"], &figures["gpu_allocation_percent"]],
        [&json!(2), &json!(1), &json!(75.0)]
    );
    assert_eq!(fleet.lines("out.csv"), ["name,node,gpus", "a,n,0", "b,,", "c,n,1"]);
    assert_has(
        fleet.run("sim pack nodes.csv tasks.csv --out tasks.csv --json").error(2, "invalid"),
        &["overwrite"],
    );
}

struct Idle;

impl Runtime for Idle {
    async fn run(&self, ctx: Context) -> Result<(), BoxError> {
        assert_eq!((ctx.gpus().collect::<Vec<_>>(), ctx.env("CUDA_VISIBLE_DEVICES")), (vec!["0"], Some("0")));
        ctx.stopped().await;
        Ok(())
    }
}

#[tokio::test]
async fn an_application_filters_scores_and_gates_placements() {
    let (fleet, open) = (fleet(), Arc::new(AtomicBool::new(false)));
    let seed = |(name, price)| {
        Seed::new(name, Tier::Paired).runtime("idle", Idle).gpu("model=m").label("price", price)
    };
    let hosts = [("banned", "0"), ("broken", "1"), ("busy", "2"), ("cheap", "3"), ("dear", "4")];
    let gate = open.clone();
    let builder = Node::controller(fleet.path("solo"))
        .no_host()
        .placement_filter(|candidate| candidate.node_name() != "banned")
        .placement_filter(|candidate| candidate.node_name() != "broken" || panic!("a bug in the filter"))
        .placement_score(|candidate| -candidate.label("price").unwrap().parse::<i64>().unwrap())
        .placement_gate(move |candidate| match candidate.node_name() {
            _ if !gate.load(Ordering::Relaxed) => Err("the quota is used up".into()),
            "busy" => Err("not there".into()),
            _ => Ok(()),
        });
    let node =
        hosts.map(seed).into_iter().fold(builder, |builder, seed| builder.seed(seed)).start().await.unwrap();
    let plane = node.plane();
    let deployment = plane.apply(Workload::custom("w", "idle").gpu(0.5)).await.unwrap();
    let why = plane.explain("w", None).await.unwrap().summary;
    assert_has(
        why,
        &["3 hosts are refused by the application's gate (the quota is used up)", "2 hosts are left out"],
    );

    open.store(true, Ordering::Relaxed);
    tokio::time::timeout(PATIENCE, deployment.ready()).await.unwrap().unwrap();
    let instance = plane.instances(None).await.unwrap().remove(0);
    assert_eq!((instance.node_name.as_deref(), instance.restarts), (Some("cheap"), 0));
}
