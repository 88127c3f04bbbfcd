//! Where processes live in the state directory, and what they are started with. Most of this blocks.
//!
//! ```text
//! instances/FENCE/home         working directory and HOME, deleted when the instance is over
//! instances/FENCE/keeper.sock  the keeper's socket
//! instances/FENCE/exit         how the last run ended
//! instances/FENCE/ingress       the gateway's URL and credential, while the workload is the ingress
//! instances/FENCE/secret.NAME  a secret that is delivered as a file
//! logs/FENCE/                  output, kept as long as the ledger remembers the instance
//! cache/WORKLOAD/              MOORLINE_CACHE
//! cache/NAME@jobs/             the same, for the jobs of that name
//! ```

use std::env::consts::{ARCH, OS};
use std::ffi::{CString, OsString};
use std::fs::{self, Permissions};
use std::io::{self, Write};
use std::os::fd::OwnedFd;

use std::os::unix::fs::PermissionsExt;
use std::os::unix::net::{UnixListener, UnixStream};
use std::path::{Path, PathBuf};
use std::process::Stdio;

use moorline_kernel::base::{Error, ErrorCode, Name, NodeId};
use moorline_kernel::model::{Assignment, Exit, Fence, Secrets};
use moorline_kernel::port::{Launch, RunId};
use rustix::process::{Pid, geteuid};

use super::keeper::Keeper;
use super::keeper::protocol::{self, Dirs, LaunchSpec};
use super::link::{Spawned, Unreaped};
use super::strays::{self, Mark};
use crate::runtime::ArtifactDirs;
use crate::runtime::launch::{Prepared, volume_path};
use crate::sys::disk::remove_tree;
use crate::sys::os::{hand_over, private_dir, private_file, with_socket_path};
use crate::sys::{absent_is_fine, io_error};

const INGRESS: &str = "ingress";
const JOBS: &str = "@jobs";

#[derive(Debug)]
pub(super) struct Site {
    state: PathBuf,
    node: NodeId,
    keeper: Option<Keeper>,
    pub user: Option<(u32, u32)>,
    path: Option<OsString>,
}

impl Site {
    pub fn open(
        state: PathBuf,
        node: NodeId,
        keeper: Option<Keeper>,
        run_as: Option<&str>,
    ) -> Result<Self, Error> {
        let user = run_as.map(find_user).transpose()?.filter(|(uid, _)| *uid != geteuid().as_raw());
        if user.is_some() && !geteuid().is_root() {
            return Err(
                ErrorCode::Invalid.with("only a node that runs as root can run processes as another user")
            );
        }
        if keeper.is_some() && user.is_none() && geteuid().is_root() {
            tracing::warn!(
                "processes will run as root, and can read this node's key; name a user with --run-as"
            );
        }
        let site = Self { state, node, keeper, user, path: std::env::var_os("PATH") };
        for dir in [
            site.state.clone(),
            site.state.join("instances"),
            site.state.join("cache"),
            site.state.join("volumes"),
            site.state.join("packages"),
            site.state.join("claims"),
        ] {
            site.passage(&dir).map_err(io_error(dir.display()))?;
        }
        Ok(site)
    }

    /// A directory that the workloads' user may pass through, and not read.
    fn passage(&self, dir: &Path) -> io::Result<()> {
        private_dir(dir)?;
        match self.user {
            Some(_) => fs::set_permissions(
                dir,
                Permissions::from_mode(fs::metadata(dir)?.permissions().mode() | 0o011),
            ),
            None => Ok(()),
        }
    }

    fn instance(&self, fence: Fence) -> PathBuf {
        self.state.join(format!("instances/{fence}"))
    }

    pub fn logs(&self, fence: Fence) -> PathBuf {
        self.state.join(format!("logs/{fence}"))
    }

    fn cache(&self, workload: &str) -> PathBuf {
        self.state.join("cache").join(workload)
    }

    /// A job gets nothing of a workload's by having its name.
    pub fn cache_of(&self, assignment: &Assignment) -> PathBuf {
        self.cache(&format!(
            "{}{}",
            assignment.workload,
            if assignment.attempt.is_some() { JOBS } else { "" }
        ))
    }

    pub fn fences(&self) -> io::Result<Vec<Fence>> {
        let mut fences = Vec::new();
        for entry in fs::read_dir(self.state.join("instances"))? {
            fences.extend(entry?.file_name().to_str().and_then(|name| name.parse().ok()).map(Fence::new));
        }
        Ok(fences)
    }

    /// Whether the instance was started before the node was given its present user. Its home tells who it runs as.
    pub fn runs_as_another(&self, fence: Fence) -> io::Result<bool> {
        let Some((uid, _)) = self.user else { return Ok(false) };
        match fs::symlink_metadata(self.instance(fence).join("home")) {
            Err(error) if error.kind() == io::ErrorKind::NotFound => Ok(true),
            home => Ok(crate::sys::os::owner(&home?).0 != uid),
        }
    }

