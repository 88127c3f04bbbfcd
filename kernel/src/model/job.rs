//! Work that runs to completion: what is submitted, what a host is given, and what comes back.

use std::collections::BTreeMap;
use std::fmt;
use std::str::FromStr;
use std::sync::Arc;
use std::time::Duration;

use minicbor::{Decode, Encode};
use serde::{Deserialize, Serialize};

use super::{Blob, Payload, Priority, RestartPolicy, SLOT, Spec, Template};
use crate::base::{Digest, Error, ErrorCode, Name, clip, units};
use crate::format::{canonical, numbered, release_1};
use crate::limits;

/// A job's number. It rises with each job, and is never used twice in a cluster.
#[derive(
    Clone, Copy, Debug, Default, PartialEq, Eq, PartialOrd, Ord, Hash, Serialize, Deserialize, Encode, Decode,
)]
#[cbor(transparent)]
pub struct JobId(#[n(0)] u64);

/// What jobs share if the same hosts suit them. They wait in one line, oldest first.
#[derive(Clone, Debug, PartialEq, Eq, Encode, Decode)]
pub struct JobKind {
    #[n(0)]
    pub name: Name,
    #[n(1)]
    pub priority: Priority,
    /// Without arguments and variables.
    #[cbor(n(2), with = "numbered::shared")]
    pub template: Arc<Template>,
    /// How many submitters there are above it. Deeper jobs go first, since others wait for them.
    #[n(3)]
    pub depth: Option<u8>,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord, Serialize, Deserialize, Encode, Decode)]
