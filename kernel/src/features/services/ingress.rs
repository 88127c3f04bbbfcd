//! The one workload that may reach every exposed port.

use std::ops::Deref;

use minicbor::{Decode, Encode};

use crate::api::IngressInfo;
use crate::base::{Encrypted, Error, ErrorCode, Name};
use crate::cluster::{Change, Detail, Step, Vault};
use crate::features::workloads::Workloads;
use crate::format::TableId;
use crate::io::{Rows, Single};

#[derive(Debug)]
pub struct Ingress(Single<IngressRow>);

#[derive(Clone, Debug, Default, Encode, Decode)]
pub struct IngressRow {
    /// Counts the changes.
    #[n(0)]
    pub designation: u64,
    /// With its credential.
    #[n(1)]
    pub holder: Option<(Name, Encrypted)>,
}

#[derive(Clone, Debug, PartialEq, Encode, Decode)]
pub struct Designate {
    /// The designation that the operator saw.
    #[n(0)]
    pub after: u64,
    /// The workload, the revision of it that the operator saw, and its new credential.
    #[n(1)]
    pub holder: Option<(Name, u32, Encrypted)>,
}

impl Ingress {
    pub(crate) fn new() -> Self {
        Self(Single::new(TableId::Ingress, IngressRow::default()))
    }

    pub(crate) fn tables(&mut self) -> [&mut dyn Rows; 1] {
        [&mut self.0]
    }

    pub fn is(&self, workload: &Name) -> bool {
        self.holder.as_ref().is_some_and(|(name, _)| name == workload)
    }

    pub(crate) fn info(&self) -> IngressInfo {
        IngressInfo {
            workload: self.holder.as_ref().map(|(name, _)| name.to_string()),
            designation: self.designation,
        }
    }

    pub(crate) fn credential_mut(&mut self) -> Option<&mut Encrypted> {
        self.0.edit().holder.as_mut().map(|(_, credential)| credential)
    }

    pub(crate) fn designate(
        &mut self,
        step: &mut Step,
        workloads: &Workloads,
        vault: &Vault,
        Designate { after, holder }: Designate,
    ) -> Result<IngressInfo, Error> {
        let moved = |what: String| Err(ErrorCode::Conflict.with(format!("{what}; look at it again")));
        let now = self.designation;
        if after != now {
            return moved(format!("the designation is {now}, not {after}"));
        }
        if let Some((name, seen, _)) = &holder
            && let revision = workloads.loaded(name)?.revision
            && revision != *seen
        {
            return moved(format!("`{name}` is at revision {revision}, not {seen}"));
        }
        holder.iter().try_for_each(|(_, _, credential)| vault.check_generation(credential))?;
        if holder.is_some() || self.holder.is_some() {
            self.set(step, holder.map(|(name, _, credential)| (name, credential)));
        }
        Ok(self.info())
    }

    pub(crate) fn set(&mut self, step: &mut Step, holder: Option<(Name, Encrypted)>) {
        let designation = self.designation + 1;
        let old = std::mem::replace(self.0.edit(), IngressRow { designation, holder: holder.clone() });
        step.record(
            "ingress",
            holder.as_ref().map_or("nobody", |(name, _)| name),
            Detail::Designation(designation),
        );
        step.changes.extend(old.holder.into_iter().chain(holder).map(|(name, _)| Change::Ingress(name)));
    }
}

impl Deref for Ingress {
    type Target = IngressRow;

    fn deref(&self) -> &IngressRow {
        &self.0
    }
}
