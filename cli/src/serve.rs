//! `id`, `cluster-secret`, `up` and `host`.

use std::io::Write;
use std::net::SocketAddr;
use std::path::Path;

use moorline::{Error, ErrorCode, Keeper, Node, NodeBuilder, Plane, Protection, Result, Workload};
use serde_json::json;
use tracing::level_filters::LevelFilter;

use crate::apply::read_all;
use crate::args::{Host, NodeFlags, Up};
use crate::output::{Output, io_error, note};
use crate::process::{interruption, raise_descriptor_limit};
use crate::{http, logging, metrics};

pub fn id(dir: &Path, reset: bool, out: Output) -> Result<()> {
    let id = if reset { Node::reset_identity(dir) } else { Node::identity(dir) }?;
    out.show(&json!({"id": id, "key": id.to_hex()}), || id.to_string());
    Ok(())
}

pub fn cluster_secret(out: Output) -> Result<()> {
    let secret = Node::new_cluster_secret()?;
    out.show(&json!({"secret": secret}), || secret.clone());
    Ok(())
}

pub async fn up(dir: &Path, up: Up, keeper: Keeper, out: Output) -> Result<()> {
    refuse_contradictions(&up.node, up.no_host)?;
    let workloads = read_all(&up.files)?;
    let metrics = up.node.metrics;
    let mut builder = configure(Node::controller(dir), up.node, keeper);
    if up.no_host {
        builder = builder.no_host();
    }
    if !up.members.is_empty() {
        builder = builder.members(up.members.iter().map(|addr| addr.trim()).filter(|addr| !addr.is_empty()));
    }
    builder = up.cluster_secret_file.into_iter().fold(builder, NodeBuilder::cluster_secret_file);

    serve(builder, workloads, metrics, out).await
}

pub async fn host(dir: &Path, host: Host, keeper: Keeper, out: Output) -> Result<()> {
    refuse_contradictions(&host.node, false)?;
    let builder = host.controller.iter().fold(Node::host(dir), NodeBuilder::obey);
    let builder = match host.join_file {
        Some(file) => builder.join_file(file),
        // A unit file may well set the variable to nothing.
        None => host.join.iter().filter(|token| !token.is_empty()).fold(builder, NodeBuilder::join),
    };
    let metrics = host.node.metrics;
    serve(configure(builder, host.node, keeper), Vec::new(), metrics, out).await
}

/// Refuses `--lift X` beside `--X`.
///
/// A capacity and a reserve are remembered key by key, so to lift one and give it again drops the keys left out.
fn refuse_contradictions(flags: &NodeFlags, no_host: bool) -> Result<()> {
    let given = [
        (Protection::RunAs, flags.run_as.is_some()),
        (Protection::Isolation, flags.isolation.is_some()),
        (Protection::MinIsolation, flags.min_isolation.is_some()),
        (Protection::PackagesOnly, flags.packages_only),
        (Protection::NoExec, flags.no_exec),
        (Protection::TrustSigner, !flags.trust_signer.is_empty()),
        (Protection::NoHost, no_host),
        (Protection::Listen, !flags.listen.is_empty()),
        (Protection::Concurrency, flags.concurrency.is_some()),
        (Protection::PackageCache, flags.package_cache.is_some()),
    ];
    for (setting, is_given) in given {
        if is_given && flags.lift.contains(&setting) {
            let message = format!("`--lift {setting}` contradicts `--{setting}`; give only one of them");
            return Err(Error::new(ErrorCode::Invalid, message));
        }
    }
    Ok(())
}

