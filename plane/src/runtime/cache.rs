//! Puts packages and layers in a host's cache, and takes them out, as the kernel says.
//!
//! ```text
//! packages/ID-BYTES/        a package, unpacked
//! packages/ID-BYTES/root/   a layer, unpacked; only the node may enter the folder around it
//! packages/ID-BYTES/ids     the ids that the layer's owners were mapped to
//! packages/ID-BYTES.part    the file of either, while that arrives
//! ```

use std::collections::BTreeMap;
use std::env::consts::ARCH;
use std::fs;
use std::io;
use std::path::{Path, PathBuf};
use std::sync::Arc;

use moorline_kernel::model::{Cached, Fence, Layer, PackageRef, Template, Variant};
use moorline_kernel::port::Source;
use parking_lot::Mutex;
use tokio::sync::{OwnedMutexGuard, mpsc};

use super::artifact_dirs::{ArtifactDirs, ROOT};
use crate::blobs::{Sharing, TempPath};
use crate::package;
use crate::sys::absent_is_fine;
use crate::sys::blocking_pool::BlockingPool;
use crate::sys::os::private_dir;

const IDS: &str = "ids";

/// What unpacks a layer, on a host that runs containers.
pub(crate) struct Unpacker {
    /// Differs whenever the files would get other owners.
    pub ids: String,
    /// It blocks, and returns once the files are durable.
    pub unpack: Box<dyn Fn(Unpacking) -> io::Result<()> + Send + Sync>,
}

#[derive(Debug, serde::Serialize, serde::Deserialize)]
pub(crate) struct Unpacking {
    pub layer: Layer,
    pub file: PathBuf,
    pub root: PathBuf,
    /// From the top down.
    pub below: Vec<PathBuf>,
}

pub(super) struct Cache {
    dirs: Arc<ArtifactDirs>,
    sharing: Arc<Sharing>,
    unpacker: Option<Arc<Unpacker>>,
    /// A lock for each entry, so that instances share one download. It holds whether a package has been checked since
    /// the node started.
    turns: Mutex<BTreeMap<Cached, Arc<tokio::sync::Mutex<bool>>>>,
    unpacks: BlockingPool,
}

impl Cache {
    pub fn new(dirs: Arc<ArtifactDirs>, sharing: Arc<Sharing>, unpacker: Option<Unpacker>) -> Self {
        Self {
            dirs,
            sharing,
            unpacker: unpacker.map(Arc::new),
            turns: Mutex::default(),
            unpacks: BlockingPool::default(),
        }
    }

    /// The error is the reason to show.
    pub async fn supply(
        &self,
        template: &Template,
        fence: Fence,
        controllers: &[Source],
    ) -> Result<(), String> {
        let explain = |what: String, error| {
            format!("cannot fetch the {what}: {error}. If no controller has it, apply or submit it again")
        };
        if let Some(package) = &template.package {
            let fetched = self.supply_package(package, fence, controllers).await;
            fetched.map_err(|error| explain(format!("package `{}`", package.head.name), error))?;
        }
        if let Some((image, variant)) = template.image().zip(template.variant(ARCH)) {
            let fetched = self.supply_layers(variant, fence, controllers).await;
            fetched.map_err(|error| explain(format!("image `{}`", image.name), error))?;
        }
        Ok(())
    }

    /// Sets it aside first, so that whoever needs it next cannot lose it to this.
    pub fn evict(&self, cached: Cached, deletes: BlockingPool) {
        self.turns.lock().remove(&cached);
        self.sharing.forget(cached);
        let dir = self.dirs.package(cached);
        self.dirs.moves.push(move || {
            let temps = [dir.with_added_extension("part"), dir.clone()].map(|path| {
                let temp = TempPath::beside(&dir);
                let _ = fs::rename(path, &temp.0);
                temp
            });
            deletes.push(move || drop(temps));
        });
    }

    async fn turn(&self, cached: Cached) -> OwnedMutexGuard<bool> {
        let turn = self.turns.lock().entry(cached).or_default().clone();
        turn.lock_owned().await
    }

