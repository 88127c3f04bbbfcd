//! Invariants about calls, wherever they are made: each takes effect once, and no read goes back in time.

use std::collections::{BTreeMap, BTreeSet};

use moorline::ErrorCode;
use moorline_kernel::api::Reply;
use moorline_kernel::base::Error;
use moorline_kernel::ledger::{Asker, Command, Ledger, NodeCommand};
use moorline_kernel::model::Timing;
use moorline_kernel::port::CallId;

use crate::base::Node;
use crate::base::coverage::Sign;
use crate::base::findings::Findings;

#[derive(Clone, Default)]
pub(crate) struct Calls {
    /// The calls that have taken effect, by actor. Each call is made by an actor of its own.
    done: BTreeSet<String>,
    floors: BTreeMap<u64, u64>,
    /// The calls of remote operators, who keep their names from one call to the next.
    done_for_operators: BTreeSet<(u64, u64)>,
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

    /// Whether a command that is being committed is to count.
    pub fn counts(&mut self, findings: &mut Findings, asker: &Asker, command: &Command) -> bool {
        let Some(call) = asker.call else { return true };
        // A real node gives all its calls one actor, and tries none twice.
        if asker.actor.starts_with("call ") && self.done.contains(&asker.actor) {
            self.repeated.push(asker.actor.clone());
            findings.hit(Sign::RepeatedCall);
            return false;
        }
        if asker.operator.is_some() && !self.done_for_operators.insert((call.boot, call.seq)) {
            return false;
        }
        let floor = self.floors.entry(call.boot).or_default();
        if call.seq < *floor {
            return false;
        }
        *floor = call.floor.max(*floor);
        self.done.insert(asker.actor.clone());
        if let Command::Node(NodeCommand::SetTiming(timing)) = command {
            self.timings.push((asker.actor.clone(), *timing));
        }
        true
    }

    /// `writes` says whether success means that the ledger has changed.
    pub fn check_reply(
        &mut self,
        findings: &mut Findings,
        node: Node,
        call: CallId,
        writes: bool,
        reply: &Result<Reply, Error>,
    ) {
        match reply {
            Ok(_) if writes => self.check_acknowledged(findings, node, call),
            Ok(Reply::Timing(timing)) => self.check_read(findings, node, call, *timing),
            Err(error) if error.code() == ErrorCode::Unconfirmed => findings.hit(Sign::Unconfirmed),
            _ => {}
        }
    }

    fn check_acknowledged(&mut self, findings: &mut Findings, node: Node, call: CallId) {
        let actor = format!("call {}", call.0);
        let position = self.timings.iter().position(|(by, _)| *by == actor);
        self.visible = self.visible.max(position.map_or(0, |position| position + 1));
        if !self.done.contains(&actor) {
            findings.violate(
                "acknowledged-changes-survive",
                Some(node),
                format!("{actor} succeeded, and is not in the log"),
            );
        }
    }

    fn check_read(&mut self, findings: &mut Findings, node: Node, call: CallId, read: Timing) {
        let Some(visible) = self.reads.remove(&call) else { return };
        let history = [Timing::DEFAULT].into_iter().chain(self.timings.iter().map(|(_, timing)| *timing));
        match history.skip(visible).position(|timing| timing == read) {
            Some(later) => self.visible = self.visible.max(visible + later),
            None => findings.violate(
                "reads-are-linearizable",
                Some(node),
                format!("call {} read a value that had been replaced", call.0),
            ),
        }
    }

    /// A call that took effect more than once, in a ledger that has applied the whole log.
    pub fn repeated_effect(&self, ledger: &Ledger) -> Option<String> {
        self.repeated.iter().rev().take(8).find_map(|actor| {
            let times: BTreeSet<u64> =
                ledger.audit.values().filter(|row| *row.actor == **actor).map(|row| row.time_ms).collect();
            (times.len() > 1).then(|| format!("{actor} took effect {} times", times.len()))
        })
    }
}
