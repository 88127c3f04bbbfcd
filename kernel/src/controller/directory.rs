//! Who is told of whom. Each host's instances put notices under topics, and follow other topics; a change
//! to a notice goes to the hosts that follow its topic, and to no others. None of it is stored.

use std::collections::{BTreeMap, BTreeSet};

use super::leader::Leader;
use super::proposals;
use crate::access::Credential;
use crate::api::{Endpoint, Health};
use crate::base::{Addr, Error, ErrorCode, Name, NodeId, Sealed};
use crate::io::Io;
use crate::ledger::{Ledger, Phase};
use crate::limits;
use crate::model::{Assignment, Fence, Notice, Ports, Tier, Topic};
use crate::wire::{Activity, Route, Routes, ToHost};

type Key = (Topic, Fence);

#[derive(Default)]
pub(super) struct Directory {
    routes: BTreeMap<Key, Route>,
    /// Only of hosts that have any.
    shares: BTreeMap<NodeId, Share>,
    followers: BTreeSet<(Interest, NodeId)>,
    /// Hosts whose share may be out of date.
    pub dirty: BTreeSet<NodeId>,
    /// Hosts that have yet to be sent a change.
    pub untold: BTreeSet<NodeId>,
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
}

impl Leader {
    pub fn flush_directory(&mut self, io: &mut Io, ledger: &Ledger) {
        while let Some(node) = self.directory.dirty.pop_first() {
            self.relist(io, ledger, node);
        }
        while let Some(node) = self.directory.untold.pop_first() {
            self.send_routes(io, ledger, node);
        }
    }

    fn relist(&mut self, io: &Io, ledger: &Ledger, node: NodeId) {
        let (share, routes) = self.share_of(io, ledger, node);
        let directory = &mut self.directory;
        let old = directory.shares.remove(&node).unwrap_or_default();
        let gone = old.keys.difference(&share.keys).map(|key| (key.clone(), Route::Gone));
        for (key, route) in gone.chain(routes) {
            let before = match route {
                Route::Gone => directory.routes.remove(&key),
                _ => directory.routes.insert(key.clone(), route.clone()),
            };
            for follower in
                directory.followers_of(&key.0).filter(|_| before.as_ref() != Some(&route)).collect::<Vec<_>>()
            {
                self.fleet.live(follower).into_iter().for_each(|live| live.routes.changed(key.clone()));
                directory.untold.insert(follower);
            }
        }
        if (&old.interests, old.ingress) != (&share.interests, share.ingress) {
            old.interests.into_iter().for_each(|interest| _ = directory.followers.remove(&(interest, node)));
            directory.followers.extend(share.interests.iter().map(|interest| (interest.clone(), node)));
            self.fleet.live(node).into_iter().for_each(|live| live.routes.restart());
            directory.untold.insert(node);
        }
        if !share.interests.is_empty() {
            directory.shares.insert(node, share);
        }
    }

