//! Calls from remote operators. The leader judges each, and a stream lasts only while the leader vouches for its key.

use std::collections::BTreeSet;
use std::sync::Arc;
use std::time::Duration;

use futures::future::BoxFuture;
use moorline_kernel::access::StreamRequest;
use moorline_kernel::api::OperatorState;
use moorline_kernel::base::{Error, NodeId};
use tokio::io::BufReader;
use tokio::sync::Mutex;
use tokio::time::Instant;

use super::answer::{Client, Places};
use crate::Plane;
use crate::kernel_io::Caller;
use crate::mesh::{self, Mesh, Pipe, StreamHandler, StreamKind};

/// How often the leader is asked whose access stands, while any stream is open.
const RECHECK: Duration = Duration::from_millis(300);

struct OperatorCalls {
    plane: Plane,
    caller: Caller,
    places: Places,
    /// The leader's last answer, which all streams share, and when it was asked.
    vouched: Mutex<Option<(Instant, BTreeSet<NodeId>)>>,
}

pub(super) fn serve(mesh: &Mesh, plane: Plane, caller: Caller) {
    let calls =
        OperatorCalls { plane: plane.impatient(), caller, places: Places::new(), vouched: Mutex::default() };
    mesh.accept(StreamKind::Operator, Arc::new(calls));
}

impl OperatorCalls {
    /// Completes once the key has no access. A controller without a leader cannot tell, and so assumes that, unless the
    /// caller has asked for a `stale` reading.
    async fn lapsed(&self, key: NodeId, stale: bool) {
        loop {
            let since = Instant::now();
            tokio::time::sleep(RECHECK).await;
            let has_access = match stale {
                true => self.plane.for_operator(key).stale().whoami().await.is_ok(),
                false => self.is_vouched(key, since).await,
            };
            if !has_access {
                return;
            }
        }
    }

    async fn is_vouched(&self, key: NodeId, since: Instant) -> bool {
        let mut vouched = self.vouched.lock().await;
        if vouched.as_ref().is_none_or(|(asked_at, _)| *asked_at <= since) {
            let asked_at = Instant::now();
            let with_access = |all: Vec<_>| {
                let stands = |one: &crate::OperatorInfo| {
                    matches!(one.state, OperatorState::Invited | OperatorState::Active)
                };
                all.into_iter().filter(stands).map(|one| one.key).collect()
            };
            *vouched = Some((asked_at, self.plane.operators().await.map(with_access).unwrap_or_default()));
        }
        matches!(&*vouched, Some((_, keys)) if keys.contains(&key))
    }
}

impl StreamHandler for OperatorCalls {
    fn expects(&self, peer: NodeId) -> bool {
        self.caller.knows_operator(peer)
    }

    fn serve(&self, key: NodeId, _: StreamRequest, mut pipe: Pipe) -> BoxFuture<'_, ()> {
        Box::pin(async move {
            // Asked of the kernel, so that one which is stuck leaves the caller to another controller.
            if !self.expects(key)
                || self.plane.this_node().await.is_err()
                || mesh::send(&mut pipe, &Ok::<(), Error>(())).await.is_err()
            {
                return;
            }
            let lapsed = |stale| Box::pin(self.lapsed(key, stale)) as BoxFuture<()>;
            let client = Client {
                plane: self.plane.for_operator(key),
                password: None,
                events: Some(self.plane.events()),
                lapsed: Some(&lapsed),
            };
            let _ = self.places.answer(BufReader::new(pipe), client).await;
        })
    }
}
