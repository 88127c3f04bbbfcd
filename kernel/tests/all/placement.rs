//! Properties of the placement engine, over random fleets and random histories.

use std::collections::BTreeMap;
use std::sync::Arc;

use moorline_kernel::base::{Name, NodeId};
use moorline_kernel::model::*;
use moorline_kernel::placement::*;
use proptest::collection::vec;
use proptest::prelude::{Strategy as Values, any};
use proptest::sample::{Index, select};
use proptest::test_runner::{Config, RngSeed, TestRunner};

use crate::key;

const GIB: u64 = 1 << 30;

fn check<T: std::fmt::Debug>(cases: u32, values: impl Values<Value = T>, test: impl Fn(T)) {
    let config =
        Config { cases, rng_seed: RngSeed::Fixed(1), failure_persistence: None, ..Config::default() };
    let passes = |value| {
        test(value);
        Ok(())
    };
    TestRunner::new(config).run(&values, passes).unwrap();
}

fn name(text: impl ToString) -> Name {
    Name::lossy(&text.to_string())
}

fn slots(count: u64) -> BTreeMap<Name, u64> {
    (count > 0).then(|| (name("slots"), count)).into_iter().collect()
}

fn listing() -> impl Values<Value = Listing> {
    let gpus = vec(select(vec![("A", 12), ("A", 24), ("B", 24)]), 0..=4);
    let amounts =
        (select(vec![2950, 3000, 4000, 8000]), select(vec![6143, 6144, 8192, 16_384]), select(vec![0, 3]));
    (amounts, gpus, select(vec!["a", "b", "c", ""]), any::<bool>(), 0..8).prop_map(
        |(amounts, gpus, zone, ssd, odd)| {
            let gpu = |(id, (model, gib)): (usize, &(&str, u64))| Gpu {
                id: name(id),
                model: (*model).into(),
                memory: gib * GIB,
            };
            let labels = [
                ("zone", zone),
                ("disk", if ssd { "ssd" } else { "" }),
                ("reserved", if odd == 0 { "x" } else { "" }),
            ];
            let facts = Facts {
                isolation: Some(Box::new(IsolationInfo::able())),
                capacity: Resources {
                    cpu_millis: amounts.0,
                    memory: amounts.1 << 20,
                    custom: slots(amounts.2),
                },
                gpus: gpus.iter().enumerate().map(gpu).collect(),
                runtimes: [RuntimeKind::Process].into(),
                labels: labels
                    .iter()
                    .filter(|l| !l.1.is_empty())
                    .map(|(k, v)| ((*k).into(), (*v).into()))
                    .collect(),
                ..Facts::new(name("host"), name("linux"), name("arm"))
            };
            Listing {
                name: name("host"),
                tier: Tier::Paired,
                facts: Arc::new(facts),
                labels: Labels::new(),
                open: odd != 1,
            }
        },
    )
}

fn template() -> impl Values<Value = Arc<Template>> {
    let amounts = (select(vec![0, 500, 1000, 3000]), select(vec![0, 1, 6]), select(vec![0, 0, 0, 1]), 0..8);
    let gpus = vec![
        (0, 0, 0),
        (0, 0, 0),
        (1, 250, 0),
        (1, 600, 0),
        (1, 0, 8),
        (1, 1000, 0),
        (2, 1000, 0),
        (1, 1000, 20),
        (2, 300, 0),
    ];
    let rules = || {
        vec(select(vec!["zone == a", "zone != b", "disk exists", "reserved == x", "cpu.cores > 4"]), 0..=2)
    };
    let strategy = select(vec![None, None, Some(Strategy::Pack), Some(Strategy::Spread)]);
    (amounts, select(gpus), rules(), rules(), strategy, any::<bool>()).prop_map(
        |((cpu_millis, gib, slot, odd), (count, millis, gpu_gib), mut require, prefer, strategy, zones)| {
            let mut spec = Spec::new(name("w"), RuntimeKind::Process);
            let template = spec.template_mut();
            template.resources = Resources { cpu_millis, memory: gib * GIB, custom: slots(slot) };
            let models = Vec::from_iter((odd == 0).then(|| "a".into()));
            template.gpu = (count > 0).then_some(GpuAsk { count, millis, memory: gpu_gib * GIB, models });
            template.ports.extend((odd == 1).then(|| (name("main"), Some(80))));
            require.truncate((odd > 4).into());
            let [require, prefer] =
                [require, prefer].map(|rules| rules.iter().map(|r| r.parse().unwrap()).collect());
            let (apart_from, spread) =
                (Vec::from_iter((odd == 2).then(|| name(0))), zones.then(|| "zone".into()));
            template.placement =
                Placement { require, prefer, strategy, apart_from, spread, ..Placement::default() };
            spec.template
        },
    )
}

