//! The keeper: a small process, one for each run, that outlives the host's process. It owns the
//! instance's output, exit status, descendants, confinement, limits and lease deadline.
//!
//! The host finds a keeper again by connecting to the socket in the instance's directory, which only
//! that keeper listens on. No process id is ever stored, so a reused one cannot be mistaken for it.

pub(super) mod chores;
mod confine;
pub(super) mod descriptors;
mod disk_writer;
mod family;
mod last_words;
pub(super) mod launch_spec;
pub(super) mod limits;
mod probe;
pub(super) mod protocol;
mod spawn;
mod supervise;
pub(super) mod tree;
pub(super) mod unreaped;

use std::os::unix::process::CommandExt;
use std::path::{Path, PathBuf};
use std::process::Command;

use crate::sys::os::descriptor_limit;

const FLAG: &str = "--moorline-keeper";

/// The program that process instances run under. Giving one to
/// [`NodeBuilder::processes`](crate::NodeBuilder::processes) turns the process runtime on.
///
/// ```
/// # async fn example() -> moorline::Result<()> {
/// let keeper = moorline::Keeper::enter();
/// let node = moorline::Node::controller("state").processes(keeper).start().await?;
/// # Ok(()) }
/// ```
#[derive(Clone, Debug)]
pub struct Keeper {
    program: Option<PathBuf>,
    /// The soft limit on descriptors when this was made. Processes get that, however far the node raises its own.
    pub(super) descriptors: u64,
}

impl Keeper {
    /// Makes this executable its own keeper. Call it first thing in `main`: in a process that was
    /// started as a keeper it never returns, and in any other it does nothing.
    ///
    /// It works under `#[tokio::main]`, but each keeper is smaller if no runtime has been built yet.
    /// Processes get the limit on open files that holds at this call, so raise your own after it.
    pub fn enter() -> Self {
        if std::env::args_os().nth(1).is_some_and(|arg| arg == FLAG) {
            std::process::exit(i32::from(supervise::main().is_err()));
        }
        Self { program: None, descriptors: descriptor_limit() }
    }

    /// Uses another executable that calls [`enter`](Self::enter), such as the `moorline` binary.
    pub fn at(path: impl AsRef<Path>) -> Self {
        Self { program: Some(path.as_ref().into()), descriptors: descriptor_limit() }
    }

    pub(super) fn command(&self) -> std::io::Result<Command> {
        let program = match &self.program {
            Some(path) => path.clone(),
            // This path still works after an upgrade has replaced the executable.
            None if cfg!(target_os = "linux") => "/proc/self/exe".into(),
            None => std::env::current_exe()?,
        };
        let mut command = Command::new(program);
        command.arg0("moorline-keeper").arg(FLAG);
        Ok(command)
    }
}
