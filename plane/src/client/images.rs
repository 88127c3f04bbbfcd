//! Pinning the images that a call names, and listing those that the cluster has.

use std::collections::BTreeMap;
use std::sync::Arc;

use moorline_kernel::api::{ImageInfo, ImageRequest, Request};
use moorline_kernel::base::{Error, ErrorCode, Name};
use moorline_kernel::model::{Image, Target, Template};

use super::content::{Upload, Uploads};
use super::protocol::{Ask, LONGEST, receive};
use super::pull_order::{PullNews, PullOrder, PullProgress, PullWatcher, Pulled, RegistrySettings};
use super::workload::image_source::{ImageSource, Origin, names_an_archive};
use super::{Plane, ask, pull};
use crate::Workload;
use crate::sys::stopped;

/// The images of one call, each pinned once however often it is named.
pub(super) struct Pins<'a> {
    plane: &'a Plane,
    images: BTreeMap<(Origin, RegistrySettings), Arc<Image>>,
    /// The ports of the workloads in the call, and of those that have been looked up.
    targets: BTreeMap<Name, Arc<Template>>,
}

impl Plane {
    /// The images that workloads, schedules and the jobs that are kept name.
    pub async fn images(&self) -> Result<Vec<ImageInfo>, Error> {
        ask!(self, Request::Image(ImageRequest::List), Images)
    }

    /// Revokes the image with this [digest](ImageInfo::digest), as [`revoke_package`](Self::revoke_package) does a package. If
    /// the cluster has it, any other image with the same layers is revoked too.
    pub async fn revoke_image(&self, digest: &str) -> Result<(), Error> {
        self.revoke_package(digest.rsplit("sha256:").next().unwrap_or(digest)).await
    }

    /// A handle whose calls tell `watch` of each image that they have to pull, a few times a second.
    #[must_use]
    pub fn watching_pulls(&self, watch: impl Fn(&PullProgress) + Send + Sync + 'static) -> Self {
        Self { pull_watcher: Some(Arc::new(PullWatcher(Box::new(watch)))), ..self.clone() }
    }

    /// Has a controller pull it. Dropping the future ends the pull.
    pub(crate) async fn pull(&self, order: PullOrder) -> Result<Pulled, Error> {
        let tell = |progress: &PullProgress| {
            if let Some(watcher) = &self.pull_watcher {
                watcher.0(progress);
            }
        };
        let Some(dialer) = self.dialer().await? else { return pull::from_registry(self, order, tell).await };
        let mut connection = dialer.ask(&Ask::Pull(order)).await?;
        loop {
            match receive::<Result<PullNews, Error>>(&mut connection, LONGEST)
                .await
                .map_err(|_| stopped())??
            {
                PullNews::Progress(progress) => tell(&progress),
                PullNews::Done(pulled) => return Ok(pulled),
            }
        }
    }
}

impl<'a> Pins<'a> {
    pub fn new(plane: &'a Plane) -> Self {
        Self { plane, images: BTreeMap::new(), targets: BTreeMap::new() }
    }

    /// Nothing is pulled if any of them has a mistake.
    pub async fn pin_workloads(
        &mut self,
        workloads: &mut [Workload],
        uploads: &mut Uploads,
    ) -> Result<(), Error> {
        if workloads.iter().any(|one| one.mistakes.check().is_err() || !one.spec.problems().is_empty()) {
            workloads.iter().try_for_each(|one| one.mistakes.check())?;
            let faulty = workloads.iter().filter(|one| !one.spec.problems().is_empty());
            return faulty.map(|one| &one.spec).try_for_each(|spec| spec.validate());
        }
        self.targets =
            workloads.iter().map(|one| (one.spec.name.clone(), one.spec.template.clone())).collect();
        for workload in workloads.iter_mut() {
            self.number_targets(workload).await?;
        }
        for workload in workloads {
            self.pin(workload, Some(workload.spec.name.clone()), uploads).await?;
        }
        Ok(())
    }

