//! Who may have which secret, worked out from the committed entries and `docs/secrets.md` in the plainest way.

use std::collections::{BTreeMap, BTreeSet};
use std::sync::LazyLock;
use std::time::Duration;

use memchr::memmem::{self, Finder};
use moorline::Tier;
use moorline_kernel::base::codec::Kind;
use moorline_kernel::base::{DataKey, Name, NodeId, Plain, Wrap};
use moorline_kernel::format::numbered;
use moorline_kernel::ledger::{Ledger, RotationCommand, SecretCommand, SecretWrite, Slot};
use moorline_kernel::model::{Fence, SecretName, Secrets, Template};
use moorline_kernel::port::{Effect, LogCommand, NetCommand};
use moorline_kernel::wire::{Message, ToHost};
use parking_lot::Mutex;

use crate::base::Node;
use crate::base::coverage::Sign;
use crate::base::findings::Findings;
use crate::features::jobs::queue::Queue;
use crate::features::placement::failover::is_findable;
use crate::machine::Machine;
use crate::model::Model;
use crate::model::calm::AFTERMATH;
use crate::ports::scene::Scene;

/// Every simulated value starts with this.
pub(crate) const MARKER: &[u8] = b"hush-hush";

static FINDER: LazyLock<Finder<'static>> = LazyLock::new(|| Finder::new(MARKER));

#[derive(Default)]
pub(crate) struct SecretsModel {
    secrets: BTreeMap<SecretName, Secret>,
    /// What each instance was first started with.
    given: BTreeMap<Fence, Secrets>,
    /// What each instance's host may have been sent for it.
    allowed: BTreeSet<(Fence, Vec<u8>)>,
    /// The instances that were placed since there has been a secret, and have not been seen to end.
    open: BTreeSet<Fence>,
    /// The claims among all placements.
    jobs: BTreeSet<Fence>,
    /// The secrets that each instance was started with.
    names: BTreeMap<Fence, Vec<SecretName>>,
    /// Since when an instance has been without the right to one of those, and whether that is for good.
    withheld: BTreeMap<Fence, (Duration, bool)>,
    /// The instances whose hosts have had every chance to hear of that.
    erased: BTreeSet<Fence>,
    /// The end of what was last sealed for each instance, by which it is found on a disk.
    sealed: BTreeMap<Fence, Vec<u8>>,
    /// The leadership in which a rotation began.
    rotating: Option<u64>,
    /// The oldest generation of the data key that is left.
    oldest: u32,
    newest: u32,
    /// What each controller's latest wrap opened to. Opening it after every entry would take a fifth of a run.
    opened: Mutex<BTreeMap<NodeId, (Wrap, Option<DataKey>)>>,
}

#[derive(Default)]
struct Secret {
    value: Option<Vec<u8>>,
    /// Of the data key that the value is under.
    generation: Option<u32>,
    revision: u64,
    workloads: BTreeSet<Name>,
    hosts: BTreeSet<NodeId>,
}

/// The value that the operator gives a secret in one call.
pub(crate) fn secret_value(name: &SecretName, actor: &str) -> Vec<u8> {
    [MARKER, format!(" {name} from {actor}").as_bytes()].concat()
}

impl SecretsModel {
    /// What was sealed under this generation of the data key while it was being rotated is refused.
    pub fn is_rotated_out(&self, generation: u32) -> bool {
        generation < self.oldest
    }

    /// Whether a newer generation has begun. A new controller that would lack it is refused.
    pub fn is_superseded(&self, generation: u32) -> bool {
        generation < self.newest
    }

    /// A job is no `workload`, whatever it is called.
    fn entitled_to(
        &self,
        model: &Model,
        name: &SecretName,
        workload: Option<&Name>,
        node: NodeId,
    ) -> Option<&Vec<u8>> {
        let secret = self.secrets.get(name)?;
        let named = (secret.workloads.is_empty()
            || workload.is_some_and(|workload| secret.workloads.contains(workload)))
            && (secret.hosts.is_empty() || secret.hosts.contains(&node));
        secret.value.as_ref().filter(|_| named && model.trust.tier(node) == Tier::Pinned)
    }

    pub fn may_have_secrets(
        &self,
        model: &Model,
        workload: &Name,
        template: &Template,
        node: NodeId,
    ) -> bool {
        let workload = Some(workload).filter(|_| !template.is_job() || template.precedes_update.is_some());
        template.secret_names().all(|name| self.entitled_to(model, name, workload, node).is_some())
    }

    pub fn note_placed(&mut self, fence: Fence, is_job: bool) {
        self.jobs.extend(is_job.then_some(fence));
        if !self.secrets.is_empty() {
            self.open.insert(fence);
        }
    }