#[cbor(transparent)]
pub struct KindId(#[cbor(n(0), with = "minicbor::bytes")] [u8; 16]);

/// What is one job's own.
#[derive(Clone, Debug, Default, PartialEq, Eq, Encode, Decode)]
pub struct Order {
    #[n(0)]
    pub args: Vec<String>,
    #[n(1)]
    pub env: BTreeMap<String, String>,
    #[n(2)]
    pub input: Payload,
    /// If it is given, a run that fails without saying whether that will pass is tried again too.
    #[n(3)]
    pub attempts: Option<u32>,
    #[n(4)]
    pub timeout: Option<Duration>,
    #[n(5)]
    pub delay: Duration,
    #[n(6)]
    pub key: Option<String>,
    /// Of a keyed job's typed input with its maps in order, since two equal maps can be written differently.
    #[n(7)]
    pub input_digest: Option<Box<Digest>>,
    /// Boxed, since most jobs of a long queue have none.
    #[n(8)]
    pub ties: Option<Box<Ties>>,
}

/// What ties a job to others, or to a schedule. A caller gives only `after`.
#[derive(Clone, Debug, Default, PartialEq, Eq, Encode, Decode)]
pub struct Ties {
    /// The jobs that it waits for, and whose results it is given, in this order.
    #[n(0)]
    pub after: Vec<JobId>,
    #[n(1)]
    pub submitter: Option<Submitter>,
    /// The schedule that made it, and the time of its slot.
    #[n(2)]
    pub slot: Option<(Name, u64)>,
}

/// The running work that submitted a job.
#[derive(Clone, Debug, PartialEq, Eq, Encode, Decode)]
pub struct Submitter {
    /// Of the workload, or of the job.
    #[n(0)]
    pub name: Name,
    #[n(1)]
    pub job: Option<JobId>,
}

impl Submitter {
    /// Any instance of a workload counts as the same submitter, and so does any job of one name.
    pub(crate) fn is_like(&self, other: &Self) -> bool {
        self.name == other.name && self.job.is_some() == other.job.is_some()
    }
}

/// Jobs of one kind.
#[derive(Clone, Debug, PartialEq, Eq, Encode, Decode)]
pub struct Submission {
    #[n(0)]
    pub kind: JobKind,
    #[n(1)]
    pub orders: Vec<Order>,
}

/// The part of an assignment that makes it a claim. The assignment's fence is the claim's token.
#[derive(Clone, Debug, PartialEq, Eq, Encode, Decode)]
pub struct Attempt {
    #[n(0)]
    pub job: JobId,
    /// From 1.
    #[n(1)]
    pub number: u32,
    #[n(2)]
    pub input: Payload,
    #[n(3)]
    pub timeout: Option<Duration>,
    #[n(4)]
    pub after: Option<Vec<JobId>>,
    #[n(5)]
    pub scheduled_ms: Option<u64>,
}

/// What an attempt leaves, beside how it exited.
#[derive(Clone, Debug, Default, PartialEq, Eq, Encode, Decode)]
pub struct JobResult {
    #[n(0)]
    pub output: Payload,
    #[n(1)]
    pub retry: Retry,
    #[n(2)]
    pub phases: Vec<(AttemptPhase, Duration)>,
}

/// Whether a failure is worth another attempt, as far as the one who failed can tell.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, Encode, Decode)]
#[cbor(flat)]
pub enum Retry {
    #[default]
    #[n(0)]
    Unsaid,
    #[n(1)]
    Never,
    #[n(2)]
    Passing,
    /// It was rate-limited.
    #[n(3)]
    After(#[n(0)] Duration),
    /// This host cannot read the input, and so has not begun. Another may have a build that can.
    #[n(4)]
    Elsewhere,
}

/// A timed phase of an attempt.
#[derive(Clone, Debug, PartialEq, Eq, Encode, Decode)]
#[cbor(flat)]
pub enum AttemptPhase {
    #[n(0)]
    Download,
    #[n(1)]
    Secret,
    #[n(2)]
    Execute,
    #[n(3)]
    Upload,
    #[n(4)]
    Submit,
    #[n(5)]
    Own(#[n(0)] Name),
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
        let args = std::mem::take(&mut template.args);
        let env = std::mem::take(&mut template.env);
        template.restart.policy = RestartPolicy::Never;
        template.resources.custom.insert(SLOT.clone(), 1);
        (
            Self { name: spec.name, priority: spec.priority, template: spec.template, depth: None },
            Order { args, env, ..Order::default() },
        )
    }

    pub fn id(&self) -> KindId {
        KindId(canonical::digest("moorline/job-kind/1", release_1::JOB_KIND, self).short())
    }

    /// What a keyed job is compared by. Default settings count as none, so a job that release 1 stored has its repeats.
    pub(crate) fn id_for_keys(&self) -> KindId {
        let mut kind = Self { depth: None, ..self.clone() };
        Arc::make_mut(&mut kind.template).process.take_if(|settings| *settings == Box::default());
        kind.id()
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
    pub fn after(&self) -> &[JobId] {
        self.ties.as_ref().map_or(&[], |ties| &ties.after)
    }

    pub fn submitter(&self) -> Option<&Submitter> {
        self.ties.as_ref()?.submitter.as_ref()
    }

    pub fn slot(&self) -> Option<&(Name, u64)> {
        self.ties.as_ref()?.slot.as_ref()
    }

    /// Two digests of a keyed job: of its input's bytes, and of what a typed input means. Either one makes it a repeat.
    pub(crate) fn fingerprints(&self, kind: impl FnOnce() -> KindId) -> [Option<[u8; 16]>; 2] {
        if self.key.is_none() {
            return [None; 2];
        }
        let kind = kind();
        let digest = |order: Self| {
            let after = Some(self.after()).filter(|after| !after.is_empty());
            let order = Self {
                ties: after.map(|after| Box::new(Ties { after: after.into(), ..Ties::default() })),
                ..order
            };
            canonical::digest("moorline/job-order/1", release_1::KEYED_ORDER, &(kind, order)).short()
        };
        let meaning =
            self.input_digest.as_ref().map(|_| digest(Self { input: Payload::default(), ..self.clone() }));
        [Some(digest(Self { input_digest: None, ..self.clone() })), meaning]
    }

    pub(crate) fn weight(&self) -> usize {
        let texts = self.args.iter().chain(self.env.keys()).chain(self.env.values()).chain(&self.key);
        texts.map(|text| text.len() + 32).sum::<usize>() + self.input.weight() + self.after().len() * 32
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
        let most = limits::JOB_DEPENDENCIES;
        flag(self.after().len() > most, "after", &format_args!("a job waits for at most {most} others"));
        flag(
            self.submitter().is_some() || self.slot().is_some(),
            "after",
            &"only the cluster says who submitted a job",
        );
        found
    }
}

impl Submission {
    pub fn blobs(&self) -> impl Iterator<Item = Blob> {
        self.orders.iter().filter_map(|order| order.input.blob()).chain(self.kind.template.code_blobs())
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
                    let template = kind.template_for(order);
                    template.check_image()?;
                    problems.extend(template.job_problems());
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
        self.phases.retain(|(phase, _)| *phase != AttemptPhase::Submit);
        self.phases.truncate(limits::JOB_SPANS + 5);
        for (_, time) in self.phases.iter_mut() {
            *time = limits::DURATION.min(*time);
        }
        self.output.is_within_limits()
    }

    /// Returns the phase that the time was added to.
    pub fn add_phase(&mut self, phase: AttemptPhase, time: Duration) -> AttemptPhase {
        let own = self
            .phases
            .iter()
            .filter(|(other, _)| matches!(other, AttemptPhase::Own(_)) && *other != phase)
            .count();
        let known = self.phases.iter().any(|(other, _)| *other == phase);
        let phase = if matches!(phase, AttemptPhase::Own(_)) && !known && own >= limits::JOB_SPANS {
            AttemptPhase::Own(Name::lossy("other"))
        } else {
            phase
        };
        match self.phases.iter_mut().find(|(other, _)| *other == phase) {
            Some((_, total)) => *total = total.saturating_add(time),
            None => self.phases.push((phase.clone(), time)),
        }
        phase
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
