//! Actors whose state is too large for the ledger keep it in PostgreSQL, under their fence.
//!
//! ```sh
//! cargo run --example fenced_postgres -- "host=/run/postgresql dbname=scratch"
//! ```
//!
//! An activation first writes its fence into the key's row, and each later write is on the condition that it is still
//! there. So a write of a former owner that was held up on its way changes nothing. Fences are compared within one cluster,
//! and this example founds a new one each time, so it makes a new table too.

use std::sync::Arc;

use moorline::{Actor, ActorContext, ActorType, BoxError, Node, Workload};
use tokio_postgres::{Client, NoTls};

/// Appends a line, and answers with the document's length and its owner's fence.
const DOCUMENT: ActorType<String, (usize, i64)> = ActorType::new("document");

struct Document {
    database: Arc<Client>,
    fence: i64,
    text: String,
}

impl Document {
    async fn activate(ctx: ActorContext, database: Arc<Client>) -> Result<Self, BoxError> {
        let fence = i64::try_from(ctx.fence().get())?;
        let claim = "insert into documents values ($1, $2, '') on conflict (key)
            do update set fence = $2 where documents.fence <= $2 returning text";
        let row =
            database.query_opt(claim, &[&ctx.key(), &fence]).await?.ok_or("the key has a newer owner")?;
        Ok(Self { text: row.get(0), database, fence })
    }
}

async fn append(database: &Client, key: &[u8], fence: i64, line: &str) -> Result<(), BoxError> {
    match database
        .execute(
            "update documents set text = text || $3 where key = $1 and fence = $2",
            &[&key, &fence, &line],
        )
        .await?
    {
        0 => Err("the key has a newer owner".into()),
        _ => Ok(()),
    }
}

impl Actor for Document {
    type Request = String;
    type Reply = (usize, i64);

    /// An error ends the activation, so the next one reads what the database really has.
    async fn call(&mut self, ctx: &ActorContext, line: String) -> Result<(usize, i64), BoxError> {
        append(&self.database, ctx.key(), self.fence, &line).await?;
        self.text += &line;
        Ok((self.text.len(), self.fence))
    }
}

pub async fn run(connection: &str) -> Result<(), BoxError> {
    let (database, connection) = tokio_postgres::connect(connection, NoTls).await?;
    tokio::spawn(connection);
    let database = Arc::new(database);
    database.batch_execute("create temporary table documents (key bytea primary key, fence bigint not null, text text not null)").await?;

    let dir = tempfile::tempdir()?;
    let shared = database.clone();
    let node = Node::controller(&dir)
        .actor(DOCUMENT, move |ctx| Document::activate(ctx, shared.clone()))
        .start()
        .await?;
    let plane = node.plane();
    let documents = Workload::actors(DOCUMENT).shards(4);
    plane.apply(documents.clone()).await?.ready().await?;
    let (_, old_fence) = plane.actor(DOCUMENT, "notes").call(&"x".repeat(1 << 20)).await?;

    // A rollout gives every shard a new owner.
    plane.apply(documents.env("RELEASE", "2")).await?.ready().await?;
    let (length, fence) = plane.actor(DOCUMENT, "notes").call(&"!".into()).await?;
    println!("the owner under fence {fence} has the {length} bytes that it and fence {old_fence} wrote");
    assert_eq!(length, (1 << 20) + 1);

    let late = append(&database, b"notes", old_fence, "too late").await;
    println!("a late write under fence {old_fence}: {}", late.expect_err("the former owner is refused"));
    Ok(node.stop_all().await?)
}

#[tokio::main]
async fn main() -> Result<(), BoxError> {
    run(&std::env::args().nth(1).ok_or("usage: fenced_postgres CONNECTION_STRING")?).await
}
