//! Starting, restarting and stopping instances. None of it needs a controller.

mod archive;
mod checks;
mod config_files;
mod instance;
mod lifecycle;
mod refusal;
mod shared;

use std::collections::{BTreeMap, BTreeSet};
use std::sync::Arc;
use std::time::Duration;

use self::archive::Archive;
use self::instance::{Instance, Instances, Life, Pause, State, Stored, Want};
use self::lifecycle::Lifecycle;
use self::refusal::refusal;
use self::shared::Shared;
use crate::api::Departure;
use crate::base::{ClusterId, Digest, Error, Identity, Instant, Name, NodeId, Timers};
use crate::features::packages::PackageCache;
use crate::features::secrets::SecretRequests;
use crate::features::volumes::{HostVolumes, Writing};
use crate::format::TableId;
use crate::host::{AdmissionHook, HostConfig};
use crate::io::{Io, read_rows};
use crate::model::{
    Assignment, Consumption, Facts, Fence, Notices, Outcome, Ports, SealedSecrets, Session, Usage, Vitals,
    VolumeAssignment, VolumeId,
};
use crate::port::{Records, RuntimeEvent, Survivor};
use crate::wire::{Desired, Observed, ToController};

/// A host's instances. What happens to each is in [`Lifecycle`].
pub(crate) struct Supervisor {
    instances: Instances,
    host: Shared,
    admit: Option<AdmissionHook>,
}

impl Supervisor {
    /// Starts from the stored instances, and from what the runtimes have found.
    pub fn recover(
        io: &mut Io,
        identity: Identity,
        config: &mut HostConfig,
        named: Vec<NodeId>,
        records: &Records,
    ) -> Result<Self, Error> {
        let id = identity.id();
        let host = Shared {
            id,
            identity,
            facts: config.facts.clone(),
            named,
            usage: Usage::default(),
            archive: Archive::default(),
            cache: PackageCache::load(id, std::mem::take(&mut config.packages), records)?,
            secret_requests: SecretRequests::default(),
            volumes: HostVolumes::load(id, std::mem::take(&mut config.holdings), records)?,
            told: None,
            blocked: BTreeSet::new(),
            timers: Timers::default(),
            departure: None,
            restarts: 0,
            changed: true,
        };
        let mut supervisor = Self { instances: Instances::new(), host, admit: config.admit.take() };
        for record in read_rows::<(NodeId, Fence), Stored>(records, TableId::HostInstances) {
            let ((owner, fence), stored) = record?;
            if owner == id {
                supervisor.instances.insert(fence, Box::new(Instance::from_stored(fence, stored)));
            }
        }
        supervisor.adopt(io, std::mem::take(&mut config.survivors));
        supervisor.host.trim_cache(io, supervisor.instances.values().map(|instance| &**instance));
        Ok(supervisor)
    }

    /// Matches the stored instances with what the runtimes found.
    fn adopt(&mut self, io: &mut Io, survivors: Vec<Survivor>) {
        let mut found = BTreeMap::new();
        for survivor in survivors {
            let (Survivor::Running { run, .. } | Survivor::Ended { run, .. }) = survivor;
            found.insert(run.fence, (run, survivor));
        }

        for (&fence, (_, survivor)) in &found {
            let instance = self
                .instances
                .entry(fence)
                .or_insert_with(|| Box::new(Instance::from_stored(fence, Stored::ORPHAN)));
            if let (Life::Over(_), Survivor::Running { .. }) = (&instance.stored.life, survivor) {
                instance.stored.life = Life::Orphaned;
            }
        }
        for assignment in self.instances.values().filter_map(|instance| instance.assignment()) {
            self.host.usage.add(assignment.reservation());
        }
        for fence in self.instances.keys().copied().collect::<Vec<_>>() {
            self.with(io, fence, |life| life.recover(found.remove(&fence)));
        }
    }

    pub fn set_named(&mut self, controllers: Vec<NodeId>) {
        self.host.named = controllers;
    }

    pub fn rename(&mut self, name: Name) {
        self.host.facts.name = name;
    }

