//! Bringing an image into the cluster: a controller pulls it from its registry into its own blobs, and a caller reads an
//! archive itself. A layer that the cluster has is never pulled again.

use std::collections::{BTreeMap, BTreeSet};
use std::env::consts::ARCH;
use std::io::Seek;
use std::path::PathBuf;
use std::sync::atomic::{AtomicU64, Ordering};
use std::sync::{Arc, Weak};
use std::time::Duration;

use moorline_image::documents::{self, Wanted};
use moorline_image::{Login, Reference, Registry, archive};
use moorline_kernel::api::{FoundImage, ImageRequest, Reply, Request, SecretRequest};
use moorline_kernel::base::{Digest, Error, ErrorCode, Name};
use moorline_kernel::model::{Image, Layer, Variant};
use parking_lot::Mutex;

use super::content::{Upload, Uploads};
use super::local::Local;
use super::pull_order::{PullOrder, PullProgress, Pulled};
use super::{Link, Pauses, Plane, ask};
use crate::sys::blocking_pool::BlockingPool;
use crate::sys::io_error;

const TELL_EVERY: Duration = Duration::from_millis(250);
/// Layers that are remembered until a template names them.
const RECENT: usize = 1024;

struct Pull<'a> {
    plane: &'a Plane,
    local: &'a Local,
    registry: Arc<Mutex<Registry>>,
    /// Of its own, since a slow registry holds a thread.
    pool: BlockingPool,
}

/// The caller's own, if no host runs containers yet.
fn or_own(mut architectures: BTreeSet<Name>) -> BTreeSet<Name> {
    architectures.extend(architectures.is_empty().then(|| Name::lossy(ARCH)));
    architectures
}

pub(super) async fn from_archive(
    plane: &Plane,
    path: PathBuf,
    uploads: &mut Uploads,
) -> Result<Image, Error> {
    let wanted = or_own(ask!(plane, Request::Image(ImageRequest::Architectures), Architectures)?);
    let file = path.clone();
    let found = BlockingPool::serial().run(move || archive::read(&file, &wanted)).await?;
    uploads
        .extend(found.offsets.into_iter().map(|(blob, offset)| (blob, Upload::Within(path.clone(), offset))));
    Ok(found.image)
}

/// `plane` is that of the controller in this process, with the caller's rights.
pub(super) async fn from_registry(
    plane: &Plane,
    order: PullOrder,
    tell: impl Fn(&PullProgress),
) -> Result<Pulled, Error> {
    let Link::Local(local) = &plane.link else { unreachable!("any other has a dialer") };
    // Whoever may not ask this makes the controller reach no registry. Nor does a simulated one, or a mere host.
    plane.order(Request::Image(ImageRequest::MayPull { secret: order.registry.secret.clone() })).await?;
    plane.blob_store().map_err(|_| ErrorCode::Invalid.with("a simulated cluster pulls no images"))?;
    let reference = Reference { digest: order.digest, ..order.name.parse()? };
    let login = login(local, &order, &reference.registry).await?;
    let registry = Arc::new(Mutex::new(Registry::new(reference, login, order.registry.plain_http)));
    let pull = Pull { plane, local, registry, pool: BlockingPool::serial() };

    let (digest, top) = pull.with_registry(Registry::resolve).await?;
    let FoundImage { image: known, architectures } =
        *ask!(plane, Request::Image(ImageRequest::Find(digest)), Image)?;
    let mut wanted = or_own(architectures);
    if let Some(known) = known {
        // What it has stays, so that a host's leaving starts no rollout.
        wanted.extend(known.variants.keys().cloned());
        if wanted.len() == known.variants.len() {
            return Ok(Pulled { image: Image { name: order.name, ..known }, is_stored: true });
        }
    }
    let plans = pull.with_registry(move |registry| documents::plans(registry, top, &wanted)).await?;
    let all = plans.values().flat_map(|plan| &plan.layers).map(|layer| (layer.digest, *layer)).collect();
    let layers = pull
        .layers(all, |bytes, total| tell(&PullProgress { image: order.name.clone(), bytes, total }))
        .await?;
    let mut variants = BTreeMap::new();
    for (arch, plan) in plans {
        let checked = |wanted: &Wanted| Some(layers[&wanted.digest]).filter(|layer| wanted.is(layer));
        let layers = plan.layers.iter().map(checked).collect::<Option<_>>();
        let layers =
            layers.ok_or_else(|| ErrorCode::Damaged.with("it gives one layer two different digests"))?;
        variants.insert(arch, Variant { config: plan.config, layers });
    }
    Ok(Pulled { image: Image { name: order.name, digest, variants }, is_stored: false })
}

