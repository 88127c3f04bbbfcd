//! Carries out one assignment.

use std::collections::BTreeMap;
use std::io;
use std::sync::Arc;
use std::time::Duration;

use moorline_kernel::access::StreamRequest;
use moorline_kernel::base::{Addr, Error, ErrorCode, NodeId};
use moorline_kernel::model::{Feed, Header, Part, SnapshotId, VolumeAssignment, VolumeId, VolumeProgress};
use moorline_kernel::port::RuntimeEvent;
use parking_lot::Mutex;
use tokio::sync::mpsc;

use super::dirs::VolumeDirs;
use super::fetch::Fetch;
use super::import;
use super::meter::Meter;
use super::offers::Offers;
use super::paths::refusal;
use super::scan::Scanner;
use super::send::{self, Files};
use super::tree::Tree;
use super::walk::{Walk, Writer};
use crate::mesh::{self, Mesh, Pipe, Wire};
use crate::runtime::Reporter;
use crate::sys::blocking;
use crate::sys::blocking_pool::BlockingPool;

/// Between the rounds of a mirror that has caught up, and waits for its workload's other volumes.
const MIRROR_PAUSE: Duration = Duration::from_secs(2);
/// How long a tar file may take to begin.
const IMPORT_PATIENCE: Duration = Duration::from_secs(60);

/// What a host's workers share.
pub(super) struct Workshop {
    pub reporter: Reporter,
    pub dirs: Arc<VolumeDirs>,
    pub mesh: Mesh,
    pub offers: Arc<Offers>,
    /// What is known of each volume that has been sent from here, and of each that is arriving. It spares the last step
    /// of a copy the reading of what has not changed.
    pub scanners: Mutex<BTreeMap<VolumeId, Arc<Scanner>>>,
    pub trees: Mutex<BTreeMap<VolumeId, Tree>>,
    /// Copies are long and wait for another host, so each has a thread of its own instead.
    pub opens: BlockingPool,
    pub deletes: BlockingPool,
}

#[derive(Clone)]
pub(super) struct Worker {
    pub shop: Arc<Workshop>,
    pub assignment: VolumeAssignment,
    pub meter: Arc<Meter>,
    /// Held by the thread that works on the assignment, which may outlast it by a moment.
    pub turn: Arc<Mutex<()>>,
}

impl Worker {
    pub fn report(&self, progress: VolumeProgress) {
        let VolumeAssignment { id, fence, .. } = self.assignment;
        self.shop.reporter.send(RuntimeEvent::Volume { id, fence, progress });
    }

    pub async fn run(&self) -> io::Result<VolumeProgress> {
        let Workshop { opens, deletes, .. } = &*self.shop;
        match self.assignment.part.clone() {
            Part::Keep => Ok(()),
            Part::Create => opens.run(self.in_turn(|me| me.shop.dirs.create(&me.assignment))).await,
            Part::Write => opens.run(self.in_turn(|me| me.shop.dirs.open(&me.assignment).map(drop))).await,
            Part::Delete | Part::Release => deletes.run(self.in_turn(Self::delete)).await,
            Part::Discard(id) => {
                blocking(self.in_turn(move |me| me.shop.dirs.store(&id).discard(id.number))).await
            }
            Part::Send { volume, to, snapshot } => self.send(volume, to, snapshot).await,
            Part::Lend(to) => self.lend(to).await,
            Part::Serve(id, to) => self.serve(id, to).await,
            Part::Mirror(feed) => self.mirror(feed).await,
            Part::Receive { from, addrs, header, .. } => {
                self.receive(from, addrs, StreamRequest::Fetch(header), Some(header)).await
            }
            Part::Restore(Feed { from, addrs, id, fence }) => {
                self.receive(from, addrs, StreamRequest::Copy { id, fence }, None).await
            }
            Part::Import => self.import().await,
            Part::Store(id, feed) => return self.store(id, feed).await,
        }
        .map(|()| VolumeProgress::Done)
    }

    fn in_turn<T, W: FnOnce(&Self) -> io::Result<T>>(
        &self,
        work: W,
    ) -> impl FnOnce() -> io::Result<T> + use<T, W> {
        let me = self.clone();
        move || {
            let _turn = me.turn.lock();
            me.meter.check().and_then(|()| work(&me))
        }
    }

