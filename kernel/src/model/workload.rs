use std::collections::{BTreeMap, BTreeSet};
use std::fmt;
use std::sync::Arc;
use std::time::Duration;

use serde::{Deserialize, Serialize};

use super::{Constraint, Resources, Tier};
use crate::base::{Error, ErrorCode, Name, clip, units};
use crate::limits;

/// A workload as the operator declared it.
#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub struct Spec {
    pub name: Name,
    pub replicas: Replicas,
    /// The cluster's setting applies if this is absent.
    pub move_after: Option<MoveAfter>,
    pub update: Update,
    pub template: Arc<Template>,
}

/// The part of a workload that its instances are made from. Changing it starts a rollout.
#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub struct Template {
    pub runtime: RuntimeKind,
    pub args: Vec<String>,
    pub env: BTreeMap<String, String>,
    /// A port without a number is chosen by the host.
    pub ports: BTreeMap<Name, Option<u16>>,
    pub resources: Resources,
    pub memory_limit: Option<u64>,
    pub placement: Placement,
    pub exclusive: bool,
    /// The cluster's setting applies if this is absent.
    pub lease: Option<Duration>,
    pub restart: Restart,
    pub stop_grace: Duration,
    pub readiness: Option<Check>,
    pub liveness: Option<Check>,
}

#[derive(Clone, Debug, PartialEq, Eq, PartialOrd, Ord, Serialize, Deserialize)]
pub enum RuntimeKind {
    Process,
    Task(Name),
    Custom(Name),
}

#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub enum Replicas {
    Count(u32),
    EveryHost,
}

/// How long an instance's host may be silent before the instance is replaced.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub enum MoveAfter {
    Silence(Duration),
    Never,
}

/// The cluster's settings for workloads that give none of their own.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub struct Timing {
    pub move_after: MoveAfter,
    pub lease: Duration,
}

#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub struct Placement {
    pub min_tier: Tier,
    pub require: Vec<Constraint>,
    pub prefer: Vec<Constraint>,
    /// A label to spread over, before spreading over hosts.
    pub spread: Option<String>,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub struct Restart {
    pub policy: RestartPolicy,
    /// The pause after a first failure. It doubles with each further one.
    pub backoff: Duration,
    pub max_backoff: Duration,
}

/// When a host starts an instance again after it ends.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize)]
#[serde(rename_all = "kebab-case")]
#[non_exhaustive]
pub enum RestartPolicy {
    /// However it ended.
    Always,
    /// Unless it succeeded.
    OnFailure,
    /// Not at all.
    Never,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub struct Update {
    /// Replicas that may run twice at once; a quarter of them, rounded up, if absent.
    pub max_surge: Option<u32>,
    pub max_unavailable: u32,
    /// How long a new instance must stay ready before it counts.
    pub min_ready: Duration,
    /// How long a new instance may take to become ready.
    pub deadline: Duration,
    pub auto_rollback: bool,
}

#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub struct Check {
    pub probe: Probe,
    pub interval: Duration,
    pub timeout: Duration,
    /// Failures in a row that change the verdict.
    pub failures: u32,
    /// Failures do not count for this long after a start, unless a check has already passed.
    pub start_grace: Duration,
}

#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub enum Probe {
    Command(Vec<String>),
    /// `port` is the name of one of the workload's ports, or a number.
    Tcp {
        port: Name,
    },
    Http {
        port: Name,
        path: String,
    },
    /// The task's own word.
    Reported,
}

impl Spec {
    /// One replica, with every setting at its default.
    pub fn new(name: Name, runtime: RuntimeKind) -> Self {
        let secs = Duration::from_secs;
        let template = Template {
            runtime,
            args: Vec::new(),
            env: BTreeMap::new(),
            ports: BTreeMap::new(),
            resources: Resources::default(),
            memory_limit: None,
            placement: Placement { min_tier: Tier::Paired, require: vec![], prefer: vec![], spread: None },
            exclusive: false,
            lease: None,
            restart: Restart { policy: RestartPolicy::Always, backoff: secs(1) / 2, max_backoff: secs(60) },
            stop_grace: secs(10),
            readiness: None,
            liveness: None,
        };
        let update = Update::default();
        Self { name, replicas: Replicas::Count(1), move_after: None, update, template: Arc::new(template) }
    }

    pub fn template_mut(&mut self) -> &mut Template {
        Arc::make_mut(&mut self.template)
    }

    pub fn validate(&self) -> Result<(), Error> {
        let problems = self.problems();
        if problems.is_empty() {
            return Ok(());
        }
        let lines: Vec<_> =
            problems.iter().map(|(_, why)| format!("workload `{}`: {why}", self.name)).collect();
        Err(ErrorCode::Invalid.with(lines.join("\n")))
    }

    /// Everything that is wrong, each with the key of the workload file that it concerns.
    pub fn problems(&self) -> Vec<(&'static str, String)> {
        let mut found = Problems::default();
        let many = matches!(self.replicas, Replicas::Count(count) if count > limits::REPLICAS);
        found.flag(many, "replicas", format_args!("there can be at most {} replicas", limits::REPLICAS));
        if let Some(MoveAfter::Silence(silence)) = self.move_after {
            found.duration("move_after", silence, Timing::SHORTEST);
        }
        let stuck = self.update.max_surge == Some(0) && self.update.max_unavailable == 0;
        found.flag(stuck, "update", "max_surge and max_unavailable cannot both be 0");
        found.duration("update.min_ready", self.update.min_ready, Duration::ZERO);
        found.duration("update.deadline", self.update.deadline, self.update.min_ready.max(Timing::SHORTEST));
        self.template.check(&mut found);
        found.0
    }
}

