//! A system that is not Linux confines nothing, and says so in its facts. So it is given no process with walls.

use std::io::{self, PipeReader};

use crate::runtime::process::keeper::launch_spec::{Ids, Program};

pub(crate) enum Namespaces {}

#[expect(dead_code, reason = "there are no namespaces to fork into")]
pub(crate) enum Side {
    Parent { init: Option<i32>, main: i32 },
    Command,
}

impl Namespaces {
    pub fn fork(self, _: &PipeReader) -> io::Result<Side> {
        match self {}
    }
}

pub(crate) fn enter_namespaces(_: &Program) -> io::Result<Option<Namespaces>> {
    Ok(None)
}

pub(crate) fn raise_walls(program: &Program) -> io::Result<()> {
    let asks = program.walls.is_some() || !program.capabilities.is_empty();
    if asks { Err(io::Error::other("isolation and capabilities take Linux")) } else { Ok(()) }
}

pub(crate) fn drop_privileges(_: &Program, change_user: impl FnOnce() -> io::Result<()>) -> io::Result<()> {
    change_user()
}

pub(crate) fn landlock_in_force(_: u8) -> u8 {
    0
}

pub(crate) fn listen_as_targets(
    _: &Program,
) -> io::Result<Vec<(moorline_kernel::base::Name, std::net::TcpListener)>> {
    Ok(Vec::new())
}

pub(crate) fn as_root(_: Ids, _: impl FnOnce() -> io::Result<()>) -> Result<(), String> {
    Err("containers take Linux".into())
}

pub(crate) fn try_overlay() -> io::Result<()> {
    Err(io::ErrorKind::Unsupported.into())
}
