//! Adding and removing controllers. The ledger holds the one change that is under way, so whichever
//! controller leads can carry it on.

use std::collections::BTreeMap;
use std::time::Duration;

use super::controllers::{MemberChange, MemberCommand};
use super::fleet::Fleet;
use super::handling::deposed;
use super::nodes::{NodeCommand, NodeKind, Nodes};
use super::peers::PING;
use super::view::ClusterView;
use crate::api::{ControllerInfo, ControllerState, Health};
use crate::base::{Addr, Error, ErrorCode, Identity, Instant, Name, NodeId, Signed};
use crate::format::Level;
use crate::io::Io;
use crate::limits;
use crate::model::{Caller, Member, Membership, Tier};
use crate::port::{Effect, LogCommand, Members};
use crate::wire::{Ping, ToHost};

const RETRY: Duration = Duration::from_millis(500);

#[derive(Default)]
pub(crate) struct MemberChanges {
    heard: BTreeMap<NodeId, (Instant, Ping)>,
    /// As the log last committed them.
    voters: Option<Members>,
    invitation: Option<Invitation>,
    removals: Vec<Removal>,
    /// What the log was last asked for, and when.
    asked: Option<(Members, Instant)>,
    /// The Seeds in the pings have been looked at since the last one came.
    registered: bool,
}

struct Invitation {
    caller: Option<Caller>,
    actor: String,
    node: NodeId,
    membership: Membership,
    send_at: Instant,
    deadline: Instant,
}

struct Removal {
    caller: Option<Caller>,
    actor: String,
    node: NodeId,
    asked: Instant,
}

/// A change that is ready to be proposed. Without a caller, the leader began it by itself.
pub(crate) struct Requested {
    pub caller: Option<Caller>,
    pub actor: String,
    pub command: MemberCommand,
}

impl MemberChanges {
    pub fn on_members(&mut self, members: Option<Members>) {
        self.voters = members;
    }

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

    pub fn abandon(&mut self, io: &mut Io) {
        let invited = self.invitation.take().map(|invitation| invitation.caller);
        for caller in self.removals.drain(..).map(|removal| removal.caller).chain(invited).flatten() {
            io.answer(caller, Err(deposed()));
        }
    }

    /// Whether no change is being prepared.
    pub fn is_idle(&self) -> bool {
        self.invitation.is_none() && self.removals.is_empty()
    }

    /// The highest level that every controller has. One that has not been heard may have no more than its protocol implies.
    pub fn common_level(&self, io: &Io, view: ClusterView, own: Level) -> Level {
        let level = |id: &NodeId| self.heard.get(id).map_or(Level::NUMBERED, |(_, ping)| ping.level);
        view.controllers.membership.members.keys().filter(|id| **id != io.me).map(level).fold(own, Level::min)
    }

    /// The names of the controllers that are not known to have this level.
    pub fn below(&self, io: &Io, view: ClusterView, level: Level) -> Vec<String> {
        let lacks =
            |id: &&NodeId| **id != io.me && self.heard.get(id).is_none_or(|(_, ping)| ping.level < level);
        view.controllers
            .membership
            .members
            .keys()
            .filter(lacks)
            .map(|id| view.nodes.name_of(*id).to_string())
            .collect()
    }

    /// A controller that is alive stays until a majority of the others has as many of the blobs as it has. This one
    /// lacks `lacking_here`.
    pub fn check_blobs(
        &self,
        io: &Io,
        view: ClusterView,
        node: NodeId,
        lacking_here: u64,
    ) -> Result<(), Error> {
        let lacking = |node| {
            if node == io.me { Some(lacking_here) } else { self.recent(io, node).map(|ping| ping.lacking) }
        };
        let Some(own) = lacking(node) else { return Ok(()) };
        let others: Vec<_> =
            view.controllers.membership.members.keys().filter(|other| **other != node).collect();
        let behind =
            others.iter().filter(|other| lacking(***other).is_some_and(|theirs| theirs > own)).count();
        if behind * 2 >= others.len() {
            return Err(ErrorCode::Busy.with(format!(
                "the other controllers are still copying packages and job data from {}; try again",
                view.nodes.name_of(node)
            )));
        }
        Ok(())
    }

