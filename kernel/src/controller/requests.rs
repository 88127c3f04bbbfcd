//! Turns each call into a command or a view.

use std::collections::{BTreeMap, BTreeSet};

use super::leader::Leader;
use super::proposals::{self, Origin, Scope};
use super::syncs;
use crate::access::Credential;
use crate::api::{Applied, BlobRequest, Reply, Request, SyncReport};
use crate::base::{Entropy, Error, ErrorCode, Identity, Instant, NodeId, clip, codec, units};
use crate::io::Io;
use crate::ledger::{
    Caller, Command, Designate, InstanceCommand, Ledger, MemberChange, NodeCommand, RetireCommand,
    TrustCommand, WorkloadCommand,
};
use crate::limits;
use crate::model::{Facts, Fence, JobId, Membership, PeerList, Replicas, Selector, Spec};
use crate::port::LogChunk;
use crate::wire::{Ping, ToHost};

/// Audit records in one reply.
const AUDIT_PAGE: usize = 4096;

pub(super) enum Handling {
    Answer(Reply),
    /// An answer that no later leader could give differently, and so needs no quorum.
    Final(Reply),
    Await(JobId),
    Propose(Command),
    Sync(TrustCommand, Scope),
    PeerFile(PeerList),
    /// The answer would be wrong for want of the hosts' first reports, so the caller is to ask again.
    TooEarly,
    Invite(NodeId, Membership),
    Unseat(NodeId),
    AskHost {
        host: NodeId,
        fence: Fence,
        offset: u64,
    },
}

impl Leader {
    pub fn on_call(&mut self, io: &mut Io, ledger: &Ledger, caller: Caller, actor: String, request: Request) {
        if !self.serving.insert((caller.call.boot, caller.call.seq)) {
            return;
        }
        let (actor, stale) = (clip(&actor, limits::TEXT_BYTES), matches!(request, Request::Stale(_)));
        let refusal = match &self.stalled {
            _ if self.serving.len() > limits::CALLS => Some(proposals::busy()),
            Some(why) if !request.is_read() => Some(proposals::refused(why)),
            _ => None,
        };
        if let Request::Blob(BlobRequest::Stock(blobs)) = &request {
            self.staging.spare(blobs);
        }
        let mut entropy = Entropy::new(&io.entropy.bytes());
        let adds = request.adds_records();
        let handling = refusal
            .map_or_else(|| self.handling(io, ledger, caller, request, &mut entropy), Err)
            .and_then(|handling| self.check_size(io, ledger, &handling, adds).map(|()| handling));
        match (handling, ledger.receipt(caller.call)) {
            // It has taken effect on an earlier try. A sync still has its dials to wait for.
            (handling, Some(result)) if !matches!(handling, Ok(Handling::Sync(..))) => {
                io.answer(caller, result.clone())
            }
            (Ok(Handling::Final(reply)), _) => io.answer(caller, Ok(reply)),
            (Ok(Handling::Await(job)), _) => self.desk.park(io.now, job, caller),
            (Ok(Handling::Answer(reply)), _) if stale => io.answer(caller, Ok(reply)),
            (Ok(Handling::Answer(reply)), _) => self.quorum.answer(caller, Ok(reply)),
            (Err(error), _) => self.quorum.answer(caller, Err(error)),
            (Ok(Handling::Propose(command)), _) => {
                self.proposals.push(Some(actor), command, Origin::Call(caller))
            }
            (Ok(Handling::TooEarly), _) => io.answer(caller, Err(proposals::deposed())),
            (Ok(Handling::PeerFile(list)), _) => {
                self.peer_files.offer(io, ledger, &mut self.proposals, (caller, actor), list)
            }
            (Ok(Handling::Sync(command, scope)), _) => {
                if matches!(command, TrustCommand::SetPeers { .. } | TrustCommand::SetPeersFromFile { .. }) {
                    self.peer_files.overrule(io);
                }
                self.proposals.push(Some(actor), Command::Trust(command), Origin::Sync(caller, scope))
            }
            (Ok(Handling::Invite(node, membership)), _) => self.invite(io, caller, actor, node, membership),
            (Ok(Handling::Unseat(node)), _) => self.begin_removal(io, caller, actor, node),
            (Ok(Handling::AskHost { host, fence, offset }), _) => {
                let read = io.entropy.u64();
                self.log_reads.0.insert(read, (caller, host, io.now + limits::DIAL_DEADLINE));
                io.tell_host(host, ToHost::ReadLogs { id: read, fence, offset });
            }
        }
    }

