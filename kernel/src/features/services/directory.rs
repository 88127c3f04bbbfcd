//! Who is told of whom. Each host's instances put notices under topics, and follow other topics; a change
//! to a notice goes to the hosts that follow its topic, and to no others. None of it is stored.

use std::collections::{BTreeMap, BTreeSet};

use super::ingress::Ingress;
use crate::access::Credential;
use crate::api::{Endpoint, Health};
use crate::base::{Error, ErrorCode, Identity, Name, NodeId, Sealed};
use crate::cluster::{ClusterView, Fleet, NodeKind, Nodes, deposed};
use crate::features::jobs::Jobs;
use crate::features::workloads::{Instances, Phase, Workloads};
use crate::io::Io;
use crate::limits;
use crate::model::{Assignment, Fence, Notice, Ports, Presence, Tier, Topic};
use crate::wire::{Activity, Route, Routes, ToHost};

type Key = (Topic, Fence);

/// What the directory reads.
#[derive(Clone, Copy)]
pub(crate) struct ServiceView<'a> {
    pub core: ClusterView<'a>,
    pub nodes: &'a Nodes,
    pub workloads: &'a Workloads,
    pub instances: &'a Instances,
    pub jobs: &'a Jobs,
    pub ingress: &'a Ingress,
}

#[derive(Default)]
pub(crate) struct Directory {
    routes: BTreeMap<Key, Route>,
    /// Only of hosts that have any.
    shares: BTreeMap<NodeId, Share>,
    followers: BTreeSet<(Interest, NodeId)>,
    /// Hosts whose share may be out of date.
    dirty: BTreeSet<NodeId>,
    /// Hosts that have yet to be sent a change.
    untold: BTreeSet<NodeId>,
    sent: u64,
}

#[derive(Clone, PartialEq, Eq, PartialOrd, Ord)]
enum Interest {
    Topic(Topic),
    /// The instances of every workload.
    Everything,
}

/// One host's part in the directory.
#[derive(Default)]
struct Share {
    keys: BTreeSet<Key>,
    interests: BTreeSet<Interest>,
    /// The designation, if it runs the ingress.
    ingress: Option<u64>,
}

impl Directory {
    /// The host's share may be out of date.
    pub fn touch(&mut self, host: NodeId) {
        self.dirty.insert(host);
    }

    /// The host has a new session, or has missed something.
    pub fn resend(&mut self, host: NodeId) {
        self.untold.insert(host);
    }

    fn under(&self, interest: &Interest) -> impl Iterator<Item = (&Key, &Route)> {
        let first = match interest {
            Interest::Topic(topic) => topic.clone(),
            // No name sorts before this, and no topic after `Instances`.
            Interest::Everything => Topic::Instances(Name::lossy("0")),
        };
        let within = move |topic: &Topic| !matches!(interest, Interest::Topic(only) if only != topic);
        self.routes.range((first, Fence::new(0))..).take_while(move |((topic, _), _)| within(topic))
    }

    fn followers_of(&self, topic: &Topic) -> impl Iterator<Item = NodeId> {
        let broad = matches!(topic, Topic::Instances(_)).then_some(Interest::Everything);
        broad.into_iter().chain([Interest::Topic(topic.clone())]).flat_map(|interest| {
            let from = self.followers.range((interest.clone(), NodeId::LEAST)..);
            from.take_while(move |(other, _)| *other == interest).map(|(_, node)| *node)
        })
    }

    /// The trusted hosts with an instance that others may connect to.
    pub fn servers(&self) -> impl Iterator<Item = NodeId> {
        self.followers_of(&Topic::Ingress)
    }

    pub fn len(&self) -> usize {
        self.routes.len() + self.shares.len()
    }

    pub fn flush(&mut self, io: &mut Io, view: ServiceView, fleet: &mut Fleet, identity: &Identity) {
        while let Some(node) = self.dirty.pop_first() {
            self.relist(io, view, fleet, node);
        }
        while let Some(node) = self.untold.pop_first() {
            self.send_routes(io, view, fleet, identity, node);
        }
    }

