//! From an assignment to what its keeper is told: its command, its variables, its user, its walls and its limits.

use std::borrow::Cow;
use std::collections::BTreeMap;
use std::env::consts::{ARCH, OS};
use std::ffi::OsString;
use std::io;
use std::path::{Path, PathBuf};

use moorline_kernel::base::{Error, ErrorCode, NodeId};
use moorline_kernel::model::{Isolation, IsolationInfo, Ports, RestartPolicy, Template};
use moorline_kernel::port::Launch;

use super::abilities::Abilities;
use super::container::Contained;
use super::environment::{PATH, UNBUFFERED, secrets};
use super::keeper::Keeper;
use super::keeper::launch_spec::{Account, Bounds, Dirs, Ids, LaunchSpec, Program, Published, Walls};
use super::layout::Layout;
use super::{accounts, strays};
use crate::client::protocol::Password;
use crate::runtime::ProcessOptions;
use crate::runtime::launch::{Prepared, Values, volume_path};

const LOCALE: &str = if cfg!(target_os = "macos") { "en_US.UTF-8" } else { "C.UTF-8" };

/// What is the same for every process of a host.
#[derive(Debug)]
pub(super) struct Recipe {
    layout: Layout,
    node: NodeId,
    abilities: Abilities,
    own: Account,
    /// With the name that the host's owner gave.
    run_as: Option<(String, Account)>,
    /// Where other instances' adopted volumes are.
    adopt_under: Option<PathBuf>,
    path: OsString,
    locale: String,
    password: Option<Password>,
}

impl Recipe {
    /// This blocks.
    pub fn new(
        layout: Layout,
        node: NodeId,
        keeper: Option<&Keeper>,
        options: &ProcessOptions,
    ) -> Result<Self, Error> {
        let own = accounts::current();
        let run_as = options
            .run_as
            .clone()
            .map(|name| accounts::find(&name).map(|found| (name, found)))
            .transpose()?;
        if own.uid != 0 && run_as.as_ref().is_some_and(|(_, account)| account.uid != own.uid) {
            return Err(
                ErrorCode::Invalid.with("only a node that runs as root can run processes as another user")
            );
        }
        let abilities = keeper
            .map(|keeper| Abilities::probe(keeper, layout.state(), run_as.is_some()))
            .unwrap_or_default();
        let is_utf8 = |locale: &String| locale.to_ascii_lowercase().replace('-', "").ends_with(".utf8");
        let adopt_under = options.adopt_under.as_ref().and_then(|dir| dir.canonicalize().ok());
        Ok(Self {
            layout,
            node,
            abilities,
            own,
            run_as,
            password: options.password.clone(),
            adopt_under: adopt_under.filter(|dir| dir.parent().is_some()),
            path: std::env::var_os("PATH").unwrap_or_else(|| PATH.into()),
            locale: std::env::var("LANG").ok().filter(is_utf8).unwrap_or_else(|| LOCALE.into()),
        })
    }

    pub fn isolation(&self) -> IsolationInfo {
        let named = self.run_as.as_ref().map(|(name, _)| name);
        self.abilities.info(named.or((self.own.uid != 0).then_some(&self.own.name)).cloned())
    }

    /// The user of `--run-as`, unless that is the node's own.
    pub fn run_as(&self) -> Option<&Account> {
        self.run_as.as_ref().map(|(_, account)| account).filter(|account| account.uid != self.own.uid)
    }

    pub fn container_ids(&self) -> Option<Ids> {
        self.abilities.layers.containers
    }

    pub fn is_root(&self) -> bool {
        self.own.uid == 0
    }

    pub fn cgroup(&self, fence: moorline_kernel::model::Fence) -> Option<PathBuf> {
        Some(self.abilities.cgroups.as_ref()?.join(format!("instance-{fence}")))
    }

    /// What placeholders stand for.
    pub fn values<'a>(&self, launch: &'a Launch, ports: &'a Ports) -> Values<'a> {
        if let Some(container) = Contained::of(launch) {
            return container.values(ports);
        }
        let package = self.layout.package(&launch.assignment).map(|dir| dir.to_string_lossy().into_owned());
        Values { ports: Cow::Borrowed(ports), volumes: Cow::Borrowed(&launch.volumes), package }
    }

