//! Any bytes are refused, or unpack inside their root and within their size, by themselves and on top of themselves.
#![no_main]

use std::fs;
use std::path::Path;

use moorline_image::layer::measure;
use moorline_image::stack::Stack;
use moorline_image::unpack::{Owners, unpack};

fn size(dir: &Path) -> u64 {
    let size = |entry: fs::DirEntry| match entry.metadata() {
        Ok(meta) if meta.is_dir() => size(&entry.path()),
        Ok(meta) if std::os::unix::fs::MetadataExt::nlink(&meta) == 1 => meta.len(),
        _ => 0,
    };
    fs::read_dir(dir).into_iter().flatten().flatten().map(|entry| 1024 + size(entry)).sum()
}

libfuzzer_sys::fuzz_target!(|bytes: &[u8]| {
    // A header's checksum would stop nearly every mutation.
    let mut mended = bytes.to_vec();
    for block in mended.chunks_exact_mut(512).filter(|block| block[257..262] == *b"ustar") {
        block[148..156].fill(b' ');
        let sum: u32 = block.iter().map(|byte| u32::from(*byte)).sum();
        block[148..155].copy_from_slice(format!("{sum:06o}\0").as_bytes());
    }
    let Some(layer) = measure(&mended[..]).ok().filter(|layer| layer.bytes < 64 << 20) else { return };
    let scratch = tempfile::tempdir().unwrap();
    let victim = scratch.path().join("victim");
    fs::write(&victim, "safe").unwrap();
    let mut roots = Vec::new();
    for name in ["lower", "upper"] {
        let root = scratch.path().join(name);
        let unpacked = unpack(&mended[..], &layer, &root, &roots, Owners::Own);
        assert!(size(&root) <= layer.bytes);
        roots.insert(0, root);
        if unpacked.is_err() {
            break;
        }
    }
    assert_eq!(fs::read_dir(scratch.path()).unwrap().count(), roots.len() + 1);
    assert_eq!(fs::read(&victim).unwrap(), b"safe");
    assert_eq!(std::os::unix::fs::MetadataExt::nlink(&victim.metadata().unwrap()), 1);
    let _ = Stack(roots).read("/etc/passwd");
});
