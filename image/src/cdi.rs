//! The Container Device Interface: files in which a vendor's tool says what a container needs for each device.

use std::collections::BTreeSet;
use std::fs::{self, File};
use std::io::{self, Read};
use std::path::{Path, PathBuf};

use moorline_kernel::base::clip;
use serde::Deserialize;

const LARGEST: u64 = 4 << 20;

#[derive(Deserialize)]
#[serde(rename_all = "camelCase")]
struct Spec {
    kind: String,
    devices: Vec<Device>,
    #[serde(default)]
    container_edits: Edits,
}

#[derive(Deserialize)]
#[serde(rename_all = "camelCase")]
struct Device {
    name: String,
    #[serde(default)]
    container_edits: Edits,
}

#[derive(Clone, Debug, Default, Deserialize)]
#[serde(default, rename_all = "camelCase")]
pub struct Edits {
    /// As `NAME=VALUE`.
    pub env: Vec<String>,
    pub device_nodes: Vec<DeviceNode>,
    pub mounts: Vec<Mount>,
    pub hooks: Vec<Hook>,
    pub additional_gids: Vec<u32>,
}

#[derive(Clone, Debug, Deserialize)]
#[serde(rename_all = "camelCase")]
pub struct DeviceNode {
    pub path: String,
    pub host_path: Option<String>,
}

#[derive(Clone, Debug, Deserialize)]
#[serde(rename_all = "camelCase")]
pub struct Mount {
    pub host_path: String,
    pub container_path: String,
    #[serde(default)]
    pub options: Vec<String>,
}

#[derive(Clone, Debug, Deserialize)]
#[serde(rename_all = "camelCase")]
pub struct Hook {
    pub hook_name: String,
    pub path: String,
    /// With the program's name first.
    #[serde(default)]
    pub args: Vec<String>,
    #[serde(default)]
    pub env: Vec<String>,
}

/// What the GPUs with these ids need, by the files in `dirs`. A later directory goes over an earlier one.
pub fn edits(dirs: &[PathBuf], gpus: &[String]) -> io::Result<Edits> {
    let mut specs = Vec::new();
    let mut unread = String::new();
    for dir in dirs.iter().rev() {
        let files =
            BTreeSet::from_iter(fs::read_dir(dir).into_iter().flatten().flatten().map(|entry| entry.path()));
        for path in
            files.iter().filter(|path| path.extension().is_some_and(|end| end == "json" || end == "yaml"))
        {
            match read(path) {
                Ok(spec) => specs.push(spec),
                // It may be about something else altogether.
                Err(error) => {
                    unread = format!("{} cannot be read ({}); ", path.display(), clip(&error.to_string(), 80))
                }
            }
        }
    }
    specs.retain(|spec| spec.kind.ends_with("/gpu"));
    let mut all = Edits::default();
    let mut used = BTreeSet::new();
    for gpu in gpus {
        let find = |(at, spec): (usize, &'_ Spec)| {
            spec.devices
                .iter()
                .find(|device| device.name == *gpu)
                .map(|device| (at, device.container_edits.clone()))
        };
        let (at, own) = specs.iter().enumerate().find_map(find).ok_or_else(|| {
            io::Error::other(format!(
                "{unread}no CDI file names the GPU `{gpu}`; make one, as with `nvidia-ctk cdi generate`"
            ))
        })?;
        if used.insert(at) {
            all.add(specs[at].container_edits.clone());
        }
        all.add(own);
    }
    Ok(all)
}

/// JSON is YAML too.
fn read(path: &Path) -> io::Result<Spec> {
    let text = io::read_to_string(File::open(path)?.take(LARGEST))?;
    serde_saphyr::from_str(&text).map_err(io::Error::other)
}

impl Edits {
    fn add(&mut self, other: Self) {
        self.env.extend(other.env);
        self.device_nodes.extend(other.device_nodes);
        self.mounts.extend(other.mounts);
        self.hooks.extend(other.hooks);
        self.additional_gids.extend(other.additional_gids);
    }
}
