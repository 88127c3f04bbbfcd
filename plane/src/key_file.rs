//! Keys that an operator keeps in files of their own.

use std::path::Path;

use moorline_kernel::base::{Error, ErrorCode, Identity};

use crate::state_dir;

pub(crate) fn create(file: &Path) -> Result<Identity, Error> {
    if file.exists() {
        return Err(ErrorCode::Conflict.with(format!("{} exists already", file.display())));
    }
    let identity = Identity::from_secret(&state_dir::random()?);
    state_dir::write_key(file, &identity).map(|()| identity)
}

/// Whether the file is a node's key, a signing key or a recovery key.
pub(crate) fn is_key(file: &Path, size: u64) -> bool {
    let text =
        (size < 256).then(|| std::fs::read_to_string(file).ok()).flatten().map(zeroize::Zeroizing::new);
    let mut words = text.iter().flat_map(|text| text.split_whitespace());
    let secret = words.next().and_then(|word| hex::FromHex::from_hex(word).ok());
    secret.is_some_and(|secret| words.eq([Identity::from_secret(&secret).id().to_string()]))
}

pub(crate) fn read(file: &Path, what: &str) -> Result<Identity, Error> {
    let invalid = |why: &str| ErrorCode::InvalidFile.with(format!("{} {why}", file.display()));
    match state_dir::read_key(file) {
        Err(error) if error.code() == ErrorCode::Damaged => {
            Err(invalid(&format!("is not a {what}, or has been altered")))
        }
        read => read?.ok_or_else(|| invalid("does not exist")),
    }
}
