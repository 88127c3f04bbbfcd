use std::fmt::Display;

use moorline_kernel::api::{CutoverInfo, CutoverRequest, CutoverState, Heading, Request};
use moorline_kernel::base::{Error, ErrorCode};
use moorline_kernel::ledger::Subject;

use super::{Pauses, Plane, ask};
use crate::mistakes::Mistakes;

/// Up to 256 edits to a cutover, which are made together or not at all. Mistakes are reported when it is sent.
#[derive(Clone, Debug)]
#[must_use]
pub struct CutoverBatch {
    mutation: String,
    revision: u64,
    edits: Vec<(Subject, Option<Heading>)>,
    mistakes: Mistakes,
}

impl CutoverBatch {
    /// `mutation` is a name of your choice, by which a repeat is known and ignored. `revision` is the one that the
    /// plan must be at: 0 makes a new one.
    pub fn new(mutation: &str, revision: u64) -> Self {
        Self { mutation: mutation.into(), revision, edits: Vec::new(), mistakes: Mistakes::default() }
    }

    /// Moves a volume, and so its workload.
    pub fn volume(mut self, name: &str, to: impl Display) -> Self {
        self.edits.push((
            Subject::Volume(self.mistakes.name(name)),
            Some(Heading { to: to.to_string(), from: None }),
        ));
        self
    }

    /// [Adopts](Plane::adopt_volume) a directory as a new volume, and moves that. A workload that names the volume
    /// waits until it has arrived.
    pub fn directory(mut self, name: &str, from: impl Display, path: &str, to: impl Display) -> Self {
        let heading = Heading { to: to.to_string(), from: Some((from.to_string(), path.into())) };
        self.edits.push((Subject::Volume(self.mistakes.name(name)), Some(heading)));
        self
    }

    /// Moves every replica of a workload that has no volume, under its update limits.
    pub fn workload(mut self, name: &str, to: impl Display) -> Self {
        self.edits.push((
            Subject::Workload(self.mistakes.name(name)),
            Some(Heading { to: to.to_string(), from: None }),
        ));
        self
    }

    /// Takes the volume and the workload of this name out of the plan.
    pub fn without(mut self, name: &str) -> Self {
        let name = self.mistakes.name(name);
        self.edits.extend([(Subject::Volume(name.clone()), None), (Subject::Workload(name), None)]);
        self
    }
}

impl Plane {
    /// Makes or edits a plan, and returns it as it is afterwards. Nothing moves until it is started.
    pub async fn edit_cutover(&self, name: &str, batch: CutoverBatch) -> Result<CutoverInfo, Error> {
        let CutoverBatch { mutation, revision, edits, mistakes } = batch;
        mistakes.check()?;
        self.order(Request::Cutover(CutoverRequest::Edit {
            name: name.parse()?,
            mutation: mutation.parse()?,
            revision,
            edits,
        }))
        .await?;
        self.cutover(name).await
    }

    /// Closes the plan to edits, if it is at this revision. It then goes on by itself, as its hosts give evidence.
    /// Whatever else wrote to its directories must have been stopped.
    pub async fn start_cutover(&self, name: &str, revision: u64) -> Result<(), Error> {
        self.order(Request::Cutover(CutoverRequest::Start { name: name.parse()?, revision })).await
    }

    /// Waits until the plan is done. Dropping the future cancels nothing.
    pub async fn cutover_done(&self, name: &str) -> Result<CutoverInfo, Error> {
        let mut pauses = Pauses::new();
        loop {
            match self.cutover(name).await? {
                info if info.state == CutoverState::Done => return Ok(info),
                info if !info.started => {
                    return Err(
                        ErrorCode::Conflict.with(format!("the cutover `{name}` has not been started"))
                    );
                }
                _ => pauses.next().await,
            }
        }
    }

    /// One plan, with what it waits for.
    pub async fn cutover(&self, name: &str) -> Result<CutoverInfo, Error> {
        let found =
            ask!(self, Request::Cutover(CutoverRequest::List { only: Some(name.parse()?) }), Cutovers)?.pop();
        found.ok_or_else(|| ErrorCode::NotFound.with("there is no such cutover"))
    }

    /// Every plan, by name.
    pub async fn cutovers(&self) -> Result<Vec<CutoverInfo>, Error> {
        ask!(self, Request::Cutover(CutoverRequest::List { only: None }), Cutovers)
    }

    /// Deletes a plan. Nothing is moved back, and a volume that is moving goes on.
    pub async fn delete_cutover(&self, name: &str) -> Result<(), Error> {
        self.order(Request::Cutover(CutoverRequest::Delete(name.parse()?))).await
    }
}
