//! Starting the kernel and its driver, in surroundings that are real or simulated.

use std::collections::BTreeMap;
use std::sync::Arc;
use std::time::Duration;

use futures::FutureExt;
use moorline_kernel::api::{Health, Request};
use moorline_kernel::base::{Addr, Error, ErrorCode, NodeId};
use moorline_kernel::format::Level;
use moorline_kernel::model::{Holdings, RuntimeKind, Vitals};
use moorline_kernel::port::{Input, NetEvent};
use moorline_kernel::protocol::Protocol;
use moorline_kernel::{Config, ControllerConfig, Founder, HostConfig, Kernel, LogStart, limits};
use parking_lot::Mutex;

use super::driver::Driver;
use super::{Node, NodeBuilder};
use crate::blobs::{BlobStore, Blobs, Server, Sharing};
use crate::kernel_io::{Inbox, Inputs, Port, calls};
use crate::mesh::{LocalProxies, Mesh, StreamKind};
use crate::sys::{Task, state_files, stopped};

use super::environment::{Environment, Found, Simulation, Uplinks};
use super::state_dir::StateDir;
use super::{admin, operator_calls, remote_calls};
use crate::Plane;
use crate::client::protocol::Password;
use crate::client::{Local, RESTART_GRACE};
use crate::files::peer_watch::PeerWatch;
use crate::logs::Shipper;
use crate::runtime::{
    ArtifactDirs, Artifacts, Embedded, Runtimes, StateLink, Surroundings, Unpacker, VolumeDirs, Volumes,
};
use crate::sys::state_files::STORE;

/// How long a start waits to be let in. A device may well boot before its network does.
const ADMISSION: Duration = Duration::from_secs(10);
/// How long a start waits for the watched file's peers, so that work applied next is spread over them.
const FIRST_SYNC: Duration = Duration::from_secs(1);

/// What a real node has in its state directory beside its records, and what was found there.
pub(super) struct Disk {
    /// Made early, since surviving processes lead into it.
    pub mesh: Mesh,
    pub volume_dirs: VolumeDirs,
    pub artifact_dirs: Arc<ArtifactDirs>,
    pub blob_store: Arc<BlobStore>,
    pub found: Found,
    pub unpacker: Option<Unpacker>,
    pub shipper: Option<Shipper>,
}

