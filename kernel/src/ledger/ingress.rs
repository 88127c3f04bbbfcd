//! The one workload that may reach every exposed port.

use serde::{Deserialize, Serialize};

use super::{Change, Ledger, Step};
use crate::api::IngressInfo;
use crate::base::{Encrypted, Error, ErrorCode, Name};

#[derive(Clone, Debug, Default, Serialize, Deserialize)]
pub struct Ingress {
    /// Counts the changes.
    pub designation: u64,
    /// With its credential.
    pub holder: Option<(Name, Encrypted)>,
}

#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub struct Designate {
    /// The designation that the operator saw.
    pub after: u64,
    /// The workload, the revision of it that the operator saw, and its new credential.
    pub holder: Option<(Name, u32, Encrypted)>,
}

impl Ingress {
    pub fn is(&self, workload: &Name) -> bool {
        self.holder.as_ref().is_some_and(|(name, _)| name == workload)
    }

    pub(crate) fn info(&self) -> IngressInfo {
        IngressInfo {
            workload: self.holder.as_ref().map(|(name, _)| name.to_string()),
            designation: self.designation,
        }
    }
}

impl Ledger {
    pub(super) fn designate(
        &mut self,
        step: &mut Step,
        Designate { after, holder }: Designate,
    ) -> Result<IngressInfo, Error> {
        let moved = |what: String| Err(ErrorCode::Conflict.with(format!("{what}; look at it again")));
        let now = self.cluster.ingress.designation;
        if after != now {
            return moved(format!("the designation is {now}, not {after}"));
        }
        if let Some((name, seen, _)) = &holder
            && let revision = self.loaded(name)?.revision
            && revision != *seen
        {
            return moved(format!("`{name}` is at revision {revision}, not {seen}"));
        }
        holder.iter().try_for_each(|(_, _, credential)| self.check_generation(credential))?;
        if holder.is_some() || self.cluster.ingress.holder.is_some() {
            self.set_ingress(step, holder.map(|(name, _, credential)| (name, credential)));
        }
        Ok(self.cluster.ingress.info())
    }

    pub(super) fn set_ingress(&mut self, step: &mut Step, holder: Option<(Name, Encrypted)>) {
        let designation = self.cluster.ingress.designation + 1;
        let old =
            std::mem::replace(&mut self.cluster.ingress, Ingress { designation, holder: holder.clone() });
        self.record(
            step,
            "ingress",
            holder.as_ref().map_or("nobody", |(name, _)| name),
            format!("designation {designation}"),
        );
        step.outcome
            .changes
            .extend(old.holder.into_iter().chain(holder).map(|(name, _)| Change::Ingress(name)));
    }
}
