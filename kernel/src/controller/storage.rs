//! When a controller's ledger goes to its store, and what the log is told once it is there.

use std::collections::BTreeSet;
use std::time::Duration;

use crate::base::Instant;
use crate::io::{Io, Ticket};
use crate::ledger::Ledger;
use crate::model::Version;
use crate::port::LogCommand;

/// The log is what makes a change durable, so its rows can follow at leisure.
const STORE_DELAY: Duration = Duration::from_secs(1);

/// Unless this many have changed, which keeps the step that encodes them short, and its batch small.
const STORE_ROWS: usize = 8192;

pub(super) struct Storage {
    /// One that joins has no log until it has stored a ledger for the log to go on from.
    log_is_open: bool,
    store_at: Option<Instant>,
    /// The index that the rows on their way to the store are true at.
    storing: Vec<(Ticket, u64)>,
}

impl Storage {
    pub fn new(log_is_open: bool) -> Self {
        Self { log_is_open, store_at: None, storing: Vec::new() }
    }

    pub fn log_is_open(&self) -> bool {
        self.log_is_open
    }

    /// Whether the store has all of the ledger.
    pub fn is_current(&self) -> bool {
        self.storing.is_empty() && self.store_at.is_none()
    }

    pub fn on_change(&mut self, now: Instant) {
        self.store_at.get_or_insert(now + STORE_DELAY);
    }

    /// What the log may do, now that more rows are durable.
    pub fn poll_stored(&mut self, io: &Io, ledger: &Ledger) -> Option<LogCommand> {
        let (_, index) = self.storing.extract_if(.., |(ticket, _)| io.journal.is_durable(*ticket)).last()?;
        Some(match std::mem::replace(&mut self.log_is_open, true) {
            true => LogCommand::Compact { index },
            false => LogCommand::Open {
                applied: Version { index, ..ledger.cluster.version },
                founders: BTreeSet::new(),
            },
        })
    }

    pub fn store_if_due(&mut self, io: &mut Io, ledger: &mut Ledger) {
        if self.store_at.is_some_and(|at| at <= io.now || ledger.unflushed() >= STORE_ROWS) {
            self.store(io, ledger);
        }
    }

    pub fn store(&mut self, io: &mut Io, ledger: &mut Ledger) {
        if self.store_at.take().is_some() {
            ledger.flush(&mut io.journal);
            // While the disk is slow, only the oldest and the newest matter.
            self.storing.truncate(1);
            self.storing.push((io.journal.latest(), ledger.cluster.version.index));
        }
    }

    pub fn deadline(&self) -> Option<Instant> {
        self.store_at
    }
}
