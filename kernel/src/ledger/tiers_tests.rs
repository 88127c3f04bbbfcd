//! What no whole cluster reaches in a quick test: a full ledger, and an answer that another command overtook.

use super::*;
use crate::base::Identity;
use crate::base::codec::Kind;
use crate::cluster::{ClusterRow, NodeKind, Nodes};
use crate::format::{TableId, numbered};
use crate::limits;

fn id(number: u8) -> NodeId {
    Identity::from_secret(&[number; 32]).id()
}

fn step() -> Step {
    Step::new("test", 0, ClusterRow::unfounded())
}

fn addr(number: usize) -> Addr {
    format!("h{number}:1").parse().unwrap()
}

fn run(ledger: &mut Ledger, command: TrustCommand) -> Result<Reply, ErrorCode> {
    let step = &mut step();
    run_trust(ledger, step, command).map_err(|error| error.code())
}

fn first_use(number: usize) -> TrustCommand {
    TrustCommand::AddPeer(PeerEntry::FirstUse { addr: addr(number), tier: Tier::Pinned })
}

fn answer(at: usize, key: u8) -> TrustCommand {
    TrustCommand::Answered { addr: addr(at), key: id(key) }
}

fn set_tier(key: u8, tier: Tier, seen: bool) -> TrustCommand {
    TrustCommand::SetTier { node: id(key), tier, seen }
}

#[test]
fn room_is_counted_to_the_last_node_and_the_last_address() {
    let mut ledger = Ledger::empty();
    let step = &mut step();
    let key = id(1);
    ledger.nodes.ensure(step, key);
    let bound = numbered::encode(Kind::Row, &key);
    for number in 1..limits::NODES {
        ledger.load_row(&TableId::Bindings.key(&addr(number)), &bound).unwrap();
    }
    assert_eq!([0, 1].map(|more| Nodes::check_count(limits::NODES + more).is_ok()), [true, false]);

    let pin = |number| PeerEntry::Keyed { addr: Some(addr(number)), key, tier: Tier::Paired };
    let mut sync = |numbers: &[usize]| {
        super::sync(&mut ledger, step, &Vec::from_iter(numbers.iter().copied().map(pin)), BTreeSet::new())
            .is_ok()
    };
    assert_eq!([sync(&[0, 1, 2]), sync(&[limits::NODES]), sync(&[0])], [true, false, true]);
}

#[test]
fn a_full_ledger_takes_no_new_key_by_any_road_and_still_serves_those_that_it_knows() {
    let mut ledger = Ledger::empty();
    run(&mut ledger, set_tier(1, Tier::Paired, true)).unwrap();
    // Controllers, which a sync leaves alone.
    ledger.nodes.edit(&mut step(), id(1)).kind = NodeKind::Controller;
    let row = numbered::encode(Kind::Row, &ledger.nodes[&id(1)]);
    for number in 1..limits::NODES {
        let key = TableId::Nodes.key(blake3::hash(&number.to_le_bytes()).as_bytes());
        ledger.load_row(&key, &row).unwrap();
    }
    run(&mut ledger, first_use(0)).unwrap();

    for (key, error) in [(2, Some(ErrorCode::Limit)), (1, None)] {
        let listed = TrustCommand::AddPeer(PeerEntry::Keyed { addr: None, key: id(key), tier: Tier::Paired });
        for command in [listed, answer(0, key), set_tier(key, Tier::Paired, true)] {
            assert_eq!(run(&mut ledger, command.clone()).err(), error, "{command:?}");
        }
    }
}

#[test]
fn a_late_answer_binds_no_unlisted_address_and_takes_over_no_bound_one() {
    let mut ledger = Ledger::empty();
    let commands = [first_use(0), set_tier(2, Tier::Paired, true), answer(0, 1), answer(0, 2), answer(1, 2)];
    for command in commands {
        run(&mut ledger, command).unwrap();
    }
    assert_eq!(Vec::from_iter(ledger.trust.bindings().iter()), [(&addr(0), &id(1))]);
    let rows = [1, 2].map(|key| &ledger.nodes[&id(key)]).map(|row| (row.tier, row.addr.clone()));
    assert_eq!(rows, [(Tier::Pinned, Some(addr(0))), (Tier::Paired, None)]);
}

#[test]
fn a_late_answer_does_not_undo_a_demotion_by_hand() {
    let mut ledger = Ledger::empty();
    let commands = [first_use(0), set_tier(1, Tier::Paired, true), answer(0, 1)];
    for command in commands {
        run(&mut ledger, command).unwrap();
    }
    assert_eq!((ledger.trust.bindings().len(), ledger.nodes[&id(1)].tier), (1, Tier::Paired));
}

#[test]
fn forgetting_an_address_demotes_a_host_and_no_controller() {
    for (kind, tier) in [(NodeKind::Host, Tier::Discovered), (NodeKind::Controller, Tier::Pinned)] {
        let mut ledger = Ledger::empty();
        [first_use(0), answer(0, 1)].into_iter().for_each(|command| _ = run(&mut ledger, command).unwrap());
        ledger.nodes.edit(&mut step(), id(1)).kind = kind;
        run(&mut ledger, TrustCommand::Forget(addr(0))).unwrap();
        assert_eq!(ledger.nodes[&id(1)].tier, tier);
    }
}

#[test]
fn a_tier_is_set_for_a_key_that_the_leader_or_the_ledger_knows() {
    let mut ledger = Ledger::empty();
    let cases = [(false, Tier::Paired, false), (true, Tier::Paired, true), (false, Tier::Pinned, true)];
    for (seen, tier, known) in cases {
        assert_eq!(run(&mut ledger, set_tier(1, tier, seen)), Ok(Reply::Known(known)));
        assert_eq!(ledger.nodes.get(&id(1)).map(|row| row.tier), known.then_some(tier));
    }
}