    /// A host that is not trusted is told nothing, and nobody is told of it.
    fn share_of(&self, io: &Io, ledger: &Ledger, host: NodeId) -> (Share, BTreeMap<Key, Route>) {
        let (mut share, mut routes) = (Share::default(), BTreeMap::new());
        let row = ledger.nodes.get(&host).filter(|row| row.tier > Tier::Discovered);
        let (Some(_), Some(contact)) = (row, self.fleet.contacts.get(&host)) else {
            return (share, routes);
        };
        let machine = ledger.machine_of(host);
        let mut addrs = None;

        for (fence, instance) in ledger.instances_on(host).filter(|(_, instance)| !instance.is_ended()) {
            let (workload, template) = (&instance.workload, ledger.template_of(instance));
            let ingress = ledger.cluster.ingress.is(workload);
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
                })
            };

            let calls = template.calls().chain(ingress.then_some(Topic::Ingress));
            routes.extend(calls.map(|topic| ((topic, fence), notice(Vec::new(), Ports::new()))));
            let wanted = template
                .connects_to
                .iter()
                .map(|target| Interest::Topic(Topic::Instances(target.workload.clone())));
            share.interests.extend(wanted.chain(ingress.then_some(Interest::Everything)));
            share.ingress = share.ingress.or(ingress.then_some(ledger.cluster.ingress.designation));
            if template.ports.is_empty() {
                continue;
            }

            share.interests.extend([Topic::Callers(workload.clone()), Topic::Ingress].map(Interest::Topic));
            let serving = instance.phase == Phase::Active && contact.health != Health::Offline;
            let route = match contact.observed(fence) {
                Some((observed, _)) if serving && observed.activity == Activity::Ready => {
                    let addrs = addrs.get_or_insert_with(|| self.addresses(io, ledger, machine));
                    notice(addrs.clone(), template.exposed(&observed.ports))
                }
                None if serving && contact.seen.is_none() => Route::AsBefore,
                _ => notice(Vec::new(), Ports::new()),
            };
            routes.insert((Topic::Instances(workload.clone()), fence), route);
        }
        // A job calls, and serves nobody.
        for (fence, claim) in ledger.claims_on(host).filter(|(_, claim)| claim.stopping.is_none()) {
            let Assignment { workload, template, .. } = &claim.assignment;
            let notice = || Notice {
                workload: workload.clone(),
                replica: 0,
                host,
                machine,
                addrs: Vec::new(),
                ports: Ports::new(),
            };
            routes.extend(template.calls().map(|topic| ((topic, fence), Route::Listed(notice()))));
            share.interests.extend(
                template
                    .connects_to
                    .iter()
                    .map(|target| Interest::Topic(Topic::Instances(target.workload.clone()))),
            );
        }
        share.keys = routes.keys().cloned().collect();
        (share, routes)
    }

    /// Where others might dial a node, the likeliest first. An announcement, which anyone can make, is not passed on.
    pub fn addresses(&self, io: &Io, ledger: &Ledger, node: NodeId) -> Vec<Addr> {
        let contact = self.fleet.contacts.get(&node);
        let (advertised, listening) = match contact {
            _ if node == io.me => (io.addr.as_ref(), &io.listening[..]),
            Some(contact) => (contact.advertised.as_ref(), &contact.listening[..]),
            None => (None, &[][..]),
        };
        let seat = ledger.cluster.membership.seats.get(&node).and_then(|seat| seat.addr.as_ref());
        let mut addrs = Vec::new();
        for addr in advertised.into_iter().chain(io.links.dialled(node)).chain(seat).chain(listening) {
            if !addrs.contains(addr) && addrs.len() < limits::ADDRESSES {
                addrs.push(addr.clone());
            }
        }
        addrs
    }

    fn send_routes(&mut self, io: &mut Io, ledger: &Ledger, host: NodeId) {
        let directory = &mut self.directory;
        let Some(live) = self.fleet.live(host) else { return };
        let Some((base, changed)) = live.routes.next(io.now, io.can_reach(host), directory.sent + 1) else {
            return;
        };
        directory.sent += 1;
        let share = directory.shares.get(&host);

        let mut entries: BTreeMap<&Key, &Route> = match base {
            Some(_) => {
                changed.iter().map(|key| (key, directory.routes.get(key).unwrap_or(&Route::Gone))).collect()
            }
            None => share
                .into_iter()
                .flat_map(|share| &share.interests)
                .flat_map(|interest| directory.under(interest))
                .collect(),
        };
        let (all, mut bytes) = (entries.len(), 0);
        entries.retain(|_, route| {
            let Route::Listed(notice) = route else { return true };
            bytes += notice.weight();
            bytes <= limits::NOTICE_BYTES
        });
        if entries.len() < all {
            tracing::warn!(%host, told = entries.len(), all, "too many instances concern one host; it is not told of the rest");
        }

        let holder = ledger
            .cluster
            .ingress
            .holder
            .as_ref()
            .filter(|_| base.is_none() && share.is_some_and(|share| share.ingress.is_some()));
        let ingress = holder.and_then(|(workload, credential)| {
            let plain = ledger.data_key(&self.identity).ok()?.decrypt(Credential::PURPOSE, credential)?;
            Some((
                workload.clone(),
                Sealed::new(live.opener, Credential::PURPOSE, &plain, io.entropy.bytes()),
            ))
        });
        let entries = entries.into_iter().map(|(key, route)| (key.clone(), route.clone())).collect();
        io.tell_host(
            host,
            ToHost::Routes(Routes { session: live.session, base, number: directory.sent, entries, ingress }),
        );
    }

    pub fn resolve(&self, io: &Io, ledger: &Ledger, workload: &Name) -> Result<Vec<Endpoint>, Error> {
        if ledger.loaded(workload)?.templates.values().all(|template| template.ports.is_empty()) {
            let message =
                format!("`{workload}` names no port; give it one, as in ports = {{ http = \"auto\" }}");
            return Err(ErrorCode::NotFound.with(message));
        }
        let interest = Interest::Topic(Topic::Instances(workload.clone()));
        let listed = self.directory.under(&interest).filter_map(|((_, fence), route)| match route {
            Route::Listed(notice) => Some((*fence, notice)),
            Route::AsBefore | Route::Gone => None,
        });
        let (ready, age) = (Endpoint::all(listed), io.now - self.began);
        let unheard = self.directory.under(&interest).any(|(_, route)| *route == Route::AsBefore);
        if unheard && age < if ready.is_empty() { limits::LEADERLESS } else { limits::HEARTBEAT * 3 / 2 } {
            // The call is tried again, so that a change of leader does not look like an outage.
            return Err(if self.term > 0 {
                proposals::deposed()
            } else {
                ErrorCode::NoQuorum.with("only a leader knows which instances are ready")
            });
        }
        Ok(ready)
    }
}
