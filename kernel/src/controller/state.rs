//! One controller: its copy of the ledger, its role, and the parts that it has whether or not it leads.

use std::time::Duration;

use super::backups::Backups;
use super::config::ControllerConfig;
use super::handover::Handover;
use super::leader::Leader;
use super::storage::Storage;
use super::transfers::{Fetched, Transfers};
use super::{blob_sources, proposals, requests, roles};
use crate::api::{Event, ImageRequest, Principal, Reply, Request};
use crate::base::{Error, ErrorCode, Identity, Instant, Name, NodeId};
use crate::cluster::{Calls, Change, Due, Era, PING, PeerControllers, Route, deposed};
use crate::features::blobs::BlobReplicas;
use crate::features::formation::Member;
use crate::io::{Io, LinkEvent};
use crate::ledger::{Body, EntryOutcome, Ledger};
use crate::model::{Caller, Chain, Membership, Tier, Version};
use crate::port::{BlobEvent, CallId, Effect, LogCommand, LogEvent, Members};
use crate::wire::{Heartbeat, Message, Ping, ToController, ToHost, ToPeerController};
use crate::{ledger, limits};

const BEGIN_RETRY: Duration = Duration::from_secs(1);

pub(crate) struct Controller {
    identity: Identity,
    config: ControllerConfig,
    seeds: Vec<(NodeId, Name, Tier)>,
    ledger: Ledger,
    role: Role,
    calls: Calls,
    peers: PeerControllers,
    transfers: Transfers,
    backups: Backups,
    blob_replicas: BlobReplicas,
    storage: Storage,
    /// It has followed another controller since this process started, so its ledger is not one that was left behind.
    has_followed: bool,
    /// What the log last said, for a leadership that begins later.
    voters: Option<Members>,
    stalled: Option<Error>,
    handover: Handover,
}

enum Role {
    Following {
        leader: Option<NodeId>,
    },
    /// Once its own `Begin` is applied, it has seen every entry that will ever count before it.
    TakingOver {
        term: u64,
        leadership: u64,
        propose_at: Instant,
    },
    Leading(Box<Leader>),
}

impl Controller {
    pub fn new(
        io: &mut Io,
        identity: Identity,
        mut config: ControllerConfig,
        seeds: Vec<(NodeId, Name, Tier)>,
        ledger: Ledger,
    ) -> Self {
        let log_is_open = ledger.is_founded() || !io.membership.has_joined();
        let mut transfers = Transfers::new(config.page_bytes);
        if !log_is_open {
            transfers.want(io.now);
        }
        io.push(Effect::Operators(ledger.operators.keys()));
        Self {
            blob_replicas: BlobReplicas::new(io, &ledger.blobs, std::mem::take(&mut config.blobs)),
            peers: PeerControllers::new(io.now, config.chunk_bytes),
            backups: Backups::new(config.page_bytes),
            identity,
            config,
            seeds,
            ledger,
            transfers,
            storage: Storage::new(log_is_open),
            has_followed: false,
            voters: None,
            stalled: None,
            handover: Handover::default(),
            role: Role::Following { leader: None },
            calls: Calls::new(io),
        }
    }

    pub fn log_is_open(&self) -> bool {
        self.storage.log_is_open()
    }

    /// The controller that it takes to lead.
    pub fn leader(&self, io: &Io) -> Option<NodeId> {
        match self.role {
            Role::Following { leader } => leader.filter(|leader| io.links.is_connected(*leader)),
            Role::TakingOver { .. } | Role::Leading(_) => Some(io.me),
        }
    }

    pub fn leads(&self) -> bool {
        matches!(self.role, Role::Leading(_))
    }

    /// Whether its log can store or commit nothing, for want of disks that work.
    pub fn is_stalled(&self) -> bool {
        self.stalled.is_some()
    }

    pub fn ledger(&self) -> &Ledger {
        &self.ledger
    }

