//! Who made a workload's latest revisions, and what each changed. It holds the names of keys and no values, so any role
//! may read it.

use minicbor::{Decode, Encode};

use crate::api::RevisionInfo;
use crate::cluster::Step;
use crate::limits;
use crate::model::Template;

#[derive(Clone, Debug, Default, Encode, Decode)]
#[cbor(transparent)]
pub(super) struct History(#[n(0)] Vec<Entry>);

#[derive(Clone, Debug, Encode, Decode)]
struct Entry {
    #[n(0)]
    revision: u32,
    #[n(1)]
    time_ms: u64,
    #[n(2)]
    actor: Box<str>,
    #[n(3)]
    reason: Reason,
    /// A bit for each of `KEYS`.
    #[n(4)]
    changed: u64,
    #[n(5)]
    failure: Option<Box<str>>,
}

/// Why a revision was made.
#[derive(Clone, Copy, Debug, PartialEq, Encode, Decode)]
#[cbor(flat)]
pub(crate) enum Reason {
    #[n(0)]
    Apply,
    #[n(1)]
    Restart,
    #[n(2)]
    Secret,
}

type Differs = fn(&Template, &Template) -> bool;

/// Their positions are stored, so a new one goes at the end.
const KEYS: [(&str, Differs); 22] = [
    ("runtime", |a, b| a.runtime != b.runtime),
    ("command", |a, b| a.args != b.args),
    ("package", |a, b| a.package != b.package),
    ("image", |a, b| a.image() != b.image()),
    ("env", |a, b| a.env != b.env),
    ("files", |a, b| a.process().files != b.process().files),
    ("config", |a, b| a.config != b.config),
    ("secrets", |a, b| a.secrets != b.secrets),
    ("volumes", |a, b| a.volumes != b.volumes),
    ("ports", |a, b| a.ports != b.ports),
    ("connects_to", |a, b| a.connects_to != b.connects_to),
    ("may_submit", |a, b| a.may_submit != b.may_submit),
    ("resources", |a, b| a.resources != b.resources || a.gpu != b.gpu),
    ("limits", |a, b| a.memory_limit != b.memory_limit || a.process().limits != b.process().limits),
    ("placement", |a, b| a.placement != b.placement),
    ("isolation", |a, b| a.process().confinement != b.process().confinement),
    ("exclusive", |a, b| a.exclusive != b.exclusive),
    ("lease", |a, b| a.lease != b.lease),
    ("restart", |a, b| a.restart != b.restart),
    ("stop_grace", |a, b| a.stop_grace != b.stop_grace),
    ("readiness", |a, b| a.readiness != b.readiness),
    ("liveness", |a, b| a.liveness != b.liveness),
];

impl History {
    /// `old` is the template that the revision replaces.
    pub fn add(
        &mut self,
        step: &Step,
        revision: u32,
        reason: Reason,
        old: Option<&Template>,
        new: &Template,
    ) {
        let differing =
            KEYS.iter().enumerate().filter(|(_, (_, differs))| old.is_some_and(|old| differs(old, new)));
        let changed = differing.map(|(position, _)| 1 << position).sum();
        if self.0.len() >= limits::REVISIONS {
            self.0.remove(0);
        }
        self.0.reserve_exact(1);
        self.0.push(Entry {
            revision,
            time_ms: step.time_ms,
            actor: step.actor.as_str().into(),
            reason,
            changed,
            failure: None,
        });
    }

    pub fn note_failure(&mut self, revision: u32, why: Option<&str>) {
        if let Some(entry) = self.0.iter_mut().find(|entry| entry.revision == revision) {
            entry.failure = why.map(Into::into);
        }
    }

    /// Oldest first. The `current` revision and the `previous` one are among them, however old.
    pub fn infos(&self, current: u32, previous: Option<u32>) -> Vec<RevisionInfo> {
        let mut numbers =
            Vec::from_iter(self.0.iter().map(|entry| entry.revision).chain([current]).chain(previous));
        numbers.sort_unstable();
        numbers.dedup();
        let info = |revision| {
            let entry = self.0.iter().find(|entry| entry.revision == revision);
            let changed = KEYS
                .iter()
                .enumerate()
                .filter(|(position, _)| entry.is_some_and(|entry| entry.changed >> position & 1 == 1));
            let cause = entry.map(|entry| match entry.reason {
                Reason::Apply => "apply".into(),
                Reason::Restart => "restart".into(),
                Reason::Secret => "secret".into(),
            });
            RevisionInfo {
                revision,
                time_ms: entry.map(|entry| entry.time_ms),
                actor: entry.map(|entry| entry.actor.to_string()),
                cause,
                changed: changed.map(|(_, (key, _))| (*key).into()).collect(),
                current: revision == current,
                rollback_target: Some(revision) == previous,
                failure: entry.and_then(|entry| Some(entry.failure.as_deref()?.into())),
            }
        };
        numbers.into_iter().map(info).collect()
    }
}
