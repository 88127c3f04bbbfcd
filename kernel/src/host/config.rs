//! How a host is set up, and what its owner is asked.

use std::collections::BTreeMap;
use std::fmt;
use std::sync::Arc;

use crate::api::PackageInfo;
use crate::base::{Addr, NodeId};
use crate::model::{Assignment, Facts, Holdings, JobId, Token};
use crate::port::{Cached, Survivor};

/// What the host's owner is asked about each new assignment. An `Err` is the reason for refusing.
pub type AdmissionHook = Arc<dyn Fn(&Admission<'_>) -> Result<(), String> + Send + Sync>;

/// An assignment that a host is about to accept.
pub struct Admission<'a>(pub(super) &'a Assignment);

impl fmt::Debug for Admission<'_> {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_struct("Admission")
            .field("workload", &self.workload())
            .field("replica", &self.replica())
            .finish_non_exhaustive()
    }
}

impl Admission<'_> {
    /// The name of the workload, or of the job.
    pub fn workload(&self) -> &str {
        &self.0.workload
    }

    /// The replica's number.
    pub fn replica(&self) -> u32 {
        self.0.replica
    }

    /// `process`, `task:NAME`, `job:TYPE`, or the name of the application's own runtime.
    pub fn runtime(&self) -> String {
        self.0.template.runtime.to_string()
    }

    /// The command, or the arguments of a task or another runtime.
    pub fn command(&self) -> &[String] {
        &self.0.template.args
    }

    /// The job, if this is a claim on one.
    pub fn job(&self) -> Option<JobId> {
        self.0.attempt.as_ref().map(|attempt| attempt.job)
    }

    /// The package whose entry point it runs. Its signatures have been checked.
    pub fn package(&self) -> Option<PackageInfo> {
        self.0.template.package.as_deref().map(Into::into)
    }

    /// The image that it runs from, as `NAME@sha256:HEX`. Only the bytes of its layers are checked on this host, and not that
    /// name.
    pub fn image(&self) -> Option<String> {
        self.0.template.image().map(|image| image.full_name())
    }

    /// The environment variables that the workload sets.
    pub fn env(&self) -> &BTreeMap<String, String> {
        &self.0.template.env
    }
}

#[derive(Clone)]
pub struct HostConfig {
    pub facts: Facts,
    /// The controllers to obey, with addresses to dial. If empty, those named last time.
    pub controllers: Vec<(NodeId, Option<Addr>)>,
    /// It looks for other nodes, and so also dials the controllers that it learns of.
    pub discovers: bool,
    pub token: Option<Token>,
    /// Its owner chose the name in `facts`, which then outranks an invitation's.
    pub named: bool,
    pub admit: Option<AdmissionHook>,
    pub survivors: Vec<Survivor>,
    /// The packages on its disk, oldest first.
    pub packages: Vec<Cached>,
    /// The volumes and snapshots on its disk.
    pub holdings: Holdings,
}

impl fmt::Debug for HostConfig {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_struct("HostConfig").field("facts", &self.facts).finish_non_exhaustive()
    }
}
