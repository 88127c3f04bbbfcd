//! Who listens on an instance's ports.

use std::collections::BTreeSet;
use std::fs::{self, File};
use std::io::{self, BufRead, BufReader};
use std::time::Duration;

use moorline_kernel::model::{Isolation, Template};
use rustix::process::Pid;

use super::keeper::protocol::Hello;
use super::keeper::tree;
use crate::sys::loopback;

/// On loopback, only a listener with a full queue takes this long to answer.
const PATIENCE: Duration = Duration::from_secs(1);

/// Why the instance is not to start here, if another program listens on one of its fixed ports.
pub(super) async fn conflict(template: &Template) -> Option<String> {
    for port in template.fixed_ports() {
        let held = match tokio::time::timeout(PATIENCE, loopback::connect(port)).await {
            // A socket that happens to be given that very port connects to itself.
            Ok(connected) => {
                connected.is_ok_and(|stream| stream.local_addr().ok() != stream.peer_addr().ok())
            }
            Err(_) => true,
        };
        if held {
            return Some(format!("another program on the host is listening on its port {port}"));
        }
    }
    None
}

/// Whether a confined run itself listens on the port. If that cannot be found out, it is taken to. This blocks.
pub(super) fn listens(Hello { pids, isolation }: Hello, port: u16) -> bool {
    let mut sockets = BTreeSet::new();
    for table in ["tcp", "tcp6"] {
        match File::open(format!("/proc/{}/net/{table}", pids.main)) {
            Ok(table) => sockets.extend(listeners(BufReader::new(table), port)),
            Err(_) if table == "tcp" => return true,
            Err(_) => {}
        }
    }
    // Nothing else is in a private network.
    if sockets.is_empty() || isolation == Isolation::Strict {
        return !sockets.is_empty();
    }
    let holds_one = |pid: Pid| match fs::read_dir(format!("/proc/{}/fd", pid.as_raw_pid())) {
        Ok(files) => files.flatten().any(|file| {
            file.path().read_link().is_ok_and(|link| link.to_str().is_some_and(|link| sockets.contains(link)))
        }),
        Err(error) => error.kind() == io::ErrorKind::PermissionDenied && pid.as_raw_pid() == pids.main,
    };
    tree::descendants(Pid::from_raw(pids.keeper).as_slice()).into_iter().any(holds_one)
}

/// As their links in `/proc/PID/fd` read. Listeners come first in the table, which can be long.
fn listeners(table: impl BufRead, port: u16) -> impl Iterator<Item = String> {
    let wanted = format!(":{port:04X}");
    let rows = table.lines().map_while(Result::ok).skip(1);
    let rows = rows.map(|row| row.split_whitespace().map(str::to_owned).collect::<Vec<_>>());
    rows.take_while(|fields| fields.len() > 9 && fields[3] == "0A")
        .filter(move |fields| fields[1].ends_with(&wanted))
        .map(|fields| format!("socket:[{}]", fields[9]))
}
