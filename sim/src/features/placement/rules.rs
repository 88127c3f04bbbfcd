//! Rules, room and priority, worked out in the plainest way from `docs/placement.md`.

use std::collections::{BTreeMap, BTreeSet};

use moorline::Tier;
use moorline_kernel::base::Name;
use moorline_kernel::model::{Assignment, Constraint, Facts, Gpu, Template, Test};

use crate::features::isolation::check::confines;
use crate::machine::Machine;
use crate::model::trust::KnownNode;

/// Whether the rule holds on the host. `None` for a rule that this model does not follow: one on a
/// name, which the cluster may have changed, on a number, or on an origin.
fn holds(rule: &Constraint, facts: &Facts, host: &KnownNode) -> Option<bool> {
    let value = match rule.key.as_str() {
        "os" => Some(facts.os.to_string()),
        "arch" => Some(facts.arch.to_string()),
        key if Facts::BUILT_IN.contains(&key) => return None,
        key => host.labels.get(key).or(facts.labels.get(key)).cloned(),
    };
    match (&rule.test, rule.origin) {
        (Test::In(values), None) => Some(value.is_some_and(|value| values.contains(&value))),
        (Test::NotIn(values), None) => Some(value.is_none_or(|value| !values.contains(&value))),
        (Test::Exists | Test::Missing, None) => Some(value.is_some() == (rule.test == Test::Exists)),
        _ => None,
    }
}

/// The first rule that certainly does not hold on a host with these facts.
pub(crate) fn broken_rule(template: &Template, facts: &Facts, host: &KnownNode) -> Option<String> {
    let placement = &template.placement;
    let label = host.labels.get("reserved").or(facts.labels.get("reserved"));
    let reserved = label.is_some_and(|value| !value.eq_ignore_ascii_case("false"));
    let asks = placement.host.is_some()
        || placement.require.iter().chain(&placement.prefer).any(|r| r.key == "reserved");
    let broken = placement.require.iter().find(|rule| holds(rule, facts, host) == Some(false));
    broken
        .map(|rule| format!("`{rule}` does not hold"))
        .or((reserved && !asks).then(|| "its host is reserved".into()))
}

/// Whether every rule certainly holds.
pub(crate) fn is_sure(template: &Template, facts: &Facts, host: &KnownNode) -> bool {
    broken_rule(template, facts, host).is_none()
        && template.placement.host.is_none()
        && template.placement.require.iter().all(|rule| holds(rule, facts, host).is_some())
}

/// Whether the host is open, and is sure to be one that may and can run the template, whatever else it holds.
pub(crate) fn suits(machine: &Machine, host: &KnownNode, template: &Template) -> bool {
    host.tier >= template.placement.min_tier.max(Tier::Paired)
        && host.hold.is_none()
        && is_sure(template, machine.facts(), host)
        && machine.facts().runtimes.contains(&template.runtime)
        && trusts(machine, template)
        && confines(machine, template)
}

/// Whether every workload that the template must be together with has an instance on the machine.
pub(crate) fn has_company(machine: &Machine, template: &Template) -> bool {
    let is_here =
        |name: &Name| machine.runtime.instances().values().any(|one| one.assignment.workload == *name);
    template.placement.together_with.iter().all(is_here)
}

/// The share of the device that the template takes, if it can use it.
fn share(template: &Template, gpu: &Gpu) -> Option<f64> {
    let ask = template.gpu.as_ref()?;
    let by_size = if ask.memory == 0 { 0.0 } else { ask.memory as f64 / gpu.memory as f64 };
    let named = |model: &String| gpu.model.to_lowercase().contains(&model.to_lowercase());
    (ask.models.is_empty() || ask.models.iter().any(named))
        .then_some(by_size.max(f64::from(ask.millis) / 1000.0))
}

/// Whether there is room for all of these at once, each on its own devices, and for `newcomer` on any.
pub(crate) fn fits<'a>(
    facts: &Facts,
    present: impl Iterator<Item = &'a Assignment>,
    newcomer: Option<(&Name, &Template)>,
) -> bool {
    let present: Vec<_> = present.collect();
    let mut used = BTreeMap::new();
    for Assignment { template, gpus, .. } in &present {
        let devices = facts.gpus.iter().filter(|gpu| gpus.iter().any(|slice| slice.device == gpu.id));
        if devices.clone().count() != template.gpu.as_ref().map_or(0, |ask| ask.count as usize) {
            return false;
        }
        for gpu in devices {
            *used.entry(&gpu.id).or_default() += share(template, gpu).unwrap_or(2.0);
        }
    }
    let within = |share: f64| share <= 1.0 + 1e-6;
    let has_gpus = |(_, template): (_, &Template)| {
        let takes = |gpu: &&Gpu| {
            share(template, gpu).is_some_and(|share| within(share + used.get(&gpu.id).unwrap_or(&0.0)))
        };
        facts.gpus.iter().filter(takes).count() >= template.gpu.as_ref().map_or(0, |ask| ask.count as usize)
    };
    let all: Vec<_> = present.iter().map(|one| (&one.workload, &*one.template)).chain(newcomer).collect();
    let mut cpu = 0;
    let mut memory = 0;
    let mut ports = BTreeSet::new();
    for (position, (_, template)) in all.iter().enumerate() {
        cpu += template.resources.cpu_millis;
        memory += template.resources.memory;
        let beside =
            |name: &Name| all.iter().enumerate().any(|(at, other)| at != position && other.0 == name);
        if template.placement.apart_from.iter().any(beside)
            || !template.ports.values().flatten().all(|p| ports.insert(*p))
        {
            return false;
        }
    }
    let packages = all.iter().flat_map(|(_, template)| template.cached(&facts.arch));
    (cpu <= facts.capacity.cpu_millis && memory <= facts.capacity.memory)
        && BTreeSet::from_iter(packages).iter().map(|package| package.bytes).sum::<u64>() <= facts.code.cache
        && used.values().all(|share| within(*share))
        && newcomer.is_none_or(has_gpus)
}

/// Whether its owner lets it run the template's package.
pub(crate) fn trusts(machine: &Machine, template: &Template) -> bool {
    let signers = &machine.facts().code.signers;
    signers.is_empty()
        || (template.image().is_none()
            && template
                .package
                .iter()
                .all(|package| package.signatures.keys().any(|key| signers.contains(key))))
}
