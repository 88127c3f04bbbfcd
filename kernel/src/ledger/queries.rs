//! Questions whose answers span features.

use std::collections::BTreeMap;

use super::state::Ledger;
use crate::access::Credential;
use crate::base::{Encrypted, Name, NodeId};
use crate::features::secrets::Slot;
use crate::features::workloads::Phase;
use crate::model::{Assignment, Blob, Fence, SecretName, Spec, Target, Template};

impl Ledger {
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
        match self.volumes_home(workload, template) {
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

    /// For each of these, its targets that will lead nowhere once they are all applied, and a secret that it lacks.
    pub(crate) fn doubts(&self, specs: &[Spec]) -> Vec<Vec<String>> {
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
        let doubts = |spec: &Spec| {
            let lacking =
                self.secrets.lacking(&spec.name, &spec.template).map(|why| format!("it waits, since {why}"));
            spec.template.connects_to.iter().filter_map(doubt).chain(lacking).collect()
        };
        specs.iter().map(doubts).collect()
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
        held.chain(ingress).filter(move |(_, _, value)| is_old(value)).chain(secrets)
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
