//! Claims that are over and forgotten, but for their logs.

use std::collections::BTreeMap;

use super::instance::{Instances, Stored};
use crate::base::{Name, NodeId};
use crate::format::TableId;
use crate::io::Io;
use crate::model::Fence;
use crate::port::{Effect, RuntimeCommand};

#[derive(Default)]
pub(super) struct Archive {
    claims: BTreeMap<Fence, Archived>,
}

struct Archived {
    name: Name,
    /// A process's logs outlast this start, and so does its record, by which they are deleted in their turn.
    recorded: bool,
}

impl Archive {
    pub fn add(&mut self, fence: Fence, name: Name, recorded: bool) {
        self.claims.insert(fence, Archived { name, recorded });
    }

    pub fn remove(&mut self, fence: Fence) {
        self.claims.remove(&fence);
    }

    /// Deletes the logs of all but the newest.
    pub fn trim(&mut self, io: &mut Io, host: NodeId, instances: &Instances, keep: usize) {
        while self.claims.len() > keep
            && let Some((fence, Archived { name, recorded })) = self.claims.pop_first()
        {
            let last_of = Some(name).filter(|name| self.is_last_of(instances, name));
            io.push(Effect::Runtime { host, command: RuntimeCommand::Forget { fence, last_of } });
            if recorded {
                io.journal.write::<_, Stored>(TableId::HostInstances, &(host, fence), None);
            }
        }
    }

    /// Whether nothing of that name is left on the host, so that its cache can go.
    pub fn is_last_of(&self, instances: &Instances, name: &Name) -> bool {
        self.claims.values().all(|other| other.name != *name)
            && instances.values().all(|other| other.stored.workload.as_ref() != Some(name))
    }
}
