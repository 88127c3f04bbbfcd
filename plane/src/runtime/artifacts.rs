//! Fetches what claims need to a host's disk, and collects what they leave there.

use std::collections::BTreeMap;
use std::io::{self, Write};
use std::sync::Arc;
use std::time::Duration;

use futures::{StreamExt, TryStreamExt};
use moorline_kernel::base::NodeId;
use moorline_kernel::model::{Assignment, Fence, JobId, JobResult, Payload, RuntimeKind};
use moorline_kernel::port::{RuntimeCommand, RuntimeEvent, Source};

use super::cache::{Cache, Unpacker};
use super::{ArtifactDirs, Reporter};
use crate::blobs::{self, Sharing};
use crate::client::Plane;
use crate::kernel_io::Inbox;
use crate::mesh::Mesh;
use crate::sys::Task;
use crate::sys::blocking_pool::BlockingPool;
use crate::sys::disk::remove_tree;
use crate::sys::os::{private_dir, private_file};

/// How long a download may get nowhere.
const PATIENCE: Duration = Duration::from_secs(30);

pub(crate) struct Artifacts {
    artifact_dirs: Arc<ArtifactDirs>,
    inbox: Inbox,
    mesh: Mesh,
    plane: Plane,
    tasks: BTreeMap<Fence, Task>,
    cache: Arc<Cache>,
    deletes: BlockingPool,
}

pub(super) fn unusable_output(error: io::Error) -> String {
    format!("its output cannot be used: {error}")
}

impl Artifacts {
    pub fn new(
        artifact_dirs: Arc<ArtifactDirs>,
        inbox: Inbox,
        (mesh, sharing): (Mesh, Arc<Sharing>),
        plane: Plane,
        unpacker: Option<Unpacker>,
    ) -> Self {
        Self {
            cache: Arc::new(Cache::new(artifact_dirs.clone(), sharing, unpacker)),
            artifact_dirs,
            inbox,
            mesh,
            plane,
            tasks: Default::default(),
            deletes: Default::default(),
        }
    }

    pub fn submit(&mut self, host: NodeId, command: RuntimeCommand) {
        let artifact_dirs = self.artifact_dirs.clone();
        let reporter = Reporter { host, inbox: self.inbox.clone() };
        match command {
            RuntimeCommand::Supply { assignment, sources } => self.supply(reporter, assignment, sources),
            RuntimeCommand::Collect { fence, succeeded: false } => {
                reporter.send(RuntimeEvent::Collected { fence, result: Ok(JobResult::default()) })
            }
            RuntimeCommand::Collect { fence, succeeded: true } => {
                self.artifact_dirs.collects.push(move || {
                    let result = artifact_dirs
                        .read_output(fence)
                        .map(|output| JobResult { output, ..JobResult::default() })
                        .map_err(unusable_output);
                    reporter.send(RuntimeEvent::Collected { fence, result });
                });
            }
            RuntimeCommand::Clear { fence } => {
                let deletes = self.deletes.clone();
                let claim = artifact_dirs.claim(fence);
                let delete = move || {
                    if let Err(error) = remove_tree(&claim) {
                        tracing::warn!(%fence, %error, "cannot remove a claim's files");
                    }
                };
                // The deletion is queued behind whatever the download still has to write.
                let clear = move || artifact_dirs.moves.push(move || deletes.push(delete));
                match self.tasks.remove(&fence).filter(|task| !task.0.is_finished()) {
                    None => clear(),
                    Some(mut task) => {
                        _ = tokio::spawn(async move {
                            task.0.abort();
                            let _ = (&mut task.0).await;
                            clear();
                        })
                    }
                }
            }
            RuntimeCommand::Evict(cached) => self.cache.evict(cached, self.deletes.clone()),
            _ => {}
        }
    }

    /// Waits for the deletions that have been ordered.
    pub async fn close(self) {
        self.artifact_dirs.moves.idle().await;
        self.deletes.idle().await;
    }

    fn supply(&mut self, reporter: Reporter, assignment: Assignment, sources: Vec<Source>) {
        let artifact_dirs = self.artifact_dirs.clone();
        let mesh = self.mesh.clone();
        let fence = assignment.fence;
        let cache = self.cache.clone();
        let plane = self.plane.for_instance(fence);
        let supplied = async move {
            if assignment.template.code_blobs().next().is_some() {
                Box::pin(cache.supply(&assignment.template, fence, &sources)).await?;
            }
            let Some(attempt) = &assignment.attempt else { return Ok(()) };

            let fetched = fetch_input(&artifact_dirs, &mesh, fence, &attempt.input, &sources).await;
            fetched.map_err(|error| format!("cannot fetch its input: {error}"))?;
            let Some(jobs) =
                attempt.after.as_ref().filter(|_| assignment.template.runtime == RuntimeKind::Process)
            else {
                return Ok(());
            };
            let fetched = Box::pin(fetch_results(&artifact_dirs, &plane, fence, jobs)).await;
            fetched.map_err(|error| format!("cannot fetch the results that it waited for: {error}"))
        };
        self.tasks.insert(
            fence,
            Task::spawn(
                async move { reporter.send(RuntimeEvent::Supplied { fence, result: supplied.await }) },
            ),
        );
    }
}

/// A process is given the results of the jobs that it waited for as files.
async fn fetch_results(dirs: &ArtifactDirs, plane: &Plane, fence: Fence, jobs: &[JobId]) -> io::Result<()> {
    let fetch = async |(position, job): (usize, JobId)| {
        let dir = dirs.after(fence);
        let create = move || {
            private_dir(&dir)
                .and_then(|()| private_file().truncate(true).open(dir.join(format!("{position:03}"))))
        };
        let file = tokio::fs::File::from_std(dirs.moves.run(create).await?);
        plane.job(job).write_output(file).await.map(drop).map_err(io::Error::other)
    };
    let fetches = Vec::from_iter(jobs.iter().copied().enumerate().map(fetch));
    futures::stream::iter(fetches).buffer_unordered(16).try_collect().await
}

async fn fetch_input(
    dirs: &ArtifactDirs,
    mesh: &Mesh,
    fence: Fence,
    input: &Payload,
    sources: &[Source],
) -> io::Result<()> {
    let claim = dirs.claim(fence);
    let path = dirs.input(fence);
    match input.clone() {
        Payload::Inline(bytes) => {
            let write = move || {
                private_dir(&claim).and_then(|()| private_file().truncate(true).open(path)?.write_all(&bytes))
            };
            dirs.moves.run(write).await
        }
        Payload::Blob(blob) => {
            dirs.moves.run(move || private_dir(&claim)).await?;
            blobs::download(mesh, blob, sources, &path, PATIENCE).await.map(drop)
        }
    }
}
