//! Known nodes: their names, facts and status.

use std::collections::{BTreeMap, BTreeSet};
use std::ops::Deref;
use std::sync::Arc;
use std::time::Duration;

use minicbor::{Decode, Encode};

use super::audit_detail::Detail;
use super::step::{Change, Step};
use crate::api::{RetirementState, Status, TierChange};
use crate::base::{Addr, Error, ErrorCode, Name, NodeId, Site};
use crate::format::{Level, TableId, numbered};
use crate::io::{Rows, Single, Table};
use crate::limits;
use crate::model::{Facts, Hold, Labels, Presence, Profile, RuntimeKind, Template, Tier, Timing, Version};

#[derive(Debug)]
pub struct Nodes {
    rows: Table<NodeId, NodeRow>,
    counts: Single<Counts>,
    names: BTreeMap<Name, NodeId>,
}

#[derive(Debug, Default, Encode, Decode)]
struct Counts {
    #[n(0)]
    next_ordinal: u32,
}

#[derive(Clone, Debug, Encode, Decode)]
pub struct NodeRow {
    #[n(0)]
    pub name: Name,
    #[n(1)]
    pub kind: NodeKind,
    #[n(2)]
    pub tier: Tier,
    /// The tier came from `set_tier`, and stands until the next sync.
    #[n(3)]
    pub overridden: bool,
    /// Where it last answered our dial.
    #[n(4)]
    pub addr: Option<Addr>,
    /// Absent until it has described itself, and for a controller without a host.
    #[cbor(n(5), with = "numbered::shared_option", has_nil)]
    pub facts: Option<Arc<Facts>>,
    /// The operator's, which win over the host's own.
    #[n(6)]
    pub labels: Labels,
    /// Its replica number in `every-host` workloads, given with its first description.
    #[n(7)]
    pub ordinal: Option<u32>,
    #[n(8)]
    pub presence: Presence,
    #[n(9)]
    pub hold: Option<Hold>,
    /// It has yet to say what it runs, since a recovery. Until then it is told to stop nothing.
    #[n(10)]
    pub unsurveyed: bool,
    /// A token let it in, and the peer list has not named it since.
    #[n(11)]
    pub invited: bool,
    #[n(12)]
    pub revoked: bool,
    /// It outlasts the record of the retirement.
    #[n(13)]
    pub retirement: Option<RetirementState>,
    /// It has had an instance that connects to others.
    #[n(14)]
    pub has_called: bool,
    /// Only a session from here is given leases.
    #[n(15)]
    pub site: Option<Site>,
    /// When it last fell to `discovered`. Release 1 did not note that.
    #[n(16)]
    pub demoted: Option<Version>,
    /// Its drain takes its volumes along.
    #[n(17)]
    pub evacuating: Option<bool>,
    /// The workloads that it had when it began to hand over, until they have been spread back.
    #[n(18)]
    pub handed_over: Option<BTreeSet<Name>>,
    /// It has shown that it has the cluster secret.
    #[n(19)]
    pub has_secret: Option<bool>,
    /// It joined by an invitation for a controller, and is not one yet.
    #[n(20)]
    pub to_be_controller: Option<bool>,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq, Encode, Decode)]
#[cbor(flat)]
pub enum NodeKind {
    #[n(0)]
    Host,
    #[n(1)]
    Controller,
    /// `registered` is the tier that its application last gave it, which `set_tier` outlasts.
    #[n(2)]
    Seed {
        #[n(0)]
        registered: Tier,
        /// The controller that runs it.
        #[n(1)]
        owner: NodeId,
    },
}

