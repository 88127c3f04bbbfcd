//! What differs for a process that runs from an image: where it finds things, and what its keeper is told.
//!
//! ```text
//! /moorline/given          config files, secrets and the ingress file
//! /moorline/cache          MOORLINE_CACHE
//! /moorline/job            a job's input and output
//! /moorline/volumes/NAME   a volume that has no path of its own
//! ```

use std::borrow::Cow;
use std::collections::{BTreeMap, BTreeSet};
use std::env::consts::ARCH;
use std::ffi::OsString;
use std::io;
use std::net::{Ipv4Addr, SocketAddrV4};
use std::path::{Path, PathBuf};

use moorline_kernel::base::Name;
use moorline_kernel::model::{self, Isolation, Ports, Template, Variant, VolumeAssignment};
use moorline_kernel::port::Launch;

use super::given::{self, Given};
use super::image_files::{self, Devices};
use super::keeper::launch_spec::{Bind, BindKind, Container, Ids, LaunchSpec, Published, Walls};
use super::layout::Layout;
use super::{environment, strays};
use crate::runtime::launch::{Prepared, Values, volume_path};

const RESOLVER_FILES: [&str; 2] = ["etc/hosts", "etc/resolv.conf"];

/// One run of a container.
#[derive(Clone, Copy)]
pub(super) struct Contained<'a> {
    launch: &'a Launch,
    template: &'a Template,
    container: &'a model::Container,
}

fn own(name: &str) -> PathBuf {
    Path::new(model::Container::OWN).join(name)
}

impl<'a> Contained<'a> {
    pub fn of(launch: &'a Launch) -> Option<Self> {
        let template = &*launch.assignment.template;
        Some(Self { launch, template, container: template.container()? })
    }

