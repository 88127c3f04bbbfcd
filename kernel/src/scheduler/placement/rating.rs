//! The policy: what rules a host out, and how the others compare.

use std::cmp::Reverse;

use super::outlook::Outlook;
use super::room::{Fit, Need, Order, Room};
use super::{Ask, Choice, Engine, Host, Slot, Spread};
use crate::api::{Lack, ScorePart};
use crate::base::{Name, NodeId};
use crate::model::{Gpu, Shortfall, Slice, Template, Unsuited, Usage};

/// Why a host cannot take a replica. They are looked for in this order.
#[derive(Clone, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub enum Objection {
    Closed,
    Tier,
    Unsuited(Unsuited),
    Reserved,
    /// It may not be given one of the secrets, or lacks the volumes.
    Unentitled,
    /// It lacks this workload of `together_with`.
    Without(Name),
    Short(Shortfall),
    /// Its room is promised to this workload.
    Held(Name),
    Avoided,
    Filtered,
    Gated(String),
}

/// Lower is better, field by field.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub struct Score {
    pub standing: VolumeProgress,
    pub(super) application: Reverse<i64>,
    /// The host's position in [`Ask::cached`].
    pub(super) cold: u8,
    pub(super) fit: Fit,
    /// So that hosts with the same room come together in a tie, as they do in the index.
    pub(super) fingerprint: u64,
    pub(super) slot: Slot,
}

/// How well a host meets the workload's own wishes.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, PartialOrd, Ord)]
pub struct VolumeProgress {
    pub(super) unmet_preferences: u32,
    pub(super) in_domain: u32,
    pub(super) on_host: u32,
}

pub(super) const COLD: u8 = u8::MAX;

impl Score {
    /// Whether the gain is worth moving an instance for.
    pub fn clearly_beats(&self, other: &Self, template: &Template) -> bool {
        let plain = |score: &Self| (score.standing, score.application, score.fit.coarse(Order::of(template)));
        plain(self) < plain(other)
    }

    /// The parts that apply to this template, in the order in which they count.
    pub fn parts(&self, template: &Template) -> Vec<ScorePart> {
        let part = |name: &str, value, higher_wins| ScorePart { name: name.into(), value, higher_wins };
        let order = Order::of(template);
        let VolumeProgress { unmet_preferences, in_domain, on_host } = self.standing;
        let wishes = [
            Some(part("unmet-preferences", unmet_preferences.into(), false)),
            template.placement.spread.as_ref().map(|_| part("replicas-in-domain", in_domain.into(), false)),
            (order != Order::Pack).then(|| part("replicas-on-host", on_host.into(), false)),
            Some(part("application", self.application.0 as f64, true)),
            Some(part("cached", if self.cold == COLD { 0.0 } else { 1.0 / f64::from(self.cold + 1) }, true)),
        ];
        let fit = self.fit.parts(order).into_iter().map(|(name, value, higher)| part(name, value, higher));
        wishes.into_iter().flatten().chain(fit).collect()
    }
}

impl Host {
    /// What depends only on its listing and the template's rules. Returns the preferences that it misses.
    pub(super) fn suits(&self, template: &Template) -> Result<u32, Objection> {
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
    pub(super) fn welcomes(&self, ask: &Ask) -> Result<u32, Objection> {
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
}

impl Engine {
    pub(super) fn score(
        &self,
        ask: &Ask,
        need: &Need,
        spread: &Spread,
        slot: Slot,
    ) -> Result<Score, Objection> {
        self.look(1);
        let host = &self.hosts[slot as usize];
        let unmet = host.welcomes(ask)?;
        let freed =
            ask.frees.filter(|(node, ..)| *node == host.id).map(|_| Outlook::new(host, ask).room_now());
        let room = freed.as_ref().unwrap_or(&host.room);
        let fit = room.fit(need, &self.mix, &mut None).ok_or_else(|| Objection::Short(room.lack(need)))?.0;
        self.admits(ask, host)?;
        let cold = ask.cached.iter().position(|node| *node == host.id).map_or(COLD, |at| at.min(9) as u8);
        let application = Reverse(self.hooks.score(ask, host));
        let standing = self.standing(ask, spread, host, unmet);
        Ok(Score { standing, application, cold, fit, fingerprint: room.fingerprint, slot })
    }

    /// What is particular to this request, on a host whose [`Room`] fits it.
    pub(super) fn admits(&self, ask: &Ask, host: &Host) -> Result<(), Objection> {
        if host.holds.is_empty() && ask.frees.is_none_or(|(node, ..)| node != host.id) {
            let lack = match host.usage.instances {
                0 => host.usage.shortfall(&host.listing.facts, ask.workload, ask.template),
                _ => host.usage.conflict(&host.listing.facts, ask.workload, ask.template),
            };
            lack.map_or(Ok(()), |why| Err(Objection::Short(why)))?;
        } else {
            Outlook::new(host, ask).check()?;
        }
        self.is_wanted(ask, host)
    }

    pub(super) fn is_wanted(&self, ask: &Ask, host: &Host) -> Result<(), Objection> {
        if ask.avoided.is_some_and(|avoided| avoided(host.id)) {
            return Err(Objection::Avoided);
        }
        self.hooks.filter(ask, host).then_some(()).ok_or(Objection::Filtered)
    }

    pub(super) fn gate(&self, ask: &Ask, slot: Slot) -> Result<(), Objection> {
        self.hooks.gate(ask, &self.hosts[slot as usize]).map_err(Objection::Gated)
    }

    /// Why the host cannot take the replica, if it cannot. This costs much less than a score.
    pub fn objection(&self, ask: &Ask, node: NodeId) -> Option<Objection> {
        let check = || {
            let slot = *self.slots.get(&node).ok_or(Objection::Closed)?;
            let host = &self.hosts[slot as usize];
            host.welcomes(ask)?;
            if ask.frees.is_none_or(|(at, ..)| at != node)
                && let Some(lack) = host.usage.shortfall(&host.listing.facts, ask.workload, ask.template)
            {
                return Err(Objection::Short(lack));
            }
            self.admits(ask, host).and_then(|()| self.gate(ask, slot))
        };
        check().err()
    }

    /// Everything that the host has too little of.
    pub fn lacks(&self, ask: &Ask, node: NodeId) -> Vec<Lack> {
        self.host(node).map_or_else(Vec::new, |host| Outlook::new(host, ask).lacks())
    }

    pub(super) fn choice(&self, ask: &Ask, need: &Need, score: Score) -> Choice {
        let host = &self.hosts[score.slot as usize];
        let gpus = match ask.template.gpu {
            None => Vec::new(),
            Some(_) if host.holds.is_empty() && ask.frees.is_none() => {
                self.devices(host, need, &host.room, std::slice::from_ref(&host.usage))
            }
            Some(_) => Outlook::new(host, ask).devices(self, need),
        };
        Choice { node: host.id, gpus, score }
    }

    /// The best devices in a room that fits, and that was made from `usages`.
    pub(super) fn devices(&self, host: &Host, need: &Need, room: &Room, usages: &[Usage]) -> Vec<Slice> {
        let picked = room.fit(need, &self.mix, &mut None).expect("it was found to fit").1;
        let mut wanted: Vec<_> = room.picked(picked).collect();
        let mut take = |(gpu, device): (&Gpu, _)| {
            let device = wanted.swap_remove(wanted.iter().position(|other| *other == device)?);
            Some(Slice { device: gpu.id.clone(), parts: need.parts(device)? })
        };
        host.listing.facts.gpus.iter().zip(Room::devices(host, usages)).filter_map(&mut take).collect()
    }
}
