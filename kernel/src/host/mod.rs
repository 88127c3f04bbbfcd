//! A host: obeys the controllers that its owner named, and keeps its assignments running with or
//! without them. A Seed is the same state machine, without a socket.

mod assignments;
mod checks;
mod claims;
mod dialling;
mod evidence;
mod instance;
mod joining;
mod routes;
mod secrets;
mod supervision;
mod supplies;
mod uplink;
mod volumes;

use std::collections::{BTreeMap, BTreeSet};
use std::fmt;
use std::sync::Arc;
use std::time::Duration;

use serde::{Deserialize, Serialize};

use self::claims::Archived;
use self::dialling::Dialling;
use self::instance::{Instance, Stored};
use self::joining::Joining;
use self::routes::Neighbours;
use self::secrets::Asking;
use self::supplies::Cache;
use self::uplink::Uplink;
use self::volumes::Volumes;
use crate::allegiance::VerifiedMembership;
use crate::api::{Departure, PackageInfo};
use crate::base::{Addr, ClusterId, Error, Identity, Instant, Name, NodeId, Timers};
use crate::io::Io;
use crate::journal::{self, Space, Ticket};
use crate::model::{Assignment, Facts, Fence, JobId, Presence, Token, TokenId, Usage, Version};
use crate::port::{Cached, Effect, Records, RuntimeCommand, Survivor};

/// What the host's owner is asked about each new assignment. An `Err` is the reason for refusing.
pub type AdmissionHook = Arc<dyn Fn(&Admission<'_>) -> Result<(), String> + Send + Sync>;

/// An assignment that a host is about to accept.
pub struct Admission<'a>(&'a Assignment);

impl fmt::Debug for Admission<'_> {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_struct("Admission")
            .field("workload", &self.workload())
            .field("replica", &self.replica())
            .finish_non_exhaustive()
    }
}

impl Admission<'_> {
    /// The name of the workload, or of the job.
    pub fn workload(&self) -> &str {
        &self.0.workload
    }

    /// The replica's number.
    pub fn replica(&self) -> u32 {
        self.0.replica
    }

    /// `process`, `task:NAME`, `job:TYPE`, or the name of the application's own runtime.
    pub fn runtime(&self) -> String {
        self.0.template.runtime.to_string()
    }

    /// The command, or the arguments of a task or another runtime.
    pub fn command(&self) -> &[String] {
        &self.0.template.args
    }

    /// The job, if this is a claim on one.
    pub fn job(&self) -> Option<JobId> {
        self.0.attempt.as_ref().map(|attempt| attempt.job)
    }

    /// The package whose entry point it runs. Its signatures have been checked.
    pub fn package(&self) -> Option<PackageInfo> {
        self.0.template.package.as_deref().map(Into::into)
    }

    /// The environment variables that the workload sets.
    pub fn env(&self) -> &BTreeMap<String, String> {
        &self.0.template.env
    }
}

#[derive(Clone)]
pub struct HostConfig {
    pub facts: Facts,
    /// The controllers to obey, with addresses to dial. If empty, those named last time.
    pub controllers: Vec<(NodeId, Option<Addr>)>,
    /// It looks for other nodes, and so also dials the controllers that it learns of.
    pub discovers: bool,
    pub token: Option<Token>,
    /// Its owner chose the name in `facts`, which then outranks an invitation's.
    pub named: bool,
    pub admit: Option<AdmissionHook>,
    pub survivors: Vec<Survivor>,
    /// The packages on its disk, oldest first.
    pub packages: Vec<Cached>,
}

impl fmt::Debug for HostConfig {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_struct("HostConfig").field("facts", &self.facts).finish_non_exhaustive()
    }
}

pub(crate) struct Host {
    id: NodeId,
    identity: Identity,
    facts: Facts,
    admit: Option<AdmissionHook>,
    /// Whether this node was started as a controller, which its hosts obey without being told to.
    beside_controller: bool,
    discovers: bool,
    enrolment: Enrolment,
    /// The write of `enrolment`, and so of the desired set at its version.
    enrolment_ticket: Ticket,
    /// The newest version known to be durable, and newer ones that wait for the store.
    stored: Version,
    storing: Vec<(Ticket, Version)>,
    instances: BTreeMap<Fence, Box<Instance>>,
    usage: Usage,
    archive: BTreeMap<Fence, Archived>,
    cache: Cache,
    /// Instances that wait for the store.
    blocked: BTreeSet<Fence>,
    timers: Timers<Fence>,
    uplink: Uplink,
    dialling: Dialling,
    neighbours: Neighbours,
    asking: Asking,
    volumes: Volumes,
    leaving: Option<Leaving>,
    restarts: u64,
}

