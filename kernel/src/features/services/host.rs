//! What a host has been told of other instances, and the [`Access`] that it makes of that and of its own.
//!
//! None of it is stored. It outlasts the loss of the leader, and after a restart without one, the host's
//! instances reach only each other.

use std::collections::{BTreeMap, BTreeSet};
use std::sync::Arc;

use crate::access::{Access, Credential, Tenant};
use crate::base::{Identity, Name, NodeId};
use crate::io::Io;
use crate::limits;
use crate::model::{Assignment, Fence, Notice, Notices, Ports, RuntimeKind, Topic};
use crate::port::Effect;
use crate::wire::{Route, Routes};

#[derive(Default)]
pub(crate) struct Neighbours {
    /// Of the present session's latest `Routes`.
    number: u64,
    told: Option<Arc<Notices>>,
    ingress: Option<(Name, Credential)>,
    published: Arc<Access>,
    /// The workloads that the node's own application has asked about.
    follows: BTreeSet<Name>,
}

impl Neighbours {
    /// Says whether that is news.
    pub fn follow(&mut self, workload: &Name) -> bool {
        self.follows.len() < limits::FOLLOWED && self.follows.insert(workload.clone())
    }

    pub fn follows(&self) -> Option<BTreeSet<Name>> {
        Some(self.follows.clone()).filter(|names| !names.is_empty())
    }

    pub fn number(&self) -> u64 {
        self.number
    }

    pub fn told(&self) -> Option<Arc<Notices>> {
        self.told.clone()
    }

    pub fn on_new_session(&mut self) {
        self.number = 0;
    }

    /// Says whether it was news.
    pub fn on_routes(&mut self, identity: &Identity, routes: Routes) -> bool {
        // After a gap, the next heartbeat shows the leader that it must send everything.
        if routes.number <= self.number || routes.base.is_some_and(|base| base != self.number) {
            return false;
        }
        self.number = routes.number;
        let told = self.told.get_or_insert_default();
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
            self.ingress = routes.ingress.and_then(|(workload, sealed)| {
                Some((workload, Credential::new(&sealed.open(&identity.opener(), Credential::PURPOSE)?)))
            });
        }
        true
    }

    /// The host has no right to any of it.
    pub fn forget(&mut self) {
        self.told = Some(Arc::default());
        self.ingress = None;
    }

    /// Whether others may want to reach an instance here.
    pub fn serves(&self) -> bool {
        self.published.tenants.values().any(|tenant| !tenant.template.ports.is_empty())
    }

    /// Tells the driver if what streams are judged by has changed. Each assignment comes with its ports, and with whether
    /// it is ready.
    pub fn publish<'a>(
        &mut self,
        io: &mut Io,
        host: NodeId,
        controllers: impl FnOnce(&Io) -> Vec<NodeId>,
        assigned: impl Iterator<Item = (&'a Assignment, &'a Ports, bool)>,
    ) {
        let mut tenants = BTreeMap::new();
        // Only a controller may have a command run beside one.
        let mut has_a_process = false;
        for (Assignment { fence, workload, replica, template, attempt, .. }, ports, ready) in assigned {
            has_a_process |= attempt.is_none() && template.runtime == RuntimeKind::Process;
            let is_ingress = self.ingress.as_ref().is_some_and(|(name, _)| name == workload);
            // A job only calls, and must not pass for the ingress by taking its name.
            let concerned = match attempt {
                Some(_) => !template.connects_to.is_empty() && !is_ingress,
                None => template.is_connected() || is_ingress,
            };
            if concerned {
                tenants.insert(
                    *fence,
                    Tenant {
                        workload: workload.clone(),
                        replica: *replica,
                        template: template.clone(),
                        ports: ports.clone(),
                        ready,
                    },
                );
            }
        }
        let access = match tenants.is_empty() && self.follows.is_empty() {
            true if has_a_process => {
                Access { controllers: controllers(io).into_iter().collect(), ..Access::default() }
            }
            true => Access::default(),
            false => Access {
                controllers: controllers(io).into_iter().collect(),
                notices: self.told.clone().unwrap_or_else(|| Arc::new(own_notices(io, host, &tenants))),
                tenants,
                ingress: self.ingress.clone(),
            },
        };
        if access != *self.published {
            self.published = Arc::new(access);
            io.push(Effect::Access { host, access: self.published.clone() });
        }
    }
}

fn own_notices(io: &Io, host: NodeId, tenants: &BTreeMap<Fence, Tenant>) -> Notices {
    let mut notices = Notices::new();
    for (fence, Tenant { workload, replica, template, ports, ready }) in tenants {
        let ports = if *ready { template.exposed(ports) } else { Default::default() };
        let serving =
            (!template.ports.is_empty() && !template.is_job()).then(|| Topic::Instances(workload.clone()));
        let notice = Notice {
            workload: workload.clone(),
            replica: *replica,
            host,
            machine: io.me,
            addrs: Vec::new(),
            ports,
            shards: template.shards,
        };
        notices.extend(template.calls().chain(serving).map(|topic| ((topic, *fence), notice.clone())));
    }
    notices
}
