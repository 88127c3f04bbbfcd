//! Extended attributes, which is how Linux keeps ACLs too. No link is followed.

use std::collections::BTreeMap;
use std::ffi::{OsStr, OsString};
use std::io;
use std::os::unix::ffi::{OsStrExt, OsStringExt};
use std::path::Path;

pub(super) type Attributes = BTreeMap<Vec<u8>, Vec<u8>>;

/// Setting it changes the mode, after which the owner may no longer set others.
pub(super) const ACL: &[u8] = b"system.posix_acl_access";
pub(super) const DEFAULT_ACL: &[u8] = b"system.posix_acl_default";
/// It is given by the policy of the machine that the file is on.
pub(super) const LABEL: &[u8] = b"security.selinux";

fn names(path: &Path) -> io::Result<Vec<OsString>> {
    match xattr::list(path) {
        Err(error) if error.kind() == io::ErrorKind::Unsupported => Ok(Vec::new()),
        names => Ok(names?.filter(|name| name.as_bytes() != LABEL).collect()),
    }
}

pub(super) fn read(path: &Path) -> io::Result<Attributes> {
    let mut attributes = Attributes::new();
    for name in names(path)? {
        attributes.extend(xattr::get(path, &name)?.map(|value| (name.into_vec(), value)));
    }
    Ok(attributes)
}

/// Leaves exactly these.
pub(super) fn write(path: &Path, attributes: &Attributes) -> io::Result<()> {
    for name in names(path)?.into_iter().filter(|name| !attributes.contains_key(name.as_bytes())) {
        xattr::remove(path, name)?;
    }
    for (name, value) in
        attributes.iter().filter(|(name, _)| *name != ACL).chain(attributes.get_key_value(ACL))
    {
        let name = OsStr::from_bytes(name);
        xattr::set(path, name, value).map_err(|error| {
            io::Error::new(error.kind(), format!("its attribute {} cannot be set: {error}", name.display()))
        })?;
    }
    Ok(())
}

/// Whether only root can set it, so that it could give a program more than its user has.
pub(super) fn is_privileged(name: &[u8]) -> bool {
    name.starts_with(b"security.") || name.starts_with(b"trusted.")
}
