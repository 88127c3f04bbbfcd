//! What makes a workload or a timing unusable, and how that is said.

mod container;
mod problems;

use std::collections::BTreeSet;
use std::time::Duration;

use self::problems::Problems;
use super::{
    Check, Confinement, Facts, GpuAsk, Isolation, MoveAfter, Placeholder, Placement, Probe, ProcessSettings,
    Replicas, RuntimeKind, Spec, Target, Template, Timing,
};
use crate::base::{Error, ErrorCode, Name, clip};
use crate::limits;

impl Spec {
    pub fn validate(&self) -> Result<(), Error> {
        let problems = self.problems();
        if problems.is_empty() {
            self.template.check_image()?;
            return self.template.package.as_ref().map_or(Ok(()), |package| package.check());
        }
        let lines: Vec<_> =
            problems.iter().map(|(_, why)| format!("workload `{}`: {why}", self.name)).collect();
        Err(ErrorCode::Invalid.with(lines.join("\n")))
    }

    /// Everything that is wrong, each with the key of the workload file that it concerns.
    pub fn problems(&self) -> Vec<(&'static str, String)> {
        let mut found = Problems::default();
        let many = matches!(self.replicas, Replicas::Count(count) if count > limits::REPLICAS);
        found.flag(many, "replicas", format_args!("there can be at most {} replicas", limits::REPLICAS));
        if let Some(MoveAfter::Silence(silence)) = self.move_after {
            found.duration("move_after", silence, Timing::SHORTEST);
        }
        let stuck = self.update.max_surge == Some(0) && self.update.max_unavailable == 0;
        found.flag(stuck, "update", "max_surge and max_unavailable cannot both be 0");
        found.duration("update.min_ready", self.update.min_ready, Duration::ZERO);
        found.duration("update.deadline", self.update.deadline, self.update.min_ready.max(Timing::SHORTEST));
        let several = !matches!(self.replicas, Replicas::Count(0 | 1));
        found.flag(
            several && !self.template.volumes.is_empty(),
            "volumes",
            "a volume has one writer, so its workload has one replica",
        );
        let Template { runtime, exclusive, lease, .. } = &*self.template;
        found.flag(
            lease.is_some() && !exclusive && self.template.shards.is_none(),
            "lease",
            "a lease needs `exclusive = true`",
        );
        found.flag(matches!(runtime, RuntimeKind::Handler(..)), "type", "only a job has a `type`");
        found.flag(self.template.is_job(), "resources", "that resource is Moorline's own");
        self.template.check(&mut found);
        self.check_placement(&mut found);
        self.check_shards(&mut found);
        self.check_gates(&mut found);
        found.0
    }

    fn check_gates(&self, found: &mut Problems) {
        found.flag(self.update.canary == Some(0), "update", "`canary` is at least 1");
        if let Some(after) = &self.after {
            found.flag(after.contains(&self.name), "after", "a workload cannot start `after` itself");
            let why = format_args!("`after` names 1 to {} workloads", limits::ITEMS);
            found.flag(!(1..=limits::ITEMS).contains(&after.len()), "after", why);
        }
        // The job has the workload's own mistakes too.
        if let Some(before) = self.before.as_ref().filter(|_| found.0.is_empty()) {
            for why in before.problems(self) {
                found.flag(true, "update", format_args!("in the job of `update.before`, {why}"));
            }
        }
    }

    fn check_shards(&self, found: &mut Problems) {
        let template = &self.template;
        let Some(shards) = template.shards else { return };
        let has_actors = matches!(template.runtime, RuntimeKind::Task(..))
            && template.ports.contains_key(Template::ACTOR_PORT);
        if !has_actors {
            return found.flag(true, "shards", "only `actors` have shards");
        }
        found.flag(
            !(1..=limits::SHARDS).contains(&shards),
            "shards",
            format_args!("there are 1 to {} shards", limits::SHARDS),
        );
        found.flag(
            self.replicas != Replicas::Count(shards),
            "replicas",
            "actors have one replica for each shard; set `shards` instead",
        );
        found.flag(!template.exclusive, "exclusive", "a shard is always exclusive");
        found.flag(template.is_finite(), "restart", "a shard is always restarted");
    }

