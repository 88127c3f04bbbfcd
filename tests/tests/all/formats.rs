//! What each release stored opens, whole, in this one.
//!
//! Each archive in `tests/fixtures` holds two controllers' directories, a host's, a backup, a package, a token, and what
//! the commands said of them. From 0.2.0 on it also has a login, and a member of another cluster with actors.
//! An archive is never changed. To add one for a release that stores something new, use it in `make`, and run this test with `MOORLINE_FIXTURE=NAME`. The keys in them protect nothing.

use std::collections::BTreeSet;
use std::fs;
use std::os::unix::fs::PermissionsExt;
use std::path::Path;
use std::process::Command;

use moorline::ports::{Store, inbox};
use moorline::{Node, NodeBuilder, Workload};
use moorline_kernel::format::TableId;
use moorline_tests::{Fleet, Member, Outcome, column, until, until_eq};
use serde_json::{Value, json};

use crate::actors::{NOTE, with_notes};
use crate::support::*;

/// The directories remember addresses, so these are fixed, and no other test's.
const STARTS: [(&str, &str); 3] = [
    ("c0", "up --no-host --listen 127.77.0.1:17420"),
    ("c1", "host --listen 127.77.0.2:17420"),
    ("h0", "host --listen 127.77.0.3:17420 --gpu model=m3,memory=24GiB"),
];
/// What a restore leaves as it was, and what else there is.
pub const LASTING: &str = "secret ls; secret show db/password; invite ls; join-policy; federation ls; ingress; timing; package revoked";
const OTHERS: &str = "nodes; node show old; peers ls; controllers ls; workloads; ps --all; job ls; job queue; volume ls; \
                      volume ls --removed; volume snapshots; cutover show spring; package ls; audit verify";
const SINCE_RELEASE_2: &str = "schedule ls; operators ls; show held; history held";
/// Words for people, and what is heard and not stored.
const PASSING: [&str; 9] =
    ["reason", "reasons", "problem", "blockers", "ending", "health", "reachable", "vitals", "stale"];
/// What a controller's directory says once this release has opened it, so that an older one refuses it.
const MARKER: &str = "moorline 3 controller";
const FILES: &str =
    "c0 c1 h0 backup recovery.key app.moor join-secret bundle.json said.json ann member cluster-secret";

fn start(fleet: &Fleet, number: usize, flags: &str) -> Member {
    fleet.member(STARTS[number].0).started(&format!("{} {flags}", STARTS[number].1))
}

/// Uses every feature that stores something, by commands alone, so that any release can run it. It needs a node
/// named `c1`, and a pinned host named `h0` with a GPU. It leaves the jobs 1 to 5, and the workloads `db` and `proxy`.
pub fn use_every_feature(fleet: &Fleet, c0: &Member) {
    let run = |commands: &str| {
        for command in commands.split("; ") {
            c0.json(command);
        }
    };
    let old = fleet.joined("old", c0, "");
    let other = fleet.up("other", "");
    fleet.write("bundle.json", other.json("federation export --name other").to_string());
    run("federation import bundle.json; invite --name spare --expires 10y; invite revoke spare");
    fleet.write("join-secret", c0.json("join-secret new")["token"].as_str().unwrap());
    run(
        "join-policy both; invite rotate --grace 10y; timing --lease 20s --move-after 1h; node label h0 zone=a; job queue --keep-for 365d",
    );
    c0.feed("secret set db/password --workload db", "first").json();
    c0.feed("secret set db/password", "hush").json();

    fs::create_dir(fleet.path("app")).unwrap();
    let script =
        "#!/bin/sh\n[ -e $1/row ] || echo kept >$1/row\necho $2 $(cat $1/row) $PASSWORD\nexec sleep 600\n";
    fs::set_permissions(fleet.write("app/run", script), fs::Permissions::from_mode(0o755)).unwrap();
    fleet.run("pack app --env PASSWORD").text();
    run(
        "volume create data old --wait; volume move data --to h0 --wait; node retire old --wait; secret rotate",
    );
    drop(old);
    for revision in ["one", "two"] {
        let keys = "name = 'db'\npackage = 'app.moor'\nvolumes = ['data']\nsecrets.PASSWORD = 'db/password'\nports.sql = 'auto'";
        fleet.write(
            "db.toml",
            format!("{keys}\nargs = ['{{{{volume.data}}}}', '{revision}']\nresources.gpu = 0.5"),
        );
        run("apply db.toml --wait");
    }
    let rest = "exclusive = true\nconnects_to = ['db']\nplacement.require = ['zone == a']\nreadiness.command = ['true']";
    fleet.write("proxy.toml", format!("name = 'proxy'\ncommand = ['sleep', '600']\n{rest}"));
    fleet.write("count.sh", "seq 5000 >$MOORLINE_OUTPUT");
    run(
        "apply proxy.toml --wait; ingress set proxy; cutover edit spring --mutation first --if-revision 0 --volume data c1",
    );
    run("node disable c1; job submit --wait --key count --input count.sh -- sh -c .$IFS$MOORLINE_INPUT");
    c0.run("job submit --wait --attempts 2 -- false").error(1, "failed");
    run(
        "job submit --delay 300d -- true; job submit --type absent; job cancel 4; job submit --timeout 1h -- sleep 600",
    );
    run(&format!("package revoke {}; node revoke {}", "ab".repeat(32), other.id));
    until_eq("running", || c0.json("job show 5")["state"].clone());
}

