//! The settings that narrow what a node does. A restart that leaves one out must not drop it, so they are kept in
//! the state directory until the owner lifts them by name.

use std::fmt;
use std::fs::File;
use std::io::{self, Write};
use std::path::Path;
use std::str::FromStr;

use moorline_kernel::base::{Addr, Error, ErrorCode, NodeId, clip};
use moorline_kernel::limits;
use moorline_kernel::model::{Facts, Isolation};
use serde::{Deserialize, Serialize};

use super::Settings;
use crate::sys::disk::replace_file;
use crate::sys::io_error;
use crate::sys::state_files::PROTECTIONS;

/// A setting that a node remembers from one start to the next, until it is given another value or is
/// [lifted](crate::NodeBuilder::lift). It is written as its flag is, such as `run-as`.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
#[non_exhaustive]
pub enum Protection {
    /// [`run_as`](crate::NodeBuilder::run_as).
    RunAs,
    /// [`packages_only`](crate::NodeBuilder::packages_only).
    PackagesOnly,
    /// [`trust_signer`](crate::NodeBuilder::trust_signer).
    TrustSigner,
    /// [`no_host`](crate::NodeBuilder::no_host).
    NoHost,
    /// [`listen`](crate::NodeBuilder::listen), on particular addresses. They take the place of the
    /// [default](crate::NodeBuilder::listen_by_default), which is every address.
    Listen,
    /// The `cpu` and `memory` of a [`capacity`](crate::NodeBuilder::capacity), if less than the machine has.
    Capacity,
    /// The `cpu` and `memory` of a [`reserve`](crate::NodeBuilder::reserve).
    Reserve,
    /// A [`concurrency`](crate::NodeBuilder::concurrency) below the default.
    Concurrency,
    /// A [`package_cache`](crate::NodeBuilder::package_cache) below the default.
    PackageCache,
    /// [`admit`](crate::NodeBuilder::admit). A hook cannot be stored, so the node refuses to start without one.
    Admit,
    /// [`isolation`](crate::NodeBuilder::isolation).
    Isolation,
    /// [`min_isolation`](crate::NodeBuilder::min_isolation).
    MinIsolation,
    /// [`no_exec`](crate::NodeBuilder::no_exec).
    NoExec,
}

const NAMES: [(Protection, &str); 13] = [
    (Protection::RunAs, "run-as"),
    (Protection::Isolation, "isolation"),
    (Protection::MinIsolation, "min-isolation"),
    (Protection::PackagesOnly, "packages-only"),
    (Protection::TrustSigner, "trust-signer"),
    (Protection::NoExec, "no-exec"),
    (Protection::NoHost, "no-host"),
    (Protection::Listen, "listen"),
    (Protection::Capacity, "capacity"),
    (Protection::Reserve, "reserve"),
    (Protection::Concurrency, "concurrency"),
    (Protection::PackageCache, "package-cache"),
    (Protection::Admit, "admit"),
];

impl fmt::Display for Protection {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.pad(NAMES.iter().find(|(one, _)| one == self).expect("each has a name").1)
    }
}

impl FromStr for Protection {
    type Err = Error;

    fn from_str(text: &str) -> Result<Self, Error> {
        NAMES.iter().find(|(_, name)| *name == text).map(|(one, _)| *one).ok_or_else(|| {
            let names = NAMES.map(|(_, name)| name).join(", ");
            ErrorCode::Invalid
                .with(format!("`{}` is not a remembered setting; those are {names}", clip(text, 80)))
        })
    }
}

/// The protections in their stored form. A release that does not know one of them refuses to start, rather than run
/// without it.
#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize)]
#[serde(deny_unknown_fields)]
pub(super) struct Protections {
    run_as: Option<String>,
    isolation: Option<Isolation>,
    min_isolation: Option<Isolation>,
    packages_only: bool,
    #[serde(default)]
    no_exec: bool,
    signers: Vec<NodeId>,
    no_host: bool,
    /// Kept as text, since an address with port 0 does not parse as one to dial.
    listen: Vec<String>,
    cpu_millis: Option<u64>,
    memory: Option<u64>,
    reserved_cpu_millis: Option<u64>,
    reserved_memory: Option<u64>,
    concurrency: Option<u32>,
    package_cache: Option<u64>,
    admit: bool,
}

