//! Jobs, from the command line and the library to real processes and handlers.

use std::collections::BTreeSet;
use std::fs;
use std::process::Command;
use std::sync::Arc;
use std::sync::atomic::{AtomicU32, Ordering};

use moorline::{Context, ErrorCode, Job, JobError, JobState, JobType, Node, Workload};
use moorline_tests::{Fleet, Member, Outcome, column, eventually, leader, until, until_eq};
use serde_json::{Value, json};

use crate::support::*;

/// Writes `NAME.toml` as for a workload, and submits it.
#[track_caller]
fn submit(fleet: &Fleet, controller: &Member, name: &str, script: &str, rest: &str) -> Value {
    workload(fleet, name, script, rest);
    controller.json(&format!("job submit {name}.toml"))["id"].clone()
}

fn show(controller: &Member, id: &Value) -> Value {
    controller.json(&format!("job show {id}"))
}

fn noise(bytes: usize) -> Vec<u8> {
    (0..bytes).map(|at| (at * 7 + at / 4099) as u8).collect()
}

#[test]
fn waiting_streams_the_log_and_passes_on_how_the_job_ended() {
    let fleet = fleet();
    let node = fleet.up("node", "");
    fleet.write(
        "good.sh",
        "echo begun; until [ -e $1 ]; do sleep 0.05; done; printf 'job %s \\033[2J' $MOORLINE_JOB >&2",
    );
    let mut command = Command::new(fleet.program());
    command
        .args(["job", "submit", "--wait", "--dir"])
        .arg(&node.dir)
        .args(["--", "sh"])
        .args([fleet.path("good.sh"), fleet.path("go")]);
    let mut waiting = command.stdout(fs::File::create(fleet.path("log")).unwrap()).spawn().unwrap();
    until_eq(vec!["begun"], || fleet.lines("log"));
    assert_eq!(column(&node.json("job ls --state running"), "node"), [&*node.id]);
    fleet.write("go", "");
    assert_eq!(
        (waiting.wait().unwrap().code(), fleet.lines("log")),
        (Some(0), vec!["begun".into(), "job 1 \u{1b}[2J".into()])
    );

    fleet.write("bad.sh", "echo attempt $MOORLINE_ATTEMPT; exit 7");
    for (flags, attempts, log) in [("", 1, "attempt 1"), ("--attempts 2", 2, "attempt 2")] {
        let outcome =
            node.run(&format!("job submit --wait {flags} -- sh {}", fleet.path("bad.sh").display()));
        let job: Value = serde_json::from_str(&outcome.stdout).unwrap();
        assert_eq!(
            [&job["state"], &job["attempts"], &job["exit_code"], &job["signal"]],
            [&json!("failed"), &json!(attempts), &json!(7), &Value::Null]
        );
        assert_has(&outcome.stderr, &["attempt 1", log]);
        outcome.error(1, "failed");
    }
    assert_has(
        node.run("job submit --wait -- no-such-program").error(1, "failed"),
        &["cannot start `no-such-program`"],
    );
    assert_has(
        node.run("job submit --wait --timeout 200ms -- sleep 600").error(1, "failed"),
        &["timed out after 200ms"],
    );
    let killed = submit(&fleet, &node, "killed", "kill -9 $$", "");
    node.run(&format!("job wait {killed}")).error(1, "failed");
    assert_eq!(show(&node, &killed)["signal"], 9);
    assert_eq!(node.run("job logs 3").text().lines().count(), 2);
    let silent = node.run(&format!("job logs {killed}"));
    assert_has(&silent.stderr, &["has written nothing"]);
    assert_eq!(silent.text(), "");
    until_eq(0, || node.workers().len());
}