#[derive(Clone, Debug, PartialEq, Encode, Decode)]
#[cbor(flat)]
pub enum NodeCommand {
    #[n(0)]
    RegisterSeed {
        #[n(0)]
        node: NodeId,
        #[n(1)]
        owner: NodeId,
        #[n(2)]
        name: Name,
        #[n(3)]
        tier: Tier,
    },
    #[n(1)]
    Describe {
        #[n(0)]
        node: NodeId,
        #[n(1)]
        facts: Box<Facts>,
    },
    #[n(2)]
    SetPresence {
        #[n(0)]
        node: NodeId,
        #[n(1)]
        presence: Presence,
    },
    #[n(3)]
    SetHold {
        #[n(0)]
        node: NodeId,
        #[n(1)]
        hold: Option<Hold>,
    },
    #[n(4)]
    SetTiming(#[n(0)] Timing),
    #[n(5)]
    Label {
        #[n(0)]
        node: NodeId,
        #[n(1)]
        set: Labels,
        #[n(2)]
        remove: Vec<String>,
    },
    #[n(6)]
    Revoke(#[n(0)] NodeId),
    /// `vouched` says that the node is the leader itself, and so no copy.
    #[n(7)]
    Arrive {
        #[n(0)]
        node: NodeId,
        #[n(1)]
        site: Site,
        #[n(2)]
        vouched: bool,
    },
    /// A drain that takes the volumes along.
    #[n(8)]
    Evacuate {
        #[n(0)]
        node: NodeId,
        #[n(1)]
        deadline: Duration,
    },
    /// The workloads that are still to be spread back to it.
    #[n(9)]
    SetHandedOver {
        #[n(0)]
        node: NodeId,
        #[n(1)]
        workloads: BTreeSet<Name>,
    },
}

impl NodeRow {
    /// Whether its own application may run work, and connect to any.
    pub fn is_member(&self) -> bool {
        self.has_secret.is_some() && self.tier == Tier::Pinned && !self.revoked
    }

    pub fn profile(&self) -> Option<Profile<'_>> {
        Some(Profile { name: &self.name, facts: self.facts.as_ref()?, labels: &self.labels })
    }

    pub fn status(&self) -> Status {
        match (self.hold, self.presence) {
            _ if self.retirement == Some(RetirementState::Retired) => Status::Retired,
            _ if self.retirement.is_some() => Status::Retiring,
            _ if self.revoked => Status::Revoked,
            (Some(Hold::Draining { .. }), _) | (None, Presence::Leaving) => Status::Draining,
            (Some(Hold::Disabled), _) => Status::Disabled,
            (None, Presence::Offline) => Status::Offline,
            (None, Presence::Online | Presence::Restarting { .. }) => Status::Online,
        }
    }

    /// Whether its volumes are to go to other hosts.
    pub fn sheds_volumes(&self) -> bool {
        !self.revoked && (self.evacuating.is_some() || self.retirement.is_some())
    }

    /// Whether the ledger lets new work that asks for `min_tier` go here.
    pub fn admits(&self, min_tier: Tier) -> bool {
        self.tier >= min_tier.max(Tier::Paired) && self.hold.is_none() && self.presence == Presence::Online
    }
}

impl Nodes {
    pub(crate) fn new() -> Self {
        Self {
            rows: Table::new(TableId::Nodes),
            counts: Single::new(TableId::NodeCounts, Counts::default()),
            names: BTreeMap::new(),
        }
    }

    pub(crate) fn tables(&mut self) -> [&mut dyn Rows; 2] {
        [&mut self.rows, &mut self.counts]
    }

    /// Its row has been loaded.
    pub(crate) fn index(&mut self, id: NodeId) {
        self.names.insert(self.rows[&id].name.clone(), id);
    }

    pub(crate) fn set_presence(
        &mut self,
        step: &mut Step,
        node: NodeId,
        presence: Presence,
    ) -> Result<(), Error> {
        self.known(node)?;
        self.edit(step, node).presence = presence;
        step.record("presence", &node.to_string(), Detail::Presence(presence));
        Ok(())
    }

    pub(crate) fn set_hold(
        &mut self,
        step: &mut Step,
        node: NodeId,
        hold: Option<Hold>,
    ) -> Result<(), Error> {
        self.check_not_retiring(node)?;
        self.check_not_revoked(node)?;
        self.known(node)?;
        let row = self.edit(step, node);
        row.hold = hold;
        row.evacuating = None;
        let (action, detail) = match hold {
            Some(Hold::Draining { deadline }) => ("drain", Detail::Drain(deadline)),
            Some(Hold::Disabled) => ("disable", Detail::Nothing),
            None => ("enable", Detail::Nothing),
        };
        step.record(action, &node.to_string(), detail);
        Ok(())
    }

    pub(crate) fn label(
        &mut self,
        step: &mut Step,
        node: NodeId,
        set: Labels,
        remove: &[String],
    ) -> Result<(), Error> {
        let mut labels = self.known(node)?.labels.clone();
        labels.retain(|key, _| !remove.contains(key));
        labels.extend(set);
        Facts::validate_labels(&labels)?;
        let detail = Detail::Labels(Detail::list(labels.iter().map(|(key, value)| format!("{key}={value}"))));
        self.edit(step, node).labels = labels;
        step.record("label", &node.to_string(), detail);
        Ok(())
    }

