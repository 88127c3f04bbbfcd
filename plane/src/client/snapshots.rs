//! Snapshots of volumes, and volumes as tar files.

use std::io::{self, Read, Write};
use std::time::Duration;

use moorline_kernel::access::StreamRequest;
use moorline_kernel::api::{
    Request, SnapshotInfo, SnapshotRequest, SnapshotState, VolumeInfo, VolumeRequest, VolumeState,
};
use moorline_kernel::base::{Error, ErrorCode, NodeId};
use tokio::time::Instant;

use super::protocol::Ask;
use super::{Link, Pauses, Plane, ask};
use crate::mesh::{self, Pipe, Wire};
use crate::sys::io_error;

/// How long a host may take to hear that it is to be sent a tar file.
const IMPORT_PATIENCE: Duration = Duration::from_secs(30);

/// A host to go `to` is a name, an id, or four or more characters that only one id has. Without one, the cluster chooses.
impl Plane {
    /// The snapshots of one volume or of all, oldest first.
    pub async fn snapshots(&self, volume: Option<&str>) -> Result<Vec<SnapshotInfo>, Error> {
        ask!(
            self,
            Request::Snapshot(SnapshotRequest::List { only: volume.map(str::parse).transpose()? }),
            Snapshots
        )
    }

    /// Copies a volume to another host, as it is at one moment, and returns once that copy is durable. Only what has changed
    /// since the last snapshot there is sent. A process is paused for the last changes, and a task is restarted.
    ///
    /// Fails with `conflict` if no other host could hold the volume, and with `failed` if a host refuses or goes away.
    /// Dropping the future cancels nothing.
    pub async fn snapshot_volume(&self, name: &str, to: Option<&str>) -> Result<SnapshotInfo, Error> {
        self.take_snapshot(name, to, false).await
    }

    async fn take_snapshot(
        &self,
        name: &str,
        to: Option<&str>,
        for_export: bool,
    ) -> Result<SnapshotInfo, Error> {
        let mut pauses = Pauses::new();
        let take = SnapshotRequest::Take { name: name.parse()?, to: to.map(str::to_owned), for_export };
        let number = loop {
            match async { ask!(self, Request::Snapshot(take.clone()), Taking) }.await {
                // The one that is being taken may be of a moment before this call.
                Err(error) if error.code() == ErrorCode::Busy => pauses.next().await,
                begun => break begun?,
            }
        };
        loop {
            match self.snapshots(Some(name)).await?.into_iter().find(|snapshot| snapshot.number == number) {
                Some(snapshot) if snapshot.state == SnapshotState::Copying => pauses.next().await,
                Some(snapshot) if snapshot.state != SnapshotState::Deleting => return Ok(snapshot),
                _ => {
                    let why = self.volume(name).await?.snapshot_problem;
                    let why = why.as_deref().unwrap_or("the volume was moved or replaced meanwhile");
                    return Err(ErrorCode::Failed.with(format!("no snapshot of `{name}` was taken: {why}")));
                }
            }
        }
    }

    /// Has a snapshot taken at this interval, of at least ten seconds, or else only on request. When one is finished, all
    /// but the newest `keep` are deleted.
    pub async fn schedule_snapshots(
        &self,
        name: &str,
        every: Option<Duration>,
        keep: u32,
    ) -> Result<(), Error> {
        self.order(Request::Snapshot(SnapshotRequest::Schedule { name: name.parse()?, every, keep })).await
    }

    /// Deletes one snapshot for good. Fails with `conflict` while it is being restored.
    pub async fn delete_snapshot(&self, name: &str, number: u64) -> Result<(), Error> {
        self.order(Request::Snapshot(SnapshotRequest::Remove { name: name.parse()?, number })).await
    }

    /// Stops the volume's writer, replaces the volume with a snapshot, by default the newest, and starts the writer on that
    /// under a new fence. The volume's own host need not be there. The copy that is replaced is kept for a day.
    ///
    /// It returns once that is recorded; [`volume_ready`](Self::volume_ready) waits for the rest.
    pub async fn restore_volume(
        &self,
        name: &str,
        snapshot: Option<u64>,
        to: Option<&str>,
    ) -> Result<(), Error> {
        self.order(Request::Volume(VolumeRequest::Restore {
            name: name.parse()?,
            snapshot,
            to: to.map(str::to_owned),
        }))
        .await
    }

