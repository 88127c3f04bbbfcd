//! How a change is rolled out: the builders, and the keys of `[update]`.

use std::time::Duration;

use moorline_kernel::base::units::duration;
use moorline_kernel::model::{self, Before, RuntimeKind, Spec};
use serde_json::{Value as Json, json};

use super::values::{command, versioned};
use crate::files::item::Value;
use crate::files::key::{Key, describe, read_table, write_table};
use crate::files::reader::{Field, Reader, set};
use crate::files::shape::Shape;
use crate::mistakes::Mistakes;

/// The limits of a rolling update, which also pace a drain.
#[derive(Clone, Copy, Debug, Default)]
#[must_use]
pub struct Update(pub(super) model::Update);

impl Update {
    /// How many replicas may have an old and a new instance at once; by default a quarter, rounded up.
    pub fn max_surge(self, replicas: u32) -> Self {
        Self(model::Update { max_surge: Some(replicas), ..self.0 })
    }

    /// How many replicas may be without a ready instance; 0 by default. Replicas that have to stop
    /// first go one at a time even then, and shards an eighth at a time.
    pub fn max_unavailable(self, replicas: u32) -> Self {
        Self(model::Update { max_unavailable: replicas, ..self.0 })
    }

    /// How long a new instance must stay ready before it counts; 1 s by default.
    pub fn min_ready(self, min_ready: Duration) -> Self {
        Self(model::Update { min_ready, ..self.0 })
    }

    /// How long a new instance may take to become ready; 5 minutes by default.
    pub fn deadline(self, deadline: Duration) -> Self {
        Self(model::Update { deadline, ..self.0 })
    }

    /// Whether a failed update returns to the last revision that worked; yes by default.
    pub fn auto_rollback(self, auto_rollback: bool) -> Self {
        Self(model::Update { auto_rollback, ..self.0 })
    }

    /// Gives a new revision only to this many replicas, the lowest, until it is [promoted](crate::Plane::promote) or rolled back.
    pub fn canary(self, replicas: u32) -> Self {
        Self(model::Update { canary: Some(replicas).filter(|count| *count > 0), ..self.0 })
    }
}

/// The job that has to succeed [before a new revision starts](crate::Workload::before_update), such as a migration. It has that
/// revision's code, variables, secrets and targets, and none of its volumes. It is tried once.
#[derive(Clone, Debug)]
#[must_use]
pub struct BeforeUpdate(pub(super) Before, pub(super) Mistakes);

impl BeforeUpdate {
    /// For a process: a command in place of its own.
    pub fn command(command: impl IntoIterator<Item = impl Into<String>>) -> Self {
        Self(
            Before { command: command.into_iter().map(Into::into).collect(), ..Before::default() },
            Mistakes::default(),
        )
    }

    pub(crate) fn of_type(name: &str) -> Self {
        let mut mistakes = Mistakes::default();
        Self(Before { handler: mistakes.note(RuntimeKind::handler(name)), ..Before::default() }, mistakes)
    }

    /// How long it may run; by default, without limit.
    pub fn timeout(self, timeout: Duration) -> Self {
        Self(Before { timeout: Some(timeout), ..self.0 }, self.1)
    }
}

/// `[update]`
pub(super) const UPDATE: &[Key<Spec>] = &[
    Key {
        name: "max_surge",
        shape: Shape::Count,
        about: "Replicas that may run twice at once; a quarter by default",
        read: |field, spec, reader| spec.update.max_surge = reader.count_of(field),
        write: |spec| Some(json!(spec.update.max_surge)),
    },
    Key {
        name: "max_unavailable",
        shape: Shape::Count,
        about: "Replicas that may be down at once; 0 by default",
        read: |field, spec, reader| set(&mut spec.update.max_unavailable, reader.count_of(field)),
        write: |spec| Some(json!(spec.update.max_unavailable)),
    },
    Key {
        name: "min_ready",
        shape: Shape::Word,
        about: "How long a new instance must stay ready; 1s by default",
        read: |field, spec, reader| set(&mut spec.update.min_ready, reader.duration(field)),
        write: |spec| Some(json!(duration(spec.update.min_ready))),
    },
    Key {
        name: "deadline",
        shape: Shape::Word,
        about: "How long it may take to become ready; 5m by default",
        read: |field, spec, reader| set(&mut spec.update.deadline, reader.duration(field)),
        write: |spec| Some(json!(duration(spec.update.deadline))),
    },
    Key {
        name: "auto_rollback",
        shape: Shape::Flag,
        about: "Whether a failed update is rolled back; true by default",
        read: |field, spec, reader| set(&mut spec.update.auto_rollback, reader.flag(field)),
        write: |spec| Some(json!(spec.update.auto_rollback)),
    },
    Key {
        name: "canary",
        shape: Shape::Count,
        about: "Replicas that get a new revision before `promote`",
        read: |field, spec, reader| spec.update.canary = reader.count_of(field).filter(|count| *count > 0),
        write: |spec| spec.update.canary.map(Json::from),
    },
    Key {
        name: "before",
        shape: Shape::Either(&[Shape::COMMAND, Shape::Table(|| describe(BEFORE))]),
        about: "A job that must succeed before a new revision starts",
        read: read_before,
        write: |spec| spec.before.as_ref().map(|before| write_table(BEFORE, before).into()),
    },
];

/// `[update.before]`
const BEFORE: &[Key<Before>] = &[
    Key {
        name: "command",
        shape: Shape::COMMAND,
        about: "Run in place of the process's own",
        read: |field, before, reader| before.command = command(field, reader),
        write: |before| before.handler.is_none().then(|| json!(before.command)),
    },
    Key {
        name: "type",
        shape: Shape::Word,
        about: "A type of job, for a task or for actors",
        read: |field, before, reader| before.handler = versioned(field, reader, RuntimeKind::handler),
        write: |before| before.handler.as_ref().map(|handler| json!(handler.full_name())),
    },
    Key {
        name: "timeout",
        shape: Shape::Word,
        about: "How long it may run",
        read: |field, before, reader| before.timeout = reader.duration(field),
        write: |before| Some(json!(before.timeout.map(duration))),
    },
];

/// A table, or the command alone.
fn read_before(field: Field, spec: &mut Spec, reader: &mut Reader) {
    let before = spec.before.insert(Box::default());
    match field.item.value {
        Value::Table(_) => read_table(BEFORE, field, &mut **before, reader),
        _ => before.command = command(field, reader),
    }
}
