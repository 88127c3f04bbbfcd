//! Jobs that running work submits. A child never gets what its submitter does not have.

use std::sync::Arc;

use super::{JobKind, Priority, RuntimeKind, Submittable, Template};
use crate::base::{Error, ErrorCode, Name};
use crate::limits;

/// An instance or a claim, as what limits its children.
pub(crate) struct Parent<'a> {
    pub name: &'a Name,
    pub template: &'a Template,
    pub priority: Priority,
    /// An instance has 0, as does a job that an operator submitted.
    pub depth: u8,
}

impl Parent<'_> {
    /// Makes `kind` a child's, or says why it cannot be.
    pub fn adopt(&self, kind: &mut JobKind) -> Result<(), Error> {
        let name = kind.template.runtime.name().unwrap_or(&kind.name).clone();
        let is_process = kind.template.runtime == RuntimeKind::Process;
        let is_named = self.lists(Submittable::Named(name.clone()))
            && (!is_process || self.template.runtime == RuntimeKind::Process);
        let refuse = |why: &str| {
            Err(ErrorCode::Forbidden.with(format!("`{}` may not submit `{name}`: {why}", self.name)))
        };
        if !(is_named || (is_process && self.lists(Submittable::Process(name.clone())))) {
            let prefix =
                if is_process && self.template.runtime != RuntimeKind::Process { "process:" } else { "" };
            return refuse(&format!("add `{prefix}{name}` to its `may_submit`"));
        } else if let Some(key) = self.excess(kind) {
            return refuse(&format!("that job asks for more in `{key}` than it has itself"));
        } else if self.depth >= limits::JOB_DEPTH {
            return Err(ErrorCode::Limit.with(format!("jobs nest at most {} deep", limits::JOB_DEPTH)));
        }
        kind.depth = Some(self.depth + 1);
        if is_process {
            self.confine(Arc::make_mut(&mut kind.template), is_named);
        }
        Ok(())
    }

    fn lists(&self, entry: Submittable) -> bool {
        self.template.may_submit.as_ref().is_some_and(|all| all.contains(&entry))
    }

    /// The key under which the child has something that the parent lacks.
    fn excess(&self, JobKind { template: child, priority, .. }: &JobKind) -> Option<&'static str> {
        let own = self.template;
        let (theirs, ours) = (&child.process().confinement, &own.process().confinement);
        let floor = own.isolation().unwrap_or(super::Isolation::Standard);
        let excesses = [
            ("secrets", child.secret_names().any(|name| own.secret_names().all(|other| other != name))),
            ("connects_to", !child.connects_to.is_subset(&own.connects_to)),
            ("may_submit", child.may_submit.iter().flatten().any(|entry| !self.lists(entry.clone()))),
            ("priority", priority.level > self.priority.level.max(0)),
            ("preempt", priority.preempt && !self.priority.preempt),
            ("isolation", child.isolation().is_some_and(|level| level < floor)),
            ("image", child.runtime == RuntimeKind::Process && child.image() != own.image()),
            (
                "user",
                child.container().is_some_and(|one| own.container().is_none_or(|own| own.user != one.user)),
            ),
            ("user", theirs.user.is_some() && theirs.user != ours.user),
            ("writable", !theirs.writable.is_subset(&ours.writable)),
            ("capabilities", !theirs.capabilities.is_subset(&ours.capabilities)),
        ];
        excesses.into_iter().find_map(|(key, exceeds)| exceeds.then_some(key))
    }

    /// A command is confined as its parent is. If `is_bound`, it also runs only where its parent could.
    fn confine(&self, child: &mut Template, is_bound: bool) {
        let isolation = &mut child.process_mut().confinement.isolation;
        *isolation = isolation.or(self.template.isolation());
        if is_bound {
            let (theirs, ours) = (&mut child.placement, &self.template.placement);
            theirs.min_tier = theirs.min_tier.max(ours.min_tier);
            theirs.host = ours.host.clone().or(theirs.host.take());
            theirs.require.retain(|rule| !ours.require.contains(rule));
            theirs.require.extend(ours.require.iter().cloned());
        }
    }
}