    /// Writes a snapshot as a tar file, on a thread of its own. Without a number, it takes one for the purpose, which
    /// needs no second host. After a failure, what was written is not whole. Dropping the future ends the export.
    pub async fn export_volume(
        &self,
        name: &str,
        snapshot: Option<u64>,
        mut tar: impl Write + Send + 'static,
    ) -> Result<SnapshotInfo, Error> {
        let info = match snapshot {
            None => self.take_snapshot(name, None, true).await?,
            Some(number) => {
                let is_it = |info: &SnapshotInfo| {
                    info.number == number
                        && !matches!(info.state, SnapshotState::Copying | SnapshotState::Deleting)
                };
                let found = self.snapshots(Some(name)).await?.into_iter().find(is_it);
                found.ok_or_else(|| {
                    ErrorCode::NotFound.with(format!("`{name}` has no snapshot {number} that is ready"))
                })?
            }
        };
        let receive = move |wire: &mut Wire| {
            let copied =
                wire.receive_file::<(), _>(|file| io::copy(file, &mut tar).and_then(|_| tar.flush()));
            copied.map_err(io_error("cannot copy the tar file"))?.1
        };
        let exported = async {
            Wire::run(self.stream_to_host(info.node, StreamRequest::Export(info.id()?)).await?, receive).await
        }
        .await;
        if snapshot.is_none() {
            // Otherwise it goes in a day.
            let _ = self.delete_snapshot(name, info.number).await;
        }
        exported.map(|()| info)
    }

    /// Makes a volume of a tar file, which is read on a thread of its own, and returns once the volume is ready.
    ///
    /// Fails with `conflict` if there is such a volume, unless that is quarantined, and with `invalid` if the file is not
    /// whole, or holds what a volume cannot. No volume is left then, or if the future is dropped.
    pub async fn import_volume(
        &self,
        name: &str,
        mut tar: impl Read + Send + 'static,
        to: Option<&str>,
    ) -> Result<VolumeInfo, Error> {
        self.order(Request::Volume(VolumeRequest::Import {
            name: name.parse()?,
            node: to.map(str::to_owned),
        }))
        .await?;
        let VolumeInfo { node, copy, .. } = self.volume(name).await?;
        let request = StreamRequest::Import(copy.parse()?);
        let mut pauses = Pauses::new();
        let deadline = Instant::now() + IMPORT_PATIENCE;
        let pipe = loop {
            match self.stream_to_host(node, request.clone()).await {
                Err(_) if Instant::now() < deadline => pauses.next().await,
                opened => break opened?,
            }
        };
        let send = move |wire: &mut Wire| {
            // If the host stops reading, its answer says why.
            let _ = wire.send_file(|file| {
                io::copy(&mut tar, file).map(drop).map_err(io_error("cannot read the tar file"))
            });
            wire.receive::<Result<(), Error>>().map_err(io_error("cannot send the tar file"))?
        };
        if let Err(error) = Wire::run(pipe, send).await {
            // So that the name is free again when this returns.
            let is_ours = |info: VolumeInfo| {
                info.copy == copy && matches!(info.state, VolumeState::Importing | VolumeState::Deleting)
            };
            let deadline = Instant::now() + IMPORT_PATIENCE;
            while self.volume(name).await.is_ok_and(is_ours) && Instant::now() < deadline {
                pauses.next().await;
            }
            return Err(error.code().with(format!("`{name}` was not imported: {error}")));
        }
        self.volume_ready(name).await
    }

    pub(crate) async fn stream_to_host(&self, host: NodeId, request: StreamRequest) -> Result<Pipe, Error> {
        match &self.link {
            Link::Distant(dialer) => dialer.open(&Ask::Host(host, request)).await,
            Link::Local(local) => {
                match &request {
                    StreamRequest::Export(snapshot) => {
                        self.check_operator(Request::MayExport(snapshot.name.clone())).await?
                    }
                    StreamRequest::Import(copy) => self.check_operator(Request::MayImport(*copy)).await?,
                    _ => return Err(ErrorCode::Forbidden.with("a client opens no such stream to a host")),
                }
                let addrs = ask!(self, Request::Addresses(host), Addresses)?;
                let pipe = local.mesh.request_stream(host, addrs, &request, mesh::DEADLINE).await;
                pipe.map_err(|error| {
                    ErrorCode::Unreachable.with(format!("{host} did not take the stream: {error}"))
                })
            }
        }
    }
}
