//! Whom a host obeys, by its owner's word or by a token, and how far it has followed them.

use std::collections::{BTreeMap, BTreeSet};

use minicbor::{Decode, Encode};

use crate::base::{Addr, ClusterId, Error, ErrorCode, Name, NodeId, clip};
use crate::format::TableId;
use crate::io::{Io, Ticket, read_rows};
use crate::model::{Chain, Fence, Session, Token, TokenId, Version};
use crate::port::Records;
use crate::wire::ToController;

pub(crate) struct Enrolment {
    host: NodeId,
    /// Whether this node was started as a controller, which its hosts obey without being told to.
    beside_controller: bool,
    row: EnrolmentRow,
    /// The write of `row`, and so of the desired set at its version.
    ticket: Ticket,
    /// The newest version known to be durable, and newer ones that wait for the store.
    stored: Version,
    storing: Vec<(Ticket, Version)>,
}

/// Whom the host obeys, and how far it has followed them.
#[derive(Clone, Debug, Default, Encode, Decode)]
struct EnrolmentRow {
    #[n(0)]
    controllers: Vec<(NodeId, Option<Addr>)>,
    /// The cluster that it serves, and the controller that introduced it.
    #[n(1)]
    cluster: Option<(ClusterId, NodeId)>,
    #[n(2)]
    version: Version,
    /// From the first invitation that had one.
    #[n(3)]
    name: Option<Name>,
    #[n(4)]
    joining: Option<Joining>,
    /// The token that let it in, which it is likely to be started with again.
    #[n(5)]
    joined: Option<TokenId>,
    /// As in the desired set.
    #[n(6)]
    owed: Option<Vec<Fence>>,
}

#[derive(Clone, Debug, Encode, Decode)]
struct Joining {
    #[n(0)]
    token: Token,
    /// The host obeyed nobody before, and is to obey nobody again if it is refused.
    #[n(1)]
    introduced: bool,
}

impl Enrolment {
    pub fn load(host: NodeId, beside_controller: bool, records: &Records) -> Result<Self, Error> {
        let mut rows: BTreeMap<NodeId, EnrolmentRow> =
            read_rows(records, TableId::Enrolments).collect::<Result<_, _>>()?;
        let row = rows.remove(&host).unwrap_or_default();
        Ok(Self {
            host,
            beside_controller,
            stored: row.version,
            row,
            ticket: Ticket::default(),
            storing: Vec::new(),
        })
    }

    fn save(&mut self, io: &mut Io) {
        self.ticket = io.journal.write(TableId::Enrolments, &self.host, Some(&self.row));
    }

    pub fn ticket(&self) -> Ticket {
        self.ticket
    }

    /// The owner names these controllers at this start.
    pub fn set_named(&mut self, io: &mut Io, controllers: Vec<(NodeId, Option<Addr>)>) {
        if controllers == self.row.controllers {
            return;
        }
        let ids = |list: &[(NodeId, _)]| list.iter().map(|(id, _)| *id).collect::<BTreeSet<_>>();
        if ids(&controllers) != ids(&self.row.controllers) && !self.is_controller(io) {
            io.membership.reset(&mut io.journal);
        }
        self.row.controllers = controllers;
        self.save(io);
    }

    pub fn is_controller(&self, io: &Io) -> bool {
        io.membership.is_member(io.me, self.beside_controller)
    }

    pub fn named(&self) -> &[(NodeId, Option<Addr>)] {
        &self.row.controllers
    }

    /// The controllers that its owner named.
    pub(crate) fn named_ids(&self, me: NodeId) -> impl Iterator<Item = NodeId> {
        self.row.controllers.iter().map(|(id, _)| *id).chain(self.beside_controller.then_some(me))
    }

    fn is_named(&self, me: NodeId, controller: NodeId) -> bool {
        self.named_ids(me).any(|named| named == controller)
    }

    /// Those that it obeys: the membership's or, until it has one, those named.
    pub(crate) fn controllers(&self, io: &Io) -> Vec<NodeId> {
        io.membership.membership().map_or_else(
            || self.named_ids(io.me).collect(),
            |membership| membership.members.keys().copied().collect(),
        )
    }

    pub fn obeys(&self, io: &Io, controller: NodeId) -> bool {
        io.membership.membership().map_or_else(
            || self.is_named(io.me, controller),
            |membership| membership.members.contains_key(&controller),
        )
    }

    pub fn cluster(&self) -> Option<ClusterId> {
        self.row.cluster.map(|(cluster, _)| cluster)
    }

    /// Whether it serves another cluster than this one, by its owner's standing wish.
    pub(crate) fn serves_another(&self, me: NodeId, cluster: ClusterId) -> bool {
        self.row.cluster.is_some_and(|(pinned, sponsor)| pinned != cluster && self.is_named(me, sponsor))
    }

    pub fn follow(&self, io: &mut Io, chain: &Chain) {
        if !self.serves_another(io.me, chain.cluster) {
            io.membership.follow(&mut io.journal, chain, |signer| self.is_named(io.me, signer));
        }
    }

    /// From now on it serves this cluster, which `from` has introduced.
    pub fn pin(&mut self, io: &mut Io, cluster: ClusterId, from: NodeId) {
        let sponsor = self.named_ids(io.me).find(|named| *named == from).or(self.named_ids(io.me).next());
        self.row.cluster = Some((cluster, sponsor.unwrap_or(from)));
        self.row.version = Version::default();
        self.stored = Version::default();
        self.storing.clear();
        self.save(io);
    }

