//! Keeps reading the cluster, so that no browser waits for a controller, and each is told how old its reading is.

use std::convert::Infallible;
use std::sync::Arc;
use std::time::{Duration, Instant};

use moorline::{ControllerInfo, Error, ErrorCode, Plane, Result};
use tokio::sync::watch;
use tokio::time::{sleep, timeout};

use super::reading::Reading;
use super::usage::Usage;

/// For a small question, and for a whole reading.
pub const PATIENCE: Duration = Duration::from_secs(2);
const READING_PATIENCE: Duration = Duration::from_secs(20);
/// The rest after a reading is four times its length, within these, so that a large cluster is read less often.
const SHORTEST_REST: Duration = Duration::from_secs(1);
const LONGEST_REST: Duration = Duration::from_secs(2);

#[derive(Clone, Default)]
pub struct Known {
    /// The last one that a quorum confirmed, if there has been any.
    pub reading: Option<Arc<Reading>>,
    /// These are known without a quorum too, and so may be newer than the reading.
    pub controllers: Vec<ControllerInfo>,
    pub usage: Arc<Usage>,
    /// Why the last try gave no confirmed reading.
    pub failure: Option<Error>,
}

pub async fn within<T>(patience: Duration, question: impl IntoFuture<Output = Result<T>>) -> Result<T> {
    let late =
        |_| Err(Error::new(ErrorCode::Timeout, format!("no leader has answered in {}s", patience.as_secs())));
    timeout(patience, question).await.unwrap_or_else(late)
}

pub async fn keep_reading(plane: Plane, known: watch::Sender<Known>) -> Infallible {
    loop {
        let began = Instant::now();
        let earlier = known.borrow().reading.clone();
        let read = async {
            let controllers = within(PATIENCE, plane.controllers()).await?;
            Ok::<_, Error>((
                controllers,
                within(READING_PATIENCE, Reading::take(&plane, true, earlier.as_deref())).await?,
            ))
        };
        match read.await {
            Ok((controllers, reading)) => known.send_modify(|known| {
                Usage::record(&mut known.usage, &reading);
                known.controllers = controllers;
                known.reading = Some(Arc::new(reading));
                known.failure = None;
            }),
            Err(failure) => {
                known.send_modify(|known| known.failure = Some(failure));
                let _ = read_without_a_quorum(&plane, &known).await;
            }
        }
        let is_live = known.borrow().failure.is_none();
        sleep(if is_live { (began.elapsed() * 4).clamp(SHORTEST_REST, LONGEST_REST) } else { SHORTEST_REST })
            .await;
    }
}

/// An old reading that was confirmed says more than a new one that is not, so it stays.
async fn read_without_a_quorum(plane: &Plane, known: &watch::Sender<Known>) -> Result<()> {
    let controllers = within(PATIENCE, plane.stale().controllers()).await;
    known.send_modify(|known| known.controllers = controllers.clone().unwrap_or_default());
    controllers?;
    let earlier = known.borrow().reading.clone();
    if earlier.as_ref().is_none_or(|earlier| !earlier.is_confirmed) {
        let reading = within(READING_PATIENCE, Reading::take(plane, false, earlier.as_deref())).await?;
        known.send_modify(|known| known.reading = Some(Arc::new(reading)));
    }
    Ok(())
}
