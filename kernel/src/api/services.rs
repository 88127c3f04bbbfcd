use std::collections::BTreeMap;

use serde::{Deserialize, Serialize};

use crate::base::{Addr, Error, ErrorCode, Name, NodeId};
use crate::model::{Fence, Notice, Target};

/// A ready instance, and where it is.
#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
#[non_exhaustive]
pub struct Endpoint {
    /// The workload's name.
    pub workload: String,
    /// The replica's number, from 0.
    pub replica: u32,
    /// The instance's fence.
    pub fence: Fence,
    /// Its host's key.
    pub node: NodeId,
    /// The node that streams go to: the host or, for a Seed, its controller.
    pub via: NodeId,
    /// Where that node listens. Empty if it only dials out.
    pub addrs: Vec<String>,
    /// The instance's ports on its host, by name.
    pub ports: BTreeMap<String, u16>,
    /// How many shards its workload has, if it is one.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub shards: Option<u32>,
}

impl Endpoint {
    pub(crate) fn all<'a>(notices: impl Iterator<Item = (Fence, &'a Notice)>) -> Vec<Self> {
        let endpoint = |(fence, notice): (Fence, &Notice)| Self {
            workload: notice.workload.to_string(),
            replica: notice.replica,
            fence,
            node: notice.host,
            via: notice.machine,
            addrs: notice.addrs.iter().map(Addr::to_string).collect(),
            ports: notice.ports.iter().map(|(name, port)| (name.to_string(), *port)).collect(),
            shards: notice.shards,
        };
        let mut all: Vec<_> = notices.filter(|(_, notice)| !notice.ports.is_empty()).map(endpoint).collect();
        all.sort_by_key(|endpoint| endpoint.replica);
        all
    }

    /// The port that `target` means here.
    #[doc(hidden)]
    pub fn port_of(&self, target: &Target) -> Result<Name, Error> {
        let workload = &self.workload;
        let mut names = self.ports.keys();
        let all =
            || self.ports.keys().map(|port| format!("`{workload}:{port}`")).collect::<Vec<_>>().join(" or ");
        match (&target.port, names.next(), names.next()) {
            (Some(port), ..) if self.ports.contains_key(&**port) => Ok(port.clone()),
            (Some(port), ..) => {
                Err(ErrorCode::NotFound.with(format!("`{workload}` has no port `{port}`; write {}", all())))
            }
            (None, Some(only), None) => only.parse(),
            (None, ..) => {
                Err(ErrorCode::Ambiguous.with(format!("`{workload}` has several ports; write {}", all())))
            }
        }
    }
}

/// Which workload may reach every exposed port.
#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
#[non_exhaustive]
pub struct IngressInfo {
    /// The workload, if one is designated.
    pub workload: Option<String>,
    /// Counts the changes. A request to make the next must quote it.
    pub designation: u64,
}
