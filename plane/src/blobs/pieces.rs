//! A package or a layer as pieces, which may come in any order, and can be served as soon as each has been checked.
//!
//! ```text
//! server                          client
//!   the value of each piece  -->  checks that they add up to the digest
//!                            <--  the number of a piece
//!   1 and its bytes, or 0    -->  0: it does not have that one yet
//! ```

use std::fs::File;
use std::io::{self, Read, Seek, SeekFrom, Write};
use std::sync::Arc;
use std::time::Duration;

use blake3::hazmat::ChainingValue;
use moorline_kernel::model::Blob;
use parking_lot::Mutex;
use tokio::io::{AsyncReadExt, AsyncWriteExt};
use tokio::sync::{OnceCell, watch};
use tokio::time::timeout;

use super::chunks::{self, CHUNK, Offered, SILENCE};
use crate::mesh::Pipe;
use crate::sys::blocking;

/// How long a server waits for what it has yet to receive itself, before it says so.
const NOT_YET: Duration = Duration::from_secs(1);
/// Bytes that are sent under one deadline, so that it is on silence, however slow the link is.
const PART: usize = 64 << 10;

pub(crate) struct Pieces {
    pub blob: Blob,
    file: Arc<Mutex<File>>,
    values: OnceCell<Vec<ChainingValue>>,
    state: watch::Sender<State>,
}

#[derive(Default)]
struct State {
    /// Empty until the values are known.
    present: Vec<bool>,
    count: u64,
    abandoned: bool,
}

impl Pieces {
    /// What the file has from an earlier try is kept if it is right.
    pub fn new(blob: Blob, file: File) -> Self {
        Self {
            blob,
            file: Arc::new(Mutex::new(file)),
            values: OnceCell::new(),
            state: watch::Sender::default(),
        }
    }

    pub(super) fn whole(Offered { file, blob, values }: Offered) -> Self {
        let state = State { present: vec![true; values.len()], count: chunks::count(blob), abandoned: false };
        Self { values: OnceCell::from(values), state: watch::Sender::new(state), ..Self::new(blob, file) }
    }

    pub(super) fn has(&self, index: u64) -> bool {
        self.state.borrow().has(index)
    }

    /// How many it has.
    pub(super) fn count(&self) -> u64 {
        self.state.borrow().count
    }

    pub(super) async fn exceed(&self, count: u64) {
        let _ = self.state.subscribe().wait_for(|state| state.count > count).await;
    }

    /// No more will come, so those who ask are to go elsewhere.
    pub(super) fn abandon(&self) {
        self.state.send_modify(|state| state.abandoned = true);
    }

    /// Whether it comes to know the values soon, and so can be served.
    pub(super) async fn is_begun(&self) -> bool {
        timeout(NOT_YET, self.state.subscribe().wait_for(|state| !state.present.is_empty())).await.is_ok()
    }

    /// Until the client hangs up.
    pub(super) async fn serve(&self, pipe: &mut Pipe) -> io::Result<()> {
        send(pipe, self.values.get().expect("it has begun").as_flattened()).await?;
        let mut changes = self.state.subscribe();
        let mut buffer = Vec::new();
        loop {
            let index = timeout(SILENCE, pipe.read_u64()).await??;
            let _ = timeout(NOT_YET, changes.wait_for(|state| state.has(index) || state.abandoned)).await;
            if self.has(index) {
                let (file, blob) = (self.file.clone(), self.blob);
                buffer = blocking(move || {
                    buffer.resize(1 + chunks::length(blob, index), 0);
                    buffer[0] = 1;
                    at(&mut file.lock(), index)?.read_exact(&mut buffer[1..]).map(|()| buffer)
                })
                .await?;
                send(pipe, &buffer).await?;
            } else if self.state.borrow().abandoned || index >= chunks::count(self.blob) {
                return Ok(());
            } else {
                send(pipe, &[0]).await?;
            }
        }
    }

    /// The client's first step on a stream. The server may be silent for `silence`.
    pub(super) async fn greet(&self, pipe: &mut Pipe, silence: Duration) -> io::Result<()> {
        let mut values = vec![[0; 32]; chunks::count(self.blob) as usize];
        receive(pipe, values.as_flattened_mut(), silence).await?;
        if chunks::merge(&values, true) != self.blob.digest.0 {
            return Err(chunks::mismatch());
        }
        let (file, blob) = (self.file.clone(), self.blob);
        let mut resumed = None;
        let resume = async || {
            let found = blocking(move || {
                let mut file = file.lock();
                file.set_len(file.metadata()?.len().min(blob.size))?;
                chunks::values(at(&mut file, 0)?, blob)
            });
            let found = found.await?;
            resumed = Some(Vec::from_iter(
                values.iter().enumerate().map(|(at, value)| found.get(at) == Some(value)),
            ));
            io::Result::Ok(values)
        };
        self.values.get_or_try_init(resume).await?;
        if let Some(present) = resumed {
            self.state.send_modify(|state| {
                state.count = present.iter().filter(|is_there| **is_there).count() as u64;
                state.present = present;
            });
        }
        let _ = self.state.subscribe().wait_for(|state| !state.present.is_empty()).await;
        Ok(())
    }

    /// Asks for a piece, and keeps it. Says whether the server had it. A wrong one is an error, and is never written.
    pub(super) async fn fetch(&self, pipe: &mut Pipe, index: u64, silence: Duration) -> io::Result<bool> {
        timeout(silence, async { pipe.write_u64(index).await.and(pipe.flush().await) }).await??;
        if timeout(silence, pipe.read_u8()).await?? == 0 {
            return Ok(false);
        }
        let mut bytes = vec![0; chunks::length(self.blob, index)];
        receive(pipe, &mut bytes, silence).await?;
        if chunks::value(self.blob, index, &bytes)
            != self.values.get().expect("it has greeted")[index as usize]
        {
            return Err(chunks::mismatch());
        }
        let file = self.file.clone();
        blocking(move || at(&mut file.lock(), index)?.write_all(&bytes)).await?;
        self.state.send_modify(|state| {
            let was_there = std::mem::replace(&mut state.present[index as usize], true);
            state.count += u64::from(!was_there);
        });
        Ok(true)
    }
}

impl State {
    fn has(&self, index: u64) -> bool {
        usize::try_from(index).is_ok_and(|index| self.present.get(index) == Some(&true))
    }
}

fn at(file: &mut File, index: u64) -> io::Result<&mut File> {
    file.seek(SeekFrom::Start(index * CHUNK)).map(|_| file)
}

async fn send(pipe: &mut Pipe, bytes: &[u8]) -> io::Result<()> {
    for part in bytes.chunks(PART) {
        timeout(SILENCE, pipe.write_all(part)).await??;
    }
    timeout(SILENCE, pipe.flush()).await?
}

async fn receive(pipe: &mut Pipe, bytes: &mut [u8], silence: Duration) -> io::Result<()> {
    for part in bytes.chunks_mut(PART) {
        timeout(silence, pipe.read_exact(part)).await??;
    }
    Ok(())
}
