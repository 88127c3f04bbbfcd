//! The first moments of a recovered cluster, whose hosts know things that its ledger does not.

use std::time::Duration;

use super::leader::Leader;
use super::proposals::Origin;
use super::quorum;
use crate::base::{ErrorCode, NodeId};
use crate::io::Io;
use crate::ledger::{Command, Ledger, RecoveryCommand};
use crate::limits;
use crate::model::{Assignment, Fence};
use crate::wire::Session;

/// How long nothing is placed, so that a replica which moved after the backup is found before it is
/// replaced. Hosts that answer later are adopted too, and the surplus is stopped.
const SURVEY: Duration = Duration::from_secs(4);

impl Leader {
    pub fn on_inventory(
        &mut self,
        io: &mut Io,
        ledger: &Ledger,
        node: NodeId,
        session: Session,
        held: Vec<Fence>,
        assignments: &[Assignment],
    ) {
        let live = self.fleet.contacts.get(&node).and_then(|contact| contact.live.as_ref());
        let asked = live.is_some_and(|live| live.session == session)
            && ledger.nodes.get(&node).is_some_and(|row| row.unsurveyed);
        let most = limits::INSTANCES_PER_HOST as usize;
        if !asked
            || assignments.len() > most
            || held.len() > limits::REPLICAS as usize
            || self.proposals.len() >= limits::CALLS
        {
            return io.refuse(node, "an inventory that was not asked for, or is too long");
        }
        let unknown = assignments.iter().filter_map(|assignment| ledger.adoptee(node, assignment)).collect();
        self.proposals.push(
            None,
            Command::Recovery(RecoveryCommand::Adopt { node, held, unknown }),
            Origin::Nobody,
        );
    }

    pub fn on_superseded(&mut self, io: &mut Io, ledger: &Ledger, node: NodeId, epoch: u32) {
        let message = format!(
            "{} follows another recovery of this cluster, in epoch {epoch}. If that one is gone for good, \
             stop this controller and run `moorline controllers recover --epoch {}`",
            ledger.name_of(node),
            epoch.saturating_add(1)
        );
        self.on_problem(io, ledger, node, ErrorCode::Conflict.with(message));
    }

    pub fn awaits_surveys(&self, io: &Io, ledger: &Ledger) -> bool {
        ledger.cluster.recovering.is_some() && io.now < self.began + SURVEY
    }

    /// Whether a lease that the lost leader gave may still be running.
    pub fn old_lease_may_run(&self, io: &Io, ledger: &Ledger) -> bool {
        ledger.cluster.recovering.is_some_and(|lease| io.now < self.began + quorum::outwait(lease))
    }

    pub fn plan_recovery(&self, io: &Io, ledger: &Ledger) -> Option<Command> {
        let over = !self.awaits_surveys(io, ledger) && !self.old_lease_may_run(io, ledger);
        ledger.cluster.recovering.filter(|_| over).map(|_| Command::Recovery(RecoveryCommand::Finish))
    }
}
