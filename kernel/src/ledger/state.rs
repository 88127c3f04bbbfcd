//! The parts of the ledger, each registered once.

use crate::api::AuditCheck;
use crate::base::{Error, ErrorCode};
use crate::cluster::{Audit, ClusterRow, ClusterView, Controllers, Nodes, Receipts, Reservations, Vault};
use crate::features::admission::Admissions;
use crate::features::blobs::{BlobView, Blobs};
use crate::features::cutovers::Cutovers;
use crate::features::jobs::Jobs;
use crate::features::operators::Operators;
use crate::features::packages::Packages;
use crate::features::retirement::Retirements;
use crate::features::schedules::Schedules;
use crate::features::secrets::SecretStore;
use crate::features::services::{Ingress, ServiceView};
use crate::features::state::{Owners, StateStore};
use crate::features::trust::{Trust, TrustView};
use crate::features::volumes::{VolumeView, Volumes};
use crate::features::workloads::{Instances, WorkloadRow, Workloads};
use crate::format::TableId;
use crate::io::{Rows, Single};
use crate::model::Fence;

/// Only this folder ever has it mutably.
#[derive(Debug)]
pub struct Ledger {
    pub cluster: Single<ClusterRow>,
    pub controllers: Controllers,
    pub vault: Vault,
    pub audit: Audit,
    pub(crate) receipts: Receipts,
    pub nodes: Nodes,
    pub(crate) reservations: Reservations,
    pub trust: Trust,
    pub admissions: Admissions,
    pub workloads: Workloads,
    pub instances: Instances,
    pub secrets: SecretStore,
    pub ingress: Ingress,
    pub volumes: Volumes,
    pub retirements: Retirements,
    pub cutovers: Cutovers,
    pub jobs: Jobs,
    pub schedules: Schedules,
    pub blobs: Blobs,
    pub packages: Packages,
    pub state: StateStore,
    pub operators: Operators,
}

impl Ledger {
    pub(crate) fn empty() -> Self {
        Self {
            cluster: Single::new(TableId::Cluster, ClusterRow::unfounded()),
            controllers: Controllers::new(),
            vault: Vault::new(),
            audit: Audit::new(),
            receipts: Receipts::new(),
            nodes: Nodes::new(),
            reservations: Reservations::default(),
            trust: Trust::new(),
            admissions: Admissions::new(),
            workloads: Workloads::new(),
            instances: Instances::new(),
            secrets: SecretStore::new(),
            ingress: Ingress::new(),
            volumes: Volumes::new(),
            retirements: Retirements::new(),
            cutovers: Cutovers::new(),
            jobs: Jobs::new(),
            schedules: Schedules::new(),
            blobs: Blobs::new(),
            packages: Packages::new(),
            state: StateStore::new(),
            operators: Operators::new(),
        }
    }

    /// Every table, each after those that its rows refer to. The store and snapshots both go by this. The pattern names
    /// every part, so that none can be left out.
    pub(super) fn tables(&mut self) -> impl Iterator<Item = &mut dyn Rows> {
        let Self {
            cluster,
            controllers,
            vault,
            audit,
            receipts,
            nodes,
            reservations: _,
            trust,
            admissions,
            workloads,
            instances,
            secrets,
            ingress,
            volumes,
            retirements,
            cutovers,
            jobs,
            schedules,
            blobs,
            packages,
            state,
            operators,
        } = self;
        [cluster as &mut dyn Rows]
            .into_iter()
            .chain(controllers.tables())
            .chain(vault.tables())
            .chain(audit.tables())
            .chain(receipts.tables())
            .chain(nodes.tables())
            .chain(trust.tables())
            .chain(admissions.tables())
            .chain(workloads.tables())
            .chain(instances.tables())
            .chain(secrets.tables())
            .chain(ingress.tables())
            .chain(volumes.tables())
            .chain(retirements.tables())
            .chain(cutovers.tables())
            .chain(jobs.tables())
            .chain(schedules.tables())
            .chain(blobs.tables())
            .chain(packages.tables())
            .chain(state.tables())
            .chain(operators.tables())
    }