    fn check_placement(&self, found: &mut Problems) {
        let Placement { together_with, apart_from, spread, .. } = &self.template.placement;
        let mut flag = |wrong, why| found.flag(wrong, "placement", why);
        flag(
            together_with.contains(&self.name),
            "a workload cannot be `together_with` itself; use strategy = \"pack\"",
        );
        flag(
            together_with.iter().any(|w| apart_from.contains(w)),
            "a workload is in both `together_with` and `apart_from`",
        );
        let everywhere = self.replicas == Replicas::EveryHost;
        flag(everywhere && !together_with.is_empty(), "an every-host workload cannot use `together_with`");
        let is_key = |key: &String| !key.is_empty() && key.chars().all(Facts::is_key_char);
        flag(!spread.iter().all(is_key), "`spread` must be the key of one label or fact, such as \"zone\"");
    }
}

impl Template {
    pub(super) fn check_image(&self) -> Result<(), Error> {
        self.container().map_or(Ok(()), |container| container.check_image(self))
    }

    /// As [`Spec::problems`], for a job.
    pub fn job_problems(&self) -> Vec<(&'static str, String)> {
        let mut found = Problems::default();
        let Placement { spread, spread_group, .. } = &self.placement;
        found.flag(
            !self.volumes.is_empty(),
            "volumes",
            "a job cannot have a volume; give it an input, or use MOORLINE_CACHE",
        );
        found.flag(
            self.exclusive,
            "exclusive",
            "a job cannot be exclusive; have outside systems check its fence",
        );
        found.flag(self.shards.is_some(), "shards", "a job has no shards");
        found.flag(
            self.readiness.is_some(),
            "readiness",
            "a job is never ready; use `liveness`, or a `timeout`",
        );
        found.flag(
            spread.is_some() || spread_group.is_some(),
            "placement",
            "a job has no replicas to spread",
        );
        self.check(&mut found);
        found.0
    }

    fn check(&self, found: &mut Problems) {
        let process = self.runtime == RuntimeKind::Process;
        found.flag(
            self.precedes_update.is_some(),
            "name",
            "only the cluster makes the job of `update.before`",
        );
        found.flag(!process && self.package.is_some(), "package", "a package runs as a process");
        found.flag(
            process
                && ((self.package.is_none() && self.container().is_none()) || self.process().own_command)
                && self.args.first().is_none_or(String::is_empty),
            "command",
            "the command is empty",
        );
        for (key, text) in
            self.args.iter().map(|a| ("command", a)).chain(self.env.values().map(|v| ("env", v)))
        {
            found.flag(text.contains('\0'), key, "text cannot hold a NUL character");
            self.check_placeholders(key, text, found);
        }
        self.check_process(found);
        for key in self.env.keys() {
            let bad = key.is_empty() || key.contains(['=', '\0']) || key.starts_with("MOORLINE_");
            found.flag(bad, "env", format_args!("a variable cannot be called `{}`", clip(key, 80)));
        }
        let why = "`CUDA_VISIBLE_DEVICES` is set for each instance; ask for `gpu` under [resources] instead";
        found.flag(self.env.contains_key(Template::DEVICES), "env", why);
        let own_key = self.resources.custom.keys().any(|name| matches!(&**name, "cpu" | "memory" | "gpu"));
        found.flag(own_key, "resources", "`cpu`, `memory` and `gpu` go beside `custom`, not in it");
        for gpu in self.gpu.iter() {
            gpu.check(found);
        }
        let fixed: BTreeSet<u16> = self.fixed_ports().collect();
        let clash = fixed.contains(&0) || fixed.len() < self.fixed_ports().count();
        found.flag(clash, "ports", "each port needs its own number from 1 to 65535, or \"auto\"");
        self.check_targets(found);
        self.check_secrets(found);
        let submittable = self.may_submit.as_ref().is_none_or(|all| (1..=limits::ITEMS).contains(&all.len()));
        found.flag(
            !submittable,
            "may_submit",
            format_args!("`may_submit` names 1 to {} jobs", limits::ITEMS),
        );
        let is_json = |text: &String| serde_json::from_str::<serde_json::Value>(text).is_ok();
        found.flag(
            !self.config.iter().all(is_json),
            "config",
            "`config` must be JSON, at most 128 levels deep",
        );
        self.check_volumes(found);
        let Placement { require, prefer, .. } = &self.placement;
        let items = self
            .ports
            .len()
            .saturating_add(self.connects_to.len())
            .max(self.resources.custom.len())
            .max(require.len() + prefer.len() + self.placement.names().count());
        let why = format_args!(
            "there can be at most {} ports and targets, resources, and rules each",
            limits::ITEMS
        );
        found.flag(items > limits::ITEMS, "name", why);
        let why = format_args!("its text is larger than {} KiB", limits::TEMPLATE_BYTES >> 10);
        found.flag(self.weight() > limits::TEMPLATE_BYTES, "name", why);
        if let Some(limit) = self.memory_limit {
            found.flag(!process, "limits", "only a process can have a memory limit");
            found.flag(limit < 1 << 20, "limits", "a memory limit must be at least 1MiB");
        }
        if let Some(lease) = self.lease {
            found.duration("lease", lease, Timing::SHORTEST);
        }
        found.duration("stop_grace", self.stop_grace, Duration::ZERO);
        found.duration("restart.backoff", self.restart.backoff, Duration::from_millis(10));
        found.duration("restart.max_backoff", self.restart.max_backoff, self.restart.backoff);
        for (key, check) in [("readiness", &self.readiness), ("liveness", &self.liveness)] {
            if let Some(check) = check {
                self.check_check(key, check, found);
            }
        }
    }

