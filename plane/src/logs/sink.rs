//! Where a node passes its instances' lines.

use std::io::{self, Write};
use std::net::{TcpStream, ToSocketAddrs};
#[cfg(unix)]
use std::os::unix::net::{UnixDatagram, UnixStream};
use std::path::PathBuf;
use std::str::FromStr;
use std::time::Duration;

use moorline_kernel::base::{Error, ErrorCode, Name, clip};
use moorline_kernel::model::{Fence, JobId};
use serde::{Deserialize, Serialize};

use super::Line;

const JOURNAL: &str = "/run/systemd/journal/socket";
const PATIENCE: Duration = Duration::from_secs(10);

#[derive(Clone, Debug)]
pub(crate) enum Sink {
    #[cfg(unix)]
    Journald(PathBuf),
    #[cfg(unix)]
    Unix(PathBuf),
    Tcp(String),
    File(PathBuf),
}

/// Whose lines they are.
#[derive(Clone, Debug, Serialize, Deserialize)]
pub(super) struct Author {
    /// Or the job's name.
    pub workload: Name,
    #[serde(skip_serializing_if = "Option::is_none")]
    pub replica: Option<u32>,
    #[serde(skip_serializing_if = "Option::is_none")]
    pub job: Option<JobId>,
    pub fence: Fence,
}

#[derive(Serialize)]
struct Record<'a> {
    time: Option<String>,
    node: &'a Name,
    #[serde(flatten)]
    author: &'a Author,
    message: &'a str,
}

/// A sink that has been opened. Each write to the journal is one entry.
pub(super) struct Outlet {
    writer: Box<dyn Write + Send>,
    is_journal: bool,
}

impl FromStr for Sink {
    type Err = Error;

    fn from_str(text: &str) -> Result<Self, Error> {
        let has_port = |addr: &str| {
            addr.rsplit_once(':').is_some_and(|(host, port)| !host.is_empty() && port.parse::<u16>().is_ok())
        };
        let (kind, rest) = text.trim().split_once(':').unwrap_or((text.trim(), ""));
        Ok(match (kind, rest.strip_prefix("//").unwrap_or(rest)) {
            #[cfg(unix)]
            ("journald", path) => Self::Journald(if path.is_empty() { JOURNAL } else { path }.into()),
            #[cfg(unix)]
            ("unix", path) if !path.is_empty() => Self::Unix(path.into()),
            ("tcp", addr) if has_port(addr) => Self::Tcp(addr.into()),
            ("file", path) if !path.is_empty() => Self::File(path.into()),
            _ => {
                let text = clip(text, 80);
                return Err(ErrorCode::Invalid.with(format!(
                    "`{text}` is no place for logs; write journald, tcp:HOST:PORT, unix:SOCKET or file:PATH"
                )));
            }
        })
    }
}

impl Sink {
    /// A path in a settings file is relative to that.
    pub fn beside(self, file: &std::path::Path) -> Self {
        let folder = file.with_file_name("");
        match self {
            #[cfg(unix)]
            Self::Unix(path) => Self::Unix(folder.join(path)),
            Self::File(path) => Self::File(folder.join(path)),
            other => other,
        }
    }

    /// This blocks.
    pub(super) fn open(&self) -> io::Result<Outlet> {
        let json = |writer| Outlet { writer, is_journal: false };
        Ok(match self {
            #[cfg(unix)]
            Self::Journald(path) => {
                let socket = UnixDatagram::unbound()?;
                socket.connect(path)?;
                socket.set_write_timeout(Some(PATIENCE))?;
                // A connected socket of any kind takes `write`, and a datagram is sent whole or not at all.
                Outlet {
                    writer: Box::new(std::fs::File::from(std::os::fd::OwnedFd::from(socket))),
                    is_journal: true,
                }
            }
            #[cfg(unix)]
            Self::Unix(path) => {
                let socket = UnixStream::connect(path)?;
                socket.set_write_timeout(Some(PATIENCE))?;
                json(Box::new(socket))
            }
            Self::Tcp(addr) => {
                let mut attempts =
                    addr.to_socket_addrs()?.map(|addr| TcpStream::connect_timeout(&addr, PATIENCE));
                let first = attempts.next().ok_or(io::ErrorKind::NotFound)?;
                let socket = first.or_else(|error| attempts.find_map(Result::ok).ok_or(error))?;
                socket.set_write_timeout(Some(PATIENCE))?;
                json(Box::new(Connection(socket)))
            }
            Self::File(path) => json(Box::new(crate::sys::os::private_file().append(true).open(path)?)),
        })
    }

    /// A file is opened again for each round, so that it can be rotated.
    pub(super) fn stays_open(&self) -> bool {
        !matches!(self, Self::File(_))
    }
}

/// TCP takes one more write after the far end has closed, and loses it. So this looks first.
struct Connection(TcpStream);

impl Write for Connection {
    fn write(&mut self, bytes: &[u8]) -> io::Result<usize> {
        self.0.set_nonblocking(true)?;
        let has_closed = matches!(self.0.peek(&mut [0]), Ok(0));
        self.0.set_nonblocking(false)?;
        if has_closed { Err(io::ErrorKind::BrokenPipe.into()) } else { self.0.write(bytes) }
    }

    fn flush(&mut self) -> io::Result<()> {
        self.0.flush()
    }
}

impl Outlet {
    /// This blocks.
    pub fn send(&mut self, node: &Name, author: &Author, lines: &[Line]) -> io::Result<()> {
        let mut batch = Vec::new();
        for line in lines {
            let time = line
                .time_ms
                .and_then(|ms| i64::try_from(ms).ok())
                .and_then(|ms| jiff::Timestamp::from_millisecond(ms).ok());
            let record =
                Record { time: time.map(|time| format!("{time:.3}")), node, author, message: &line.text };
            if self.is_journal {
                self.writer.write_all(record.entry().as_bytes())?;
            } else {
                serde_json::to_writer(&mut batch, &record)?;
                batch.push(b'\n');
            }
        }
        self.writer.write_all(&batch)
    }
}

impl Record<'_> {
    /// In the journal's native protocol. No value has a line end, so none can pass for another field.
    fn entry(&self) -> String {
        let Author { workload, replica, job, fence } = self.author;
        let fields = [
            ("MESSAGE", Some(self.message.to_owned())),
            ("SYSLOG_IDENTIFIER", Some(workload.to_string())),
            ("MOORLINE_WORKLOAD", Some(workload.to_string())),
            ("MOORLINE_REPLICA", replica.map(|replica| replica.to_string())),
            ("MOORLINE_JOB", job.map(|job| job.to_string())),
            ("MOORLINE_FENCE", Some(fence.to_string())),
            ("MOORLINE_NODE", Some(self.node.to_string())),
            ("MOORLINE_TIME", self.time.clone()),
        ];
        fields.into_iter().filter_map(|(name, value)| Some(format!("{name}={}\n", value?))).collect()
    }
}
