//! Volumes on disk. The kernel says what is due for each; this does it, off the runtime.
//!
//! ```text
//! volumes/NAME.ID         a whole copy
//! volumes/NAME.ID.part    one that is arriving
//! volumes/NAME.ID.whole   the header of the manifest that an arrived copy was checked against
//! ```

mod fetch;
mod lend;
mod scan;
mod shelf;
mod wire;

use std::collections::BTreeMap;
use std::ffi::OsStr;
use std::io;
use std::os::unix::ffi::OsStrExt;
use std::path::{Path, PathBuf};
use std::sync::Arc;
use std::sync::atomic::{AtomicBool, AtomicU64, Ordering};
use std::time::Duration;

use moorline_kernel::base::NodeId;
use moorline_kernel::model::{Exit, Part, VolumeAssignment, VolumeId, VolumeProgress};
use moorline_kernel::port::{Launch, RuntimeEvent};

pub(crate) use self::lend::Loans;
pub(crate) use self::shelf::Shelf;
use self::wire::Wire;
use super::Reporter;
use crate::lane::Lane;
use crate::mesh::Mesh;
use crate::ports::{Inbox, Task, blocking};

/// How often progress is reported.
const PROGRESS: Duration = Duration::from_millis(250);

/// The volumes of one host.
pub(crate) struct Volumes {
    reporter: Reporter,
    shelf: Arc<Shelf>,
    mesh: Mesh,
    chores: BTreeMap<VolumeId, Chore>,
    opens: Lane,
    deletes: Lane,
}

struct Chore {
    meter: Arc<Meter>,
    /// Held by the thread that works on the volume, which may outlast its chore by a moment.
    turn: Arc<parking_lot::Mutex<()>>,
    _task: Task,
}

/// How a thread tells of its progress, and hears that it is to stop.
#[derive(Default)]
struct Meter {
    bytes: AtomicU64,
    cancelled: AtomicBool,
}

impl Meter {
    fn add(&self, bytes: u64) -> io::Result<()> {
        self.bytes.fetch_add(bytes, Ordering::Relaxed);
        if self.cancelled.load(Ordering::Relaxed) {
            Err(io::Error::other("it was called off"))
        } else {
            Ok(())
        }
    }
}

impl Drop for Chore {
    fn drop(&mut self) {
        self.meter.cancelled.store(true, Ordering::Relaxed);
    }
}

impl Volumes {
    pub fn new(host: NodeId, inbox: Inbox, shelf: Shelf, mesh: Mesh) -> Self {
        let (chores, opens, deletes) = Default::default();
        Self { reporter: Reporter { host, inbox }, shelf: Arc::new(shelf), mesh, chores, opens, deletes }
    }

    pub fn submit(&mut self, duty: VolumeAssignment) {
        let turn = self.chores.remove(&duty.id).map(|old| old.turn.clone()).unwrap_or_default();
        self.chores.retain(|_, chore| Arc::strong_count(&chore.turn) > 1);
        let (id, fence, meter, reporter) =
            (duty.id, duty.fence, Arc::<Meter>::default(), self.reporter.clone());
        let worker = Worker {
            shelf: self.shelf.clone(),
            mesh: self.mesh.clone(),
            meter: meter.clone(),
            turn: turn.clone(),
            lane: if matches!(duty.part, Part::Delete) { &self.deletes } else { &self.opens }.clone(),
            duty,
        };
        let task = Task::spawn(async move {
            let report = |standing| reporter.send(RuntimeEvent::Volume { id, fence, standing });
            let progress = async {
                let mut told = 0;
                loop {
                    tokio::time::sleep(PROGRESS).await;
                    let bytes = worker.meter.bytes.load(Ordering::Relaxed);
                    if std::mem::replace(&mut told, bytes) != bytes {
                        report(VolumeProgress::Working(bytes));
                    }
                }
            };
            tokio::select! {
                biased;
                result = worker.run(&report) => report(result.map_or_else(|error| VolumeProgress::Failed(error.to_string()), |()| VolumeProgress::Done)),
                () = progress => {}
            }
        });
        self.chores.insert(id, Chore { meter, turn, _task: task });
    }

    /// Gives each of an instance's volumes its full path. The future says whether they can all be used.
    pub fn locate(&self, launch: &mut Launch) -> impl Future<Output = Result<(), Exit>> + use<> {
        let (shelf, lane, duties) = (self.shelf.clone(), self.opens.clone(), launch.volumes.clone());
        for duty in &mut launch.volumes {
            duty.path = shelf.location(duty).to_str().map(str::to_owned);
        }
        let check = move || {
            duties.iter().try_for_each(|duty| {
                let usable = shelf.open(duty).and_then(|dir| {
                    dir.to_str().map(drop).ok_or_else(|| io::Error::other("its path is not UTF-8"))
                });
                usable.map_err(|error| {
                    Exit::failed(&format!("the volume `{}` cannot be used: {error}", duty.name))
                })
            })
        };
        async move { lane.run(check).await }
    }
}

#[derive(Clone)]
struct Worker {
    duty: VolumeAssignment,
    shelf: Arc<Shelf>,
    mesh: Mesh,
    meter: Arc<Meter>,
    turn: Arc<parking_lot::Mutex<()>>,
    /// Not for a move, which is long and waits for another host. That has a thread of its own.
    lane: Lane,
}

impl Worker {
    async fn run(&self, report: &(impl Fn(VolumeProgress) + Sync)) -> io::Result<()> {
        match &self.duty.part {
            Part::Keep => Ok(()),
            Part::Create => self.lane.run(self.in_turn(|me| me.shelf.create(&me.duty))).await,
            Part::Write => self.lane.run(self.in_turn(|me| me.shelf.open(&me.duty).map(drop))).await,
            Part::Delete => self.lane.run(self.in_turn(|me| me.shelf.delete(&me.duty))).await,
            Part::Lend(to) => {
                let list = |me: &Self| {
                    let root = me.shelf.open(&me.duty)?;
                    scan::manifest(&root, &me.duty, &me.meter).map(|manifest| (root, manifest))
                };
                let (root, manifest) = blocking(self.in_turn(list)).await?;
                let header = manifest.header();
                let lending = self.mesh.loans().lend(*to, root, manifest);
                report(VolumeProgress::Listed(header));
                Err(lending.await)
            }
            Part::Receive { from, addrs, header, .. } => {
                let header = *header;
                if self.lane.run(self.in_turn(move |me| Ok(me.shelf.has_whole(&me.duty, header)))).await? {
                    return Ok(());
                }
                let (wire, pump) = Wire::over(self.mesh.fetch(*from, addrs.clone(), header).await?);
                let pump = Task::spawn(pump);
                let copy = move |me: &Self| fetch::copy(wire, &me.shelf, &me.duty, header, &me.meter);
                let fetched = blocking(self.in_turn(copy)).await;
                drop(pump);
                fetched
            }
        }
    }

    fn in_turn<T, W: FnOnce(&Self) -> io::Result<T>>(
        &self,
        work: W,
    ) -> impl FnOnce() -> io::Result<T> + use<T, W> {
        let me = self.clone();
        move || {
            let _turn = me.turn.lock();
            me.meter.add(0).and_then(|()| work(&me))
        }
    }
}

fn within(root: &Path, path: &[u8]) -> PathBuf {
    if path.is_empty() { root.to_owned() } else { root.join(OsStr::from_bytes(path)) }
}

fn about(path: &Path) -> impl FnOnce(io::Error) -> io::Error {
    move |error| io::Error::new(error.kind(), format!("{error}: {}", path.display()))
}