    pub async fn pin_job(&mut self, job: &mut Workload, uploads: &mut Uploads) -> Result<(), Error> {
        self.number_targets(job).await?;
        self.pin(job, None, uploads).await
    }

    async fn pin(
        &mut self,
        workload: &mut Workload,
        name: Option<Name>,
        uploads: &mut Uploads,
    ) -> Result<(), Error> {
        let Some(ImageSource { origin, registry }) = workload.source.take().map(|source| *source) else {
            return Ok(());
        };
        let key = (origin, registry);
        if !self.images.contains_key(&key) {
            let earlier = Vec::from_iter(
                uploads.iter().filter(|(_, one)| matches!(one, Upload::Pulled)).map(|(blob, _)| *blob),
            );
            let image = self.plane.keeping(|| earlier.clone(), self.find(&key, name, uploads)).await?;
            self.images.insert(key.clone(), Arc::new(image));
        }
        workload.container_mut().expect("it has a source").image = self.images[&key].clone();
        Ok(())
    }

    async fn find(
        &self,
        (origin, registry): &(Origin, RegistrySettings),
        workload: Option<Name>,
        uploads: &mut Uploads,
    ) -> Result<Image, Error> {
        let (name, digest) = match origin.clone() {
            Origin::Archive(path) => return pull::from_archive(self.plane, path, uploads).await,
            Origin::Named(name, digest) => (name, digest),
        };
        if let Some(digest) = digest
            && let Some(image) = ask!(self.plane, Request::Image(ImageRequest::Find(digest)), Image)?.image
        {
            return Ok(Image { name, ..image });
        } else if names_an_archive(&name) {
            return Err(ErrorCode::NotFound
                .with(format!("the cluster no longer has `{name}`; give the archive's path")));
        }
        let order = PullOrder { name, digest, registry: registry.clone(), workload };
        let explain = |error: Error| error.code().with(format!("cannot pull `{}`: {error}", origin.text()));
        let Pulled { image, is_stored } = self.plane.pull(order).await.map_err(explain)?;
        uploads.extend(image.layers().filter(|_| !is_stored).map(|layer| (layer.blob, Upload::Pulled)));
        Ok(image)
    }

    /// In a private network, each target answers under the number that it has for its port now.
    async fn number_targets(&mut self, workload: &mut Workload) -> Result<(), Error> {
        let template = workload.spec.template.clone();
        let mut numbers = BTreeMap::new();
        // Running work may not read other workloads.
        let may_look = self.plane.origin.is_none_or(|origin| origin.fence.is_none());
        for (proxy, target) in template.local_proxies().filter(|_| template.has_private_ports() && may_look) {
            if let Some(target) = target {
                numbers.extend(self.number_of(workload.name(), target).await?.map(|number| (proxy, number)));
            }
        }
        if let Some(container) = workload.container_mut() {
            container.target_ports = numbers;
        }
        Ok(())
    }

    async fn number_of(&mut self, caller: &str, target: &Target) -> Result<Option<u16>, Error> {
        let refuse = |why: &str| {
            ErrorCode::Invalid.with(format!("`{caller}` connects to `{target}` by its name, but {why}"))
        };
        if !self.targets.contains_key(&target.workload) {
            let found = self.plane.definition(&target.workload).await.map_err(|error| match error.code() {
                ErrorCode::NotFound => refuse("there is no such workload; apply that first, or both at once"),
                _ => error,
            });
            self.targets.insert(target.workload.clone(), found?.spec.template);
        }
        let ports = &self.targets[&target.workload].ports;
        match &target.port {
            Some(port) => ports.get(port).copied().ok_or_else(|| refuse("that has no such port")),
            None if ports.len() == 1 => Ok(ports.values().next().copied().flatten()),
            None if ports.is_empty() => Err(refuse("that has no port; give it one, as in ports.http = 80")),
            None => Err(refuse("that has several ports; write WORKLOAD:PORT")),
        }
    }
}