    fn has_failing_disk(&self, io: &Io, controller: NodeId) -> bool {
        match controller == io.me {
            true => io.journal.is_failing(),
            false => self.recent(io, controller).is_some_and(|ping| ping.stalled),
        }
    }

    /// Refuses `bytes` of new records unless a majority of the controllers has room for them. What is left of their
    /// disks is for the commands that free some. Of the others' room, only whether there is any is known.
    /// Returns what the records take of this controller's disk.
    pub fn check_room(&self, io: &Io, view: ClusterView, bytes: usize) -> Result<u64, Error> {
        let needed = bytes as u64 * limits::DISK_PER_BYTE;
        let members = &view.controllers.membership.members;
        let lacks_room = |id: &&NodeId| match **id == io.me {
            true => io.journal.room() < needed,
            false => self.has_failing_disk(io, **id),
        };
        let full: Vec<_> =
            members.keys().filter(lacks_room).map(|id| view.nodes.name_of(*id).to_string()).collect();
        if full.len() * 2 >= members.len() {
            return Err(ErrorCode::Io.with(format!(
                "nothing was changed: no room is left for it on the disk of {}. Work can still be stopped and removed",
                full.join(" and ")
            )));
        }
        Ok(needed)
    }

    /// The membership that would add `node`.
    pub fn next_membership(
        &self,
        io: &Io,
        view: ClusterView,
        fleet: &Fleet,
        node: NodeId,
        listed_at: Option<Addr>,
    ) -> Result<Membership, Error> {
        view.controllers.may_add(view.nodes, node)?;
        let contact = &fleet[&node];
        let name = view.nodes.name_of(node);
        if self.invitation.is_some() {
            return Err(ErrorCode::Conflict.with("another controller is being added; wait for that"));
        }
        if contact.health != Health::Healthy {
            return Err(ErrorCode::Unreachable
                .with(format!("{name} is {}; a new controller must be running", contact.health)));
        }
        view.nodes.check_level(node, view.cluster.level)?;
        let known =
            view.nodes[&node].addr.as_ref().or(contact.advertised.as_ref()).or(io.links.dialled(node));
        let addr = listed_at.or(known.cloned()).ok_or_else(|| {
            ErrorCode::Conflict.with(format!(
                "no address is known for {name}; list it by address, or start it with --listen and --advertise"
            ))
        })?;
        let mut membership = view.controllers.membership.successor();
        membership.members.insert(node, Member { since: membership.version, addr: Some(addr) });
        Ok(membership)
    }

    pub fn invite(
        &mut self,
        io: &Io,
        caller: Option<Caller>,
        actor: String,
        node: NodeId,
        membership: Membership,
    ) {
        let deadline = io.now + limits::DIAL_DEADLINE;
        self.invitation = Some(Invitation { caller, actor, node, membership, send_at: io.now, deadline });
    }

    pub fn on_accept(
        &mut self,
        io: &mut Io,
        view: ClusterView,
        fleet: &Fleet,
        identity: &Identity,
        from: NodeId,
        signed: Signed<Membership>,
    ) -> Option<Requested> {
        let cluster = view.cluster.id;
        let answers = |asked: &mut Invitation| {
            asked.node == from && signed.open(from, cluster).as_ref() == Some(&asked.membership)
        };
        let Some(Invitation { caller, actor, node, membership, .. }) = self.invitation.take_if(answers)
        else {
            io.refuse(from, "it was not offered that membership");
            return None;
        };
        let opener = fleet.get(&node).and_then(|contact| Some(contact.live.as_ref()?.opener));
        let left = || {
            ErrorCode::Unreachable
                .with(format!("{} has no session with the leader", view.nodes.name_of(node)))
        };
        let wrap = view
            .vault
            .data_key(identity)
            .and_then(|key| Ok(key.wrap(opener.ok_or_else(left)?, &mut io.entropy)));
        let wrap = wrap.map_err(|error| fail(io, caller, error)).ok()?;
        let mut link = membership.endorsed_by(identity, cluster);
        link.signatures.push((node, signed));
        Some(Requested { caller, actor, command: MemberCommand::Add { node, membership, link, wrap } })
    }

