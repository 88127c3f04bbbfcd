//! Carries a retirement through: finds homes for the host's volumes, takes its receipt, and outwaits its fence.

use std::collections::BTreeSet;
use std::time::Duration;

use super::state::{RetireCommand, Retirements};
use crate::api::{Health, VolumeState};
use crate::base::{Error, ErrorCode, Instant, Name, NodeId};
use crate::cluster::{ClusterRow, Fleet, Reservations};
use crate::features::volumes::{Stage, VolumeCommand, VolumeView};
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

/// Picks the host that a retiring host's volumes go to: for their workload, if they have one, and among the hosts that
/// would take them.
pub(crate) type ChooseHome<'a> = &'a mut dyn FnMut(Option<&Name>, &dyn Fn(&NodeId) -> bool) -> Option<NodeId>;

/// What a retirement needs done next.
pub(crate) enum RetirementStep {
    Retire(RetireCommand),
    Move(VolumeCommand),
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

    pub fn plan(self, choose: ChooseHome) -> Vec<RetirementStep> {
        let mut steps = Vec::new();
        for &node in self.retirements.retiring() {
            let parting = self.fleet[&node].seen.as_ref().and_then(|seen| seen.parting.as_ref());
            if self.view.nodes.is_revoked(node) {
                if self.reservations.of(node).instances == 0 && self.yet_to_shut_out(node).is_empty() {
                    steps.push(RetirementStep::Retire(RetireCommand::Finish(node)));
                }
            } else if let Some(receipt) = parting
                .filter(|receipt| self.retirements.may_release(self.view, self.reservations, node, receipt))
            {
                steps.push(RetirementStep::Retire(RetireCommand::Release { node, receipt: receipt.clone() }));
            } else {
                steps.extend(self.next_move_from(node, choose).map(RetirementStep::Move));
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

    /// One workload's volumes at a time, so that each choice sees the last.
    fn next_move_from(self, node: NodeId, choose: ChooseHome) -> Option<VolumeCommand> {
        let movable = |name: &&Name| {
            self.view
                .volumes
                .get(*name)
                .is_some_and(|row| row.home == node && row.stage == Stage::Ready && !row.unchecked)
        };
        self.view.volumes.on(node).map(|(name, _)| name).filter(movable).find_map(|name| {
            let user = self
                .view
                .writer_of(name)
                .map(|(_, writer)| &writer.workload)
                .or_else(|| self.view.workloads.users_of(name).next());
            let all =
                user.map_or(BTreeSet::new(), |user| self.view.workloads[user].template().volumes.clone());
            let names: BTreeSet<_> = all.iter().filter(movable).chain([name]).cloned().collect();
            // Those that have left already decide it.
            let ahead = all
                .iter()
                .filter_map(|other| self.view.volumes.get(other))
                .map(|row| row.destination())
                .find(|host| *host != node);
            let takes = |host: &NodeId| {
                ahead.is_none_or(|ahead| ahead == *host)
                    && self.view.may_keep_volumes(*host, names.len()).is_ok()
            };
            let to = choose(user, &takes)?;
            Some(VolumeCommand::Move { names: names.into_iter().collect(), to })
        })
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
        let volume = |name: &Name| {
            let info = self.view.info(self.fleet, name, &self.view.volumes[name]);
            match self.view.volumes[name].stage {
                Stage::Ready if info.node == node && info.state == VolumeState::Ready => format!(
                    "the volume `{name}` has no host that suits it and its workload; move or delete it"
                ),
                Stage::Ready if info.node != node => {
                    format!("its old copy of the volume `{name}` is yet to be deleted")
                }
                _ => format!(
                    "the volume `{name}` is {}{}",
                    info.state,
                    info.problem.or(info.reason).map(|why| format!(": {why}")).unwrap_or_default()
                ),
            }
        };
        let away = (!self.fleet[&node].is_heard())
            .then(|| "it is out of reach; if it is gone for good, retire it with --lost".into());
        away.into_iter()
            .chain(self.view.volumes.on(node).map(|(name, _)| name).take(20).map(volume))
            .collect()
    }
}
