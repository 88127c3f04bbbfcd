//! Questions whose answers span features.

use std::collections::{BTreeMap, BTreeSet};
use std::time::Duration;

use super::state::Ledger;
use crate::access::Credential;
use crate::api::{Applied, BackupSummary, WorkloadChange};
use crate::base::{Digest, Encrypted, Error, ErrorCode, Name, NodeId};
use crate::features::blobs::templates_in_use;
use crate::features::secrets::Slot;
use crate::features::workloads::{InstanceRow, Phase};
use crate::limits;
use crate::model::{
    ApplyTerms, Assignment, Blob, Fence, Membership, SecretName, Spec, Target, Template, Tier,
};

/// What is worth saying about a workload that is applied.
pub(crate) struct Remarks {
    /// Targets that will lead nowhere, and what it will wait for.
    warnings: Vec<String>,
    new_volumes: Vec<String>,
    unused_volumes: Vec<String>,
}

impl Remarks {
    pub fn add_to(self, applied: Applied) -> Applied {
        let Self { warnings, new_volumes, unused_volumes } = self;
        Applied { warnings: [applied.warnings, warnings].concat(), new_volumes, unused_volumes, ..applied }
    }
}

impl Ledger {
    /// For how long a stopping instance's lease is still renewed. A shard has its whole grace for the calls in hand, though
    /// its lease is short.
    pub(crate) fn leased_grace(&self, row: &InstanceRow) -> Option<Duration> {
        let Phase::Stopping { cause, .. } = row.phase else { return None };
        let template = self.workloads.template_of(row);
        let is_trusted = self.nodes[&row.node].tier > Tier::Discovered;
        (template.shards.is_some() && cause.is_planned() && is_trusted).then_some(template.stop_grace)
    }

    /// What the host is to run under this fence, if it is an active instance's there, or a current token.
    pub(crate) fn held_by(&self, host: NodeId, fence: Fence) -> Option<Assignment> {
        match (self.instances.get(&fence), self.jobs.current_claim(fence)) {
            (Some(row), _) if row.node == host && row.phase == Phase::Active => {
                Some(self.workloads.assignment(fence, row))
            }
            (_, Some(claim)) if claim.node == host => Some(claim.assignment.clone()),
            _ => None,
        }
    }

    /// The host that a workload's volumes tie it to, if any exists yet, or why it has to wait.
    pub(crate) fn volumes_home(
        &self,
        workload: &Name,
        template: &Template,
    ) -> Result<Option<NodeId>, String> {
        // The directory stays as the other system left it.
        let is_to_come = |name: &Name| {
            let row = self.volumes.get(name).filter(|row| row.path().is_some())?;
            let plan = self.cutovers.bringing(name, row.home)?;
            Some(format!("the volume `{name}` is to come with the cutover `{plan}`"))
        };
        match self
            .volume_view()
            .may_exist_unknown(template)
            .or_else(|| template.volumes.iter().find_map(is_to_come))
        {
            Some(why) => Err(why),
            None => self.known_volumes_home(workload, template),
        }
    }

    fn known_volumes_home(&self, workload: &Name, template: &Template) -> Result<Option<NodeId>, String> {
        if let Some((name, plan)) =
            template.volumes.iter().find_map(|name| Some((name, self.cutovers.adopting(name)?)))
        {
            return Err(format!("the volume `{name}` is to come with the cutover `{plan}`"));
        }
        self.volume_view().home_of(workload, template)
    }

    pub(crate) fn volume_refusal(
        &self,
        workload: &Name,
        template: &Template,
        node: NodeId,
    ) -> Option<String> {
        match self.known_volumes_home(workload, template) {
            Err(why) => Some(why),
            Ok(home) if home.is_some_and(|home| home != node) => {
                Some("its volumes are on another host".into())
            }
            Ok(_) if template.volumes.iter().any(|name| self.volume_view().writer_of(name).is_some()) => {
                Some("its volume has a writer".into())
            }
            Ok(_) => (!self.volume_view().can_start_volumes(template, node))
                .then(|| "it cannot take the volumes".into()),
        }
    }

