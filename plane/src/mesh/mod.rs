//! Streams between workloads. The kernel's [`Access`] decides who may open which; this carries the bytes.

mod access_table;
mod carrier;
mod endpoints;
mod gateway;
mod handler;
mod inbound;
mod local_proxies;
mod stream;
mod wire;

use std::collections::{BTreeMap, BTreeSet};
use std::io;
use std::sync::atomic::{AtomicUsize, Ordering};
use std::sync::{Arc, OnceLock};
use std::time::Duration;

use futures::stream::{FuturesUnordered, StreamExt};
use moorline_kernel::access::{Access, Credential, Opening, StreamRequest};
use moorline_kernel::api::Endpoint;
use moorline_kernel::base::{Addr, Error, ErrorCode, Name, NodeId, clip};
use moorline_kernel::model::{Fence, Target, Template};
use parking_lot::Mutex;
use tokio::sync::mpsc;
use tokio::time::{Instant, sleep, timeout};

use self::access_table::AccessTable;
pub(crate) use self::access_table::Accesses;
pub use self::carrier::{Carrier, Pipe};
pub use self::endpoints::Endpoints;
pub(crate) use self::handler::{ProcessCalls, StreamHandler, StreamKind};
pub use self::inbound::Incoming;
#[cfg(unix)]
pub(crate) use self::local_proxies::serve_proxies;
pub(crate) use self::local_proxies::{LocalProxies, forward};
pub use self::stream::Stream;
pub(crate) use self::stream::{receive, send};
pub(crate) use self::wire::Wire;

/// How long a connection is tried for, and how long a workload may have no ready instance meanwhile.
pub(crate) const DEADLINE: Duration = Duration::from_secs(10);
const VACANCY: Duration = Duration::from_secs(3);
/// The head start that one instance has over the next.
const STAGGER: Duration = Duration::from_secs(1);

/// The instance to call as, with its host, and the instances that can be called.
pub(crate) type Located = (Option<(NodeId, Fence)>, Vec<Endpoint>);

#[derive(Clone)]
pub(crate) struct Mesh(Arc<Shared>);

struct Shared {
    me: NodeId,
    /// A simulated machine has no ports on loopback.
    sockets: bool,
    access_table: Arc<AccessTable>,
    carrier: OnceLock<Arc<dyn Carrier>>,
    /// The tasks that take streams themselves.
    listeners: Mutex<BTreeMap<(Fence, Name), mpsc::Sender<Stream>>>,
    /// Spreads connections over instances.
    turn: AtomicUsize,
    gateway_port: OnceLock<u16>,
    handlers: Mutex<BTreeMap<StreamKind, Arc<dyn StreamHandler>>>,
    members: Mutex<BTreeSet<NodeId>>,
    process_calls: Mutex<Option<Arc<ProcessCalls>>>,
}

/// An instance on this node, as the source of a stream.
#[derive(Clone, Debug)]
pub(crate) struct Source {
    pub host: NodeId,
    pub fence: Fence,
    pub workload: Name,
    pub template: Arc<Template>,
}

impl Mesh {
    pub fn new(me: NodeId, sockets: bool) -> Self {
        Self(Arc::new(Shared {
            me,
            sockets,
            access_table: Arc::default(),
            carrier: OnceLock::new(),
            listeners: Mutex::default(),
            turn: AtomicUsize::new(me.as_bytes()[0].into()),
            gateway_port: OnceLock::new(),
            handlers: Mutex::default(),
            members: Mutex::default(),
            process_calls: Mutex::default(),
        }))
    }

    pub fn accesses(&self) -> Accesses {
        Accesses(self.0.access_table.clone())
    }

    /// The instance on this node that has the fence, if it serves or calls others.
    pub fn source(&self, fence: Fence) -> Option<Source> {
        let (host, access) = self.0.access_table.find(|access| access.tenants.contains_key(&fence))?;
        Source::of(host, &access, fence)
    }

    /// The ready instances of a workload that `source` connects to.
    pub fn resolve(&self, source: &Source, workload: &Name) -> Result<Vec<Endpoint>, Error> {
        let access = self.0.access_table.of(source.host)?;
        source.check_target(&access, workload)?;
        Ok(access.resolve(workload))
    }

