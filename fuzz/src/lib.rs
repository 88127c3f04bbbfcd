//! What the fuzz targets share.

use std::path::PathBuf;

/// For the readers that take a path. Each process has one such file.
pub fn file(bytes: &[u8]) -> PathBuf {
    let path = std::env::temp_dir().join(format!("moorline-fuzz-{}", std::process::id()));
    std::fs::write(&path, bytes).expect("the temporary directory is writable");
    path
}

/// Puts right the header of an envelope, which a blind change would rarely leave whole.
pub fn envelope(kind: moorline_kernel::base::codec::Kind, body: &[u8]) -> Vec<u8> {
    [&[kind.version(), kind as u8][..], &(body.len() as u32).to_le_bytes(), body].concat()
}

/// Whether a relative path names something below its root, by the standard library's reading.
pub fn stays_below(path: &str) -> bool {
    !path.is_empty()
        && std::path::Path::new(path).components().all(|part| matches!(part, std::path::Component::Normal(_)))
}
