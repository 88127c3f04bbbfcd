//! Turns each request into an answer, a command, or something for the leader to begin.

use std::collections::BTreeSet;

use super::reader::Reader;
use super::{exec, node_views};
use crate::access::Credential;
use crate::api::{BlobRequest, FoundImage, ImageRequest, JobRequest, PackageRequest, Reply, Request};
use crate::base::{Entropy, Error, ErrorCode, Identity, NodeId};
use crate::cluster::{Fleet, Handling, MemberChange, MemberChanges, NodeCommand, PeerControllers};
use crate::features::admission::AdmissionCall;
use crate::features::cutovers::Inquiries;
use crate::features::operators;
use crate::features::retirement::RetireCommand;
use crate::features::secrets::Keyholder;
use crate::features::services::{Designate, Directory};
use crate::features::state::StateCall;
use crate::features::trust::{PeerFiles, Probes, Scope, TrustCommand};
use crate::features::workloads::{InstanceCommand, WorkloadCommand};
use crate::features::{schedules, volumes};
use crate::io::Io;
use crate::ledger::{Command, Ledger};
use crate::limits;
use crate::model::{
    Blob, Caller, Facts, Fence, JobId, Membership, PeerList, Replicas, Revocation, Selector, Spec,
};
use crate::scheduler::Scheduler;

/// Audit records in one reply.
const AUDIT_PAGE: usize = 4096;

pub(super) enum Action {
    Answer(Reply),
    /// An answer that no later leader could give differently, and so needs no quorum.
    Final(Reply),
    Await(JobId),
    Propose(Command),
    Sync(TrustCommand, Scope),
    PeerFile(PeerList),
    Invite(NodeId, Membership),
    RemoveController(NodeId),
    /// The host is about to fetch the blob.
    Share(NodeId, Blob),
    AskHost {
        host: NodeId,
        fence: Fence,
        offset: u64,
    },
}

impl Action {
    fn of<C>(handling: Handling<C>, command: impl FnOnce(C) -> Command) -> Self {
        match handling {
            Handling::Answer(reply) => Self::Answer(reply),
            Handling::Final(reply) => Self::Final(reply),
            Handling::Propose(own) => Self::Propose(command(own)),
        }
    }
}

/// Answers a read from the ledger alone, with no leader.
pub(super) fn read_recorded(
    io: &Io,
    ledger: &Ledger,
    identity: &Identity,
    peers: &PeerControllers,
    caller: Caller,
    request: Request,
) -> Result<Reply, Error> {
    let mut fleet = Fleet::unheard(io, &ledger.nodes);
    let scheduler = match &request {
        Request::Workloads { only }
        | Request::Instances { workload: only, .. }
        | Request::Rebalance { only, .. } => match only {
            Some(name) => Scheduler::recorded(io.now, ledger, &mut fleet, [name]),
            None => Scheduler::recorded(io.now, ledger, &mut fleet, ledger.workloads.keys()),
        },
        Request::Explain { workload, .. } => Scheduler::recorded(io.now, ledger, &mut fleet, [workload]),
        Request::Apply { specs, .. } => {
            Scheduler::recorded(io.now, ledger, &mut fleet, specs.iter().map(|spec| &spec.name))
        }
        _ => Scheduler::empty(),
    };
    let mut member_changes = MemberChanges::default();
    for (id, (at, ping)) in peers.heard() {
        member_changes.hear(*id, *at, ping);
    }
    let reader = Reader {
        io,
        ledger,
        identity,
        leads: false,
        fleet: &fleet,
        schedule: scheduler.view(&fleet, false),
        member_changes: &member_changes,
        probes: &Probes::default(),
        peer_files: &PeerFiles::default(),
        directory: &Directory::default(),
        keyholder: &Keyholder::new(identity.clone()),
        inquiries: &Inquiries::default(),
    };
    match handle(&reader, caller, request, &mut Entropy::new(&[0; 32]))? {
        // A token would have been made without randomness.
        Action::Answer(reply) | Action::Final(reply) if !matches!(reply, Reply::Token(_)) => Ok(reply),
        _ => Err(ErrorCode::NoQuorum.with("only a leader can answer that")),
    }
}

