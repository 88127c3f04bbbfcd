//! A leader whose command changes nothing proposes it again as fast as the log commits, until something else ends that.

use std::collections::BTreeMap;
use std::time::Duration;

use moorline_kernel::base::codec::Kind;
use moorline_kernel::format::numbered;
use moorline_kernel::ledger::{Command, InstanceCommand, JobCommand};

use crate::base::findings::Findings;

const WINDOW: Duration = Duration::from_secs(1);

/// Far more than races and retries cause, and far fewer than a calm log commits in that time.
const MOST: u32 = 20;

/// How often the leader has made each of its own commands, in the present window.
#[derive(Default)]
pub(crate) struct Repeats {
    window_ends: Duration,
    counts: BTreeMap<Vec<u8>, u32>,
}

impl Repeats {
    pub fn check_command(&mut self, findings: &mut Findings, command: &Command) {
        if findings.now() >= self.window_ends {
            self.window_ends = findings.now() + WINDOW;
            self.counts.clear();
        }
        let key = match command {
            Command::Job(JobCommand::Prune) => return,
            // Each has a new fence.
            Command::Instance(InstanceCommand::Place { workload, replica, node, .. }) => {
                numbered::encode(Kind::Entry, &(workload, replica, node))
            }
            _ => numbered::encode(Kind::Entry, command),
        };
        let count = self.counts.entry(key).or_default();
        *count += 1;
        if *count > MOST {
            findings.violate(
                "no-storm",
                None,
                format!("the log has had {command:?} {count} times in a second"),
            );
        }
    }
}
