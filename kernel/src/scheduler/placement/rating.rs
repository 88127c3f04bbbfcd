//! The policy: what rules a host out, and how the others compare.

use std::cell::Cell;
use std::cmp::Reverse;

use super::ask::Ask;
use super::hooks::Hooks;
use super::host::Host;
use super::hosts::Hosts;
use super::mix::Mix;
use super::outlook::Outlook;
use super::room::{Fit, Need, Order, Room};
use super::score::{COLD, Choice, Objection, Score, Slot};
use super::spread::{Spread, Standing};
use crate::base::NodeId;

/// All that a rating depends on, beside the request.
#[derive(Clone, Debug, Default)]
pub(super) struct Rater {
    pub hosts: Hosts,
    pub mix: Mix,
    hooks: Hooks,
    looks: Cell<usize>,
}

impl Rater {
    pub fn new(hooks: Hooks) -> Self {
        Self { hooks, ..Self::default() }
    }

    pub fn fork(&self) -> Self {
        Self { looks: Cell::new(0), ..self.clone() }
    }

    pub fn looks(&self) -> usize {
        self.looks.get()
    }

    pub fn look(&self, times: usize) {
        self.looks.update(|looks| looks.wrapping_add(times));
    }

    /// Whether the application scores hosts, which the index cannot foresee.
    pub fn has_own_score(&self) -> bool {
        self.hooks.score.is_some()
    }

    pub fn scores(&self, ask: &Ask, need: &Need, spread: &Spread) -> impl Iterator<Item = Score> {
        (0..self.hosts.len() as Slot).filter_map(move |slot| self.score(ask, need, spread, slot).ok())
    }
    pub fn score(&self, ask: &Ask, need: &Need, spread: &Spread, slot: Slot) -> Result<Score, Objection> {
        self.look(1);
        let host = &self.hosts[slot];
        let unmet = host.welcomes(ask)?;
        let freed =
            ask.frees.filter(|(node, ..)| *node == host.id).map(|_| Outlook::new(host, ask).room_now());
        let room = freed.as_ref().unwrap_or(&host.room);
        let fit = room.fit(need, &self.mix, &mut None).ok_or_else(|| Objection::Short(room.lack(need)))?.0;
        self.admits(ask, host)?;
        let fit = self.among_the_others(fit, need, host, room);
        let cold = ask.cached.iter().position(|node| *node == host.id).map_or(COLD, |at| at.min(9) as u8);
        let application = Reverse(self.hooks.score(ask, host));
        let standing = self.standing(ask, spread, host, unmet);
        Ok(Score { standing, application, cold, fit, fingerprint: room.fingerprint, slot })
    }

    /// Adds what depends on the other hosts, which never makes a fit better.
    pub fn among_the_others(&self, fit: Fit, need: &Need, host: &Host, room: &Room) -> Fit {
        let has_gpu_work = need.asks_for_gpus() || !self.mix.is_empty();
        let Some(size) = room.idle_size().filter(|_| has_gpu_work) else { return fit };
        let cost = self.hosts.idle().cost_of_breaking(size, host.idle.is_some(), need.takes_of(size));
        fit.with_more_loss(need.shape.order, cost)
    }

    /// What is particular to this request, on a host whose room fits it.
    pub fn admits(&self, ask: &Ask, host: &Host) -> Result<(), Objection> {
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

    pub fn is_wanted(&self, ask: &Ask, host: &Host) -> Result<(), Objection> {
        if ask.avoided.is_some_and(|avoided| avoided(host.id)) {
            return Err(Objection::Avoided);
        }
        self.hooks.filter(ask, host).then_some(()).ok_or(Objection::Filtered)
    }

    pub fn gate(&self, ask: &Ask, slot: Slot) -> Result<(), Objection> {
        self.hooks.gate(ask, &self.hosts[slot]).map_err(Objection::Gated)
    }

    pub fn objection(&self, ask: &Ask, node: NodeId) -> Option<Objection> {
        let check = || {
            let slot = self.hosts.slot(node).ok_or(Objection::Closed)?;
            let host = &self.hosts[slot];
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

    pub fn choice(&self, ask: &Ask, need: &Need, score: Score) -> Choice {
        let host = &self.hosts[score.slot];
        let gpus = match ask.template.gpu {
            None => Vec::new(),
            Some(_) if host.holds.is_empty() && ask.frees.is_none() => {
                host.pick_devices(&self.mix, need, &host.room, std::slice::from_ref(&host.usage))
            }
            Some(_) => Outlook::new(host, ask).devices(&self.mix, need),
        };
        Choice { node: host.id, gpus, score }
    }

    pub fn count_domains(&self, ask: &Ask, spread: &mut Spread) {
        if let Some(key) = &ask.template.placement.spread {
            spread.count_domains(|node| {
                self.hosts.get(node).map(|host| host.domain(key).into_owned()).unwrap_or_default()
            });
        }
    }

    /// The other replicas in one domain.
    pub fn in_domain(&self, ask: &Ask, spread: &Spread, key: &str, domain: &str) -> u32 {
        let own =
            ask.home.and_then(|home| self.hosts.get(home)).is_some_and(|home| home.domain(key) == domain);
        (spread.in_domain(domain) - i64::from(own)).max(0) as u32
    }

    pub fn standing(&self, ask: &Ask, spread: &Spread, host: &Host, unmet_preferences: u32) -> Standing {
        let in_domain = |key: &String| self.in_domain(ask, spread, key, &host.domain(key));
        let on_host = (Order::of(ask.template) != Order::Pack).then(|| spread.hosts.get(&host.id)).flatten();
        Standing {
            unmet_preferences,
            in_domain: ask.template.placement.spread.as_ref().map_or(0, in_domain),
            on_host: on_host.map_or(0, |count| count - u32::from(ask.home == Some(host.id))),
        }
    }
}
