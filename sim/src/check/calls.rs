//! Invariants about calls, wherever they are made: each takes effect once, and no read goes back in time.

use std::collections::{BTreeMap, BTreeSet};

use moorline_kernel::ledger::{Asker, Command, Ledger, NodeCommand};
use moorline_kernel::model::Timing;
use moorline_kernel::port::CallId;

use crate::coverage::Sign;
use crate::world::{Node, World};

#[derive(Clone, Default)]
pub(crate) struct Calls {
    /// Each call is made by an actor of its own.
    done: BTreeSet<String>,
    floors: BTreeMap<u64, u64>,
    /// Calls that are in the log twice, and whose effects have yet to be counted.
    repeated: Vec<String>,
    /// The timing is the register that reads are checked against: each value, and who set it.
    timings: Vec<(String, Timing)>,
    /// How many of those a read that begins now must reflect.
    visible: usize,
    reads: BTreeMap<CallId, usize>,
}

impl Calls {
    pub fn begin_read(&mut self, call: CallId) {
        self.reads.insert(call, self.visible);
    }
}

impl World {
    /// Whether a command that is being committed is to count.
    pub(super) fn counts(&mut self, asker: &Asker, command: &Command) -> bool {
        let (calls, Some(call)) = (&mut self.checkers.calls, asker.call) else { return true };
        // A real node gives all its calls one actor, and tries none twice.
        if asker.actor.starts_with("call ") && calls.done.contains(&asker.actor) {
            calls.repeated.push(asker.actor.clone());
            self.coverage.hit(Sign::RepeatedCall);
            return false;
        }
        let floor = calls.floors.entry(call.boot).or_default();
        if call.seq < *floor {
            return false;
        }
        *floor = call.floor.max(*floor);
        calls.done.insert(asker.actor.clone());
        if let Command::Node(NodeCommand::SetTiming(timing)) = command {
            calls.timings.push((asker.actor.clone(), *timing));
        }
        true
    }

    pub fn check_acknowledged(&mut self, node: Node, call: CallId) {
        let (calls, actor) = (&mut self.checkers.calls, format!("call {}", call.0));
        let position = calls.timings.iter().position(|(by, _)| *by == actor);
        calls.visible = calls.visible.max(position.map_or(0, |position| position + 1));
        if !calls.done.contains(&actor) {
            self.violate(
                "acknowledged-changes-survive",
                Some(node),
                format!("{actor} succeeded, and is not in the log"),
            );
        }
    }

    pub fn check_read(&mut self, node: Node, call: CallId, read: Timing) {
        let calls = &mut self.checkers.calls;
        let Some(visible) = calls.reads.remove(&call) else { return };
        let history = [Timing::DEFAULT].into_iter().chain(calls.timings.iter().map(|(_, timing)| *timing));
        match history.skip(visible).position(|timing| timing == read) {
            Some(later) => calls.visible = calls.visible.max(visible + later),
            None => self.violate(
                "reads-are-linearizable",
                Some(node),
                format!("call {} read a value that had been replaced", call.0),
            ),
        }
    }

    /// For a ledger that has applied the whole log.
    pub(super) fn repeated_effect(&self, ledger: &Ledger) -> Option<String> {
        self.checkers.calls.repeated.iter().rev().take(8).find_map(|actor| {
            let times: BTreeSet<u64> =
                ledger.audit.values().filter(|row| *row.actor == **actor).map(|row| row.time_ms).collect();
            (times.len() > 1).then(|| format!("{actor} took effect {} times", times.len()))
        })
    }
}
