use moorline::{
    ActorType, BeforeUpdate, Check, ConfigFile, Error, Isolation, RestartPolicy, Signal, Strategy, Tier,
    Update, Workload,
};
use moorline_kernel::model::Spec;
use serde::{Deserialize, Serialize};

use super::Conduct;

/// A workload, in the few terms that scenarios vary. Fields left out of a file take their defaults.
#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize)]
#[serde(default, deny_unknown_fields)]
#[non_exhaustive]
pub struct Deployment {
    /// Its name. Hosts with odd numbers refuse one called `picky`.
    pub name: String,
    /// Changing it starts a rollout.
    pub version: u32,
    /// Ignored under `every_host`.
    pub replicas: u32,
    /// One replica on each host.
    pub every_host: bool,
    /// A task instead of a process.
    pub task: bool,
    /// If not 0, it is exclusive, with this lease.
    pub lease_s: u32,
    /// If not 0, its own `move_after`.
    pub move_after_s: u32,
    /// Reserved cores, of a host's four.
    pub cpu: u32,
    /// Thousandths of one GPU or, in thousands, whole devices.
    pub gpu: u32,
    /// Its priority.
    pub priority: i32,
    /// It may preempt.
    pub preempt: bool,
    /// It may not be preempted.
    pub protected: bool,
    /// It packs.
    pub pack: bool,
    /// It spreads over zones, in one group with the others that do.
    pub grouped: bool,
    /// If not empty, the workload that it must be together with.
    pub with: String,
    /// If not empty, the workload that it must be apart from.
    pub apart: String,
    /// It prefers, and so may use, reserved hosts.
    pub reserved: bool,
    /// If not 0, a fixed port.
    pub port: u16,
    /// It has a port that its host picks.
    pub serves: bool,
    /// If not empty, the workload that it connects to.
    pub calls: String,
    /// If not empty, the secret that it names.
    pub secret: String,
    /// If not empty, its volume.
    pub volume: String,
    /// If not empty, its package, as for a [`Batch`](crate::Batch).
    pub package: String,
    /// It needs the tier `pinned`.
    pub pinned: bool,
    /// If not empty, the zone that it needs: `a` (even hosts) or `b`.
    pub zone: String,
    /// It has readiness and liveness checks.
    pub checked: bool,
    /// If not 0, its `max_surge`.
    pub surge: u32,
    /// Its `max_unavailable`.
    pub unavailable: u32,
    /// If not empty, its `isolation`. `h1` refuses `none`, and `h3` cannot enforce `strict`.
    pub isolation: String,
    /// If not 0, the version of a config file that changes by a signal, and lists the backends of what it calls.
    pub config: u32,
    /// What its instances do.
    pub behaviour: Behaviour,
    /// If not 0, the version of the application that applies it.
    pub app: u32,
    /// If not 0, it runs actors in so many shards, and `replicas` and `task` are ignored.
    pub shards: u32,
    /// If not 0, its `update.canary`.
    pub canary: u32,
    /// If not 0, a process has a job in `update.before`, which takes so long.
    pub before_ms: u32,
    /// How that job ends.
    pub before: Conduct,
    /// If not empty, the workload that it starts after.
    pub after: String,
    /// When its instances are started again, if not always.
    pub restart: Option<RestartPolicy>,
    /// Its replicas never leave a silent host.
    pub stays: bool,
}

impl Deployment {
    pub(crate) fn spec(&self) -> Result<Spec, Error> {
        if !self.isolation.is_empty() {
            self.isolation.parse::<Isolation>()?;
        }
        let mut spec = self.workload().into_spec()?;
        if !self.task {
            super::set_code(spec.template_mut(), &self.package);
        }
        Ok(spec)
    }

    fn config_file(&self) -> ConfigFile {
        let lists = !self.calls.is_empty() && self.isolation != "strict";
        let backends = if lists { format!("{{{{backend.{}}}}}", self.calls) } else { String::new() };
        ConfigFile::text(format!("{}\n{backends}", self.config)).template().on_change(Signal::Hup)
    }