    /// What an apply and its dry run both check. Returns the answer for each workload that a later version of the
    /// application has applied, and that is therefore left alone.
    pub(crate) fn check_apply(
        &self,
        specs: &[Spec],
        force: bool,
        terms: &ApplyTerms,
    ) -> Result<Vec<Option<Applied>>, Error> {
        self.workloads.check_revisions(terms)?;
        self.workloads.check_order(specs)?;
        let new = specs.iter().filter(|spec| !self.workloads.contains_key(&spec.name)).count();
        if self.workloads.len() + new > limits::WORKLOADS {
            return Err(
                ErrorCode::Limit.with(format!("a cluster holds at most {} workloads", limits::WORKLOADS))
            );
        }
        let check = |spec: &Spec| {
            let superseded = self.workloads.superseded(&spec.name, terms.app_version.as_ref(), force);
            if superseded.is_none()
                && self.workloads.preview_apply(spec, force).change != WorkloadChange::Unchanged
            {
                self.packages.check(&spec.template)?;
                self.state.check_shards(spec)?;
                self.workloads.check_shards(spec)?;
            }
            Ok(superseded)
        };
        specs.iter().map(check).collect()
    }

    /// The workloads of the set that are not among `specs`, if it is to be pruned. Their volumes stay.
    pub(crate) fn pruned(&self, specs: &[Spec], terms: &ApplyTerms) -> Vec<Applied> {
        let Some(set) = terms.set.as_ref().filter(|_| terms.prune == Some(true)) else { return Vec::new() };
        let kept = BTreeSet::from_iter(specs.iter().map(|spec| &spec.name));
        let removed = |name: &Name| {
            let row = &self.workloads[name];
            let is_left = |volume: &&Name| {
                self.volumes.contains_key(*volume)
                    && specs.iter().all(|spec| !spec.template.volumes.contains(*volume))
            };
            Applied {
                change: WorkloadChange::Removed,
                warnings: Vec::new(),
                unused_volumes: row.template().volumes.iter().filter(is_left).map(Name::to_string).collect(),
                ..self.workloads.preview_apply(&row.spec, false)
            }
        };
        self.workloads.members_of(set).filter(|name| !kept.contains(name)).map(removed).collect()
    }

    pub(crate) fn remarks(&self, specs: &[Spec], terms: &ApplyTerms) -> Vec<Remarks> {
        let batch: BTreeMap<_, _> = specs.iter().map(|spec| (&spec.name, &spec.template)).collect();
        let doubt = |target: &Target| {
            let template = batch
                .get(&target.workload)
                .copied()
                .or_else(|| Some(self.workloads.loaded(&target.workload).ok()?.template()));
            let why = match (template.map(|template| &template.ports), &target.port) {
                (None, _) => "there is no such workload yet",
                (Some(ports), None) if ports.is_empty() => "it names no port",
                (Some(ports), None) if ports.len() > 1 => "it has several ports; write WORKLOAD:PORT",
                (Some(ports), Some(port)) if !ports.contains_key(port) => "it has no such port",
                _ => return None,
            };
            Some(format!("it connects to `{target}`, but {why}"))
        };
        let remarks = |spec: &Spec| {
            let template = &spec.template;
            let view = self.volume_view();
            let waits =
                self.secrets.lacking(&spec.name, template).or_else(|| view.may_exist_unknown(template));
            let is_new = |name: &&Name| {
                !self.volumes.contains_key(*name)
                    && self.cutovers.adopting(name).is_none()
                    && view.may_exist_unknown(template).is_none()
            };
            let stays_used = |volume: &Name| {
                specs.iter().any(|other| other.template.volumes.contains(volume))
                    || self.workloads.users_of(volume).any(|user| !batch.contains_key(user))
            };
            let before =
                self.workloads.loaded(&spec.name).into_iter().flat_map(|row| &row.template().volumes);
            let old_set = self.workloads.loaded(&spec.name).ok().and_then(|row| row.set.as_deref());
            let left = old_set.zip(terms.set.as_deref()).filter(|(old, new)| old != new);
            Remarks {
                warnings: template
                    .connects_to
                    .iter()
                    .filter_map(doubt)
                    .chain(left.map(|(old, new)| format!("it leaves the set `{old}` for `{new}`")))
                    .chain(
                        spec.after
                            .iter()
                            .flatten()
                            .filter(|other| {
                                !batch.contains_key(other) && self.workloads.loaded(other).is_err()
                            })
                            .map(|other| {
                                format!("it starts after `{other}`, but there is no such workload yet")
                            }),
                    )
                    .chain(self.nodes.lacking(template))
                    .chain(template.container().into_iter().flat_map(|container| container.unkept()))
                    .chain(waits.map(|why| format!("it waits, since {why}")))
                    .chain(
                        template.volumes.iter().filter(is_new).filter_map(|name| view.removed_namesake(name)),
                    )
                    .collect(),
                new_volumes: template.volumes.iter().filter(is_new).map(Name::to_string).collect(),
                unused_volumes: before
                    .filter(|name| self.volumes.contains_key(*name) && !stays_used(name))
                    .map(Name::to_string)
                    .collect(),
            }
        };
        specs.iter().map(remarks).collect()
    }

