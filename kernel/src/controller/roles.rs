//! What a remote operator may ask. [`Request::needs`] gives the least role for each request. A `deploy` operator must
//! also keep to its prefix, and to work that is confined.

use std::fmt::Display;

use crate::api::{
    BlobRequest, CutoverRequest, ImageRequest, JobRequest, OperatorRequest, Permission, Request,
    ScheduleRequest, SecretRequest, SnapshotRequest, StateRequest, VolumeRequest,
};
use crate::base::{Error, ErrorCode, Name, NodeId};
use crate::features::operators::Grant;
use crate::ledger::Ledger;
use crate::model::{Isolation, JobKind, OperatorRole, Priority, Spec, Submittable, Template, Tier};

type Verdict = Result<(), Error>;

/// Returns whom the audit log is to name.
pub(super) fn authorize(
    ledger: &Ledger,
    now_ms: u64,
    key: NodeId,
    request: &Request,
) -> Result<String, Error> {
    let grant = ledger.operators.grant(key, now_ms)?;
    let rules = Rules { ledger, grant };
    match (grant.role, request.needs().permission) {
        (OperatorRole::Admin, _) => {}
        (OperatorRole::Read, Permission::Operate) => {
            rules.refuse("do that, which takes the role `deploy`")?
        }
        (_, Permission::Administer) => rules.refuse("do that, which takes the role `admin`")?,
        (OperatorRole::Read | OperatorRole::Deploy, _) => rules.check(request)?,
    }
    Ok(format!("operator {}", grant.name))
}

struct Rules<'a> {
    ledger: &'a Ledger,
    grant: &'a Grant,
}