    fn relist(&mut self, io: &Io, view: ServiceView, fleet: &mut Fleet, node: NodeId) {
        let (share, routes) = share_of(io, view, fleet, node);

        let old = self.shares.remove(&node).unwrap_or_default();
        let gone = old.keys.difference(&share.keys).map(|key| (key.clone(), Route::Gone));
        for (key, route) in gone.chain(routes) {
            let before = match route {
                Route::Gone => self.routes.remove(&key),
                _ => self.routes.insert(key.clone(), route.clone()),
            };
            for follower in
                self.followers_of(&key.0).filter(|_| before.as_ref() != Some(&route)).collect::<Vec<_>>()
            {
                if let Some(live) = fleet.live(follower) {
                    live.routes.changed(key.clone());
                }
                self.untold.insert(follower);
            }
        }
        if (&old.interests, old.ingress) != (&share.interests, share.ingress) {
            for interest in old.interests {
                self.followers.remove(&(interest, node));
            }
            self.followers.extend(share.interests.iter().map(|interest| (interest.clone(), node)));
            if let Some(live) = fleet.live(node) {
                live.routes.restart();
            }
            self.untold.insert(node);
        }
        if !share.interests.is_empty() {
            self.shares.insert(node, share);
        }
    }

    fn send_routes(
        &mut self,
        io: &mut Io,
        view: ServiceView,
        fleet: &mut Fleet,
        identity: &Identity,
        host: NodeId,
    ) {
        let Some(live) = fleet.live(host) else { return };
        let Some((base, changed)) = live.routes.next(io.now, io.can_reach(host), self.sent + 1) else {
            return;
        };
        self.sent += 1;
        let share = self.shares.get(&host);

        let mut entries: BTreeMap<&Key, &Route> = match base {
            Some(_) => {
                changed.iter().map(|key| (key, self.routes.get(key).unwrap_or(&Route::Gone))).collect()
            }
            None => share
                .into_iter()
                .flat_map(|share| &share.interests)
                .flat_map(|interest| self.under(interest))
                .collect(),
        };
        let all = entries.len();
        let mut bytes = 0;
        entries.retain(|_, route| {
            let Route::Listed(notice) = route else { return true };
            bytes += notice.weight();
            bytes <= limits::NOTICE_BYTES
        });
        if entries.len() < all {
            tracing::warn!(%host, told = entries.len(), all, "too many instances concern one host; it is not told of the rest");
        }

        let holder = view
            .ingress
            .holder
            .as_ref()
            .filter(|_| base.is_none() && share.is_some_and(|share| share.ingress.is_some()));
        let ingress = holder.and_then(|(workload, credential)| {
            let plain = view.core.vault.data_key(identity).ok()?.decrypt(Credential::PURPOSE, credential)?;
            Some((
                workload.clone(),
                Sealed::new(live.opener, Credential::PURPOSE, &plain, io.entropy.bytes()),
            ))
        });
        let entries = entries.into_iter().map(|(key, route)| (key.clone(), route.clone())).collect();
        io.tell_host(
            host,
            ToHost::Routes(Routes { session: live.session, base, number: self.sent, entries, ingress }),
        );
    }

    /// Without a leader, it can tell only that nothing runs.
    pub fn resolve(
        &self,
        io: &Io,
        view: ServiceView,
        fleet: &Fleet,
        leads: bool,
        workload: &Name,
    ) -> Result<Vec<Endpoint>, Error> {
        if view.workloads.loaded(workload)?.templates.values().all(|template| template.ports.is_empty()) {
            let message = format!(
                "`{workload}` names no port, and runs no actors; give it a port, as in ports = {{ http = \"auto\" }}"
            );
            return Err(ErrorCode::NotFound.with(message));
        }
        if !leads && view.instances.of(workload).any(|(_, row)| row.phase == Phase::Active) {
            return Err(ErrorCode::NoQuorum.with("only a leader knows which instances are ready"));
        }
        let interest = Interest::Topic(Topic::Instances(workload.clone()));
        let listed = self.under(&interest).filter_map(|((_, fence), route)| match route {
            Route::Listed(notice) => Some((*fence, notice)),
            Route::AsBefore | Route::Gone => None,
        });
        let ready = Endpoint::all(listed);
        let age = io.now - fleet.began();
        let unheard = self.under(&interest).any(|(_, route)| *route == Route::AsBefore);
        if unheard && age < if ready.is_empty() { limits::LEADERLESS } else { limits::HEARTBEAT * 3 / 2 } {
            // The call is tried again, so that a change of leader does not look like an outage.
            return Err(deposed());
        }
        Ok(ready)
    }
}