    pub fn mark(&self, fence: Fence) -> Mark {
        Mark::new(self.node, &self.instance(fence))
    }

    pub fn launch_spec(&self, launch: &Launch, Prepared { ports, mut args, env }: Prepared) -> LaunchSpec {
        let assignment = &launch.assignment;
        let fence = launch.run.fence;
        let instance = self.instance(fence);
        let home = self.instance(fence).join("home");
        let defaults =
            self.path.clone().map(|path| ("PATH", path)).into_iter().chain([("HOME", home.clone().into())]);
        let mut ours = vec![
            ("MOORLINE_WORKLOAD", assignment.workload.to_string().into()),
            ("MOORLINE_REPLICA", assignment.replica.to_string().into()),
            ("MOORLINE_NODE", self.node.to_string().into()),
            ("MOORLINE_FENCE", fence.to_string().into()),
            ("MOORLINE_CACHE", self.cache_of(assignment).into()),
            ("MOORLINE_INGRESS_FILE", instance.join(INGRESS).into()),
            (strays::VARIABLE, instance.clone().into()),
        ];
        let artifact_dirs = ArtifactDirs::new(self.state.clone(), self.user);
        if let Some(package) = &assignment.template.package {
            let dir = artifact_dirs.package((&**package).into());
            let entry = package.head.entry(OS, ARCH);
            args.insert(0, dir.join(entry.map_or("", String::as_str)).to_string_lossy().into_owned());
            ours.push(("MOORLINE_PACKAGE", dir.into()));
        }
        if let Some(attempt) = &assignment.attempt {
            ours.extend([
                ("MOORLINE_JOB", attempt.job.to_string().into()),
                ("MOORLINE_ATTEMPT", attempt.number.to_string().into()),
                ("MOORLINE_INPUT", artifact_dirs.input(fence).into()),
                ("MOORLINE_OUTPUT", artifact_dirs.output(fence).into()),
            ]);
        }
        let port = |(name, port): (&Name, &u16)| {
            (format!("MOORLINE_PORT_{}", name.as_variable()), port.to_string().into())
        };
        let env = (defaults.chain(ours).map(|(key, value)| (key.to_owned(), value)))
            .chain(ports.iter().map(port))
            .chain(launch.volumes.iter().map(|volume| {
                (format!("MOORLINE_VOLUME_{}", volume.name.as_variable()), volume_path(volume).into())
            }))
            .chain(env.into_iter().map(|(key, value)| (key, value.into())))
            .chain(
                secrets(launch, true)
                    .into_keys()
                    .map(|variable| (variable.clone(), self.secret_file(fence, &variable).into())),
            )
            .collect();
        LaunchSpec {
            run: launch.run,
            ports,
            args,
            env,
            secrets: secrets(launch, false),
            home: home.into(),
            user: self.user,
            memory_limit: assignment.template.memory_limit,
            grace: assignment.template.stop_grace,
            lease: launch.lease,
            dirs: Some(Dirs { instance: instance.into(), logs: self.logs(fence).into() }),
        }
    }

    /// Starts a keeper: for an instance with this `cache` or, without one, for a check.
    pub fn spawn(&self, launch_spec: &LaunchSpec, cache: Option<PathBuf>) -> io::Result<Spawned> {
        let keeper = self.keeper.as_ref().ok_or_else(|| io::Error::other("processes are not turned on"))?;
        let mut command = keeper.command()?;
        let (ours, theirs) = UnixStream::pair()?;
        command.current_dir("/").stdin(OwnedFd::from(theirs)).stdout(Stdio::null()).stderr(Stdio::null());
        // The keeper is the application, which may need its environment to load; the command gets none of it.
        command.env_remove(strays::VARIABLE);
        if let Some(cache) = cache {
            let instance = self.instance(launch_spec.run.fence);
            self.passage(&instance)?;
            for dir in [instance.join("home"), cache] {
                private_dir(&dir)?;
                self.user.map_or(Ok(()), |user| hand_over(&dir, user))?;
            }
            for stale in [protocol::EXIT, protocol::SOCKET] {
                absent_is_fine(fs::remove_file(instance.join(stale)))?;
            }
            // Bound before the keeper exists, so that no moment is left in which it could not be found.
            let listener = with_socket_path(&instance, protocol::SOCKET, |path| UnixListener::bind(path))?;
            fs::set_permissions(instance.join(protocol::SOCKET), Permissions::from_mode(0o600))?;
            command.stdout(OwnedFd::from(listener));
        }
        let child = command.spawn()?;
        // The keeper starts nothing until it has its launch spec, so its limits can be set from outside. Setting them
        // between fork and exec would copy the application's memory.
        self.mark(launch_spec.run.fence).put_on(Pid::from_child(&child));
        #[cfg(target_os = "linux")]
        crate::sys::os::set_soft_limit(
            Pid::from_child(&child),
            rustix::process::Resource::Nofile,
            keeper.descriptors,
        );
        Ok(Spawned(Unreaped(Some(child)), ours))
    }

