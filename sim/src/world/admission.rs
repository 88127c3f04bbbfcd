//! Tokens in the operator's hands, and in the hosts'.

use std::collections::BTreeMap;
use std::time::Duration;

use moorline::{ErrorCode, Tier};
use moorline_kernel::api::{AdmissionRequest as Ask, Reply, Request};
use moorline_kernel::base::{ClusterId, Error, Identity, Name};
use moorline_kernel::model::{Entitlement, Offer, Stub, Token};
use moorline_kernel::port::CallId;
use serde_json::json;

use super::{Node, World};
use crate::Action;
use crate::coverage::Sign;

/// The other cluster, of which there is nothing but a signing key.
const ABROAD: ClusterId = ClusterId([0xab; 16]);

#[derive(Default)]
pub(crate) struct Tokens {
    held: BTreeMap<String, Token>,
    /// The calls that lead to a token, with the name that it will have.
    awaited: BTreeMap<CallId, String>,
}

fn stub(token: &Token) -> Option<Stub> {
    match token.pass.entitlement(token.pass.terms()?) {
        Entitlement::Invitation(stub) => Some(stub),
        Entitlement::Secret(_) => None,
    }
}

impl World {
    /// Says whether the action is about tokens.
    pub(super) fn admit(&mut self, action: &Action) -> bool {
        let seconds = |seconds: &u32| Duration::from_secs((*seconds).into());
        let (ask, name) = match action {
            Action::Invite { name, tier, uses, life_s, foreign: true } => {
                let now_ms = self.machines[0].clock.read(self.now).wall_ms;
                let offer = Offer {
                    name: None,
                    tier: *tier,
                    expires_ms: now_ms + u64::from(*life_s) * 1000,
                    uses: *uses,
                };
                let holder = Identity::from_secret(&self.dice.bytes());
                let token = Token::new(ABROAD, &self.identity_of("abroad"), &holder, Vec::new(), Some(offer));
                self.tokens.held.insert(name.clone(), token);
                return true;
            }
            Action::Invite { name, tier, uses, life_s, .. } => {
                (Ask::Draft { name: None, tier: *tier, life: seconds(life_s), uses: *uses }, Some(&name[..]))
            }
            Action::RevokeInvitation { name } => match self.tokens.held.get(name).and_then(stub) {
                Some(stub) => (Ask::RevokeToken(stub), None),
                None => return true,
            },
            Action::Join { node, name } => {
                self.join(self.node(node), name);
                return true;
            }
            Action::Rotate { grace_s } => (Ask::Rotate { grace: seconds(grace_s) }, None),
            Action::Policy { policy } => (Ask::SetPolicy(*policy), None),
            Action::Secret { tier: Tier::Discovered } => (Ask::WipeSecret, None),
            Action::Secret { tier } => (Ask::NewSecret { tier: *tier }, Some("secret")),
            Action::Federate { tier: Tier::Discovered } => (Ask::Unfederate(Name::lossy("abroad")), None),
            Action::Federate { tier } => {
                let keys = [json!({"key": self.identity_of("abroad").id()})];
                let bundle = json!({"name": "abroad", "cluster": "ab".repeat(16), "keys": keys});
                (
                    Ask::Import {
                        bundle: serde_json::from_value(bundle).expect("it is a bundle"),
                        tier: *tier,
                    },
                    None,
                )
            }
            _ => return false,
        };
        self.ask_for(ask, name);
        true
    }

    fn ask_for(&mut self, ask: Ask, token: Option<&str>) {
        let call = self.request_anywhere(Request::Admission(ask));
        self.tokens.awaited.extend(call.zip(token.map(str::to_owned)));
    }

    /// Takes the next step towards a token.
    pub(super) fn follow_up(&mut self, call: CallId, reply: &Result<Reply, Error>) {
        match (self.tokens.awaited.remove(&call), reply) {
            (Some(name), Ok(Reply::Join(_))) => self.ask_for(Ask::Secret, Some(&name)),
            (Some(name), Ok(Reply::Token(text))) => {
                let token: Token = text.as_str().parse().expect("a token can be read");
                stub(&token).into_iter().for_each(|stub| self.ask_for(Ask::Register(stub), None));
                self.tokens.held.insert(name, token);
            }
            _ => {}
        }
    }

    fn join(&mut self, node: Node, name: &str) {
        let key = self.machines[node].id;
        let Some(token) =
            self.tokens.held.get(name).filter(|_| !self.operator.seated.contains(&key)).cloned()
        else {
            return;
        };
        self.checkers.model.admission.given.insert((token.id(), key));
        self.machines[node].token = Some(token);
        self.end_process(node, false);
        self.boot(node);
    }

    /// Whether the token names the controllers. With another cluster's, the owner has to.
    pub(super) fn introduces(token: &Token) -> bool {
        token.pass.issuer != ABROAD
    }

    /// A node has stopped with an error.
    pub(super) fn on_failure(&mut self, node: Node, error: &Error) {
        let machine = &mut self.machines[node];
        if error.code() == ErrorCode::Revoked && self.checkers.model.is_revoked(machine.id) {
            self.coverage.hit(Sign::RevokedHalts);
            machine.leaving = None;
        } else if error.message().starts_with("cannot join")
            && self.checkers.model.admission.given.iter().any(|(_, key)| *key == machine.id)
        {
            // Its owner starts it again without.
            self.coverage.hit(Sign::JoinRefused);
            (machine.token, machine.leaving) = (None, Some(true));
        } else {
            return self.violate("no-halt", Some(node), error.to_string());
        }
        self.exit(node);
    }
}
