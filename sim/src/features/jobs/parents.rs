//! What a simulated job with children does: it submits them under its fence, awaits each, and ends as they did.

use std::collections::BTreeMap;
use std::time::Duration;

use moorline::{Error, ErrorCode, JobId, JobState};
use moorline_kernel::api::{JobRequest, Reply, Request};
use moorline_kernel::model::{Assignment, Exit, Fence, RuntimeKind};
use moorline_kernel::port::CallId;

use crate::base::Node;
use crate::machine::runtime::{children, generations};
use crate::scenario::Batch;

/// Between two looks at a parent whose call has not been answered. The controller may have gone down with it.
pub(crate) const LOOK_EVERY: Duration = Duration::from_millis(500);

#[derive(Default)]
pub(crate) struct Parents(BTreeMap<(Node, Fence), Parent>);

#[derive(Default)]
struct Parent {
    call: Option<CallId>,
    /// The children that it has yet to see succeed, once it has submitted them.
    awaited: Option<Vec<JobId>>,
    has_failed: bool,
}

pub(crate) enum Step {
    Wait,
    Call(Request),
    End(Exit),
}

impl Parents {
    pub fn next(&mut self, node: Node, assignment: &Assignment, is_pending: impl Fn(CallId) -> bool) -> Step {
        let parent = self.0.entry((node, assignment.fence)).or_default();
        match parent.awaited.as_deref() {
            _ if parent.call.is_some_and(is_pending) => Step::Wait,
            _ if parent.has_failed => Step::End(Exit::Code(1)),
            Some([]) => Step::End(Exit::Code(0)),
            Some([.., child]) => Step::Call(Request::Job(JobRequest::Await(*child))),
            None => {
                let generations = generations(assignment);
                let batch = Batch {
                    name: assignment.workload.to_string(),
                    count: children(assignment),
                    ms: 300,
                    handler: assignment.template.runtime != RuntimeKind::Process,
                    children: if generations > 0 { children(assignment) } else { 0 },
                    generations: generations.saturating_sub(1),
                    ..Batch::default()
                };
                Step::Call(Request::Job(JobRequest::Submit(vec![
                    batch.submission().expect("its parent's was sound"),
                ])))
            }
        }
    }

    pub fn expect(&mut self, node: Node, fence: Fence, call: CallId) {
        self.0.entry((node, fence)).or_default().call = Some(call);
    }

    pub fn forget(&mut self, node: Node, fence: Fence) {
        self.0.remove(&(node, fence));
    }

    /// Says whether the call was a parent's.
    pub fn on_reply(&mut self, call: CallId, reply: &Result<Reply, Error>) -> bool {
        let Some(parent) = self.0.values_mut().find(|parent| parent.call == Some(call)) else { return false };
        match reply {
            Ok(Reply::Submitted(ids)) => parent.awaited = Some(ids.clone()),
            Ok(Reply::Job(found)) if found.0.state.is_finished() => {
                parent.has_failed = found.0.state != JobState::Succeeded;
                parent.awaited.as_mut().and_then(Vec::pop);
            }
            Ok(_) => {}
            Err(error) => {
                parent.has_failed =
                    matches!(error.code(), ErrorCode::Forbidden | ErrorCode::QueueFull | ErrorCode::NotFound)
            }
        }
        true
    }
}
