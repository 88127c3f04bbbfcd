//! The input and output of an operator's command: three pipes, or one terminal.

use std::io;
use std::os::fd::OwnedFd;

use moorline_kernel::api::Terminal;
use rustix::fs::{Mode, OFlags};
use rustix::pty;
use rustix::termios::{self, SpecialCodeIndex, Winsize};
use tokio::io::Interest;
use tokio::io::unix::AsyncFd;

/// The node's side of them.
pub(super) struct Ends {
    pub input: End,
    /// Standard output and standard error. A terminal has both in the first.
    pub outputs: [Option<End>; 2],
}

pub(super) struct End(AsyncFd<OwnedFd>);

/// The node's ends and the command's, each as input, output and errors. `uid` is the command's user. This blocks.
pub(super) fn open(terminal: Option<&Terminal>, uid: u32) -> io::Result<([OwnedFd; 3], [OwnedFd; 3])> {
    let Some(terminal) = terminal else {
        let (input, output, errors) = (io::pipe()?, io::pipe()?, io::pipe()?);
        let theirs: [OwnedFd; 3] = [input.0.into(), output.1.into(), errors.1.into()];
        // Otherwise another user could not open `/dev/stdout`. A pipe has no other name to be opened by.
        theirs.iter().try_for_each(|pipe| rustix::fs::fchmod(pipe, Mode::from_raw_mode(0o666))).ok();
        return Ok(([input.1.into(), output.0.into(), errors.0.into()], theirs));
    };
    let ours = rustix::fs::open("/dev/ptmx", OFlags::RDWR | OFlags::NOCTTY | OFlags::CLOEXEC, Mode::empty())?;
    pty::grantpt(&ours)?;
    pty::unlockpt(&ours)?;
    let theirs = rustix::fs::open(
        pty::ptsname(&ours, Vec::new())?,
        OFlags::RDWR | OFlags::NOCTTY | OFlags::CLOEXEC,
        Mode::empty(),
    )?;
    let _ = std::os::unix::fs::fchown(&theirs, Some(uid), None);
    termios::tcsetwinsize(&ours, size(terminal.columns, terminal.rows))?;
    let thrice = |file: OwnedFd| io::Result::Ok([file.try_clone()?, file.try_clone()?, file]);
    Ok((thrice(ours)?, thrice(theirs)?))
}

fn size(columns: u16, rows: u16) -> Winsize {
    Winsize { ws_col: columns, ws_row: rows, ws_xpixel: 0, ws_ypixel: 0 }
}

impl Ends {
    pub fn new([input, output, errors]: [OwnedFd; 3], is_terminal: bool) -> io::Result<Self> {
        let end = |file: OwnedFd| {
            rustix::io::ioctl_fionbio(&file, true)?;
            // SAFETY: an `OwnedFd` stays open, and the same, for as long as its owner lives.
            io::Result::Ok(End(unsafe { AsyncFd::register(file) }?))
        };
        Ok(Self {
            input: end(input)?,
            outputs: [Some(end(output)?), (!is_terminal).then(|| end(errors)).transpose()?],
        })
    }
}

impl End {
    /// Nothing, once it has ended. Dropping the future loses nothing.
    pub async fn read(&self, most: usize) -> Option<Vec<u8>> {
        self.0
            .async_io(Interest::READABLE, |_| self.try_read(most))
            .await
            .ok()
            .filter(|bytes| !bytes.is_empty())
    }

    /// What is there without waiting.
    pub fn read_now(&self, most: usize) -> Option<Vec<u8>> {
        self.try_read(most).ok().filter(|bytes| !bytes.is_empty())
    }

    fn try_read(&self, most: usize) -> io::Result<Vec<u8>> {
        let mut bytes = vec![0; most];
        let length = rustix::io::retry_on_intr(|| rustix::io::read(&self.0, &mut bytes[..]))?;
        bytes.truncate(length);
        Ok(bytes)
    }

    pub async fn write_all(&self, mut bytes: &[u8]) -> io::Result<()> {
        while !bytes.is_empty() {
            let mut ready = self.0.writable().await?;
            // A terminal that nobody has open any longer stays ready, and takes nothing.
            if ready.ready().is_write_closed() {
                return Err(io::ErrorKind::BrokenPipe.into());
            } else if let Ok(written) = ready.try_io(|file| Ok(rustix::io::write(file, bytes)?)) {
                bytes = &bytes[written?..];
            }
        }
        Ok(())
    }

    /// A pipe's input ends when it is closed, and a terminal's with a character.
    pub async fn finish(&self) {
        if let Ok(settings) = termios::tcgetattr(&self.0) {
            let _ = self.write_all(&[settings.special_codes[SpecialCodeIndex::VEOF]]).await;
        }
    }

    /// It does nothing to a pipe.
    pub fn resize(&self, columns: u16, rows: u16) {
        let _ = termios::tcsetwinsize(&self.0, size(columns, rows));
    }
}
