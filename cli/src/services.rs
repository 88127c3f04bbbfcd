//! `resolve`, `forward` and `ingress`.

use std::net::SocketAddr;

use clap::Subcommand;
use moorline::{Endpoint, IngressInfo, Plane, Result};
use serde_json::json;

use tracing::level_filters::LevelFilter;

use crate::http;
use crate::logging;
use crate::output::{Output, io_error, note, or_dash, table};
use crate::process::{interruption, raise_descriptor_limit};

#[derive(Debug, Subcommand)]
pub enum ServiceVerb {
    /// List a workload's ready instances, with their ports
    Resolve {
        workload: String,
        /// Print them again after each change
        #[arg(long, short)]
        watch: bool,
    },
    /// Listen on a local port, and carry each connection to a ready instance
    Forward {
        /// The workload, and the name of its port if it has several
        #[arg(value_name = "WORKLOAD[:PORT]")]
        target: String,
        /// Where to listen, such as 127.0.0.1:8080. A bare port is on loopback, and 0 is any
        #[arg(value_name = "ADDR", value_parser = http::address)]
        listen: SocketAddr,
    },
    /// Show or designate the one workload that may reach every exposed port
    Ingress {
        #[command(subcommand)]
        verb: Option<IngressVerb>,
    },
}

#[derive(Debug, Subcommand)]
pub enum IngressVerb {
    /// Show the designation
    Show,
    /// Designate a workload, and give it a new credential
    Set {
        workload: String,
        /// Refuse unless the workload is at this revision [default: the present one]
        #[arg(long, value_name = "N")]
        if_revision: Option<u32>,
        #[command(flatten)]
        seen: Seen,
    },
    /// Designate none
    Clear(Seen),
}

#[derive(Debug, clap::Args)]
pub struct Seen {
    /// Refuse unless this is the designation [default: the present one]
    #[arg(long, value_name = "N")]
    if_designation: Option<u64>,
}

pub async fn run(verb: ServiceVerb, plane: &Plane, out: Output) -> Result<()> {
    match verb {
        ServiceVerb::Resolve { workload, watch } => {
            let mut changes = plane.watch(workload.split(':').next().unwrap_or_default()).await?;
            while let Some(all) = changes.next().await {
                out.show(&all, || describe(&all));
                if !watch {
                    break;
                }
            }
            Ok(())
        }
        ServiceVerb::Forward { target, listen } => forward(&target, listen, plane, out).await,
        ServiceVerb::Ingress { verb } => {
            let info = ingress(verb.unwrap_or(IngressVerb::Show), plane).await?;
            out.show(&info, || {
                format!("ingress      {}\ndesignation  {}", or_dash(info.workload.as_ref()), info.designation)
            });
            Ok(())
        }
    }
}

fn describe(all: &[Endpoint]) -> String {
    if all.is_empty() {
        return "no instance is ready".into();
    }
    let row = |one: &Endpoint| {
        let ports: Vec<_> = one.ports.iter().map(|(name, port)| format!("{name}={port}")).collect();
        [
            one.replica.to_string(),
            one.fence.to_string(),
            ports.join(","),
            or_dash(one.addrs.first()),
            one.node.to_string(),
        ]
    };
    table(["REPLICA", "FENCE", "PORTS", "NODE ADDRESS", "NODE"], all.iter().map(row))
}

async fn forward(target: &str, listen: SocketAddr, plane: &Plane, out: Output) -> Result<()> {
    logging::never_wait().map_err(io_error)?;
    logging::log_to_stderr(LevelFilter::WARN);
    raise_descriptor_limit();
    plane.check_target(target).await?;
    let (listener, listen) = http::bind(listen).await?;
    let mut interrupted = interruption()?;
    if !listen.ip().is_loopback() {
        note(format_args!("warning: whoever can reach {listen} can reach `{target}`, unauthenticated"));
    }
    out.show(&json!({"target": target, "listen": listen}), || format!("forwarding {listen} to `{target}`"));
    tokio::select! {
        ended = plane.forward(target, listener) => ended,
        () = interrupted() => Ok(()),
    }
}

async fn ingress(verb: IngressVerb, plane: &Plane) -> Result<IngressInfo> {
    let now = plane.ingress().await?;
    match verb {
        IngressVerb::Show => Ok(now),
        IngressVerb::Clear(seen) => plane.clear_ingress(seen.if_designation.unwrap_or(now.designation)).await,
        IngressVerb::Set { workload, if_revision, seen } => {
            let revision = if_revision.unwrap_or(plane.workload(&workload).await?.revision);
            plane.set_ingress(&workload, revision, seen.if_designation.unwrap_or(now.designation)).await
        }
    }
}