#[test]
fn a_cancelled_job_is_stopped_and_mistakes_are_named() {
    let fleet = fleet();
    let node = fleet.up("node", "--concurrency 1");
    let (running, queued) = (submit(&fleet, &node, "a", IDLE, ""), submit(&fleet, &node, "b", IDLE, ""));
    let [start] = started(&fleet, "a");
    assert_has(show(&node, &queued)["reason"].to_string(), &["running as many jobs as it takes"]);
    for id in [&queued, &running, &running] {
        assert_eq!(node.json(&format!("job cancel {id}"))["state"], "cancelled");
    }
    until_eq(false, || start.process.is_running());
    node.run(&format!("job wait {running}")).error(1, "cancelled");

    let first = node.json("job submit --wait --key once -- true");
    assert_eq!(node.json("job submit --key once -- true")["id"], first["id"]);
    node.run("job submit --key once -- false").error(1, "conflict");
    node.run(&format!("job cancel {}", first["id"])).error(1, "conflict");
    node.run("job show 99").error(1, "not-found");
    assert_has(node.run("job submit true").error(2, "invalid-file"), &["after `--`"]);
    assert_has(node.run("job submit --attempts 0 -- true").error(2, "invalid"), &["from 1 to 100"]);
    fleet.write(
        "bad.toml",
        "command = ['true']\nreplicas = 2\natempts = 2\nvolumes = ['data']\nrestart = 'always'",
    );
    assert_has(
        node.run("job submit bad.toml").error(2, "invalid-file"),
        &["line 2: a job runs once", "did you mean `attempts`", "line 4", "line 5"],
    );

    node.json("job queue --capacity 1");
    fleet.write("two.toml", "[[job]]\ncommand = ['true']\n[[job]]\ncommand = ['true']");
    assert_has(node.run("job submit two.toml").error(1, "queue-full"), &["at most 1 unfinished"]);
    assert_eq!((starts(&fleet, "b"), node.json("job ls").as_array().unwrap().len()), (vec![], 3));
    fleet.run("up --concurrency 65 --listen 127.0.0.1:0 --json").error(2, "invalid");
}

