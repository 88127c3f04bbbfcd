//! Where each shard is. The leader sends every change to this node's host, so a call only looks there.

use std::collections::BTreeMap;
use std::sync::Arc;
use std::time::Duration;

use futures::future::BoxFuture;
use moorline_kernel::api::Endpoint;
use moorline_kernel::base::{Addr, Error, ErrorCode, Instant, Name, NodeId};
use moorline_kernel::model::{Fence, Notices, shard_of};
use parking_lot::Mutex;

use crate::kernel_io::Clock;
use crate::mesh::{Accesses, Located, Source};

/// A node with no host is sent no routes. It asks for them again after this long, or after `SOON` if a call has failed.
const FRESH: Duration = Duration::from_secs(1);
const SOON: Duration = Duration::from_millis(50);
/// How long it then waits, before it goes by those that it has.
const PATIENCE: Duration = Duration::from_millis(250);

/// Who calls.
pub(crate) enum Origin<'a> {
    Instance(&'a Source),
    /// The node's own application, with its way of asking the leader.
    Node(&'a Locate<'a>),
}

type Locate<'a> = dyn Fn() -> BoxFuture<'static, Result<Located, Error>> + Sync + 'a;

/// A table, after the notices that it was made from.
type Told = (Arc<Notices>, Arc<Table>);

pub(super) struct Routes {
    me: NodeId,
    accesses: Accesses,
    clock: Clock,
    /// By host and workload.
    told: Mutex<BTreeMap<(NodeId, Name), Told>>,
    asked: Mutex<BTreeMap<Name, Arc<Inquiry>>>,
}

#[derive(Default)]
struct Inquiry {
    /// Held by the one caller that asks.
    turn: tokio::sync::Mutex<()>,
    last: Mutex<Option<Reply>>,
}

#[derive(Clone)]
struct Reply {
    at: Instant,
    /// The instance whose access the application borrows, on a host that is no member.
    caller: Option<Fence>,
    table: Arc<Table>,
}

#[derive(Default)]
struct Table {
    /// By replica. It is empty while none is ready.
    shards: Vec<Option<Arc<Shard>>>,
    /// The workload has ready instances, and they are no shards.
    is_unsharded: bool,
}

pub(super) struct Shard {
    pub fence: Fence,
    pub via: NodeId,
    pub addrs: Vec<Addr>,
}

impl Routes {
    pub fn new(me: NodeId, accesses: Accesses, clock: Clock) -> Self {
        Self { me, accesses, clock, told: Mutex::default(), asked: Mutex::default() }
    }

    /// The key's shard, if that is ready, and the instance to call as. `failure` is what the last try came to.
    pub async fn find(
        &self,
        origin: &Origin<'_>,
        workload: &Name,
        key: &[u8],
        failure: Option<ErrorCode>,
    ) -> Result<(Option<Arc<Shard>>, Option<Fence>), Error> {
        let (table, caller) = match origin {
            Origin::Instance(source) => {
                source.check_target(&*self.accesses.of(source.host)?, workload)?;
                (self.told_to(source.host, workload)?, Some(source.fence))
            }
            Origin::Node(locate) => self.for_node(workload, locate, failure).await?,
        };
        if table.is_unsharded {
            return Err(ErrorCode::Invalid
                .with(format!("`{workload}` runs no actors; apply it with `Workload::actors`")));
        }
        Ok((table.shards.get(shard_of(key, table.shards.len() as u32) as usize).cloned().flatten(), caller))
    }

    fn told_to(&self, host: NodeId, workload: &Name) -> Result<Arc<Table>, Error> {
        let access = self.accesses.of(host)?;
        let key = (host, workload.clone());
        let mut told = self.told.lock();
        if let Some((_, table)) = told.get(&key).filter(|(notices, _)| Arc::ptr_eq(notices, &access.notices))
        {
            return Ok(table.clone());
        }
        let table = Arc::new(Table::of(access.resolve(workload)));
        match table.shards.is_empty() {
            true => told.remove(&key),
            false => told.insert(key, (access.notices.clone(), table.clone())),
        };
        Ok(table)
    }

    /// Asking the leader is also what has it send the changes from then on.
    async fn for_node(
        &self,
        workload: &Name,
        locate: &Locate<'_>,
        failure: Option<ErrorCode>,
    ) -> Result<(Arc<Table>, Option<Fence>), Error> {
        let told = self.told_to(self.me, workload)?;
        let inquiry = self.asked.lock().entry(workload.clone()).or_default().clone();
        let is_due = |last: &Reply| {
            let is_enough = !told.shards.is_empty() && failure != Some(ErrorCode::Forbidden);
            !is_enough && last.at + if failure.is_some() { SOON } else { FRESH } <= (self.clock)().mono
        };
        let ask = || async {
            let (caller, endpoints) = locate().await?;
            Ok::<_, Error>(Reply {
                at: (self.clock)().mono,
                caller: caller.map(|(_, fence)| fence),
                table: Table::of(endpoints).into(),
            })
        };
        let last = inquiry.last.lock().clone();
        let reply = match last {
            Some(last)
                if is_due(&last)
                    && let Ok(_turn) = inquiry.turn.try_lock() =>
            {
                let reply = match tokio::time::timeout(PATIENCE, ask()).await {
                    Ok(Ok(reply)) => reply,
                    Ok(Err(error)) if is_final(&error) => return Err(self.forget(workload, error)),
                    Ok(Err(_)) | Err(_) => Reply { at: (self.clock)().mono, ..last },
                };
                inquiry.last.lock().insert(reply).clone()
            }
            Some(last) => last,
            None => {
                let _turn = inquiry.turn.lock().await;
                let known = inquiry.last.lock().clone();
                let reply = match known {
                    Some(reply) => reply,
                    None => ask().await.map_err(|error| self.forget(workload, error))?,
                };
                inquiry.last.lock().insert(reply).clone()
            }
        };
        Ok((if told.shards.is_empty() { reply.table } else { told }, reply.caller))
    }

    fn forget(&self, workload: &Name, error: Error) -> Error {
        self.asked.lock().remove(workload);
        error
    }
}

/// Whether waiting would not mend it.
pub(super) fn is_final(error: &Error) -> bool {
    !matches!(
        error.code(),
        ErrorCode::Unreachable
            | ErrorCode::NoQuorum
            | ErrorCode::Timeout
            | ErrorCode::Unconfirmed
            | ErrorCode::NotController
    )
}

impl Table {
    fn of(endpoints: Vec<Endpoint>) -> Self {
        let Some(first) = endpoints.first() else { return Self::default() };
        let mut shards = vec![None; first.shards.unwrap_or(0) as usize];
        for Endpoint { replica, fence, via, addrs, .. } in endpoints {
            if let Some(shard) = shards.get_mut(replica as usize) {
                *shard = Some(Arc::new(Shard {
                    fence,
                    via,
                    addrs: addrs.iter().filter_map(|addr| addr.parse().ok()).collect(),
                }));
            }
        }
        Self { is_unsharded: shards.is_empty(), shards }
    }
}
