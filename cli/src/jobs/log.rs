//! Prints a job's log: to a file or a pipe as it was written, and to a terminal as text.

use std::io::{self, IsTerminal, Write};

use moorline::{ClaimInfo, ErrorCode, JobHandle, JobId, Result};
use serde_json::json;

use crate::output::{Output, note, printable, was_read};

/// A longer line is passed on in pieces.
const LONGEST_LINE: usize = 64 << 10;

#[derive(Clone, Copy)]
pub enum Sink {
    Stdout,
    Stderr,
    /// One value a line.
    Json(Output),
}

/// Says whether there was anything to print. A host that is out of reach is a warning, unless that leaves nothing to show.
pub async fn print(job: &JobHandle, follow: bool, sink: Sink) -> Result<bool> {
    let mut logs = job.logs().follow(follow);
    let mut pending = Vec::new();
    let mut missed = None;
    let mut last: Option<ClaimInfo> = None;
    while let Some(chunk) = logs.next().await {
        let chunk = match chunk {
            Err(error) if error.code() == ErrorCode::Unreachable => {
                note(format_args!("warning: some of the log is missing: {}", missed.insert(error)));
                continue;
            }
            chunk => chunk?,
        };
        if let Some(before) = last.as_ref().filter(|before| before.fence != chunk.claim.fence) {
            sink.write(job.id(), before, &std::mem::take(&mut pending));
            note(format_args!("job {}: another attempt, on {}", job.id(), chunk.claim.node_name));
        }
        if chunk.missed > 0 {
            pending.extend((!pending.is_empty() || (sink.is_raw() && last.is_some())).then_some(b'\n'));
            sink.write(job.id(), &chunk.claim, &std::mem::take(&mut pending));
            note(format_args!(
                "warning: {} bytes of the log are missing here, since a host keeps only its end",
                chunk.missed
            ));
        }
        pending.extend(chunk.bytes);
        let whole = match sink.is_raw() || pending.len() > LONGEST_LINE && !pending.contains(&b'\n') {
            true => pending.len(),
            false => pending.iter().rposition(|byte| *byte == b'\n').map_or(0, |end| end + 1),
        };
        // Of a bar that redraws itself and ends no line, a follower is shown the last whole state.
        if follow
            && whole == 0
            && let Some(end) =
                pending[..pending.len().saturating_sub(1)].iter().rposition(|byte| *byte == b'\r')
        {
            let drawn: Vec<u8> = pending.drain(..=end).collect();
            let state = drawn.rsplit(|byte| *byte == b'\r').find(|state| !state.is_empty());
            sink.write(job.id(), &chunk.claim, state.unwrap_or_default());
        }
        sink.write(job.id(), last.insert(chunk.claim), pending.drain(..whole).as_slice());
    }
    if let Some(claim) = &last {
        sink.write(job.id(), claim, &pending);
    }
    missed.filter(|_| last.is_none() && !follow).map_or(Ok(last.is_some()), Err)
}

impl Sink {
    fn is_raw(self) -> bool {
        match self {
            Self::Stdout => !io::stdout().is_terminal(),
            Self::Stderr => !io::stderr().is_terminal(),
            Self::Json(_) => false,
        }
    }

    fn write(self, job: JobId, claim: &ClaimInfo, bytes: &[u8]) {
        match self {
            Self::Json(out) => {
                for line in String::from_utf8_lossy(bytes).lines() {
                    out.stream(
                        &json!({"job": job, "fence": claim.fence, "node": claim.node, "line": line}),
                        String::new,
                    );
                }
            }
            _ => self.pass(bytes),
        }
    }

    /// A reader that has gone does not change how the job ends, and so not the exit status either.
    pub fn pass(self, bytes: &[u8]) {
        let text = || {
            String::from_utf8_lossy(bytes)
                .lines()
                .map(|line| printable(line) + "\n")
                .collect::<String>()
                .into_bytes()
        };
        let bytes = if self.is_raw() { bytes } else { &text() };
        match self {
            Self::Stderr => _ = io::stderr().write_all(bytes),
            _ => _ = was_read(io::stdout().write_all(bytes).and_then(|()| io::stdout().flush())),
        }
    }
}
