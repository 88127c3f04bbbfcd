//! Actors and state, in real processes and on real disks.

use std::os::unix::fs::PermissionsExt;
use std::process::Command;
use std::time::Duration;

use moorline::{
    Actor, ActorContext, ActorType, BoxError, ErrorCode, Node, NodeBuilder, RecoveryKey, Restore, Workload,
};
use moorline_tests::{Outcome, until};
use serde_json::json;

use crate::support::*;

#[path = "../../../plane/examples/fenced_postgres.rs"]
#[expect(dead_code, reason = "its `main` is not called")]
mod fenced_postgres;

/// Appends to its text, and answers with that.
pub const NOTE: ActorType<String, String> = ActorType::new("note");

struct Note(String);

impl Actor for Note {
    type Request = String;
    type Reply = String;

    async fn call(&mut self, ctx: &ActorContext, more: String) -> Result<String, BoxError> {
        self.0 += &more;
        ctx.remind_after("review", Duration::from_secs(300 * 86_400))?;
        ctx.state().put("text", &self.0).await?;
        Ok(self.0.clone())
    }
}

pub fn with_notes(node: NodeBuilder) -> NodeBuilder {
    node.actor(NOTE, async |ctx| Ok(Note(ctx.state().get("text").await?.unwrap_or_default())))
}

#[test]
fn every_acknowledged_increment_of_the_tenants_counts_once_through_a_kill_and_a_roll() {
    let printed = Outcome::within(
        Duration::from_secs(600),
        Command::new(env!("CARGO_BIN_EXE_tenants-under-test")).arg("2000"),
    )
    .text();
    assert_has(printed, &["killed one", "rolled one", "of 2000 tenants, each counted once"]);
}

#[tokio::test(flavor = "multi_thread")]
async fn the_command_applies_actors_calls_one_and_deletes_their_state() {
    let fleet = fleet();
    let node = with_notes(Node::controller(fleet.path("default"))).admin_socket().start().await.unwrap();
    fleet.write("notes.toml", "name = \"note\"\nlease = \"10s\"\nshards = 3\nactors = \"note\"\n");
    fleet.run("apply notes.toml --wait").text();
    let applied = node.plane().definition("note").await.unwrap();
    assert_eq!(
        json!(applied),
        json!(Workload::actors(NOTE).shards(3).lease(std::time::Duration::from_secs(10)))
    );

    let call = |rest: &str| fleet.run(&format!("actor call note ann {rest}"));
    assert_eq!(
        [r#""a" --id 1"#, r#""a" --id 1"#, r#""b""#].map(|rest| call(rest).text().trim().to_owned()),
        [r#""a""#, r#""a""#, r#""ab""#]
    );
    assert_has(call("text --json").error(2, "invalid"), &["double quotes"]);
    assert_has(call("7 --json").error(1, "incompatible"), &["the call did not run"]);
    assert_has(fleet.run("state ls --json").text(), &[r#""workload":"note","shards":3,"keys":1"#]);
    fleet.run("state rm note --json").error(1, "conflict");
    fleet.run("stop note --wait").text();
    fleet.run("state rm note").text();
    assert_eq!(fleet.run("state ls --json").text().trim(), "[]");
    node.stop_all().await.unwrap();
}

#[tokio::test]
async fn state_is_never_plain_on_a_disk_and_comes_back_from_a_backup() {
    let fleet = fleet();
    let node = with_notes(Node::controller(fleet.path("old"))).start().await.unwrap();
    let plane = node.plane();
    plane.apply(Workload::actors(NOTE).shards(2)).await.unwrap();
    plane.actor(NOTE, "ann").with_id("1").call(&"hush-hush".into()).await.unwrap();
    let key = RecoveryKey::create(fleet.path("recovery.key")).unwrap();
    plane.backup(fleet.path("backup"), key.public()).await.unwrap();
    node.stop_all().await.unwrap();
    assert_eq!(
        Outcome::of(Command::new("grep").args(["-r", "-l", "hush-hush"]).arg(fleet.path(""))).status,
        Some(1)
    );

    Restore::new(fleet.path("new")).using_backup(fleet.path("backup"), &key).unwrap();
    let node = with_notes(Node::controller(fleet.path("new"))).start().await.unwrap();
    let note = node.plane().actor(NOTE, "ann").timeout(Duration::from_secs(90));
    assert_eq!(note.call(&"!".into()).await.unwrap(), "hush-hush!");
    node.stop_all().await.unwrap();
    assert_eq!(note.call(&"?".into()).await.unwrap_err().code(), ErrorCode::NotRunning);
}

#[tokio::test(flavor = "multi_thread")]
#[ignore = "needs Debian's PostgreSQL, and root to change user"]
async fn postgresql_refuses_the_former_owner_of_a_key() {
    let fleet = fleet();
    std::fs::set_permissions(fleet.path(""), std::fs::Permissions::from_mode(0o777)).unwrap();
    let controller = fleet.up("controller", "--run-as nobody");
    let server = r#"bin=$(ls -d /usr/lib/postgresql/*/bin | tail -n 1)
        "$bin/initdb" --auth trust --username test --no-sync "$OUT/pg" && exec "$bin/postgres" -D "$OUT/pg" -k "$OUT" -c listen_addresses="#;
    deploy(&fleet, &controller, "db", server, "");
    let connection = format!("host={} user=test dbname=postgres", fleet.path("").display());
    until("PostgreSQL", || {
        (Outcome::of(Command::new("pg_isready").args(["-d", &connection])).status == Some(0)).then_some(())
    });
    fenced_postgres::run(&connection).await.unwrap();
}
