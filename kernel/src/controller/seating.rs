//! Adding and removing controllers. The ledger holds the one change that is under way, so whichever
//! controller leads can carry it on.

use std::collections::BTreeMap;
use std::time::Duration;

use super::fellows::PING;
use super::leader::Leader;
use super::proposals::{self, Origin};
use crate::api::{ControllerInfo, ControllerState, Health};
use crate::base::{Error, ErrorCode, Instant, Name, NodeId, Signed};
use crate::io::Io;
use crate::ledger::{Caller, Command, Ledger, MemberChange, MemberCommand, NodeCommand, NodeKind};
use crate::limits;
use crate::model::{Membership, Seat, Tier};
use crate::port::{Effect, LogCommand, Members};
use crate::wire::{Ping, ToHost};

const RETRY: Duration = Duration::from_millis(500);

#[derive(Default)]
pub(super) struct Seating {
    heard: BTreeMap<NodeId, (Instant, Ping)>,
    /// As the log last committed them.
    pub members: Option<Members>,
    invitation: Option<Invitation>,
    removals: Vec<Removal>,
    /// What the log was last asked for, and when.
    asked: Option<(Members, Instant)>,
    /// The Seeds in the pings have been looked at since the last one came.
    registered: bool,
}

struct Invitation {
    caller: Caller,
    actor: String,
    node: NodeId,
    membership: Membership,
    send_at: Instant,
    deadline: Instant,
}

struct Removal {
    caller: Caller,
    actor: String,
    node: NodeId,
    asked: Instant,
}

impl Seating {
    pub fn hear(&mut self, from: NodeId, at: Instant, ping: &Ping) {
        self.heard.insert(from, (at, ping.clone()));
        self.registered = false;
    }

    fn recent(&self, io: &Io, node: NodeId) -> Option<&Ping> {
        let (at, ping) = self.heard.get(&node)?;
        (io.now < *at + PING * 4 && io.can_reach(node)).then_some(ping)
    }

    /// Whether it has shown since `asked` that it is there, with a log to vote with.
    fn is_able(&self, io: &Io, node: NodeId, asked: Instant) -> bool {
        let able = |(at, ping): &(Instant, Ping)| *at > asked && ping.applied.is_some() && !ping.stalled;
        node == io.me || (io.can_reach(node) && self.heard.get(&node).is_some_and(able))
    }

    /// Whether a controller without a host, which sends no heartbeats, is alive until the returned time.
    pub fn alive_until(&self, node: NodeId) -> Option<Instant> {
        self.heard.get(&node).map(|(at, _)| *at + PING * 4)
    }

    pub fn abandon(&mut self, io: &mut Io) {
        let invited = self.invitation.take().map(|invitation| invitation.caller);
        for caller in self.removals.drain(..).map(|removal| removal.caller).chain(invited) {
            io.answer(caller, Err(proposals::deposed()));
        }
    }
}

impl Leader {
    /// A controller that is alive stays until a majority of the others has as many of the blobs as it has.
    pub fn check_stock(&self, io: &Io, ledger: &Ledger, node: NodeId) -> Result<(), Error> {
        let lacking = |node| {
            if node == io.me {
                Some(self.lacking)
            } else {
                self.seating.recent(io, node).map(|ping| ping.lacking)
            }
        };
        let Some(own) = lacking(node) else { return Ok(()) };
        let others: Vec<_> = ledger.cluster.membership.seats.keys().filter(|other| **other != node).collect();
        let behind =
            others.iter().filter(|other| lacking(***other).is_some_and(|theirs| theirs > own)).count();
        if behind * 2 >= others.len() {
            return Err(ErrorCode::Busy.with(format!(
                "the other controllers are still copying packages and job data from {}; try again",
                ledger.name_of(node)
            )));
        }
        Ok(())
    }

    fn has_failing_disk(&self, io: &Io, controller: NodeId) -> bool {
        match controller == io.me {
            true => io.journal.is_failing(),
            false => self.seating.recent(io, controller).is_some_and(|ping| ping.stalled),
        }
    }

