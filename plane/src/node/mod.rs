//! A running node, and how one is configured and started.

mod admin;
mod answer;
mod backup;
mod builder;
mod capacity;
mod driver;
#[doc(hidden)]
pub(crate) mod environment;
mod launch;
mod listening;
mod lookout;
mod operator_calls;
mod placement;
mod protections;
mod remote_calls;
mod seed;
mod settings;
pub(crate) mod settings_file;
mod start;
mod state_dir;

use std::path::{Path, PathBuf};
use std::sync::Arc;
use std::time::Duration;

use futures::future::{BoxFuture, Shared};
use moorline_kernel::api::{Departure, Request};
use moorline_kernel::base::{Error, ErrorCode, NodeId};
use moorline_kernel::model::Vitals;
use parking_lot::Mutex;

pub use self::backup::{RecoveryKey, Restore, verify_backup};
pub use self::builder::NodeBuilder;
use self::capacity::{Amounts, Declared};
pub use self::protections::Protection;
pub use self::seed::Seed;
use self::settings::{Settings, parse_controller};
use self::state_dir::StateDir;
use crate::Plane;
use crate::kernel_io::Caller;

/// One key and one state directory, running as a controller or as a host.
///
/// Dropping it does what [`shutdown`](Self::shutdown) does, in the background, for as long as the
/// tokio runtime lives.
#[derive(Debug)]
#[must_use = "dropping a node shuts it down"]
pub struct Node {
    id: NodeId,
    listening: Vec<String>,
    plane: Plane,
    caller: Caller,
    vitals: Arc<Mutex<Vitals>>,
    restart_grace: Duration,
    is_handing_over: bool,
    /// Absent in a simulation.
    dir: Option<PathBuf>,
    finished: Shared<BoxFuture<'static, Result<(), Error>>>,
    driver: tokio::task::AbortHandle,
}

impl Node {
    /// A node that keeps the ledger, and is a host too. It founds a cluster at its first start.
    pub fn controller(dir: impl AsRef<Path>) -> NodeBuilder {
        NodeBuilder::new(dir.as_ref(), true)
    }

    /// A node that runs work for the controllers that it is told to [`obey`](NodeBuilder::obey).
    pub fn host(dir: impl AsRef<Path>) -> NodeBuilder {
        NodeBuilder::new(dir.as_ref(), false)
    }

    /// One of several machines that run the same program, with the same [`members`](NodeBuilder::members) and
    /// [`cluster_secret`](NodeBuilder::cluster_secret). The listed ones become the controllers, started in any order. Any other joins as a
    /// host. All of them are `pinned`.
    ///
    /// It starts without waiting for the others. The first calls on its [`plane`](Self::plane) wait until the cluster has a leader.
    ///
    /// ```
    /// # async fn example(secret: String) -> moorline::Result<()> {
    /// let node = moorline::Node::member("state").members(["a:7420", "b:7420", "c:7420"]).cluster_secret(secret).start().await?;
    /// println!("{} machines", node.plane().nodes().await?.len());
    /// # Ok(()) }
    /// ```
    pub fn member(dir: impl AsRef<Path>) -> NodeBuilder {
        NodeBuilder { needs_members: true, ..NodeBuilder::new(dir.as_ref(), false) }
    }

    /// A new secret for [`NodeBuilder::cluster_secret`]: 32 random bytes, in hex. Fails with `io` if the system has no randomness.
    pub fn new_cluster_secret() -> Result<String, Error> {
        crate::sys::random().map(hex::encode)
    }

    /// The id of the node in a state directory, whose key is made if there is none. This blocks.
    pub fn identity(dir: impl AsRef<Path>) -> Result<NodeId, Error> {
        match state_dir::read_identity(dir.as_ref())? {
            Some(identity) => Ok(identity.id()),
            None => Ok(StateDir::lock(dir.as_ref())?.identity()?.id()),
        }
    }

