//! What a part of the ledger is given as it applies a command, and what it gives back.

use super::audit_detail::Detail;
use super::header::ClusterRow;
use crate::api::Event;
use crate::base::{Error, Name, NodeId};
use crate::model::{Blob, Fence, JobId, KindId};

/// One command in progress.
#[derive(Debug)]
pub(crate) struct Step {
    pub actor: String,
    pub time_ms: u64,
    /// As it was when the command began.
    pub cluster: ClusterRow,
    /// The entry is release 1's. Another controller may have applied it with that release, so the rules that came later
    /// must be left out.
    pub of_release_1: bool,
    pub changes: Vec<Change>,
    pub events: Vec<Event>,
    /// For the audit chain.
    pub records: Vec<Record>,
}

#[derive(Debug)]
pub(crate) struct Record {
    pub action: &'static str,
    pub subject: String,
    pub detail: Detail,
    /// The message of a refusal.
    pub words: String,
}

/// What the leader's parts may have to look at again.
#[derive(Debug)]
pub(crate) enum Change {
    /// The peer list or a binding was replaced.
    Peers,
    Node(NodeId),
    Timing,
    Operators,
    Workload(Name),
    /// The text of its config files has changed, with no new revision.
    Reload(Name),
    /// The workload has become the ingress, or ceased to be.
    Ingress(Name),
    /// The host's assignments to volumes may have changed, or it is to retire.
    Volumes(NodeId),
    /// Hosts may have lost their right to a secret that they hold: this one, or any.
    Entitlements(Option<NodeId>),
    /// A package or a signer was revoked.
    Revocations,
    /// The workloads that name this volume may be able to start.
    Volume(Name),
    Job(JobId, KindId),
    Schedule(Name),
    Claim {
        fence: Fence,
        node: NodeId,
    },
    Blob(Blob),
    Instance {
        fence: Fence,
        node: NodeId,
        workload: Name,
        replica: u32,
    },
}

impl Step {
    pub fn new(actor: &str, time_ms: u64, cluster: ClusterRow) -> Self {
        Self {
            actor: actor.into(),
            time_ms,
            cluster,
            of_release_1: false,
            changes: Vec::new(),
            events: Vec::new(),
            records: Vec::new(),
        }
    }

    pub fn record(&mut self, action: &'static str, subject: &str, detail: Detail) {
        self.records.push(Record { action, subject: subject.into(), detail, words: String::new() });
    }

    pub fn refuse(&mut self, subject: &str, error: &Error) {
        let detail = Detail::Refused(error.code().as_str().into());
        self.records.push(Record {
            action: "refuse",
            subject: subject.into(),
            detail,
            words: error.to_string(),
        });
    }
}
