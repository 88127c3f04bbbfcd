//! What the leader shows of workloads and their instances, and why they are as they are.

use std::cell::Cell;
use std::collections::BTreeMap;

use super::candidates::{Candidates, Wish};
use super::objections::Objections;
use super::progress::{Need, Progress};
use super::reconciler::Reconciler;
use crate::api::{Health, InstanceInfo, InstanceState, WorkloadInfo, WorkloadState};
use crate::base::{Error, Instant, Name, NodeId};
use crate::cluster::Fleet;
use crate::features::workloads::{BeforeJob, Goal, InstanceRow, Phase, WorkloadRow};
use crate::ledger::Ledger;
use crate::limits;
use crate::model::{Cause, Fence, JobId, KindId, Outcome, Replicas};
use crate::scheduler::placement::Ask;
use crate::wire::Activity;

/// Replicas whose reasons a summary lists.
const REASONS: usize = 5;

/// What one view reads beside the ledger.
pub(crate) struct Schedule<'a> {
    pub(super) fleet: &'a Fleet,
    pub(super) candidates: &'a Candidates,
    pub(super) reconciler: &'a Reconciler,
    /// Otherwise it is for a stale read, and has heard from no host.
    pub(super) leads: bool,
    /// The hosts that it has looked at, to say why work waits.
    pub(super) looks: Cell<usize>,
}

