//! What hosts are given once a quorum has confirmed this leader: secrets, the last step of a move, and leases.

use super::recovery;
use crate::base::Instant;
use crate::cluster::{Fleet, Round};
use crate::features::secrets::Keyholder;
use crate::features::volumes::unconfirmed_grants;
use crate::features::workloads::Phase;
use crate::io::Io;
use crate::ledger::Ledger;
use crate::scheduler::Scheduler;
use crate::wire::ToHost;

/// Before `looking_until`, no exclusive instance is started while a trusted node has yet to be heard.
pub(super) fn give(
    io: &mut Io,
    ledger: &Ledger,
    fleet: &Fleet,
    (keyholder, scheduler): (&mut Keyholder, &mut Scheduler),
    looking_until: Instant,
    round: Round,
) {
    for (host, (session, fences)) in round.secrets {
        let holds = fences.into_iter().filter_map(|fence| ledger.held_by(host, fence));
        keyholder.give(io, (ledger.cluster_view(), &ledger.secrets), fleet, host, session, holds);
    }
    for (host, session) in round.grants {
        let grants = unconfirmed_grants(ledger.volume_view(), fleet, host, session);
        io.tell_host(host, ToHost::GrantsStand { session, grants });
    }
    let may_lease = !recovery::old_lease_may_run(&ledger.cluster, io.now - fleet.began());
    let is_looking = !round.leases.is_empty()
        && io.now < looking_until
        && recovery::has_unheard_host(&ledger.nodes, fleet, io.me);
    for (host, (session, seq)) in round.leases {
        let mut fences = if may_lease { scheduler.renew_leases(io.now, ledger, host) } else { Vec::new() };
        // A lease must not start what is stopping, on a host that has yet to hear of that.
        let may_start = |fence| !is_looking && ledger.instances[&fence].phase == Phase::Active;
        fences.retain(|fence| may_start(*fence) || recovery::is_running(&fleet[&host], *fence));
        io.tell_host(host, ToHost::Lease { session, seq, fences });
    }
}
