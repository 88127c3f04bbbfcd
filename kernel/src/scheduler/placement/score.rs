//! What rating a host comes to: an objection, or a score.

use std::cmp::Reverse;

use super::ask::Ask;
use super::room::{Fit, Order};
use super::spread::Standing;
use crate::api::ScorePart;
use crate::base::{Name, NodeId};
use crate::model::{Reservation, Shortfall, Slice, Template, Unsuited};

/// A host's position in the engine. The lowest wins a tie.
pub(super) type Slot = u32;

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
    pub standing: Standing,
    pub(super) application: Reverse<i64>,
    /// The host's position in [`Ask::cached`].
    pub(super) cold: u8,
    pub(super) fit: Fit,
    /// So that hosts with the same room come together in a tie, as they do in the index.
    pub(super) fingerprint: u64,
    pub(super) slot: Slot,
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
        let Standing { unmet_preferences, in_domain, on_host } = self.standing;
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

#[derive(Clone, Debug, PartialEq, Eq)]
pub struct Choice {
    pub node: NodeId,
    pub gpus: Vec<Slice>,
    pub score: Score,
}

#[derive(Clone, Debug, PartialEq, Eq)]
pub enum Unplaced {
    NoHost,
    /// The application's gate refused every host that would do. It may think again at any time.
    Gated,
}

impl Choice {
    pub fn reservation<'a>(&'a self, ask: &Ask<'a>) -> Reservation<'a> {
        Reservation { workload: ask.workload, template: ask.template, gpus: &self.gpus }
    }
}
