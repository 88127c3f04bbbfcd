//! Telling the operator of refusals, without letting those who are refused fill the audit log.

use std::collections::BTreeSet;

use super::leader::Leader;
use super::proposals::Origin;
use crate::api::Event;
use crate::base::{Error, Instant, NodeId};
use crate::io::Io;
use crate::ledger::{AuditCommand, Command};
use crate::limits;
use crate::model::TokenId;

/// What has been recorded in the present period.
#[derive(Default)]
pub(super) struct Refusals {
    until: Instant,
    listed: usize,
    tokens: BTreeSet<TokenId>,
}

impl Refusals {
    fn at(&mut self, now: Instant) -> &mut Self {
        if now >= self.until {
            *self = Self { until: now + limits::STRANGER_LIFE, ..Self::default() };
        }
        self
    }
}

impl Leader {
    /// Tells of a refusal that concerns a listed peer, in the log, the events and the audit chain.
    pub fn raise(&mut self, io: &mut Io, subject: String, error: Error) {
        let refusals = self.refusals.at(io.now);
        refusals.listed += 1;
        let recorded = refusals.listed <= limits::REFUSAL_RECORDS;
        self.report(io, subject, error, recorded);
    }

    /// Anyone can cause this. So it is told only of a true `token`, and once for each, or a stranger could
    /// push all else out of the audit chain.
    pub fn refuse_join(&mut self, io: &mut Io, node: NodeId, token: Option<TokenId>, error: &Error) {
        let tokens = &mut self.refusals.at(io.now).tokens;
        match token.is_some_and(|token| tokens.len() < limits::REFUSAL_RECORDS && tokens.insert(token)) {
            true => self.report(io, node.to_string(), error.clone(), true),
            false => io.refuse(node, error.message()),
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
