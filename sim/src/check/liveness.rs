//! Once enough of the cluster is mended, all work that can run does, the rest has a reason, and
//! placement stops changing.

use std::cell::Cell;
use std::collections::{BTreeMap, BTreeSet};
use std::time::Duration;

use moorline::{Health, InstanceInfo, InstanceState};
use moorline_kernel::base::{Name, NodeId};
use moorline_kernel::format::TableId;
use moorline_kernel::ledger::Hold;
use moorline_kernel::ledger::Ledger;
use moorline_kernel::model::{Fence, JobId, JobKind, MoveAfter, Priority, Replicas, Template};

use crate::base::Node;
use crate::base::coverage::Sign;
use crate::base::findings::Findings;
use crate::features::isolation::check::differ_in_files;
use crate::features::jobs::check::{is_retried, lacks_package, unsettled_jobs};
use crate::features::jobs::queue::Queue;
use crate::features::placement::failover::is_findable;
use crate::features::placement::rules::{fits, has_company, suits};
use crate::features::placement::supervision::neglected;
use crate::features::retirement::check::unsettled_retirement;
use crate::features::secrets::check::SecretsModel;
use crate::features::services::check::unsettled_access;
use crate::features::upgrades::check::unsettled_level;
use crate::features::volumes::check::{VolumesModel, lacks_volume, volumes_allow};
use crate::features::volumes::cutovers::unsettled_cutovers;
use crate::features::volumes::mended::Mended;
use crate::features::workloads::gates::unsettled_gate;
use crate::features::workloads::renewals::{Renewals, awaits_replacement, unsettled_update};
use crate::machine::Machine;
use crate::machine::runtime::{Instance, behaviour};
use crate::model::Model;
use crate::model::workloads::Workload;
use crate::ports::scene::Scene;
use crate::scenario::Behaviour;

/// What the verdict on a mended cluster is drawn from.
pub(crate) struct Liveness<'a> {
    pub scene: &'a Scene<'a>,
    pub model: &'a Model,
    pub queue: &'a Queue,
    pub secrets: &'a SecretsModel,
    pub volumes: &'a VolumesModel,
    pub renewals: &'a Renewals,
}

