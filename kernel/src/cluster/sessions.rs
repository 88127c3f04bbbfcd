//! The leader's side of a session with a host: greetings, descriptions, heartbeats and reports.
//!
//! Several processes could hold one key. The links tell twins from a reboot, and the ledger records the site that the
//! leader works with, so that the choice and its consequences outlast the leader.

use std::time::Duration;

use super::contact::{Live, Seen};
use super::delivery::Delivery;
use super::fleet::{Fleet, News};
use super::nodes::{NodeKind, Nodes};
use super::view::ClusterView;
use crate::api::Health;
use crate::base::{Addr, Error, ErrorCode, Instant, NodeId, Signed, Site, clip};
use crate::io::Io;
use crate::limits;
use crate::model::{Fence, Hold, Holdings, JobResult, Presence, Tier, Version};
use crate::wire::{Ack, Activity, Description, Heartbeat, Observed, Report, ToHost};

/// How long a new leader gives the recorded site to connect, before it takes another for a reboot.
const FIRST_CALL: Duration = Duration::from_millis(1500);

/// A conflict that comes back within this time is the same one. A known twin waits as long to take over.
const EPISODE: Duration = Duration::from_secs(60);

/// What is left to do about a heartbeat that belongs to a session.
pub(crate) struct Beat {
    /// If it is new.
    pub report: Option<Report>,
    pub wants_lease: bool,
    pub missed_routes: bool,
}

impl Fleet {
    pub fn on_knock(&mut self, io: &mut Io, view: ClusterView, from: NodeId, membership: Version) {
        self.contact(io.now, view.nodes, from).membership = membership;
        self.greet(io, view, from);
    }

    pub fn greet(&mut self, io: &mut Io, view: ClusterView, node: NodeId) {
        self.contact(io.now, view.nodes, node);
        if view.nodes.is_revoked(node) {
            return io.tell_host(node, ToHost::Revoked(node));
        }
        if self.holds_off(io, view, node) {
            return;
        }
        let contact = self.contact(io.now, view.nodes, node);
        let nonce = *contact.offer.get_or_insert_with(|| io.entropy.u64());
        let chain = view.chain_after(std::mem::take(&mut contact.membership));
        let leadership = view.cluster.leadership.began;
        let recovery = view.controllers.membership.recovery;
        io.tell_host(node, ToHost::Hello { leadership, recovery, nonce, chain });
        self.assess(io, view, node);
    }

    /// A host that does not know this controller yet never knocks, and a greeting on the next connection would be
    /// as unreadable as the last.
    pub fn on_misread(&mut self, io: &mut Io, view: ClusterView, node: NodeId) {
        if self.contacts.get(&node).is_some_and(|contact| !contact.is_heard()) {
            self.greet(io, view, node);
        }
    }

    pub fn on_not_enrolled(&mut self, io: &mut Io, view: ClusterView, from: NodeId) {
        // A controller without a host says so too.
        if view.controllers.membership.members.contains_key(&from)
            && self.get(&from).is_some_and(|contact| contact.pinged_until.is_some())
        {
            return;
        }
        let recovered =
            ". If it saw this controller removed before the recovery, run `moorline id --reset` there first";
        let hint = if view.cluster.version.epoch > 0 { recovered } else { "" };
        let message = format!(
            "{from} has not been told to obey this cluster; on that machine, run `moorline host --controller {}`{hint}",
            io.me
        );
        self.on_problem(io, view, from, ErrorCode::NotEnrolled.with(message));
    }

    pub fn on_superseded(&mut self, io: &mut Io, view: ClusterView, node: NodeId, epoch: u32) {
        let message = format!(
            "{} follows another recovery of this cluster, in epoch {epoch}. If that one is gone for good, \
             stop this controller and run `moorline controllers recover --epoch {}`",
            view.nodes.name_of(node),
            epoch.saturating_add(1)
        );
        self.on_problem(io, view, node, ErrorCode::Conflict.with(message));
    }

