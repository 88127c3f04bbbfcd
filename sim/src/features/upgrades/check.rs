//! Nodes of different releases understand each other.

use crate::base::Node;
use crate::base::coverage::Sign;
use crate::base::findings::Findings;
use crate::ports::scene::Scene;

/// A sender that has heard nothing yet may be too old for the receiver, and is then told. It is never too new.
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