/// Whom the host obeys, and how far it has followed them.
#[derive(Clone, Debug, Default, Serialize, Deserialize)]
struct Enrolment {
    controllers: Vec<(NodeId, Option<Addr>)>,
    /// The cluster that it serves, and the controller that introduced it.
    cluster: Option<(ClusterId, NodeId)>,
    version: Version,
    /// From the first invitation that had one.
    name: Option<Name>,
    joining: Option<Joining>,
    /// The token that let it in, which it is likely to be started with again.
    joined: Option<TokenId>,
    /// As in the desired set.
    owed: Option<Vec<Fence>>,
}

#[derive(Clone, Copy, Debug)]
struct Leaving {
    how: Departure,
    /// When to stop waiting for instances to exit or, once they have, for the leader to hear of it.
    deadline: Instant,
    quiet: bool,
}

/// How long a departing host waits for the leader and the store.
const FAREWELL: Duration = Duration::from_secs(1);
/// How long it waits instead if it has jobs' results, which the controllers may have to fetch from it.
const DELIVERY: Duration = Duration::from_secs(30);

impl Host {
    pub fn new(
        io: &mut Io,
        identity: Identity,
        config: HostConfig,
        beside_controller: bool,
        records: &Records,
    ) -> Result<Self, Error> {
        let id = identity.id();
        let mut enrolments: BTreeMap<NodeId, Enrolment> =
            journal::read(records, Space::Enrolments).collect::<Result<_, _>>()?;
        let enrolment = enrolments.remove(&id).unwrap_or_default();
        let mut host = Self {
            id,
            identity,
            facts: config.facts,
            admit: config.admit,
            discovers: config.discovers,
            beside_controller,
            stored: enrolment.version,
            enrolment,
            enrolment_ticket: Ticket::default(),
            storing: Vec::new(),
            instances: BTreeMap::new(),
            usage: Usage::default(),
            archive: BTreeMap::new(),
            cache: Cache::new(config.packages),
            blocked: BTreeSet::new(),
            timers: Timers::default(),
            uplink: Uplink::new(io),
            dialling: Dialling::default(),
            neighbours: Neighbours::default(),
            asking: Asking::default(),
            volumes: Volumes::load(id, records)?,
            leaving: None,
            restarts: 0,
        };
        let owner_named = !config.controllers.is_empty();
        if owner_named && config.controllers != host.enrolment.controllers {
            let named = |list: &[(NodeId, _)]| list.iter().map(|(id, _)| *id).collect::<BTreeSet<_>>();
            if named(&config.controllers) != named(&host.enrolment.controllers)
                && !io.allegiance.is_seated(io.me, beside_controller)
            {
                io.allegiance.reset(&mut io.journal);
            }
            host.enrolment.controllers = config.controllers;
            host.save_enrolment(io);
        }
        let mut stored = BTreeMap::new();
        for record in journal::read::<(NodeId, Fence), Stored>(records, Space::HostInstances) {
            let ((owner, fence), instance) = record?;
            if owner == id {
                stored.insert(fence, instance);
            }
        }
        host.recover(io, stored, config.survivors);
        host.trim_cache(io);
        config.token.map_or(Ok(()), |token| host.take_token(io, token, owner_named))?;
        if let Some(name) = host.enrolment.name.clone().filter(|_| !config.named) {
            host.facts.name = name;
        }
        host.list_addresses(io);
        Ok(host)
    }

    pub fn named(&self) -> &[(NodeId, Option<Addr>)] {
        &self.enrolment.controllers
    }

    /// How many instances it holds, and how many claims.
    pub fn holdings(&self) -> (u32, u32) {
        (self.usage.instances - self.usage.reserved.slots(), self.usage.reserved.slots())
    }

    /// The controllers that its owner named.
    fn named_ids(&self, me: NodeId) -> impl Iterator<Item = NodeId> {
        self.enrolment.controllers.iter().map(|(id, _)| *id).chain(self.beside_controller.then_some(me))
    }

