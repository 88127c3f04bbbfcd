//! What instances and claims need on a host's disk, and what claims leave there.
//!
//! ```text
//! packages/                the cache
//! claims/FENCE/input       MOORLINE_INPUT
//! claims/FENCE/after/000   MOORLINE_AFTER
//! claims/FENCE/output      MOORLINE_OUTPUT
//! ```

use std::collections::BTreeMap;
use std::fs::{self, File};
use std::io::{self, Read, Write};

use std::path::PathBuf;
use std::sync::Arc;
use std::time::Duration;

use futures::{StreamExt, TryStreamExt};
use moorline_kernel::base::{NodeId, units};
use moorline_kernel::limits;
use moorline_kernel::model::{Assignment, Blob, Fence, JobId, JobResult, Payload, RuntimeKind};
use moorline_kernel::port::{Cached, RuntimeCommand, RuntimeEvent, Source};

use super::Reporter;
use super::cache::{Cache, Unpacker};
use crate::blobs::{self, Sharing};
use crate::client::Plane;
use crate::kernel_io::Inbox;
use crate::mesh::Mesh;
use crate::sys::Task;
use crate::sys::blocking_pool::BlockingPool;
use crate::sys::disk::remove_tree;
use crate::sys::os::{self, private_dir, private_file};

/// How long a download may get nowhere.
const PATIENCE: Duration = Duration::from_secs(30);

/// Where those files are.
#[derive(Debug)]
pub(crate) struct ArtifactDirs {
    pub state: PathBuf,

    /// Where outputs are read or written, for processes and for runs inside this one.
    pub collects: BlockingPool,
    /// Where packages and inputs are put in place or set aside, in the order in which the kernel asked.
    pub(super) moves: BlockingPool,
}

pub(crate) struct Artifacts {
    artifact_dirs: Arc<ArtifactDirs>,
    inbox: Inbox,
    mesh: Mesh,
    plane: Plane,
    tasks: BTreeMap<Fence, Task>,
    cache: Arc<Cache>,
    deletes: BlockingPool,
}

impl ArtifactDirs {
    pub fn new(state: PathBuf) -> Self {
        Self { state, collects: BlockingPool::default(), moves: BlockingPool::serial() }
    }

    /// Oldest first. This blocks.
    pub fn packages(&self) -> Vec<Cached> {
        blobs::found_in(&self.state.join("packages"))
            .into_iter()
            .map(|(id, bytes)| Cached { id, bytes })
            .collect()
    }

    pub fn package(&self, Cached { id, bytes }: Cached) -> PathBuf {
        self.state.join(format!("packages/{id}-{bytes}"))
    }

    pub(super) fn claim(&self, fence: Fence) -> PathBuf {
        self.state.join(format!("claims/{fence}"))
    }

    pub fn input(&self, fence: Fence) -> PathBuf {
        self.claim(fence).join("input")
    }

    pub fn after(&self, fence: Fence) -> PathBuf {
        self.claim(fence).join("after")
    }

    pub fn output(&self, fence: Fence) -> PathBuf {
        self.claim(fence).join("output")
    }

    /// A process of another user must not have the node read, for it, a file that it cannot read itself.
    pub fn open_output(&self, fence: Fence) -> io::Result<File> {
        let file = os::open_warily(&self.output(fence))?;
        let meta = file.metadata()?;
        let (owner, _) = os::owner(&fs::metadata(self.claim(fence))?);
        let plain = meta.is_file() && os::owner(&meta).0 == owner;
        plain.then_some(file).ok_or_else(|| io::Error::other("it is not a plain file of the job's own"))
    }

    /// The output of a run inside this process. This blocks.
    pub(super) fn keep_output(&self, fence: Fence, bytes: &[u8]) -> io::Result<Payload> {
        check_size(bytes.len() as u64)?;
        private_dir(&self.claim(fence))?;
        private_file().truncate(true).open(self.output(fence))?.write_all(bytes).map(|()| Payload::of(bytes))
    }

    fn read_output(&self, fence: Fence) -> io::Result<Payload> {
        let mut file = match self.open_output(fence) {
            Err(error) if error.kind() == io::ErrorKind::NotFound => return Ok(Payload::default()),
            opened => opened?,
        };
        let size = check_size(file.metadata()?.len())?;
        let mut bytes = Vec::new();
        if size <= limits::INLINE_BYTES as u64 {
            return file.take(size).read_to_end(&mut bytes).map(|_| Payload::Inline(bytes));
        }
        let mut hasher = blake3::Hasher::new();
        hasher.update_reader((&mut file).take(size))?;
        Ok(Payload::Blob(Blob { digest: hasher.finalize().into(), size: hasher.count() }))
    }

    /// A process is given the results of the jobs that it waited for as files.
    async fn fetch_results(&self, plane: &Plane, fence: Fence, jobs: &[JobId]) -> io::Result<()> {
        let fetch = async |(position, job): (usize, JobId)| {
            let dir = self.after(fence);
            let create = move || {
                private_dir(&dir)
                    .and_then(|()| private_file().truncate(true).open(dir.join(format!("{position:03}"))))
            };
            let file = tokio::fs::File::from_std(self.moves.run(create).await?);
            plane.job(job).write_output(file).await.map(drop).map_err(io::Error::other)
        };
        let fetches = Vec::from_iter(jobs.iter().copied().enumerate().map(fetch));
        futures::stream::iter(fetches).buffer_unordered(16).try_collect().await
    }

    async fn fetch_input(
        &self,
        mesh: &Mesh,
        fence: Fence,
        input: &Payload,
        sources: &[Source],
    ) -> io::Result<()> {
        let claim = self.claim(fence);
        let path = self.input(fence);
        match input.clone() {
            Payload::Inline(bytes) => {
                let write = move || {
                    private_dir(&claim)
                        .and_then(|()| private_file().truncate(true).open(path)?.write_all(&bytes))
                };
                self.moves.run(write).await
            }
            Payload::Blob(blob) => {
                self.moves.run(move || private_dir(&claim)).await?;
                blobs::download(mesh, blob, sources, &path, PATIENCE).await.map(drop)
            }
        }
    }
}

fn check_size(size: u64) -> io::Result<u64> {
    let too_large = || io::Error::other(format!("it is larger than {}", units::size(limits::BLOB_BYTES)));
    (size <= limits::BLOB_BYTES).then_some(size).ok_or_else(too_large)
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

            let fetched = artifact_dirs.fetch_input(&mesh, fence, &attempt.input, &sources).await;
            fetched.map_err(|error| format!("cannot fetch its input: {error}"))?;
            let Some(jobs) =
                attempt.after.as_ref().filter(|_| assignment.template.runtime == RuntimeKind::Process)
            else {
                return Ok(());
            };
            let fetched = Box::pin(artifact_dirs.fetch_results(&plane, fence, jobs)).await;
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