    /// What placeholders stand for inside it. `ports` are the host's.
    pub fn values(self, ports: &Ports) -> Values<'a> {
        let inner = |(name, outer): (&Name, &u16)| {
            (name.clone(), self.template.ports.get(name).copied().flatten().unwrap_or(*outer))
        };
        let mounted = |volume: &VolumeAssignment| VolumeAssignment {
            path: Some(self.mount_point(&volume.name).to_string_lossy().into()),
            ..volume.clone()
        };
        Values {
            ports: Cow::Owned(ports.iter().map(inner).collect()),
            volumes: self.launch.volumes.iter().map(mounted).collect(),
            package: None,
        }
    }

    /// Writes what it is given, but for its config files. This blocks.
    pub fn give(self, layout: &Layout) -> io::Result<()> {
        let fence = self.launch.run.fence;
        let given = Given(layout.given(fence));
        for (variable, value) in environment::secrets(self.launch, true).iter() {
            given.put(&given::secret(variable), value)?;
        }
        let texts = match self.launch.isolation {
            Isolation::Strict => [self.private_hosts().into_bytes(), Vec::new()],
            _ => RESOLVER_FILES.map(|name| std::fs::read(Path::new("/").join(name)).unwrap_or_default()),
        };
        for (name, text) in RESOLVER_FILES.iter().zip(texts) {
            given.put(name.as_ref(), &text)?;
        }
        given.follow_ingress(&layout.ingress(fence))
    }

    /// Turns what an ordinary process would be told into this one's. `spec` has only Moorline's own variables, as the host
    /// sees them. This blocks.
    pub fn adapt(self, spec: &mut LaunchSpec, layout: &Layout, ids: Ids) -> io::Result<()> {
        let variant = self
            .template
            .variant(ARCH)
            .ok_or_else(|| io::Error::other("its image is for another machine"))?;
        let layers = layout.artifacts().layers(variant);
        let (mut account, home) =
            image_files::account(&layers, self.container.user.as_ref().unwrap_or(&variant.config.user))?;
        let gpus = Vec::from_iter(self.launch.assignment.gpus.iter().map(|slice| slice.device.to_string()));
        let mut devices = if gpus.is_empty() { Devices::default() } else { image_files::devices(&gpus)? };
        if ids == Ids::Root {
            account.groups.append(&mut devices.groups);
        }
        let workdir = Path::new("/").join(self.container.workdir.as_ref().unwrap_or(&variant.config.workdir));
        let values = self.values(&spec.ports);
        let Prepared { args, env, .. } = Prepared::new(self.launch, &values);

        let program = &mut spec.program;
        let ours = std::mem::take(&mut program.env);
        program.env.extend([("PATH".into(), environment::PATH.into()), ("HOME".into(), home.into())]);
        program.env.insert(environment::UNBUFFERED.into(), "1".into());
        let theirs =
            variant.config.env.iter().chain(&devices.env).filter_map(|variable| variable.split_once('='));
        program.env.extend(theirs.map(|(key, value)| (key.to_owned(), value.into())));
        // It sees only its own GPUs, under numbers of its own.
        let env = env.into_iter().filter(|(key, _)| key != Template::DEVICES);
        program.env.extend(env.map(|(key, value)| (key, value.into())));
        let binds = self.binds(layout);
        program.env.extend(self.variables(ours, &binds));
        program.args = self.command(variant, args);
        program.home = workdir.clone().into();

        let walls = program.walls.take().expect("a container is confined");
        let published = |(name, number): (&Name, Option<u16>)| Published {
            outer: spec.ports[name],
            inner: values.ports[name],
            is_public: number.is_some() || !self.template.has_private_ports(),
        };
        let container = Container {
            ids,
            user: (account.uid, account.gid),
            layers,
            scratch: layout.home(self.launch.run.fence),
            binds: binds.into_iter().chain(devices.binds).collect(),
            directories: variant.config.volumes.iter().map(PathBuf::from).collect(),
            links: self.links(&workdir),
            targets: self.targets().into_iter().map(|(proxy, _, address)| (proxy, address)).collect(),
            hooks: devices.hooks,
        };
        program.walls = Some(Walls {
            strict: walls.strict,
            layers: walls.layers,
            shared_memory: walls.shared_memory,
            published: self.template.host_ports().filter(|_| walls.strict).map(published).collect(),
            container: Some(container),
            ..Walls::default()
        });
        program.account = (ids != Ids::One).then_some(account);
        spec.stop_signal = self.container.stop_signal(variant).map_err(io::Error::other)?;
        Ok(())
    }

    fn command(self, variant: &Variant, args: Vec<String>) -> Vec<String> {
        let config = &variant.config;
        match self.template.process().own_command {
            true => args,
            false => {
                [&config.entry_point[..], if args.is_empty() { &config.command } else { &args }].concat()
            }
        }
    }

    fn mount_point(self, volume: &Name) -> PathBuf {
        self.container.volume_paths.get(volume).map_or_else(|| own("volumes").join(&**volume), PathBuf::from)
    }

    fn secret_path(self, variable: &str) -> PathBuf {
        self.container
            .secret_paths
            .get(variable)
            .map_or_else(|| own("given").join(given::secret(variable)), PathBuf::from)
    }

    fn binds(self, layout: &Layout) -> Vec<Bind> {
        let assignment = &self.launch.assignment;
        let bind = |source, target, kind| Bind { source, target, kind };
        let mut binds = vec![
            bind(layout.given(assignment.fence), own("given"), BindKind::ReadOnly),
            bind(layout.cache_of(assignment), own("cache"), BindKind::Cache),
        ];
        binds.extend(layout.claim(assignment).map(|dir| bind(dir, own("job"), BindKind::Claim)));
        for volume in &self.launch.volumes {
            binds.push(bind(volume_path(volume).into(), self.mount_point(&volume.name), BindKind::Volume));
        }
        binds
    }

    /// The workload's own come last, and so go over the host's.
    fn links(self, workdir: &Path) -> Vec<(PathBuf, PathBuf)> {
        let resolver = RESOLVER_FILES.iter().map(|name| (Path::new("/").join(name), name.into()));
        let files = self.template.process().files.keys().map(|path| (workdir.join(path), given::file(path)));
        let secrets =
            self.container.secret_paths.iter().map(|(variable, path)| (path.into(), given::secret(variable)));
        resolver
            .chain(files)
            .chain(secrets)
            .map(|(path, name): (_, PathBuf)| (path, own("given").join(name)))
            .collect()
    }

    fn variables(self, mut all: BTreeMap<String, OsString>, binds: &[Bind]) -> BTreeMap<String, OsString> {
        for (_, value) in all.iter_mut().filter(|(key, _)| *key != strays::VARIABLE) {
            let inside =
                |bind: &Bind| Some(bind.target.join(Path::new(value).strip_prefix(&bind.source).ok()?));
            if let Some(path) = binds.iter().find_map(inside) {
                *value = PathBuf::from_iter(path.components()).into();
            }
        }
        all.insert("MOORLINE_INGRESS_FILE".into(), own("given").join(given::INGRESS).into());
        all.insert("MOORLINE_IMAGE".into(), self.container.image.full_name().into());
        for (variable, _) in self.template.secrets.iter().filter(|(_, secret)| secret.file) {
            all.insert(variable.clone(), self.secret_path(variable).into());
        }
        all
    }

    /// Each local proxy that also answers under its target's name and port, with that name and its address.
    fn targets(self) -> Vec<(Name, &'a Name, SocketAddrV4)> {
        let workloads = BTreeSet::from_iter(self.template.connects_to.iter().map(|target| &target.workload));
        let mut taken = BTreeSet::new();
        let mut targets = Vec::new();
        for (proxy, target) in
            self.template.local_proxies().filter(|_| self.launch.isolation == Isolation::Strict)
        {
            if let Some((target, port)) = target.zip(self.container.target_ports.get(&proxy)) {
                let number = workloads.range::<&Name, _>(..=&target.workload).count() as u8;
                let address = SocketAddrV4::new(Ipv4Addr::new(10, 0, 1, number), *port);
                // `db` and `db:pg` may be the same.
                targets.extend(taken.insert(address).then_some((proxy, &target.workload, address)));
            }
        }
        targets
    }

    fn private_hosts(self) -> String {
        let machine = rustix::system::uname().nodename().to_string_lossy().into_owned();
        let named =
            BTreeMap::from_iter(self.targets().into_iter().map(|(_, name, address)| (*address.ip(), name)));
        let targets: String = named.iter().map(|(address, name)| format!("{address} {name}\n")).collect();
        let is_taken = named.values().any(|name| ***name == *machine);
        format!("{targets}127.0.0.1 localhost {}\n::1 localhost\n", if is_taken { "" } else { &machine })
    }
}
