//! The upgrade from release 1, with its real binary.
//!
//! `MOORLINE_RELEASE_1` names that binary. Without it, `tests/build-release-1.sh` builds one. By default a conversion
//! is cut short at a few of its writes, and `MOORLINE_EVERY_WRITE=1` tries them all.
//!
//! The directories remember addresses, so each test listens on loopback addresses that no other test uses.

use std::collections::{BTreeMap, BTreeSet};
use std::fs;
use std::path::PathBuf;
use std::process::Command;
use std::time::Duration;

use moorline_tests::{Fault, Fleet, Member, Outcome, Process, column, throughout, until, until_eq};
use serde_json::{Value, json};

use crate::formats::{LASTING, assert_kept, use_every_feature};
use crate::support::*;

const SAMPLES: u64 = 6;
const GPU: &str = "--gpu model=m3,memory=24GiB";
const SHORT_MOVE_AFTER: &str = "timing --move-after 2s";
const LONG_MOVE_AFTER: &str = "timing --move-after 1h";
/// Longer than the short `move_after`, together with the 3 s that a new leader allows.
const PAST_MOVE_AFTER: Duration = Duration::from_secs(7);

/// Commands whose whole answer outlasts a restart, besides [`LASTING`].
const SETTLED: &str = "node show old; package ls; cutover show spring; job show 1; job show 2; job show 3; job show 4; job output 1";
/// Lists that change as work runs, and the columns of them that do not.
const SETTLED_COLUMNS: [(&str, &[&str]); 6] = [
    ("nodes", &["id", "name", "role", "tier", "labels"]),
    ("peers ls", &["addr", "tier", "key", "invited"]),
    ("controllers ls", &["id", "state", "addr"]),
    ("workloads", &["name", "revision", "replicas"]),
    ("volume ls", &["name", "node", "state"]),
    ("job ls", &["id", "key", "command", "submitted_ms", "max_attempts"]),
];

fn release_1() -> PathBuf {
    other_release("MOORLINE_RELEASE_1", "build-release-1.sh")
}

/// A node whose key was made by the fleet's own program.
fn member(fleet: &Fleet, name: &str) -> Member {
    fleet.run(&format!("id --dir {name}")).text();
    fleet.member(name)
}

/// What a cluster said of itself, for a later release to say again.
struct Record {
    answers: BTreeMap<&'static str, Value>,
    audit: Vec<Value>,
    checkpoints: Value,
}

impl Record {
    fn of(controller: &Member) -> Self {
        let whole = LASTING.split("; ").chain(SETTLED.split("; "));
        let mut answers: BTreeMap<_, _> = whole.map(|command| (command, controller.json(command))).collect();
        for (command, columns) in SETTLED_COLUMNS {
            let mut rows = controller.json(command);
            for row in rows.as_array_mut().unwrap() {
                row.as_object_mut().unwrap().retain(|key, _| columns.contains(&key.as_str()));
            }
            answers.insert(command, rows);
        }
        let checkpoints = controller.json("audit verify")["checkpoints"].clone();
        Self { answers, audit: audit(controller), checkpoints }
    }

    #[track_caller]
    fn assert_kept_by(&self, controller: &Member) {
        for (command, then) in &self.answers {
            assert_kept(then, &controller.json(command), command);
        }
        self.assert_audit_kept_by(controller);
    }

    #[track_caller]
    fn assert_audit_kept_by(&self, controller: &Member) {
        let now = audit(controller);
        assert!(!self.audit.is_empty() && now.len() >= self.audit.len());
        for (then, now) in self.audit.iter().zip(&now) {
            assert_kept(then, now, "audit");
        }
        let verified = controller.json("audit verify");
        assert_eq!(verified["first"], 1);
        assert_eq!(verified["checkpoints"], self.checkpoints);
    }
}

fn audit(controller: &Member) -> Vec<Value> {
    serde_json::from_value(controller.json("audit")).unwrap()
}

/// A checkpoint is signed every 4,096 records, and each workload that an `apply` changes gets a record.
fn reach_an_audit_checkpoint(fleet: &Fleet, controller: &Member) {
    for round in 0..21 {
        let parked =
            |n| json!({"name": format!("parked-{n}"), "replicas": 0, "command": ["echo", round.to_string()]});
        fleet.write("parked.json", Value::from_iter((0..200).map(parked)).to_string());
        controller.json("apply parked.json");
    }
    until_eq(1, || controller.json("audit verify")["checkpoints"].clone());
}

