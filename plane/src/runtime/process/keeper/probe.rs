//! Finds what this machine can confine a process with, by confining one. It writes nothing, so a full disk changes no
//! answer.

use std::ffi::OsString;
use std::fs::File;
use std::path::Path;

use rustix::process::{self, WaitOptions};

use super::launch_spec::{Account, Bounds, Ids, Layers, Program, Walls};
use super::{confine, spawn};
use crate::sys::state_files::KEY;

/// The exit status of a trial whose walls did not hold. Any other is a version of Landlock.
const BREACHED: i32 = 255;

/// Those of the `allowed` layers that work. `account` stands for a workload's own.
pub(super) fn layers(state: OsString, allowed: Layers, account: Account) -> Layers {
    if !cfg!(target_os = "linux") {
        return Layers::default();
    }
    let attempt = |layers: Layers, account: Option<Account>| {
        let walls =
            Walls { strict: layers.private_network, layers, state: state.clone(), ..Walls::default() };
        let program = Program {
            args: vec!["trial".into()],
            home: "/".into(),
            account,
            walls: Some(walls),
            ..Program::default()
        };
        let child = spawn::start(program, Bounds::default(), spawn::Streams::Nowhere, Some(judge)).ok()?;
        // The process in between ends first, and only then is the command this one's child.
        let status = loop {
            match process::wait(WaitOptions::empty()).ok()? {
                Some((pid, status)) if pid == child.main => break status.exit_status(),
                _ => {}
            }
        };
        drop(child);
        spawn::reap_all();
        status.filter(|status| *status != BREACHED)
    };
    let none = Layers::default();
    let mut found = Layers { namespaces: allowed.namespaces, ..none };
    found.namespaces = found.namespaces && attempt(found, None).is_some();
    let uid = allowed.uid && process::geteuid().is_root() && attempt(found, Some(account)).is_some();
    if found.namespaces {
        let strict = Layers { private_network: true, ..found };
        found.seccomp = allowed.seccomp && attempt(Layers { seccomp: true, ..strict }, None).is_some();
        found.private_network = found.seccomp || attempt(strict, None).is_some();
    }
    if allowed.landlock > 0 {
        found.landlock = attempt(Layers { landlock: allowed.landlock, ..none }, None).unwrap_or(0) as u8;
    }
    let best = allowed.containers.filter(|_| found.private_network);
    let fallback = best.filter(|ids| matches!(ids, Ids::Subordinate { .. })).map(|_| Ids::One);
    let containers =
        best.into_iter().chain(fallback).find(|ids| confine::as_root(*ids, confine::try_overlay).is_ok());
    Layers { uid, containers, ..found }
}

/// Runs inside the walls.
fn judge(program: &Program) -> i32 {
    let walls = program.walls.as_ref().expect("a trial is confined");
    let state = Path::new(&walls.state);
    // Without namespaces, a uid of its own has to find the way to its home.
    let is_reachable = walls.layers.namespaces || state.metadata().is_ok();
    if File::open(state.join(KEY)).is_ok() || !is_reachable {
        return BREACHED;
    }
    confine::landlock_in_force(walls.layers.landlock).into()
}
