//! What only a container can be given: its image, its network, and paths inside it.

use std::path::Path;
use std::sync::Arc;

use moorline_kernel::base::{Error, ErrorCode, clip};
use moorline_kernel::model::{Container, Image, Isolation};

use super::Workload;
use super::image_source::{ImageSource, Origin};
use crate::client::pull_order::RegistrySettings;
use crate::mistakes::Mistakes;

/// The network that a container is in.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
#[non_exhaustive]
pub enum Network {
    /// Its host's. Its ports are the host's, and it reaches whatever the host does.
    Host,
    /// One of its own, which is [`Isolation::Strict`]. Its ports are its own. It reaches only its
    /// [targets](Workload::connects_to), each under its name and port, as `db:5432`.
    Private,
}

pub(super) fn needs_an_image(what: &str) -> Error {
    ErrorCode::Invalid.with(format!("`{}` needs an `image`", clip(what, 80)))
}

impl Workload {
    /// Runs a container from an image: a name such as `postgres:17`, or the path of an OCI archive or of what `docker save`
    /// has written. A path begins with `/`, `./` or `../`, or ends in `.tar`.
    ///
    /// Applying it pins the tag to a digest, and has the cluster pull what it lacks. That takes the `images` cargo feature, as
    /// does running it. [`args`](Self::args) replace the image's command, and [`command`](Self::command) its entry point too.
    ///
    /// ```
    /// use moorline::{Network, Workload};
    ///
    /// let db = Workload::image("db", "postgres:17")
    ///     .network(Network::Private)
    ///     .port("sql", 5432)
    ///     .volume_at("data", "/var/lib/postgresql/data")
    ///     .secret_file("POSTGRES_PASSWORD_FILE", "db-password");
    /// ```
    pub fn image(name: &str, image: &str) -> Self {
        Self::process(name, [""; 0]).with_image(image)
    }

    /// Gives it another image, as for a [definition](crate::Plane::definition) that is to be updated.
    pub fn with_image(mut self, image: &str) -> Self {
        if let Some(origin) = self.mistakes.note(Origin::parse(image, Path::to_owned)) {
            self.set_origin(origin);
        }
        self
    }

    pub(super) fn set_origin(&mut self, origin: Origin) {
        let image = Image::unpinned(origin.text());
        let container = &mut self.spec.template_mut().process_mut().container;
        match container {
            Some(container) => container.image = Arc::new(image),
            None => *container = Some(Box::new(Container::new(image))),
        }
        let registry = self.source.take().map(|source| source.registry).unwrap_or_default();
        self.source = Some(Box::new(ImageSource { origin, registry }));
    }

    pub(crate) fn container_mut(&mut self) -> Option<&mut Container> {
        self.spec.template.container()?;
        self.spec.template_mut().process_mut().container.as_deref_mut()
    }

    fn edit_container(mut self, key: &str, edit: impl FnOnce(&mut Container, &mut Mistakes)) -> Self {
        let mut mistakes = std::mem::take(&mut self.mistakes);
        match self.container_mut() {
            Some(container) => edit(container, &mut mistakes),
            None => _ = mistakes.note::<()>(Err(needs_an_image(key))),
        }
        Self { mistakes, ..self }
    }

    fn edit_registry(mut self, edit: impl FnOnce(&mut RegistrySettings, &mut Mistakes)) -> Self {
        if let Some(source) = &mut self.source {
            edit(&mut source.registry, &mut self.mistakes);
        }
        self.edit_container("registry", |_, _| {})
    }

    /// Logs in to its image's registry with this secret, which holds `USER:PASSWORD` or Docker's `config.json`. Only the
    /// controller that pulls reads it.
    pub fn registry_secret(self, name: &str) -> Self {
        self.edit_registry(|registry, mistakes| registry.secret = mistakes.note(name.parse()))
    }

    /// Pulls its image without TLS, and so sends any login in the clear. A registry on loopback needs no such leave.
    pub fn registry_plain_http(self) -> Self {
        self.edit_registry(|registry, _| registry.plain_http = true)
    }

    /// The container's network. By default it is the host's, unless the host's owner makes all work `strict`.
    pub fn network(self, network: Network) -> Self {
        let level = if network == Network::Private { Isolation::Strict } else { Isolation::Standard };
        self.edit_container("network", |_, _| {}).isolation(level)
    }

    /// Opens this port of the host, at every address, for a [port](Self::port) of a private network. Repeatable.
    pub fn publish(self, port: &str, on_host: u16) -> Self {
        self.edit_container("publish", |container, mistakes| {
            _ = container.published.insert(mistakes.name(port), on_host)
        })
    }

    /// The container's working directory, in place of its image's.
    pub fn workdir(self, path: impl Into<String>) -> Self {
        self.edit_container("workdir", |container, _| container.workdir = Some(path.into()))
    }

    /// Like [`volume`](Self::volume), mounted at this path in the container. Repeatable.
    pub fn volume_at(self, name: &str, path: impl Into<String>) -> Self {
        self.volume(name).edit_container("volume_at", |container, _| {
            container.volume_paths.extend(name.parse().ok().map(|name| (name, path.into())))
        })
    }

    /// Like [`secret_file`](Self::secret_file), at this path in the container. Repeatable.
    pub fn secret_at(self, variable: impl Into<String>, name: &str, path: impl Into<String>) -> Self {
        let variable = variable.into();
        self.secret_file(variable.clone(), name).edit_container("secret_at", |container, _| {
            drop(container.secret_paths.insert(variable, path.into()))
        })
    }
}
