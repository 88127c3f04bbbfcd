//! What needs the operator, why, and the command for it.

use std::collections::BTreeMap;

use moorline::{
    ControllerInfo, ControllerState, ErrorCode, Health, InstanceInfo, JobInfo, Status, Tier, VolumeInfo,
    VolumeState, WorkloadState,
};

use super::reading::Reading;
use super::widgets::Tone::{self, Bad, Code, Warning};
use super::widgets::{Cell, Row, Section, Table};
use crate::trouble;

pub struct Concern {
    tone: Tone,
    subject: String,
    /// The address of its subject's view.
    pub view: Option<String>,
    problem: String,
    why: String,
    /// Made of names, keys and numbers, and never of a message.
    command: Option<String>,
}

impl Concern {
    fn about(
        kind: &str,
        name: impl ToString,
        tone: Tone,
        problem: impl ToString,
        why: impl ToString,
    ) -> Self {
        let name = name.to_string();
        let view = Some(format!("{kind}/{name}"));
        let subject = if kind == "job" { format!("job {name}") } else { name };
        Self { tone, subject, view, problem: problem.to_string(), why: why.to_string(), command: None }
    }

    fn run(self, command: String) -> Self {
        Self { command: Some(format!("moorline {command}")), ..self }
    }
}

pub fn find(controllers: &[ControllerInfo], reading: &Reading) -> Vec<Concern> {
    let mut found = Vec::from_iter(silent_controllers(controllers));
    for trouble in trouble::find(controllers, &reading.nodes, &reading.peers) {
        let host = trouble.node.and_then(|id| reading.node(id));
        // A known host that fails a dial is silent, which is a concern of its own.
        if host.is_some() && trouble.code.is_some_and(is_silence) {
            continue;
        }
        found.push(Concern {
            tone: if trouble.code.is_some() { Bad } else { Warning },
            view: host.map(|host| format!("host/{}", host.name)),
            subject: trouble.subject,
            problem: trouble.code.map_or("not trusted".into(), |code| code.to_string()),
            why: trouble.message,
            command: trouble.command,
        });
    }
    if reading.is_confirmed {
        found.extend(silent_hosts(controllers, reading));
        found.extend(workloads(reading));
        found.extend(crashes(reading));
        found.extend(reading.volumes.iter().filter_map(|one| volume(reading, one)));
        found.extend(jobs(reading));
    }
    for schedule in &reading.schedules {
        if let Some(why) = &schedule.problem {
            let concern = Concern::about("schedule", &schedule.name, Warning, "makes no jobs", why);
            found.push(Concern {
                view: Some("schedules".into()),
                ..concern.run(format!("schedule show {}", schedule.name))
            });
        }
    }
    found
}

pub fn section(concerns: Vec<Concern>, is_live: bool) -> Section {
    let is_empty = concerns.is_empty();
    let row = |Concern { tone, subject, view, problem, why, command }| {
        let name = view.into_iter().fold(Cell::of(&subject), Cell::link);
        Row::new(
            format!("{subject} {problem}"),
            [name, Cell::of(problem).tone(tone), Cell::of(why), Cell::maybe(command).tone(Code)],
        )
    };
    let table =
        Table::new(&["Subject", "Problem", "Why", "Next"], concerns.into_iter().map(row)).worst_first(1);
    let note = match (is_empty, is_live) {
        (true, true) => "Nothing needs you.",
        (true, false) => "Nothing did when the cluster was last read.",
        (false, _) => "",
    };
    table.page_length(10).note(note).titled("troubles", "Needs you")
}

fn is_silence(code: ErrorCode) -> bool {
    matches!(code, ErrorCode::Unreachable | ErrorCode::Timeout)
}

fn silent_controllers(controllers: &[ControllerInfo]) -> impl Iterator<Item = Concern> {
    let voters = || controllers.iter().filter(|one| one.state == ControllerState::Voting);
    let has_quorum = voters().filter(|one| one.reachable).count() > voters().count() / 2;
    controllers.iter().filter(|one| !one.reachable && one.problem.as_ref().is_none_or(|error| is_silence(error.code()))).map(move |one| {
        let (why, command) = match has_quorum {
            true => ("Start it again or, if it is gone for good, remove it", format!("controllers remove {}", one.name)),
            false => (
                "Too few are left for a quorum, so nothing can be changed or moved. Start it again or, if they are gone for good, recover",
                "controllers recover --help".into(),
            ),
        };
        Concern::about("host", &one.name, Bad, "controller does not answer", why).run(command)
    })
}