    /// The newest membership known here, which is ahead of the ledger's while that catches up.
    pub fn membership<'a>(&'a self, io: &'a Io) -> &'a Membership {
        self.ledger.cluster_view().newest_membership(io)
    }

    pub fn follow(&self, io: &mut Io, chain: &Chain) {
        if chain.cluster == self.ledger.cluster.id {
            let members = &self.ledger.controllers.membership.members;
            io.membership.follow(&mut io.journal, chain, |signer| members.contains_key(&signer));
        }
    }

    pub fn on_log(&mut self, io: &mut Io, event: LogEvent) {
        match event {
            LogEvent::Leading { term } => {
                self.transfers.stop_fetching();
                self.take_over(io, term);
            }
            LogEvent::Following { leader } => {
                self.has_followed |= leader.is_some_and(|leader| leader != io.me);
                self.set_role(io, Role::Following { leader });
            }
            LogEvent::Committed { index, .. } if index <= self.ledger.cluster.version.index => {}
            LogEvent::Committed { index, bytes } => match ledger::apply(&mut self.ledger, index, &bytes) {
                Ok(outcome) => self.on_applied(io, index, outcome),
                // Skipping it would leave this ledger silently different from the others.
                Err(error) => {
                    let error =
                        ErrorCode::Incompatible.with(format!("log entry {index} cannot be applied: {error}"));
                    io.push(Effect::Halt(Err(error)));
                }
            },
            LogEvent::Confirmed { id, leading } => {
                if let Role::Leading(leader) = &mut self.role {
                    leader.on_confirmed(io, &self.ledger, id, leading);
                }
            }
            LogEvent::Members(members) => {
                self.with_leader(|leader, _| leader.on_members(Some(members.clone())));
                self.voters = Some(members);
            }
            LogEvent::Stalled(why) => {
                self.with_leader(|leader, _| leader.on_log_stalled(why.clone()));
                self.stalled = why;
            }
            LogEvent::Behind if self.storage.is_current() => {
                // The log may only have missed hearing how far the store is.
                io.push(Effect::Log(LogCommand::Compact { index: self.ledger.cluster.version.index }));
                self.transfers.want(io.now);
            }
            LogEvent::Behind | LogEvent::SetAside => {}
            LogEvent::HandedOver => self.handover.on_done(),
            LogEvent::Send { to, bytes } => {
                self.peers.tell(io, self.ledger.cluster_view(), to, ToPeerController::Log(bytes))
            }
            LogEvent::Failed(error) => io.push(Effect::Halt(Err(error))),
        }
    }

    fn take_over(&mut self, io: &mut Io, term: u64) {
        let role = Role::TakingOver { term, leadership: io.entropy.u64() | 1, propose_at: io.now };
        self.set_role(io, role);
    }

    fn set_role(&mut self, io: &mut Io, role: Role) {
        if let Role::Leading(leader) = std::mem::replace(&mut self.role, role) {
            tracing::info!("no longer leading");
            leader.resign(io);
        }
    }

    fn on_ledger_changed(&mut self, io: &mut Io) {
        if let Err(error) = self.ledger.check_level(self.config.level) {
            io.push(Effect::Halt(Err(error)));
        }
        self.storage.on_change(io.now);
        io.membership.adopt(&mut io.journal, self.ledger.cluster.id, &self.ledger.controllers.membership);
    }