fn await_quorum(controller: &Member) {
    until_eq(Some(0), || controller.run("timing").status);
}

fn await_health(controller: &Member, node: &Member) {
    until_eq("healthy", || controller.sees(node)["health"].clone());
}

/// The processes of the ordinary workloads, as the operating system has them, whatever Moorline believes.
fn ordinary_processes(nodes: &[Member]) -> BTreeSet<Process> {
    let is_ordinary = |process: &Process| {
        process.env().get("MOORLINE_WORKLOAD").is_some_and(|name| name == "web" || name == "db")
    };
    nodes.iter().flat_map(Member::workers).filter(is_ordinary).collect()
}

/// Three controllers, `c0` to `c2`, and two hosts, with all that release 1 said and started.
struct Cluster {
    /// Its commands are release 1's.
    fleet: Fleet,
    nodes: [Member; 5],
    ordinary: BTreeSet<Process>,
    invitation: String,
    /// The arguments of each keyed `job submit`, and the id that it gave.
    keyed_jobs: Vec<(&'static str, Value)>,
}

const C0: usize = 0;
const C1: usize = 1;
const C2: usize = 2;
const H0: usize = 3;
const H1: usize = 4;

const FINISHED_JOB: &str = "--key count --input count.sh -- sh -c .$IFS$MOORLINE_INPUT";
const QUEUED_JOB: &str = "--key queued --delay 300d --env A=1 --env B=2 --secret KEY=db/password --require zone==a --priority 3 -- true";
const RUNNING_JOB: &str = "--key running --attempts 10 --input gate.sh -- sh -c .$IFS$MOORLINE_INPUT";
const LAST_JOB: &str = "--key last --delay 300d -- true";

impl Cluster {
    fn on_release_1() -> Self {
        let fleet = Fleet::new(release_1());
        let listen = |node: usize| format!("--listen 127.78.0.{}:0", node + 1);
        let c0 = member(&fleet, "c0");
        let host = |name, node| {
            member(&fleet, name).started(&format!("host {} --controller {}", listen(node), c0.id))
        };
        let c1 = host("c1", C1);
        let c2 = host("c2", C2);
        let h1 = host("h1", H1);
        fleet.write("peers", format!("{} paired {}\n", h1.addr(), h1.id));
        let c0 = c0.started(&format!("up --no-host {} --peers peers", listen(C0)));
        c0.add_controller(&c1);
        c0.add_controller(&c2);
        let invitation = c0.invite("--tier pinned --uses 5 --expires 10y");
        let h0 = member(&fleet, "h0").started(&format!("host {} {GPU} --join {invitation}", listen(H0)));
        await_health(&c0, &h0);
        await_health(&c0, &h1);

        c0.json(LONG_MOVE_AFTER);
        deploy(&fleet, &c0, "web", IDLE, "replicas = 4");
        let hosts_of_web = BTreeSet::from_iter(started::<4>(&fleet, "web").map(|start| start.node));
        assert_eq!(hosts_of_web.len(), 4, "every node that runs work has a replica");
        use_every_feature(&fleet, &c0);
        reach_an_audit_checkpoint(&fleet, &c0);
        deploy(&fleet, &c0, "sole", SOLE, "exclusive = true");
        // The watched file says `paired`, so this lasts only until that is applied again.
        c0.json("node tier h1 pinned");

        let nodes = [c0, c1, c2, h0, h1];
        let ordinary = until("four of web and one of db", || {
            Some(ordinary_processes(&nodes)).filter(|found| found.len() == 5)
        });
        let mut cluster = Self { fleet, nodes, ordinary, invitation, keyed_jobs: Vec::new() };
        assert_eq!(cluster.submit(C0, FINISHED_JOB), 1);
        cluster.submit(C0, QUEUED_JOB);
        let gate = cluster.fleet.path("gate");
        cluster.fleet.write(
            "gate.sh",
            format!("until [ -e {} ]; do sleep 0.2; done; echo through >$MOORLINE_OUTPUT", gate.display()),
        );
        let running = cluster.submit(C0, RUNNING_JOB);
        until_eq("running", || cluster.nodes[C0].json(&format!("job show {running}"))["state"].clone());
        cluster
    }

    fn submit(&mut self, controller: usize, args: &'static str) -> Value {
        let id = self.nodes[controller].json(&format!("job submit {args}"))["id"].clone();
        self.keyed_jobs.push((args, id.clone()));
        id
    }