    fn check_volumes(&self, found: &mut Problems) {
        let why = format_args!("a workload names at most {} volumes", limits::VOLUMES_PER_WORKLOAD);
        found.flag(self.volumes.len() > limits::VOLUMES_PER_WORKLOAD, "volumes", why);
        let variables: BTreeSet<_> = self.volumes.iter().map(Name::as_variable).collect();
        found.flag(
            variables.len() < self.volumes.len(),
            "volumes",
            "two volumes would share one MOORLINE_VOLUME_ variable",
        );
    }

    fn check_placeholders(&self, key: &'static str, text: &str, found: &mut Problems) {
        for placeholder in Placeholder::all_in(text) {
            let (kind, name, place) = match placeholder {
                Placeholder::Port(port)
                    if !self.ports.contains_key(port)
                        && self.local_proxies().all(|(proxy, _)| *proxy != *port) =>
                {
                    let is_proxy = port.starts_with(Target::PROXY_PREFIX);
                    (
                        "port",
                        port,
                        if is_proxy {
                            "no target of a process in `connects_to`"
                        } else {
                            "no port in `ports`"
                        },
                    )
                }
                Placeholder::Volume(volume) if !self.volumes.contains(volume) => {
                    ("volume", volume, "nothing in `volumes`")
                }
                Placeholder::Secret(name) if key == "files" && self.secret_variable(name).is_none() => {
                    ("secret", name, "nothing in `secrets`")
                }
                Placeholder::Backend(name)
                    if key == "files"
                        && !name.parse().is_ok_and(|target: Target| {
                            self.connects_to.iter().any(|own| own.workload == target.workload)
                        }) =>
                {
                    ("backend", name, "nothing in `connects_to`")
                }
                Placeholder::Secret(_) | Placeholder::Backend(_)
                    if key != "files" && self.process.is_some() =>
                {
                    let why = "secrets and backends expand only in `files`, with `template = true`; for a variable, see `secrets`";
                    found.flag(true, key, why);
                    continue;
                }
                Placeholder::Package if self.package.is_none() && self.process.is_some() => {
                    found.flag(true, key, "`{{package}}` needs a `package`");
                    continue;
                }
                _ => continue,
            };
            found.flag(true, key, format_args!("`{{{{{kind}.{}}}}}` names {place}", clip(name, 80)));
        }
    }