    fn on_applied(&mut self, io: &mut Io, index: u64, outcome: EntryOutcome) {
        self.on_ledger_changed(io);
        for change in &outcome.changes {
            match change {
                Change::Node(node) => io.links.review([*node]),
                Change::Operators => io.push(Effect::Operators(self.ledger.operators.keys())),
                Change::Blob(blob) => self.blob_replicas.review(io, &self.ledger.blobs, *blob),
                _ => {}
            }
        }
        for event in &outcome.events {
            if let Event::Tier(change) = event
                && change.to == Tier::Discovered
            {
                io.push(Effect::Distrust(change.node));
            }
        }
        let leadership = self.ledger.cluster.leadership.number;
        if let Role::TakingOver { propose_at, .. } = &mut self.role
            && self.ledger.cluster.leadership.began.index == index
        {
            *propose_at = io.now;
        }
        match &mut self.role {
            Role::TakingOver { term, leadership: mine, .. } if *mine == leadership => {
                tracing::info!(term = *term, "leading");
                let mut leader =
                    Leader::new(io, &self.ledger, *term, self.identity.clone(), &self.seeds, &self.config);
                if !self.has_followed {
                    leader.look_around(io.now + limits::DIAL_DEADLINE);
                }
                leader.on_members(self.voters.clone());
                leader.on_log_stalled(self.stalled.clone());
                for (id, (at, ping)) in self.peers.heard() {
                    leader.on_ping(io, &self.ledger, *id, *at, ping);
                }
                self.role = Role::Leading(Box::new(leader));
            }
            Role::Leading(leader) if leader.leadership() == leadership => {
                leader.on_applied(io, &self.ledger, outcome)
            }
            Role::Leading(leader) => {
                let term = leader.term();
                self.take_over(io, term);
            }
            Role::TakingOver { .. } | Role::Following { .. } => {}
        }
    }

    pub fn on_message(&mut self, io: &mut Io, from: NodeId, message: ToController) {
        match (&mut self.role, message) {
            _ if self.ledger.nodes.is_revoked(from) => io.tell_host(from, ToHost::Revoked(from)),
            (Role::Leading(leader), message) => leader.on_message(io, &self.ledger, from, message),
            (_, ToController::Knock(membership) | ToController::Heartbeat(Heartbeat { membership, .. })) => {
                self.ledger.cluster_view().send_chain(io, from, membership);
                io.tell_host(from, ToHost::Standby);
            }
            _ => {}
        }
    }

    /// A Seed on another controller speaks through that controller, and only to the leader.
    pub fn on_seed(&mut self, io: &mut Io, via: NodeId, seed: NodeId, message: ToController) {
        match io.owner_of_seed(seed) {
            Some(owner) if owner == via => self.on_message(io, seed, message),
            _ => io.send(via, &Message::ToSeed(seed, ToHost::Standby)),
        }
    }

    fn with_leader(&mut self, act: impl FnOnce(&mut Leader, &Ledger)) {
        if let Role::Leading(leader) = &mut self.role {
            act(leader, &self.ledger);
        }
    }

    pub fn on_link(&mut self, io: &mut Io, event: LinkEvent) {
        if let LinkEvent::Answered { addr, result } = &event {
            self.peers.on_answered(addr, result.as_ref().ok().copied());
        }
        self.with_leader(|leader, ledger| leader.on_link(io, ledger, event));
    }

    /// The process stood still, so the silence of others proves nothing.
    pub fn on_pause(&mut self, now: Instant) {
        self.with_leader(|leader, _| leader.on_pause(now));
    }

    /// Makes this controller's pings.
    fn pings(&self) -> impl Fn(&Io) -> Ping + use<> {
        let ping = Ping {
            membership: Version::default(),
            applied: self.storage.log_is_open().then_some(self.ledger.cluster.version),
            stalled: self.stalled.is_some(),
            addr: None,
            seeds: self.seeds.clone(),
            lacking: self.blob_replicas.lacking(),
            level: self.config.level,
        };
        move |io| Ping {
            membership: io.membership.version(),
            stalled: ping.stalled || io.journal.is_failing(),
            addr: io.addresses.advertised().cloned(),
            ..ping.clone()
        }
    }

