//! Work that runs to completion: what is submitted, what a host is given, and what comes back.

use std::collections::BTreeMap;
use std::fmt;
use std::str::FromStr;
use std::sync::{Arc, LazyLock};
use std::time::Duration;

use serde::{Deserialize, Serialize};

use super::{Blob, Facts, Payload, Priority, RestartPolicy, RuntimeKind, Spec, Template};
use crate::base::{Digest, Error, ErrorCode, Name, clip, units};
use crate::limits;

/// A host has as many of this resource as it runs jobs at once, and each job takes one. So placement, the ledger
/// and the host keep to a concurrency by the very checks that keep them to any other capacity.
pub(crate) static SLOT: LazyLock<Name> = LazyLock::new(|| Name::lossy("moorline.jobs"));

/// A job's number. It rises with each job, and is never used twice in a cluster.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, PartialOrd, Ord, Hash, Serialize, Deserialize)]
pub struct JobId(u64);

/// What jobs share if the same hosts suit them. They wait in one line, oldest first.
#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub struct JobKind {
    pub name: Name,
    pub priority: Priority,
    /// Without arguments and variables.
    pub template: Arc<Template>,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord, Serialize, Deserialize)]
pub struct KindId([u8; 16]);

/// What is one job's own.
#[derive(Clone, Debug, Default, PartialEq, Eq, Serialize, Deserialize)]
pub struct Order {
    pub args: Vec<String>,
    pub env: BTreeMap<String, String>,
    pub input: Payload,
    /// If it is given, a run that fails without saying whether that will pass is tried again too.
    pub attempts: Option<u32>,
    pub timeout: Option<Duration>,
    pub delay: Duration,
    pub key: Option<String>,
}

/// Jobs of one kind.
#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub struct Submission {
    pub kind: JobKind,
    pub orders: Vec<Order>,
}

/// The part of an assignment that makes it a claim. The assignment's fence is the claim's token.
#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub struct Attempt {
    pub job: JobId,
    /// From 1.
    pub number: u32,
    pub input: Payload,
    pub timeout: Option<Duration>,
}

/// What an attempt leaves, beside how it exited.
#[derive(Clone, Debug, Default, PartialEq, Eq, Serialize, Deserialize)]
pub struct JobResult {
    pub output: Payload,
    pub retry: Retry,
    pub phases: Vec<(AttemptPhase, Duration)>,
}

/// Whether a failure is worth another attempt, as far as the one who failed can tell.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, Serialize, Deserialize)]
pub enum Retry {
    #[default]
    Unsaid,
    Never,
    Passing,
    /// It was rate-limited.
    After(Duration),
}

/// A timed phase of an attempt.
#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub enum AttemptPhase {
    Download,
    Secret,
    Execute,
    Upload,
    Submit,
    Own(Name),
}

impl JobId {
    /// The id with this number.
    pub const fn new(number: u64) -> Self {
        Self(number)
    }

    /// The number.
    pub const fn get(self) -> u64 {
        self.0
    }
}

impl JobKind {
    /// Splits a spec into the kind, and an order with its arguments and variables.
    pub fn of(mut spec: Spec) -> (Self, Order) {
        let template = spec.template_mut();
        let (args, env) = (std::mem::take(&mut template.args), std::mem::take(&mut template.env));
        template.restart.policy = RestartPolicy::Never;
        template.resources.custom.insert(SLOT.clone(), 1);
        (
            Self { name: spec.name, priority: spec.priority, template: spec.template },
            Order { args, env, ..Order::default() },
        )
    }

    pub fn id(&self) -> KindId {
        KindId(Digest::of("moorline/job-kind/1", self).short())
    }

    pub fn template_for(&self, Order { args, env, .. }: &Order) -> Arc<Template> {
        match args.is_empty() && env.is_empty() {
            true => self.template.clone(),
            false => {
                Arc::new(Template { args: args.clone(), env: env.clone(), ..Template::clone(&self.template) })
            }
        }
    }
}

impl Order {
    pub(crate) fn weight(&self) -> usize {
        let texts = self.args.iter().chain(self.env.keys()).chain(self.env.values()).chain(&self.key);
        texts.map(|text| text.len() + 32).sum::<usize>() + self.input.weight()
    }

    /// Everything that is wrong, each with the key of the job file that it concerns.
    pub fn problems(&self) -> Vec<(&'static str, String)> {
        let is_key =
            |key: &String| (1..=limits::TEXT_BYTES).contains(&key.len()) && !key.contains(char::is_control);
        let mut found = Vec::new();
        let mut flag =
            |wrong: bool, key, why: &dyn fmt::Display| found.extend(wrong.then(|| (key, why.to_string())));
        let attempts = self.attempts.is_some_and(|count| !(1..=limits::MOST_ATTEMPTS).contains(&count));
        flag(attempts, "attempts", &format_args!("`attempts` must be from 1 to {}", limits::MOST_ATTEMPTS));
        let timeout = self.timeout.is_some_and(|time| time.is_zero() || time > limits::DURATION);
        flag(timeout, "timeout", &"`timeout` must be more than 0, and at most 365d");
        flag(self.delay > limits::DURATION, "delay", &"`delay` is at most 365d");
        flag(!self.key.iter().all(is_key), "key", &"a `key` has 1 to 256 bytes, and no control characters");
        flag(!self.input.is_within_limits(), "input", &"an input is at most 4 GiB");
        found
    }
}

