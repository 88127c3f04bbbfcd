//! Before a controller recovers its cluster, it asks the other nodes whether the cluster needs that.

use std::collections::{BTreeMap, BTreeSet};
use std::time::Duration;

use crate::base::codec::Kind;
use crate::base::{ClusterId, Error, ErrorCode, Instant, Name, NodeId};
use crate::format::numbered;
use crate::io::{LinkEvent, Links};
use crate::ledger::Ledger;
use crate::limits;
use crate::model::Tier;
use crate::port::{NetCommand, NetEvent};
use crate::protocol::Protocol;
use crate::wire::{Message, Standing};

/// Hosts that are asked beside the controllers. They know of controllers that this ledger has never heard of.
const HOSTS: usize = 16;
const ASK_EVERY: Duration = Duration::from_millis(250);

/// Driven like a kernel that has only a network.
#[derive(Debug)]
pub struct Lookout {
    me: NodeId,
    cluster: ClusterId,
    /// The one that the recovery would begin.
    epoch: u32,
    /// With this one.
    controllers: BTreeSet<NodeId>,
    names: BTreeMap<NodeId, Name>,
    links: Links,
    dials: usize,
    /// Each node that has been reached, with its last answer.
    reached: BTreeMap<NodeId, Option<Standing>>,
    ask_at: Instant,
    until: Instant,
}

impl Lookout {
    /// By default, the new `epoch` is the one after the ledger's.
    pub fn new(now: Instant, me: NodeId, ledger: &Ledger, epoch: Option<u32>) -> Self {
        let members = &ledger.controllers.membership.members;
        let hosts = ledger
            .nodes
            .iter()
            .filter(|(id, row)| row.tier >= Tier::Paired && row.addr.is_some() && !members.contains_key(id));
        let asked: BTreeSet<_> = members
            .keys()
            .chain(hosts.map(|(id, _)| id).take(HOSTS))
            .copied()
            .filter(|id| *id != me)
            .collect();
        let recorded = asked.iter().flat_map(|id| {
            [members.get(id).map(|member| &member.addr), ledger.nodes.get(id).map(|row| &row.addr)]
        });
        let addrs: BTreeSet<_> = recorded.flatten().flatten().collect();
        let mut links = Links::new(me, Protocol::CURRENT);
        for addr in &addrs {
            links.dial(now, (*addr).clone());
        }
        Self {
            me,
            cluster: ledger.cluster.id,
            epoch: epoch.unwrap_or(ledger.cluster.version.epoch + 1),
            controllers: members.keys().copied().collect(),
            names: asked.into_iter().map(|id| (id, ledger.nodes.name_of(id))).collect(),
            links,
            dials: addrs.len(),
            reached: BTreeMap::new(),
            ask_at: now,
            until: now + limits::DIAL_DEADLINE + ASK_EVERY,
        }
    }

    pub fn handle(&mut self, now: Instant, event: NetEvent) {
        self.links.handle(now, event);
    }

    pub fn poll_command(&mut self) -> Option<NetCommand> {
        self.links.poll_command()
    }

    pub fn deadline(&self) -> Instant {
        self.ask_at
    }

    /// Returns the verdict, once there is one. A leader that has only just lost its quorum is given until the deadline
    /// to notice.
    pub fn flush(&mut self, now: Instant) -> Option<Result<(), Error>> {
        self.links.tick(now);
        while let Some(event) = self.links.poll_event() {
            match event {
                LinkEvent::Answered { .. } => self.dials -= 1,
                LinkEvent::Opened(peer) if self.names.contains_key(&peer) => {
                    self.reached.entry(peer).or_default();
                    self.ask_at = now;
                }
                LinkEvent::Received { peer, bytes } => {
                    if let (Ok(Message::Standing(standing)), Some(last)) =
                        (self.links.read(&bytes), self.reached.get_mut(&peer))
                    {
                        *last = Some(standing);
                    }
                }
                _ => {}
            }
        }
        if self.ask_at <= now {
            self.ask_at = now + ASK_EVERY;
            for peer in self.reached.keys() {
                self.links.send(*peer, numbered::encode(Kind::Message, &Message::Inquiry(self.cluster)));
            }
        }
        let all_heard = self.dials == 0 && self.reached.values().all(Option::is_some);
        let is_over = now >= self.until;
        match self
            .quorum(is_over)
            .or_else(|| self.later_epoch())
            .or_else(|| self.leader().filter(|_| is_over))
        {
            Some(why) => Some(Err(ErrorCode::Conflict.with(why))),
            None => (is_over || (all_heard && self.leader().is_none())).then_some(Ok(())),
        }
    }

    /// In the end, a controller that is there and does not answer is taken to vote.
    fn quorum(&self, is_over: bool) -> Option<String> {
        let votes = |(id, standing): &(&NodeId, &Option<Standing>)| {
            self.controllers.contains(id) && standing.map_or(is_over, |standing| standing.votes)
        };
        let voters: Vec<_> = self.reached.iter().filter(votes).map(|(id, _)| &*self.names[id]).collect();
        (voters.len() > self.controllers.len() / 2).then(|| {
            format!("the cluster needs no recovery: {} are running, and are a quorum. Start this controller as usual. With --force, they would give up all that this one has missed", voters.join(" and "))
        })
    }

    fn standings(&self) -> impl Iterator<Item = (&Name, Standing)> {
        self.reached.iter().filter_map(|(id, standing)| Some((&self.names[id], (*standing)?)))
    }

    fn later_epoch(&self) -> Option<String> {
        let (name, Standing { epoch, .. }) =
            self.standings().find(|(_, standing)| standing.epoch >= self.epoch)?;
        Some(format!(
            "{name} follows another recovery of this cluster, in epoch {epoch}. If that one is gone for good, recover with --epoch {}",
            epoch.saturating_add(1)
        ))
    }

    fn leader(&self) -> Option<String> {
        let (name, leader) = self.standings().find_map(|(name, standing)| {
            Some((name, standing.leader.filter(|leader| *leader != self.me)?))
        })?;
        let leader = self.names.get(&leader).map_or_else(|| leader.to_string(), Name::to_string);
        Some(format!(
            "the cluster needs no recovery: {name} says that {leader} leads it. With --force, it would give up all that this controller has missed"
        ))
    }
}
