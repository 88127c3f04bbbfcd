//! What the page shows, as cells of plain text. In each table, what needs a look comes first.

use std::cmp::Reverse;
use std::collections::BTreeSet;
use std::fmt::Display;

use moorline::{
    AuditRecord, ControllerInfo, Health, InstanceInfo, InstanceState, JobInfo, JobState, NodeInfo, Status,
    WorkloadInfo, WorkloadState,
};
use serde::Serialize;
use serde_json::{Value, json};

use self::Tone::{Bad, Code, Good, Plain, Quiet, Warning};
use crate::output::{date, printable, size};
use crate::trouble::Trouble;

const CELL_CHARS: usize = 600;

pub struct Table {
    pub id: &'static str,
    title: &'static str,
    columns: &'static [&'static str],
    /// Rows on a page.
    length: usize,
    rows: Vec<Vec<Cell>>,
}

#[derive(Serialize)]
pub struct Cell {
    text: String,
    tone: Tone,
    /// A second, smaller line.
    #[serde(skip_serializing_if = "Option::is_none")]
    detail: Option<String>,
    /// From 0 to 1.
    #[serde(skip_serializing_if = "Option::is_none")]
    meter: Option<f64>,
    /// The query that reads its log.
    #[serde(skip_serializing_if = "Option::is_none")]
    log: Option<Value>,
}

#[derive(Clone, Copy, PartialEq, Eq, PartialOrd, Ord, Serialize)]
#[serde(rename_all = "lowercase")]
pub enum Tone {
    Bad,
    Warning,
    Good,
    Plain,
    Quiet,
    Code,
}

impl Table {
    /// Of the rows that have every word of the filter.
    pub fn page(&self, filter: &str, page: usize) -> Value {
        let has = |row: &[Cell], word| {
            row.iter()
                .flat_map(|cell| cell.detail.iter().chain([&cell.text]))
                .any(|text| text.to_lowercase().contains(word))
        };
        let rows = Vec::from_iter(
            self.rows.iter().filter(|row| filter.split_whitespace().all(|word| has(row, word))),
        );
        let pages = rows.len().div_ceil(self.length).max(1);
        let page = page.min(pages - 1);
        let shown = rows.chunks(self.length).nth(page).unwrap_or_default();
        let Self { id, title, columns, .. } = self;
        json!({"id": id, "title": title, "columns": columns, "total": rows.len(), "page": page, "pages": pages, "rows": shown})
    }
}

fn shortened(text: impl Display) -> String {
    let text = printable(&text.to_string());
    text.char_indices().nth(CELL_CHARS).map(|(end, _)| format!("{}…", &text[..end])).unwrap_or(text)
}

impl Cell {
    pub fn of(text: impl Display) -> Self {
        Self { text: shortened(text), tone: Plain, detail: None, meter: None, log: None }
    }

    fn maybe(text: Option<impl Display>) -> Self {
        text.map_or_else(|| Self::of(""), Self::of)
    }

    pub fn tone(self, tone: Tone) -> Self {
        Self { tone, ..self }
    }

    fn detail(self, text: impl Display) -> Self {
        Self { detail: Some(shortened(text)), ..self }
    }

    fn load(used: f64, all: f64, text: String) -> Self {
        if all > 0.0 { Self { meter: Some((used / all).min(1.0)), ..Self::of(text) } } else { Self::of("") }
    }
}

fn pairs<K: Display, V: Display>(pairs: impl IntoIterator<Item = (K, V)>) -> String {
    pairs.into_iter().map(|(key, value)| format!("{key}={value}")).collect::<Vec<_>>().join(" ")
}

/// Keeps the order within each tone of that column.
fn worst_first(mut rows: Vec<Vec<Cell>>, column: usize) -> Vec<Vec<Cell>> {
    rows.sort_by_key(|row| row[column].tone);
    rows
}

pub fn troubles(troubles: &[Trouble]) -> Table {
    let row = |trouble: &Trouble| {
        let kind =
            trouble.code.map_or(Cell::of("not trusted").tone(Warning), |code| Cell::of(code).tone(Bad));
        vec![
            Cell::of(&trouble.subject),
            kind,
            Cell::of(&trouble.message),
            Cell::maybe(trouble.command.as_ref()).tone(Code),
        ]
    };
    let columns = &["Subject", "Problem", "What happened", "Mend it with"];
    let rows = troubles.iter().map(row).collect();
    Table { id: "troubles", title: "Needs you", columns, length: 5, rows }
}

pub fn waiting(workloads: &[WorkloadInfo], jobs: &[JobInfo]) -> Table {
    let behind = workloads.iter().filter(|workload| workload.state != WorkloadState::Stopped);
    let workloads = behind.filter(|workload| !workload.reasons.is_empty()).map(|workload| {
        let tone = if workload.state == WorkloadState::Failed { Bad } else { Warning };
        let state =
            Cell::of(format_args!("{}, {} of {} ready", workload.state, workload.ready, workload.replicas));
        let command = Cell::of(format_args!("moorline explain {}", workload.name));
        vec![Cell::of(&workload.name), state.tone(tone), Cell::of(&workload.reasons[0]), command.tone(Code)]
    });
    let mut seen = BTreeSet::new();
    let jobs = jobs
        .iter()
        .filter(|job| job.state == JobState::Queued && seen.insert((&job.name, &job.reason)))
        .map(|job| {
            let command = Cell::of(format_args!("moorline job show {}", job.id));
            vec![
                Cell::of(&job.name),
                Cell::of("job queued").tone(Warning),
                Cell::maybe(job.reason.as_ref()),
                command.tone(Code),
            ]
        });
    let columns = &["Name", "State", "Why", "More"];
    let rows = workloads.chain(jobs).collect();
    Table { id: "waiting", title: "Waiting", columns, length: 5, rows }
}