    /// Refuses `bytes` of new records unless a majority of the controllers has room for them. What is left of their
    /// disks is for the commands that free some. Of the others' room, only whether there is any is known.
    pub fn take_room(&self, io: &mut Io, ledger: &Ledger, bytes: usize) -> Result<(), Error> {
        let needed = bytes as u64 * limits::DISK_PER_BYTE;
        let seats = &ledger.cluster.membership.seats;
        let lacks_room = |id: &&NodeId| match **id == io.me {
            true => io.journal.room() < needed,
            false => self.has_failing_disk(io, **id),
        };
        let full: Vec<_> =
            seats.keys().filter(lacks_room).map(|id| ledger.name_of(*id).to_string()).collect();
        if full.len() * 2 >= seats.len() {
            return Err(ErrorCode::Io.with(format!(
                "nothing was changed: no room is left for it on the disk of {}. Work can still be stopped and removed",
                full.join(" and ")
            )));
        }
        io.journal.spend(needed);
        Ok(())
    }

    /// The membership that would add `node`.
    pub fn offer_seat(&self, ledger: &Ledger, node: NodeId) -> Result<Membership, Error> {
        ledger.may_seat(node)?;
        let (contact, name) = (&self.fleet.contacts[&node], ledger.name_of(node));
        if self.seating.invitation.is_some() {
            return Err(ErrorCode::Conflict.with("another controller is being added; wait for that"));
        }
        if contact.health != Health::Healthy {
            return Err(ErrorCode::Unreachable
                .with(format!("{name} is {}; a new controller must be running", contact.health)));
        }
        let addr = ledger.nodes[&node].addr.clone().or(contact.advertised.clone()).ok_or_else(|| {
            ErrorCode::Conflict.with(format!(
                "no address is known for {name}; list it by address, or start it with --listen and --advertise"
            ))
        })?;
        let mut membership = ledger.cluster.membership.successor();
        membership.seats.insert(node, Seat { since: membership.version, addr: Some(addr) });
        Ok(membership)
    }

    pub fn invite(&mut self, io: &Io, caller: Caller, actor: String, node: NodeId, membership: Membership) {
        let deadline = io.now + limits::DIAL_DEADLINE;
        self.seating.invitation =
            Some(Invitation { caller, actor, node, membership, send_at: io.now, deadline });
    }

    pub fn on_accept(&mut self, io: &mut Io, ledger: &Ledger, from: NodeId, signed: Signed<Membership>) {
        // Its wrap would lack the generation that is about to begin. It is invited again in a moment.
        if ledger.cluster.vault.due && !self.cannot_rotate {
            return;
        }
        let cluster = ledger.cluster.id;
        let answers = |asked: &mut Invitation| {
            asked.node == from && signed.open(from, cluster).as_ref() == Some(&asked.membership)
        };
        let Some(Invitation { caller, actor, node, membership, .. }) =
            self.seating.invitation.take_if(answers)
        else {
            return io.refuse(from, "it was not offered that seat");
        };
        let opener = self.fleet.live(node).map(|live| live.opener);
        let left = || {
            ErrorCode::Unreachable.with(format!("{} has no session with the leader", ledger.name_of(node)))
        };
        let wrap = match ledger
            .data_key(&self.identity)
            .and_then(|key| Ok(key.wrap(opener.ok_or_else(left)?, &mut io.entropy)))
        {
            Ok(wrap) => wrap,
            Err(error) => return io.answer(caller, Err(error)),
        };
        let mut link = membership.endorsed_by(&self.identity, cluster);
        link.signatures.push((node, signed));
        self.proposals.push(
            Some(actor),
            Command::Seat(MemberCommand::Add { node, membership, link, wrap }),
            Origin::Call(caller),
        );
    }

    pub fn begin_removal(&mut self, io: &Io, caller: Caller, actor: String, node: NodeId) {
        self.seating.removals.push(Removal { caller, actor, node, asked: io.now });
    }

