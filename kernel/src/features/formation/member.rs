//! A node that was given a list of members and their secret. It greets the others, and so finds its cluster or founds one.

use std::collections::{BTreeMap, BTreeSet};
use std::time::Duration;

use super::charter::{Candidacy, Charter, Signatory};
use crate::base::{Addr, ClusterId, Digest, Error, ErrorCode, Instant, Name, NodeId};
use crate::cluster::Nodes;
use crate::format::numbered;
use crate::io::{Io, LinkEvent};
use crate::limits;
use crate::model::{ClusterSecret, Version};
use crate::port::Records;
use crate::wire::{Greeting, Message, ToController};

/// Between two rounds of dials and greetings, before it has been admitted and after.
const EAGER: Duration = Duration::from_millis(250);
const SETTLED: Duration = Duration::from_secs(1);
/// How long a greeting counts.
const FRESH: Duration = Duration::from_secs(4);
/// How often the log says what it waits for.
const COMPLAIN: Duration = Duration::from_secs(10);

#[derive(Clone, Debug)]
pub struct MemberConfig {
    pub members: BTreeSet<Addr>,
    pub secret: ClusterSecret,
}

pub(crate) struct Member {
    secret: ClusterSecret,
    list: Digest,
    name: Name,
    opener: NodeId,
    candidacy: Candidacy,
    listed: BTreeMap<Addr, Place>,
    heard: BTreeMap<NodeId, (Instant, Greeting)>,
    /// Those that have greeted it, and have yet to be answered.
    owed: BTreeSet<NodeId>,
    /// What it last said of itself, so that a change is told at once.
    told: Option<Greeting>,
    /// A ledger has it as a member.
    admitted: bool,
    round_at: Instant,
    complain_at: Instant,
}

/// One listed address.
#[derive(Default)]
struct Place {
    /// The key that last answered there.
    key: Option<NodeId>,
    is_dialling: bool,
}

/// What the rest of the node knows of where it belongs.
#[derive(Clone, Copy)]
pub(crate) struct Whereabouts<'a> {
    pub cluster: Option<ClusterId>,
    /// Those of its own ledger, if it is a controller.
    pub nodes: Option<&'a Nodes>,
    /// The controllers that it sits with. Empty if it is none.
    pub controllers: &'a [(NodeId, Option<Addr>)],
    pub leader: Option<NodeId>,
}

/// The cluster that a member which was in none now belongs to.
pub(crate) enum Belonging {
    Founds(Charter),
    Joins(ClusterId, Vec<(NodeId, Option<Addr>)>),
}

impl MemberConfig {
    pub fn validate(&self) -> Result<(), Error> {
        match (1..=limits::CONTROLLERS).contains(&self.members.len()) {
            true => Ok(()),
            false => Err(ErrorCode::Invalid.with(format!(
                "list 1 to {} members, which become the controllers. Any other machine joins without being listed", limits::CONTROLLERS))),
        }
    }
}

impl Member {
    pub fn new(
        io: &mut Io,
        config: MemberConfig,
        (name, opener): (Name, NodeId),
        records: &Records,
    ) -> Result<Self, Error> {
        config.validate()?;
        let list: String = config.members.iter().map(|addr| format!("{addr}\n")).collect();
        Ok(Self {
            secret: config.secret,
            list: blake3::hash(list.as_bytes()).into(),
            name,
            opener,
            candidacy: Candidacy::load(io, records)?,
            listed: config.members.into_iter().map(|addr| (addr, Place::default())).collect(),
            heard: BTreeMap::new(),
            owed: BTreeSet::new(),
            told: None,
            admitted: false,
            round_at: io.now,
            complain_at: io.now + COMPLAIN,
        })
    }

    pub fn is_admitted(&self) -> bool {
        self.admitted
    }

    pub fn on_link(&mut self, io: &mut Io, event: &LinkEvent) {
        match event {
            LinkEvent::Answered { addr, result } if let Some(place) = self.listed.get_mut(addr) => {
                place.is_dialling = false;
                place.key = result.as_ref().ok().copied();
                if place.key == Some(io.me) && io.addresses.advertised().is_none() {
                    io.addresses.advertise(addr.clone());
                }
                if result.is_ok() {
                    self.told = None;
                }
            }
            LinkEvent::Lost(peer) => _ = self.heard.remove(peer),
            _ => {}
        }
    }

