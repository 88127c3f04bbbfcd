//! What a host has been told of other instances, and the [`Access`] that it makes of that and of its own.
//!
//! None of it is stored. It outlasts the loss of the leader, and after a restart without one, the host's
//! instances reach only each other.

use std::collections::BTreeMap;
use std::sync::Arc;

use super::Host;
use super::instance::State;
use crate::access::{Access, Credential, Tenant};
use crate::base::Name;
use crate::io::Io;
use crate::model::{Fence, Notice, Notices, Topic};
use crate::port::Effect;
use crate::wire::{Route, Routes};

#[derive(Default)]
pub(super) struct Neighbours {
    /// Of the present session's latest `Routes`.
    pub number: u64,
    told: Option<Arc<Notices>>,
    ingress: Option<(Name, Credential)>,
    published: Arc<Access>,
}

impl Host {
    pub(super) fn on_routes(&mut self, routes: Routes) {
        let known = &mut self.neighbours;
        // After a gap, the next heartbeat shows the leader that it must send everything.
        if routes.number <= known.number || routes.base.is_some_and(|base| base != known.number) {
            return;
        }
        known.number = routes.number;
        let told = known.told.get_or_insert_default();
        let before = routes.base.is_none().then(|| std::mem::take(told));
        let notices = Arc::make_mut(told);
        for (key, route) in routes.entries {
            match route {
                Route::Listed(notice) => drop(notices.insert(key, notice)),
                Route::AsBefore => notices
                    .extend(before.as_ref().and_then(|old| old.get(&key)).map(|old| (key, old.clone()))),
                Route::Gone => drop(notices.remove(&key)),
            }
        }
        if before.is_some() {
            known.ingress = routes.ingress.and_then(|(workload, sealed)| {
                Some((workload, Credential::new(&sealed.open(&self.identity.opener(), Credential::PURPOSE)?)))
            });
        }
        self.uplink.touch();
    }

    /// It has no right to any of it.
    pub(super) fn forget_routes(&mut self) {
        (self.neighbours.told, self.neighbours.ingress) = (Some(Arc::default()), None);
        self.uplink.touch();
    }

    /// Whether others may want to reach it.
    pub fn serves(&self) -> bool {
        !self.uplink.rebuffed
            && (self.volumes.lends()
                || self.neighbours.published.tenants.values().any(|tenant| !tenant.template.ports.is_empty()))
    }

    pub(super) fn publish_access(&mut self, io: &mut Io) {
        let ingress = self.neighbours.ingress.clone();
        let mut tenants = BTreeMap::new();
        for (fence, instance) in &self.instances {
            let Some(assignment) = instance.assignment() else { continue };
            let is_ingress = ingress.as_ref().is_some_and(|(name, _)| *name == assignment.workload);
            // A job only calls, and must not pass for the ingress by taking its name.
            let concerned = match instance.stored.job {
                true => !assignment.template.connects_to.is_empty() && !is_ingress,
                false => assignment.template.is_connected() || is_ingress,
            };
            if concerned {
                let tenant = Tenant {
                    workload: assignment.workload.clone(),
                    replica: assignment.replica,
                    template: assignment.template.clone(),
                    ports: instance.ports.clone(),
                    ready: matches!(&instance.state, State::Running { checks, .. } if checks.unready().is_none()),
                };
                tenants.insert(*fence, tenant);
            }
        }
        let access = match tenants.is_empty() {
            true => Access::default(),
            false => Access {
                controllers: self.controllers(io).into_iter().collect(),
                notices: self
                    .neighbours
                    .told
                    .clone()
                    .unwrap_or_else(|| Arc::new(self.own_notices(io, &tenants))),
                tenants,
                ingress,
            },
        };
        if access != *self.neighbours.published {
            let served = self.serves();
            self.neighbours.published = Arc::new(access);
            io.effects.push_back(Effect::Access { host: self.id, access: self.neighbours.published.clone() });
            if served != self.serves() {
                io.reviews.extend(self.controllers(io));
            }
        }
    }

    fn own_notices(&self, io: &Io, tenants: &BTreeMap<Fence, Tenant>) -> Notices {
        let mut notices = Notices::new();
        for (fence, Tenant { workload, replica, template, ports, ready }) in tenants {
            let ports = if *ready { template.exposed(ports) } else { Default::default() };
            let serving = (!template.ports.is_empty() && !template.is_job())
                .then(|| Topic::Instances(workload.clone()));
            let notice = Notice {
                workload: workload.clone(),
                replica: *replica,
                host: self.id,
                machine: io.me,
                addrs: Vec::new(),
                ports,
            };
            notices.extend(template.calls().chain(serving).map(|topic| ((topic, *fence), notice.clone())));
        }
        notices
    }
}
