//! Secrets, from the command line and the library to real processes and tasks.

use std::fs;
use std::os::unix::fs::PermissionsExt;
use std::path::{Path, PathBuf};

use data_encoding::{BASE64_NOPAD, BASE64URL_NOPAD};
use moorline::{ErrorCode, Node, Secret, Workload};
use moorline_tests::{Member, column, until, until_eq};
use serde_json::json;

use crate::support::*;

const MARKER: &str = "marker-4f1c9e7b-correct-horse-battery";
/// Leaves a digest of each value, and never the value.
const DIGESTS: &str =
    r#"echo $(printf %s "$PASSWORD" | cksum) $(cksum <"$KEY") >>"$OUT/digests"; note; exec sleep 600"#;
const USES: &str = "secrets = { PASSWORD = 'db/password', KEY = { file = 'tls/key' } }\nmove_after = 'never'";

fn files(dir: &Path) -> Vec<PathBuf> {
    let paths = fs::read_dir(dir).unwrap().map(|entry| entry.unwrap().path());
    paths
        .flat_map(|path| if path.is_dir() { files(&path) } else { vec![path] })
        .filter(|path| path.is_file())
        .collect()
}

/// Whether the marker is there plain, in hex, as a list of numbers, or in base64 at any alignment.
fn shows_marker(bytes: &[u8]) -> bool {
    let (text, marker) = (String::from_utf8_lossy(bytes), MARKER.as_bytes());
    let numbers = format!("{:?}", &marker[..12]).replace(['[', ']'], "");
    let base64 = (0..3)
        .flat_map(|skip| [BASE64_NOPAD, BASE64URL_NOPAD].map(|code| code.encode(&marker[skip..skip + 24])));
    let forms =
        [MARKER.into(), hex::encode(marker), hex::encode_upper(marker), numbers.replace(' ', ""), numbers];
    forms.into_iter().chain(base64).any(|form| text.contains(&form))
}

fn digest(value: &[u8]) -> String {
    let file = tempfile::NamedTempFile::new().unwrap();
    fs::write(&file, value).unwrap();
    let mut command = std::process::Command::new("cksum");
    moorline_tests::Outcome::of(command.stdin(file.reopen().unwrap())).text().trim().into()
}

#[test]
fn a_marker_is_found_only_where_it_was_delivered_in_a_whole_run() {
    let fleet = fleet();
    let traced = |name: &str, args: &str| {
        let mut member = fleet.member(name);
        member.start_with(args, |command| _ = command.env("MOORLINE_LOG", "moorline=trace"));
        member
    };
    let mut first = traced("first", "up --listen 127.0.0.1:0 --no-host");
    let [second, mut pinned, paired] = ["second", "pinned", "paired"]
        .map(|name| traced(name, &format!("host --listen 127.0.0.1:0 --controller {}", first.id)));
    first.json(&format!("peers add {} paired {}", paired.addr(), paired.id));
    first.json(&format!("peers add {} pinned {}", pinned.addr(), pinned.id));
    first.add_controller(&second);
    let mut events = second.stream("events");
    let mut printed = String::new();
    let mut run = |member: &Member, args: &str, input: &str| {
        let outcome = member.feed(args, input);
        printed += &format!("{}{}", outcome.stdout, outcome.stderr);
        outcome
    };

    // One goes through a follower, and both through the leader's log.
    let key = format!("-----\n{MARKER}\n-----\n");
    assert_eq!(
        run(&second, "secret set db/password --host pinned", &format!("{MARKER}\r\n")).json()["revision"],
        1
    );
    run(&first, "secret set tls/key --workload web --if-revision 0", &key).json();
    run(&second, "secret set tls/key --if-revision 0", MARKER).error(1, "conflict");
    run(&first, &format!("secret set tls/key {MARKER}"), "").error(2, "invalid");
    run(&first, &format!("secret set tls/key={MARKER}"), "").error(2, "invalid");
    run(&first, "secret set huge", &MARKER.repeat(4000)).error(1, "limit");
    deploy(&fleet, &first, "web", DIGESTS, USES);
    let [start] = started(&fleet, "web");
    let digests = format!("{} {}", digest(MARKER.as_bytes()), digest(key.as_bytes()));
    assert_eq!((&start.node, fleet.lines("digests")), (&pinned.id, vec![digests.clone()]));

    assert_eq!(run(&first, "secret rotate", "").json(), json!({"generation": 2, "oldest_generation": 2}));
    for args in [
        "secret ls",
        "secret show db/password",
        "audit",
        "ps --all",
        "explain web",
        "nodes",
        "logs web",
        "check web.toml",
        "backup saved --recovery-key recovery",
    ] {
        run(&first, args, "").text();
    }
    while let Some(event) = events.next_within(seconds(0.2)) {
        printed += &event.to_string();
    }

    // With no quorum, the host still has its own copy.
    first.kill();
    pinned.power_off();
    pinned.restart();
    until_eq(vec![digests.clone(), digests], || fleet.lines("digests"));

    let holders = || {
        Vec::from_iter(
            files(&fleet.path(""))
                .into_iter()
                .filter(|path| shows_marker(&fs::read(path).unwrap_or_default())),
        )
    };
    let delivered = pinned.dir.join(format!("instances/{}/secret.KEY", start.fence));
    assert_eq!(fs::metadata(&delivered).unwrap().permissions().mode() & 0o777, 0o600);
    assert_eq!(holders(), [delivered]);
    assert!(printed.contains("db/password") && !shows_marker(printed.as_bytes()), "{printed}");
    let carries =
        |process: &moorline_tests::Process| process.env().values().any(|value| value.contains(MARKER));
    let carriers: Vec<_> =
        [&second, &pinned, &paired].iter().flat_map(|member| member.processes()).filter(carries).collect();
    assert_eq!(carriers, [alive(&fleet, "web")[0].process]);

    first.restart();
    until("a quorum", || (first.run("stop web --wait").status == Some(0)).then_some(()));
    until_eq(Vec::<PathBuf>::new(), holders);
}

