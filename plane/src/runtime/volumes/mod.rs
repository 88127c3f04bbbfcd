//! Volumes on disk. The kernel says what is due for each; this does it, off the runtime.
//!
//! ```text
//! volumes/NAME.ID         a whole copy
//! volumes/NAME.ID.part    one that is arriving
//! volumes/NAME.ID.whole   the header of the manifest that an arrived copy was checked against
//! snapshots/NAME.LINEAGE  the snapshots that this host keeps of a volume
//! ```

mod attributes;
mod dirs;
mod export;
mod extents;
mod fetch;
mod import;
mod meter;
mod offers;
mod paths;
mod protocol;
mod room;
mod scan;
mod send;
mod stamp;
mod store;
mod tree;
mod walk;
mod worker;

use std::collections::BTreeMap;
use std::io;
use std::sync::Arc;
use std::time::Duration;

use moorline_kernel::base::{Instant, NodeId};
use moorline_kernel::model::{Exit, Part, VolumeAssignment, VolumeId, VolumeProgress};
use moorline_kernel::port::Launch;

pub(crate) use self::dirs::VolumeDirs;
use self::meter::Meter;
use self::offers::Offers;
use self::paths::is_refusal;
use self::worker::{Worker, Workshop};
use super::Reporter;
use crate::kernel_io::{Caller, Inbox};
use crate::mesh::{Mesh, StreamKind};
use crate::sys::Task;

/// How often progress is reported.
const PROGRESS: Duration = Duration::from_millis(250);

/// The volumes of one host.
pub(crate) struct Volumes {
    shop: Arc<Workshop>,
    chores: BTreeMap<VolumeId, Chore>,
}

struct Chore {
    meter: Arc<Meter>,
    turn: Arc<parking_lot::Mutex<()>>,
    _task: Task,
}

impl Drop for Chore {
    fn drop(&mut self) {
        self.meter.cancel();
    }
}

impl Volumes {
    pub fn new(host: NodeId, inbox: Inbox, caller: Caller, dirs: VolumeDirs, mesh: Mesh) -> Self {
        let dirs = Arc::new(dirs);
        let offers = Arc::new(Offers::new(caller, dirs.clone()));
        mesh.accept(StreamKind::Volume, offers.clone());
        let shop = Workshop {
            reporter: Reporter { host, inbox },
            dirs,
            mesh,
            offers,
            scanners: Default::default(),
            trees: Default::default(),
            opens: Default::default(),
            deletes: Default::default(),
        };
        Self { shop: Arc::new(shop), chores: BTreeMap::new() }
    }

    pub fn submit(&mut self, assignment: VolumeAssignment) {
        let id = assignment.id;
        let turn = self.chores.remove(&id).map(|old| old.turn.clone()).unwrap_or_default();
        self.chores.retain(|_, chore| Arc::strong_count(&chore.turn) > 1);
        let meter = Arc::<Meter>::default();
        let is_a_copy = !matches!(
            assignment.part,
            Part::Create | Part::Write | Part::Delete | Part::Release | Part::Discard(_)
        );
        let worker = Worker { shop: self.shop.clone(), assignment, meter: meter.clone(), turn: turn.clone() };
        let task = Task::spawn(async move {
            let progress = async {
                let mut told = 0;
                loop {
                    tokio::time::sleep(PROGRESS).await;
                    let bytes = worker.meter.bytes();
                    if std::mem::replace(&mut told, bytes) != bytes {
                        worker.report(VolumeProgress::Working(bytes));
                    }
                }
            };
            let result = tokio::select! {
                biased;
                result = worker.run() => result,
                never = progress => never,
            };
            worker.report(result.unwrap_or_else(|error| match is_a_copy && is_refusal(&error) {
                true => VolumeProgress::Refused(error.to_string()),
                false => VolumeProgress::Failed(error.to_string()),
            }));
        });
        self.chores.insert(id, Chore { meter, turn, _task: task });
    }

    pub fn capture(&self, id: VolumeId, until: Instant) {
        if let Some(chore) = self.chores.get(&id) {
            chore.meter.capture(until);
        }
    }

    /// Gives each of an instance's volumes its full path. The future says whether they can all be used.
    pub fn locate(&self, launch: &mut Launch) -> impl Future<Output = Result<(), Exit>> + use<> {
        let volume_dirs = self.shop.dirs.clone();
        let pool = self.shop.opens.clone();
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
