//! Looks at one replica: which of its instances are over, which should go, and whether it needs another.

use std::collections::BTreeMap;
use std::time::Duration;

use super::company;
use super::leases::{Leases, Watch};
use super::progress::{Need, Summary};
use crate::api::Health;
use crate::base::{Instant, Name, NodeId, units};
use crate::cluster::{Fleet, REDIAL};
use crate::features::workloads::{Goal, InstanceCommand, InstanceRow, Phase, WorkloadRow};
use crate::ledger::Ledger;
use crate::model::{Cause, Fence, MoveAfter, Outcome, Presence, Replicas};
use crate::scheduler::placement::Spread;
use crate::wire::Activity;

/// Failures in a row after which a replica is tried on another host.
const MOVE_AFTER_FAILURES: u32 = 3;
/// Failures in a row of a new revision's instance after which its rollout is abandoned.
const ABANDON_AFTER_FAILURES: u32 = 2;
/// How long past its grace an ordinary instance that will not stop holds up its successor.
const STOP_PATIENCE: Duration = Duration::from_secs(5);

#[derive(Default)]
pub(crate) struct Survey {
    pub summary: Summary,
    /// The host of an `every-host` replica.
    pub only: Option<NodeId>,
    /// The active instances, oldest first.
    pub members: Vec<Surveyed>,
    /// Where `rebalance` wants its next instance.
    pub target: Option<NodeId>,
    /// It has served, and its newest instance, of the current revision, was refused.
    pub refused: bool,
    /// Its last instance that ran was stopped by an update, a drain or a move.
    pub displaced: bool,
    /// What can be done at once, with no host to choose and no limit to keep.
    pub commands: Vec<InstanceCommand>,
    /// Why the rollout has failed.
    pub abandon: Option<String>,
    pub wake_at: Option<Instant>,
    /// Instances that are stopping on hosts in reach.
    pub lingering: usize,
    pub blocked: bool,
}

#[derive(Clone, Copy)]
pub(crate) struct Surveyed {
    pub fence: Fence,
    pub node: NodeId,
    pub exclusive: bool,
    /// Why it has to go, if it has to.
    pub cause: Option<Cause>,
    /// Its host is in reach, so what follows is known.
    pub heard: bool,
    pub ready: bool,
    /// It is of the current revision.
    updated: bool,
    /// Ready, and for long enough if it is part of a rollout.
    steady: bool,
    offline: bool,
}

pub(crate) struct Surveyor<'a> {
    pub now: Instant,
    pub ledger: &'a Ledger,
    pub fleet: &'a mut Fleet,
    pub leases: &'a mut Leases,
    pub ordinals: &'a BTreeMap<u32, NodeId>,
    pub name: &'a Name,
    pub row: &'a WorkloadRow,
    /// Where the workloads in `together_with` are, or are about to be.
    pub company: &'a [&'a Spread],
}

impl Survey {
    /// An instance from before the workload became `every-host`, on another host than this replica's.
    pub fn stray(&self) -> Option<&Surveyed> {
        self.members.iter().find(|member| self.only.is_some_and(|only| only != member.node))
    }

    /// Whether `at` has come. If not, the replica is surveyed again then.
    fn reached(&mut self, now: Instant, at: Instant) -> bool {
        if now < at {
            self.wake_at = Some(self.wake_at.map_or(at, |sooner| sooner.min(at)));
        }
        now >= at
    }

    fn stop_where(&mut self, otherwise: Cause, doomed: impl Fn(&Surveyed) -> bool) {
        let stop = |member: &Surveyed| InstanceCommand::Stop {
            fence: member.fence,
            cause: member.cause.unwrap_or(otherwise),
        };
        self.commands.extend(self.members.iter().filter(|member| doomed(member)).map(stop));
    }
}

