//! Passes a job's progress on to the kernel, at a bounded rate.

use std::sync::Arc;
use std::time::Duration;

use moorline_kernel::port::{RunId, RuntimeEvent};
use parking_lot::Mutex;

use crate::runtime::Reporter;

const PAUSE: Duration = Duration::from_millis(100);

#[derive(Default)]
pub(super) struct Throttle(Mutex<State>);

#[derive(Default)]
struct State {
    is_pausing: bool,
    /// The latest that came during the pause.
    held: Option<String>,
}

impl Throttle {
    pub fn report(
        self: &Arc<Self>,
        runtime: &tokio::runtime::Handle,
        reporter: Reporter,
        run: RunId,
        progress: String,
    ) {
        let mut state = self.0.lock();
        state.held = Some(progress);
        if std::mem::replace(&mut state.is_pausing, true) {
            return;
        }
        let throttle = self.clone();
        runtime.spawn(async move {
            while let Some(progress) = throttle.take() {
                reporter.send(RuntimeEvent::Progress { run, progress });
                tokio::time::sleep(PAUSE).await;
            }
        });
    }

    fn take(&self) -> Option<String> {
        let mut state = self.0.lock();
        state.is_pausing = state.held.is_some();
        state.held.take()
    }
}
