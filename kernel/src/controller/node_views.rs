//! What the leader shows of nodes and peers: the ledger, joined with what it has heard.

use super::leader::Leader;
use super::sites;
use crate::api::{GpuInfo, Health, NodeInfo, PeerInfo, Role, Status};
use crate::base::{Addr, ErrorCode, Name, NodeId};
use crate::io::Io;
use crate::ledger::{ClaimRow, InstanceRow, Ledger, NodeKind, Phase};
use crate::model::{Fence, Gpu, Profile, Tier};

impl Leader {
    pub fn peers(&self, io: &Io, ledger: &Ledger) -> Vec<PeerInfo> {
        let view = |entry: &crate::model::PeerEntry| PeerInfo {
            addr: entry.addr().map(Addr::to_string),
            tier: entry.tier(),
            key: entry.key(),
            node: ledger.resolve(entry),
            invited: false,
            problem: self.entry_problem(io, ledger, entry),
        };
        let invited = |node: NodeId| PeerInfo {
            addr: None,
            tier: ledger.nodes[&node].tier,
            key: Some(node),
            node: Some(node),
            invited: true,
            problem: None,
        };
        ledger.peers.values().map(view).chain(ledger.invited().map(invited)).collect()
    }

    pub fn nodes(&self, io: &Io, ledger: &Ledger) -> Vec<NodeInfo> {
        let is_shown = |id: &&NodeId| {
            ledger.retirements.contains_key(id)
                || ledger.nodes.get(id).is_none_or(|row| row.retirement.is_none())
        };
        let mut nodes: Vec<_> =
            self.fleet.contacts.keys().filter(is_shown).map(|id| self.node_info(io, ledger, *id)).collect();
        nodes.sort_by(|a, b| a.name.cmp(&b.name));
        nodes
    }

    pub fn node(&self, io: &Io, ledger: &Ledger, id: NodeId) -> NodeInfo {
        let mut info = self.node_info(io, ledger, id);
        info.retirement = ledger.retirement_info(id, true);
        if matches!(info.status, Status::Draining | Status::Retiring) {
            let blocker = |(fence, row): (Fence, &InstanceRow)| {
                let why = match row.phase {
                    Phase::Active => self.replica_reason(ledger, &row.workload, row.replica),
                    _ if ledger.is_revoked(id) => "its lease has yet to run out".into(),
                    _ if info.health == Health::Healthy => "it is stopping".into(),
                    _ => "its host is out of reach, and has not confirmed that it stopped".into(),
                };
                format!("{}/{} (fence {fence}): {why}", row.workload, row.replica)
            };
            info.blockers =
                ledger.instances_on(id).filter(|(_, row)| !row.is_ended()).take(20).map(blocker).collect();
            let claim = |(fence, claim): (Fence, &ClaimRow)| {
                let why = if claim.stopping.is_some() {
                    "it is stopping"
                } else {
                    "it is left to finish, unless it is cancelled"
                };
                format!("job {} (fence {fence}): {why}", claim.job)
            };
            info.blockers.extend(ledger.claims_on(id).take(20).map(claim));
        }
        if info.status == Status::Retiring {
            info.blockers.extend(self.retirement_blockers(ledger, id));
        }
        info
    }

    /// A stranger is shown under the name that it would get, kept apart from other strangers' too.
    pub fn name_of(&self, ledger: &Ledger, id: NodeId) -> Name {
        match self.fleet.contacts.get(&id).and_then(|contact| contact.facts.as_ref()) {
            Some(facts) if !ledger.nodes.contains_key(&id) => {
                let strangers = self.fleet.strangers.keys().filter(|other| **other < id);
                let taken = strangers
                    .filter_map(|other| self.fleet.contacts[other].facts.as_ref())
                    .any(|f| f.name == facts.name);
                ledger.free_name(id, &facts.name, taken)
            }
            _ => ledger.name_of(id),
        }
    }

