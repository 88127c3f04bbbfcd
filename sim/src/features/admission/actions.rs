//! Tokens in the operator's hands, and in the hosts'.

use std::collections::BTreeMap;
use std::time::Duration;

use moorline::Tier;
use moorline_kernel::api::{AdmissionRequest as Ask, Reply};
use moorline_kernel::base::{ClusterId, Error, Identity, Name};
use moorline_kernel::model::{Entitlement, Offer, Stub, Token};
use moorline_kernel::port::CallId;
use serde_json::json;

use crate::base::dice::Dice;
use crate::scenario::Action;

/// The other cluster, of which there is nothing but a signing key.
const ABROAD: ClusterId = ClusterId([0xab; 16]);

/// The name of the token that invites controllers.
pub(crate) const SEAT: &str = "seat";

#[derive(Default)]
pub(crate) struct Tokens {
    held: BTreeMap<String, Token>,
    /// The calls that lead to a token, with the name that it will have.
    awaited: BTreeMap<CallId, String>,
}

/// A call about admission, and the name of the token that it leads to, if it does.
pub(crate) struct TokenCall {
    pub ask: Ask,
    pub token: Option<String>,
}

impl Tokens {
    pub fn get(&self, name: &str) -> Option<&Token> {
        self.held.get(name)
    }

    /// Does an action that is about tokens, and returns the call that it needs. `abroad` is the other
    /// cluster's key.
    pub fn act(
        &mut self,
        dice: &mut Dice,
        now_ms: u64,
        abroad: &Identity,
        action: &Action,
    ) -> Option<TokenCall> {
        let seconds = |seconds: &u32| Duration::from_secs((*seconds).into());
        let (ask, name) = match action {
            Action::Invite { name, tier, uses, life_s, foreign: true } => {
                let offer = Offer {
                    name: None,
                    tier: *tier,
                    expires_ms: now_ms + u64::from(*life_s) * 1000,
                    uses: *uses,
                };
                let holder = Identity::from_secret(&dice.bytes());
                let token = Token::new(ABROAD, abroad, &holder, Vec::new(), Some(offer));
                self.held.insert(name.clone(), token);
                return None;
            }
            Action::Invite { name, tier, uses, life_s, .. } => {
                (Ask::Draft { name: None, tier: *tier, life: seconds(life_s), uses: *uses }, Some(&name[..]))
            }
            Action::RevokeInvitation { name } => match self.held.get(name).and_then(stub) {
                Some(stub) => (Ask::RevokeToken(stub), None),
                None => return None,
            },

            Action::Rotate { grace_s } => (Ask::Rotate { grace: seconds(grace_s) }, None),
            Action::Policy { policy } => (Ask::SetPolicy(*policy), None),
            Action::Secret { tier: Tier::Discovered } => (Ask::WipeSecret, None),
            Action::Secret { tier } => (Ask::NewSecret { tier: *tier }, Some("secret")),
            Action::Federate { tier: Tier::Discovered } => (Ask::Unfederate(Name::lossy("abroad")), None),
            Action::Federate { tier } => {
                let keys = [json!({"key": abroad.id()})];
                let bundle = json!({"name": "abroad", "cluster": "ab".repeat(16), "keys": keys});
                (
                    Ask::Import {
                        bundle: serde_json::from_value(bundle).expect("it is a bundle"),
                        tier: *tier,
                    },
                    None,
                )
            }
            _ => return None,
        };
        Some(TokenCall { ask, token: name.map(str::to_owned) })
    }

    pub fn expect(&mut self, call: CallId, name: String) {
        self.awaited.insert(call, name);
    }

    /// Takes the next step towards a token, and returns the call that it needs.
    pub fn follow_up(&mut self, call: CallId, reply: &Result<Reply, Error>) -> Option<TokenCall> {
        let name = self.awaited.remove(&call)?;
        match reply {
            Ok(Reply::Join(_)) => Some(TokenCall { ask: Ask::Secret, token: Some(name) }),
            Ok(Reply::Token(text)) => {
                let token: Token = text.as_str().parse().expect("a token can be read");
                let ask = if name == SEAT { Ask::RegisterController } else { Ask::Register };
                let register = stub(&token).map(|stub| TokenCall { ask: ask(stub), token: None });
                self.held.insert(name, token);
                register
            }
            _ => None,
        }
    }
}

/// Whether the token names the controllers. With another cluster's, the owner has to.
pub(crate) fn introduces(token: &Token) -> bool {
    token.pass.issuer != ABROAD
}

fn stub(token: &Token) -> Option<Stub> {
    match token.pass.entitlement(token.pass.terms()?) {
        Entitlement::Invitation(stub) => Some(stub),
        Entitlement::Secret(_) => None,
    }
}
