//! What an instance is made from.

use std::collections::{BTreeMap, BTreeSet};
use std::sync::Arc;
use std::time::Duration;

use minicbor::{Decode, Encode};
use serde::{Deserialize, Serialize};

use super::{
    Barred, Blob, Cached, CodePolicy, Constraint, Container, Facts, GpuAsk, Image, Isolation, PackageRef,
    Placeholder, Placement, Ports, ProcessSettings, Profile, Resources, Revocation, RuntimeKind, SLOT,
    SecretName, SecretUse, Submittable, Target, Tier, Topic, Unsuited, Variant,
};
use crate::base::{Name, NodeId};
use crate::format::{Level, numbered};

/// The part of a workload that its instances are made from. Changing it starts a rollout.
#[derive(Clone, Debug, PartialEq, Eq, Encode, Decode)]
pub struct Template {
    #[n(0)]
    pub runtime: RuntimeKind,
    /// If there is one, a process runs its entry point, and `args` follow that.
    #[cbor(n(1), with = "numbered::shared_option", has_nil)]
    pub package: Option<Arc<PackageRef>>,
    #[n(2)]
    pub args: Vec<String>,
    #[n(3)]
    pub env: BTreeMap<String, String>,
    /// By variable.
    #[n(4)]
    pub secrets: BTreeMap<String, SecretUse>,
    /// A port without a number is chosen by the host.
    #[n(5)]
    pub ports: BTreeMap<Name, Option<u16>>,
    #[n(6)]
    pub volumes: BTreeSet<Name>,
    #[n(7)]
    pub connects_to: BTreeSet<Target>,
    #[n(8)]
    pub resources: Resources,
    #[n(9)]
    pub gpu: Option<GpuAsk>,
    #[n(10)]
    pub memory_limit: Option<u64>,
    #[n(11)]
    pub placement: Placement,
    #[n(12)]
    pub exclusive: bool,
    /// The cluster's setting applies if this is absent.
    #[n(13)]
    pub lease: Option<Duration>,
    #[n(14)]
    pub restart: Restart,
    #[n(15)]
    pub stop_grace: Duration,
    #[n(16)]
    pub readiness: Option<Box<Check>>,
    #[n(17)]
    pub liveness: Option<Box<Check>>,
    /// Absent for other runtimes, and in what release 1 stored, which so keeps its hashes and runs unconfined.
    #[n(18)]
    pub process: Option<Box<ProcessSettings>>,
    /// Never empty.
    #[n(19)]
    pub may_submit: Option<BTreeSet<Submittable>>,
    /// As JSON.
    #[n(20)]
    pub config: Option<String>,
    /// It runs actors, whose keys are divided among this many replicas.
    #[n(21)]
    pub shards: Option<u32>,
    /// It is the job that the leader has made of its workload's `update.before`.
    #[n(22)]
    pub precedes_update: Option<bool>,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq, Encode, Decode)]
pub struct Restart {
    #[n(0)]
    pub policy: RestartPolicy,
    /// The pause after a first failure. It doubles with each further one.
    #[n(1)]
    pub backoff: Duration,
    #[n(2)]
    pub max_backoff: Duration,
}

/// When a host starts an instance again after it ends.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize, Encode, Decode)]
#[cbor(flat)]
#[serde(rename_all = "kebab-case")]
#[non_exhaustive]
pub enum RestartPolicy {
    /// However it ended.
    #[n(0)]
    Always,
    /// Unless it succeeded.
    #[n(1)]
    OnFailure,
    /// Not at all.
    #[n(2)]
    Never,
}

#[derive(Clone, Debug, PartialEq, Eq, Encode, Decode)]
pub struct Check {
    #[n(0)]
    pub probe: Probe,
    #[n(1)]
    pub interval: Duration,
    #[n(2)]
    pub timeout: Duration,
    /// Failures in a row that change the verdict.
    #[n(3)]
    pub failures: u32,
    /// Failures do not count for this long after a start, unless a check has already passed.
    #[n(4)]
    pub start_grace: Duration,
}

#[derive(Clone, Debug, PartialEq, Eq, Encode, Decode)]
#[cbor(flat)]
pub enum Probe {
    #[n(0)]
    Command(#[n(0)] Vec<String>),
    /// `port` is the name of one of the workload's ports, or a number.
    #[n(1)]
    Tcp {
        #[n(0)]
        port: Name,
    },
    #[n(2)]
    Http {
        #[n(0)]
        port: Name,
        #[n(1)]
        path: String,
    },
    /// The task's own word.
    #[n(3)]
    Reported,
}

impl Template {
    /// The variable that tells an instance its devices.
    pub const DEVICES: &str = "CUDA_VISIBLE_DEVICES";