    fn with_a_job_before(&self, workload: Workload) -> Workload {
        let conduct = serde_json::json!(self.before);
        workload
            .env("SIM_JOB", conduct.as_str().unwrap_or_default())
            .env("SIM_MS", self.before_ms.to_string())
            .before_update(BeforeUpdate::command(["sim"]))
    }

    fn workload(&self) -> Workload {
        let seconds = |seconds: u32| std::time::Duration::from_secs(seconds.into());
        let behaviour = serde_json::json!(self.behaviour).as_str().unwrap_or_default().to_owned();
        let mut update = Update::default().max_unavailable(self.unavailable).deadline(seconds(20));
        if self.surge > 0 {
            update = update.max_surge(self.surge);
        }
        if self.canary > 0 {
            update = update.canary(self.canary);
        }
        let base = if self.shards > 0 {
            Workload::actors(ActorType::<(), ()>::new("sim")).named(&self.name)
        } else if self.task {
            Workload::task("sim").named(&self.name)
        } else {
            Workload::process(&self.name, ["sim"])
        };
        let base =
            base.env("SIM", behaviour).env("VERSION", self.version.to_string()).replicas(self.replicas);
        let options: [(bool, &dyn Fn(Workload) -> Workload); 22] = [
            (self.before_ms > 0, &|w| self.with_a_job_before(w)),
            (!self.after.is_empty(), &|w| w.after(&self.after)),
            (self.shards > 0, &|w| w.shards(self.shards)),
            (!self.isolation.is_empty(), &|w| w.isolation(self.isolation.parse().unwrap_or_default())),
            (self.config > 0, &|w| w.file("app.conf", self.config_file())),
            (!self.volume.is_empty(), &|w| w.volume(&self.volume)),
            (!self.secret.is_empty(), &|w| w.secret("SECRET", &self.secret)),
            (self.serves, &|w| w.port("api", None)),
            (!self.calls.is_empty(), &|w| w.connects_to(&self.calls)),
            (self.every_host, &Workload::every_host),
            (self.lease_s > 0, &|w| w.exclusive().lease(seconds(self.lease_s))),
            (self.move_after_s > 0, &|w| w.move_after(seconds(self.move_after_s))),
            (self.stays, &|w| w.move_after(None)),
            (self.port > 0, &|w| w.port("main", self.port)),
            (self.pinned, &|w| w.min_tier(Tier::Pinned)),
            (!self.zone.is_empty(), &|w| w.require(&format!("zone == {}", self.zone))),
            (self.pack, &|w| w.strategy(Strategy::Pack)),
            (self.grouped, &|w| w.spread("zone").spread_group("all")),
            (!self.with.is_empty(), &|w| w.together_with(&self.with)),
            (!self.apart.is_empty(), &|w| w.apart_from(&self.apart)),
            (self.reserved, &|w| w.prefer("reserved exists")),
            (self.checked, &|w| w.readiness(Check::tcp("1")).liveness(Check::tcp("1"))),
        ];
        let base = base
            .cpu(self.cpu.into())
            .gpu(f64::from(self.gpu) / 1000.0)
            .priority(self.priority)
            .preempt(self.preempt)
            .preemptible(!self.protected)
            .stop_grace(seconds(3))
            .backoff(seconds(1) / 2, seconds(8))
            .update(update);
        let base = self.restart.into_iter().fold(base, Workload::restart);
        options.into_iter().fold(base, |workload, (on, option)| if on { option(workload) } else { workload })
    }
}

/// How a simulated instance behaves. A workload chooses by setting its variable `SIM`.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, Serialize, Deserialize)]
#[serde(rename_all = "kebab-case")]
#[non_exhaustive]
pub enum Behaviour {
    /// It runs until it is stopped, and passes checks from 300 ms on.
    #[default]
    Good,
    /// It exits with code 1 after 200 ms.
    Crash,
    /// It exits with code 1 after 5 s.
    CrashLate,
    /// It exits with code 0 after 1 s.
    Finish,
    /// It runs, and fails every check.
    Hang,
}
