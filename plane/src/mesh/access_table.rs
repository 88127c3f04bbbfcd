//! The latest [`Access`] of each local host, and waiting for it to change.
//!
//! tokio's `watch` wakes its readers in a random order, which a simulation could not repeat.

use std::collections::BTreeMap;
use std::sync::Arc;

use moorline_kernel::access::Access;
use moorline_kernel::base::{Error, NodeId};
use parking_lot::Mutex;
use tokio::sync::Notify;

use crate::sys::stopped;

/// A way to read the table that does not keep the mesh alive, and so is fit for one of its handlers.
#[derive(Clone)]
pub(crate) struct Accesses(pub(super) Arc<AccessTable>);

impl Accesses {
    /// Fails once the node has stopped.
    pub fn of(&self, host: NodeId) -> Result<Arc<Access>, Error> {
        self.0.of(host)
    }
}

#[derive(Default)]
pub(super) struct AccessTable {
    state: Mutex<State>,
    changed: Notify,
}

#[derive(Default)]
struct State {
    hosts: BTreeMap<NodeId, Arc<Access>>,
    /// How often each host has been demoted.
    demotions: BTreeMap<NodeId, u64>,
    closed: bool,
}

impl AccessTable {
    pub fn post(&self, host: NodeId, access: Arc<Access>) {
        self.state.lock().hosts.insert(host, access);
        self.changed.notify_waiters();
    }

    pub fn distrust(&self, host: NodeId) {
        *self.state.lock().demotions.entry(host).or_default() += 1;
        self.changed.notify_waiters();
    }

    pub fn demotions(&self, host: NodeId) -> u64 {
        self.state.lock().demotions.get(&host).copied().unwrap_or_default()
    }

    pub fn close(&self) {
        *self.state.lock() = State { closed: true, ..State::default() };
        self.changed.notify_waiters();
    }

    pub fn of(&self, host: NodeId) -> Result<Arc<Access>, Error> {
        let state = self.state.lock();
        if state.closed { Err(stopped()) } else { Ok(state.hosts.get(&host).cloned().unwrap_or_default()) }
    }

    pub fn find(&self, wanted: impl Fn(&Access) -> bool) -> Option<(NodeId, Arc<Access>)> {
        self.state
            .lock()
            .hosts
            .iter()
            .find(|(_, access)| wanted(access))
            .map(|(host, access)| (*host, access.clone()))
    }

    /// Asks now and after each change, until there is an answer or the node has stopped.
    pub async fn until<T>(&self, mut ask: impl FnMut() -> Option<T>) -> Option<T> {
        loop {
            let changed = self.changed.notified();
            if self.state.lock().closed {
                return None;
            }
            match ask() {
                Some(answer) => return Some(answer),
                None => changed.await,
            }
        }
    }
}
