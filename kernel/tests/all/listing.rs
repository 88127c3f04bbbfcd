//! What each change to the peer list does to the ledger, with no host about.

use moorline_kernel::api::{Reply, Request};
use moorline_kernel::base::{Addr, ErrorCode, NodeId};
use moorline_kernel::limits;
use moorline_kernel::model::{PeerEntry, Selector, Tier};

use crate::bench::*;
use crate::key;

fn addr(number: usize) -> Addr {
    format!("h{number}:1").parse().unwrap()
}

fn id(number: u8) -> NodeId {
    key(100 + number).id()
}

fn by_key(number: u8, tier: Tier) -> PeerEntry {
    PeerEntry::Keyed { addr: None, key: id(number), tier }
}

fn pin(number: u8) -> PeerEntry {
    PeerEntry::Keyed { addr: Some(addr(number.into())), key: id(number), tier: Tier::Paired }
}

fn sync(entries: Vec<PeerEntry>, keep: Vec<Addr>) -> Request {
    Request::ApplyPeers { entries, keep, prune_invited: false, dry_run: false }
}

impl Bench {
    /// Outwaits the dials.
    fn finish(&mut self, request: Request) -> Result<Reply, ErrorCode> {
        let reply = self.call(request).or_else(|| {
            (0..30).for_each(|_| self.wait(500));
            self.replies.pop()
        });
        reply.unwrap().map_err(|error| error.code())
    }

    fn tiers<const N: usize>(&self, numbers: [u8; N]) -> [Option<Tier>; N] {
        numbers.map(|number| self.kernel.ledger().unwrap().nodes.get(&id(number)).map(|row| row.tier))
    }
}

#[test]
fn adding_or_removing_an_entry_leaves_the_others_and_a_key_that_was_only_listed_is_forgotten() {
    let mut leader = Bench::new(CONTROLLER);
    for (number, tier) in [(1, Tier::Paired), (2, Tier::Paired), (1, Tier::Pinned)] {
        leader.finish(Request::AddPeer(by_key(number, tier))).unwrap();
    }
    assert_eq!(leader.tiers([1, 2]), [Some(Tier::Pinned), Some(Tier::Paired)]);
    leader.finish(Request::RemovePeer(Selector::Key(id(1)))).unwrap();
    assert_eq!(leader.tiers([1, 2]), [None, Some(Tier::Paired)]);
    assert_eq!(leader.finish(Request::RemovePeer(Selector::Key(id(1)))), Err(ErrorCode::NotFound));
}

#[test]
fn removing_an_entry_ends_the_keeping_of_its_address_and_of_no_other() {
    let mut leader = Bench::new(CONTROLLER);
    leader.finish(sync(vec![pin(1), pin(2)], vec![])).unwrap();
    let listed = PeerEntry::FirstUse { addr: addr(1), tier: Tier::Paired };
    leader.finish(sync(vec![listed], vec![addr(1), addr(2)])).unwrap();
    assert_eq!(leader.tiers([1, 2]), [Some(Tier::Paired); 2]);
    leader.finish(Request::RemovePeer(Selector::Addr(addr(1)))).unwrap();
    assert_eq!(leader.tiers([1, 2]), [None, Some(Tier::Paired)]);
}

#[test]
fn a_watched_file_is_applied_once_for_each_list_that_it_holds() {
    let mut leader = Bench::new(CONTROLLER);
    let file = |number| Request::ApplyPeerFile { entries: vec![by_key(number, Tier::Paired)], edited: false };
    leader.finish(file(1)).unwrap();
    leader.finish(Request::AddPeer(by_key(2, Tier::Paired))).unwrap();
    assert_eq!(leader.finish(file(1)), Ok(Reply::Done));
    assert_eq!(leader.tiers([1, 2, 3]), [Some(Tier::Paired), Some(Tier::Paired), None]);
    let entries = [2, 3].map(|number| by_key(number, Tier::Paired)).into();
    leader.finish(Request::ApplyPeerFile { entries, edited: false }).unwrap();
    assert_eq!(leader.tiers([1, 2, 3]), [None, Some(Tier::Paired), Some(Tier::Paired)]);
}

#[test]
fn a_dry_run_reports_the_changes_that_the_sync_then_makes() {
    let mut leader = Bench::new(CONTROLLER);
    leader.finish(sync(vec![by_key(1, Tier::Paired), by_key(2, Tier::Paired)], vec![])).unwrap();
    let [foretold, made] = [true, false].map(|dry_run| {
        let entries = vec![by_key(2, Tier::Paired), by_key(3, Tier::Pinned)];
        let request = Request::ApplyPeers { entries, keep: vec![], prune_invited: false, dry_run };
        let Ok(Reply::Synced(report)) = leader.finish(request) else { panic!() };
        Vec::from_iter(report.changes.iter().map(|change| (change.node, change.from, change.to)))
    });
    assert_eq!((foretold.len(), foretold), (2, made));
}

#[test]
fn a_sync_keeps_no_more_addresses_than_a_list_may_hold() {
    let mut leader = Bench::new(CONTROLLER);
    for (count, error) in [(limits::PEERS + 1, Some(ErrorCode::Limit)), (limits::PEERS, None)] {
        assert_eq!(leader.finish(sync(vec![], (0..count).map(addr).collect())).err(), error);
    }
}
