use super::diff::WorkloadDiff;
use futures::future::BoxFuture;
use moorline_kernel::api::{
    Applied, InstanceInfo, Request, RevisionInfo, WorkloadChange, WorkloadInfo, WorkloadState,
};
use moorline_kernel::base::{Error, ErrorCode};
use moorline_kernel::model::{AppVersion, ApplyTerms, Replicas, Spec};

use super::content::{Upload, Uploads};
use super::images::Pins;
use super::{Pauses, Plane, ask};
use crate::Workload;
use crate::mistakes::Mistakes;

/// A workload that has been applied.
#[derive(Clone, Debug)]
pub struct Deployment {
    plane: Plane,
    applied: Applied,
}

/// Workloads that have not been applied yet. Await it.
#[derive(Debug)]
#[must_use = "nothing happens until this is awaited"]
pub struct ApplyAll {
    plane: Plane,
    workloads: Vec<Workload>,
    force: bool,
    dry_run: bool,
    set: Option<String>,
    prune: bool,
}

impl Plane {
    /// Creates or updates a workload. One that equals the last one applied changes nothing, even after
    /// `scale`, `stop` or `rollback`, so an application can apply its workloads at every start. If the future is
    /// dropped while a package is still being sent or an image pulled, nothing is applied.
    ///
    /// What a later [version](crate::NodeBuilder::app_version) of the application has applied is left alone, with a warning. Fails
    /// with `conflict` if it [quotes](Workload::if_revision) another revision than the present one.
    pub async fn apply(&self, workload: Workload) -> Result<Deployment, Error> {
        let applied = self.apply_all([workload]).await?.pop();
        let applied = applied.ok_or_else(|| ErrorCode::Incompatible.with("the node's answer was empty"))?;
        Ok(Deployment { plane: self.clone(), applied })
    }

    /// Applies several workloads, all or none. It removes none, unless it is told to [`prune`](ApplyAll::prune).
    pub fn apply_all(&self, workloads: impl IntoIterator<Item = Workload>) -> ApplyAll {
        ApplyAll {
            plane: self.clone(),
            workloads: workloads.into_iter().collect(),
            force: false,
            dry_run: false,
            set: None,
            prune: false,
        }
    }

    /// A workload as it now stands, to change and apply again. It quotes its revision, so that applying it fails with
    /// `conflict` if somebody else has changed it meanwhile.
    pub async fn definition(&self, workload: &str) -> Result<Workload, Error> {
        let (spec, revision) = *ask!(self, Request::Definition(workload.parse()?), Definition)?;
        Ok(Workload::from_spec(spec).if_revision(revision))
    }

    /// An operator has none.
    pub(super) fn app_version(&self) -> Option<AppVersion> {
        self.own_node().map(|local| local.app_version.clone())
    }

    /// An application seldom looks at what applying returns. A command prints its warnings itself.
    pub(super) fn pass_on(&self, name: &str, warnings: &[String]) {
        for warning in warnings.iter().filter(|_| self.own_node().is_some()) {
            tracing::warn!("{name}: {warning}");
        }
    }

    /// Sets the number of replicas. The highest numbers go first.
    pub async fn scale(&self, workload: &str, replicas: u32) -> Result<(), Error> {
        self.order(Request::Scale { workload: workload.parse()?, replicas: Replicas::Count(replicas) }).await
    }

    /// Stops a workload's instances, and keeps the workload and its logs.
    pub async fn stop(&self, workload: &str) -> Result<(), Error> {
        self.order(Request::Stop { workload: workload.parse()? }).await
    }

    /// Starts a stopped workload, and any of its replicas that have finished.
    pub async fn start(&self, workload: &str) -> Result<(), Error> {
        self.order(Request::Start { workload: workload.parse()? }).await
    }

    /// Stops a workload and removes it, with its logs and caches.
    pub async fn unload(&self, workload: &str) -> Result<(), Error> {
        self.order(Request::Unload { workload: workload.parse()? }).await
    }

