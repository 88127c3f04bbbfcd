//! Limits by cgroup v2, in a guest under qemu, so that this machine's own groups are left alone.

use std::fs;
use std::os::unix::fs::PermissionsExt;
use std::process::{Command, Stdio};

use moorline_tests::{Outcome, PATIENCE};

use crate::support::*;

const INIT: &str = r#"#!/bin/busybox sh
export PATH=/bin MOORLINE_DIR=/state
/bin/busybox --install -s /bin
mkdir -p /proc /sys /dev /tmp
mount -t proc proc /proc; mount -t sysfs sys /sys; mount -t devtmpfs dev /dev; mkdir /dev/shm
mount -t cgroup2 none /sys/fs/cgroup
ip link set lo up
echo +cpu +memory +pids >/sys/fs/cgroup/cgroup.subtree_control
mkdir -p /sys/fs/cgroup/unit/node
# As a service manager would. An emulated processor on a busy machine can be too slow for the first start.
until sh -c 'echo 0 >/sys/fs/cgroup/unit/node/cgroup.procs; exec moorline up --listen 127.0.0.1:7420'; do :; done >/ready &
until [ -s /ready ]; do sleep 0.2; done
moorline doctor | grep -e ' limits ' -e ' isolation '
job() { printf "command = ['sh', '-c', '''%s''']\nlimits.%s" "$2" "$1" >/job.toml; moorline job submit /job.toml --wait --json; }
job "memory = '24MiB'" 'head -c 200000000 /dev/zero | tail -n 1'
job "pids = 8" 'while :; do sleep 60 & done'
job "cpu = 0.25" 'g=/sys/fs/cgroup$(cut -d: -f3 /proc/self/cgroup)
    until grep -q "nr_throttled [1-9]" $g/cpu.stat; do :; done; echo "throttled at $(cat $g/cpu.max)" >$MOORLINE_OUTPUT'
moorline job output 3
echo "groups left: $(ls -d /sys/fs/cgroup/unit/*/)."
poweroff -f
"#;

#[test]
#[ignore = "needs qemu, busybox-static, cpio, and a kernel in MOORLINE_TEST_KERNEL"]
fn limits_hold_by_cgroup_where_one_is_delegated() {
    let fleet = fleet();
    let kernel =
        std::env::var("MOORLINE_TEST_KERNEL").expect("it names the kernel of linux-image-cloud-amd64");
    fs::create_dir_all(fleet.path("root/bin")).unwrap();
    fs::set_permissions(fleet.write("root/init", INIT), fs::Permissions::from_mode(0o755)).unwrap();
    let pack = r#"cp /bin/busybox bin && cp "$0" bin/moorline && cp --parents $(ldd "$0" | grep -o '/[^ ]*') . &&
        find . | cpio --quiet -o -H newc >../initrd"#;
    Outcome::of(Command::new("sh").args(["-c", pack]).arg(fleet.program()).current_dir(fleet.path("root")))
        .text();

    let mut qemu = Command::new("qemu-system-x86_64");
    qemu.args("-accel tcg -m 1024 -nographic -no-reboot -nic none -initrd initrd -kernel".split(' '))
        .arg(kernel);
    qemu.args(["-append", "console=ttyS0 quiet panic=-1"]).current_dir(fleet.path("")).stdin(Stdio::null());
    let said = [
        "enforced by cgroups",
        "processes are `standard`",
        "passed its memory limit of 24.0 MiB",
        "passed its limit of 8 processes",
        "throttled at 25000 100000",
        "groups left: /sys/fs/cgroup/unit/node/.",
    ];
    assert_has(Outcome::within(PATIENCE * 6, &mut qemu).text(), &said);
}
