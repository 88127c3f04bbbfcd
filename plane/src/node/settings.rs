use std::collections::BTreeMap;
use std::path::PathBuf;
use std::time::Duration;

use moorline_kernel::MemberConfig;
use moorline_kernel::base::{Addr, Error, ErrorCode, Name, NodeId};
use moorline_kernel::model::{AppVersion, ClusterSecret, CodePolicy, Facts, Isolation, Token};

use super::capacity::{self, Amounts, Declared};

/// What both a builder and a settings file can say.
#[derive(Clone, Debug, Default)]
pub(crate) struct Settings {
    pub name: Option<Name>,
    pub listen: Vec<Addr>,
    pub advertise: Option<Addr>,
    pub labels: BTreeMap<String, String>,
    pub capacity: Amounts,
    pub reserve: Amounts,
    pub gpus: Vec<Declared>,
    pub run_as: Option<String>,
    pub isolation: Option<Isolation>,
    pub min_isolation: Option<Isolation>,
    pub adopt_under: Option<PathBuf>,
    pub mdns: bool,
    pub bootstrap: Vec<Addr>,
    pub token: Option<Token>,
    /// The token invites it as a controller.
    pub has_a_seat: bool,
    pub members: Vec<Addr>,
    pub cluster_secret: Option<ClusterSecret>,
    pub cluster_secret_file: Option<PathBuf>,
    pub app_version: Option<AppVersion>,
    pub join_file: Option<PathBuf>,
    pub controllers: Vec<(NodeId, Option<Addr>)>,
    pub peer_file: Option<PathBuf>,
    pub no_host: bool,
    pub restart_grace: Option<Duration>,
    pub concurrency: Option<u32>,
    pub signers: Vec<NodeId>,
    pub packages_only: bool,
    pub no_exec: bool,
    pub ship_logs: Option<crate::logs::Sink>,
    pub package_cache: Option<u64>,
}

impl Settings {
    /// These settings, with `file`'s wherever these say nothing.
    pub fn over(self, file: Self) -> Self {
        Self {
            name: self.name.or(file.name),
            advertise: self.advertise.or(file.advertise),
            listen: if self.listen.is_empty() { file.listen } else { self.listen },
            labels: file.labels.into_iter().chain(self.labels).collect(),
            capacity: self.capacity.over(file.capacity),
            reserve: self.reserve.over(file.reserve),
            gpus: if self.gpus.is_empty() { file.gpus } else { self.gpus },
            run_as: self.run_as.or(file.run_as),
            isolation: self.isolation.or(file.isolation),
            min_isolation: self.min_isolation.or(file.min_isolation),
            adopt_under: self.adopt_under.or(file.adopt_under),
            mdns: self.mdns || file.mdns,
            bootstrap: if self.bootstrap.is_empty() { file.bootstrap } else { self.bootstrap },
            token: self.token,
            has_a_seat: self.has_a_seat,
            members: if self.members.is_empty() { file.members } else { self.members },
            cluster_secret: self.cluster_secret,
            cluster_secret_file: self.cluster_secret_file.or(file.cluster_secret_file),
            app_version: self.app_version.or(file.app_version),
            join_file: self.join_file.or(file.join_file),
            controllers: if self.controllers.is_empty() { file.controllers } else { self.controllers },
            peer_file: self.peer_file.or(file.peer_file),
            no_host: self.no_host || file.no_host,
            restart_grace: self.restart_grace.or(file.restart_grace),
            concurrency: self.concurrency.or(file.concurrency),
            signers: if self.signers.is_empty() { file.signers } else { self.signers },
            packages_only: self.packages_only || file.packages_only,
            no_exec: self.no_exec || file.no_exec,
            ship_logs: self.ship_logs.or(file.ship_logs),
            package_cache: self.package_cache.or(file.package_cache),
        }
    }

    pub fn member(&self) -> Option<MemberConfig> {
        Some(MemberConfig {
            members: self.members.iter().cloned().collect(),
            secret: self.cluster_secret.clone()?,
        })
    }

    pub fn discovers(&self) -> bool {
        self.mdns || !self.bootstrap.is_empty()
    }

    /// What was probed, with these settings over it.
    pub fn facts(&self, mut facts: Facts) -> Facts {
        facts.name = self.name.clone().unwrap_or(facts.name);
        facts.labels.extend(self.labels.clone());
        facts.app_version = self.app_version.clone();
        capacity::offer(&mut facts, &self.capacity, &self.reserve);
        capacity::declare(&mut facts, &self.gpus);
        facts.set_concurrency(self.concurrency);
        if let Some(isolation) = &mut facts.isolation {
            isolation.default = self.isolation.unwrap_or(isolation.default);
            isolation.min = self.min_isolation.unwrap_or(isolation.min);
        }
        let signers = self.signers.iter().copied().collect();
        let cache = self.package_cache.unwrap_or(facts.code.cache);
        facts.code = CodePolicy {
            signers,
            packages_only: self.packages_only,
            cache,
            no_exec: self.no_exec.then_some(true),
        };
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
