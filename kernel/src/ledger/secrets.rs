//! Users' secrets: their encrypted values, who may have them, and who may have had them.

use std::collections::{BTreeSet, VecDeque};

use serde::{Deserialize, Serialize};

use super::{Change, Goal, Ledger, SecretCommand, Step};
use crate::api::{Reply, SecretInfo, SecretReceipt};
use crate::base::{Encrypted, Error, ErrorCode, Name, NodeId};
use crate::limits;
use crate::model::{SecretName, Template, Tier};

/// It outlasts its value, so that a revision is never used twice.
#[derive(Clone, Debug, Serialize, Deserialize)]
pub struct SecretRow {
    pub value: Option<Encrypted>,
    pub revision: u64,
    /// Either is no limit while it is empty.
    pub workloads: BTreeSet<Name>,
    pub hosts: BTreeSet<NodeId>,
    receipts: VecDeque<Receipt>,
}

#[derive(Clone, Debug, Serialize, Deserialize)]
struct Receipt {
    revision: u64,
    actor: String,
    time_ms: u64,
    removed: bool,
}

#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub struct SecretWrite {
    pub name: SecretName,
    /// Without one, the secret is removed.
    pub value: Option<Encrypted>,
    /// The revision that it must be at. 0 says that it must have no value.
    pub if_revision: Option<u64>,
    /// A limit that is absent stays as it is.
    pub workloads: Option<BTreeSet<Name>>,
    pub hosts: Option<BTreeSet<NodeId>>,
    pub roll: bool,
}

impl Ledger {
    pub(super) fn run_secret(&mut self, command: SecretCommand, step: &mut Step) -> Result<Reply, Error> {
        match command {
            SecretCommand::Write(writes) => return self.write_secrets(step, writes).map(Reply::Secrets),
            SecretCommand::Rotation(command) => self.run_rotation(command, step),
        }
        Ok(Reply::Vault(self.cluster.vault.info()))
    }

    fn write_secrets(&mut self, step: &mut Step, writes: Vec<SecretWrite>) -> Result<Vec<SecretInfo>, Error> {
        writes.iter().try_for_each(|write| self.may_write(write))?;
        let names: Vec<_> = writes.iter().map(|write| write.name.clone()).collect();
        self.make_room_for(&names)?;

        let rolling: Vec<_> =
            writes.iter().filter(|write| write.roll).map(|write| write.name.clone()).collect();
        writes.into_iter().for_each(|write| self.write_secret(step, write));
        for workload in self.naming(&rolling) {
            if self.workloads[&workload].goal == Goal::Running {
                self.roll(step, &workload);
            }
        }
        step.outcome.changes.extend(self.naming(&names).into_iter().map(Change::Workload));
        Ok(names.iter().map(|name| self.secret_info(name, true)).collect())
    }

    fn may_write(&self, SecretWrite { name, value, if_revision, .. }: &SecretWrite) -> Result<(), Error> {
        let (revision, present) =
            self.secrets.get(name).map_or((0, false), |row| (row.revision, row.value.is_some()));
        match (value, *if_revision) {
            (_, Some(seen)) if seen != revision && (seen > 0 || present) => Err(ErrorCode::Conflict.with(
                format!("the secret `{name}` is at revision {revision}, not {seen}; nothing was changed"),
            )),
            (Some(value), _) => self.check_generation(value),
            (None, _) if present => Ok(()),
            (None, _) => Err(ErrorCode::NotFound.with(format!("there is no secret `{name}`"))),
        }
    }

    fn make_room_for(&mut self, names: &[SecretName]) -> Result<(), Error> {
        let new = names.iter().filter(|name| !self.secrets.contains_key(name)).count();
        let excess = (self.secrets.len() + new).saturating_sub(limits::SECRETS);
        if excess == 0 {
            return Ok(());
        }
        let removed = self.secrets.iter().filter(|(name, row)| row.value.is_none() && !names.contains(name));
        let mut removed: Vec<_> =
            removed.map(|(name, row)| (row.receipts.back().map(|last| last.time_ms), name.clone())).collect();
        if removed.len() < excess {
            return Err(ErrorCode::Limit.with(format!("a cluster holds at most {} secrets", limits::SECRETS)));
        }
        removed.sort();
        for (_, name) in removed.drain(..excess) {
            let revision = self.secrets.remove(&name).expect("it was just found").revision;
            self.cluster.vault.forgotten_revision = revision.max(self.cluster.vault.forgotten_revision);
        }
        let forgotten = self.exposures.keys().filter(|(_, name)| !self.secrets.contains_key(name));
        for key in forgotten.cloned().collect::<Vec<_>>() {
            self.exposures.remove(&key);
        }
        Ok(())
    }

