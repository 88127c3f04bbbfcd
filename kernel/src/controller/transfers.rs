//! Fetching the ledger from another controller, when the log cannot bring this one up to date.
//!
//! The fetcher asks for one page at a time. So neither side encodes or decodes more than a page in one
//! step, and no heartbeat waits behind more than a page on the connection.

use std::collections::BTreeMap;
use std::time::Duration;

use super::fellows::PING;
use super::{Controller, Role};
use crate::base::{ErrorCode, Instant, NodeId};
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

#[derive(Default)]
pub(super) struct Transfers {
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

impl Transfers {
    pub fn want(&mut self, now: Instant) {
        self.ask_at.get_or_insert(now);
    }

    pub fn stop_fetching(&mut self) {
        (self.ask_at, self.fetch) = (None, None);
    }

    /// While it is, the log must not be compacted, or under steady writes it would always have moved on
    /// by when the copy was stored.
    pub fn is_lending(&self) -> bool {
        !self.loans.is_empty()
    }

    pub fn len(&self) -> usize {
        self.loans.len() + usize::from(self.fetch.is_some())
    }
}

impl Controller {
    pub(super) fn lend(&mut self, io: &mut Io, to: NodeId) {
        if let Some(loan) = self.transfers.loans.remove(&to) {
            self.ledger.close_snapshot(loan.snapshot);
        }
        let snapshot = self.ledger.open_snapshot(io.entropy.u64());
        self.send_page(io, to, snapshot, 0);
    }

    pub(super) fn on_next_page(&mut self, io: &mut Io, from: NodeId, snapshot: u64, number: u64) {
        let Some(Loan { sent, .. }) = self.transfers.loans.get(&from) else { return };
        if (snapshot, number) == (sent.snapshot, sent.number) {
            self.tell(io, from, ToPeerController::Page(sent.clone()));
        } else if (snapshot, number) == (sent.snapshot, sent.number + 1) {
            let loan = self.transfers.loans.remove(&from).expect("it was just read");
            self.send_page(io, from, loan.snapshot, number);
        }
    }

    fn send_page(&mut self, io: &mut Io, to: NodeId, mut snapshot: Snapshot, number: u64) {
        let page = self.ledger.read_snapshot(&mut snapshot, self.config.page_bytes);
        let sent = Page { snapshot: snapshot.id, number, rows: page.rows, last: page.last };
        self.tell(io, to, ToPeerController::Page(sent.clone()));
        self.transfers.loans.insert(to, Loan { snapshot, sent, until: io.now + CATCH_UP });
    }

    pub(super) fn on_page(&mut self, io: &mut Io, source: NodeId, page: Page) {
        let (transfers, snapshot) = (&mut self.transfers, page.snapshot);
        let superseded = |fetch: &Fetch| fetch.source == source && fetch.snapshot != snapshot;
        if page.number == 0 && transfers.ask_at.is_some() && transfers.fetch.as_deref().is_none_or(superseded)
        {
            let (ledger, rows) = (Ledger::empty(), Changes::new());
            transfers.fetch = Some(Box::new(Fetch { source, snapshot, next: 0, tries: 0, ledger, rows }));
        }
        let awaited = (source, snapshot, page.number);
        let Some(mut fetch) = transfers.fetch.take_if(|f| (f.source, f.snapshot, f.next) == awaited) else {
            return;
        };
        for row in page.rows {
            if let Err(error) = fetch.ledger.load_row(&row.key, &row.value) {
                let message = format!("another controller's ledger cannot be read: {error}");
                return io.effects.push_back(Effect::Halt(Err(ErrorCode::Incompatible.with(message))));
            }
            fetch.rows.insert(row.key, Some(row.value));
        }
        // One from before this node had its seat would not show that the node is still only joining.
        let since = |membership: &Membership| membership.seats.get(&io.me).map(|seat| seat.since);
        if since(&fetch.ledger.cluster.membership) != since(self.membership(io))
            || !matches!(self.role, Role::Following { .. })
        {
            return;
        }
        if fetch.ledger.cluster.version <= self.ledger.cluster.version {
            self.transfers.stop_fetching();
        } else if page.last {
            self.install(io, *fetch);
        } else {
            (fetch.next, fetch.tries) = (fetch.next + 1, 0);
            self.ask_for_page(io, fetch);
        }
    }

    fn ask_for_page(&mut self, io: &mut Io, mut fetch: Box<Fetch>) {
        fetch.tries += 1;
        self.tell(
            io,
            fetch.source,
            ToPeerController::NextPage { snapshot: fetch.snapshot, number: fetch.next },
        );
        (self.transfers.ask_at, self.transfers.fetch) = (Some(io.now + PATIENCE), Some(fetch));
    }

    /// Any controller's ledger holds only committed entries, so a newer one can simply replace this one.
    /// The log then skips what it already includes.
    fn install(&mut self, io: &mut Io, fetch: Fetch) {
        tracing::info!(
            entry = fetch.ledger.cluster.version.index,
            pages = fetch.next + 1,
            "fetched the ledger"
        );
        // Their snapshots go with the old ledger.
        (self.transfers, self.backups) = Default::default();
        self.ledger = fetch.ledger.finish_loading();
        self.stock.review_all(io, &self.ledger);
        io.journal.replace_ledger(fetch.rows);
        self.on_ledger_changed(io);
        self.store_ledger(io);
    }

    pub(super) fn flush_transfers(&mut self, io: &mut Io) {
        let (fellows, now) = (&self.fellows, io.now);
        let over = |to: &NodeId, loan: &mut Loan| loan.until <= now && !fellows.parcels.is_busy_with(*to);
        for (_, loan) in self.transfers.loans.extract_if(.., over) {
            self.ledger.close_snapshot(loan.snapshot);
        }
        // The leader is best, since it keeps its log for whoever it lends to. But the log may need this copy
        // before anyone can lead.
        let connected = fellows.heard.iter().filter(|(id, _)| io.links.is_connected(**id));
        let leads = |id: &NodeId| matches!(self.role, Role::Following { leader } if leader == Some(*id));
        let best = connected
            .max_by_key(|(id, (at, ping))| (now < *at + PING * 4, leads(id), ping.applied))
            .map(|f| *f.0);
        if let Some(source) = self.transfers.fetch.as_ref().map(|fetch| fetch.source).or(best)
            && self.transfers.ask_at.is_some_and(|at| at <= now)
            && !fellows.parcels.is_busy_with(source)
        {
            match self.transfers.fetch.take() {
                Some(fetch) if fetch.tries < TRIES => self.ask_for_page(io, fetch),
                Some(_) => {}
                None => {
                    self.transfers.ask_at = Some(now + PATIENCE * 2);
                    self.tell(io, source, ToPeerController::Fetch);
                }
            }
        }
    }
}
