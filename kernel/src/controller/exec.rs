//! Whether a command can be run inside an instance.

use crate::api::ExecOrder;
use crate::base::{Error, ErrorCode, clip, units};
use crate::cluster::{AuditCommand, Fleet};
use crate::features::workloads::Phase;
use crate::ledger::Ledger;
use crate::model::RuntimeKind;
use crate::wire::Activity;

/// The order has to fit the first frame of a stream.
const COMMAND_BYTES: usize = 48 << 10;
const RECORDED_BYTES: usize = 1024;

/// Returns its audit record.
pub(super) fn consider(ledger: &Ledger, fleet: &Fleet, order: &ExecOrder) -> Result<AuditCommand, Error> {
    let ExecOrder { fence, command, terminal } = order;
    let texts = || command.iter().chain(terminal.as_ref().map(|terminal| &terminal.kind));
    if command.first().is_none_or(String::is_empty) || texts().any(|text| text.contains('\0')) {
        return Err(ErrorCode::Invalid.with("the command is empty, or holds a NUL character"));
    } else if texts().map(|text| text.len() + 4).sum::<usize>() > COMMAND_BYTES {
        return Err(
            ErrorCode::Limit.with(format!("a command has at most {}", units::size(COMMAND_BYTES as u64)))
        );
    }
    let row = ledger.instances.get(fence).filter(|row| row.phase == Phase::Active);
    let row =
        row.ok_or_else(|| ErrorCode::NotFound.with(format!("instance {fence} has ended, or is stopping")))?;
    let subject = format!("{}/{}", row.workload, row.replica);
    let refusal = |code: ErrorCode, why: &str| code.with(format!("cannot run a command in {subject}: {why}"));
    if ledger.workloads.template_of(row).runtime != RuntimeKind::Process {
        return Err(refusal(ErrorCode::Conflict, "it is no process"));
    } else if let Some(Err(error)) =
        ledger.nodes[&row.node].facts.as_ref().map(|facts| facts.code.check_exec())
    {
        return Err(refusal(error.code(), error.message()));
    } else if !fleet[&row.node].is_heard() {
        return Err(refusal(ErrorCode::Unreachable, "its host is out of reach"));
    }
    match fleet[&row.node].observed(*fence).map(|(observed, _)| &observed.activity) {
        Some(Activity::Ready | Activity::Unready(_)) => Ok(AuditCommand::Exec {
            subject,
            command: clip(&format!("{command:?}"), RECORDED_BYTES),
            host: row.node,
        }),
        _ => Err(refusal(ErrorCode::Conflict, "it is not running")),
    }
}
