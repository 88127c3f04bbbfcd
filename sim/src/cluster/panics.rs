//! Notices every panic on a run's thread. tokio and the library both catch those of tasks, so only the panic hook sees them all.

use std::cell::RefCell;
use std::panic;
use std::sync::Once;

thread_local! {
    static WATCH: RefCell<Option<Watch>> = const { RefCell::new(None) };
}

struct Watch {
    is_quiet: bool,
    latest: Option<String>,
}

/// Watches this thread until it is dropped.
pub(super) struct Watching;

impl Watching {
    /// While it is quiet, panics are not printed.
    pub fn begin(is_quiet: bool) -> Self {
        static HOOK: Once = Once::new();
        HOOK.call_once(|| {
            let earlier = panic::take_hook();
            panic::set_hook(Box::new(move |info| {
                let note = |watch: &RefCell<Option<Watch>>| {
                    let mut watch = watch.borrow_mut();
                    let Some(watch) = watch.as_mut() else { return false };
                    let place = info.location().map(|place| format!(" at {place}")).unwrap_or_default();
                    watch.latest =
                        Some(format!("panicked{place}: {}", info.payload_as_str().unwrap_or("no message")));
                    watch.is_quiet
                };
                if WATCH.try_with(note) != Ok(true) {
                    earlier(info);
                }
            }));
        });
        WATCH.set(Some(Watch { is_quiet, latest: None }));
        Self
    }
}

/// The latest panic since this was last asked.
pub(super) fn take() -> Option<String> {
    WATCH.with_borrow_mut(|watch| watch.as_mut()?.latest.take())
}

impl Drop for Watching {
    fn drop(&mut self) {
        WATCH.set(None);
    }
}
