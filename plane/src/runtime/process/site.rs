//! An instance's directories: making them ready for a run, starting its keeper there, and clearing them away. All of
//! this blocks.

use std::collections::BTreeSet;
use std::fs::{self, Permissions};
use std::io::{self, Write};
use std::os::fd::OwnedFd;
use std::os::unix::fs::PermissionsExt;
use std::os::unix::net::{UnixListener, UnixStream};
use std::path::{Path, PathBuf};
use std::process::Stdio;

use moorline_kernel::base::{Error, Name, NodeId};
use moorline_kernel::model::{Assignment, Exit, Fence, Isolation, Ports, Signal};
use moorline_kernel::port::{Launch, RunId};
use rustix::process::Pid;

use super::container::Contained;
use super::environment;
use super::given::Given;
use super::keeper::launch_spec::{Ids, LaunchSpec, Program};
use super::keeper::limits::cgroup;
use super::keeper::protocol::Chore;
use super::keeper::unreaped::Unreaped;
use super::keeper::{Keeper, protocol};
use super::layout::{JOBS, Layout};
use super::link::Spawned;
use super::recipe::Recipe;
use super::running::Running;
use super::strays::{self, Mark};
use super::{config_files, ownership};
use crate::runtime::launch::volume_path;
use crate::runtime::{ProcessOptions, Unpacker};
use crate::sys::disk::{SUBORDINATES, Subordinates, remove_tree};
use crate::sys::os::{self, Owner, private_dir, private_file, with_socket_path};
use crate::sys::{absent_is_fine, io_error, step};

/// The folders on the way to a process's own.
const PASSAGES: [&str; 6] = ["", "instances", "cache", "volumes", "packages", "claims"];
/// Exists from before a config file is replaced until its signal has been sent, in case the node ends in between.
const UNSIGNALLED: &str = "unsignalled";

#[derive(Debug)]
pub(super) struct Site {
    pub layout: Layout,
    pub recipe: Recipe,
    /// A survivor that is confined less than this is started again.
    pub min_isolation: Isolation,
    node: NodeId,
    keeper: Option<Keeper>,
}

impl Site {
    pub fn open(
        state: PathBuf,
        node: NodeId,
        keeper: Option<Keeper>,
        options: &ProcessOptions,
    ) -> Result<Self, Error> {
        for dir in PASSAGES.map(|name| state.join(name)) {
            private_dir(&dir).map_err(io_error(dir.display()))?;
        }
        let layout = Layout::new(state);
        let recipe = Recipe::new(layout.clone(), node, keeper.as_ref(), options)?;
        let site = Self { layout, recipe, min_isolation: options.min_isolation, node, keeper };
        if site.recipe.run_as().is_some() {
            // The group's bit is how a directory without its protections shows that it was run so.
            site.open_passages(0o011).map_err(io_error(site.layout.state().display()))?;
        }
        if let Some((keeper, ids @ Ids::Subordinate { uids, gids })) =
            site.keeper.clone().zip(site.recipe.container_ids())
        {
            let range = |(first, count): (u32, u32)| first..first.saturating_add(count);
            SUBORDINATES.get_or_init(|| Subordinates {
                uids: range(uids),
                gids: range(gids),
                remove: Box::new(move |path| Chore::Remove(path.into()).give_to(&keeper, ids)),
            });
        }
        Ok(site)
    }

    pub fn runs_processes(&self) -> bool {
        self.keeper.is_some()
    }

    pub fn unpacker(&self) -> Option<Unpacker> {
        let (keeper, ids) = self.keeper.clone().zip(self.recipe.container_ids())?;
        let unpack = move |unpacking| Chore::Unpack(Box::new(unpacking)).give_to(&keeper, ids);
        let ids = match ids {
            Ids::Root => "root".into(),
            Ids::Subordinate { uids, gids } => format!("{} {}", uids.0, gids.0),
            Ids::One => "one".into(),
        };
        Some(Unpacker { ids, unpack: Box::new(unpack) })
    }

    /// Other users may then pass through them, and not read them.
    fn open_passages(&self, bits: u32) -> io::Result<()> {
        PASSAGES.iter().try_for_each(|name| add_mode(&self.layout.state().join(name), bits))
    }

    pub fn fences(&self) -> io::Result<Vec<Fence>> {
        let mut fences = Vec::new();
        for entry in fs::read_dir(self.layout.state().join("instances"))? {
            fences.extend(entry?.file_name().to_str().and_then(|name| name.parse().ok()).map(Fence::new));
        }
        Ok(fences)
    }

    /// Whether the instance was started before the node was given its present `--run-as`.
    pub fn runs_as_another(&self, fence: Fence) -> io::Result<bool> {
        let Some(account) = self.recipe.run_as() else { return Ok(false) };
        Ok(self.user_of(fence)?.is_none_or(|(uid, _)| uid != account.uid))
    }

