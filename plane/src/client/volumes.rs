use std::fmt::Display;

use moorline_kernel::api::{Request, VolumeInfo, VolumeRequest, VolumeState};
use moorline_kernel::base::{Error, ErrorCode};

use super::{Pauses, Plane, ask};

/// Each change returns once it is recorded, and hosts then carry it out; [`volume_ready`](Self::volume_ready)
/// waits for that. Where these take a `node`, it is a name, an id, or four or more characters that only one id has.
impl Plane {
    /// Every volume, by name, and each copy that a host has and the ledger did not know.
    pub async fn volumes(&self) -> Result<Vec<VolumeInfo>, Error> {
        ask!(self, Request::Volume(VolumeRequest::List { only: None }), Volumes)
    }

    /// The copies that were removed or replaced, and whose data is still kept.
    pub async fn removed_volumes(&self) -> Result<Vec<VolumeInfo>, Error> {
        ask!(self, Request::Volume(VolumeRequest::Removed), Volumes)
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

    /// Copies these volumes to another host while their writers run, stops those for the last changes, and starts them
    /// there. A move to where a volume still is calls off any other.
    pub async fn move_volumes(
        &self,
        names: impl IntoIterator<Item = impl AsRef<str>>,
        node: impl Display,
    ) -> Result<(), Error> {
        let names = names.into_iter().map(|name| name.as_ref().parse()).collect::<Result<_, _>>()?;
        self.order(Request::Volume(VolumeRequest::Move { names, to: node.to_string() })).await
    }

    /// Removes a volume, and keeps its data and its snapshots for a day. Until then it can be
    /// [reclaimed](Self::reclaim_volume). Fails with `conflict` while a workload names it.
    pub async fn remove_volume(&self, name: &str) -> Result<(), Error> {
        self.give_up(name, None, false).await
    }

    /// Deletes a volume's data and its snapshots for good. Fails with `conflict` while a workload names it.
    pub async fn delete_volume(&self, name: &str) -> Result<(), Error> {
        self.give_up(name, None, true).await
    }

    /// Removes a [copy](VolumeInfo::copy) that is `unknown`, and keeps its data for a day.
    pub async fn remove_volume_copy(&self, name: &str, copy: &str) -> Result<(), Error> {
        self.give_up(name, Some(copy), false).await
    }

    /// Deletes a [copy](VolumeInfo::copy) that is `unknown` or `removed`, for good.
    pub async fn delete_volume_copy(&self, name: &str, copy: &str) -> Result<(), Error> {
        self.give_up(name, Some(copy), true).await
    }

    async fn give_up(&self, name: &str, copy: Option<&str>, now: bool) -> Result<(), Error> {
        self.order(Request::Volume(VolumeRequest::Remove {
            name: name.parse()?,
            copy: copy.map(str::parse).transpose()?,
            now,
        }))
        .await
    }

    /// Says that this host has the true copy of a volume that is quarantined, unknown or removed. Other copies are kept for
    /// a day. Fails with `ambiguous` if the host has several.
    pub async fn reclaim_volume(&self, name: &str, node: impl Display) -> Result<(), Error> {
        self.order(Request::Volume(VolumeRequest::Reclaim {
            name: name.parse()?,
            node: node.to_string(),
            copy: None,
        }))
        .await
    }

    /// Does the same for one [copy](VolumeInfo::copy) of several.
    pub async fn reclaim_volume_copy(&self, name: &str, node: impl Display, copy: &str) -> Result<(), Error> {
        self.order(Request::Volume(VolumeRequest::Reclaim {
            name: name.parse()?,
            node: node.to_string(),
            copy: Some(copy.parse()?),
        }))
        .await
    }

    /// Waits until the volume is ready. Fails if it is quarantined or deleted, if its host cannot create or
    /// adopt it, or if its move was [refused](VolumeInfo::refusal). Other failures are retried for ever. Dropping the future cancels nothing.
    pub async fn volume_ready(&self, name: &str) -> Result<VolumeInfo, Error> {
        let mut pauses = Pauses::new();
        loop {
            let info = self.volume(name).await?;
            let why = match info.state {
                VolumeState::Ready if let Some(why) = &info.refusal => {
                    return Err(ErrorCode::Failed.with(format!(
                        "the volume `{name}` was not moved, and stays on {}: {why}",
                        info.node_name
                    )));
                }
                VolumeState::Ready => return Ok(info),
                VolumeState::Quarantined | VolumeState::Deleting | VolumeState::Unknown => {
                    Some(info.reason.unwrap_or_default())
                }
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
