//! `--wait` and `--timeout`.

use std::time::Duration;

use moorline::{Error, ErrorCode, Result};

use crate::args::Wait;
use crate::output::note;

impl Wait {
    pub fn is_asked(self) -> bool {
        self.wait || self.timeout.is_some()
    }

    /// Waits for `done`. What `progress` says is shown whenever it changes, and is the reason given
    /// if the time runs out.
    pub async fn on<T>(
        self,
        done: impl Future<Output = Result<T>>,
        progress: impl AsyncFn() -> String,
    ) -> Result<T> {
        let narrate = async {
            let mut last = String::new();
            loop {
                tokio::time::sleep(Duration::from_millis(250)).await;
                let now = progress().await;
                if now != last && !now.is_empty() {
                    note(&now);
                }
                last = now;
            }
        };
        tokio::select! {
            biased;
            result = done => result,
            () = tokio::time::sleep(self.timeout.unwrap_or(Duration::MAX)) => {
                Err(Error::new(ErrorCode::Timeout, format!("the time ran out, and nothing was cancelled. {}", progress().await)))
            }
            never = narrate => never,
        }
    }
}