    fn node_info(&self, io: &Io, ledger: &Ledger, id: NodeId) -> NodeInfo {
        let (contact, row, usage) = (&self.fleet.contacts[&id], ledger.nodes.get(&id), ledger.usage(id));
        let facts = row.and_then(|row| row.facts.as_deref()).or(contact.facts.as_ref());
        let (name, labels) =
            (self.name_of(ledger, id), row.map(|row| row.labels.clone()).unwrap_or_default());
        let all = facts.into_iter().flat_map(|facts| Profile { name: &name, facts, labels: &labels }.all());
        let gpu = |gpu: &Gpu| GpuInfo {
            id: gpu.id.to_string(),
            model: gpu.model.clone(),
            memory: gpu.memory,
            reserved: f64::from(Gpu::WHOLE - usage.free_parts(gpu)) / f64::from(Gpu::WHOLE),
        };
        let built_in = facts
            .into_iter()
            .flat_map(|f| [("os".into(), f.os.to_string()), ("arch".into(), f.arch.to_string())]);
        let disk = contact.seen.as_ref().filter(|seen| seen.store_failing);
        let problem = ledger.entries_of(id).filter_map(|entry| self.entry_problem(io, ledger, entry));
        NodeInfo {
            id,
            name: name.to_string(),
            role: match row.map(|row| row.kind) {
                Some(NodeKind::Controller) => Role::Controller,
                Some(NodeKind::Seed { .. }) => Role::Seed,
                Some(NodeKind::Host) | None => Role::Host,
            },
            tier: row.map_or(Tier::Discovered, |row| row.tier),
            status: row.map_or(Status::Online, |row| row.status()),
            health: match row {
                // Until its description is in the ledger, it has neither its name nor a use.
                Some(row)
                    if row.facts.is_none()
                        && contact.facts.is_some()
                        && contact.health == Health::Healthy =>
                {
                    Health::Stale
                }
                _ => contact.health,
            },
            problem: (sites::conflict(io.now, id, contact))
                .or_else(|| problem.min_by_key(|problem| problem.code() != ErrorCode::KeyMismatch))
                .or_else(|| contact.problem.clone())
                .or_else(|| {
                    ledger
                        .seat_doubt(id)
                        .filter(|_| ledger.cluster.membership.seats.len() > 1)
                        .map(|doubt| ErrorCode::Conflict.with(doubt))
                })
                .or_else(|| {
                    let lost = usage
                        .devices()
                        .find(|id| facts.is_some_and(|f| f.gpus.iter().all(|gpu| gpu.id != **id)))?;
                    let message = format!(
                        "instances hold the GPU `{lost}`, which it no longer has; drain it to move them"
                    );
                    Some(ErrorCode::Conflict.with(message))
                })
                .or_else(|| {
                    disk.map(|_| {
                        ErrorCode::Io.with("its disk is full, failing or hung, so it takes no new work")
                    })
                }),
            addr: io
                .links
                .dialled(id)
                .or(row.and_then(|row| row.addr.as_ref()))
                .or(contact.found_at.as_ref())
                .map(Addr::to_string),
            labels: facts
                .into_iter()
                .flat_map(|facts| facts.labels.clone())
                .chain(labels.clone())
                .chain(built_in)
                .collect(),
            facts: all.map(|(key, fact)| (key.to_owned(), fact.into())).collect(),
            host_reserve: facts.map(|facts| (&facts.reserve).into()).unwrap_or_default(),
            gpus: facts.into_iter().flat_map(|facts| &facts.gpus).map(gpu).collect(),
            runtimes: facts.into_iter().flat_map(|facts| &facts.runtimes).map(ToString::to_string).collect(),
            capacity: facts.map(|facts| (&facts.capacity).into()).unwrap_or_default(),
            reserved: (&usage.reserved).into(),
            instances: usage.instances - usage.reserved.slots(),
            jobs: usage.reserved.slots(),
            concurrency: facts.map_or(0, |facts| facts.concurrency()),
            trusted_signers: facts.iter().flat_map(|facts| &facts.code.signers).copied().collect(),
            packages_only: facts.is_some_and(|facts| facts.code.packages_only),
            retirement: ledger.retirement_info(id, false),
            blockers: Vec::new(),
            vitals: contact.vitals.as_deref().map(Into::into),
        }
    }
}
