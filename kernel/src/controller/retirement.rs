//! Carries a retirement through: finds homes for the host's volumes, takes its receipt, and outwaits its fence.

use std::collections::BTreeSet;
use std::time::Duration;

use super::leader::Leader;
use super::requests::Handling;
use crate::api::{Health, VolumeState};
use crate::base::{Error, ErrorCode, Name, NodeId};
use crate::io::Io;
use crate::ledger::{Command, Ledger, RetireCommand, Stage, VolumeCommand};
use crate::limits;
use crate::placement::{Ask, Spread};

/// How often retirements are looked at.
const LOOK_EVERY: Duration = Duration::from_millis(100);

impl Leader {
    pub fn retire(
        &self,
        ledger: &Ledger,
        node: &str,
        lost: bool,
        if_generation: Option<u64>,
        deadline: Duration,
    ) -> Result<Handling, Error> {
        let node = self.find_even_retired(ledger, node)?;
        ledger.may_retire(node, lost, if_generation)?;
        if deadline > limits::DURATION {
            return Err(ErrorCode::Invalid.with("a deadline is at most 365d"));
        }
        // A new leader has every host as stale, until it has listened for a whole timeout.
        if lost && self.fleet.contacts[&node].health != Health::Offline {
            let message =
                format!("{} is not yet `offline`; wait, or retire it without --lost", ledger.name_of(node));
            return Err(ErrorCode::NodeStillReporting.with(message));
        }
        Ok(Handling::Propose(Command::Retire(RetireCommand::Begin { node, lost, if_generation, deadline })))
    }

    /// A retired node still answers to its old name, until another takes that.
    pub fn find_even_retired(&self, ledger: &Ledger, text: &str) -> Result<NodeId, Error> {
        let former = ledger
            .retirements
            .iter()
            .filter(|(_, record)| &*record.name == text && ledger.node_named(text).is_none());
        former
            .max_by_key(|(_, record)| record.time_ms)
            .map_or_else(|| self.find_node(ledger, text), |(node, _)| Ok(*node))
    }

    pub fn plan_retirements(&mut self, io: &Io, ledger: &Ledger) -> Vec<Command> {
        let mut commands = Vec::new();
        if ledger.retiring.is_empty() || io.now < self.retire_at || ledger.cluster.recovering.is_some() {
            return commands;
        }
        self.retire_at = io.now + LOOK_EVERY;
        for &node in &ledger.retiring {
            let parting = self.fleet.contacts[&node].seen.as_ref().and_then(|seen| seen.parting.as_ref());
            if ledger.is_revoked(node) {
                let over =
                    ledger.usage(node).instances == 0 && self.yet_to_shut_out(ledger, node).next().is_none();
                commands.extend(over.then_some(Command::Retire(RetireCommand::Finish(node))));
            } else if let Some(receipt) = parting.filter(|receipt| ledger.may_release(node, receipt)) {
                commands.push(Command::Retire(RetireCommand::Release { node, receipt: receipt.clone() }));
            } else {
                commands.extend(self.next_move_from(ledger, node).map(Command::Volume));
            }
        }
        commands
    }

    /// The hosts that may have been told to let the node in, and have yet to confirm what they were told since.
    fn yet_to_shut_out(&self, ledger: &Ledger, node: NodeId) -> impl Iterator<Item = NodeId> {
        let live = |host: &NodeId| self.fleet.contacts.get(host)?.live.as_ref();
        let concerned = ledger.may_have_had_access(node);
        let servers = self
            .directory
            .servers()
            .filter(move |host| concerned && !live(host).is_some_and(|live| live.routes.is_settled()));
        let lenders = ledger.retirements[&node].lenders.iter().copied();
        servers.chain(lenders.filter(move |host| {
            !ledger.is_revoked(*host) && !live(host).is_some_and(|live| live.delivery.is_settled())
        }))
    }

    /// One workload's volumes at a time, so that each choice sees the last.
    fn next_move_from(&mut self, ledger: &Ledger, node: NodeId) -> Option<VolumeCommand> {
        let movable = |name: &&Name| {
            ledger
                .volumes
                .get(*name)
                .is_some_and(|row| row.home == node && row.stage == Stage::Ready && !row.unchecked)
        };
        ledger.volumes_on(node).map(|(name, _)| name).filter(movable).find_map(|name| {
            let user = ledger
                .writer_of(name)
                .map(|(_, writer)| &writer.workload)
                .or_else(|| ledger.users_of(name).next());
            let all = user.map_or(BTreeSet::new(), |user| ledger.workloads[user].template().volumes.clone());
            let names: BTreeSet<_> = all.iter().filter(movable).chain([name]).cloned().collect();
            // Those that have left already decide it.
            let ahead = all
                .iter()
                .filter_map(|other| ledger.volumes.get(other))
                .map(|row| row.destination())
                .find(|host| *host != node);
            let takes = |host: &NodeId| {
                ahead.is_none_or(|ahead| ahead == *host)
                    && ledger.may_keep_volumes(*host, names.len()).is_ok()
            };
            let mut hosts: BTreeSet<_> = self.candidates.engine.open_hosts().filter(takes).collect();
            let to = match user {
                Some(user) => {
                    let (template, priority) =
                        (ledger.workloads[user].template(), ledger.workloads[user].spec.priority.level);
                    hosts.retain(|host| ledger.secret_kept_from(template, *host).is_none());
                    let ask = Ask { priority, entitled: Some(&hosts), ..Ask::new(user, template) };
                    self.candidates.engine.choose(&ask, &mut Spread::default()).ok()?.node
                }
                None => hosts.into_iter().max_by_key(|host| {
                    self.fleet.contacts[host].vitals.as_ref().map(|vitals| vitals.disk_free)
                })?,
            };
            Some(VolumeCommand::Move { names: names.into_iter().collect(), to })
        })
    }

    /// What a retirement waits for, beside instances.
    pub fn retirement_blockers(&self, ledger: &Ledger, node: NodeId) -> Vec<String> {
        if ledger.is_revoked(node) {
            let unconfirmed = |host| {
                format!(
                    "{} has not confirmed that it refuses this host; if it is gone, retire it too",
                    ledger.name_of(host)
                )
            };
            return self.yet_to_shut_out(ledger, node).take(20).map(unconfirmed).collect();
        }
        let volume = |name: &Name| {
            let info = self.volume_info(ledger, name, &ledger.volumes[name]);
            match ledger.volumes[name].stage {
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
        let away = (!self.fleet.contacts[&node].is_heard())
            .then(|| "it is out of reach; if it is gone for good, retire it with --lost".into());
        away.into_iter().chain(ledger.volumes_on(node).map(|(name, _)| name).take(20).map(volume)).collect()
    }
}