async fn login(local: &Local, order: &PullOrder, registry: &str) -> Result<Option<Login>, Error> {
    let Some(secret) = &order.registry.secret else { return Ok(None) };
    let request =
        Request::Image(ImageRequest::Login { secret: secret.clone(), workload: order.workload.clone() });
    // It is read from this controller's own copy of the ledger, which may be a moment behind the leader's.
    let revision = async |request| match local.caller.call("application", request).await {
        Ok(Reply::Secrets(infos)) => Ok(infos.first().map(|info| info.revision)),
        other => other.map(|_| None),
    };
    let show = Request::Secret(SecretRequest::Show(secret.clone()));
    let mut pauses = Pauses::new();
    while revision(Request::Stale(Box::new(show.clone()))).await? != revision(show.clone()).await? {
        pauses.next().await;
    }
    match local.caller.call("application", request).await? {
        Reply::Login(value) => Login::for_registry(&value, registry).map(Some),
        _ => Err(ErrorCode::Incompatible.with("the node gave an answer of another kind")),
    }
}

impl Pull<'_> {
    async fn with_registry<T: Send + 'static>(
        &self,
        work: impl FnOnce(&mut Registry) -> T + Send + 'static,
    ) -> T {
        let registry = self.registry.clone();
        self.pool.run(move || work(&mut registry.lock())).await
    }

    /// `tell` is given the bytes that have arrived, and those of all that the cluster lacks.
    async fn layers(
        &self,
        mut all: BTreeMap<Digest, Wanted>,
        tell: impl Fn(u64, u64),
    ) -> Result<BTreeMap<Digest, Layer>, Error> {
        let stored =
            ask!(self.plane, Request::Image(ImageRequest::Layers(all.keys().copied().collect())), Layers)?;
        let stored =
            stored.into_iter().filter(|layer| all.get(&layer.digest).is_some_and(|wanted| wanted.is(layer)));
        let layers = Mutex::new(BTreeMap::from_iter(stored.map(|layer| (layer.digest, layer))));
        all.retain(|digest, _| !layers.lock().contains_key(digest));
        let total = all.values().map(|wanted| wanted.size).sum();
        let arrived = Arc::new(AtomicU64::new(0));
        let fetch = async {
            let mut before = 0;
            for wanted in all.into_values() {
                let layer = self.layer(wanted, before, Arc::downgrade(&arrived)).await?;
                layers.lock().insert(layer.digest, layer);
                before += wanted.size;
            }
            Ok::<(), Error>(())
        };
        let report = async {
            loop {
                tokio::time::sleep(TELL_EVERY).await;
                tell(arrived.load(Ordering::Relaxed), total);
            }
        };
        let blobs = || layers.lock().values().map(|layer| layer.blob).collect();
        tokio::select! {
            fetched = self.plane.keeping(blobs, fetch) => fetched?,
            never = report => never,
        }
        Ok(layers.into_inner())
    }

    /// The download ends once nobody has `arrived`.
    async fn layer(&self, wanted: Wanted, before: u64, arrived: Weak<AtomicU64>) -> Result<Layer, Error> {
        let turn = {
            let mut recent = self.local.recent_layers.lock();
            if recent.len() >= RECENT {
                recent.retain(|_, turn| Arc::strong_count(turn) > 1);
            }
            recent.entry(wanted.digest).or_default().clone()
        };
        let mut pulled = turn.lock().await;
        let store = self.plane.blob_store()?;
        if let Some(layer) = pulled.filter(|layer| wanted.is(layer))
            && store.notice(layer.blob).await
        {
            return Ok(layer);
        }
        let unstored = || io_error("a layer cannot be stored");
        let (mut file, draft) = store.draft(wanted.digest, wanted.size).await.map_err(unstored())?;
        let download = move |registry: &mut Registry| {
            let tell =
                |bytes| arrived.upgrade().map(|all| all.store(before + bytes, Ordering::Relaxed)).is_some();
            registry.download(wanted, &file, tell)?;
            file.rewind().map_err(unstored())?;
            Ok::<_, Error>((wanted.measure(&file)?, file))
        };
        let (layer, file) = self.with_registry(download).await?;
        store
            .commit(layer.blob, crate::sys::disk::AsyncFile::new(file), draft.0.clone())
            .await
            .map_err(unstored())?;
        Ok(*pulled.insert(layer))
    }
}