    /// The node was reached, and cannot be worked with.
    pub fn on_problem(&mut self, io: &mut Io, view: ClusterView, node: NodeId, problem: Error) {
        let Some(contact) = self.contacts.get_mut(&node) else {
            return io.refuse(node, "it was not greeted");
        };
        // Such a host stays connected, since its knocks are all that shows that its work still runs.
        let awaits_upgrade = problem.code() == ErrorCode::Incompatible && view.nodes.contains_key(&node);
        if awaits_upgrade {
            contact.incompatible_at = Some(io.now);
        }
        if contact.problem.replace(problem.clone()).is_none_or(|old| old.code() != problem.code())
            && view.nodes.contains_key(&node)
        {
            self.raise(node.to_string(), problem);
        }
        // A controller's connection serves its own host, which this node may obey.
        if !awaits_upgrade && view.nodes.get(&node).is_none_or(|row| row.kind != NodeKind::Controller) {
            io.links.disconnect(node);
        } else if awaits_upgrade {
            self.assess(io, view, node);
        }
        self.news.push_back(News::Problem(node));
    }

    pub fn on_description(
        &mut self,
        io: &mut Io,
        view: ClusterView,
        from: NodeId,
        signed: &Signed<Description>,
    ) {
        let Some(contact) = self.contacts.get_mut(&from).filter(|contact| contact.offer.is_some()) else {
            return io.refuse(from, "a description that was not asked for");
        };
        let fresh = |description: &Description| Some(description.session.nonce) == contact.offer;
        let Some(Description { session, facts, addr, mut listening, opener }) =
            signed.open(from, view.cluster.id).filter(fresh)
        else {
            return io.refuse(from, "a description that is stale, or signed by another key");
        };
        contact.offer = None;
        if let Err(error) = facts.validate().and(NodeId::from_bytes(*opener.as_bytes())) {
            return self.on_problem(io, view, from, error);
        }
        if !self.may_begin(io, view, from) {
            return;
        }
        let contact = self.contact(io.now, view.nodes, from);

        contact.live = Some(Live {
            session,
            seq: 0,
            report: 0,
            delivery: Delivery::new(),
            routes: Delivery::new(),
            opener,
            next_join: io.now,
        });
        listening.truncate(limits::ADDRESSES);
        contact.listening = listening;
        contact.facts = Some(facts.into());
        contact.share_facts(view.nodes.get(&from));
        contact.advertised = addr;
        contact.problem = None;
        contact.incompatible_at = None;
        self.spoke.insert(from);
        self.undelivered.insert(from);
        self.news.push_back(News::SessionBegan(from));
    }

    pub fn on_heartbeat(
        &mut self,
        io: &mut Io,
        view: ClusterView,
        from: NodeId,
        mut beat: Heartbeat,
    ) -> Option<Beat> {
        let contact = self.contact(io.now, view.nodes, from);
        // A copy of a whole machine's memory would know the session too.
        let here = io.links.site(from).is_none_or(|site| contact.site == Some(site));
        let Some(live) = contact.live.as_mut().filter(|live| here && live.session == beat.session) else {
            self.greet(io, view, from);
            return None;
        };
        if beat.seq <= live.seq {
            io.refuse(from, "a stale heartbeat");
            return None;
        }
        let report = beat.report.take().filter(|report| report.number > live.report);
        live.seq = beat.seq;
        live.report = report.as_ref().map_or(live.report, |report| report.number);
        let resend = live.delivery.needs_resend(io.now, beat.received);
        let missed_routes = live.routes.needs_resend(io.now, beat.routes);
        let ack = Ack {
            session: beat.session,
            report: live.report,
            presence: view.nodes.get(&from).map(|row| row.presence),
            trusted: view.nodes.get(&from).is_some_and(|row| row.tier > Tier::Discovered),
            interval: contact.demands.interval,
        };
        if let Presence::Restarting { grace } = &mut beat.presence {
            *grace = limits::RESTART_GRACE.min(*grace);
        }
        let spoke = contact.presence.replace(beat.presence) != Some(beat.presence);
        let reassess = contact.health != Health::Healthy || contact.interval != ack.interval;
        contact.heard = Some(io.now);
        contact.interval = ack.interval;
        if let Some(vitals) = beat.vitals {
            contact.vitals = Some(Box::new(vitals.sanitized()));
        }
        let wants_lease = contact.demands.leases && contact.site == recorded(view, from);
        self.spoke.extend(spoke.then_some(from));
        self.undelivered.extend(resend.then_some(from));
        io.tell_host(from, ToHost::Ack(ack));
        view.send_chain(io, from, beat.membership);
        if view.nodes.get(&from).is_some_and(|row| row.unsurveyed) {
            io.tell_host(from, ToHost::Survey);
        }
        if reassess {
            self.assess(io, view, from);
        }
        Some(Beat { report, wants_lease, missed_routes })
    }

