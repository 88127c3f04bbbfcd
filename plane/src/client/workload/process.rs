//! What only a process can be given: confinement, limits, signals and config files.

use std::path::Path;

use moorline_kernel::model::{self, Confinement, Isolation, Signal};

use super::Workload;
use crate::files::{env_file, units};

/// A file that appears in a process's working directory.
///
/// ```
/// use moorline::{ConfigFile, Signal, Workload};
///
/// let conf = ConfigFile::text("port {{port.redis}}\n").template().on_change(Signal::Hup);
/// let cache = Workload::process("cache", ["server", "app.conf"]).port("redis", None).file("app.conf", conf);
/// ```
#[derive(Clone, Debug)]
#[must_use]
pub struct ConfigFile(model::ConfigFile);

impl ConfigFile {
    /// A file with this text. Changing it starts a rollout.
    pub fn text(text: impl Into<String>) -> Self {
        Self(model::ConfigFile { text: text.into(), ..Default::default() })
    }

    /// Has `{{port.NAME}}`, `{{volume.NAME}}`, `{{secret.VARIABLE}}` and `{{package}}` expand in it. A line with
    /// `{{backend.WORKLOAD}}` is repeated for each ready instance of that target, with its address.
    pub fn template(self) -> Self {
        Self(model::ConfigFile { template: true, ..self.0 })
    }

    /// Has a change replace the file under the instances that run, and send them this signal, in place of a rollout.
    pub fn on_change(self, signal: Signal) -> Self {
        Self(model::ConfigFile { on_change: Some(signal), ..self.0 })
    }
}

impl Workload {
    /// How far the process is confined; by default as its host's owner says, which is [`Isolation::Standard`] unless
    /// they say otherwise. It waits for a host that can enforce that.
    pub fn isolation(self, level: Isolation) -> Self {
        self.edit(|template, _| template.process_mut().confinement.isolation = Some(level))
    }

    /// Runs it as this user of the host, rather than under a uid of its own. That takes a node that is root. For a container
    /// it is a user of its image, as `USER` or `USER:GROUP`.
    pub fn user(mut self, user: impl Into<String>) -> Self {
        *self.user_mut() = Some(user.into());
        self
    }

    pub(super) fn user_mut(&mut self) -> &mut Option<String> {
        let settings = self.spec.template_mut().process_mut();
        settings.container.as_mut().map_or(&mut settings.confinement.user, |container| &mut container.user)
    }

    /// Lets it write to this absolute path on the host, as far as its user may. Repeatable.
    pub fn writable(self, path: impl Into<String>) -> Self {
        self.edit(|template, _| _ = template.process_mut().confinement.writable.insert(path.into()))
    }

    /// Gives it a capability, such as `net_bind_service`. That takes a node that is root. Repeatable.
    pub fn capability(self, name: &str) -> Self {
        self.edit(|template, _| {
            _ = template.process_mut().confinement.capabilities.insert(Confinement::capability(name))
        })
    }

    /// Slows the process and its descendants down to this many cores.
    pub fn cpu_limit(self, cores: f64) -> Self {
        self.edit(|template, mistakes| {
            template.process_mut().limits.cpu_millis = mistakes.note(units::cpu_millis(cores))
        })
    }

    /// Kills it if it has more processes and threads than this.
    pub fn pids_limit(self, count: u64) -> Self {
        self.edit(|template, _| template.process_mut().limits.pids = Some(count))
    }

    /// Kills it if its home, `/tmp`, cache and volumes hold more than this many bytes. All but the volumes are then emptied.
    pub fn disk_limit(self, bytes: u64) -> Self {
        self.edit(|template, _| template.process_mut().limits.disk = Some(bytes))
    }

    /// What asks its main process to stop; by default its image's signal, or [`Signal::Term`].
    pub fn stop_signal(mut self, signal: Signal) -> Self {
        self.set_stop_signal(signal);
        self
    }

    pub(super) fn set_stop_signal(&mut self, signal: Signal) {
        match self.container_mut() {
            Some(container) => container.stop_signal = Some(signal),
            None => self.spec.template_mut().process_mut().stop_signal = signal,
        }
    }

    /// Puts a file at this path in its working directory. A container's may be absolute. Repeatable.
    pub fn file(self, path: impl Into<String>, file: ConfigFile) -> Self {
        self.edit(|template, _| drop(template.process_mut().files.insert(path.into(), file.0)))
    }

    /// Runs this in place of its package's or its image's entry point, or of its command. `{{package}}` expands to the package's
    /// directory, and a program with a relative path is looked for there.
    pub fn command(self, command: impl IntoIterator<Item = impl Into<String>>) -> Self {
        let cleared = self.edit(|template, _| {
            template.args.clear();
            template.process_mut().own_command = template.package.is_some() || template.container().is_some();
        });
        cleared.args(command)
    }

    /// Sets the variables in a file of `NAME=VALUE` lines. This reads the file, and so blocks.
    pub fn env_file(self, file: impl AsRef<Path>) -> Self {
        self.edit(|template, mistakes| {
            template.env.extend(mistakes.note(env_file::read(file.as_ref())).unwrap_or_default())
        })
    }
}