    pub fn on_greeting(&mut self, io: &mut Io, from: NodeId, body: &[u8], proof: Digest) {
        let greeting =
            self.secret.verify(from, io.me, body, proof).then(|| numbered::from_slice::<Greeting>(body).ok());
        let Some(greeting) = greeting.flatten() else {
            return io.refuse(from, "a greeting without the cluster secret");
        };
        self.owed.extend((!greeting.is_answer).then_some(from));
        self.heard.insert(from, (io.now, greeting));
    }

    fn greeting_of(&self, io: &Io, node: NodeId) -> Option<&Greeting> {
        match node == io.me {
            true => self.told.as_ref(),
            false => {
                self.heard.get(&node).filter(|(at, _)| io.now < *at + FRESH).map(|(_, greeting)| greeting)
            }
        }
    }

    /// Each listed address, with the key there if that has lately shown the secret.
    pub(super) fn listed(&self, io: &Io) -> impl Iterator<Item = (&Addr, Option<NodeId>)> {
        self.listed.iter().map(move |(addr, place)| {
            (addr, place.key.filter(|key| *key == io.me || self.greeting_of(io, *key).is_some()))
        })
    }

    /// The nodes of this cluster that have lately shown the secret.
    pub(super) fn proven(&self, io: &Io, cluster: ClusterId) -> impl Iterator<Item = NodeId> {
        let others = self.heard.iter().filter(move |(_, (_, greeting))| greeting.cluster == Some(cluster));
        others.map(|(node, _)| *node).chain([io.me])
    }

    pub(super) fn has_the_same_list(&self, io: &Io, node: NodeId) -> bool {
        node == io.me || self.greeting_of(io, node).is_some_and(|greeting| greeting.list == self.list)
    }

    /// Whether it knows of the membership that made it a controller, and is none. Then it has lost its disk.
    pub(super) fn has_lost_its_log(&self, io: &Io, cluster: ClusterId, node: NodeId, since: Version) -> bool {
        let is_only_a_host = |it: &Greeting| {
            it.cluster == Some(cluster) && it.membership >= since && it.controllers.is_empty()
        };
        node != io.me && self.greeting_of(io, node).is_some_and(is_only_a_host)
    }

    /// Where a member that is in no cluster belongs, once that is known.
    pub fn poll_belonging(&mut self, io: &mut Io) -> Option<Belonging> {
        if !self.candidacy.is_durable(io) {
            return None;
        }
        let greetings = || self.listed.values().filter_map(|place| self.greeting_of(io, place.key?));
        if let Some(charter) = self.candidacy.last_endorsed()
            && greetings().any(|greeting| greeting.cluster == Some(charter.id()))
        {
            return Some(Belonging::Founds(charter.clone()));
        }
        let of_controllers = greetings().filter(|greeting| greeting.has_begun);
        if let Some(Greeting { cluster: Some(cluster), controllers, .. }) =
            of_controllers.max_by_key(|greeting| greeting.membership)
        {
            return Some(Belonging::Joins(*cluster, controllers.clone()));
        }
        let (charter, endorsements) = self.draft(io).ok()?;
        self.candidacy.consider(io, charter.clone(), &endorsements).then_some(Belonging::Founds(charter))
    }

    /// The charter of the members as they are now, and what the others endorse. Or else why there is none.
    fn draft(&self, io: &Io) -> Result<(Charter, Vec<Option<ClusterId>>), String> {
        let mut signatories: Vec<Signatory> = Vec::new();
        let mut endorsements = Vec::new();
        let mut obstacles = Vec::new();
        for (addr, place) in &self.listed {
            let signatory = |id, opener, name: &Name, nonce| Signatory {
                addr: addr.clone(),
                id,
                opener,
                name: name.clone(),
                nonce,
            };
            match place.key.map(|key| (key, self.greeting_of(io, key))) {
                None => obstacles.push(format!("{addr} does not answer")),
                Some((key, _)) if signatories.iter().any(|other| other.id == key) => {
                    obstacles.push(format!("{addr} has the same key as another member"))
                }
                Some((key, _)) if key == io.me => {
                    signatories.push(signatory(key, self.opener, &self.name, self.candidacy.nonce()))
                }
                Some((_, None)) => obstacles.push(format!("{addr} does not show the same cluster secret")),
                Some((_, Some(theirs))) if theirs.cluster.is_some() => {
                    obstacles.push(format!("{addr} is in a cluster, and none of its controllers answers"))
                }
                Some((_, Some(theirs))) if theirs.list != self.list => {
                    obstacles.push(format!("{addr} has another list of members"))
                }
                Some((key, Some(theirs))) => {
                    signatories.push(signatory(key, theirs.opener, &theirs.name, theirs.nonce));
                    endorsements.push(theirs.endorsed);
                }
            }
        }
        if obstacles.is_empty() && !self.is_listed(io) {
            obstacles.push("it is not listed, and the members have yet to found one".into());
        }
        if obstacles.is_empty() {
            Ok((Charter(signatories), endorsements))
        } else {
            Err(obstacles.join("; "))
        }
    }

