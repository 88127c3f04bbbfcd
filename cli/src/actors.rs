//! `actor` and `state`.

use std::time::Duration;

use clap::Subcommand;
use moorline::{Error, ErrorCode, Plane, Result, StateInfo, parse_duration};
use serde_json::Value;

use crate::output::{Output, or_dash, size, table};
use crate::progress::Progress;

#[derive(Debug, Subcommand)]
pub enum ActorVerb {
    /// Call the actor that has a key, and print its reply as JSON
    Call {
        /// The workload, which by default is named after the type of actor
        workload: String,
        /// Which of its actors
        key: String,
        /// As JSON
        #[arg(default_value = "null", allow_negative_numbers = true)]
        request: String,
        /// With the same id, the call takes effect once
        #[arg(long)]
        id: Option<String>,
        /// How long to wait
        #[arg(long, default_value = "30s", value_parser = parse_duration)]
        timeout: Duration,
    },
}

#[derive(Debug, Subcommand)]
pub enum StateVerb {
    /// List how much state each workload keeps
    Ls,
    /// Delete all the state of a workload that is stopped or unloaded
    #[command(alias = "remove")]
    Rm {
        /// Whose state
        workload: String,
    },
}

pub async fn actor(verb: ActorVerb, plane: &Plane, out: Output) -> Result<()> {
    let ActorVerb::Call { workload, key, request, id, timeout } = verb;
    let malformed = |error| {
        Error::new(
            ErrorCode::Invalid,
            format!("the request is not JSON, in which text needs double quotes: {error}"),
        )
    };
    let request: Value = serde_json::from_str(&request).map_err(malformed)?;
    let mut actor = plane.actor_in::<Value, Value>(&workload, key).timeout(timeout);
    if let Some(id) = id {
        actor = actor.with_id(id);
    }
    let reply = Progress::during("calling", actor.call(&request)).await?;
    out.show_unmarked(&reply, || reply.to_string());
    Ok(())
}

pub async fn state(verb: StateVerb, plane: &Plane, out: Output) -> Result<()> {
    match verb {
        StateVerb::Ls => {
            let all = plane.states().await?;
            let row = |one: &StateInfo| {
                [one.workload.clone(), or_dash(one.shards), one.keys.to_string(), size(one.bytes)]
            };
            out.show(&all, || table(["WORKLOAD", "SHARDS", "KEYS", "SIZE"], all.iter().map(row)));
        }
        StateVerb::Rm { workload } => {
            Progress::during("deleting", plane.remove_state(&workload)).await?;
            out.done(format_args!("{workload}: its state is deleted"));
        }
    }
    Ok(())
}