impl Surveyor<'_> {
    pub fn survey(&mut self, replica: u32) -> Survey {
        let ledger = self.ledger;
        let row = self.row;
        let mut survey = Survey::default();
        if row.replicas == Replicas::EveryHost {
            survey.only = self.ordinals.get(&replica).copied();
        }
        let mut last = None;
        for (fence, instance) in ledger.instances.replica(self.name, replica) {
            if !instance.is_ended() {
                survey.summary.home = Some(instance.node);
                self.look_at(&mut survey, fence, instance);
            }
            if !instance.was_refused() {
                survey.displaced = matches!(
                    instance.phase,
                    Phase::Ended {
                        cause: Some(
                            Cause::Restarted
                                | Cause::Outdated
                                | Cause::Drained
                                | Cause::Rebalanced
                                | Cause::Separated
                                | Cause::Handoff
                        ),
                        ..
                    }
                );
            }
            survey.target = instance.move_to;
            last = Some((fence, instance));
        }
        if let Some(newest) = survey.members.last() {
            survey.summary.home = Some(newest.node);
        }

        if !self.is_wanted(&survey, replica) {
            for member in &mut survey.members {
                member.cause = member.cause.filter(|cause| *cause == Cause::Drained);
            }
            let spared = survey.only.filter(|_| row.spares_unsuited());
            survey
                .stop_where(Cause::Unwanted, |member| member.cause.is_some() || spared != Some(member.node));
            let unsettled = survey.lingering > 0 || !survey.commands.is_empty();
            survey.summary = Summary { unsettled, ..Summary::default() };
            return survey;
        }
        survey.summary.wanted = true;

        let ending = last.and_then(|(fence, instance)| match &instance.phase {
            Phase::Ended { outcome, cause } => {
                // A replica that is held rests on whatever it has finished.
                let is_current = instance.revision == row.revision || row.holds(replica);
                Some((outcome, *cause, is_current && fence > row.started_after))
            }
            _ => None,
        });
        // A host that refuses a replica which never ran there says nothing against the revision.
        let served = survey.displaced || !survey.members.is_empty();
        survey.refused =
            served && !row.holds(replica) && matches!(ending, Some((Outcome::Refused(_), _, true)));
        match ending {
            Some((Outcome::Finished(exit), None, true)) => {
                survey.summary.ready = exit.is_success();
                survey.summary.failed = !exit.is_success();
                if survey.summary.failed && !row.holds(replica) {
                    survey.abandon = Some(format!("replica {replica} {exit}"));
                }
                // A failure must not take down the revision that is about to be rolled back to.
                if exit.is_success() || !(row.is_rolling() && row.spec.update.auto_rollback) {
                    survey.stop_where(Cause::Surplus, |_| exit.is_success() || !row.is_rolling());
                }
            }
            _ => self.judge(&mut survey),
        }
        if row.revision_for(replica).is_none()
            && matches!(survey.summary.need, Need::Instance | Need::Replacement)
        {
            survey.summary.need = Need::Gate;
        }
        let ready = || survey.members.iter().filter(|member| member.ready);
        survey.summary.serving = survey.summary.ready || ready().next().is_some();
        survey.summary.updated =
            (survey.summary.ready && !row.holds(replica)) || ready().any(|member| member.updated);
        survey
    }

    fn is_wanted(&self, survey: &Survey, replica: u32) -> bool {
        let on = |node: NodeId| {
            let host = &self.ledger.nodes[&node];
            let template = self.row.template_for(replica);
            let Some(profile) = host.profile().filter(|profile| template.unsuited(node, *profile).is_none())
            else {
                return false;
            };
            // Demotion, `disable` and reserving a host evict nothing, so what is there stays wanted.
            let open = host.admits(template.min_tier())
                && !template.placement.is_shut_out_of(profile)
                && self.ledger.secrets.kept_from(template, node).is_none();
            (open || survey.members.iter().any(|m| m.node == node)) && self.fleet[&node].drain.is_none()
        };
        self.row.goal == Goal::Running
            && match self.row.replicas {
                Replicas::Count(count) => replica < count,
                Replicas::EveryHost => survey.only.is_some_and(on),
            }
    }

    /// Picks the instances that stay, and says what is missing.
    fn judge(&self, survey: &mut Survey) {
        let members = survey.members.clone();
        let sound = || members.iter().rev().filter(|member| member.cause.is_none());
        let winner = sound().find(|member| member.steady);
        let heir = winner.or_else(|| sound().next()).map(|member| member.fence);
        // Nothing is stopped for an heir's sake until the heir serves, so the count never passes through zero.
        let server =
            winner.or_else(|| members.iter().find(|m| m.ready && Some(m.fence) != heir)).map(|m| m.fence);
        // With neither, one that may yet come to serve is enough.
        let hope = heir.or_else(|| members.iter().rfind(|member| member.heard).map(|member| member.fence));
        survey.stop_where(Cause::Surplus, |member| match server {
            Some(server) => member.fence != server && Some(member.fence) != heir,
            None => member.heard && Some(member.fence) != hope,
        });

        let undecided = members.iter().any(|member| !member.heard && member.cause != Some(Cause::Lost));
        let need = match server {
            _ if heir.is_some() || !survey.commands.is_empty() => Need::Nothing,
            _ if survey.blocked => Need::Predecessor,
            Some(_) if survey.stray().is_some() => Need::Instance,
            Some(_) => Need::Replacement,
            None if undecided => Need::Nothing,
            None => Need::Instance,
        };
        let parked = match survey.only {
            Some(node) => {
                let admits = self.ledger.nodes[&node].admits(self.row.template().min_tier());
                !admits || self.fleet[&node].health == Health::Offline
            }
            None => !members.is_empty() && members.iter().all(|member| member.offline),
        };
        // A stray would wait for ever for an heir on a host that is away.
        if let Some(only) = survey.only.filter(|_| parked) {
            survey.stop_where(Cause::Surplus, |member| member.node != only);
        }
        // An instance whose end is only now being recorded still counts, or its gap would go unseen.
        let occupied = survey.summary.home.is_some();
        survey.summary = Summary {
            ready: winner.is_some(),
            unsettled: !parked && (winner.is_none() || members.len() > 1 || survey.lingering > 0),
            unavailable: !parked
                && !members.iter().any(|member| member.steady)
                && (occupied || survey.displaced),
            surging: members.iter().filter(|member| !member.offline).count() + survey.lingering > 1,
            need,
            ..survey.summary
        };
    }

    fn look_at(&mut self, survey: &mut Survey, fence: Fence, instance: &InstanceRow) {
        let contact = &self.fleet[&instance.node];
        let watch = self.leases.watch(fence);
        let activity = contact.observed(fence).map(|(observed, _)| &observed.activity);
        let needed = if let Phase::Stopping { since, .. } = instance.phase { since } else { watch.placed_by };
        let outcome = match activity {
            // Its host's word may be that of a copy, which never ran it.
            _ if matches!(instance.phase, Phase::Stopping { cause: Cause::Displaced, .. }) => None,
            Some(Activity::Over(outcome)) => Some(outcome.clone()),
            // The host has the version that speaks of it, durably, and does not mention it.
            None if contact.seen.as_ref().is_some_and(|seen| seen.stored >= needed) => {
                Some(if instance.phase == Phase::Active { Outcome::Withdrawn } else { Outcome::Stopped })
            }
            _ => None,
        };
        if let Some(outcome) = outcome {
            return self.end(survey, fence, outcome);
        }
        if instance.phase == Phase::Active {
            return self.look_at_active(survey, fence, instance, watch);
        }

        let heard = contact.is_heard();
        // A host that cannot write cannot confirm a stop either, and is not waited for once it says that nothing runs.
        let unrecorded =
            !contact.is_working() && heard && activity.is_none_or(|activity| *activity == Activity::Accepted);
        survey.lingering += usize::from(contact.health != Health::Offline && !unrecorded);
        if let Some(lease) = instance.lease {
            survey.blocked = true;
            // A host in reach that says it still runs is believed over the clock.
            let running = heard && activity.is_some_and(|activity| *activity != Activity::Accepted);
            if !running && survey.reached(self.now, watch.lease_over_at(lease)) {
                self.end(survey, fence, Outcome::LeaseExpired);
            }
        } else if heard && !unrecorded {
            let patience = self.ledger.workloads.template_of(instance).stop_grace + STOP_PATIENCE;
            survey.blocked |= !survey.reached(self.now, watch.since + patience);
        }
    }

    /// The entry may commit at any time from now on, so the instance must get no further lease. Even a
    /// host that has reported its end can ask for one, after losing its disk.
    fn end(&mut self, survey: &mut Survey, fence: Fence, outcome: Outcome) {
        self.leases.revoke(fence);
        survey.commands.push(InstanceCommand::End { fence, outcome });
    }

    fn look_at_active(&mut self, survey: &mut Survey, fence: Fence, instance: &InstanceRow, watch: Watch) {
        let now = self.now;
        let row = self.row;
        let node = instance.node;
        let fixed = survey.only == Some(node);
        let lost = !fixed && self.is_lost(survey, instance, &watch);
        if lost && instance.lease.is_some() {
            return self.end(survey, fence, Outcome::LeaseExpired);
        }
        let contact = &self.fleet[&node];
        if contact.drain.is_some_and(|(deadline, since)| survey.reached(now, since + deadline)) {
            return survey.commands.push(InstanceCommand::Stop { fence, cause: Cause::Drained });
        }

        let heard = contact.is_heard();
        let seen = contact.observed(fence).filter(|_| heard);
        let ready_since = seen.filter(|(o, _)| o.activity == Activity::Ready).map(|(_, since)| *since);
        let failures = seen
            .filter(|(o, _)| o.last_exit.as_ref().is_some_and(|e| !e.is_success()))
            .map_or(0, |(o, _)| o.failures);
        let failing = match seen.map(|(observed, _)| &observed.activity) {
            Some(Activity::Backoff) => failures >= MOVE_AFTER_FAILURES,
            None | Some(Activity::Accepted | Activity::Starting | Activity::Stopping) => {
                heard && contact.seen.as_ref().is_some_and(|s| s.store_failing)
            }
            _ => false,
        };
        let is_held = row.holds(instance.replica);
        let current = (instance.revision == row.revision || is_held) && (fixed || survey.only.is_none());
        let cause = [
            (lost, Cause::Lost),
            (
                contact.drain.is_some()
                    || (self.ledger.nodes[&node].presence == Presence::Leaving && row.can_move()),
                Cause::Drained,
            ),
            (!current, Cause::Outdated),
            (instance.restart.is_some(), Cause::Restarted),
            (failing && !fixed, Cause::Failing),
            (company::has_left(self.ledger, self.name, self.company, node), Cause::Separated),
            (instance.move_to.is_some() && !fixed, Cause::Rebalanced),
        ];
        let on_trial = current && row.is_rolling() && !is_held;
        let steady = ready_since
            .is_some_and(|since| !on_trial || survey.reached(now, since + row.spec.update.min_ready));
        if on_trial && heard && !steady {
            let replica = instance.replica;
            let deadline = row.spec.update.deadline;
            if let Some(exit) =
                seen.and_then(|(o, _)| o.last_exit.as_ref()).filter(|_| failures >= ABANDON_AFTER_FAILURES)
            {
                survey.abandon = Some(format!("replica {replica} failed {failures} times: {exit}"));
            } else if ready_since.is_none()
                && survey.reached(now, watch.since.max(self.fleet.listening_since()) + deadline)
            {
                survey.abandon =
                    Some(format!("replica {replica} was not ready within {}", units::duration(deadline)));
            }
        }
        survey.members.push(Surveyed {
            fence,
            node,
            exclusive: instance.lease.is_some(),
            cause: cause.into_iter().find_map(|(applies, cause)| applies.then_some(cause)),
            heard,
            ready: ready_since.is_some(),
            updated: instance.revision == row.revision,
            steady,
            offline: lost || contact.health == Health::Offline,
        });
    }

    /// Whether the instance's host has been silent for long enough to replace it.
    fn is_lost(&mut self, survey: &mut Survey, instance: &InstanceRow, watch: &Watch) -> bool {
        let contact = &self.fleet[&instance.node];
        let move_after = self.row.spec.move_after.unwrap_or(self.ledger.cluster.timing.move_after);
        let (false, MoveAfter::Silence(silence)) = (contact.health == Health::Healthy, move_after) else {
            return false;
        };
        let dials_in = self.ledger.nodes[&instance.node].addr.is_none();
        let listening_since = self.fleet.listening_since() + if dials_in { REDIAL } else { Duration::ZERO };
        let quiet_since = contact.heard.unwrap_or_default().max(listening_since).max(watch.since);
        let at = match (instance.lease, self.ledger.nodes[&instance.node].presence) {
            (Some(lease), _) => watch.lease_over_at(lease).max(quiet_since + silence),
            (None, _) if let Some(until) = contact.awaits_upgrade_until() => quiet_since.max(until) + silence,
            (None, Presence::Online | Presence::Leaving) => quiet_since + silence,
            (None, Presence::Restarting { grace }) => quiet_since + silence.max(grace),
            (None, Presence::Offline) => return true,
        };
        survey.reached(self.now, at)
            && self
                .fleet
                .give_up_on(self.now, instance.node)
                .map_or_else(|again| survey.reached(self.now, again), |()| true)
    }
}
