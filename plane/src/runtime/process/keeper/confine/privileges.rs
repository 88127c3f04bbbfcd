//! The capabilities that a process keeps.

use std::io;

use rustix::thread::{self, CapabilitySet, CapabilitySets};

use crate::runtime::process::keeper::launch_spec::Program;

/// Changes the user, and leaves a confined process only the capabilities that it names. It cannot gain more by running
/// a program, even as uid 0, since it was told `no_new_privs`.
pub(crate) fn drop_privileges(
    program: &Program,
    change_user: impl FnOnce() -> io::Result<()>,
) -> io::Result<()> {
    let named =
        program.capabilities.iter().filter_map(|name| CapabilitySet::from_name(&name.to_ascii_uppercase()));
    let kept: CapabilitySet = named.collect();
    if !kept.is_empty() {
        thread::set_keep_capabilities(true)?;
    }
    change_user()?;
    let is_limited = program.walls.is_some() || (program.account.is_some() && !kept.is_empty());
    if is_limited { keep_only(kept) } else { Ok(()) }
}

pub(super) fn keep_only(kept: CapabilitySet) -> io::Result<()> {
    thread::set_capabilities(None, CapabilitySets { effective: kept, permitted: kept, inheritable: kept })?;
    for capability in kept.iter() {
        thread::configure_capability_in_ambient_set(capability, true)?;
    }
    Ok(())
}