pub(super) fn handle(
    reader: &Reader,
    caller: Caller,
    request: Request,
    entropy: &mut Entropy,
) -> Result<Action, Error> {
    use Action::{Answer, Propose, Sync};
    let Reader { io, ledger, identity, leads, fleet, ref schedule, .. } = *reader;
    let view = ledger.cluster_view();
    let workload = |command| Propose(Command::Workload(command));
    Ok(match request {
        Request::ApplyPeers { entries, keep, prune_invited, dry_run } => {
            let list = PeerList::new(entries)?;
            if !dry_run {
                return Ok(Sync(TrustCommand::SetPeers { list, keep, prune_invited }, Scope::All));
            }
            Answer(Reply::Synced(ledger.trust_view().preview(&list, keep, prune_invited)))
        }
        Request::ApplyPeerFile { entries, edited } => match PeerList::new(entries)? {
            list if edited => Sync(TrustCommand::SetPeersFromFile { list, watcher: caller.node }, Scope::All),
            list => Action::PeerFile(list),
        },
        Request::AddPeer(entry) => {
            entry.key().map_or(Ok(()), |key| ledger.nodes.check_not_revoked(key))?;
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
                node.parse().or_else(|_| fleet.find(&ledger.nodes, &node))?,
            )))
        }
        Request::Admission(request) => {
            let call = AdmissionCall { io, view, admissions: &ledger.admissions, fleet, identity };
            Action::of(call.handle(request, entropy)?, Command::Admission)
        }
        Request::Operator(request) => Action::of(
            operators::handle((io, view, fleet), &ledger.operators, caller.operator, request)?,
            Command::Operator,
        ),
        Request::Exec(order) => Propose(Command::Audit(exec::consider(ledger, fleet, &order)?)),
        // Whoever has come this far may.
        Request::MayReach(_) | Request::MayExport(_) | Request::Image(ImageRequest::MayPull { .. }) => {
            Answer(Reply::Done)
        }
        Request::MayImport(copy) if ledger.volumes.values().any(|row| row.id == copy) => Answer(Reply::Done),
        Request::MayImport(_) => return Err(ErrorCode::NotFound.with("no volume waits for that tar file")),
        Request::Image(ImageRequest::Architectures) => Answer(Reply::Architectures(ledger.architectures())),
        Request::History(name) => Answer(Reply::History(ledger.workloads.loaded(&name)?.revisions())),
        Request::Restart { workload: name, replica } => {
            workload(WorkloadCommand::Restart { workload: name, replica })
        }
        Request::Promote { workload: name } => workload(WorkloadCommand::Promote { workload: name }),
        Request::Secret(request) => Action::of(
            reader.keyholder.handle(view, &ledger.secrets, fleet, request, entropy)?,
            Command::Secret,
        ),
        Request::Volume(request) => {
            Action::of(volumes::handle(ledger.volume_view(), fleet, request)?, Command::Volume)
        }
        Request::Cutover(request) => {
            let handling = reader.inquiries.handle(ledger.volume_view(), &ledger.cutovers, fleet, request)?;
            Action::of(handling, |(name, command)| Command::Cutover(name, command))
        }
        Request::Job(JobRequest::Await(id))
            if leads && ledger.jobs.find(&ledger.cluster, id)?.end().is_none() =>
        {
            Action::Await(id)
        }
        Request::Job(JobRequest::Logs { job, fence, offset }) => {
            ask_host(reader, reader.with_jobs(|jobs| jobs.host_of(job, fence))?, fence, offset)?
        }
        Request::Job(request) => Action::of(reader.with_jobs(|jobs| jobs.handle(request))?, Command::Job),
        Request::Schedule(request) => {
            Action::of(schedules::handle(&ledger.schedules, io.wall_ms, request)?, Command::Schedule)
        }
        Request::State(request) => {
            let key = &reader.keyholder.data_key(&ledger.vault)?;
            Action::of(
                StateCall { store: &ledger.state, owners: ledger.owners(), key }.handle(request, entropy)?,
                Command::State,
            )
        }
        Request::Definition(name) => Answer(Reply::Definition(Box::new(ledger.workloads.definition(&name)?))),
        Request::Blob(BlobRequest::Stock(blobs)) => {
            Action::of(ledger.blob_view().stock(blobs)?, Command::Blob)
        }
        Request::Blob(BlobRequest::MayRead { peer, blob, fence }) => {
            check_token(ledger, peer, blob, fence).map(|()| Answer(Reply::Done))?
        }
        Request::Blob(BlobRequest::MayShare { peer, blob, fence }) => {
            check_token(ledger, peer, blob, Some(fence)).map(|()| Answer(Reply::Done))?
        }
        Request::Blob(BlobRequest::Sharers { host, blob, fence }) => {
            check_token(ledger, host, blob, Some(fence)).map(|()| Action::Share(host, blob))?
        }
        Request::Image(ImageRequest::List) => Answer(Reply::Images(ledger.blob_view().image_infos())),
        Request::Image(ImageRequest::Find(digest)) => Answer(Reply::Image(Box::new(FoundImage {
            image: ledger.blob_view().stored_image(digest).cloned(),
            architectures: ledger.architectures(),
        }))),
        Request::Image(ImageRequest::Layers(digests)) => {
            Answer(Reply::Layers(ledger.blob_view().stored_layers(digests)))
        }
        Request::Package(PackageRequest::List) => Answer(Reply::Packages(ledger.blob_view().packages())),
        Request::Package(PackageRequest::Revocations) => {
            Answer(Reply::Revocations(ledger.packages.revocations()))
        }
        Request::Package(PackageRequest::Revoke(Revocation::Package(package)))
            if let Some(files) = ledger.files_of(package) =>
        {
            Propose(Command::RevokeFiles { package, files })
        }
        Request::Package(PackageRequest::Revoke(what)) => Propose(Command::RevokeCode(what)),
        Request::Package(PackageRequest::RevokeFiles { package, files }) => {
            Propose(Command::RevokeFiles { package, files })
        }
        Request::Retire { node, lost, if_generation, deadline } => Propose(Command::Retire(
            reader.with_retirements(|view| view.retire(&node, lost, if_generation, deadline))?,
        )),
        Request::ForgetRetired { node } => {
            Propose(Command::Retire(RetireCommand::Forget(reader.with_retirements(|view| view.find(&node))?)))
        }
        Request::Resolve { workload } => Answer(Reply::Endpoints(reader.directory.resolve(
            io,
            ledger.service_view(),
            fleet,
            leads,
            &workload,
        )?)),
        Request::Ingress => Answer(Reply::Ingress(ledger.ingress.info())),
        Request::SetIngress { workload, designation } => {
            let credential = ledger.vault.data_key(identity)?.encrypt(
                Credential::PURPOSE,
                &entropy.bytes::<32>(),
                entropy,
            );
            let holder = workload.map(|(name, revision)| (name, revision, credential));
            Propose(Command::Ingress(Designate { after: designation, holder }))
        }
        Request::Peers => Answer(Reply::Peers(reader.probes.peer_infos(io, ledger.trust_view(), fleet))),
        Request::SetTier { node, tier } => {
            let seen = fleet.contains_key(&node);
            Propose(Command::Trust(TrustCommand::SetTier { node, tier, seen }))
        }
        Request::Nodes => Answer(Reply::Nodes(node_views::nodes(reader))),
        Request::Node { node } => Answer(Reply::Nodes(vec![node_views::node(
            reader,
            reader.with_retirements(|view| view.find(&node))?,
        )])),
        Request::SetHold { node, hold } => {
            Propose(Command::Node(NodeCommand::SetHold { node: fleet.find(&ledger.nodes, &node)?, hold }))
        }
        Request::Evacuate { node, deadline } => Propose(Command::Node(NodeCommand::Evacuate {
            node: fleet.find(&ledger.nodes, &node)?,
            deadline,
        })),
        Request::Addresses(node) => Answer(Reply::Addresses(fleet.addresses(io, view, node))),
        Request::Snapshot(request) => {
            Action::of(volumes::handle_snapshots(ledger.volume_view(), fleet, request)?, Command::Snapshot)
        }
        Request::Label { node, set, remove } => {
            Facts::validate_labels(&set)?;
            Propose(Command::Node(NodeCommand::Label {
                node: fleet.find(&ledger.nodes, &node)?,
                set,
                remove,
            }))
        }
        Request::SetTiming(timing) => {
            timing.validate().map(|()| Propose(Command::Node(NodeCommand::SetTiming(timing))))?
        }
        Request::Timing => Answer(Reply::Timing(ledger.cluster.timing)),
        Request::Apply { specs, force, dry_run, terms } => {
            validate(&specs)?;
            let version = terms.as_ref().and_then(|terms| terms.app_version.as_ref());
            version.map_or(Ok(()), |version| version.validate())?;
            terms.as_ref().map_or(Ok(()), |terms| terms.check_set(&specs))?;
            match dry_run {
                true => {
                    let terms = terms.unwrap_or_default();
                    let superseded = ledger.check_apply(&specs, force, &terms)?;
                    let tried = schedule
                        .dry_run(ledger, &specs, force)
                        .into_iter()
                        .zip(ledger.remarks(&specs, &terms));
                    let applied = tried.zip(superseded).map(|((applied, remarks), superseded)| {
                        superseded.unwrap_or_else(|| remarks.add_to(applied))
                    });
                    Answer(Reply::Applied(applied.chain(ledger.pruned(&specs, &terms)).collect()))
                }
                false => workload(WorkloadCommand::Apply { specs, force, terms }),
            }
        }
        Request::Scale { replicas: Replicas::Count(count), .. } if count > limits::REPLICAS => {
            return Err(ErrorCode::Limit.with(format!("there can be at most {} replicas", limits::REPLICAS)));
        }
        Request::Scale { workload: name, replicas } => {
            workload(WorkloadCommand::Scale { workload: name, replicas })
        }
        Request::Stop { workload: name } => workload(WorkloadCommand::Stop { workload: name }),
        Request::Start { workload: name } => workload(WorkloadCommand::Start { workload: name }),
        Request::Unload { workload: name } => workload(WorkloadCommand::Unload { workload: name }),
        Request::Rollback { workload: name } => workload(WorkloadCommand::Rollback { workload: name }),
        Request::Explain { workload, replica } => {
            Answer(Reply::Explained(Box::new(schedule.explain(ledger, &workload, replica)?)))
        }
        Request::Rebalance { only, dry_run } => match schedule.plan_moves(ledger, only)? {
            moves if dry_run => Answer(Reply::Moves(ledger.instances.preview_moves(&ledger.nodes, &moves))),
            moves => Propose(Command::Instance(InstanceCommand::Move(moves))),
        },
        Request::Workloads { only } => Answer(Reply::Workloads(schedule.workloads(ledger, only)?)),
        Request::Instances { workload, ended } => {
            Answer(Reply::Instances(schedule.instances(ledger, workload, ended)?))
        }
        Request::Logs { fence, offset } => {
            let gone = || ErrorCode::NotFound.with(format!("there is no instance {fence}"));
            ask_host(reader, ledger.instances.get(&fence).ok_or_else(gone)?.node, fence, offset)?
        }
        Request::Audit { after, limit } => {
            Answer(Reply::Audit(ledger.audit.records(after, limit.min(AUDIT_PAGE))))
        }
        Request::VerifyAudit => Answer(Reply::AuditChecked(ledger.verify_audit()?)),
        Request::Controllers => {
            let doubt =
                |id| ledger.trust.doubt_about_controller(view, id).map(|why| ErrorCode::Conflict.with(why));
            let problem = |id| reader.peer_files.problem(id).or_else(|| doubt(id));
            Answer(Reply::Controllers(reader.member_changes.infos(io, view, fleet, leads, problem)))
        }
        Request::AddController { node } => match fleet.find(&ledger.nodes, &node)? {
            node if ledger.controllers.membership.members.contains_key(&node)
                && ledger.controllers.changing != Some(MemberChange::Leaving(node)) =>
            {
                Answer(Reply::Done)
            }
            node => Action::Invite(node, reader.member_changes.next_membership(io, view, fleet, node, None)?),
        },
        Request::RemoveController { node } => {
            let node = fleet.find(&ledger.nodes, &node)?;
            ledger.controllers.may_remove(&ledger.nodes, node)?;
            Action::RemoveController(node)
        }
        Request::Backup => Answer(Reply::Reached(ledger.cluster.version)),
        Request::Stale(request) if request.is_read() => handle(reader, caller, *request, entropy)?,
        Request::Stale(_)
        | Request::Image(ImageRequest::Login { .. })
        | Request::MoreBackup(_)
        | Request::KeepBlobs
        | Request::Joined
        | Request::ThisNode
        | Request::HandOver { .. }
        | Request::Shutdown(_) => {
            return Err(ErrorCode::Invalid.with("only a read can be asked for as stale"));
        }
    })
}

fn check_token(ledger: &Ledger, peer: NodeId, blob: Blob, fence: Option<Fence>) -> Result<(), Error> {
    match fence.is_some_and(|fence| ledger.may_read(peer, blob, fence)) {
        true => Ok(()),
        false => Err(ErrorCode::Forbidden.with("its token is stale, or is not for that blob")),
    }
}

/// For the logs of an instance or a claim.
fn ask_host(reader: &Reader, host: NodeId, fence: Fence, offset: u64) -> Result<Action, Error> {
    if !reader.fleet.get(&host).is_some_and(|contact| contact.is_heard()) {
        return Err(
            ErrorCode::Unreachable.with(format!("{} is out of reach", reader.ledger.nodes.name_of(host)))
        );
    }
    Ok(Action::AskHost { host, fence, offset })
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
