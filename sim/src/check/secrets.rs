//! Who may have which secret, worked out from the committed entries and `docs/secrets.md` in the plainest way.

use std::collections::{BTreeMap, BTreeSet};
use std::sync::LazyLock;

use memchr::memmem::Finder;
use moorline::Tier;
use parking_lot::Mutex;

use moorline_kernel::base::{DataKey, Name, NodeId, Plain, Wrap};
use moorline_kernel::ledger::{Ledger, RotationCommand, SecretCommand, SecretWrite};
use moorline_kernel::model::{Fence, SecretName, Secrets, Template};
use moorline_kernel::port::{Effect, LogCommand, NetCommand};
use moorline_kernel::wire::{Message, ToHost};

use super::model::Model;
use crate::coverage::Sign;
use crate::world::{Node, World};

/// Every simulated value starts with this.
const MARKER: &[u8] = b"hush-hush";
static FINDER: LazyLock<Finder<'static>> = LazyLock::new(|| Finder::new(MARKER));

#[derive(Default)]
pub(crate) struct Vault {
    secrets: BTreeMap<SecretName, Secret>,
    /// What each instance was first started with.
    given: BTreeMap<Fence, Secrets>,
    /// What each instance's host may have been sent for it.
    allowed: BTreeSet<(Fence, Vec<u8>)>,
    /// The instances that were placed since there has been a secret, and have not been seen to end.
    open: BTreeSet<Fence>,
    /// The leadership in which a rotation began.
    rotating: Option<u64>,
    /// What each controller's latest wrap opened to. Opening it after every entry would take a fifth of a run.
    opened: Mutex<BTreeMap<NodeId, (Wrap, Option<DataKey>)>>,
}

#[derive(Default)]
struct Secret {
    value: Option<Vec<u8>>,
    revision: u64,
    workloads: BTreeSet<Name>,
    hosts: BTreeSet<NodeId>,
}

/// The value that the operator gives a secret in one call.
pub(crate) fn secret_value(name: &SecretName, actor: &str) -> Vec<u8> {
    [MARKER, format!(" {name} from {actor}").as_bytes()].concat()
}

impl Model {
    fn entitled_to(&self, name: &SecretName, workload: &Name, node: NodeId) -> Option<&Vec<u8>> {
        let secret = self.vault.secrets.get(name)?;
        let named = (secret.workloads.is_empty() || secret.workloads.contains(workload))
            && (secret.hosts.is_empty() || secret.hosts.contains(&node));
        secret.value.as_ref().filter(|_| named && self.tier(node) == Tier::Pinned)
    }

    pub fn may_have_secrets(&self, workload: &Name, template: &Template, node: NodeId) -> bool {
        template.secret_names().all(|name| self.entitled_to(name, workload, node).is_some())
    }

    pub fn note_placed(&mut self, fence: Fence) {
        self.vault.open.extend((!self.vault.secrets.is_empty()).then_some(fence));
    }

    /// After each entry, which is the finest step at which a leader sees its ledger.
    pub fn note_entitlements(&mut self) {
        let placements = &self.placements;
        self.vault.open.retain(|fence| !placements[fence].ended && !placements[fence].retracted);
        let mut allowed = Vec::new();
        for fence in &self.vault.open {
            let placement = &placements[fence];
            let values = self
                .vault
                .secrets
                .keys()
                .filter_map(|name| self.entitled_to(name, &placement.replica.0, placement.node));
            allowed.extend(values.map(|value| (*fence, value.clone())));
        }
        self.vault.allowed.extend(allowed);
    }
}

impl World {
    pub(super) fn check_secret_command(&mut self, command: SecretCommand, actor: &str) {
        let model = &mut self.checkers.model;
        match command {
            SecretCommand::Write(writes) => self.check_writes(writes, actor),
            SecretCommand::Rotation(RotationCommand::Begin(_)) => {
                model.vault.rotating = Some(model.leadership.0)
            }
            SecretCommand::Rotation(RotationCommand::Finish(_)) => {
                self.coverage.hit(Sign::KeyRotated);
                if model.vault.rotating.take() != Some(model.leadership.0) {
                    self.coverage.hit(Sign::RotationResumed);
                }
            }
            SecretCommand::Rotation(RotationCommand::Ask | RotationCommand::Move(_)) => {}
        }
    }

    fn check_writes(&mut self, writes: Vec<SecretWrite>, actor: &str) {
        let model = &mut self.checkers.model;
        let fits = |write: &SecretWrite| {
            let (revision, set) = model
                .vault
                .secrets
                .get(&write.name)
                .map_or((0, false), |old| (old.revision, old.value.is_some()));
            (set || write.value.is_some())
                && write.if_revision.is_none_or(|seen| seen == revision || (seen == 0 && !set))
        };
        if !writes.iter().all(fits) {
            return self.coverage.hit(Sign::SecretConflict);
        }
        for SecretWrite { name, value, workloads, hosts, roll, .. } in writes {
            if roll
                && model
                    .workloads
                    .values()
                    .any(|w| w.running && w.spec.template.secret_names().any(|one| *one == name))
            {
                self.coverage.hit(Sign::SecretRolled);
            }
            let secret = model.vault.secrets.entry(name.clone()).or_default();
            (secret.value, secret.revision) =
                (value.map(|_| secret_value(&name, actor)), secret.revision + 1);
            workloads.into_iter().for_each(|workloads| secret.workloads = workloads);
            hosts.into_iter().for_each(|hosts| secret.hosts = hosts);
        }
    }

