//! Calls from processes on this node, and from other hosts. Each gets a handle with no more rights than the leader gives it.

use std::sync::Arc;

use futures::future::BoxFuture;
use moorline_kernel::access::StreamRequest;
use moorline_kernel::api::{Remote, Role};
use moorline_kernel::base::{Error, ErrorCode, NodeId};
use tokio::io::BufReader;

use super::answer::{Client, Places};
use crate::Plane;
use crate::client::protocol::Password;
use crate::mesh::{self, Mesh, Pipe, StreamHandler, StreamKind};

struct RemoteCalls {
    plane: Plane,
    places: Places,
}

pub(super) fn serve(mesh: &Mesh, plane: Plane, password: Password) {
    let calls = Arc::new(RemoteCalls { plane, places: Places::new() });
    mesh.accept(StreamKind::Call, calls.clone());
    mesh.accept_process_calls(Arc::new(move |fence, pipe| {
        let calls = calls.clone();
        let password = password.for_instance(fence);
        Box::pin(async move {
            let client = Client {
                plane: calls.plane.for_instance(fence),
                password: Some(&password),
                events: None,
                lapsed: None,
            };
            let _ = calls.places.answer(BufReader::new(pipe), client).await;
        })
    }));
}

impl StreamHandler for RemoteCalls {
    fn serve(&self, machine: NodeId, request: StreamRequest, mut pipe: Pipe) -> BoxFuture<'_, ()> {
        Box::pin(async move {
            let StreamRequest::Call(fence) = request else { return };
            let verdict: Result<(), Error> = match self.plane.this_node().await {
                Ok(here) if here.role == Role::Controller => Ok(()),
                _ => Err(ErrorCode::NotController.with("that node is no controller")),
            };
            if mesh::send(&mut pipe, &verdict).await.is_ok() && verdict.is_ok() {
                let client = Client {
                    plane: self.plane.on_behalf_of(Remote { machine, fence }),
                    password: None,
                    events: None,
                    lapsed: None,
                };
                let _ = self.places.answer(BufReader::new(pipe), client).await;
            }
        })
    }
}