    pub fn facts(&self) -> &Facts {
        &self.host.facts
    }

    pub fn usage(&self) -> &Usage {
        &self.host.usage
    }

    pub fn volumes(&self) -> &HostVolumes {
        &self.host.volumes
    }

    pub fn cached_packages(&self) -> Vec<Digest> {
        self.host.cache.report()
    }

    /// Local restarts since the node started.
    pub fn restarts(&self) -> u64 {
        self.host.restarts
    }

    /// What the instances that run use. Jobs are left out.
    pub fn consumption(&self) -> Option<BTreeMap<Fence, Consumption>> {
        let running = self.instances.values().filter(|instance| !instance.stored.job && !instance.is_idle());
        let measured = running.filter_map(|instance| Some((instance.fence, instance.consumption?)));
        Some(BTreeMap::from_iter(measured.take(Vitals::INSTANCES))).filter(|all| !all.is_empty())
    }

    /// Config files may list what has changed.
    pub fn on_notices(&mut self, io: &Io, told: Option<Arc<Notices>>) {
        self.host.told = told;
        for instance in self.instances.values() {
            if instance.assignment().is_some_and(|assignment| !assignment.template.process().files.is_empty())
            {
                self.host.timers.set(instance.fence, io.now);
            }
        }
    }

    pub fn is_idle(&self) -> bool {
        self.instances.is_empty()
    }

    pub fn has_changed(&self) -> bool {
        self.host.changed
    }

    pub fn take_changed(&mut self) -> bool {
        std::mem::take(&mut self.host.changed)
    }

    pub fn observe(&self, io: &Io) -> impl Iterator<Item = (Fence, Observed)> {
        self.instances.iter().filter_map(|(fence, instance)| Some((*fence, instance.observe(io)?)))
    }

    /// Each with its ports, and with whether it is ready.
    pub fn assigned(&self) -> impl Iterator<Item = (&Assignment, &Ports, bool)> {
        self.instances.values().filter_map(|instance| {
            let ready =
                matches!(&instance.state, State::Running { checks, .. } if checks.unready().is_none());
            Some((instance.assignment()?, &instance.ports, ready))
        })
    }

    /// Whether nothing runs, and no crash could bring anything back.
    pub fn has_durably_ended_all(&self, io: &Io) -> bool {
        self.instances.values().all(|instance| {
            matches!((&instance.state, &instance.stored.life), (State::Idle { .. }, Life::Over(_)))
                && io.journal.is_durable(instance.written)
        })
    }

    pub fn is_stopping_any(&self) -> bool {
        self.instances.values().any(|instance| instance.is_stopping())
    }

    pub fn has_undelivered_result(&self) -> bool {
        self.instances.values().any(|instance| instance.has_undelivered_result())
    }

    pub fn longest_grace(&self) -> Duration {
        self.instances.values().map(|instance| instance.stop_grace()).max().unwrap_or_default()
    }

    pub fn leave(&mut self, io: &mut Io, how: Departure) {
        self.host.departure = Some(how);
        for fence in self.instances.keys().copied().collect::<Vec<_>>() {
            self.advance(io, fence);
        }
    }

    /// There is news of the disk: a batch is durable or has stalled, or its room has changed.
    pub fn on_stored(&mut self, io: &mut Io) {
        if io.journal.is_failing() {
            let waiting = self
                .instances
                .values()
                .filter(|instance| instance.stored.job && instance.assignment().is_some());
            self.host.blocked.extend(waiting.map(|instance| instance.fence));
        }
        for fence in std::mem::take(&mut self.host.blocked) {
            self.advance(io, fence);
        }
        self.host.changed = true;
    }

    pub fn awaits_disk(&self) -> bool {
        !self.host.blocked.is_empty()
    }

