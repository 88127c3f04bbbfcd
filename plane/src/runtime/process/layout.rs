//! Where processes live in the state directory.
//!
//! ```text
//! instances/FENCE/home         working directory and HOME, deleted when the instance is over
//! instances/FENCE/given        a container's config files and secrets; its home holds what it changes of its image
//! instances/FENCE/tmp          what a confined process has for /tmp, emptied before each run
//! instances/FENCE/keeper.sock  the keeper's socket
//! instances/FENCE/exit         how the last run ended
//! instances/FENCE/ingress      the gateway's URL and credential, while the workload is the ingress
//! instances/FENCE/secret.NAME  a secret that is delivered as a file
//! logs/FENCE/                  output, kept as long as the ledger remembers the instance
//! cache/WORKLOAD/              MOORLINE_CACHE
//! cache/NAME@jobs/             the same, for the jobs of that name
//! owners/VOLUME                who had a volume before a workload's own uid did
//! ```

use std::path::{Path, PathBuf};
use std::sync::Arc;

use moorline_kernel::model::{Assignment, Fence};

use crate::runtime::ArtifactDirs;

pub(super) const JOBS: &str = "@jobs";

#[derive(Clone, Debug)]
pub(super) struct Layout(Arc<ArtifactDirs>);

impl Layout {
    pub fn new(state: PathBuf) -> Self {
        Self(Arc::new(ArtifactDirs::new(state)))
    }

    pub fn state(&self) -> &Path {
        &self.0.state
    }

    pub fn artifacts(&self) -> &ArtifactDirs {
        &self.0
    }

    pub fn instance(&self, fence: Fence) -> PathBuf {
        self.state().join(format!("instances/{fence}"))
    }

    pub fn home(&self, fence: Fence) -> PathBuf {
        self.instance(fence).join("home")
    }

    pub fn tmp(&self, fence: Fence) -> PathBuf {
        self.instance(fence).join("tmp")
    }

    pub fn given(&self, fence: Fence) -> PathBuf {
        self.instance(fence).join("given")
    }

    pub fn ingress(&self, fence: Fence) -> PathBuf {
        self.instance(fence).join("ingress")
    }

    pub fn secret(&self, fence: Fence, variable: &str) -> PathBuf {
        self.instance(fence).join(format!("secret.{variable}"))
    }

    pub fn logs(&self, fence: Fence) -> PathBuf {
        self.state().join(format!("logs/{fence}"))
    }

    /// Names its cache and its uid. A job gets nothing of a workload's by having its name.
    pub fn key_of(assignment: &Assignment) -> String {
        format!("{}{}", assignment.workload, if assignment.attempt.is_some() { JOBS } else { "" })
    }

    pub fn cache(&self, key: &str) -> PathBuf {
        self.state().join("cache").join(key)
    }

    pub fn cache_of(&self, assignment: &Assignment) -> PathBuf {
        self.cache(&Self::key_of(assignment))
    }

    pub fn package(&self, assignment: &Assignment) -> Option<PathBuf> {
        Some(self.0.package(assignment.template.package.as_deref()?.into()))
    }

    /// Where a job has its input and its output.
    pub fn claim(&self, assignment: &Assignment) -> Option<PathBuf> {
        assignment.attempt.as_ref().map(|_| self.0.claim(assignment.fence))
    }

    /// `None` for a directory that was adopted.
    pub fn former_owner(&self, volume: &Path) -> Option<PathBuf> {
        Some(self.state().join("owners").join(volume.strip_prefix(self.state().join("volumes")).ok()?))
    }
}