    /// Keeps what can be believed of a report, and returns the one before. A host is believed only about the fences that
    /// it `owns`, and about results only for its claims.
    pub fn on_report(
        &mut self,
        now: Instant,
        nodes: &Nodes,
        from: NodeId,
        report: Report,
        owns: impl Fn(Fence) -> Option<Owned>,
    ) -> Option<Seen> {
        let contact = self.contacts.get_mut(&from).expect("it has a session");
        let before = contact.seen.take();
        let mut instances = Vec::with_capacity(report.instances.len());
        for (fence, mut observed) in report.instances {
            let Some(owned) = owns(fence).filter(|_| sanitize(&mut observed)) else { continue };
            observed.result.take_if(|_| owned == Owned::Instance);
            let same = before.as_ref().and_then(|seen| seen.instance(fence));
            let same = same
                .filter(|(old, _)| old.activity == observed.activity && old.restarts == observed.restarts);
            instances.push((fence, (observed, same.map_or(now, |(_, since)| *since))));
        }
        instances.sort_by_key(|(fence, _)| *fence);
        instances.dedup_by_key(|(fence, _)| *fence);
        instances.shrink_to_fit();
        let volumes = report.volumes.into_iter().take(limits::VOLUME_ASSIGNMENTS);
        let holdings = Holdings {
            copies: report.holdings.copies.into_iter().take(limits::COPIES_PER_HOST).collect(),
            snapshots: report.holdings.snapshots.into_iter().take(2 * limits::SNAPSHOTS_PER_HOST).collect(),
        };
        let mut packages = report.packages;
        packages.truncate(if nodes.contains_key(&from) { limits::PACKAGE_ITEMS } else { 0 });
        contact.seen = Some(Seen {
            packages: packages.clone(),
            stored: report.stored,
            store_failing: report.store_failing,
            instances,
            volumes: volumes.map(|(id, fence, progress)| (id, (fence, progress))).collect(),
            parting: report.parting,
            follows: report.follows.into_iter().flatten().take(limits::FOLLOWED).collect(),
            holdings,
        });
        self.set_warm(from, before.as_ref().map_or(&[], |seen| &seen.packages), &packages);
        if before.as_ref().is_none_or(|seen| seen.store_failing != report.store_failing) {
            self.news.push_back(News::Changed(from));
        }
        before
    }

    pub fn on_discovered(&mut self, io: &mut Io, view: ClusterView, node: NodeId, addr: Addr) {
        self.contact(io.now, view.nodes, node).found_at = Some(addr);
        self.assess(io, view, node);
    }

    /// The node's row was added, changed or removed.
    pub fn on_node_row(&mut self, io: &mut Io, view: ClusterView, node: NodeId) {
        let Some(row) = view.nodes.get(&node) else {
            io.links.seek(node, false);
            return self.remove(node);
        };
        if let NodeKind::Seed { owner, .. } = row.kind
            && owner != io.me
        {
            io.add_remote_seed(node, owner);
        }
        let contact = self.contact(io.now, view.nodes, node);
        contact.share_facts(Some(row));
        if row.revoked {
            contact.live = None;
            contact.offer = None;
        }
        contact.drain = match row.hold {
            Some(Hold::Draining { deadline }) => {
                contact.drain.filter(|(old, _)| *old == deadline).or(Some((deadline, io.now)))
            }
            _ => None,
        };
        if contact.live.is_none() && io.can_reach(node) && (node != io.me || io.is_local(node)) {
            self.greet(io, view, node);
        }
        self.spoke.insert(node);
        self.undelivered.insert(node);
        self.assess(io, view, node);
        self.news.push_back(News::Changed(node));
    }