    /// Rolls a workload back to the revision before this one.
    pub async fn rollback(&self, workload: &str) -> Result<(), Error> {
        self.order(Request::Rollback { workload: workload.parse()? }).await
    }

    /// Replaces a workload's instances with equal ones, as an update would, and within its limits. Fails with `conflict` if it is
    /// stopped, or an update of it is held.
    pub async fn restart(&self, workload: &str) -> Result<(), Error> {
        self.order(Request::Restart { workload: workload.parse()?, replica: None }).await
    }

    /// Replaces one replica's instance, within the update limits.
    pub async fn restart_replica(&self, workload: &str, replica: u32) -> Result<(), Error> {
        self.order(Request::Restart { workload: workload.parse()?, replica: Some(replica) }).await
    }

    /// Lets an update go on past its [canaries](crate::Update::canary). Fails with `conflict` unless one waits for that.
    pub async fn promote(&self, workload: &str) -> Result<(), Error> {
        self.order(Request::Promote { workload: workload.parse()? }).await
    }

    /// A workload's last 16 revisions, oldest first.
    pub async fn history(&self, workload: &str) -> Result<Vec<RevisionInfo>, Error> {
        ask!(self, Request::History(workload.parse()?), History)
    }

    /// Every workload, by name.
    pub async fn workloads(&self) -> Result<Vec<WorkloadInfo>, Error> {
        ask!(self, Request::Workloads { only: None }, Workloads)
    }

    /// One workload.
    pub async fn workload(&self, workload: &str) -> Result<WorkloadInfo, Error> {
        let found = ask!(self, Request::Workloads { only: Some(workload.parse()?) }, Workloads)?.pop();
        found.ok_or_else(|| ErrorCode::NotFound.with(format!("there is no workload `{workload}`")))
    }

    /// The current instances of one workload or of all, with the replicas that wait for a host.
    pub async fn instances(&self, workload: Option<&str>) -> Result<Vec<InstanceInfo>, Error> {
        ask!(
            self,
            Request::Instances { workload: workload.map(str::parse).transpose()?, ended: false },
            Instances
        )
    }

    /// Like [`instances`](Self::instances), with the last three that have ended for each replica.
    pub async fn all_instances(&self, workload: Option<&str>) -> Result<Vec<InstanceInfo>, Error> {
        ask!(
            self,
            Request::Instances { workload: workload.map(str::parse).transpose()?, ended: true },
            Instances
        )
    }

    /// Waits until a workload is as it was asked to be: every replica ready and any rollout over, or,
    /// if it was stopped, every instance gone. An update that is held counts once its canaries are ready. Offline hosts are not waited for.
    ///
    /// Fails with `failed` if a replica fails for good, or the rollout is rolled back. Work that fits
    /// nowhere is waited for without end, so add a timeout. Dropping the future cancels nothing.
    pub async fn ready(&self, workload: &str) -> Result<WorkloadInfo, Error> {
        let mut pauses = Pauses::new();
        loop {
            let info = self.workload(workload).await?;
            match info.state {
                WorkloadState::Ready | WorkloadState::Held | WorkloadState::Stopped => return Ok(info),
                WorkloadState::Failed | WorkloadState::RolledBack => {
                    return Err(
                        ErrorCode::Failed.with(format!("`{workload}` failed: {}", info.reasons.join("; ")))
                    );
                }
                _ => pauses.next().await,
            }
        }
    }
}

impl Deployment {
    /// What applying it did.
    pub fn applied(&self) -> &Applied {
        &self.applied
    }

    /// Waits as [`Plane::ready`] does.
    pub async fn ready(&self) -> Result<WorkloadInfo, Error> {
        self.plane.ready(&self.applied.workload).await
    }

