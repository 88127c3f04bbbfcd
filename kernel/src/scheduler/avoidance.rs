//! Which hosts one job should keep away from, after what has become of it and of its kind.

use std::collections::BTreeMap;
use std::time::Duration;

use super::failing::Failing;
use crate::api::Health;
use crate::base::{Instant, NodeId};
use crate::cluster::Fleet;
use crate::features::jobs::JobRow;
use crate::ledger::Ledger;
use crate::model::Presence;
use crate::scheduler::placement::{Ask, Engine};

/// How long a retry waits for a host that it has not failed on.
const PATIENCE: Duration = Duration::from_secs(5);

/// The hosts that should be passed over, each with until when. There are none unless a better host might do.
/// `waiting` is since when the job has been first in its line.
pub(super) fn passed_over(
    now: Instant,
    waiting: Instant,
    (engine, failing): (&Engine, &Failing),
    ask: &Ask,
    job: &JobRow,
) -> BTreeMap<NodeId, Instant> {
    let mut hosts: BTreeMap<_, _> = failing.resting(now, job.kind).collect();
    let past = job.past.as_deref();
    let unable = past.map_or(&[][..], |past| past.unable());
    let refusers = past.map_or(&[][..], |past| &past.refusers);
    let has_better = |hosts: &BTreeMap<NodeId, Instant>| {
        engine.open_hosts().any(|node| {
            !hosts.contains_key(&node)
                && !unable.contains(&node)
                && !refusers.contains(&node)
                && !failing.is_failing(now, job.kind, node)
                && engine.could_ever_take(ask, node)
        })
    };
    if !hosts.is_empty() && !has_better(&hosts) {
        hosts.clear();
    }
    // Each claim starts the wait anew, so a job that has been refused since its last attempt has waited enough.
    if let Some(past) =
        past.filter(|past| past.attempts > 0 && past.refusal.is_none() && now < waiting + PATIENCE)
    {
        let mut more = hosts.clone();
        for turn in &past.turns {
            more.entry(turn.node).or_insert(waiting + PATIENCE);
        }
        if has_better(&more) {
            return more;
        }
    }
    hosts
}

/// Whether a host that is not among the `unable` might still start it, now or in a moment.
pub(super) fn has_untried_host(
    ledger: &Ledger,
    fleet: &Fleet,
    engine: &Engine,
    ask: &Ask,
    unable: &[NodeId],
) -> bool {
    ledger.nodes.iter().filter(|(node, _)| !unable.contains(node)).any(|(node, row)| {
        let contact = &fleet[node];
        let expected = row.hold.is_none()
            && row.tier >= ask.template.min_tier()
            && row.presence != Presence::Offline
            && contact.health != Health::Offline
            && (!contact.is_heard() || row.presence != Presence::Online);
        engine.could_ever_take(ask, *node)
            || (expected && row.profile().is_some_and(|host| ask.template.unsuited(*node, host).is_none()))
    })
}
