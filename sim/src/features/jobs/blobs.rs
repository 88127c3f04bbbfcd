//! A blob counts as stored only once a quorum has it.

use std::collections::BTreeSet;

use moorline_kernel::ledger::BlobCommand;
use moorline_kernel::model::Blob;

use crate::base::findings::Findings;
use crate::machine::Machine;
use crate::model::Model;
use crate::ports::scene::Scene;

#[derive(Default)]
pub(crate) struct StoredBlobs {
    /// Those that the log says a quorum has.
    stored: BTreeSet<Blob>,
    dropped: BTreeSet<Blob>,
}

impl StoredBlobs {
    pub fn all(&self) -> &BTreeSet<Blob> {
        &self.stored
    }

    pub fn was_dropped(&self, blob: &Blob) -> bool {
        self.dropped.contains(blob)
    }

    pub fn check_command(
        &mut self,
        scene: &Scene,
        model: &Model,
        findings: &mut Findings,
        command: BlobCommand,
    ) {
        match command {
            BlobCommand::Stored { blob, .. } => {
                // A controller that is joining or leaving does not count towards the quorum.
                let has = |machine: &&Machine| {
                    model.members.contains(machine.id()) && machine.blob_store.blobs().contains(&blob)
                };
                let holders = scene.machines.iter().filter(has).count();
                let voters = model.members.count()
                    - usize::from(model.members.has_changed() && model.members.count() > 1);
                self.stored.insert(blob);
                if holders <= voters / 2 && !model.damage.any_wiped() {
                    findings.violate(
                        "blobs-reach-a-quorum",
                        None,
                        format!("{blob} counts as stored, on {holders} of {voters} controllers"),
                    );
                }
            }
            BlobCommand::Drop(blobs) => {
                for blob in &blobs {
                    self.stored.remove(blob);
                }
                self.dropped.extend(blobs);
            }
            BlobCommand::Lost(blob) => {
                self.stored.remove(&blob);
            }
            BlobCommand::Announce(_) | BlobCommand::Offer { .. } => {}
        }
    }
}