    fn is_named(&self, me: NodeId, controller: NodeId) -> bool {
        self.named_ids(me).any(|named| named == controller)
    }

    /// Those that it obeys: the membership's or, until it has one, those named.
    fn controllers(&self, io: &Io) -> Vec<NodeId> {
        io.allegiance.membership().map_or_else(
            || self.named_ids(io.me).collect(),
            |membership| membership.seats.keys().copied().collect(),
        )
    }

    pub fn obeys(&self, me: NodeId, allegiance: &VerifiedMembership, controller: NodeId) -> bool {
        allegiance.membership().map_or_else(
            || self.is_named(me, controller),
            |membership| membership.seats.contains_key(&controller),
        )
    }

    fn save_enrolment(&mut self, io: &mut Io) {
        self.enrolment_ticket = io.journal.write(Space::Enrolments, &self.id, Some(&self.enrolment));
    }

    fn command(&self, io: &mut Io, command: RuntimeCommand) {
        io.effects.push_back(Effect::Runtime { host: self.id, command });
    }

    /// There is news of the disk: a batch is durable or has stalled, or its room has changed.
    pub fn on_stored(&mut self, io: &mut Io) {
        for (_, version) in self.storing.extract_if(.., |(ticket, _)| io.journal.is_durable(*ticket)) {
            self.stored = version;
        }
        if io.journal.is_failing() {
            let waiting = self
                .instances
                .values()
                .filter(|instance| instance.stored.job && instance.assignment().is_some());
            self.blocked.extend(waiting.map(|instance| instance.fence));
        }
        for fence in std::mem::take(&mut self.blocked) {
            self.advance(io, fence);
        }
        self.uplink.touch();
    }

    pub fn leave(&mut self, io: &mut Io, how: Departure) {
        if self.leaving.is_some_and(|leaving| leaving.how == Departure::StopAll) {
            return;
        }
        let graces = self.instances.values().map(|instance| instance.stop_grace());
        let deadline = io.now + graces.max().unwrap_or_default() + FAREWELL * 2;
        self.leaving = Some(Leaving { how, deadline, quiet: false });
        self.advance_all(io);
        self.uplink.hurry(io.now);
    }

    pub fn is_leaving(&self) -> bool {
        self.leaving.is_some()
    }

    fn advance_all(&mut self, io: &mut Io) {
        for fence in self.instances.keys().copied().collect::<Vec<_>>() {
            self.advance(io, fence);
        }
    }

    fn presence(&self) -> Presence {
        match self.leaving.map(|leaving| leaving.how) {
            None => Presence::Online,
            Some(Departure::Restart { grace }) => Presence::Restarting { grace },
            Some(Departure::StopAll) => Presence::Offline,
        }
    }

    /// Whether a departure is complete: instances have stopped, and the leader and the store know it.
    pub fn has_left(&mut self, io: &Io) -> bool {
        let presence = self.presence();
        let delivering = self.leader(io).is_some()
            && self.instances.values().any(|instance| instance.has_undelivered_result());
        let Some(leaving) = &mut self.leaving else { return false };
        if !leaving.quiet && !self.instances.values().any(|instance| instance.is_stopping()) {
            let patience = if delivering { DELIVERY } else { FAREWELL };
            *leaving = Leaving { how: leaving.how, deadline: io.now + patience, quiet: true };
        }
        let told = !delivering
            && io.journal.was_tried(io.journal.latest())
            && self.uplink.leader_knows(io, presence);
        io.now >= leaving.deadline || (leaving.quiet && told)
    }

    pub fn flush(&mut self, io: &mut Io) {
        while let Some(fence) = self.timers.pop(io.now) {
            self.advance(io, fence);
        }
        self.flush_volumes(io);
        self.flush_uplink(io);
    }

    pub fn deadline(&self, now: Instant) -> Option<Instant> {
        let leaving = self.leaving.map(|leaving| leaving.deadline).filter(|deadline| *deadline > now);
        [
            self.timers.next(),
            self.volumes.deadline(),
            Some(self.uplink.deadline()),
            self.dialling.deadline(),
            leaving,
        ]
        .into_iter()
        .flatten()
        .min()
    }

    /// Instances and timers held, for checks that state stays bounded.
    pub fn footprint(&self) -> usize {
        self.instances.len() + self.storing.len() + self.blocked.len()
    }
}