    /// Its home tells, once it has one.
    fn user_of(&self, fence: Fence) -> io::Result<Option<Owner>> {
        match fs::symlink_metadata(self.layout.home(fence)) {
            Err(error) if error.kind() == io::ErrorKind::NotFound => Ok(None),
            home => Ok(Some(os::owner(&home?))),
        }
    }

    pub fn mark(&self, fence: Fence) -> Mark {
        Mark::new(self.node, &self.layout.instance(fence))
    }

    /// Makes all that a run needs, and starts its keeper.
    pub fn start(&self, launch: &Launch, ports: Ports) -> io::Result<(Spawned, LaunchSpec)> {
        let fence = launch.run.fence;
        let instance = self.layout.instance(fence);
        let launch_spec = self.recipe.launch_spec(launch, ports)?;
        if let Some(container) = Contained::of(launch) {
            // Each run begins with its image as that is. Its keeper gives the directories their owners.
            remove_tree(&self.layout.home(fence))?;
            private_dir(&self.layout.home(fence))?;
            private_dir(&self.layout.cache_of(&launch.assignment))?;
            container.give(&self.layout)?;
        } else {
            self.make_directories(launch, &launch_spec.program)?;
            for (variable, value) in environment::secrets(launch, true).iter() {
                self.put(fence, &self.layout.secret(fence, variable), value)?;
            }
        }
        config_files::write(&self.layout, launch, &self.recipe.values(launch, &launch_spec.ports))?;
        for stale in [protocol::EXIT, protocol::SOCKET, UNSIGNALLED] {
            absent_is_fine(fs::remove_file(instance.join(stale)))?;
        }
        // Bound before the keeper exists, so that no moment is left in which it could not be found.
        let listener = with_socket_path(&instance, protocol::SOCKET, |path| UnixListener::bind(path))?;
        os::set_mode(&instance.join(protocol::SOCKET), 0o600)?;
        Ok((self.spawn(fence, Some(listener.into())).map_err(step("starting a keeper"))?, launch_spec))
    }

    /// How a further command is run in the confinement of a running instance.
    pub fn beside(&self, launch: &Launch, running: &Running) -> io::Result<LaunchSpec> {
        // A survivor is confined as it was when it started.
        let isolation = running.hello.map_or(Isolation::None, |hello| hello.isolation);
        if running.hello.is_none() && launch.assignment.template.container().is_some() {
            return Err(io::Error::other("its keeper has not said where the container is"));
        }
        let launch = Launch { isolation, ..launch.clone() };
        let mut launch_spec = LaunchSpec {
            lease: None,
            stays: false,
            dirs: None,
            ..self.recipe.launch_spec(&launch, running.ports.clone())?
        };
        launch_spec.program.proxies.clear();
        if let Some(walls) = &mut launch_spec.program.walls {
            walls.beside = running.hello.map(|hello| hello.pids);
            if let Some(container) = &mut walls.container {
                container.targets.clear();
            }
        }
        Ok(launch_spec)
    }

    fn make_directories(&self, launch: &Launch, program: &Program) -> io::Result<()> {
        let Launch { run, assignment, .. } = launch;
        let layout = &self.layout;
        let mut own = vec![layout.home(run.fence), layout.cache_of(assignment)];
        if program.walls.is_some() {
            discard(&layout.tmp(run.fence));
            own.push(layout.tmp(run.fence));
        }
        own.iter().try_for_each(|dir| private_dir(dir))?;
        if !self.recipe.is_root() {
            return Ok(());
        }
        let owner = program.account.as_ref().map(|account| (account.uid, account.gid));
        // Without its capabilities, root too needs to own what it writes to.
        let owner = owner.or(program.walls.as_ref().map(|_| (0, 0)));
        for dir in own.into_iter().chain(layout.claim(assignment)) {
            ownership::transfer(&dir, owner, None)?;
        }
        for volume in &launch.volumes {
            let dir = Path::new(volume_path(volume));
            if let Some(note) = layout.former_owner(dir) {
                let context = step(format!("giving the volume `{}` to its user", volume.name));
                ownership::transfer(dir, owner, Some(&note)).map_err(context)?;
            }
        }
        let Some((uid, gid)) = owner.filter(|(uid, _)| *uid != 0) else { return Ok(()) };
        // It may have come before the instance had a user.
        absent_is_fine(std::os::unix::fs::lchown(layout.ingress(run.fence), Some(uid), Some(gid)))?;
        if !program.walls.as_ref().is_some_and(|walls| walls.layers.namespaces) {
            self.open_passages(0o001)?;
        }
        add_mode(&layout.instance(run.fence), 0o011)
    }

