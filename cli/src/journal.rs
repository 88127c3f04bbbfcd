//! `audit` and `events`.

use moorline::{AuditRecord, ErrorCode, Plane, Result};

use crate::args::{Audit, AuditVerb};
use crate::output::{Output, date, table};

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
        let what = format!("{} {}", r.subject, r.detail);
        [r.seq.to_string(), date(r.time_ms), r.actor.clone(), r.action.clone(), what]
    };
    out.show(&records, || table(["SEQ", "TIME", "ACTOR", "ACTION", "WHAT"], records.iter().map(row)));
    Ok(())
}

pub async fn events(plane: &Plane, out: Output) -> Result<()> {
    let mut events = plane.events();
    // A host has no events, and should say so rather than stay silent.
    plane.stale().timing().await?;
    while let Some(event) = events.next().await {
        out.stream(&event, || event.to_string().replace('\n', " "));
    }
    // They end when the node stops, which is no failure, or when a remote operator's access does.
    match plane.stale().timing().await {
        Err(error) if error.code() == ErrorCode::Forbidden => Err(error),
        _ => Ok(()),
    }
}