    /// The caller gives it the tier.
    pub(crate) fn register_seed(
        &mut self,
        step: &mut Step,
        id: NodeId,
        owner: NodeId,
        name: Name,
        tier: Tier,
    ) -> Result<(), Error> {
        self.check_room_for(id)?;
        self.ensure(step, id);
        self.edit(step, id).kind = NodeKind::Seed { registered: tier, owner };
        // The operator's name outranks one that a host chose for itself.
        let holder = self.names.get(&name).copied().filter(|holder| self.rows[holder].kind == NodeKind::Host);
        if holder.is_some() {
            self.names.remove(&name);
        }
        self.rename(step, id, &name);
        if let Some(holder) = holder {
            self.rename(step, holder, &name);
        }

        Ok(())
    }

    pub(crate) fn describe(&mut self, step: &mut Step, id: NodeId, facts: Facts) -> Result<(), Error> {
        self.check_not_revoked(id)?;
        let node = self.known(id)?;
        let renamed = node.facts.as_ref().is_none_or(|old| old.name != facts.name);
        let first = node.ordinal.is_none();
        if renamed {
            self.rename(step, id, &facts.name);
        }
        if first {
            self.edit(step, id).ordinal = Some(self.counts.next_ordinal);
            self.counts.edit().next_ordinal += 1;
        }
        let detail =
            Detail::Described { name: self.name_of(id), os: facts.os.clone(), arch: facts.arch.clone() };
        self.edit(step, id).facts = Some(Arc::new(facts));
        step.record("describe", &id.to_string(), detail);
        Ok(())
    }

    pub(crate) fn rename(&mut self, step: &mut Step, id: NodeId, wanted: &Name) {
        let name = self.free_name(id, wanted, false);
        let old = std::mem::replace(&mut self.edit(step, id).name, name.clone());
        if self.names.get(&old) == Some(&id) {
            self.names.remove(&old);
        }
        self.names.insert(name, id);
    }

    /// `wanted` or, if that is `taken` or another node's, `wanted` with enough of the end of the id to be unique.
    pub(crate) fn free_name(&self, id: NodeId, wanted: &Name, taken: bool) -> Name {
        // A name that reads as a key could pass for the node that has the key.
        let free =
            |name: &Name| !name.starts_with("12D3Koo") && self.names.get(name).is_none_or(|n| *n == id);
        if !taken && free(wanted) {
            return wanted.clone();
        }
        let stem = if wanted.starts_with("12D3Koo") { "node" } else { wanted };
        let text = id.to_string();
        let suffixed = |length: usize| {
            Name::lossy(&format!(
                "{}-{}",
                &stem[..stem.len().min(Name::MAX - 1 - length)],
                &text[text.len() - length..]
            ))
        };
        // Only this node can be called by its whole id, so the search has a last resort.
        (6..=44).map(suffixed).find(free).unwrap_or_else(|| Name::lossy(&text))
    }

    /// The node's name, or the one that it would get before it has described itself.
    pub(crate) fn name_of(&self, id: NodeId) -> Name {
        self.rows
            .get(&id)
            .map_or_else(|| self.free_name(id, &Name::lossy("node"), true), |node| node.name.clone())
    }

    pub(crate) fn named(&self, name: &str) -> Option<NodeId> {
        self.names.get(name).copied()
    }

    pub(crate) fn ensure(&mut self, step: &mut Step, id: NodeId) {
        if self.rows.contains_key(&id) {
            return;
        }
        let node = NodeRow {
            name: self.name_of(id),
            kind: NodeKind::Host,
            tier: Tier::Discovered,
            overridden: false,
            addr: None,
            facts: None,
            labels: Labels::new(),
            ordinal: None,
            presence: Presence::Online,
            hold: None,
            unsurveyed: false,
            invited: false,
            revoked: false,
            retirement: None,
            has_called: false,
            site: None,
            demoted: None,
            evacuating: None,
            handed_over: None,
            has_secret: None,
            to_be_controller: None,
        };
        self.names.insert(node.name.clone(), id);
        self.rows.insert(id, node);
        step.changes.push(Change::Node(id));
    }

    pub(crate) fn remove(&mut self, step: &mut Step, id: NodeId) {
        if let Some(node) = self.rows.remove(&id) {
            self.names.remove(&node.name);
            step.changes.push(Change::Node(id));
        }
    }

    /// The node that a host runs in: itself, or a Seed's controller.
    pub(crate) fn machine_of(&self, host: NodeId) -> NodeId {
        if let Some(NodeKind::Seed { owner, .. }) = self.rows.get(&host).map(|row| row.kind) {
            owner
        } else {
            host
        }
    }

    pub(crate) fn known(&self, id: NodeId) -> Result<&NodeRow, Error> {
        self.rows.get(&id).ok_or_else(|| ErrorCode::NotFound.with(format!("{id} has never been listed")))
    }