impl Schedule<'_> {
    /// An unloaded workload can be asked for by name until its last instance has ended.
    fn selected(ledger: &Ledger, only: Option<Name>) -> Result<Vec<(&Name, &WorkloadRow)>, Error> {
        match only {
            None => Ok(ledger.workloads.iter().map(|(name, row)| (name, &**row)).collect()),
            Some(name) => match ledger.workloads.get_key_value(&name) {
                Some((name, row)) => Ok(vec![(name, row)]),
                None => ledger.workloads.loaded(&name).map(|_| Vec::new()),
            },
        }
    }

    pub fn workloads(&self, ledger: &Ledger, only: Option<Name>) -> Result<Vec<WorkloadInfo>, Error> {
        let named = only.is_some();
        let shown =
            Self::selected(ledger, only)?.into_iter().filter(|(_, row)| named || row.goal != Goal::Unloaded);
        Ok(shown.map(|(name, row)| self.workload_info(ledger, name, row)).collect())
    }

    fn state(&self, name: &Name, row: &WorkloadRow) -> WorkloadState {
        let totals = self.reconciler.workloads[name].totals;
        let is_current = self.reconciler.is_current(name);
        let calm = is_current && totals.unsettled == 0;
        let settled = (totals.wanted == 0 && !row.spares_unsuited())
            || (totals.ready > 0 && row.settled == Some(row.revision));
        match (row.goal, &row.gate) {
            (Goal::Running, _) if matches!(row.before_job(), Some(BeforeJob::Failed(_))) => {
                WorkloadState::Failed
            }
            (Goal::Running, Some(gate)) if gate.holds_all() => WorkloadState::Converging,
            (Goal::Running, _) if totals.failed > 0 && is_current => WorkloadState::Failed,
            (Goal::Running, Some(_)) if calm => WorkloadState::Held,
            (Goal::Running, _) if !calm || !settled => WorkloadState::Converging,
            (Goal::Running, _) if row.rolled_back.is_some() => WorkloadState::RolledBack,
            (Goal::Running, _) => WorkloadState::Ready,
            (Goal::Stopped | Goal::Unloaded, _) if calm => WorkloadState::Stopped,
            (Goal::Stopped | Goal::Unloaded, _) => WorkloadState::Stopping,
        }
    }

    /// The first of the workloads in its `after` that is not as it was asked to be, or serves nothing.
    pub fn unready_predecessor<'a>(&self, ledger: &Ledger, row: &'a WorkloadRow) -> Option<&'a Name> {
        let is_ready = |name: &Name| {
            let state = ledger.workloads.loaded(name).map(|other| self.state(name, other));
            matches!(state, Ok(WorkloadState::Ready | WorkloadState::RolledBack | WorkloadState::Held))
                && self.reconciler.workloads[name].totals.serving > 0
        };
        row.spec.after.iter().flatten().find(|name| !is_ready(name))
    }

    /// What holds the workload back.
    pub(super) fn gate_reason(&self, ledger: &Ledger, name: &Name, row: &WorkloadRow) -> Option<String> {
        let gate = row.gate.as_ref().filter(|_| row.goal == Goal::Running)?;
        Some(match (&gate.before, self.unready_predecessor(ledger, row).filter(|_| gate.after)) {
            (_, Some(other)) if ledger.workloads.loaded(other).is_err() => {
                format!("it starts after `{other}`, which has not been applied")
            }
            (_, Some(other)) => format!("it starts after `{other}`, which is not ready"),
            (Some(BeforeJob::Failed(why)), _) => format!("{why}; `moorline start {name}` tries again"),
            (Some(_), _) if let Some(job) = ledger.workloads.before_jobs().get(name) => {
                format!("revision {} waits for job {job} of `update.before`", row.revision)
            }
            _ if gate.holds_all() => format!("revision {} is about to begin", row.revision),
            _ => format!(
                "only its canaries get revision {}; run `moorline promote {name}` or `moorline rollback {name}`",
                row.revision
            ),
        })
    }

    fn workload_info(&self, ledger: &Ledger, name: &Name, row: &WorkloadRow) -> WorkloadInfo {
        let progress = &self.reconciler.workloads[name];
        let totals = progress.totals;
        let state = self.state(name, row);
        let behind = progress
            .replicas
            .iter()
            .filter(|(_, summary)| summary.wanted && !summary.ready && summary.need != Need::Gate)
            .take(REASONS);
        let reasons = behind.map(|(replica, _)| {
            format!("replica {replica}: {}", self.replica_reason(ledger, name, *replica))
        });
        let nowhere = row.goal == Goal::Running && row.replicas == Replicas::EveryHost && totals.wanted == 0;
        let reasons = reasons.chain(
            nowhere
                .then(|| format!("no host suits it: {}", self.objections(ledger, name, row.revision, None))),
        );
        WorkloadInfo {
            name: name.to_string(),
            state,
            revision: row.revision,
            replicas: match row.replicas {
                Replicas::Count(count) if row.goal == Goal::Running => count,
                _ => totals.wanted,
            },
            ready: totals.serving,
            updated: totals.updated,
            isolation: row.template().isolation(),
            reasons: row
                .rolled_back
                .iter()
                .map(|why| format!("rolled back {why}"))
                .chain(reasons)
                .chain(self.gate_reason(ledger, name, row))
                .collect(),
        }
    }

    /// Why a replica is not yet as it should be.
    pub(crate) fn replica_reason(&self, ledger: &Ledger, name: &Name, replica: u32) -> String {
        // A stale read surveys only the workloads that it was asked about.
        let Some(progress) = self.reconciler.workloads.get(name) else {
            return "a stale read cannot tell why".into();
        };
        let state = |(fence, row): (Fence, &InstanceRow)| {
            let info = self.instance_info(ledger, fence, row);
            let reason = info.reason.map(|reason| format!(": {reason}")).unwrap_or_default();
            format!("{} on {}{reason}", info.state, ledger.nodes.name_of(row.node))
        };
        let fails = |&(fence, row): &(Fence, &InstanceRow)| {
            self.fleet[&row.node].drain.is_none() && !self.instance_info(ledger, fence, row).ready
        };
        match progress.replicas.get(&replica).map(|summary| summary.need) {
            Some(Need::Gate) => self.gate_reason(ledger, name, &ledger.workloads[name]).unwrap_or_default(),
            Some(Need::Predecessor) => {
                "waiting for its last instance to stop, or for that one's lease to run out".into()
            }
            Some(Need::Replacement) if !progress.stuck.contains(&replica) => {
                "waiting for other replicas to be ready, under the update limits".into()
            }
            Some(Need::Instance) if let Some(found) = self.in_place(ledger, name, replica).filter(fails) => {
                state(found)
            }
            Some(Need::Instance | Need::Replacement) => self.no_host(ledger, name, progress, replica),
            Some(Need::Nothing) | None => ledger
                .instances
                .replica(name, replica)
                .next_back()
                .map_or_else(|| "about to be placed".into(), state),
        }
    }

    /// A replica that fails where it is, with nowhere else to go, is shown by that instance.
    fn in_place<'a>(
        &self,
        ledger: &'a Ledger,
        name: &Name,
        replica: u32,
    ) -> Option<(Fence, &'a InstanceRow)> {
        ledger
            .instances
            .replica(name, replica)
            .rfind(|(_, row)| row.phase == Phase::Active && self.fleet[&row.node].is_heard())
    }

    fn no_host(&self, ledger: &Ledger, name: &Name, progress: &Progress, replica: u32) -> String {
        let everywhere = ledger.workloads[name].replicas == Replicas::EveryHost;
        let only = self.reconciler.ordinals.get(&replica).copied().filter(|_| everywhere);
        let held = progress.held_room(ledger).map(|text| format!("; {text}")).unwrap_or_default();
        let row = &ledger.workloads[name];
        let revision = row.revision_for(replica).unwrap_or(row.revision);
        format!("cannot place `{name}`: {}{held}", self.objections(ledger, name, revision, only))
    }

    fn objections(&self, ledger: &Ledger, name: &Name, revision: u32, only: Option<NodeId>) -> String {
        if self.looks.get() > limits::LOOKS {
            return format!("`moorline explain {name}` says why");
        }
        let wish = self.reconciler.wish(ledger, name, &ledger.workloads[name], revision);
        let progress = &self.reconciler.workloads[name];
        let ask = wish.ask(only);
        let found =
            Objections::find((ledger, self.fleet, &self.candidates.engine), &ask, only, Some(progress));
        self.looks.update(|looks| looks + found.len());
        found.sentence()
    }

    pub fn instances(
        &self,
        ledger: &Ledger,
        only: Option<Name>,
        ended: bool,
    ) -> Result<Vec<InstanceInfo>, Error> {
        let mut infos = Vec::new();
        for (name, row) in Self::selected(ledger, only)? {
            let progress = &self.reconciler.workloads[name];
            let start = infos.len();
            let mut shared = None;
            for (fence, instance) in ledger.instances.of(name) {
                let resting = || {
                    let newest = ledger
                        .instances
                        .replica(name, instance.replica)
                        .next_back()
                        .is_some_and(|(last, _)| last == fence);
                    newest && progress.replicas.get(&instance.replica).is_some_and(|s| s.ready || s.failed)
                };
                let current = match &instance.phase {
                    Phase::Active => true,
                    Phase::Stopping { .. } => self.fleet[&instance.node].health != Health::Offline,
                    Phase::Ended { outcome, .. } => matches!(outcome, Outcome::Finished(_)) && resting(),
                };
                let mut info = (current || ended).then(|| self.instance_info(ledger, fence, instance));
                let summary = progress.replicas.get(&instance.replica);
                if let Some(info) =
                    info.as_mut().filter(|info| info.ready && progress.stuck.contains(&info.replica))
                    && summary.is_some_and(|summary| summary.need == Need::Replacement)
                {
                    let why = match row.replicas {
                        Replicas::EveryHost => self.no_host(ledger, name, progress, info.replica),
                        _ => shared.get_or_insert_with(|| self.no_host(ledger, name, progress, 0)).clone(),
                    };
                    info.reason = Some(format!("its replacement waits: {why}"));
                }
                infos.extend(info);
            }
            self.add_pending(ledger, name, row, &mut infos);
            infos[start..].sort_by_key(|info| (info.replica, info.fence.is_none(), info.fence));
        }
        Ok(infos)
    }

    fn add_pending(&self, ledger: &Ledger, name: &Name, row: &WorkloadRow, infos: &mut Vec<InstanceInfo>) {
        let progress = &self.reconciler.workloads[name];
        let wanted: Vec<u32> = match row.replicas {
            _ if row.goal != Goal::Running => return,
            Replicas::Count(count) => (0..count).collect(),
            Replicas::EveryHost => {
                progress.replicas.iter().filter(|(_, s)| s.wanted).map(|(replica, _)| *replica).collect()
            }
        };
        let mut shared = None;
        for replica in wanted {
            let summary = progress.replicas.get(&replica).copied().unwrap_or_default();
            let active =
                ledger.instances.replica(name, replica).any(|(_, instance)| instance.phase == Phase::Active);
            let reason = match summary.need {
                Need::Instance
                    if row.replicas != Replicas::EveryHost && row.holds(replica) == row.gate.is_some() =>
                {
                    shared.get_or_insert_with(|| self.no_host(ledger, name, progress, replica)).clone()
                }
                _ if active || summary.ready || summary.failed => continue,
                _ => self.replica_reason(ledger, name, replica),
            };
            if self.in_place(ledger, name, replica).is_some() {
                continue;
            }
            infos.push(InstanceInfo {
                workload: name.to_string(),
                replica,
                node: None,
                node_name: None,
                state: InstanceState::Pending,
                ready: false,
                fence: None,
                revision: row.revision_for(replica).unwrap_or(row.revision),
                restarts: 0,
                last_exit: None,
                cpu: None,
                cpu_seconds: None,
                memory: None,
                ports: Default::default(),
                gpus: Vec::new(),
                reason: Some(reason),
            });
        }
    }

    /// Why the first job of a kind has no host.
    pub fn why_queued(&self, ledger: &Ledger, id: KindId) -> String {
        if !self.leads {
            return "a stale read cannot tell why it waits".into();
        } else if self.looks.get() > limits::LOOKS {
            return "`moorline job show` says why it waits".into();
        }
        let kind = &ledger.jobs.kinds()[&id];
        let first = ledger.jobs.next_ready(id, JobId::default()).expect("one is ready");
        let template = kind.template_for(&ledger.jobs[&first].order);
        let wish = Wish::new(ledger, (&kind.name, &template, kind.priority.level), |other| {
            Some(&self.reconciler.workloads.get(other)?.spread)
        });
        let ask = Ask { kind: Some(id), ..wish.ask(None) };
        let found = Objections::find((ledger, self.fleet, &self.candidates.engine), &ask, None, None);
        self.looks.update(|looks| looks + found.len());
        let held = self
            .reconciler
            .lines
            .hold_of(id)
            .map(|node| format!("; room is held on {}", ledger.nodes.name_of(node)));
        found.sentence() + &held.unwrap_or_default()
    }

    /// The hosts that fail jobs which others finish, each with how.
    pub fn failing_hosts(&self, now: Instant) -> BTreeMap<NodeId, String> {
        self.reconciler.lines.failing().problems(now)
    }

    pub fn instance_info(&self, ledger: &Ledger, fence: Fence, row: &InstanceRow) -> InstanceInfo {
        use InstanceState as State;
        let contact = &self.fleet[&row.node];
        let observed = contact.observed(fence).map(|(observed, _)| observed);
        let earlier = row.failures.as_deref();
        let last_exit = observed
            .and_then(|observed| observed.last_exit.as_ref())
            .or(earlier.map(|earlier| &earlier.last_exit))
            .map(ToString::to_string);
        let own_restarts = observed
            .filter(|_| !matches!(row.phase, Phase::Stopping { cause: Cause::Failing, .. }))
            .map_or(0, |observed| observed.restarts);
        let restarts = own_restarts.saturating_add(earlier.map_or(0, |earlier| earlier.runs));
        let (state, reason) = match (&row.phase, observed.map(|observed| &observed.activity)) {
            (Phase::Ended { outcome: Outcome::Stopped, cause }, _) => {
                (State::Stopped, cause.map(|c| c.to_string()))
            }
            (Phase::Ended { outcome, .. }, _) => {
                let state = match outcome {
                    Outcome::Finished(exit) if exit.is_success() => State::Succeeded,
                    Outcome::Finished(_) => State::Failed,
                    Outcome::Refused(_) => State::Refused,
                    _ => State::Stopped,
                };
                (state, Some(outcome.to_string()))
            }
            _ if !self.leads => (State::Lost, Some("a stale read cannot tell whether it runs".into())),
            _ if contact.health == Health::Offline || contact.seen.is_none() => {
                (State::Lost, Some("its host is out of reach".into()))
            }
            (Phase::Stopping { cause, .. }, _) => (State::Stopping, Some(cause.to_string())),
            (_, None | Some(Activity::Accepted | Activity::Starting)) => (State::Starting, last_exit.clone()),
            (_, Some(Activity::Ready)) => (State::Running, None),
            (_, Some(Activity::Unready(why))) => {
                (State::Running, Some(format!("its readiness check does not pass: {why}")))
            }
            (_, Some(Activity::Backoff)) => (State::Restarting, last_exit.clone()),
            (_, Some(Activity::Stopping | Activity::Over(_))) => (State::Stopping, last_exit.clone()),
        };
        let vitals = contact.vitals.as_ref().filter(|_| state == State::Running);
        let used = vitals.and_then(|vitals| vitals.consumption.as_ref()?.get(&fence));
        InstanceInfo {
            cpu: used.map(|used| used.cpu_millis as f64 / 1000.0),
            cpu_seconds: used.map(|used| used.cpu_ms as f64 / 1000.0),
            memory: used.map(|used| used.memory),
            workload: row.workload.to_string(),
            replica: row.replica,
            node: Some(row.node),
            node_name: Some(ledger.nodes.name_of(row.node).to_string()),
            state,
            ready: state == State::Running && reason.is_none(),
            fence: Some(fence),
            revision: row.revision,
            restarts,
            ports: observed
                .into_iter()
                .flat_map(|o| &o.ports)
                .map(|(name, port)| (name.to_string(), *port))
                .collect(),
            gpus: row.gpus.iter().map(|slice| slice.device.to_string()).collect(),
            reason: reason.or_else(|| {
                Some(format!(
                    "it was restarted; its last run: {}",
                    last_exit.as_ref().filter(|_| state == State::Running)?
                ))
            }),
            last_exit,
        }
    }
}