fn silent_hosts<'a>(
    controllers: &'a [ControllerInfo],
    reading: &'a Reading,
) -> impl Iterator<Item = Concern> + use<'a> {
    let expected = reading.nodes.iter().filter(|node| {
        node.tier > Tier::Discovered
            && !matches!(node.status, Status::Retired | Status::Revoked)
            && !controllers.iter().any(|one| one.id == node.id && !one.reachable)
    });
    expected
        .filter(|node| {
            node.health != Health::Healthy
                && node.problem.as_ref().is_none_or(|error| is_silence(error.code()))
        })
        .map(|node| {
            let (tone, why) = match (node.status, node.health) {
                (Status::Offline, _) => (Warning, "It was shut down"),
                (_, Health::Offline) => {
                    (Bad, "It has gone silent, and what can move is moved. If it is gone for good, retire it")
                }
                _ => (Warning, "It is late, and gets no new work"),
            };
            Concern::about("host", &node.name, tone, node.health, why).run(format!("node show {}", node.name))
        })
}

fn workloads(reading: &Reading) -> impl Iterator<Item = Concern> {
    reading.workloads.iter().filter_map(|workload| {
        let (tone, verb) = match workload.state {
            WorkloadState::Failed => (Bad, "logs -n 50"),
            WorkloadState::RolledBack => (Bad, "history"),
            WorkloadState::Held => (Warning, "promote"),
            WorkloadState::Converging if !workload.reasons.is_empty() => (Warning, "explain"),
            _ => return None,
        };
        let why = format!("{} of {} ready; {}", workload.ready, workload.replicas, workload.reasons.first()?);
        Some(
            Concern::about("workload", &workload.name, tone, workload.state, why)
                .run(format!("{verb} {}", workload.name)),
        )
    })
}

/// A process that dies now and then is `running` nearly all the time.
fn crashes(reading: &Reading) -> impl Iterator<Item = Concern> {
    let mut worst = BTreeMap::<&str, &InstanceInfo>::new();
    for one in reading.instances.iter().filter(|one| one.restarts > 0 && one.last_exit.is_some()) {
        let known = worst.entry(&one.workload).or_insert(one);
        if one.restarts > known.restarts {
            *known = one;
        }
    }
    worst.into_values().map(|InstanceInfo { workload, replica, restarts, last_exit, .. }| {
        let times = if *restarts == 1 { "once".into() } else { format!("{restarts} times") };
        let why = format!(
            "replica {replica} was restarted {times}; its last run: {}",
            last_exit.as_deref().unwrap_or_default()
        );
        Concern::about("workload", workload, if *restarts > 2 { Bad } else { Warning }, "was restarted", why)
            .run(format!("logs {workload}/{replica} -n 50"))
    })
}

fn volume(reading: &Reading, volume: &VolumeInfo) -> Option<Concern> {
    let is_silent = |host: &_| reading.node(*host).is_none_or(|node| node.health != Health::Healthy);
    let silent = volume.moving_to.iter().chain([&volume.node]).find(|host| is_silent(host));
    let reason = volume.reason.as_deref().unwrap_or_default();
    let (tone, problem, why) = match (volume.moving_to, silent, &volume.problem) {
        (Some(_), _, Some(why)) => (Bad, "move is stuck".into(), why.clone()),
        (Some(_), Some(host), None) => {
            let why = format!(
                "{} is out of reach. Bring it back, move the volume elsewhere, or retire that host",
                reading.name_of(*host)
            );
            (Bad, "move is stuck".into(), why)
        }
        (None, _, Some(why)) => (Bad, volume.state.to_string(), why.clone()),
        _ if matches!(volume.state, VolumeState::Quarantined | VolumeState::Unknown) => {
            (Bad, volume.state.to_string(), reason.into())
        }
        _ if let Some(why) = &volume.refusal => (Warning, "move was called off".into(), why.clone()),
        _ => (Warning, "missed a snapshot".into(), volume.snapshot_problem.clone()?),
    };
    Some(
        Concern::about("volume", &volume.name, tone, problem, why)
            .run(format!("volume show {}", volume.name)),
    )
}

/// The jobs of one name that have failed are one concern, under the newest.
fn jobs(reading: &Reading) -> impl Iterator<Item = Concern> {
    let mut failed = BTreeMap::<&str, Vec<&JobInfo>>::new();
    for job in &reading.failed_jobs {
        failed.entry(&job.name).or_default().push(job);
    }
    let why = |job: &JobInfo| format!("{}: {}", job.name, job.reason.as_deref().unwrap_or_default());
    let failed = failed.into_values().filter_map(move |jobs| {
        let (newest, earlier) = jobs.split_last()?;
        let more = if earlier.is_empty() {
            String::new()
        } else {
            format!(". Before it, {} more of that name", earlier.len())
        };
        Some(
            Concern::about("job", newest.id, Bad, "failed", why(newest) + &more)
                .run(format!("job logs {}", newest.id)),
        )
    });
    let waiting = reading.waiting_jobs.iter();
    failed.chain(waiting.map(move |job| {
        Concern::about("job", job.id, Warning, "waits", why(job)).run(format!("job show {}", job.id))
    }))
}
