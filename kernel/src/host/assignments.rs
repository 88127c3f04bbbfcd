//! How a host checks and accepts its desired set.

use std::collections::BTreeSet;

use super::instance::{Instance, Want};
use super::{Admission, Host};
use crate::base::{NodeId, Signed};
use crate::io::Io;
use crate::model::{Assignment, Barred, Fence, Labels, Outcome, Profile, Refusal};
use crate::wire::Desired;

impl Host {
    pub(super) fn on_desired(&mut self, io: &mut Io, from: NodeId, signed: &Signed<Desired>) {
        let (Some(session), Some((cluster, _))) = (self.uplink.session_with(from), self.enrolment.cluster)
        else {
            return io.refuse(from, "assignments from a controller that does not lead");
        };
        let Some(desired) = signed.open(from, cluster) else {
            return io.refuse(from, "assignments with a bad signature, or for another cluster");
        };
        if desired.host != self.id || desired.session != session {
            return io.refuse(from, "assignments for another host or session");
        }
        // After a gap, the next heartbeat shows the leader that it must send everything.
        let have = self.enrolment.version;
        if desired.version <= have || desired.base.is_some_and(|base| base != have) {
            return io.refuse(from, "stale assignments");
        }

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
        self.take_duties(io, desired.volumes);
        for assignment in desired.run {
            if !self.instances.contains_key(&assignment.fence) {
                self.accept(io, assignment);
            }
        }
        (self.enrolment.version, self.enrolment.owed) = (desired.version, desired.owed);
        self.save_enrolment(io);
        // While the disk fails, only the oldest and the newest version matter.
        self.storing.truncate(1);
        self.storing.push((self.enrolment_ticket, desired.version));
    }

    /// The instances that it was told to run, and the assignments of those that are not over.
    pub(super) fn inventory(&self) -> (Vec<Fence>, Vec<Assignment>) {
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

    pub(super) fn forget_all(&mut self, io: &mut Io) {
        // If the old cluster is named again, it must send everything.
        (self.enrolment.version, self.enrolment.owed) = Default::default();
        self.save_enrolment(io);
        self.take_duties(io, Vec::new());
        for fence in self.instances.keys().copied().collect::<Vec<_>>() {
            self.retract(io, fence, Want::Forget);
        }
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
        io.templates.share(&mut assignment.template);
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
            Some(Refusal::Owner(crate::base::clip(&why, crate::limits::TEXT_BYTES)))
        }
    }
}
