//! The next version of the example `replicas`, in which a page is a list of words.

use moorline::{BoxError, Context, JobError, JobType, Node, Schedule};

const NIGHTLY: JobType<(), usize> = JobType::new("nightly");
const OLD_COUNT: JobType<String, usize> = JobType::new("count");
const COUNT: JobType<Vec<String>, usize> = JobType::new("count").version(2);

async fn nightly(ctx: Context, (): ()) -> Result<usize, JobError> {
    let mut words = 0;
    for child in ctx.plane().submit_all((1..=10).map(|page| COUNT.job(&vec!["word".into(); page]))).await? {
        words += child.result().await?;
    }
    println!("job {:?} found {words} words", ctx.job());
    Ok(words)
}

async fn count(ctx: Context, words: Vec<String>) -> Result<usize, JobError> {
    println!("job {:?} counts a page", ctx.job());
    Ok(words.len())
}

#[tokio::main]
async fn main() -> Result<(), BoxError> {
    let [_, dir, listen] = &Vec::from_iter(std::env::args())[..] else {
        return Err("usage: DIR ADDRESS".into());
    };
    let node = Node::member(dir)
        .members(std::env::var("MEMBERS")?.split(','))
        .cluster_secret(std::env::var("SECRET")?)
        .listen(listen)
        .app_version("1.10")
        .handler(NIGHTLY, nightly)
        .handler(COUNT, count)
        .handler(OLD_COUNT, |ctx, text| count(ctx, text.split_whitespace().map(Into::into).collect()))
        .admin_socket()
        .start()
        .await?;
    let job = NIGHTLY.job(&()).may_submit("count");
    node.plane().schedule(Schedule::cron("nightly", "0 4 * * *", job).timezone("Europe/Paris")).await?;

    tokio::signal::ctrl_c().await?;
    Ok(node.hand_over().await?)
}
