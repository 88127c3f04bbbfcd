//! Waiting on conditions.

use std::fmt::Debug;
use std::time::{Duration, Instant};

/// Generous, because it only passes in a test that fails.
pub const PATIENCE: Duration = Duration::from_secs(60);
const PAUSE: Duration = Duration::from_millis(40);

/// Asks until there is an answer.
#[track_caller]
pub fn until<T>(what: &str, mut ask: impl FnMut() -> Option<T>) -> T {
    let began = Instant::now();
    loop {
        if let Some(answer) = ask() {
            return answer;
        }
        assert!(began.elapsed() < PATIENCE, "gave up waiting for {what}");
        std::thread::sleep(PAUSE);
    }
}

/// Asks until the answer is `wanted`. A failure shows the last answer.
#[track_caller]
pub fn until_eq<T: PartialEq<W> + Debug, W: Debug>(wanted: W, mut ask: impl FnMut() -> T) {
    let began = Instant::now();
    while let answer = ask()
        && answer != wanted
    {
        assert!(began.elapsed() < PATIENCE, "gave up waiting for {wanted:?}; it is {answer:?}");
        std::thread::sleep(PAUSE);
    }
}

/// Like [`until`], on a tokio runtime.
pub async fn eventually<T>(what: &str, mut ask: impl AsyncFnMut() -> Option<T>) -> T {
    let began = Instant::now();
    loop {
        if let Some(answer) = ask().await {
            return answer;
        }
        assert!(began.elapsed() < PATIENCE, "gave up waiting for {what}");
        tokio::time::sleep(PAUSE).await;
    }
}

/// Repeats assertions for a while, to show that something does not happen.
pub fn throughout(span: Duration, mut assert: impl FnMut()) {
    let began = Instant::now();
    while began.elapsed() < span {
        assert();
        std::thread::sleep(PAUSE);
    }
    assert();
}
