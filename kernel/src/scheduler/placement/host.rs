//! One host, as the engine knows it.

use std::borrow::Cow;
use std::sync::Arc;

use super::ask::Ask;
use super::hold::Hold;
use super::idle::Size;
use super::mix::{Device, Mix};
use super::room::{Need, Room};
use super::score::Objection;
use crate::base::{Name, NodeId};
use crate::model::{Facts, Gpu, Labels, Profile, Slice, Template, Tier, Unsuited, Usage};

#[derive(Clone, Debug)]
pub(super) struct Host {
    pub id: NodeId,
    pub listing: Listing,
    /// Of each of its devices.
    pub kinds: Vec<u32>,
    pub usage: Usage,
    pub room: Arc<Room>,
    /// What it is counted as among the idle hosts.
    pub idle: Option<Size>,
    pub holds: Vec<Hold>,
}

#[derive(Clone, Debug, PartialEq, Eq)]
pub struct Listing {
    pub name: Name,
    pub tier: Tier,
    pub facts: Arc<Facts>,
    /// The operator's.
    pub labels: Labels,
    /// Whether it takes new work now.
    pub open: bool,
}

impl Listing {
    pub(super) fn profile(&self) -> Profile<'_> {
        Profile { name: &self.name, facts: &self.facts, labels: &self.labels }
    }
}

impl Host {
    pub fn new(id: NodeId, listing: Listing) -> Self {
        Self {
            id,
            listing,
            kinds: Vec::new(),
            usage: Usage::NONE,
            room: Arc::default(),
            idle: None,
            holds: Vec::new(),
        }
    }

    /// What depends only on its listing and the template's rules. Returns the preferences that it misses.
    pub fn suits(&self, template: &Template) -> Result<u32, Objection> {
        let profile = self.listing.profile();
        let placement = &template.placement;
        if !self.listing.open {
            Err(Objection::Closed)
        } else if self.listing.tier < template.min_tier() {
            Err(Objection::Tier)
        } else if let Some(why) = template.unsuited(self.id, profile) {
            Err(Objection::Unsuited(why))
        } else if placement.is_shut_out_of(profile) {
            Err(Objection::Reserved)
        } else {
            Ok(placement.prefer.iter().filter(|rule| !rule.holds(profile)).count() as u32)
        }
    }

    /// Its rules, and what they say of other workloads. No amount of room would change this.
    pub fn welcomes(&self, ask: &Ask) -> Result<u32, Objection> {
        if ask.only.is_some_and(|only| only != self.id) {
            return Err(Objection::Unsuited(Unsuited::OtherHost));
        }
        let unmet = self.suits(ask.template)?;
        if ask.entitled.is_some_and(|entitled| !entitled.contains(&self.id)) {
            return Err(Objection::Unentitled);
        }
        let mut company = ask.template.placement.together_with.iter().zip(ask.company);
        let absent = company.find(|(name, other)| !other.is_on(self.id) || !self.usage.has(name));
        absent.map_or(Ok(unmet), |(name, _)| Err(Objection::Without(name.clone())))
    }

    /// The hosts without the fact make one more domain, so that one labelled host does not draw everything.
    pub fn domain(&self, key: &str) -> Cow<'_, str> {
        self.listing.profile().fact(key).map(|fact| fact.value.text()).unwrap_or_default()
    }

    /// Whether it would take the replica if it were empty.
    pub fn could_ever_take(&self, ask: &Ask) -> bool {
        self.welcomes(ask).is_ok()
            && Usage::NONE.shortfall(&self.listing.facts, ask.workload, ask.template).is_none()
    }

    pub fn room_under(&self, usages: &[Usage]) -> Room {
        Room::of(&self.listing.facts, &self.kinds, usages)
    }

    pub fn devices_under(&self, usages: &[Usage]) -> impl Iterator<Item = Device> {
        Room::devices(&self.listing.facts, &self.kinds, usages)
    }

    /// The best devices in a room that fits, and that was made from `usages`.
    pub fn pick_devices(&self, mix: &Mix, need: &Need, room: &Room, usages: &[Usage]) -> Vec<Slice> {
        let picked = room.fit(need, mix, &mut None).expect("it was found to fit").1;
        let mut wanted: Vec<_> = room.picked(picked).collect();
        let mut take = |(gpu, device): (&Gpu, _)| {
            let device = wanted.swap_remove(wanted.iter().position(|other| *other == device)?);
            Some(Slice { device: gpu.id.clone(), parts: need.parts(device)? })
        };
        self.listing.facts.gpus.iter().zip(self.devices_under(usages)).filter_map(&mut take).collect()
    }
}