    /// Waits until the workload's ready instances differ from `known`. Returns `None` once the node has stopped.
    pub async fn changed(
        &self,
        source: &Source,
        workload: &Name,
        known: &[Endpoint],
    ) -> Option<Vec<Endpoint>> {
        self.0
            .access_table
            .until(|| Some(self.resolve(source, workload).unwrap_or_default()).filter(|now| now != known))
            .await
    }

    /// On a node that is only a host, the operator has the access of its instances.
    pub fn borrow_source(&self, workload: &Name) -> Result<Source, Error> {
        let access = self.0.access_table.of(self.0.me)?;
        let source = access.caller_of(workload).and_then(|fence| Source::of(self.0.me, &access, fence));
        source.ok_or_else(|| {
            let why = "this node is only a host, and nothing on it";
            ErrorCode::Forbidden.with(format!("{why} `connects_to` `{workload}`; ask on a controller"))
        })
    }

    /// What this node's own host has been told of a workload's ready instances.
    pub fn routes_to(&self, workload: &Name) -> Result<Vec<Endpoint>, Error> {
        Ok(self.0.access_table.of(self.0.me)?.resolve(workload))
    }

    pub async fn connect_from(
        &self,
        source: &Source,
        target: &Target,
        only: Option<Fence>,
    ) -> Result<Stream, Error> {
        self.connect(target, only, || {
            std::future::ready(
                self.resolve(source, &target.workload).map(|all| (Some((source.host, source.fence)), all)),
            )
        })
        .await
    }

    /// Tries one ready instance after another, or `only` that one.
    pub async fn connect<F: Future<Output = Result<Located, Error>>>(
        &self,
        target: &Target,
        only: Option<Fence>,
        resolve: impl Fn() -> F,
    ) -> Result<Stream, Error> {
        let began = Instant::now();
        let first = self.0.turn.fetch_add(1, Ordering::Relaxed);
        let mut attempts = FuturesUnordered::new();
        let mut busy = BTreeSet::new();
        let mut failure = None;
        for round in 0.. {
            let (caller, mut endpoints) = resolve().await?;
            if let Some(fence) = only {
                endpoints.retain(|endpoint| endpoint.fence == fence);
                if endpoints.is_empty() {
                    return Err(
                        ErrorCode::Unreachable.with(format!("instance {fence} of `{target}` is not ready"))
                    );
                }
            }
            let waited = began.elapsed();
            if waited >= DEADLINE || (waited >= VACANCY && endpoints.is_empty() && attempts.is_empty()) {
                break;
            }
            let all = endpoints.len();
            endpoints.retain(|endpoint| !busy.contains(&endpoint.fence));
            if !endpoints.is_empty() {
                let endpoint = endpoints.swap_remove(first.wrapping_add(round) % endpoints.len());
                let opening = Opening {
                    instance: endpoint.fence,
                    port: endpoint.port_of(target)?,
                    caller: caller.map(|(_, fence)| fence),
                };
                busy.insert(endpoint.fence);
                attempts.push(async move {
                    (self.attempt(caller.map(|(host, _)| host), &endpoint, &opening).await, endpoint)
                });
            }
            match tokio::time::timeout(STAGGER, attempts.next()).await {
                Ok(Some((Ok(stream), _))) => return Ok(stream),
                Ok(Some((Err(error), endpoint))) => {
                    busy.remove(&endpoint.fence);
                    failure = Some(error.code().with(format!(
                        "replica {}: {}",
                        endpoint.replica,
                        clip(error.message(), 512)
                    )));
                }
                Ok(None) => {}
                Err(_) => failure = failure.or(Some(ErrorCode::Timeout.with("no instance answers"))),
            }
            // News of a new caller may reach its target's host a moment after its own.
            if round + 1 >= all {
                sleep((waited / 4).clamp(Duration::from_millis(5), Duration::from_millis(500))).await;
            }
        }
        let why = failure.unwrap_or_else(|| {
            ErrorCode::Unreachable.with("it has no ready instance on a trusted host, or does not exist")
        });
        Err(why.code().with(format!("cannot connect to `{target}`: {why}")))
    }

