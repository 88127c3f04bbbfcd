//! How a client talks to a node, on the admin socket, on a process's loopback port, or on a host's or an operator's stream to a controller.
//! One line asks, in JSON. Then one line answers, or events follow a line each, or the connection becomes a stream.

use std::io;

use moorline_kernel::access::StreamRequest;
use moorline_kernel::api::{ExecOrder, Request};
use moorline_kernel::base::{Identity, NodeId};
use moorline_kernel::model::{Blob, Fence, JobId};
use serde::de::DeserializeOwned;
use serde::{Deserialize, Serialize};
use tokio::io::{AsyncBufReadExt, AsyncReadExt, AsyncWriteExt, BufReader};
use zeroize::Zeroizing;

use super::pull_order::PullOrder;
use crate::actors::Message;
use crate::mesh::Pipe;

/// Bytes in a request.
pub(crate) const LONGEST: u64 = 64 << 20;

#[derive(Serialize, Deserialize)]
pub(crate) enum Ask {
    Call(Box<Request>),
    Events,
    /// A target, and perhaps one of its instances. Answered by the node and the workload at the far end, and then by the stream.
    Connect(String, Option<Fence>),
    /// Answered by whether its bytes are wanted. If so they follow, and are answered by a result.
    Put(Blob),
    /// Answered by a result, and then by the blob that is the job's output.
    Output {
        job: JobId,
        stale: bool,
    },
    /// Answered by a result, and then by a backup, as a file on a wire.
    Backup {
        recovery_key: NodeId,
        stale: bool,
    },
    /// Answered by a result, and then by the stream that the host has agreed to.
    Host(NodeId, StreamRequest),
    /// Answered by the actor's reply.
    Actor(Message),
    /// Answered by news of the pull, a line each.
    Pull(PullOrder),
    /// Answered by a result, and then by the frames of the command.
    Exec(ExecOrder),
}

/// Goes before the first line, where the connection itself does not show who calls.
#[derive(Clone)]
pub(crate) struct Password(blake3::Hash);

impl Password {
    /// In hex.
    pub const LENGTH: usize = 64;

    /// Shows that a client can read the node's key, which confined work cannot, even where it can reach the socket.
    pub fn of(identity: &Identity) -> Self {
        Self(blake3::derive_key("moorline/admin-socket/1", &*Zeroizing::new(identity.secret())).into())
    }

    /// That of one process. It outlasts a restart of the node, as the process does.
    pub fn for_instance(&self, fence: Fence) -> Self {
        Self(blake3::keyed_hash(self.0.as_bytes(), &fence.get().to_be_bytes()))
    }

    pub fn parse(hex: &[u8]) -> Option<Self> {
        blake3::Hash::from_hex(hex).ok().map(Self)
    }

    pub fn expose(&self) -> String {
        self.0.to_hex().to_string()
    }

    /// `None` if the request does not begin with a password. The comparison takes constant time.
    pub fn begins(&self, request: &[u8]) -> Option<bool> {
        Some(Self::parse(request.get(..Self::LENGTH)?)?.0 == self.0)
    }
}

impl std::fmt::Debug for Password {
    fn fmt(&self, f: &mut std::fmt::Formatter<'_>) -> std::fmt::Result {
        f.write_str("Password(..)")
    }
}

pub(crate) type Connection = BufReader<Pipe>;

/// The first line on a connection.
pub(super) fn first_line(password: Option<&Password>, ask: &Ask) -> io::Result<Zeroizing<Vec<u8>>> {
    let password = Zeroizing::new(password.map(Password::expose).unwrap_or_default());
    Ok([password.as_bytes(), &line(ask)?].concat().into())
}

fn line(value: &impl Serialize) -> io::Result<Zeroizing<Vec<u8>>> {
    let mut line = Zeroizing::new(serde_json::to_vec(value)?);
    line.push(b'\n');
    Ok(line)
}

pub(crate) async fn send(connection: &mut Connection, value: &impl Serialize) -> io::Result<()> {
    connection.write_all(&line(value)?).await?;
    connection.flush().await
}

pub(super) async fn receive<T: DeserializeOwned>(connection: &mut Connection, limit: u64) -> io::Result<T> {
    let mut line = Zeroizing::new(Vec::new());
    connection.take(limit).read_until(b'\n', &mut line).await?;
    Ok(serde_json::from_slice(&line)?)
}