    fn write_secret(
        &mut self,
        step: &mut Step,
        SecretWrite { name, value, workloads, hosts, .. }: SecretWrite,
    ) {
        let mut row = self.secrets.remove(&name).unwrap_or_else(|| {
            let (value, workloads, hosts, receipts) = Default::default();
            SecretRow { revision: self.cluster.vault.forgotten_revision, value, workloads, hosts, receipts }
        });
        let (revision, removed) = (row.revision + 1, value.is_none());
        (row.revision, row.value) = (revision, value);
        row.workloads = workloads.unwrap_or(row.workloads);
        row.hosts = hosts.unwrap_or(row.hosts);
        if row.receipts.len() == limits::SECRET_RECEIPTS {
            row.receipts.pop_front();
        }
        row.receipts.push_back(Receipt {
            revision,
            actor: step.actor.to_owned(),
            time_ms: step.time_ms,
            removed,
        });

        let detail = match (row.workloads.len(), row.hosts.len()) {
            _ if removed => "removed".to_owned(),
            (0, 0) => "set".to_owned(),
            _ => format!("set, for {}", self.limits_of(&row)),
        };
        self.record(step, "secret", &name.to_string(), format!("revision {revision}: {detail}"));
        self.secrets.insert(name, row);
    }

    fn limits_of(&self, row: &SecretRow) -> String {
        let list =
            |names: Vec<String>, any: &str| if names.is_empty() { any.to_owned() } else { names.join(", ") };
        let workloads = list(row.workloads.iter().map(Name::to_string).collect(), "any workload");
        let hosts =
            list(row.hosts.iter().map(|host| self.name_of(*host).to_string()).collect(), "any pinned host");
        format!("{workloads} on {hosts}")
    }

    /// The workloads whose present revision names any of these.
    fn naming(&self, names: &[SecretName]) -> Vec<Name> {
        let names_one = |workload: &&Name| {
            self.workloads[*workload].template().secret_names().any(|one| names.contains(one))
        };
        self.with_needs.iter().filter(|_| !names.is_empty()).filter(names_one).cloned().collect()
    }

    /// Why no host at all may have the secrets that this workload names.
    pub(crate) fn secret_lacking(&self, workload: &Name, template: &Template) -> Option<String> {
        template.secret_names().find_map(|name| {
            match self.secrets.get(name).filter(|row| row.value.is_some()) {
                None => Some(format!("the secret `{name}` is not set; run `moorline secret set {name}`")),
                Some(row) if row.workloads.is_empty() || row.workloads.contains(workload) => None,
                Some(_) => Some(format!("the secret `{name}` is limited to other workloads")),
            }
        })
    }

    /// One of the secrets that is limited to other hosts than this.
    pub(crate) fn secret_kept_from<'a>(
        &self,
        template: &'a Template,
        node: NodeId,
    ) -> Option<&'a SecretName> {
        let kept = |row: &SecretRow| !row.hosts.is_empty() && !row.hosts.contains(&node);
        template.secret_names().find(|name| self.secrets.get(name).is_some_and(kept))
    }

    /// The only hosts that the limits leave to the workload, if there are any limits.
    pub(crate) fn entitled_hosts(&self, workload: &Name, template: &Template) -> Option<BTreeSet<NodeId>> {
        if self.secret_lacking(workload, template).is_some() {
            return Some(BTreeSet::new());
        }
        let some =
            template.secret_names().map(|name| &self.secrets[name].hosts).find(|hosts| !hosts.is_empty())?;
        Some(some.iter().copied().filter(|host| self.secret_kept_from(template, *host).is_none()).collect())
    }

    /// Why the host may not be given the workload's secrets now. Placing and delivering both ask this.
    pub(crate) fn secret_withheld(
        &self,
        workload: &Name,
        template: &Template,
        node: NodeId,
    ) -> Option<String> {
        let first = template.secret_names().next()?;
        if self.nodes.get(&node).is_none_or(|row| row.tier < Tier::Pinned) {
            return Some(format!("the secret `{first}` goes only to `pinned` hosts"));
        }
        let kept = || {
            Some(format!("the secret `{}` is limited to other hosts", self.secret_kept_from(template, node)?))
        };
        self.secret_lacking(workload, template).or_else(kept)
    }

    /// What the host may come to have, and to reach. It is recorded with the placement or the claim, which comes first.
    pub(super) fn expose(&mut self, node: NodeId, template: &Template) {
        if !template.connects_to.is_empty() && !self.nodes[&node].has_called {
            self.nodes.get_mut(&node).expect("it is known").has_called = true;
        }
        for name in template.secret_names() {
            if self.secrets.contains_key(name) && !self.exposures.contains_key(&(node, name.clone())) {
                self.exposures.insert((node, name.clone()), ());
            }
        }
    }

    /// Only the latest receipt, unless `history`.
    pub(crate) fn secret_info(&self, name: &SecretName, history: bool) -> SecretInfo {
        let row = self.secrets.get(name);
        let receipts = row
            .iter()
            .flat_map(|row| row.receipts.iter().skip(if history { 0 } else { row.receipts.len() - 1 }));
        let receipt = |Receipt { revision, actor, time_ms, removed }| SecretReceipt {
            revision,
            actor,
            time_ms,
            removed,
        };
        SecretInfo {
            name: name.to_string(),
            present: row.is_some_and(|row| row.value.is_some()),
            revision: row.map_or(0, |row| row.revision),
            workloads: row.iter().flat_map(|row| &row.workloads).map(Name::to_string).collect(),
            hosts: row.iter().flat_map(|row| &row.hosts).copied().collect(),
            receipts: receipts.cloned().map(receipt).collect(),
        }
    }
}