impl NodeBuilder {
    /// `connect` is given the controllers that the host obeys, and how to open the log.
    pub(super) async fn launch<F: Future<Output = Result<Uplinks, Error>>>(
        mut self,
        mut environment: Environment,
        (inbox, inputs): (Inbox, Inputs),
        connect: impl FnOnce(Vec<(NodeId, Option<Addr>)>, Option<LogStart>) -> F,
        disk: Option<(StateDir, Disk)>,
    ) -> Result<Node, Error> {
        let (dir, disk) = disk.unzip();
        let mesh = disk
            .as_ref()
            .map_or_else(|| Mesh::new(environment.identity.id(), false), |disk| disk.mesh.clone());
        let (caller, calls) = calls::channel();
        let watch = self.settings.peer_file.take().map(|file| PeerWatch::new(file, caller.clone()));
        let blob_store = disk.as_ref().map(|disk| disk.blob_store.clone());
        let mut link =
            Local::new(caller.clone(), mesh.clone(), environment.identity.clone(), environment.clock.clone());
        let (simulator, simulated_blobs, found) = match environment.simulation.take() {
            Some(Simulation { simulator, blobs, found }) => (Some(simulator), Some(blobs), found),
            None => (None, None, disk.as_ref().map(|disk| disk.found.clone()).unwrap_or_default()),
        };
        link.simulator = simulator.clone();
        let shards = link.actors.shards().clone();
        link.watch = watch.clone();
        link.blob_store = blob_store.clone();
        link.app_version = self.settings.app_version.clone().unwrap_or_default();
        link.is_member = !self.settings.members.is_empty();
        let plane = Plane::local(link);
        let vitals =
            Arc::new(Mutex::new(Vitals { version: env!("CARGO_PKG_VERSION").into(), ..Vitals::default() }));
        let own = environment.identity.id();
        let clock = environment.clock.clone();
        let memory_is_short = environment.memory_is_short.clone();
        let state = Arc::new(StateLink::new(&plane, own, &environment.entropy));
        let surroundings = |host| Surroundings {
            host,
            clock: clock.clone(),
            state: state.clone(),
            shards: shards.clone(),
            memory_is_short: memory_is_short.clone(),
            simulator: simulator.clone(),
            inbox: inbox.clone(),
            mesh: mesh.clone(),
            plane: plane.clone(),
            artifact_dirs: disk.as_ref().map(|disk| disk.artifact_dirs.clone()),
            shipper: disk.as_ref().and_then(|disk| disk.shipper.clone()),
            vitals: (host == own).then(|| vitals.clone()),
        };
        self.settings.capacity.warn_of_likely_slips();
        let (config, embedded) = self.configure(&mut environment, surroundings, found).await;
        let Environment { identity, sampler, records, store, processes, .. } = environment;
        let id = identity.id();
        let local = embedded.keys().copied().collect::<Vec<_>>();
        let mut kernel =
            Kernel::new(clock(), config, &records).map_err(|error| match (&dir, error.code()) {
                (Some(dir), ErrorCode::Damaged) => state_files::damaged(&dir.path.join(STORE), error),
                _ => error,
            })?;
        drop(records);
        if !self.controller && self.settings.members.is_empty() && kernel.named_controllers().is_empty() {
            tracing::warn!("this host obeys no controller yet; give it --join or --controller");
        }
        let log_start = kernel.log_start();
        let uplinks = match connect(kernel.named_controllers().to_vec(), log_start.clone()).await {
            Ok(uplinks) => uplinks,
            Err(error) => {
                store.close().await;
                return Err(error);
            }
        };

        if let Some(addr) =
            self.settings.advertise.clone().or_else(|| dialable(&self.settings.listen, &uplinks.listening))
        {
            kernel.handle(clock(), Input::Advertise(addr));
        }
        let addrs = uplinks.listening.iter().filter_map(|multiaddr| multiaddr.parse().ok()).collect();
        kernel.handle(clock(), Input::Net(NetEvent::Listening(addrs)));

        let as_host = plane.for_machine(id);
        let sharing = Sharing::new(
            id,
            mesh.clone(),
            Box::new(move |request| {
                let as_host = as_host.clone();
                Box::pin(async move { as_host.call(Request::Blob(request)).await })
            }),
        );
        if let Some(disk) = &disk {
            let artifact_dirs = disk.artifact_dirs.clone();
            let open_output = Arc::new(move |fence| artifact_dirs.open_output(fence));
            mesh.accept(
                StreamKind::Blob,
                Arc::new(Server::new(caller.clone(), disk.blob_store.clone(), open_output, sharing.clone())),
            );
        }
        let password = Password::of(&identity);
        remote_calls::serve(&mesh, plane.clone(), password.clone());
        operator_calls::serve(&mesh, plane.clone(), caller.clone());
        let gate = Task::spawn(mesh.clone().serve(uplinks.carrier.clone()));
        let path = dir.as_ref().map(|dir| dir.path.clone());
        let admin = path
            .as_ref()
            .filter(|_| self.admin_socket)
            .map(|path| admin::serve(path, plane.clone(), password))
            .transpose()?;
        let watcher = watch.clone().map(|watch| Task::spawn(watch.run()));
        let disk = disk.map(|Disk { volume_dirs, artifact_dirs, unpacker, .. }| {
            (
                Volumes::new(id, inbox.clone(), caller.clone(), volume_dirs, mesh.clone()),
                Artifacts::new(
                    artifact_dirs,
                    inbox.clone(),
                    (mesh.clone(), sharing),
                    plane.clone(),
                    unpacker,
                ),
            )
        });
        let blobs =
            blob_store.map(|blob_store| Box::new(Blobs::new(blob_store, mesh.clone())) as Box<dyn Port<_>>);
        let blobs = blobs.or(simulated_blobs).expect("a node has a disk, or a simulated one");
        let listening = uplinks.listening.clone();
        let runtimes = Runtimes::new(id, inbox, embedded, processes, LocalProxies::new(mesh.clone()), disk);
        let driver = Driver {
            kernel,
            clock,
            inputs,
            uplinks,
            store,
            blobs,
            mesh,
            runtimes,
            sampler,
            vitals: vitals.clone(),
        };
        let task = tokio::spawn(async move {
            let result =
                driver.run(calls).await.inspect_err(|error| tracing::error!(%error, "the node has halted"));
            // `dir` holds the directory's lock, and so is dropped last.
            drop((gate, admin, watcher, dir));
            result
        });
        let node = Node {
            id,
            listening,
            plane,
            caller,
            vitals,
            restart_grace: self.settings.restart_grace.unwrap_or(RESTART_GRACE),
            is_handing_over: false,
            dir: path,
            driver: task.abort_handle(),
            finished: task.map(|ended| ended.unwrap_or_else(|_| Err(stopped()))).boxed().shared(),
        };
        // Only a lone controller waits. With several, a quorum may need the caller to start the others first.
        if self.settings.members.is_empty()
            && log_start.as_ref().is_some_and(|start| start.founders.len() == 1)
        {
            node.await_hosts(&local).await?;
        }
        if self.settings.token.is_some() {
            node.await_admission().await?;
        }
        if let Some(watch) = watch
            && log_start.is_some()
            && let Some(sync) = watch.apply_now().await
        {
            let _ = tokio::time::timeout(FIRST_SYNC, sync).await;
        }
        Ok(node)
    }