    #[track_caller]
    fn assert_ordinary_work_is_untouched(&self) {
        assert_eq!(ordinary_processes(&self.nodes), self.ordinary);
        assert_eq!(starts(&self.fleet, "web").len(), 4);
    }

    fn start_upgraded(&mut self, node: usize) {
        self.assert_ordinary_work_is_untouched();
        self.nodes[node].switch_to(fleet().program());
        self.nodes[node].restart();
        self.assert_ordinary_work_is_untouched();
    }

    /// One stops in order. The others are killed just after some writes, which are then only in their logs.
    fn upgrade_controllers(&mut self) {
        self.nodes[C0].terminate();
        until_eq(Some(0), || self.nodes[C1].run(LONG_MOVE_AFTER).status);
        self.submit(C1, LAST_JOB);
        self.nodes[C1].json(SHORT_MOVE_AFTER);
        self.nodes[C1].kill();
        self.nodes[C2].kill();

        // Those two start first, so that the writes can come from nowhere but a converted log.
        for node in [C1, C2, C0] {
            self.start_upgraded(node);
        }
        await_quorum(&self.nodes[C0]);
        assert_eq!(self.nodes[C0].json("timing")["move_after"], "2s");
    }

    fn upgrade_host(&mut self, host: usize, stop: fn(&mut Member)) {
        // While it is down it is silent like any other host, and a busy machine may take seconds to start it.
        self.nodes[C0].json(LONG_MOVE_AFTER);
        stop(&mut self.nodes[host]);
        self.start_upgraded(host);
        await_health(&self.nodes[C0], &self.nodes[host]);
        until_eq(Value::Null, || self.nodes[C0].sees(&self.nodes[host])["problem"].clone());
    }

    fn assert_old_hosts_keep_their_work(&self, hosts: &[usize]) {
        self.nodes[C0].json(SHORT_MOVE_AFTER);
        throughout(PAST_MOVE_AFTER, || self.assert_ordinary_work_is_untouched());
        for host in hosts {
            assert_shown_as_incompatible(&self.nodes[C0], &self.nodes[*host]);
        }
    }

    fn assert_jobs_carry_on(&self) {
        let c0 = &self.nodes[C0];
        for (args, id) in &self.keyed_jobs {
            assert_eq!(c0.json(&format!("job submit {args}"))["id"], *id, "{args}");
        }
        self.fleet.write("gate", "");
        let running = &c0.json(&format!("job submit {RUNNING_JOB}"))["id"];
        assert_eq!(c0.json(&format!("job output {running}"))["output"], "through\n");
    }

    fn assert_old_tokens_join(&self) {
        let upgraded = self.fleet.with_program(fleet().program());
        for (name, token) in [
            ("invited", format!("--join {}", self.invitation)),
            ("knows-secret", "--join-file join-secret".into()),
        ] {
            let newcomer = upgraded.member(name).started(&format!("host --listen 127.0.0.1:0 {token}"));
            await_health(&self.nodes[C0], &newcomer);
        }
    }

