//! The way from a [`Plane`](super::Plane) into the node in its own process, and on to a controller if that node is none.

use std::collections::BTreeSet;
use std::sync::Arc;
use std::sync::atomic::{AtomicBool, Ordering};
use std::time::Duration;

use moorline_kernel::api::{
    BlobRequest, JobRequest, LocalInfo, OperatorRequest, Principal, Remote, Reply, Request, Role,
};
use moorline_kernel::base::{Error, ErrorCode, Identity, Name, NodeId};
use moorline_kernel::model::{AppVersion, OperatorRole};
use parking_lot::Mutex;
use tokio::sync::Semaphore;

use super::dialer::Dialer;
use crate::actors::Router;
use crate::blobs::BlobStore;
use crate::files::peer_edit::Edit;
use crate::files::peer_watch::PeerWatch;
use crate::kernel_io::{Caller, Clock, Simulator};
use crate::mesh::Mesh;

/// Calls of each sort that a host has under way at the controllers. A connection carries a limited number of streams.
const RELAYED: usize = 256;

pub(crate) struct Local {
    pub caller: Caller,
    pub mesh: Mesh,
    pub identity: Identity,
    pub actors: Router,
    pub watch: Option<Arc<PeerWatch>>,
    /// A node has one of these two.
    pub blob_store: Option<Arc<BlobStore>>,
    pub simulator: Option<Arc<dyn Simulator>>,
    pub app_version: AppVersion,
    /// It has the cluster secret, with which its application may call the controllers.
    pub is_member: bool,
    has_been_led: AtomicBool,
    /// The workloads for which this node's own routes are no older than anything that the leader has told a caller here.
    routed: Mutex<BTreeSet<Name>>,
    waits: Semaphore,
    others: Semaphore,
    #[cfg_attr(not(feature = "images"), expect(dead_code))]
    pub(super) recent_layers: super::pull_order::RecentLayers,
}

impl Local {
    pub fn new(caller: Caller, mesh: Mesh, identity: Identity, clock: Clock) -> Self {
        Self {
            actors: Router::new(identity.id(), &mesh, clock),
            simulator: None,
            caller,
            mesh,
            identity,
            watch: None,
            blob_store: None,
            app_version: AppVersion::default(),
            is_member: false,
            has_been_led: AtomicBool::new(false),
            routed: Mutex::default(),
            waits: Semaphore::new(RELAYED),
            others: Semaphore::new(RELAYED),
            recent_layers: Default::default(),
        }
    }

    pub(super) async fn call(
        &self,
        actor: &str,
        origin: Option<Remote>,
        request: Request,
    ) -> Result<Reply, Error> {
        let outdates_routes = !matches!(
            request,
            Request::Resolve { .. }
                | Request::ThisNode
                | Request::Job(_)
                | Request::Blob(_)
                | Request::Image(_)
                | Request::State(_)
        );
        let reply = match (self.relay(origin, &request).await?, origin) {
            (Some(dialer), _) => {
                if matches!(request, Request::Resolve { .. }) {
                    // This has the host ask for the workload's routes.
                    let _ = self.caller.call(actor, request.clone()).await;
                }
                let is_wait = matches!(request, Request::Job(JobRequest::Await(_)));
                let _place = if is_wait { &self.waits } else { &self.others }.acquire().await;
                Box::pin(dialer.call(request)).await
            }
            (None, Some(origin)) => self.caller.call_as(Principal::remote(origin), request).await,
            (None, None) => self.administer(actor, request).await,
        };
        if outdates_routes && reply.is_ok() {
            self.routed.lock().clear();
        }
        reply
    }

    /// The leader judges the call. Only the watched peer file is edited here, and so has to be asked about first.
    pub(super) async fn call_for_operator(&self, key: NodeId, request: Request) -> Result<Reply, Error> {
        let call = |request| self.caller.call_as(Principal::operator(key), request);
        if self.watch.is_some()
            && matches!(request, Request::AddPeer(_) | Request::RemovePeer(_) | Request::ApplyPeers { .. })
            && let Reply::Operators(own) = call(Request::Operator(OperatorRequest::Whoami)).await?
            && let Some(admin) = own.iter().find(|own| own.role == OperatorRole::Admin)
        {
            return self.administer(&format!("operator {}", admin.name), request).await;
        }
        call(request).await
    }