    fn check_process(&self, found: &mut Problems) {
        let Some(settings) = self.process.as_deref() else { return };
        let why = "only a process has `isolation`, `user`, `writable`, `capabilities`, `stop_signal`, `files` and limits";
        found.flag(
            self.runtime != RuntimeKind::Process && *settings != ProcessSettings::default(),
            "name",
            why,
        );
        settings.check(found);
        if let Some(container) = &settings.container {
            container.check(self, found);
        }
        for file in settings.files.values().filter(|file| file.template) {
            self.check_placeholders("files", &file.text, found);
        }
        let why = "a `strict` process cannot reach backends by their addresses; use `{{port.to.NAME}}`";
        found.flag(
            self.isolation() == Some(Isolation::Strict) && !self.listed_backends().is_empty(),
            "files",
            why,
        );
    }

    fn check_secrets(&self, found: &mut Problems) {
        let why = format_args!("a workload names at most {} secrets", limits::SECRETS_AT_ONCE);
        found.flag(self.secrets.len() > limits::SECRETS_AT_ONCE, "secrets", why);
        for key in self.secrets.keys() {
            // It may become a file's name too.
            let plain = key.len() <= 128 && key.bytes().all(|b| b.is_ascii_alphanumeric() || b == b'_');
            let why = match () {
                _ if key.is_empty() || !plain => "use up to 128 letters, digits or `_`",
                _ if key.starts_with("MOORLINE_") || key == Template::DEVICES => "Moorline sets that one",
                _ if self.env.contains_key(key) => "`env` sets it too",
                _ => continue,
            };
            found.flag(
                true,
                "secrets",
                format_args!("a secret's variable cannot be `{}`: {why}", clip(key, 80)),
            );
        }
    }

    fn check_targets(&self, found: &mut Problems) {
        let reserved = self.ports.keys().any(|name| name.starts_with(Target::PROXY_PREFIX));
        found.flag(reserved, "ports", "a port's name cannot start with `to.`, which is for `connects_to`");
        let variable = Name::as_variable;
        let mut taken: BTreeSet<_> = self.ports.keys().map(variable).collect();
        for (proxy, target) in self.local_proxies() {
            let Some(target) = target else {
                found.flag(
                    !taken.insert(variable(&proxy)),
                    "ports",
                    format_args!("`{proxy}` is Moorline's own port"),
                );
                continue;
            };
            found.flag(
                *proxy != target.proxy(),
                "connects_to",
                format_args!("`{target}` is longer than 60 characters"),
            );
            let why =
                format_args!("`{target}` would share MOORLINE_PORT_{} with another port", variable(&proxy));
            found.flag(!taken.insert(variable(&proxy)), "connects_to", why);
        }
    }

    fn check_check(&self, key: &'static str, check: &Check, found: &mut Problems) {
        let process = self.runtime == RuntimeKind::Process;
        found.duration(key, check.interval.min(check.timeout), Duration::from_millis(10));
        found.duration(key, check.interval.max(check.timeout).max(check.start_grace), Duration::ZERO);
        found.flag(check.failures == 0, key, "`failures` must be at least 1");
        match &check.probe {
            Probe::Command(command) => {
                found.flag(!process, key, "only a process can be checked by a command");
                let bad = command.first().is_none_or(String::is_empty) || command.concat().contains('\0');
                found.flag(bad, key, "the check's command is empty, or holds a NUL character");
            }
            Probe::Tcp { port } | Probe::Http { port, .. } => {
                let known = self.ports.contains_key(port) || port.parse::<u16>().is_ok_and(|port| port > 0);
                found.flag(!known, key, format_args!("`{port}` is neither a number nor a name in `ports`"));
            }
            Probe::Reported => found.flag(process, key, "a process cannot report; use command, tcp or http"),
        }
        if let Probe::Http { path, .. } = &check.probe {
            let bad = !path.starts_with('/') || !path.bytes().all(|b| b.is_ascii_graphic());
            found.flag(bad, key, "the path must start with `/`, and hold only visible ASCII");
        }
    }
}