    /// Only a host that has adopted a process can stop it.
    fn assert_work_can_be_stopped(&self) {
        let c0 = &self.nodes[C0];
        // Exclusive work may have outlived its lease, and been started again.
        until_eq(1, || alive(&self.fleet, "sole").len());
        self.assert_ordinary_work_is_untouched();
        assert!(output(c0, "db").contains(&"two kept hush".to_owned()));
        for workload in ["web", "sole", "proxy", "db"] {
            c0.json(&format!("stop {workload} --wait --timeout 60s"));
        }
        // It may have ended already, on a host that the leader could not hear.
        c0.run("job cancel 5");
        until_eq([], || Vec::from_iter(self.nodes.iter().flat_map(Member::workers)));
        assert_eq!(self.fleet.lines("overlaps"), [""; 0]);
    }
}

fn assert_shown_as_incompatible(controller: &Member, host: &Member) {
    let problem = until("the host to be shown as incompatible", || {
        Some(controller.sees(host)["problem"].clone()).filter(|problem| problem["code"] == "incompatible")
    });
    assert_has(problem["message"].as_str().unwrap(), &["upgrade"]);
}

fn assert_backup_restores(fleet: &Fleet, record: &Record) {
    let outcome = fleet.run("restore backup --recovery-key recovery.key --dir restored");
    assert_has(&outcome.stderr, &["it lacks the package of the workload", "it lacks the result of job"]);
    outcome.text();
    let restored = fleet.member("restored").started("up --no-host --listen 127.78.0.1:0");
    for command in LASTING.split("; ").chain(["workloads", "package ls", "job show 1", "job show 3"]) {
        assert_kept(&record.answers[command], &restored.json(command), command);
    }
    record.assert_audit_kept_by(&restored);
}

#[test]
#[ignore = "builds release 1 from git"]
fn a_live_cluster_is_upgraded_and_loses_nothing() {
    let mut cluster = Cluster::on_release_1();
    let mut record = Record::of(&cluster.nodes[C0]);
    cluster.nodes[C0].json("backup backup --recovery-key recovery.key");
    let looks_at_peer_file = |c0: &Member| c0.log().matches("nothing new to apply").count();
    let looks_before = looks_at_peer_file(&cluster.nodes[C0]);

    cluster.upgrade_controllers();
    cluster.assert_old_hosts_keep_their_work(&[H0, H1]);
    cluster.upgrade_host(H0, Member::terminate);
    cluster.assert_old_hosts_keep_their_work(&[H1]);
    cluster.upgrade_host(H1, Member::kill);

    let c0 = &cluster.nodes[C0];
    until("a look at the peer file", || (looks_at_peer_file(c0) > looks_before).then_some(()));
    assert_eq!(c0.sees(&cluster.nodes[H1])["tier"], "pinned", "the peer file was applied again");
    let jobs = record.answers.get_mut("job ls").unwrap().as_array_mut().unwrap();
    jobs.push(json!({"key": "last"}));
    for controller in &cluster.nodes[..H0] {
        record.assert_kept_by(controller);
    }
    cluster.assert_jobs_carry_on();
    cluster.assert_work_can_be_stopped();
    cluster.assert_old_tokens_join();
    let heads = || {
        BTreeSet::from_iter(
            cluster.nodes[..H0].iter().map(|controller| controller.json("audit verify")["head"].to_string()),
        )
    };
    until_eq(1, || heads().len());

    let upgraded = cluster.fleet.with_program(fleet().program());
    drop(cluster);
    assert_backup_restores(&upgraded, &record);
}

/// The directories of a controller `c0` and a host `h0`, as `kill -9` of release 1 left them.
struct Killed {
    fleet: Fleet,
    /// The arguments that start each of them.
    args: BTreeMap<&'static str, String>,
    record: Record,
    web: Start,
}

impl Killed {
    /// The nodes listen on addresses that begin with `network`.
    fn on_release_1(network: &str) -> Self {
        let fleet = Fleet::new(release_1());
        let mut c0 = member(&fleet, "c0").started(&format!("up --no-host --listen {network}.1:0"));
        let invitation = c0.invite("--tier pinned");
        let mut h0 =
            member(&fleet, "h0").started(&format!("host --listen {network}.2:0 {GPU} --join {invitation}"));
        deploy(&fleet, &c0, "web", IDLE, "move_after = 'never'");
        let [web] = started(&fleet, "web");
        let c1 = fleet.joined("c1", &c0, "");
        await_health(&c0, &c1);
        use_every_feature(&fleet, &c0);
        c0.json("node label h0 written=last");
        let record = Record::of(&c0);
        c0.kill();
        h0.power_off();
        let args = [
            ("c0", format!("up --no-host --listen {}", c0.addr())),
            ("h0", format!("host --listen {} {GPU}", h0.addr())),
        ];
        Self { fleet, args: args.into(), record, web }
    }

    fn copy_to(&self, fleet: &Fleet, name: &str) -> Member {
        Outcome::of(Command::new("cp").arg("-a").arg(self.fleet.path(name)).arg(fleet.path(name))).text();
        let member = fleet.member(name);
        assert_eq!(
            fleet.lines(&format!("{name}/format")),
            self.fleet.lines(&format!("{name}/format")),
            "it is converted already"
        );
        member
    }

