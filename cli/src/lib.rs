//! The `moorline` command. It uses the library's public API alone.
//!
//! This is a library only so that the workspace's tests can build the command too. It is no stable interface.

#[cfg(not(unix))]
compile_error!(
    "the command takes a Unix system, for its processes and the admin socket; the library does not"
);

mod actors;
mod admission;
mod apply;
mod args;
mod backup;
mod cluster;
mod controllers;
mod cutovers;
mod demo;
mod doctor;
mod exec;
mod help;
mod http;
mod images;
mod instances;
mod jobs;
mod journal;
mod label;
mod logging;
mod metrics;
mod nodes;
mod operators;
mod output;
mod packages;
mod peers;
mod placement;
mod process;
mod progress;
#[cfg(test)]
mod reference;
mod schedules;
mod secrets;
mod serve;
mod services;
mod sim;
mod snapshots;
mod status_line;
mod trouble;
mod ui;
mod volumes;
mod wait;
mod workloads;

use std::io::Write;
use std::process::ExitCode;

use clap::{CommandFactory, FromArgMatches};
use moorline::{Error, ErrorCode, Keeper, Result};

use crate::args::{Args, ControllersVerb, Verb};
use crate::output::Output;
use crate::progress::Progress;

#[doc(hidden)]
pub fn main() -> ExitCode {
    let keeper = Keeper::enter();
    // Adding the groups and examples takes longer than most commands do, and only help and errors show them.
    let matches = Args::command().try_get_matches().or_else(|_| help::command().try_get_matches());
    let args = match matches.and_then(|matches| Args::from_arg_matches(&matches)) {
        Ok(args) => args,
        Err(error)
            if error.use_stderr()
                && std::env::args_os().take_while(|arg| arg != "--").any(|arg| arg == "--json") =>
        {
            let message = error.render().to_string();
            return Output { json: true }
                .fail(&Error::new(ErrorCode::Invalid, message.trim_start_matches("error: ").trim_end()));
        }
        Err(error) => error.exit(),
    };
    let out = Output { json: args.json };
    let runtime = tokio::runtime::Builder::new_current_thread().enable_all().build();
    let result = runtime.map_err(output::io_error).and_then(|runtime| {
        let result = runtime.block_on(run(args, keeper, out));
        // A name that is still being resolved must not hold up the exit.
        runtime.shutdown_timeout(std::time::Duration::from_secs(1));
        result
    });
    let status = result.unwrap_or_else(|error| out.fail(&error));
    let _ = logging::Stderr.flush();
    status
}

async fn run(args: Args, keeper: Keeper, out: Output) -> Result<ExitCode> {
    let dir = || args.cluster.dir();
    let attach = async || args.cluster.route()?.connect().await;
    let plane = async || {
        let plane = attach().await?.watching_pulls(progress::show_pull);
        if args.stale {
            output::mark_stale();
        }
        Ok(if args.stale { plane.stale() } else { plane })
    };
    match args.verb {
        Verb::Demo { file } => demo::run(file, out).await,
        Verb::Id { reset } => serve::id(&dir()?, reset, out),
        Verb::Up(up) => serve::up(&dir()?, up, keeper, out).await,
        Verb::Host(host) => serve::host(&dir()?, host, keeper, out).await,
        Verb::ClusterSecret => serve::cluster_secret(out),
        Verb::Down { hand_over: true, timeout } => {
            Progress::during("handing over", attach().await?.hand_over_node(timeout))
                .await
                .map(|()| out.done("the node has handed over, and stopped"))
        }
        Verb::Down { hand_over: false, .. } => {
            attach().await?.stop_node().await.map(|()| out.done("the node and its instances have stopped"))
        }
        Verb::Peers(verb) => peers::run(verb, plane, out).await,
        Verb::Admission(verb) => admission::run(verb, &plane().await?, out).await,
        Verb::Service(verb) => services::run(verb, &plane().await?, out).await,
        Verb::Secret(verb) => secrets::run(verb, &plane().await?, out).await,
        Verb::Volume(verb) => volumes::run(verb, &plane().await?, out).await,
        Verb::Cutover(verb) => cutovers::run(verb, &plane().await?, out).await,
        Verb::Job(verb) => return jobs::run(verb, plane, out).await,
        Verb::Schedule(verb) => schedules::run(verb, plane, out).await,
        Verb::Actor(verb) => actors::actor(verb, &plane().await?, out).await,
        Verb::State(verb) => actors::state(verb, &plane().await?, out).await,
        Verb::Pack(pack) => packages::pack(pack, dir, out),
        Verb::Package(verb) => packages::run(verb, plane, out).await,
        Verb::Image(verb) => images::run(verb, &plane().await?, out).await,
        Verb::Nodes => nodes::list(&plane().await?, out).await,
        Verb::Node(verb) => nodes::run(verb, &plane().await?, out).await,
        Verb::Controllers(ControllersVerb::Recover { epoch, force }) => {
            backup::recover(dir()?, epoch, force, out)
        }
        Verb::Controllers(verb) => controllers::run(verb, &plane().await?, out).await,
        Verb::Backup(backup) => {
            Progress::during("working on the backup", backup::run(backup, dir, plane, out)).await
        }
        Verb::Restore { file, recovery_key, epoch } => {
            let _progress = Progress::of("restoring");
            backup::restore(dir()?, &file, &recovery_key, epoch, out)
        }
        Verb::Timing(timing) => nodes::timing(timing, &plane().await?, out).await,
        Verb::Workload(verb) => workloads::run(verb, &plane().await?, out).await,
        Verb::File(verb) => apply::run(verb, plane, out).await,
        Verb::Instance(verb) => instances::run(verb, &plane().await?, out).await,
        Verb::Exec(exec) => return exec::run(exec, &plane().await?, out).await,
        Verb::Login { token } => operators::login(token, &args.cluster, out).await,
        Verb::Clusters(verb) => operators::clusters(verb, &args.cluster, out),
        Verb::Operators(verb) => operators::operators(verb, &plane().await?, out).await,
        Verb::Placement(verb) => placement::run(verb, &plane().await?, out).await,
        Verb::Audit(audit) => journal::audit(audit, &plane().await?, out).await,
        Verb::Ui { listen } => ui::run(listen, attach().await?, out).await,
        Verb::Metrics { listen } => metrics::run(listen, attach().await?, out).await,
        Verb::Doctor { listen } => return Ok(doctor::run(args.cluster.route()?, listen, out).await),
        Verb::Completions { shell } => {
            help::completions(shell, out);
            Ok(())
        }
        Verb::Sim(verb) => return sim::run(verb, out),
        Verb::Events => journal::events(&plane().await?, out).await,
    }?;
    Ok(ExitCode::SUCCESS)
}
