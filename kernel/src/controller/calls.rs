//! Turns each call into a command or a view.

use std::collections::{BTreeMap, BTreeSet};

use super::leader::Leader;
use super::proposals::{self, Origin, Scope};
use super::syncs;
use crate::api::{Reply, Request, SyncReport};
use crate::base::{Error, ErrorCode, Instant, NodeId, clip};
use crate::io::Io;
use crate::ledger::{Command, Ledger, NodeCommand, TrustCommand, WorkloadCommand};
use crate::limits;
use crate::model::{Fence, PeerList, Replicas, Selector, Spec};
use crate::port::{CallId, LogChunk};
use crate::wire::ToHost;

/// Audit records in one reply.
const AUDIT_PAGE: usize = 4096;

enum Handling {
    Answer(Reply),
    Propose(Command),
    Sync(TrustCommand, Scope),
    AskHost { host: NodeId, fence: Fence, offset: u64 },
}

impl Leader {
    pub fn on_call(&mut self, io: &mut Io, ledger: &Ledger, id: CallId, actor: String, request: Request) {
        let actor = Some(clip(&actor, limits::TEXT_BYTES));
        match self.handling(io, ledger, request) {
            Err(error) => io.reply(id, Err(error)),
            Ok(Handling::Answer(reply)) => io.reply(id, Ok(reply)),
            Ok(_) if self.proposals.len() + self.log_reads.0.len() >= limits::CALLS => {
                io.reply(id, Err(proposals::busy()))
            }
            Ok(Handling::Propose(command)) => self.proposals.push(actor, command, Origin::Call(id)),
            Ok(Handling::Sync(command, scope)) => {
                self.proposals.push(actor, Command::Trust(command), Origin::Sync(id, scope))
            }
            Ok(Handling::AskHost { host, fence, offset }) => {
                let read = io.entropy.u64();
                self.log_reads.0.insert(read, (id, host, io.now + limits::DIAL_DEADLINE));
                io.tell_host(host, ToHost::ReadLogs { id: read, fence, offset });
            }
        }
    }

    fn handling(&self, io: &Io, ledger: &Ledger, request: Request) -> Result<Handling, Error> {
        use Handling::{Answer, Propose, Sync};
        let workload = |command| Propose(Command::Workload(command));
        Ok(match request {
            Request::ApplyPeers { entries, keep, dry_run } => {
                let list = PeerList::new(entries)?;
                if !dry_run {
                    return Ok(Sync(TrustCommand::SetPeers { list, keep }, Scope::All));
                }
                Answer(Reply::Synced(SyncReport {
                    changes: ledger.preview_sync(list.entries(), &keep.into_iter().collect()),
                    failed: Vec::new(),
                    warnings: list
                        .entries()
                        .iter()
                        .filter_map(|entry| syncs::warning(ledger, entry))
                        .collect(),
                }))
            }
            Request::AddPeer(entry) => {
                Sync(TrustCommand::AddPeer(entry.clone()), Scope::One(entry.selector()))
            }
            Request::RemovePeer(selector) => Sync(TrustCommand::RemovePeer(selector), Scope::None),
            Request::ForgetPeer(addr) => {
                Sync(TrustCommand::Forget(addr.clone()), Scope::One(Selector::Addr(addr)))
            }
            Request::Peers => Answer(Reply::Peers(self.peers(io, ledger))),
            Request::SetTier { node, tier } => {
                let seen = self.fleet.contacts.contains_key(&node);
                Propose(Command::Trust(TrustCommand::SetTier { node, tier, seen }))
            }
            Request::Nodes => Answer(Reply::Nodes(self.nodes(io, ledger))),
            Request::Node { node } => {
                Answer(Reply::Nodes(vec![self.node(io, ledger, self.find_node(ledger, &node)?)]))
            }
            Request::SetHold { node, hold } => {
                Propose(Command::Node(NodeCommand::SetHold { node: self.find_node(ledger, &node)?, hold }))
            }
            Request::SetTiming(timing) => {
                timing.validate().map(|()| Propose(Command::Node(NodeCommand::SetTiming(timing))))?
            }
            Request::Timing => Answer(Reply::Timing(ledger.cluster.timing)),
            Request::Apply { specs, force, dry_run } => {
                validate(&specs)?;
                match dry_run {
                    true => Answer(Reply::Applied(
                        specs.iter().map(|spec| ledger.preview_apply(spec, force)).collect(),
                    )),
                    false => workload(WorkloadCommand::Apply { specs, force }),
                }
            }
            Request::Scale { replicas: Replicas::Count(count), .. } if count > limits::REPLICAS => {
                return Err(
                    ErrorCode::Limit.with(format!("there can be at most {} replicas", limits::REPLICAS))
                );
            }
            Request::Scale { workload: name, replicas } => {
                workload(WorkloadCommand::Scale { workload: name, replicas })
            }
            Request::Stop { workload: name } => workload(WorkloadCommand::Stop { workload: name }),
            Request::Start { workload: name } => workload(WorkloadCommand::Start { workload: name }),
            Request::Unload { workload: name } => workload(WorkloadCommand::Unload { workload: name }),
            Request::Rollback { workload: name } => workload(WorkloadCommand::Rollback { workload: name }),
            Request::Workloads { only } => Answer(Reply::Workloads(self.workloads(ledger, only)?)),
            Request::Instances { workload, ended } => {
                Answer(Reply::Instances(self.instances(ledger, workload, ended)?))
            }
            Request::Logs { fence, offset } => {
                let gone = || ErrorCode::NotFound.with(format!("there is no instance {fence}"));
                let host = ledger.instances.get(&fence).ok_or_else(gone)?.node;
                if !self.fleet.contacts[&host].is_heard() {
                    return Err(
                        ErrorCode::Unreachable.with(format!("{} is out of reach", ledger.name_of(host)))
                    );
                }
                Handling::AskHost { host, fence, offset }
            }
            Request::Audit { after, limit } => {
                Answer(Reply::Audit(ledger.audit_records(after, limit.min(AUDIT_PAGE))))
            }
            Request::VerifyAudit => Answer(Reply::AuditChecked(ledger.verify_audit()?)),
            Request::Shutdown(_) => unreachable!("the node handles its own shutdown"),
        })
    }

