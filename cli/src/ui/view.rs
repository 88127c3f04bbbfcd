//! Reads the cluster for the page. All browsers share one reading, and each is sent only the rows that it shows.

use std::collections::BTreeMap;
use std::time::{Duration, Instant};

use moorline::{AuditRecord, ErrorCode, Health, JobState, Plane, Result, Status, Tier};
use serde_json::{Value, json};
use tokio::sync::Mutex;

use super::tables::{self, Cell, Table, Tone};
use crate::trouble;

const FRESH: Duration = Duration::from_secs(1);
/// The newest are shown, beside every job that runs.
const JOBS: usize = 500;
const AUDIT: usize = 1_000;

pub type Query = BTreeMap<String, String>;

pub struct Viewer {
    plane: Plane,
    cache: Mutex<Cache>,
}

#[derive(Default)]
struct Cache {
    reading: Option<(Instant, Reading)>,
    audit: Vec<AuditRecord>,
}

struct Reading {
    warning: Option<String>,
    tiles: Vec<(&'static str, Cell)>,
    tables: Vec<Table>,
}

impl Viewer {
    pub fn new(plane: Plane) -> Self {
        Self { plane, cache: Mutex::default() }
    }

    /// `query` has the filter as `q`, and each table's page under its id.
    pub async fn state(&self, query: &Query) -> Result<Value> {
        let Cache { reading, audit } = &mut *self.cache.lock().await;
        let began = Instant::now();
        if reading.as_ref().is_none_or(|(until, _)| *until <= began) {
            let fresh = match read(&self.plane, audit).await {
                Err(error) if matches!(error.code(), ErrorCode::NoQuorum | ErrorCode::Io) => {
                    let warning = Some(format!("This may be out of date: {error}"));
                    Reading { warning, ..read(&self.plane.stale(), audit).await? }
                }
                read => read?,
            };
            // However large the cluster, the page takes at most a tenth of the leader's time.
            let rest = if fresh.warning.is_some() { FRESH } else { FRESH.max(began.elapsed() * 9) };
            *reading = Some((Instant::now() + rest, fresh));
        }
        let (_, Reading { warning, tiles, tables }) = reading.as_ref().expect("it was just read");
        let filter = query.get("q").map(|text| text.to_lowercase()).unwrap_or_default();
        let page = |table: &Table| {
            table.page(&filter, query.get(table.id).and_then(|page| page.parse().ok()).unwrap_or(0))
        };
        Ok(json!({"warning": warning, "tiles": tiles, "tables": Vec::from_iter(tables.iter().map(page))}))
    }
}

async fn read(plane: &Plane, audit: &mut Vec<AuditRecord>) -> Result<Reading> {
    let controllers = plane.controllers().await?;
    let nodes = plane.nodes().await?;
    let peers = plane.peers().await?;
    let workloads = plane.workloads().await?;
    let instances = plane.instances(None).await?;
    let queue = plane.queue().await?;
    let mut jobs = plane.jobs().limit(JOBS).await?;
    let oldest = jobs.first().map(|job| job.id);
    let running = plane.jobs().state(JobState::Running).limit(JOBS).await?;
    jobs.extend(running.into_iter().filter(|job| Some(job.id) < oldest));
    audit.extend(plane.audit(audit.last().map_or(0, |record| record.seq)).await?);
    audit.drain(..audit.len().saturating_sub(AUDIT));

    let share = |part: usize, all: usize, what: &str| {
        Cell::of(format!("{part} of {all} {what}")).tone(if part < all { Tone::Warning } else { Tone::Good })
    };
    let trusted =
        || nodes.iter().filter(|node| node.tier > Tier::Discovered && node.status != Status::Retired);
    let healthy = trusted().filter(|node| node.health == Health::Healthy).count();
    let (ready, wanted) = workloads
        .iter()
        .fold((0, 0), |(ready, wanted), one| (ready + one.ready as usize, wanted + one.replicas as usize));
    let tiles = vec![
        (
            "Controllers",
            share(controllers.iter().filter(|one| one.reachable).count(), controllers.len(), "reachable"),
        ),
        ("Hosts", share(healthy, trusted().count(), "healthy")),
        ("Replicas", share(ready, wanted, "ready")),
        ("Jobs", Cell::of(format!("{} running, {} queued", queue.running, queue.queued))),
    ];
    let tables = vec![
        tables::troubles(&trouble::find(&controllers, &nodes, &peers)),
        tables::waiting(&workloads, &jobs),
        tables::hosts(&nodes, &controllers),
        tables::instances(&instances),
        tables::jobs(&jobs),
        tables::audit(audit),
    ];
    Ok(Reading { warning: None, tiles, tables })
}
