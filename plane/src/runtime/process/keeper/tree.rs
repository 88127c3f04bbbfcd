//! Processes as `/proc` shows them. Where there is no `/proc`, these find nothing.

use std::collections::BTreeMap;
use std::fs;

use rustix::process::Pid;

pub(super) fn read(pid: Pid, file: &str) -> String {
    String::from_utf8_lossy(&fs::read(format!("/proc/{}/{file}", pid.as_raw_nonzero())).unwrap_or_default())
        .into()
}

pub(crate) fn parse(text: &str) -> Option<Pid> {
    Pid::from_raw(text.parse().ok().filter(|pid| *pid > 0)?)
}

/// The fields of its `stat` file, from its state on.
pub(super) fn stat(pid: Pid) -> Vec<String> {
    let text = read(pid, "stat");
    text.rsplit_once(") ").into_iter().flat_map(|(_, fields)| fields.split(' ')).map(str::to_owned).collect()
}

pub(super) fn parent(pid: Pid) -> Option<Pid> {
    parse(stat(pid).get(1)?)
}

fn numbered(dir: &str) -> impl Iterator<Item = Pid> + use<> {
    fs::read_dir(dir).into_iter().flatten().flatten().filter_map(|entry| parse(entry.file_name().to_str()?))
}

/// Whether none of its threads can execute.
pub(super) fn is_still(pid: Pid) -> bool {
    numbered(&format!("/proc/{}/task", pid.as_raw_nonzero())).all(|thread| {
        let stat = read(pid, &format!("task/{}/stat", thread.as_raw_nonzero()));
        stat.rsplit_once(") ").is_none_or(|(_, state)| state.starts_with(['T', 't', 'Z', 'X']))
    })
}

/// Parents come before their children.
pub(crate) fn descendants(roots: &[Pid]) -> Vec<Pid> {
    // Without the kernel's lists of children, every process has to be asked for its parent.
    let parents = (!fs::exists("/proc/thread-self/children").unwrap_or(false)).then(|| {
        let mut children = BTreeMap::<i32, Vec<Pid>>::new();
        for pid in numbered("/proc") {
            children.entry(Pid::as_raw(parent(pid))).or_default().push(pid);
        }
        children
    });
    let mut found = roots.to_vec();
    let mut next = 0;
    while let Some(&pid) = found.get(next) {
        let raw = pid.as_raw_nonzero().get();
        match &parents {
            Some(children) => found.extend(children.get(&raw).into_iter().flatten()),
            None => {
                for thread in numbered(&format!("/proc/{raw}/task")) {
                    found.extend(
                        read(pid, &format!("task/{}/children", thread.as_raw_nonzero()))
                            .split(' ')
                            .filter_map(parse),
                    );
                }
            }
        }
        next += 1;
    }
    found.split_off(roots.len())
}