    pub(crate) fn edit(&mut self, step: &mut Step, id: NodeId) -> &mut NodeRow {
        step.changes.push(Change::Node(id));
        self.rows.get_mut(&id).expect("the caller checked that the node is known")
    }

    /// Notes that the host has been given work that connects to others.
    pub(crate) fn note_caller(&mut self, node: NodeId) {
        if !self.rows[&node].has_called {
            self.rows.get_mut(&node).expect("it is known").has_called = true;
        }
    }

    /// A controller has to be able to apply all that the cluster's level allows.
    pub(crate) fn check_level(&self, node: NodeId, cluster: Level) -> Result<(), Error> {
        let row = self.known(node)?;
        if row.facts.as_ref().is_some_and(|facts| facts.level() < cluster) {
            return Err(ErrorCode::Incompatible.with(format!(
                "{} runs an older Moorline than the controllers; upgrade it first",
                row.name
            )));
        }
        Ok(())
    }

    /// Whether the ledger can know this node, which it may already.
    pub(crate) fn check_room_for(&self, node: NodeId) -> Result<(), Error> {
        Self::check_count(self.rows.len() + usize::from(!self.rows.contains_key(&node)))
    }

    /// For nodes, and for the addresses that are bound to them.
    pub(crate) fn check_count(count: usize) -> Result<(), Error> {
        if count > limits::NODES {
            let message = format!("a cluster knows at most {} nodes, and as many addresses", limits::NODES);
            return Err(ErrorCode::Limit.with(message));
        }
        Ok(())
    }

    /// Every change of tier passes here, and none raises a revoked key.
    pub(crate) fn tier_change(&self, node: NodeId, to: Tier) -> Option<TierChange> {
        let from = self.rows.get(&node).map_or(Tier::Discovered, |row| row.tier);
        (from != to && !self.is_revoked(node)).then(|| TierChange {
            node,
            name: self.name_of(node).to_string(),
            from,
            to,
        })
    }

    pub(crate) fn invited(&self) -> impl Iterator<Item = NodeId> {
        self.rows.iter().filter(|(_, row)| row.invited).map(|(id, _)| *id)
    }

    /// For anything that would put the host back to use.
    pub(crate) fn check_not_retiring(&self, node: NodeId) -> Result<(), Error> {
        let Some((row, state)) = self.rows.get(&node).and_then(|row| Some((row, row.retirement?))) else {
            return Ok(());
        };
        Err(ErrorCode::NodeAlreadyRetired.with(format!("{} is {state}, which cannot be undone", row.name)))
    }

    /// A warning with the likely fix, if no host has registered this task or job type.
    pub(crate) fn lacking(&self, template: &Template) -> Option<String> {
        let runtime = &template.runtime;
        let method = match runtime {
            RuntimeKind::Task(..) if template.shards.is_some() => "actor",
            RuntimeKind::Task(..) => "task",
            RuntimeKind::Handler(..) => "handler",
            RuntimeKind::Process | RuntimeKind::Custom(_) => return None,
        };
        let hosts = || self.rows.values().filter_map(|row| row.facts.as_ref());
        if hosts().any(|facts| facts.runtimes.contains(runtime)) {
            return None;
        }
        let wanted = runtime.to_string();
        let known: BTreeSet<_> = hosts().flat_map(|facts| &facts.runtimes).collect();
        let distances =
            known.into_iter().map(|other| (strsim::damerau_levenshtein(&wanted, &other.to_string()), other));
        let fix = match distances.min().filter(|(distance, _)| *distance <= 2) {
            Some((_, other)) => format!("is `{other}` meant?"),
            None => format!("register it with `NodeBuilder::{method}`"),
        };
        Some(format!("no host has `{wanted}` yet; {fix}"))
    }

    pub fn is_revoked(&self, node: NodeId) -> bool {
        self.rows.get(&node).is_some_and(|row| row.revoked)
    }

    pub(crate) fn check_not_revoked(&self, node: NodeId) -> Result<(), Error> {
        if self.is_revoked(node) { Err(revoked(node)) } else { Ok(()) }
    }
}

impl Deref for Nodes {
    type Target = BTreeMap<NodeId, NodeRow>;

    fn deref(&self) -> &Self::Target {
        &self.rows
    }
}

pub(crate) fn revoked(node: NodeId) -> Error {
    ErrorCode::Revoked.with(format!(
        "the key {node} was revoked; to use that machine again, run `moorline id --reset` there, and join anew"
    ))
}
