//! Landlock. Beside namespaces it only forbids writes. Without them, it is also what hides the state directory.

use std::fs::{self, File};
use std::io;
use std::os::unix::fs::OpenOptionsExt;
use std::path::{Path, PathBuf};

use landlock::{
    ABI, Access, AccessFs, BitFlags, CompatLevel, Compatible, PathBeneath, Ruleset, RulesetAttr,
    RulesetCreated, RulesetCreatedAttr, RulesetStatus, Scope,
};

use super::paths::Paths;
use crate::runtime::process::keeper::launch_spec::Walls;

/// The first version refuses every rename between directories, which programs cannot live with.
const OLDEST: u8 = 2;
const SIGNALS: u8 = 6;
const SOCKETS: u8 = 9;

struct Rules {
    ruleset: RulesetCreated,
    handled: BitFlags<AccessFs>,
}

pub(super) fn restrict(walls: &Walls, paths: &Paths) -> io::Result<()> {
    let abi = ABI::from(i32::from(walls.layers.landlock));
    let alone = !walls.layers.namespaces;
    let read = AccessFs::from_read(abi);
    let all = AccessFs::from_all(abi) & !AccessFs::IoctlDev;
    let handled = if alone { all } else { all & !(read | AccessFs::ResolveUnix) };
    let mut ruleset = Ruleset::default().handle_access(handled).map_err(io::Error::other)?;
    if walls.layers.landlock >= SIGNALS {
        let scopes =
            if alone { Scope::AbstractUnixSocket | Scope::Signal } else { Scope::AbstractUnixSocket.into() };
        ruleset = ruleset.scope(scopes).map_err(io::Error::other)?;
    }
    let mut rules = Rules { ruleset: ruleset.create().map_err(io::Error::other)?, handled };

    // Inside namespaces these are covered already.
    let mut hidden = if alone { paths.hidden.clone() } else { Vec::new() };
    if alone {
        hidden.extend(paths.exits.iter().filter(|_| walls.layers.landlock >= SOCKETS).cloned());
        let devices = paths.devices.as_ref().map(|_| PathBuf::from("/dev"));
        rules.allow_around(
            "/".as_ref(),
            &[&hidden[..], devices.as_slice()].concat(),
            read | AccessFs::ResolveUnix,
        )?;
        for path in &paths.readable {
            rules.allow(path, read)?;
        }
    }
    let files = read | AccessFs::WriteFile | AccessFs::Truncate;
    match paths.devices.as_ref().filter(|_| alone) {
        Some(devices) => devices.iter().try_for_each(|device| rules.allow(device, files))?,
        None => rules.allow("/dev".as_ref(), files)?,
    }
    if !alone || paths.devices.is_none() {
        // A thread names itself there.
        rules.allow("/proc".as_ref(), files)?;
    }
    let tmp = walls.tmp.as_ref().map(|tmp| if alone { Path::new(tmp) } else { Path::new("/tmp") });
    for path in paths.writable.iter().map(PathBuf::as_path).chain(tmp).chain([Path::new("/dev/shm")]) {
        rules.allow_around(path, &hidden, all)?;
    }
    match rules.ruleset.restrict_self().map_err(io::Error::other)?.ruleset {
        RulesetStatus::NotEnforced => Err(io::ErrorKind::Unsupported.into()),
        _ => Ok(()),
    }
}

/// The version whose promises hold for this process, up to the one that it was restricted with; 0 if none is of use.
pub(crate) fn in_force(asked: u8) -> u8 {
    let is_known = |version: &u8| {
        let strict = Ruleset::default().set_compatibility(CompatLevel::HardRequirement);
        strict.handle_access(AccessFs::from_all(ABI::from(i32::from(*version)))).is_ok()
    };
    // Some kernels claim a version, and let signals through.
    let scoped =
        rustix::process::getppid().is_some_and(|keeper| rustix::process::test_kill_process(keeper).is_err());
    let newest = if scoped { asked } else { asked.min(SIGNALS - 1) };
    (OLDEST..=newest).rfind(is_known).unwrap_or(0)
}

impl Rules {
    /// Landlock only allows. So what is `hidden` is left out by allowing its neighbours, and those of its ancestors.
    fn allow_around(
        &mut self,
        path: &Path,
        hidden: &[PathBuf],
        access: BitFlags<AccessFs>,
    ) -> io::Result<()> {
        if !hidden.iter().any(|hidden| hidden.starts_with(path) && hidden != path) {
            return self.allow(path, access);
        }
        for entry in fs::read_dir(path).into_iter().flatten().flatten().map(|entry| entry.path()) {
            if !hidden.contains(&entry) {
                self.allow_around(&entry, hidden, access)?;
            }
        }
        Ok(())
    }

    /// A link is left out: what it leads to has a rule of its own, or is hidden.
    fn allow(&mut self, path: &Path, access: BitFlags<AccessFs>) -> io::Result<()> {
        let opened = File::options().read(true).custom_flags(libc::O_PATH | libc::O_NOFOLLOW).open(path);
        let Ok((meta, file)) = opened.and_then(|file| Ok((file.metadata()?, file))) else { return Ok(()) };
        let fitting = if meta.is_dir() { self.handled } else { self.handled & AccessFs::from_file(ABI::V9) };
        if !meta.is_symlink() && access.intersects(fitting) {
            (&mut self.ruleset)
                .add_rule(PathBeneath::new(file, access & fitting))
                .map_err(io::Error::other)?;
        }
        Ok(())
    }
}
