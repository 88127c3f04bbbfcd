//! The system calls that `strict` refuses: those that reach past namespaces, and those that open much of the kernel to
//! attack and that a service has no use for.

use std::collections::BTreeMap;
use std::io;

use seccompiler::{
    BpfProgram, SeccompAction, SeccompCmpArgLen, SeccompCmpOp, SeccompCondition, SeccompFilter, SeccompRule,
};

const REFUSED: [libc::c_long; 13] = [
    libc::SYS_add_key,
    libc::SYS_keyctl,
    libc::SYS_request_key,
    libc::SYS_bpf,
    libc::SYS_perf_event_open,
    libc::SYS_userfaultfd,
    libc::SYS_io_uring_setup,
    libc::SYS_syslog,
    libc::SYS_mount,
    libc::SYS_open_by_handle_at,
    libc::SYS_setns,
    libc::SYS_unshare,
    // Its flags cannot be read by a filter. The C library then uses `clone`.
    libc::SYS_clone3,
];
/// Added to a call's number, this makes the same call in another convention of x86-64.
const X32: i64 = 0x4000_0000;

pub(super) fn restrict() -> io::Result<()> {
    seccompiler::apply_filter(&program().map_err(io::Error::other)?).map_err(io::Error::other)
}

fn program() -> Result<BpfProgram, seccompiler::BackendError> {
    let if_first = |test, value: libc::c_int| {
        SeccompRule::new(vec![SeccompCondition::new(0, SeccompCmpArgLen::Dword, test, value as u64)?])
    };
    let mut calls = Vec::from(REFUSED.map(|call| (call, Vec::new())));
    calls.push((
        libc::SYS_clone,
        vec![if_first(SeccompCmpOp::MaskedEq(libc::CLONE_NEWUSER as u64), libc::CLONE_NEWUSER)?],
    ));
    // It leads to the hypervisor, from any network namespace.
    calls.push((libc::SYS_socket, vec![if_first(SeccompCmpOp::Eq, libc::AF_VSOCK)?]));
    let mut rules = BTreeMap::new();
    for (call, conditions) in calls {
        #[allow(clippy::useless_conversion, reason = "a long has 32 bits on some machines")]
        let call = i64::from(call);
        if cfg!(target_arch = "x86_64") {
            rules.insert(call | X32, conditions.clone());
        }
        rules.insert(call, conditions);
    }
    let refusal = SeccompAction::Errno(libc::ENOSYS as u32);
    SeccompFilter::new(rules, SeccompAction::Allow, refusal, std::env::consts::ARCH.try_into()?)?.try_into()
}
