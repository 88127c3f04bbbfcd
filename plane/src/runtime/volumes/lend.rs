//! The source's side of a copy. It sends the manifest's pages, hears which files are wanted from what offsets,
//! and sends those bytes, one file after another. Last, it says that nothing has changed meanwhile.

use std::collections::BTreeMap;
use std::io::{self, Seek, SeekFrom, Write};
use std::path::{Path, PathBuf};
use std::sync::Arc;

use futures::future::BoxFuture;
use moorline_kernel::access::StreamRequest;
use moorline_kernel::base::{ErrorCode, NodeId};
use moorline_kernel::model::{Content, Header, Manifest, VolumeId};
use parking_lot::Mutex;
use tokio::sync::mpsc;

use super::paths::{about, within};
use super::scan;
use super::wire::Wire;
use crate::mesh::{self, Pipe, StreamHandler};
use crate::sys::{Task, blocking};

/// A file's position in the manifest, and how much of it the target has.
pub(super) type Want = (u64, u64);

/// The volumes that are being lent, and to whom.
#[derive(Default)]
pub(crate) struct Loans(Mutex<BTreeMap<VolumeId, Loan>>);

struct Loan {
    to: NodeId,
    header: Header,
    /// Closed once the loan has ended.
    fetches: mpsc::Sender<Pipe>,
}

impl Loans {
    /// Where the peer's stream goes, if it may have that manifest's files.
    fn taker(&self, peer: NodeId, header: Header) -> Option<mpsc::OwnedPermit<Pipe>> {
        let loans = self.0.lock();
        let loan = loans.get(&header.volume).filter(|loan| (loan.to, loan.header) == (peer, header))?;
        loan.fetches.clone().try_reserve_owned().ok()
    }

    /// Serves one fetch at a time, the latest, until the future is dropped or the files have changed.
    pub(super) fn lend(
        &self,
        to: NodeId,
        root: PathBuf,
        manifest: Manifest,
    ) -> impl Future<Output = io::Error> + use<> {
        let (fetches, mut pipes) = mpsc::channel(1);
        let header = manifest.header();
        let mut loans = self.0.lock();
        loans.retain(|_, loan| !loan.fetches.is_closed());
        loans.insert(header.volume, Loan { to, header, fetches });
        let lent = Arc::new((root, manifest));
        async move {
            let mut next = None;
            loop {
                let Some(pipe) = next.take() else {
                    next = pipes.recv().await;
                    if next.is_none() {
                        return io::Error::other("it is being lent anew");
                    }
                    continue;
                };
                let (wire, pump) = Wire::over(pipe);
                let lent = lent.clone();
                let _pump = Task::spawn(pump);
                tokio::select! {
                    biased;
                    served = blocking(move || serve(wire, &lent.0, &lent.1)) => match served {
                        Err(error) if error.kind() != io::ErrorKind::ConnectionReset => return error,
                        _ => {}
                    },
                    pipe = pipes.recv() => next = pipe,
                }
            }
        }
    }
}

impl StreamHandler for Loans {
    fn expects(&self, peer: NodeId) -> bool {
        self.0.lock().values().any(|loan| loan.to == peer && !loan.fetches.is_closed())
    }

    fn serve(&self, peer: NodeId, request: StreamRequest, mut pipe: Pipe) -> BoxFuture<'_, ()> {
        Box::pin(async move {
            let StreamRequest::Fetch(header) = request else { return };
            let taker = self
                .taker(peer, header)
                .ok_or_else(|| ErrorCode::Forbidden.with("it does not lend those files now"));
            let verdict = taker.as_ref().map(drop);
            let sent = tokio::time::timeout(mesh::DEADLINE, mesh::send(&mut pipe, &verdict)).await;
            if let (Ok(Ok(())), Ok(taker)) = (sent, taker) {
                taker.send(pipe);
            }
        })
    }
}

fn serve(mut wire: Wire, root: &Path, manifest: &Manifest) -> io::Result<()> {
    manifest.pages().try_for_each(|page| wire.send(&page))?;
    wire.flush()?;

    let entries = manifest.entries();
    let mut wants = Vec::<Want>::new();
    let misled = || io::Error::new(io::ErrorKind::ConnectionReset, "the target asks for what is not there");
    while let more = wire.receive::<Vec<Want>>().map_err(|_| misled())?
        && !more.is_empty()
    {
        wants.extend(more);
        (wants.len() <= entries.len()).then_some(()).ok_or_else(misled)?;
    }

    for (at, offset) in wants {
        let entry = entries.get(at as usize).ok_or_else(misled)?;
        let Content::File { size, .. } = entry.content else { return Err(misled()) };
        let path = within(root, &entry.path);
        let left = size.checked_sub(offset).ok_or_else(misled)?;
        let mut file = scan::open(&path).map_err(about(&path))?;
        file.seek(SeekFrom::Start(offset))?;
        wire.send_from(&file, left).map_err(about(&path))?;
    }
    wire.flush().and_then(|()| scan::check_unchanged(root, entries))?;
    wire.send(&()).and_then(|()| wire.flush())?;

    // The target says whether any file differed from its digest, which calls for a new manifest.
    match wire.receive::<bool>().map_err(|_| misled())? {
        true => Ok(()),
        false => Err(io::Error::other("a file has changed since it was listed")),
    }
}