fn use_what_release_2_added(fleet: &Fleet, c0: &Member) {
    let run = |commands: &str| {
        for command in commands.split("; ") {
            c0.json(command);
        }
    };
    run(
        "node enable c1; volume create spare h0 --wait; volume snapshot spare --to c1; volume rm spare; node disable c1",
    );
    fleet.operator("ann", c0, "--role deploy --prefix shop-");
    fleet.write(
        "yearly.toml",
        "name = 'yearly'\ncommand = ['true']\ncron = '0 3 1 1 *'\ntimezone = 'Europe/Paris'",
    );
    run("schedule apply yearly.toml; schedule pause yearly");
    let keys = "name = 'held'\ncommand = ['sleep', '600']\nafter = ['db']\nstop_signal = 'SIGINT'\nmay_submit = ['count']";
    fleet.write("held.toml", format!("{keys}\nfiles.motd.text = 'one'"));
    run("apply held.toml --wait");
    let gates = "update.canary = 1\nupdate.before = { command = ['sleep', '600'], timeout = '1h' }";
    fleet.write("held.toml", format!("{keys}\nfiles.motd.text = 'two'\n{gates}"));
    run("apply held.toml");
    until_eq(Some(0), || c0.run("job show 6").status);
}

fn member(fleet: &Fleet) -> NodeBuilder {
    const ADDRESS: &str = "127.77.0.4:17420";
    let secret = fs::read_to_string(fleet.path("cluster-secret")).unwrap();
    with_notes(Node::member(fleet.path("member")).members([ADDRESS]).cluster_secret(secret).listen(ADDRESS))
}

#[tokio::main]
async fn make_member(fleet: &Fleet) {
    fleet.write("cluster-secret", Node::new_cluster_secret().unwrap());
    let node = member(fleet).start().await.unwrap();
    node.plane().apply(Workload::actors(NOTE).shards(2)).await.unwrap();
    node.plane().actor(NOTE, "ann").with_id("1").call(&"kept".into()).await.unwrap();
    node.shutdown().await.unwrap();
}

#[tokio::main]
async fn open_member(fleet: &Fleet) {
    let node = member(fleet).start().await.unwrap();
    assert_eq!(node.plane().actor(NOTE, "ann").call(&"!".into()).await.unwrap(), "kept!");
    node.stop_all().await.unwrap();
}

fn make(fleet: &Fleet) {
    make_member(fleet);
    let mut c0 = start(fleet, 0, "");
    let mut c1 = start(fleet, 1, &format!("--controller {}", c0.id));
    c0.add_controller(&c1);
    let mut h0 = start(fleet, 2, &format!("--join {}", c0.invite("--tier pinned --uses 5 --expires 10y")));
    use_every_feature(fleet, &c0);
    use_what_release_2_added(fleet, &c0);
    // Enough records for a signed checkpoint.
    tokio::runtime::Runtime::new().unwrap().block_on(async {
        let plane = moorline::Plane::attach(&c0.dir).await.unwrap();
        for _ in 0..42 {
            futures::future::try_join_all((0..100).map(|_| plane.start("proxy"))).await.unwrap();
        }
    });
    until_eq(1, || c0.json("audit verify")["checkpoints"].clone());
    c0.json("backup backup --recovery-key recovery.key");
    // One controller stops in order. The other's store lags its log.
    c0.terminate();
    c1.kill();
    h0.power_off();

    let tables = |name: &str| {
        let (store, records) = Store::open(&fleet.path(name).join("store.redb"), inbox().0).unwrap();
        futures::executor::block_on(moorline::ports::Port::close(Box::new(store)));
        BTreeSet::from_iter(records.keys().map(|key| u16::from_be_bytes([key[0], key[1]])))
    };
    // The secrets' counts are first written when the table of secrets is full.
    let all: BTreeSet<_> = (0x4001..=0x402b)
        .chain(0x8001..=0x8006)
        .filter(|table| *table != TableId::SecretCounts as u16)
        .collect();
    assert_eq!(
        BTreeSet::from_iter(["c0", "h0", "member"].into_iter().flat_map(tables)),
        all,
        "every table has a row"
    );
    c0.restart();
    let said = [LASTING, OTHERS, SINCE_RELEASE_2].map(|commands| {
        commands.split("; ").map(|command| (command.to_owned(), c0.json(&format!("{command} --stale"))))
    });
    fleet.write("said.json", Value::from_iter(said.into_iter().flatten()).to_string());
    c0.terminate();
}