impl Template {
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
            + self.env.iter().map(|(key, value)| key.len() + value.len() + 8).sum::<usize>()
            + (self.ports.len() + self.resources.custom.len()) * (Name::MAX + 12)
            + require.iter().chain(prefer).map(Constraint::weight).sum::<usize>()
            + spread.as_ref().map_or(0, String::len)
            + self.readiness.iter().chain(&self.liveness).map(probe).sum::<usize>()
    }

    fn check(&self, found: &mut Problems) {
        let process = self.runtime == RuntimeKind::Process;
        found.flag(
            process && self.args.first().is_none_or(String::is_empty),
            "command",
            "the command is empty",
        );
        for (key, text) in
            self.args.iter().map(|a| ("command", a)).chain(self.env.values().map(|v| ("env", v)))
        {
            found.flag(text.contains('\0'), key, "text cannot hold a NUL character");
            for port in text.split("{{port.").skip(1).filter_map(|rest| Some(rest.split_once("}}")?.0)) {
                let why = format_args!("`{{{{port.{}}}}}` names no port in `ports`", clip(port, 80));
                found.flag(!self.ports.contains_key(port), key, why);
            }
        }
        for key in self.env.keys() {
            let bad = key.is_empty() || key.contains(['=', '\0']) || key.starts_with("MOORLINE_");
            found.flag(bad, "env", format_args!("a variable cannot be called `{}`", clip(key, 80)));
        }
        let fixed: BTreeSet<u16> = self.fixed_ports().collect();
        let clash = fixed.contains(&0) || fixed.len() < self.fixed_ports().count();
        found.flag(clash, "ports", "each port needs its own number from 1 to 65535, or \"auto\"");
        let Placement { require, prefer, .. } = &self.placement;
        let items = self.ports.len().max(self.resources.custom.len()).max(require.len() + prefer.len());
        let why = format_args!("there can be at most {} ports, resources and rules each", limits::ITEMS);
        found.flag(items > limits::ITEMS, "name", why);
        let why = format_args!("its text is larger than {}", units::size(limits::TEMPLATE_BYTES as u64));
        found.flag(self.weight() > limits::TEMPLATE_BYTES, "name", why);
        if let Some(limit) = self.memory_limit {
            found.flag(!process, "limits", "only a process can have a memory limit");
            found.flag(limit < 1 << 20, "limits", "a memory limit must be at least 1MiB");
        }
        if let Some(lease) = self.lease {
            found.flag(!self.exclusive, "lease", "a lease needs `exclusive = true`");
            found.duration("lease", lease, Timing::SHORTEST);
        }
        found.duration("stop_grace", self.stop_grace, Duration::ZERO);
        found.duration("restart.backoff", self.restart.backoff, Duration::from_millis(10));
        found.duration("restart.max_backoff", self.restart.max_backoff, self.restart.backoff);
        for (key, check) in [("readiness", &self.readiness), ("liveness", &self.liveness)] {
            if let Some(check) = check {
                self.check_check(key, check, found);
            }
        }
    }

    fn check_check(&self, key: &'static str, check: &Check, found: &mut Problems) {
        let process = self.runtime == RuntimeKind::Process;
        found.duration(key, check.interval.min(check.timeout), Duration::from_millis(10));
        found.duration(key, check.interval.max(check.timeout).max(check.start_grace), Duration::ZERO);
        found.flag(check.failures == 0, key, "`failures` must be at least 1");
        match &check.probe {
            Probe::Command(command) => {
                found.flag(!process, key, "only a process can be checked by a command");
                let bad = command.first().is_none_or(String::is_empty) || command.concat().contains('\0');
                found.flag(bad, key, "the check's command is empty, or holds a NUL character");
            }
            Probe::Tcp { port } | Probe::Http { port, .. } => {
                let known = self.ports.contains_key(port) || port.parse::<u16>().is_ok_and(|port| port > 0);
                found.flag(!known, key, format_args!("`{port}` is neither a number nor a name in `ports`"));
            }
            Probe::Reported => found.flag(process, key, "a process cannot report; use command, tcp or http"),
        }
        if let Probe::Http { path, .. } = &check.probe {
            let bad = !path.starts_with('/') || !path.bytes().all(|b| b.is_ascii_graphic());
            found.flag(bad, key, "the path must start with `/`, and hold only visible ASCII");
        }
    }
}

impl Timing {
    pub const DEFAULT: Self =
        Self { move_after: MoveAfter::Silence(Duration::from_secs(4)), lease: Duration::from_secs(15) };
    pub const POOR_LINKS: Self =
        Self { move_after: MoveAfter::Silence(Duration::from_secs(120)), lease: Duration::from_secs(120) };
    const SHORTEST: Duration = Duration::from_secs(1);

    pub fn validate(&self) -> Result<(), Error> {
        let mut found = Problems::default();
        if let MoveAfter::Silence(silence) = self.move_after {
            found.duration("move_after", silence, Self::SHORTEST);
        }
        found.duration("lease", self.lease, Self::SHORTEST);
        found.0.pop().map_or(Ok(()), |(_, why)| Err(ErrorCode::Invalid.with(why)))
    }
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

#[derive(Default)]
struct Problems(Vec<(&'static str, String)>);

impl Problems {
    fn flag(&mut self, wrong: bool, key: &'static str, why: impl fmt::Display) {
        if wrong {
            self.0.push((key, why.to_string()));
        }
    }

    fn duration(&mut self, key: &'static str, value: Duration, least: Duration) {
        if value < least || value > limits::DURATION {
            self.0.push((key, format!("`{key}` takes times from {} to 365d", units::duration(least))));
        }
    }
}

impl fmt::Display for RuntimeKind {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        match self {
            Self::Process => f.write_str("process"),
            Self::Task(name) => write!(f, "task:{name}"),
            Self::Custom(name) => name.fmt(f),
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
