//! The users that processes run as. Looking one up can block.

use std::ffi::{CStr, CString};
use std::ops::Range;

use moorline_kernel::base::{Error, ErrorCode};

use super::keeper::launch_spec::{Account, Ids};

/// The uids of workloads. systemd's survey of uids lists this range as unused.
pub(super) const OWN_UIDS: Range<u32> = 0x7000_0000..0x7ffe_0000;
/// The most groups that Linux allows a process.
const GROUPS: usize = 65_536;

/// The account of the workload, or the jobs, with this key. It is the same on every host.
pub(super) fn own(key: &str) -> Account {
    let hash = blake3::derive_key("moorline/uid/1", key.as_bytes());
    let number = u32::from_le_bytes(*hash.first_chunk().expect("a hash is longer"));
    let uid = OWN_UIDS.start + number % OWN_UIDS.len() as u32;
    let name = format!("moorline-{}", key.replace('@', "-"));
    Account { name, uid, gid: uid, groups: vec![uid], shell: "/bin/sh".into(), listed: false }
}

/// By name or by number.
pub(super) fn find(name: &str) -> Result<Account, Error> {
    let unknown = || ErrorCode::Invalid.with(format!("there is no user `{name}`"));
    let text = CString::new(name).map_err(|_| unknown())?;
    let mut entry = std::mem::MaybeUninit::<libc::passwd>::uninit();
    let mut found = std::ptr::null_mut();
    let mut buffer = vec![0; 16 << 10];
    let at = buffer.as_mut_ptr();
    let space = buffer.len();
    // SAFETY: every pointer is to a live local of the stated size. `found` is read only if the call has pointed it at
    // `entry`, whose strings lie in `buffer`.
    let (entry, name, shell) = unsafe {
        match name.parse() {
            Ok(uid) => libc::getpwuid_r(uid, entry.as_mut_ptr(), at, space, &mut found),
            Err(_) => libc::getpwnam_r(text.as_ptr(), entry.as_mut_ptr(), at, space, &mut found),
        };
        let entry = found.as_ref().ok_or_else(unknown)?;
        (entry, CStr::from_ptr(entry.pw_name), CStr::from_ptr(entry.pw_shell))
    };
    let mut groups = vec![0; GROUPS];
    let mut count = GROUPS as libc::c_int;
    // SAFETY: there is room for `count` ids.
    unsafe {
        libc::getgrouplist(name.as_ptr(), entry.pw_gid as _, groups.as_mut_ptr() as *mut _, &mut count)
    };
    Ok(Account {
        name: name.to_string_lossy().into(),
        uid: entry.pw_uid,
        gid: entry.pw_gid,
        groups: groups[..GROUPS.min(count as usize)].to_vec(),
        shell: shell.to_string_lossy().into(),
        listed: true,
    })
}

/// The node's own. In a container it may have no name.
pub(super) fn current() -> Account {
    let uid = rustix::process::geteuid().as_raw();
    let gid = rustix::process::getegid().as_raw();
    find(&uid.to_string()).unwrap_or_else(|_| Account {
        name: uid.to_string(),
        uid,
        gid,
        groups: vec![gid],
        ..own("")
    })
}

/// The most users that this node could give a container.
pub(super) fn best_ids(may_use_subordinates: bool) -> Ids {
    let own = current();
    let range = |list| subordinate_range(&std::fs::read_to_string(list).ok()?, &own);
    match range("/etc/subuid").zip(range("/etc/subgid")).filter(|_| may_use_subordinates) {
        _ if own.uid == 0 => Ids::Root,
        Some((uids, gids)) => Ids::Subordinate { uids, gids },
        None => Ids::One,
    }
}

/// The user's first, so that files keep their owners when a range is added.
fn subordinate_range(list: &str, user: &Account) -> Option<(u32, u32)> {
    list.lines().find_map(|line| {
        let [owner, start, count] = Vec::from_iter(line.trim().split(':'))[..] else { return None };
        let is_theirs = owner == user.name || owner.parse() == Ok(user.uid);
        start.parse().ok().zip(count.parse().ok()).filter(|_| is_theirs)
    })
}

#[cfg(test)]
mod tests {
    /// Volumes are owned by these numbers.
    #[test]
    fn a_workloads_uid_never_changes() {
        assert_eq!(["db", "db@jobs"].map(|key| super::own(key).uid), [2_108_103_495, 2_125_670_684]);
    }
}