    /// Records which values each open placement may be sent. Called after each entry, which is the finest
    /// step at which a leader sees its ledger.
    pub fn note_entitlements(&mut self, now: Duration, model: &Model) {
        let placements = model.placements.all();
        self.open.retain(|fence| !placements[fence].ended && !placements[fence].retracted);
        let mut allowed = Vec::new();
        for fence in &self.open {
            let placement = &placements[fence];
            let workload = Some(&placement.replica.0).filter(|_| !self.jobs.contains(fence));
            let value = |name| self.entitled_to(model, name, workload, placement.node);
            allowed.extend(self.secrets.keys().filter_map(value).map(|value| (*fence, value.clone())));
            let names = self.names.get(fence).map_or(&[][..], Vec::as_slice);
            let is_removed = names.iter().any(|name| self.secrets[name].value.is_none());
            if names.iter().any(|name| value(name).is_none()) {
                self.withheld.entry(*fence).or_insert((now, false)).1 |= is_removed;
            } else if self.withheld.get(fence).is_some_and(|(_, for_good)| !for_good) {
                self.withheld.remove(fence);
            }
        }
        self.allowed.extend(allowed);
    }

    /// Something is about to disturb the cluster. Notes which hosts it had left in peace for long enough.
    pub fn note_erasures(&mut self, scene: &Scene, model: &Model, findings: &mut Findings) {
        for (fence, (since, _)) in &self.withheld {
            let host = model.placements.all()[fence].node;
            let is_told = |node: Node| {
                scene.machines[node].id() == host
                    && is_findable(scene, model, node)
                    && !model.damage.was_wiped(node)
            };
            if *since + AFTERMATH <= scene.now
                && model.calm.is_all_calm(scene)
                && (0..scene.machines.len()).any(is_told)
            {
                self.erased.insert(*fence);
                findings.hit(Sign::SecretErased);
            }
        }
    }

    /// Returns the secrets whose users are to be rolled.
    pub fn check_secret_command(
        &mut self,
        model: &Model,
        findings: &mut Findings,
        command: SecretCommand,
        actor: &str,
    ) -> Vec<SecretName> {
        match command {
            SecretCommand::Write(writes) => return self.check_writes(model, findings, writes, actor),
            SecretCommand::Rotation(RotationCommand::Begin(wraps)) => {
                self.newest = wraps.values().next().map_or(self.newest, |wrap| wrap.generation);
                self.rotating = Some(model.sequence.leadership())
            }
            SecretCommand::Rotation(RotationCommand::Finish(wraps)) => {
                let newest = wraps.values().next().map_or(0, |wrap| wrap.generation);
                if self.secrets.values().filter_map(|secret| secret.generation).all(|under| under == newest) {
                    self.oldest = newest;
                }
                findings.hit(Sign::KeyRotated);
                if self.rotating.take() != Some(model.sequence.leadership()) {
                    findings.hit(Sign::RotationResumed);
                }
            }
            SecretCommand::Rotation(RotationCommand::Move(values)) => {
                for (slot, value) in values {
                    if let Slot::Secret(name) = slot
                        && let Some(secret) = self.secrets.get_mut(&name)
                    {
                        secret.generation = secret.generation.map(|old| old.max(value.generation));
                    }
                }
            }
            SecretCommand::Rotation(RotationCommand::Ask) => {}
        }
        Vec::new()
    }

    fn check_writes(
        &mut self,
        model: &Model,
        findings: &mut Findings,
        writes: Vec<SecretWrite>,
        actor: &str,
    ) -> Vec<SecretName> {
        let fits = |write: &SecretWrite| {
            let (revision, set) =
                self.secrets.get(&write.name).map_or((0, false), |old| (old.revision, old.value.is_some()));
            // A write that has waited through a whole rotation could never be opened, and is refused.
            write.value.as_ref().map_or(set, |value| value.generation >= self.oldest)
                && !(write.if_unused == Some(true)
                    && model
                        .workloads
                        .all()
                        .values()
                        .any(|w| w.spec.template.secret_names().any(|name| *name == write.name)))
                && write.if_revision.is_none_or(|seen| seen == revision || (seen == 0 && !set))
        };
        if !writes.iter().all(fits) {
            findings.hit(Sign::SecretConflict);
            return Vec::new();
        }
        let mut rolled = Vec::new();
        for SecretWrite { name, value, workloads, hosts, roll, .. } in writes {
            if roll
                && model
                    .workloads
                    .all()
                    .values()
                    .any(|w| w.running && w.spec.template.secret_names().any(|one| *one == name))
            {
                findings.hit(Sign::SecretRolled);
                rolled.push(name.clone());
            }
            let secret = self.secrets.entry(name.clone()).or_default();
            secret.generation = value.as_ref().map(|value| value.generation);
            secret.value = value.map(|_| secret_value(&name, actor));
            secret.revision += 1;
            if let Some(workloads) = workloads {
                secret.workloads = workloads;
            }
            if let Some(hosts) = hosts {
                secret.hosts = hosts;
            }
        }
        rolled
    }

