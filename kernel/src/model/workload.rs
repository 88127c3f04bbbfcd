use std::collections::{BTreeMap, BTreeSet};
use std::fmt;
use std::sync::Arc;
use std::time::Duration;

use minicbor::{Decode, Encode};
use serde::{Deserialize, Serialize};

use super::{Constraint, GpuAsk, PackageRef, Placement, Priority, Resources, SecretUse, Target};
use crate::base::{Name, units};
use crate::format::{Level, numbered};

/// A workload as the operator declared it.
#[derive(Clone, Debug, PartialEq, Eq, Encode, Decode)]
pub struct Spec {
    #[n(0)]
    pub name: Name,
    #[n(1)]
    pub replicas: Replicas,
    /// The cluster's setting applies if this is absent.
    #[n(2)]
    pub move_after: Option<MoveAfter>,
    #[n(3)]
    pub update: Update,
    #[n(4)]
    pub priority: Priority,
    #[cbor(n(5), with = "numbered::shared")]
    pub template: Arc<Template>,
}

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
    pub readiness: Option<Check>,
    #[n(17)]
    pub liveness: Option<Check>,
}

#[derive(Clone, Debug, PartialEq, Eq, PartialOrd, Ord, Encode, Decode)]
#[cbor(flat)]
pub enum RuntimeKind {
    #[n(0)]
    Process,
    #[n(1)]
    Task(#[n(0)] Name),
    #[n(2)]
    Custom(#[n(0)] Name),
    /// A job type.
    #[n(3)]
    Handler(#[n(0)] Name),
}

#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize, Encode, Decode)]
#[cbor(flat)]
pub enum Replicas {
    #[n(0)]
    Count(#[n(0)] u32),
    #[n(1)]
    EveryHost,
}

/// How long an instance's host may be silent before the instance is replaced.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize, Encode, Decode)]
#[cbor(flat)]
pub enum MoveAfter {
    #[n(0)]
    Silence(#[n(0)] Duration),
    #[n(1)]
    Never,
}

/// The cluster's settings for workloads that give none of their own.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize, Encode, Decode)]
pub struct Timing {
    #[n(0)]
    pub move_after: MoveAfter,
    #[n(1)]
    pub lease: Duration,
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

#[derive(Clone, Copy, Debug, PartialEq, Eq, Encode, Decode)]
pub struct Update {
    /// Replicas that may run twice at once; a quarter of them, rounded up, if absent.
    #[n(0)]
    pub max_surge: Option<u32>,
    #[n(1)]
    pub max_unavailable: u32,
    /// How long a new instance must stay ready before it counts.
    #[n(2)]
    pub min_ready: Duration,
    /// How long a new instance may take to become ready.
    #[n(3)]
    pub deadline: Duration,
    #[n(4)]
    pub auto_rollback: bool,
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

impl Spec {
    /// One replica, with every setting at its default.
    pub fn new(name: Name, runtime: RuntimeKind) -> Self {
        let secs = Duration::from_secs;
        let template = Template {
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
        };

        Self {
            name,
            replicas: Replicas::Count(1),
            move_after: None,
            update: Update::default(),
            priority: Priority::default(),
            template: Arc::new(template),
        }
    }

    /// The level that the controllers must have to store it.
    pub fn level(&self) -> Level {
        let Self { name: _, replicas: _, move_after: _, update, priority, template } = self;
        let Update { max_surge: _, max_unavailable: _, min_ready: _, deadline: _, auto_rollback: _ } = update;
        let Priority { level: _, preempt: _, preemptible: _ } = priority;
        template.level()
    }

    pub fn template_mut(&mut self) -> &mut Template {
        Arc::make_mut(&mut self.template)
    }
}

impl Template {
    /// The variable that tells an instance its devices.
    pub const DEVICES: &str = "CUDA_VISIBLE_DEVICES";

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
            readiness: None | Some(Check { probe: _, interval: _, timeout: _, failures: _, start_grace: _ }),
            liveness: _,
        } = self;
        Level::FIRST
    }

    /// Whether an instance may end by itself, and so give its room back.
    pub fn is_finite(&self) -> bool {
        self.restart.policy != RestartPolicy::Always
    }

    /// Whether it names anything else in the ledger, which it may have to wait for.
    pub(crate) fn has_needs(&self) -> bool {
        !self.secrets.is_empty() || !self.volumes.is_empty()
    }

    pub fn fixed_ports(&self) -> impl Iterator<Item = u16> {
        self.ports.values().flatten().copied()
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
            + self.readiness.iter().chain(&self.liveness).map(probe).sum::<usize>()
    }
}

impl Timing {
    pub const DEFAULT: Self =
        Self { move_after: MoveAfter::Silence(Duration::from_secs(4)), lease: Duration::from_secs(15) };
    pub const POOR_LINKS: Self =
        Self { move_after: MoveAfter::Silence(Duration::from_secs(120)), lease: Duration::from_secs(120) };
}

impl Default for Update {
    fn default() -> Self {
        let secs = Duration::from_secs;
        Self {
            max_surge: None,
            max_unavailable: 0,
            min_ready: secs(1),
            deadline: secs(300),
            auto_rollback: true,
        }
    }
}

impl Check {
    pub fn new(probe: Probe) -> Self {
        let secs = Duration::from_secs;
        Self { probe, interval: secs(2), timeout: secs(2), failures: 3, start_grace: secs(10) }
    }
}

impl fmt::Display for RuntimeKind {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        match self {
            Self::Process => f.write_str("process"),
            Self::Task(name) => write!(f, "task:{name}"),
            Self::Custom(name) => name.fmt(f),
            Self::Handler(name) => write!(f, "job:{name}"),
        }
    }
}

impl fmt::Display for Replicas {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        match self {
            Self::Count(count) => count.fmt(f),
            Self::EveryHost => f.write_str("every-host"),
        }
    }
}

impl fmt::Display for MoveAfter {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        match self {
            Self::Silence(silence) => f.write_str(&units::duration(*silence)),
            Self::Never => f.write_str("never"),
        }
    }
}