    /// This blocks, if it has to look up a user.
    pub fn launch_spec(&self, launch: &Launch, ports: Ports) -> io::Result<LaunchSpec> {
        let Launch { run, assignment, .. } = launch;
        let template = &assignment.template;
        let settings = template.process();
        let account = self.account(launch)?;
        let walls = (launch.isolation > Isolation::None).then(|| self.walls(launch, &ports));
        let values = self.values(launch, &ports);
        let Prepared { args, env, .. } = Prepared::new(launch, &values);
        let mut variables = self.own_variables(launch, &values.ports);
        if template.container().is_none() {
            variables.extend(self.usual_variables(launch, account.as_ref().unwrap_or(&self.own)));
            variables.extend(env.into_iter().map(|(key, value)| (key, value.into())));
            for variable in secrets(launch, true).into_keys() {
                variables.insert(variable.clone(), self.layout.secret(run.fence, &variable).into());
            }
        }
        let scratch =
            [self.layout.home(run.fence), self.layout.tmp(run.fence), self.layout.cache_of(assignment)];
        let mut spec = LaunchSpec {
            run: *run,
            bounds: Bounds {
                memory: template.memory_limit,
                limits: settings.limits,
                cgroup: self.cgroup(run.fence).map(Into::into),
                scratch: scratch.into_iter().chain(self.layout.claim(assignment)).map(Into::into).collect(),
                volumes: volumes(launch).collect(),
                default_pids: walls.as_ref().map(|_| self.abilities.default_pids),
            },
            program: Program {
                args: self.command(launch, args),
                env: variables,
                secrets: secrets(launch, false),
                home: self.layout.home(run.fence).into(),
                account,
                capabilities: settings.confinement.capabilities.iter().cloned().collect(),
                proxies: template
                    .local_proxies()
                    .filter_map(|(name, _)| Some((name.clone(), *ports.get(&name)?)))
                    .collect(),
                walls,
            },
            ports,
            stop_signal: settings.stop_signal,
            grace: template.stop_grace,
            lease: launch.lease,
            stays: template.restart.policy == RestartPolicy::Always,
            attached: None,
            dirs: Some(Dirs {
                instance: self.layout.instance(run.fence).into(),
                logs: self.layout.logs(run.fence).into(),
            }),
        };
        if let Some(container) = Contained::of(launch) {
            let ids = self.container_ids().ok_or_else(|| io::Error::other("this host runs no containers"))?;
            container.adapt(&mut spec, &self.layout, ids)?;
        }
        Ok(spec)
    }

    /// `None` is the node's own. The kernel has seen to it that a `user` is allowed here.
    fn account(&self, launch: &Launch) -> io::Result<Option<Account>> {
        let layers = self.abilities.layers;
        let confined = launch.isolation > Isolation::None;
        let account = match (&self.run_as, &launch.assignment.template.process().confinement.user) {
            _ if !self.is_root() => return Ok(None),
            (Some((_, account)), _) => account.clone(),
            (None, Some(user)) => accounts::find(user).map_err(io::Error::other)?,
            (None, None) if confined && layers.uid => accounts::own(&Layout::key_of(&launch.assignment)),
            (None, None) => return Ok(None),
        };
        if confined && account.uid == 0 && !layers.namespaces && layers.landlock == 0 {
            return Err(io::Error::other(
                "this host confines only by a change of user, so its `user` cannot be root",
            ));
        }
        Ok(Some(account).filter(|account| account.uid != 0))
    }

    fn command(&self, launch: &Launch, mut args: Vec<String>) -> Vec<String> {
        let template = &launch.assignment.template;
        let Some((package, dir)) = template.package.as_ref().zip(self.layout.package(&launch.assignment))
        else {
            return args;
        };
        if !template.process().own_command {
            args.insert(0, package.head.entry(OS, ARCH).cloned().unwrap_or_default());
        } else if !args[0].contains('/') {
            return args;
        }
        args[0] = dir.join(&args[0]).to_string_lossy().into_owned();
        args
    }

