//! A host that was given a token: whom that has it obey, and asking to be let in.

use std::time::Duration;

use serde::{Deserialize, Serialize};

use super::{Enrolment, Host};
use crate::api::Departure;
use crate::base::{Error, ErrorCode, clip};
use crate::io::Io;
use crate::model::Token;
use crate::wire::{Session, ToController};

#[derive(Clone, Debug, Serialize, Deserialize)]
pub(super) struct Joining {
    token: Token,
    /// The host obeyed nobody before, and is to obey nobody again if it is refused.
    introduced: bool,
}

impl Host {
    /// `owner_named` says that the owner has named the controllers. They may be those of a cluster that
    /// has imported the bundle of the token's.
    pub(super) fn take_token(&mut self, io: &mut Io, token: Token, owner_named: bool) -> Result<(), Error> {
        let terms =
            token.pass.terms().ok_or_else(|| ErrorCode::Invalid.with("the token's signature is wrong"))?;
        let (id, issuer) = (token.id(), token.pass.issuer);
        let pending = self.enrolment.joining.as_ref();
        if self.enrolment.joined == Some(id) || pending.is_some_and(|joining| joining.token.id() == id) {
            return Ok(());
        }
        if !owner_named && pending.is_some_and(|joining| joining.introduced) && self.instances.is_empty() {
            self.unenrol(io);
        }
        let enrolment = &mut self.enrolment;
        let introduced = !owner_named && enrolment.cluster.is_none();
        if !owner_named {
            if enrolment.cluster.is_some_and(|(pinned, _)| pinned != issuer) {
                let message = "this host serves another cluster than the token's; to leave that one, run `moorline down` and `moorline id --reset`";
                return Err(ErrorCode::Conflict.with(message));
            }
            if introduced {
                io.allegiance.reset(&mut io.journal);
            }
            enrolment
                .controllers
                .retain(|(id, _)| !introduced && terms.controllers.iter().all(|(named, _)| named != id));
            for (id, addrs) in terms.controllers {
                enrolment.controllers.extend(addrs.is_empty().then_some((id, None)));
                enrolment.controllers.extend(addrs.into_iter().map(|addr| (id, Some(addr))));
                // Pinned before any connection, so the token is shown to no other cluster.
                enrolment.cluster.get_or_insert((issuer, id));
            }
        }
        enrolment.name = enrolment.name.take().or(terms.offer.and_then(|offer| offer.name));
        enrolment.joining = Some(Joining { token, introduced });
        self.save_enrolment(io);
        Ok(())
    }

    fn unenrol(&mut self, io: &mut Io) {
        self.enrolment = Enrolment::default();
        io.allegiance.reset(&mut io.journal);
    }

    /// For a leader whose key and cluster have been verified.
    pub(super) fn application(&self, session: Session) -> Option<ToController> {
        let (token, (cluster, _)) = (&self.enrolment.joining.as_ref()?.token, self.enrolment.cluster?);
        Some(ToController::Join { session, pass: token.pass.clone(), proof: token.prove(cluster, self.id) })
    }

    pub(super) fn on_verdict(&mut self, io: &mut Io, result: Result<(), Error>) {
        let Some(Joining { token, introduced }) = self.enrolment.joining.take() else { return };
        match result {
            Ok(()) => {
                tracing::info!("joined");
                self.enrolment.joined = Some(token.id());
            }
            Err(error) => {
                if introduced && self.instances.is_empty() {
                    self.unenrol(io);
                }
                io.failure = Some(error.code().with(format!("cannot join: {}", clip(error.message(), 512))));
                self.leave(io, Departure::Restart { grace: Duration::ZERO });
            }
        }
        self.save_enrolment(io);
    }

    pub fn has_joined(&self, io: &Io) -> bool {
        self.enrolment.joining.is_none() && io.journal.was_tried(self.enrolment_ticket)
    }
}
