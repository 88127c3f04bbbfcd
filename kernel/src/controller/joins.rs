//! A host shows a token.

use std::time::Duration;

use super::leader::Leader;
use super::proposals::Origin;
use crate::base::{ErrorCode, NodeId, Signed};
use crate::io::Io;
use crate::ledger::{AdmissionCommand, Command, Ledger, NodeCommand};
use crate::limits;
use crate::model::{Applicant, Pass};
use crate::wire::{Session, ToHost};

/// Between two tries of one key. Each costs two signature checks.
const PAUSE: Duration = Duration::from_millis(500);

impl Leader {
    pub fn on_join(
        &mut self,
        io: &mut Io,
        ledger: &Ledger,
        from: NodeId,
        session: Session,
        pass: &Pass,
        proof: &Signed<Applicant>,
    ) {
        let Some(live) =
            self.fleet.live(from).filter(|live| live.session == session && live.next_join <= io.now)
        else {
            return;
        };
        live.next_join = io.now + PAUSE;

        let proven =
            pass.terms().filter(|terms| proof.open(terms.holder, ledger.cluster.id) == Some(Applicant(from)));
        let Some(entitlement) = proven.map(|terms| pass.entitlement(terms)) else {
            let result = Err(ErrorCode::TokenRefused.with("the token's signatures are wrong"));
            return io.tell_host(from, ToHost::Verdict { session, result });
        };
        match ledger.verdict(from, &entitlement, io.wall_ms) {
            Ok(Some(_)) if self.proposals.len() >= limits::CALLS => {}
            Ok(Some(_)) => {
                let command = Command::Admission(AdmissionCommand::Redeem { node: from, entitlement });
                self.proposals.push(None, command, Origin::Join(from, session));
                // In the same entry, so that the cluster knows it by its name as soon as it has joined.
                if let Some(facts) = self.fleet.contacts[&from].facts.clone() {
                    self.proposals.push(
                        None,
                        Command::Node(NodeCommand::Describe { node: from, facts: Box::new(facts) }),
                        Origin::Nobody,
                    );
                }
            }
            verdict => {
                if let Err(error) = &verdict {
                    self.refuse_join(io, from, ledger.recognises(&entitlement, io.wall_ms), error);
                }
                // A host takes the answer as final, and a deposed leader may not know of the invitation.
                self.quorum.tell(from, ToHost::Verdict { session, result: verdict.map(drop) });
            }
        }
    }
}
