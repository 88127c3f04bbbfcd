//! The tables that views share. In each, what needs a look comes first.

use std::collections::BTreeMap;

use moorline::{
    AuditRecord, ControllerInfo, CutoverInfo, Health, InstanceInfo, InstanceState, JobInfo, JobState,
    NodeInfo, RevisionInfo, ScheduleInfo, SecretInfo, SnapshotInfo, StateInfo, Status, VolumeInfo,
    VolumeState, WorkloadInfo, WorkloadState,
};

use super::reading::Reading;
use super::widgets::Tone::{Bad, Good, Plain, Quiet, Warning};
use super::widgets::{Cell, Row, Section, Table};
use crate::output::{date, size};
use crate::{schedules, workloads};

fn when(time_ms: Option<u64>) -> Cell {
    Cell::maybe(time_ms.map(date)).tone(Quiet)
}

/// In place of what only a leader knows.
fn unknown() -> Cell {
    Cell::of("unknown").tone(Quiet)
}

pub fn health(reading: &Reading, node: &NodeInfo) -> Cell {
    let tone = match (node.status, node.health) {
        _ if !reading.is_confirmed => return unknown(),
        (Status::Retired | Status::Revoked, _) => Quiet,
        (Status::Online, Health::Healthy) => Good,
        (Status::Online, Health::Offline) => Bad,
        _ => Warning,
    };
    let cell = Cell::of(node.health).tone(tone);
    if node.status == Status::Online { cell } else { cell.detail(node.status) }
}

pub fn hosts(reading: &Reading, controllers: &[ControllerInfo]) -> Section {
    let leader = controllers.iter().find(|one| one.leader).map(|one| one.id);
    let row = |node: &NodeInfo| {
        let NodeInfo { capacity, reserved, gpus, .. } = node;
        let role = if leader == Some(node.id) { "leader".into() } else { node.role.to_string() };
        let used = node.vitals.as_ref().filter(|_| node.health == Health::Healthy).map(|vitals| {
            Cell::of(format_args!("cpu {:.0}%, {}", vitals.cpu_percent, size(vitals.memory_used)))
                .detail(format_args!("{} of disk free, version {}", size(vitals.disk_free), vitals.version))
        });
        let gpus_reserved = gpus.iter().fold(0.0, |sum, gpu| sum + gpu.reserved);
        let memory = format!("{} of {}", size(reserved.memory), size(capacity.memory));
        let cells = [
            Cell::named("host", &node.name).detail(format_args!("{role}, {}", node.tier)),
            health(reading, node),
            Cell::of(node.instances).detail(format_args!("{} of {} jobs", node.jobs, node.concurrency)),
            Cell::load(reserved.cpu, capacity.cpu, format!("{} of {}", reserved.cpu, capacity.cpu)),
            Cell::load(reserved.memory as f64, capacity.memory as f64, memory),
            Cell::load(gpus_reserved, gpus.len() as f64, format!("{gpus_reserved:.2} of {}", gpus.len())),
            used.unwrap_or(Cell::of("")),
            Cell::pairs(&node.labels).tone(Quiet),
        ];
        Row::new(node.id, cells)
    };
    let columns = &[
        "Host",
        "Health",
        "Instances",
        "Cores reserved",
        "Memory reserved",
        "GPUs reserved",
        "In use",
        "Labels",
    ];
    Table::new(columns, reading.nodes.iter().map(row)).worst_first(1).page_length(25).titled("hosts", "Hosts")
}

pub fn controllers(controllers: &[ControllerInfo]) -> Section {
    let row = |one: &ControllerInfo| {
        let answers = if one.reachable {
            Cell::of("answers").tone(Good)
        } else {
            Cell::of("does not answer").tone(Bad)
        };
        let role = if one.leader { Cell::of("leader") } else { Cell::of(one.state) };
        let cells = [
            Cell::named("host", &one.name),
            answers,
            role,
            Cell::maybe(one.addr.as_ref()),
            Cell::maybe(one.problem.as_ref()),
        ];
        Row::new(one.id, cells)
    };
    let table =
        Table::new(&["Controller", "Health", "Role", "Address", "Problem"], controllers.iter().map(row));
    let note = if controllers.is_empty() { "No controller answers." } else { "" };
    table.worst_first(1).note(note).titled("controllers", "Controllers")
}

pub fn workload_state(reading: &Reading, workload: &WorkloadInfo) -> Cell {
    let tone = match workload.state {
        WorkloadState::Stopped => Quiet,
        _ if !reading.is_confirmed => return unknown(),
        WorkloadState::Ready => Good,
        WorkloadState::Failed | WorkloadState::RolledBack => Bad,
        _ => Warning,
    };
    Cell::of(workload.state).tone(tone)
}

