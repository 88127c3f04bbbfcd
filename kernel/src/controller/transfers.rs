//! Fetching the ledger from another controller, when the log cannot bring this one up to date.
//!
//! The fetcher asks for one page at a time. So neither side encodes or decodes more than a page in one
//! step, and no heartbeat waits behind more than a page on the connection.

use std::collections::BTreeMap;
use std::time::Duration;

use crate::base::{ErrorCode, Instant, NodeId};
use crate::cluster::{PING, PeerControllers};
use crate::io::Io;
use crate::ledger::{Ledger, Snapshot};
use crate::model::Membership;
use crate::port::{Changes, Effect};
use crate::wire::{Page, ToPeerController};

/// How long a controller may take to ask for the next page, or to store the last.
const CATCH_UP: Duration = Duration::from_secs(20);

/// How long a page is waited for before it is asked for again.
const PATIENCE: Duration = Duration::from_millis(900);

/// Times that one page is asked for before the fetch begins again, from whoever is best by then.
const TRIES: u32 = 4;

pub(crate) struct Transfers {
    page_bytes: usize,
    /// When to ask again, if the ledger is needed.
    ask_at: Option<Instant>,
    fetch: Option<Box<Fetch>>,
    loans: BTreeMap<NodeId, Loan>,
}

struct Fetch {
    source: NodeId,
    snapshot: u64,
    next: u64,
    tries: u32,
    ledger: Ledger,
    /// The same rows, for the store.
    rows: Changes,
}

struct Loan {
    snapshot: Snapshot,
    /// Kept in case it was lost.
    sent: Page,
    until: Instant,
}

/// Another controller's ledger, which is newer than this one's, and the same rows for the store.
pub(crate) struct Fetched {
    pub ledger: Ledger,
    pub rows: Changes,
}

impl Transfers {
    pub fn new(page_bytes: usize) -> Self {
        Self { page_bytes, ask_at: None, fetch: None, loans: BTreeMap::new() }
    }

    pub fn want(&mut self, now: Instant) {
        self.ask_at.get_or_insert(now);
    }

    pub fn stop_fetching(&mut self) {
        self.ask_at = None;
        self.fetch = None;
    }

    /// While it is, the log must not be compacted, or under steady writes it would always have moved on
    /// by when the copy was stored.
    pub fn is_lending(&self) -> bool {
        !self.loans.is_empty()
    }

    pub fn len(&self) -> usize {
        self.loans.len() + usize::from(self.fetch.is_some())
    }

    pub fn lend(&mut self, io: &mut Io, ledger: &mut Ledger, peers: &mut PeerControllers, to: NodeId) {
        if let Some(loan) = self.loans.remove(&to) {
            ledger.close_snapshot(loan.snapshot);
        }
        let snapshot = ledger.open_snapshot(io.entropy.u64());
        self.send_page(io, ledger, peers, to, snapshot, 0);
    }

    pub fn on_next_page(
        &mut self,
        io: &mut Io,
        ledger: &mut Ledger,
        peers: &mut PeerControllers,
        from: NodeId,
        snapshot: u64,
        number: u64,
    ) {
        let Some(Loan { sent, .. }) = self.loans.get(&from) else { return };
        if (snapshot, number) == (sent.snapshot, sent.number) {
            peers.tell(io, ledger.cluster_view(), from, ToPeerController::Page(sent.clone()));
        } else if (snapshot, number) == (sent.snapshot, sent.number + 1) {
            let loan = self.loans.remove(&from).expect("it was just read");
            self.send_page(io, ledger, peers, from, loan.snapshot, number);
        }
    }

    fn send_page(
        &mut self,
        io: &mut Io,
        ledger: &mut Ledger,
        peers: &mut PeerControllers,
        to: NodeId,
        mut snapshot: Snapshot,
        number: u64,
    ) {
        let page = ledger.read_snapshot(&mut snapshot, self.page_bytes);
        let sent = Page { snapshot: snapshot.id, number, rows: page.rows, last: page.last };
        peers.tell(io, ledger.cluster_view(), to, ToPeerController::Page(sent.clone()));
        self.loans.insert(to, Loan { snapshot, sent, until: io.now + CATCH_UP });
    }

