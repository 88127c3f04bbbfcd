//! A process's config files: their text, and putting it in its working directory. Writing blocks.

use std::collections::BTreeSet;
use std::fs::{self, File};
use std::io::{self, Read, Write};
use std::os::fd::OwnedFd;
use std::path::Path;

use moorline_kernel::model::{ConfigFile, Placeholder, Signal, Target};
use moorline_kernel::port::Launch;
use rustix::fs::{AtFlags, Gid, Mode, OFlags, Uid};
use zeroize::Zeroizing;

use super::given::{self, Given};
use super::layout::Layout;
use crate::runtime::launch::Values;
use crate::sys::os::{self, private_file};
use crate::sys::{absent_is_fine, step};

/// A line with a `{{backend.NAME}}` comes once for each ready instance, and so not at all if there is none.
fn render(file: &ConfigFile, launch: &Launch, values: &Values) -> io::Result<Zeroizing<String>> {
    if !file.template {
        return Ok(file.text.clone().into());
    }
    let mut text = Zeroizing::new(String::new());
    let mut unusable = None;
    for line in file.text.split_inclusive('\n') {
        let target =
            |found| if let Placeholder::Backend(name) = found { name.parse::<Target>().ok() } else { None };
        let listed = Placeholder::all_in(line).into_iter().find_map(target);
        let backends = match &listed {
            Some(target) => launch.backends.get(target).into_iter().flatten().map(Some).collect(),
            None => vec![None],
        };
        for backend in backends {
            text.push_str(&Placeholder::expand(line, |found| match found {
                Placeholder::Backend(_) => backend.filter(|_| target(found) == listed).cloned(),
                Placeholder::Secret(name) => {
                    let value = launch
                        .assignment
                        .template
                        .secret_variable(name)
                        .and_then(|key| launch.secrets.get(key));
                    let text = value.and_then(|value| str::from_utf8(value).ok());
                    unusable = unusable.or(text.is_none().then_some(name));
                    text.map(str::to_owned)
                }
                other => values.of(other),
            }));
            if backend.is_some() && !line.ends_with('\n') {
                text.push('\n');
            }
        }
    }
    unusable.map_or(Ok(text), |name| Err(io::Error::other(format!("the secret `{name}` is not text"))))
}

/// Replaces those that differ, each at once, and returns their signals.
pub(super) fn write(layout: &Layout, launch: &Launch, values: &Values) -> io::Result<BTreeSet<Signal>> {
    let fence = launch.run.fence;
    let mut signals = BTreeSet::new();
    for (path, file) in &launch.assignment.template.process().files {
        let changed =
            render(file, launch, values).and_then(|text| match launch.assignment.template.container() {
                Some(_) => Given(layout.given(fence)).put(&given::file(path), text.as_bytes()),
                None => replace(&layout.instance(fence), path, text.as_bytes()),
            });
        if changed.map_err(step(format_args!("writing `{path}`")))? {
            signals.extend(file.on_change);
        }
    }
    Ok(signals)
}

/// The process can change its home at any moment, and the node may be root. So no link in it is followed.
fn replace(instance: &Path, path: &str, bytes: &[u8]) -> io::Result<bool> {
    let home = File::open(instance.join("home"))?;
    let (uid, gid) = os::owner(&home.metadata()?);
    let flags = OFlags::NOFOLLOW | OFlags::NONBLOCK | OFlags::CLOEXEC;
    let mut dir = OwnedFd::from(home);
    let mut names = path.split('/');
    let name = names.next_back().expect("a path has a name");
    for inner in names {
        if rustix::fs::mkdirat(&dir, inner, Mode::RWXU).is_ok() {
            let (uid, gid) = (Uid::from_raw(uid), Gid::from_raw(gid));
            rustix::fs::chownat(&dir, inner, Some(uid), Some(gid), AtFlags::SYMLINK_NOFOLLOW)?;
        }
        dir = rustix::fs::openat(&dir, inner, flags | OFlags::DIRECTORY, Mode::empty())?;
    }
    let mut present = Zeroizing::new(Vec::new());
    if let Ok(file) = rustix::fs::openat(&dir, name, flags, Mode::empty())
        && File::from(file).take(bytes.len() as u64 + 1).read_to_end(&mut present).is_ok()
        && *present == bytes
    {
        return Ok(false);
    }
    let draft = instance.join("config.new");
    absent_is_fine(fs::remove_file(&draft))?;
    let mut file = private_file().create_new(true).open(&draft)?;
    file.write_all(bytes)?;
    // A file that begins with `#!` is meant to be run.
    rustix::fs::fchmod(&file, if bytes.starts_with(b"#!") { Mode::RWXU } else { Mode::RUSR | Mode::WUSR })?;
    std::os::unix::fs::fchown(&file, Some(uid), Some(gid))?;
    rustix::fs::renameat(rustix::fs::CWD, &draft, &dir, name)?;
    Ok(true)
}