    /// The name of the loopback port at which a process submits its jobs.
    pub const PLANE_PROXY: &str = "moorline.plane";

    /// The name of the port under which a shard is called.
    pub const ACTOR_PORT: &str = "actors";

    /// With every setting at its default.
    pub fn new(runtime: RuntimeKind) -> Self {
        let secs = Duration::from_secs;
        Self {
            process: (runtime == RuntimeKind::Process).then(Box::default),
            runtime,
            package: None,
            args: Vec::new(),
            env: BTreeMap::new(),
            secrets: BTreeMap::new(),
            ports: BTreeMap::new(),
            volumes: BTreeSet::new(),
            connects_to: BTreeSet::new(),
            resources: Resources::default(),
            gpu: None,
            memory_limit: None,
            placement: Placement::default(),
            exclusive: false,
            lease: None,
            restart: Restart { policy: RestartPolicy::Always, backoff: secs(1) / 2, max_backoff: secs(60) },
            stop_grace: secs(10),
            readiness: None,
            liveness: None,
            may_submit: None,
            config: None,
            shards: None,
            precedes_update: None,
        }
    }

    /// The level that the controllers must have to store it, and a host to run it. The pattern names every field, so
    /// that none can be added without a decision here.
    pub fn level(&self) -> Level {
        let Self {
            runtime: _,
            package: _,
            args: _,
            env: _,
            secrets: _,
            ports: _,
            volumes: _,
            connects_to: _,
            resources: Resources { cpu_millis: _, memory: _, custom: _ },
            gpu: None | Some(GpuAsk { count: _, millis: _, memory: _, models: _ }),
            memory_limit: _,
            placement:
                Placement {
                    min_tier: _,
                    require: _,
                    prefer: _,
                    host: _,
                    together_with: _,
                    apart_from: _,
                    spread: _,
                    spread_group: _,
                    strategy: _,
                },
            exclusive: _,
            lease: _,
            restart: Restart { policy: _, backoff: _, max_backoff: _ },
            stop_grace: _,
            readiness,
            liveness: _,
            // Every node that speaks the present protocol knows these.
            process: _,
            may_submit: _,
            config: _,
            shards: _,
            precedes_update: _,
        } = self;
        let (None | Some(Check { probe: _, interval: _, timeout: _, failures: _, start_grace: _ })) =
            readiness.as_deref();
        Level::FIRST
    }

    pub fn set_runtime(&mut self, runtime: RuntimeKind) {
        self.process.take_if(|settings| runtime != RuntimeKind::Process && *settings == Box::default());
        self.runtime = runtime;
    }

    pub fn process(&self) -> &ProcessSettings {
        self.process.as_deref().unwrap_or(ProcessSettings::UNCONFINED)
    }

    pub fn process_mut(&mut self) -> &mut ProcessSettings {
        self.process.get_or_insert_default()
    }

    pub fn container(&self) -> Option<&Container> {
        self.process.as_ref()?.container.as_deref()
    }

    pub fn image(&self) -> Option<&Image> {
        self.container().map(|container| &*container.image)
    }

    /// Its image, for a Linux host of this architecture.
    pub fn variant(&self, arch: &str) -> Option<&Variant> {
        self.image()?.variants.get(arch)
    }

    /// Its package, or the layers of its image.
    pub fn code_blobs(&self) -> impl Iterator<Item = Blob> {
        let layers = self.image().into_iter().flat_map(Image::layers).map(|layer| layer.blob);
        self.package.iter().map(|package| package.blob).chain(layers)
    }

