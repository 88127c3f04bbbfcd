//! A stream, for a thread that blocks. Both ends send something every few seconds, so that silence is a break.

use std::io::{self, BufRead, Read, Write};
use std::time::Duration;

use moorline_kernel::base::Error;
use moorline_kernel::base::codec::{self, Kind};
use serde::Serialize;
use serde::de::DeserializeOwned;
use tokio::io::{AsyncReadExt, AsyncWriteExt};
use tokio::sync::mpsc;
use tokio::time::timeout;

use super::carrier::Pipe;
use crate::sys::{Task, blocking};

/// Bytes in a frame, and in a value.
pub(crate) const FRAME: usize = 256 << 10;
/// Frames that wait, each way.
const BACKLOG: usize = 8;
const KEEP_ALIVE: Duration = Duration::from_secs(5);
const SILENCE: Duration = Duration::from_secs(30);
const HEADER: usize = 4;

pub(crate) struct Wire {
    outgoing: mpsc::Sender<Vec<u8>>,
    incoming: mpsc::Receiver<Vec<u8>>,
    /// The frame that is being filled, with room for its header.
    unsent: Vec<u8>,
    unread: io::Cursor<Vec<u8>>,
    /// Bytes, both ways.
    traffic: u64,
}

impl Wire {
    /// Has a thread of its own `talk` over the pipe. Dropping the future breaks the wire.
    pub async fn run<T: Send + 'static>(pipe: Pipe, talk: impl FnOnce(&mut Self) -> T + Send + 'static) -> T {
        let (mut wire, pump) = Self::over(pipe);
        let _pump = Task::spawn(pump);
        blocking(move || talk(&mut wire)).await
    }

    /// The wire breaks when the future ends, or is dropped.
    fn over(pipe: Pipe) -> (Self, impl Future<Output = io::Result<()>> + Send) {
        let (outgoing, mut queued) = mpsc::channel::<Vec<u8>>(BACKLOG);
        let (arrived, incoming) = mpsc::channel(BACKLOG);
        let (mut reader, mut writer) = tokio::io::split(pipe);
        let send = async move {
            while let Some(frame) = timeout(KEEP_ALIVE, queued.recv()).await.unwrap_or(Some(vec![0; HEADER]))
            {
                writer.write_all(&frame).await?;
                writer.flush().await?;
            }
            Ok(())
        };
        let receive = async move {
            loop {
                let length = timeout(SILENCE, reader.read_u32()).await?? as usize;
                let mut frame = Vec::with_capacity((length <= FRAME).then_some(length).ok_or_else(broken)?);
                while frame.len() < length {
                    let mut rest = (&mut reader).take((length - frame.len()) as u64);
                    if timeout(SILENCE, rest.read_buf(&mut frame)).await?? == 0 {
                        return Err(broken());
                    }
                }
                if length > 0 {
                    arrived.send(frame).await.map_err(|_| broken())?;
                }
            }
        };
        let pump = async move {
            tokio::select! {
                biased;
                result = send => result,
                result = receive => result,
            }
        };
        (
            Self { outgoing, incoming, unsent: vec![0; HEADER], unread: io::Cursor::default(), traffic: 0 },
            pump,
        )
    }

    pub fn send(&mut self, value: &impl Serialize) -> io::Result<()> {
        let body = codec::encode(Kind::Stream, value);
        self.write_all(&(body.len() as u32).to_be_bytes()).and_then(|()| self.write_all(&body))
    }

    pub fn traffic(&self) -> u64 {
        self.traffic
    }

    /// Sends a value, and with it all that is waiting.
    pub fn say(&mut self, value: &impl Serialize) -> io::Result<()> {
        self.send(value).and_then(|()| self.flush())
    }

    /// Waits for the other end to hang up. A stream that is dropped may lose what it has yet to send.
    pub fn linger(&mut self) {
        let _ = io::copy(self, &mut io::sink());
    }

    /// Sends what `fill` writes, and then how that went, so that a file which is cut short is never taken for whole.
    pub fn send_file<T: Serialize>(
        &mut self,
        fill: impl FnOnce(&mut dyn Write) -> Result<T, Error>,
    ) -> io::Result<()> {
        let mut pieces = io::BufWriter::with_capacity(FRAME / 2, Pieces { wire: self, left: Some(0) });
        let result = fill(&mut pieces);
        pieces.flush()?;
        drop(pieces);
        self.send(&0usize)?;
        self.say(&result)
    }

    /// Has `take` read what `send_file` sends. Returns what it made of that, and then the sender's own result.
    pub fn receive_file<T: DeserializeOwned, U>(
        &mut self,
        take: impl FnOnce(&mut dyn Read) -> io::Result<U>,
    ) -> io::Result<(U, Result<T, Error>)> {
        let mut pieces = Pieces { wire: self, left: Some(0) };
        let taken = take(&mut pieces)?;
        io::copy(&mut pieces, &mut io::sink())?;
        Ok((taken, self.receive()?))
    }

    pub fn receive<T: DeserializeOwned>(&mut self) -> io::Result<T> {
        let mut length = [0; HEADER];
        self.read_exact(&mut length)?;
        let mut body = vec![0; FRAME.min(u32::from_be_bytes(length) as usize)];
        self.read_exact(&mut body)?;
        codec::decode(Kind::Stream, &body).map_err(io::Error::other)
    }
}

