//! What this host can confine and limit a process with, and how that is told to the cluster.

use std::io;
use std::path::{Path, PathBuf};
use std::time::Duration;

use moorline_kernel::model::{Isolation, IsolationInfo};

use super::accounts;
use super::keeper::launch_spec::{Ids, Layers};
use super::keeper::limits::cgroup;
use super::keeper::protocol::{FromKeeper, ToKeeper};
use super::keeper::{Keeper, chores};

/// Names the layers that the node is to do without, as a machine that lacks them would.
const WITHHOLD: &str = "MOORLINE_WITHHOLD";
/// The newest version of Landlock whose rights are used.
const LANDLOCK: u8 = 9;
const PATIENCE: Duration = Duration::from_secs(30);

#[derive(Clone, Debug, Default)]
pub(super) struct Abilities {
    pub layers: Layers,
    /// Where runs get their cgroups.
    pub cgroups: Option<PathBuf>,
    /// The limit on the processes and threads of a confined run that names none.
    pub default_pids: u64,
}

impl Abilities {
    /// This blocks.
    pub fn probe(keeper: &Keeper, state: &Path, has_one_user: bool) -> Self {
        let withheld = std::env::var(WITHHOLD).unwrap_or_default();
        let allows = |layer| withheld.split(',').all(|name| name != layer);
        let allowed = Layers {
            namespaces: allows("namespaces"),
            private_network: true,
            landlock: if allows("landlock") { LANDLOCK } else { 0 },
            uid: allows("uid") && !has_one_user,
            seccomp: allows("seccomp"),
            containers: (cfg!(feature = "images") && !has_one_user)
                .then(|| accounts::best_ids(allows("subordinate-ids"))),
        };
        let layers = ask(keeper, state, allowed).unwrap_or_else(|error| {
            tracing::warn!(%error, "a keeper could not find out how to confine processes here");
            Layers::default()
        });
        Self {
            layers,
            cgroups: allows("cgroup").then(cgroup::delegated).flatten(),
            default_pids: default_pids(),
        }
    }

    /// With the defaults of a host whose owner has set nothing.
    pub fn info(&self, only_user: Option<String>) -> IsolationInfo {
        let Layers { namespaces, private_network, landlock, uid, seccomp, containers } = self.layers;
        let listed = |all: &[(bool, &str)], joint| {
            all.iter().filter(|(holds, _)| *holds).map(|(_, text)| *text).collect::<Vec<_>>().join(joint)
        };
        let mut info = IsolationInfo::UNABLE;
        info.strongest = match () {
            _ if private_network => Isolation::Strict,
            _ if namespaces || landlock > 0 || uid => Isolation::Standard,
            _ => Isolation::None,
        };
        let layers =
            [(namespaces, "namespaces"), (landlock > 0, "landlock"), (uid, "uid"), (seccomp, "seccomp")];
        info.layers = listed(&layers, ",");
        let exposed = info.strongest == Isolation::Standard && !namespaces;
        let shares_a_user = exposed && !uid;
        let open = [
            (exposed, "the list of processes"),
            (exposed && landlock > 0, "a shared /dev/shm"),
            (exposed && landlock == 0, "directories that anyone may write to"),
            (shares_a_user, "the modes and times of its user's files"),
            (shares_a_user && landlock < 3, "truncating them"),
            (shares_a_user && landlock < 6, "signals"),
            (shares_a_user && landlock < 9, "its user's Unix sockets"),
        ];
        info.leaves_open = listed(&open, ", ");
        info.cgroups = self.cgroups.is_some();
        info.containers = containers.map(|ids| match ids {
            Ids::Root => "root".into(),
            Ids::Subordinate { .. } => "subordinate-ids".into(),
            Ids::One => "one-id".into(),
        });
        info.only_user = only_user;
        info
    }
}

fn ask(keeper: &Keeper, state: &Path, allowed: Layers) -> io::Result<Layers> {
    let question = ToKeeper::Probe { state: state.into(), allowed, account: accounts::own("") };
    match chores::ask(keeper, &question, Some(PATIENCE))? {
        FromKeeper::Probed(layers) => Ok(layers),
        _ => Err(chores::no_answer()),
    }
}

/// The share of the machine's tasks that systemd gives a service.
fn default_pids() -> u64 {
    let read =
        |name| std::fs::read_to_string(format!("/proc/sys/kernel/{name}")).ok()?.trim().parse::<u64>().ok();
    ["pid_max", "threads-max"].into_iter().filter_map(read).min().unwrap_or(32_768) * 15 / 100
}
