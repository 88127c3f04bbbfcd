//! Files that hold one key: a node's, a signing key or a recovery key.

use std::fs;
use std::path::Path;

use moorline_kernel::base::{Error, ErrorCode, Identity};

use super::disk::replace_file;
use super::state_files::{damaged, read_small};
use super::{io_error, os, random};

pub(crate) fn create(file: &Path) -> Result<Identity, Error> {
    if file.exists() {
        return Err(ErrorCode::Conflict.with(format!("{} exists already", file.display())));
    }
    let identity = Identity::from_secret(&random()?);
    write_key(file, &identity).map(|()| identity)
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
    match read_key(file) {
        Err(error) if error.code() == ErrorCode::Damaged => {
            Err(invalid(&format!("is not a {what}, or has been altered")))
        }
        read => read?.ok_or_else(|| invalid("does not exist")),
    }
}

pub(crate) fn write_key(path: &Path, identity: &Identity) -> Result<(), Error> {
    // Any 32 bytes are a key, so without the id a flipped bit would pass for another node.
    replace_file(path, |draft| {
        fs::write(draft, format!("{}\n{}\n", hex::encode(identity.secret()), identity.id()))
    })
}

pub(crate) fn read_key(path: &Path) -> Result<Option<Identity>, Error> {
    let path = path.to_owned();
    let Some(text) = read_small(&path)? else { return Ok(None) };
    let mut words = text.split_whitespace();
    let mut secret = [0; 32];
    hex::decode_to_slice(words.next().unwrap_or_default(), &mut secret)
        .map_err(|_| damaged(&path, "it does not begin with 64 hex digits"))?;
    let identity = Identity::from_secret(&secret);
    if !words.eq([identity.id().to_string()]) {
        return Err(damaged(&path, "its key does not match the id after it"));
    }
    if fs::metadata(&path).is_ok_and(|metadata| os::is_open_to_others(&metadata)) {
        tracing::warn!(path = %path.display(), "others could read the node's key; making it owner-only");
        os::set_mode(&path, 0o600).map_err(io_error(path.display()))?;
    }
    Ok(Some(identity))
}