    pub fn flush(&mut self, io: &mut Io) {
        loop {
            while let Some(fence) = self.host.timers.pop(io.now) {
                self.advance(io, fence);
            }
            let writing = |volume: &Name| {
                let writers = self.instances.values().filter(|instance| instance.may_write(volume));
                let writing = |instance: &Instance| match (&instance.state, instance.pause) {
                    (State::Running { .. }, Pause::Paused(until)) => Writing::PausedUntil(until),
                    _ => Writing::Yes,
                };
                writers.map(|instance| writing(instance)).max().unwrap_or(Writing::No)
            };
            if !self.host.volumes.flush(io, writing) {
                return;
            }
            self.host.changed = true;
            self.host.wake_writers(io, self.instances.values().map(|instance| &**instance));
        }
    }

    pub fn deadline(&self) -> Option<Instant> {
        self.host.timers.next().into_iter().chain(self.host.volumes.deadline()).min()
    }

    pub fn len(&self) -> usize {
        self.instances.len() + self.host.blocked.len()
    }

    fn with(&mut self, io: &mut Io, fence: Fence, act: impl FnOnce(&mut Lifecycle)) {
        let Some(mut instance) = self.instances.remove(&fence) else { return };
        let mut life = Lifecycle::new(io, &mut instance, &self.instances, &mut self.host);
        act(&mut life);
        if !life.is_forgotten() {
            self.instances.insert(fence, instance);
        }
    }

    fn advance(&mut self, io: &mut Io, fence: Fence) {
        self.host.changed = true;
        self.with(io, fence, |life| life.advance());
    }

    pub fn on_runtime(&mut self, io: &mut Io, event: RuntimeEvent) {
        match event {
            RuntimeEvent::Supplied { fence, result } => self.with(io, fence, |life| life.on_supplied(result)),
            RuntimeEvent::Collected { fence, result } => {
                self.with(io, fence, |life| life.on_collected(result))
            }
            RuntimeEvent::Logs { .. } => {}
            RuntimeEvent::Volume { id, fence, progress } => {
                if self.host.volumes.on_progress(io, id, fence, progress) {
                    self.host.changed = true;
                    self.host.wake_writers(io, self.instances.values().map(|instance| &**instance));
                }
            }
            RuntimeEvent::Progress { run, progress } => {
                if let Some(instance) = self.instances.get_mut(&run.fence) {
                    instance.progress = Some(progress.into());
                    self.host.changed = true;
                }
            }
            RuntimeEvent::Measured { run, consumption } => {
                if let Some(instance) =
                    self.instances.get_mut(&run.fence).filter(|instance| instance.run() == run)
                {
                    instance.consumption = Some(consumption);
                }
            }
            RuntimeEvent::Started { run, .. }
            | RuntimeEvent::Refused { run, .. }
            | RuntimeEvent::Exited { run, .. }
            | RuntimeEvent::Paused { run, .. }
            | RuntimeEvent::Checked { run, .. } => {
                self.with(io, run.fence, |life| life.on_run_event(run, event))
            }
        }
    }

    /// The leader lets the instance run for its lease, counted from `sent`.
    pub fn on_lease(&mut self, io: &mut Io, fence: Fence, sent: Instant) {
        self.with(io, fence, |life| life.on_lease(sent));
    }

    /// The set has been found to be the leader's, and the next.
    pub fn on_desired(&mut self, io: &mut Io, desired: Desired) {
        let mut forget = desired.forget;
        if desired.base.is_none() {
            let named: BTreeSet<Fence> =
                desired.run.iter().map(|a| a.fence).chain(desired.keep.clone()).collect();
            forget.extend(self.instances.keys().filter(|fence| !named.contains(fence)));
        }
        // Stops come first: an instance that never started gives its room to those that follow.
        for fence in forget {
            self.with(io, fence, |life| life.retract(Want::Forget));
        }
        for fence in desired.keep {
            self.with(io, fence, |life| life.retract(Want::Keep));
        }
        self.assign_volumes(io, desired.volumes);
        for assignment in desired.run {
            if self.instances.contains_key(&assignment.fence) {
                self.reload(io, assignment);
            } else {
                self.accept(io, assignment);
            }
        }
        for (fence, why) in desired.withheld {
            self.with(io, fence, |life| life.erase_secrets(&why));
        }
        let instances = || self.instances.values().map(|instance| &**instance);
        let wanted = || {
            instances()
                .filter(|instance| instance.stored.want == Want::Run)
                .flat_map(|instance| instance.cached(&self.host.facts.arch))
                .collect()
        };
        self.host.cache.on_revocations(&mut io.journal, desired.revocations, wanted);
        if self.host.cache.has_doomed() {
            self.host.trim_cache(io, instances());
            self.host.changed = true;
        }
    }

