//! One program, the same on three machines. They form a cluster, and each night count the words of ten pages.
//!
//! ```sh
//! export MEMBERS=127.0.0.1:7421,127.0.0.1:7422,127.0.0.1:7423 SECRET=$(moorline cluster-secret)
//! cargo run --example replicas -- /tmp/a 127.0.0.1:7421   # and so on for /tmp/b and /tmp/c
//! moorline --dir /tmp/a schedule run nightly              # rather than wait for the night
//! ```

use moorline::{BoxError, Context, JobError, JobType, Node, Schedule};

const NIGHTLY: JobType<(), usize> = JobType::new("nightly");
const COUNT: JobType<String, usize> = JobType::new("count");

async fn nightly(ctx: Context, (): ()) -> Result<usize, JobError> {
    let pages = (1..=10).map(|page| COUNT.job(&"word ".repeat(page)));
    let mut words = 0;
    for child in ctx.plane().submit_all(pages).await? {
        words += child.result().await?;
        ctx.progress(&words)?;
    }
    println!("job {:?} found {words} words", ctx.job());
    Ok(words)
}

async fn count(ctx: Context, text: String) -> Result<usize, JobError> {
    println!("job {:?} counts a page", ctx.job());
    Ok(text.split_whitespace().count())
}

#[tokio::main]
async fn main() -> Result<(), BoxError> {
    let [_, dir, listen] = &Vec::from_iter(std::env::args())[..] else {
        return Err("usage: replicas DIR ADDRESS, with MEMBERS and SECRET set".into());
    };
    let node = Node::member(dir)
        .members(std::env::var("MEMBERS")?.split(','))
        .cluster_secret(std::env::var("SECRET")?)
        .listen(listen)
        .app_version("1.9")
        .handler(NIGHTLY, nightly)
        .handler(COUNT, count)
        .admin_socket()
        .start()
        .await?;
    let job = NIGHTLY.job(&()).may_submit("count");
    node.plane().schedule(Schedule::cron("nightly", "0 3 * * *", job).timezone("Europe/Paris")).await?;

    tokio::signal::ctrl_c().await?;
    Ok(node.hand_over().await?)
}
