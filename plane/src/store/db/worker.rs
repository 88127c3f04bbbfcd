//! The thread that owns a database. It is started with the node, so no later shortage of threads can stop a write.

use std::sync::Arc;
use std::sync::mpsc::{self, RecvTimeoutError};
use std::time::{Duration, Instant};

use moorline_kernel::base::Error;
use tokio::sync::watch;

use super::{Db, DbError};
use crate::sys::io_error;

const TEND_EVERY: Duration = Duration::from_secs(1);

/// Work for the database's thread. `None` closes the database.
type Order = Option<Box<dyn FnOnce(&mut Db) + Send>>;

/// Does what it is given, in order. The database closes with the last clone.
#[derive(Clone)]
pub(crate) struct Worker {
    orders: mpsc::Sender<Order>,
    failure: Arc<DbError>,
    /// Closes when the thread has ended, since the thread owns the sender.
    running: watch::Receiver<()>,
}

impl Worker {
    /// `tended` is called at the start and after each round of upkeep, with how that went.
    pub fn start(
        name: &str,
        mut db: Db,
        failure: Arc<DbError>,
        mut tended: impl FnMut(Result<&Db, Error>) + Send + 'static,
    ) -> Result<Self, Error> {
        let (orders, queue) = mpsc::channel::<Order>();
        let (alive, running) = watch::channel(());
        db.file.wait_out_errors(failure.clone());
        let serve = move || {
            let mut tend_at = Instant::now();
            loop {
                if tend_at <= Instant::now() {
                    tended(db.tend().map(|()| &db));
                    tend_at = Instant::now() + TEND_EVERY;
                }
                match queue.recv_timeout(tend_at.saturating_duration_since(Instant::now())) {
                    Ok(Some(work)) => work(&mut db),
                    Ok(None) | Err(RecvTimeoutError::Disconnected) => break,
                    Err(RecvTimeoutError::Timeout) => {}
                }
            }
            drop(db);
            drop(alive);
        };
        std::thread::Builder::new()
            .name(name.into())
            .spawn(serve)
            .map_err(io_error("cannot start a thread"))?;
        Ok(Self { orders, failure, running })
    }

    /// The work is dropped if the database has been closed.
    pub fn push(&self, work: impl FnOnce(&mut Db) + Send + 'static) {
        let _ = self.orders.send(Some(Box::new(work)));
    }

    /// Closes the database after the work in hand, which gets no further try if the disk refuses it.
    pub fn close(&self) -> impl Future<Output = ()> + Send + use<> {
        self.failure.give_up();
        let _ = self.orders.send(None);
        let mut running = self.running.clone();
        async move { drop(running.changed().await) }
    }
}