#[test]
fn the_answer_to_a_job_file_is_a_list_if_the_file_is_one_however_short() {
    let fleet = fleet();
    let (controller, [_host]) = fleet.cluster([""]);
    for (file, text, id) in [
        ("top.toml", "command = ['true']", "/id"),
        ("table.toml", "[job]\ncommand = ['true']", "/id"),
        ("top.json", r#"{"command": ["true"]}"#, "/id"),
        ("list.toml", "[[job]]\ncommand = ['true']", "/0/id"),
        ("list.json", r#"[{"command": ["true"]}]"#, "/0/id"),
        ("keyed.json", r#"{"job": [{"command": ["true"]}]}"#, "/0/id"),
    ] {
        fleet.write(file, text);
        for flag in ["", " --wait"] {
            let answer = controller.json(&format!("job submit {file}{flag}"));
            assert!(answer.pointer(id).is_some(), "{file}{flag}: {answer}");
        }
    }
}

#[test]
fn a_process_runs_on_through_restarts_of_its_host_and_its_controller_and_its_result_is_kept() {
    let fleet = fleet();
    let (mut controller, [mut host]) = fleet.cluster([""]);
    let script = r#"note; until [ -e "$OUT/go" ]; do sleep 0.05; done; echo done; cat "$MOORLINE_INPUT" >"$MOORLINE_OUTPUT""#;
    let id = submit(&fleet, &controller, "long", script, "input = 'kept'\nlease = '5m'");
    let [start] = started(&fleet, "long");
    host.kill();
    host.restart();
    controller.kill();
    host.kill();
    fleet.write("go", "");
    until_eq(false, || start.process.is_running());
    until_eq(0, || host.processes().len());
    host.restart();
    controller.restart();
    assert_eq!(controller.json(&format!("job output {id}"))["output"], "kept");
    assert_eq!((&show(&controller, &id)["attempts"], starts(&fleet, "long").len()), (&json!(1), 1));

    host.kill();
    host.restart();
    until("its log", || controller.run(&format!("job logs {id}")).stdout.contains("done").then_some(()));
    until_eq(0, || {
        ["claims", "instances"].iter().flat_map(|dir| fs::read_dir(host.dir.join(dir)).unwrap()).count()
    });
}

#[test]
fn a_frozen_host_loses_its_claim_and_takes_new_work_when_it_wakes() {
    let fleet = fleet();
    let (controller, mut hosts) = fleet.cluster(["", ""]);
    let script =
        r#"note; until [ -e "$OUT/go" ]; do sleep 0.05; done; printf %s $MOORLINE_FENCE >"$MOORLINE_OUTPUT""#;
    let id = submit(&fleet, &controller, "build", script, "lease = '3s'");
    let [first] = started(&fleet, "build");
    let frozen = host_of(&mut hosts, &first);
    frozen.freeze();
    let [_, second] = started(&fleet, "build");
    fleet.write("go", "");
    let result = controller.json(&format!("job output {id}"));
    assert_eq!(result["output"], second.fence.to_string());
    frozen.thaw();
    assert_eq!(
        controller.json(&format!("job submit --wait --require name=={} -- true", frozen.name))["node"],
        frozen.id
    );
    assert_eq!(
        (controller.json(&format!("job output {id}")), &show(&controller, &id)["attempts"]),
        (result, &json!(2))
    );
}

#[test]
fn large_inputs_and_outputs_stay_out_of_the_ledger_and_outlive_a_controller() {
    let fleet = fleet();
    let mut all = fleet.controllers(3);
    let host = fleet.joined("behind", &all[0], "--label role=worker");
    let input = noise(9_000_001);
    fleet.write("input", &input);
    let script = r#"until [ -e "$OUT/go" ]; do sleep 0.05; done; cat "$MOORLINE_INPUT" "$MOORLINE_INPUT" >"$MOORLINE_OUTPUT""#;
    let id = submit(
        &fleet,
        &all[1],
        "double",
        script,
        "input_file = 'input'\nlease = '5m'\nplacement.require = ['role == worker']",
    );
    let whole = |member: &Member| {
        let names =
            fs::read_dir(member.dir.join("blobs")).into_iter().flatten().map(|entry| entry.unwrap().path());
        names.filter(|path| path.extension().is_none()).count()
    };
    assert!(all.iter().map(whole).sum::<usize>() >= 2);
    fleet.write("go", "");
    let phases = all[2].json(&format!("job wait {id}"))["phases"].clone();
    assert_eq!(column(&phases, "name"), ["download", "execute", "upload", "submit"]);

    let dead = leader(&all);
    all[dead].power_off();
    drop(host);
    until_eq(Some(0), || all[(dead + 1) % 3].run(&format!("job output {id} --out output")).status);
    assert!(fs::read(fleet.path("output")).unwrap() == input.repeat(2));
    assert!(
        ["log.redb", "store.redb"]
            .iter()
            .all(|file| fs::metadata(all[dead].dir.join(file)).unwrap().len() < 9_000_000)
    );
}

#[test]
fn an_output_is_never_a_link_and_a_secret_goes_with_its_claim() {
    let fleet = fleet();
    let node = fleet.up("node", "");
    let id = submit(&fleet, &node, "link", r#"ln -s ../../key "$MOORLINE_OUTPUT""#, "attempts = 1");
    assert_has(node.run(&format!("job output {id}")).error(1, "failed"), &["its output cannot be used"]);

    node.feed("secret set token", "hush").json();
    let script = r#"echo "$FILE" >"$OUT/path"; echo "$PLAIN $(cat "$FILE")" >"$MOORLINE_OUTPUT""#;
    let id =
        submit(&fleet, &node, "deploy", script, "secrets = { PLAIN = 'token', FILE = { file = 'token' } }");
    assert_eq!(node.json(&format!("job output {id}"))["output"], "hush hush\n");
    assert_eq!(column(&show(&node, &id)["phases"], "name"), ["secret", "execute", "submit"]);
    until_eq(false, || fs::exists(&fleet.lines("path")[0]).unwrap());
}

#[tokio::test]
async fn a_job_file_gives_its_jobs_in_order_whether_they_are_lent_or_taken() {
    let fleet = fleet();
    let one = moorline::read_jobs(fleet.write("one.toml", "type = 'absent'")).unwrap();
    let list = "[[job]]\ntype = 'first'\n[[job]]\ntype = 'second'";
    let two = moorline::read_jobs(fleet.write("two.toml", list)).unwrap();
    assert_eq!(
        [(one.jobs().len(), one.is_list()), (two.jobs().len(), two.is_list())],
        [(1, false), (2, true)]
    );

    let node = Node::controller(fleet.path("state")).start().await.unwrap();
    let mut names = Vec::new();
    for job in node.plane().submit_all(two.jobs().to_vec().into_iter().chain(two)).await.unwrap() {
        names.push(job.info().await.unwrap().name);
    }
    assert_eq!(names, ["first", "second", "first", "second"]);
}

#[tokio::test]
async fn a_handler_is_typed_and_says_which_of_its_errors_pass() {
    const ACT: JobType<String, Vec<u32>> = JobType::new("act");
    let (fleet, limited) = (fleet(), Arc::new(AtomicU32::new(0)));
    let handler = move |ctx: Context, what: String| {
        let limited = limited.clone();
        async move {
            match (&what[..what.len().min(7)], ctx.attempt()) {
                ("final", _) => Err("it is wrong".into()),
                ("passing", 1) => Err(JobError::passing("not yet")),
                ("limited", _) if limited.fetch_add(1, Ordering::Relaxed) < 5 => {
                    Err(JobError::rate_limited(seconds(0.01)))
                }
                ("panic", _) => panic!("oh"),
                _ => {
                    (0..30).for_each(|step| drop(ctx.span(&format!("step {step}"))));
                    Ok(vec![ctx.attempt(); what.len()])
                }
            }
        }
    };
    let node = Node::controller(fleet.path("state")).handler(ACT, handler).start().await.unwrap();
    let (plane, large) = (node.plane(), "x".repeat(100_000));
    let inputs = ["final", "panic", "passing", "limited", &large];
    let jobs = plane.submit_all(inputs.map(|what| ACT.job(&what.into()))).await.unwrap();
    assert_has(jobs[0].result().await.unwrap_err().to_string(), &["it is wrong"]);
    assert_has(jobs[1].result().await.unwrap_err().to_string(), &["panicked: oh"]);
    assert_eq!((jobs[2].result().await, jobs[3].result().await), (Ok(vec![2; 7]), Ok(vec![1; 7])));
    assert!(plane.job(jobs[4].id()).typed(ACT).result().await.unwrap() == vec![1; 100_000]);
    let all = plane.jobs().await.unwrap();
    assert_eq!(Vec::from_iter(all.iter().map(|job| job.attempts)), [1, 1, 2, 1, 1]);
    let own = Vec::from_iter(all[2].phases.iter().filter_map(|phase| phase.name.strip_prefix("execute/")));
    assert_eq!((own.len(), own[0], own[16]), (17, "step-0", "other"));

    let mistyped =
        plane.submit(Job::of_type("act").input("7").attempts(3)).await.unwrap().wait().await.unwrap();
    assert_eq!((mistyped.state, mistyped.attempts), (JobState::Failed, 0));
    assert_has(mistyped.reason.unwrap(), &["no host can start it", "of another type"]);
    assert_eq!(
        plane.submit_all((0..10_001).map(|_| Job::of_type("act"))).await.unwrap_err().code(),
        ErrorCode::Limit
    );
    let types = (0..=100).fold(Node::host(fleet.path("many")), |host, number| {
        host.handler(JobType::<(), ()>::new(format!("t{number}").leak()), |_, ()| async { Ok(()) })
    });
    assert_eq!(types.start().await.unwrap_err().code(), ErrorCode::Limit);
}

#[tokio::test]
async fn a_host_never_runs_more_than_its_concurrency_and_a_job_on_any_runtime_can_call_a_workload() {
    use tokio::io::{AsyncReadExt, AsyncWriteExt};
    let (fleet, counts) = (fleet(), Arc::new([AtomicU32::new(0), AtomicU32::new(0)]));
    let seen = counts.clone();
    let caller = move |ctx: Context| {
        let counts = counts.clone();
        async move {
            counts[1].fetch_max(counts[0].fetch_add(1, Ordering::SeqCst) + 1, Ordering::SeqCst);
            let mut output = ctx.input().await?;
            ctx.connect("greeter").await?.read_to_end(&mut output).await?;
            tokio::time::sleep(seconds(0.02)).await;
            ctx.set_output(output);
            counts[0].fetch_sub(1, Ordering::SeqCst);
            Ok::<_, moorline::BoxError>(())
        }
    };
    let greeter = |ctx: Context| async move {
        let mut incoming = ctx.listen("main")?;
        while let Some(mut stream) = incoming.accept().await {
            stream.write_all(b" hello").await.and(stream.shutdown().await)?;
        }
        Ok::<_, moorline::BoxError>(())
    };
    let node = Node::controller(fleet.path("state"))
        .concurrency(3)
        .task("caller", caller)
        .task("greeter", greeter)
        .start()
        .await
        .unwrap();
    let plane = node.plane();
    plane.apply(Workload::task("greeter").port("main", None)).await.unwrap().ready().await.unwrap();
    let job =
        |number: u32| Job::from(Workload::task("caller")).connects_to("greeter").input(number.to_string());
    let mut outputs = BTreeSet::new();
    for job in plane.submit_all((0..40).map(job)).await.unwrap() {
        outputs.insert(String::from_utf8(job.result().await.unwrap()).unwrap());
    }
    assert_eq!(
        (outputs, seen[1].load(Ordering::SeqCst)),
        ((0..40).map(|number| format!("{number} hello")).collect(), 3)
    );

    plane.queue().keep(5).await.unwrap();
    eventually("the pruning", async || {
        (plane.jobs().state(JobState::Succeeded).await.unwrap().len() == 5).then_some(())
    })
    .await;
}

#[test]
fn the_example_pool_finishes_every_build_although_a_runner_is_killed() {
    let fleet = fleet();
    let printed =
        Outcome::of(Command::new(env!("CARGO_BIN_EXE_ci-pool-under-test")).env("TMPDIR", fleet.path("")))
            .text();
    assert_has(printed, &["killed ash", "1000 builds succeeded", "birch", "cedar"]);
}

#[test]
fn an_output_that_was_lost_is_named_and_the_same_bytes_are_stored_afresh() {
    let fleet = fleet();
    let mut node = fleet.up("node", "");
    let count = |node: &Member| submit(&fleet, node, "count", r#"seq 20000 >"$MOORLINE_OUTPUT""#, "");
    let first = count(&node);
    let output = node.json(&format!("job output {first}"))["output"].clone();
    node.kill();
    fs::remove_dir_all(node.dir.join("blobs")).unwrap();
    node.restart();
    assert_has(node.run(&format!("job output {first}")).error(1, "not-found"), &["damaged or lost"]);
    fleet.write("saved", "");
    assert_has(
        node.run("backup saved --recovery-key key").error(1, "damaged"),
        &["saved.incomplete lacks 1"],
    );
    assert_eq!((fleet.lines("saved").len(), fleet.path("saved.incomplete").exists()), (0, true));
    assert_eq!(node.json(&format!("job output {}", count(&node)))["output"], output);

    let mut command = Command::new(fleet.program());
    command
        .args(["job", "output", "1", "--dir"])
        .arg(&node.dir)
        .stdout(fs::File::create("/dev/full").unwrap());
    assert_eq!(command.output().unwrap().status.code(), Some(1));
}

#[test]
fn a_log_says_what_it_has_lost_and_a_batch_is_followed_although_it_is_pruned() {
    let fleet = fleet();
    let node = fleet.up("node", "--concurrency 2");
    let id = submit(&fleet, &node, "loud", "seq 1500000", "");
    node.json(&format!("job wait {id}"));
    let mut command = Command::new(fleet.program());
    let log = Outcome::of(command.args(["job", "logs", "1", "--dir"]).arg(&node.dir));
    assert_has(log.stderr, &["bytes of the log are missing"]);

    node.json("job queue --keep 1");
    let quick = "[[job]]\ncommand = ['true']\ndelay = '2s'\n".repeat(4);
    fleet.write("batch.toml", format!("[[job]]\ncommand = ['sleep', '4']\n{quick}"));
    assert_eq!(column(&node.json("job submit --wait batch.toml"), "state"), ["succeeded"; 5]);
}

#[tokio::test]
async fn a_keyed_job_is_repeated_by_an_equal_map_in_any_order() {
    type Counts = std::collections::HashMap<String, u32>;
    const COUNT: JobType<Counts, ()> = JobType::new("count");
    let fleet = fleet();
    let node = Node::controller(fleet.path("node")).listen("127.0.0.1:0").start().await.unwrap();
    let job =
        |last| COUNT.job(&Counts::from_iter((0..40).chain([last]).map(|n| (n.to_string(), n)))).key("once");
    let first = node.plane().submit(job(40)).await.unwrap();
    assert_eq!(node.plane().submit(job(40)).await.unwrap().id(), first.id());
    assert_eq!(node.plane().submit(job(41)).await.unwrap_err().code(), ErrorCode::Conflict);
}

#[test]
fn a_host_that_lacks_the_program_costs_no_job_an_attempt() {
    let fleet = fleet();
    let controller = fleet.up("controller", "--no-host");
    let broken = fleet.host("broken", &controller, "");
    let mut sound = fleet.member("sound");
    std::os::unix::fs::symlink("/bin/sleep", fleet.path("nap")).unwrap();
    let args = format!("host --listen 127.0.0.1:0 --controller {}", controller.id);
    sound.start_with(&args, |command| _ = command.env("PATH", fleet.path("")));
    controller.trust([&broken, &sound]);

    fleet.write("jobs.json", json!(vec![json!({"command": ["nap", "0.1"], "attempts": 1}); 20]).to_string());
    assert_eq!(column(&controller.json("job submit --wait jobs.json"), "attempts"), ["1"; 20]);
    assert_has(controller.sees(&broken)["problem"].to_string(), &["that other hosts finish", "nap"]);
    assert_has(
        controller.run("job submit --wait -- no-such-program").stdout,
        &["no host can start it", "no-such-program"],
    );
}

#[test]
fn a_job_does_not_get_the_cache_of_the_workload_whose_name_it_has() {
    let fleet = fleet();
    let node = fleet.up("solo", "");
    deploy(&fleet, &node, "db", r#"touch "$MOORLINE_CACHE/private"; note; exec sleep 600"#, "");
    started::<1>(&fleet, "db");
    let id = submit(&fleet, &node, "db", r#"test ! -e "$MOORLINE_CACHE/private""#, "");
    node.json(&format!("job wait {id}"));
}
