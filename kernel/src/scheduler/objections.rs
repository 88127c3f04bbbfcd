//! Why each host cannot take a replica, in words. Worked out on request, so that placing does not pay for it.

use std::collections::BTreeMap;

use super::progress::Progress;
use crate::api::{Lack, Miss, Removal};
use crate::base::{NodeId, units};
use crate::cluster::{Fleet, NodeKind};
use crate::ledger::Ledger;
use crate::model::{Constraint, Placement, Resources, SLOT, Shortfall, Test, Unsuited, Usage, Value};
use crate::scheduler::placement::{Ask, Engine, Objection};

/// Hosts that are named for one reason, and reasons in one sentence.
const NAMED: usize = 100;
const REASONS: usize = 8;

/// The hosts, by the first thing that rules each out.
pub(crate) struct Objections<'a> {
    ledger: &'a Ledger,
    ask: &'a Ask<'a>,
    groups: BTreeMap<Why, Vec<NodeId>>,
    /// Of the hosts that are short of CPU, and of those that are short of memory.
    most_free: (u64, u64),
}

#[derive(Clone, Debug, PartialEq, Eq, PartialOrd, Ord)]
enum Why {
    Status(String),
    Unheard,
    OutOfReach,
    Disk,
    Engine(Objection),
    Refused(String),
    Nothing,
}