pub fn hosts(nodes: &[NodeInfo], controllers: &[ControllerInfo]) -> Table {
    let leader = controllers.iter().find(|one| one.leader).map(|one| one.id);
    let row = |node: &NodeInfo| {
        let NodeInfo { capacity, reserved, gpus, .. } = node;
        let tone = match (node.status, node.health) {
            (Status::Retired | Status::Revoked, _) => Quiet,
            (Status::Online, Health::Healthy) => Good,
            (Status::Online, Health::Offline) => Bad,
            _ => Warning,
        };
        let vitals = node.vitals.as_ref().map(|v| {
            let used = format!(
                "cpu {:.0}%, memory {}, disk free {}",
                v.cpu_percent,
                size(v.memory_used),
                size(v.disk_free)
            );
            let cell = if node.health == Health::Healthy {
                Cell::of(used)
            } else {
                Cell::of(format_args!("last: {used}")).tone(Quiet)
            };
            cell.detail(format_args!("version {} {}", v.version, pairs(&v.extra)))
        });
        let gpus_reserved = gpus.iter().fold(0.0, |sum, gpu| sum + gpu.reserved);
        vec![
            Cell::of(&node.name).detail(if leader == Some(node.id) {
                "leader".into()
            } else {
                node.role.to_string()
            }),
            Cell::of(node.tier),
            Cell::of(node.health).tone(tone).detail(if node.status == Status::Online {
                String::new()
            } else {
                node.status.to_string()
            }),
            Cell::of(node.instances).detail(format_args!("{} of {} jobs", node.jobs, node.concurrency)),
            Cell::load(reserved.cpu, capacity.cpu, format!("{} of {}", reserved.cpu, capacity.cpu)),
            Cell::load(
                reserved.memory as f64,
                capacity.memory as f64,
                format!("{} of {}", size(reserved.memory), size(capacity.memory)),
            ),
            Cell::load(gpus_reserved, gpus.len() as f64, format!("{gpus_reserved:.2} of {}", gpus.len())),
            vitals.unwrap_or(Cell::of("")),
            Cell::of(pairs(&node.labels)).tone(Quiet),
        ]
    };
    let columns = &[
        "Name",
        "Tier",
        "Health",
        "Instances",
        "Cores reserved",
        "Memory reserved",
        "GPUs reserved",
        "Vitals",
        "Labels",
    ];
    Table {
        id: "hosts",
        title: "Hosts",
        columns,
        length: 25,
        rows: worst_first(nodes.iter().map(row).collect(), 2),
    }
}

pub fn instances(instances: &[InstanceInfo]) -> Table {
    let row = |one: &InstanceInfo| {
        let tone = match one.state {
            InstanceState::Running if one.ready => Good,
            InstanceState::Lost
            | InstanceState::Failed
            | InstanceState::Refused
            | InstanceState::Restarting => Bad,
            InstanceState::Stopped | InstanceState::Succeeded => Quiet,
            _ => Warning,
        };
        let log = one.node.map(|_| json!({"workload": one.workload, "replica": one.replica}));
        vec![
            Cell { log, ..Cell::of(format_args!("{}/{}", one.workload, one.replica)) },
            Cell::of(one.state).tone(tone),
            Cell::maybe(one.node_name.as_ref()),
            Cell::of(one.revision),
            Cell::of(one.restarts),
            Cell::of(pairs(&one.ports)),
            Cell::maybe(one.reason.as_ref()),
        ]
    };
    let columns = &["Replica", "State", "Host", "Revision", "Restarts", "Ports", "Reason"];
    let rows = instances.iter().map(row);
    Table { id: "instances", title: "Instances", columns, length: 15, rows: worst_first(rows.collect(), 1) }
}

pub fn jobs(jobs: &[JobInfo]) -> Table {
    let row = |job: &JobInfo| {
        let tone = match job.state {
            JobState::Failed => Bad,
            JobState::Queued => Warning,
            JobState::Cancelled => Quiet,
            _ => Good,
        };
        vec![
            Cell {
                log: job.claims.first().map(|_| json!({"job": job.id})),
                ..Cell::of(format_args!("job {}", job.id))
            },
            Cell::of(job.state).tone(tone),
            Cell::of(&job.name),
            Cell::maybe(job.node_name.as_ref()),
            Cell::of(job.attempts),
            Cell::of(crate::jobs::what(job)).tone(Quiet),
            Cell::maybe(job.reason.as_ref()),
        ]
    };
    let mut jobs = Vec::from_iter(jobs);
    jobs.sort_by_key(|job| (job.state != JobState::Running, Reverse(job.id)));
    let columns = &["Job", "State", "Name", "Host", "Attempts", "Runs", "Reason"];
    let rows = jobs.into_iter().map(row);
    Table { id: "jobs", title: "Running and recent jobs", columns, length: 15, rows: rows.collect() }
}

pub fn audit(records: &[AuditRecord]) -> Table {
    let row = |record: &AuditRecord| {
        let AuditRecord { actor, action, subject, detail, .. } = record;
        let action = Cell::of(action).tone(if action == "refuse" { Warning } else { Plain });
        vec![
            Cell::of(date(record.time_ms)).tone(Quiet),
            Cell::of(actor),
            action,
            Cell::of(subject),
            Cell::of(detail),
        ]
    };
    let columns = &["Time", "Actor", "Action", "Subject", "Detail"];
    let rows = records.iter().rev().map(row).collect();
    Table { id: "audit", title: "Recent audit records", columns, length: 15, rows }
}
