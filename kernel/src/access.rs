//! Who may open a stream to whom, as one host knows it. The driver carries the bytes, and asks this.

use std::collections::{BTreeMap, BTreeSet};
use std::fmt;
use std::sync::Arc;

use serde::{Deserialize, Serialize};
use zeroize::Zeroizing;

use crate::api::{Endpoint, ExecOrder};
use crate::base::{Error, ErrorCode, Name, NodeId};
use crate::model::{Blob, Fence, Header, Notice, Notices, Ports, SnapshotId, Template, Topic, VolumeId};

#[derive(Clone, Debug, Default, PartialEq)]
pub struct Access {
    /// They may reach every instance here, as they may do anything else to it.
    pub controllers: BTreeSet<NodeId>,
    /// The instances here that serve or call others.
    pub tenants: BTreeMap<Fence, Tenant>,
    pub notices: Arc<Notices>,
    /// Present if the ingress has an instance here.
    pub ingress: Option<(Name, Credential)>,
}

#[derive(Clone, Debug, PartialEq)]
pub struct Tenant {
    pub workload: Name,
    pub replica: u32,
    pub template: Arc<Template>,
    /// With its local proxies. Empty until it has started.
    pub ports: Ports,
    pub ready: bool,
}

/// The first thing on a stream.
#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub enum StreamRequest {
    Connect(Opening),
    /// The files of the manifest with this header.
    Fetch(Header),
    /// A blob. See [`Source`](crate::port::Source) for the fence.
    Read {
        blob: Blob,
        fence: Option<Fence>,
    },
    /// Whatever the assignment with this id and fence sends to the asker.
    Copy {
        id: VolumeId,
        fence: u64,
    },
    /// A snapshot as a tar file, for a controller.
    Export(SnapshotId),
    /// A controller sends a tar file, for the volume that is being imported.
    Import(VolumeId),
    /// To a controller, for one call: by the instance with this fence, or else by the application on that node.
    Call(Option<Fence>),
    /// For calls to the actors on that node, each of which is judged by itself.
    Actors,
    /// The pieces of a package or a layer, for the instance or the claim with this fence.
    Pieces {
        blob: Blob,
        fence: Fence,
    },
    /// To a controller, for one call by a remote operator.
    Operate,
    /// A controller has a command run inside an instance.
    Exec(ExecOrder),
}

#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub struct Opening {
    pub instance: Fence,
    pub port: Name,
    /// Absent if a controller asks for itself.
    pub caller: Option<Fence>,
}

/// What the ingress shows to its host.
#[derive(Clone)]
pub struct Credential(Zeroizing<String>);

impl Access {
    /// Whether `peer` could be let in anywhere. Others are not worth a read.
    pub fn knows(&self, peer: NodeId) -> bool {
        let mut callers =
            self.notices.iter().take_while(|((topic, _), _)| !matches!(topic, Topic::Instances(_)));
        self.controllers.contains(&peer) || callers.any(|(_, notice)| notice.machine == peer)
    }

    /// The calling workload, unless a controller asks for itself. A stream lasts only while this succeeds.
    pub fn permits(&self, peer: NodeId, opening: &Opening) -> Result<Option<&Name>, Error> {
        let callee = &self.tenant(opening.instance)?.workload;
        let forbidden = || {
            ErrorCode::Forbidden.with(format!("this host has not been told that {peer} may reach `{callee}`"))
        };
        let Some(caller) = opening.caller else {
            let key = |ordinal| (Topic::Callers(callee.clone()), Notice::fence_of_node(ordinal));
            let is_member =
                self.notices.range(key(u32::MAX)..=key(0)).any(|(_, notice)| notice.machine == peer);
            return (is_member || self.controllers.contains(&peer)).then_some(None).ok_or_else(forbidden);
        };
        let listed = [Topic::Callers(callee.clone()), Topic::Ingress]
            .into_iter()
            .find_map(|topic| self.notices.get(&(topic, caller)));
        listed
            .filter(|notice| notice.machine == peer)
            .map(|notice| Some(&notice.workload))
            .ok_or_else(forbidden)
    }

    /// The port that a new stream leads to.
    pub fn admit(&self, peer: NodeId, opening: &Opening) -> Result<u16, Error> {
        self.permits(peer, opening)?;
        let Tenant { workload, template, ports, ready, .. } = self.tenant(opening.instance)?;
        let port = ports.get(&opening.port).filter(|_| *ready && template.ports.contains_key(&opening.port));
        port.copied().ok_or_else(|| {
            ErrorCode::Unreachable.with(format!("`{workload}` is not ready on `{}`", opening.port))
        })
    }

    fn tenant(&self, fence: Fence) -> Result<&Tenant, Error> {
        self.tenants
            .get(&fence)
            .ok_or_else(|| ErrorCode::Unreachable.with(format!("instance {fence} is not here")))
    }

    pub fn is_ingress(&self, workload: &Name) -> bool {
        self.ingress.as_ref().is_some_and(|(ingress, _)| ingress == workload)
    }

    pub fn may_call(&self, caller: &Name, template: &Template, callee: &Name) -> bool {
        self.is_ingress(caller) || template.connects_to.iter().any(|target| target.workload == *callee)
    }

    /// An instance here that may connect to the workload.
    pub fn caller_of(&self, callee: &Name) -> Option<Fence> {
        let allowed =
            |(_, tenant): &(&Fence, &Tenant)| self.may_call(&tenant.workload, &tenant.template, callee);
        self.tenants.iter().rfind(allowed).map(|(fence, _)| *fence)
    }

    /// Whether a stream from here to this instance may go on.
    pub fn lists(&self, workload: &Name, fence: Fence) -> bool {
        self.notices.contains_key(&(Topic::Instances(workload.clone()), fence))
    }

    /// The workload's ready instances, by replica.
    pub fn resolve(&self, workload: &Name) -> Vec<Endpoint> {
        let key = |fence| (Topic::Instances(workload.clone()), Fence::new(fence));
        Endpoint::all(self.notices.range(key(0)..=key(u64::MAX)).map(|((_, fence), notice)| (*fence, notice)))
    }
}

impl Credential {
    pub(crate) const PURPOSE: &str = "moorline/ingress-credential/1";

    pub(crate) fn new(bytes: &[u8]) -> Self {
        Self(Zeroizing::new(hex::encode(bytes)))
    }

    pub fn expose(&self) -> &str {
        &self.0
    }

    /// In a time that does not tell how much of it was right.
    pub fn matches(&self, shown: &[u8]) -> bool {
        blake3::hash(shown) == blake3::hash(self.0.as_bytes())
    }
}

impl PartialEq for Credential {
    fn eq(&self, other: &Self) -> bool {
        self.matches(other.0.as_bytes())
    }
}

impl Eq for Credential {}

impl fmt::Debug for Credential {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.write_str("Credential(..)")
    }
}