#[derive(Clone, Debug)]
enum Step {
    /// Several replicas of one workload, as one plan asks for them. Some have a cache, or a host to avoid.
    Place(Index, usize, Option<Index>, Option<Index>),
    Replace(Index),
    End(Index),
    Relist(Index, Listing),
}

fn step() -> impl Values<Value = Step> {
    let rarely = || proptest::option::weighted(0.2, any::<Index>());
    proptest::prop_oneof![
        6 => (any::<Index>(), 1..8usize, rarely(), rarely()).prop_map(|(w, n, cache, shun)| Step::Place(w, n, cache, shun)),
        6 => any::<Index>().prop_map(Step::Replace),
        3 => any::<Index>().prop_map(Step::End),
        1 => (any::<Index>(), listing()).prop_map(|(host, listing)| Step::Relist(host, listing)),
    ]
}

/// The engine, and beside it a plain list of what runs where.
struct Fleet {
    engine: Engine,
    hosts: Vec<(NodeId, Listing)>,
    running: Vec<(NodeId, Assignment)>,
    fences: u64,
}

impl Fleet {
    fn new(listings: Vec<Listing>) -> Self {
        let hosts: Vec<_> = (1..).map(|n| key(n).id()).zip(listings).collect();
        let mut engine = Engine::default();
        hosts.iter().for_each(|(id, listing)| engine.set_host(*id, listing.clone(), &Usage::NONE, |_| true));
        Self { engine, hosts, running: vec![], fences: 0 }
    }

    fn on(&self, node: NodeId) -> Vec<&Assignment> {
        self.running.iter().filter(|(at, _)| *at == node).map(|(_, one)| one).collect()
    }

    fn add(&mut self, ask: &Ask, choice: Choice) {
        self.engine.place(ask, &choice);
        self.fences += 1;
        let (fence, workload, template) =
            (Fence::new(self.fences), ask.workload.clone(), ask.template.clone());
        self.running.push((
            choice.node,
            Assignment {
                attempt: None,
                fence,
                workload,
                replica: 0,
                template,
                lease: None,
                gpus: choice.gpus,
            },
        ));
    }

    /// Checks all three properties of one decision.
    fn decide(&mut self, ask: &Ask, spread: &mut Spread) -> Option<Choice> {
        let mut fresh = spread.clone();
        fresh.refresh();
        let choice = self.engine.choose(ask, spread).ok();
        assert_eq!(choice, self.engine.scan(ask, &mut fresh), "the index and the scan differ");
        for (id, listing) in &self.hosts {
            let devices = choice.as_ref().filter(|choice| choice.node == *id).map(|choice| &choice.gpus[..]);
            let takes = !ask.avoided.is_some_and(|avoided| avoided(*id))
                && takes(listing, &self.on(*id), ask, devices);
            assert!(takes || devices.is_none(), "the host is overcommitted, or does not suit");
            assert!(!takes || choice.is_some(), "it waits, and would fit");
        }
        choice
    }
}

/// In 24,000ths of a device, of which every share here is a whole number.
fn share(ask: &GpuAsk, gpu: &Gpu) -> u64 {
    let suits = ask.models.is_empty() || gpu.model == "A";
    if suits { (24 * u64::from(ask.millis)).max(24_000 * ask.memory / gpu.memory) } else { 24_001 }
}

