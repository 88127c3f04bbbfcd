//! Making the job that has to succeed before a new revision starts.

use std::sync::Arc;

use super::{Before, JobKind, Order, Payload, RuntimeKind, Spec, Submission};

impl Before {
    /// The job for the workload as it is declared. It is tried once, since few migrations are safe to repeat.
    pub fn job(&self, spec: &Spec) -> Submission {
        let mut spec = spec.clone();
        let template = spec.template_mut();
        template.args = self.command.clone();
        template.exclusive = false;
        template.lease = None;
        template.shards = None;
        template.readiness = None;
        template.liveness = None;
        // The instances that run meanwhile have the volumes and the port numbers.
        template.volumes.clear();
        for number in template.ports.values_mut() {
            *number = None;
        }
        template.placement.spread = None;
        template.placement.spread_group = None;
        template.placement.apart_from.clear();
        if let Some(handler) = &self.handler {
            template.set_runtime(handler.clone());
        } else if let Some(settings) = &mut template.process {
            settings.own_command = template.package.is_some() || settings.container.is_some();
            if let Some(container) = &mut settings.container {
                container.volume_paths.clear();
                container.published.clear();
            }
        }
        let (kind, order) = JobKind::of(spec);
        let input =
            if self.handler.is_some() { Payload::Inline(b"null"[..].into()) } else { Payload::default() };
        Submission { kind, orders: vec![Order { input, attempts: Some(1), timeout: self.timeout, ..order }] }
    }

    /// The same, with the right to the secrets that are limited to the workload. No caller can submit that.
    pub(crate) fn trusted_job(&self, spec: &Spec) -> Submission {
        let mut job = self.job(spec);
        Arc::make_mut(&mut job.kind.template).precedes_update = Some(true);
        job
    }

    pub(super) fn problems(&self, spec: &Spec) -> Vec<String> {
        match (&self.handler, spec.template.runtime == RuntimeKind::Process) {
            (None, false) => return vec!["only a process has a command; give the `type` of a job".into()],
            (Some(_), true) => return vec!["a process runs a `command` there, and no `type`".into()],
            (Some(_), false) if !self.command.is_empty() => {
                return vec!["give only one of `command` and `type`".into()];
            }
            _ => {}
        }
        let Submission { kind, orders } = self.job(spec);
        let problems = kind.template_for(&orders[0]).job_problems().into_iter().chain(orders[0].problems());
        problems.map(|(_, why)| why).collect()
    }
}
