//! What 10,000 schedules cost a leader while none of them is due.

use std::time::{Duration, Instant};

use moorline::{JobType, Node, Schedule};
use moorline_tests::Process;

const EMPTY: JobType<(), ()> = JobType::new("empty");
const SCHEDULES: usize = 10_000;
const SPAN: Duration = Duration::from_secs(30);

/// In percent of a core.
async fn idle_use() -> f64 {
    let me = Process(std::process::id());
    // Rows follow the log to the disk at leisure.
    tokio::time::sleep(Duration::from_secs(5)).await;
    let (began, spent) = (Instant::now(), me.cpu_time());
    tokio::time::sleep(SPAN).await;
    (me.cpu_time() - spent).as_secs_f64() / began.elapsed().as_secs_f64() * 100.0
}

#[tokio::main(flavor = "current_thread")]
async fn main() {
    let dir = tempfile::tempdir_in(env!("CARGO_TARGET_TMPDIR")).unwrap();
    let node = Node::controller(&dir).handler(EMPTY, |_, ()| async { Ok(()) }).start().await.unwrap();
    let without = idle_use().await;

    let leap_day = |number: usize| {
        let expression = format!("{} {} 29 2 *", number % 60, number / 60 % 24);
        Schedule::cron(&format!("s{number}"), &expression, EMPTY.job(&())).timezone("Europe/Paris")
    };
    let began = Instant::now();
    node.plane().schedule_all((0..SCHEDULES).map(leap_day)).await.unwrap();
    let applying = began.elapsed();
    let with = idle_use().await;

    println!(
        "an idle leader takes {without:.2}% of a core, and {with:.2}% with {SCHEDULES} schedules, which took {applying:.2?} to apply"
    );
    node.stop_all().await.unwrap();
}
