//! A node's surroundings: its directory, network and runtimes, or the simulator's.

use std::sync::Arc;

use moorline_kernel::LogStart;
use moorline_kernel::base::{Addr, DEFAULT_PORT, Error, ErrorCode, NodeId};
use moorline_kernel::model::{Isolation, IsolationInfo};
use moorline_kernel::port::Records;

use super::environment::{Environment, Uplinks};
use super::launch::Disk;
use super::protections::{Asked, Remembered};
use super::settings_file;
use super::state_dir::StateDir;
use super::{Node, NodeBuilder};
use crate::blobs::BlobStore;
use crate::files::peer_watch::PeerWatch;
use crate::files::token;
use crate::kernel_io::{self, Inbox, Inputs};
use crate::mesh::Mesh;
use crate::network::{Discovery, Network};
use crate::raft::Log;
use crate::runtime::{ArtifactDirs, ProcessOptions, Processes, VolumeDirs};
use crate::store::Store;
use crate::sys::machine;
use crate::sys::state_files::{LOG, STORE};
use crate::sys::{blocking, io_error};

impl NodeBuilder {
    /// Opens the state directory and starts the node. A cluster's only controller is leading when this returns.
    /// A host with a token has been let in, and is known by its name or, if no leader answered within ten seconds, goes on trying.
    /// Dropping the future shuts down whatever has been started.
    ///
    /// # Panics
    ///
    /// Outside a tokio runtime, or in one without its I/O and time drivers.
    pub async fn start(mut self) -> Result<Node, Error> {
        if let Some(file) = self.settings_file.take() {
            self.settings = self.settings.over(blocking(move || settings_file::read(&file)).await?);
        }
        if let Some(file) = self.settings.join_file.take().filter(|_| self.settings.token.is_none()) {
            // The token's file may well have been deleted once the token was spent.
            let dir = self.dir.clone();
            let read =
                move || (file.exists() || !dir.join(STORE).exists()).then(|| token::read(&file)).transpose();
            self.settings.token = blocking(read).await?;
        }
        self.validate()?;
        let (inbox, inputs) = kernel_io::inbox();
        let path = self.dir.clone();
        let controller = self.controller;
        let (dir, identity, remembered) = blocking(move || {
            let dir = StateDir::lock(&path)?;
            let identity = dir.identity()?;
            let remembered = Remembered::read(&dir.path)?;
            Ok::<_, Error>((dir, identity, remembered))
        })
        .await?;
        let mut machine = blocking(machine::facts).await;
        let protections = remembered.restore(Asked {
            settings: &mut self.settings,
            lifted: &self.lifted,
            controller,
            has_hook: self.admit.is_some(),
            machine: &machine,
        })?;
        // Only now, since it may convert the directory, and a start that is refused has to leave the way back open.
        let peer_file = self.settings.peer_file.clone();
        let sender = inbox.clone();
        let open =
            move || open_store(&dir, controller, peer_file.as_deref(), sender).map(|opened| (dir, opened));
        let (dir, (store, records)) = blocking(open).await?;
        if !self.settings.signers.is_empty() && !self.settings.packages_only && self.keeper.is_some() {
            tracing::warn!(
                "this host checks who signed a package, and still runs any bare command; add --packages-only"
            );
        }
        if !self.settings.no_host {
            let memory = machine.capacity.memory;
            machine.gpus = blocking(move || crate::sys::nvidia::devices(memory)).await;
        }
        let keeper = self.keeper.clone().filter(|_| !self.settings.no_host);
        let mesh = Mesh::new(identity.id(), true);
        let options = ProcessOptions {
            run_as: self.settings.run_as.clone(),
            min_isolation: self.settings.min_isolation.unwrap_or(Isolation::None),
            adopt_under: self.settings.adopt_under.clone(),
            mesh: Some(mesh.clone()),
        };
        let (processes, survivors) =
            Processes::open(&dir.path, identity.id(), keeper, options, inbox.clone()).await?;
        machine.isolation = processes.isolation().map(Box::new);
        if let Some(isolation) = self.settings.facts(machine.clone()).isolation {
            announce(&isolation);
        }
        let volume_dirs =
            VolumeDirs::new(dir.path.clone(), self.settings.adopt_under.clone(), processes.user());
        let artifact_dirs = Arc::new(ArtifactDirs::new(dir.path.clone()));
        let sender = inbox.clone();
        let disk = blocking(move || {
            let (blob_store, blobs) = BlobStore::open(&artifact_dirs.state, sender);
            let holdings =
                volume_dirs.holdings().map_err(io_error("cannot tell which volumes this host has"))?;
            Ok::<_, Error>(Disk {
                mesh,
                volume_dirs,
                packages: artifact_dirs.packages(),
                artifact_dirs,
                blob_store,
                blobs,
                holdings,
            })
        })
        .await?;

        let site = dir.site()?;
        let environment = Environment {
            site,
            identity: identity.clone(),
            entropy: crate::sys::random()?,
            clock: Arc::new(machine::now),
            machine,
            sampler: machine::sampler(store.free()),
            pick_port: machine::pick_port,
            records,
            store: Box::new(store),
            processes: Box::new(processes),
            survivors,
        };
        let path = dir.path.clone();
        let settings = self.settings.clone();
        let by_default = self.listen_by_default;
        let sender = inbox.clone();
        let connect = move |named: Vec<(NodeId, Option<Addr>)>, log_start: Option<LogStart>| async move {
            let dials_out = !named.is_empty() && named.iter().all(|(_, addr)| addr.is_some());
            let findable = settings.discovers();
            let discovery = Discovery {
                mdns: settings.mdns,
                bootstrap: settings.bootstrap,
                advertise: settings.advertise,
            };

            let listen = |addrs: Vec<Addr>| {
                let identity = &identity;
                let discovery = &discovery;
                let sender = &sender;
                async move { Network::start(identity, site, &addrs, discovery, sender).await }
            };
            let network = if by_default && settings.listen.is_empty() && (findable || !dials_out) {
                listen_by_default(protections.listen()?, listen).await?
            } else {
                listen(settings.listen).await?
            };
            let log_path = path.join(LOG);
            // Now that they have all proved usable, and before any work runs under them.
            blocking(move || remembered.replace(&path, &protections)).await?;
            let log = Box::new(Log::start(&log_path, identity.id(), log_start, sender).await?);
            Ok(Uplinks {
                listening: network.listening(),
                carrier: network.carrier(),
                network: Box::new(network),
                log,
            })
        };
        self.launch(environment, (inbox, inputs), connect, Some((dir, disk))).await
    }