#[test]
fn files_are_set_together_a_roll_delivers_them_and_a_restored_backup_still_opens_them() {
    let fleet = fleet();
    let mut controller = fleet.up("controller", "");
    workload(&fleet, "web", DIGESTS, USES);
    assert_has(controller.json("apply web.toml").to_string(), &["is not set"]);
    let binary = b"\0\xff\n";
    fleet.write("password", "\u{feff}pass word\r\n");
    fleet.write("key", binary);
    controller.run("secret set --file db/password=password --file tls/key=missing").error(2, "invalid-file");
    assert_eq!(controller.json("secret ls"), json!([]));
    assert_eq!(
        column(&controller.json("secret set --file db/password=password --file tls/key=key"), "revision"),
        ["1", "1"]
    );
    started::<1>(&fleet, "web");

    controller.feed("secret set db/password --raw --roll --if-revision 1", "second\n").json();
    started::<2>(&fleet, "web");
    let digests =
        [&b"pass word"[..], b"second\n"].map(|password| format!("{} {}", digest(password), digest(binary)));
    assert_eq!(fleet.lines("digests"), digests);

    controller.json("backup saved --recovery-key recovery");
    controller.power_off();
    fs::remove_dir_all(&controller.dir).unwrap();
    controller.json("restore saved --recovery-key recovery");
    controller.restart();
    until_eq(Some(digests[1].clone()), || fleet.lines("digests").get(2).cloned());

    controller.feed("secret set db/password --roll", binary).json();
    until("the reason", || {
        controller.json("ps --all").to_string().contains("holds a NUL byte").then_some(())
    });
    assert_has(controller.run("secret rm db/password").error(1, "conflict"), &["`web`", "--force"]);
    assert_eq!(controller.json("secret rm db/password --force")["present"], false);
    controller.run("secret rm db/password").error(1, "not-found");
}

#[tokio::test]
async fn a_task_has_the_secrets_that_it_names_and_no_others() {
    let (fleet, (send, mut seen)) = (fleet(), tokio::sync::mpsc::unbounded_channel());
    let task = move |ctx: moorline::Context| {
        let values = ["MINE", "OTHER", "other"].map(|variable| ctx.secret(variable).map(<[u8]>::to_vec));
        _ = send.send((values, ctx.env("MINE").is_some(), format!("{ctx:?}")));
        ctx.stopped()
    };
    let node = Node::controller(fleet.path("state")).task("reader", task).start().await.unwrap();
    let (plane, mine) = (node.plane().acting_as("tester"), Secret::new("mine", MARKER).only_for(["reader"]));
    assert!(!shows_marker(format!("{mine:?}").as_bytes()));
    plane.set_secrets([mine, Secret::new("other", "x")]).await.unwrap();
    plane.apply(Workload::task("reader").secret("MINE", "mine")).await.unwrap();

    let (values, in_env, shown) = seen.recv().await.unwrap();
    assert_eq!(
        (values, in_env, shows_marker(shown.as_bytes())),
        ([Some(MARKER.into()), None, None], false, false)
    );
    // A new value does not widen the limit.
    let info = plane.set_secret(Secret::new("mine", "next").if_revision(1)).await.unwrap();
    assert_eq!((info.workloads, &*info.receipts[1].actor), (vec!["reader".into()], "tester"));
    assert_eq!(plane.remove_secret("mine", Some(1)).await.unwrap_err().code(), ErrorCode::Conflict);
    let clash = Workload::task("reader").env("MINE", "x").secret("MINE", "mine");
    assert_eq!(plane.apply(clash).await.unwrap_err().code(), ErrorCode::Invalid);
}