    pub fn forget_all(&mut self, io: &mut Io) {
        self.assign_volumes(io, Vec::new());
        for fence in self.instances.keys().copied().collect::<Vec<_>>() {
            self.with(io, fence, |life| life.retract(Want::Forget));
        }
    }

    pub fn forget_job_logs(&mut self, io: &mut Io) {
        self.host.archive.trim(io, self.host.id, &self.instances, 0);
    }

    /// The instances that it was told to run, and the assignments of those that are not over.
    pub fn inventory(&self) -> (Vec<Fence>, Vec<Assignment>) {
        let wanted = || {
            self.instances
                .values()
                .filter(|instance| instance.stored.want == Want::Run && !instance.stored.job)
        };
        (
            wanted().map(|instance| instance.fence).collect(),
            wanted().filter_map(|instance| instance.assignment().cloned()).collect(),
        )
    }

    /// The text of its config files may have changed. Nothing else of an assignment ever does.
    fn reload(&mut self, io: &mut Io, Assignment { fence, mut template, .. }: Assignment) {
        let instance = self.instances.get_mut(&fence).expect("the caller found it");
        if let Life::Assigned(held) = &mut instance.stored.life
            && held.template != template
            && (held.template.reloads_to(&template)
                || (held.attempt.is_some() && held.template.while_waiting() == *template))
        {
            io.templates.share(&mut template);
            self.host.usage.remove(held.reservation());
            held.template = template;
            self.host.usage.add(held.reservation());
            instance.save(io, self.host.id);
            self.advance(io, fence);
        }
    }

    fn accept(&mut self, io: &mut Io, mut assignment: Assignment) {
        io.templates.share(&mut assignment.template);
        assignment.gpus.shrink_to_fit();
        let fence = assignment.fence;
        self.host.archive.remove(fence);
        let refusal = refusal(&self.host.facts, &self.host.usage, self.admit.as_ref(), &assignment);
        match &refusal {
            Some(refusal) => tracing::info!(workload = %assignment.workload, %fence, %refusal, "refused"),
            None => self.host.usage.add(assignment.reservation()),
        }
        let mut instance = Instance::new(assignment, refusal.map(Outcome::Refused));
        instance.save(io, self.host.id);
        instance.accepted = instance.written;
        self.instances.insert(fence, Box::new(instance));
        self.advance(io, fence);
    }

    pub fn wants_secrets(&self, now: Instant) -> bool {
        self.host.secret_requests.is_due(now)
    }

    /// What to send with the next heartbeat.
    pub fn secrets_needed(&mut self, now: Instant, session: Session) -> Option<ToController> {
        let lacks =
            |fence: &Fence| self.instances.get(fence).is_some_and(|instance| instance.lacks_secrets());
        self.host.secret_requests.poll(now, session, lacks)
    }

    pub fn on_secrets(&mut self, io: &mut Io, grants: Vec<(Fence, Result<SealedSecrets, String>)>) {
        for (fence, grant) in grants {
            self.with(io, fence, |life| life.on_secrets(grant));
        }
    }

    fn assign_volumes(&mut self, io: &mut Io, assigned: Vec<VolumeAssignment>) {
        if self.host.volumes.assign(io, assigned) {
            io.links.review(self.host.controllers(io));
            self.host.changed = true;
        }
    }

    /// The leader has confirmed these grants since it heard that the copies are whole.
    pub fn sign_for_volumes(&mut self, cluster: ClusterId, session: Session, grants: &[(VolumeId, u64)]) {
        self.host.volumes.sign(&self.host.identity, cluster, session, grants);
        self.host.changed = true;
    }
}
