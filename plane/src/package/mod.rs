//! Package files: a magic string, one envelope with the manifest, and then the bytes of each listed file.

mod pack;

use std::fs::{self, File};
use std::io::{self, BufReader, Read, Write};

use std::path::{Path, PathBuf};
use std::sync::Arc;

use moorline_kernel::api::PackageInfo;
use moorline_kernel::base::codec::{self, DecodeError, Kind};
use moorline_kernel::base::{Error, Identity, NodeId, clip, units};
use moorline_kernel::limits;
use moorline_kernel::model::{Blob, PackageHead, PackageManifest, PackageRef, Packed};

pub use self::pack::Pack;
use crate::files;
use crate::sys::key_file;
use crate::sys::os::{DiskSync, private_file, set_mode, symlink};

const MAGIC: &[u8; 8] = b"moorpkg\n";
/// Where an unpacked package keeps its manifest. No package has a `*.moor` of its own at the top.
const MANIFEST: &str = ".moor";

/// A package's file, of which every byte and every signature has been checked.
#[derive(Clone, Debug, PartialEq, Eq)]
pub struct Package {
    pub(crate) path: PathBuf,
    pub(crate) reference: Arc<PackageRef>,
}

/// The secret with which packages are signed. Hosts are told to trust its [`public`](Self::public) half.
#[derive(Clone, Debug)]
pub struct SigningKey(Identity);

impl SigningKey {
    /// Makes a key in a new, owner-only file. This blocks.
    pub fn create(file: impl AsRef<Path>) -> Result<Self, Error> {
        key_file::create(file.as_ref()).map(Self)
    }

    /// Reads a key from its file. This blocks.
    pub fn read(file: impl AsRef<Path>) -> Result<Self, Error> {
        key_file::read(file.as_ref(), "signing key").map(Self)
    }

    /// The half that names the signer, which is written like a node's id.
    pub fn public(&self) -> NodeId {
        self.0.id()
    }
}

impl Package {
    /// Reads and checks a package. That its signatures are true does not say that its signers are to be trusted.
    /// This blocks.
    pub fn open(file: impl AsRef<Path>) -> Result<Self, Error> {
        let path = file.as_ref();
        let read = || {
            let (PackageManifest { head, signatures, .. }, blob) =
                read(File::open(path)?, |_, _| Ok(io::sink()))?;
            Ok(Self {
                path: std::path::absolute(path)?,
                reference: Arc::new(PackageRef { head, signatures, blob }),
            })
        };
        read().map_err(|error: io::Error| files::invalid(path, error))
    }

    /// Its id, entry points and signers.
    pub fn info(&self) -> PackageInfo {
        (&*self.reference).into()
    }

    /// Where the file is. It is read again when a workload or a job that names it is sent to the cluster.
    pub fn path(&self) -> &Path {
        &self.path
    }
}

/// Passes bytes on, and hashes them.
struct Hashed<T>(T, blake3::Hasher);

impl<T> Hashed<T> {
    fn blob(&self) -> Blob {
        Blob { digest: self.1.finalize().into(), size: self.1.count() }
    }
}

fn measure(file: &Path) -> io::Result<Blob> {
    let mut file = Hashed(File::open(file)?, blake3::Hasher::new());
    io::copy(&mut BufReader::with_capacity(256 << 10, &mut file), &mut io::sink()).map(|_| file.blob())
}

impl<R: Read> Read for Hashed<R> {
    fn read(&mut self, buffer: &mut [u8]) -> io::Result<usize> {
        self.0.read(buffer).inspect(|length| _ = self.1.update(&buffer[..*length]))
    }
}

/// Checks a whole package, and copies each of its files to what `open` gives for it.
pub(crate) fn read<W: Write>(
    source: impl Read,
    mut open: impl FnMut(&PackageManifest, usize) -> io::Result<W>,
) -> io::Result<(PackageManifest, Blob)> {
    let mut source = BufReader::with_capacity(
        256 << 10,
        Hashed(source.take(limits::BLOB_BYTES + 1), blake3::Hasher::new()),
    );
    let manifest = read_manifest(&mut source)?;
    for (position, (path, packed)) in manifest.list.iter().enumerate() {
        let mut sink = open(&manifest, position)?;
        let Packed::File { content, .. } = packed else { continue };
        let mut file = Hashed(source.by_ref().take(content.size), blake3::Hasher::new());
        io::copy(
            &mut BufReader::with_capacity(content.size.clamp(1, 256 << 10) as usize, &mut file),
            &mut sink,
        )?;
        if file.blob() != *content {
            return Err(io::Error::other(format!(
                "`{}` in it is cut short, or has been altered",
                clip(path, 100)
            )));
        }
    }
    match source.read(&mut [0])? {
        0 if source.get_ref().1.count() <= limits::BLOB_BYTES => Ok((manifest, source.get_ref().blob())),
        _ => Err(io::Error::other(format!(
            "something follows its last file, or it is over {}",
            units::size(limits::BLOB_BYTES)
        ))),
    }
}