    fn is_listed(&self, io: &Io) -> bool {
        self.listed.values().any(|place| place.key == Some(io.me))
    }

    /// What it waits for, while it is in no cluster.
    pub fn obstacle(&self, io: &Io) -> String {
        format!(
            "this member is in no cluster yet: {}",
            self.draft(io).err().unwrap_or_else(|| "the members are founding one".into())
        )
    }

    pub fn flush(&mut self, io: &mut Io, here: Whereabouts) {
        let is_member =
            |node| here.nodes.and_then(|nodes| nodes.get(&node)).is_some_and(|row| row.has_secret.is_some());
        let is_admitted_by =
            |(_, greeting): &(Instant, Greeting)| greeting.admitted && greeting.cluster == here.cluster;
        self.admitted = self.admitted || is_member(io.me) || self.heard.values().any(is_admitted_by);
        let is_round = self.round_at <= io.now;
        if is_round {
            self.round_at = io.now + if self.admitted { SETTLED } else { EAGER };
            self.heard.retain(|_, (at, _)| io.now < *at + FRESH);
        }
        if here.cluster.is_none() && self.complain_at <= io.now {
            self.complain_at = io.now + COMPLAIN;
            tracing::warn!("{}", self.obstacle(io));
        }
        // Thousands of unlisted hosts would be a load on the controllers, and have nothing more to tell them.
        let is_quiet =
            self.admitted && here.leader.is_some() && here.controllers.is_empty() && !self.is_listed(io);
        if is_round && !is_quiet {
            self.dial(io);
        }
        if !self.candidacy.is_durable(io) {
            return;
        }
        let own = self.describe(io, here);
        let mut peers =
            BTreeMap::from_iter(std::mem::take(&mut self.owed).into_iter().map(|peer| (peer, true)));
        let has_news = self.told.replace(own.clone()).as_ref() != Some(&own);
        if has_news || (is_round && !is_quiet) {
            let controllers = here.controllers.iter().map(|(id, _)| *id).chain(here.leader);
            peers.extend(
                self.listed
                    .values()
                    .filter_map(|place| place.key)
                    .chain(controllers)
                    .map(|peer| (peer, false)),
            );
        }
        peers.remove(&io.me);
        for (peer, is_answer) in peers {
            let body = minicbor::to_vec(Greeting { admitted: is_member(peer), is_answer, ..own.clone() })
                .expect("our types encode");
            let proof = self.secret.proof(io.me, peer, &body);
            io.send(peer, &Message::Greeting(body, proof));
        }
        if is_round && here.leader.is_none() {
            self.ask_for_memberships(io, here);
        }
    }

    fn describe(&self, io: &Io, here: Whereabouts) -> Greeting {
        Greeting {
            list: self.list,
            name: self.name.clone(),
            opener: self.opener,
            nonce: self.candidacy.nonce(),
            endorsed: self.candidacy.endorsed(io.me).filter(|_| here.cluster.is_none()).map(Charter::id),
            cluster: here.cluster,
            membership: io.membership.version(),
            controllers: here.controllers.to_vec(),
            admitted: false,
            is_answer: false,
            has_begun: here.nodes.is_some_and(|nodes| !nodes.is_empty()),
        }
    }

    fn dial(&mut self, io: &mut Io) {
        for (addr, place) in &mut self.listed {
            let is_there = place.key.is_some_and(|key| key == io.me || io.links.is_connected(key));
            if !is_there && !std::mem::replace(&mut place.is_dialling, true) {
                io.links.dial(io.now, addr.clone());
            }
        }
    }

    /// The controllers may all have changed while this node was away. Any of the new ones answers a knock with the signed chain.
    fn ask_for_memberships(&self, io: &mut Io, here: Whereabouts) {
        let known = io.membership.version();
        for (peer, (_, greeting)) in &self.heard {
            if here.cluster.is_some() && greeting.cluster == here.cluster && greeting.membership > known {
                io.tell_controller(io.me, *peer, ToController::Knock(known));
            }
        }
    }

    pub fn put_off(&mut self, now: Instant) {
        self.round_at = now + EAGER;
    }

    pub fn deadline(&self) -> Instant {
        self.round_at
    }
}
