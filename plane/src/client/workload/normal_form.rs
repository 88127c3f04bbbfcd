//! A workload as JSON with every default spelled out. It reads back as the same workload.

use moorline_kernel::base::units::duration;
use moorline_kernel::model::{Check, Constraint, Probe, Replicas, RuntimeKind};
use serde::{Serialize, Serializer};
use serde_json::{Map, Value, json};

use crate::Workload;
use crate::files::units::exact_size;

impl Serialize for Workload {
    fn serialize<S: Serializer>(&self, serializer: S) -> Result<S::Ok, S::Error> {
        let (spec, template) = (&self.spec, &*self.spec.template);
        let (resources, placement, restart, update) =
            (&template.resources, &template.placement, template.restart, spec.update);
        let gpu = template.gpu.as_ref();
        let rules = |rules: &[Constraint]| rules.iter().map(ToString::to_string).collect::<Vec<_>>();
        let ports = template
            .ports
            .iter()
            .map(|(name, port)| (name.to_string(), port.map_or(json!("auto"), Value::from)));
        let secrets = template.secrets.iter().map(|(variable, secret)| {
            let name = json!(secret.name.to_string());
            (variable.clone(), if secret.file { json!({"file": name}) } else { name })
        });
        let what = match &template.runtime {
            RuntimeKind::Process if let Some(package) = &self.package => {
                json!({"name": spec.name, "package": package.path().to_string_lossy(), "args": template.args})
            }
            RuntimeKind::Handler(name) => json!({"name": spec.name, "type": name, "args": template.args}),
            RuntimeKind::Process => json!({"name": spec.name, "command": template.args}),
            RuntimeKind::Task(task) => json!({"name": spec.name, "task": task, "args": template.args}),
            RuntimeKind::Custom(runtime) => {
                json!({"name": spec.name, "runtime": runtime, "args": template.args})
            }
        };
        let how = json!({
            "env": template.env,
            "secrets": secrets.collect::<Map<_, _>>(),
            "volumes": template.volumes,
            "ports": ports.collect::<Map<_, _>>(),
            "connects_to": template.connects_to.iter().map(ToString::to_string).collect::<Vec<_>>(),
            "replicas": match spec.replicas {
                Replicas::Count(count) => json!(count),
                Replicas::EveryHost => json!("every-host"),
            },
            "priority": spec.priority.level,
            "preempt": spec.priority.preempt,
            "preemptible": spec.priority.preemptible,
            "exclusive": template.exclusive,
            "lease": template.lease.map(duration),
            "move_after": spec.move_after.map(|after| after.to_string()),
            "stop_grace": duration(template.stop_grace),
            "restart": {"policy": restart.policy, "backoff": duration(restart.backoff), "max_backoff": duration(restart.max_backoff)},
            "resources": {
                "cpu": resources.cpu_millis as f64 / 1000.0,
                "memory": exact_size(resources.memory),
                "gpu": gpu.filter(|gpu| gpu.millis > 0).map(|gpu| f64::from(gpu.count * gpu.millis) / 1000.0),
                "gpu_memory": gpu.filter(|gpu| gpu.memory > 0).map(|gpu| exact_size(gpu.memory)),
                "gpu_model": gpu.map_or(&[][..], |gpu| &gpu.models),
                "custom": resources.custom,
            },
            "limits": {"memory": template.memory_limit.map(exact_size)},
            "placement": {
                "min_tier": placement.min_tier,
                "require": rules(&placement.require),
                "prefer": rules(&placement.prefer),
                "host": placement.host,
                "together_with": placement.together_with,
                "apart_from": placement.apart_from,
                "spread": placement.spread,
                "spread_group": placement.spread_group,
                "strategy": placement.strategy,
            },
            "readiness": template.readiness.as_ref().map(check),
            "liveness": template.liveness.as_ref().map(check),
            "update": {
                "max_surge": update.max_surge,
                "max_unavailable": update.max_unavailable,
                "min_ready": duration(update.min_ready),
                "deadline": duration(update.deadline),
                "auto_rollback": update.auto_rollback,
            },
        });
        joined(what, how).serialize(serializer)
    }
}

fn check(check: &Check) -> Value {
    let probe = match &check.probe {
        Probe::Command(command) => json!({"command": command}),
        Probe::Tcp { port } => json!({"tcp": port}),
        Probe::Http { port, path } => json!({"http": port, "path": path}),
        Probe::Reported => json!({"reported": true}),
    };
    let timing = json!({
        "interval": duration(check.interval),
        "timeout": duration(check.timeout),
        "failures": check.failures,
        "start_grace": duration(check.start_grace),
    });
    joined(probe, timing)
}

fn joined(first: Value, second: Value) -> Value {
    let members = |object| if let Value::Object(members) = object { members } else { Map::new() };
    Value::Object(members(first).into_iter().chain(members(second)).collect())
}
