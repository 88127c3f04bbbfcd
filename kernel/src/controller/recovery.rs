//! The first moments of a recovered cluster, whose hosts know things that its ledger does not.

use std::time::Duration;

use crate::api::Health;
use crate::base::NodeId;
use crate::cluster::{ClusterRow, Contact, Fleet, NodeKind, Nodes, outwait};
use crate::ledger::{Command, Ledger, RecoveryCommand};
use crate::model::{Assignment, Fence, Tier};
use crate::wire::Activity;
use crate::{ledger, limits};

/// How long nothing is placed, so that a replica which moved after the backup is found before it is
/// replaced. Hosts that answer later are adopted too, and the surplus is stopped.
const SURVEY: Duration = Duration::from_secs(4);

/// What a host has said that it still runs, as a command. Nothing, if it was not asked or says too much.
pub(super) fn adoption(
    ledger: &Ledger,
    node: NodeId,
    held: Vec<Fence>,
    assignments: &[Assignment],
) -> Option<Command> {
    let asked = ledger.nodes.get(&node).is_some_and(|row| row.unsurveyed);
    if !asked
        || assignments.len() > limits::INSTANCES_PER_HOST as usize
        || held.len() > limits::REPLICAS as usize
    {
        return None;
    }
    let unknown =
        assignments.iter().filter_map(|assignment| ledger::adoptee(ledger, node, assignment)).collect();
    Some(Command::Recovery(RecoveryCommand::Adopt { node, held, unknown }))
}

/// `age` is that of the leadership.
pub(super) fn awaits_surveys(cluster: &ClusterRow, age: Duration) -> bool {
    cluster.recovering.is_some() && age < SURVEY
}

/// Whether a lease that the lost leader gave may still be running.
pub(super) fn old_lease_may_run(cluster: &ClusterRow, age: Duration) -> bool {
    cluster.recovering.is_some_and(|lease| age < outwait(lease))
}

pub(super) fn plan(cluster: &ClusterRow, age: Duration) -> Option<Command> {
    let over = !awaits_surveys(cluster, age) && !old_lease_may_run(cluster, age);
    cluster.recovering.filter(|_| over).map(|_| Command::Recovery(RecoveryCommand::Finish))
}

/// Whether a node that would know of a later recovery has yet to answer this leader.
pub(super) fn has_unheard_host(nodes: &Nodes, fleet: &Fleet, me: NodeId) -> bool {
    nodes.iter().any(|(node, row)| {
        *node != me
            && row.tier >= Tier::Paired
            && !matches!(row.kind, NodeKind::Seed { .. })
            && fleet[node].health != Health::Healthy
    })
}

pub(super) fn is_running(host: &Contact, fence: Fence) -> bool {
    host.observed(fence)
        .is_some_and(|(observed, _)| !matches!(observed.activity, Activity::Accepted | Activity::Backoff))
}