/// A later release may add fields.
#[track_caller]
pub fn assert_kept(then: &Value, now: &Value, path: &str) {
    match (then, now) {
        (Value::Object(fields), _) => {
            let lasting = fields.iter().filter(|(key, _)| !PASSING.contains(&key.as_str()));
            lasting.for_each(|(key, then)| assert_kept(then, &now[key], &format!("{path}.{key}")))
        }
        (Value::Array(then), Value::Array(now)) if then.len() == now.len() => {
            then.iter().zip(now).for_each(|(then, now)| assert_kept(then, now, path))
        }
        _ => assert_eq!(now, then, "{path}"),
    }
}

fn tar(fleet: &Fleet, flags: &str, archive: &Path, files: &[&str]) {
    Outcome::of(Command::new("tar").arg(flags).arg(archive).arg("-C").arg(fleet.path("")).args(files)).text();
}

fn open(archive: &Path) {
    let fleet = fleet();
    tar(&fleet, "-xzof", archive, &[]);
    let said: Value = serde_json::from_slice(&fs::read(fleet.path("said.json")).unwrap()).unwrap();
    assert_eq!(fleet.run("package verify app.moor --json").json()["id"], said["package ls"][0]["id"]);

    // Without a quorum nothing changes, however much time has passed.
    let c0 = start(&fleet, 0, "");
    assert_eq!(fleet.lines("c0/format"), [MARKER]);
    for (command, then) in said.as_object().unwrap() {
        assert_kept(then, &c0.json(&format!("{command} --stale")), command);
    }
    assert_eq!(
        c0.json("job output 1 --stale")["output"],
        (1..=5000).map(|n| format!("{n}\n")).collect::<String>()
    );

    let (c1, h0) = (start(&fleet, 1, ""), start(&fleet, 2, ""));
    until_eq(Some(0), || c1.run("federation import bundle.json").status);
    // The old revision needs the secret, the package and the volume afresh.
    c1.json("rollback db --wait --timeout 60s");
    let runs = |lines: Vec<String>| lines.iter().filter(|line| *line == "one kept hush").count();
    until_eq(2, || runs(output(&c1, "db")));
    assert!(output(&c1, "db").contains(&"two kept hush".to_owned()));
    drop(fleet.member("new").started("host --join-file join-secret --listen 127.0.0.1:0"));
    until("the newcomer", || column(&c1.json("nodes"), "name").contains(&"new".into()).then_some(()));
    if fleet.path("member").exists() {
        assert_has(fleet.run("ps --dir ann").text(), &["db"]);
        open_member(&fleet);
    }
    drop((c0, c1, h0));

    fleet.run("backup backup --verify --recovery-key recovery.key").text();
    fleet.run("restore backup --recovery-key recovery.key --dir restored").text();
    let restored = fleet.member("restored").started(STARTS[0].1);
    for command in LASTING.split("; ") {
        assert_kept(&said[command], &restored.json(command), command);
    }
    for (command, field) in
        [("nodes", "id"), ("workloads", "revision"), ("volume ls", "name"), ("package ls", "id")]
    {
        // A copy that was waiting to be deleted is kept after a restore, and listed as unknown.
        let mut listed = restored.json(command);
        listed.as_array_mut().unwrap().retain(|row| row["state"] != "unknown");
        assert_eq!(
            BTreeSet::from_iter(column(&listed, field)),
            BTreeSet::from_iter(column(&said[command], field))
        );
    }
    assert_eq!(
        [&restored.json("job show 3")["command"], &restored.json("audit verify")["first"]],
        [&json!(["true"]), &json!(1)]
    );
}

/// Recovery opens the store with no node running.
fn recover(archive: &Path) {
    let fleet = fleet();
    tar(&fleet, "-xzof", archive, &["c0", "said.json"]);
    let said: Value = serde_json::from_slice(&fs::read(fleet.path("said.json")).unwrap()).unwrap();
    fleet.run("controllers recover --dir c0").text();
    assert_eq!(fleet.lines("c0/format"), [MARKER]);
    assert_kept(&said["secret ls"], &start(&fleet, 0, "").json("secret ls"), "secret ls");
}

#[test]
fn what_every_release_stored_opens_whole() {
    let (fleet, fixtures) = (fleet(), Path::new(env!("CARGO_MANIFEST_DIR")).join("fixtures"));
    make(&fleet);
    let fresh = fleet.path("fresh.tar.gz");
    tar(&fleet, "-czf", &fresh, &Vec::from_iter(FILES.split(' ')));
    open(&fresh);
    if let Ok(name) = std::env::var("MOORLINE_FIXTURE") {
        let mut file = fs::File::create_new(fixtures.join(format!("{name}.tar.gz"))).unwrap();
        std::io::copy(&mut fs::File::open(fresh).unwrap(), &mut file).unwrap();
    }
    let archives = Vec::from_iter(fs::read_dir(fixtures).unwrap().map(|entry| entry.unwrap().path()));
    assert!(!archives.is_empty());
    for archive in archives {
        open(&archive);
        recover(&archive);
    }
}
