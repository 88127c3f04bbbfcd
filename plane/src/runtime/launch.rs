//! What every runtime works out before it starts an instance: its ports, and its text with ports and volumes filled in.

use moorline_kernel::model::{Exit, Ports, Template, VolumeAssignment};
use moorline_kernel::port::Launch;

use crate::kernel_io::PickPort;

pub(super) struct Prepared {
    pub ports: Ports,
    pub args: Vec<String>,
    pub env: Vec<(String, String)>,
}

/// `taken` says whether another instance has been given a port, which it may not have bound yet.
pub(super) fn prepare(
    launch: &Launch,
    pick: PickPort,
    taken: impl Fn(u16) -> bool,
) -> Result<Prepared, Exit> {
    let template = &launch.assignment.template;
    // The node listens on the local proxies already.
    let mut ports: Ports = template
        .local_proxies()
        .filter_map(|(proxy, _)| Some((proxy.clone(), *launch.ports.get(&proxy)?)))
        .collect();
    for (name, fixed) in &template.ports {
        let free = |port: &u16| {
            !taken(*port) && !template.fixed_ports().chain(ports.values().copied()).any(|p| p == *port)
        };
        let tries = [launch.ports.get(name).copied()].into_iter().chain([None; 64]);
        let port = fixed.or_else(|| tries.filter_map(|previous| pick(previous).ok()).find(free));
        ports.insert(name.clone(), port.ok_or_else(|| Exit::failed("no free port was found"))?);
    }
    Ok(with_ports(launch, ports))
}

pub(super) fn with_ports(launch: &Launch, ports: Ports) -> Prepared {
    let template = &launch.assignment.template;
    let devices: Vec<&str> = launch.assignment.gpus.iter().map(|slice| &*slice.device).collect();
    let env = template.env.iter().map(|(key, value)| (key.clone(), expand(value, &ports, &launch.volumes)));
    Prepared {
        args: template.args.iter().map(|arg| expand(arg, &ports, &launch.volumes)).collect(),
        env: env.chain([(Template::DEVICES.to_owned(), devices.join(","))]).collect(),
        ports,
    }
}

/// Replaces each `{{port.NAME}}` and `{{volume.NAME}}`, and leaves any other `{{...}}` as it is.
pub(super) fn expand(text: &str, ports: &Ports, volumes: &[VolumeAssignment]) -> String {
    let fill = |text: String, (name, port): (_, &u16)| {
        text.replace(&format!("{{{{port.{name}}}}}"), &port.to_string())
    };
    let place = |text: String, volume: &VolumeAssignment| {
        text.replace(&format!("{{{{volume.{}}}}}", volume.name), volume_path(volume))
    };
    volumes.iter().fold(ports.iter().fold(text.to_owned(), fill), place)
}

/// A simulated volume has none.
pub(super) fn volume_path(volume: &VolumeAssignment) -> &str {
    volume.path.as_deref().unwrap_or_default()
}