impl Submission {
    pub fn blobs(&self) -> impl Iterator<Item = Blob> {
        let package = self.kind.template.package.as_ref().map(|package| package.blob);
        self.orders.iter().filter_map(|order| order.input.blob()).chain(package)
    }

    pub fn validate_all(batch: &[Self]) -> Result<(), Error> {
        let weight =
            |one: &Self| one.kind.template.weight() + one.orders.iter().map(Order::weight).sum::<usize>();
        if batch.iter().map(|one| one.orders.len().max(1)).sum::<usize>() > limits::JOB_BATCH
            || batch.iter().map(weight).sum::<usize>() > limits::JOB_BATCH_BYTES
        {
            let bytes = units::size(limits::JOB_BATCH_BYTES as u64);
            let most = format!(
                "a batch has at most {} jobs, and {bytes} of text and small inputs",
                limits::JOB_BATCH
            );
            return Err(ErrorCode::Limit.with(most));
        }
        let mut checked = None;
        for Self { kind, orders } in batch {
            let package =
                kind.template.package.as_ref().filter(|package| checked.replace(*package) != Some(package));
            package.map_or(Ok(()), |package| package.check())?;
            for (position, order) in orders.iter().enumerate() {
                let mut problems = order.problems();
                if position == 0
                    || (&order.args, &order.env) != (&orders[position - 1].args, &orders[position - 1].env)
                {
                    problems.extend(kind.template_for(order).job_problems());
                }
                if !problems.is_empty() || kind.template.resources.custom.get(&*SLOT) != Some(&1) {
                    let lines: Vec<_> =
                        problems.iter().map(|(_, why)| format!("job `{}`: {why}", kind.name)).collect();
                    return Err(ErrorCode::Invalid.with(lines.join("\n")));
                }
            }
        }
        Ok(())
    }
}

impl JobResult {
    /// A host is believed only within the limits. Says whether it kept to them.
    pub(crate) fn sanitize(&mut self) -> bool {
        self.phases.retain(|(lap, _)| *lap != AttemptPhase::Submit);
        self.phases.truncate(limits::JOB_SPANS + 5);
        self.phases.iter_mut().for_each(|(_, time)| *time = limits::DURATION.min(*time));
        self.output.is_within_limits()
    }

    /// Returns the lap that the time was added to.
    pub fn add_phase(&mut self, lap: AttemptPhase, time: Duration) -> AttemptPhase {
        let own = self
            .phases
            .iter()
            .filter(|(other, _)| matches!(other, AttemptPhase::Own(_)) && *other != lap)
            .count();
        let known = self.phases.iter().any(|(other, _)| *other == lap);
        let lap = if matches!(lap, AttemptPhase::Own(_)) && !known && own >= limits::JOB_SPANS {
            AttemptPhase::Own(Name::lossy("other"))
        } else {
            lap
        };
        match self.phases.iter_mut().find(|(other, _)| *other == lap) {
            Some((_, total)) => *total = total.saturating_add(time),
            None => self.phases.push((lap.clone(), time)),
        }
        lap
    }
}

impl AttemptPhase {
    /// The names of spans are few and fixed, since collectors index them.
    pub fn span(&self, job: JobId) -> tracing::Span {
        match self {
            Self::Download => tracing::info_span!("download", %job),
            Self::Secret => tracing::info_span!("secret", %job),
            Self::Execute => tracing::info_span!("execute", %job),
            Self::Upload => tracing::info_span!("upload", %job),
            Self::Submit => tracing::info_span!("submit", %job),
            Self::Own(name) => tracing::info_span!("phase", %job, %name),
        }
    }
}

impl Template {
    pub fn is_job(&self) -> bool {
        self.resources.custom.contains_key(&*SLOT)
    }
}

impl Facts {
    /// How many jobs it runs at once.
    pub fn concurrency(&self) -> u32 {
        self.capacity.slots()
    }

    /// By default, one for each CPU that it offers.
    pub fn set_concurrency(&mut self, given: Option<u32>) {
        let cores = self.capacity.cpu_millis.div_ceil(1000).clamp(1, limits::CONCURRENCY.into());
        self.capacity.custom.insert(SLOT.clone(), given.map_or(cores, u64::from));
    }

    pub(super) fn validate_jobs(&self) -> Result<(), Error> {
        if self.runtimes.iter().filter(|runtime| matches!(runtime, RuntimeKind::Handler(_))).count()
            > limits::JOB_TYPES
        {
            return Err(ErrorCode::Limit.with(format!("a host has at most {} job types", limits::JOB_TYPES)));
        }
        match self.capacity.custom.get(&*SLOT) {
            Some(count) if !(1..=limits::CONCURRENCY.into()).contains(count) => {
                Err(ErrorCode::Invalid
                    .with(format!("a host's concurrency is from 1 to {}", limits::CONCURRENCY)))
            }
            _ => Ok(()),
        }
    }
}

impl FromStr for JobId {
    type Err = Error;

    fn from_str(text: &str) -> Result<Self, Error> {
        let invalid =
            |_| ErrorCode::Invalid.with(format!("`{}` is not a job's id, which is a number", clip(text, 80)));
        text.trim().parse().map(Self).map_err(invalid)
    }
}

impl fmt::Display for JobId {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        self.0.fmt(f)
    }
}

impl fmt::Display for AttemptPhase {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        match self {
            Self::Download => f.write_str("download"),
            Self::Secret => f.write_str("secret"),
            Self::Execute => f.write_str("execute"),
            Self::Upload => f.write_str("upload"),
            Self::Submit => f.write_str("submit"),
            Self::Own(name) => write!(f, "execute/{name}"),
        }
    }
}
