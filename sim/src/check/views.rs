//! What a cluster at rest shows its operator is what its machines really do, and what the log says.

use std::collections::BTreeSet;

use moorline::{
    ControllerInfo, ControllerState, Endpoint, ErrorCode, Health, InstanceInfo, InstanceState, JobInfo,
    JobState, NodeInfo, QueueInfo, Role, Status, Tier, WorkloadInfo, WorkloadState,
};
use moorline_kernel::api::{
    AdmissionRequest, CutoverRequest, ImageRequest, JobRequest, OperatorRequest, PackageRequest, Reply,
    Request, ScheduleRequest, SecretRequest, SnapshotRequest, StateRequest, VolumeRequest,
};
use moorline_kernel::ledger::Hold;
use moorline_kernel::model::Replicas;

use crate::base::Node;
use crate::features::jobs::queue::Queue;
use crate::features::workloads::renewals::awaits_replacement;
use crate::machine::Machine;
use crate::machine::runtime::{Instance, Stage, behaviour};
use crate::model::Model;
use crate::model::trust::Retiring;
use crate::ports::scene::Scene;
use crate::scenario::Behaviour;

/// A read of everything that can be listed, and of each node and workload.
pub(crate) fn reads(model: &Model) -> Vec<Request> {
    let mut reads = vec![
        Request::Nodes,
        Request::Controllers,
        Request::Peers,
        Request::Ingress,
        Request::Workloads { only: None },
        Request::Instances { workload: None, ended: false },
        Request::Job(JobRequest::List { state: None, before: None, limit: 1000, matching: None }),
        Request::Job(JobRequest::Queue),
        Request::Job(JobRequest::Waiting),
        Request::Volume(VolumeRequest::List { only: None }),
        Request::Volume(VolumeRequest::Removed),
        Request::Snapshot(SnapshotRequest::List { only: None }),
        Request::Cutover(CutoverRequest::List { only: None }),
        Request::Secret(SecretRequest::List),
        Request::Schedule(ScheduleRequest::List { only: None }),
        Request::State(StateRequest::List),
        Request::Package(PackageRequest::List),
        Request::Image(ImageRequest::List),
        Request::Operator(OperatorRequest::List),
        Request::Admission(AdmissionRequest::Invitations),
    ];
    reads.extend(model.trust.nodes().keys().map(|key| Request::Node { node: key.to_string() }));
    reads.push(Request::Rebalance { only: None, dry_run: true });
    let last = model.placements.all().keys().next_back();
    reads.extend(last.map(|fence| Request::Logs { fence: *fence, offset: 0 }));
    for (name, workload) in model.workloads.all() {
        let specs = vec![workload.spec.clone()];
        reads.push(Request::Apply { specs, force: true, dry_run: true, terms: None });
        reads.push(Request::Explain { workload: name.clone(), replica: None });
        reads.push(Request::Resolve { workload: name.clone() });
        reads.push(Request::History(name.clone()));
        reads.push(Request::Workloads { only: Some(name.clone()) });
        reads.push(Request::Instances { workload: Some(name.clone()), ended: true });
        reads.push(Request::Rebalance { only: Some(name.clone()), dry_run: true });
    }
    reads
}

pub(crate) struct Truth<'a> {
    pub scene: &'a Scene<'a>,
    pub model: &'a Model,
    pub queue: &'a Queue,
    pub broken: &'a [Node],
    /// The nodes that the leader has been hearing.
    pub nodes: &'a [NodeInfo],
}

fn same<T: PartialEq + std::fmt::Debug>(
    what: impl std::fmt::Display,
    shown: T,
    real: T,
) -> Result<(), String> {
    if shown == real { Ok(()) } else { Err(format!("{what}: {shown:?} is shown, and it is {real:?}")) }
}

