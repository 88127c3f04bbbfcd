//! A process is confined as far as it and its host's owner ask, and a reload changes nothing but files.

use moorline_kernel::model::{Isolation, RuntimeKind, Template};
use moorline_kernel::port::Launch;

use crate::base::Node;
use crate::base::coverage::Sign;
use crate::base::findings::Findings;
use crate::machine::Machine;
use crate::ports::scene::Scene;

/// The level that the machine would have to run it under, unless it may not or cannot.
fn level(machine: &Machine, template: &Template) -> Option<Isolation> {
    let host = machine.facts().isolation();
    let level = match template.process.as_ref().map(|settings| settings.confinement.isolation) {
        None => Isolation::None,
        Some(None) => host.default.max(host.min),
        Some(Some(named)) => named,
    };
    (host.min..=host.strongest).contains(&level).then_some(level)
}

pub(crate) fn confines(machine: &Machine, template: &Template) -> bool {
    template.runtime != RuntimeKind::Process || level(machine, template).is_some()
}

pub(crate) fn check_start(scene: &Scene, findings: &mut Findings, node: Node, launch: &Launch) {
    let template = &launch.assignment.template;
    if template.runtime != RuntimeKind::Process {
        return;
    } else if level(&scene.machines[node], template) != Some(launch.isolation) {
        let message = format!("fence {} was started under `{}`", launch.run.fence, launch.isolation);
        findings.violate("isolation-holds", Some(node), message);
    }
    if launch.isolation == Isolation::Strict {
        findings.hit(Sign::StrictStart);
    }
}

/// Whether they differ, and in nothing but the text of files.
pub(crate) fn differ_in_files(old: &Template, new: &Template) -> bool {
    let without_text = |template: &Template| {
        let mut template = template.clone();
        for file in template.process.iter_mut().flat_map(|settings| settings.files.values_mut()) {
            file.text.clear();
        }
        template
    };
    old != new && without_text(old) == without_text(new)
}

pub(crate) fn check_reconfigure(scene: &Scene, findings: &mut Findings, node: Node, launch: &Launch) {
    let Some(running) = scene.machines[node].runtime.instances().get(&launch.run.fence) else { return };
    let old = &running.assignment.template;
    let new = &launch.assignment.template;
    if differ_in_files(old, new) {
        findings.hit(Sign::Reloaded);
    } else if old != new {
        let message = format!("fence {} was given another revision in place", launch.run.fence);
        findings.violate("reloads-change-only-files", Some(node), message);
    }
    if launch.backends.values().any(|addresses| !addresses.is_empty()) {
        findings.hit(Sign::BackendsListed);
    }
}
