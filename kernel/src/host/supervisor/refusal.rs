//! A host's own checks of an assignment, whatever the leader made of it.

use crate::base::clip;
use crate::host::{Admission, AdmissionHook};
use crate::limits;
use crate::model::{Assignment, Barred, Facts, Labels, Profile, Refusal, Usage};

pub(super) fn refusal(
    facts: &Facts,
    usage: &Usage,
    admit: Option<&AdmissionHook>,
    assignment: &Assignment,
) -> Option<Refusal> {
    let template = &assignment.template;
    let me = Profile { name: &facts.name, facts, labels: &Labels::new() };
    let mut rules = template.placement.require.iter().filter(|rule| rule.is_about_the_machine());
    if !facts.runtimes.contains(&template.runtime) {
        Some(Refusal::Runtime(template.runtime.clone()))
    } else if let Some(rule) = rules.find(|rule| !rule.holds(me)) {
        Some(Refusal::Rule(rule.to_string()))
    } else if template.package.as_ref().is_some_and(|package| package.check().is_err()) {
        Some(Refusal::Barred(Barred::Unsigned))
    } else if let Some(why) = template.barred_from(facts) {
        Some(Refusal::Barred(why))
    } else if let Some(shortfall) = usage.shortfall_of(facts, assignment.reservation()) {
        Some(Refusal::Room(shortfall))
    } else {
        let why = admit?(&Admission(assignment)).err()?;
        Some(Refusal::Owner(clip(&why, limits::TEXT_BYTES)))
    }
}
