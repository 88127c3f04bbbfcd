//! Who has been let in, worked out from the committed entries and `docs/joining.md` in the plainest way.

use std::collections::{BTreeMap, BTreeSet};

use moorline::{JoinPolicy, Tier};
use moorline_kernel::base::{ClusterId, Name, NodeId};
use moorline_kernel::ledger::{AdmissionCommand, Federation, Founding, Ledger};
use moorline_kernel::model::{Entitlement, Stub, TokenId, Version};

use crate::base::Node;
use crate::base::coverage::Sign;
use crate::base::findings::Findings;
use crate::model::Model;
use crate::ports::scene::Scene;

#[derive(Default)]
pub(crate) struct Admission {
    /// The keys that have really been given each token.
    given: BTreeSet<(TokenId, NodeId)>,
    cluster: ClusterId,
    policy: JoinPolicy,
    /// The cluster's signing keys, each with the end of its grace period.
    keys: BTreeMap<NodeId, u64>,
    secret: Option<(TokenId, Tier)>,
    imported: BTreeMap<Name, Federation>,
    invitations: BTreeMap<TokenId, Invitation>,
    forgotten_ms: u64,
    /// The keys whose last redemption was to be refused.
    refused: BTreeSet<NodeId>,
}

struct Invitation {
    stub: Stub,
    admitted: BTreeSet<NodeId>,
    revoked: bool,
    /// The entry in which this cluster made it.
    made: Option<Version>,
}

impl Admission {
    pub fn cluster(&self) -> ClusterId {
        self.cluster
    }

    pub fn note_given(&mut self, token: TokenId, key: NodeId) {
        self.given.insert((token, key));
    }

    pub fn was_given_a_token(&self, key: NodeId) -> bool {
        self.given.iter().any(|(_, holder)| *holder == key)
    }

    pub fn found(&mut self, founding: &Founding) {
        self.cluster = founding.cluster;
        self.keys = [(founding.keys.signer.public, u64::MAX)].into();
    }

    fn ceiling(&self, stub: &Stub, now_ms: u64) -> Option<Tier> {
        if stub.issuer == self.cluster {
            return self.keys.get(&stub.signer).filter(|until| now_ms < **until).map(|_| Tier::Pinned);
        }
        let signed = |other: &&Federation| {
            other.cluster == stub.issuer && other.keys.iter().any(|key| key.key == stub.signer)
        };
        self.imported.values().find(signed).map(|other| other.tier)
    }

    fn invitation(&mut self, scene: &Scene, stub: &Stub, now_ms: u64) -> &mut Invitation {
        if !self.invitations.contains_key(&stub.id) {
            for (_, old) in self.invitations.extract_if(.., |_, old| old.stub.offer.expires_ms <= now_ms) {
                self.forgotten_ms = self.forgotten_ms.max(if old.stub.issuer == self.cluster {
                    0
                } else {
                    old.stub.offer.expires_ms
                });
            }
        }
        self.invitations.entry(stub.id).or_insert(Invitation {
            stub: stub.clone(),
            admitted: BTreeSet::new(),
            revoked: false,
            made: (stub.issuer == self.cluster).then(|| scene.next_entry()),
        })
    }

    fn offer(&self, node: NodeId, entitlement: &Entitlement, now_ms: u64) -> Option<Tier> {
        match entitlement {
            Entitlement::Secret(id) => self
                .secret
                .filter(|(known, _)| known == id && self.policy != JoinPolicy::Invitation)
                .map(|(_, tier)| tier),
            Entitlement::Invitation(stub) => {
                let open = match self.invitations.get(&stub.id) {
                    Some(known) => {
                        !known.revoked
                            && known.admitted.len() < stub.offer.uses as usize
                            && !known.admitted.contains(&node)
                    }
                    None => stub.issuer != self.cluster && stub.offer.expires_ms > self.forgotten_ms,
                };
                let valid = open && now_ms < stub.offer.expires_ms && self.policy != JoinPolicy::Secret;
                self.ceiling(stub, now_ms).filter(|_| valid).map(|ceiling| ceiling.min(stub.offer.tier))
            }
        }
    }

    /// A key whose redemption was to be refused, and that has a higher tier in this ledger than it is due.
    pub fn wrongly_admitted(&self, ledger: &Ledger, is_due: impl Fn(NodeId, Tier) -> bool) -> Option<String> {
        let is_undue = |key: &&NodeId| ledger.nodes.get(key).is_some_and(|row| !is_due(**key, row.tier));
        self.refused
            .iter()
            .find(is_undue)
            .map(|key| format!("{key} was let in on a token that was not good for it"))
    }

