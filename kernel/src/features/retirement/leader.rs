//! Carries a retirement through: takes the host's receipt once its volumes have left, and outwaits its fence.

use std::time::Duration;

use super::state::{RetireCommand, Retirements};
use crate::api::Health;
use crate::base::{Error, ErrorCode, Instant, NodeId};
use crate::cluster::{ClusterRow, Fleet, Reservations};
use crate::features::volumes::{Leaving, VolumeView, leaving};
use crate::limits;

/// How often retirements are looked at.
const LOOK_EVERY: Duration = Duration::from_millis(100);

/// What carrying a retirement through reads.
#[derive(Clone, Copy)]
pub(crate) struct RetirementView<'a> {
    pub view: VolumeView<'a>,
    pub retirements: &'a Retirements,
    pub reservations: &'a Reservations,
    pub fleet: &'a Fleet,
    /// The hosts that serve a port, if any of them may ever have been told to let this node in.
    pub servers_of: &'a dyn Fn(NodeId) -> Vec<NodeId>,
}

/// When retirements are next looked at.
#[derive(Default)]
pub(crate) struct RetirementClock(Instant);

impl RetirementClock {
    pub fn is_due(&mut self, now: Instant, cluster: &ClusterRow, retirements: &Retirements) -> bool {
        let due = !retirements.retiring().is_empty() && now >= self.0 && cluster.recovering.is_none();
        if due {
            self.0 = now + LOOK_EVERY;
        }
        due
    }
}

impl RetirementView<'_> {
    pub fn retire(
        self,
        node: &str,
        lost: bool,
        if_generation: Option<u64>,
        deadline: Duration,
    ) -> Result<RetireCommand, Error> {
        let node = self.find(node)?;
        self.retirements.may_retire(self.view.nodes, node, lost, if_generation)?;
        if deadline > limits::DURATION {
            return Err(ErrorCode::Invalid.with("a deadline is at most 365d"));
        }
        // A new leader has every host as stale, until it has listened for a whole timeout.
        if lost && self.fleet[&node].health != Health::Offline {
            let message = format!(
                "{} is not yet `offline`; wait, or retire it without --lost",
                self.view.nodes.name_of(node)
            );
            return Err(ErrorCode::NodeStillReporting.with(message));
        }
        Ok(RetireCommand::Begin { node, lost, if_generation, deadline })
    }

    /// A retired node still answers to its old name, until another takes that.
    pub fn find(self, text: &str) -> Result<NodeId, Error> {
        let former = self
            .retirements
            .iter()
            .filter(|(_, record)| &*record.name == text && self.view.nodes.named(text).is_none());
        former
            .max_by_key(|(_, record)| record.time_ms)
            .map_or_else(|| self.fleet.find(self.view.nodes, text), |(node, _)| Ok(*node))
    }

    pub fn plan(self) -> Vec<RetireCommand> {
        let mut steps = Vec::new();
        for &node in self.retirements.retiring() {
            let parting = self.fleet[&node].seen.as_ref().and_then(|seen| seen.parting.as_ref());
            if self.view.nodes.is_revoked(node) {
                if self.reservations.of(node).instances == 0 && self.yet_to_shut_out(node).is_empty() {
                    steps.push(RetireCommand::Finish(node));
                }
            } else if let Some(receipt) = parting
                .filter(|receipt| self.retirements.may_release(self.view, self.reservations, node, receipt))
            {
                steps.push(RetireCommand::Release { node, receipt: receipt.clone() });
            }
        }
        steps
    }

    /// The hosts that may have been told to let the node in, and have yet to confirm what they were told since.
    fn yet_to_shut_out(self, node: NodeId) -> Vec<NodeId> {
        let live = |host: &NodeId| self.fleet.get(host)?.live.as_ref();
        let mut hosts = (self.servers_of)(node);
        hosts.retain(|host| !live(host).is_some_and(|live| live.routes.is_settled()));
        let unconfirmed = |host: &&NodeId| {
            !self.view.nodes.is_revoked(**host) && !live(host).is_some_and(|live| live.delivery.is_settled())
        };
        hosts.extend(self.retirements[&node].lenders.iter().filter(unconfirmed));
        hosts
    }

    /// What a retirement waits for, beside instances.
    pub fn blockers(self, node: NodeId) -> Vec<String> {
        if self.view.nodes.is_revoked(node) {
            let unconfirmed = |host| {
                format!(
                    "{} has not confirmed that it refuses this host; if it is gone, retire it too",
                    self.view.nodes.name_of(host)
                )
            };
            return self.yet_to_shut_out(node).into_iter().take(20).map(unconfirmed).collect();
        }
        let away = (!self.fleet[&node].is_heard())
            .then(|| "it is out of reach; if it is gone for good, retire it with --lost".into());
        away.into_iter()
            .chain(leaving(self.view, self.fleet, node).take(20).map(Leaving::into_text))
            .collect()
    }
}
