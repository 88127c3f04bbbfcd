//! Moving a volume, and what becomes of one whose host can no longer be believed.
//!
//! ```text
//! Move      the writer is stopped, and the source holds the fence: it lists the files, and lets nothing write
//! Grant     one attempt, for the target's session and that list. A later grant voids it
//! Consume   the target's signed receipt makes it the home. Only now is the source told to delete its copy
//! ```
//!
//! Only the home of a `Ready` volume is ever told that it may write, and the source has durably given that up
//! before it lists anything. So there is at most one writable copy, wherever a crash falls.

use super::volumes::{Grant, Stage};
use super::{Cause, Goal, Ledger, Step};
use crate::base::{Error, ErrorCode, Name, NodeId, Signed};
use crate::model::{Template, Tier, VolumeReceipt};

impl Ledger {
    /// `together` volumes are to go there at once.
    pub(super) fn may_move(&self, name: &Name, to: NodeId, together: usize) -> Result<(), Error> {
        let row = self.volume(name)?;
        let why = match &row.stage {
            Stage::Ready if row.unchecked => format!(
                "has not been found on {}; if it is elsewhere, reclaim it there",
                self.name_of(row.home)
            ),
            Stage::Ready | Stage::Moving { .. } if row.home == to || row.target() == Some(to) => {
                return Ok(());
            }
            Stage::Ready | Stage::Moving { .. } => return self.may_keep_volumes(to, together),
            Stage::Creating => "has not been created yet".into(),
            Stage::Quarantined(why) => format!("is quarantined: {why}"),
            Stage::Deleting => "is being deleted".into(),
        };
        Err(ErrorCode::Conflict.with(format!("the volume `{name}` {why}")))
    }

    /// Why the host could not run this, however empty it were.
    pub(super) fn misfit(&self, template: &Template, node: NodeId) -> Option<String> {
        let Some((row, host)) = self.nodes.get(&node).and_then(|row| Some((row, row.profile()?))) else {
            return Some("it has no host that has been heard from".into());
        };
        if row.tier < template.min_tier() {
            Some(format!("it needs the tier `{}`", template.min_tier()))
        } else if let Some(secret) = self.secret_kept_from(template, node) {
            Some(format!("the secret `{secret}` is limited to other hosts"))
        } else {
            template.unsuited(node, host).map(|_| "its rules or its runtime do not fit there".into())
        }
    }

    pub(super) fn running_users_of(&self, volume: &Name) -> impl Iterator<Item = &Name> {
        self.users_of(volume).filter(|user| self.workloads[*user].goal == Goal::Running)
    }

    /// A move that would leave a running workload with nowhere to run is most likely a mistake. `bound_for` says
    /// where the other volumes that move with it go.
    pub(crate) fn check_users_can_follow(
        &self,
        name: &Name,
        to: NodeId,
        bound_for: impl Fn(&Name) -> Option<NodeId>,
    ) -> Result<(), Error> {
        let ends_on =
            |other: &Name| bound_for(other).or_else(|| self.volumes.get(other).map(|row| row.destination()));
        let calls_off = self.volumes.get(name).is_some_and(|row| row.home == to);
        for user in self.running_users_of(name).filter(|_| !calls_off) {
            let template = self.workloads[user].template();
            let apart = template.volumes.iter().find(|other| ends_on(other).is_some_and(|host| host != to));
            let apart =
                apart.map(|other| format!("its volume `{other}` would not be there; move them together"));
            if let Some(why) = apart.or_else(|| self.misfit(template, to)) {
                let message = format!(
                    "`{user}` could not follow `{name}` to {}: {why}. To move it even so, stop `{user}`",
                    self.name_of(to)
                );
                return Err(ErrorCode::Conflict.with(message));
            }
        }
        Ok(())
    }

    /// A move to where it is calls off any other.
    pub(super) fn begin_move(&mut self, step: &mut Step, name: &Name, to: NodeId) {
        let mut row = self.volumes[name].clone();
        if row.destination() == to {
            return;
        }
        let fence = self.next_fence_of(&row);
        row.leftovers
            .extend(row.granted_target().filter(|old| !self.is_revoked(*old)).map(|old| (old, fence)));
        if to == row.home {
            return self.set_stage(step, name, row, Stage::Ready, "its move is called off".into());
        }
        if let Some((writer, _)) = self.writer_of(name) {
            self.retract(step, writer, Cause::Handoff, Cause::Handoff);
        }
        let detail = format!("to move from {} to {}", self.name_of(row.home), self.name_of(to));
        self.set_stage(step, name, row, Stage::Moving { to, frozen: fence, grant: None }, detail);
    }

    pub(super) fn grant(&mut self, step: &mut Step, name: &Name, fence: u64, grant: Box<Grant>) {
        let Some(mut row) = self.volumes.get(name).filter(|row| row.fence == fence).cloned() else { return };
        let header = grant.header;
        if let Stage::Moving { to, frozen, .. } = row.stage
            && (header.volume, header.revision) == (row.id, frozen)
            && self.writer_of(name).is_none()
        {
            row.leftovers.remove(&to);
            let detail =
                format!("{} may copy {} entries, {} bytes", self.name_of(to), header.entries, header.bytes);
            self.set_stage(step, name, row, Stage::Moving { to, frozen, grant: Some(grant) }, detail);
        }
    }