    /// Those that the workload's own go over.
    fn usual_variables(&self, launch: &Launch, account: &Account) -> BTreeMap<String, OsString> {
        let run = launch.run;
        let layout = &self.layout;
        let mut all = BTreeMap::new();
        let mut set = |key: &str, value: OsString| _ = all.insert(key.to_owned(), value);
        set("PATH", self.path.clone());
        set("HOME", layout.home(run.fence).into());
        set("USER", account.name.clone().into());
        set("LOGNAME", account.name.clone().into());
        set("SHELL", account.shell.clone().into());
        set("LANG", self.locale.clone().into());
        set(UNBUFFERED, "1".into());
        if launch.isolation > Isolation::None {
            set(
                "TMPDIR",
                if self.abilities.layers.namespaces { "/tmp".into() } else { layout.tmp(run.fence).into() },
            );
        }
        all
    }

    /// Those that begin with `MOORLINE_`.
    fn own_variables(&self, launch: &Launch, ports: &Ports) -> BTreeMap<String, OsString> {
        let Launch { run, assignment, .. } = launch;
        let layout = &self.layout;
        let mut all = BTreeMap::new();
        let mut set = |key: &str, value: OsString| _ = all.insert(key.to_owned(), value);
        set("MOORLINE_WORKLOAD", assignment.workload.to_string().into());
        set("MOORLINE_REPLICA", assignment.replica.to_string().into());
        set("MOORLINE_NODE", self.node.to_string().into());
        set("MOORLINE_FENCE", run.fence.to_string().into());
        set("MOORLINE_CACHE", layout.cache_of(assignment).into());
        set("MOORLINE_INGRESS_FILE", layout.ingress(run.fence).into());
        set(strays::VARIABLE, layout.instance(run.fence).into());
        if let Some(dir) = layout.package(assignment) {
            set("MOORLINE_PACKAGE", dir.into());
        }
        if let Some(attempt) = &assignment.attempt {
            set("MOORLINE_JOB", attempt.job.to_string().into());
            set("MOORLINE_ATTEMPT", attempt.number.to_string().into());
            set("MOORLINE_INPUT", layout.artifacts().input(run.fence).into());
            set("MOORLINE_OUTPUT", layout.artifacts().output(run.fence).into());
            if attempt.after.is_some() {
                set("MOORLINE_AFTER", layout.artifacts().after(run.fence).into());
            }
            if let Some(slot) = attempt.scheduled_ms {
                set("MOORLINE_SCHEDULED_MS", slot.to_string().into());
            }
        }
        if let Some(config) = &assignment.template.config {
            set("MOORLINE_CONFIG", config.into());
        }
        if let Some((password, port)) = self.password.as_ref().zip(ports.get(Template::PLANE_PROXY)) {
            set(
                "MOORLINE_PLANE",
                format!("{}@127.0.0.1:{port}", password.for_instance(run.fence).expose()).into(),
            );
        }
        for (name, port) in ports {
            set(&format!("MOORLINE_PORT_{}", name.as_variable()), port.to_string().into());
        }
        for volume in &launch.volumes {
            set(&format!("MOORLINE_VOLUME_{}", volume.name.as_variable()), volume_path(volume).into());
        }
        all
    }

    fn walls(&self, launch: &Launch, ports: &Ports) -> Walls {
        let Launch { run, assignment, .. } = launch;
        let layout = &self.layout;
        let template = &assignment.template;
        let strict = launch.isolation == Isolation::Strict;
        let own =
            [layout.home(run.fence), layout.cache_of(assignment)].into_iter().chain(layout.claim(assignment));
        let declared = template.ports.keys().filter_map(|name| ports.get(name).copied());
        Walls {
            strict,
            layers: self.abilities.layers,
            state: layout.state().into(),
            hidden: self.adopt_under.iter().map(Into::into).collect(),
            readable: [layout.instance(run.fence)]
                .into_iter()
                .chain(layout.package(assignment))
                .map(Into::into)
                .collect(),
            own: own.map(Into::into).chain(volumes(launch)).collect(),
            writable: template.process().confinement.writable.iter().map(Into::into).collect(),
            tmp: Some(layout.tmp(run.fence).into()),
            socket: Some(layout.instance(run.fence).join(super::keeper::protocol::SOCKET).into()),
            shared_memory: template.memory_limit,
            gpus: assignment.gpus.iter().map(|slice| slice.device.to_string()).collect(),
            published: declared
                .filter(|_| strict)
                .map(|port| Published { outer: port, inner: port, is_public: true })
                .collect(),
            beside: None,
            container: None,
        }
    }
}

fn volumes(launch: &Launch) -> impl Iterator<Item = OsString> {
    launch.volumes.iter().map(|volume| Path::new(volume_path(volume)).into())
}
