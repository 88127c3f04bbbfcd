//! Nodes of different releases understand each other.

use crate::base::Node;
use crate::base::coverage::Sign;
use crate::base::findings::Findings;
use crate::ports::scene::Scene;

/// A frame is never in a protocol that is too new for its receiver. A first frame may be too old, and is
/// then answered with the two bytes of the range that the receiver speaks.
pub(crate) fn check_version(scene: &Scene, findings: &mut Findings, from: Node, to: Node, frame: &[u8]) {
    let own = scene.machines[from].protocol;
    let theirs = scene.machines[to].protocol;
    match *frame {
        [_, _] => findings.hit(Sign::ProtocolCorrected),
        [version, ..] if !own.speaks(version) || version > theirs.newest => {
            let message = format!("it wrote in protocol {version} to a node that speaks {theirs}");
            findings.violate("versions-are-common", Some(from), message)
        }
        [version, ..] if version > own.oldest => findings.hit(Sign::NewerProtocol),
        _ => {}
    }
}