    /// What it needs in the cache of a host with this architecture.
    pub fn cached<'a>(&'a self, arch: &str) -> impl Iterator<Item = Cached> + use<'a> {
        let layers = self.variant(arch).into_iter().flat_map(Variant::cached);
        self.package.as_deref().map(Cached::from).into_iter().chain(layers)
    }

    /// Any one of these ends it.
    pub fn revocations(&self) -> impl Iterator<Item = Revocation> {
        let of_image = self.image().into_iter().flat_map(Image::revocations);
        self.package.iter().flat_map(|package| package.revocations()).chain(of_image)
    }

    /// The level that a process names.
    pub fn isolation(&self) -> Option<Isolation> {
        self.process().confinement.isolation.filter(|_| self.runtime == RuntimeKind::Process)
    }

    /// The level that it runs under on that host.
    pub fn isolation_on(&self, facts: &Facts) -> Isolation {
        let least = if self.container().is_some() { Isolation::Standard } else { Isolation::None };
        self.process().confinement.level_on(facts.isolation()).max(least)
    }

    /// Whether a running instance can become the other without a restart: they differ at most in the text of files that
    /// change by a signal.
    pub fn reloads_to(&self, other: &Self) -> bool {
        let lasting = |template: &Self| {
            let mut template = template.clone();
            template.process_mut().clear_reloadable_text();
            template
        };
        let has_files = |template: &Self| !template.process().files.is_empty();
        self == other || (has_files(self) && has_files(other) && lasting(self) == lasting(other))
    }

    /// The targets whose ready instances its config files list.
    pub fn listed_backends(&self) -> BTreeSet<Target> {
        let files = self.process().files.values().filter(|file| file.template);
        let target = |found| if let Placeholder::Backend(name) = found { name.parse().ok() } else { None };
        files.flat_map(|file| Placeholder::all_in(&file.text)).filter_map(target).collect()
    }

    /// Whether an instance may end by itself, and so give its room back.
    pub fn is_finite(&self) -> bool {
        self.restart.policy != RestartPolicy::Always
    }

    /// Whether it names anything else in the ledger, which it may have to wait for.
    pub(crate) fn has_needs(&self) -> bool {
        !self.secrets.is_empty() || !self.volumes.is_empty()
    }

    /// Whether the numbers in `ports` are those of a private network, and not the host's.
    pub fn has_private_ports(&self) -> bool {
        self.container().is_some() && self.isolation() == Some(Isolation::Strict)
    }

    /// Each port with the number that it must have on its host, if any.
    pub fn host_ports(&self) -> impl Iterator<Item = (&Name, Option<u16>)> {
        let private = self.container().filter(|_| self.has_private_ports());
        self.ports.iter().map(move |(name, number)| {
            (name, private.map_or(*number, |container| container.published.get(name).copied()))
        })
    }

    pub fn fixed_ports(&self) -> impl Iterator<Item = u16> {
        self.host_ports().filter_map(|(_, number)| number)
    }

    /// An upper bound on the encoded size of an assignment made from this.
    pub fn weight(&self) -> usize {
        let text = |strings: &[String]| strings.iter().map(|s| s.len() + 4).sum::<usize>();
        let probe = |check: &Check| match &check.probe {
            Probe::Command(command) => text(command),
            Probe::Http { path, .. } => path.len(),
            Probe::Tcp { .. } | Probe::Reported => 0,
        };
        let Placement { require, prefer, spread, .. } = &self.placement;
        640 + text(&self.args)
            + self.process().weight()
            + self.config.as_ref().map_or(0, String::len)
            + self.may_submit.as_ref().map_or(0, |all| all.len() * (Name::MAX + 12))
            + self.package.as_ref().map_or(0, |package| package.weight())
            + self.env.iter().map(|(key, value)| key.len() + value.len() + 8).sum::<usize>()
            + self.secrets.keys().map(|key| key.len() + 2 * Name::MAX + 8).sum::<usize>()
            + (self.ports.len()
                + self.volumes.len()
                + 2 * self.connects_to.len()
                + self.resources.custom.len()
                + self.placement.names().count())
                * (Name::MAX + 12)
            + self.gpu.as_ref().map_or(0, |gpu| text(&gpu.models) + gpu.count as usize * (Name::MAX + 8))
            + require.iter().chain(prefer).map(Constraint::weight).sum::<usize>()
            + spread.as_ref().map_or(0, String::len)
            + self.readiness.iter().chain(&self.liveness).map(|check| probe(check)).sum::<usize>()
    }

    pub fn is_job(&self) -> bool {
        self.resources.custom.contains_key(&*SLOT)
    }

    /// What a job holds while it awaits its children, which may need its slot and its cores.
    pub(crate) fn while_waiting(&self) -> Self {
        let mut template = self.clone();
        template.resources.cpu_millis = 0;
        template.resources.custom.insert(SLOT.clone(), 0);
        template
    }

    /// The lowest tier that may run it, whatever less its placement asks for.
    pub fn min_tier(&self) -> Tier {
        self.placement.min_tier.max(if self.secrets.is_empty() { Tier::Paired } else { Tier::Pinned })
    }

    /// The variable of a secret, which a config file may name by that or by the secret's own name.
    pub fn secret_variable(&self, name: &str) -> Option<&String> {
        let by_name = || self.secrets.iter().find(|(_, secret)| secret.name.to_string() == name);
        self.secrets.get_key_value(name).or_else(by_name).map(|(variable, _)| variable)
    }

    pub fn secret_names(&self) -> impl Iterator<Item = &SecretName> {
        self.secrets.values().map(|secret| &secret.name)
    }

    /// The loopback ports that lead to its targets, and one without a target if it is a process that may submit jobs. A task has
    /// none, since it can open streams itself.
    pub fn local_proxies(&self) -> impl Iterator<Item = (Name, Option<&Target>)> {
        let wanted = !matches!(self.runtime, RuntimeKind::Task(..));
        let targets = self
            .connects_to
            .iter()
            .filter(move |_| wanted)
            .map(|target| (Name::lossy(&target.proxy()), Some(target)));
        let submits = self.runtime == RuntimeKind::Process && self.may_submit.is_some();
        targets.chain(submits.then(|| (Name::lossy(Self::PLANE_PROXY), None)))
    }

    /// Whether it serves other workloads, or calls them.
    pub(crate) fn is_connected(&self) -> bool {
        !self.ports.is_empty() || !self.connects_to.is_empty()
    }

    /// Those of an instance's ports that others may reach.
    pub(crate) fn exposed(&self, ports: &Ports) -> Ports {
        ports
            .iter()
            .filter(|(name, _)| self.ports.contains_key(*name))
            .map(|(name, port)| (name.clone(), *port))
            .collect()
    }

    /// The topics under which an instance is listed as a caller.
    pub(crate) fn calls(&self) -> impl Iterator<Item = Topic> {
        self.connects_to.iter().map(|target| Topic::Callers(target.workload.clone()))
    }

    /// Whether it may have a host run code that is not in its package: a command, a check's, or what a config
    /// file or a variable such as `LD_PRELOAD` brings in.
    pub(crate) fn is_bare(&self) -> bool {
        let mut checks = self.readiness.iter().chain(&self.liveness);
        let mut variables = self.env.keys().chain(self.secrets.keys());
        self.runtime == RuntimeKind::Process
            && self.package.as_ref().is_none_or(|package| {
                self.process().own_command
                    || !self.process().files.is_empty()
                    || checks.any(|check| matches!(check.probe, Probe::Command(_)))
                    || variables.any(|key| !package.head.variables.contains(key))
            })
    }

    /// Whether [`barred_from`](Self::barred_from) says the same of both, for every host.
    pub(crate) fn is_barred_like(&self, other: &Self) -> bool {
        self.package == other.package
            && self.image() == other.image()
            && self.is_bare() == other.is_bare()
            && self.process().own_command == other.process().own_command
            && self.process().confinement == other.process().confinement
    }

    /// It takes the signatures to be true.
    pub(crate) fn barred_from(&self, facts: &Facts) -> Option<Barred> {
        let CodePolicy { signers, packages_only, cache, no_exec: _ } = &facts.code;
        if *packages_only && self.is_bare() {
            return Some(Barred::Bare);
        }
        if self.runtime == RuntimeKind::Process
            && let Some(why) = self.process().confinement.barred_from(facts.isolation())
        {
            return Some(why);
        }
        if self.container().is_some() {
            return self.image_barred_from(facts);
        }
        let package = self.package.as_ref()?;
        if !signers.is_empty() && package.signatures.keys().all(|signer| !signers.contains(signer)) {
            Some(Barred::Unsigned)
        } else if !self.process().own_command && package.head.entry(&facts.os, &facts.arch).is_none() {
            Some(Barred::Platform)
        } else {
            (package.head.bytes > *cache).then_some(Barred::TooLarge)
        }
    }

    fn image_barred_from(&self, facts: &Facts) -> Option<Barred> {
        if !facts.code.signers.is_empty() {
            return Some(Barred::UnsignedImage);
        } else if facts.isolation().containers.is_none() {
            return Some(Barred::NoContainers);
        }
        let Some(variant) = self.variant(&facts.arch) else { return Some(Barred::ImagePlatform) };
        let bytes = variant.layers.iter().fold(0u64, |sum, layer| sum.saturating_add(layer.bytes));
        (bytes > facts.code.cache).then_some(Barred::TooLarge)
    }

    pub fn unsuited(&self, id: NodeId, host: Profile) -> Option<Unsuited> {
        let names_another = |wanted: &Name| {
            &**wanted != host.name && !(wanted.starts_with("12D3Koo") && **wanted == id.to_string())
        };
        if self.placement.host.as_ref().is_some_and(names_another) {
            Some(Unsuited::OtherHost)
        } else if host.facts.level() < self.level() {
            Some(Unsuited::Outdated)
        } else if !host.facts.runtimes.contains(&self.runtime) {
            Some(Unsuited::Runtime)
        } else if let Some(why) = self.barred_from(host.facts) {
            Some(Unsuited::Barred(why))
        } else {
            self.placement.require.iter().position(|rule| !rule.holds(host)).map(Unsuited::Rule)
        }
    }
}

impl Check {
    pub fn new(probe: Probe) -> Self {
        let secs = Duration::from_secs;
        Self { probe, interval: secs(2), timeout: secs(2), failures: 3, start_grace: secs(10) }
    }
}