/// What one start asks for.
pub(super) struct Asked<'a> {
    pub settings: &'a mut Settings,
    pub lifted: &'a [Protection],
    pub controller: bool,
    pub has_hook: bool,
    /// The machine's facts as they were probed, before any setting.
    pub machine: &'a Facts,
}

/// What the directory has of them.
pub(super) enum Remembered {
    Stored(Box<Protections>),
    /// The directory is new, or was last used by a release that stored no protections.
    Nothing {
        ran_as_another_user: bool,
    },
}

impl Remembered {
    /// This blocks.
    pub fn read(dir: &Path) -> Result<Self, Error> {
        let path = dir.join(PROTECTIONS);
        match std::fs::read(&path) {
            Ok(bytes) => serde_json::from_slice(&bytes).map(Self::Stored).map_err(|error| {
                ErrorCode::Damaged.with(format!(
                    "{} is damaged, or is from a newer Moorline: {error}. Delete it, and start with every flag that narrows what this node does",
                    path.display()
                ))
            }),
            Err(error) if error.kind() == io::ErrorKind::NotFound => {
                // Only `--run-as` opens this folder to its group.
                let opened = dir.join("instances").metadata().is_ok_and(|meta| crate::sys::os::is_open_to_its_group(&meta));
                Ok(Self::Nothing { ran_as_another_user: opened })
            }
            Err(error) => Err(io_error(path.display())(error)),
        }
    }

    /// Puts those that were left out back into the settings, and returns what is to be remembered now.
    pub fn restore(&self, asked: Asked<'_>) -> Result<Protections, Error> {
        let Asked { settings, lifted, controller, has_hook, machine } = asked;
        let refusal = |protection: Protection, what: &str, otherwise: &str| {
            Err(ErrorCode::Conflict.with(format!(
                "this node last ran {what}; {otherwise}, or lift that with `--lift {protection}`"
            )))
        };
        let mut old = match self {
            Self::Stored(old) => (**old).clone(),
            Self::Nothing { ran_as_another_user: true }
                if settings.run_as.is_none() && !lifted.contains(&Protection::RunAs) =>
            {
                return refusal(
                    Protection::RunAs,
                    "its processes as another user",
                    "name the user with --run-as",
                );
            }
            Self::Nothing { .. } => Protections::default(),
        };
        for protection in lifted {
            old.lift(*protection);
        }
        if old.admit && !has_hook {
            return refusal(
                Protection::Admit,
                "with an admission hook",
                "start it from the program that has the hook",
            );
        } else if old.no_host && !controller {
            return refusal(Protection::NoHost, "with --no-host", "start it as a controller");
        }

        let given = Protections::of(settings, has_hook, machine);
        settings.run_as = settings.run_as.take().or(old.run_as);
        settings.isolation = settings.isolation.or(old.isolation);
        settings.min_isolation = settings.min_isolation.or(old.min_isolation);
        settings.packages_only |= old.packages_only;
        settings.no_exec |= old.no_exec;
        settings.no_host |= old.no_host;
        if settings.signers.is_empty() {
            settings.signers = old.signers;
        }
        settings.capacity.cpu_millis =
            settings.capacity.cpu_millis.or(below(old.cpu_millis, machine.capacity.cpu_millis));
        settings.capacity.memory = settings.capacity.memory.or(below(old.memory, machine.capacity.memory));
        settings.reserve.cpu_millis = settings.reserve.cpu_millis.or(old.reserved_cpu_millis);
        settings.reserve.memory = settings.reserve.memory.or(old.reserved_memory);
        settings.concurrency = settings.concurrency.or(old.concurrency);
        settings.package_cache = settings.package_cache.or(old.package_cache);
        let mut now = Protections::of(settings, has_hook, machine);
        if settings.listen.is_empty() {
            now.listen = old.listen;
        }
        for (protection, name) in NAMES {
            if now.only(protection) != given.only(protection) {
                tracing::info!("keeping --{name} from an earlier start; `--lift {name}` ends that");
            }
        }
        Ok(now)
    }

