//! What the environments of plain processes and of containers have in common.

use moorline_kernel::model::Secrets;
use moorline_kernel::port::Launch;

pub(super) const PATH: &str = "/usr/local/sbin:/usr/local/bin:/usr/sbin:/usr/bin:/sbin:/bin";
/// Python otherwise holds back what it prints to a pipe, so that `logs` shows nothing, and a stop loses it.
pub(super) const UNBUFFERED: &str = "PYTHONUNBUFFERED";

/// Those of an instance's secrets that are delivered as files, or the others.
pub(super) fn secrets(launch: &Launch, files: bool) -> Secrets {
    let named = &launch.assignment.template.secrets;
    let wanted = launch
        .secrets
        .iter()
        .filter(|(variable, _)| named.get(*variable).is_some_and(|one| one.file == files));
    wanted.map(|(variable, value)| (variable.clone(), value.clone())).collect()
}