    async fn administer(&self, actor: &str, request: Request) -> Result<Reply, Error> {
        match (&self.watch, request) {
            (Some(watch), Request::AddPeer(entry)) => watch.edit(actor, Edit::Add(entry)).await,
            (Some(watch), Request::RemovePeer(which)) => watch.edit(actor, Edit::Remove(which)).await,
            (Some(watch), request @ Request::ApplyPeers { .. }) => {
                let mut reply = self.caller.call(actor, request).await?;
                if let Reply::Synced(report) = &mut reply {
                    let file = watch.path().display();
                    report
                        .warnings
                        .push(format!("{file} is watched, and replaces this list when it changes"));
                }
                Ok(reply)
            }
            (_, request) => self.caller.call(actor, request).await,
        }
    }

    async fn relay(&self, origin: Option<Remote>, request: &Request) -> Result<Option<Dialer>, Error> {
        if is_about_this_node(request) { Ok(None) } else { self.controllers(origin).await }
    }

    /// The way to the controllers, if this node is none and the caller may ask them. The leader comes first.
    pub(super) async fn controllers(&self, origin: Option<Remote>) -> Result<Option<Dialer>, Error> {
        let may_ask = origin.map_or(self.is_member, |origin| origin.machine == self.identity.id());
        if !may_ask || self.caller.is_controller() {
            return Ok(None);
        }
        let Reply::ThisNode(here) = self.caller.call("application", Request::ThisNode).await? else {
            return Ok(None);
        };
        let LocalInfo { role: Role::Host, forming: None, mut controllers, leader, .. } = *here else {
            return Ok(None);
        };
        controllers.sort_by_key(|link| (!link.connected, Some(link.id) != leader));
        let addresses = controllers
            .into_iter()
            .map(|link| (link.id, link.addr.iter().filter_map(|addr| addr.parse().ok()).collect()));
        Ok(Some(Dialer::Controllers(
            self.mesh.clone(),
            addresses.collect(),
            origin.and_then(|origin| origin.fence),
        )))
    }

    /// Members start in any order, so one that has yet to hear from a leader has its application's calls wait.
    pub(super) async fn await_cluster(&self, request: &Request) {
        if !self.is_member || is_about_this_node(request) || self.has_been_led.load(Ordering::Relaxed) {
            return;
        }
        let _ = self.caller.call("application", Request::Joined).await;
        let is_early = |error: Error| {
            matches!(error.code(), ErrorCode::NoQuorum | ErrorCode::NotController | ErrorCode::Busy)
        };
        while self.call("application", None, Request::Ingress).await.is_err_and(is_early) {
            tokio::time::sleep(Duration::from_millis(50)).await;
        }
        self.has_been_led.store(true, Ordering::Relaxed);
    }

    pub(super) fn is_routed(&self, workload: &Name) -> bool {
        self.routed.lock().contains(workload)
    }

    pub(super) fn set_routed(&self, workload: &Name, is_routed: bool) {
        let mut routed = self.routed.lock();
        if is_routed {
            routed.insert(workload.clone())
        } else {
            routed.remove(workload)
        };
    }
}

fn is_about_this_node(request: &Request) -> bool {
    matches!(
        request,
        Request::ThisNode
            | Request::Joined
            | Request::Stale(_)
            | Request::Shutdown(_)
            | Request::HandOver { .. }
            | Request::Blob(BlobRequest::MayRead { .. })
    )
}

impl std::fmt::Debug for Local {
    fn fmt(&self, f: &mut std::fmt::Formatter<'_>) -> std::fmt::Result {
        f.debug_tuple("Local").field(&self.identity.id()).finish()
    }
}
