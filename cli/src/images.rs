//! `image`.

use clap::Subcommand;
use moorline::{ImageInfo, Plane, Result};

use crate::output::{Output, note, size, table};

#[derive(Debug, Subcommand)]
pub enum ImageVerb {
    /// List the images that workloads, schedules and kept jobs name
    Ls,
    /// Stop all that runs from an image, and refuse it from now on. This cannot be undone
    Revoke {
        /// Its digest, as `image ls` shows it
        digest: String,
    },
}

pub async fn run(verb: ImageVerb, plane: &Plane, out: Output) -> Result<()> {
    let images = plane.images().await?;
    match verb {
        ImageVerb::Ls => {
            let row = |image: &ImageInfo| {
                [image.name.clone(), image.digest.clone(), image.architectures.join(","), size(image.bytes)]
            };
            out.show(&images, || table(["IMAGE", "DIGEST", "ARCHITECTURES", "SIZE"], images.iter().map(row)));
        }
        ImageVerb::Revoke { digest } => {
            plane.revoke_image(&digest).await?;
            // A mistyped digest can be revoked as well as any.
            if !images.iter().any(|image| image.digest.ends_with(&digest) || digest.ends_with(&image.digest))
            {
                note("warning: `moorline image ls` has no image with that digest");
            }
            out.done(format_args!("the image {digest} will not run again"));
        }
    }
    Ok(())
}