    /// A runtime has been told to start something with these secrets.
    pub fn check_secrets(
        &mut self,
        scene: &Scene,
        model: &Model,
        findings: &mut Findings,
        node: Node,
        fence: Fence,
        secrets: &Secrets,
    ) {
        let machine = &scene.machines[node];

        let named = &machine.runtime.instances()[&fence].assignment.template.secrets;
        // The values of a real node's secrets do not pass through the simulator's hands.
        if (named.is_empty() && secrets.is_empty()) || machine.kernel().is_none() {
            return;
        }
        let is_right = |(variable, value): (&String, &Plain)| {
            named.get(variable).is_some_and(|one| value.starts_with(&secret_value(&one.name, "")))
                && self.allowed.contains(&(fence, value.to_vec()))
        };
        let right = named.len() == secrets.len() && secrets.iter().all(is_right);
        let before = self.given.insert(fence, secrets.clone());
        self.names.insert(fence, named.values().map(|one| one.name.clone()).collect());
        let why = match before {
            _ if !right => "without its secrets, or with one that its host was never entitled to",
            _ if self.erased.contains(&fence) => "with a secret that its host should have erased",
            None => return findings.hit(Sign::SecretDelivered),
            Some(before) if before == *secrets || model.damage.was_wiped(node) => {
                return findings.hit(Sign::SecretKept);
            }
            Some(_) => "with other secrets than before",
        };
        findings.violate(
            "secrets-go-to-the-entitled",
            Some(node),
            format!("instance {fence} was started {why}"),
        );
    }

    /// No value is ever plain in the log, a store or a message, and a sealed one is sent only where it is due.
    pub fn check_for_leaks(
        &mut self,
        scene: &Scene,
        model: &Model,
        queue: &Queue,
        findings: &mut Findings,
        node: Node,
        effect: &Effect,
    ) {
        let shows = |bytes: &[u8]| FINDER.find(bytes).is_some();
        let leaks = match effect {
            Effect::Log(LogCommand::Propose(bytes)) => shows(bytes),
            _ if self.secrets.is_empty() => false,
            Effect::Store(batch) => batch.changes.values().flatten().any(|value| shows(value)),
            Effect::Reply { reply, .. } => shows(format!("{reply:?}").as_bytes()),
            Effect::Net(NetCommand::Send { bytes, .. }) => {
                match scene.machines[node].protocol().read(bytes) {
                    Ok(Message::ToHost(ToHost::Secrets { grants, .. })) => {
                        for (fence, sealed) in &grants {
                            if let Ok(sealed) = sealed {
                                let bytes = numbered::encode(Kind::Message, sealed);
                                self.sealed.insert(*fence, bytes[bytes.len() - 16..].to_vec());
                            }
                        }
                        let undue = |fence: Fence, secrets: Secrets, opener: NodeId| {
                            let placed = model.placements.get(&fence).is_some_and(|p| p.node == opener);
                            !placed
                                || queue.claims.knew_it_was_stale(scene, node, fence)
                                || secrets
                                    .values()
                                    .any(|value| !self.allowed.contains(&(fence, value.to_vec())))
                        };
                        let mut sealed =
                            grants.iter().filter_map(|(fence, grant)| Some((*fence, grant.as_ref().ok()?)));
                        let scripted = scene.machines[node].kernel().is_some();
                        shows(bytes)
                            || sealed.any(|(fence, sealed)| {
                                scene.machines.iter().any(|m| {
                                    scripted
                                        && sealed
                                            .open(m.identity(), fence)
                                            .is_some_and(|all| undue(fence, all, m.id()))
                                })
                            })
                    }
                    _ => shows(bytes),
                }
            }
            _ => false,
        };
        if leaks {
            let why = "it stored, proposed or sent a secret plain, or sealed one to a host that was never entitled to it";
            findings.violate("secrets-go-to-the-entitled", Some(node), why.into());
        }
    }

    /// A host that is in touch, and still stores the secrets of an instance that has ended or may no longer have them.
    pub fn unerased(&self, model: &Model, core: &[&Machine]) -> Result<(), String> {
        for (fence, sealed) in &self.sealed {
            let placement = &model.placements.all()[fence];
            let keeps_it = |machine: &&&Machine| {
                machine.id() == placement.node
                    && machine.disk.records().values().any(|value| memmem::find(value, sealed).is_some())
            };
            if (placement.ended || self.withheld.contains_key(fence))
                && !model.damage.was_cloned(placement.node)
                && let Some(machine) = core.iter().find(keeps_it)
            {
                return Err(format!("{} has not erased the secrets of instance {fence}", machine.name()));
            }
        }
        Ok(())
    }

    /// A secret that a controller cannot open to its latest value, once it has applied the whole log.
    pub fn unreadable_secret(&self, scene: &Scene, node: Node, ledger: &Ledger) -> Option<String> {
        let secrets = &self.secrets;
        let identity = scene.machines[node].identity();
        if secrets.is_empty() || !ledger.controllers.membership.members.contains_key(&identity.id()) {
            return None;
        }
        let mut opened = self.opened.lock();
        let key = ledger.vault.wraps.get(&identity.id()).and_then(|wrap| {
            if opened.get(&identity.id()).is_none_or(|(last, _)| last != wrap) {
                opened.insert(identity.id(), (wrap.clone(), ledger.vault.data_key(identity).ok()));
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