    /// Only for a controller that follows.
    pub fn on_page(
        &mut self,
        io: &mut Io,
        ledger: &Ledger,
        peers: &mut PeerControllers,
        source: NodeId,
        page: Page,
    ) -> Option<Fetched> {
        let snapshot = page.snapshot;
        let superseded = |fetch: &Fetch| fetch.source == source && fetch.snapshot != snapshot;
        if page.number == 0 && self.ask_at.is_some() && self.fetch.as_deref().is_none_or(superseded) {
            self.fetch = Some(Box::new(Fetch {
                source,
                snapshot,
                next: 0,
                tries: 0,
                ledger: Ledger::empty(),
                rows: Changes::new(),
            }));
        }
        let awaited = (source, snapshot, page.number);
        let mut fetch = self.fetch.take_if(|fetch| (fetch.source, fetch.snapshot, fetch.next) == awaited)?;
        for row in page.rows {
            if let Err(error) = fetch.ledger.load_row(&row.key, &row.value) {
                let message = format!("another controller's ledger cannot be read: {error}");
                io.push(Effect::Halt(Err(ErrorCode::Incompatible.with(message))));
                return None;
            }
            fetch.rows.insert(row.key, Some(row.value));
        }
        // One from before this node was a member would not show that the node is still only joining.
        let since = |membership: &Membership| membership.members.get(&io.me).map(|member| member.since);
        if since(&fetch.ledger.controllers.membership) != since(ledger.cluster_view().newest_membership(io)) {
            return None;
        }
        if fetch.ledger.cluster.version <= ledger.cluster.version {
            self.stop_fetching();
        } else if page.last {
            tracing::info!(
                entry = fetch.ledger.cluster.version.index,
                pages = fetch.next + 1,
                "fetched the ledger"
            );
            return Some(Fetched { ledger: fetch.ledger.finish_loading(), rows: fetch.rows });
        } else {
            fetch.next += 1;
            fetch.tries = 0;
            self.ask_for_page(io, ledger, peers, fetch);
        }
        None
    }

    fn ask_for_page(
        &mut self,
        io: &mut Io,
        ledger: &Ledger,
        peers: &mut PeerControllers,
        mut fetch: Box<Fetch>,
    ) {
        fetch.tries += 1;
        peers.tell(
            io,
            ledger.cluster_view(),
            fetch.source,
            ToPeerController::NextPage { snapshot: fetch.snapshot, number: fetch.next },
        );
        self.ask_at = Some(io.now + PATIENCE);
        self.fetch = Some(fetch);
    }

    pub fn flush(
        &mut self,
        io: &mut Io,
        ledger: &mut Ledger,
        peers: &mut PeerControllers,
        leader: Option<NodeId>,
    ) {
        let now = io.now;
        let over = |to: &NodeId, loan: &mut Loan| loan.until <= now && !peers.is_busy_with(*to);
        for (_, loan) in self.loans.extract_if(.., over) {
            ledger.close_snapshot(loan.snapshot);
        }
        // The leader is best, since it keeps its log for whoever it lends to. But the log may need this copy
        // before anyone can lead.
        let connected = peers.heard().iter().filter(|(id, _)| io.links.is_connected(**id));
        let leads = |id: &NodeId| leader == Some(*id);
        let best = connected
            .max_by_key(|(id, (at, ping))| (now < *at + PING * 4, leads(id), ping.applied))
            .map(|f| *f.0);
        if let Some(source) = self.fetch.as_ref().map(|fetch| fetch.source).or(best)
            && self.ask_at.is_some_and(|at| at <= now)
            && !peers.is_busy_with(source)
        {
            match self.fetch.take() {
                Some(fetch) if fetch.tries < TRIES => self.ask_for_page(io, ledger, peers, fetch),
                Some(_) => {}
                None => {
                    self.ask_at = Some(now + PATIENCE * 2);
                    peers.tell(io, ledger.cluster_view(), source, ToPeerController::Fetch);
                }
            }
        }
    }
}
