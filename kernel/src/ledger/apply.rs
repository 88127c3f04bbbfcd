//! Applies one entry of the log, and hands each command to whatever carries it out.

use super::command::{Body, Command, Entry};
use super::state::Ledger;
use super::tiers::set_tier;
use super::{controllers, execution, gates, recovery, removal, schedules, secrets, tiers, volumes};
use crate::api::{Event, Reply};
use crate::base::codec::DecodeError;
use crate::base::{Error, NodeId};
use crate::cluster::{AuditCommand, Change, Detail, Hashing, Leadership, NodeCommand, Step};
use crate::features::admission::AdmissionCommand;
use crate::features::state::Owners;
use crate::model::{CallKey, Hold, Presence, Revocation};

/// What applying an entry did.
#[derive(Debug, Default)]
pub(crate) struct EntryOutcome {
    /// One for each command, unless the entry was void.
    pub replies: Vec<Result<Reply, Error>>,
    pub changes: Vec<Change>,
    pub events: Vec<Event>,
}

pub(crate) fn apply(ledger: &mut Ledger, index: u64, bytes: &[u8]) -> Result<EntryOutcome, DecodeError> {
    let (entry, hashing) = Entry::read(bytes)?;
    let cluster = ledger.cluster.edit();
    cluster.version.index = index;
    let current = entry.leadership == cluster.leadership.number;
    let mut step = Step::new("leader", entry.time_ms, *cluster);
    step.of_release_1 = matches!(hashing, Hashing::Release1Words);
    let mut replies = Vec::new();
    match entry.body {
        Body::Begin { after, founding } if after == cluster.leadership.began && !current => {
            cluster.leadership = Leadership { number: entry.leadership, began: cluster.version, seq: 0 };
            if let Some(founding) = founding.filter(|_| !ledger.is_founded()) {
                controllers::found(ledger, &mut step, founding);
                ledger.audit.append(&mut step, hashing);
            }
        }
        Body::Commands { seq, commands } if current && seq == cluster.leadership.seq + 1 => {
            cluster.leadership.seq = seq;
            for (asker, command) in commands {
                let call = asker.as_ref().and_then(|asker| asker.call);
                let operator = asker.as_ref().and_then(|asker| asker.operator);
                match asker {
                    Some(asker) => step.actor = asker.actor,
                    None => "leader".clone_into(&mut step.actor),
                }
                step.cluster = *ledger.cluster;
                replies.push(run_once(ledger, &mut step, (call, operator), command));
                ledger.audit.append(&mut step, hashing);
            }
        }
        Body::Begin { .. } | Body::Commands { .. } => {}
    }
    Ok(EntryOutcome { replies, changes: step.changes, events: step.events })
}

fn run_once(
    ledger: &mut Ledger,
    step: &mut Step,
    (call, operator): (Option<CallKey>, Option<NodeId>),
    command: Command,
) -> Result<Reply, Error> {
    let Some(call) = call else { return run(ledger, step, command) };
    ledger.receipts.settled(call).unwrap_or_else(|| {
        let has_access = operator.map_or(Ok(()), |key| ledger.operators.grant(key, step.time_ms).map(drop));
        let result = has_access.and_then(|()| run(ledger, step, command));
        ledger.receipts.keep(call, step.cluster.version, result.clone());
        result
    })
}