/// The rules of `docs/placement.md`, on the given devices or on any.
fn takes(listing: &Listing, present: &[&Assignment], ask: &Ask, devices: Option<&[Slice]>) -> bool {
    let (facts, new) = (&listing.facts, ask.template);
    let all = || present.iter().map(|one| &one.template).chain([new]);
    let within = |amount: fn(&Resources) -> u64| {
        amount(&new.resources) == 0
            || all().map(|t| amount(&t.resources)).sum::<u64>() <= amount(&facts.capacity)
    };
    let holds = |rule: &Constraint| rule.holds(Profile { name: "host", facts, labels: &listing.labels });
    let asks = new.placement.require.iter().chain(&new.placement.prefer).any(|rule| rule.key == "reserved");
    let clash = |one: &&Assignment| {
        one.template.placement.apart_from.contains(ask.workload)
            || new.placement.apart_from.contains(&one.workload)
            || (!one.template.ports.is_empty() && !new.ports.is_empty())
    };
    let has_room = |gpu: &&Gpu| {
        let users = present.iter().filter(|one| one.gpus.iter().any(|slice| slice.device == gpu.id));
        let used: u64 = users
            .map(|one| &one.template)
            .chain([new])
            .filter_map(|t| Some(share(t.gpu.as_ref()?, gpu)))
            .sum();
        used <= 24_000 && devices.is_none_or(|devices| devices.iter().any(|slice| slice.device == gpu.id))
    };
    let count = new.gpu.as_ref().map_or(0, |gpu| gpu.count as usize);
    listing.open
        && (new.placement.require.iter().all(holds) && (asks || !facts.labels.contains_key("reserved")))
        && (within(|r| r.cpu_millis) && within(|r| r.memory) && within(|r| r.custom.values().sum()))
        && !present.iter().any(clash)
        && (facts.gpus.iter().filter(has_room).count() >= count
            && devices.is_none_or(|devices| devices.len() == count))
}

#[test]
fn the_index_agrees_with_a_scan_never_overcommits_and_leaves_nothing_waiting_that_would_fit() {
    // Hosts come in copies, so that they share classes.
    let hosts = vec((listing(), 1..4usize), 1..8)
        .prop_map(|kinds| kinds.into_iter().flat_map(|(l, n)| vec![l; n]).collect());
    check(400, (hosts, vec(template(), 1..8), vec(step(), 1..60)), |(hosts, templates, steps)| {
        let (mut fleet, mut spreads) = (Fleet::new(hosts), vec![Spread::default(); templates.len()]);
        let mut last = None;
        for step in steps {
            // What a spread remembers holds for as long as only its own workload is placed or replaced.
            let turn = match &step {
                Step::Place(workload, ..) => Some(name(workload.index(templates.len()))),
                Step::Replace(which) if !fleet.running.is_empty() => {
                    Some(which.get(&fleet.running).1.workload.clone())
                }
                _ => None,
            };
            if std::mem::replace(&mut last, turn) != last {
                spreads.iter_mut().for_each(Spread::refresh);
            }
            match step {
                Step::Place(workload, replicas, cache, shun) => {
                    let at = workload.index(templates.len());
                    let [cached, avoided] =
                        [cache, shun].map(|host| Vec::from_iter(host.map(|h| h.get(&fleet.hosts).0)));
                    let (workload, is_shunned) = (name(at), |node| avoided.contains(&node));
                    let avoided = shun.map(|_| &is_shunned as _);
                    let ask = Ask { cached: &cached, avoided, ..Ask::new(&workload, &templates[at]) };
                    for _ in 0..replicas {
                        let Some(choice) = fleet.decide(&ask, &mut spreads[at]) else { break };
                        spreads[at].moved(None, Some(choice.node));
                        fleet.add(&ask, choice);
                    }
                }
                Step::Replace(which) | Step::End(which) if !fleet.running.is_empty() => {
                    let (node, old) = fleet.running.remove(which.index(fleet.running.len()));
                    let spread = &mut spreads[old.workload.parse::<usize>().unwrap()];
                    let (home, frees) = (Some(node), Some((node, old.fence, old.reservation())));
                    let ask = Ask { home, frees, ..Ask::new(&old.workload, &old.template) };
                    let choice =
                        matches!(step, Step::Replace(_)).then(|| fleet.decide(&ask, spread)).flatten();
                    fleet.engine.vacate(node, old.fence, old.reservation());
                    spread.moved(home, choice.as_ref().map(|choice| choice.node));
                    choice.into_iter().for_each(|choice| fleet.add(&ask, choice));
                }
                Step::Relist(host, listing) => {
                    let (at, mut usage) = (host.index(fleet.hosts.len()), Usage::NONE);
                    let (id, old) = &fleet.hosts[at];
                    fleet.on(*id).iter().for_each(|one| usage.add(one.reservation()));
                    // Its devices stay, or the shares that are held would mean something else.
                    let facts = Arc::new(Facts { gpus: old.facts.gpus.clone(), ..(*listing.facts).clone() });
                    fleet.hosts[at].1 = Listing { facts, ..listing };
                    fleet.engine.set_host(fleet.hosts[at].0, fleet.hosts[at].1.clone(), &usage, |_| true);
                }
                Step::Replace(_) | Step::End(_) => {}
            }
        }
    });
}

