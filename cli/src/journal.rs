//! `audit` and `events`.

use moorline::{AuditRecord, Event, Plane, Result};

use crate::args::{Audit, AuditVerb};
use crate::output::{Output, table};

pub async fn audit(args: Audit, plane: &Plane, out: Output) -> Result<()> {
    if let Some(AuditVerb::Verify) = args.verb {
        let check = plane.verify_audit().await?;
        out.show(&check, || {
            format!(
                "records {} to {} are whole, with {} signed checkpoints; head {}",
                check.first, check.last, check.checkpoints, check.head
            )
        });
        return Ok(());
    }
    let records = plane.audit(args.after).await?;
    let row = |r: &AuditRecord| {
        let time =
            std::time::UNIX_EPOCH + std::time::Duration::from_millis(r.time_ms.min(253_402_300_799_000));
        let what = format!("{} {}", r.subject, r.detail);
        [
            r.seq.to_string(),
            humantime::format_rfc3339_seconds(time).to_string(),
            r.actor.clone(),
            r.action.clone(),
            what,
        ]
    };
    out.show(&records, || table(["SEQ", "TIME", "ACTOR", "ACTION", "WHAT"], records.iter().map(row)));
    Ok(())
}

pub async fn events(plane: &Plane, out: Output) -> Result<()> {
    let mut events = plane.events();
    // A host has no events, and should say so rather than stay silent.
    plane.stale().timing().await?;
    while let Some(event) = events.next().await {
        out.show(&event, || describe(&event).replace('\n', " "));
    }
    Ok(())
}

fn describe(event: &Event) -> String {
    match event {
        Event::Tier(change) => format!("node {}: {} -> {}", change.name, change.from, change.to),
        Event::Node { name, status, health, .. } => format!("node {name}: {status}, {health}"),
        Event::Workload { workload, action, detail, .. } => {
            format!("workload {workload}: {action} {detail}").trim_end().into()
        }
        Event::Instance(i) => {
            let reason = i.reason.as_ref().map(|reason| format!(": {reason}")).unwrap_or_default();
            format!(
                "instance {}/{}: {} on {}{reason}",
                i.workload,
                i.replica,
                i.state,
                i.node_name.as_deref().unwrap_or("-")
            )
        }
        Event::Job { id, state, .. } => format!("job {id}: {state}"),
        Event::Problem { subject, error, .. } => format!("problem with {subject}: {error}"),
        Event::Missed { count, .. } => format!("{count} events were missed"),
        other => format!("{other:?}"),
    }
}
