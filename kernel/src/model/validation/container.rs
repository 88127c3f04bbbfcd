//! What makes a container unusable.

use std::collections::BTreeSet;

use super::problems::Problems;
use crate::base::{Error, ErrorCode, Name, clip};
use crate::limits;
use crate::model::container::is_under;
use crate::model::{Container, Isolation, Probe, Template};

impl Container {
    /// That its image is pinned, and can be run as the template has it.
    pub(super) fn check_image(&self, template: &Template) -> Result<(), Error> {
        let refuse = |why: &str| {
            Err(ErrorCode::Invalid.with(format!("the image `{}` {why}", clip(&self.image.name, 200))))
        };
        if !self.image.is_pinned() {
            return refuse("has not been pulled");
        }
        for variant in self.image.variants.values() {
            let config = &variant.config;
            if !(1..=limits::LAYERS).contains(&variant.layers.len()) {
                return refuse(&format!("must have 1 to {} layers", limits::LAYERS));
            } else if template.args.is_empty() && config.entry_point.is_empty() && config.command.is_empty() {
                return refuse("names nothing to run; give it a `command`");
            } else if let Err(error) = self.stop_signal(variant) {
                return refuse(&format!("needs a `stop_signal` in place of its own: {error}"));
            }
        }
        Ok(())
    }

    pub(super) fn check(&self, template: &Template, found: &mut Problems) {
        let settings = template.process();
        found.flag(template.package.is_some(), "image", "give only one of `image` and `package`");
        found.flag(
            template.isolation() == Some(Isolation::None),
            "isolation",
            "a container is always confined; choose its `network` instead",
        );
        found.flag(
            !settings.confinement.writable.is_empty(),
            "writable",
            "a container sees no path of the host's; use a volume, which can adopt one",
        );
        let is_name = |name: &str| (1..=Name::MAX).contains(&name.len()) && !name.contains(char::is_control);
        let is_user = |user: &String| user.splitn(2, ':').all(is_name);
        found.flag(!self.user.iter().all(is_user), "user", "`user` is USER or USER:GROUP, by name or number");
        let is_dir = |path: &String| path == "/" || is_absolute(path);
        found.flag(
            !self.workdir.iter().all(is_dir),
            "workdir",
            "`workdir` must be an absolute path, without `.` or `..`",
        );
        self.check_paths(template, found);
        self.check_ports(template, found);
    }

    fn check_paths(&self, template: &Template, found: &mut Problems) {
        let volumes = self.volume_paths.values().map(|path| ("volumes", path));
        let secrets = self.secret_paths.values().map(|path| ("secrets", path));
        let files = template.process().files.keys().filter(|path| path.starts_with('/'));
        let mut taken = BTreeSet::new();
        for (key, path) in volumes.chain(secrets).chain(files.map(|path| ("files", path))) {
            let is_reserved = |dir: &&str| path == dir || is_under(path, dir);
            let why = if path == "/" {
                "is the whole container"
            } else if !is_absolute(path) {
                "is not an absolute path, without `.`, `..` or a `/` at its end"
            } else if path.contains(':') {
                "has a `:`; give only the path in the container, with no options"
            } else if [Self::OWN, "/proc", "/sys", "/dev"].iter().any(is_reserved) {
                "is in a directory that the host provides"
            } else if !taken.insert(path) {
                "is given twice"
            } else if key != "volumes" && self.volume_paths.values().any(|dir| is_under(path, dir)) {
                "would be hidden by a volume"
            } else {
                continue;
            };
            found.flag(true, key, format_args!("`{}` {why}", clip(path, 80)));
        }
        let strays = self.volume_paths.keys().any(|name| !template.volumes.contains(name))
            || self.secret_paths.keys().any(|key| template.secrets.get(key).is_none_or(|one| !one.file));
        found.flag(strays, "image", "a path is given for a volume or a secret's file that it does not have");
    }

    fn check_ports(&self, template: &Template, found: &mut Problems) {
        let is_private = template.has_private_ports();
        found.flag(
            !is_private && !self.published.is_empty(),
            "publish",
            "`publish` needs network = \"private\"; on the host's network, `ports` are the host's already",
        );
        for name in self.published.keys().filter(|name| !template.ports.contains_key(*name)) {
            found.flag(true, "publish", format_args!("`{name}` is not in `ports`"));
        }
        let inner = Vec::from_iter(template.ports.values().flatten());
        let clash = inner.contains(&&0) || BTreeSet::from_iter(&inner).len() < inner.len();
        found.flag(is_private && clash, "ports", "each port needs its own number from 1 to 65535");
        for (key, check) in [("readiness", &template.readiness), ("liveness", &template.liveness)] {
            if let Some(Probe::Tcp { port } | Probe::Http { port, .. }) = check.as_ref().map(|one| &one.probe)
            {
                let why = "in a private network, a check names its port as `ports` does";
                found.flag(is_private && !template.ports.contains_key(port), key, why);
            }
        }
    }
}

fn is_absolute(path: &str) -> bool {
    let is_name = |name: &str| !matches!(name, "" | "." | "..") && !name.contains(char::is_control);
    path.len() < limits::TEXT_BYTES && path.strip_prefix('/').is_some_and(|rest| rest.split('/').all(is_name))
}
