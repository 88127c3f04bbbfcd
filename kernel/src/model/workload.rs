use std::collections::{BTreeMap, BTreeSet};
use std::fmt;
use std::str::FromStr;
use std::sync::Arc;
use std::time::Duration;

use minicbor::{Decode, Encode};
use serde::{Deserialize, Serialize};

use super::{AppVersion, Priority, RuntimeKind, Template};
use crate::base::{Error, ErrorCode, Name, units};
use crate::format::{Level, numbered};
use crate::limits;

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
    #[n(6)]
    pub before: Option<Box<Before>>,
    /// The workloads that are to be ready before it starts, and before each update. Never empty.
    #[n(7)]
    pub after: Option<BTreeSet<Name>>,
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
    /// The replicas that get a new revision before the operator promotes it. Never 0.
    #[n(5)]
    pub canary: Option<u32>,
}

/// On what conditions workloads are applied.
#[derive(Clone, Debug, Default, PartialEq, Eq, Serialize, Deserialize, Encode, Decode)]
pub struct ApplyTerms {
    /// That of the application which applies them, and which leaves alone what a later one has applied. An operator has none.
    #[n(0)]
    pub app_version: Option<AppVersion>,
    #[n(1)]
    pub revisions: BTreeMap<Name, Revision>,
    /// The set that the workloads belong to from now on.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    #[n(2)]
    pub set: Option<String>,
    /// The set's other workloads are unloaded.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    #[n(3)]
    pub prune: Option<bool>,
}

/// The job before an update. All else that it has is the new revision's: its code, variables, secrets, targets and confinement.
#[derive(Clone, Debug, Default, PartialEq, Eq, Encode, Decode)]
pub struct Before {
    /// The type of job. Without one, `command` is run.
    #[n(0)]
    pub handler: Option<RuntimeKind>,
    #[n(1)]
    pub command: Vec<String>,
    #[n(2)]
    pub timeout: Option<Duration>,
}

/// What a workload must be at for an apply to go through.
///
/// `3` stands for the revision alone, and `0` for a workload that does not exist. A definition that was read back has
/// one such as `3.5`, which is also outdated by the changes that make no revision, as `scale` and `stop` do.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize, Encode, Decode)]
pub struct Revision {
    #[n(0)]
    pub(crate) number: u32,
    #[n(1)]
    pub(crate) edits: Option<u64>,
}

impl ApplyTerms {
    pub(crate) fn check_set(&self, specs: &[Spec]) -> Result<(), Error> {
        let is_name =
            |set: &String| (1..=limits::PATH_BYTES).contains(&set.len()) && !set.contains(char::is_control);
        Err(ErrorCode::Invalid.with(match (&self.set, self.prune) {
            (Some(set), _) if !is_name(set) => {
                format!("a set's name has 1 to {} bytes, and no control characters", limits::PATH_BYTES)
            }
            (None, Some(true)) => "only a set can be pruned".into(),
            (_, Some(true)) if specs.is_empty() => {
                "a set with no workload is not pruned; unload them by name".into()
            }
            _ => return Ok(()),
        }))
    }
}

impl From<u32> for Revision {
    fn from(number: u32) -> Self {
        Self { number, edits: None }
    }
}

impl FromStr for Revision {
    type Err = Error;

    fn from_str(text: &str) -> Result<Self, Error> {
        let (number, edits) =
            text.split_once('.').map_or((text, None), |(number, edits)| (number, Some(edits)));
        let invalid = |_| {
            ErrorCode::Invalid
                .with("a revision is a number such as 3, or what `definition` gives, such as 3.5")
        };
        Ok(Self {
            number: number.parse().map_err(invalid)?,
            edits: edits.map(str::parse).transpose().map_err(invalid)?,
        })
    }
}

impl fmt::Display for Revision {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        match self.edits {
            Some(edits) => write!(f, "{}.{edits}", self.number),
            None => self.number.fmt(f),
        }
    }
}

impl Spec {
    /// One replica, with every setting at its default.
    pub fn new(name: Name, runtime: RuntimeKind) -> Self {
        Self {
            name,
            replicas: Replicas::Count(1),
            move_after: None,
            update: Update::default(),
            priority: Priority::default(),
            template: Arc::new(Template::new(runtime)),
            before: None,
            after: None,
        }
    }

    /// The level that the controllers must have to store it.
    pub fn level(&self) -> Level {
        let Self { name: _, replicas: _, move_after: _, update, priority, template, before: _, after: _ } =
            self;
        let Update {
            max_surge: _,
            max_unavailable: _,
            min_ready: _,
            deadline: _,
            auto_rollback: _,
            canary: _,
        } = update;
        let Priority { level: _, preempt: _, preemptible: _ } = priority;
        template.level()
    }

    /// How many replicas may be stopped for an update or a move at once. Shards are many, and each is soon back.
    pub(crate) fn may_be_stopped(&self) -> u32 {
        match (self.update.max_unavailable, self.template.shards) {
            (0, Some(shards)) => shards.div_ceil(8),
            // A replica that cannot surge would never move if nothing were allowed to be unavailable.
            (most, _) => most.max(1),
        }
    }

    pub fn template_mut(&mut self) -> &mut Template {
        Arc::make_mut(&mut self.template)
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
            canary: None,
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