pub fn workloads(reading: &Reading) -> Section {
    let mut restarts = BTreeMap::<&str, u64>::new();
    for one in reading.instances.iter().filter(|one| one.restarts > 0) {
        *restarts.entry(&one.workload).or_default() += u64::from(one.restarts);
    }
    let row = |one: &WorkloadInfo| {
        let ready = format!("{} of {}", one.ready, one.replicas);
        let cells = [
            Cell::named("workload", &one.name),
            workload_state(reading, one),
            if one.replicas == 0 {
                Cell::of(ready)
            } else {
                Cell::load(one.ready.into(), one.replicas.into(), ready)
            },
            Cell::of(one.revision),
            Cell::maybe(restarts.get(&*one.name)).tone(Warning),
            Cell::maybe(one.reasons.first()),
        ];
        Row::new(&one.name, cells)
    };
    let table = Table::new(
        &["Workload", "State", "Ready", "Revision", "Restarts", "Reason"],
        reading.workloads.iter().map(row),
    );
    table.worst_first(1).titled("workloads", "Workloads")
}

pub fn instances(reading: &Reading, is_shown: impl Fn(&InstanceInfo) -> bool) -> Section {
    let row = |one: &InstanceInfo| {
        let tone = match one.state {
            InstanceState::Running if one.ready && one.restarts == 0 => Good,
            InstanceState::Lost
            | InstanceState::Failed
            | InstanceState::Refused
            | InstanceState::Restarting => Bad,
            InstanceState::Stopped | InstanceState::Succeeded => Quiet,
            _ => Warning,
        };
        let name = format!("{}/{}", one.workload, one.replica);
        let used = one.cpu.zip(one.memory).map(|(cores, bytes)| format!("{cores:.2} cores, {}", size(bytes)));
        let cells = [
            Cell::named("workload", &name),
            if reading.is_confirmed { Cell::of(one.state).tone(tone) } else { unknown() },
            Cell::maybe_named("host", one.node_name.as_ref()),
            Cell::of(one.revision),
            Cell::of(one.restarts),
            Cell::maybe(used),
            Cell::pairs(&one.ports),
            Cell::maybe(one.reason.as_ref()),
        ];
        Row::new(format!("{name} {:?}", one.fence), cells)
    };
    let columns = &["Replica", "State", "Host", "Revision", "Restarts", "In use", "Ports", "Reason"];
    let rows = reading.instances.iter().filter(|one| is_shown(one)).map(row);
    Table::new(columns, rows).worst_first(1).titled("instances", "Instances")
}

pub fn revisions(revisions: &[RevisionInfo]) -> Section {
    let row = |one: &RevisionInfo| {
        let standing =
            Cell::maybe(workloads::standing(one)).tone(if one.failure.is_some() { Bad } else { Plain });
        let cells = [
            Cell::of(one.revision),
            when(one.time_ms),
            Cell::maybe(one.actor.as_ref()),
            Cell::maybe(one.cause.as_ref()),
            Cell::list(&one.changed),
            standing,
        ];
        Row::new(one.revision, cells)
    };
    let table = Table::new(
        &["Revision", "Time", "Who", "Cause", "Changed", "State"],
        revisions.iter().rev().map(row),
    );
    table.page_length(5).titled("revisions", "Revisions")
}

pub fn job_state(job: &JobInfo) -> Cell {
    Cell::of(job.state).tone(match job.state {
        JobState::Failed => Bad,
        JobState::Queued => Warning,
        JobState::Cancelled => Quiet,
        _ => Good,
    })
}

pub fn jobs<'a>(jobs: impl IntoIterator<Item = &'a JobInfo>) -> Table {
    let row = |job: &JobInfo| {
        let cells = [
            Cell::named("job", job.id),
            job_state(job),
            Cell::of(&job.name),
            Cell::maybe_named("host", job.node_name.as_ref()),
            Cell::of(job.attempts),
            Cell::of(crate::jobs::what(job)).tone(Quiet),
            Cell::maybe(job.reason.as_ref()),
        ];
        Row::new(job.id, cells)
    };
    Table::new(&["Job", "State", "Name", "Host", "Attempts", "Runs", "Reason"], jobs.into_iter().map(row))
}

pub fn attempts(job: &JobInfo) -> Section {
    let rows = job.claims.iter().rev().map(|claim| {
        let ending = Cell::of(claim.ending.as_deref().unwrap_or("it is under way"));
        Row::new(claim.fence, [when(Some(claim.claimed_ms)), Cell::named("host", &claim.node_name), ending])
    });
    Table::new(&["Claimed", "Host", "How it ended"], rows).titled("events", "Attempts")
}

pub fn schedules(all: &[ScheduleInfo]) -> Section {
    let row = |one: &ScheduleInfo| {
        let cells = [
            Cell::of(&one.name),
            Cell::of(schedules::when(one)),
            Cell::of(schedules::next(one)),
            Cell::maybe_named("job", one.last_job),
            when(one.last_success_ms),
            Cell::maybe(one.problem.as_ref()).tone(Bad),
        ];
        Row::new(&one.name, cells)
    };
    let columns = &["Schedule", "When", "Next", "Last job", "Last success", "Problem"];
    Table::new(columns, all.iter().map(row)).titled("schedules", "Schedules")
}

