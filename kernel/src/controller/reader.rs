//! What a request is answered from: the ledger and, on a leader, what that has heard.

use crate::base::Identity;
use crate::cluster::{Fleet, MemberChanges};
use crate::features::cutovers::Inquiries;
use crate::features::jobs::JobView;
use crate::features::retirement::RetirementView;
use crate::features::secrets::Keyholder;
use crate::features::services::Directory;
use crate::features::trust::{PeerFiles, Probes};
use crate::io::Io;
use crate::ledger::Ledger;
use crate::scheduler::Schedule;

pub(super) struct Reader<'a> {
    pub io: &'a Io,
    pub ledger: &'a Ledger,
    pub identity: &'a Identity,
    /// Otherwise it is for a stale read, and the parts below have heard nothing.
    pub leads: bool,
    pub fleet: &'a Fleet,
    pub schedule: Schedule<'a>,
    pub member_changes: &'a MemberChanges,
    pub probes: &'a Probes,
    pub peer_files: &'a PeerFiles,
    pub directory: &'a Directory,
    pub keyholder: &'a Keyholder,
    pub inquiries: &'a Inquiries,
}

impl Reader<'_> {
    pub fn with_jobs<T>(&self, read: impl FnOnce(JobView) -> T) -> T {
        let Self { ledger, fleet, .. } = *self;
        let why_queued = &|kind| self.schedule.why_queued(ledger, kind);
        read(JobView {
            cluster: &ledger.cluster,
            nodes: &ledger.nodes,
            jobs: &ledger.jobs,
            blob_totals: ledger.blobs.totals(),
            fleet,
            why_queued,
        })
    }

    pub fn with_retirements<T>(&self, read: impl FnOnce(RetirementView) -> T) -> T {
        with_retirements(self.ledger, self.fleet, self.directory, read)
    }
}

pub(super) fn with_retirements<T>(
    ledger: &Ledger,
    fleet: &Fleet,
    directory: &Directory,
    read: impl FnOnce(RetirementView) -> T,
) -> T {
    let servers_of =
        &|node| if ledger.may_have_had_access(node) { directory.servers().collect() } else { Vec::new() };
    read(RetirementView {
        view: ledger.volume_view(),
        retirements: &ledger.retirements,
        reservations: &ledger.reservations,
        fleet,
        servers_of,
    })
}
