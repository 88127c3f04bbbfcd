//! From an assignment to an instance that can start: the host's own checks, and then its package, its secrets and its
//! volumes.

use std::collections::BTreeSet;

use super::Supervisor;
use super::instance::{Artifacts, Instance, State, Want};
use crate::base::{ClusterId, Instant, NodeId, clip};
use crate::host::Admission;
use crate::io::Io;
use crate::limits;
use crate::model::{
    Assignment, AttemptPhase, Barred, Exit, Fence, JobResult, Labels, Outcome, Profile, Refusal, Retry,
    SealedSecrets, Secrets, Session, VolumeAssignment, VolumeId, VolumeProgress,
};
use crate::port::{Cached, RuntimeCommand, Source};
use crate::wire::{Desired, ToController};

impl Supervisor {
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
            self.retract(io, fence, Want::Forget);
        }
        for fence in desired.keep {
            self.retract(io, fence, Want::Keep);
        }
        self.assign_volumes(io, desired.volumes);
        for assignment in desired.run {
            if !self.instances.contains_key(&assignment.fence) {
                self.accept(io, assignment);
            }
        }
    }

    pub fn forget_all(&mut self, io: &mut Io) {
        self.assign_volumes(io, Vec::new());
        for fence in self.instances.keys().copied().collect::<Vec<_>>() {
            self.retract(io, fence, Want::Forget);
        }
    }

    /// The instances that it was told to run, and the assignments of those that are not over.
    pub(crate) fn inventory(&self) -> (Vec<Fence>, Vec<Assignment>) {
        let wanted = || {
            self.instances
                .iter()
                .filter(|(_, instance)| instance.stored.want == Want::Run && !instance.stored.job)
        };
        (
            wanted().map(|(fence, _)| *fence).collect(),
            wanted().filter_map(|(_, i)| i.assignment().cloned()).collect(),
        )
    }

    fn retract(&mut self, io: &mut Io, fence: Fence, want: Want) {
        if let Some(instance) = self.instances.get_mut(&fence).filter(|instance| instance.stored.want < want)
        {
            instance.stored.want = want;
            // Such a record is about to be deleted, in the same batch as the desired set.
            if !(want == Want::Forget
                && instance.stored.job
                && !instance.stored.process
                && instance.assignment().is_none())
            {
                instance.save(io, self.id);
            }
            self.advance(io, fence);
        }
    }

    fn accept(&mut self, io: &mut Io, mut assignment: Assignment) {
        self.templates.share(&mut assignment.template);
        let fence = assignment.fence;
        self.archive.remove(&fence);
        let refusal = self.refusal(&assignment);
        match &refusal {
            Some(refusal) => tracing::info!(workload = %assignment.workload, %fence, %refusal, "refused"),
            None => self.usage.add(assignment.reservation()),
        }
        let mut instance = Instance::new(assignment, refusal.map(Outcome::Refused));
        instance.save(io, self.id);
        instance.accepted = instance.written;
        self.instances.insert(fence, Box::new(instance));
        self.advance(io, fence);
    }

    fn refusal(&self, assignment: &Assignment) -> Option<Refusal> {
        let template = &assignment.template;
        let me = Profile { name: &self.facts.name, facts: &self.facts, labels: &Labels::new() };
        let mut rules = template.placement.require.iter().filter(|rule| rule.is_about_the_machine());
        if !self.facts.runtimes.contains(&template.runtime) {
            Some(Refusal::Runtime(template.runtime.clone()))
        } else if let Some(rule) = rules.find(|rule| !rule.holds(me)) {
            Some(Refusal::Rule(rule.to_string()))
        } else if template.package.as_ref().is_some_and(|package| package.check().is_err()) {
            Some(Refusal::Barred(Barred::Unsigned))
        } else if let Some(why) = template.barred_from(&self.facts) {
            Some(Refusal::Barred(why))
        } else if let Some(shortfall) = self.usage.shortfall_of(&self.facts, assignment.reservation()) {
            Some(Refusal::Room(shortfall))
        } else {
            let why = self.admit.as_ref()?(&Admission(assignment)).err()?;
            Some(Refusal::Owner(clip(&why, limits::TEXT_BYTES)))
        }
    }

    fn controllers(&self, io: &Io) -> Vec<NodeId> {
        io.membership
            .membership()
            .map_or_else(|| self.named.clone(), |membership| membership.members.keys().copied().collect())
    }

    pub(super) fn supply(&mut self, io: &mut Io, fence: Fence) {
        let instance = self.instances.get_mut(&fence).expect("the caller found it");
        let assignment = instance.assignment().expect("it lacks supplies").clone();
        instance.artifacts = Artifacts::Asked;
        instance.has_files = true;
        if assignment.blobs().next().is_some() {
            instance.begin_phase(io.now, AttemptPhase::Download);
        }
        if let Some(package) = package(&assignment) {
            self.cache.on_needed(package);
            self.trim_cache(io);
        }
        // Any controller will do. Each host starts with another, and with one that it is connected to.
        let mut controllers = self.controllers(io);
        let turn = usize::from(self.id.as_bytes()[0]) % controllers.len().max(1);
        controllers.rotate_left(turn);
        controllers.sort_by_key(|node| (*node != io.me, !io.can_reach(*node)));
        let addr = |node| io.membership.membership()?.members.get(&node)?.addr.clone();
        let sources = controllers.into_iter().map(|node| Source {
            node,
            addrs: addr(node).into_iter().collect(),
            fence: Some(fence),
        });
        let command = RuntimeCommand::Supply { assignment, sources: sources.collect() };
        self.command(io, command);
    }

    pub(super) fn trim_cache(&mut self, io: &mut Io) {
        let in_use =
            || self.instances.values().filter_map(|instance| package(instance.assignment()?)).collect();
        for evicted in self.cache.trim(self.facts.code.cache, in_use) {
            self.command(io, RuntimeCommand::Evict(evicted));
        }
    }

    pub(super) fn on_supplied(&mut self, io: &mut Io, fence: Fence, result: Result<(), String>) {
        let waits = |instance: &&mut Box<Instance>| {
            instance.artifacts == Artifacts::Asked && matches!(instance.state, State::Idle { .. })
        };
        let Some(instance) = self.instances.get_mut(&fence).filter(waits) else { return };
        let Some(package) = instance.assignment().map(package) else { return };
        instance.end_phase(io.now);
        instance.artifacts = if result.is_ok() { Artifacts::There } else { Artifacts::Unasked };
        match result.map_err(|why| Exit::failed(&why)) {
            Ok(()) => {
                if let Some(package) = package {
                    self.cache.on_whole(package);
                }
            }
            Err(exit) if instance.stored.job => {
                self.end_claim(io, fence, exit, JobResult { retry: Retry::Passing, ..JobResult::default() })
            }
            Err(exit) => self.ended_run(io, fence, exit),
        }
        self.advance(io, fence);
    }

    pub(super) fn await_secrets(&mut self, io: &Io, fence: Fence) {
        self.instances
            .get_mut(&fence)
            .expect("the caller found it")
            .begin_phase(io.now, AttemptPhase::Secret);
        self.secret_requests.add(io.now, fence);
    }

    pub fn wants_secrets(&self, now: Instant) -> bool {
        self.secret_requests.is_due(now)
    }

    /// What to send with the next heartbeat.
    pub fn secrets_needed(&mut self, now: Instant, session: Session) -> Option<ToController> {
        let lacks =
            |fence: &Fence| self.instances.get(fence).is_some_and(|instance| instance.lacks_secrets());
        self.secret_requests.poll(now, session, lacks)
    }

    pub(crate) fn on_secrets(&mut self, io: &mut Io, grants: Vec<(Fence, Result<SealedSecrets, String>)>) {
        for (fence, grant) in grants {
            let waits = |instance: &&mut Box<Instance>| {
                instance.lacks_secrets() && matches!(instance.state, State::Idle { .. })
            };
            let Some(instance) = self.instances.get_mut(&fence).filter(waits) else { continue };
            match grant {
                Ok(sealed) if sealed.open(&self.identity, fence).is_some() => {
                    instance.stored.secrets = Some(sealed);
                    // Whatever has started can start again after a reboot, with no leader in reach. A claim cannot.
                    if !instance.stored.job {
                        instance.save(io, self.id);
                        instance.accepted = instance.written;
                    }
                }
                Ok(_) => continue,
                Err(why) => {
                    self.end(io, fence, Outcome::Refused(Refusal::Withheld(clip(&why, limits::TEXT_BYTES))))
                }
            }
            self.secret_requests.on_answer(io.now);
            self.advance(io, fence);
        }
    }

    pub(super) fn open_secrets(&self, instance: &Instance) -> Secrets {
        instance
            .stored
            .secrets
            .as_ref()
            .and_then(|sealed| sealed.open(&self.identity, instance.fence))
            .unwrap_or_default()
    }

    fn assign_volumes(&mut self, io: &mut Io, assigned: Vec<VolumeAssignment>) {
        if self.volumes.assign(io, assigned) {
            io.links.review(self.controllers(io));
            self.changed = true;
        }
    }

    pub(super) fn on_volume(&mut self, io: &mut Io, id: VolumeId, fence: u64, progress: VolumeProgress) {
        if self.volumes.on_progress(io, id, fence, progress) {
            self.changed = true;
            self.advance_writers(io);
        }
    }

    /// The leader has confirmed these grants since it heard that the copies are whole.
    pub fn sign_for_volumes(&mut self, cluster: ClusterId, session: Session, grants: &[(VolumeId, u64)]) {
        self.volumes.sign(&self.identity, cluster, session, grants);
        self.changed = true;
    }

    /// Those that were waiting for a volume, or for its last writer, may be able to start.
    pub(super) fn advance_writers(&mut self, io: &Io) {
        if self.volumes.is_empty() {
            return;
        }
        for instance in
            self.instances.values().filter(|instance| matches!(instance.state, State::Idle { .. }))
        {
            if instance.assignment().is_some_and(|assignment| !assignment.template.volumes.is_empty()) {
                self.timers.set(instance.fence, io.now);
            }
        }
    }

    /// The assignments of an instance's volumes, of those that it may write to.
    fn volumes_of(&self, instance: &Instance) -> impl Iterator<Item = &VolumeAssignment> {
        self.volumes.writable().filter(|assignment| {
            instance.assignment().is_some_and(|a| a.template.volumes.contains(&assignment.name))
        })
    }

    pub(super) fn has_its_volumes(&self, instance: &Instance) -> bool {
        let named = instance.assignment().map_or(0, |assignment| assignment.template.volumes.len());
        let is_free = |assignment: &&VolumeAssignment| {
            self.instances.values().all(|other| other.fence == instance.fence || !other.may_write(assignment))
        };
        named == 0 || self.volumes_of(instance).filter(is_free).count() == named
    }
}

fn package(assignment: &Assignment) -> Option<Cached> {
    assignment.template.package.as_deref().map(Cached::from)
}