fn encode_manifest(manifest: &PackageManifest) -> Vec<u8> {
    [&MAGIC[..], &codec::encode(Kind::Package, manifest)].concat()
}

fn read_manifest(source: &mut impl Read) -> io::Result<PackageManifest> {
    let mut envelope = Vec::new();
    let foreign = || io::Error::other("it is not a package; make one with `moorline pack`");
    source.by_ref().take(MAGIC.len() as u64 + 6).read_to_end(&mut envelope)?;
    envelope = envelope.strip_prefix(MAGIC).ok_or_else(foreign)?.to_vec();
    let [_, kind, a, b, c, d] = envelope[..] else { return Err(foreign()) };
    let length = u32::from_le_bytes([a, b, c, d]);
    if kind != Kind::Package as u8 || length as usize > limits::PACKAGE_LIST_BYTES {
        return Err(foreign());
    }
    source.take(length.into()).read_to_end(&mut envelope)?;
    let manifest: PackageManifest = codec::decode(Kind::Package, &envelope).map_err(|error| match error {
        DecodeError::Version(_) | DecodeError::Newer => io::Error::other(error),
        DecodeError::Malformed => io::Error::other("its manifest is cut short, or has been altered"),
    })?;
    manifest.check().map(|()| manifest).map_err(io::Error::other)
}

/// Makes `dir`, which is durable if this succeeds. Its files are read-only. This blocks.
pub(crate) fn unpack(file: &Path, head: &PackageHead, dir: &Path) -> io::Result<()> {
    fs::create_dir(dir)?;
    let sync = DiskSync::begin(dir)?;
    let (manifest, _) = read(File::open(file)?, |manifest, position| -> io::Result<Box<dyn Write>> {
        match &manifest.list[position] {
            _ if position == 0 && manifest.head != *head => Err(io::Error::other("it is another package")),
            (path, Packed::Directory) => fs::create_dir(dir.join(path)).map(|()| Box::new(io::sink()) as _),
            (path, Packed::File { .. }) => {
                Ok(Box::new(private_file().create_new(true).open(dir.join(path))?))
            }
            (_, Packed::Link(_)) => Ok(Box::new(io::sink())),
        }
    })?;
    private_file().create_new(true).open(dir.join(MANIFEST))?.write_all(&encode_manifest(&manifest))?;
    // Links come last, so that nothing is written through one, even on a disk that takes `a` and `A` for one name.
    for (path, packed) in &manifest.list {
        if let Packed::Link(target) = packed {
            symlink(target, dir.join(path))?;
        }
    }
    for (path, packed) in &manifest.list {
        let mode = match packed {
            Packed::Directory => 0o755,
            Packed::File { executable: true, .. } => 0o555,
            Packed::File { .. } => 0o444,
            Packed::Link(_) => continue,
        };
        set_mode(&dir.join(path), mode)?;
    }
    set_mode(dir, 0o755).and_then(|()| sync.finish())
}

/// Whether all that was unpacked there is as it was. What a run has added is no concern. This blocks.
pub(crate) fn is_intact(dir: &Path, head: &PackageHead) -> bool {
    let holds = |(path, packed): &(String, Packed)| match packed {
        Packed::Directory => dir.join(path).symlink_metadata().is_ok_and(|meta| meta.is_dir()),
        Packed::File { content, .. } => {
            dir.join(path).is_file() && measure(&dir.join(path)).is_ok_and(|found| found == *content)
        }
        Packed::Link(target) => fs::read_link(dir.join(path)).is_ok_and(|found| found == *target),
    };
    let manifest = File::open(dir.join(MANIFEST)).and_then(|mut file| read_manifest(&mut file));
    manifest.is_ok_and(|manifest| manifest.head == *head && manifest.list.iter().all(holds))
}
