//! Processes as `/proc` shows them. Where there is no `/proc`, these find nothing.

use std::collections::BTreeMap;
use std::fs;

use rustix::process::{Pid, getpid};

fn read(pid: Pid, file: &str) -> String {
    String::from_utf8_lossy(&fs::read(format!("/proc/{}/{file}", pid.as_raw_nonzero())).unwrap_or_default())
        .into()
}

fn parse(text: &str) -> Option<Pid> {
    Pid::from_raw(text.parse().ok().filter(|pid| *pid > 0)?)
}

fn numbered(dir: &str) -> impl Iterator<Item = Pid> + use<> {
    fs::read_dir(dir).into_iter().flatten().flatten().filter_map(|entry| parse(entry.file_name().to_str()?))
}

/// This process's descendants, parents before their children.
pub(super) fn descendants() -> Vec<Pid> {
    // Without the kernel's lists of children, every process has to be asked for its parent.
    let parents = (!fs::exists("/proc/thread-self/children").unwrap_or(false)).then(|| {
        let mut children = BTreeMap::<i32, Vec<Pid>>::new();
        for pid in numbered("/proc") {
            let parent = read(pid, "stat")
                .rsplit_once(')')
                .and_then(|(_, rest)| rest.split_whitespace().nth(1)?.parse().ok());
            children.entry(parent.unwrap_or(0)).or_default().push(pid);
        }
        children
    });
    let mut found = vec![getpid()];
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
    found.split_off(1)
}

/// Whether the descendants together use more than `limit` bytes.
pub(super) fn use_more_than(limit: u64) -> bool {
    let pids = descendants();
    let total = |file: &str, field: &str| -> u64 {
        let kib = |text: String| {
            text.lines()
                .find_map(|line| line.strip_prefix(field)?.split_whitespace().next()?.parse::<u64>().ok())
        };
        pids.iter().filter_map(|pid| kib(read(*pid, file))).sum::<u64>() * 1024
    };
    // The first figure is cheap and counts shared pages once per process; the second divides them.
    total("status", "VmRSS:") > limit && total("smaps_rollup", "Pss:") > limit
}

/// The processes whose environment holds exactly this `NAME=value`.
pub(crate) fn marked(mark: &[u8]) -> Vec<Pid> {
    let has_mark = |pid: &Pid| {
        let environment = fs::read(format!("/proc/{}/environ", pid.as_raw_nonzero())).unwrap_or_default();
        environment.split(|byte| *byte == 0).any(|variable| variable == mark)
    };
    numbered("/proc").filter(has_mark).collect()
}
