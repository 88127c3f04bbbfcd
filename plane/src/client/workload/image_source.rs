use std::path::{Path, PathBuf};

use moorline_kernel::base::{Digest, Error};

use crate::client::pull_order::RegistrySettings;

/// Where the image of a workload comes from, until that is applied.
#[derive(Clone, Debug, PartialEq, Eq)]
pub(crate) struct ImageSource {
    pub origin: Origin,
    pub registry: RegistrySettings,
}

#[derive(Clone, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub(crate) enum Origin {
    /// Without its digest.
    Named(String, Option<Digest>),
    Archive(PathBuf),
}

impl Origin {
    /// `locate` turns the path of an archive into one that can be opened.
    pub fn parse(text: &str, locate: impl FnOnce(&Path) -> PathBuf) -> Result<Self, Error> {
        // With a digest, the cluster may have it already, whatever it came from.
        if let Some((name, hex)) = text.rsplit_once("@sha256:") {
            return Ok(Self::Named(name.into(), Some(hex.parse()?)));
        } else if names_an_archive(text) {
            return Ok(Self::Archive(locate(text.as_ref())));
        }
        #[cfg(feature = "images")]
        text.parse::<moorline_image::Reference>()?;
        Ok(Self::Named(text.into(), None))
    }

    /// As it would be written.
    pub fn text(&self) -> String {
        match self {
            Self::Named(name, None) => name.clone(),
            Self::Named(name, Some(digest)) => format!("{name}@sha256:{digest}"),
            Self::Archive(path) => Path::new(".").join(path).display().to_string(),
        }
    }

    /// The last name of its repository, or its file's without the extension.
    pub fn short_name(&self) -> &str {
        match self {
            Self::Named(name, _) => name.rsplit('/').next().and_then(|last| last.split(':').next()),
            Self::Archive(path) => path.file_stem().and_then(|stem| stem.to_str()),
        }
        .unwrap_or("job")
    }
}

pub(crate) fn names_an_archive(text: &str) -> bool {
    ["/", "./", "../"].iter().any(|start| text.starts_with(start)) || text.ends_with(".tar")
}