/// The machines that the leader hears, and what it shows.
#[derive(Default)]
struct View<'a> {
    core: Vec<&'a Machine>,
    /// Their instances, by workload and replica.
    running: BTreeMap<(&'a str, u32), Vec<(&'a Machine, &'a Instance)>>,
    shown: BTreeMap<(&'a str, u32), Vec<&'a InstanceInfo>>,
    /// The workloads with a replica that waits for a host, or for a better one.
    unserved: Vec<(&'a Name, &'a Template)>,
    /// The workloads with a `together_with`.
    followers: BTreeSet<&'a Name>,
    /// The kinds of the jobs that wait.
    queued: Vec<&'a JobKind>,
    /// Set if some work would fit, but its room may be held for an unserved workload or a queued job.
    held: Cell<bool>,
}

impl Liveness<'_> {
    /// What is not yet as it should be. Otherwise, whether some workload can never be at rest.
    pub fn unsettled(
        &self,
        findings: &mut Findings,
        broken: &[Node],
        nodes: &[moorline::NodeInfo],
        instances: &[InstanceInfo],
    ) -> Result<bool, String> {
        let healthy: BTreeSet<NodeId> =
            nodes.iter().filter(|node| node.health == Health::Healthy).map(|node| node.id).collect();
        let mut view = View::default();
        for (node, machine) in
            self.scene.machines.iter().enumerate().filter(|(node, _)| !broken.contains(node))
        {
            if healthy.contains(&machine.id()) {
                view.core.push(machine);
            } else if self.model.trust.is_revoked(machine.id()) {
                if machine.dials()
                    && !self.model.members.has_changed()
                    && machine.runtime.instances().values().any(Instance::is_live)
                {
                    return Err(format!("{} is revoked, and has not stopped its work", machine.name()));
                }
            } else if is_findable(self.scene, self.model, node)
                && self.model.trust.nodes().contains_key(&machine.id())
            {
                return Err(format!("the leader does not hear {}", machine.name()));
            }
        }
        let all = view.core.iter().flat_map(|m| m.runtime.instances().values().map(move |i| (*m, i)));
        for (machine, instance) in all.filter(|(_, instance)| instance.assignment.attempt.is_none()) {
            view.running
                .entry((&instance.assignment.workload, instance.assignment.replica))
                .or_default()
                .push((machine, instance));
        }
        for info in instances {
            view.shown.entry((&info.workload, info.replica)).or_default().push(info);
        }

        for (machine, instance) in view.running.values().flatten() {
            let name = &instance.assignment.workload;
            let replica = instance.assignment.replica;
            let wanted = self
                .model
                .workloads
                .get(name)
                .is_some_and(|w| w.running && !matches!(w.replicas, Replicas::Count(n) if replica >= n));
            if !wanted
                || matches!(
                    self.model.trust.nodes().get(&machine.id()).and_then(|node| node.hold),
                    Some(Hold::Draining { .. })
                )
            {
                return Err(format!("{name}/{replica} is still on {}", machine.name()));
            }
        }
        let ledger = self.scene.leader_ledger().ok_or("there is no leader")?;
        if ledger.vault.due || ledger.vault.oldest < ledger.vault.newest {
            return Err("the data key is still being rotated".into());
        }
        self.secrets.unerased(self.model, &view.core)?;
        self.unforgotten(ledger, &view.core)?;
        view.core.iter().try_for_each(|machine| neglected(self.scene.now, machine))?;
        let mended = Mended { model: self.model, ledger, core: &view.core };
        mended.unsettled_volumes()?;
        self.volumes.unsettled_snapshots(self.scene.now, &mended)?;
        unsettled_cutovers(&mended)?;
        unsettled_level(&self.model.members, ledger, &view.core)?;
        unsettled_retirement(self.model, ledger, &view.core)?;
        for info in instances {
            let Some((name, row)) = ledger.workloads.get_key_value(&*info.workload) else { continue };
            if info.state == InstanceState::Pending
                || info.revision != row.revision
                || !row.template().placement.together_with.is_empty()
            {
                view.unserved.push((name, row.template()));
                view.unserved.extend(row.held_revision().map(|held| (name, &*row.templates[&held])));
            }
        }
        view.unserved.dedup();
        let follows =
            ledger.workloads.iter().filter(|(_, row)| !row.template().placement.together_with.is_empty());
        view.followers = follows.map(|(name, _)| name).collect();
        view.queued = self
            .queue
            .jobs()
            .values()
            .filter(|job| !job.state.is_finished() && !self.queue.is_blocked(job))
            .map(|job| &job.kind)
            .collect();
        unsettled_jobs(self.scene, self.model, self.queue, &view.core, |machine, job| {
            !job.unable.contains(&machine.id())
                && self.could_take_as(
                    &view,
                    machine,
                    &job.kind.name,
                    job.kind.priority,
                    &job.kind.template,
                    None,
                )
        })?;
        let mut restless = view
            .running
            .values()
            .flatten()
            .any(|(_, i)| behaviour(&i.assignment.template) != Behaviour::Good);
        restless |= self.queue.jobs().values().any(|job| is_retried(self.model, &view.core, job));
        let mut waiting = false;
        for (name, workload) in self.model.workloads.all().iter().filter(|(_, workload)| workload.running) {
            let row = ledger.workloads.get(name).ok_or("the leader is behind")?;
            let template = row.template();
            unsettled_gate(self.model, self.queue, row, instances)?;
            unsettled_update(self.queue, row, &view.core)?;
            match (behaviour(template), workload.replicas) {
                _ if row.gate.is_some() => restless = true,
                _ if lacks_volume(self.model, ledger, template)
                    || lacks_package(self.model, &view.core, template) =>
                {
                    restless = true
                }
                (Behaviour::Good, Replicas::Count(count)) => {
                    let waits = self.counted(&view, name, workload, template, count)?;
                    let mut running =
                        view.running.range((&**name, 0)..=(&**name, count)).flat_map(|(_, all)| all);
                    let is_whole = instances.iter().all(|one| one.workload != **name || one.ready)
                        && !running.any(|(machine, one)| awaits_replacement(ledger, machine, one));
                    if !waits && is_whole && count > 0 && row.settled != Some(row.revision) {
                        return Err(format!("`{name}` is ready, and is no revision to roll back to"));
                    }
                    waiting |= waits;
                }
                (Behaviour::Good, Replicas::EveryHost) => self.everywhere(&view, name, template)?,
                _ => restless = true,
            }
        }
        let core: Vec<Node> = view.core.iter().map(|machine| self.scene.node(machine.name())).collect();
        let reached = unsettled_access(
            self.scene,
            self.model,
            &core,
            ledger.ingress.holder.as_ref().map(|(name, _)| name),
        )?;
        let held = view.held.get();
        for sign in reached {
            findings.hit(sign);
        }
        if held {
            findings.hit(Sign::RoomHeld);
        }
        if waiting {
            findings.hit(Sign::Infeasible);
        }
        Ok(restless)
    }

    /// A host that still has the record of an instance which the ledger has dropped.
    fn unforgotten(&self, ledger: &Ledger, core: &[&Machine]) -> Result<(), String> {
        for (fence, placement) in self.model.placements.all() {
            let is_dropped = !ledger.instances.contains_key(fence) && self.queue.claims.get(fence).is_none();
            let has_it = |machine: &&&Machine| {
                machine.id() == placement.node
                    && machine.disk.claims(&TableId::HostInstances.key(&(placement.node, *fence)))
            };
            if is_dropped
                && !self.model.damage.was_cloned(placement.node)
                && let Some(machine) = core.iter().find(has_it)
            {
                return Err(format!("{} has not forgotten instance {fence}", machine.name()));
            }
        }
        Ok(())
    }

    /// A job has been given up at `made_at`, since no host can start it. Each sound one that suits it must have tried.
    pub fn check_given_up(&self, findings: &mut Findings, id: JobId, made_at: Duration) {
        let Self { scene, model, .. } = *self;
        let Some(job) = self.queue.jobs().get(&id).filter(|_| model.calm.is_network_calm(scene, made_at))
        else {
            return;
        };
        let untried = |machine: &&Machine| {
            !job.unable.contains(&machine.id())
                && model.calm.is_calm(scene, machine.node(), made_at)
                && is_findable(scene, model, machine.node())
                && !model.damage.was_cloned(machine.id())
                && model
                    .trust
                    .nodes()
                    .get(&machine.id())
                    .is_some_and(|node| node.facts.as_ref() == Some(machine.facts()))
                && !machine.refuses(&job.kind.name)
                && self.has_room(machine, &job.kind.name, &job.kind.template, |_| false)
        };
        if let Some(machine) = scene.machines.iter().find(untried) {
            findings.violate(
                "no-job-lost",
                Some(machine.node()),
                format!("job {id} was given up, and was never tried here"),
            );
        }
    }

    /// Whether the machine could take one more instance, beside those that `stay`.
    fn has_room(
        &self,
        machine: &Machine,
        name: &Name,
        template: &Template,
        stay: impl Fn(&Instance) -> bool,
    ) -> bool {
        let instances = machine.runtime.instances().values();
        self.model.trust.nodes().get(&machine.id()).is_some_and(|node| suits(machine, node, template))
            && self.secrets.may_have_secrets(self.model, name, template, machine.id())
            && volumes_allow(self.scene, machine, name, template)
            && !self.queue.is_revoked(template)
            && has_company(machine, template)
            && fits(
                machine.facts(),
                instances.filter(|i| stay(i) && i.assignment.attempt.is_none()).map(|i| &i.assignment),
                Some((name, template)),
            )
    }

    /// Whether the machine would be given the workload once the instance `without` is gone. It would not
    /// if its room is being held for work of a higher priority.
    fn could_take(
        &self,
        view: &View,
        machine: &Machine,
        name: &Name,
        template: &Template,
        without: Option<Fence>,
    ) -> bool {
        let workload = self.model.workloads.get(name);
        workload.is_some_and(|workload| {
            self.could_take_as(view, machine, name, workload.spec.priority, template, without)
        })
    }

    fn could_take_as(
        &self,
        view: &View,
        machine: &Machine,
        name: &Name,
        mine: Priority,
        template: &Template,
        without: Option<Fence>,
    ) -> bool {
        let priority = |name: &Name| self.model.workloads.get(name).map(|workload| workload.spec.priority);
        let above =
            |theirs: Priority| theirs.level > mine.level || (theirs.level == mine.level && theirs.preempt);
        let outranks =
            |other: &Name| (other != name || template.is_job()) && priority(other).is_some_and(above);
        let held = view
            .unserved
            .iter()
            .any(|(other, theirs)| outranks(other) && self.has_room(machine, other, theirs, |_| false))
            || view.queued.iter().any(|kind| {
                kind.priority.level > mine.level
                    && self.has_room(machine, &kind.name, &kind.template, |_| false)
            });
        // Only a replica that nothing serves is sure to preempt.
        let victim = |instance: &Instance| {
            let weak = |theirs: Priority| theirs.preemptible && theirs.level < mine.level;
            let other = &instance.assignment.workload;
            mine.preempt
                && without.is_none()
                && !template.placement.together_with.contains(other)
                && priority(other).is_some_and(weak)
        };
        let room = !machine.refuses(name)
            && self.has_room(machine, name, template, |i| Some(i.run.fence) != without && !victim(i));
        view.held.set(view.held.get() || (room && held));
        room && !held
    }

    /// Checks a workload with a fixed number of replicas. Says whether one of them waits for good reason.
    fn counted(
        &self,
        view: &View,
        name: &Name,
        workload: &Workload,
        template: &Template,
        count: u32,
    ) -> Result<bool, String> {
        let taker = |without| {
            view.core.iter().find(|machine| self.could_take(view, machine, name, template, without))
        };
        let is_current = |instance: &Instance| {
            *instance.assignment.template == *template && !self.renewals.replaces(&instance.assignment)
        };
        // Only the present revision is edited in place. After another one, the same edit is a rollout.
        let is_edited = |instance: &Instance| {
            let ledger = self.scene.leader_ledger();
            let revisions = ledger.and_then(|ledger| {
                Some((
                    ledger.instances.get(&instance.run.fence)?.revision,
                    ledger.workloads.get(name)?.revision,
                ))
            });
            differ_in_files(&instance.assignment.template, template)
                && revisions.is_none_or(|(its, present)| present <= its + 1)
        };
        let mut waiting = false;
        let mut outdated = None;
        for replica in 0..count {
            let shown = view.shown.get(&(&**name, replica)).map_or(&[][..], Vec::as_slice);
            let parked = workload.spec.move_after == Some(MoveAfter::Never)
                && shown.iter().any(|info| info.state == InstanceState::Lost);
            match view.running.get(&(&**name, replica)).map_or(&[][..], Vec::as_slice) {
                [(machine, instance)] if is_current(instance) && instance.is_serving(self.scene.now) => {
                    // Workloads that follow followers may be in a circle, and then stay where they are.
                    let leads = |other: &Name| !view.followers.contains(other);
                    let company = &template.placement.together_with;
                    if !has_company(machine, template)
                        && company.iter().all(leads)
                        && taker(Some(instance.run.fence)).is_some()
                    {
                        outdated = Some(format!("{name}/{replica} has been left behind by {company:?}"));
                    }
                }
                [(_, instance)] if is_edited(instance) => {
                    return Err(format!("{name}/{replica} has yet to be given its new config file"));
                }
                [(_, instance)] if !is_current(instance) => match taker(Some(instance.run.fence)) {
                    Some(machine) => {
                        outdated = Some(format!(
                            "{name}/{replica} is outdated, and {} could take it",
                            machine.name()
                        ))
                    }
                    None => waiting = true,
                },
                [] if parked => waiting = true,
                [] => match (
                    taker(None),
                    shown.iter().any(|info| info.state == InstanceState::Pending && info.reason.is_some()),
                ) {
                    (Some(machine), _) => {
                        return Err(format!(
                            "{name}/{replica} does not run, and {} could take it",
                            machine.name()
                        ));
                    }
                    (None, false) => {
                        return Err(format!("{name}/{replica} does not run, and no reason is shown"));
                    }
                    (None, true) => waiting = true,
                },
                several => {
                    return Err(format!(
                        "{name}/{replica} has {} instances, and not one that serves alone",
                        several.len()
                    ));
                }
            }
        }
        // While some replica is down, the update limits may rightly hold the others back.
        outdated.filter(|_| !waiting).map_or(Ok(waiting), Err)
    }

    fn everywhere(&self, view: &View, name: &Name, template: &Template) -> Result<(), String> {
        let mut waiting = false;
        let mut outdated = None;
        for machine in &view.core {
            let here: Vec<_> =
                machine.runtime.instances().values().filter(|i| i.assignment.workload == *name).collect();
            match here[..] {
                [instance]
                    if *instance.assignment.template == *template && instance.is_serving(self.scene.now) => {}
                [] if self.could_take(view, machine, name, template, None) => {
                    return Err(format!("`{name}` does not run on {}", machine.name()));
                }
                [instance] if self.could_take(view, machine, name, template, Some(instance.run.fence)) => {
                    outdated = Some(format!("`{name}` is not serving as it should on {}", machine.name()));
                }
                [] | [_] => waiting = true,
                _ => outdated = Some(format!("`{name}` runs {} times on {}", here.len(), machine.name())),
            }
        }
        outdated.filter(|_| !waiting).map_or(Ok(()), Err)
    }
}
