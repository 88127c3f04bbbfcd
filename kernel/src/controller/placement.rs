//! Where a replica goes: filter the hosts, score what is left, and take the best.

use std::collections::{BTreeMap, BTreeSet};

use super::fleet::Fleet;
use crate::base::{NodeId, units};
use crate::ledger::{Ledger, NodeRow};
use crate::model::{Constraint, Facts, Shortfall, Template, Tier, Usage};

/// The hosts that can take work now, emptiest first, with the room that the plan in hand has taken.
#[derive(Debug, Default)]
pub(super) struct Candidates {
    order: BTreeSet<(u32, NodeId)>,
    load: BTreeMap<NodeId, u32>,
    planned: BTreeMap<NodeId, Usage>,
    touched: BTreeSet<NodeId>,
}

/// One replica's request.
pub(super) struct Ask<'a> {
    pub template: &'a Template,
    /// Hosts to leave out.
    pub shunned: &'a dyn Fn(NodeId) -> bool,
    pub only: Option<NodeId>,
    /// Where the replica is counted now, so that it is not spread away from itself.
    pub home: Option<NodeId>,
    /// Wins a tie.
    pub previous: Option<NodeId>,
    /// An instance to treat as gone.
    pub frees: Option<(NodeId, &'a Template)>,
}

/// Lower is better, field by field.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, PartialOrd, Ord)]
pub(super) struct Score {
    unmet_preferences: usize,
    in_domain: u32,
    on_host: u32,
}

/// Where one workload's replicas are.
#[derive(Debug, Default)]
pub(super) struct Spread {
    hosts: BTreeMap<NodeId, u32>,
    /// By the value of the `spread` label. Counted afresh for each plan, since labels change.
    domains: Option<BTreeMap<String, u32>>,
    /// No host scores better than this. Placing only worsens scores, so within one plan a search can
    /// stop at the first host that equals the last full search's best.
    floor: Score,
}

impl Spread {
    pub fn begin_plan(&mut self) {
        (self.domains, self.floor) = (None, Score::default());
    }

    pub fn moved(&mut self, from: Option<NodeId>, to: Option<NodeId>) {
        if let Some(from) = from {
            let count = self.hosts.get_mut(&from).expect("it was counted there");
            *count -= 1;
            if *count == 0 {
                self.hosts.remove(&from);
            }
        }
        if let Some(to) = to {
            *self.hosts.entry(to).or_default() += 1;
        }
        self.domains = None;
    }
}

/// The first thing, other than room and health, that keeps `template` off a host.
pub(super) fn unsuited<'a>(row: &NodeRow, facts: &Facts, template: &'a Template) -> Option<Unsuited<'a>> {
    if !facts.runtimes.contains(&template.runtime) {
        return Some(Unsuited::Runtime);
    }
    template.placement.require.iter().find(|rule| !rule.holds(&row.name, facts)).map(Unsuited::Rule)
}

pub(super) enum Unsuited<'a> {
    Runtime,
    Rule(&'a Constraint),
}

fn is_working(fleet: &Fleet, node: NodeId) -> bool {
    fleet
        .contacts
        .get(&node)
        .is_some_and(|c| c.is_heard() && c.seen.as_ref().is_some_and(|seen| !seen.store_failing))
}

/// The hosts without the label make one more domain, so that one labelled host does not draw everything.
fn domain<'a>(ledger: &'a Ledger, node: NodeId, label: &str) -> &'a str {
    ledger.nodes.get(&node).and_then(|row| row.facts.as_ref()?.get(&row.name, label)).unwrap_or_default()
}

impl Candidates {
    pub fn touch(&mut self, node: NodeId) {
        self.touched.insert(node);
    }

    /// Catches up with the ledger, which by now holds the last plan.
    pub fn begin_plan(&mut self, ledger: &Ledger, fleet: &Fleet) {
        self.touched.extend(std::mem::take(&mut self.planned).into_keys());
        while let Some(node) = self.touched.pop_first() {
            let open =
                ledger.nodes.get(&node).is_some_and(|row| row.admits(Tier::Paired) && row.facts.is_some());
            self.set_load(node, (open && is_working(fleet, node)).then(|| ledger.usage(node).instances));
        }
    }

    fn set_load(&mut self, node: NodeId, load: Option<u32>) {
        if let Some(old) = self.load.remove(&node) {
            self.order.remove(&(old, node));
        }
        if let Some(load) = load {
            self.load.insert(node, load);
            self.order.insert((load, node));
        }
    }

    pub fn contains(&self, node: NodeId) -> bool {
        self.load.contains_key(&node)
    }

    pub fn reserve(&mut self, ledger: &Ledger, node: NodeId, template: &Template) {
        let usage = self.planned.entry(node).or_insert_with(|| ledger.usage(node).clone());
        usage.add(template);
        let load = usage.instances;
        self.set_load(node, Some(load));
    }

