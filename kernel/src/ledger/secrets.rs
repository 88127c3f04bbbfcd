//! A secret is written, which may roll the workloads that name it; or everything under the data key moves to a new
//! generation of that.
//!
//! `Begin` seals a new generation to the controllers, beside the old. `Move` re-encrypts some values. `Finish`
//! drops the old generations once nothing is under them. Every value can be opened after each step, and the
//! ledger alone says which step is next, so any leader can carry on.

use std::collections::BTreeSet;

use super::state::Ledger;
use crate::api::{Reply, SecretInfo};
use crate::base::{Encrypted, Error, ErrorCode};
use crate::cluster::{Change, Step};
use crate::features::secrets::{RotationCommand, SecretCommand, SecretWrite, Slot};
use crate::features::workloads::{Goal, Phase, Reason};

pub(super) fn run(ledger: &mut Ledger, step: &mut Step, command: SecretCommand) -> Result<Reply, Error> {
    match command {
        SecretCommand::Write(writes) => return write(ledger, step, writes).map(Reply::Secrets),
        SecretCommand::Rotation(RotationCommand::Ask) => ledger.vault.ask_for_rotation(step),
        SecretCommand::Rotation(RotationCommand::Begin(wraps)) => ledger.vault.begin_rotation(step, wraps),
        SecretCommand::Rotation(RotationCommand::Move(values)) => {
            let newest = ledger.vault.newest;
            for (slot, value) in values.into_iter().filter(|(_, value)| value.generation == newest) {
                if let Some(old) = slot_mut(ledger, &slot).filter(|old| old.generation < newest) {
                    *old = value;
                }
            }
        }
        SecretCommand::Rotation(RotationCommand::Finish(wraps)) => {
            if ledger.unrotated().next().is_none() {
                ledger.vault.finish_rotation(step, wraps);
            }
        }
    }
    Ok(Reply::Vault(ledger.vault.info()))
}

fn write(ledger: &mut Ledger, step: &mut Step, writes: Vec<SecretWrite>) -> Result<Vec<SecretInfo>, Error> {
    let names: Vec<_> = writes.iter().map(|write| write.name.clone()).collect();
    let rolling: Vec<_> = writes.iter().filter(|write| write.roll).map(|write| write.name.clone()).collect();
    let is_set = |name| ledger.secrets.get(name).is_some_and(|row| row.value.is_some());
    for SecretWrite { name, .. } in
        writes.iter().filter(|write| write.if_unused == Some(true) && is_set(&write.name))
    {
        if let Some(user) = ledger.user_of_secret(name) {
            let message = format!("{user} names the secret `{name}`; change that first, or give --force");
            return Err(ErrorCode::Conflict.with(message));
        }
    }
    let narrows = writes
        .iter()
        .any(|write| write.value.is_none() || write.workloads.is_some() || write.hosts.is_some());
    ledger.secrets.write(step, &ledger.nodes, &ledger.vault, writes)?;
    step.changes.extend(narrows.then_some(Change::Entitlements(None)));
    for workload in ledger.workloads.naming(&rolling) {
        if ledger.workloads[&workload].goal == Goal::Running {
            // An instance of an earlier revision may be held back, or be rolled back to, and so keep its value.
            let revision = ledger.workloads[&workload].revision;
            let behind = ledger.instances.of(&workload).map(|(_, row)| row).filter(|row| {
                row.phase == Phase::Active
                    && row.revision != revision
                    && ledger.workloads.template_of(row).secret_names().any(|name| rolling.contains(name))
            });
            for replica in BTreeSet::from_iter(behind.filter(|_| !step.of_release_1).map(|row| row.replica)) {
                ledger.workloads.restart(step, &mut ledger.instances, &workload, Some(replica))?;
            }
            ledger.workloads.roll(step, &mut ledger.instances, &workload, Reason::Secret);
        }
    }
    step.changes.extend(ledger.workloads.naming(&names).into_iter().map(Change::Workload));
    Ok(names.iter().map(|name| ledger.secrets.info(name, true)).collect())
}

fn slot_mut<'a>(ledger: &'a mut Ledger, slot: &Slot) -> Option<&'a mut Encrypted> {
    match slot {
        Slot::SigningKey => Some(&mut ledger.admissions.signer_mut()?.secret),
        Slot::JoinSecret => Some(&mut ledger.admissions.join_secret_mut()?.secret),
        Slot::Ingress => ledger.ingress.credential_mut(),
        Slot::Secret(name) => ledger.secrets.value_mut(name),
        Slot::State(path) => ledger.state.value_to_rotate(path),
    }
}