    /// Proposes each removal once enough of the rest have shown that they can go on, or refuses it.
    fn flush_removals(&mut self, io: &mut Io, ledger: &Ledger) {
        for removal in std::mem::take(&mut self.seating.removals) {
            let rest = || ledger.cluster.membership.seats.keys().copied().filter(|id| *id != removal.node);
            let away = rest().filter(|id| !self.seating.is_able(io, *id, removal.asked));
            let away: Vec<_> = away.map(|id| ledger.name_of(id).to_string()).collect();
            if rest().count() - away.len() > rest().count() / 2 {
                let command = Command::Seat(MemberCommand::Remove(removal.node));
                self.proposals.push(Some(removal.actor), command, Origin::Call(removal.caller));
            } else if io.now < removal.asked + PING * 3 {
                self.seating.removals.push(removal);
            } else {
                let message = format!(
                    "without {}, the rest would have no quorum, since these do not answer or cannot write: {}. \
                     Remove those first",
                    ledger.name_of(removal.node),
                    away.join(", ")
                );
                io.answer(removal.caller, Err(ErrorCode::Conflict.with(message)));
            }
        }
    }

    /// Sends the invitation, and asks the log for the members that the ledger calls for.
    pub fn flush_seating(&mut self, io: &mut Io, ledger: &Ledger) {
        self.flush_removals(io, ledger);
        if let Some(Invitation { caller, node, .. }) =
            self.seating.invitation.take_if(|asked| asked.deadline <= io.now)
        {
            io.answer(
                caller,
                Err(ErrorCode::Unreachable.with(format!("{} did not take the seat", ledger.name_of(node)))),
            );
        }
        if let Some(asked) = self.seating.invitation.as_mut().filter(|asked| asked.send_at <= io.now) {
            asked.send_at = io.now + RETRY;
            io.tell_host(asked.node, ToHost::Invite(asked.membership.clone()));
        }
        let Some(members) = &self.seating.members else { return };
        let mut wanted = Members {
            voters: ledger.cluster.membership.seats.keys().copied().collect(),
            ..Members::default()
        };
        match ledger.cluster.changing {
            Some(MemberChange::Leaving(node)) => drop(wanted.voters.remove(&node)),
            Some(MemberChange::Joining(node)) if !members.voters.contains(&node) => {
                // A voter that is far behind, or away, would only make the quorum harder to reach.
                let of_this_seat =
                    |ping: &&Ping| ping.membership >= ledger.cluster.membership.seats[&node].since;
                let applied =
                    self.seating.recent(io, node).filter(of_this_seat).and_then(|ping| ping.applied);
                let near =
                    applied.is_some_and(|applied| applied.index + 1024 >= ledger.cluster.version.index);
                // Once asked for, its vote may already count, and must not be taken back.
                let promoted =
                    self.seating.asked.as_ref().is_some_and(|(asked, _)| asked.voters.contains(&node));
                if !(promoted || (near && members.learners.contains(&node))) {
                    wanted.voters.remove(&node);
                    wanted.learners.insert(node);
                }
            }
            _ => {}
        }
        // Each leadership asks at least once, which also settles a change that its predecessor left half done.
        let settled = self
            .seating
            .asked
            .as_ref()
            .is_some_and(|(asked, at)| *asked == wanted && (*members == wanted || io.now < *at + RETRY));
        if !settled {
            self.seating.asked = Some((wanted.clone(), io.now));
            io.effects.push_back(Effect::Log(LogCommand::SetMembers { term: self.term, members: wanted }));
        }
    }

