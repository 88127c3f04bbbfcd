use std::time::Duration;

use moorline_kernel::api::{Endpoint, Event, IngressInfo, Request};
use moorline_kernel::base::{Error, ErrorCode, Name};
use moorline_kernel::model::{Fence, Target};
use tokio::net::TcpListener;

use super::dialer::Dialer;
use super::{Events, Link, Plane, ask};
use crate::mesh;
use crate::mesh::{Endpoints, Stream};

/// A watch also looks this often, since a host has no events.
const LOOK_EVERY: Duration = Duration::from_secs(1);

/// A `target` is a workload's name or, if it has several ports, `WORKLOAD:PORT` with the port's name.
///
/// On a controller or a [member](crate::Node::member) these reach every workload. On any other host, they reach those
/// that an instance there [connects to](crate::Workload::connects_to).
///
/// The leader is asked about a workload once. From then on it sends this node the changes, so the calls go on working
/// while there is no leader.
impl Plane {
    /// The workload's ready instances on trusted hosts, by replica.
    pub async fn resolve(&self, workload: &str) -> Result<Vec<Endpoint>, Error> {
        Ok(self.locate(workload.parse()?).await?.1)
    }

    pub(super) async fn locate(&self, workload: Name) -> Result<mesh::Located, Error> {
        let asked = async { ask!(self, Request::Resolve { workload: workload.clone() }, Endpoints) };
        let Some(local) = self.own_node() else { return Ok((None, asked.await?)) };
        let known = local.mesh.routes_to(&workload)?;
        if !known.is_empty() && local.is_routed(&workload) {
            return Ok((None, known));
        }
        let patience = if known.is_empty() { Duration::MAX } else { LOOK_EVERY };
        match tokio::time::timeout(patience, asked).await {
            Ok(Ok(endpoints)) => {
                let agrees = known.iter().map(|one| one.fence).eq(endpoints.iter().map(|one| one.fence));
                local.set_routed(&workload, agrees && !known.is_empty());
                Ok((None, endpoints))
            }
            Ok(Err(error)) if error.code() == ErrorCode::NotController => {
                let source = local.mesh.borrow_source(&workload)?;
                Ok((Some((source.host, source.fence)), local.mesh.resolve(&source, &workload)?))
            }
            Ok(Err(error)) if known.is_empty() || error.code() != ErrorCode::NoQuorum => Err(error),
            Ok(Err(_)) | Err(_) => {
                local.set_routed(&workload, true);
                Ok((None, known))
            }
        }
    }

    /// Follows what [`resolve`](Self::resolve) gives. A workload that is unloaded has no instances.
    pub async fn watch(&self, workload: &str) -> Result<Endpoints, Error> {
        let events = self.events();
        let first = self.resolve(workload).await?;
        let state = (self.clone(), workload.to_owned(), events);
        Ok(Endpoints::new(first, state, |(plane, workload, mut events), known| async move {
            loop {
                let has_news =
                    tokio::time::timeout(LOOK_EVERY, news_of(&workload, &mut events)).await.is_ok();
                // An event may be ahead of the routes.
                if has_news && let Some(local) = plane.own_node() {
                    local.set_routed(&Name::lossy(&workload), false);
                }
                let now = match plane.resolve(&workload).await.map_err(|error| error.code()) {
                    Ok(now) => now,
                    Err(ErrorCode::Forbidden) if matches!(plane.link, Link::Distant(Dialer::Operator(_))) => {
                        return None;
                    }
                    Err(ErrorCode::NotFound | ErrorCode::Forbidden) => Vec::new(),
                    Err(ErrorCode::NotRunning) => return None,
                    Err(_) => continue,
                };
                if now != known {
                    return Some((now, (plane, workload, events)));
                }
            }
        }))
    }

    /// Opens a stream to one of the ready instances, which take turns. If one fails or is slow, the next is
    /// tried, for up to ten seconds. Dropping the future gives up.
    pub async fn connect(&self, target: &str) -> Result<Stream, Error> {
        self.open_stream(target, None).await
    }

    /// Opens a stream to one instance that [`resolve`](Self::resolve) gave, and to no other. Fails with `unreachable` if that is
    /// no longer ready.
    pub async fn connect_to(&self, target: &str, instance: &Endpoint) -> Result<Stream, Error> {
        self.open_stream(target, Some(instance.fence)).await
    }

    pub(crate) async fn open_stream(&self, target: &str, only: Option<Fence>) -> Result<Stream, Error> {
        let target: Target = target.parse()?;
        match &self.link {
            Link::Local(local) => {
                self.check_operator(Request::MayReach(target.workload.clone())).await?;
                local.mesh.connect(&target, only, || self.locate(target.workload.clone())).await
            }
            Link::Distant(dialer) => dialer.connect(&target, only).await,
        }
    }

    /// Fails if [`connect`](Self::connect) could not succeed as things stand, other than for want of a ready
    /// instance: there is no such workload or port, or it is out of bounds.
    pub async fn check_target(&self, target: &str) -> Result<(), Error> {
        let target: Target = target.parse()?;
        self.check_operator(Request::MayReach(target.workload.clone())).await?;
        let ports: Vec<_> = self
            .resolve(&target.workload)
            .await?
            .iter()
            .map(|endpoint| endpoint.port_of(&target).map(drop))
            .collect();
        ports.into_iter().reduce(Result::or).unwrap_or(Ok(()))
    }

    /// Joins each connection to `listener` with a stream from [`connect`](Self::connect), until the node
    /// stops, and then fails with `not-running`, or until a remote operator's access ends. Whoever can reach the listener can reach the target. Dropping the future ends the connections.
    pub async fn forward(&self, target: &str, listener: TcpListener) -> Result<(), Error> {
        let workload = target.parse::<Target>()?.workload;
        let mut changes = self.watch(&workload).await?;
        let plane = self.clone();
        let target = target.to_owned();
        let connect = move || {
            let plane = plane.clone();
            let target = target.clone();
            async move { plane.connect(&target).await }
        };
        tokio::select! {
            () = mesh::forward(vec![listener], connect) => {}
            () = async { while changes.next().await.is_some() {} } => {}
        }
        self.check_operator(Request::MayReach(workload)).await?;
        Err(crate::sys::stopped())
    }

    /// Which workload is the ingress.
    pub async fn ingress(&self) -> Result<IngressInfo, Error> {
        ask!(self, Request::Ingress, Ingress)
    }

    /// Lets one workload reach every exposed port, and gives it a new credential, even if it is the ingress
    /// already. It places and restarts nothing.
    ///
    /// `revision` is the workload's and `designation` is [the present one](Self::ingress), as you last saw
    /// them. If either has moved, this fails with `conflict`.
    pub async fn set_ingress(
        &self,
        workload: &str,
        revision: u32,
        designation: u64,
    ) -> Result<IngressInfo, Error> {
        ask!(
            self,
            Request::SetIngress { workload: Some((workload.parse()?, revision)), designation },
            Ingress
        )
    }

    /// Leaves the cluster without an ingress.
    pub async fn clear_ingress(&self, designation: u64) -> Result<IngressInfo, Error> {
        ask!(self, Request::SetIngress { workload: None, designation }, Ingress)
    }
}

async fn news_of(workload: &str, events: &mut Events) {
    while let Some(event) = events.next().await {
        match event {
            Event::Instance(instance) if instance.workload != workload => {}
            Event::Workload { .. } | Event::Problem { .. } => {}
            _ => return,
        }
    }
    std::future::pending().await
}
