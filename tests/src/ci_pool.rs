//! A small pool of CI runners: a signed package goes to three hosts, which run a thousand builds while one of them
//! is killed.
//!
//! `cargo run --example ci_pool` runs it all on loopback, with each runner in a process of its own, and ends.

use std::collections::BTreeMap;
use std::os::fd::AsFd;
use std::os::unix::fs::PermissionsExt;
use std::path::Path;
use std::process::{Child, Command, Stdio};
use std::time::{Duration, Instant};

use moorline::{BoxError, Job, JobState, Keeper, Node, Pack, Package, SigningKey};

const BUILDS: usize = 1000;
const BUILD: &str =
    "#!/bin/sh\necho \"building commit $1\"\necho \"artifact of $1\" > \"$MOORLINE_OUTPUT\"\n";

fn main() -> Result<(), BoxError> {
    let keeper = Keeper::enter();
    let runtime = tokio::runtime::Builder::new_current_thread().enable_all().build()?;
    match &std::env::args().collect::<Vec<_>>()[1..] {
        [dir, name, signer] => runtime.block_on(runner(keeper, dir, name, signer)),
        _ => runtime.block_on(pool()),
    }
}

/// What each build machine runs. It takes nothing but packages from this one signer.
async fn runner(keeper: Keeper, dir: &str, name: &str, signer: &str) -> Result<(), BoxError> {
    let host = Node::host(dir).name(name).join(std::env::var("TOKEN")?).processes(keeper);
    let node = host.trust_signer(signer.parse()?).packages_only().concurrency(4).start().await?;
    // It ends with the pool, which holds the other end of this pipe.
    let mut pool =
        tokio::net::unix::pipe::Receiver::from_owned_fd(std::io::stdin().as_fd().try_clone_to_owned()?)?;
    tokio::io::copy(&mut pool, &mut tokio::io::sink()).await?;
    Ok(node.stop_all().await?)
}

async fn pool() -> Result<(), BoxError> {
    let dir = tempfile::tempdir()?;
    let key = SigningKey::create(dir.path().join("release.key"))?;
    let package = pack(dir.path(), &key)?;
    let node =
        Node::controller(dir.path().join("controller")).no_host().listen("127.0.0.1:0").start().await?;
    let plane = node.plane();

    let mut runners: Vec<Child> = Vec::new();
    for name in ["ash", "birch", "cedar"] {
        let mut command = Command::new(std::env::current_exe()?);
        command.arg(dir.path().join(name)).args([name, &key.public().to_string()]).stdin(Stdio::piped());
        runners.push(command.env("TOKEN", plane.invite().await?.token.as_str()).spawn()?);
    }
    while plane.nodes().await?.iter().filter(|node| node.concurrency > 0).count() < runners.len() {
        tokio::time::sleep(Duration::from_millis(10)).await;
    }

    let began = Instant::now();
    let build =
        |commit: usize| Job::package(&package).args([commit.to_string()]).lease(Duration::from_secs(3));
    let builds = plane.submit_all((0..BUILDS).map(build)).await?;
    builds[BUILDS / 3].wait().await?;
    runners[0].kill()?;
    println!("killed ash, with {} builds still queued", plane.queue().await?.queued);

    for (commit, build) in builds.iter().enumerate() {
        if build.result().await? != format!("artifact of {commit}\n").as_bytes() {
            return Err(format!("build {commit} has another's result").into());
        }
    }
    let done = plane.jobs().state(JobState::Succeeded).await?;
    let mut shares = BTreeMap::new();
    done.iter().for_each(|job| *shares.entry(job.node_name.clone().unwrap_or_default()).or_insert(0) += 1);
    let retried = done.iter().filter(|job| job.attempts > 1).count();
    println!(
        "{} builds succeeded in {:.1?}, {retried} on a second attempt: {shares:?}",
        done.len(),
        began.elapsed()
    );

    for mut runner in runners {
        runner.wait()?;
    }
    Ok(node.stop_all().await?)
}

fn pack(dir: &Path, key: &SigningKey) -> Result<Package, BoxError> {
    let script = dir.join("build/run.sh");
    std::fs::create_dir(dir.join("build"))?;
    std::fs::write(&script, BUILD)?;
    std::fs::set_permissions(&script, std::fs::Permissions::from_mode(0o755))?;
    Ok(Pack::new(dir.join("build")).sign(key).write(dir.join("build.moor"))?)
}
