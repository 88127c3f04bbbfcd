//! Telling the operator of refusals, without letting those who are refused fill the audit log.

use super::leader::Leader;
use super::proposals::Origin;
use crate::api::Event;
use crate::base::{Error, Instant};
use crate::io::Io;
use crate::ledger::{AuditCommand, Command};
use crate::limits;

#[derive(Default)]
pub(super) struct Refusals {
    listed: Budget,
    strangers: Budget,
}

#[derive(Default)]
struct Budget {
    left: u32,
    until: Instant,
}

impl Budget {
    fn spend(&mut self, now: Instant) -> bool {
        if now >= self.until {
            *self = Self { left: limits::REFUSAL_RECORDS, until: now + limits::STRANGER_LIFE };
        }
        let left = self.left;
        self.left = left.saturating_sub(1);
        left > 0
    }
}

impl Leader {
    /// Tells of a refusal that concerns a listed peer, in the log, the events and the audit chain.
    pub fn raise(&mut self, io: &mut Io, subject: String, error: Error) {
        let recorded = self.refusals.listed.spend(io.now);
        self.report(io, subject, error, recorded);
    }

    /// Anyone can cause this, so past the limit it is not even logged.
    pub fn raise_stranger(&mut self, io: &mut Io, subject: String, error: Error) {
        match self.refusals.strangers.spend(io.now) {
            true => self.report(io, subject, error, true),
            false => io.refused_messages += 1,
        }
    }

    fn report(&mut self, io: &mut Io, subject: String, error: Error, recorded: bool) {
        tracing::warn!(subject, code = %error.code(), "{error}");
        if recorded && self.proposals.len() < limits::CALLS {
            let command = AuditCommand::Refused {
                subject: subject.clone(),
                detail: format!("{}: {error}", error.code()),
            };
            self.proposals.push(None, Command::Audit(command), Origin::Nobody);
        }
        io.emit(Event::Problem { subject, error });
    }
}