    pub(super) fn consume(
        &mut self,
        step: &mut Step,
        name: &Name,
        signed: &Signed<VolumeReceipt>,
    ) -> Result<(), Error> {
        let mut row = self.volume(name)?.clone();
        let void =
            || ErrorCode::Conflict.with(format!("the receipt for `{name}` is not for the grant that stands"));
        let Stage::Moving { to, grant: Some(grant), .. } = row.stage.clone() else { return Err(void()) };
        if signed.open(to, self.cluster.id) != Some(VolumeReceipt { header: grant.header, fence: row.fence })
        {
            return Err(void());
        }
        // An adopted directory was never Moorline's to delete.
        if row.adopted.take().is_none_or(|(node, _)| node != row.home) {
            row.leftovers.insert(row.home, self.next_fence_of(&row));
        }
        row.home = to;
        let detail = format!(
            "on {}, which signed for the digest {}",
            self.name_of(to),
            hex::encode(grant.header.digest)
        );
        self.set_stage(step, name, row, Stage::Ready, detail);
        Ok(())
    }

    pub(super) fn reclaim(&mut self, step: &mut Step, name: &Name, node: NodeId) -> Result<(), Error> {
        let mut row = self.volume(name)?.clone();
        let doubtful = row.stage == Stage::Ready && row.unchecked;
        if !matches!(row.stage, Stage::Quarantined(_)) && !doubtful {
            return Err(
                ErrorCode::Conflict.with(format!("the volume `{name}` is not quarantined; move it instead"))
            );
        } else if let Some((_, writer)) = self.writer_of(name) {
            let message = format!("`{}` still holds the volume `{name}`; stop that first", writer.workload);
            return Err(ErrorCode::Conflict.with(message));
        }
        // A host that is retiring may hand on what it has.
        if node != row.home || self.nodes[&node].tier < Tier::Paired {
            self.may_keep_volumes(node, 1)?;
        }
        (row.home, row.unchecked) = (node, true);
        row.leftovers.remove(&node);
        self.set_stage(
            step,
            name,
            row,
            Stage::Ready,
            format!("the copy on {} is the true one", self.name_of(node)),
        );
        Ok(())
    }

    /// If the host has lost its tier, or is retiring, nothing more is sent to it.
    pub(super) fn call_off_moves_to(&mut self, step: &mut Step, node: NodeId) {
        let coming = self.volumes_on(node).filter(|(_, row)| {
            row.target() == Some(node)
                && (self.nodes[&node].tier < Tier::Paired || self.nodes[&node].retirement.is_some())
        });
        for (name, home) in coming.map(|(name, row)| (name.clone(), row.home)).collect::<Vec<_>>() {
            self.begin_move(step, &name, home);
        }
    }

    /// The host's key is revoked, so it will do nothing more.
    pub(super) fn abandon_volumes(&mut self, step: &mut Step, node: NodeId) {
        for (name, mut row) in
            self.volumes_on(node).map(|(name, row)| (name.clone(), row.clone())).collect::<Vec<_>>()
        {
            row.leftovers.remove(&node);
            if row.home == node && row.stage != Stage::Deleting {
                self.note_quarantine(node, &name);
            }
            match row.stage {
                Stage::Creating | Stage::Ready | Stage::Moving { .. } if row.home == node => {
                    self.quarantine(step, &name, format!("its host {} is gone", self.name_of(node)))
                }
                _ => self.put_volume(step, &name, Some(row)),
            }
        }
    }

    /// Every copy stays where it is, since any of them may be the last.
    fn quarantine(&mut self, step: &mut Step, name: &Name, why: String) {
        let mut row = self.volumes[name].clone();
        let why = row
            .target()
            .map_or(why.clone(), |to| format!("{why}, and it was moving to {}", self.name_of(to)));
        row.leftovers.clear();
        if let Some((writer, _)) = self.writer_of(name) {
            self.retract(step, writer, Cause::Handoff, "its volume is quarantined");
        }
        self.set_stage(step, name, row, Stage::Quarantined(why.clone()), format!("quarantined: {why}"));
    }

    /// The ledger may be out of date. A handoff may have finished since, so that to go on with it, or to delete
    /// what was left over, could destroy the only good copy.
    pub(super) fn doubt_volumes(&mut self, step: &mut Step) {
        for (name, mut row) in self.volumes.clone() {
            match row.stage {
                // The host would still have the directory, and no memory of having given it up.
                Stage::Ready if row.path().is_some() => self.quarantine(
                    step,
                    &name,
                    "it is adopted, and may have moved since the ledger that the cluster was recovered from"
                        .into(),
                ),
                Stage::Ready | Stage::Quarantined(_) => {
                    row.unchecked = true;
                    row.leftovers.clear();
                    self.put_volume(step, &name, Some(row));
                }
                _ => self.quarantine(
                    step,
                    &name,
                    "it was changing in the ledger that the cluster was recovered from".into(),
                ),
            }
        }
    }
}
