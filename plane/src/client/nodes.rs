use std::fmt::Display;
use std::time::Duration;

use moorline_kernel::api::{LocalInfo, NodeInfo, Request, Status};
use moorline_kernel::base::{Error, ErrorCode};
use moorline_kernel::ledger::Hold;
use tokio::time::Instant;

use super::{Pauses, Plane, ask};
use crate::Timing;

/// How long the leader is given to place what a drain has just stopped.
const PLACING: Duration = Duration::from_secs(2);

/// Where these take a `node`, it is a name, an id, or four or more characters that only one id has.
impl Plane {
    /// What the node behind this handle knows of itself. It works on a host too, and without a quorum.
    pub async fn this_node(&self) -> Result<LocalInfo, Error> {
        ask!(self, Request::ThisNode, ThisNode).map(|info| *info)
    }

    /// Every known node, by name.
    pub async fn nodes(&self) -> Result<Vec<NodeInfo>, Error> {
        ask!(self, Request::Nodes, Nodes)
    }

    /// One node, with what blocks its drain.
    pub async fn node(&self, node: impl Display) -> Result<NodeInfo, Error> {
        let node = node.to_string();
        ask!(self, Request::Node { node }, Nodes)?
            .pop()
            .ok_or_else(|| ErrorCode::NotFound.with("there is no such node"))
    }

    /// Moves the node's work away, and gives it no more. Each replacement is ready before its original
    /// stops, unless it is exclusive. What has not moved after `deadline` is stopped. Jobs are left to finish.
    pub async fn drain(&self, node: impl Display, deadline: Duration) -> Result<(), Error> {
        self.order(Request::SetHold { node: node.to_string(), hold: Some(Hold::Draining { deadline }) }).await
    }

    /// Drains the node, and [moves](Self::move_volumes) each of its volumes to a host that suits the volume's workload.
    pub async fn drain_with_volumes(&self, node: impl Display, deadline: Duration) -> Result<(), Error> {
        self.order(Request::Evacuate { node: node.to_string(), deadline }).await
    }

    /// Waits until every instance on a draining node has exited and is ready elsewhere, every job there has ended, and the
    /// volumes that are to go along have gone. Fails with `conflict` if the drain is called off, and with `failed` if it
    /// has left anything [stranded](NodeInfo::stranded).
    pub async fn drained(&self, node: impl Display) -> Result<NodeInfo, Error> {
        let node = node.to_string();
        let mut pauses = Pauses::new();
        let mut busy_at = Instant::now();
        loop {
            match self.node(&node).await? {
                info if info.status != Status::Draining => {
                    return Err(ErrorCode::Conflict.with(format!("{} is not draining", info.name)));
                }
                info if info.instances + info.jobs > 0 || !info.blockers.is_empty() => {
                    busy_at = Instant::now()
                }
                info if info.stranded.is_empty() => return Ok(info),
                info if busy_at.elapsed() >= PLACING => {
                    return Err(ErrorCode::Failed.with(format!(
                        "{} is drained, but {}",
                        info.name,
                        info.stranded.join("; ")
                    )));
                }
                _ => {}
            }
            pauses.next().await;
        }
    }

    /// Gives the node no new work, and leaves it its instances. Its jobs go back to the queue, at no cost.
    pub async fn disable(&self, node: impl Display) -> Result<(), Error> {
        self.order(Request::SetHold { node: node.to_string(), hold: Some(Hold::Disabled) }).await
    }

    /// Undoes `drain` or `disable`. Nothing is moved back.
    pub async fn enable(&self, node: impl Display) -> Result<(), Error> {
        self.order(Request::SetHold { node: node.to_string(), hold: None }).await
    }

    /// The cluster's patience with silent hosts.
    pub async fn timing(&self) -> Result<Timing, Error> {
        ask!(self, Request::Timing, Timing).map(Timing)
    }

    /// Sets the cluster's patience with silent hosts.
    pub async fn set_timing(&self, timing: Timing) -> Result<(), Error> {
        self.order(Request::SetTiming(timing.0)).await
    }
}