    pub(crate) fn summary(&self, time_ms: u64) -> BackupSummary {
        BackupSummary {
            cluster: self.cluster.id,
            time_ms,
            version: self.cluster.version,
            nodes: self.nodes.len(),
            workloads: self.workloads.len(),
        }
    }

    /// The packages, layers, inputs and results that its workloads and jobs name.
    pub fn needed_blobs(&self) -> BTreeSet<Blob> {
        templates_in_use(&self.workloads, &self.jobs)
            .flat_map(|template| template.code_blobs())
            .chain(self.jobs.payloads())
            .chain(self.schedules.blobs())
            .collect()
    }

    /// What is of no use without the blobs that are not among `held`, in words.
    pub(crate) fn lacking(&self, held: &BTreeSet<Blob>) -> Vec<String> {
        const NAMED: usize = 100;
        let lacks = |template: &Template| template.code_blobs().any(|blob| !held.contains(&blob));
        let code = |template: &Template| if template.image().is_some() { "image" } else { "package" };
        let workloads =
            self.workloads.iter().filter(|(_, row)| row.templates.values().any(|template| lacks(template)));
        let kinds = self.jobs.live_kinds().filter(|(_, kind)| lacks(&kind.template));
        let payloads = self.jobs.iter().filter_map(|(id, row)| {
            let (what, payload) =
                row.output().map_or(("input", &row.order.input), |output| ("result", output));
            payload.blob().filter(|blob| !held.contains(blob)).map(|_| format!("the {what} of job {id}"))
        });
        let schedules = self
            .schedules
            .iter()
            .filter(|(_, row)| row.spec.submission().blobs().any(|blob| !held.contains(&blob)));
        let mut all = workloads
            .map(|(name, row)| format!("the {} of the workload `{name}`", code(row.template())))
            .chain(kinds.map(|(_, kind)| format!("the {} of the jobs `{}`", code(&kind.template), kind.name)))
            .chain(schedules.map(|(name, row)| {
                format!("the {} or the input of the schedule `{name}`", code(&row.spec.kind.template))
            }))
            .chain(payloads);
        let mut named: Vec<_> = all.by_ref().take(NAMED).collect();
        named.extend(Some(all.count()).filter(|more| *more > 0).map(|more| format!("{more} more")));
        named
    }

    /// The epoch of the membership, if that stems from a recovery which was made without this ledger.
    pub(crate) fn superseded_by(&self, known: &Membership) -> Option<u32> {
        let own = &self.controllers.membership;
        let differs = (known.version.epoch, known.recovery) != (own.version.epoch, own.recovery);
        (self.is_founded() && differs && known.version > own.version).then_some(known.version.epoch)
    }

    /// The digest of the package's files, if any workload or job that is kept names it.
    pub(crate) fn files_of(&self, package: Digest) -> Option<Digest> {
        let workloads = self.workloads.values().flat_map(|row| row.templates.values());
        let kinds = self.jobs.kinds().values().chain(self.schedules.values().map(|row| &row.spec.kind));
        let templates = workloads.chain(kinds.map(|kind| &kind.template));
        let mut heads = templates.filter_map(|template| Some(&template.package.as_ref()?.head));
        heads.find(|head| head.id() == package).map(|head| head.list)
    }