    /// Starts a keeper. An instance's gets the listener that it is to be found by, an operator's command's the `socket` on
    /// which its files wait, and a check's neither.
    pub fn spawn(&self, fence: Fence, socket: Option<OwnedFd>) -> io::Result<Spawned> {
        let keeper = self.keeper.as_ref().ok_or_else(|| io::Error::other("processes are not turned on"))?;
        let mut command = keeper.command()?;
        let (ours, theirs) = UnixStream::pair()?;
        command.current_dir("/").stdin(OwnedFd::from(theirs)).stderr(Stdio::null());
        command.stdout(socket.map_or_else(Stdio::null, Stdio::from));
        // The keeper is the application, which may need its environment to load; the command gets none of it.
        command.env_remove(strays::VARIABLE);
        let child = command.spawn()?;
        // The keeper starts nothing until it has its launch spec, so its limits can be set from outside. Setting them
        // between fork and exec would copy the application's memory.
        self.mark(fence).put_on(Pid::from_child(&child));
        #[cfg(target_os = "linux")]
        os::set_soft_limit(Pid::from_child(&child), rustix::process::Resource::Nofile, keeper.descriptors);
        Ok(Spawned(Unreaped(Some(child)), ours))
    }

    /// Writes a running instance's config files again, and has `send` deliver the signals of those that have changed.
    pub fn reconfigure(&self, launch: &Launch, ports: &Ports, send: impl Fn(Signal)) -> io::Result<()> {
        let instance = self.layout.instance(launch.run.fence);
        let files = launch.assignment.template.process().files.values();
        let mut signals = match fs::File::create_new(instance.join(UNSIGNALLED)) {
            Ok(_) => BTreeSet::new(),
            Err(_) => files.filter_map(|file| file.on_change).collect(),
        };
        signals.extend(config_files::write(&self.layout, launch, &self.recipe.values(launch, ports))?);
        signals.into_iter().for_each(send);
        absent_is_fine(fs::remove_file(instance.join(UNSIGNALLED)))
    }

    /// Replaces or removes the instance's ingress file.
    pub fn entrust(&self, fence: Fence, url: Option<String>) -> io::Result<()> {
        let path = self.layout.ingress(fence);
        match url {
            Some(url) => self.put(fence, &path, url.as_bytes())?,
            None => absent_is_fine(fs::remove_file(&path))?,
        }
        Given(self.layout.given(fence)).follow_ingress(&path)
    }

    /// Replaces a file in the instance's directory with one that only its user can read.
    fn put(&self, fence: Fence, path: &Path, bytes: &[u8]) -> io::Result<()> {
        private_dir(&self.layout.instance(fence))?;
        let draft = path.with_added_extension("new");
        absent_is_fine(fs::remove_file(&draft))?;
        let mut file = private_file().create_new(true).open(&draft)?;
        file.write_all(bytes)?;
        let hand_over = || {
            let user = self.user_of(fence)?.filter(|_| self.recipe.is_root());
            user.map_or(Ok(()), |(uid, gid)| std::os::unix::fs::fchown(&file, Some(uid), Some(gid)))
        };
        hand_over()?;
        fs::rename(draft, path)?;
        // A start may have given the instance its user meanwhile, and not have found this file.
        hand_over()
    }

    /// Returns `None` if no keeper listens there. Any other failure says nothing about the keeper.
    pub fn connect(&self, fence: Fence) -> io::Result<Option<UnixStream>> {
        match with_socket_path(&self.layout.instance(fence), protocol::SOCKET, |path| {
            UnixStream::connect(path)
        }) {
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
        match fs::read(self.layout.instance(fence).join(protocol::EXIT)) {
            Ok(mut recorded) => Ok(protocol::take(&mut recorded).ok().flatten()),
            Err(error) if error.kind() == io::ErrorKind::NotFound => Ok(None),
            Err(error) => Err(error),
        }
    }

    /// Gives back the room that a run took. Its volumes are never touched.
    pub fn empty_scratch(&self, assignment: &Assignment) {
        discard(&self.layout.home(assignment.fence));
        discard(&self.layout.tmp(assignment.fence));
        // Other replicas have the directory itself mounted.
        for entry in fs::read_dir(self.layout.cache_of(assignment)).into_iter().flatten().flatten() {
            discard(&entry.path());
        }
    }

    pub fn release(&self, fence: Fence) {
        discard(&self.layout.instance(fence));
        if let Some(group) = self.recipe.cgroup(fence) {
            cgroup::remove(&group);
        }
    }

    pub fn set_caches_aside(&self, name: &Name, fence: Fence) -> Vec<PathBuf> {
        let set_aside = |suffix| {
            let aside = self.layout.cache(&format!(".{fence}{suffix}"));
            fs::rename(self.layout.cache(&format!("{name}{suffix}")), &aside).ok().map(|()| aside)
        };
        ["", JOBS].into_iter().filter_map(set_aside).collect()
    }

    pub fn forget(&self, fence: Fence, caches: Vec<PathBuf>) {
        self.release(fence);
        for dir in [self.layout.logs(fence)].into_iter().chain(caches) {
            discard(&dir);
        }
    }
}

fn add_mode(dir: &Path, bits: u32) -> io::Result<()> {
    let mode = fs::metadata(dir)?.permissions().mode();
    if mode & bits == bits { Ok(()) } else { fs::set_permissions(dir, Permissions::from_mode(mode | bits)) }
}

fn discard(root: &Path) {
    if let Err(error) = remove_tree(root) {
        tracing::warn!(path = %root.display(), %error, "cannot remove a directory");
    }
}
