//! Calls about jobs, and what the leader shows of them.

use std::collections::{BTreeMap, BTreeSet};
use std::time::Duration;

use super::rows::{End, JobCommand, JobRow, JobStage, Turn};
use super::state::Jobs;
use crate::api::{ClaimInfo, JobInfo, JobPhase, JobRequest, JobState, Reply};
use crate::base::{Error, ErrorCode, NodeId, clip, units};
use crate::cluster::Handling::{self, Answer, Final, Propose};
use crate::cluster::{ClusterRow, Fleet, Nodes};
use crate::limits;
use crate::model::{Exit, Fence, JobId, KindId, Payload, Refusal, Submission};

/// Jobs in one answer.
const PAGE: usize = 1_000;

/// Why each kind's first job waits, worked out once for a view.
type Reasons = BTreeMap<KindId, String>;

pub(crate) struct JobView<'a> {
    pub cluster: &'a ClusterRow,
    pub nodes: &'a Nodes,
    pub jobs: &'a Jobs,
    /// How many blobs there are, and their bytes.
    pub blob_totals: (u64, u64),
    pub fleet: &'a Fleet,
    /// Why the first job of a kind has no host.
    pub why_queued: &'a dyn Fn(KindId) -> String,
}

impl JobView<'_> {
    /// `Await` is answered as `Show` is. The leader, which can wait, does not pass on one for an unfinished job.
    pub fn handle(&self, request: JobRequest) -> Result<Handling<JobCommand>, Error> {
        let command = match request {
            JobRequest::Submit(batch) => {
                Submission::validate_all(&batch).map(|()| JobCommand::Submit(batch))?
            }
            JobRequest::Cancel(id) => JobCommand::Cancel(id),
            JobRequest::SetLimits { capacity, keep, keep_for } => {
                if capacity.into_iter().chain(keep).any(|count| !(1..=limits::JOBS_MOST).contains(&count)) {
                    return Err(ErrorCode::Invalid
                        .with(format!("a limit on jobs is from 1 to {}", limits::JOBS_MOST)));
                } else if keep_for
                    .is_some_and(|time| !(Duration::from_secs(1)..=limits::DURATION).contains(&time))
                {
                    return Err(ErrorCode::Invalid.with("finished jobs are kept for 1s to 365d"));
                }
                JobCommand::SetLimits { capacity, keep, keep_for }
            }
            // No later leader can change what has finished.
            JobRequest::Show(id) | JobRequest::Await(id)
                if self.jobs.find(self.cluster, id)?.end().is_some() =>
            {
                return self.reply(id).map(Final);
            }

            JobRequest::Show(id) | JobRequest::Await(id) => return self.reply(id).map(Answer),
            JobRequest::List { state, before, limit, matching } => {
                let words = clip(matching.as_deref().unwrap_or_default(), limits::TEXT_BYTES);
                let words = Vec::from_iter(words.split_whitespace());
                return Ok(Answer(Reply::Jobs(self.list(state, before, limit.min(PAGE), &words))));
            }
            JobRequest::Waiting => return Ok(Answer(Reply::Jobs(self.waiting()))),
            JobRequest::Logs { .. } => unreachable!("the claim's host is asked"),
            JobRequest::Queue => return Ok(Answer(Reply::Queue(self.jobs.queue_info(self.blob_totals)))),
        };
        Ok(Propose(command))
    }

    /// The host that has the logs of one of the job's claims.
    pub fn host_of(&self, job: JobId, fence: Fence) -> Result<NodeId, Error> {
        let mut turns = self.jobs.find(self.cluster, job)?.past.iter().flat_map(|past| &past.turns);
        let missing = || ErrorCode::NotFound.with(format!("job {job} has no claim {fence}"));
        turns.find(|turn| turn.fence == fence).map(|turn| turn.node).ok_or_else(missing)
    }

    pub fn reply(&self, id: JobId) -> Result<Reply, Error> {
        let row = self.jobs.find(self.cluster, id)?;
        Ok(Reply::Job(Box::new((self.info(id, row, &mut Reasons::new()), row.output().cloned()))))
    }

    fn waiting(&self) -> Vec<JobInfo> {
        let firsts =
            self.jobs.live_kinds().filter_map(|(kind, _)| self.jobs.next_ready(kind, JobId::default()));
        let mut reasons = Reasons::new();
        BTreeSet::from_iter(firsts)
            .into_iter()
            .take(PAGE)
            .map(|id| self.info(id, &self.jobs[&id], &mut reasons))
            .collect()
    }

    fn matches(&self, id: JobId, row: &JobRow, words: &[&str]) -> bool {
        words.iter().all(|word| {
            let has = |text: &str| {
                text.as_bytes().windows(word.len()).any(|part| part.eq_ignore_ascii_case(word.as_bytes()))
            };
            word.parse() == Ok(id.get())
                || has(&self.jobs.kinds()[&row.kind].name)
                || row.order.args.iter().chain(&row.order.key).any(|text| has(text))
                || matches!(row.end(), Some(End::Failed(why)) if has(why))
        })
    }

    fn list(
        &self,
        state: Option<JobState>,
        before: Option<JobId>,
        limit: usize,
        words: &[&str],
    ) -> Vec<JobInfo> {
        let older = ..before.unwrap_or(JobId::new(u64::MAX));
        let mut reasons = Reasons::new();
        let mut ids: Vec<JobId> = match state {
            Some(JobState::Running) => self
                .jobs
                .claims()
                .values()
                .filter(|claim| claim.stopping.is_none() && older.contains(&claim.job))
                .map(|claim| claim.job)
                .filter(|id| self.matches(*id, &self.jobs[id], words))
                .collect(),
            _ => {
                let matching = self.jobs.range(older).rev().filter(|(id, row)| {
                    state.is_none_or(|state| row.state() == state) && self.matches(**id, row, words)
                });
                matching.map(|(id, _)| *id).take(limit).collect()
            }
        };
        ids.sort_unstable();
        ids.into_iter().rev().take(limit).map(|id| self.info(id, &self.jobs[&id], &mut reasons)).collect()
    }

    fn info(&self, id: JobId, row: &JobRow, reasons: &mut Reasons) -> JobInfo {
        let kind = &self.jobs.kinds()[&row.kind];
        let state = row.state();
        let past = row.past.as_deref();
        let turns = past.map_or(&[][..], |past| &past.turns);
        let exit = past.and_then(|past| past.exit.as_ref());
        let node = turns.last().map(|turn| turn.node).filter(|_| state != JobState::Queued);
        let refusal = past
            .and_then(|past| past.refusal.as_ref())
            .filter(|refusal| !matches!(refusal, Refusal::Withheld(_)));
        let refusal = refusal.map(|refusal| format!("; it was refused: {refusal}"));
        let last = || {
            refusal
                .or_else(|| Some(format!("; last attempt: {}", turns.last()?.ending.as_ref()?)))
                .unwrap_or_default()
        };
        let reason = match &row.stage {
            JobStage::Delayed { wait, .. } => {
                Some(format!("it waits for {}{}", units::duration(*wait), last()))
            }
            JobStage::Ready => {
                Some(reasons.entry(row.kind).or_insert_with(|| (self.why_queued)(row.kind)).clone() + &last())
            }
            JobStage::Blocked(left) => {
                let first = row.order.after().iter().find(|other| self.jobs[other].end().is_none());
                let more = if *left > 1 { format!(" and {} more", left - 1) } else { String::new() };
                first.map(|other| format!("it waits for job {other}{more}"))
            }
            JobStage::Claimed(_) => {
                node.filter(|node| !self.fleet[node].is_heard()).map(|_| "its host is out of reach".into())
            }
            JobStage::Finished { end, .. } => {
                if let End::Failed(why) = &**end {
                    Some(why.clone())
                } else {
                    None
                }
            }
        };
        let phase = |(phase, time): &(_, std::time::Duration)| JobPhase {
            name: ToString::to_string(phase),
            seconds: time.as_secs_f64(),
        };
        let claim = |turn: &Turn| ClaimInfo {
            fence: turn.fence,
            node: turn.node,
            node_name: self.nodes.name_of(turn.node).to_string(),
            claimed_ms: turn.claimed_ms,
            ending: turn.ending.clone(),
        };
        let progress = match row.stage {
            JobStage::Claimed(fence) => {
                node.and_then(|node| self.fleet[&node].observed(fence)?.0.progress.as_ref())
            }
            _ => None,
        };
        JobInfo {
            after: row.order.after().to_vec(),
            parent: row.order.submitter().and_then(|submitter| submitter.job),
            scheduled_ms: row.order.slot().map(|(_, slot)| *slot),
            progress: progress.and_then(|json| serde_json::from_str(json).ok()),
            id,
            name: kind.name.to_string(),
            state,
            attempts: past.map_or(0, |past| past.attempts),
            max_attempts: row.order.attempts.unwrap_or(limits::ATTEMPTS),
            node,
            node_name: node.map(|node| self.nodes.name_of(node).to_string()),
            exit_code: if let Some(Exit::Code(code) | Exit::Denied(code)) = exit {
                Some(*code)
            } else {
                None
            },
            signal: if let Some(Exit::Signal(signal)) = exit { Some(*signal) } else { None },
            reason,
            runtime: kind.template.runtime.to_string(),
            command: row.order.args.clone(),
            package: kind.template.package.as_ref().map(|package| package.head.id().to_string()),
            priority: kind.priority.level,
            key: row.order.key.clone(),
            actor: row.actor.to_string(),
            submitted_ms: row.submitted_ms,
            finished_ms: if let JobStage::Finished { at_ms, .. } = row.stage { Some(at_ms) } else { None },
            output_bytes: row.output().map(Payload::size),
            phases: past.into_iter().flat_map(|past| &past.phases).map(phase).collect(),
            claims: turns[turns.len().saturating_sub(limits::JOB_HISTORY)..].iter().map(claim).collect(),
        }
    }
}
