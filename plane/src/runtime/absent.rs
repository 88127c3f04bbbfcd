//! In the place of processes and volumes, which take a Unix system. No process is ever placed on such a host, since it
//! does not offer that runtime, and each volume there fails with a reason.

use std::path::{Path, PathBuf};

use moorline_kernel::base::{Error, Instant, NodeId};
use moorline_kernel::model::{Exit, Holdings, IsolationInfo, VolumeAssignment, VolumeId, VolumeProgress};
use moorline_kernel::port::{Launch, LogChunk, RuntimeCommand, RuntimeEvent, Survivor};

use super::{ProcessOptions, Reporter};
use crate::kernel_io::{Caller, Inbox, Port};
use crate::mesh::Mesh;
use crate::sys::os::Owner;

/// None can be made on this system, which runs no processes.
#[derive(Clone, Debug)]
#[non_exhaustive]
pub struct Keeper {}

/// The processes of a host that runs none.
#[derive(Debug)]
pub struct Processes(Reporter);

impl Processes {
    /// Finds no survivors.
    pub async fn open(
        _: &Path,
        host: NodeId,
        _: Option<Keeper>,
        _: ProcessOptions,
        inbox: Inbox,
    ) -> Result<(Self, Vec<Survivor>), Error> {
        Ok((Self(Reporter { host, inbox }), Vec::new()))
    }

    pub(crate) fn isolation(&self) -> Option<IsolationInfo> {
        None
    }

    pub(crate) fn unpacker(&self) -> Option<super::Unpacker> {
        None
    }

    pub(crate) fn user(&self) -> Option<Owner> {
        None
    }
}

impl Port<RuntimeCommand> for Processes {
    fn submit(&mut self, command: RuntimeCommand) {
        // Whatever the other runtimes have forgotten is asked for here.
        if let RuntimeCommand::ReadLogs { id, .. } = command {
            self.0.send(RuntimeEvent::Logs { id, chunk: LogChunk::default() });
        }
    }
}

pub(crate) struct VolumeDirs;

impl VolumeDirs {
    pub fn new(_: PathBuf, _: Option<PathBuf>, _: Option<Owner>) -> Self {
        Self
    }

    pub fn holdings(&self) -> std::io::Result<Holdings> {
        Ok(Holdings::default())
    }
}

pub(crate) struct Volumes(Reporter);

impl Volumes {
    pub fn new(host: NodeId, inbox: Inbox, _: Caller, _: VolumeDirs, _: Mesh) -> Self {
        Self(Reporter { host, inbox })
    }

    pub fn submit(&mut self, VolumeAssignment { id, fence, .. }: VolumeAssignment) {
        self.0.send(RuntimeEvent::Volume {
            id,
            fence,
            progress: VolumeProgress::Failed("volumes take a Unix system".into()),
        });
    }

    pub fn capture(&self, _: VolumeId, _: Instant) {}

    pub fn locate(&self, _: &mut Launch) -> impl Future<Output = Result<(), Exit>> + use<> {
        async { Err(Exit::failed("volumes take a Unix system")) }
    }
}