    pub fn on_peer_controller(&mut self, io: &mut Io, from: NodeId, era: Era, message: ToPeerController) {
        let pings = self.pings();
        let Some(message) = self.peers.receive(io, self.ledger.cluster_view(), from, era, message, &pings)
        else {
            return;
        };
        match message {
            ToPeerController::Ping(ping) => {
                self.with_leader(|leader, ledger| leader.on_ping(io, ledger, from, io.now, &ping))
            }
            ToPeerController::Log(bytes) if self.storage.log_is_open() => {
                io.push(Effect::Log(LogCommand::Receive { from, bytes }))
            }
            ToPeerController::Call { caller, principal, request } if caller.node == from => {
                match serde_json::from_slice(&request) {
                    Ok(request) => self.serve(io, caller, principal, request),
                    Err(error) => {
                        let message = format!(
                            "nothing was changed: the leader cannot read the request, and needs an upgrade: {error}"
                        );
                        io.answer(caller, Err(ErrorCode::Incompatible.with(message)));
                    }
                }
            }
            ToPeerController::Answer { caller, reply } => self.calls.on_answer(io, caller, reply),
            ToPeerController::Events { events, batch } => self.peers.on_events(io, from, batch, events),
            ToPeerController::Holding(held) => {
                self.blob_replicas.on_holding(io.now, &held);
                self.with_leader(|leader, ledger| leader.on_holding(ledger, from, &held));
            }
            ToPeerController::Fetch if self.ledger.is_founded() => {
                self.transfers.lend(io, &mut self.ledger, &mut self.peers, from)
            }
            ToPeerController::NextPage { snapshot, number } => {
                self.transfers.on_next_page(io, &mut self.ledger, &mut self.peers, from, snapshot, number)
            }
            ToPeerController::Page(page) if matches!(self.role, Role::Following { .. }) => {
                if let Some(fetched) = self.transfers.on_page(io, &self.ledger, &mut self.peers, from, page) {
                    self.install(io, fetched);
                }
            }
            _ => io.refuse(from, "not expected now"),
        }
    }

    /// Any controller's ledger holds only committed entries, so a newer one can simply replace this one.
    /// The log then skips what it already includes.
    fn install(&mut self, io: &mut Io, fetched: Fetched) {
        // Their snapshots go with the old ledger.
        self.transfers = Transfers::new(self.config.page_bytes);
        self.backups = Backups::new(self.config.page_bytes);
        self.ledger = fetched.ledger;
        io.push(Effect::Operators(self.ledger.operators.keys()));
        self.blob_replicas.review_all(io, &self.ledger.blobs);
        io.journal.replace_ledger(fetched.rows);
        self.on_ledger_changed(io);
        self.store_ledger(io);
    }

    /// Judges a remote operator's request by this controller's own copy, for what does not go to the leader.
    pub fn check_operator(&self, io: &Io, key: Option<NodeId>, request: &Request) -> Result<(), Error> {
        key.map_or(Ok(()), |key| roles::authorize(&self.ledger, io.wall_ms, key, request).map(drop))
    }

    pub fn on_call(&mut self, io: &mut Io, id: CallId, principal: Principal, request: Request) {
        match request {
            Request::MoreBackup(backup) => {
                let reply = self.backups.next_page(io.now, &mut self.ledger, backup);
                io.reply(id, reply);
            }
            Request::Image(ImageRequest::Login { secret, workload }) => {
                let key = self.ledger.vault.data_key(&self.identity);
                let login = key.and_then(|key| self.ledger.secrets.login(&key, &secret, workload.as_ref()));
                io.reply(id, login.map(Reply::Login));
            }
            Request::KeepBlobs => {
                self.backups.keep_blobs(io.now);
                io.reply(id, Ok(Reply::Done));
            }
            request => self.calls.push(io, id, principal, request),
        }
    }

