//! Telling the operator of refusals, without letting those who are refused fill the audit log.

use std::collections::BTreeSet;

use super::proposals::Proposals;
use crate::api::Event;
use crate::base::{Error, Instant, NodeId};
use crate::cluster::AuditCommand;
use crate::io::Io;
use crate::ledger::Command;
use crate::limits;
use crate::model::TokenId;

/// What has been recorded in the present period.
#[derive(Default)]
pub(crate) struct Refusals {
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

    /// Tells of a refusal that concerns a listed peer, in the log, the events and the audit chain.
    pub fn raise(&mut self, io: &mut Io, proposals: &mut Proposals, subject: String, error: Error) {
        let refusals = self.at(io.now);
        refusals.listed += 1;
        let recorded = refusals.listed <= limits::REFUSAL_RECORDS;
        report(io, proposals, subject, error, recorded);
    }

    /// Anyone can cause this. So it is told only of a true `token`, and once for each, or a stranger could
    /// push all else out of the audit chain.
    pub fn refuse_join(
        &mut self,
        io: &mut Io,
        proposals: &mut Proposals,
        node: NodeId,
        token: Option<TokenId>,
        error: &Error,
    ) {
        let tokens = &mut self.at(io.now).tokens;
        match token.is_some_and(|token| tokens.len() < limits::REFUSAL_RECORDS && tokens.insert(token)) {
            true => report(io, proposals, node.to_string(), error.clone(), true),
            false => io.refuse(node, error.message()),
        }
    }
}

fn report(io: &mut Io, proposals: &mut Proposals, subject: String, error: Error, recorded: bool) {
    tracing::warn!(subject, code = %error.code(), "{error}");
    if recorded {
        let command =
            AuditCommand::Refused { subject: subject.clone(), detail: format!("{}: {error}", error.code()) };
        proposals.offer(Command::Audit(command));
    }
    io.emit(Event::Problem { subject, error });
}
