//! The watched peer file: applied when it changes, and edited by `peers add` and `remove`.

use std::fs;

use std::path::{Path, PathBuf};
use std::sync::Arc;
use std::time::Duration;

use moorline_kernel::api::{Event, Reply, Request};
use moorline_kernel::base::{Error, ErrorCode};
use moorline_kernel::model::PeerList;
use tokio::sync::Mutex;

use super::peer_edit::{self, Edit};
use super::peer_file;
use super::text::Text;
use crate::kernel_io::Caller;
use crate::sys::disk::replace_file;
use crate::sys::os;
use crate::sys::{blocking, io_error};

/// A file counts only once two looks this far apart find it the same, so that half of one that is
/// being written is not taken for a shorter list.
const LOOK_EVERY: Duration = Duration::from_millis(250);

#[derive(Debug)]
pub(crate) struct PeerWatch {
    path: PathBuf,
    caller: Caller,
    /// The state of the file that was last dealt with. Held from reading to proposing, so that lists
    /// reach the ledger in the order in which they were read.
    handled: Mutex<Option<Stamp>>,
    /// The state of the file whose list the leader last took.
    applied: parking_lot::Mutex<Option<Stamp>>,
    /// The state of the file whose list the leader holds back, and why.
    held: parking_lot::Mutex<Option<(Stamp, Error)>>,
}

/// Changes whenever the file does. Inside is nothing while the file is missing.
#[derive(Clone, Copy, Debug, PartialEq)]
struct Stamp(Option<(u64, u64, (i64, i64))>);

/// This blocks.
fn stamp(path: &Path) -> Stamp {
    Stamp(fs::metadata(path).ok().map(|file| (os::file_id(&file).1, file.len(), os::changed(&file))))
}

impl PeerWatch {
    pub fn new(path: PathBuf, caller: Caller) -> Arc<Self> {
        Arc::new(Self {
            path,
            caller,
            handled: Mutex::new(None),
            held: Default::default(),
            applied: Default::default(),
        })
    }

    pub fn path(&self) -> &Path {
        &self.path
    }

    /// Refuses a file that has entries and is wrong.
    pub fn precheck(path: &Path) -> Result<(), Error> {
        match Text::read(path) {
            Ok(text) if text.content().next().is_some() => peer_file::parse(&text).map(drop),
            _ => Ok(()),
        }
    }

    async fn stamp(&self) -> Stamp {
        let path = self.path.clone();
        blocking(move || stamp(&path)).await
    }

    pub async fn run(self: Arc<Self>) {
        let mut last = None;
        loop {
            tokio::time::sleep(LOOK_EVERY).await;
            let now = self.stamp().await;
            if last.replace(now) == Some(now) {
                self.apply(now).await;
            }
        }
    }

    /// Applies the file as it is, and returns the task that waits for its peers.
    pub async fn apply_now(self: &Arc<Self>) -> Option<tokio::task::JoinHandle<()>> {
        self.apply(self.stamp().await).await
    }

    async fn apply(self: &Arc<Self>, seen: Stamp) -> Option<tokio::task::JoinHandle<()>> {
        let mut handled = self.handled.lock().await;
        if *handled == Some(seen) {
            return None;
        }
        let path = self.path.clone();
        let list = blocking(move || peer_file::parse(&Text::read(&path)?)).await;
        if self.stamp().await != seen {
            return None;
        }
        *handled = Some(seen);
        let list = list.map_err(|error| self.report(error)).ok()?;
        // Not awaited here: a demotion in the next version of the file must not wait for these dials.
        let reply = self.caller.call("peer file", sync(&list, false));
        let watch = self.clone();
        Some(tokio::spawn(async move {
            let reply = reply.await;
            if reply.is_ok() {
                *watch.applied.lock() = Some(seen);
                watch.held.lock().take_if(|(held, _)| *held == seen);
            }
            match reply {
                Ok(Reply::Synced(report)) => {
                    for warning in &report.warnings {
                        tracing::warn!("{warning}");
                    }
                    tracing::info!(
                        changes = report.changes.len(),
                        failed = report.failed.len(),
                        "applied the peer file"
                    );
                }
                Ok(_) => tracing::info!("the peer file has nothing new to apply"),
                Err(error) if error.code() == ErrorCode::Conflict => {
                    let before = watch.held.lock().replace((seen, error.clone()));
                    if before.is_none_or(|(held, _)| held != seen) {
                        watch.report(error);
                    }
                    // A host in it may yet answer, and a new leader has to hear of it.
                    watch.handled.lock().await.take_if(|handled| *handled == seen);
                }
                Err(error)
                    if matches!(
                        error.code(),
                        ErrorCode::NoQuorum
                            | ErrorCode::NotController
                            | ErrorCode::Unconfirmed
                            | ErrorCode::Busy
                            | ErrorCode::Io
                    ) =>
                {
                    tokio::time::sleep(LOOK_EVERY * 3).await;
                    *watch.handled.lock().await = None;
                }
                Err(error) if error.code() != ErrorCode::NotRunning => watch.report(error),
                Err(_) => {}
            }
        }))
    }

    fn report(&self, error: Error) {
        tracing::warn!("the peer file cannot be used, so nothing has changed: {error}");
        self.caller.emit(Event::problem(self.path.display().to_string(), error));
    }

    /// Edits the file, and then applies all of it. A list in it that has yet to be applied goes through the leader's
    /// check first, or the edit would carry an accident past that.
    pub async fn edit(&self, actor: &str, edit: Edit) -> Result<Reply, Error> {
        let mut handled = self.handled.lock().await;
        let now = self.stamp().await;
        if let Some((_, why)) = self.held.lock().as_ref().filter(|(held, _)| *held == now) {
            return Err(why.clone());
        }
        if self.applied.lock().is_none_or(|applied| applied != now) {
            let path = self.path.clone();
            if let Ok(list) = blocking(move || peer_file::parse(&Text::read(&path)?)).await {
                self.caller.call(actor, sync(&list, false)).await?;
            }
        }
        let path = self.path.clone();
        let (list, written) =
            blocking(move || rewrite(&path, &edit).map(|list| (list, stamp(&path)))).await?;
        *handled = Some(written);
        *self.applied.lock() = Some(written);
        let reply = self.caller.call(actor, sync(&list, true));
        drop(handled);
        reply.await
    }
}

fn sync(list: &PeerList, edited: bool) -> Request {
    Request::ApplyPeerFile { entries: list.entries().to_vec(), edited }
}

fn rewrite(path: &Path, edit: &Edit) -> Result<PeerList, Error> {
    let edited = peer_edit::edit(&Text::read(path)?, edit)?;
    let bytes = edited.encode()?;
    // A link stays a link, and the file keeps its owner and mode.
    let (target, old) = fs::canonicalize(path)
        .and_then(|target| Ok((target, fs::metadata(path)?)))
        .map_err(io_error(path.display()))?;
    replace_file(&target, |draft| {
        let _ = os::hand_over(draft, os::owner(&old));
        fs::write(draft, &bytes).and_then(|()| fs::set_permissions(draft, old.permissions()))
    })?;
    peer_file::parse(&edited)
}