    /// How a ledger that has applied the whole log differs from this model, if it does.
    pub fn differs(&self, ledger: &Ledger) -> Option<String> {
        let settings = &ledger.admissions.settings();
        let held =
            ledger.admissions.invitations().iter().map(|(id, row)| (id, row.used as usize, row.revoked));
        let wanted = self.invitations.iter().map(|(id, known)| (id, known.admitted.len(), known.revoked));
        let current = settings.signer().ok().and_then(|key| self.keys.get(&key.public));
        if !held.eq(wanted) {
            Some("the invitations are not as they were made, used and revoked".into())
        } else if (settings.policy, settings.secret.is_some()) != (self.policy, self.secret.is_some()) {
            Some("the join policy or secret is not as it was set".into())
        } else if *ledger.admissions.federations() != self.imported {
            Some("the imported clusters are not as the operator left them".into())
        } else if ledger.is_founded() && current != Some(&u64::MAX) {
            Some("it signs with a key that was rotated out".into())
        } else {
            None
        }
    }

    pub fn check_admission(
        &mut self,
        scene: &Scene,
        model: &mut Model,
        findings: &mut Findings,
        command: AdmissionCommand,
    ) {
        let now_ms = model.sequence.time_ms();
        match command {
            AdmissionCommand::Invite(stub) | AdmissionCommand::InviteController(stub)
                if self.ceiling(&stub, now_ms).is_some() =>
            {
                self.invitation(scene, &stub, now_ms);
            }
            AdmissionCommand::Revoke(stub) => self.invitation(scene, &stub, now_ms).revoked = true,
            AdmissionCommand::Redeem { node, entitlement } => {
                self.check_redemption(scene, model, findings, node, &entitlement)
            }
            AdmissionCommand::Rotate { key, grace } => {
                for until in self.keys.values_mut() {
                    *until = (*until).min(now_ms + grace.as_millis() as u64);
                }
                self.keys.retain(|_, until| now_ms < *until);
                self.keys.insert(key.public, u64::MAX);
            }
            AdmissionCommand::SetPolicy(policy)
                if policy == JoinPolicy::Invitation || self.secret.is_some() =>
            {
                self.policy = policy
            }
            AdmissionCommand::SetSecret { key, tier } => {
                self.secret = Some((TokenId::of(self.cluster, key.public), tier))
            }
            AdmissionCommand::WipeSecret if self.policy == JoinPolicy::Invitation => self.secret = None,
            AdmissionCommand::Import { name, federation } => {
                self.imported.insert(name, federation);
            }
            AdmissionCommand::Unfederate(name) => {
                self.imported.remove(&name);
            }
            AdmissionCommand::Invite(_)
            | AdmissionCommand::InviteController(_)
            | AdmissionCommand::SetPolicy(_)
            | AdmissionCommand::WipeSecret => {}
        }
    }

    fn check_redemption(
        &mut self,
        scene: &Scene,
        model: &mut Model,
        findings: &mut Findings,
        node: NodeId,
        entitlement: &Entitlement,
    ) {
        let (Entitlement::Secret(id) | Entitlement::Invitation(Stub { id, .. })) = entitlement;
        // The tokens of real nodes do not pass through the simulator's hands.
        let scripted =
            scene.machines.iter().any(|machine| machine.id() == node && machine.kernel().is_some());
        if scripted && !self.given.contains(&(*id, node)) {
            return findings.violate(
                "admitted-by-token",
                None,
                format!("{node} is said to hold the token {id}, and never did"),
            );
        }
        let made = self.invitations.get(id).and_then(|invitation| invitation.made);
        let offered = self
            .offer(node, entitlement, model.sequence.time_ms())
            .filter(|_| !model.trust.keeps_out(node, made));
        if !offered.is_some_and(|tier| model.trust.admit(node, tier)) {
            self.refused.insert(node);
            return findings.hit(Sign::RaceLost);
        }
        self.refused.remove(&node);
        findings.hit(match entitlement {
            Entitlement::Secret(_) => Sign::InvitedBySecret,
            Entitlement::Invitation(stub) => {
                self.invitation(scene, stub, model.sequence.time_ms()).admitted.insert(node);
                match self.keys.get(&stub.signer) {
                    None => Sign::InvitedAbroad,
                    Some(&u64::MAX) => Sign::Invited,
                    Some(_) => Sign::InGrace,
                }
            }
        });
    }
}

/// Every controller can open what is kept under the data key, and nobody else has a wrap of it.
pub(crate) fn locked_out(scene: &Scene, node: Node, ledger: &Ledger) -> Option<String> {
    let members = &ledger.controllers.membership.members;
    let identity = scene.machines[node].identity();
    if !ledger.vault.wraps.keys().eq(members.keys()) {
        return Some("the data key is not sealed to exactly the controllers".into());
    }
    let opened =
        ledger.vault.data_key(identity).and_then(|key| ledger.admissions.settings().signer()?.open(&key));
    opened.err().filter(|_| members.contains_key(&identity.id())).map(|error| error.to_string())
}