impl ProcessSettings {
    fn check(&self, found: &mut Problems) {
        self.confinement.check(found);
        let mut flag = |wrong, why| found.flag(wrong, "limits", why);
        flag(
            self.limits.cpu_millis.is_some_and(|millis| millis < 10),
            "a limit of `cpu` must be at least 0.01",
        );
        flag(self.limits.pids == Some(0), "a limit of `pids` must be at least 1");
        flag(
            self.limits.disk.is_some_and(|bytes| bytes < 1 << 20),
            "a limit of `disk` must be at least 1MiB",
        );

        let why = format_args!("there can be at most {} files", limits::ITEMS);
        found.flag(self.files.len() > limits::ITEMS, "files", why);
        let why = format_args!(
            "the files that change by a signal hold at most {} KiB",
            limits::RELOADABLE_BYTES >> 10
        );
        found.flag(self.reloadable_bytes() > limits::RELOADABLE_BYTES, "files", why);
        for path in self.files.keys() {
            let shown = clip(path, 80);
            let relative = path.strip_prefix('/').filter(|_| self.container.is_some()).unwrap_or(path);
            let is_name = |name: &str| !matches!(name, "" | "." | "..") && !name.contains(char::is_control);
            let inside = path.len() < limits::TEXT_BYTES && relative.split('/').all(is_name);
            found.flag(
                !inside,
                "files",
                format_args!("`{shown}` is not a path inside the working directory"),
            );
            let is_under_a_file = path.match_indices('/').any(|(at, _)| self.files.contains_key(&path[..at]));
            found.flag(is_under_a_file, "files", format_args!("`{shown}` would be inside another file"));
        }
    }
}

impl Confinement {
    fn check(&self, found: &mut Problems) {
        let is_user = |user: &String| {
            (1..=Name::MAX).contains(&user.len())
                && !user.contains(|c: char| c.is_control() || c == ':' || c == ' ')
        };
        found.flag(
            !self.user.iter().all(is_user),
            "user",
            "`user` must be the name or the number of one user",
        );
        let why = format_args!("there can be at most {} writable paths", limits::ITEMS);
        found.flag(self.writable.len() > limits::ITEMS, "writable", why);
        for path in self.writable.iter().filter(|path| !path.starts_with('/') || path.contains('\0')) {
            found.flag(
                true,
                "writable",
                format_args!("`{}` is not an absolute path on the host", clip(path, 80)),
            );
        }
        for name in self.capabilities.iter().filter(|name| !Self::CAPABILITIES.contains(&name.as_str())) {
            let known = Self::CAPABILITIES.join(", ");
            let why = format_args!(
                "`{}` is not a capability that work can have; those are {known}",
                clip(name, 80)
            );
            found.flag(true, "capabilities", why);
        }
        let strict = self.isolation == Some(Isolation::Strict);
        found.flag(
            strict && !self.writable.is_empty(),
            "writable",
            "a `strict` process sees no path of the host's; use a volume",
        );
        found.flag(strict && self.user.is_some(), "user", "a `strict` process cannot choose its user");
    }
}

impl GpuAsk {
    fn check(&self, found: &mut Problems) {
        let mut flag = |wrong, why| found.flag(wrong, "resources", why);
        flag(self.millis == 0 && self.memory == 0, "`gpu_model` needs `gpu` or `gpu_memory` beside it");
        let amounts = (1..=limits::ITEMS as u32).contains(&self.count) && self.millis <= 1000;
        flag(!amounts, "`gpu` must be a share of one device, or a whole number of devices up to 128");
        let unnamed =
            |model: &String| !model.contains(char::is_alphanumeric) || model.contains(char::is_control);
        flag(self.models.iter().any(unnamed), "each `gpu_model` needs a name, such as \"A10\"");
        let joined = self.models.iter().any(|model| model.contains([',', '|']));
        flag(joined, "write a choice of models as a list, such as [\"A10\", \"T4\"]");
    }
}

impl Timing {
    const SHORTEST: Duration = Duration::from_secs(1);

    pub fn validate(&self) -> Result<(), Error> {
        let mut found = Problems::default();
        if let MoveAfter::Silence(silence) = self.move_after {
            found.duration("move_after", silence, Self::SHORTEST);
        }
        found.duration("lease", self.lease, Self::SHORTEST);
        found.0.pop().map_or(Ok(()), |(_, why)| Err(ErrorCode::Invalid.with(why)))
    }
}
