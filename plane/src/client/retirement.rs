use std::fmt::Display;
use std::time::Duration;

use futures::future::BoxFuture;
use moorline_kernel::api::{NodeInfo, Request, Status};
use moorline_kernel::base::{Error, ErrorCode};

use super::{Pauses, Plane};

/// A retirement that has yet to be asked for. Awaiting it gives the node, once the retirement is recorded.
#[derive(Debug)]
#[must_use = "nothing happens until it is awaited"]
pub struct Retire {
    plane: Plane,
    node: String,
    lost: bool,
    if_generation: Option<u64>,
    deadline: Duration,
}

impl Retire {
    /// Says that the host is gone: its instances are abandoned, and its volumes quarantined. Fails with
    /// `node-still-reporting` until its health is `offline`.
    pub fn lost(self, lost: bool) -> Self {
        Self { lost, ..self }
    }

    /// Fails with `conflict` unless its retirement is at this generation. 0 says that there must be none.
    pub fn if_generation(self, generation: u64) -> Self {
        Self { if_generation: Some(generation), ..self }
    }

    /// When work that has not moved is stopped; after ten minutes, by default. Volumes are never given up on.
    pub fn deadline(self, deadline: Duration) -> Self {
        Self { deadline, ..self }
    }
}

impl IntoFuture for Retire {
    type Output = Result<NodeInfo, Error>;
    type IntoFuture = BoxFuture<'static, Self::Output>;

    fn into_future(self) -> Self::IntoFuture {
        let Self { plane, node, lost, if_generation, deadline } = self;
        Box::pin(async move {
            // Use the id, since another node may take the name once this one is retired.
            let node = plane.node(node).await?.id.to_string();
            plane.order(Request::Retire { node: node.clone(), lost, if_generation, deadline }).await?;
            plane.node(node).await
        })
    }
}

impl Plane {
    /// Takes a host out of the cluster for good: moves its work and its volumes, and then revokes its key.
    /// It cannot be undone. A repeat fails with `node-already-retired`, unless it escalates to `lost`.
    pub fn retire(&self, node: impl Display) -> Retire {
        Retire {
            plane: self.clone(),
            node: node.to_string(),
            lost: false,
            if_generation: None,
            deadline: Duration::from_secs(600),
        }
    }

    /// Waits until a retiring node is retired. The result lists the secrets that it may have seen. Dropping the
    /// future cancels nothing.
    pub async fn retired(&self, node: impl Display) -> Result<NodeInfo, Error> {
        let mut info = self.node(node).await?;
        let mut pauses = Pauses::new();
        while info.status == Status::Retiring {
            pauses.next().await;
            info = self.node(info.id).await?;
        }
        match info.status {
            Status::Retired => Ok(info),
            _ => Err(ErrorCode::Conflict.with(format!("{} is not retiring", info.name))),
        }
    }

    /// Deletes a retired node's record, and leaves it out of [`nodes`](Self::nodes). Its key stays refused.
    pub async fn forget_retired(&self, node: impl Display) -> Result<(), Error> {
        self.order(Request::ForgetRetired { node: node.to_string() }).await
    }
}