    /// What the ledger has yet to record about the controllers, and about their Seeds.
    pub fn plan_seats(&mut self, io: &Io, ledger: &Ledger) -> Vec<Command> {
        let old = &ledger.cluster.membership;
        if old.seats.len() == 1 && old.version.index == 0 {
            return Vec::new();
        }
        let mut commands = Vec::new();
        let mut membership = old.successor();
        match (ledger.cluster.changing, &self.seating.members) {
            (Some(MemberChange::Joining(node)), Some(members)) if members.voters.contains(&node) => {
                commands.push(Command::Seat(MemberCommand::Seated(node)));
            }
            (Some(MemberChange::Leaving(node)), Some(members))
                if !members.voters.contains(&node) && !members.learners.contains(&node) && node != io.me =>
            {
                membership.seats.remove(&node);
            }
            _ => {}
        }
        for (id, seat) in &mut membership.seats {
            let advertised = if *id == io.me {
                io.addr.as_ref()
            } else {
                self.seating.recent(io, *id).and_then(|ping| ping.addr.as_ref())
            };
            let answered = ledger.nodes.get(id).and_then(|row| row.addr.as_ref());
            seat.addr = answered.or(advertised).cloned().or(seat.addr.take());
        }
        // An invitation names the next membership, so a mere change of address waits for it.
        if membership.seats != old.seats && self.seating.invitation.is_none() && self.proposals.len() == 0
            || membership.seats.len() < old.seats.len()
        {
            let link = membership.endorsed_by(&self.identity, ledger.cluster.id);
            commands.push(Command::Seat(MemberCommand::Amend { membership, link }));
        }
        if !std::mem::replace(&mut self.seating.registered, true) {
            for (owner, (_, ping)) in self.seating.heard.iter().filter(|(id, _)| old.seats.contains_key(id)) {
                commands.extend(unregistered(ledger, *owner, &ping.seeds));
            }
        }
        commands
    }

    pub fn controllers(&self, io: &Io, ledger: &Ledger) -> Vec<ControllerInfo> {
        let info = |(&id, seat): (&NodeId, &Seat)| {
            let name = ledger.name_of(id).to_string();
            let reachable = id == io.me || self.seating.recent(io, id).is_some();
            let state = match ledger.cluster.changing {
                Some(MemberChange::Joining(node)) if node == id => ControllerState::Joining,
                Some(MemberChange::Leaving(node)) if node == id => ControllerState::Leaving,
                _ => ControllerState::Voting,
            };
            let settled = state == ControllerState::Voting && io.now >= self.fleet.listening_since + PING * 4;
            let only_host = settled && !reachable && self.fleet.contacts[&id].health == Health::Healthy;
            let problem = only_host.then(|| {
                ErrorCode::Damaged.with(format!(
                    "{name} runs as a host, without its copy of the ledger; to rebuild it, \
                 run `moorline controllers remove {name}`, and then `add`"
                ))
            });
            let disk = || ErrorCode::Io.with(format!("the disk of {name} is full, failing or hung"));
            let problem = problem
                .or_else(|| self.has_failing_disk(io, id).then(disk))
                .or_else(|| self.peer_files.problem(id))
                .or_else(|| ledger.seat_doubt(id).map(|doubt| ErrorCode::Conflict.with(doubt)));
            let (leader, addr) = (id == io.me && self.term > 0, seat.addr.as_ref().map(ToString::to_string));
            ControllerInfo { id, name, leader, state, addr, reachable, problem }
        };
        let mut infos: Vec<_> = ledger.cluster.membership.seats.iter().map(info).collect();
        infos.sort_by(|a, b| a.name.cmp(&b.name));
        infos
    }
}

/// Registers those of a controller's Seeds that the ledger does not have as they are now.
pub(super) fn unregistered<'a>(
    ledger: &'a Ledger,
    owner: NodeId,
    seeds: &'a [(NodeId, Name, Tier)],
) -> impl Iterator<Item = Command> + 'a {
    let known = move |node, tier| {
        ledger.nodes.get(node).is_some_and(|row| row.kind == NodeKind::Seed { registered: tier, owner })
    };
    let missing = seeds.iter().filter(move |(node, _, tier)| !known(node, *tier)).cloned();
    missing
        .map(move |(node, name, tier)| Command::Node(NodeCommand::RegisterSeed { node, owner, name, tier }))
}
