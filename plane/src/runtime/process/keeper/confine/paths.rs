//! Which paths a process is kept from, and which it is given. Both namespaces and Landlock go by these.

use std::ffi::OsString;
use std::io;
use std::path::{Path, PathBuf};

use super::devices;
use crate::runtime::process::keeper::launch_spec::{Program, Walls};
use crate::sys::step;

/// Where services listen that would run a command outside the walls for whoever can connect.
const EXITS: [&str; 13] = [
    "/run/user",
    "/run/docker.sock",
    "/run/docker",
    "/run/containerd",
    "/run/podman",
    "/run/crio",
    "/run/k3s",
    "/run/libvirt",
    "/run/screen",
    "/run/snapd.socket",
    "/var/lib/incus",
    "/var/lib/lxd",
    "/var/snap/lxd",
];
/// Those that do so only for uid 0, even without its capabilities.
const EXITS_OF_ROOT: [&str; 2] = ["/run/systemd", "/run/dbus"];
/// What may be among the exits, and is needed to look up a name.
const RESOLVER: &str = "/run/systemd/resolve";

pub(super) struct Paths {
    /// The state directory, and any other with others' files.
    pub hidden: Vec<PathBuf>,
    /// Those that exist.
    pub exits: Vec<PathBuf>,
    pub readable: Vec<PathBuf>,
    /// Its own, and those that it names, with no link in them.
    pub writable: Vec<PathBuf>,
    /// The only devices that it has. Absent if it has all that its user may open.
    pub devices: Option<Vec<PathBuf>>,
}

impl Paths {
    pub fn of(program: &Program, walls: &Walls) -> io::Result<Self> {
        if walls.container.is_some() {
            // Its root is its own. Landlock then only keeps it from writing through a descriptor of the host's.
            let none = Vec::new;
            return Ok(Self {
                hidden: none(),
                exits: none(),
                readable: none(),
                writable: vec!["/".into()],
                devices: None,
            });
        }
        let paths = |all: &[OsString]| Vec::from_iter(all.iter().map(PathBuf::from));
        let is_root = program.uid() == 0;
        let mut writable = paths(&walls.own);
        for named in walls.writable.iter().map(Path::new) {
            let context = || step(format!("{}, which is in `writable`", named.display()));
            let real = named.canonicalize().map_err(context())?;
            if real.starts_with(&walls.state) {
                return Err(context()(io::Error::other("it is in the node's state directory")));
            }
            writable.push(real);
        }
        let exits = EXITS.iter().chain(if is_root { &EXITS_OF_ROOT[..] } else { &[] }).map(PathBuf::from);
        let mut readable = paths(&walls.readable);
        readable
            .extend(Some(PathBuf::from(RESOLVER)).filter(|path| is_root && !walls.strict && path.exists()));
        Ok(Self {
            hidden: paths(&walls.hidden).into_iter().chain([PathBuf::from(&walls.state)]).collect(),
            exits: exits.filter(|path| !walls.strict && path.exists()).collect(),
            readable,
            writable,
            // Uid 0 owns the disks' devices, and needs no capability to read the key off one.
            devices: (walls.strict || is_root).then(|| devices::allowed(walls)),
        })
    }
}
