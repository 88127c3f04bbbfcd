//! What the leader shows of jobs.

use std::collections::BTreeMap;

use super::candidates::Wish;
use super::leader::Leader;
use super::objections::Objections;
use crate::api::{ClaimInfo, JobInfo, JobPhase, JobState, Reply};
use crate::base::{Error, units};
use crate::ledger::{End, JobRow, JobStage, Ledger};
use crate::limits;
use crate::model::{Exit, JobId, KindId, Payload, Refusal};
use crate::placement::Ask;

/// Why each kind's first job waits, worked out once for a view.
type Reasons = BTreeMap<KindId, String>;

impl Leader {
    pub fn job_reply(&self, ledger: &Ledger, id: JobId) -> Result<Reply, Error> {
        let row = ledger.job(id)?;
        Ok(Reply::Job(Box::new((self.job_info(ledger, id, row, &mut Reasons::new()), row.output().cloned()))))
    }

    pub fn jobs(
        &self,
        ledger: &Ledger,
        state: Option<JobState>,
        before: Option<JobId>,
        limit: usize,
    ) -> Vec<JobInfo> {
        let (older, mut reasons) = (..before.unwrap_or(JobId::new(u64::MAX)), Reasons::new());
        let mut ids: Vec<JobId> = match state {
            Some(JobState::Running) => ledger
                .claims
                .values()
                .filter(|claim| claim.stopping.is_none() && older.contains(&claim.job))
                .map(|claim| claim.job)
                .collect(),
            _ => {
                let matching = ledger
                    .jobs
                    .range(older)
                    .rev()
                    .filter(|(_, row)| state.is_none_or(|state| row.state() == state));
                matching.map(|(id, _)| *id).take(limit).collect()
            }
        };
        ids.sort_unstable();
        ids.into_iter()
            .rev()
            .take(limit)
            .map(|id| self.job_info(ledger, id, &ledger.jobs[&id], &mut reasons))
            .collect()
    }

    fn job_info(&self, ledger: &Ledger, id: JobId, row: &JobRow, reasons: &mut Reasons) -> JobInfo {
        let (kind, state, past) = (&ledger.job_kinds[&row.kind], row.state(), row.past.as_deref());
        let (turns, exit) =
            (past.map_or(&[][..], |past| &past.turns), past.and_then(|past| past.exit.as_ref()));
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
            JobStage::Ready => Some(
                reasons.entry(row.kind).or_insert_with(|| self.why_queued(ledger, row.kind)).clone()
                    + &last(),
            ),
            JobStage::Claimed(_) => node
                .filter(|node| !self.fleet.contacts[node].is_heard())
                .map(|_| "its host is out of reach".into()),
            JobStage::Finished { end, .. } => {
                if let End::Failed(why) = &**end {
                    Some(why.clone())
                } else {
                    None
                }
            }
        };
        let phase = |(lap, time): &(_, std::time::Duration)| JobPhase {
            name: ToString::to_string(lap),
            seconds: time.as_secs_f64(),
        };
        let claim = |turn: &crate::ledger::Turn| ClaimInfo {
            fence: turn.fence,
            node: turn.node,
            node_name: ledger.name_of(turn.node).to_string(),
            claimed_ms: turn.claimed_ms,
            ending: turn.ending.clone(),
        };
        JobInfo {
            id,
            name: kind.name.to_string(),
            state,
            attempts: past.map_or(0, |past| past.attempts),
            max_attempts: row.order.attempts.unwrap_or(limits::ATTEMPTS),
            node,
            node_name: node.map(|node| ledger.name_of(node).to_string()),
            exit_code: if let Some(Exit::Code(code)) = exit { Some(*code) } else { None },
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

    fn why_queued(&self, ledger: &Ledger, id: KindId) -> String {
        if self.looks.get() > limits::LOOKS {
            return "`moorline job show` says why it waits".into();
        }
        let kind = &ledger.job_kinds[&id];
        let template = kind.template_for(
            &ledger.jobs[&ledger.next_ready(id, JobId::default()).expect("one is ready")].order,
        );
        let wish = Wish::new(ledger, (&kind.name, &template, kind.priority.level), |other| {
            Some(&self.reconciler.workloads.get(other)?.spread)
        });
        let ask = Ask { kind: Some(id), ..wish.ask(None) };
        let found = Objections::find((ledger, &self.fleet, &self.candidates.engine), &ask, None, None);
        self.looks.update(|looks| looks + found.len());
        let held = self
            .reconciler
            .lines
            .hold_of(id)
            .map(|node| format!("; room is held on {}", ledger.name_of(node)));
        found.sentence() + &held.unwrap_or_default()
    }
}