    fn flush_calls(&mut self, io: &mut Io) {
        let route = match &self.role {
            Role::Leading(leader) => Route::Here { leadership: leader.leadership() },
            Role::TakingOver { .. } => Route::Soon,
            Role::Following { leader } => leader.map_or(Route::Nowhere, Route::Via),
        };
        self.calls.set_route(io.now, route);
        while let Some(due) =
            self.calls.poll(io, self.ledger.cluster_view(), &mut self.peers, self.stalled.as_ref())
        {
            match due {
                Due::Serve { caller, principal, request } => self.serve(io, caller, principal, request),
                Due::Read { caller, request } => {
                    let reply = self.read_own_copy(io, caller, request);
                    self.calls.finish(io, caller.call.seq, reply);
                }
            }
        }
    }

    fn read_own_copy(&mut self, io: &mut Io, caller: Caller, request: Request) -> Result<Reply, Error> {
        if !self.ledger.is_founded() {
            return Err(ErrorCode::NoQuorum.with("this controller has no ledger yet"));
        }
        self.check_operator(io, caller.operator, &request)?;
        match request {
            Request::Stale(request) => self.read_own_copy(io, caller, *request),
            Request::Backup => self.backups.begin(io, &mut self.ledger),
            request => {
                requests::read_recorded(io, &self.ledger, &self.identity, &self.peers, caller, request)
            }
        }
    }

    /// A call has arrived, from this controller or another.
    fn serve(&mut self, io: &mut Io, caller: Caller, principal: Principal, request: Request) {
        match &mut self.role {
            Role::Leading(leader) => leader.on_call(io, &self.ledger, caller, principal, request),
            _ => io.answer(caller, Err(deposed())),
        }
    }

    fn flush_answers(&mut self, io: &mut Io) {
        for (caller, reply) in io.take_answers() {
            self.with_leader(|leader, _| leader.on_answered(caller));
            match caller.node == io.me {
                true => self.calls.on_answer(io, caller, reply),
                false => self.peers.tell(
                    io,
                    self.ledger.cluster_view(),
                    caller.node,
                    ToPeerController::Answer { caller, reply },
                ),
            }
        }
    }

    pub fn on_blob(&mut self, io: &mut Io, event: BlobEvent) {
        if let Some((blob, why)) = self.blob_replicas.on_event(io, &self.ledger.blobs, event) {
            self.with_leader(|leader, ledger| leader.on_fetch_failed(ledger, blob, why));
        }
    }

    fn flush_blobs(&mut self, io: &mut Io) {
        let may_delete = self.is_current(io) && !self.backups.needs_blobs(io.now);
        let sources = |io: &Io, blob| match &self.role {
            Role::Leading(leader) => blob_sources::for_leader(io, &self.ledger, leader.fleet(), blob),
            Role::Following { leader } => blob_sources::for_follower(io, &self.ledger, *leader),
            Role::TakingOver { .. } => blob_sources::for_follower(io, &self.ledger, None),
        };
        let held = self.blob_replicas.flush(io, &self.ledger.blobs, may_delete, sources);
        if !held.is_empty() {
            self.with_leader(|leader, ledger| leader.on_holding(ledger, io.me, &held));
            let view = self.ledger.cluster_view();
            for other in view.other_controllers(io) {
                self.peers.tell(io, view, other, ToPeerController::Holding(held.clone()));
            }
        }
        let lacking = self.blob_replicas.lacking();
        self.with_leader(|leader, _| leader.set_lacking(lacking));
    }

    /// Whether the ledger has all that was committed a moment ago.
    fn is_current(&self, io: &Io) -> bool {
        match &self.role {
            Role::Leading(_) => true,
            Role::Following { leader: Some(leader) } => {
                self.peers.heard().get(leader).is_some_and(|(at, ping)| {
                    io.now < *at + PING * 4
                        && ping.applied.is_some_and(|applied| applied <= self.ledger.cluster.version)
                })
            }
            Role::Following { leader: None } | Role::TakingOver { .. } => false,
        }
    }

