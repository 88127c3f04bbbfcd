//! What simulated jobs do, and how the operator submits them.

use std::collections::BTreeMap;
use std::time::Duration;

use moorline::Error;
use moorline_kernel::api::{BlobRequest, JobRequest, Reply, Request};
use moorline_kernel::limits::BLOB_BYTES;
use moorline_kernel::model::{Assignment, Blob, Exit, Fence, JobId, JobResult, Payload, Retry};
use moorline_kernel::port::{CallId, RuntimeEvent};

use super::{Event, Node, World};
use crate::Conduct;
use crate::coverage::Sign;

/// How often the operator asks whether a quorum has the blobs, before giving up on the call that names them.
const ASKS: u32 = 20;

/// Calls that wait for their blobs, by the question that is under way.
pub(crate) type Shipments = BTreeMap<CallId, Shipment>;

pub(crate) struct Shipment {
    node: Node,
    blobs: Vec<Blob>,
    request: Request,
    asks: u32,
}

pub(crate) enum Step {
    Ask(Box<Shipment>),
    PowerOn(Node),
}

fn setting<T: std::str::FromStr + Default>(assignment: &Assignment, key: &str) -> T {
    assignment.template.env.get(key).and_then(|text| text.parse().ok()).unwrap_or_default()
}

fn conduct(assignment: &Assignment) -> Conduct {
    serde_json::from_value(setting::<String>(assignment, "SIM_JOB").into()).unwrap_or_default()
}

/// How long a claim's run takes and how it exits. Nothing, if it takes its machine with it.
pub(super) fn course(assignment: &Assignment, attempt: u32) -> (Duration, Option<Exit>) {
    let exit = match conduct(assignment) {
        Conduct::Fail | Conduct::Throttled => Some(Exit::Code(1)),
        Conduct::Stumble if attempt == 1 => Some(Exit::Code(1)),
        Conduct::Succeed | Conduct::Stumble => Some(Exit::Code(0)),
        Conduct::KillHost => None,
    };
    (Duration::from_millis(setting(assignment, "SIM_MS")), exit)
}

impl World {
    /// Makes a call once a quorum has the blobs that it names.
    pub(super) fn ship(&mut self, request: Request) {
        let blobs: Vec<Blob> = match &request {
            Request::Job(JobRequest::Submit(batch)) => {
                batch.iter().flat_map(|submission| submission.blobs()).collect()
            }
            Request::Apply { specs, .. } => {
                specs.iter().filter_map(|spec| Some(spec.template.package.as_ref()?.blob)).collect()
            }
            _ => Vec::new(),
        };
        if blobs.is_empty() {
            self.request_anywhere(request);
        } else if let Some(node) = self.any_controller() {
            self.ask_about(Shipment { node, blobs, request, asks: 0 });
        }
    }

    fn ask_about(&mut self, mut shipment: Shipment) {
        let (node, blobs) = (shipment.node, shipment.blobs.clone());
        if self.machines[node].is_up() && shipment.asks < ASKS {
            shipment.asks += 1;
            let call = self.request_of(node, Request::Blob(BlobRequest::Stock(blobs)));
            self.shipments.insert(call, shipment);
        }
    }

    pub(super) fn follow_up_jobs(&mut self, node: Node, call: CallId, reply: &Result<Reply, Error>) {
        match (self.shipments.remove(&call), reply) {
            (Some(shipment), Ok(Reply::Lacking(lacking))) => {
                let offers = if shipment.asks == 1 { &shipment.blobs } else { lacking };
                offers.iter().for_each(|blob| self.put_blob(node, *blob));
                match lacking.is_empty() {
                    true => _ = self.request_of(node, shipment.request),
                    false => {
                        self.after(Duration::from_millis(150), Event::Job(Step::Ask(Box::new(shipment))))
                    }
                }
            }
            (_, Ok(Reply::Submitted(ids))) if self.machines[node].kernel().is_some() => {
                ids.first()
                    .into_iter()
                    .for_each(|id| _ = self.request_of(node, Request::Job(JobRequest::Await(*id))));
            }
            _ => {}
        }
    }

    pub(super) fn job_step(&mut self, step: Step) {
        match step {
            Step::Ask(shipment) => self.ask_about(*shipment),
            Step::PowerOn(node) if !self.is_spare(node) => self.boot(node),
            Step::PowerOn(_) => {}
        }
    }

    pub(super) fn latest_job(&self, back: u32) -> JobId {
        JobId::new(self.checkers.model.queue.last.saturating_sub(back.into()))
    }

    pub(super) fn kill_host(&mut self, node: Node) {
        self.coverage.hit(Sign::JobKillsHost);
        let was_up = self.machines[node].is_up() && self.machines[node].leaving != Some(false);
        self.end_process(node, true);
        if was_up {
            self.after(Duration::from_secs(1), Event::Job(Step::PowerOn(node)));
        }
    }

    pub(super) fn collect(&mut self, node: Node, fence: Fence, succeeded: bool) {
        let machine = &mut self.machines[node];
        let mut harvest = JobResult::default();
        match machine.runtime.instances.get(&fence).map(|instance| &instance.assignment) {
            Some(assignment) if succeeded => {
                // Now and then, two claims have the very same large output.
                let blob = Blob::of(&(fence.get() / 2).to_be_bytes());
                let huge =
                    setting::<bool>(assignment, "SIM_HUGE").then_some(Blob { size: BLOB_BYTES, ..blob });
                let large = huge.or(setting::<bool>(assignment, "SIM_LARGE").then_some(blob));
                machine.depot.outputs.extend(large.map(|blob| (fence, blob)));
                harvest.output =
                    large.map_or_else(|| Payload::of(fence.to_string().as_bytes()), Payload::Blob);
                self.checkers.model.queue.note_result(fence, harvest.output.clone());
            }
            Some(assignment) if conduct(assignment) == Conduct::Stumble => harvest.retry = Retry::Passing,
            Some(assignment) if conduct(assignment) == Conduct::Throttled => {
                harvest.retry = Retry::After(Duration::from_secs(1))
            }
            _ => {}
        }
        let delay = self.dice.micros(0..=2000);
        self.report(delay, node, RuntimeEvent::Collected { fence, result: Ok(harvest) });
    }
}