    /// A runtime has been told to start something with these secrets.
    pub fn check_secrets(&mut self, node: Node, fence: Fence, secrets: &Secrets) {
        let (machine, vault) = (&self.machines[node], &mut self.checkers.model.vault);
        let named = &machine.runtime.instances[&fence].assignment.template.secrets;
        // The values of a real node's secrets do not pass through the simulator's hands.
        if (named.is_empty() && secrets.is_empty()) || machine.kernel().is_none() {
            return;
        }
        let is_right = |(variable, value): (&String, &Plain)| {
            named.get(variable).is_some_and(|one| value.starts_with(&secret_value(&one.name, "")))
                && vault.allowed.contains(&(fence, value.to_vec()))
        };
        let right = named.len() == secrets.len() && secrets.iter().all(is_right);
        let before = vault.given.insert(fence, secrets.clone());
        let why = match before {
            _ if !right => "without its secrets, or with one that its host was never entitled to",
            None => return self.coverage.hit(Sign::SecretDelivered),
            Some(before) if before == *secrets || self.checkers.machines[node].wiped => {
                return self.coverage.hit(Sign::SecretKept);
            }
            Some(_) => "with other secrets than before",
        };
        self.violate("secrets-go-to-the-entitled", Some(node), format!("instance {fence} was started {why}"));
    }

    /// No value is ever plain in the log, a store or a message, and a sealed one is sent only where it is due.
    pub fn check_for_leaks(&mut self, node: Node, effect: &Effect) {
        let vault = &self.checkers.model.vault;
        let shows = |bytes: &[u8]| FINDER.find(bytes).is_some();
        let leaks = match effect {
            Effect::Log(LogCommand::Propose(bytes)) => shows(bytes),
            _ if vault.secrets.is_empty() => false,
            Effect::Store(batch) => batch.changes.values().flatten().any(|value| shows(value)),
            Effect::Reply { reply, .. } => shows(format!("{reply:?}").as_bytes()),
            Effect::Net(NetCommand::Send { bytes, .. }) => match self.machines[node].protocol.read(bytes) {
                Ok(Message::ToHost(ToHost::Secrets { grants, .. })) => {
                    let undue = |fence: Fence, secrets: Secrets, opener: NodeId| {
                        let placed =
                            self.checkers.model.placements.get(&fence).is_some_and(|p| p.node == opener);
                        !placed
                            || self.knew_it_was_stale(node, fence)
                            || secrets.values().any(|value| !vault.allowed.contains(&(fence, value.to_vec())))
                    };
                    let mut sealed =
                        grants.iter().filter_map(|(fence, grant)| Some((*fence, grant.as_ref().ok()?)));
                    let scripted = self.machines[node].kernel().is_some();
                    shows(bytes)
                        || sealed.any(|(fence, sealed)| {
                            self.machines.iter().any(|m| {
                                scripted
                                    && sealed
                                        .open(&m.identity, fence)
                                        .is_some_and(|all| undue(fence, all, m.id))
                            })
                        })
                }
                _ => shows(bytes),
            },
            _ => false,
        };
        if leaks {
            let why = "it stored, proposed or sent a secret plain, or sealed one to a host that was never entitled to it";
            self.violate("secrets-go-to-the-entitled", Some(node), why.into());
        }
    }

    /// For a controller that has applied the whole log.
    pub(super) fn unreadable_secret(&self, node: Node, ledger: &Ledger) -> Option<String> {
        let (secrets, identity) = (&self.checkers.model.vault.secrets, &self.machines[node].identity);
        if secrets.is_empty() || !ledger.cluster.membership.seats.contains_key(&identity.id()) {
            return None;
        }
        let mut opened = self.checkers.model.vault.opened.lock();
        let key = ledger.cluster.vault.wraps.get(&identity.id()).and_then(|wrap| {
            if opened.get(&identity.id()).is_none_or(|(last, _)| last != wrap) {
                opened.insert(identity.id(), (wrap.clone(), ledger.data_key(identity).ok()));
            }
            opened[&identity.id()].1.as_ref()
        });
        let differs = |(name, wanted): &(&SecretName, &Secret)| {
            let Some(row) = ledger.secrets.get(name) else { return true };
            let value = row.value.as_ref().and_then(|value| key?.decrypt(&name.purpose(), value));
            (row.revision, value.as_deref()) != (wanted.revision, wanted.value.as_ref())
        };
        secrets
            .iter()
            .find(differs)
            .map(|(name, _)| format!("the secret `{name}` does not open to what was last set"))
    }
}
