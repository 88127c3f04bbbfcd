//! What needs the operator, with the command that mends it, for `ui` and `doctor`.

use std::collections::BTreeSet;

use moorline::{ControllerInfo, Error, ErrorCode, NodeId, NodeInfo, PeerInfo, Status, Tier};

#[derive(Debug)]
pub struct Trouble {
    pub subject: String,
    /// The node that it is about, if that is known.
    pub node: Option<NodeId>,
    /// Absent for a node that only waits to be trusted.
    pub code: Option<ErrorCode>,
    pub message: String,
    /// Made of keys and addresses in their normal form, and never of a message, parts of which a peer may have chosen.
    pub command: Option<String>,
}

impl Trouble {
    /// The messages about a failing disk and about failing jobs are the same for every node.
    pub fn names_its_subject(&self) -> bool {
        !matches!(self.code, Some(ErrorCode::Io | ErrorCode::Failed))
    }
}

pub fn find(controllers: &[ControllerInfo], nodes: &[NodeInfo], peers: &[PeerInfo]) -> Vec<Trouble> {
    let leader = controllers.iter().max_by_key(|controller| controller.leader);
    let trouble = |(subject, node): (&str, Option<NodeId>), error: &Error, peer: Option<&PeerInfo>| {
        let addr = peer.and_then(|peer| peer.addr.as_deref()).map(quoted);
        let command = match (error.code(), peer, addr) {
            (ErrorCode::KeyMismatch, Some(PeerInfo { key: None, .. }), Some(addr)) => {
                Some(format!("peers forget {addr}"))
            }
            (ErrorCode::KeyMismatch, Some(peer), Some(addr)) => peer.answered.map(|key| {
                format!("peers add {addr} {} {key}  # if that is the key of your machine", peer.tier)
            }),
            (ErrorCode::Revoked, _, Some(addr)) => Some(format!("peers remove {addr}")),
            (ErrorCode::NotEnrolled, ..) => {
                leader.map(|leader| format!("host --controller {}  # on that machine", leader.id))
            }
            (ErrorCode::DuplicateIdentity, ..) => {
                Some("id --reset  # on the copy, once it is stopped".into())
            }
            _ => None,
        };
        let command = command.map(|command| format!("moorline {command}"));
        Trouble {
            subject: subject.into(),
            node,
            code: Some(error.code()),
            message: error.to_string(),
            command,
        }
    };
    let of_controllers = controllers
        .iter()
        .filter_map(|one| Some(trouble((&one.name, Some(one.id)), one.problem.as_ref()?, None)));
    let of_peers = peers.iter().filter_map(|peer| {
        let subject = peer.addr.clone().or(peer.node.map(|id| id.to_string()))?;
        Some(trouble((&subject, peer.node), peer.problem.as_ref()?, Some(peer)))
    });
    let present = || nodes.iter().filter(|node| !matches!(node.status, Status::Revoked | Status::Retired));
    let of_nodes =
        present().filter_map(|node| Some(trouble((&node.name, Some(node.id)), node.problem.as_ref()?, None)));
    let untrusted = present()
        .filter(|node| node.tier == Tier::Discovered && !node.demoted && node.status != Status::Retiring)
        .map(|node| Trouble {
            subject: node.name.clone(),
            node: Some(node.id),
            code: None,
            message: format!(
                "{} is not trusted, and gets no work. If that is the id of a machine of yours, add it",
                node.id
            ),
            command: Some(format!("moorline peers add {}", node.id)),
        });
    // A peer's problem is its node's too.
    let mut seen = BTreeSet::new();
    let all = of_controllers.chain(of_peers).chain(of_nodes).chain(untrusted);
    all.filter(|trouble| {
        let subject = (!trouble.names_its_subject()).then(|| trouble.subject.clone());
        seen.insert((subject, trouble.message.clone()))
    })
    .collect()
}

/// A shell would take the brackets of an IPv6 address for a pattern.
fn quoted(addr: &str) -> String {
    if addr.contains('[') { format!("'{addr}'") } else { addr.into() }
}
