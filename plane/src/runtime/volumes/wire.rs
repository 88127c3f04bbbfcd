//! A stream, for a thread that blocks. Both ends send something every few seconds, so that silence is a break.

use std::fs::File;
use std::io::{self, BufRead, Read, Write};
use std::time::Duration;

use moorline_kernel::base::codec::{self, Kind};
use serde::Serialize;
use serde::de::DeserializeOwned;
use tokio::io::{AsyncReadExt, AsyncWriteExt};
use tokio::sync::mpsc;
use tokio::time::timeout;

use crate::mesh::Pipe;

/// Bytes in a frame, and in a value.
pub(super) const FRAME: usize = 256 << 10;
/// Frames that wait, each way.
const BACKLOG: usize = 8;
const KEEP_ALIVE: Duration = Duration::from_secs(5);
const SILENCE: Duration = Duration::from_secs(30);
const HEADER: usize = 4;

pub(super) struct Wire {
    outgoing: mpsc::Sender<Vec<u8>>,
    incoming: mpsc::Receiver<Vec<u8>>,
    /// The frame that is being filled, with room for its header.
    unsent: Vec<u8>,
    unread: io::Cursor<Vec<u8>>,
}

impl Wire {
    /// The wire breaks when the future ends, or is dropped.
    pub fn over(pipe: Pipe) -> (Self, impl Future<Output = io::Result<()>> + Send) {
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
        (Self { outgoing, incoming, unsent: vec![0; HEADER], unread: io::Cursor::default() }, pump)
    }

    pub fn send(&mut self, value: &impl Serialize) -> io::Result<()> {
        let body = codec::encode(Kind::Stream, value);
        self.write_all(&(body.len() as u32).to_be_bytes()).and_then(|()| self.write_all(&body))
    }

    /// Sends the file's next bytes, which are read straight into the frames.
    pub fn send_from(&mut self, file: &File, mut left: u64) -> io::Result<()> {
        while left > 0 {
            if self.unsent.len() == HEADER + FRAME {
                self.flush()?;
            }
            let room = (HEADER + FRAME - self.unsent.len()) as u64;
            match Read::read_to_end(&mut Read::take(file, room.min(left)), &mut self.unsent)? {
                0 => return Err(io::Error::other("the file has become shorter")),
                length => left -= length as u64,
            }
        }
        Ok(())
    }

    pub fn receive<T: DeserializeOwned>(&mut self) -> io::Result<T> {
        let mut length = [0; HEADER];
        self.read_exact(&mut length)?;
        let mut body = vec![0; FRAME.min(u32::from_be_bytes(length) as usize)];
        self.read_exact(&mut body)?;
        codec::decode(Kind::Stream, &body).map_err(io::Error::other)
    }
}

fn broken() -> io::Error {
    io::Error::new(io::ErrorKind::ConnectionReset, "the stream to the other host broke")
}

impl BufRead for Wire {
    fn fill_buf(&mut self) -> io::Result<&[u8]> {
        if self.unread.position() == self.unread.get_ref().len() as u64 {
            self.unread = io::Cursor::new(self.incoming.blocking_recv().ok_or_else(broken)?);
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
        let mut frame = std::mem::replace(&mut self.unsent, Vec::with_capacity(HEADER + FRAME));
        self.unsent.resize(HEADER, 0);
        let length = (frame.len() - HEADER) as u32;
        frame[..HEADER].copy_from_slice(&length.to_be_bytes());
        self.outgoing.blocking_send(frame).map_err(|_| broken())
    }
}
