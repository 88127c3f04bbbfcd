//! The cluster as it was at one time. All browsers share one reading.

use std::time::Instant;

use moorline::{
    AuditRecord, CutoverInfo, InstanceInfo, JobInfo, JobState, NodeId, NodeInfo, PeerInfo, Plane, QueueInfo,
    Result, ScheduleInfo, SecretInfo, StateInfo, VolumeInfo, WorkloadInfo,
};

/// Of each, the newest are kept.
const FAILED_JOBS: usize = 200;
const AUDIT_RECORDS: usize = 5_000;

pub struct Reading {
    /// When the first question was asked. No part of it is older.
    pub began: Instant,
    /// Otherwise it is one controller's copy of the ledger, which says nothing of how the hosts and their work are.
    pub is_confirmed: bool,
    pub nodes: Vec<NodeInfo>,
    pub peers: Vec<PeerInfo>,
    pub workloads: Vec<WorkloadInfo>,
    pub instances: Vec<InstanceInfo>,
    pub queue: QueueInfo,
    pub waiting_jobs: Vec<JobInfo>,
    pub failed_jobs: Vec<JobInfo>,
    pub schedules: Vec<ScheduleInfo>,
    pub states: Vec<StateInfo>,
    pub secrets: Vec<SecretInfo>,
    pub volumes: Vec<VolumeInfo>,
    pub cutovers: Vec<CutoverInfo>,
    pub audit: Vec<AuditRecord>,
}

impl Reading {
    /// Only the audit records that the `earlier` reading lacks are asked for.
    pub async fn take(plane: &Plane, is_confirmed: bool, earlier: Option<&Self>) -> Result<Self> {
        let began = Instant::now();
        let plane = if is_confirmed { plane.clone() } else { plane.stale() };
        let known = earlier.map_or(&[][..], |earlier| &earlier.audit);
        // The last one is asked for again, since a restore from a backup begins another chain.
        let overlap = known.last().map_or(0, |last| last.seq - 1);
        let (nodes, peers, workloads, instances, queue, waiting_jobs, failed_jobs) = tokio::try_join!(
            plane.nodes(),
            plane.peers(),
            plane.workloads(),
            plane.instances(None),
            plane.queue().into_future(),
            plane.waiting_jobs(),
            plane.jobs().state(JobState::Failed).limit(FAILED_JOBS).into_future(),
        )?;
        let (schedules, states, secrets, volumes, cutovers, mut audit) = tokio::try_join!(
            plane.schedules(),
            plane.states(),
            plane.secrets(),
            plane.volumes(),
            plane.cutovers(),
            plane.audit(overlap),
        )?;
        match known.split_last() {
            Some((last, older)) if audit.first() == Some(last) => {
                drop(audit.splice(..0, older.iter().cloned()))
            }
            Some(_) => audit = plane.audit(0).await?,
            None => {}
        }
        audit.drain(..audit.len().saturating_sub(AUDIT_RECORDS));
        Ok(Self {
            began,
            is_confirmed,
            nodes,
            peers,
            workloads,
            instances,
            queue,
            waiting_jobs,
            failed_jobs,
            schedules,
            states,
            secrets,
            volumes,
            cutovers,
            audit,
        })
    }

    pub fn node(&self, id: NodeId) -> Option<&NodeInfo> {
        self.nodes.iter().find(|node| node.id == id)
    }

    pub fn name_of(&self, id: NodeId) -> String {
        self.node(id).map_or_else(|| id.to_string(), |node| node.name.clone())
    }
}