    /// Whether the node has turned up at another site than the recorded one, and must not be greeted yet.
    fn holds_off(&mut self, io: &Io, view: ClusterView, node: NodeId) -> bool {
        let contact = &self.contacts[&node];
        let site = io.links.site(node);
        let Some(row) = view.nodes.get(&node).filter(|row| row.site.is_some()) else { return false };
        if contact.live.is_none() && contact.site.is_some_and(|arriving| Some(arriving) != row.site) {
            return true;
        }
        if site.is_none() || site == row.site {
            return false;
        }
        let grace = if let Presence::Restarting { grace } = row.presence { grace } else { Duration::ZERO };
        let twin =
            contact.twin.is_some_and(|(twin, at)| Some(twin) == site && io.now < at + EPISODE.max(grace));
        if twin {
            self.news.push_back(News::Impersonated(node));
        }
        twin || io.now < self.began() + FIRST_CALL
    }

    /// Whether a session may begin now. If not, the host is greeted again once its new site is recorded.
    fn may_begin(&mut self, io: &Io, view: ClusterView, node: NodeId) -> bool {
        if self.holds_off(io, view, node) {
            return false;
        }
        let contact = self.contacts.get_mut(&node).expect("it was greeted");
        contact.site = if node == io.me { Some(io.site) } else { io.links.site(node) };
        let moved = contact.site.zip(recorded(view, node)).is_some_and(|(new, old)| new != old);
        if moved {
            contact.live = None;
            self.spoke.insert(node);
        }
        !moved
    }

    pub fn on_twins(&mut self, io: &mut Io, view: ClusterView, node: NodeId) {
        let (Some(contact), Some(heir)) = (self.contacts.get_mut(&node), io.links.heir(node)) else {
            return;
        };
        let listened_to = io.links.site(node);
        let known_twin = contact.twin.is_some_and(|(twin, _)| Some(twin) == listened_to);
        if contact.site != listened_to && (known_twin || recorded(view, node) == Some(heir)) {
            // The copy was only quicker to find this leader, or was there while the original restarted.
            return io.links.displace(node);
        }
        io.links.rebuff(node);
        let known = contact.twin.replace((heir, io.now)).is_some_and(|(_, last)| io.now < last + EPISODE);
        if !known && view.nodes.contains_key(&node) {
            self.raise(node.to_string(), duplicate(node));
        }
    }

    /// It is shown for a little longer than it was seen, since a twin that is turned away connects afresh.
    pub fn twin_problem(&self, now: Instant, node: NodeId) -> Option<Error> {
        self.contacts[&node].twin.filter(|(_, at)| now < *at + limits::HEARTBEAT * 3).map(|_| duplicate(node))
    }
}

/// What a fence is to the host that reports it.
#[derive(Clone, Copy, PartialEq)]
pub(crate) enum Owned {
    Instance,
    Claim,
}

/// Cuts a host's word down to the limits. Says whether anything of it can be used.
fn sanitize(observed: &mut Observed) -> bool {
    if let Some(exit) = &mut observed.last_exit {
        exit.sanitize();
    }
    match &mut observed.activity {
        Activity::Over(outcome) => outcome.sanitize(),
        Activity::Unready(why) => *why = clip(why, limits::TEXT_BYTES),
        _ => {}
    }
    observed.progress.take_if(|json| json.len() > limits::PROGRESS_BYTES);
    observed.ports.len() <= limits::ITEMS && observed.result.as_deref_mut().is_none_or(JobResult::sanitize)
}

fn recorded(view: ClusterView, node: NodeId) -> Option<Site> {
    view.nodes.get(&node)?.site
}

fn duplicate(node: NodeId) -> Error {
    ErrorCode::DuplicateIdentity.with(format!(
        "two live nodes have the key {node}, as after cloning a disk. The first keeps its work, and the other \
         gets none and says so in its log. Stop that one, run `moorline id --reset` there, and join it again"
    ))
}
