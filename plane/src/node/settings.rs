use std::collections::BTreeMap;
use std::path::PathBuf;
use std::time::Duration;

use moorline_kernel::base::{Addr, Error, ErrorCode, Name, NodeId};
use moorline_kernel::model::Facts;

use crate::files::units;

/// What both a builder and a settings file can say.
#[derive(Clone, Debug, Default)]
pub(crate) struct Settings {
    pub name: Option<Name>,
    pub listen: Vec<Addr>,
    pub advertise: Option<Addr>,
    pub labels: BTreeMap<String, String>,
    pub cpu_millis: Option<u64>,
    pub memory: Option<u64>,
    pub custom: BTreeMap<Name, u64>,
    pub run_as: Option<String>,
    pub mdns: bool,
    pub controllers: Vec<(NodeId, Option<Addr>)>,
    pub peer_file: Option<PathBuf>,
    pub no_host: bool,
    pub restart_grace: Option<Duration>,
}

impl Settings {
    /// These settings, with `file`'s wherever these say nothing.
    pub fn over(self, file: Self) -> Self {
        Self {
            name: self.name.or(file.name),
            advertise: self.advertise.or(file.advertise),
            listen: if self.listen.is_empty() { file.listen } else { self.listen },
            labels: file.labels.into_iter().chain(self.labels).collect(),
            cpu_millis: self.cpu_millis.or(file.cpu_millis),
            memory: self.memory.or(file.memory),
            custom: file.custom.into_iter().chain(self.custom).collect(),
            run_as: self.run_as.or(file.run_as),
            mdns: self.mdns || file.mdns,
            controllers: if self.controllers.is_empty() { file.controllers } else { self.controllers },
            peer_file: self.peer_file.or(file.peer_file),
            no_host: self.no_host || file.no_host,
            restart_grace: self.restart_grace.or(file.restart_grace),
        }
    }

    /// Reads `cpu=4,memory=8GiB,slots=2`.
    pub fn set_capacity(&mut self, text: &str) -> Result<(), Error> {
        for part in text.split(',').map(str::trim).filter(|part| !part.is_empty()) {
            let invalid = || {
                ErrorCode::Invalid
                    .with(format!("`{part}` is not a capacity: write cpu=4, memory=8GiB or slots=2"))
            };
            let (name, amount) = part
                .split_once('=')
                .map(|(name, amount)| (name.trim(), amount.trim()))
                .ok_or_else(invalid)?;
            match name.to_ascii_lowercase().as_str() {
                "cpu" => self.cpu_millis = Some(units::cpu_millis(amount.parse().map_err(|_| invalid())?)?),
                "memory" => self.memory = Some(units::parse_size(amount)?),
                _ => _ = self.custom.insert(name.parse()?, amount.parse().map_err(|_| invalid())?),
            }
        }
        Ok(())
    }

    /// What was probed, with these settings over it.
    pub fn facts(&self, mut facts: Facts) -> Facts {
        facts.name = self.name.clone().unwrap_or(facts.name);
        facts.labels.extend(self.labels.clone());
        facts.capacity.cpu_millis = self.cpu_millis.unwrap_or(facts.capacity.cpu_millis);
        facts.capacity.memory = self.memory.unwrap_or(facts.capacity.memory);
        facts.capacity.custom.extend(self.custom.clone());
        facts
    }
}

/// Reads `ID`, `ID@ADDR`, or a multiaddr with a `/p2p/` part.
pub(crate) fn parse_controller(text: &str) -> Result<(NodeId, Option<Addr>), Error> {
    let text = text.trim();
    let (id, addr) = match text.split_once('@') {
        Some((id, addr)) => (Some(id.parse::<NodeId>()?), addr),
        None if text.starts_with('/') => (None, text),
        None => return Ok((text.parse()?, None)),
    };
    match (id, Addr::parse(addr)?) {
        (Some(id), (addr, pin)) if pin.is_none_or(|pin| pin == id) => Ok((id, Some(addr))),
        (None, (addr, Some(pin))) => Ok((pin, Some(addr))),
        _ => Err(ErrorCode::Invalid.with(format!("`{text}` must name one key: write ID or ID@ADDRESS"))),
    }
}