    fn check_size(&self, io: &mut Io, ledger: &Ledger, handling: &Handling, adds: bool) -> Result<(), Error> {
        let Handling::Propose(command) = handling else { return Ok(()) };
        match codec::size(command) {
            bytes if bytes > limits::COMMAND_BYTES => Err(ErrorCode::Limit.with(format!(
                "one call can change at most {}; split it",
                units::size(limits::COMMAND_BYTES as u64)
            ))),
            bytes if adds => self.take_room(io, ledger, bytes),
            _ => Ok(()),
        }
    }

    /// Answers a read from the ledger alone, as a leader that had yet to hear from any host would.
    pub fn read_as_recorded(
        io: &Io,
        ledger: &Ledger,
        identity: &Identity,
        heard: &BTreeMap<NodeId, (Instant, Ping)>,
        caller: Caller,
        request: Request,
    ) -> Result<Reply, Error> {
        let mut onlooker =
            Self::new(&mut io.detached(), ledger, 0, identity.clone(), &[], Default::default());
        onlooker.reconciler.survey_all(io.now, ledger, &mut onlooker.fleet, &mut onlooker.candidates);
        heard.iter().for_each(|(id, (at, ping))| onlooker.seating.hear(*id, *at, ping));
        match onlooker.handling(io, ledger, caller, request, &mut Entropy::new(&[0; 32]))? {
            // It would have been made without randomness.
            Handling::Answer(reply) | Handling::Final(reply) if !matches!(reply, Reply::Token(_)) => {
                Ok(reply)
            }
            _ => Err(ErrorCode::NoQuorum.with("only a leader can answer that")),
        }
    }

