//! The handle through which an application, or the command line, operates a cluster.

mod admission;
mod backups;
mod blobs;
mod content;
mod controllers;
mod cutovers;
mod events;
pub(crate) mod job;
mod job_logs;
mod jobs;
mod logs;
mod metrics;
mod nodes;
mod packages;
pub(crate) mod peer;
mod peers;
mod placement;
mod retirement;
mod secrets;
mod services;
mod snapshots;
pub(crate) mod socket;
pub(crate) mod timing;
mod volumes;
pub(crate) mod workload;
mod workloads;

use std::path::Path;
use std::sync::Arc;
use std::time::Duration;

use moorline_kernel::api::{AuditCheck, AuditRecord, Departure, Reply, Request};
use moorline_kernel::base::{Error, ErrorCode, Identity};

pub use self::admission::{Invitation, Invite};
pub use self::cutovers::CutoverBatch;
pub use self::events::Events;
pub use self::job_logs::{JobLogChunk, JobLogs};
pub use self::jobs::{JobHandle, Jobs, Queue};
pub use self::logs::{LogLine, Logs};
pub use self::peers::ApplyPeers;
pub use self::placement::Rebalance;
pub use self::retirement::Retire;
pub use self::secrets::Secret;
pub use self::workloads::{ApplyAll, Deployment};
use crate::blobs::BlobStore;
use crate::files::peer_edit::Edit;
use crate::files::peer_watch::PeerWatch;
use crate::kernel_io::Caller;
use crate::mesh::Mesh;
use crate::sys::state_files;

/// A cheap, cloneable handle on a running node.
///
/// A change is durable when its call returns. Dropping a call's future cancels nothing: the change
/// may still take effect. Every call works on any controller, and takes effect once even if the leader
/// changes under it. On a node that is only a host, calls fail with `not-controller`.
///
/// ```
/// # async fn example(node: moorline::Node) -> moorline::Result<()> {
/// let plane = node.plane();
/// for host in plane.nodes().await? {
///     println!("{} is {}, with {} instances", host.name, host.health, host.instances);
/// }
/// plane.acting_as("alice").scale("web", 5).await?;
/// # Ok(()) }
/// ```
#[derive(Clone, Debug)]
pub struct Plane {
    link: Link,
    actor: Arc<str>,
    stale: bool,
}

#[derive(Clone, Debug)]
enum Link {
    Local(Caller, Option<Arc<PeerWatch>>, Mesh, Arc<Identity>, Option<Arc<BlobStore>>),
    Socket(Arc<Path>),
}

/// Makes a call, and takes the payload out of the reply that belongs to it.
macro_rules! ask {
    ($plane:expr, $request:expr, $variant:ident) => {
        match $plane.call($request).await? {
            moorline_kernel::api::Reply::$variant(value) => Ok(value),
            _ => Err(moorline_kernel::base::ErrorCode::Incompatible
                .with("the node gave an answer of another kind")),
        }
    };
}
use ask;

impl Plane {
    pub(crate) fn local(
        caller: Caller,
        watch: Option<Arc<PeerWatch>>,
        mesh: Mesh,
        identity: Identity,
        blob_store: Option<Arc<BlobStore>>,
    ) -> Self {
        Self {
            link: Link::Local(caller, watch, mesh, identity.into(), blob_store),
            actor: "application".into(),
            stale: false,
        }
    }

    /// Reaches the node that runs in a state directory, from another process, through its
    /// [admin socket](crate::NodeBuilder::admin_socket).
    pub async fn attach(dir: impl AsRef<Path>) -> Result<Self, Error> {
        socket::connect(dir.as_ref()).await?;
        Ok(Self { link: Link::Socket(dir.as_ref().into()), actor: "".into(), stale: false })
    }

    /// A handle whose changes the audit log puts down to `actor`. Over the admin socket, the log
    /// always names the caller's user id instead.
    #[must_use]
    pub fn acting_as(&self, actor: &str) -> Self {
        Self { actor: actor.into(), ..self.clone() }
    }

    /// A handle whose reads need no quorum, and so may be out of date. With no leader, they show this
    /// controller's copy of the ledger, and no host as heard from. It refuses changes.
    #[must_use]
    pub fn stale(&self) -> Self {
        Self { stale: true, ..self.clone() }
    }

    pub(crate) async fn call(&self, request: Request) -> Result<Reply, Error> {
        let stale =
            self.stale && !matches!(request, Request::MoreBackup(_) | Request::KeepBlobs | Request::ThisNode);
        let request = if stale { Request::Stale(Box::new(request)) } else { request };
        match (&self.link, request) {
            (Link::Local(_, Some(watch), ..), Request::AddPeer(entry)) => {
                watch.edit(&self.actor, Edit::Add(entry)).await
            }
            (Link::Local(_, Some(watch), ..), Request::RemovePeer(which)) => {
                watch.edit(&self.actor, Edit::Remove(which)).await
            }
            (Link::Local(caller, Some(watch), ..), request @ Request::ApplyPeers { .. }) => {
                let mut reply = caller.call(&self.actor, request).await?;
                if let Reply::Synced(report) = &mut reply {
                    let file = watch.path().display();
                    report
                        .warnings
                        .push(format!("{file} is watched, and replaces this list when it changes"));
                }
                Ok(reply)
            }
            (Link::Local(caller, ..), request) => caller.call(&self.actor, request).await,
            (Link::Socket(dir), request) => socket::call(dir, request).await,
        }
    }

    async fn order(&self, request: Request) -> Result<(), Error> {
        self.call(request).await.map(drop)
    }

    /// The audit records that come after position `after`, oldest first. Pass 0 for all that are kept.
    pub async fn audit(&self, after: u64) -> Result<Vec<AuditRecord>, Error> {
        let mut records: Vec<AuditRecord> = Vec::new();
        loop {
            let after = records.last().map_or(after, |last| last.seq);
            let page = ask!(self, Request::Audit { after, limit: 1024 }, Audit)?;
            let last_page = page.len() < 1024;
            records.extend(page);
            if last_page {
                return Ok(records);
            }
        }
    }

    /// Checks every hash and checkpoint of the audit chain. Fails with `audit-broken`, naming the
    /// first record that is edited or missing.
    pub async fn verify_audit(&self) -> Result<AuditCheck, Error> {
        ask!(self, Request::VerifyAudit, AuditChecked)
    }

    /// Stops this node and every instance on it, as [`Node::stop_all`](crate::Node::stop_all) does.
    /// It works on a host too.
    pub async fn stop_node(&self) -> Result<(), Error> {
        let result = self.order(Request::Shutdown(Departure::StopAll)).await;
        let Link::Socket(dir) = &self.link else { return result };
        // The socket may close before the answer is out. The lock is what shows that the node has gone.
        result.or_else(|error| if error.code() == ErrorCode::Unconfirmed { Ok(()) } else { Err(error) })?;
        for _ in 0..3000 {
            if !state_files::is_locked(dir) {
                return Ok(());
            }
            tokio::time::sleep(Duration::from_millis(10)).await;
        }
        Err(ErrorCode::Timeout.with(format!("{} is still in use", dir.display())))
    }
}

/// The pauses of a wait: short at first, so that quick things return quickly.
struct Pauses(Duration);

impl Pauses {
    fn new() -> Self {
        Self(Duration::from_millis(1))
    }

    async fn next(&mut self) {
        tokio::time::sleep(self.0).await;
        self.0 = (self.0 * 5 / 4).min(Duration::from_millis(100));
    }
}
