//! A leader whose command changes nothing proposes it again as fast as the log commits, until something else ends that.

use std::collections::BTreeMap;
use std::time::Duration;

use moorline_kernel::base::codec::Kind;
use moorline_kernel::format::numbered;
use moorline_kernel::ledger::{Command, InstanceCommand, JobCommand};
use moorline_kernel::model::Version;

use crate::base::findings::Findings;

const WINDOW: Duration = Duration::from_secs(1);

/// Far more than races and retries cause, and far fewer than a calm log commits in that time.
const MOST: usize = 20;

/// The entries of the present window that had each of the leader's own commands. Copies in one entry count once, since
/// hosts that ask again while the log is stalled leave those.
#[derive(Default)]
pub(crate) struct Repeats {
    window_ends: Duration,
    /// The last of them, and how many there were.
    entries: BTreeMap<Vec<u8>, (Version, usize)>,
}

impl Repeats {
    pub fn check_command(&mut self, findings: &mut Findings, entry: Version, command: &Command) {
        if findings.now() >= self.window_ends {
            self.window_ends = findings.now() + WINDOW;
            self.entries.clear();
        }
        let key = match command {
            Command::Job(JobCommand::Prune) => return,
            // Each has a new fence.
            Command::Instance(InstanceCommand::Place { workload, replica, node, .. }) => {
                numbered::encode(Kind::Entry, &(workload, replica, node))
            }
            _ => numbered::encode(Kind::Entry, command),
        };
        let (last, count) = self.entries.entry(key).or_insert((entry, 1));
        *count += usize::from(std::mem::replace(last, entry) != entry);
        if *count > MOST {
            findings.violate(
                "no-storm",
                None,
                format!("the log has had {command:?} {count} times in a second"),
            );
        }
    }
}