    pub fn begin_removal(&mut self, io: &Io, caller: Option<Caller>, actor: String, node: NodeId) {
        self.removals.push(Removal { caller, actor, node, asked: io.now });
    }

    /// Returns each removal once enough of the rest have shown that they can go on, or refuses it.
    pub fn flush_removals(&mut self, io: &mut Io, view: ClusterView) -> Vec<Requested> {
        let mut approved = Vec::new();
        for removal in std::mem::take(&mut self.removals) {
            let rest =
                || view.controllers.membership.members.keys().copied().filter(|id| *id != removal.node);
            let away = rest().filter(|id| !self.is_able(io, *id, removal.asked));
            let away: Vec<_> = away.map(|id| view.nodes.name_of(id).to_string()).collect();
            if rest().count() - away.len() > rest().count() / 2 {
                let Removal { caller, actor, node, .. } = removal;
                approved.push(Requested { caller, actor, command: MemberCommand::Remove(node) });
            } else if io.now < removal.asked + PING * 3 {
                self.removals.push(removal);
            } else {
                let message = format!(
                    "without {}, the rest would have no quorum, since these do not answer or cannot write: {}. \
                     Remove those first",
                    view.nodes.name_of(removal.node),
                    away.join(", ")
                );
                fail(io, removal.caller, ErrorCode::Conflict.with(message));
            }
        }
        approved
    }

    /// Sends the invitation, and asks the log for the members that the ledger calls for.
    pub fn flush(&mut self, io: &mut Io, view: ClusterView, term: u64) {
        if let Some(Invitation { caller, node, .. }) =
            self.invitation.take_if(|asked| asked.deadline <= io.now)
        {
            fail(
                io,
                caller,
                ErrorCode::Unreachable
                    .with(format!("{} did not agree to be a controller", view.nodes.name_of(node))),
            );
        }
        if let Some(asked) = self.invitation.as_mut().filter(|asked| asked.send_at <= io.now) {
            asked.send_at = io.now + RETRY;
            io.tell_host(asked.node, ToHost::Invite(asked.membership.clone()));
        }
        let Some(members) = &self.voters else { return };
        let mut wanted = Members {
            voters: view.controllers.membership.members.keys().copied().collect(),
            ..Members::default()
        };
        match view.controllers.changing {
            Some(MemberChange::Leaving(node)) => drop(wanted.voters.remove(&node)),
            Some(MemberChange::Joining(node)) if !members.voters.contains(&node) => {
                // A voter that is far behind, or away, would only make the quorum harder to reach.
                let of_this_membership =
                    |ping: &&Ping| ping.membership >= view.controllers.membership.members[&node].since;
                let applied = self.recent(io, node).filter(of_this_membership).and_then(|ping| ping.applied);
                let near = applied.is_some_and(|applied| applied.index + 1024 >= view.cluster.version.index);
                // Once asked for, its vote may already count, and must not be taken back.
                let promoted = self.asked.as_ref().is_some_and(|(asked, _)| asked.voters.contains(&node));
                if !(promoted || (near && members.learners.contains(&node))) {
                    wanted.voters.remove(&node);
                    wanted.learners.insert(node);
                }
            }
            _ => {}
        }
        // Each leadership asks at least once, which also settles a change that its predecessor left half done.
        let settled = self
            .asked
            .as_ref()
            .is_some_and(|(asked, at)| *asked == wanted && (*members == wanted || io.now < *at + RETRY));
        if !settled {
            self.asked = Some((wanted.clone(), io.now));
            io.push(Effect::Log(LogCommand::SetMembers { term, members: wanted }));
        }
    }