    pub fn flush(&mut self, io: &mut Io, member: Option<&Member>) {
        let pings = self.pings();
        if self.peers.ping_all(io, self.ledger.cluster_view(), &pings) {
            let leader = if let Role::Following { leader } = self.role { leader } else { None };
            self.transfers.flush(io, &mut self.ledger, &mut self.peers, leader);
        }
        self.flush_blobs(io);
        self.backups.expire(io.now, &mut self.ledger);
        if let Role::Leading(leader) = &self.role
            && leader.is_overdue(io.now)
        {
            // The entry may yet be committed. A new leadership settles it one way or the other.
            self.take_over(io, leader.term());
        }
        self.flush_answers(io);
        self.flush_calls(io);
        match &mut self.role {
            Role::Leading(leader) => leader.flush(io, &self.ledger, member, self.config.entry_bytes),
            Role::TakingOver { leadership, propose_at, .. } if *propose_at <= io.now => {
                *propose_at = io.now + BEGIN_RETRY;
                let founding = (!self.ledger.is_founded())
                    .then(|| self.config.founding(io.membership.cluster(), &mut io.entropy));
                proposals::propose(
                    io,
                    *leadership,
                    Body::Begin { after: self.ledger.cluster.leadership.began, founding },
                );
            }
            Role::TakingOver { .. } | Role::Following { .. } => {}
        }
        self.flush_answers(io);
        self.peers.relay_events(io, self.ledger.cluster_view(), self.leads());
        if let Some(command) = self.storage.poll_stored(io, &self.ledger)
            && (!self.transfers.is_lending() || matches!(self.role, Role::Following { .. }))
        {
            io.push(Effect::Log(command));
        }
        self.storage.store_if_due(io, &mut self.ledger);
    }

    /// Has another controller take over, if this one leads. Says whether the node may stop now.
    pub fn has_handed_over(&mut self, io: &mut Io) -> bool {
        let has_others = self.membership(io).members.len() > 1;
        self.handover.poll(io, has_others && !matches!(self.role, Role::Following { .. }))
    }

    pub fn is_handing_over(&self) -> bool {
        !matches!(self.handover, Handover::NotAsked)
    }

    /// The epoch of a recovery that was made without this ledger, if one is known.
    pub fn superseded_by(&self, io: &Io) -> Option<u32> {
        self.ledger.superseded_by(io.membership.membership()?)
    }

    /// This node is no longer a controller. Its store, its log and its blobs stay as they are.
    pub fn stand_down(mut self, io: &mut Io) -> (Ledger, BlobReplicas) {
        tracing::info!("no longer a controller");
        self.set_role(io, Role::Following { leader: None });
        self.flush_answers(io);
        io.take_events_to_relay(false);
        let error =
            ErrorCode::NotController.with("this node is no longer one of the controllers; ask one of them");
        self.calls.fail_all(io, &error);
        io.membership.inherit(&mut io.journal, self.ledger.controllers.chain());
        (self.ledger, self.blob_replicas)
    }

    pub fn store_ledger(&mut self, io: &mut Io) {
        self.storage.store(io, &mut self.ledger);
    }

    pub fn deadline(&self, io: &Io) -> Option<Instant> {
        let role = match &self.role {
            Role::Following { .. } => None,
            Role::TakingOver { propose_at, .. } => Some(*propose_at),
            Role::Leading(leader) => leader.deadline(io.now, &self.ledger),
        };
        [
            role,
            self.handover.deadline(),
            self.storage.deadline(),
            self.calls.deadline(),
            self.blob_replicas.deadline(),
            self.peers.deadline(io, self.ledger.cluster_view()),
        ]
        .into_iter()
        .flatten()
        .min()
    }

    pub fn footprint(&self) -> usize {
        self.calls.len()
            + self.peers.len()
            + self.transfers.len()
            + self.blob_replicas.len()
            + if let Role::Leading(leader) = &self.role { leader.footprint() } else { 0 }
    }
}