pub fn actors(reading: &Reading) -> Section {
    let row = |one: &StateInfo| {
        let workload = reading.workloads.iter().find(|workload| workload.name == one.workload);
        let state =
            workload.map_or(Cell::of("unloaded").tone(Quiet), |workload| workload_state(reading, workload));
        let cells = [
            Cell::named("workload", &one.workload),
            state,
            Cell::maybe(one.shards),
            Cell::of(one.keys),
            Cell::of(size(one.bytes)),
        ];
        Row::new(&one.workload, cells)
    };
    let table = Table::new(
        &["Workload", "State", "Shards", "Keys with state", "Size"],
        reading.states.iter().map(row),
    );
    table.worst_first(1).titled("actors", "Actors, and tasks that keep state")
}

pub fn secrets(reading: &Reading) -> Section {
    let or_any =
        |names: Vec<String>| if names.is_empty() { Cell::of("any").tone(Quiet) } else { Cell::list(names) };
    let row = |one: &SecretInfo| {
        let last = one.receipts.last();
        let cells = [
            Cell::of(&one.name),
            Cell::of(one.revision),
            when(last.map(|last| last.time_ms)),
            Cell::maybe(last.map(|last| &last.actor)),
            or_any(one.workloads.clone()),
            or_any(one.hosts.iter().map(|host| reading.name_of(*host)).collect()),
        ];
        Row::new(&one.name, cells)
    };
    let columns = &["Secret", "Revision", "Written", "By", "For workloads", "On hosts"];
    Table::new(columns, reading.secrets.iter().map(row)).titled("secrets", "Secrets")
}

pub fn volume_state(reading: &Reading, volume: &VolumeInfo) -> Cell {
    let tone = match volume.state {
        _ if volume.problem.is_some() => Bad,
        VolumeState::Ready => Good,
        VolumeState::Quarantined | VolumeState::Unknown => Bad,
        _ => Warning,
    };
    let cell = match volume.bytes_copied.zip(volume.bytes).filter(|(_, all)| *all > 0) {
        Some((copied, all)) => Cell::load(copied as f64, all as f64, volume.state.to_string()),
        None => Cell::of(volume.state),
    };
    cell.tone(tone)
        .detail(volume.moving_to.map(|to| format!("to {}", reading.name_of(to))).unwrap_or_default())
}

pub fn volumes(reading: &Reading, is_shown: impl Fn(&VolumeInfo) -> bool) -> Section {
    let row = |one: &VolumeInfo| {
        let cells = [
            Cell::named("volume", &one.name),
            volume_state(reading, one),
            Cell::named("host", &one.node_name),
            Cell::maybe_named("workload", one.writer.as_ref()),
            when(one.last_snapshot_ms),
            Cell::maybe(one.problem.as_ref().or(one.reason.as_ref())),
        ];
        Row::new(format!("{} {}", one.copy, one.node), cells)
    };
    let rows = reading.volumes.iter().filter(|one| is_shown(one)).map(row);
    Table::new(&["Volume", "State", "Host", "Writer", "Last snapshot", "Reason"], rows)
        .worst_first(1)
        .titled("volumes", "Volumes")
}

pub fn snapshots(all: &[SnapshotInfo]) -> Section {
    let row = |one: &SnapshotInfo| {
        let cells = [
            Cell::of(one.number),
            Cell::of(one.state),
            Cell::named("host", &one.node_name),
            when(Some(one.time_ms)),
            Cell::of(size(one.bytes)),
            Cell::maybe(one.reason.as_ref()),
        ];
        Row::new(one.number, cells)
    };
    let columns = &["Snapshot", "State", "Host", "Time", "Size", "Reason"];
    Table::new(columns, all.iter().rev().map(row)).titled("snapshots", "Snapshots")
}

pub fn cutovers(all: &[CutoverInfo]) -> Section {
    let row = |one: &CutoverInfo| {
        Row::new(
            &one.name,
            [Cell::of(&one.name), Cell::of(one.state), Cell::of(one.items.len()), Cell::list(&one.blockers)],
        )
    };
    Table::new(&["Cutover", "State", "Items", "Waits for"], all.iter().map(row))
        .titled("cutovers", "Cutovers")
}

pub fn events(reading: &Reading, is_shown: impl Fn(&AuditRecord) -> bool) -> Section {
    let names = BTreeMap::from_iter(reading.nodes.iter().map(|node| (node.id.to_string(), &node.name)));
    let row = |record: &AuditRecord| {
        let AuditRecord { actor, action, subject, detail, .. } = record;
        let cells = [
            when(Some(record.time_ms)),
            Cell::of(actor),
            Cell::of(action).tone(if action == "refuse" { Warning } else { Plain }),
            names.get(subject).map_or_else(|| Cell::of(subject), |name| Cell::named("host", name)),
            Cell::of(detail),
        ];
        Row::new(record.seq, cells)
    };
    let rows = reading.audit.iter().rev().filter(|record| is_shown(record)).map(row);
    Table::new(&["Time", "Who", "What", "Subject", "Detail"], rows)
        .page_length(10)
        .titled("events", "Recent events")
}
