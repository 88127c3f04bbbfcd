//! The walls around a process. All of this runs between the keeper's `fork` and the command's `exec`.
//!
//! Three layers each keep a process from the node's key, from others' files and from writing outside its own
//! directories: namespaces, Landlock, and a uid of its own. A host uses every one that it has.

#[cfg(target_os = "linux")]
mod container;
#[cfg(target_os = "linux")]
mod devices;
#[cfg(target_os = "linux")]
mod landlock;
#[cfg(target_os = "linux")]
mod mounts;
#[cfg(target_os = "linux")]
mod namespaces;
#[cfg(target_os = "linux")]
mod network;
#[cfg(not(target_os = "linux"))]
mod other;
#[cfg(target_os = "linux")]
mod paths;
#[cfg(target_os = "linux")]
mod privileges;
#[cfg(target_os = "linux")]
mod relay;
#[cfg(target_os = "linux")]
mod seccomp;
#[cfg(target_os = "linux")]
mod users;

#[cfg(not(target_os = "linux"))]
pub(super) use self::other::*;
#[cfg(target_os = "linux")]
pub(super) use self::{
    container::try_overlay,
    landlock::in_force as landlock_in_force,
    namespaces::{Side, enter as enter_namespaces},
    network::listen_as_targets,
    privileges::drop_privileges,
    users::as_root,
};

#[cfg(target_os = "linux")]
pub(super) fn raise_walls(program: &super::launch_spec::Program) -> std::io::Result<()> {
    use crate::sys::step;

    let Some(walls) = &program.walls else { return Ok(()) };
    let paths = paths::Paths::of(program, walls)?;
    rustix::process::umask(rustix::fs::Mode::from_raw_mode(0o022));
    if walls.layers.namespaces && walls.beside.is_none() {
        match &walls.container {
            Some(container) => container::arrange(container, walls, program.home.as_ref())?,
            None => mounts::arrange(program, walls, &paths)?,
        }
    }
    rustix::thread::set_no_new_privs(true)?;
    if walls.layers.landlock > 0 {
        landlock::restrict(walls, &paths).map_err(step("applying Landlock"))?;
    }
    if (walls.strict || walls.container.is_some()) && walls.layers.seccomp {
        seccomp::restrict().map_err(step("applying seccomp"))?;
    }
    Ok(())
}
