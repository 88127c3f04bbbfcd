//! Volumes on disk. The kernel says what is due for each; this does it, off the runtime.
//!
//! ```text
//! volumes/NAME.ID         a whole copy
//! volumes/NAME.ID.part    one that is arriving
//! volumes/NAME.ID.whole   the header of the manifest that an arrived copy was checked against
//! ```

mod dirs;
mod fetch;
mod lend;
mod meter;
mod paths;
mod scan;
mod wire;

use std::collections::BTreeMap;
use std::io;
use std::sync::Arc;
use std::time::Duration;

use moorline_kernel::access::StreamRequest;
use moorline_kernel::base::NodeId;
use moorline_kernel::model::{Exit, Part, VolumeAssignment, VolumeId, VolumeProgress};
use moorline_kernel::port::{Launch, RuntimeEvent};

pub(crate) use self::dirs::VolumeDirs;
use self::lend::Loans;
use self::meter::Meter;
use self::wire::Wire;
use super::Reporter;
use crate::kernel_io::Inbox;
use crate::mesh::{self, Mesh, StreamKind};
use crate::sys::blocking_pool::BlockingPool;
use crate::sys::{Task, blocking};

/// How often progress is reported.
const PROGRESS: Duration = Duration::from_millis(250);

/// The volumes of one host.
pub(crate) struct Volumes {
    reporter: Reporter,
    volume_dirs: Arc<VolumeDirs>,
    mesh: Mesh,
    loans: Arc<Loans>,
    chores: BTreeMap<VolumeId, Chore>,
    opens: BlockingPool,
    deletes: BlockingPool,
}

struct Chore {
    meter: Arc<Meter>,
    /// Held by the thread that works on the volume, which may outlast its chore by a moment.
    turn: Arc<parking_lot::Mutex<()>>,
    _task: Task,
}

impl Drop for Chore {
    fn drop(&mut self) {
        self.meter.cancel();
    }
}

impl Volumes {
    pub fn new(host: NodeId, inbox: Inbox, volume_dirs: VolumeDirs, mesh: Mesh) -> Self {
        let loans = Arc::<Loans>::default();
        mesh.accept(StreamKind::Volume, loans.clone());
        Self {
            reporter: Reporter { host, inbox },
            volume_dirs: Arc::new(volume_dirs),
            mesh,
            loans,
            chores: BTreeMap::new(),
            opens: BlockingPool::default(),
            deletes: BlockingPool::default(),
        }
    }

    pub fn submit(&mut self, assignment: VolumeAssignment) {
        let turn = self.chores.remove(&assignment.id).map(|old| old.turn.clone()).unwrap_or_default();
        self.chores.retain(|_, chore| Arc::strong_count(&chore.turn) > 1);
        let id = assignment.id;
        let fence = assignment.fence;
        let meter = Arc::<Meter>::default();
        let reporter = self.reporter.clone();
        let worker = Worker {
            volume_dirs: self.volume_dirs.clone(),
            mesh: self.mesh.clone(),
            loans: self.loans.clone(),
            meter: meter.clone(),
            turn: turn.clone(),
            pool: if matches!(assignment.part, Part::Delete) { &self.deletes } else { &self.opens }.clone(),
            assignment,
        };
        let task = Task::spawn(async move {
            let report = |progress| reporter.send(RuntimeEvent::Volume { id, fence, progress });
            let progress = async {
                let mut told = 0;
                loop {
                    tokio::time::sleep(PROGRESS).await;
                    let bytes = worker.meter.bytes();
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
        let volume_dirs = self.volume_dirs.clone();
        let pool = self.opens.clone();
        let volumes = launch.volumes.clone();
        for assignment in &mut launch.volumes {
            assignment.path = volume_dirs.location(assignment).to_str().map(str::to_owned);
        }
        let check = move || {
            volumes.iter().try_for_each(|assignment| {
                let usable = volume_dirs.open(assignment).and_then(|dir| {
                    dir.to_str().map(drop).ok_or_else(|| io::Error::other("its path is not UTF-8"))
                });
                usable.map_err(|error| {
                    Exit::failed(&format!("the volume `{}` cannot be used: {error}", assignment.name))
                })
            })
        };
        async move { pool.run(check).await }
    }
}

#[derive(Clone)]
struct Worker {
    assignment: VolumeAssignment,
    volume_dirs: Arc<VolumeDirs>,
    mesh: Mesh,
    loans: Arc<Loans>,
    meter: Arc<Meter>,
    turn: Arc<parking_lot::Mutex<()>>,
    /// Runs everything but a move, which is long, waits for another host, and so has a thread of its own.
    pool: BlockingPool,
}

impl Worker {
    async fn run(&self, report: &(impl Fn(VolumeProgress) + Sync)) -> io::Result<()> {
        match &self.assignment.part {
            Part::Keep => Ok(()),
            Part::Create => self.pool.run(self.in_turn(|me| me.volume_dirs.create(&me.assignment))).await,
            Part::Write => {
                self.pool.run(self.in_turn(|me| me.volume_dirs.open(&me.assignment).map(drop))).await
            }
            Part::Delete => self.pool.run(self.in_turn(|me| me.volume_dirs.delete(&me.assignment))).await,
            Part::Lend(to) => {
                let list = |me: &Self| {
                    let root = me.volume_dirs.open(&me.assignment)?;
                    scan::manifest(&root, &me.assignment, &me.meter).map(|manifest| (root, manifest))
                };
                let (root, manifest) = blocking(self.in_turn(list)).await?;
                let header = manifest.header();
                let lending = self.loans.lend(*to, root, manifest);
                report(VolumeProgress::Listed(header));
                Err(lending.await)
            }
            Part::Receive { from, addrs, header, .. } => {
                let header = *header;
                if self
                    .pool
                    .run(self.in_turn(move |me| Ok(me.volume_dirs.has_whole(&me.assignment, header))))
                    .await?
                {
                    return Ok(());
                }
                let request = StreamRequest::Fetch(header);
                let pipe =
                    self.mesh.request_stream(*from, addrs.clone(), &request, mesh::DEADLINE).await.map_err(
                        |error| io::Error::other(format!("cannot fetch from the source: {error}")),
                    )?;
                let (wire, pump) = Wire::over(pipe);
                let pump = Task::spawn(pump);
                let copy =
                    move |me: &Self| fetch::copy(wire, &me.volume_dirs, &me.assignment, header, &me.meter);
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
