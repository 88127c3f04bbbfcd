use std::fmt::Display;

use futures::future::BoxFuture;
use moorline_kernel::api::{Explanation, Move, Request};
use moorline_kernel::base::Error;

use super::{Plane, ask};

/// A rebalance that has not been asked for yet. Await it, for the moves that it has begun.
#[derive(Debug)]
#[must_use = "nothing happens until this is awaited"]
pub struct Rebalance {
    plane: Plane,
    only: Option<String>,
    dry_run: bool,
}

impl Plane {
    /// Why a replica waits, or how the hosts compare for it. Without a number, it is about the first
    /// replica that waits, or else the first.
    pub async fn explain(
        &self,
        workload: &str,
        replica: impl Into<Option<u32>>,
    ) -> Result<Explanation, Error> {
        let request = Request::Explain { workload: workload.parse()?, replica: replica.into() };
        ask!(self, request, Explained).map(|explanation| *explanation)
    }

    /// Moves each ready instance for which another host is clearly better, within its workload's update
    /// limits. [`ready`](Self::ready) waits for a workload's moves. Dropping the future cancels nothing.
    pub fn rebalance(&self) -> Rebalance {
        Rebalance { plane: self.clone(), only: None, dry_run: false }
    }

    /// Sets labels on a node, as the operator. They win over the host's own, and only they pass a rule that
    /// begins with `operator:`. What is running stays where it is, except for `every-host` workloads.
    pub async fn set_labels(
        &self,
        node: impl Display,
        labels: impl IntoIterator<Item = (impl Into<String>, impl Into<String>)>,
    ) -> Result<(), Error> {
        let set = labels.into_iter().map(|(key, value)| (key.into(), value.into())).collect();
        self.order(Request::Label { node: node.to_string(), set, remove: Vec::new() }).await
    }

    /// Removes labels that the operator set. The host's own show again.
    pub async fn remove_labels(
        &self,
        node: impl Display,
        keys: impl IntoIterator<Item = impl Into<String>>,
    ) -> Result<(), Error> {
        let remove = keys.into_iter().map(Into::into).collect();
        self.order(Request::Label { node: node.to_string(), set: Default::default(), remove }).await
    }
}

impl Rebalance {
    /// Moves only this workload's instances.
    pub fn workload(self, workload: &str) -> Self {
        Self { only: Some(workload.to_owned()), ..self }
    }

    /// If `true`, only reports what would move.
    pub fn dry_run(self, dry_run: bool) -> Self {
        Self { dry_run, ..self }
    }
}

impl IntoFuture for Rebalance {
    type Output = Result<Vec<Move>, Error>;
    type IntoFuture = BoxFuture<'static, Self::Output>;

    fn into_future(self) -> Self::IntoFuture {
        Box::pin(async move {
            let only = self.only.map(|name| name.parse()).transpose()?;
            ask!(self.plane, Request::Rebalance { only, dry_run: self.dry_run }, Moves)
        })
    }
}
