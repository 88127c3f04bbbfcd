//! The capabilities that a process keeps.

use std::io;

use rustix::thread::{self, CapabilitySet, CapabilitySets};

use crate::runtime::process::keeper::launch_spec::Program;

/// What a container's root has, so that an entry point can set up its files and become another user. None of them reaches
/// outside the container.
const OF_A_CONTAINERS_ROOT: CapabilitySet = CapabilitySet::CHOWN
    .union(CapabilitySet::DAC_OVERRIDE)
    .union(CapabilitySet::FOWNER)
    .union(CapabilitySet::FSETID)
    .union(CapabilitySet::KILL)
    .union(CapabilitySet::NET_BIND_SERVICE)
    .union(CapabilitySet::SETFCAP)
    .union(CapabilitySet::SETGID)
    .union(CapabilitySet::SETPCAP)
    .union(CapabilitySet::SETUID)
    .union(CapabilitySet::SYS_CHROOT);

/// Changes the user, and leaves a confined process only the capabilities that it names. It cannot gain more by running
/// a program, even as uid 0, since it was told `no_new_privs`.
pub(crate) fn drop_privileges(
    program: &Program,
    change_user: impl FnOnce() -> io::Result<()>,
) -> io::Result<()> {
    let named =
        program.capabilities.iter().filter_map(|name| CapabilitySet::from_name(&name.to_ascii_uppercase()));
    let kept: CapabilitySet = named.collect();
    if let Some(container) = program.container() {
        let most = kept | OF_A_CONTAINERS_ROOT;
        for capability in (0..u64::BITS).map(|bit| CapabilitySet::from_bits_retain(1 << bit)) {
            // The system does not know the highest.
            if !most.contains(capability) && thread::remove_capability_from_bounding_set(capability).is_err()
            {
                break;
            }
        }
        if container.user.0 == 0 {
            change_user()?;
            let sets =
                CapabilitySets { effective: most, permitted: most, inheritable: CapabilitySet::empty() };
            return Ok(thread::set_capabilities(None, sets)?);
        }
    }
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
