//! Who has been let in, worked out from the committed entries and `docs/joining.md` in the plainest way.

use std::collections::{BTreeMap, BTreeSet};
use std::time::Duration;

use moorline::{ErrorCode, JoinPolicy, Tier};
use moorline_kernel::api::{Reply, Request};
use moorline_kernel::base::{ClusterId, Name, NodeId};
use moorline_kernel::ledger::{AdmissionCommand, Federation, Founding, Ledger};
use moorline_kernel::model::{Entitlement, Stub, TokenId};

use crate::coverage::Sign;
use crate::world::{Node, World};

#[derive(Default)]
pub(crate) struct Admission {
    /// The keys that have really been given each token.
    pub given: BTreeSet<(TokenId, NodeId)>,
    pub cluster: ClusterId,
    policy: JoinPolicy,
    /// Each with the end of its grace.
    keys: BTreeMap<NodeId, u64>,
    secret: Option<(TokenId, Tier)>,
    imported: BTreeMap<Name, Federation>,
    invitations: BTreeMap<TokenId, Invitation>,
    forgotten_ms: u64,
}

struct Invitation {
    stub: Stub,
    admitted: BTreeSet<NodeId>,
    revoked: bool,
}

impl Admission {
    pub fn found(&mut self, founding: &Founding) {
        (self.cluster, self.keys) = (founding.cluster, [(founding.keys.signer.public, u64::MAX)].into());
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

    fn invitation(&mut self, stub: &Stub, now_ms: u64) -> &mut Invitation {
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

    /// For a ledger that has applied the whole log.
    pub fn differs(&self, ledger: &Ledger) -> Option<String> {
        let door = &ledger.cluster.door;
        let held = ledger.invitations.iter().map(|(id, row)| (id, row.used as usize, row.revoked));
        let wanted = self.invitations.iter().map(|(id, known)| (id, known.admitted.len(), known.revoked));
        let current = door.signer().ok().and_then(|key| self.keys.get(&key.public));
        match () {
            _ if !held.eq(wanted) => {
                Some("the invitations are not as they were made, used and revoked".into())
            }
            _ if (door.policy, door.secret.is_some()) != (self.policy, self.secret.is_some()) => {
                Some("the join policy or secret is not as it was set".into())
            }
            _ => (ledger.is_founded() && current != Some(&u64::MAX))
                .then(|| "it signs with a key that was rotated out".into()),
        }
    }
}

impl World {
    pub(super) fn check_admission(&mut self, command: AdmissionCommand) {
        let (now_ms, admission) = (self.checkers.model.time_ms, &mut self.checkers.model.admission);
        match command {
            AdmissionCommand::Invite(stub) if admission.ceiling(&stub, now_ms).is_some() => {
                _ = admission.invitation(&stub, now_ms)
            }
            AdmissionCommand::Revoke(stub) => admission.invitation(&stub, now_ms).revoked = true,
            AdmissionCommand::Redeem { node, entitlement } => self.check_redemption(node, &entitlement),
            AdmissionCommand::Rotate { key, grace } => {
                admission
                    .keys
                    .values_mut()
                    .for_each(|until| *until = (*until).min(now_ms + grace.as_millis() as u64));
                admission.keys.retain(|_, until| now_ms < *until);
                admission.keys.insert(key.public, u64::MAX);
            }
            AdmissionCommand::SetPolicy(policy)
                if policy == JoinPolicy::Invitation || admission.secret.is_some() =>
            {
                admission.policy = policy
            }
            AdmissionCommand::SetSecret { key, tier } => {
                admission.secret = Some((TokenId::of(admission.cluster, key.public), tier))
            }
            AdmissionCommand::WipeSecret if admission.policy == JoinPolicy::Invitation => {
                admission.secret = None
            }
            AdmissionCommand::Import { name, federation } => {
                drop(admission.imported.insert(name, federation))
            }
            AdmissionCommand::Unfederate(name) => drop(admission.imported.remove(&name)),
            AdmissionCommand::Invite(_) | AdmissionCommand::SetPolicy(_) | AdmissionCommand::WipeSecret => {}
        }
    }

    fn check_redemption(&mut self, node: NodeId, entitlement: &Entitlement) {
        let model = &mut self.checkers.model;
        let (Entitlement::Secret(id) | Entitlement::Invitation(Stub { id, .. })) = entitlement;
        // The tokens of real nodes do not pass through the simulator's hands.
        let scripted = self.machines.iter().any(|machine| machine.id == node && machine.kernel().is_some());
        if scripted && !model.admission.given.contains(&(*id, node)) {
            return self.violate(
                "admitted-by-token",
                None,
                format!("{node} is said to hold the token {id}, and never did"),
            );
        }
        let offered = model.admission.offer(node, entitlement, model.time_ms);
        if !offered.is_some_and(|tier| model.admit(node, tier)) {
            return self.coverage.hit(Sign::RaceLost);
        }
        let admission = &mut model.admission;
        self.coverage.hit(match entitlement {
            Entitlement::Secret(_) => Sign::InvitedBySecret,
            Entitlement::Invitation(stub) => {
                admission.invitation(stub, model.time_ms).admitted.insert(node);
                match admission.keys.get(&stub.signer) {
                    None => Sign::InvitedAbroad,
                    Some(&u64::MAX) => Sign::Invited,
                    Some(_) => Sign::InGrace,
                }
            }
        });
    }

    /// Every controller can open what is kept under the data key, and nobody else has a wrap of it.
    pub(super) fn locked_out(&self, node: Node, ledger: &Ledger) -> Option<String> {
        let (cluster, identity) = (&ledger.cluster, &self.machines[node].identity);
        if !cluster.vault.wraps.keys().eq(cluster.membership.seats.keys()) {
            return Some("the data key is not sealed to exactly the controllers".into());
        }
        let opened = ledger.data_key(identity).and_then(|key| cluster.door.signer()?.open(&key));
        opened
            .err()
            .filter(|_| cluster.membership.seats.contains_key(&identity.id()))
            .map(|error| error.to_string())
    }

    /// Once two live machines with one key both reach the leader, it says so, and only one has work.
    pub fn check_twins(&mut self, broken: &[Node]) {
        let Some(twin) = self.twin() else { return };
        let key = self.machines[twin].id;
        let Some(original) =
            self.machines[..twin].iter().position(|machine| machine.id == key && machine.dials)
        else {
            return;
        };
        let deadline = self.now + Duration::from_secs(300);
        let (mut agreed, mut worker) = (0, None);
        while agreed < 4 && self.violation.is_none() {
            self.run_to(self.now + Duration::from_secs(10));
            let model = &self.checkers.model;
            // A job may have killed the twin, which nobody starts again.
            let moot = self.twin().is_none()
                || broken.contains(&original)
                || !model.nodes.contains_key(&key)
                || model.is_revoked(key)
                || model.seats.changed;
            if moot || !self.log.is_quorum(|voter| !broken.contains(&voter)) {
                return;
            }
            let shown = self.call(Request::Node { node: key.to_string() });
            let named = matches!(&shown, Ok(Reply::Nodes(nodes)) if nodes[0].problem.as_ref().is_some_and(|p| p.code() == ErrorCode::DuplicateIdentity));
            let busy: Vec<_> = [original, twin]
                .into_iter()
                .filter(|node| self.machines[*node].runtime.instances.values().any(|i| i.is_live()))
                .collect();
            let steady = named
                && busy.len() < 2
                && busy.first().is_none_or(|node| *worker.get_or_insert(*node) == *node);
            if !steady && self.now >= deadline {
                self.violate(
                    "twins-do-no-double-work",
                    Some(twin),
                    format!("the conflict is named: {named}; machines with work: {busy:?}"),
                );
            }
            (agreed, worker) = if steady { (agreed + 1, worker) } else { (0, None) };
        }
        self.coverage.hit(Sign::TwinsSettled);
    }
}