    async fn talk<T: Send + 'static>(
        &self,
        pipe: Pipe,
        talk: impl FnOnce(&Self, &mut Wire) -> io::Result<T> + Send + 'static,
    ) -> io::Result<T> {
        let me = self.clone();
        Wire::run(pipe, move |wire| me.in_turn(|me| talk(me, wire))()).await
    }

    fn delete(&self) -> io::Result<()> {
        self.shop.scanners.lock().remove(&self.assignment.id);
        self.shop.trees.lock().remove(&self.assignment.id);
        self.shop.dirs.delete(&self.assignment)
    }

    fn files(&self, volume: VolumeId) -> io::Result<Files> {
        let assignment = VolumeAssignment { id: volume, ..self.assignment.clone() };
        let scanner = self.shop.scanners.lock().entry(volume).or_default().clone();
        Ok(Files { root: self.shop.dirs.open(&assignment)?, scanner, assignment, meter: self.meter.clone() })
    }

    fn own_request(&self) -> StreamRequest {
        StreamRequest::Copy { id: self.assignment.id, fence: self.assignment.fence }
    }

    async fn send(&self, volume: VolumeId, to: NodeId, snapshot: bool) -> io::Result<()> {
        let look = move |me: &Self| {
            me.files(volume)
                .and_then(|files| Ok((Walk::of(&files.root, Writer::Running, &me.meter)?.bytes, files)))
        };
        let (bytes, files) = blocking(self.in_turn(look)).await?;
        let pipes = self.shop.offers.offer(self.own_request(), Some(to));
        self.report(VolumeProgress::Offering(bytes));
        self.answer_each(pipes, move |me, wire| {
            let capture = || me.meter.await_capture(|| me.report(VolumeProgress::CaughtUp));
            let sent = send::send_live(wire, &files, snapshot.then_some(&capture));
            if me.meter.check().is_ok() {
                me.report(VolumeProgress::Offering(bytes));
            }
            sent
        })
        .await
    }

    async fn lend(&self, to: NodeId) -> io::Result<()> {
        let list =
            |me: &Self| me.files(me.assignment.id).and_then(|files| Ok((files.list(Writer::Still)?, files)));
        let (listing, files) = blocking(self.in_turn(list)).await?;
        let header = listing.manifest.header();
        let pipes = self.shop.offers.offer(StreamRequest::Fetch(header), Some(to));
        self.report(VolumeProgress::Listed(header));
        self.answer_each(pipes, move |_, wire| send::send_frozen(wire, &files, &listing)).await
    }

    async fn serve(&self, id: SnapshotId, to: NodeId) -> io::Result<()> {
        let store = self.shop.dirs.store(&id);
        let (manifest, store) =
            blocking(move || store.manifest(id.number).map(|manifest| (Arc::new(manifest), store))).await?;
        let pipes = self.shop.offers.offer(self.own_request(), Some(to));
        self.report(VolumeProgress::Offering(manifest.header().bytes));
        self.answer_each(pipes, move |_, wire| send::send_snapshot(wire, &store, &manifest)).await
    }

    /// Serves one stream at a time, the latest, until the future is dropped or the sending itself fails.
    async fn answer_each(
        &self,
        mut pipes: mpsc::Receiver<Pipe>,
        answer: impl Fn(&Self, &mut Wire) -> io::Result<()> + Clone + Send + 'static,
    ) -> io::Result<()> {
        let mut next = pipes.recv().await;
        while let Some(pipe) = next {
            let answer = answer.clone();
            next = tokio::select! {
                biased;
                sent = self.talk(pipe, move |me, wire| answer(me, wire).map(|()| wire.linger())) => match sent {
                    Err(error) if !send::is_break(&error) => return Err(error),
                    _ => pipes.recv().await,
                },
                pipe = pipes.recv() => pipe,
            };
        }
        Err(io::Error::other("it is being offered anew"))
    }

    async fn request(&self, from: NodeId, addrs: Vec<Addr>, request: StreamRequest) -> io::Result<Pipe> {
        let pipe = self.shop.mesh.request_stream(from, addrs, &request, mesh::DEADLINE).await;
        pipe.map_err(|error| io::Error::other(format!("cannot fetch from the source: {error}")))
    }

    fn take_tree(&self) -> io::Result<Tree> {
        let known = self.shop.trees.lock().remove(&self.assignment.id);
        known.map_or_else(|| Tree::open(self.shop.dirs.clone(), &self.assignment), Ok)
    }

    fn keep_tree(&self, tree: Tree) {
        self.shop.trees.lock().insert(self.assignment.id, tree);
    }

    async fn mirror(&self, Feed { from, addrs, id, fence }: Feed) -> io::Result<()> {
        let pipe = self.request(from, addrs, StreamRequest::Copy { id, fence }).await?;
        self.talk(pipe, |me, wire| {
            let mut tree = me.take_tree()?;
            let mut fetch = Fetch::new(wire, &mut tree, &me.meter);
            let ended = loop {
                let caught_up = fetch
                    .catch_up()
                    .and_then(|()| me.meter.check())
                    .map(|()| me.report(VolumeProgress::CaughtUp));
                if let Err(error) = caught_up.and_then(|()| me.meter.sleep(MIRROR_PAUSE)) {
                    break error;
                }
            };
            me.keep_tree(tree);
            Err(ended)
        })
        .await
    }

    /// Without a `granted` manifest the volume's id is new, so any whole copy is one that an earlier try has finished.
    async fn receive(
        &self,
        from: NodeId,
        addrs: Vec<Addr>,
        request: StreamRequest,
        granted: Option<Header>,
    ) -> io::Result<()> {
        if self
            .shop
            .opens
            .run(self.in_turn(move |me| Ok(me.shop.dirs.has_whole(&me.assignment, granted))))
            .await?
        {
            return Ok(());
        }
        let pipe = self.request(from, addrs, request).await?;
        self.talk(pipe, move |me, wire| {
            let mut tree = me.take_tree()?;
            match Fetch::new(wire, &mut tree, &me.meter).finish(granted) {
                Ok(manifest) => tree.finish(manifest.entries(), &me.meter)?,
                Err(error) => {
                    me.keep_tree(tree);
                    return Err(error);
                }
            }
            me.shop.dirs.accept(&me.assignment, granted)
        })
        .await
    }

    async fn store(&self, id: SnapshotId, feed: Feed) -> io::Result<VolumeProgress> {
        let store = self.shop.dirs.store(&id);
        let (stored, store) =
            blocking(move || (store.manifest(id.number).map(|manifest| manifest.header().bytes), store))
                .await;
        if let Ok(bytes) = stored {
            return Ok(VolumeProgress::Stored { bytes, sent: 0 });
        }
        let pipe = self
            .request(feed.from, feed.addrs, StreamRequest::Copy { id: feed.id, fence: feed.fence })
            .await?;
        self.talk(pipe, move |me, wire| {
            let mut snapshot = store.begin()?;
            let mut fetch = Fetch::new(wire, &mut snapshot, &me.meter);
            fetch.catch_up()?;
            let manifest = fetch.finish(None)?;
            snapshot.commit(id.number, &manifest)?;
            Ok(VolumeProgress::Stored { bytes: manifest.header().bytes, sent: wire.traffic() })
        })
        .await
    }

    /// Nobody sends the file a second time, so any failure is final.
    async fn import(&self) -> io::Result<()> {
        if self.shop.opens.run(self.in_turn(|me| Ok(me.shop.dirs.has_whole(&me.assignment, None)))).await? {
            return Ok(());
        }
        let mut pipes = self.shop.offers.offer(StreamRequest::Import(self.assignment.id), None);
        self.report(VolumeProgress::Offering(0));
        let pipe = tokio::time::timeout(IMPORT_PATIENCE, pipes.recv()).await.ok().flatten();
        let pipe = pipe.ok_or_else(|| refusal("no tar file was sent"))?;
        drop(pipes);
        let imported = self.talk(pipe, |me, wire| {
            let imported = me.unpack(wire);
            let verdict: Result<(), Error> =
                imported.as_ref().map(drop).map_err(|error| ErrorCode::Invalid.with(error.to_string()));
            let _ = wire.say(&verdict);
            wire.linger();
            imported
        });
        imported.await.map_err(refusal)
    }

    fn unpack(&self, wire: &mut Wire) -> io::Result<()> {
        let dirs = &self.shop.dirs;
        dirs.delete(&self.assignment)?;
        let tree = Tree::open(dirs.clone(), &self.assignment)?;
        let (entries, sent) =
            wire.receive_file::<(), _>(|tar| import::unpack(tar, tree.root(), &self.meter))?;
        sent.map_err(io::Error::other)?;
        tree.finish(&entries, &self.meter)?;
        dirs.accept(&self.assignment, None)
    }
}