    /// What the ledger has yet to record about the controllers. `quiet` says that no other command waits.
    pub fn plan(&self, io: &Io, view: ClusterView, identity: &Identity, quiet: bool) -> Vec<MemberCommand> {
        let old = &view.controllers.membership;
        if old.members.len() == 1 && old.version.index == 0 {
            return Vec::new();
        }
        let mut commands = Vec::new();
        let mut membership = old.successor();
        match (view.controllers.changing, &self.voters) {
            (Some(MemberChange::Joining(node)), Some(members)) if members.voters.contains(&node) => {
                commands.push(MemberCommand::Promoted(node));
            }
            (Some(MemberChange::Leaving(node)), Some(members))
                if !members.voters.contains(&node) && !members.learners.contains(&node) && node != io.me =>
            {
                membership.members.remove(&node);
            }
            _ => {}
        }
        for (id, member) in &mut membership.members {
            let advertised = if *id == io.me {
                io.addresses.advertised()
            } else {
                self.recent(io, *id).and_then(|ping| ping.addr.as_ref())
            };
            let answered = view.nodes.get(id).and_then(|row| row.addr.as_ref());
            member.addr = answered.or(advertised).cloned().or(member.addr.take());
        }
        // An invitation names the next membership, so a mere change of address waits for it.
        if membership.members != old.members && self.invitation.is_none() && quiet
            || membership.members.len() < old.members.len()
        {
            let link = membership.endorsed_by(identity, view.cluster.id);
            commands.push(MemberCommand::Amend { membership, link });
        }

        commands
    }

    /// Registers the other controllers' Seeds.
    pub fn plan_seeds(&mut self, view: ClusterView) -> Vec<NodeCommand> {
        if std::mem::replace(&mut self.registered, true) {
            return Vec::new();
        }
        let members =
            self.heard.iter().filter(|(id, _)| view.controllers.membership.members.contains_key(id));
        members.flat_map(|(owner, (_, ping))| unregistered(view.nodes, *owner, &ping.seeds)).collect()
    }

    /// `problem` is asked about a controller that has none of its own.
    pub fn infos(
        &self,
        io: &Io,
        view: ClusterView,
        fleet: &Fleet,
        leads: bool,
        problem: impl Fn(NodeId) -> Option<Error>,
    ) -> Vec<ControllerInfo> {
        let info = |(&id, member): (&NodeId, &Member)| {
            let name = view.nodes.name_of(id).to_string();
            let reachable = id == io.me || self.recent(io, id).is_some();
            let state = match view.controllers.changing {
                Some(MemberChange::Joining(node)) if node == id => ControllerState::Joining,
                Some(MemberChange::Leaving(node)) if node == id => ControllerState::Leaving,
                _ => ControllerState::Voting,
            };
            let settled = state == ControllerState::Voting && io.now >= fleet.listening_since() + PING * 4;
            let only_host = settled && !reachable && fleet[&id].health == Health::Healthy;
            let damage = only_host.then(|| {
                ErrorCode::Damaged.with(format!(
                    "{name} runs as a host, without its copy of the ledger; to rebuild it, \
                 run `moorline controllers remove {name}`, and then `add`"
                ))
            });
            let disk = || ErrorCode::Io.with(format!("the disk of {name} is full, failing or hung"));
            let problem = damage.or_else(|| self.has_failing_disk(io, id).then(disk)).or_else(|| problem(id));
            let leader = id == io.me && leads;
            let addr = member.addr.as_ref().map(ToString::to_string);
            ControllerInfo { id, name, leader, state, addr, reachable, problem }
        };
        let mut infos: Vec<_> = view.controllers.membership.members.iter().map(info).collect();
        infos.sort_by(|a, b| a.name.cmp(&b.name));
        infos
    }
}

fn fail(io: &mut Io, caller: Option<Caller>, error: Error) {
    match caller {
        Some(caller) => io.answer(caller, Err(error)),
        None => tracing::warn!("cannot change the controllers yet: {error}"),
    }
}

/// Registers those of a controller's Seeds that the ledger does not have as they are now.
pub(crate) fn unregistered(
    nodes: &Nodes,
    owner: NodeId,
    seeds: &[(NodeId, Name, Tier)],
) -> impl Iterator<Item = NodeCommand> {
    let known = move |node, tier| {
        nodes.get(node).is_some_and(|row| row.kind == NodeKind::Seed { registered: tier, owner })
    };
    let missing = seeds.iter().filter(move |(node, _, tier)| !known(node, *tier)).cloned();
    missing.map(move |(node, name, tier)| NodeCommand::RegisterSeed { node, owner, name, tier })
}
