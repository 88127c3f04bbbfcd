//! The images that a cluster has. They have no table: each is in the templates that name it, and its layers are blobs.

use std::collections::{BTreeMap, BTreeSet};

use super::staging::BlobView;
use crate::api::ImageInfo;
use crate::base::Digest;
use crate::model::{Image, Layer};

impl<'a> BlobView<'a> {
    /// One may come many times.
    pub fn images(self) -> impl Iterator<Item = &'a Image> {
        let workloads = self.workloads.values().flat_map(|row| row.templates.values());
        let kinds = self.jobs.kinds().values().chain(self.schedules.values().map(|row| &row.spec.kind));
        workloads.chain(kinds.map(|kind| &kind.template)).filter_map(|template| template.image())
    }

    pub fn image_infos(self) -> Vec<ImageInfo> {
        let distinct = BTreeMap::from_iter(self.images().map(|image| ((&image.name, image.digest), image)));
        distinct.into_values().map(ImageInfo::from).collect()
    }

    /// The image with this digest, if a quorum has all its layers.
    pub fn stored_image(self, digest: Digest) -> Option<&'a Image> {
        let found = self.images().filter(|image| image.digest == digest);
        found
            .filter(|image| image.layers().all(|layer| self.has(layer)))
            .max_by_key(|image| image.variants.len())
    }

    /// Those of the layers with these digests that a quorum has.
    pub fn stored_layers(self, mut digests: BTreeSet<Digest>) -> Vec<Layer> {
        let all = self.images().flat_map(Image::layers);
        all.filter(|layer| self.has(layer) && digests.remove(&layer.digest)).copied().collect()
    }

    fn has(self, layer: &Layer) -> bool {
        self.blobs.check_stored(layer.blob).is_ok()
    }
}
