//! A node's surroundings: its directory, network and runtimes, or the simulator's.

use std::sync::Arc;
use std::sync::atomic::AtomicBool;

use moorline_kernel::LogStart;
use moorline_kernel::base::{Addr, Error, ErrorCode, NodeId};
use moorline_kernel::model::{Isolation, IsolationInfo};
use moorline_kernel::port::{LogCommand, Records};

use super::environment::{Environment, Found, Uplinks};
use super::launch::Disk;
use super::listening::DefaultPort;
use super::protections::{Asked, Remembered};
use super::settings_file;
use super::state_dir::StateDir;
use super::{Node, NodeBuilder};
use crate::blobs::BlobStore;
use crate::client::protocol::Password;
use crate::files::peer_watch::PeerWatch;
use crate::files::token;
use crate::kernel_io::{self, Inbox, Inputs};
use crate::logs::Shipper;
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
    /// # Errors
    ///
    /// `invalid` for a mistake in the settings; `locked` if a node runs in the directory; `conflict` if that belongs to another
    /// role or key; `damaged` or `incompatible` if it cannot be read; `io` if an address is taken; and a refused token's own error.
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
            if let Some((token, has_a_seat)) = blocking(read).await? {
                self.settings.token = Some(token);
                self.settings.has_a_seat = has_a_seat;
            }
        }
        if let Some(file) =
            self.settings.cluster_secret_file.take().filter(|_| self.settings.cluster_secret.is_none())
        {
            self.settings.cluster_secret = Some(blocking(move || token::read_secret(&file)).await?);
        }
        self.validate()?;
        let (inbox, inputs) = kernel_io::inbox();
        let path = self.dir.clone();
        let given = self.identity.take();
        let (dir, identity, remembered, was_controller) = blocking(move || {
            let dir = StateDir::lock(&path)?;
            let identity = dir.identity_or(given)?;
            let was_controller = dir.is_a_controllers()?;
            let remembered = Remembered::read(&dir.path)?;
            Ok::<_, Error>((dir, identity, remembered, was_controller))
        })
        .await?;
        // A member never founds a cluster by itself, whichever way it was built.
        let is_member = !self.settings.members.is_empty();
        let controller = if is_member { was_controller } else { self.controller };
        self.controller = controller;
        let mut machine = blocking(machine::facts).await;
        let protections = remembered.restore(Asked {
            settings: &mut self.settings,
            lifted: &self.lifted,
            controller: controller || is_member,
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
        let name = self.settings.facts(machine.clone()).name;
        let shipper = self
            .settings
            .ship_logs
            .clone()
            .map(|sink| Shipper::start(sink, name, dir.path.join("logs")))
            .transpose()?;
        let options = ProcessOptions {
            run_as: self.settings.run_as.clone(),
            min_isolation: self.settings.min_isolation.unwrap_or(Isolation::None),
            adopt_under: self.settings.adopt_under.clone(),
            mesh: Some(mesh.clone()),
            password: Some(Password::of(&identity)),
            code: self.settings.facts(machine.clone()).code,
            shipper: shipper.clone(),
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
        let unpacker = processes.unpacker();
        let sender = inbox.clone();
        let disk = blocking(move || {
            let (blob_store, blobs) = BlobStore::open(&artifact_dirs.state, sender);
            let holdings =
                volume_dirs.holdings().map_err(io_error("cannot tell which volumes this host has"))?;
            Ok::<_, Error>(Disk {
                mesh,
                volume_dirs,
                found: Found { packages: artifact_dirs.packages(), blobs, holdings },
                artifact_dirs,
                blob_store,
                unpacker,
                shipper,
            })
        })
        .await?;

        let site = dir.site()?;
        let memory_is_short = Arc::<AtomicBool>::default();
        let environment = Environment {
            site,
            identity: identity.clone(),
            entropy: crate::sys::random()?,
            clock: Arc::new(machine::now),
            sampler: machine::sampler(store.free(), machine.capacity.memory, memory_is_short.clone()),
            machine,
            memory_is_short,
            simulation: None,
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
            let default_port = DefaultPort::of(
                &settings,
                by_default && (settings.discovers() || !dials_out || log_start.is_some()),
            );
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
            let network = match default_port {
                Some(port) => port.listen(protections.listen()?, listen).await?,
                None => listen(settings.listen).await?,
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
            || self.settings.cluster_secret_file.is_some()
            || self.identity.is_some()
        {
            return Err(ErrorCode::Invalid
                .with("a simulated node has no admin socket, reads no files, and is given its key"));
        }
        let connect = |_, log_start| async move {
            let mut uplinks = uplinks;
            // The simulator cannot tell from the store that a member stopped between founding and opening its log.
            if let Some(LogStart { applied, founders, joining: true }) = log_start {
                uplinks.log.submit(LogCommand::Open { applied, founders });
            }
            Ok(uplinks)
        };
        self.launch(environment, inbox, connect, None).await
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
        } else if settings.members.is_empty() && (self.needs_members || settings.cluster_secret.is_some()) {
            "a member needs the list of `members`".into()
        } else if !settings.members.is_empty() && settings.cluster_secret.is_none() {
            "a member needs the cluster secret; `moorline cluster-secret` makes one".into()
        } else if !settings.members.is_empty()
            && (!settings.controllers.is_empty() || settings.token.is_some())
        {
            "a member finds its controllers by the list, and takes no token".into()
        } else if !self.controller && settings.members.is_empty() && settings.no_host {
            "only a controller can do without a host".into()
        } else {
            return settings.member().map_or(Ok(()), |member| member.validate());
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