    /// `caller` is the host of the instance that calls.
    async fn attempt(
        &self,
        caller: Option<NodeId>,
        endpoint: &Endpoint,
        opening: &Opening,
    ) -> Result<Stream, Error> {
        let demotions = self.0.access_table.demotions(endpoint.node);
        let unreachable =
            |why: String| ErrorCode::Unreachable.with(format!("{} is out of reach: {why}", endpoint.via));
        let addrs = endpoint.addrs.iter().filter_map(|addr| addr.parse().ok()).collect();
        let mut pipe = self.open(endpoint.via, addrs).await.map_err(unreachable)?;
        let answer = async {
            stream::send(&mut pipe, &StreamRequest::Connect(opening.clone())).await?;
            stream::receive::<Result<(), Error>>(&mut pipe).await
        };
        answer.await.map_err(|_| {
            ErrorCode::Unreachable.with(format!("{} did not take the stream", endpoint.via))
        })??;
        let mesh = self.clone();
        let callee = endpoint.node;
        let workload = endpoint.workload.parse()?;
        let fence = endpoint.fence;
        // This end cuts the stream too when access ends: the far end may be cut off from the leader, or dishonest.
        let lapsed = async move {
            let access_table = &mesh.0.access_table;
            let stands = || {
                caller.map_or(access_table.demotions(callee) == demotions, |host| {
                    access_table.of(host).is_ok_and(|access| access.lists(&workload, fence))
                })
            };
            access_table.until(|| (!stands()).then_some(())).await;
        };
        Ok(Stream::over(pipe, endpoint.node, Some(endpoint.workload.clone()), lapsed))
    }

    /// A pipe to a node that has agreed to the request, within `patience` of being reached.
    pub async fn request_stream(
        &self,
        node: NodeId,
        addrs: Vec<Addr>,
        request: &StreamRequest,
        patience: Duration,
    ) -> io::Result<Pipe> {
        let mut pipe = timeout(DEADLINE, self.open(node, addrs)).await?.map_err(io::Error::other)?;
        let answer = async {
            stream::send(&mut pipe, request).await?;
            stream::receive::<Result<(), Error>>(&mut pipe).await
        };
        timeout(patience, answer).await??.map(|()| pipe).map_err(io::Error::other)
    }

    async fn open(&self, node: NodeId, addrs: Vec<Addr>) -> Result<Pipe, String> {
        if node != self.0.me {
            return self.0.carrier.get().ok_or("the node has stopped")?.open(node, addrs).await;
        }
        let (near, far) = tokio::io::duplex(stream::BUFFER);
        tokio::spawn(self.clone().receive(node, Box::new(far)));
        Ok(Box::new(near))
    }

    /// Has `handler` answer every stream of this kind. A stream of a kind that has no handler is reset.
    pub fn accept(&self, kind: StreamKind, handler: Arc<dyn StreamHandler>) {
        self.0.handlers.lock().insert(kind, handler);
    }

    /// Has `handler` answer the connections to the ports at which processes submit jobs.
    pub fn accept_process_calls(&self, handler: Arc<ProcessCalls>) {
        *self.0.process_calls.lock() = Some(handler);
    }

    /// Any member of the cluster may open a stream. Its handler then decides whether to serve it.
    pub fn set_member(&self, peer: NodeId, member: bool) {
        let mut members = self.0.members.lock();
        if member {
            members.insert(peer);
        } else {
            members.remove(&peer);
        }
    }

    /// The proxy URL with which the ingress reaches every exposed port.
    pub fn gateway_of(&self, source: &Source) -> Option<String> {
        let access = self.0.access_table.of(source.host).ok()?;
        let (_, credential) = access.ingress.as_ref().filter(|_| access.is_ingress(&source.workload))?;
        Some(gateway_url(self.0.gateway_port.get().copied().unwrap_or_default(), credential))
    }
}

pub(crate) fn gateway_url(port: u16, credential: &Credential) -> String {
    format!("http://ingress:{}@127.0.0.1:{port}", credential.expose())
}

impl Source {
    /// `access` is its host's.
    pub fn check_target(&self, access: &Access, workload: &Name) -> Result<(), Error> {
        if !access.may_call(&self.workload, &self.template, workload) {
            return Err(ErrorCode::Forbidden.with(format!(
                "`{}` may not reach `{workload}`; add it to its `connects_to`",
                self.workload
            )));
        }
        Ok(())
    }

    fn of(host: NodeId, access: &Access, fence: Fence) -> Option<Self> {
        let tenant = access.tenants.get(&fence)?;
        Some(Self { host, fence, workload: tenant.workload.clone(), template: tenant.template.clone() })
    }
}

impl std::fmt::Debug for Mesh {
    fn fmt(&self, f: &mut std::fmt::Formatter<'_>) -> std::fmt::Result {
        f.debug_struct("Mesh").finish_non_exhaustive()
    }
}