    /// Builds what follows from a row that has just been loaded.
    pub(super) fn index(&mut self, table: TableId, key: &[u8]) -> Result<(), Error> {
        match table {
            TableId::Nodes => self.nodes.index(table.decode_key(key)?),
            TableId::Workloads => self.workloads.index(table.decode_key(key)?),
            TableId::Instances => self.index_instance(table.decode_key(key)?)?,
            TableId::Volumes | TableId::Snapshots | TableId::LooseCopies => self.volumes.index(table, key)?,
            TableId::Retirements => self.retirements.index(table.decode_key(key)?),
            TableId::Jobs => self.jobs.index_job(table.decode_key(key)?)?,
            TableId::Claims => self.index_claim(table.decode_key(key)?)?,
            TableId::Blobs => self.blobs.index(table.decode_key(key)?),
            TableId::StateTotals => self.state.index(table.decode_key(key)?),
            _ => {}
        }
        Ok(())
    }

    fn index_instance(&mut self, fence: Fence) -> Result<(), Error> {
        let row = &self.instances[&fence];
        let has_template =
            |workload: &WorkloadRow| row.is_ended() || workload.templates.contains_key(&row.revision);
        if !self.nodes.contains_key(&row.node)
            || !self.workloads.get(&row.workload).is_some_and(|row| has_template(row))
        {
            return Err(
                ErrorCode::Damaged.with(format!("instance {fence} has lost its workload or its node"))
            );
        }
        if !row.is_ended() {
            self.reservations.add(row.node, self.workloads.reservation_of(row));
        }
        self.instances.index(fence);
        Ok(())
    }

    pub(super) fn index_claim(&mut self, fence: Fence) -> Result<(), Error> {
        self.jobs.index_claim(&self.nodes, fence)?;
        let claim = &self.jobs.claims()[&fence];
        self.reservations.add(claim.node, claim.assignment.reservation());
        Ok(())
    }

    pub fn is_founded(&self) -> bool {
        self.cluster.is_founded()
    }

    pub fn verify_audit(&self) -> Result<AuditCheck, Error> {
        self.audit.verify(self.cluster.id, &self.controllers.signers)
    }

    pub(crate) fn cluster_view(&self) -> ClusterView<'_> {
        ClusterView {
            cluster: &self.cluster,
            nodes: &self.nodes,
            controllers: &self.controllers,
            vault: &self.vault,
        }
    }

    pub(crate) fn volume_view(&self) -> VolumeView<'_> {
        VolumeView {
            cluster: &self.cluster,
            nodes: &self.nodes,
            workloads: &self.workloads,
            instances: &self.instances,
            secrets: &self.secrets,
            volumes: &self.volumes,
        }
    }

    pub(crate) fn trust_view(&self) -> TrustView<'_> {
        TrustView {
            core: self.cluster_view(),
            nodes: &self.nodes,
            trust: &self.trust,
            instances: &self.instances,
            retirements: &self.retirements,
        }
    }

    pub(crate) fn service_view(&self) -> ServiceView<'_> {
        ServiceView {
            core: self.cluster_view(),
            nodes: &self.nodes,
            workloads: &self.workloads,
            instances: &self.instances,
            jobs: &self.jobs,
            ingress: &self.ingress,
        }
    }

    pub(crate) fn owners(&self) -> Owners<'_> {
        Owners { nodes: &self.nodes, workloads: &self.workloads, instances: &self.instances }
    }

    pub(crate) fn blob_view(&self) -> BlobView<'_> {
        BlobView {
            controllers: &self.controllers,
            workloads: &self.workloads,
            jobs: &self.jobs,
            schedules: &self.schedules,
            blobs: &self.blobs,
        }
    }
}