    fn handling(
        &self,
        io: &Io,
        ledger: &Ledger,
        caller: Caller,
        request: Request,
        entropy: &mut Entropy,
    ) -> Result<Handling, Error> {
        use Handling::{Answer, Propose, Sync};
        self.looks.set(0);
        let workload = |command| Propose(Command::Workload(command));
        Ok(match request {
            Request::Rebalance { .. } | Request::Explain { .. } | Request::Apply { dry_run: true, .. }
                if self.is_taking_stock(io, ledger) =>
            {
                Handling::TooEarly
            }
            Request::ApplyPeers { entries, keep, prune_invited, dry_run } => {
                let list = PeerList::new(entries)?;
                if !dry_run {
                    return Ok(Sync(TrustCommand::SetPeers { list, keep, prune_invited }, Scope::All));
                }
                Answer(Reply::Synced(SyncReport {
                    changes: ledger.preview_sync(list.entries(), &keep.into_iter().collect(), prune_invited),
                    failed: Vec::new(),
                    warnings: list
                        .entries()
                        .iter()
                        .filter_map(|entry| syncs::warning(ledger, entry))
                        .collect(),
                }))
            }
            Request::ApplyPeerFile { entries, edited } => match PeerList::new(entries)? {
                list if edited => {
                    Sync(TrustCommand::SetPeersFromFile { list, watcher: caller.node }, Scope::All)
                }
                list => Handling::PeerFile(list),
            },
            Request::AddPeer(entry) => {
                entry.key().map_or(Ok(()), |key| ledger.check_not_revoked(key))?;
                Sync(TrustCommand::AddPeer(entry.clone()), Scope::One(entry.selector()))
            }
            Request::RemovePeer(selector) => Sync(TrustCommand::RemovePeer(selector), Scope::None),
            Request::ForgetPeer(addr) => {
                Sync(TrustCommand::Forget(addr.clone()), Scope::One(Selector::Addr(addr)))
            }
            Request::Dismiss(node) => Sync(TrustCommand::Dismiss(node), Scope::None),
            Request::RevokeNode { node } => {
                // A key can be revoked before it is ever seen.
                Propose(Command::Node(NodeCommand::Revoke(
                    node.parse().or_else(|_| self.find_node(ledger, &node))?,
                )))
            }
            Request::Admission(request) => self.admission(io, ledger, request, entropy)?,
            Request::Secret(request) => self.secret_call(ledger, request, entropy)?,
            Request::Volume(request) => self.volume_call(ledger, request)?,
            Request::Cutover(request) => self.cutover_call(ledger, request)?,
            Request::Job(request) => self.job_call(ledger, request)?,
            Request::Blob(request) => self.blob_call(ledger, request)?,
            Request::Package(request) => self.package_call(ledger, request),
            Request::Retire { node, lost, if_generation, deadline } => {
                self.retire(ledger, &node, lost, if_generation, deadline)?
            }
            Request::ForgetRetired { node } => {
                Propose(Command::Retire(RetireCommand::Forget(self.find_even_retired(ledger, &node)?)))
            }
            Request::Resolve { workload } => Answer(Reply::Endpoints(self.resolve(io, ledger, &workload)?)),
            Request::Ingress => Answer(Reply::Ingress(ledger.cluster.ingress.info())),
            Request::SetIngress { workload, designation } => {
                let credential = ledger.data_key(&self.identity)?.encrypt(
                    Credential::PURPOSE,
                    &entropy.bytes::<32>(),
                    entropy,
                );
                let holder = workload.map(|(name, revision)| (name, revision, credential));
                Propose(Command::Ingress(Designate { after: designation, holder }))
            }
            Request::Peers => Answer(Reply::Peers(self.peers(io, ledger))),
            Request::SetTier { node, tier } => {
                let seen = self.fleet.contacts.contains_key(&node);
                Propose(Command::Trust(TrustCommand::SetTier { node, tier, seen }))
            }
            Request::Nodes => Answer(Reply::Nodes(self.nodes(io, ledger))),
            Request::Node { node } => {
                Answer(Reply::Nodes(vec![self.node(io, ledger, self.find_even_retired(ledger, &node)?)]))
            }
            Request::SetHold { node, hold } => {
                Propose(Command::Node(NodeCommand::SetHold { node: self.find_node(ledger, &node)?, hold }))
            }
            Request::Label { node, set, remove } => {
                Facts::validate_labels(&set)?;
                Propose(Command::Node(NodeCommand::Label {
                    node: self.find_node(ledger, &node)?,
                    set,
                    remove,
                }))
            }
            Request::SetTiming(timing) => {
                timing.validate().map(|()| Propose(Command::Node(NodeCommand::SetTiming(timing))))?
            }
            Request::Timing => Answer(Reply::Timing(ledger.cluster.timing)),
            Request::Apply { specs, force, dry_run } => {
                validate(&specs)?;
                match dry_run {
                    true => {
                        specs.iter().try_for_each(|spec| ledger.check_package(&spec.template))?;
                        let tried =
                            self.dry_run(ledger, &specs, force).into_iter().zip(ledger.doubts(&specs));
                        Answer(Reply::Applied(
                            tried.map(|(applied, warnings)| Applied { warnings, ..applied }).collect(),
                        ))
                    }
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
            Request::Explain { workload, replica } => {
                Answer(Reply::Explained(Box::new(self.explain(ledger, &workload, replica)?)))
            }
            Request::Rebalance { only, dry_run } => match self.plan_moves(ledger, only)? {
                moves if dry_run => Answer(Reply::Moves(ledger.preview_moves(&moves))),
                moves => Propose(Command::Instance(InstanceCommand::Move(moves))),
            },
            Request::Workloads { only } => Answer(Reply::Workloads(self.workloads(ledger, only)?)),
            Request::Instances { workload, ended } => {
                Answer(Reply::Instances(self.instances(ledger, workload, ended)?))
            }
            Request::Logs { fence, offset } => {
                let gone = || ErrorCode::NotFound.with(format!("there is no instance {fence}"));
                self.ask_host(ledger, ledger.instances.get(&fence).ok_or_else(gone)?.node, fence, offset)?
            }
            Request::Audit { after, limit } => {
                Answer(Reply::Audit(ledger.audit_records(after, limit.min(AUDIT_PAGE))))
            }
            Request::VerifyAudit => Answer(Reply::AuditChecked(ledger.verify_audit()?)),
            Request::Controllers => Answer(Reply::Controllers(self.controllers(io, ledger))),
            Request::AddController { node } => match self.find_node(ledger, &node)? {
                node if ledger.cluster.membership.seats.contains_key(&node)
                    && ledger.cluster.changing != Some(MemberChange::Leaving(node)) =>
                {
                    Answer(Reply::Done)
                }
                node => Handling::Invite(node, self.offer_seat(ledger, node)?),
            },
            Request::RemoveController { node } => {
                let node = self.find_node(ledger, &node)?;
                ledger.may_unseat(node)?;
                self.check_stock(io, ledger, node).map(|()| Handling::Unseat(node))?
            }
            Request::Backup { .. } => Answer(Reply::Reached(ledger.cluster.version)),
            Request::Stale(request) if request.is_read() => {
                self.handling(io, ledger, caller, *request, entropy)?
            }
            Request::Stale(_)
            | Request::MoreBackup(_)
            | Request::Joined
            | Request::ThisNode
            | Request::Shutdown(_) => {
                return Err(ErrorCode::Invalid.with("only a read can be asked for as stale"));
            }
        })
    }

    /// Whether this leader is new, and has yet to hear what the hosts run or to take that in.
    fn is_taking_stock(&self, io: &Io, ledger: &Ledger) -> bool {
        self.term > 0
            && (self.fleet.awaits_hosts(io.now, ledger)
                || (self.fleet.is_calling_roll(io.now) && self.reconciler.has_unsurveyed()))
    }

    /// For the logs of an instance or a claim.
    pub fn ask_host(
        &self,
        ledger: &Ledger,
        host: NodeId,
        fence: Fence,
        offset: u64,
    ) -> Result<Handling, Error> {
        match self.fleet.contacts.get(&host).is_some_and(|contact| contact.is_heard()) {
            true => Ok(Handling::AskHost { host, fence, offset }),
            false => Err(ErrorCode::Unreachable.with(format!("{} is out of reach", ledger.name_of(host)))),
        }
    }

    /// A name, an id, or an unambiguous part of an id.
    pub fn find_node(&self, ledger: &Ledger, text: &str) -> Result<NodeId, Error> {
        let exact = text.parse().ok().or_else(|| ledger.node_named(text));
        let resembles = |id: &NodeId| {
            (text.len() >= limits::ID_PART && id.to_string().contains(text))
                || &*self.name_of(ledger, *id) == text
        };
        let found: Vec<_> = match exact {
            Some(id) => self.fleet.contacts.contains_key(&id).then_some(id).into_iter().collect(),
            None => self.fleet.contacts.keys().copied().filter(resembles).take(2).collect(),
        };
        match found[..] {
            [id] => Ok(id),
            [a, b, ..] => {
                Err(ErrorCode::Ambiguous.with(format!("`{}` matches both {a} and {b}", clip(text, 80))))
            }
            [] if text.len() < limits::ID_PART => Err(ErrorCode::NotFound.with(format!(
                "there is no node `{text}`; a part of an id needs {} characters",
                limits::ID_PART
            ))),
            [] => Err(ErrorCode::NotFound.with(format!("there is no node `{}`", clip(text, 80)))),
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
pub(super) struct LogReads(BTreeMap<u64, (Caller, NodeId, Instant)>);

impl LogReads {
    pub fn answer(&mut self, io: &mut Io, from: NodeId, read: u64, mut chunk: LogChunk) {
        if let Some(&(call, ..)) = self.0.get(&read).filter(|(_, host, _)| *host == from) {
            self.0.remove(&read);
            chunk.bytes.truncate(limits::LOG_CHUNK_BYTES);
            io.answer(call, Ok(Reply::Logs(chunk)));
        }
    }

    pub fn expire(&mut self, io: &mut Io, ledger: &Ledger) {
        let now = io.now;
        for (_, (call, host, _)) in self.0.extract_if(.., |_, (_, _, deadline)| *deadline <= now) {
            io.answer(
                call,
                Err(ErrorCode::Unreachable.with(format!("{} did not answer", ledger.name_of(host)))),
            );
        }
    }

    pub fn abandon(&mut self, io: &mut Io) {
        for (call, ..) in std::mem::take(&mut self.0).into_values() {
            io.answer(call, Err(proposals::deposed()));
        }
    }
}
