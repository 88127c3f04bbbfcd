//! `controllers ls`, `add` and `remove`.

use moorline::{ControllerInfo, ControllerState, Plane, Result};

use crate::args::ControllersVerb;
use crate::output::{Output, note, or_dash, table};
use crate::wait::Wait;

pub async fn run(verb: ControllersVerb, plane: &Plane, out: Output) -> Result<()> {
    let progress = async || {
        let all = match plane.controllers().await {
            Ok(all) => all,
            Err(error) => return error.to_string(),
        };
        let changing = all.iter().find(|controller| controller.state != ControllerState::Voting);
        changing.map(|controller| format!("{} is {}", controller.name, controller.state)).unwrap_or_default()
    };
    let within = |timeout| Wait { wait: true, timeout: Some(timeout) };
    let all = match verb {
        ControllersVerb::Add { node, timeout } => {
            within(timeout).on(plane.add_controller(node), progress).await?;
            plane.controllers().await?
        }
        ControllersVerb::Remove { node, timeout } => {
            // This node may be the one that goes, and then it can no longer be asked.
            let id = plane.node(&node).await?.id;
            let mut rest = plane.controllers().await?;
            within(timeout).on(plane.remove_controller(id), progress).await?;
            rest.retain(|controller| controller.id != id);
            plane.controllers().await.unwrap_or(rest)
        }
        ControllersVerb::Ls | ControllersVerb::Recover { .. } => plane.controllers().await?,
    };
    out.show(&all, || describe(&all));
    let voters = || all.iter().filter(|controller| controller.state == ControllerState::Voting);
    note(tolerance(voters().count(), voters().filter(|controller| controller.reachable).count()));
    Ok(())
}

/// How many of those that answer can fail, and leave a quorum.
pub fn spare(voters: usize, answering: usize) -> usize {
    answering.saturating_sub(voters / 2 + 1)
}

fn tolerance(voters: usize, answering: usize) -> String {
    match voters {
        _ if answering < voters => {
            let spare = spare(voters, answering);
            format!("warning: only {answering} of {voters} controllers answer, so {spare} more can fail")
        }
        0 | 1 => "with one controller, no failure is tolerated".into(),
        2 => "warning: with two controllers, no failure is tolerated: if either stops, both do. Add a third"
            .into(),
        _ => format!("with {voters} controllers, {} can fail", (voters - 1) / 2),
    }
}

fn describe(all: &[ControllerInfo]) -> String {
    let row = |controller: &ControllerInfo| {
        let role = if controller.leader { "leader".into() } else { controller.state.to_string() };
        let reachable = if controller.reachable { "yes" } else { "no" };
        [
            controller.name.clone(),
            role,
            reachable.into(),
            or_dash(controller.addr.as_ref()),
            controller.id.to_string(),
        ]
    };
    let problems: String = all.iter().filter_map(|c| Some(format!("\n{}", c.problem.as_ref()?))).collect();
    table(["NAME", "STATE", "REACHABLE", "ADDRESS", "ID"], all.iter().map(row)) + &problems
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_controller_that_does_not_answer_is_not_counted_as_spare() {
        assert!(tolerance(3, 3).ends_with("1 can fail"));
        assert!(tolerance(3, 2).ends_with("0 more can fail"));
        assert!(tolerance(5, 4).ends_with("1 more can fail"));
    }
}