    /// The same, for at most this long. Then it fails with `timeout`, saying why the workload is not ready.
    pub async fn ready_within(&self, patience: std::time::Duration) -> Result<WorkloadInfo, Error> {
        if let Ok(ready) = tokio::time::timeout(patience, self.ready()).await {
            return ready;
        }
        let WorkloadInfo { name, ready, replicas, reasons, .. } =
            self.plane.workload(&self.applied.workload).await?;
        let reasons: String = reasons.iter().map(|reason| format!("; {reason}")).collect();
        Err(ErrorCode::Timeout.with(format!("`{name}` has {ready} of {replicas} replicas ready{reasons}")))
    }
}

impl ApplyAll {
    /// If `true`, applies even what equals the last one applied, undoing `scale`, `stop` and `rollback`.
    pub fn force(self, force: bool) -> Self {
        Self { force, ..self }
    }

    /// If `true`, only reports what would change, and where the replicas would go. An image is still pulled, for its size.
    pub fn dry_run(self, dry_run: bool) -> Self {
        Self { dry_run, ..self }
    }

    /// Makes them members of the set with this name, such as the path of their folder.
    pub fn set(self, name: impl Into<String>) -> Self {
        Self { set: Some(name.into()), ..self }
    }

    /// If `true`, also unloads the workloads that were last applied in this [`set`](Self::set), and that it no longer has. Their
    /// volumes stay. Fails with `invalid` without a set, or without any workload.
    pub fn prune(self, prune: bool) -> Self {
        Self { prune, ..self }
    }

    /// Changes nothing, and says for each workload which of its keys applying would change. An image is still pulled.
    pub async fn diff(self) -> Result<Vec<WorkloadDiff>, Error> {
        let (plane, force) = (self.plane.clone(), self.force);
        let (specs, terms, _) = self.prepare().await?;
        let applied =
            ask!(plane, Request::Apply { specs: specs.clone(), force, dry_run: true, terms }, Applied)?;
        let mut specs = specs.into_iter();
        let mut diffs = Vec::new();
        for one in applied {
            let live = match one.change {
                WorkloadChange::Updated => Some(plane.definition(&one.workload).await?),
                _ => None,
            };
            diffs.push(WorkloadDiff::between(one, live, specs.next().map(Workload::from_spec)));
        }
        Ok(diffs)
    }

    /// Pins the images, and finds the mistakes.
    async fn prepare(mut self) -> Result<(Vec<Spec>, Option<ApplyTerms>, Uploads), Error> {
        let mut mistakes = Mistakes::default();
        let packages = self.workloads.iter().filter_map(|workload| workload.package.as_ref());
        let mut uploads: Uploads =
            packages.map(|package| (package.reference.blob, Upload::file(package.path.clone()))).collect();
        if self.workloads.iter().any(|workload| workload.spec.template.container().is_some()) {
            Box::pin(Pins::new(&self.plane).pin_workloads(&mut self.workloads, &mut uploads)).await?;
        }
        let quoted = |workload: &Workload| Some((workload.spec.name.clone(), workload.revision?));
        let terms = ApplyTerms {
            app_version: self.plane.app_version(),
            revisions: self.workloads.iter().filter_map(quoted).collect(),
            set: self.set,
            prune: self.prune.then_some(true),
        };
        let specs =
            self.workloads.into_iter().filter_map(|workload| mistakes.note(workload.into_spec())).collect();
        mistakes
            .check()
            .map(|()| (specs, Some(terms).filter(|terms| *terms != ApplyTerms::default()), uploads))
    }
}

impl IntoFuture for ApplyAll {
    type Output = Result<Vec<Applied>, Error>;
    type IntoFuture = BoxFuture<'static, Self::Output>;

    fn into_future(self) -> Self::IntoFuture {
        Box::pin(async move {
            let (plane, force, dry_run) = (self.plane.clone(), self.force, self.dry_run);
            let (specs, terms, uploads) = self.prepare().await?;
            if !dry_run {
                plane.replicate_blobs(&uploads).await?;
            }
            let applied = ask!(plane, Request::Apply { specs, force, dry_run, terms }, Applied)?;
            for one in applied.iter().filter(|_| !dry_run) {
                plane.pass_on(&one.workload, &one.warnings);
            }
            Ok(applied)
        })
    }
}
