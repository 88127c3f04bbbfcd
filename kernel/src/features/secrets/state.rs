//! Users' secrets: their encrypted values, who may have them, and who may have had them.

use std::collections::{BTreeMap, BTreeSet, VecDeque};
use std::ops::Deref;

use minicbor::{Decode, Encode};

use crate::api::{SecretInfo, SecretReceipt};
use crate::base::{DataKey, Encrypted, Error, ErrorCode, Name, NodeId, Plain, Wrap};
use crate::cluster::{Detail, Nodes, Step, Vault};
use crate::format::TableId;
use crate::io::{Rows, Single, Table};
use crate::limits;
use crate::model::{EntryPath, Fence, SecretName, Template, Tier};

#[derive(Debug)]
pub struct SecretStore {
    rows: Table<SecretName, SecretRow>,
    /// The secrets that each host may have been given.
    exposures: Table<(NodeId, SecretName), ()>,
    counts: Single<Counts>,
}

#[derive(Debug, Default, Encode, Decode)]
struct Counts {
    /// The highest revision of a secret whose row has been dropped. A new one starts above it.
    #[n(0)]
    forgotten_revision: u64,
}

/// It outlasts its value, so that a revision is never used twice.
#[derive(Clone, Debug, Encode, Decode)]
pub struct SecretRow {
    #[n(0)]
    pub value: Option<Encrypted>,
    #[n(1)]
    pub revision: u64,
    /// Either is no limit while it is empty.
    #[n(2)]
    pub workloads: BTreeSet<Name>,
    #[n(3)]
    pub hosts: BTreeSet<NodeId>,
    #[n(4)]
    receipts: VecDeque<Receipt>,
    /// The newest instance or claim that may hold a value from before it was last removed.
    #[n(5)]
    removed_after: Option<Fence>,
}

#[derive(Clone, Debug, Encode, Decode)]
struct Receipt {
    #[n(0)]
    revision: u64,
    #[n(1)]
    actor: String,
    #[n(2)]
    time_ms: u64,
    #[n(3)]
    removed: bool,
}

#[derive(Clone, Debug, PartialEq, Encode, Decode)]
pub struct SecretWrite {
    #[n(0)]
    pub name: SecretName,
    /// Without one, the secret is removed.
    #[n(1)]
    pub value: Option<Encrypted>,
    /// The revision that it must be at. 0 says that it must have no value.
    #[n(2)]
    pub if_revision: Option<u64>,
    /// A limit that is absent stays as it is.
    #[n(3)]
    pub workloads: Option<BTreeSet<Name>>,
    #[n(4)]
    pub hosts: Option<BTreeSet<NodeId>>,
    #[n(5)]
    pub roll: bool,
    /// A removal is refused while anything names the secret. Release 1 never refused one.
    #[n(6)]
    pub if_unused: Option<bool>,
}

