//! Known nodes: their names, facts and status.

use std::sync::Arc;
use std::time::Duration;

use serde::{Deserialize, Serialize};

use super::{Change, Ledger, NodeCommand, Step};
use crate::api::{RetirementState, Status};
use crate::base::{Addr, Error, ErrorCode, Name, NodeId, Site, units};
use crate::model::{Facts, Labels, Presence, Profile, Tier};

#[derive(Clone, Debug, Serialize, Deserialize)]
pub struct NodeRow {
    pub name: Name,
    pub kind: NodeKind,
    pub tier: Tier,
    /// The tier came from `set_tier`, and stands until the next sync.
    pub overridden: bool,
    /// Where it last answered our dial.
    pub addr: Option<Addr>,
    /// Absent until it has described itself, and for a controller without a host.
    pub facts: Option<Arc<Facts>>,
    /// The operator's, which win over the host's own.
    pub labels: Labels,
    /// Its replica number in `every-host` workloads, given with its first description.
    pub ordinal: Option<u32>,
    pub presence: Presence,
    pub hold: Option<Hold>,
    /// It has yet to say what it runs, since a recovery. Until then it is told to stop nothing.
    pub unsurveyed: bool,
    /// A token let it in, and the peer list has not named it since.
    pub invited: bool,
    pub revoked: bool,
    /// It outlasts the record of the retirement.
    pub retirement: Option<RetirementState>,
    /// It has had an instance that connects to others.
    pub has_called: bool,
    /// Only a session from here is given leases.
    pub site: Option<Site>,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub enum NodeKind {
    Host,
    Controller,
    /// `registered` is the tier that its application last gave it, which `set_tier` outlasts.
    Seed {
        registered: Tier,
        /// The controller that runs it.
        owner: NodeId,
    },
}

/// The status that an operator set.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub enum Hold {
    /// What has not moved after `deadline` is stopped.
    Draining {
        deadline: Duration,
    },
    Disabled,
}

impl NodeRow {
    pub fn profile(&self) -> Option<Profile<'_>> {
        Some(Profile { name: &self.name, facts: self.facts.as_ref()?, labels: &self.labels })
    }

    pub fn status(&self) -> Status {
        match (self.hold, self.presence) {
            _ if self.retirement == Some(RetirementState::Retired) => Status::Retired,
            _ if self.retirement.is_some() => Status::Retiring,
            _ if self.revoked => Status::Revoked,
            (Some(Hold::Draining { .. }), _) => Status::Draining,
            (Some(Hold::Disabled), _) => Status::Disabled,
            (None, Presence::Offline) => Status::Offline,
            (None, Presence::Online | Presence::Restarting { .. }) => Status::Online,
        }
    }

    /// Whether the ledger lets new work that asks for `min_tier` go here.
    pub fn admits(&self, min_tier: Tier) -> bool {
        self.tier >= min_tier.max(Tier::Paired) && self.hold.is_none() && self.presence == Presence::Online
    }
}

impl Ledger {
    pub(super) fn run_node(&mut self, command: NodeCommand, step: &mut Step) -> Result<(), Error> {
        match command {
            NodeCommand::RegisterSeed { node, owner, name, tier } => {
                self.register_seed(step, node, owner, name, tier)?
            }
            NodeCommand::Revoke(node) => self.revoke(step, node)?,
            NodeCommand::Arrive { node, site, vouched } => self.arrive(step, node, site, vouched)?,
            NodeCommand::Describe { node, facts } => self.describe(step, node, *facts)?,
            NodeCommand::SetPresence { node, presence } => {
                self.known(node)?;
                self.node_mut(step, node).presence = presence;
                let detail = match presence {
                    Presence::Online => "online".to_owned(),
                    Presence::Offline => "offline".to_owned(),
                    Presence::Restarting { grace } => {
                        format!("restarting, within {}", units::duration(grace))
                    }
                };
                self.record(step, "presence", &node.to_string(), detail);
            }
            NodeCommand::SetHold { node, hold } => {
                self.check_not_retiring(node)?;
                self.check_not_revoked(node)?;
                self.known(node)?;
                self.node_mut(step, node).hold = hold;
                let (action, detail) = match hold {
                    Some(Hold::Draining { deadline }) => {
                        ("drain", format!("within {}", units::duration(deadline)))
                    }
                    Some(Hold::Disabled) => ("disable", String::new()),
                    None => ("enable", String::new()),
                };
                self.record(step, action, &node.to_string(), detail);
                if hold == Some(Hold::Disabled) {
                    self.recall_all(step, node, "its host was disabled");
                }
            }
            NodeCommand::Label { node, set, remove } => self.label(step, node, set, &remove)?,
            NodeCommand::SetTiming(timing) if timing == self.cluster.timing => {}
            NodeCommand::SetTiming(timing) => {
                self.cluster.timing = timing;
                step.outcome.changes.push(Change::Timing);
                let detail =
                    format!("move_after {}, lease {}", timing.move_after, units::duration(timing.lease));
                self.record(step, "timing", "cluster", detail);
            }
        }
        Ok(())
    }