/// A host that is not trusted is told nothing, and nobody is told of it.
fn share_of(io: &Io, view: ServiceView, fleet: &Fleet, host: NodeId) -> (Share, BTreeMap<Key, Route>) {
    let mut share = Share::default();
    let mut routes = BTreeMap::new();
    let row = view.nodes.get(&host).filter(|row| row.tier > Tier::Discovered);
    let (Some(row), Some(contact)) = (row, fleet.get(&host)) else {
        return (share, routes);
    };
    let machine = view.nodes.machine_of(host);
    let mut addrs = None;

    for (fence, instance) in view.instances.on(host).filter(|(_, instance)| !instance.is_ended()) {
        let workload = &instance.workload;
        let template = view.workloads.template_of(instance);
        let ingress = view.ingress.is(workload);
        if !template.is_connected() && !ingress {
            continue;
        }
        let notice = |addrs, ports| {
            Route::Listed(Notice {
                workload: workload.clone(),
                replica: instance.replica,
                host,
                machine,
                addrs,
                ports,
                shards: template.shards,
            })
        };

        let calls = template.calls().chain(ingress.then_some(Topic::Ingress));
        routes.extend(calls.map(|topic| ((topic, fence), notice(Vec::new(), Ports::new()))));
        let wanted = template
            .connects_to
            .iter()
            .map(|target| Interest::Topic(Topic::Instances(target.workload.clone())));
        share.interests.extend(wanted.chain(ingress.then_some(Interest::Everything)));
        share.ingress = share.ingress.or(ingress.then_some(view.ingress.designation));
        if template.ports.is_empty() {
            continue;
        }

        share.interests.extend([Topic::Callers(workload.clone()), Topic::Ingress].map(Interest::Topic));
        // Streams pass through the node, so one that restarts takes its instances out of the routes first.
        let serving = instance.phase == Phase::Active
            && !matches!(row.presence, Presence::Restarting { .. })
            && (contact.health != Health::Offline
                || contact.awaits_upgrade_until().is_some_and(|until| io.now < until));
        let route = match contact.observed(fence) {
            Some((observed, _)) if serving && observed.activity == Activity::Ready => {
                let addrs = addrs.get_or_insert_with(|| fleet.addresses(io, view.core, machine));
                notice(addrs.clone(), template.exposed(&observed.ports))
            }
            None if serving && contact.seen.is_none() => Route::AsBefore,
            _ => notice(Vec::new(), Ports::new()),
        };
        routes.insert((Topic::Instances(workload.clone()), fence), route);
    }
    // A job calls, and serves nobody.
    for (fence, claim) in view.jobs.claims_on(host).filter(|(_, claim)| claim.stopping.is_none()) {
        let Assignment { workload, template, .. } = &claim.assignment;
        let notice = || Notice {
            workload: workload.clone(),
            replica: 0,
            host,
            machine,
            addrs: Vec::new(),
            ports: Ports::new(),
            shards: None,
        };
        routes.extend(template.calls().map(|topic| ((topic, fence), Route::Listed(notice()))));
        share.interests.extend(
            template
                .connects_to
                .iter()
                .map(|target| Interest::Topic(Topic::Instances(target.workload.clone()))),
        );
    }
    // A controller may reach anything as it is. A member is listed as a caller, under a fence that no instance has.
    let is_controller = row.kind == NodeKind::Controller;
    for workload in
        contact.seen.iter().flat_map(|seen| &seen.follows).filter(|_| is_controller || row.is_member())
    {
        share.interests.insert(Interest::Topic(Topic::Instances(workload.clone())));
        if let Some(ordinal) = row.ordinal.filter(|_| !is_controller) {
            let notice = Notice {
                workload: row.name.clone(),
                replica: 0,
                host,
                machine,
                addrs: Vec::new(),
                ports: Ports::new(),
                shards: None,
            };
            routes.insert(
                (Topic::Callers(workload.clone()), Notice::fence_of_node(ordinal)),
                Route::Listed(notice),
            );
        }
    }
    share.keys = routes.keys().cloned().collect();
    (share, routes)
}