#[test]
fn a_clearing_has_the_fewest_victims_and_its_hold_keeps_the_room() {
    let cleared = std::cell::Cell::new(0);
    check(
        1500,
        (listing(), vec(template(), 10), template(), vec(template(), 6)),
        |(host, present, urgent, late)| {
            let (mut fleet, workload) = (Fleet::new(vec![host.clone()]), name("urgent"));
            let node = fleet.hosts[0].0;
            let offer = |fleet: &mut Fleet, templates: &[Arc<Template>], first: usize| {
                for (number, template) in (first..).zip(templates) {
                    let workload = name(number);
                    let ask = Ask::new(&workload, template);
                    fleet
                        .engine
                        .choose(&ask, &mut Spread::default())
                        .into_iter()
                        .for_each(|choice| fleet.add(&ask, choice));
                }
            };
            offer(&mut fleet, &present, 0);
            let ask = Ask { priority: 1, ..Ask::new(&workload, &urgent) };
            let candidates: Vec<_> = fleet.on(node).into_iter().cloned().collect();
            let staying = |gone: u32| {
                candidates.iter().enumerate().filter(move |(at, _)| gone >> at & 1 == 0).map(|(_, one)| one)
            };
            let enough = |gone: &u32| takes(&host, &Vec::from_iter(staying(*gone)), &ask, None);
            let fewest =
                (0..1 << candidates.len()).filter(enough).map(|gone| gone.count_ones() as usize).min();

            let clearing = fleet.engine.clearing(&ask, node, (&[], &candidates), true, &mut 0).ok();
            assert_eq!(clearing.as_ref().map(|clearing| clearing.chosen.len()), fewest);
            let Some(Clearing { chosen, hold, .. }) = clearing else { return };
            cleared.set(cleared.get() + usize::from(chosen.len() > 1));
            fleet.engine.hold(node, hold);
            for victim in chosen.iter().map(|at| &candidates[*at]) {
                offer(&mut fleet, &late, 10);
                fleet.running.retain(|(_, one)| one.fence != victim.fence);
                fleet.engine.vacate(node, victim.fence, victim.reservation());
            }
            offer(&mut fleet, &late, 10);
            assert!(fleet.decide(&ask, &mut Spread::default()).is_some());
        },
    );
    assert!(cleared.get() > 50, "{cleared:?}");
}

#[test]
fn small_work_leaves_the_last_idle_host_of_a_size_to_work_that_needs_all_of_it() {
    let host = |devices: usize, cores: u64| {
        let gpus = (0..devices).map(|id| Gpu { id: name(id), model: "A".into(), memory: 24 * GIB }).collect();
        let facts = Facts {
            isolation: Some(Box::new(IsolationInfo::able())),
            capacity: Resources { cpu_millis: cores * 1000, memory: 256 * GIB, custom: slots(0) },
            gpus,
            runtimes: [RuntimeKind::Process].into(),
            ..Facts::new(name("host"), name("linux"), name("arm"))
        };
        Listing {
            name: name("host"),
            tier: Tier::Paired,
            facts: Arc::new(facts),
            labels: Labels::new(),
            open: true,
        }
    };
    let mut fleet = Fleet::new(vec![host(8, 96), host(2, 64), host(2, 64)]);
    for (number, count) in [1, 1, 1, 1, 8].into_iter().enumerate() {
        let mut spec = Spec::new(name(number), RuntimeKind::Process);
        spec.template_mut().resources.cpu_millis = 8000;
        spec.template_mut().gpu = Some(GpuAsk { count, millis: 1000, memory: 0, models: Vec::new() });
        let ask = Ask::new(&spec.name, &spec.template);
        let choice = fleet.decide(&ask, &mut Spread::default()).expect("there is room");
        assert_eq!(choice.node == fleet.hosts[0].0, count == 8);
        fleet.add(&ask, choice);
    }
}