    /// Starts this release on copies, first with a power cut at one of `victim`'s writes, and checks what is left.
    /// Returns how many writes the first start got to.
    fn convert(&self, victim: &str, cut_at: u64) -> u64 {
        let fleet = fleet();
        let mut c0 = self.copy_to(&fleet, "c0").on_faulty_disk();
        let mut h0 = self.copy_to(&fleet, "h0").on_faulty_disk();
        let node = if victim == "c0" { &mut c0 } else { &mut h0 };
        node.disk().plan(Fault::PowerCut, cut_at, Duration::MAX);
        if let Err(said) = node.try_start(&self.args[victim], |_| {}) {
            assert!(node.disk().has_struck(), "{said}");
        }
        let writes = node.disk().operations();
        node.cut_power(cut_at % 2 == 1);

        // With no controller, the host can know its work only from its own store.
        fs::remove_file(self.fleet.path("web.starts")).unwrap();
        h0.start(&self.args["h0"]);
        let [web] = started(&self.fleet, "web");
        assert_eq!((web.fence, &web.node), (self.web.fence, &self.web.node));

        c0.start(&self.args["c0"]);
        await_quorum(&c0);
        await_health(&c0, &h0);
        self.record.assert_kept_by(&c0);
        assert_eq!(
            c0.json(&format!(
                "job submit --input {} --key count -- sh -c .$IFS$MOORLINE_INPUT",
                self.fleet.path("count.sh").display()
            ))["id"],
            1
        );
        // The host has kept the log of the first revision. The second runs again, with its package, volume and secret.
        let runs = |revision: &str| {
            output(&c0, "db").iter().filter(|line| **line == format!("{revision} kept hush")).count()
        };
        until("db to run again", || (runs("two") >= 2).then_some(()));
        assert_eq!(runs("one"), 1);
        assert!(
            column(&c0.json("workloads"), "isolation").iter().all(|level| level == "none" || level == "null")
        );
        assert_has(c0.run("doctor").stdout, &["these workloads have isolation `none`"]);
        assert_eq!(column(&c0.json("ps web"), "fence"), [self.web.fence.to_string()]);
        assert_eq!(alive(&self.fleet, "web"), [web]);
        writes
    }

    fn cut_each_write(&self, victim: &str) {
        let writes = self.convert(victim, u64::MAX);
        assert!(writes > 0, "the faulty disk saw no write");
        let step =
            if std::env::var_os("MOORLINE_EVERY_WRITE").is_some() { 1 } else { writes.div_ceil(SAMPLES) };
        for cut_at in (step / 2..writes).step_by(step as usize) {
            println!("a power cut at write {cut_at} of {writes}");
            self.convert(victim, cut_at);
        }
    }
}

#[test]
#[ignore = "builds release 1 from git"]
fn a_controller_whose_conversion_is_cut_short_loses_nothing() {
    Killed::on_release_1("127.78.1").cut_each_write("c0");
}

#[test]
#[ignore = "builds release 1 from git"]
fn a_host_whose_conversion_is_cut_short_loses_nothing() {
    Killed::on_release_1("127.78.2").cut_each_write("h0");
}

#[test]
#[ignore = "builds release 1 from git"]
fn release_1_refuses_a_directory_that_this_release_has_opened() {
    let old = Fleet::new(release_1());
    let controller = old.up("controller", "--no-host");
    let host = old.host("host", &controller, "");
    controller.trust([&host]);
    for (mut node, verb) in [(host, "host"), (controller, "up")] {
        node.terminate();
        node.switch_to(fleet().program());
        node.restart();
        node.terminate();

        node.switch_to(old.program());
        let said =
            node.try_start(&format!("{verb} --listen 127.0.0.1:0"), |_| {}).expect_err("release 1 started");
        assert_eq!(said["error"]["code"], "incompatible", "{said}");
        assert_has(said["error"]["message"].as_str().unwrap(), &[node.dir.to_str().unwrap(), "format"]);

        // The refusal has harmed nothing.
        node.switch_to(fleet().program());
        node.restart();
    }
}

#[test]
#[ignore = "builds release 1 from git"]
fn a_host_that_is_upgraded_first_says_that_its_controller_is_older() {
    let old = Fleet::new(release_1());
    let controller = old.up("controller", "--no-host");
    let mut host = old.host("host", &controller, "");
    controller.trust([&host]);
    host.terminate();
    host.switch_to(fleet().program());
    host.restart();
    until("the cause", || host.run("doctor").stdout.contains("upgrade that node").then_some(()));
}

#[test]
#[ignore = "builds release 1 from git, and needs root for --run-as"]
fn a_start_that_is_refused_leaves_the_directory_to_release_1() {
    let old = Fleet::new(release_1());
    std::fs::set_permissions(old.path(""), std::os::unix::fs::PermissionsExt::from_mode(0o755)).unwrap();
    let mut node = old.up("node", "--run-as nobody");
    node.terminate();
    node.switch_to(fleet().program());
    node.try_start("up --listen 127.0.0.1:0", |_| {}).expect_err("it would run work as root");
    node.switch_to(old.program());
    node.restart();
}