#[derive(Clone, Debug, PartialEq, Encode, Decode)]
#[cbor(flat)]
pub enum SecretCommand {
    /// All of them, or none.
    #[n(0)]
    Write(#[n(0)] Vec<SecretWrite>),
    #[n(1)]
    Rotation(#[n(0)] RotationCommand),
}

#[derive(Clone, Debug, PartialEq, Encode, Decode)]
#[cbor(flat)]
pub enum RotationCommand {
    #[n(0)]
    Ask,
    #[n(1)]
    Begin(#[n(0)] BTreeMap<NodeId, Wrap>),
    #[n(2)]
    Move(#[n(0)] Vec<(Slot, Encrypted)>),
    #[n(3)]
    Finish(#[n(0)] BTreeMap<NodeId, Wrap>),
}

/// A place in the ledger that holds something encrypted.
#[derive(Clone, Debug, PartialEq, Encode, Decode)]
#[cbor(flat)]
pub enum Slot {
    #[n(0)]
    SigningKey,
    #[n(1)]
    JoinSecret,
    #[n(2)]
    Ingress,
    #[n(3)]
    Secret(#[n(0)] SecretName),
    #[n(4)]
    State(#[n(0)] EntryPath),
}

impl SecretStore {
    pub(crate) fn new() -> Self {
        Self {
            rows: Table::new(TableId::Secrets),
            exposures: Table::new(TableId::Exposures),
            counts: Single::new(TableId::SecretCounts, Counts::default()),
        }
    }

    pub(crate) fn tables(&mut self) -> [&mut dyn Rows; 3] {
        [&mut self.rows, &mut self.exposures, &mut self.counts]
    }

    /// All of them, or none.
    pub(crate) fn write(
        &mut self,
        step: &mut Step,
        nodes: &Nodes,
        vault: &Vault,
        writes: Vec<SecretWrite>,
    ) -> Result<(), Error> {
        writes.iter().try_for_each(|write| self.may_write(vault, write))?;
        self.make_room_for(&Vec::from_iter(writes.iter().map(|write| write.name.clone())))?;
        for write in writes {
            self.write_secret(step, nodes, write);
        }
        Ok(())
    }

    fn may_write(
        &self,
        vault: &Vault,
        SecretWrite { name, value, if_revision, .. }: &SecretWrite,
    ) -> Result<(), Error> {
        let (revision, present) =
            self.rows.get(name).map_or((0, false), |row| (row.revision, row.value.is_some()));
        match (value, *if_revision) {
            (_, Some(seen)) if seen != revision && (seen > 0 || present) => Err(ErrorCode::Conflict.with(
                format!("the secret `{name}` is at revision {revision}, not {seen}; nothing was changed"),
            )),
            (Some(value), _) => vault.check_generation(value),
            (None, _) if present => Ok(()),
            (None, _) => Err(ErrorCode::NotFound.with(format!("there is no secret `{name}`"))),
        }
    }

    fn make_room_for(&mut self, names: &[SecretName]) -> Result<(), Error> {
        let new = names.iter().filter(|name| !self.rows.contains_key(name)).count();
        let excess = (self.rows.len() + new).saturating_sub(limits::SECRETS);
        if excess == 0 {
            return Ok(());
        }
        let removed = self.rows.iter().filter(|(name, row)| row.value.is_none() && !names.contains(name));
        let mut removed: Vec<_> =
            removed.map(|(name, row)| (row.receipts.back().map(|last| last.time_ms), name.clone())).collect();
        if removed.len() < excess {
            return Err(ErrorCode::Limit.with(format!("a cluster holds at most {} secrets", limits::SECRETS)));
        }
        removed.sort();
        for (_, name) in removed.drain(..excess) {
            let revision = self.rows.remove(&name).expect("it was just found").revision;
            self.counts.edit().forgotten_revision = revision.max(self.counts.forgotten_revision);
        }
        let forgotten = self.exposures.keys().filter(|(_, name)| !self.rows.contains_key(name));
        for key in forgotten.cloned().collect::<Vec<_>>() {
            self.exposures.remove(&key);
        }
        Ok(())
    }

    fn write_secret(
        &mut self,
        step: &mut Step,
        nodes: &Nodes,
        SecretWrite { name, value, workloads, hosts, .. }: SecretWrite,
    ) {
        let mut row = self.rows.remove(&name).unwrap_or_else(|| SecretRow {
            revision: self.counts.forgotten_revision,
            value: None,
            workloads: BTreeSet::new(),
            hosts: BTreeSet::new(),
            receipts: VecDeque::new(),
            removed_after: None,
        });
        let revision = row.revision + 1;
        let removed = value.is_none();
        row.revision = revision;
        row.value = value;
        if removed && !step.of_release_1 {
            row.removed_after = Some(step.cluster.last_fence);
        }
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

        let workloads = Detail::list(row.workloads.iter().map(Name::to_string));
        let hosts = Detail::list(row.hosts.iter().map(|host| nodes.name_of(*host).to_string()));
        let detail = if removed {
            Detail::SecretRemoved(revision)
        } else {
            Detail::SecretSet { revision, workloads, hosts }
        };
        step.record("secret", &name.to_string(), detail);
        self.rows.insert(name, row);
    }

    pub(crate) fn value_mut(&mut self, name: &SecretName) -> Option<&mut Encrypted> {
        self.rows.get_mut(name)?.value.as_mut()
    }

    /// Why no host at all may have the secrets that this workload names.
    pub(crate) fn lacking(&self, workload: &Name, template: &Template) -> Option<String> {
        template.secret_names().find_map(|name| match self.rows.get(name).filter(|row| row.value.is_some()) {
            None => Some(format!("the secret `{name}` is not set; run `moorline secret set {name}`")),
            Some(row) if row.workloads.is_empty() => None,
            Some(_) if template.is_job() && template.precedes_update.is_none() => {
                Some(format!("the secret `{name}` is limited to workloads, and this is a job"))
            }
            Some(row) if row.workloads.contains(workload) => None,
            Some(_) => Some(format!("the secret `{name}` is limited to other workloads")),
        })
    }

    /// The value with which a controller pulls the image of a workload, or else of a job. It goes to whichever registry
    /// that names, so the work must be one that could have it on any host.
    pub(crate) fn login(
        &self,
        key: &DataKey,
        name: &SecretName,
        workload: Option<&Name>,
    ) -> Result<Plain, Error> {
        let Some((row, value)) = self.rows.get(name).and_then(|row| Some((row, row.value.as_ref()?))) else {
            return Err(ErrorCode::NotFound
                .with(format!("the secret `{name}` is not set; run `moorline secret set {name}`")));
        };
        if !row.hosts.is_empty() {
            return Err(ErrorCode::Forbidden
                .with(format!("the secret `{name}` is limited to hosts, so no registry gets it")));
        } else if !row.workloads.is_empty() && workload.is_none_or(|own| !row.workloads.contains(own)) {
            return Err(
                ErrorCode::Forbidden.with(format!("the secret `{name}` is limited to other workloads"))
            );
        }
        key.decrypt(&name.purpose(), value).map(Plain::from).ok_or_else(crate::cluster::damaged)
    }

    /// It may have been set again, and a host that heard of neither would go on with the old value.
    pub(crate) fn removed_since(&self, template: &Template, fence: Fence) -> Option<String> {
        let removed =
            |name: &&SecretName| self.rows.get(*name).is_some_and(|row| row.removed_after >= Some(fence));
        template.secret_names().find(removed).map(|name| format!("the secret `{name}` was removed"))
    }

    /// One of the secrets that is limited to other hosts than this.
    pub(crate) fn kept_from<'a>(&self, template: &'a Template, node: NodeId) -> Option<&'a SecretName> {
        let kept = |row: &SecretRow| !row.hosts.is_empty() && !row.hosts.contains(&node);
        template.secret_names().find(|name| self.rows.get(name).is_some_and(kept))
    }

    /// The only hosts that the limits leave to the workload, if there are any limits.
    pub(crate) fn entitled_hosts(&self, workload: &Name, template: &Template) -> Option<BTreeSet<NodeId>> {
        if self.lacking(workload, template).is_some() {
            return Some(BTreeSet::new());
        }
        let some =
            template.secret_names().map(|name| &self.rows[name].hosts).find(|hosts| !hosts.is_empty())?;
        Some(some.iter().copied().filter(|host| self.kept_from(template, *host).is_none()).collect())
    }

    /// Why the host may not be given the workload's secrets now. Placing and delivering both ask this.
    pub(crate) fn withheld(
        &self,
        nodes: &Nodes,
        workload: &Name,
        template: &Template,
        node: NodeId,
    ) -> Option<String> {
        let first = template.secret_names().next()?;
        if nodes.get(&node).is_none_or(|row| row.tier < Tier::Pinned) {
            return Some(format!("the secret `{first}` goes only to `pinned` hosts"));
        }
        let kept =
            || Some(format!("the secret `{}` is limited to other hosts", self.kept_from(template, node)?));
        self.lacking(workload, template).or_else(kept)
    }

    /// Notes what the host may come to have. That is done with the placement or the claim, which comes first.
    pub(crate) fn expose(&mut self, node: NodeId, template: &Template) {
        for name in template.secret_names() {
            if self.rows.contains_key(name) && !self.exposures.contains_key(&(node, name.clone())) {
                self.exposures.insert((node, name.clone()), ());
            }
        }
    }

    pub fn was_exposed(&self, node: NodeId, name: &SecretName) -> bool {
        self.exposures.contains_key(&(node, name.clone()))
    }

    pub(crate) fn forget_exposures(&mut self, node: NodeId) {
        for name in self.rows.keys() {
            self.exposures.remove(&(node, name.clone()));
        }
    }

    /// Only the latest receipt, unless `history`.
    pub(crate) fn info(&self, name: &SecretName, history: bool) -> SecretInfo {
        let row = self.rows.get(name);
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

impl Deref for SecretStore {
    type Target = BTreeMap<SecretName, SecretRow>;

    fn deref(&self) -> &Self::Target {
        &self.rows
    }
}
