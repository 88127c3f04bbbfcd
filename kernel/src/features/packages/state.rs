//! The packages and signers that no workload or job may name again.

use crate::api::Revocations;
use crate::base::{Error, ErrorCode};
use crate::cluster::{Change, Detail, Step};
use crate::format::TableId;
use crate::io::{Rows, Table};
use crate::limits;
use crate::model::{Image, Revocation, Template};

#[derive(Debug)]
pub struct Packages {
    revocations: Table<Revocation, ()>,
}

impl Packages {
    pub(crate) fn new() -> Self {
        Self { revocations: Table::new(TableId::Revocations) }
    }

    pub(crate) fn tables(&mut self) -> [&mut dyn Rows; 1] {
        [&mut self.revocations]
    }

    /// All of them, or none. Returns those that are new.
    pub(crate) fn revoke(&mut self, step: &mut Step, all: &[Revocation]) -> Result<Vec<Revocation>, Error> {
        let new: Vec<_> = all.iter().copied().filter(|what| !self.revocations.contains_key(what)).collect();
        if !new.is_empty() && self.revocations.len() >= limits::REVOCATIONS {
            return Err(ErrorCode::Limit
                .with(format!("at most {} packages and signers can be revoked", limits::REVOCATIONS)));
        }
        for what in &new {
            self.revocations.insert(*what, ());
            step.record("revoke", "package", Detail::CodeRevoked(*what));
            step.changes.push(Change::Revocations);
        }
        Ok(new)
    }

    pub(crate) fn count(&self) -> u64 {
        self.revocations.len() as u64
    }

    /// That its package or its image is not revoked.
    pub(crate) fn check(&self, template: &Template) -> Result<(), Error> {
        if self.revocations.is_empty() {
            return Ok(());
        }
        let Some(what) = template.revocations().find(|one| self.revocations.contains_key(one)) else {
            return Ok(());
        };
        Err(ErrorCode::Revoked.with(match (&template.package, template.image()) {
            (Some(package), _) => format!("`{}` may not run, since {what} was revoked", package.head.name),
            (None, image) => {
                let name = image.map(Image::full_name).unwrap_or_default();
                format!("the image `{name}` may not run, since it or one with the same files was revoked")
            }
        }))
    }

    pub(crate) fn revocations(&self) -> Revocations {
        let mut all = Revocations::default();
        for what in self.revocations.keys() {
            match what {
                Revocation::Package(id) => all.packages.push(id.to_string()),
                Revocation::Signer(key) => all.signers.push(*key),
                Revocation::Files(_) => {}
            }
        }
        all
    }
}
