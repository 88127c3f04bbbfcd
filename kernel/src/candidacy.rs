//! What a node needs to become a controller, and what is left to do once it has ceased to be one.

use crate::base::{Error, ErrorCode, Identity, Name, NodeId};
use crate::controller::{Controller, ControllerConfig};
use crate::io::{Io, Ticket};
use crate::ledger::Ledger;
use crate::model::Tier;
use crate::port::{Batch, Effect, LogCommand};

pub(crate) enum Remains {
    /// The log goes once this write, which deletes the ledger, is durable.
    Erasing(Ticket),
    /// The cluster was recovered without this node. Its ledger is being set aside.
    SettingAside,
    /// The cluster was recovered elsewhere under this node's own key, so the node cannot go on in any role.
    Superseded(Error),
}

/// What it takes to be a controller.
pub(crate) struct Candidacy {
    pub identity: Identity,
    pub config: ControllerConfig,
    pub seeds: Vec<(NodeId, Name, Tier)>,
    pub founder: bool,
}

impl Candidacy {
    pub fn take(&mut self, io: &mut Io, ledger: Ledger) -> Controller {
        // They are deleted when it ceases to be one.
        let config =
            ControllerConfig { blobs: std::mem::take(&mut self.config.blobs), ..self.config.clone() };
        Controller::new(io, self.identity.clone(), config, self.seeds.clone(), ledger)
    }
}

impl Remains {
    pub fn after_recovery(io: &mut Io, ledger: &mut Ledger, is_member: bool, epoch: u32) -> Self {
        if is_member {
            return Self::Superseded(ErrorCode::Conflict.with(format!(
                "this controller has been restored elsewhere, in epoch {epoch}, so this directory is out of date and is left as it is. \
                 Keep it stopped. If the other is gone for good, run `moorline controllers recover --epoch {}` here",
                epoch.saturating_add(1))));
        }
        tracing::warn!(
            epoch,
            "the cluster has been recovered without this controller, whose ledger is set aside"
        );
        let rows = Batch { clear_below: 0, changes: ledger.all_rows().into() };
        io.push(Effect::Log(LogCommand::SetAside { epoch: ledger.cluster.version.epoch, rows }));
        Self::SettingAside
    }

    pub fn erase(io: &mut Io) -> Self {
        io.journal.replace_ledger(Default::default());
        Self::Erasing(io.journal.latest())
    }
}
