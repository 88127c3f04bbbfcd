//! Nodes of different releases understand each other.

use crate::coverage::Sign;
use crate::world::{Node, World};

impl World {
    /// A sender that has heard nothing yet may be too old for the receiver, and is then told. It is never too new.
    pub fn check_version(&mut self, from: Node, to: Node, frame: &[u8]) {
        let (own, theirs) = (self.machines[from].protocol, self.machines[to].protocol);
        match *frame {
            [_, _] => self.coverage.hit(Sign::ProtocolCorrected),
            [version, ..] if !own.speaks(version) || version > theirs.newest => {
                let message = format!("it wrote in protocol {version} to a node that speaks {theirs}");
                self.violate("versions-are-common", Some(from), message)
            }
            [version, ..] if version > own.oldest => self.coverage.hit(Sign::NewerProtocol),
            _ => {}
        }
    }
}
