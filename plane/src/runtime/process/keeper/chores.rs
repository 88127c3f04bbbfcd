//! What a keeper does for its host in place of a run: work on files whose owners only a container's root can be.

use std::io::{self, Read, Write};
use std::os::fd::OwnedFd;
use std::os::unix::net::UnixStream;
use std::process::Stdio;
use std::time::Duration;

use super::launch_spec::Ids;
use super::protocol::{self, Chore, FromKeeper, ToKeeper};
use super::unreaped::Unreaped;
use super::{Keeper, confine};
use crate::runtime::cache::Unpacking;

impl Chore {
    /// In the keeper.
    pub(super) fn run(self, ids: Ids) -> Result<(), String> {
        confine::as_root(ids, || match self {
            Self::Unpack(unpacking) => unpack(&unpacking, ids),
            Self::Remove(path) => crate::sys::os::remove_tree(&path),
        })
    }

    /// On the host. This blocks.
    pub fn give_to(self, keeper: &Keeper, ids: Ids) -> io::Result<()> {
        match ask(keeper, &ToKeeper::Chore(ids, self), None)? {
            FromKeeper::Done(result) => result.map_err(io::Error::other),
            _ => Err(no_answer()),
        }
    }
}

#[cfg(all(feature = "images", target_os = "linux"))]
fn unpack(Unpacking { layer, file, root, below }: &Unpacking, ids: Ids) -> io::Result<()> {
    use std::fs::File;

    use moorline_image::unpack::Owners;

    let owners = if ids == Ids::One { Owners::Own } else { Owners::AsGiven };
    moorline_image::unpack::unpack(File::open(file)?, layer, root, below, owners)?;
    Ok(rustix::fs::syncfs(File::open(root)?)?)
}

#[cfg(not(all(feature = "images", target_os = "linux")))]
fn unpack(_: &Unpacking, _: Ids) -> io::Result<()> {
    Err(io::ErrorKind::Unsupported.into())
}

/// Starts a keeper for one question. This blocks.
pub(crate) fn ask(
    keeper: &Keeper,
    question: &ToKeeper,
    patience: Option<Duration>,
) -> io::Result<FromKeeper> {
    let (mut ours, theirs) = UnixStream::pair()?;
    let mut command = keeper.command()?;
    command.current_dir("/").stdin(OwnedFd::from(theirs)).stdout(Stdio::null()).stderr(Stdio::null());
    let mut child = Unreaped(Some(command.spawn()?));
    drop(command);
    ours.set_read_timeout(patience)?;
    ours.write_all(&protocol::frame(question))?;
    let mut answer = Vec::new();
    ours.read_to_end(&mut answer)?;
    child.0.take().map(|mut child| child.wait());
    protocol::take(&mut answer)?.ok_or_else(no_answer)
}

pub(crate) fn no_answer() -> io::Error {
    io::Error::other("the keeper gave no answer; is it of this release?")
}