impl<'a> Objections<'a> {
    /// `only` is the host of an `every-host` replica, which leaves the others out of account.
    pub fn find(
        (ledger, fleet, engine): (&'a Ledger, &Fleet, &Engine),
        ask: &'a Ask<'a>,
        only: Option<NodeId>,
        progress: Option<&Progress>,
    ) -> Self {
        let mut groups = BTreeMap::<_, Vec<_>>::new();
        let needed = ask.template.min_tier();
        let range = only.map_or_else(|| fleet.range(..), |only| fleet.range(only..=only));
        for (&node, contact) in range {
            let backoff = || progress?.avoided.get(&node).and_then(|backoff| backoff.refusal.as_ref());
            let why = match ledger.nodes.get(&node).map(|row| (row, row.profile())) {
                Some((row, None)) if row.kind == NodeKind::Controller => continue,
                Some((row, _)) if row.tier >= needed && row.hold.is_some() => {
                    Why::Status(row.status().to_string())
                }
                Some((_, Some(host)))
                    if host.facts.runtimes.is_empty() && host.facts.capacity == Default::default() =>
                {
                    Why::Status("running no work, as with --no-host".into())
                }
                Some((row, None)) if row.tier >= needed => Why::Unheard,
                Some((row, Some(host))) if row.tier >= needed => match ask.template.unsuited(node, host) {
                    Some(why) => Why::Engine(Objection::Unsuited(why)),
                    None if !contact.is_heard() || !row.admits(needed) => Why::OutOfReach,
                    None if !contact.is_working() => Why::Disk,
                    None => match (engine.objection(ask, node), backoff()) {
                        (None, Some(refusal)) => Why::Refused(refusal.to_string()),
                        (None | Some(Objection::Closed), _) => Why::Nothing,
                        (Some(objection), _) => Why::Engine(objection),
                    },
                },
                _ => Why::Engine(Objection::Tier),
            };
            groups.entry(why).or_default().push(node);
        }
        let free = |lack| {
            groups
                .get(&Why::Engine(Objection::Short(lack)))
                .into_iter()
                .flatten()
                .filter_map(|n| engine.free(*n))
        };
        let most_free =
            (free(Shortfall::Cpu).map(|free| free.0).max(), free(Shortfall::Memory).map(|free| free.1).max());
        Self { ledger, ask, most_free: (most_free.0.unwrap_or(0), most_free.1.unwrap_or(0)), groups }
    }

    pub fn len(&self) -> usize {
        self.groups.values().map(Vec::len).sum()
    }

    /// The hosts that nothing rules out.
    pub fn willing(&self) -> &[NodeId] {
        self.groups.get(&Why::Nothing).map_or(&[], Vec::as_slice)
    }

    /// The hosts that lack only room.
    pub fn short(&self) -> impl Iterator<Item = NodeId> {
        let short = self.groups.iter().filter(|(why, _)| matches!(why, Why::Engine(Objection::Short(_))));
        short.flat_map(|(_, nodes)| nodes).copied()
    }

    /// The hosts whose number for a fact is on the wrong side of a rule's, nearest first.
    pub fn near_a_rule(&self) -> Vec<Miss> {
        let miss = |rule: &Constraint, node: NodeId| {
            let Test::Compare(_, limit) = &rule.test else { return None };
            let fact = self.ledger.nodes[&node].profile()?.fact(&rule.key)?;
            let needed = Value::Text(limit).number()?;
            let free = fact.value.number()?;
            let sized = matches!(fact.value, Value::Number(_)) && rule.key.contains("memory");
            let has = if sized { units::size(free as u64) } else { fact.value.text().into() };
            let message = format!("needs `{rule}`; it has {has} ({})", fact.origin);
            let lacks = vec![Lack { resource: rule.key.clone(), needed, free, message }];
            Some(Miss { node, name: self.ledger.nodes.name_of(node).to_string(), lacks })
        };
        let mut misses = Vec::new();
        for (why, nodes) in &self.groups {
            if let Why::Engine(Objection::Unsuited(Unsuited::Rule(at))) = why {
                misses.extend(
                    nodes.iter().filter_map(|node| miss(&self.ask.template.placement.require[*at], *node)),
                );
            }
        }
        let distance = |Miss { lacks, .. }: &Miss| (lacks[0].free / lacks[0].needed - 1.0).abs();
        misses.sort_by(|a, b| distance(a).total_cmp(&distance(b)).then_with(|| a.name.cmp(&b.name)));
        misses
    }

    pub fn removals(&self) -> Vec<Removal> {
        let removal = |(why, nodes): (&Why, &Vec<NodeId>)| {
            let mut hosts: Vec<_> = nodes.iter().map(|node| self.ledger.nodes.name_of(*node)).collect();
            hosts.sort();
            let hosts = hosts.iter().take(NAMED).map(ToString::to_string).collect();
            Removal { reason: self.words(why), count: nodes.len(), hosts }
        };
        self.groups.iter().filter(|(why, _)| **why != Why::Nothing).take(NAMED).map(removal).collect()
    }

    /// `3 hosts are short of cpu (most free: 0.5), 1 host is draining`
    pub fn sentence(&self) -> String {
        let Ask { workload, template, .. } = self.ask;
        if let Some(why) = self
            .ledger
            .secrets
            .lacking(workload, template)
            .or_else(|| self.ledger.volumes_home(workload, template).err())
            .or_else(|| self.ledger.packages.check(template).err().map(|error| error.to_string()))
        {
            return why;
        }
        let mut groups: Vec<_> = self.groups.iter().collect();
        groups.sort_by_key(|(_, nodes)| std::cmp::Reverse(nodes.len()));
        let describe = |(why, nodes): (&Why, &Vec<NodeId>)| {
            let most = match why {
                Why::Engine(Objection::Short(Shortfall::Cpu)) => {
                    Some((self.most_free.0 as f64 / 1000.0).to_string())
                }
                Why::Engine(Objection::Short(Shortfall::Memory)) => Some(units::size(self.most_free.1)),
                _ => None,
            };
            let most = most.map(|most| format!(" (most free: {most})")).unwrap_or_default();
            let count = nodes.len();
            format!("{count} {} {}{most}", if count == 1 { "host is" } else { "hosts are" }, self.words(why))
        };
        match groups.is_empty() {
            true => "there are no hosts".into(),
            false => {
                groups.into_iter().take(REASONS).map(describe).collect::<Vec<_>>().join(", ")
                    + &self.outlook().unwrap_or_default()
            }
        }
    }

    /// If room is what is lacking: the request, whether any host could ever meet it, and what to do.
    fn outlook(&self) -> Option<String> {
        let (lack, _) =
            self.groups.iter().filter(|_| self.willing().is_empty()).find_map(|(why, nodes)| match why {
                Why::Engine(Objection::Short(
                    lack @ (Shortfall::Cpu | Shortfall::Memory | Shortfall::Gpu | Shortfall::Custom(_)),
                )) => Some((lack, nodes)),
                _ => None,
            })?;
        let Ask { workload, template, .. } = self.ask;
        let suited = || {
            let rows =
                self.groups.values().flatten().filter_map(|node| Some((*node, self.ledger.nodes.get(node)?)));
            let trusted = rows.filter(|(_, row)| row.tier >= template.min_tier());
            trusted
                .filter_map(|(node, row)| {
                    row.profile().filter(|host| template.unsuited(node, *host).is_none())
                })
                .map(|host| host.facts)
        };
        let most = |amount: &dyn Fn(&Resources) -> u64| {
            (amount(&template.resources), suited().map(|facts| amount(&facts.capacity)).max().unwrap_or(0))
        };
        let (key, asked, largest) = match lack {
            Shortfall::Cpu => {
                let (asked, largest) = most(&|of| of.cpu_millis);
                ("cpu", format!("{} cores", asked as f64 / 1000.0), (largest as f64 / 1000.0).to_string())
            }
            Shortfall::Memory => {
                let (asked, largest) = most(&|of| of.memory);
                ("memory", format!("{} of memory", units::size(asked)), units::size(largest))
            }
            Shortfall::Custom(name) if *name != *SLOT => {
                let (asked, largest) = most(&|of| of.custom.get(name).copied().unwrap_or(0));
                ("custom", format!("{asked} of `{name}`"), largest.to_string())
            }
            Shortfall::Gpu => (
                "gpu",
                template.gpu.as_ref()?.to_string(),
                format!("{} devices", suited().map(|facts| facts.gpus.len()).max()?),
            ),
            _ => return None,
        };
        Some(match suited().any(|facts| Usage::NONE.shortfall(facts, workload, template).is_none()) {
            true => {
                format!("; it asks for {asked}, which an emptier host could give: free some, or add a host")
            }
            false => format!(
                "; it asks for {asked}, and can never fit on these hosts, where the most is {largest}: lower `resources.{key}`, or add a larger host"
            ),
        })
    }

    fn words(&self, why: &Why) -> String {
        let template = self.ask.template;
        let placement = &self.ask.template.placement;
        let objection = match why {
            Why::Status(status) => return status.clone(),
            Why::Unheard => return "not yet heard from".into(),
            Why::OutOfReach => return "out of reach".into(),
            Why::Disk => return "unable to write to disk".into(),
            Why::Refused(refusal) => return format!("refusing it ({refusal})"),
            Why::Nothing => return "free to take it".into(),
            Why::Engine(objection) => objection,
        };
        match objection {
            Objection::Closed => "out of reach".into(),
            Objection::Tier => format!("below tier `{}`", template.min_tier()),
            Objection::Unsuited(Unsuited::OtherHost) => {
                let host = placement.host.as_deref().unwrap_or_default();
                let known = self.ledger.nodes.named(host).is_some()
                    || host.parse().is_ok_and(|id| self.ledger.nodes.contains_key(&id));
                format!("not the host `{host}`{}", if known { "" } else { ", which is not known" })
            }
            Objection::Unsuited(Unsuited::Outdated) => {
                "running an older Moorline than it needs; upgrade there".into()
            }
            Objection::Unsuited(Unsuited::Runtime) => format!("without the runtime `{}`", template.runtime),
            Objection::Unsuited(Unsuited::Rule(at)) => format!("not matching `{}`", placement.require[*at]),
            Objection::Unsuited(Unsuited::Barred(why)) => why.to_string(),
            Objection::Reserved => format!("kept for other work by the label `{}`", Placement::RESERVED),
            Objection::Unentitled if self.ledger.packages.check(template).is_err() => {
                "barred from its revoked package".into()
            }
            Objection::Unentitled => match (template.secrets.is_empty(), template.volumes.is_empty()) {
                (_, true) => "not allowed one of its secrets".into(),
                (true, _) => "without its volumes".into(),
                _ => "without its volumes, or not allowed one of its secrets".into(),
            },
            Objection::Without(other) if self.ledger.workloads.loaded(other).is_err() => {
                format!("without `{other}`, which it must be together with and which has not been applied")
            }
            Objection::Without(other) => format!("without `{other}`, which it must be together with"),
            Objection::Short(Shortfall::Gpu) if let Some(gpu) = &template.gpu => format!("short of {gpu}"),
            Objection::Short(shortfall) => shortfall.to_string(),
            Objection::Held(holder) => format!("holding room for `{holder}`"),
            Objection::Avoided => "where it kept failing".into(),
            Objection::Filtered => "left out by the application's filter".into(),
            Objection::Gated(why) => format!("refused by the application's gate ({why})"),
        }
    }
}