    /// Starts the node in the simulator's surroundings.
    #[doc(hidden)]
    pub async fn start_in(
        self,
        environment: Environment,
        inbox: (Inbox, Inputs),
        uplinks: Uplinks,
    ) -> Result<Node, Error> {
        self.validate()?;
        if self.admin_socket
            || self.settings.peer_file.is_some()
            || self.settings.join_file.is_some()
            || self.settings_file.is_some()
        {
            return Err(ErrorCode::Invalid.with("a simulated node has no admin socket, and reads no files"));
        }
        self.launch(environment, inbox, |_, _| async { Ok(uplinks) }, None).await
    }

    #[doc(hidden)]
    pub fn is_controller(&self) -> bool {
        self.controller
    }

    fn validate(&self) -> Result<(), Error> {
        self.mistakes.check()?;
        let settings = &self.settings;
        let mut names: Vec<_> =
            self.seeds.iter().map(|seed| seed.facts().name).chain(settings.name.clone()).collect();
        names.sort();
        let problem = if let Some([name, _]) = names.windows(2).find(|pair| pair[0] == pair[1]) {
            format!("the name `{name}` is given twice")
        } else if self.controller && (!settings.controllers.is_empty() || settings.token.is_some()) {
            "a controller obeys no other; start this node as a host".into()
        } else if !self.controller && settings.no_host {
            "only a controller can do without a host".into()
        } else {
            return Ok(());
        };
        Err(ErrorCode::Invalid.with(problem))
    }
}

/// Tells the host's owner how processes are confined and limited.
fn announce(isolation: &IsolationInfo) {
    let level = isolation.default.max(isolation.min);
    let limits = if isolation.cgroups { "a cgroup" } else { "measuring" };
    if level > isolation.strongest {
        tracing::warn!(
            "this machine cannot enforce `{level}` isolation, so processes wait; `moorline doctor` has the remedy"
        );
    } else if level == Isolation::None && isolation.only_user.is_none() {
        tracing::warn!(
            "processes will run as root, and can read this node's key; choose --isolation standard"
        );
    } else {
        tracing::info!(isolation = %level, layers = %isolation.layers, "processes' limits are enforced by {limits}");
    }
}

/// Listens where the node last did, if it kept to particular addresses, and otherwise in each family that the machine
/// has. Failing that, it only dials out.
async fn listen_by_default<F: Future<Output = Result<Network, Error>>>(
    remembered: Vec<Addr>,
    listen: impl Fn(Vec<Addr>) -> F,
) -> Result<Network, Error> {
    let everywhere = |ip: &str| Addr::parse_listen(&format!("{ip}:{DEFAULT_PORT}"));
    let addrs = match remembered.is_empty() {
        true if std::net::UdpSocket::bind("[::]:0").is_ok() => {
            vec![everywhere("0.0.0.0")?, everywhere("[::]")?]
        }
        true => vec![everywhere("0.0.0.0")?],
        false => remembered,
    };
    match listen(addrs).await {
        Ok(network) => Ok(network),
        Err(error) => {
            tracing::warn!("{error}; only dialling out. Choose an address with --listen");
            listen(Vec::new()).await
        }
    }
}

/// Opens the store, after making the databases if this is the node's first start.
fn open_store(
    dir: &StateDir,
    controller: bool,
    peer_file: Option<&std::path::Path>,
    inbox: Inbox,
) -> Result<(Store, Records), Error> {
    let role = if controller { "controller" } else { "host" };
    let store = dir.path.join(STORE);
    let log = dir.path.join(LOG);
    if dir.is_established(role)? {
        return Store::open(&store, inbox);
    }
    peer_file.map_or(Ok(()), PeerWatch::precheck)?;
    // An interrupted first start may have left either. One that holds anything is never replaced.
    if controller && !log.exists() {
        Log::create(&log, 0)?;
    }
    if !store.exists() {
        Store::create(&store)?;
    }
    let (store, records) = Store::open(&store, inbox)?;
    if !records.is_empty() {
        return Err(dir.lost_marker());
    }
    dir.establish(role)?;
    Ok((store, records))
}
