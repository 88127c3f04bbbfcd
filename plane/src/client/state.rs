//! The operator's view of the state that tasks and actors keep.

use moorline_kernel::api::{Request, StateInfo, StateRequest};
use moorline_kernel::base::{Error, Name};

use super::{Plane, ask};

impl Plane {
    /// How much [state](crate::State) each workload keeps, loaded or not.
    pub async fn states(&self) -> Result<Vec<StateInfo>, Error> {
        ask!(self, Request::State(StateRequest::List), States)
    }

    /// Deletes all of a workload's state. Fails with `conflict` until the workload is stopped or unloaded, and its instances
    /// have ended. If the future is dropped, some keys may be left, each of them whole.
    pub async fn remove_state(&self, workload: &str) -> Result<(), Error> {
        let workload: Name = workload.parse()?;
        while !ask!(self, Request::State(StateRequest::Remove(workload.clone())), Known)? {}
        Ok(())
    }
}
