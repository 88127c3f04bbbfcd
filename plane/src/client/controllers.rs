use std::fmt::Display;

use moorline_kernel::api::{ControllerInfo, ControllerState, Request};
use moorline_kernel::base::{Error, ErrorCode, NodeId};

use super::{Pauses, Plane, ask};

impl Plane {
    /// The cluster's controllers. It works while a majority of them does, so two tolerate no failure,
    /// three tolerate one, and five tolerate two.
    pub async fn controllers(&self) -> Result<Vec<ControllerInfo>, Error> {
        ask!(self, Request::Controllers, Controllers)
    }

    /// Makes a running, `pinned` host a controller too, and returns once it has caught up and votes.
    /// If the future is dropped, it goes on joining until it votes or is removed.
    pub async fn add_controller(&self, node: impl Display) -> Result<(), Error> {
        let node = self.node(node).await?;
        self.order(Request::AddController { node: node.id.to_string() }).await?;
        let removed = || ErrorCode::Conflict.with(format!("{} was removed before it could vote", node.name));
        self.state_after(node.id, ControllerState::Joining)
            .await?
            .filter(|state| *state == ControllerState::Voting)
            .map(drop)
            .ok_or_else(removed)
    }

    /// Makes a controller only a host again, even if it is dead or leads, and returns once it no longer
    /// votes. It is refused if the rest would have no quorum. Dropping the future cancels nothing.
    pub async fn remove_controller(&self, node: impl Display) -> Result<(), Error> {
        let node = self.node(node).await?.id;
        let removal = async {
            self.order(Request::RemoveController { node: node.to_string() }).await?;
            self.state_after(node, ControllerState::Leaving).await.map(drop)
        };
        // The first call worked, so this is the node that has just been removed.
        removal
            .await
            .or_else(|error| if error.code() == ErrorCode::NotController { Ok(()) } else { Err(error) })
    }

    /// The node's state once it is no longer `passing`. A change of leader on the way is expected.
    async fn state_after(
        &self,
        node: NodeId,
        passing: ControllerState,
    ) -> Result<Option<ControllerState>, Error> {
        let mut pauses = Pauses::new();
        loop {
            match self.controllers().await.map(|all| all.iter().find(|c| c.id == node).map(|c| c.state)) {
                Ok(state) if state != Some(passing) => return Ok(state),
                Err(error) if error.code() != ErrorCode::NoQuorum => return Err(error),
                _ => pauses.next().await,
            }
        }
    }
}