    /// A workload or an unfinished job that names the secret.
    pub(crate) fn user_of_secret(&self, secret: &SecretName) -> Option<String> {
        let names = |template: &Template| template.secret_names().any(|name| name == secret);
        let instances =
            self.instances.values().filter(|row| !row.is_ended() && names(self.workloads.template_of(row)));
        let workload = self
            .workloads
            .naming(std::slice::from_ref(secret))
            .into_iter()
            .chain(instances.map(|row| row.workload.clone()))
            .find(|name| self.workloads.loaded(name).is_ok());
        let job = || {
            self.jobs
                .live_kinds()
                .find(|(_, kind)| names(&kind.template))
                .map(|(_, kind)| format!("the job `{}`", kind.name))
        };
        let schedule = || {
            self.schedules
                .values()
                .find(|row| names(&row.spec.kind.template))
                .map(|row| format!("the schedule `{}`", row.spec.name()))
        };
        workload.map(|name| format!("the workload `{name}`")).or_else(job).or_else(schedule)
    }

    /// Why the host has to erase the secrets that it was given for this.
    pub(crate) fn why_erase(&self, host: NodeId, held: &Assignment) -> Option<String> {
        let withheld = self.secrets.withheld(&self.nodes, &held.workload, &held.template, host);
        withheld.or_else(|| self.secrets.removed_since(&held.template, held.fence))
    }

    /// A former controller could open all that there were.
    pub(crate) fn secrets_seen(&self, node: NodeId) -> impl Iterator<Item = &SecretName> {
        let all = self.controllers.signers.contains(&node);
        self.secrets.keys().filter(move |name| all || self.secrets.was_exposed(node, name))
    }

    /// Whether other hosts may ever have been told to let it in.
    pub(crate) fn may_have_had_access(&self, node: NodeId) -> bool {
        self.nodes[&node].has_called
            || self.ingress.designation > 0
            || self.controllers.signers.contains(&node)
    }

    /// What is under an earlier generation than the newest, each with its purpose.
    pub fn unrotated(&self) -> impl Iterator<Item = (Slot, String, &Encrypted)> {
        let settings = self.admissions.settings();
        let ingress = &self.ingress;
        let held = [
            (Slot::SigningKey, settings.signer.as_ref()),
            (Slot::JoinSecret, settings.secret.as_ref().map(|(key, _)| key)),
        ];
        let held = held.into_iter().filter_map(|(slot, key)| Some((slot, key?.purpose(), &key?.secret)));
        let ingress =
            ingress.holder.iter().map(|(_, value)| (Slot::Ingress, Credential::PURPOSE.to_owned(), value));
        let is_old = |value: &Encrypted| value.generation < self.vault.newest;
        let secrets = self.secrets.iter().filter_map(move |(name, row)| {
            row.value
                .as_ref()
                .filter(|value| is_old(value))
                .map(|value| (Slot::Secret(name.clone()), name.purpose(), value))
        });
        let state = self.state.in_order_of_rotation().filter(move |(_, value)| is_old(value));
        let state = state.map(|(path, value)| (Slot::State(path.clone()), path.purpose(), value));
        held.chain(ingress).filter(move |(_, _, value)| is_old(value)).chain(secrets).chain(state)
    }

    /// Those of the hosts that run containers.
    pub(crate) fn architectures(&self) -> BTreeSet<Name> {
        let trusted = self.nodes.values().filter(|row| row.tier > Tier::Discovered);
        let facts = trusted.filter_map(|row| row.facts.as_ref());
        facts.filter(|facts| facts.isolation().containers.is_some()).map(|facts| facts.arch.clone()).collect()
    }

    /// Whether a node that shows this token may have the blob.
    pub(crate) fn may_read(&self, peer: NodeId, blob: Blob, fence: Fence) -> bool {
        let host = self.instances.get(&fence).map(|row| row.node).or(self
            .jobs
            .claims()
            .get(&fence)
            .map(|claim| claim.node));
        let held = host
            .filter(|host| self.nodes.machine_of(*host) == peer && !self.nodes.is_revoked(peer))
            .and_then(|host| self.held_by(host, fence));
        held.is_some_and(|assignment| assignment.blobs().any(|named| named == blob))
    }
}