/// A file on a wire: pieces, each after its length, until one is empty.
struct Pieces<'a> {
    wire: &'a mut Wire,
    /// Of the piece that is being read. Absent after the last.
    left: Option<usize>,
}

impl Write for Pieces<'_> {
    fn write(&mut self, bytes: &[u8]) -> io::Result<usize> {
        if !self.wire.incoming.is_empty() {
            return Err(io::Error::other("the other end has answered already"));
        } else if !bytes.is_empty() {
            self.wire.send(&bytes.len())?;
            self.wire.write_all(bytes)?;
        }
        Ok(bytes.len())
    }

    fn flush(&mut self) -> io::Result<()> {
        self.wire.flush()
    }
}

impl Read for Pieces<'_> {
    fn read(&mut self, buffer: &mut [u8]) -> io::Result<usize> {
        if self.left == Some(0) {
            self.left = Some(self.wire.receive()?).filter(|length| *length > 0);
        }
        let Some(left) = &mut self.left else { return Ok(0) };
        let most = buffer.len().min(*left);
        let length = self.wire.read(&mut buffer[..most])?;
        *left -= length;
        Ok(length)
    }
}

fn broken() -> io::Error {
    io::Error::new(io::ErrorKind::ConnectionReset, "the stream to the other node broke")
}

impl BufRead for Wire {
    fn fill_buf(&mut self) -> io::Result<&[u8]> {
        if self.unread.position() == self.unread.get_ref().len() as u64 {
            self.unread = io::Cursor::new(self.incoming.blocking_recv().ok_or_else(broken)?);
            self.traffic += self.unread.get_ref().len() as u64;
        }
        self.unread.fill_buf()
    }

    fn consume(&mut self, length: usize) {
        self.unread.consume(length);
    }
}

impl Read for Wire {
    fn read(&mut self, buffer: &mut [u8]) -> io::Result<usize> {
        self.fill_buf()?;
        Read::read(&mut self.unread, buffer)
    }
}

impl Write for Wire {
    fn write(&mut self, bytes: &[u8]) -> io::Result<usize> {
        if self.unsent.len() == HEADER + FRAME {
            self.flush()?;
        }
        let length = bytes.len().min(HEADER + FRAME - self.unsent.len());
        self.unsent.extend_from_slice(&bytes[..length]);
        Ok(length)
    }

    fn flush(&mut self) -> io::Result<()> {
        let room = self.unsent.len();
        let mut frame = std::mem::replace(&mut self.unsent, Vec::with_capacity(room));
        self.unsent.resize(HEADER, 0);
        let length = (frame.len() - HEADER) as u32;
        self.traffic += u64::from(length);
        frame[..HEADER].copy_from_slice(&length.to_be_bytes());
        self.outgoing.blocking_send(frame).map_err(|_| broken())
    }
}
