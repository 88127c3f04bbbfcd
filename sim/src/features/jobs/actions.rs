//! The operator's calls about jobs and packages, and how their blobs reach the controllers first.

use std::collections::BTreeMap;
use std::time::Duration;

use moorline::Error;
use moorline_kernel::api::{BlobRequest, JobRequest, PackageRequest, Reply, Request};
use moorline_kernel::model::{Blob, Revocation};
use moorline_kernel::port::CallId;

use crate::base::context::Context;
use crate::base::event::{Event, Shipment};
use crate::features::jobs::queue::Queue;
use crate::machine::Machine;
use crate::scenario::{Action, code_id, signer};

/// The call that the action stands for, if it is one of these.
pub(crate) fn request(queue: &Queue, action: &Action) -> Option<Request> {
    Some(match action {
        Action::Submit(batch) => {
            let mut submission = batch.submission().unwrap_or_else(|error| panic!("{error}"));
            for order in submission.orders.iter_mut().filter(|_| batch.after > 0) {
                order.ties.get_or_insert_default().after =
                    (0..batch.after.min(100)).map(|back| queue.latest(back)).collect();
            }
            Request::Job(JobRequest::Submit(vec![submission]))
        }
        Action::CancelJob { back } => Request::Job(JobRequest::Cancel(queue.latest(*back))),
        Action::Queue { capacity, finished, keep_for_s } => Request::Job(JobRequest::SetLimits {
            capacity: Some(*capacity),
            keep: Some(*finished),
            keep_for: Some(Duration::from_secs((*keep_for_s).into())),
        }),
        Action::RevokePackage { name } => Request::Package(PackageRequest::Revoke(match name.as_str() {
            "alice" | "bob" => Revocation::Signer(signer(name).id()),
            _ => Revocation::Package(code_id(name)),
        })),
        _ => return None,
    })
}

/// How often the operator asks whether a quorum has the blobs, before giving up on the call that names them.
const ASKS: u32 = 20;

/// The blobs that a quorum must have before the call is made.
pub(crate) fn blobs_of(request: &Request) -> Vec<Blob> {
    match request {
        Request::Job(JobRequest::Submit(batch)) => {
            batch.iter().flat_map(|submission| submission.blobs()).collect()
        }
        Request::Apply { specs, .. } => specs.iter().flat_map(|spec| spec.template.code_blobs()).collect(),
        _ => Vec::new(),
    }
}

/// Calls that wait for their blobs, by the question that is under way for each.
#[derive(Default)]
pub(crate) struct Shipments {
    asking: BTreeMap<CallId, Shipment>,
}

impl Shipments {
    /// The question to ask as the call `id`. Nothing, if the operator has asked often enough and gives up.
    pub fn ask(&mut self, id: CallId, mut shipment: Shipment) -> Option<Request> {
        if shipment.asks >= ASKS {
            return None;
        }
        shipment.asks += 1;
        let question = Request::Blob(BlobRequest::Stock(shipment.blobs.clone()));
        self.asking.insert(id, shipment);
        Some(question)
    }

    /// Takes the next step after a reply from `machine`. Returns the call to make there next, if there is one.
    pub fn follow_up(
        &mut self,
        cx: &mut Context,
        machine: &mut Machine,
        call: CallId,
        reply: &Result<Reply, Error>,
    ) -> Option<Request> {
        match (self.asking.remove(&call), reply) {
            (Some(shipment), Ok(Reply::Lacking(lacking))) => {
                // An application puts its blobs on the controller that it calls.
                let host = machine.host();
                let offers = if shipment.asks == 1 { &shipment.blobs } else { lacking };
                for blob in offers {
                    machine.blob_store.put(cx, host, machine.disk.fault(), *blob);
                }
                if lacking.is_empty() {
                    return Some(shipment.request);
                }
                cx.after(Duration::from_millis(150), Event::Ask(Box::new(shipment)));
                None
            }
            (_, Ok(Reply::Submitted(ids))) if machine.kernel().is_some() => {
                ids.first().map(|id| Request::Job(JobRequest::Await(*id)))
            }
            _ => None,
        }
    }
}
