use std::fmt::Display;

use moorline_kernel::api::{Request, VolumeInfo, VolumeRequest, VolumeState};
use moorline_kernel::base::{Error, ErrorCode};

use super::{Pauses, Plane, ask};

/// Each change returns once it is recorded, and hosts then carry it out; [`volume_ready`](Self::volume_ready)
/// waits for that. Where these take a `node`, it is a name, an id, or four or more characters that only one id has.
impl Plane {
    /// Every volume, by name.
    pub async fn volumes(&self) -> Result<Vec<VolumeInfo>, Error> {
        ask!(self, Request::Volume(VolumeRequest::List { only: None }), Volumes)
    }

    /// One volume, with the progress of its move.
    pub async fn volume(&self, name: &str) -> Result<VolumeInfo, Error> {
        let found =
            ask!(self, Request::Volume(VolumeRequest::List { only: Some(name.parse()?) }), Volumes)?.pop();
        found.ok_or_else(|| ErrorCode::NotFound.with("there is no such volume"))
    }

    /// Makes an empty volume on a host. A [workload](crate::Workload::volume) makes its own if there is none.
    pub async fn create_volume(&self, name: &str, node: impl Display) -> Result<(), Error> {
        self.order(Request::Volume(VolumeRequest::Create {
            name: name.parse()?,
            node: node.to_string(),
            path: None,
        }))
        .await
    }

    /// Makes a volume of a directory, where it lies. Its host must [allow](crate::NodeBuilder::adopt_under)
    /// that. Moorline never deletes the directory, and moving the volume leaves it behind.
    pub async fn adopt_volume(&self, name: &str, node: impl Display, path: &str) -> Result<(), Error> {
        let name = name.parse()?;
        let node = node.to_string();
        let path = Some(path.to_owned());
        self.order(Request::Volume(VolumeRequest::Create { name, node, path })).await
    }

    /// Stops these volumes' writers, copies them to another host, and starts the writers there. A move to where a
    /// volume still is calls off any other.
    pub async fn move_volumes(
        &self,
        names: impl IntoIterator<Item = impl AsRef<str>>,
        node: impl Display,
    ) -> Result<(), Error> {
        let names = names.into_iter().map(|name| name.as_ref().parse()).collect::<Result<_, _>>()?;
        self.order(Request::Volume(VolumeRequest::Move { names, to: node.to_string() })).await
    }

    /// Deletes a volume's data for good. Fails with `conflict` while a workload names it.
    pub async fn delete_volume(&self, name: &str) -> Result<(), Error> {
        self.order(Request::Volume(VolumeRequest::Delete(name.parse()?))).await
    }

    /// Ends a quarantine, by saying that this host has the true copy. Other copies are left on their disks.
    pub async fn reclaim_volume(&self, name: &str, node: impl Display) -> Result<(), Error> {
        self.order(Request::Volume(VolumeRequest::Reclaim { name: name.parse()?, node: node.to_string() }))
            .await
    }

    /// Waits until the volume is ready. Fails if it is quarantined or deleted, or if its host cannot create or
    /// adopt it. The failures of a move are retried for ever. Dropping the future cancels nothing.
    pub async fn volume_ready(&self, name: &str) -> Result<VolumeInfo, Error> {
        let mut pauses = Pauses::new();
        loop {
            let info = self.volume(name).await?;
            let why = match info.state {
                VolumeState::Ready => return Ok(info),
                VolumeState::Quarantined | VolumeState::Deleting => Some(info.reason.unwrap_or_default()),
                VolumeState::Creating => info.problem,
                _ => None,
            };
            match why {
                Some(why) => {
                    return Err(
                        ErrorCode::Failed.with(format!("the volume `{name}` is {}: {why}", info.state))
                    );
                }
                None => pauses.next().await,
            }
        }
    }
}