impl Truth<'_> {
    pub fn check(&self, request: &Request, reply: &Reply) -> Result<(), String> {
        match (request, reply) {
            (_, Reply::Nodes(nodes)) => self.check_nodes(nodes),
            (_, Reply::Controllers(controllers)) => self.check_controllers(controllers),
            (Request::Workloads { only: None }, Reply::Workloads(workloads)) => {
                self.check_workloads(workloads)
            }
            (Request::Instances { workload: None, .. }, Reply::Instances(instances)) => {
                self.check_instances(instances)
            }
            (Request::Resolve { workload }, Reply::Endpoints(found)) => self.check_endpoints(workload, found),
            (Request::Job(JobRequest::List { .. }), Reply::Jobs(jobs)) => self.check_jobs(jobs),
            (_, Reply::Queue(queue)) => self.check_queue(queue),
            (_, Reply::History(revisions)) => {
                same("the current revisions", revisions.iter().filter(|one| one.current).count(), 1)
            }
            _ => Ok(()),
        }
    }

    /// The machines that are mended and heard.
    fn sound(&self) -> impl Iterator<Item = &Machine> {
        self.scene.machines.iter().filter(|machine| {
            !self.broken.contains(&machine.node())
                && self.nodes.iter().any(|node| node.id == machine.id() && node.health == Health::Healthy)
        })
    }

    /// The instances on those that do their work well.
    fn serving(&self) -> impl Iterator<Item = (&Machine, &Instance)> {
        let all = self.sound().flat_map(|host| host.runtime.instances().values().map(move |one| (host, one)));
        all.filter(|(_, one)| {
            one.assignment.attempt.is_none()
                && behaviour(&one.assignment.template) == Behaviour::Good
                && one.is_serving(self.scene.now)
        })
    }

    fn check_nodes(&self, nodes: &[NodeInfo]) -> Result<(), String> {
        let Model { trust, members, .. } = self.model;
        let known = || nodes.iter().filter_map(|node| Some((node, trust.nodes().get(&node.id)?)));
        same(
            "distinct names",
            BTreeSet::from_iter(known().map(|(node, _)| &node.name)).len(),
            known().count(),
        )?;
        for (node, real) in known() {
            let name = &node.name;
            same(format_args!("the tier of {name}"), node.tier, real.tier)?;
            same(
                format_args!("{name} as a controller"),
                node.role == Role::Controller,
                members.contains(node.id),
            )?;
            let mut labels = real
                .facts
                .iter()
                .flat_map(|facts| facts.labels.clone())
                .collect::<moorline_kernel::model::Labels>();
            labels.extend(real.labels.clone());
            for key in ["zone", "reserved"].into_iter().filter(|_| real.facts.is_some()) {
                same(format_args!("`{key}` of {name}"), node.labels.get(key), labels.get(key))?;
            }
            let machine = self.sound().find(|machine| machine.id() == node.id);
            let status = match (trust.retirements().get(&node.id), real.hold) {
                (Some(Retiring::Retired), _) => Status::Retired,
                (Some(_), _) => Status::Retiring,
                _ if trust.is_revoked(node.id) => Status::Revoked,
                (_, Some(Hold::Draining { .. })) => Status::Draining,
                (_, Some(Hold::Disabled)) => Status::Disabled,
                (_, None) if machine.is_some() => Status::Online,
                (_, None) => node.status,
            };
            same(format_args!("the status of {name}"), node.status, status)?;
            if let Some(machine) = machine.filter(|_| real.tier > Tier::Discovered) {
                self.check_host(node, machine)?;
            }
        }
        Ok(())
    }

    fn check_host(&self, node: &NodeInfo, machine: &Machine) -> Result<(), String> {
        let name = &node.name;
        let facts = machine.facts();
        same(
            format_args!("the cores of {name}"),
            node.capacity.cpu,
            facts.capacity.cpu_millis as f64 / 1000.0,
        )?;
        let blames_the_disk = node.problem.as_ref().is_some_and(|problem| problem.code() == ErrorCode::Io);
        same(format_args!("a failing disk on {name}"), blames_the_disk, false)?;
        let held = || machine.runtime.instances().values().map(|one| &one.assignment);
        let jobs = held().filter(|one| one.attempt.is_some()).count();
        same(format_args!("the instances on {name}"), node.instances as usize, held().count() - jobs)?;
        same(format_args!("the jobs on {name}"), node.jobs as usize, jobs)?;
        let millis: u64 = held().map(|one| one.template.resources.cpu_millis).sum();
        same(format_args!("the reserved cores of {name}"), node.reserved.cpu, millis as f64 / 1000.0)
    }

    fn check_controllers(&self, controllers: &[ControllerInfo]) -> Result<(), String> {
        let Scene { log, machines, .. } = self.scene;
        let voting = controllers.iter().filter(|one| one.state == ControllerState::Voting);
        same("the voters", &voting.map(|one| one.id).collect(), &log.members().voters)?;
        let leaders = controllers.iter().filter(|one| one.leader).map(|one| one.id);
        same(
            "the leader",
            Vec::from_iter(leaders),
            Vec::from_iter(log.leader().map(|node| machines[node].id())),
        )?;
        for node in log.voters() {
            let shown = controllers.iter().find(|one| one.id == machines[node].id());
            let shown = shown.expect("it votes");
            same(format_args!("reaching {}", shown.name), shown.reachable, !self.broken.contains(&node))?;
        }
        Ok(())
    }

    fn check_workloads(&self, workloads: &[WorkloadInfo]) -> Result<(), String> {
        let all = self.model.workloads.all();
        let names = Vec::from_iter(workloads.iter().map(|one| one.name.as_str()));
        same("the workloads", names, all.keys().map(|name| &**name).collect())?;
        let ledger = self.scene.leader_ledger().ok_or("there is no leader")?;
        for (shown, (name, wanted)) in workloads.iter().zip(all) {
            let row = ledger.workloads.get(name).ok_or("the leader is behind")?;
            let serving = || self.serving().filter(|(_, one)| one.assignment.workload == *name);
            let is_done = matches!(shown.state, WorkloadState::Ready | WorkloadState::RolledBack);
            if !wanted.running {
                same(format_args!("`{name}`"), shown.state, WorkloadState::Stopped)?;
            } else if let Replicas::Count(count) = wanted.replicas
                && behaviour(row.template()) == Behaviour::Good
                && row.gate.is_none()
            {
                let updated = serving().filter_map(|(_, one)| ledger.instances.get(&one.run.fence));
                let updated = updated.filter(|one| one.revision == row.revision).count() as u32;
                same(format_args!("the replicas of `{name}`"), shown.replicas, count)?;
                // A replica on a host that is offline delays nothing.
                let is_heard = |node| self.sound().any(|machine| machine.id() == node);
                if ledger.instances.values().all(|one| one.workload != *name || is_heard(one.node))
                    && !serving().any(|(machine, one)| awaits_replacement(ledger, machine, one))
                {
                    same(format_args!("`{name}` being ready"), is_done, updated == count)?;
                }
                same(format_args!("the updated replicas of `{name}`"), shown.updated, updated)?;
                same(format_args!("the ready replicas of `{name}`"), shown.ready, serving().count() as u32)?;
                same(
                    format_args!("`{name}` waiting for no reason"),
                    !is_done && shown.reasons.is_empty(),
                    false,
                )?;
            }
        }
        Ok(())
    }

    fn check_instances(&self, instances: &[InstanceInfo]) -> Result<(), String> {
        for (machine, real) in self.serving() {
            let fence = real.run.fence;
            let shown = instances.iter().find(|one| one.fence == Some(fence));
            same(
                format_args!("instance {fence}"),
                shown.map(|one| (one.node, one.state, one.ready, one.ports.len())),
                Some((
                    Some(machine.id()),
                    InstanceState::Running,
                    true,
                    real.assignment.template.ports.len(),
                )),
            )?;
        }
        for (fence, shown) in instances.iter().filter_map(|one| Some((one.fence?, one))) {
            let real = self.sound().find_map(|machine| machine.runtime.instances().get(&fence));
            let runs = real.is_some_and(|one| matches!(one.stage, Stage::Running { .. }));
            if shown.state == InstanceState::Running && !runs {
                return Err(format!("instance {fence} is shown as running, and does not run"));
            } else if shown.ready && !real.is_some_and(|one| one.is_serving(self.scene.now)) {
                return Err(format!("instance {fence} is shown as ready, and does not serve"));
            }
        }
        Ok(())
    }

    fn check_endpoints(&self, workload: &str, endpoints: &[Endpoint]) -> Result<(), String> {
        let trusted = self.sound().filter(|machine| self.model.trust.tier(machine.id()) > Tier::Discovered);
        let all = trusted.flat_map(|machine| machine.runtime.instances().values());
        let real = all.filter(|one| {
            *one.assignment.workload == *workload
                && one.is_serving(self.scene.now)
                && !one.assignment.template.ports.is_empty()
        });
        let shown = BTreeSet::from_iter(endpoints.iter().map(|one| one.fence));
        same(format_args!("the endpoints of `{workload}`"), shown, real.map(|one| one.run.fence).collect())
    }

    fn check_jobs(&self, jobs: &[JobInfo]) -> Result<(), String> {
        let shown = Vec::from_iter(jobs.iter().map(|job| (job.id, job.state, job.attempts)));
        let real = self.queue.jobs().iter().rev().take(1000).map(|(id, job)| (*id, job.state, job.attempts));
        same("the jobs", shown, real.collect())?;
        match jobs.iter().find(|job| job.state == JobState::Queued && job.reason.is_none()) {
            Some(job) => Err(format!("job {} waits, and no reason is shown", job.id)),
            None => Ok(()),
        }
    }

    fn check_queue(&self, queue: &QueueInfo) -> Result<(), String> {
        use JobState::{Cancelled, Failed, Queued, Running, Succeeded};
        let count = |state| self.queue.jobs().values().filter(|job| job.state == state).count() as u64;
        let shown = [queue.queued, queue.running, queue.succeeded, queue.failed, queue.cancelled];
        same("the jobs in each state", shown, [Queued, Running, Succeeded, Failed, Cancelled].map(count))
    }
}
