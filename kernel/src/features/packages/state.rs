//! The packages and signers that no workload or job may name again.

use crate::api::Revocations;
use crate::base::{Error, ErrorCode};
use crate::cluster::{Detail, Step};
use crate::format::TableId;
use crate::io::{Rows, Table};
use crate::limits;
use crate::model::{Revocation, Template};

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

    /// Says whether that is new.
    pub(crate) fn revoke(&mut self, step: &mut Step, what: Revocation) -> Result<bool, Error> {
        if self.revocations.contains_key(&what) {
            return Ok(false);
        } else if self.revocations.len() >= limits::REVOCATIONS {
            return Err(ErrorCode::Limit
                .with(format!("at most {} packages and signers can be revoked", limits::REVOCATIONS)));
        }
        self.revocations.insert(what, ());
        step.record("revoke", "package", Detail::CodeRevoked(what));
        Ok(true)
    }

    /// That its package, if it has one, is not revoked.
    pub(crate) fn check(&self, template: &Template) -> Result<(), Error> {
        let Some(package) = template.package.as_ref().filter(|_| !self.revocations.is_empty()) else {
            return Ok(());
        };
        match package.revocations().find(|one| self.revocations.contains_key(one)) {
            Some(what) => Err(ErrorCode::Revoked
                .with(format!("`{}` may not run, since {what} was revoked", package.head.name))),
            None => Ok(()),
        }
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