impl Rules<'_> {
    /// A request that is not named here is refused.
    fn check(&self, request: &Request) -> Verdict {
        use {
            JobRequest as Job, ScheduleRequest as Schedule, SnapshotRequest as Snapshot,
            VolumeRequest as Volume,
        };
        let ledger = self.ledger;
        match request {
            Request::Stale(request) => self.check(request),
            Request::Apply { specs, terms, .. } => {
                let members = terms
                    .iter()
                    .flat_map(|terms| &terms.set)
                    .flat_map(|set| ledger.workloads.members_of(set));
                self.names(members)?;
                specs.iter().try_for_each(|spec| self.workload(spec))
            }
            Request::Rollback { workload } => {
                self.may_change(workload)?;
                let back = ledger
                    .workloads
                    .previous(workload)
                    .map(|revision| &ledger.workloads[workload].templates[&revision]);
                back.map_or(Ok(()), |template| {
                    self.confined(template).and(self.not_lowered(workload, template))
                })
            }
            Request::Exec(order) => {
                ledger.instances.get(&order.fence).filter(|row| !row.is_ended()).map_or(Ok(()), |row| {
                    let template = ledger.workloads.template_of(row);
                    self.may_change(&row.workload)?;
                    self.confined(template)?;
                    self.references(template)
                })
            }
            Request::Definition(name)
            | Request::Scale { workload: name, .. }
            | Request::Stop { workload: name }
            | Request::Start { workload: name }
            | Request::Unload { workload: name }
            | Request::Restart { workload: name, .. }
            | Request::Promote { workload: name }
            | Request::Rebalance { only: Some(name), .. }
            | Request::MayReach(name)
            | Request::MayExport(name)
            | Request::State(StateRequest::Remove(name))
            | Request::Schedule(
                Schedule::SetPaused { name, .. } | Schedule::Run(name) | Schedule::Remove(name),
            )
            | Request::Snapshot(
                Snapshot::Take { name, .. } | Snapshot::Schedule { name, .. } | Snapshot::Remove { name, .. },
            )
            | Request::Volume(
                Volume::Create { name, path: None, .. }
                | Volume::Remove { name, .. }
                | Volume::Reclaim { name, .. }
                | Volume::Import { name, .. }
                | Volume::Restore { name, .. },
            ) => self.names([name]),
            Request::Volume(Volume::Move { names, .. }) => self.names(names),
            Request::Volume(Volume::Create { path: Some(_), .. }) => self.refuse("adopt a host's directory"),
            Request::MayImport(copy) => {
                self.names(ledger.volumes.iter().filter(|(_, row)| row.id == *copy).map(|(name, _)| name))
            }
            Request::Rebalance { only: None, .. } if self.grant.prefix.is_some() => {
                self.refuse("move all workloads; name one")
            }
            Request::Secret(SecretRequest::Set(secrets)) => {
                self.names(secrets.iter().map(|secret| &secret.name))
            }
            Request::Secret(SecretRequest::Remove { name, .. }) => self.names([name]),
            Request::Image(ImageRequest::MayPull { secret }) => self.names(secret),
            Request::Job(Job::Submit(batch)) => batch.iter().try_for_each(|one| self.job(&one.kind)),
            Request::Job(Job::Cancel(id)) => {
                self.names(ledger.jobs.get(id).map(|row| &ledger.jobs.kinds()[&row.kind].name))
            }
            Request::Schedule(Schedule::Apply { specs, .. }) => {
                specs.iter().try_for_each(|spec| self.job(&spec.kind))
            }
            // A cutover can adopt directories, and spans whatever it is told to.
            Request::Cutover(
                CutoverRequest::Edit { .. } | CutoverRequest::Start { .. } | CutoverRequest::Delete(_),
            ) => self.refuse("change a cutover, which takes the role `admin`"),
            Request::State(StateRequest::Read { .. } | StateRequest::Write { .. })
            | Request::Blob(
                BlobRequest::MayRead { .. } | BlobRequest::MayShare { .. } | BlobRequest::Sharers { .. },
            ) => self.refuse("ask what only a host asks"),
            // These name nothing.
            Request::Rebalance { only: None, .. }
            | Request::Blob(BlobRequest::Stock(_))
            | Request::Image(ImageRequest::Find(_) | ImageRequest::Layers(_) | ImageRequest::Architectures)
            | Request::Operator(OperatorRequest::Login(_)) => Ok(()),
            // What any role may see of these, it may see whatever its name. The rest of them takes `admin`.
            Request::Peers
            | Request::Nodes
            | Request::Node { .. }
            | Request::Addresses(_)
            | Request::Resolve { .. }
            | Request::Ingress
            | Request::Timing
            | Request::Explain { .. }
            | Request::Workloads { .. }
            | Request::Instances { .. }
            | Request::History(_)
            | Request::Logs { .. }
            | Request::Audit { .. }
            | Request::VerifyAudit
            | Request::Controllers
            | Request::Joined
            | Request::ThisNode
            | Request::Admission(_)
            | Request::Package(_)
            | Request::Operator(
                OperatorRequest::List | OperatorRequest::Whoami | OperatorRequest::Contacts,
            )
            | Request::Secret(SecretRequest::List | SecretRequest::Show(_) | SecretRequest::DataKey)
            | Request::Volume(Volume::List { .. } | Volume::Removed)
            | Request::Snapshot(Snapshot::List { .. })
            | Request::Cutover(CutoverRequest::List { .. })
            | Request::Job(
                Job::Show(_)
                | Job::Await(_)
                | Job::List { .. }
                | Job::Waiting
                | Job::Logs { .. }
                | Job::Queue,
            )
            | Request::Schedule(Schedule::List { .. })
            | Request::State(StateRequest::List)
            | Request::Image(ImageRequest::List)
                if request.needs().permission == Permission::View =>
            {
                Ok(())
            }
            _ => self.refuse("do that, which takes the role `admin`"),
        }
    }

    fn workload(&self, spec: &Spec) -> Verdict {
        self.may_change(&spec.name)?;
        self.not_lowered(&spec.name, &spec.template)?;
        let before = self.ledger.workloads.loaded(&spec.name).ok().map(|row| &row.template().volumes);
        let is_adopted =
            |name: &&Name| self.ledger.volumes.get(*name).is_some_and(|row| row.path().is_some());
        match spec
            .template
            .volumes
            .iter()
            .filter(is_adopted)
            .find(|name| before.is_none_or(|had| !had.contains(*name)))
        {
            Some(name) => {
                self.refuse(format_args!("give work the volume `{name}`, which is a host's own directory"))
            }
            None => self.work(&spec.template, spec.priority),
        }
    }

    fn job(&self, kind: &JobKind) -> Verdict {
        self.names([&kind.name])?;
        self.work(&kind.template, kind.priority)
    }

    fn work(&self, template: &Template, priority: Priority) -> Verdict {
        if priority.preempt && self.grant.prefix.is_some() {
            return self.refuse("set `preempt`, which stops the work of others");
        }
        let confines_more = |host: &crate::cluster::NodeRow| {
            host.tier > Tier::Discovered
                && host.facts.as_ref().is_some_and(|facts| facts.isolation().default == Isolation::Strict)
        };
        if template.isolation() == Some(Isolation::Standard) && self.ledger.nodes.values().any(confines_more)
        {
            return self.refuse(
                "lower `isolation` to `standard`, since a host's own level is `strict`; leave the key out",
            );
        }
        self.confined(template)?;
        self.references(template)
    }

    fn confined(&self, template: &Template) -> Verdict {
        let confinement = &template.process().confinement;
        if template.isolation() == Some(Isolation::None) {
            self.refuse("use work whose `isolation` is `none`")
        } else if confinement.user.is_some()
            || template.container().is_some_and(|container| container.user.is_some())
        {
            self.refuse("use work that chooses its `user`")
        } else if !confinement.writable.is_empty() {
            self.refuse("use work with `writable` paths of the host's")
        } else if !confinement.capabilities.is_empty() {
            self.refuse("use work with `capabilities`")
        } else {
            Ok(())
        }
    }

    fn not_lowered(&self, name: &Name, template: &Template) -> Verdict {
        let strict = Some(Isolation::Strict);
        match self.ledger.workloads.loaded(name) {
            Ok(row) if row.template().isolation() == strict && template.isolation() != strict => {
                self.refuse(format_args!("lower the `isolation` of `{name}`, which is `strict`"))
            }
            _ => Ok(()),
        }
    }

    /// All that the work can read, reach, start or keep off a host.
    fn references(&self, template: &Template) -> Verdict {
        let submitted = template
            .may_submit
            .iter()
            .flatten()
            .map(|(Submittable::Named(name) | Submittable::Process(name))| name);
        self.names(template.secret_names())?;
        self.names(&template.volumes)?;
        self.names(template.connects_to.iter().map(|target| &target.workload))?;
        self.names(template.placement.apart_from.iter().chain(&template.placement.spread_group))?;
        self.names(submitted)
    }

    /// Whoever decides what the ingress runs reaches every workload.
    fn may_change(&self, workload: &Name) -> Verdict {
        if self.grant.prefix.is_some() && self.ledger.ingress.is(workload) {
            return self.refuse(format_args!("change what `{workload}` runs, since that is the ingress"));
        }
        self.names([workload])
    }

    fn names(&self, names: impl IntoIterator<Item: Display>) -> Verdict {
        let Some(prefix) = &self.grant.prefix else { return Ok(()) };
        match names.into_iter().map(|name| name.to_string()).find(|name| !name.starts_with(&**prefix)) {
            Some(name) => {
                self.refuse(format_args!("use the name `{name}`, which does not begin with `{prefix}`"))
            }
            None => Ok(()),
        }
    }

    fn refuse(&self, what: impl Display) -> Verdict {
        let Grant { name, role, .. } = self.grant;
        Err(ErrorCode::Forbidden.with(format!("`{name}` has the role `{role}`, and may not {what}")))
    }
}