    fn label(&mut self, step: &mut Step, node: NodeId, set: Labels, remove: &[String]) -> Result<(), Error> {
        let mut labels = self.known(node)?.labels.clone();
        labels.retain(|key, _| !remove.contains(key));
        labels.extend(set);
        Facts::validate_labels(&labels)?;
        let detail =
            labels.iter().map(|(key, value)| format!("{key}={value}")).collect::<Vec<_>>().join(", ");
        self.node_mut(step, node).labels = labels;
        self.record(step, "label", &node.to_string(), detail);
        Ok(())
    }

    pub(super) fn add_founder(&mut self, step: &mut Step, id: NodeId, name: &Name) {
        self.ensure_node(step, id);
        self.cluster.membership.seats.insert(id, Default::default());
        self.make_controller(step, id);
        self.rename(step, id, name);
        self.set_tier(step, id, Tier::Pinned);
    }

    fn register_seed(
        &mut self,
        step: &mut Step,
        id: NodeId,
        owner: NodeId,
        name: Name,
        tier: Tier,
    ) -> Result<(), Error> {
        self.check_room(usize::from(!self.nodes.contains_key(&id)), 0)?;
        self.ensure_node(step, id);
        self.node_mut(step, id).kind = NodeKind::Seed { registered: tier, owner };
        // The operator's name outranks one that a host chose for itself.
        let holder =
            self.names.get(&name).copied().filter(|holder| self.nodes[holder].kind == NodeKind::Host);
        if holder.is_some() {
            self.names.remove(&name);
        }
        self.rename(step, id, &name);
        if let Some(holder) = holder {
            self.rename(step, holder, &name);
        }
        self.set_tier(step, id, tier);
        Ok(())
    }

    fn describe(&mut self, step: &mut Step, id: NodeId, facts: Facts) -> Result<(), Error> {
        self.check_not_revoked(id)?;
        let node = self.known(id)?;
        let (renamed, first) =
            (node.facts.as_ref().is_none_or(|old| old.name != facts.name), node.ordinal.is_none());
        if renamed {
            self.rename(step, id, &facts.name);
        }
        if first {
            self.node_mut(step, id).ordinal = Some(self.cluster.next_ordinal);
            self.cluster.next_ordinal += 1;
        }
        let detail = format!("{}, {} {}", self.name_of(id), facts.os, facts.arch);
        self.node_mut(step, id).facts = Some(Arc::new(facts));
        self.record(step, "describe", &id.to_string(), detail);
        Ok(())
    }

    pub(super) fn rename(&mut self, step: &mut Step, id: NodeId, wanted: &Name) {
        let name = self.free_name(id, wanted, false);
        let old = std::mem::replace(&mut self.node_mut(step, id).name, name.clone());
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
        self.nodes
            .get(&id)
            .map_or_else(|| self.free_name(id, &Name::lossy("node"), true), |node| node.name.clone())
    }

    pub(crate) fn node_named(&self, name: &str) -> Option<NodeId> {
        self.names.get(name).copied()
    }

    pub(super) fn ensure_node(&mut self, step: &mut Step, id: NodeId) {
        if self.nodes.contains_key(&id) {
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
        };
        self.names.insert(node.name.clone(), id);
        self.nodes.insert(id, node);
        step.outcome.changes.push(Change::Node(id));
    }

    pub(super) fn remove_node(&mut self, step: &mut Step, id: NodeId) {
        if let Some(node) = self.nodes.remove(&id) {
            self.names.remove(&node.name);
            step.outcome.changes.push(Change::Node(id));
        }
    }

    /// The node that a host runs in: itself, or a Seed's controller.
    pub(crate) fn machine_of(&self, host: NodeId) -> NodeId {
        if let Some(NodeKind::Seed { owner, .. }) = self.nodes.get(&host).map(|row| row.kind) {
            owner
        } else {
            host
        }
    }

    pub(super) fn known(&self, id: NodeId) -> Result<&NodeRow, Error> {
        self.nodes.get(&id).ok_or_else(|| ErrorCode::NotFound.with(format!("{id} has never been listed")))
    }

    pub(super) fn node_mut(&mut self, step: &mut Step, id: NodeId) -> &mut NodeRow {
        step.outcome.changes.push(Change::Node(id));
        self.nodes.get_mut(&id).expect("the caller checked that the node is known")
    }
}
