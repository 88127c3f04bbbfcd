//! The files that a host gives a container, in a directory that the container has mounted and cannot change. Writing
//! blocks.
//!
//! ```text
//! files/PATH       a config file
//! secrets/NAME     a secret that is delivered as a file
//! etc/hosts, etc/resolv.conf, ingress
//! ```
//!
//! An entry point may become any user, so anyone may read them. On the host, only the node can enter the folder around.

use std::fs;
use std::io::{self, Write};
use std::path::{Path, PathBuf};

use zeroize::Zeroizing;

use crate::sys::absent_is_fine;
use crate::sys::os::{private_file, set_mode};

pub(super) const INGRESS: &str = "ingress";

pub(super) struct Given(pub PathBuf);

/// For a path that is absolute or relative to the working directory.
pub(super) fn file(path: &str) -> PathBuf {
    path.strip_prefix('/')
        .map_or_else(|| Path::new("workdir").join(path), |rest| Path::new("files").join(rest))
}

pub(super) fn secret(variable: &str) -> PathBuf {
    Path::new("secrets").join(variable)
}

impl Given {
    /// Replaces the file at once, and says whether it differed.
    pub fn put(&self, name: &Path, bytes: &[u8]) -> io::Result<bool> {
        let path = self.0.join(name);
        if fs::read(&path).is_ok_and(|present| *Zeroizing::new(present) == bytes) {
            return Ok(false);
        }
        fs::create_dir_all(path.parent().unwrap_or(&self.0))?;
        for dir in path.ancestors().skip(1).take_while(|dir| dir.starts_with(&self.0)) {
            set_mode(dir, 0o755)?;
        }
        let draft =
            self.0.with_added_extension(blake3::hash(name.as_os_str().as_encoded_bytes()).to_hex().as_str());
        absent_is_fine(fs::remove_file(&draft))?;
        private_file().create_new(true).open(&draft)?.write_all(bytes)?;
        set_mode(&draft, if bytes.starts_with(b"#!") { 0o555 } else { 0o444 })?;
        fs::rename(draft, path).map(|()| true)
    }

    /// Makes its copy of the ingress file the same as the `original`, if this is a container's.
    pub fn follow_ingress(&self, original: &Path) -> io::Result<()> {
        match fs::read(original) {
            _ if !self.0.exists() => Ok(()),
            Ok(url) => self.put(INGRESS.as_ref(), &Zeroizing::new(url)).map(drop),
            Err(_) => absent_is_fine(fs::remove_file(self.0.join(INGRESS))),
        }
    }
}
