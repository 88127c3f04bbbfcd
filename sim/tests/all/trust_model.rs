//! The trust rules against a plain model, seen from outside: lists go in, and tiers come out.

use std::collections::{BTreeMap, BTreeSet};

use moorline::{NodeId, Peer, Tier};
use moorline_kernel::api::Request;
use moorline_sim::{Setup, Sim};
use proptest::prelude::*;
use proptest::test_runner::{Config, RngSeed};

use crate::{Script, secs};

const HOSTS: usize = 4;

#[derive(Clone, Debug)]
enum Step {
    /// For each address: its tier, and the machine whose key it pins. Then the entries by key alone.
    Sync(BTreeMap<usize, (Tier, Option<usize>)>, BTreeMap<usize, Tier>),
    Swap(usize, usize),
    NewKey(usize),
    Forget(usize),
    SetTier(usize, Tier),
    RestartHost(usize),
    RestartController,
}

fn step() -> impl Strategy<Value = Step> {
    use proptest::collection::btree_map;
    let tier = || proptest::sample::select(&[Tier::Discovered, Tier::Paired, Tier::Pinned][..]);
    let entry = (tier(), proptest::option::weighted(0.3, 0..HOSTS));
    prop_oneof![
        4 => (btree_map(0..HOSTS, entry, 0..HOSTS), btree_map(0..HOSTS, tier(), 0..2))
            .prop_map(|(addressed, keyed)| Step::Sync(addressed, keyed)),
        2 => (0..HOSTS, 0..HOSTS).prop_map(|(a, b)| Step::Swap(a, b)),
        1 => (0..HOSTS).prop_map(Step::NewKey),
        2 => (0..HOSTS).prop_map(Step::Forget),
        1 => (0..HOSTS, tier()).prop_map(|(host, tier)| Step::SetTier(host, tier)),
        1 => (0..HOSTS).prop_map(Step::RestartHost),
        1 => Just(Step::RestartController),
    ]
}

#[derive(Default)]
struct Model {
    list: Vec<(Option<usize>, Option<NodeId>, Tier)>,
    bindings: BTreeMap<usize, NodeId>,
    /// What `set_tier` said since the last sync. Until the next, the list can only lower it.
    overrides: BTreeMap<NodeId, Tier>,
}

impl Model {
    fn listed(&self, key: NodeId) -> Tier {
        let resolves =
            |addr: Option<usize>, pin: Option<NodeId>| pin.or_else(|| self.bindings.get(&addr?).copied());
        let tiers = self.list.iter().filter(|(addr, pin, _)| resolves(*addr, *pin) == Some(key));
        tiers.map(|(.., tier)| *tier).min().unwrap_or(Tier::Discovered)
    }

    fn rebound(&mut self, key: NodeId) {
        let listed = self.listed(key);
        self.overrides.entry(key).and_modify(|tier| *tier = listed.min(*tier));
    }
}

fn check(steps: Vec<Step>) {
    let mut sim = Sim::new(Setup::new(1).hosts(HOSTS));
    let (mut model, mut keys) = (Model::default(), BTreeSet::new());
    let name = |number: usize| format!("h{number}");
    let mut machine_at: Vec<usize> = (0..HOSTS).collect();
    for step in steps {
        match step {
            Step::Sync(addressed, keyed) => {
                let id = |machine| sim.id(&name(machine));
                model.list =
                    addressed.iter().map(|(at, (tier, pin))| (Some(*at), pin.map(id), *tier)).collect();
                model.list.extend(keyed.iter().map(|(machine, tier)| (None, Some(id(*machine)), *tier)));
                model.bindings.extend(model.list.iter().filter_map(|(addr, pin, _)| addr.zip(*pin)));
                model.overrides.clear();
                let peer = |&(addr, pin, tier): &(Option<usize>, Option<NodeId>, Tier)| match addr {
                    Some(addr) => pin.into_iter().fold(Peer::new(name(addr), tier), Peer::with_key),
                    None => Peer::by_key(pin.unwrap(), tier),
                };
                sim.apply_peers(model.list.iter().map(peer)).unwrap();
            }
            Step::Swap(a, b) => {
                sim.say(&format!("swap a={} b={}", name(machine_at[a]), name(machine_at[b])));
                machine_at.swap(a, b);
            }
            Step::NewKey(machine) => {
                sim.say(&format!("wipe node={} keep_key=false", name(machine)));
                sim.restart(&name(machine));
            }
            Step::Forget(addr) => {
                let entry = model.list.iter().find(|entry| entry.0 == Some(addr)).copied();
                let old = entry.is_none_or(|(_, pin, _)| pin.is_none()).then(|| model.bindings.remove(&addr));
                old.flatten().filter(|_| entry.is_some()).into_iter().for_each(|key| model.rebound(key));
                let forgotten = sim.call(Request::ForgetPeer(name(addr).parse().unwrap()));
                assert_eq!(forgotten.is_ok(), old.flatten().is_some());
            }
            Step::SetTier(machine, tier) => {
                let node = sim.id(&name(machine));
                if sim.nodes().unwrap().iter().any(|known| known.id == node) {
                    model.overrides.insert(node, tier);
                }
                sim.call(Request::SetTier { node, tier }).unwrap();
            }
            Step::RestartHost(machine) => {
                sim.crash(&name(machine));
                sim.restart(&name(machine));
            }
            Step::RestartController => {
                sim.power_off("c0");
                sim.restart("c0");
            }
        }
        sim.run_for(secs(2)).unwrap();
        for addr in model.list.iter().filter_map(|entry| entry.0).collect::<Vec<_>>() {
            if let std::collections::btree_map::Entry::Vacant(unbound) = model.bindings.entry(addr) {
                let key = *unbound.insert(sim.id(&name(machine_at[addr])));
                model.rebound(key);
            }
        }
        keys.extend((0..HOSTS).map(|machine| sim.id(&name(machine))));
        let shown: BTreeMap<_, _> = sim.nodes().unwrap().iter().map(|node| (node.id, node.tier)).collect();
        for key in &keys {
            let expected = model.overrides.get(key).copied().unwrap_or_else(|| model.listed(*key));
            assert_eq!(shown.get(key).copied().unwrap_or(Tier::Discovered), expected, "{key}");
        }
        assert_eq!(sim.tier("c0"), Tier::Pinned);
    }
}

proptest! {
    #![proptest_config(Config { cases: 300, rng_seed: RngSeed::Fixed(1), failure_persistence: None, ..Config::default() })]

    #[test]
    fn tiers_follow_the_model_through_lists_key_changes_and_restarts(steps in proptest::collection::vec(step(), 1..20)) {
        check(steps);
    }
}