fn run(ledger: &mut Ledger, step: &mut Step, command: Command) -> Result<Reply, Error> {
    let done = |()| Reply::Done;
    let (subject, result) = match command {
        Command::Trust(command) => ("peers", tiers::run_trust(ledger, step, command)),
        Command::Node(command) => ("node", run_node(ledger, step, command).map(done)),
        Command::Workload(command) => ("workload", execution::run_workload(ledger, step, command)),
        Command::Instance(command) => ("instance", execution::run_instance(ledger, step, command)),
        Command::Member(command) => ("controllers", controllers::run(ledger, step, command).map(done)),
        Command::Recovery(command) => ("recovery", recovery::run(ledger, step, command).map(done)),
        Command::Admission(AdmissionCommand::Redeem { node, entitlement }) => {
            ("admission", tiers::redeem(ledger, step, node, entitlement).map(done))
        }
        Command::Admission(command) => ("admission", ledger.admissions.run(step, &ledger.vault, command)),
        Command::Ingress(command) => (
            "ingress",
            ledger.ingress.designate(step, &ledger.workloads, &ledger.vault, command).map(Reply::Ingress),
        ),
        Command::Secret(command) => ("secret", secrets::run(ledger, step, command)),
        Command::Volume(command) => ("volume", volumes::run_volume(ledger, step, command).map(done)),
        Command::Snapshot(command) => ("snapshot", volumes::run_snapshot(ledger, step, command)),
        Command::Schedule(command) => ("schedule", schedules::run(ledger, step, command)),
        Command::Operator(command) => ("operator", ledger.operators.run(step, command)),
        Command::Gate(name, command) => ("workload", gates::run(ledger, step, &name, command).map(done)),
        Command::Admit(node) => ("admission", tiers::admit_member(ledger, step, node).map(done)),
        Command::Retire(command) => ("retire", removal::run_retire(ledger, step, command).map(done)),
        Command::Cutover(name, command) => {
            ("cutover", volumes::run_cutover(ledger, step, &name, command).map(done))
        }
        Command::RevokeCode(what) => ("package", execution::revoke_code(ledger, step, &[what]).map(done)),
        Command::RevokeFiles { package, files } => {
            let both = [Revocation::Package(package), Revocation::Files(files)];
            ("package", execution::revoke_code(ledger, step, &both).map(done))
        }
        // A busy queue's refusals would push all else out of the audit chain.
        Command::Job(command) => return execution::run_job(ledger, step, command),
        Command::State(command) => {
            let owners =
                Owners { nodes: &ledger.nodes, workloads: &ledger.workloads, instances: &ledger.instances };
            return ledger.state.run(step, owners, &ledger.vault, command);
        }
        Command::Blob(command) => {
            return ledger.blobs.run(
                step,
                &ledger.controllers,
                (&ledger.workloads, &ledger.jobs, &ledger.schedules),
                command,
            );
        }
        Command::Audit(command) => {
            let reply =
                if let AuditCommand::Exec { host, .. } = command { Reply::Host(host) } else { Reply::Done };
            ledger.audit.run(step, command);
            return Ok(reply);
        }
        Command::Tick { passed, finished_jobs } => {
            let uptime = step.cluster.uptime() + passed;
            ledger.cluster.edit().uptime = Some(uptime);
            ledger.jobs.on_tick(uptime, finished_jobs);
            ledger.volumes.on_tick(step, uptime);
            return Ok(Reply::Done);
        }
        Command::RaiseLevel(level) => {
            tracing::info!(%level, "the cluster's level has risen");
            ledger.cluster.edit().level = level.max(step.cluster.level);
            return Ok(Reply::Done);
        }
    };
    result.inspect_err(|error| step.refuse(subject, error))
}

fn run_node(ledger: &mut Ledger, step: &mut Step, command: NodeCommand) -> Result<(), Error> {
    match command {
        NodeCommand::RegisterSeed { node, owner, name, tier } => {
            ledger.nodes.register_seed(step, node, owner, name, tier)?;
            set_tier(ledger, step, node, tier);
        }
        NodeCommand::Revoke(node) => removal::revoke(ledger, step, node)?,
        NodeCommand::Arrive { node, site, vouched } => removal::arrive(ledger, step, node, site, vouched)?,
        NodeCommand::Describe { node, facts } => ledger.nodes.describe(step, node, *facts)?,
        NodeCommand::SetPresence { node, presence } => {
            ledger.nodes.set_presence(step, node, presence)?;
            if presence == Presence::Leaving {
                let hosted = ledger
                    .instances
                    .on(node)
                    .filter(|(_, row)| !row.is_ended())
                    .map(|(_, row)| row.workload.clone());
                ledger.nodes.edit(step, node).handed_over = Some(hosted.collect());
            }
        }
        NodeCommand::SetHandedOver { node, workloads } => {
            ledger.nodes.known(node)?;
            ledger.nodes.edit(step, node).handed_over = Some(workloads).filter(|left| !left.is_empty());
        }
        NodeCommand::SetHold { node, hold } => {
            ledger.nodes.set_hold(step, node, hold)?;
            if hold == Some(Hold::Disabled) {
                ledger.jobs.recall_all(step, node, "its host was disabled");
            }
        }
        NodeCommand::Evacuate { node, deadline } => {
            ledger.nodes.set_hold(step, node, Some(Hold::Draining { deadline }))?;
            ledger.nodes.edit(step, node).evacuating = Some(true);
        }
        NodeCommand::Label { node, set, remove } => ledger.nodes.label(step, node, set, &remove)?,
        NodeCommand::SetTiming(timing) if timing == ledger.cluster.timing => {}
        NodeCommand::SetTiming(timing) => {
            ledger.cluster.edit().timing = timing;
            step.changes.push(Change::Timing);
            step.record("timing", "cluster", Detail::Timing(timing));
        }
    }
    Ok(())
}