    /// The kernel's settings, and the in-process runtimes of each local host.
    async fn configure(
        &mut self,
        environment: &mut Environment,
        surroundings: impl Fn(NodeId) -> Surroundings,
        found: Found,
    ) -> (Config, BTreeMap<NodeId, Embedded>) {
        let identity = &environment.identity;
        let pick_port = environment.pick_port;
        let mut facts = self.settings.facts(environment.machine.clone());
        facts
            .runtimes
            .extend(self.runtimes.keys().cloned().chain(self.keeper.as_ref().map(|_| RuntimeKind::Process)));
        let founders = Vec::from_iter(self.controller.then(|| Founder::new(identity, facts.name.clone())));
        let mut embedded = BTreeMap::new();
        let mut open = async |host, runtimes| {
            let mut runtimes = Embedded::new(surroundings(host), pick_port, runtimes);
            let survivors = runtimes.find_survivors().await;
            embedded.insert(host, runtimes);
            survivors
        };
        let mut host = None;
        // Work from before `no_host` has to be ended and reported, which takes a host. That one offers nothing.
        // So does a member's, by which it joins.
        let member = self.settings.member();
        if !self.settings.no_host
            || member.is_some()
            || Kernel::has_hosted(&environment.records, identity.id())
        {
            if self.settings.no_host {
                facts.runtimes.clear();
                facts.capacity = Default::default();
            }
            let mut survivors = open(identity.id(), std::mem::take(&mut self.runtimes)).await;
            survivors.extend(std::mem::take(&mut environment.survivors));
            let controllers = self.settings.controllers.clone();
            host = Some(HostConfig {
                facts,
                controllers,
                discovers: self.settings.discovers(),
                token: self.settings.token.clone(),
                named: self.settings.name.is_some(),
                admit: self.admit.take(),
                packages: found.packages,
                holdings: found.holdings,
                survivors,
            });
        }
        let mut seeds = Vec::new();
        for seed in std::mem::take(&mut self.seeds) {
            let facts = seed.facts();
            let survivors = open(identity.seed(&facts.name).id(), seed.runtimes.into_iter().collect()).await;
            seeds.push((
                seed.tier,
                HostConfig {
                    facts,
                    controllers: Vec::new(),
                    discovers: false,
                    token: None,
                    named: true,
                    admit: None,
                    packages: Vec::new(),
                    holdings: Holdings::default(),
                    survivors,
                },
            ));
        }
        let controller = ControllerConfig {
            founders,
            level: Level::CURRENT,
            audit_span: limits::AUDIT_SPAN,
            chunk_bytes: limits::CHUNK_BYTES,
            entry_bytes: limits::ENTRY_BYTES,
            page_bytes: limits::PAGE_BYTES,
            hooks: self.hooks.clone(),
            blobs: found.blobs,
        };
        (
            Config {
                identity: identity.clone(),
                site: environment.site,
                protocol: Protocol::CURRENT,
                entropy: environment.entropy,
                controller,
                host,
                member,
                seeds,
            },
            embedded,
        )
    }
}

impl Node {
    async fn await_admission(&self) -> Result<(), Error> {
        match tokio::time::timeout(ADMISSION, self.plane.call(Request::Joined)).await {
            Ok(Ok(_)) => Ok(()),
            Ok(Err(error)) => self.stopped().await.and(Err(error)),
            Err(_) => {
                tracing::warn!("no controller has answered the token yet; this host goes on trying");
                Ok(())
            }
        }
    }

    /// Waits until this controller leads, and has heard from its own hosts.
    async fn await_hosts(&self, local: &[NodeId]) -> Result<(), Error> {
        let heard = async {
            self.plane.timing().await?;
            for host in local {
                while self.plane.node(host).await.map(|node| node.health) != Ok(Health::Healthy) {
                    tokio::time::sleep(Duration::from_millis(1)).await;
                }
            }
            Ok::<(), Error>(())
        };
        tokio::select! {
            biased;
            Err(error) = self.stopped() => Err(error),
            heard = tokio::time::timeout(limits::COMMIT_DEADLINE * 3, heard) => match heard {
                Ok(Err(error)) if error.code() == ErrorCode::NotRunning => self.stopped().await.and(Err(error)),
                Ok(result) => result,
                Err(_) => Err(ErrorCode::Timeout.with("the controller's own host did not start; is its disk full?")),
            },
        }
    }
}

/// The first address that it was told to listen on, with the port that it got. A wildcard is none.
fn dialable(asked: &[Addr], listening: &[String]) -> Option<Addr> {
    let mut addrs = listening.iter().filter_map(|multiaddr| multiaddr.parse::<Addr>().ok());
    let specific = |addr: &Addr| addr.host().parse::<std::net::IpAddr>().is_ok_and(|ip| !ip.is_unspecified());
    addrs.find(|addr| specific(addr) && asked.iter().any(|asked| asked.host() == addr.host()))
}
