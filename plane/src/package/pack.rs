//! Makes a package of a directory.

use std::collections::{BTreeMap, BTreeSet};
use std::fs::{self, File};
use std::io::{self, Read, Write};

use std::path::{Path, PathBuf};

use moorline_kernel::base::{Error, ErrorCode, Name, clip, units};
use moorline_kernel::limits;
use moorline_kernel::model::{PackageHead, PackageManifest, Packed};

use super::{MAGIC, Package, SigningKey, encode_manifest, measure};
use crate::files;
use crate::mistakes::Mistakes;
use crate::sys::disk::{holds_another_kind, replace_file};
use crate::sys::{key_file, os};

/// As `std::env::consts` has them, for the systems that can be hosts.
const SYSTEMS: &str = "linux macos freebsd netbsd openbsd dragonfly android illumos solaris windows";
const ARCHITECTURES: &str =
    "x86_64 aarch64 x86 arm riscv64 riscv32 powerpc64 powerpc s390x mips64 mips loongarch64 sparc64";

/// The making of a [`Package`]. The same files give the same package, whoever owns them and however old they are.
///
/// It takes every file, directory and link, but for `.git` and other packages (`*.moor`) at the top.
///
/// ```
/// # async fn example(plane: moorline::Plane) -> moorline::Result<()> {
/// use moorline::{Pack, SigningKey, Workload};
///
/// let package = Pack::new("dist").entry("bin/app").sign(&SigningKey::read("release.key")?).write("app.moor")?;
/// plane.apply(Workload::package("app", &package)).await?;
/// # Ok(()) }
/// ```
#[derive(Clone, Debug)]
#[must_use]
pub struct Pack {
    dir: PathBuf,
    name: Option<Name>,
    entries: Vec<(Option<Name>, String)>,
    variables: BTreeSet<String>,
    keys: Vec<SigningKey>,
    mistakes: Mistakes,
}

impl Pack {
    /// Of this directory.
    pub fn new(dir: impl AsRef<Path>) -> Self {
        Self {
            dir: dir.as_ref().into(),
            name: None,
            entries: Vec::new(),
            variables: BTreeSet::new(),
            keys: Vec::new(),
            mistakes: Mistakes::default(),
        }
    }

    /// The package's name; by default, the directory's.
    pub fn name(mut self, name: &str) -> Self {
        self.name = Some(self.mistakes.name(name));
        self
    }

    /// The file to run, as a path inside the directory. A Linux binary is for its own architecture, and anything else
    /// for any host. Repeatable. Without one, the directory must have exactly one executable file.
    pub fn entry(mut self, path: impl Into<String>) -> Self {
        self.entries.push((None, path.into()));
        self
    }

    /// The file to run on `OS-ARCH`, on `OS` or on `any` host, with Rust's names: `linux-x86_64`, `macos`.
    pub fn entry_for(mut self, platform: &str, path: impl Into<String>) -> Self {
        let platform = platform.trim().to_ascii_lowercase().replace('/', "-");
        let others = [
            ("amd64", "x86_64"),
            ("x64", "x86_64"),
            ("x86-64", "x86_64"),
            ("arm64", "aarch64"),
            ("darwin", "macos"),
        ];
        let platform =
            others.into_iter().fold(platform, |platform, (theirs, ours)| platform.replace(theirs, ours));
        let (os, arch) = platform.split_once('-').map_or((&*platform, None), |(os, arch)| (os, Some(arch)));
        let known = |all: &str, name| all.split(' ').any(|one| one == name);
        if platform != PackageHead::ANY
            && !(known(SYSTEMS, os) && arch.is_none_or(|arch| known(ARCHITECTURES, arch)))
        {
            let why = format!(
                "`{}` is no platform; write `any`, an OS such as `linux`, or `linux-x86_64`, `macos-aarch64`",
                clip(&platform, 80)
            );
            self.mistakes.note::<()>(Err(ErrorCode::Invalid.with(why)));
        }
        self.entries.push((Some(self.mistakes.name(&platform)), path.into()));
        self
    }

    /// Names a variable that it may be given, plain or secret, on a host that [runs only
    /// packages](crate::NodeBuilder::packages_only). Repeatable.
    pub fn env(mut self, name: impl Into<String>) -> Self {
        self.variables.insert(name.into());
        self
    }

    /// Signs it. Repeatable.
    pub fn sign(mut self, key: &SigningKey) -> Self {
        self.keys.push(key.clone());
        self
    }