    /// A node that has the cluster secret has named these controllers.
    pub fn introduce(&mut self, io: &mut Io, cluster: ClusterId, controllers: Vec<(NodeId, Option<Addr>)>) {
        let sponsor = controllers[0].0;
        self.row.controllers = controllers;
        self.row.controllers.retain(|(id, _)| *id != io.me || io.membership.is_member(io.me, false));
        self.pin(io, cluster, sponsor);
    }

    /// Of the desired set in memory.
    pub fn version(&self) -> Version {
        self.row.version
    }

    /// Of the desired set that would survive a crash.
    pub fn stored(&self) -> Version {
        self.stored
    }

    /// While it is retiring, the instances that it is to sign for.
    pub fn owed(&self) -> Option<&[Fence]> {
        self.row.owed.as_deref()
    }

    /// The instances of a desired set have been written, and this goes in the same batch.
    pub fn on_desired(&mut self, io: &mut Io, version: Version, owed: Option<Vec<Fence>>) {
        self.row.version = version;
        self.row.owed = owed;
        self.save(io);
        // While the disk fails, only the oldest and the newest version matter.
        self.storing.truncate(1);
        self.storing.push((self.ticket, version));
    }

    /// If the same cluster is named again, it must send everything.
    pub fn forget_desired(&mut self, io: &mut Io) {
        self.row.version = Version::default();
        self.row.owed = None;
        self.save(io);
    }

    pub fn on_stored(&mut self, io: &Io) {
        for (_, version) in self.storing.extract_if(.., |(ticket, _)| io.journal.is_durable(*ticket)) {
            self.stored = version;
        }
    }

    /// From the first invitation that had one.
    pub fn name(&self) -> Option<&Name> {
        self.row.name.as_ref()
    }

    /// Whether a token has let it in, and it shows no other now.
    pub fn was_invited(&self) -> bool {
        self.row.joined.is_some() && self.row.joining.is_none()
    }

    /// `owner_named` says that the owner has named the controllers. They may be those of a cluster that has imported the
    /// bundle of the token's. `idle` says that the host has no instance.
    pub fn take_token(
        &mut self,
        io: &mut Io,
        token: Token,
        owner_named: bool,
        idle: bool,
    ) -> Result<(), Error> {
        let terms =
            token.pass.terms().ok_or_else(|| ErrorCode::Invalid.with("the token's signature is wrong"))?;
        let id = token.id();
        let issuer = token.pass.issuer;
        let pending = self.row.joining.as_ref();
        if self.row.joined == Some(id) || pending.is_some_and(|joining| joining.token.id() == id) {
            return Ok(());
        }
        if !owner_named && pending.is_some_and(|joining| joining.introduced) && idle {
            self.unenrol(io);
        }
        let enrolment = &mut self.row;
        let introduced = !owner_named && enrolment.cluster.is_none();
        if !owner_named {
            if enrolment.cluster.is_some_and(|(pinned, _)| pinned != issuer) {
                let message = "this host serves another cluster than the token's; to leave that one, run `moorline down` and `moorline id --reset`";
                return Err(ErrorCode::Conflict.with(message));
            }
            if introduced {
                io.membership.reset(&mut io.journal);
            }
            enrolment
                .controllers
                .retain(|(id, _)| !introduced && terms.controllers.iter().all(|(named, _)| named != id));
            for (id, addrs) in terms.controllers {
                enrolment.controllers.extend(addrs.is_empty().then_some((id, None)));
                enrolment.controllers.extend(addrs.into_iter().map(|addr| (id, Some(addr))));
                // Pinned before any connection, so the token is shown to no other cluster.
                enrolment.cluster.get_or_insert((issuer, id));
            }
        }
        enrolment.name = enrolment.name.take().or(terms.offer.and_then(|offer| offer.name));
        enrolment.joining = Some(Joining { token, introduced });
        self.save(io);
        Ok(())
    }

    fn unenrol(&mut self, io: &mut Io) {
        self.row = EnrolmentRow::default();
        io.membership.reset(&mut io.journal);
    }

    /// For a leader whose key and cluster have been verified.
    pub(crate) fn application(&self, session: Session) -> Option<ToController> {
        let token = &self.row.joining.as_ref()?.token;
        let (cluster, _) = self.row.cluster?;
        Some(ToController::Join { session, pass: token.pass.clone(), proof: token.prove(cluster, self.host) })
    }

    /// An error means that the host cannot go on.
    pub fn on_verdict(&mut self, io: &mut Io, result: Result<(), Error>, idle: bool) -> Result<(), Error> {
        let Some(Joining { token, introduced }) = self.row.joining.take() else { return Ok(()) };
        if result.is_ok() {
            tracing::info!("joined");
            self.row.joined = Some(token.id());
        } else if introduced && idle {
            self.unenrol(io);
        }
        self.save(io);
        result.map_err(|error| error.code().with(format!("cannot join: {}", clip(error.message(), 512))))
    }

    pub fn has_joined(&self, io: &Io) -> bool {
        self.row.joining.is_none() && io.journal.was_tried(self.ticket)
    }

    pub fn len(&self) -> usize {
        self.storing.len()
    }
}