    /// Replaces or removes the instance's ingress file, which only its user can read.
    pub fn entrust(&self, fence: Fence, url: Option<String>) -> io::Result<()> {
        let path = self.instance(fence).join(INGRESS);
        let Some(url) = url else { return absent_is_fine(fs::remove_file(path)) };
        self.hand_over(fence, &path, url.as_bytes())
    }

    fn secret_file(&self, fence: Fence, variable: &str) -> PathBuf {
        self.instance(fence).join(format!("secret.{variable}"))
    }

    pub fn write_secrets(&self, fence: Fence, files: &Secrets) -> io::Result<()> {
        files.iter().try_for_each(|(variable, value)| {
            self.hand_over(fence, &self.secret_file(fence, variable), value)
        })
    }

    /// Replaces a file in the instance's directory with one that only its user can read.
    fn hand_over(&self, fence: Fence, path: &Path, bytes: &[u8]) -> io::Result<()> {
        self.passage(&self.instance(fence))?;
        let draft = path.with_added_extension("new");
        absent_is_fine(fs::remove_file(&draft))?;
        let mut file = private_file().create_new(true).open(&draft)?;
        file.write_all(bytes)?;
        self.user.map_or(Ok(()), |(uid, gid)| std::os::unix::fs::fchown(&file, Some(uid), Some(gid)))?;
        fs::rename(draft, path)
    }

    /// Returns `None` if no keeper listens there. Any other failure says nothing about the keeper.
    pub fn connect(&self, fence: Fence) -> io::Result<Option<UnixStream>> {
        match with_socket_path(&self.instance(fence), protocol::SOCKET, |path| UnixStream::connect(path)) {
            Err(error)
                if matches!(error.kind(), io::ErrorKind::NotFound | io::ErrorKind::ConnectionRefused) =>
            {
                Ok(None)
            }
            connected => connected.map(Some),
        }
    }

    /// How the last run ended, if its keeper left word.
    pub fn recorded_exit(&self, fence: Fence) -> io::Result<Option<(RunId, Exit)>> {
        match fs::read(self.instance(fence).join(protocol::EXIT)) {
            Ok(mut recorded) => Ok(protocol::take(&mut recorded).ok().flatten()),
            Err(error) if error.kind() == io::ErrorKind::NotFound => Ok(None),
            Err(error) => Err(error),
        }
    }

    pub fn release(&self, fence: Fence) {
        discard(&self.instance(fence));
    }

    pub fn set_caches_aside(&self, name: &Name, fence: Fence) -> Vec<PathBuf> {
        let set_aside = |suffix| {
            let aside = self.cache(&format!(".{fence}{suffix}"));
            fs::rename(self.cache(&format!("{name}{suffix}")), &aside).ok().map(|()| aside)
        };
        ["", JOBS].into_iter().filter_map(set_aside).collect()
    }

    pub fn forget(&self, fence: Fence, caches: Vec<PathBuf>) {
        for dir in [self.instance(fence), self.logs(fence)].into_iter().chain(caches) {
            discard(&dir);
        }
    }
}

/// Those of an instance's secrets that are delivered as files, or the others.
pub(super) fn secrets(launch: &Launch, files: bool) -> Secrets {
    let named = &launch.assignment.template.secrets;
    let wanted = launch
        .secrets
        .iter()
        .filter(|(variable, _)| named.get(*variable).is_some_and(|one| one.file == files));
    wanted.map(|(variable, value)| (variable.clone(), value.clone())).collect()
}

fn discard(root: &Path) {
    if let Err(error) = remove_tree(root) {
        tracing::warn!(path = %root.display(), %error, "cannot remove a directory");
    }
}

/// A user's id and group id, by name or by number.
fn find_user(name: &str) -> Result<(u32, u32), Error> {
    let unknown = || ErrorCode::Invalid.with(format!("there is no user `{name}`"));
    let text = CString::new(name).map_err(|_| unknown())?;
    let mut entry = std::mem::MaybeUninit::<libc::passwd>::uninit();
    let mut found = std::ptr::null_mut();
    let mut buffer = vec![0; 16 << 10];
    let at = buffer.as_mut_ptr();
    let space = buffer.len();
    // SAFETY: every pointer is to a live local of the stated size, and `found` is read only if the
    // call has pointed it at `entry`.
    let user = unsafe {
        match name.parse() {
            Ok(uid) => libc::getpwuid_r(uid, entry.as_mut_ptr(), at, space, &mut found),
            Err(_) => libc::getpwnam_r(text.as_ptr(), entry.as_mut_ptr(), at, space, &mut found),
        };
        found.as_ref().map(|entry| (entry.pw_uid, entry.pw_gid))
    };
    user.ok_or_else(unknown)
}
