//! The packages that workloads and jobs name, and those that they may never name again.

use std::sync::Arc;

use super::{Cause, Change, Ledger, Step};
use crate::api::Revocations;
use crate::base::{Error, ErrorCode};
use crate::limits;
use crate::model::{PackageRef, Revocation, Template};

impl Ledger {
    /// Queued jobs fail when their turn comes, since there may be a million of them.
    pub(super) fn revoke_code(&mut self, step: &mut Step, what: Revocation) -> Result<(), Error> {
        if self.revocations.contains_key(&what) {
            return Ok(());
        } else if self.revocations.len() >= limits::REVOCATIONS {
            return Err(ErrorCode::Limit
                .with(format!("at most {} packages and signers can be revoked", limits::REVOCATIONS)));
        }
        self.revocations.insert(what, ());
        self.record(step, "revoke", "package", what.to_string());
        let hit = |template: &Template| {
            template.package.iter().any(|package| package.revocations().any(|one| one == what))
        };

        let workloads =
            self.workloads.iter().filter(|(_, row)| row.templates.values().any(|template| hit(template)));
        for name in workloads.map(|(name, _)| name.clone()).collect::<Vec<_>>() {
            let doomed =
                self.instances_of(&name).filter(|(_, row)| !row.is_ended() && hit(self.template_of(row)));
            for fence in doomed.map(|(fence, _)| fence).collect::<Vec<_>>() {
                self.retract(step, fence, Cause::Recalled, format_args!("{what} was revoked"));
            }
            step.outcome.changes.push(Change::Workload(name));
        }
        let doomed = self.claims.values().filter(|claim| hit(&claim.assignment.template));
        for job in doomed.map(|claim| claim.job).collect::<Vec<_>>() {
            self.condemn(step, job);
        }
        Ok(())
    }

    /// That its package, if it has one, is not revoked.
    pub(crate) fn check_package(&self, template: &Template) -> Result<(), Error> {
        let Some(package) = template.package.as_ref().filter(|_| !self.revocations.is_empty()) else {
            return Ok(());
        };
        match package.revocations().find(|one| self.revocations.contains_key(one)) {
            Some(what) => Err(ErrorCode::Revoked
                .with(format!("`{}` may not run, since {what} was revoked", package.head.name))),
            None => Ok(()),
        }
    }

    /// Those of every revision that is kept, and of every unfinished job. One may come many times.
    pub(crate) fn packages(&self) -> impl Iterator<Item = &Arc<PackageRef>> {
        let templates = self.workloads.values().flat_map(|row| row.templates.values());
        templates
            .chain(self.live_kinds().map(|(_, kind)| &kind.template))
            .filter_map(|template| template.package.as_ref())
    }

    pub(crate) fn revocations(&self) -> Revocations {
        let mut all = Revocations::default();
        for what in self.revocations.keys() {
            match what {
                Revocation::Package(id) => all.packages.push(id.to_string()),
                Revocation::Signer(key) => all.signers.push(*key),
            }
        }
        all
    }
}
