//! The last line of a terminal, which is redrawn in place to show progress.

use std::sync::{Mutex, MutexGuard, PoisonError};

use indicatif::{ProgressBar, ProgressStyle};

/// Like standard error, it belongs to the whole process.
static SHOWN: Mutex<Option<ProgressBar>> = Mutex::new(None);

/// Dropping it clears the line.
pub struct StatusLine(ProgressBar);

impl StatusLine {
    /// Absent if standard error is no terminal that can redraw a line.
    pub fn open() -> Option<Self> {
        let bar = ProgressBar::new_spinner();
        if bar.is_hidden() {
            return None;
        }
        bar.set_style(ProgressStyle::with_template("{msg}").expect("the template is valid"));
        *shown() = Some(bar.clone());
        Some(Self(bar))
    }

    pub fn set(&self, text: String) {
        self.0.set_message(text);
    }
}

impl Drop for StatusLine {
    fn drop(&mut self) {
        *shown() = None;
        self.0.finish_and_clear();
    }
}

/// Takes the line off the terminal while `print` runs, so that the two do not mix.
pub fn suspend<T>(print: impl FnOnce() -> T) -> T {
    let bar = shown().clone();
    match bar {
        Some(bar) => bar.suspend(print),
        None => print(),
    }
}

fn shown() -> MutexGuard<'static, Option<ProgressBar>> {
    SHOWN.lock().unwrap_or_else(PoisonError::into_inner)
}