    /// Writes the package, whole or not at all. It replaces only another package. This blocks.
    pub fn write(self, file: impl AsRef<Path>) -> Result<Package, Error> {
        let file = file.as_ref();
        let invalid =
            |why: String| ErrorCode::Invalid.with(format!("cannot pack {}: {why}", self.dir.display()));
        self.mistakes.check()?;
        let root = self.dir.canonicalize().map_err(|error| files::invalid(&self.dir, error))?;
        if holds_another_kind(file, MAGIC) {
            return Err(ErrorCode::Conflict.with(format!("{} exists, and is not a package", file.display())));
        }
        let list = list(&root, file.canonicalize().ok()).map_err(|error| invalid(error.to_string()))?;
        let name = self
            .name
            .clone()
            .unwrap_or_else(|| Name::lossy(&root.file_name().unwrap_or_default().to_string_lossy()));
        let entries = self.entry_points(&root, &list).map_err(invalid)?;
        let mut manifest = PackageManifest::new(name, entries, self.variables.clone(), list)
            .map_err(|error| invalid(error.to_string()))?;
        for key in &self.keys {
            manifest.sign(&key.0);
        }
        let envelope = encode_manifest(&manifest);
        if envelope.len() > limits::PACKAGE_LIST_BYTES {
            return Err(invalid(format!("its {} files are too many", manifest.list.len())));
        }
        replace_file(file, |draft| {
            let mut out = io::BufWriter::with_capacity(256 << 10, File::options().write(true).open(draft)?);
            out.write_all(&envelope)?;
            for (path, packed) in &manifest.list {
                if let Packed::File { content, .. } = packed {
                    io::copy(&mut File::open(root.join(path))?.take(content.size), &mut out)?;
                }
            }
            out.flush()?;
            // A file may have changed since it was listed.
            super::read(File::open(draft)?, |_, _| Ok(io::sink()))?;
            os::set_mode(draft, 0o644)
        })?;
        Package::open(file)
    }

    fn entry_points(&self, root: &Path, list: &[(String, Packed)]) -> Result<BTreeMap<Name, String>, String> {
        let runs = list.iter().filter(|(_, packed)| matches!(packed, Packed::File { executable: true, .. }));
        let given =
            match (&self.entries[..], &runs.map(|(path, _)| path.clone()).take(4).collect::<Vec<_>>()[..]) {
                ([], [only]) => vec![(None, only.clone())],
                ([], []) => return Err("it has no executable file to run; `chmod +x` one".into()),
                ([], several) => {
                    return Err(format!(
                        "say with --entry which file to run, such as {}",
                        clip(&several.join(" or "), 200)
                    ));
                }
                (given, _) => given.to_vec(),
            };
        let mut entries = BTreeMap::new();
        for (platform, path) in given {
            let path = path.trim_start_matches("./").to_owned();
            let runs = |meta: fs::Metadata| meta.is_file() && os::is_executable(&meta);
            if root.join(&path).is_symlink() && !root.join(&path).metadata().is_ok_and(runs) {
                return Err(format!("the entry point `{path}` is a link to no executable file"));
            }
            let platform = platform.unwrap_or_else(|| platform_of(&root.join(&path)));
            if let Some(other) = entries.insert(platform.clone(), path.clone()) {
                return Err(format!("both `{other}` and `{path}` are the entry point for `{platform}`"));
            }
        }
        Ok(entries)
    }
}

/// By the machine in its ELF header, if it has one.
fn platform_of(file: &Path) -> Name {
    let mut header = [0; 20];
    let _ = fs::metadata(file)
        .is_ok_and(|meta| meta.is_file())
        .then(|| File::open(file)?.read_exact(&mut header));
    Name::lossy(match header {
        [0x7f, b'E', b'L', b'F', .., machine, 0] => match machine {
            3 => "linux-x86",
            40 => "linux-arm",
            62 => "linux-x86_64",
            183 => "linux-aarch64",
            243 => "linux-riscv64",
            _ => "linux",
        },
        _ => PackageHead::ANY,
    })
}

/// `out` is the package's own file, which may be inside from an earlier time.
fn list(root: &Path, out: Option<PathBuf>) -> io::Result<Vec<(String, Packed)>> {
    let mut list = Vec::new();
    let mut pending = vec![String::new()];
    let mut bytes = 0u64;
    let mount = os::Mount::of(root)?;
    while let Some(path) = pending.pop() {
        let full = root.join(&path);
        mount.check(&full)?;
        let about = |error: io::Error| io::Error::other(format!("{}: {error}", full.display()));
        let text = |name: std::ffi::OsString| {
            name.into_string().map_err(|name| about(io::Error::other(format!("{name:?} is not UTF-8"))))
        };
        let meta = fs::symlink_metadata(&full).map_err(about)?;
        let packed = if meta.is_dir() {
            let names = fs::read_dir(&full).map_err(about)?.map(|child| text(child?.file_name()));
            let mut names = names.collect::<io::Result<Vec<_>>>()?;
            names.retain(|name| {
                (!path.is_empty() || (name != ".git" && !name.ends_with(".moor")))
                    && Some(full.join(name)) != out
            });
            names.sort();
            pending.extend(
                names
                    .into_iter()
                    .rev()
                    .map(|name| if path.is_empty() { name } else { format!("{path}/{name}") }),
            );
            Packed::Directory
        } else if meta.is_symlink() {
            Packed::Link(text(fs::read_link(&full).map_err(about)?.into_os_string())?)
        } else if meta.is_file() {
            bytes = bytes.saturating_add(meta.len());
            if bytes > limits::BLOB_BYTES {
                return Err(io::Error::other(format!(
                    "a package is at most {}",
                    units::size(limits::BLOB_BYTES)
                )));
            }
            if key_file::is_key(&full, meta.len()) {
                return Err(about(io::Error::other("it is a secret key, and would be shipped")));
            }
            Packed::File { content: measure(&full).map_err(about)?, executable: os::is_executable(&meta) }
        } else {
            return Err(about(io::Error::other("it is not a file, a directory or a link")));
        };
        list.extend((!path.is_empty()).then_some((path, packed)));
    }
    Ok(list)
}
