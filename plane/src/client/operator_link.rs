//! A remote operator's way to the controllers: a libp2p endpoint that only dials, with no node behind it.

use std::path::PathBuf;
use std::sync::Arc;
use std::time::Duration;

use futures::StreamExt;
use futures::stream::FuturesUnordered;
use moorline_kernel::access::StreamRequest;
use moorline_kernel::base::{Addr, Error, ErrorCode, NodeId, Site};
use moorline_kernel::model::{Contacts, OperatorToken};
use parking_lot::Mutex;
use tokio::time::{sleep, timeout};

use super::login_file;
use crate::kernel_io;
use crate::mesh::{self, Carrier, Pipe};
use crate::network::{Discovery, Network};
use crate::sys::{Task, blocking};

/// The head start that one controller has over the next, and how long each has to answer.
const STAGGER: Duration = Duration::from_millis(200);
const GREETING: Duration = Duration::from_secs(5);

pub(crate) struct OperatorLink {
    /// The controller that last answered comes first.
    token: Mutex<OperatorToken>,
    /// Where the token is kept, if it is a login's.
    file: Option<PathBuf>,
    /// No controller took the last stream.
    is_cut_off: Mutex<bool>,
    carrier: Arc<dyn Carrier>,
    _network: Network,
    _news: Task,
}

impl OperatorLink {
    pub async fn start(token: OperatorToken, file: Option<PathBuf>) -> Result<Self, Error> {
        let (inbox, mut inputs) = kernel_io::inbox();
        let network = Network::start(&token.key(), Site(0), &[], &Discovery::default(), &inbox).await?;
        Ok(Self {
            token: Mutex::new(token),
            file,
            is_cut_off: Mutex::new(false),
            carrier: network.carrier(),
            _network: network,
            _news: Task::spawn(async move { while inputs.next().await.is_some() {} }),
        })
    }

    pub fn controllers(&self) -> Contacts {
        self.token.lock().controllers.clone()
    }

    /// Tries another controller first from now on. Says whether that could help.
    pub fn pass_over(&self) -> bool {
        let controllers = &mut self.token.lock().controllers;
        let first = controllers.len().min(1);
        controllers.rotate_left(first);
        !*self.is_cut_off.lock()
    }

    /// Follows a change of the controllers. One that has no address now keeps those that it had.
    pub async fn learn(&self, mut present: Contacts) {
        let changed = {
            let mut token = self.token.lock();
            let position = |id: &NodeId| token.controllers.iter().position(|(known, _)| known == id);
            for (id, addrs) in present.iter_mut().filter(|(_, addrs)| addrs.is_empty()) {
                addrs.extend(position(id).into_iter().flat_map(|at| token.controllers[at].1.clone()));
            }
            present.sort_by_key(|(id, _)| position(id).unwrap_or(usize::MAX));
            token.controllers = present;
            token.clone()
        };
        if let Some(file) = self.file.clone()
            && let Err(error) = blocking(move || login_file::refresh(&file, &changed)).await
        {
            tracing::warn!(%error, "cannot note where the controllers are now");
        }
    }

    /// A stream to the first controller that takes one.
    pub async fn open(&self) -> Result<Pipe, Error> {
        let mut opened = self.race().await;
        if opened.as_ref().is_err_and(|error| error.code() == ErrorCode::Forbidden) {
            // A controller that follows learns of a new key a moment after the leader.
            sleep(STAGGER * 2).await;
            opened = self.race().await;
        }
        *self.is_cut_off.lock() = opened.is_err();
        opened
    }

    async fn race(&self) -> Result<Pipe, Error> {
        let mut waiting = self.controllers().into_iter().peekable();
        let mut attempts = FuturesUnordered::new();
        let mut failures = Vec::new();
        loop {
            attempts.extend(waiting.next().map(async |(id, addrs)| (id, self.greet(id, addrs).await)));
            tokio::select! {
                attempt = attempts.next() => match attempt {
                    Some((id, Ok(pipe))) => {
                        self.token.lock().controllers.sort_by_key(|(other, _)| *other != id);
                        return Ok(pipe);
                    }
                    Some((_, Err(error))) => failures.push(error),
                    None => break,
                },
                () = sleep(STAGGER), if waiting.peek().is_some() => {}
            }
        }
        // One that does not know the key may only be behind the others.
        let is_unknown = failures.iter().all(|error| error.code() == ErrorCode::Forbidden);
        let whys = Vec::from_iter(failures.iter().map(Error::message)).join("; ");
        let code = if is_unknown { ErrorCode::Forbidden } else { ErrorCode::NoQuorum };
        Err(code.with(format!("no controller can be used: {whys}")))
    }

    async fn greet(&self, controller: NodeId, addrs: Vec<Addr>) -> Result<Pipe, Error> {
        let at = addrs.first().map_or_else(|| controller.to_string(), Addr::to_string);
        let greeting = async {
            let opened = self.carrier.open(controller, addrs).await;
            let mut pipe =
                opened.map_err(|why| ErrorCode::Unreachable.with(format!("{at} is out of reach: {why}")))?;
            let verdict = async {
                mesh::send(&mut pipe, &StreamRequest::Operate).await?;
                mesh::receive::<Result<(), Error>>(&mut pipe).await
            };
            let unknown = |_| ErrorCode::Forbidden.with(format!("{at} does not know this operator's key"));
            verdict.await.map_err(unknown)?.map(|()| pipe)
        };
        let late = |_| Err(ErrorCode::Timeout.with(format!("{at} does not answer")));
        timeout(GREETING, greeting).await.unwrap_or_else(late)
    }
}

impl std::fmt::Debug for OperatorLink {
    fn fmt(&self, f: &mut std::fmt::Formatter<'_>) -> std::fmt::Result {
        self.token.lock().fmt(f)
    }
}
