//! Starting a cluster again from a backup, or from what a surviving controller holds.

use std::collections::BTreeSet;

use crate::api::Recovered;
use crate::base::{Error, ErrorCode, Identity};
use crate::format::Level;
use crate::io::{Journal, VerifiedMembership};
use crate::ledger::{self, Ledger};
use crate::model::Blob;
use crate::port::Batch;

/// Above this, a fence would no longer be exact as a number in JSON.
const LAST_EPOCH: u32 = (1 << 13) - 1;

/// The start of a new epoch.
#[derive(Debug)]
pub struct Recovery<'a> {
    pub identity: &'a Identity,
    /// Of the build that will run it.
    pub level: Level,
    /// By default, the one after the ledger's.
    pub epoch: Option<u32>,
    pub random: u64,
    pub time_ms: u64,
    /// Those that the node will start with.
    pub blobs: &'a BTreeSet<Blob>,
}

impl Recovery<'_> {
    /// What to write to the store, so that the node starts as the only controller, with an empty log.
    ///
    /// `tail` is what its old log holds past the ledger. Some of that may never have been committed,
    /// but any of it may have been acknowledged, and all of it is a history that could have been.
    pub fn run(self, mut ledger: Ledger, tail: &[(u64, Vec<u8>)]) -> Result<(Batch, Recovered), Error> {
        for (index, bytes) in tail {
            let unreadable =
                |error| ErrorCode::Damaged.with(format!("log entry {index} cannot be read: {error}"));
            ledger::apply(&mut ledger, *index, bytes).map_err(unreadable)?;
        }
        ledger.check_level(self.level)?;
        let me = self.identity.id();
        let old = ledger.cluster.version.epoch;
        let outsider =
            || ErrorCode::NotController.with(format!("{me} is not one of the cluster's controllers"));
        let since = ledger.controllers.membership.members.get(&me).ok_or_else(outsider)?.since;
        let epoch = self.epoch.unwrap_or(old + 1);
        if !(old + 1..=LAST_EPOCH).contains(&epoch) {
            return Err(
                ErrorCode::Invalid.with(format!("the epoch must be from {} to {LAST_EPOCH}", old + 1))
            );
        }
        ledger::begin_epoch(&mut ledger, self.identity, epoch, self.random, self.time_ms);

        let mut journal = Journal::new(Default::default());
        let mut membership = VerifiedMembership::default();
        journal.replace_ledger(ledger.all_rows());
        membership.accept(&mut journal, since);
        membership.adopt(&mut journal, ledger.cluster.id, &ledger.controllers.membership);
        let warning = "whatever happened after this copy of the ledger is lost: demotions, removed peers and revocations are \
                       undone, and addresses that were bound later are open to first use. Apply the \
                       current peer list and workloads. \
                       If a lease was lengthened since, wait that long before you start this one";
        let batch = journal.poll_batch(Default::default()).expect("rows were written");
        Ok((batch, Recovered { id: me, epoch, warning: warning.into(), missing: ledger.lacking(self.blobs) }))
    }
}