fn configure(mut builder: NodeBuilder, flags: NodeFlags, keeper: Keeper) -> NodeBuilder {
    builder = builder.processes(keeper).admin_socket().listen_by_default();
    builder = flags.name.iter().fold(builder, |builder, name| builder.name(name));
    builder = flags.listen.iter().fold(builder, |builder, addr| builder.listen(addr));
    builder = flags.label.into_iter().fold(builder, |builder, (key, value)| builder.label(key, value));
    builder = flags.capacity.iter().fold(builder, |builder, capacity| builder.capacity(capacity));
    builder = flags.reserve.iter().fold(builder, |builder, reserve| builder.reserve(reserve));
    builder = flags.gpu.iter().fold(builder, |builder, gpu| builder.gpu(gpu));
    builder = flags.advertise.iter().fold(builder, |builder, addr| builder.advertise(addr));
    builder = flags.app_version.iter().fold(builder, |builder, version| builder.app_version(version));
    builder = flags.bootstrap.iter().fold(builder, |builder, addr| builder.bootstrap(addr));
    builder = flags.peers.into_iter().fold(builder, NodeBuilder::watch_peers);
    builder = flags.adopt_under.into_iter().fold(builder, NodeBuilder::adopt_under);
    builder = flags.run_as.into_iter().fold(builder, NodeBuilder::run_as);
    builder = flags.isolation.into_iter().fold(builder, NodeBuilder::isolation);
    builder = flags.min_isolation.into_iter().fold(builder, NodeBuilder::min_isolation);
    builder = flags.restart_grace.into_iter().fold(builder, NodeBuilder::restart_grace);
    builder = flags.config.into_iter().fold(builder, NodeBuilder::config_file);
    builder = flags.concurrency.into_iter().fold(builder, NodeBuilder::concurrency);
    builder = flags.trust_signer.into_iter().fold(builder, NodeBuilder::trust_signer);
    builder = flags.package_cache.into_iter().fold(builder, NodeBuilder::package_cache);
    builder = flags.lift.into_iter().fold(builder, NodeBuilder::lift);
    builder = if flags.packages_only { builder.packages_only() } else { builder };
    builder = if flags.no_exec { builder.no_exec() } else { builder };
    builder = flags.ship_logs.iter().fold(builder, |builder, sink| builder.ship_logs(sink));
    if flags.mdns { builder.mdns() } else { builder }
}

async fn serve(
    builder: NodeBuilder,
    workloads: Vec<Workload>,
    metrics: Option<SocketAddr>,
    out: Output,
) -> Result<()> {
    logging::never_wait().map_err(io_error)?;
    logging::log_to_stderr(LevelFilter::INFO);
    raise_descriptor_limit();
    let mut interrupted = interruption()?;
    let (listener, metrics) =
        if let Some(addr) = metrics { Some(http::bind(addr).await?) } else { None }.unzip();
    let node = builder.start().await?;
    if let Some((listener, addr)) = listener.zip(metrics) {
        tracing::info!("serving http://{addr}/metrics");
        tokio::spawn(metrics::serve(listener, node.plane()));
    }
    tokio::select! {
    applied = apply(node.plane().acting_as("moorline up"), workloads) => applied?,
    () = interrupted() => return node.shutdown().await,
    }
    let ready = match (out.json, node.listen_addrs()) {
        (true, listen) => json!({"id": node.id(), "listen": listen, "metrics": metrics}).to_string(),
        (false, []) => format!("{} is ready, and only dials out", node.id()),
        (false, listen) => format!("{} is ready on {}", node.id(), listen.join(" ")),
    };
    // A node outlives whoever was reading its output, and does not wait for them.
    let announce = move || {
        let _ = logging::Stderr.flush();
        let _ = writeln!(std::io::stdout(), "{ready}");
    };
    if std::thread::Builder::new().spawn(announce.clone()).is_err() {
        announce();
    }
    tokio::select! {
        stopped = node.stopped() => return stopped,
        () = interrupted() => note("shutting down; processes carry on, and `moorline down` is what stops them too"),
    }
    tokio::select! {
        stopped = node.shutdown() => stopped,
        () = interrupted() => Ok(()),
    }
}

/// The other controllers may not have started yet.
async fn apply(plane: Plane, workloads: Vec<Workload>) -> Result<()> {
    while !workloads.is_empty()
        && let Err(error) = plane.apply_all(workloads.clone()).await
    {
        if error.code() != ErrorCode::NoQuorum {
            return Err(error);
        }
        note(format_args!("waiting to apply the workloads: {error}"));
        tokio::time::sleep(std::time::Duration::from_secs(2)).await;
    }
    Ok(())
}