    async fn supply_package(
        &self,
        wanted: &PackageRef,
        fence: Fence,
        controllers: &[Source],
    ) -> io::Result<()> {
        let cached = Cached::from(wanted);
        let mut checked = self.turn(cached).await;
        let dir = self.dirs.package(cached);
        let (path, head) = (dir.clone(), wanted.head.clone());
        *checked = self.look(&dir, Path::exists).await
            && (*checked || self.unpacks.run(move || package::is_intact(&path, &head)).await);
        if !*checked {
            let part = dir.with_added_extension("part");
            self.sharing.fetch((cached, wanted.blob), fence, controllers, &part).await?;
            let head = wanted.head.clone();
            self.install(dir, move |part, draft| package::unpack(part, &head, draft)).await?;
            *checked = true;
        }
        Ok(())
    }

    /// The next layers arrive while one is being unpacked. Every image takes its turns from the bottom up, so no two wait
    /// for each other.
    async fn supply_layers(&self, variant: &Variant, fence: Fence, controllers: &[Source]) -> io::Result<()> {
        let unpacker =
            self.unpacker.as_ref().ok_or_else(|| io::Error::other("this host runs no containers"))?;
        let (arrived, mut arrivals) = mpsc::unbounded_channel();
        let fetch = async move {
            for (position, (cached, layer)) in variant.cached().zip(&variant.layers).enumerate() {
                let turn = self.turn(cached).await;
                let dir = self.dirs.package(cached);
                let ids = unpacker.ids.clone();
                if !self
                    .look(&dir, move |dir| fs::read_to_string(dir.join(IDS)).is_ok_and(|own| own == ids))
                    .await
                {
                    self.sharing
                        .fetch((cached, layer.blob), fence, controllers, &dir.with_added_extension("part"))
                        .await?;
                    let _ = arrived.send((turn, position, dir));
                }
            }
            Ok(())
        };
        let unpack = async {
            while let Some((_turn, position, dir)) = arrivals.recv().await {
                let layer = variant.layers[position];
                let below = self.dirs.layers(variant).split_off(variant.layers.len() - position);
                let unpacker = unpacker.clone();
                let fill = move |part: &Path, draft: &Path| {
                    private_dir(draft)?;
                    fs::write(draft.join(IDS), &unpacker.ids)?;
                    (unpacker.unpack)(Unpacking { layer, file: part.into(), root: draft.join(ROOT), below })
                };
                self.install(dir, fill).await?;
            }
            io::Result::Ok(())
        };
        tokio::try_join!(fetch, unpack).map(drop)
    }

    /// After the evictions that have been ordered.
    async fn look(&self, dir: &Path, look: impl FnOnce(&Path) -> bool + Send + 'static) -> bool {
        let dir = dir.to_owned();
        self.dirs.moves.run(move || look(&dir)).await
    }

    /// Has `fill` make a draft from the file that has arrived, and puts that in the place of `dir`.
    async fn install(
        &self,
        dir: PathBuf,
        fill: impl FnOnce(&Path, &Path) -> io::Result<()> + Send + 'static,
    ) -> io::Result<()> {
        // The unpacking outlives a cancellation, and must then not delete the file of the next try.
        let (part, draft) = (TempPath::beside(&dir), TempPath::beside(&dir));
        let arrived = dir.with_added_extension("part");
        let part = self.dirs.moves.run(move || fs::rename(arrived, &part.0).map(|()| part)).await?;
        let unpack = move || {
            let part = part;
            fill(&part.0, &draft.0).map(|()| draft)
        };
        let draft = self.unpacks.run(unpack).await?;
        // For the same reason this is a step of its own, or it could undo an eviction.
        let replace = move || {
            let draft = draft;
            let damaged = TempPath::beside(&dir);
            absent_is_fine(fs::rename(&dir, &damaged.0))
                .and_then(|()| fs::rename(&draft.0, dir))
                .map(|()| damaged)
        };
        self.dirs.moves.run(replace).await.map(drop)
    }
}
