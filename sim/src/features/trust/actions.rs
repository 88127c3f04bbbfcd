//! The operator's calls about who is trusted, and who is a controller.

use moorline_kernel::api::Request;
use moorline_kernel::model::{PeerEntry, Selector};

use crate::base::address;
use crate::ports::scene::Scene;
use crate::scenario::{Action, parse_entry};

/// The call that the action stands for, if it is one of these.
pub(crate) fn request(scene: &Scene, action: &Action) -> Option<Request> {
    Some(match action {
        Action::Peers { list, keep } => Request::ApplyPeers {
            entries: list.iter().map(|text| entry(scene, text)).collect(),
            keep: keep.iter().map(|name| address(name)).collect(),
            prune_invited: false,
            dry_run: false,
        },
        Action::PeerFile { list, edited } => Request::ApplyPeerFile {
            entries: list.iter().map(|text| entry(scene, text)).collect(),
            edited: *edited,
        },
        Action::AddPeer { node, tier } => {
            Request::AddPeer(PeerEntry::FirstUse { addr: address(node), tier: *tier })
        }
        Action::RemovePeer { node } => Request::RemovePeer(Selector::Addr(address(node))),
        Action::Forget { node } => Request::ForgetPeer(address(node)),
        Action::SetTier { node, tier } => Request::SetTier { node: scene.id(node), tier: *tier },
        Action::AddController { node } => Request::AddController { node: scene.id(node).to_string() },
        Action::RemoveController { node } => Request::RemoveController { node: scene.id(node).to_string() },
        Action::Dismiss { node } => Request::Dismiss(scene.id(node)),
        Action::Revoke { node } => Request::RevokeNode { node: scene.id(node).to_string() },
        _ => return None,
    })
}

fn entry(scene: &Scene, text: &str) -> PeerEntry {
    match parse_entry(text).unwrap_or_else(|why| panic!("{why}")) {
        (name, tier, _, false) => PeerEntry::FirstUse { addr: address(name), tier },
        (name, tier, addr, true) => {
            PeerEntry::Keyed { addr: addr.then(|| address(name)), key: scene.id(name), tier }
        }
    }
}
