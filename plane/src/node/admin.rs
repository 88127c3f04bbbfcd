//! The admin socket, at which the node's own user is its operator.

use std::fs;
use std::path::Path;
use std::sync::Arc;
use std::time::Duration;

use moorline_kernel::base::Error;
use tokio::io::BufReader;
use tokio::task::JoinSet;

use super::answer::{Client, Places};
use crate::Plane;
use crate::client::protocol::Password;
use crate::sys::state_files::SOCKET;
use crate::sys::{Task, absent_is_fine, io_error, os};

pub(crate) fn serve(dir: &Path, plane: Plane, password: Password) -> Result<Task, Error> {
    let path = dir.join(SOCKET);
    let listener = absent_is_fine(fs::remove_file(&path)).and_then(|()| os::listen_locally(dir, SOCKET));
    let listener = listener.map_err(io_error(format_args!("cannot listen on {}", path.display())))?;
    let shared = Arc::new((Places::new(), password));
    Ok(Task::spawn(async move {
        let mut clients = JoinSet::new();
        loop {
            let accepted = tokio::select! {
                accepted = listener.accept() => accepted,
                Some(_) = clients.join_next() => continue,
            };
            let Ok((stream, _)) = accepted else {
                // Most likely out of descriptors, which passes.
                tokio::time::sleep(Duration::from_millis(100)).await;
                continue;
            };
            // The mode is set a moment after the socket appears, so the caller is checked as well.
            let Some(uid) = os::trusted_caller(&stream) else { continue };
            let plane = plane.impatient().acting_as(&format!("uid {uid}"));
            // Subscribed here, in the order of connecting, and so before any later client's call.
            let events = Some(plane.events());
            let shared = shared.clone();
            clients.spawn(async move {
                let (places, password) = &*shared;
                places
                    .answer(
                        BufReader::new(Box::new(stream)),
                        Client { plane, password: Some(password), events, lapsed: None },
                    )
                    .await
            });
        }
    }))
}
