//! What every runtime works out before it starts an instance: its ports, and its text with placeholders filled in.

use std::borrow::Cow;
use std::collections::BTreeMap;

use moorline_kernel::model::{Exit, Placeholder, Ports, RuntimeKind, Template, VolumeAssignment};
use moorline_kernel::port::Launch;

use crate::kernel_io::PickPort;

pub(super) struct Prepared {
    pub ports: Ports,
    pub args: Vec<String>,
    pub env: Vec<(String, String)>,
}

/// What placeholders stand for in a command or a variable.
pub(super) struct Values<'a> {
    pub ports: Cow<'a, Ports>,
    pub volumes: Cow<'a, [VolumeAssignment]>,
    pub package: Option<String>,
}

/// `taken` says whether another instance has been given a port, which it may not have bound yet.
pub(super) fn pick_ports(
    launch: &Launch,
    pick: PickPort,
    taken: impl Fn(u16) -> bool,
) -> Result<Ports, Exit> {
    let template = &launch.assignment.template;
    let mut wanted = BTreeMap::from_iter(template.host_ports().map(|(name, number)| (name.clone(), number)));
    let mut ports = Ports::new();
    for (proxy, _) in template.local_proxies() {
        // A process's keeper opens its local proxies. For any other runtime, the node has done so already.
        if template.runtime == RuntimeKind::Process {
            wanted.insert(proxy, None);
        } else if let Some(port) = launch.ports.get(&proxy) {
            ports.insert(proxy, *port);
        }
    }
    for (name, fixed) in wanted {
        let free = |port: &u16| {
            !taken(*port) && !template.fixed_ports().chain(ports.values().copied()).any(|p| p == *port)
        };
        let tries = [launch.ports.get(&name).copied()].into_iter().chain([None; 64]);
        let port = fixed.or_else(|| tries.filter_map(|previous| pick(previous).ok()).find(free));
        ports.insert(name, port.ok_or_else(|| Exit::failed("no free port was found"))?);
    }
    Ok(ports)
}

pub(super) fn prepare(
    launch: &Launch,
    pick: PickPort,
    taken: impl Fn(u16) -> bool,
) -> Result<Prepared, Exit> {
    let ports = pick_ports(launch, pick, taken)?;
    Ok(Prepared::new(
        launch,
        &Values { ports: Cow::Owned(ports), volumes: Cow::Borrowed(&launch.volumes), package: None },
    ))
}

impl Prepared {
    pub fn new(launch: &Launch, values: &Values) -> Self {
        let template = &launch.assignment.template;
        let devices: Vec<&str> = launch.assignment.gpus.iter().map(|slice| &*slice.device).collect();
        let env = template.env.iter().map(|(key, value)| (key.clone(), values.expand(value)));
        Self {
            args: template.args.iter().map(|arg| values.expand(arg)).collect(),
            env: env.chain([(Template::DEVICES.to_owned(), devices.join(","))]).collect(),
            ports: Ports::clone(&values.ports),
        }
    }
}

impl Values<'_> {
    pub fn of(&self, placeholder: Placeholder) -> Option<String> {
        match placeholder {
            Placeholder::Port(name) => self.ports.get(name).map(u16::to_string),
            Placeholder::Volume(name) => self
                .volumes
                .iter()
                .find(|volume| *volume.name == *name)
                .map(|volume| volume_path(volume).into()),
            Placeholder::Package => self.package.clone(),
            Placeholder::Secret(_) | Placeholder::Backend(_) => None,
        }
    }

    pub fn expand(&self, text: &str) -> String {
        Placeholder::expand(text, |placeholder| self.of(placeholder))
    }
}

/// A simulated volume has none.
pub(super) fn volume_path(volume: &VolumeAssignment) -> &str {
    volume.path.as_deref().unwrap_or_default()
}
