//! One call, from its first try to its answer.
//!
//! A call is sent again whenever it is certain not to have run, as while its shard moves. One that may have run is sent
//! again only if it has an id.

use std::sync::Arc;
use std::time::Duration;

use futures::channel::oneshot;
use moorline_kernel::base::{Error, ErrorCode, Name, NodeId, units};
use moorline_kernel::model::{Bytes, Fence};
use serde::{Deserialize, Serialize};
use tokio::time::{Instant, sleep, timeout_at};

use super::error::CallError;
use super::frames::{Answer, Call};
use super::links::Links;
use super::routes::{Origin, Routes, is_final};
use super::shards::Shards;
use crate::kernel_io::Clock;
use crate::mesh::{Mesh, StreamKind};

/// How often a call that waits looks whether its shard has a new owner.
const LOOK_EVERY: Duration = Duration::from_millis(100);
/// How long the old owner's answer may then still be on its way.
const STRAGGLER: Duration = Duration::from_secs(1);
/// News of a new caller may reach the shard's host a moment after its own.
const NEWS: Duration = Duration::from_secs(3);
const LONGEST_PAUSE: Duration = Duration::from_millis(50);

#[derive(Clone, Debug, Serialize, Deserialize)]
pub(crate) struct Message {
    pub workload: Name,
    pub key: Bytes,
    pub request: Bytes,
    pub id: Option<[u8; 16]>,
    pub timeout: Duration,
}

pub(crate) struct Router {
    me: NodeId,
    routes: Routes,
    links: Links,
    shards: Arc<Shards>,
}

/// What has become of a call so far.
struct Course<'a> {
    origin: Origin<'a>,
    message: &'a Message,
    deadline: Instant,
    /// When it was sent, the first time that it may have run.
    doubted_since: Option<Instant>,
    failure: Option<Error>,
}

impl Router {
    pub fn new(me: NodeId, mesh: &Mesh, clock: Clock) -> Self {
        let shards = Arc::new(Shards::new(mesh.accesses()));
        mesh.accept(StreamKind::Actors, shards.clone());
        Self { me, routes: Routes::new(me, mesh.accesses(), clock), links: Links::new(mesh.clone()), shards }
    }

    pub fn shards(&self) -> &Arc<Shards> {
        &self.shards
    }

    pub async fn call(&self, origin: Origin<'_>, message: &Message) -> Result<Bytes, CallError> {
        let began = Instant::now();
        let deadline = began + message.timeout.min(moorline_kernel::limits::DURATION);
        let mut course = Course { origin, message, deadline, doubted_since: None, failure: None };
        let mut pause = Duration::from_millis(1);
        let mut forbidden_since = None;
        loop {
            let failure = match self.attempt(&mut course).await {
                Ok(Answer::Done(reply)) => return Ok(reply),
                Ok(Answer::Failed(error))
                    if error.code() == ErrorCode::Forbidden
                        && forbidden_since.get_or_insert_with(Instant::now).elapsed() < NEWS =>
                {
                    error.into_inner()
                }
                Ok(Answer::Failed(error)) if error.may_have_run() => return Err(error),
                Ok(Answer::Failed(error)) => return Err(course.error(error.into_inner())),
                Ok(Answer::Moved) => ErrorCode::Unreachable.with(format!(
                    "its shard is not ready on any host; `moorline workloads` and `moorline ps {}` say why",
                    message.workload
                )),
                Ok(Answer::Lost) => {
                    ErrorCode::Unconfirmed.with("its shard was lost, or its node went out of reach")
                }
                Err(error) if is_final(&error) => return Err(course.error(error)),
                Err(error) => error,
            };
            if course.deadline <= Instant::now() + pause {
                let why = course
                    .failure
                    .as_ref()
                    .filter(|_| failure.code() == ErrorCode::Timeout)
                    .unwrap_or(&failure);
                let message = format!(
                    "`{}` did not answer within {}: {why}",
                    message.workload,
                    units::duration(message.timeout)
                );
                return Err(course.error(ErrorCode::Timeout.with(message)));
            } else if course.doubted_since.is_some() && message.id.is_none() {
                return Err(course.error(failure));
            }
            course.failure = Some(failure);
            sleep(pause).await;
            pause = LONGEST_PAUSE.min(pause * 3 / 2);
        }
    }

    async fn attempt(&self, course: &mut Course<'_>) -> Result<Answer, Error> {
        let Message { workload, key, request, id, .. } = course.message;
        let found = self.routes.find(&course.origin, workload, key, course.failure.as_ref().map(Error::code));
        let found = timeout_at(course.deadline, found)
            .await
            .map_err(|_| ErrorCode::Timeout.with("no leader has said where it is"))?;
        let (Some(shard), caller) = found? else { return Ok(Answer::Moved) };
        let doubted_for = course.doubted_since.map(|since| since.elapsed());
        let call = Call {
            shard: shard.fence,
            caller,
            key: key.clone(),
            request: request.clone(),
            id: *id,
            doubted_for,
        };
        let (_sent, answer) = match shard.via == self.me {
            true => (None, self.shards.call(self.me, call)),
            false => {
                let link = self.links.to(shard.via, &shard.addrs);
                link.settled(LOOK_EVERY).await;
                link.send(&call).map(|(sent, answer)| (Some(sent), answer))?
            }
        };
        let sent_at = Instant::now();
        let answer = self.await_answer(course, shard.fence, answer, sent_at).await;
        if matches!(answer, Ok(Answer::Lost) | Err(_)) {
            course.doubted_since.get_or_insert(sent_at);
        }
        answer
    }

    /// A node that is frozen or cut off says nothing. That its shard has another owner is what ends the wait.
    async fn await_answer(
        &self,
        course: &Course<'_>,
        shard: Fence,
        mut answer: oneshot::Receiver<Answer>,
        sent_at: Instant,
    ) -> Result<Answer, Error> {
        let Message { workload, key, id, .. } = course.message;
        let mut look_at = sent_at + LOOK_EVERY;
        let mut is_replaced = false;
        loop {
            if let Ok(answer) = timeout_at(look_at.min(course.deadline), &mut answer).await {
                return Ok(answer.unwrap_or(Answer::Lost));
            } else if is_replaced {
                return Ok(Answer::Lost);
            } else if course.deadline <= look_at {
                return Err(ErrorCode::Timeout.with("its node has had the call"));
            }
            let found =
                timeout_at(course.deadline, self.routes.find(&course.origin, workload, key, None)).await;
            is_replaced = matches!(found, Ok(Ok((Some(now), _))) if now.fence > shard);
            look_at = Instant::now()
                + match (is_replaced, id) {
                    (false, _) => LOOK_EVERY,
                    (true, None) => STRAGGLER,
                    (true, Some(_)) => Duration::ZERO,
                };
        }
    }
}

impl Course<'_> {
    fn error(&self, error: Error) -> CallError {
        CallError::new(error, self.doubted_since.is_some())
    }
}
