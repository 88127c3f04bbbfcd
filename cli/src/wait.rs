//! `--wait` and `--timeout`.

use std::time::Duration;

use moorline::{Error, ErrorCode, Plane, Result, WorkloadInfo, WorkloadState, parse_duration};

use crate::output::note;

#[derive(Clone, Copy, Debug, clap::Args)]
pub struct Wait {
    /// Wait until it has taken effect, and show progress
    #[arg(long)]
    pub wait: bool,
    /// Wait for at most this long. Running out cancels nothing
    #[arg(long, value_name = "TIME", value_parser = parse_duration)]
    pub timeout: Option<Duration>,
}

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

/// Waits until these workloads are ready, if that was asked for.
pub async fn settle(plane: &Plane, names: &[&str], wait: Wait) -> Result<()> {
    if !wait.is_asked() {
        return Ok(());
    }
    let done = async {
        for name in names {
            if plane.ready(name).await?.state == WorkloadState::Held {
                note(format_args!(
                    "{name}: its canaries are ready; go on with `moorline promote {name}`, or `moorline rollback {name}`"
                ));
            }
        }
        Ok(())
    };
    let progress = async || {
        let behind = |w: &WorkloadInfo| names.contains(&w.name.as_str()) && w.state != WorkloadState::Ready;
        let line = |w: WorkloadInfo| {
            let reasons: String = w.reasons.iter().map(|reason| format!("; {reason}")).collect();
            format!("{}: {} of {} ready{reasons}", w.name, w.ready, w.replicas)
        };
        plane
            .workloads()
            .await
            .unwrap_or_default()
            .into_iter()
            .filter(behind)
            .take(10)
            .map(line)
            .collect::<Vec<_>>()
            .join("\n")
    };
    wait.on(done, progress).await
}
