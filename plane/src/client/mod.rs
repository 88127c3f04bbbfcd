//! The handle through which an application, or the command line, operates a cluster.

mod actors;
mod admission;
mod backups;
mod blobs;
mod content;
mod controllers;
mod cutovers;
mod dialer;
mod diff;
mod events;
pub(crate) mod exec;
mod images;
pub(crate) mod job;
mod job_logs;
mod jobs;
pub(crate) mod json;
mod local;
mod login_file;
mod logins;
mod logs;
mod metrics;
mod nodes;
mod operator_link;
mod operators;
mod packages;
pub(crate) mod peer;
mod peers;
mod placement;
mod progress;
pub(crate) mod protocol;
#[cfg_attr(not(feature = "images"), path = "no_pull.rs")]
mod pull;
pub(crate) mod pull_order;
mod pulled;
mod retirement;
pub(crate) mod schedule;
mod schedules;
mod secrets;
mod services;
mod snapshots;
mod state;
pub(crate) mod timing;
mod volumes;
pub(crate) mod workload;
mod workloads;

use std::path::Path;
use std::sync::Arc;
use std::time::Duration;

use moorline_kernel::api::{AuditCheck, AuditRecord, Departure, Remote, Reply, Request};
use moorline_kernel::base::{Error, ErrorCode, NodeId};
use moorline_kernel::model::Fence;

pub use self::actors::{ActorRef, ActorType};
pub use self::admission::{Invitation, Invite};
pub use self::cutovers::CutoverBatch;
use self::dialer::Dialer;
pub use self::diff::{KeyChange, WorkloadDiff};
pub use self::events::Events;
pub use self::exec::{Exec, ExecEvent, ExecInput, ExecOutput};
pub use self::logins::{Login, Logins};
pub use self::operators::{InviteOperator, OperatorInvitation};

pub use self::job_logs::{JobLogChunk, JobLogs};
pub use self::jobs::{JobHandle, Jobs, Queue};
pub(crate) use self::local::Local;
pub use self::logs::{LogLine, Logs};
pub use self::peers::ApplyPeers;
pub use self::placement::Rebalance;
pub use self::progress::Progress;
use self::protocol::Password;
pub use self::pull_order::PullProgress;
pub use self::retirement::Retire;
pub use self::secrets::Secret;
pub use self::workloads::{ApplyAll, Deployment};
use crate::sys::state_files;

/// How long the leader is asked to wait for a node that restarts, unless its owner says otherwise.
pub(crate) const RESTART_GRACE: Duration = Duration::from_secs(30);

/// A cheap, cloneable handle on a running node.
///
/// A change is durable when its call returns. Dropping a call's future cancels nothing: the change
/// may still take effect. Every call works on any controller, and takes effect once even if the leader
/// changes under it. A [member](crate::Node::member) that is no controller passes calls on to one, and may run
/// work but not change trust or read backups.
///
/// # Errors
///
/// Any call can fail in these ways, beside those that it names itself:
///
/// | Code | When | Has anything changed? |
/// |---|---|---|
/// | `invalid`, `limit` | An argument is malformed, or too large | No |
/// | `not-found` | What it names does not exist | No |
/// | `no-quorum` | No leader answered within four seconds | No |
/// | `busy` | Too many calls are under way | No |
/// | `unconfirmed` | The leader was lost while it wrote the change | Perhaps |
/// | `not-controller` | The node is only a host, and no member | No |
/// | `forbidden` | The caller is running work, a member that is no controller or a [remote operator](Logins), and may not do that | No |
/// | `not-running` | The node has stopped | Perhaps |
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
    /// Who calls, unless that is the node's own application or its operator.
    origin: Option<Remote>,
    /// The key of the remote operator for whom this controller calls.
    operator: Option<NodeId>,
    /// Its calls wait for a member to find its cluster.
    patient: bool,
    pull_watcher: Option<Arc<pull_order::PullWatcher>>,
}

#[derive(Clone, Debug)]
enum Link {
    Local(Arc<Local>),
    Distant(Dialer),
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
    fn over(link: Link) -> Self {
        Self {
            link,
            actor: "application".into(),
            stale: false,
            origin: None,
            operator: None,
            patient: true,
            pull_watcher: None,
        }
    }

    pub(crate) fn local(local: Local) -> Self {
        Self::over(Link::Local(local.into()))
    }