    /// This blocks.
    pub fn replace(&self, dir: &Path, now: &Protections) -> Result<(), Error> {
        match self {
            Self::Stored(old) if **old == *now => Ok(()),
            Self::Nothing { ran_as_another_user: false } if *now == Protections::default() => Ok(()),
            _ => {
                let path = dir.join(PROTECTIONS);
                let text = serde_json::to_string_pretty(now).expect("it is plain data");
                let replaced = replace_file(&path, |draft| std::fs::write(draft, &text));
                replaced.or_else(|error| overwrite(&path, &text).map_err(|_| error))
            }
        }
    }
}

/// Writes in place, since a node must be able to start on a full disk in order to free room. Should this be cut short,
/// the file is
/// damaged, and the next start is refused.
fn overwrite(path: &Path, text: &str) -> io::Result<()> {
    let mut file = File::options().write(true).open(path)?;
    file.write_all(text.as_bytes())?;
    file.set_len(text.len() as u64).and_then(|()| file.sync_all())
}

fn below<T: PartialOrd>(amount: Option<T>, default: T) -> Option<T> {
    amount.filter(|amount| *amount < default)
}

impl Protections {
    /// Where to listen if no address is given, unless that is everywhere.
    pub fn listen(&self) -> Result<Vec<Addr>, Error> {
        self.listen.iter().map(|addr| Addr::parse_listen(addr)).collect()
    }

    fn of(settings: &Settings, has_hook: bool, machine: &Facts) -> Self {
        let cpu_millis = settings.capacity.cpu_millis.unwrap_or(machine.capacity.cpu_millis);
        let everywhere =
            |addr: &Addr| addr.host().parse::<std::net::IpAddr>().is_ok_and(|ip| ip.is_unspecified());
        Self {
            run_as: settings.run_as.clone(),
            isolation: settings.isolation,
            min_isolation: settings.min_isolation,
            packages_only: settings.packages_only,
            no_exec: settings.no_exec,
            signers: settings.signers.clone(),
            no_host: settings.no_host,
            listen: if settings.listen.iter().any(everywhere) {
                Vec::new()
            } else {
                settings.listen.iter().map(Addr::to_string).collect()
            },
            cpu_millis: below(settings.capacity.cpu_millis, machine.capacity.cpu_millis),
            memory: below(settings.capacity.memory, machine.capacity.memory),
            reserved_cpu_millis: settings.reserve.cpu_millis,
            reserved_memory: settings.reserve.memory,
            concurrency: settings.concurrency.filter(|jobs| u64::from(*jobs) < cpu_millis.div_ceil(1000)),
            package_cache: below(settings.package_cache, limits::PACKAGE_CACHE),
            admit: has_hook,
        }
    }

    fn lift(&mut self, protection: Protection) {
        match protection {
            Protection::RunAs => self.run_as = None,
            Protection::Isolation => self.isolation = None,
            Protection::MinIsolation => self.min_isolation = None,
            Protection::PackagesOnly => self.packages_only = false,
            Protection::TrustSigner => self.signers.clear(),
            Protection::NoExec => self.no_exec = false,
            Protection::NoHost => self.no_host = false,
            Protection::Listen => self.listen.clear(),
            Protection::Capacity => {
                self.cpu_millis = None;
                self.memory = None;
            }
            Protection::Reserve => {
                self.reserved_cpu_millis = None;
                self.reserved_memory = None;
            }
            Protection::Concurrency => self.concurrency = None,
            Protection::PackageCache => self.package_cache = None,
            Protection::Admit => self.admit = false,
        }
    }

    fn only(&self, protection: Protection) -> Self {
        let mut one = self.clone();
        for (other, _) in NAMES.into_iter().filter(|(other, _)| *other != protection) {
            one.lift(other);
        }
        one
    }
}
