//! The end of a log, with a mark wherever something is left out or a run begins.

use std::collections::BTreeSet;
use std::fmt::Display;

use moorline::{ClaimInfo, Error, ErrorCode, JobId, LogLine, Logs, Plane, Result};
use serde::Serialize;

use crate::output::{date, printable, size};

const LINES: usize = 500;
const LINE_CHARS: usize = 2_000;
/// Of each attempt at a job.
const JOB_BYTES: u64 = 64 << 10;

#[derive(Serialize)]
pub struct Line {
    /// The same from one request to the next.
    key: String,
    /// Whose line it is, and when it was written. A mark has none.
    source: Option<String>,
    text: String,
}

impl Line {
    fn written(key: String, source: String, text: &str) -> Self {
        let text = match text.char_indices().nth(LINE_CHARS) {
            Some((end, _)) => format!("{} … [{} more bytes are cut]", &text[..end], text.len() - end),
            None => text.into(),
        };
        Self { key, source: Some(source), text: printable(&text) }
    }

    fn mark(key: impl Display, text: impl Display) -> Self {
        Self { key: format!("mark {key}"), source: None, text: printable(&text.to_string()) }
    }
}

/// `of` is the address of a workload's view, or of a job's.
pub async fn read(plane: &Plane, of: &str) -> Result<Vec<Line>> {
    match of.split_once('/') {
        Some(("workload", instance)) => of_workload(plane, instance).await,
        Some(("job", id)) => of_job(plane, id.parse()?).await,
        _ => Err(Error::new(ErrorCode::NotFound, "there is no such log")),
    }
}

async fn of_workload(plane: &Plane, instance: &str) -> Result<Vec<Line>> {
    let (workload, replica) = crate::exec::instance(instance)?;
    let mut logs = replica.into_iter().fold(plane.logs(workload).tail(LINES + 1), Logs::replica);
    let mut written = Vec::new();
    let mut lines = Vec::new();
    while let Some(line) = logs.next().await {
        match line {
            Ok(line) => written.push(line),
            Err(error) if error.code() == ErrorCode::Unreachable => lines.push(Line::mark(&error, &error)),
            Err(error) => return Err(error),
        }
    }
    let is_cut = written.len() > LINES;
    if is_cut {
        written.remove(0);
        lines.push(Line::mark(
            "cut",
            format_args!("earlier lines are cut; `moorline logs {instance}` has all that the hosts keep"),
        ));
    }
    let mut seen = BTreeSet::new();
    for LogLine { workload, replica, fence, line, time_ms, offset, starts_run, .. } in written {
        let key = format!("{fence} {offset}");
        let time = time_ms.map(date).unwrap_or_default();
        let is_first = seen.insert(fence);
        if starts_run {
            lines.push(Line::mark(&key, format_args!("{workload}/{replica}: a run began, {time}")));
        } else if is_first && offset > 0 && !is_cut {
            lines.push(Line::mark(
                &key,
                format_args!("{workload}/{replica}: its host has cut the first {}", size(offset)),
            ));
        }
        lines.push(Line::written(
            key,
            format!("{} {workload}/{replica}", time.get(11..19).unwrap_or_default()),
            &line,
        ));
    }
    Ok(lines)
}

async fn of_job(plane: &Plane, id: JobId) -> Result<Vec<Line>> {
    let mut logs = plane.job(id).logs().tail_bytes(JOB_BYTES);
    let mut lines = Vec::new();
    // Each is a stretch of one attempt with nothing missing, and where it begins.
    let mut stretches: Vec<(ClaimInfo, u64, Vec<u8>)> = Vec::new();
    while let Some(chunk) = logs.next().await {
        let chunk = match chunk {
            Err(error) if error.code() == ErrorCode::Unreachable => {
                lines.push(Line::mark(&error, &error));
                continue;
            }
            chunk => chunk?,
        };
        match stretches.last_mut().filter(|(claim, ..)| claim.fence == chunk.claim.fence) {
            Some((.., bytes)) if chunk.missed == 0 => bytes.extend(chunk.bytes),
            Some((_, start, bytes)) => {
                *start += bytes.len() as u64 + chunk.missed;
                *bytes = chunk.bytes;
            }
            None => stretches.push((chunk.claim, chunk.missed, chunk.bytes)),
        }
    }
    for (claim, start, bytes) in stretches {
        let fence = claim.fence;
        lines.push(Line::mark(
            fence,
            format_args!("a run began on {}, {}", claim.node_name, date(claim.claimed_ms)),
        ));
        let written = Vec::from_iter(bytes.split_inclusive(|byte| *byte == b'\n'));
        // After a cut, the first line is only a part of one.
        let (cut, kept) = written
            .split_at(written.len().saturating_sub(LINES).max(usize::from(start > 0 && written.len() > 1)));
        let mut offset = start + cut.iter().map(|line| line.len() as u64).sum::<u64>();
        if offset > 0 {
            let text = format!(
                "the first {} are cut; `moorline job logs {id}` has all that the host keeps",
                size(offset)
            );
            lines.push(Line::mark(format_args!("{fence} cut"), text));
        }
        for line in kept {
            let text = String::from_utf8_lossy(line);
            lines.push(Line::written(
                format!("{fence} {offset}"),
                String::new(),
                text.trim_end_matches(['\n', '\r']),
            ));
            offset += line.len() as u64;
        }
    }
    Ok(lines)
}