    /// A handle whose calls fail while a member has no cluster.
    pub(crate) fn impatient(&self) -> Self {
        Self { patient: false, ..self.clone() }
    }

    /// A handle that may do only what the leader allows this caller.
    pub(crate) fn on_behalf_of(&self, origin: Remote) -> Self {
        Self { origin: Some(origin), ..self.impatient() }
    }

    /// The same, for a remote operator.
    pub(crate) fn for_operator(&self, key: NodeId) -> Self {
        Self { operator: Some(key), ..self.impatient() }
    }

    /// Asks the leader, if the caller is a remote operator. Any other is judged by the host that its stream goes to.
    async fn check_operator(&self, request: Request) -> Result<(), Error> {
        let is_remote = self.operator.is_some() || matches!(self.link, Link::Distant(Dialer::Operator(_)));
        if is_remote { self.order(request).await } else { Ok(()) }
    }

    /// The same, for an instance or a claim on this node.
    pub(crate) fn for_instance(&self, fence: Fence) -> Self {
        match &self.link {
            Link::Local(local) => {
                self.on_behalf_of(Remote { machine: local.identity.id(), fence: Some(fence) })
            }
            Link::Distant(_) => self.clone(),
        }
    }

    /// A handle with which this node asks for its instances, each under its fence.
    pub(crate) fn for_machine(&self, machine: NodeId) -> Self {
        self.on_behalf_of(Remote { machine, fence: None })
    }

    /// The node in this process, if the caller has that node's own authority.
    fn own_node(&self) -> Option<&Local> {
        match &self.link {
            Link::Local(local) if self.origin.is_none() && self.operator.is_none() => Some(local),
            _ => None,
        }
    }

    /// The way to the node that has the blobs, unless that is the one in this process.
    async fn dialer(&self) -> Result<Option<Dialer>, Error> {
        match &self.link {
            Link::Local(_) if self.operator.is_some() => Ok(None),
            Link::Local(local) => local.controllers(self.origin).await,
            Link::Distant(dialer) => Ok(Some(dialer.clone())),
        }
    }

    /// The handle of a process whose workload [may submit](crate::Workload::may_submit) jobs, from its variable
    /// `MOORLINE_PLANE`. It can do what [`Context::plane`](crate::Context::plane) can. Fails with `not-found` in any other process.
    pub fn from_env() -> Result<Self, Error> {
        let missing = || {
            ErrorCode::NotFound
                .with("MOORLINE_PLANE is not set as Moorline sets it; give the workload `may_submit`")
        };
        let value = std::env::var("MOORLINE_PLANE").unwrap_or_default();
        let (password, port) = value.split_once("@127.0.0.1:").ok_or_else(missing)?;
        let (port, password) =
            port.parse().ok().zip(Password::parse(password.as_bytes())).ok_or_else(missing)?;
        Ok(Self::over(Link::Distant(Dialer::Port(port, password))))
    }

    /// Reaches the node that runs in a state directory, from another process, through its
    /// [admin socket](crate::NodeBuilder::admin_socket). Fails with `not-running` if there is none.
    pub async fn attach(dir: impl AsRef<Path>) -> Result<Self, Error> {
        let dialer = Dialer::Socket(dir.as_ref().into());
        dialer.dial().await?;
        Ok(Self::over(Link::Distant(dialer)))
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
        match &self.link {
            Link::Local(local) if let Some(key) = self.operator => {
                Box::pin(local.call_for_operator(key, request)).await
            }
            Link::Local(local) => {
                if self.patient && local.is_member {
                    Box::pin(local.await_cluster(&request)).await;
                }
                local.call(&self.actor, self.origin, request).await
            }
            Link::Distant(dialer) => Box::pin(dialer.call(request)).await,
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
        self.depart(Request::Shutdown(Departure::StopAll)).await
    }

    /// Moves this node's work and its leadership away, and stops it, as [`Node::hand_over_within`](crate::Node::hand_over_within) does.
    pub async fn hand_over_node(&self, patience: Duration) -> Result<(), Error> {
        self.depart(Request::HandOver { patience, grace: RESTART_GRACE }).await
    }

    async fn depart(&self, request: Request) -> Result<(), Error> {
        let result = self.order(request).await;
        let Link::Distant(Dialer::Socket(dir)) = &self.link else { return result };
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
