//! What each address of the page shows.

use std::cmp::Reverse;

use moorline::{
    AuditRecord, ControllerInfo, Error, ErrorCode, Health, JobId, JobState, Plane, Result, Status, Tier,
    WorkloadState,
};

use super::reading::Reading;
use super::usage::{Gauge, Usage};
use super::watcher::{PATIENCE, within};
use super::widgets::{Body, Cell, Section, Tone};
use super::{attention, tables};
use crate::output::date;
use crate::{jobs, nodes, placement};

/// The most that one search finds.
const JOBS: usize = 300;
/// A workload with more replicas shows the log of one at a time.
const MERGED_LOGS: u32 = 10;

/// One browser's look at one reading. What no reading has, such as an explanation, is asked for now.
pub struct Viewer<'a> {
    pub plane: &'a Plane,
    pub reading: &'a Reading,
    pub controllers: &'a [ControllerInfo],
    pub usage: &'a Usage,
    pub is_live: bool,
    pub filter: &'a str,
}

fn missing(kind: &str, name: &str) -> Error {
    Error::new(ErrorCode::NotFound, format!("there is no {kind} `{name}`"))
}

impl Viewer<'_> {
    pub fn tiles(&self) -> Vec<(&'static str, Cell)> {
        let Reading { nodes, workloads, queue, is_confirmed, .. } = self.reading;
        let share = |is_known: bool, part: usize, all: usize, what: &str| match is_known {
            true => Cell::of(format!("{part} of {all} {what}")).tone(if part < all {
                Tone::Warning
            } else {
                Tone::Good
            }),
            false => Cell::of("unknown").tone(Tone::Quiet),
        };
        let answering = self.controllers.iter().filter(|one| one.reachable).count();
        let trusted =
            || nodes.iter().filter(|node| node.tier > Tier::Discovered && node.status != Status::Retired);
        let healthy = trusted().filter(|node| node.health == Health::Healthy).count();
        let running = || {
            workloads
                .iter()
                .filter(|one| !matches!(one.state, WorkloadState::Stopped | WorkloadState::Stopping))
        };
        let ready = running().map(|one| one.ready as usize).sum();
        let wanted = running().map(|one| one.replicas as usize).sum();
        let failed = Cell::of(format!("{} failed", queue.failed)).tone(if queue.failed > 0 {
            Tone::Bad
        } else {
            Tone::Quiet
        });
        vec![
            (
                "Controllers",
                share(answering > 0, answering, self.controllers.len(), "answer").link("controllers"),
            ),
            ("Hosts", share(*is_confirmed, healthy, trusted().count(), "healthy").link("hosts")),
            ("Replicas", share(*is_confirmed, ready, wanted, "ready").link("workloads")),
            ("Jobs", Cell::of(format!("{} running, {} queued", queue.running, queue.queued)).link("jobs")),
            ("Finished jobs", failed.link("jobs/failed")),
        ]
    }

    pub async fn sections(&self, address: &str) -> Result<Vec<Section>> {
        let reading = self.reading;
        Ok(match address.split_once('/').unwrap_or((address, "")) {
            ("", _) => vec![
                attention::section(attention::find(self.controllers, reading), self.is_live),
                tables::workloads(reading),
                tables::hosts(reading, self.controllers),
                self.jobs(None).await,
                tables::events(reading, |_| true),
            ],
            ("workloads", _) => vec![tables::workloads(reading), tables::instances(reading, |_| true)],
            ("hosts", _) => vec![tables::hosts(reading, self.controllers)],
            ("controllers", _) => vec![
                tables::controllers(self.controllers),
                tables::events(reading, |record| {
                    matches!(&*record.action, "controller" | "found" | "recover")
                }),
            ],
            ("jobs", state) => {
                let state = (!state.is_empty()).then(|| state.parse()).transpose()?;
                vec![self.plots(&[(Gauge::RunningJobs, ""), (Gauge::QueuedJobs, "")]), self.jobs(state).await]
            }
            ("schedules", _) => vec![tables::schedules(&reading.schedules)],
            ("actors", _) => vec![tables::actors(reading)],
            ("volumes", _) => vec![tables::volumes(reading, |_| true), tables::cutovers(&reading.cutovers)],
            ("secrets", _) => {
                vec![tables::secrets(reading), tables::events(reading, |record| record.action == "secret")]
            }
            ("events", _) => vec![tables::events(reading, |_| true)],
            ("workload", name) => self.workload(name).await?,
            ("host", name) => self.host(name).await?,
            ("job", id) => self.job(id.parse()?).await?,
            ("volume", name) => self.volume(name).await?,
            _ => return Err(missing("view", address)),
        })
    }

    /// A cluster that gives no reading is not asked anything else, so that the page stays quick.
    async fn ask<T>(&self, question: impl IntoFuture<Output = Result<T>>) -> Result<T> {
        match self.is_live {
            true => within(PATIENCE, question).await,
            false => Err(Error::new(ErrorCode::NoQuorum, "this cannot be read while the page is not live")),
        }
    }

    fn plots(&self, gauges: &[(Gauge, &str)]) -> Section {
        let plots = gauges.iter().filter_map(|(gauge, name)| self.usage.plot(*gauge, name)).collect();
        Section::new("plots", "Recent use", Body::Plots { plots })
    }

    /// Absent if nothing about that view needs the operator.
    fn concerns(&self, view: String) -> Option<Section> {
        let mut concerns = attention::find(self.controllers, self.reading);
        concerns.retain(|concern| concern.view.as_ref() == Some(&view));
        (!concerns.is_empty()).then(|| attention::section(concerns, self.is_live))
    }

    /// The cluster does the search, over all its jobs. A word that is a state stands for that state.
    async fn jobs(&self, state: Option<JobState>) -> Section {
        let (states, words): (Vec<_>, Vec<_>) =
            self.filter.split_whitespace().partition(|word| word.parse::<JobState>().is_ok());
        let state = state.or_else(|| states.first()?.parse().ok());
        let mut search = state.into_iter().fold(self.plane.jobs().limit(JOBS), moorline::Jobs::state);
        if !words.is_empty() {
            search = search.matching(&words.join(" "));
        }
        let mut found = match self.ask(search).await {
            Ok(found) => found,
            Err(error) => return Section::text("jobs", "Jobs", error),
        };
        found.sort_by_key(|job| (job.state != JobState::Running, Reverse(job.id)));
        let mut table = tables::jobs(&found).filtered_already();
        if found.len() == JOBS {
            table = table.note(format_args!("These are the newest {JOBS}. The filter searches them all."));
        }
        table.titled("jobs", &state.map_or("Jobs".into(), |state| format!("Jobs: {state}")))
    }

    /// `address` is a name, perhaps with a replica.
    async fn workload(&self, address: &str) -> Result<Vec<Section>> {
        let (name, replica) = crate::exec::instance(address)?;
        let reading = self.reading;
        let workload =
            reading.workloads.iter().find(|one| one.name == name).ok_or_else(|| missing("workload", name))?;
        let (explanation, history) =
            tokio::join!(self.ask(self.plane.explain(name, replica)), self.ask(self.plane.history(name)));
        let volumes = reading.volumes.iter().filter(|volume| volume.writer.as_deref() == Some(name));
        let facts = [
            ("State", tables::workload_state(reading, workload)),
            ("Ready", Cell::of(format_args!("{} of {}", workload.ready, workload.replicas))),
            ("Revision", Cell::of(format_args!("{}, with {} ready", workload.revision, workload.updated))),
            ("Replicas", Cell::maybe(replica.map(|_| "show them all")).link(format!("workload/{name}"))),
            ("Why", Cell::of(workload.reasons.join("\n"))),
        ];
        let facts =
            facts.into_iter().chain(volumes.map(|volume| ("Volume", Cell::named("volume", &volume.name))));
        let first = reading.instances.iter().find(|one| one.workload == name).map(|one| one.replica);
        let log = match replica.or(first.filter(|_| workload.replicas > MERGED_LOGS)) {
            Some(replica) => format!("{name}/{replica}"),
            None => name.into(),
        };
        let is_own = |record: &AuditRecord| {
            record.subject.split('/').next() == Some(name)
                && !matches!(&*record.action, "volume" | "secret" | "schedule" | "cutover")
        };
        let rest = [
            self.plots(&[
                (Gauge::WorkloadCpu, name),
                (Gauge::WorkloadMemory, name),
                (Gauge::ReadyReplicas, name),
            ]),
            tables::instances(reading, |one| {
                one.workload == name && replica.is_none_or(|replica| one.replica == replica)
            }),
            Section::new("log", format!("Log of {log}"), Body::Log { of: format!("workload/{log}") }),
            Section::text(
                "explanation",
                "Placement",
                explanation.map_or_else(|error| error.to_string(), |one| placement::describe(&one)),
            ),
            history.map_or_else(
                |error| Section::text("revisions", "Revisions", error),
                |all| tables::revisions(&all),
            ),
            tables::events(reading, is_own),
        ];
        let top = Section::facts(format_args!("Workload {address}"), facts);
        Ok([top].into_iter().chain(self.concerns(format!("workload/{name}"))).chain(rest).collect())
    }

    async fn host(&self, name: &str) -> Result<Vec<Section>> {
        let reading = self.reading;
        let known =
            reading.nodes.iter().find(|node| node.name == name).ok_or_else(|| missing("host", name))?;
        let running = self.plane.jobs().state(JobState::Running);
        // Only a call about one node says what its drain waits for.
        let (whole, running) = tokio::join!(self.ask(self.plane.node(known.id)), async {
            if known.jobs == 0 { Ok(Vec::new()) } else { self.ask(running).await }
        });
        let node = whole.as_ref().unwrap_or(known);
        let standing = [
            ("Health", tables::health(reading, known)),
            ("Role", Cell::of(format_args!("{}, {}", node.role, node.tier))),
            ("Waits for", Cell::of([&node.blockers[..], &node.stranded[..]].concat().join("\n"))),
        ];
        let details = nodes::fields(node).into_iter().filter(|(key, value)| *key != "health" && value != "-");
        let id = node.id.to_string();
        let is_own = |record: &AuditRecord| {
            record.subject == id || record.detail.split([' ', ',', ':']).any(|word| word == name)
        };
        let rest = [
            self.plots(&[(Gauge::HostCpu, name), (Gauge::HostMemory, name)]),
            tables::instances(reading, |one| one.node == Some(node.id)),
            running.map_or_else(
                |error| Section::text("jobs", "Running jobs", error),
                |all| {
                    tables::jobs(all.iter().filter(|job| job.node == Some(node.id)))
                        .titled("jobs", "Running jobs")
                },
            ),
            tables::volumes(reading, |volume| volume.node == node.id || volume.moving_to == Some(node.id)),
            tables::events(reading, is_own),
            Section::new(
                "details",
                "Details",
                Body::Facts { facts: details.map(|(key, value)| (key, Cell::of(value))).collect() },
            ),
        ];
        let top = Section::facts(format_args!("Host {name}"), standing);
        Ok([top].into_iter().chain(self.concerns(format!("host/{name}"))).chain(rest).collect())
    }

    async fn job(&self, id: JobId) -> Result<Vec<Section>> {
        let job = self.ask(self.plane.job(id).info()).await?;
        let standing = [
            ("State", tables::job_state(&job)),
            ("Why", Cell::maybe(job.reason.as_ref())),
            ("Host", Cell::maybe_named("host", job.node_name.as_ref())),
        ];
        let facts = jobs::facts(&job).into_iter().map(|(key, value)| (key, Cell::maybe(value)));
        let host = job.node_name.as_deref().filter(|_| job.state == JobState::Running).unwrap_or_default();
        Ok(vec![
            Section::facts(format_args!("Job {id}"), standing.into_iter().chain(facts)),
            self.plots(&[(Gauge::HostCpu, host), (Gauge::HostMemory, host), (Gauge::QueuedJobs, "")]),
            Section::new("log", "Log", Body::Log { of: format!("job/{id}") }),
            tables::attempts(&job),
        ])
    }

    async fn volume(&self, name: &str) -> Result<Vec<Section>> {
        let reading = self.reading;
        let volume =
            reading.volumes.iter().find(|one| one.name == name).ok_or_else(|| missing("volume", name))?;
        let snapshots = self.ask(self.plane.snapshots(Some(name))).await;
        let facts = [
            ("State", tables::volume_state(reading, volume)),
            ("Why", Cell::maybe(volume.reason.as_ref())),
            ("Problem", Cell::maybe(volume.problem.as_ref().or(volume.refusal.as_ref())).tone(Tone::Bad)),
            ("Host", Cell::named("host", &volume.node_name)),
            ("Path", Cell::of(&volume.path)),
            ("Writer", Cell::maybe_named("workload", volume.writer.as_ref())),
            ("Last snapshot", Cell::of(volume.last_snapshot_ms.map_or("none on another host".into(), date))),
        ];
        let writer = volume.writer.as_deref().unwrap_or_default();
        let log = volume.writer.as_ref().map(|writer| {
            Section::new("log", format!("Log of {writer}"), Body::Log { of: format!("workload/{writer}") })
        });
        let rest = [
            self.plots(&[
                (Gauge::BytesCopied, name),
                (Gauge::WorkloadCpu, writer),
                (Gauge::WorkloadMemory, writer),
            ]),
            snapshots.map_or_else(
                |error| Section::text("snapshots", "Snapshots", error),
                |all| tables::snapshots(&all),
            ),
            tables::events(reading, |record| record.action == "volume" && record.subject == name),
        ];
        let top = Section::facts(format_args!("Volume {name}"), facts);
        Ok([top].into_iter().chain(self.concerns(format!("volume/{name}"))).chain(rest).chain(log).collect())
    }
}