    /// A name, an id, or an unambiguous part of an id.
    fn find_node(&self, ledger: &Ledger, text: &str) -> Result<NodeId, Error> {
        let exact = text.parse().ok().or_else(|| ledger.node_named(text));
        let mut found = self.fleet.contacts.keys().copied().filter(|id| match exact {
            Some(exact) => *id == exact,
            None => {
                (!text.is_empty() && id.to_string().contains(text)) || &*self.name_of(ledger, *id) == text
            }
        });
        match (found.next(), found.next()) {
            (Some(id), None) => Ok(id),
            (Some(a), Some(b)) => {
                Err(ErrorCode::Ambiguous.with(format!("`{}` matches both {a} and {b}", clip(text, 80))))
            }
            (None, _) => Err(ErrorCode::NotFound.with(format!("there is no node `{}`", clip(text, 80)))),
        }
    }
}

fn validate(specs: &[Spec]) -> Result<(), Error> {
    let mut names = BTreeSet::new();
    for spec in specs {
        spec.validate()?;
        if !names.insert(&spec.name) {
            return Err(ErrorCode::Invalid.with(format!("there are two workloads called `{}`", spec.name)));
        }
    }
    Ok(())
}

/// Requests for logs that a host has yet to answer.
#[derive(Debug, Default)]
pub(super) struct LogReads(BTreeMap<u64, (CallId, NodeId, Instant)>);

impl LogReads {
    pub fn answer(&mut self, io: &mut Io, from: NodeId, read: u64, mut chunk: LogChunk) {
        if let Some(&(call, ..)) = self.0.get(&read).filter(|(_, host, _)| *host == from) {
            self.0.remove(&read);
            chunk.bytes.truncate(limits::LOG_CHUNK_BYTES);
            io.reply(call, Ok(Reply::Logs(chunk)));
        }
    }

    pub fn expire(&mut self, io: &mut Io) {
        let now = io.now;
        for (_, (call, host, _)) in self.0.extract_if(.., |_, (_, _, deadline)| *deadline <= now) {
            io.reply(call, Err(ErrorCode::Unreachable.with(format!("{host} did not answer"))));
        }
    }

    pub fn abandon(&mut self, io: &mut Io) {
        for (call, ..) in std::mem::take(&mut self.0).into_values() {
            io.reply(call, Err(proposals::deposed()));
        }
    }
}