    pub fn choose(&self, ledger: &Ledger, spread: &mut Spread, ask: &Ask) -> Option<(Score, NodeId)> {
        if let (Some(label), None) = (&ask.template.placement.spread, &spread.domains) {
            let domains = spread.domains.insert(BTreeMap::new());
            for (node, count) in &spread.hosts {
                *domains.entry(domain(ledger, *node, label).to_owned()).or_default() += count;
            }
        }
        let rate = |node| Some((self.score(ledger, spread, ask, node)?, node));
        if let Some(only) = ask.only {
            return rate(only).filter(|_| self.contains(only));
        }
        let plain = ask.home.is_none() && ask.frees.is_none();
        let floor = if plain { spread.floor } else { Score::default() };
        let mut best = ask.previous.filter(|node| self.contains(*node)).and_then(rate);
        for &(_, node) in &self.order {
            if best.is_some_and(|(score, _)| score <= floor) {
                break;
            }
            best = rate(node).filter(|new| best.is_none_or(|old| new.0 < old.0)).or(best);
        }
        if let Some((score, _)) = best.filter(|_| plain) {
            spread.floor = score;
        }
        best
    }

    fn score(&self, ledger: &Ledger, spread: &Spread, ask: &Ask, node: NodeId) -> Option<Score> {
        let (row, placement) = (&ledger.nodes[&node], &ask.template.placement);
        let facts = row.facts.as_ref()?;
        if !row.admits(placement.min_tier)
            || unsuited(row, facts, ask.template).is_some()
            || (ask.shunned)(node)
        {
            return None;
        }
        let usage = self.planned.get(&node).unwrap_or_else(|| ledger.usage(node));
        let shortfall = match ask.frees.filter(|(at, _)| *at == node) {
            Some((_, gone)) => {
                let mut usage = usage.clone();
                usage.remove(gone);
                usage.shortfall(&facts.capacity, ask.template)
            }
            None => usage.shortfall(&facts.capacity, ask.template),
        };
        let in_domain = |label: &String| {
            let value = domain(ledger, node, label);
            let own = ask.home.is_some_and(|home| domain(ledger, home, label) == value);
            spread
                .domains
                .as_ref()
                .and_then(|domains| domains.get(value))
                .map_or(0, |count| count - u32::from(own))
        };
        shortfall.is_none().then(|| Score {
            unmet_preferences: placement.prefer.iter().filter(|rule| !rule.holds(&row.name, facts)).count(),
            in_domain: placement.spread.as_ref().map_or(0, in_domain),
            on_host: spread.hosts.get(&node).map_or(0, |count| count - u32::from(ask.home == Some(node))),
        })
    }
}

/// How many hosts each cause rules out. Worked out on request, so that placing does not pay for it.
pub(super) fn explain(
    ledger: &Ledger,
    fleet: &Fleet,
    template: &Template,
    only: Option<NodeId>,
    shunned: &dyn Fn(NodeId) -> Option<String>,
) -> String {
    let mut causes = BTreeMap::<String, usize>::new();
    let mut most_free = (0, 0);
    for (&node, contact) in fleet.contacts.iter().filter(|(node, _)| only.is_none_or(|only| only == **node)) {
        let needed = template.placement.min_tier.max(Tier::Paired);
        let cause = match ledger.nodes.get(&node) {
            Some(row) if row.facts.is_none() && row.kind == crate::ledger::NodeKind::Controller => continue,
            Some(row) if row.tier >= needed => match &row.facts {
                _ if row.hold.is_some() => row.status().to_string(),
                None => "not yet heard from".into(),
                Some(facts) => match unsuited(row, facts, template) {
                    Some(Unsuited::Runtime) => format!("without the runtime `{}`", template.runtime),
                    Some(Unsuited::Rule(rule)) => format!("not matching `{rule}`"),
                    None if !contact.is_heard() || !row.admits(needed) => "out of reach".into(),
                    None if !is_working(fleet, node) => "unable to write to disk".into(),
                    None => match ledger.usage(node).shortfall(&facts.capacity, template) {
                        Some(shortfall) => {
                            let (has, used) = (&facts.capacity, &ledger.usage(node).reserved);
                            match shortfall {
                                Shortfall::Cpu => {
                                    most_free.0 =
                                        has.cpu_millis.saturating_sub(used.cpu_millis).max(most_free.0)
                                }
                                Shortfall::Memory => {
                                    most_free.1 = has.memory.saturating_sub(used.memory).max(most_free.1)
                                }
                                _ => {}
                            }
                            shortfall.to_string()
                        }
                        None => shunned(node).unwrap_or_else(|| "about to be tried".into()),
                    },
                },
            },
            _ => format!("below tier `{needed}`"),
        };
        *causes.entry(cause).or_default() += 1;
    }
    let describe = |(cause, count): (String, usize)| {
        let most = match cause.as_str() {
            "short of cpu" => format!(" (most free: {})", most_free.0 as f64 / 1000.0),
            "short of memory" => format!(" (most free: {})", units::size(most_free.1)),
            _ => String::new(),
        };
        format!("{count} {} {cause}{most}", if count == 1 { "host is" } else { "hosts are" })
    };
    match causes.is_empty() {
        true => "there are no hosts".into(),
        false => causes.into_iter().take(8).map(describe).collect::<Vec<_>>().join(", "),
    }
}
