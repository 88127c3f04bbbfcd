//! The part of a [`Context`] that is about a job.

use moorline_kernel::base::{Error, ErrorCode, Name};
use moorline_kernel::limits;
use moorline_kernel::model::{Attempt, AttemptPhase, Blob, JobId, JobResult, Payload, Retry};
use moorline_kernel::port::RuntimeEvent;
use tokio::time::Instant;

use super::context::{Context, RunOutput};
use crate::client::JobHandle;
use crate::client::json;
use crate::runtime::Reporter;
use crate::runtime::artifacts::unusable_output;
use crate::sys::{blocking, io_error};

/// A part of a job that is being timed, until this is dropped.
#[derive(Debug)]
#[must_use = "the span ends when this is dropped"]
pub struct JobSpan {
    context: Context,
    phase: AttemptPhase,
    began: Instant,
    _span: Option<tracing::Span>,
}

impl Context {
    fn claim(&self) -> Option<&Attempt> {
        self.0.launch.assignment.attempt.as_deref()
    }

    /// The job, if this is an attempt at one. [`workload`](Self::workload) is then the job's name, and
    /// [`fence`](Self::fence) the claim's token.
    pub fn job(&self) -> Option<JobId> {
        self.claim().map(|attempt| attempt.job)
    }

    /// The number of this attempt at the job, from 1. One that cost nothing does not count. An instance has 0.
    pub fn attempt(&self) -> u32 {
        self.claim().map_or(0, |attempt| attempt.number)
    }

    /// The job's input, which a handler is given as its argument. Dropping the future does nothing.
    pub async fn input(&self) -> Result<Vec<u8>, Error> {
        match (self.claim().map(|attempt| &attempt.input), &self.0.around.artifact_dirs) {
            (None, _) => Ok(Vec::new()),
            (Some(Payload::Inline(bytes)), _) => Ok(bytes.clone()),
            (Some(Payload::Blob(_)), Some(artifact_dirs)) => {
                let path = artifact_dirs.input(self.fence());
                blocking(move || std::fs::read(path)).await.map_err(io_error("cannot read the input"))
            }
            (Some(Payload::Blob(blob)), None) => {
                let bytes = self.0.around.simulator.as_ref().and_then(|simulator| simulator.read(*blob));
                bytes.map(|bytes| bytes.to_vec()).ok_or_else(|| ErrorCode::Limit.with(crate::blobs::NO_BLOBS))
            }
        }
    }

    /// The jobs that this one [waited for](crate::Job::after), in that order. They have all succeeded, and their results are kept
    /// until this one has finished.
    pub fn after(&self) -> Vec<JobHandle> {
        let plane = self.plane();
        self.claim()
            .into_iter()
            .flat_map(|attempt| attempt.after.iter().flatten())
            .map(|id| plane.job(*id))
            .collect()
    }

    /// The time of the job's slot, in milliseconds since 1970, if a [schedule](crate::Schedule) made it.
    pub fn scheduled_ms(&self) -> Option<u64> {
        self.claim()?.scheduled_ms
    }

    /// Says how far the job has come, for [`JobHandle::progress`]. The latest is passed on ten times a second, and is not stored.
    /// Fails with `limit` if it is over 1 KiB as JSON, and with `invalid` if it cannot be written so or this is no job.
    pub fn progress(&self, progress: &impl serde::Serialize) -> Result<(), Error> {
        self.job().ok_or_else(|| ErrorCode::Invalid.with("only a job has progress"))?;
        let unwritable =
            |error| ErrorCode::Invalid.with(format!("the progress cannot be written as JSON: {error}"));
        let json = String::from_utf8(json::encode(progress).map_err(unwritable)?).expect("JSON is text");
        if json.len() > limits::PROGRESS_BYTES {
            return Err(ErrorCode::Limit
                .with(format!("progress takes at most {} bytes as JSON", limits::PROGRESS_BYTES)));
        }
        let reporter = Reporter { host: self.node(), inbox: self.0.around.inbox.clone() };
        self.0.progress.get_or_init(Default::default).report(
            &self.0.runtime,
            reporter,
            self.0.launch.run,
            json,
        );
        Ok(())
    }

    /// Sets the job's output, which counts if the run succeeds. A handler returns its own instead.
    pub fn set_output(&self, bytes: impl Into<Vec<u8>>) {
        self.0.run_output.lock().get_or_insert_default().output = bytes.into();
    }

    pub(crate) fn set_retry(&self, retry: Retry) {
        self.0.run_output.lock().get_or_insert_default().result.retry = retry;
    }

    /// Times a part of the job, for [`JobInfo::phases`](crate::JobInfo::phases) and as a `tracing` span called `phase`.
    ///
    /// A name is cut to 63 letters, digits, `-`, `_` and `.`. Spans of one name add up. After 16 names, the rest add up
    /// as `other`.
    pub fn span(&self, name: &str) -> JobSpan {
        let phase = self
            .0
            .run_output
            .lock()
            .get_or_insert_default()
            .result
            .add_phase(AttemptPhase::Own(Name::lossy(name)), Default::default());
        JobSpan {
            context: self.clone(),
            _span: self.job().map(|job| phase.span(job)),
            phase,
            began: Instant::now(),
        }
    }

    /// Answers `Collect`.
    pub(super) fn collect(&self, reporter: &Reporter, succeeded: bool) {
        let RunOutput { result, output } = *self.0.run_output.lock().take().unwrap_or_default();
        let fence = self.fence();
        let collected = move |output: Result<Payload, String>| RuntimeEvent::Collected {
            fence,
            result: output.map(|output| JobResult { output, ..result }),
        };
        match &self.0.around.artifact_dirs {
            _ if !succeeded => reporter.send(collected(Ok(Payload::default()))),
            _ if output.len() <= limits::INLINE_BYTES => {
                reporter.send(collected(Ok(Payload::Inline(output))))
            }
            None if let Some(simulator) = &self.0.around.simulator => {
                let blob = Blob { digest: blake3::hash(&output).into(), size: output.len() as u64 };
                simulator.keep_output(fence, blob, output);
                reporter.send(collected(Ok(Payload::Blob(blob))))
            }
            None => reporter.send(collected(Err(crate::blobs::NO_BLOBS.into()))),
            Some(artifact_dirs) => {
                let reporter = reporter.clone();
                let shared = artifact_dirs.clone();
                artifact_dirs.collects.push(move || {
                    reporter.send(collected(shared.keep_output(fence, &output).map_err(unusable_output)))
                });
            }
        }
    }
}

impl Drop for JobSpan {
    fn drop(&mut self) {
        self.context
            .0
            .run_output
            .lock()
            .get_or_insert_default()
            .result
            .add_phase(self.phase.clone(), self.began.elapsed());
    }
}