    /// Makes a host's directory, such as one on a cloned machine, a new node that obeys nobody and has
    /// no work. The host must not be running. This blocks.
    pub fn reset_identity(dir: impl AsRef<Path>) -> Result<NodeId, Error> {
        Ok(StateDir::lock(dir.as_ref())?.reset()?.id())
    }

    /// Deletes a state directory with all that is in it, volumes too. It fails if the node is running, or if the
    /// directory is no node's. A file system that is mounted inside is left alone, and is reported. This blocks.
    pub fn delete_directory(dir: impl AsRef<Path>) -> Result<(), Error> {
        let dir = dir.as_ref();
        if state_dir::read_identity(dir)?.is_none() {
            return Err(ErrorCode::NotFound.with(format!("{} holds no node", dir.display())));
        }
        let locked = StateDir::lock(dir)?;
        crate::sys::disk::remove_tree(&locked.path).map_err(crate::sys::io_error(dir.display()))
    }

    /// Its public key.
    pub fn id(&self) -> NodeId {
        self.id
    }

    /// The multiaddrs that it listens on, with the ports that the system chose.
    pub fn listen_addrs(&self) -> &[String] {
        &self.listening
    }

    /// A handle for operating the cluster.
    pub fn plane(&self) -> Plane {
        self.plane.clone()
    }

    /// Sets a number that rides on this host's heartbeats, and says whether it was taken.
    ///
    /// There is room for 16. A key has 2 to 48 lower-case letters, digits, `_`, `.` or `-`, and starts
    /// with a letter; a value is finite and within ±1e15. Anything else is dropped and counted.
    pub fn set_vital(&self, key: &str, value: f64) -> bool {
        self.vitals.lock().set_extra(key, value)
    }

    /// Completes when the node has stopped: by [`Plane::stop_node`], or with the error that halted it.
    /// Dropping the future does nothing.
    pub async fn stopped(&self) -> Result<(), Error> {
        self.finished.clone().await
    }

    /// Shuts down for a restart. Tasks are stopped; processes carry on, for the next start to adopt.
    /// The leader is asked to move no ordinary work during the [grace](NodeBuilder::restart_grace).
    /// Dropping the future leaves the shutdown running.
    pub async fn shutdown(self) -> Result<(), Error> {
        self.leave(Departure::Restart { grace: self.restart_grace });
        self.stopped().await
    }

    /// Has the node's work and its leadership moved away, for a minute at most, and then shuts down. It is for an upgrade, a
    /// machine at a time: nothing has to be undone, and the work spreads back when the node returns. Dropping the future
    /// leaves the hand-over running.
    pub async fn hand_over(self) -> Result<(), Error> {
        self.hand_over_within(Duration::from_secs(60)).await
    }

    /// The same, with another limit. Jobs are given that long to finish. Work that no other host can take, or that has a volume
    /// here, is not waited for, and fares as in a [`shutdown`](Self::shutdown).
    pub async fn hand_over_within(mut self, patience: Duration) -> Result<(), Error> {
        drop(self.caller.call("application", Request::HandOver { patience, grace: self.restart_grace }));
        self.is_handing_over = true;
        self.stopped().await
    }

    /// Stops every instance on this node, processes too, and shuts down. The work is placed elsewhere
    /// at once. Dropping the future leaves the shutdown running.
    pub async fn stop_all(self) -> Result<(), Error> {
        self.leave(Departure::StopAll);
        self.stopped().await
    }

    fn leave(&self, how: Departure) {
        drop(self.caller.call("application", Request::Shutdown(how)));
    }
}

impl Drop for Node {
    fn drop(&mut self) {
        if !self.is_handing_over {
            self.leave(Departure::Restart { grace: self.restart_grace });
        }
        if let Some(dir) = self.dir.as_ref().filter(|_| !self.driver.is_finished()) {
            StateDir::mark_closing(dir);
        }
    }
}
