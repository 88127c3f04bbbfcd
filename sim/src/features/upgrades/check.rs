//! Nodes of different releases understand each other.

use moorline_kernel::format::Level;
use moorline_kernel::ledger::Ledger;

use crate::base::Node;
use crate::base::coverage::Sign;
use crate::base::findings::Findings;
use crate::machine::Machine;
use crate::model::members::Membership;
use crate::ports::scene::Scene;

/// A frame is never in a protocol that is too new for its receiver. A first frame may be too old, and is
/// then answered with the two bytes of the range that the receiver speaks.
pub(crate) fn check_version(scene: &Scene, findings: &mut Findings, from: Node, to: Node, frame: &[u8]) {
    let own = scene.machines[from].protocol();
    let theirs = scene.machines[to].protocol();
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

/// The cluster's level never rises above what any of its controllers has installed.
pub(crate) fn check_level(scene: &Scene, members: &Membership, findings: &mut Findings, level: Level) {
    for machine in scene.machines.iter().filter(|machine| members.contains(machine.id())) {
        if machine.facts().level() < level {
            let message = format!("the level rose to {level}, above its own {}", machine.facts().level());
            findings.violate("levels-are-common", Some(machine.node()), message);
        }
    }
}

/// Once the leader hears every controller, the level is the one that they all have.
pub(crate) fn unsettled_level(
    members: &Membership,
    ledger: &Ledger,
    core: &[&Machine],
) -> Result<(), String> {
    // One that was wiped never takes its seat back, and holds the level until it is removed.
    let heard = core.iter().filter(|machine| members.contains(machine.id()) && machine.ledger().is_some());
    let levels = Vec::from_iter(heard.map(|machine| machine.facts().level()));
    match levels.iter().min().filter(|_| levels.len() == members.count()) {
        Some(common) if ledger.cluster.level < *common => Err(format!("the level has not risen to {common}")),
        _ => Ok(()),
    }
}
