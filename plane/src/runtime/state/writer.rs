//! One run's writes, as a chain of batches. One is under way at a time, and all that gathers meanwhile goes in the next.

use futures::channel::oneshot;
use moorline_kernel::base::{Error, ErrorCode};
use moorline_kernel::model::{Bytes, Fence, Found, Full, KeyWrite, StateBatch, Wanted, Written};
use tokio::sync::mpsc;

use super::link::{Answerer, Queued, StateLink, fill_page, stale, unexpected};

/// Bounded by the callers that wait.
pub(crate) struct Writer(mpsc::UnboundedSender<Queued<KeyWrite<Bytes>, ()>>);

/// What a [`Writer`] is given waits here, until this is run.
pub(crate) struct Chain {
    queue: mpsc::UnboundedReceiver<Queued<KeyWrite<Bytes>, ()>>,
    fence: Fence,
    /// Of the replica's last batch, once that is known.
    tag: Option<u64>,
}

/// Why the run can no longer take it that the state is as it left it.
struct Broken {
    error: Error,
    /// Another run has written, and this batch has not.
    is_overtaken: bool,
}

pub(crate) fn chain(fence: Fence) -> (Writer, Chain) {
    let (sender, queue) = mpsc::unbounded_channel();
    (Writer(sender), Chain { queue, fence, tag: None })
}

impl Writer {
    /// Returns once it is durable. After `unconfirmed`, it may be. Dropping the future leaves it under way.
    pub async fn write(&self, write: KeyWrite<Bytes>) -> Result<(), Error> {
        let (sender, answer) = oneshot::channel();
        drop(self.0.send((write, sender)));
        answer.await.unwrap_or_else(|_| {
            Err(ErrorCode::Unconfirmed.with("the instance ended while it wrote its state"))
        })
    }
}

impl Chain {
    /// Whoever keeps what it reads must call this first. Any batch of an earlier run that lands later is then noticed.
    pub async fn open(&mut self, link: &StateLink) -> Result<u64, Error> {
        let Found::Tag(tag) = link.read(self.fence, Wanted::Tag).await? else { return Err(unexpected()) };
        Ok(*self.tag.insert(tag))
    }

    /// For a run that keeps what it has read. Returns once that may be out of date.
    pub async fn run_until_broken(mut self, link: &StateLink) -> Error {
        while let Some((writes, senders)) = self.next_batch().await {
            match self.commit(link, writes).await {
                Ok(result) => tell(senders, result),
                // The calls are answered as the run ends, so that those with an id try the next one.
                Err(broken) => return broken.error,
            }
        }
        std::future::pending().await
    }

    /// For a run that keeps nothing, and so can follow whatever was written last.
    pub async fn run(mut self, link: &StateLink) {
        while let Some((writes, senders)) = self.next_batch().await {
            let result = loop {
                match self.commit(link, writes.clone()).await {
                    Ok(result) => break result,
                    Err(broken) if broken.is_overtaken => {}
                    Err(broken) => break Err(broken.error),
                }
            };
            tell(senders, result);
        }
    }

    async fn next_batch(&mut self) -> Option<(Vec<KeyWrite<Bytes>>, Vec<Answerer<()>>)> {
        let first = self.queue.recv().await?;
        Some(fill_page(first, &mut self.queue, KeyWrite::weight))
    }

    /// The inner error leaves the chain whole: if that batch lands after all, the next is overtaken.
    async fn commit(
        &mut self,
        link: &StateLink,
        writes: Vec<KeyWrite<Bytes>>,
    ) -> Result<Result<Vec<(u32, Full)>, Error>, Broken> {
        let after = match self.tag {
            Some(tag) => tag,
            None => self.open(link).await.map_err(|error| Broken { error, is_overtaken: false })?,
        };
        let tag = link.new_tag();
        let (result, is_in_doubt) = link.write(StateBatch { fence: self.fence, after, tag, writes }).await;
        let doubt = |error: Error| match is_in_doubt {
            true => {
                ErrorCode::Unconfirmed.with(format!("the state may or may not have been written: {error}"))
            }
            false => error,
        };
        match result {
            Ok(Written::Applied(refused)) => {
                self.tag = Some(tag);
                Ok(Ok(refused))
            }
            Ok(Written::Stale) => Err(Broken { error: doubt(stale(self.fence)), is_overtaken: false }),
            Ok(Written::Overtaken) => {
                self.tag = None;
                let error = ErrorCode::Conflict
                    .with("the state was changed by an earlier write that came late, or by a restore");
                Err(Broken { error: doubt(error), is_overtaken: !is_in_doubt })
            }
            Err(error) => Ok(Err(doubt(error))),
        }
    }
}

fn tell(senders: Vec<Answerer<()>>, result: Result<Vec<(u32, Full)>, Error>) {
    for (position, sender) in (0..).zip(senders) {
        let own = match &result {
            Ok(refused) => {
                refused.iter().find(|(at, _)| *at == position).map_or(Ok(()), |(_, full)| Err((*full).into()))
            }
            Err(error) => Err(error.clone()),
        };
        drop(sender.send(own));
    }
}
