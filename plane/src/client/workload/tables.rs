//! The keys of `[restart]`, `[resources]`, `[placement]` and the checks.

use moorline_kernel::base::units::duration;
use moorline_kernel::model::{
    Check, GpuAsk, Placement, Probe, Resources, Restart, RestartPolicy, Strategy, Template,
};
use serde_json::{Value as Json, json};

use super::values::{command, strings};
use crate::files::item::Value;
use crate::files::key::{Key, read_field, read_table, write_table};
use crate::files::reader::{Field, Reader, set};
use crate::files::shape::Shape;
use crate::files::units::{exact_size, gpu_amount};

pub(super) const POLICY: Shape = Shape::OneOf(&["always", "on-failure", "never"]);

/// `[restart]`
pub(super) const RESTART: &[Key<Restart>] = &[
    Key {
        name: "policy",
        shape: POLICY,
        about: "Always by default",
        read: read_restart_policy,
        write: |restart| Some(json!(restart.policy)),
    },
    Key {
        name: "backoff",
        shape: Shape::Word,
        about: "The first pause, which doubles; 500ms by default",
        read: |field, restart, reader| set(&mut restart.backoff, reader.duration(field)),
        write: |restart| Some(json!(duration(restart.backoff))),
    },
    Key {
        name: "max_backoff",
        shape: Shape::Word,
        about: "The longest pause; 60s by default",
        read: |field, restart, reader| set(&mut restart.max_backoff, reader.duration(field)),
        write: |restart| Some(json!(duration(restart.max_backoff))),
    },
];

/// `[resources]`
pub(super) const RESOURCES: &[Key<ResourcesDraft, Template>] = &[
    Key {
        name: "cpu",
        shape: Shape::Number,
        about: "Cores",
        read: |field, draft, reader| set(&mut draft.resources.cpu_millis, reader.cpu(field)),
        write: |template| Some(json!(template.resources.cpu_millis as f64 / 1000.0)),
    },
    Key {
        name: "memory",
        shape: Shape::Word,
        about: "Such as 512MiB",
        read: |field, draft, reader| set(&mut draft.resources.memory, reader.size(field)),
        write: |template| Some(json!(exact_size(template.resources.memory))),
    },
    Key {
        name: "gpu",
        shape: Shape::Number,
        about: "A share of one device, or whole devices",
        read: |field, draft, reader| {
            let devices = reader.number(field, "devices");
            draft.gpu_amount = devices.and_then(|devices| reader.note(field.item.line, gpu_amount(devices)));
        },
        write: |template| {
            let gpu = template.gpu.as_ref().filter(|gpu| gpu.millis > 0);
            Some(json!(gpu.map(|gpu| f64::from(gpu.count * gpu.millis) / 1000.0)))
        },
    },
    Key {
        name: "gpu_model",
        shape: Shape::WORDS,
        about: "The models that will do",
        read: |field, draft, reader| {
            let models = reader.some(field).into_iter().filter_map(|model| reader.word(model));
            draft.gpu.models = models.map(|model| model.trim().to_owned()).collect();
        },
        write: |template| Some(json!(template.gpu.as_ref().map_or(&[][..], |gpu| &gpu.models))),
    },
    Key {
        name: "gpu_memory",
        shape: Shape::Word,
        about: "Of a device's memory",
        read: |field, draft, reader| set(&mut draft.gpu.memory, reader.size(field)),
        write: |template| {
            let gpu = template.gpu.as_ref().filter(|gpu| gpu.memory > 0);
            Some(json!(gpu.map(|gpu| exact_size(gpu.memory))))
        },
    },
    Key {
        name: "custom",
        shape: Shape::Map(&Shape::Count),
        about: "Counted resources, by name",
        read: |field, draft, reader| {
            for custom in reader.table(field) {
                let name = reader.note(custom.item.line, custom.key.parse());
                draft.resources.custom.extend(name.zip(reader.count_of::<u64>(custom)));
            }
        },
        write: |template| Some(json!(template.resources.custom)),
    },
];

/// `[placement]`
pub(super) const PLACEMENT: &[Key<Placement>] = &[
    Key {
        name: "min_tier",
        shape: Shape::OneOf(&["discovered", "paired", "pinned"]),
        about: "The least trust that a host needs",
        read: |field, placement, reader| set(&mut placement.min_tier, reader.parsed(field)),
        write: |placement| Some(json!(placement.min_tier)),
    },
    Key {
        name: "require",
        shape: Shape::WORDS,
        about: "Rules that a host must meet, such as zone == eu-1",
        read: |field, placement, reader| placement.require = reader.each(field),
        write: |placement| Some(strings(&placement.require)),
    },
    Key {
        name: "prefer",
        shape: Shape::WORDS,
        about: "Rules that a host should meet",
        read: |field, placement, reader| placement.prefer = reader.each(field),
        write: |placement| Some(strings(&placement.prefer)),
    },
    Key {
        name: "host",
        shape: Shape::Word,
        about: "The only host that will do",
        read: |field, placement, reader| placement.host = reader.parsed(field),
        write: |placement| Some(json!(placement.host)),
    },
    Key {
        name: "together_with",
        shape: Shape::WORDS,
        about: "Workloads that must be on the host",
        read: |field, placement, reader| placement.together_with = reader.each(field),
        write: |placement| Some(json!(placement.together_with)),
    },
    Key {
        name: "apart_from",
        shape: Shape::WORDS,
        about: "Workloads that must not be on the host",
        read: |field, placement, reader| placement.apart_from = reader.each(field),
        write: |placement| Some(json!(placement.apart_from)),
    },
    Key {
        name: "spread",
        shape: Shape::Text,
        about: "A label or a fact to spread over",
        read: |field, placement, reader| {
            placement.spread = reader.text(field).map(|label| label.trim().to_owned())
        },
        write: |placement| Some(json!(placement.spread)),
    },
    Key {
        name: "spread_group",
        shape: Shape::Word,
        about: "Workloads of one group are spread as one",
        read: |field, placement, reader| placement.spread_group = reader.parsed(field),
        write: |placement| Some(json!(placement.spread_group)),
    },
    Key {
        name: "strategy",
        shape: Shape::OneOf(&["pack", "spread"]),
        about: "How it chooses among equal hosts",
        read: |field, placement, reader| {
            let named = |strategy: &Strategy| Reader::is(field, &strategy.to_string());
            let found = [Strategy::Pack, Strategy::Spread].into_iter().find(named);
            placement.strategy = found.or_else(|| reader.expected(field, "\"pack\" or \"spread\""));
        },
        write: |placement| Some(json!(placement.strategy)),
    },
];

/// `[readiness]` and `[liveness]`
pub(super) const CHECK: &[Key<CheckDraft, Check>] = &[
    Key {
        name: "command",
        shape: Shape::COMMAND,
        about: "Passes if this exits with 0",
        read: |field, draft, reader| draft.probes.push(Probe::Command(command(field, reader))),
        write: |check| match &check.probe {
            Probe::Command(command) => Some(json!(command)),
            _ => None,
        },
    },
    Key {
        name: "tcp",
        shape: Shape::Word,
        about: "Passes if this port accepts a connection",
        read: |field, draft, reader| {
            draft.probes.extend(reader.parsed(field).map(|port| Probe::Tcp { port }))
        },
        write: |check| match &check.probe {
            Probe::Tcp { port } => Some(json!(port)),
            _ => None,
        },
    },
    Key {
        name: "http",
        shape: Shape::Word,
        about: "Passes if a GET on this port gives 200 to 399",
        read: |field, draft, reader| {
            if matches!(&field.item.value, Value::Text(text) if text.contains('/')) {
                return reader
                    .problem(field.item.line, "`http` takes a port's name; the path goes in `path`");
            }
            draft.probes.extend(reader.parsed(field).map(|port| Probe::Http { port, path: "/".into() }))
        },
        write: |check| match &check.probe {
            Probe::Http { port, .. } => Some(json!(port)),
            _ => None,
        },
    },
    Key {
        name: "path",
        shape: Shape::Text,
        about: "The path of that GET",
        read: |field, draft, reader| draft.path = reader.text(field).map(str::to_owned),
        write: |check| match &check.probe {
            Probe::Http { path, .. } => Some(json!(path)),
            _ => None,
        },
    },
    Key {
        name: "reported",
        shape: Shape::Flag,
        about: "A task's own word",
        read: |field, draft, reader| {
            if reader.flag(field) == Some(true) {
                draft.probes.push(Probe::Reported);
            }
        },
        write: |check| matches!(check.probe, Probe::Reported).then_some(json!(true)),
    },
    Key {
        name: "interval",
        shape: Shape::Word,
        about: "The gap between checks; 2s by default",
        read: |field, draft, reader| set(&mut draft.check.interval, reader.duration(field)),
        write: |check| Some(json!(duration(check.interval))),
    },
    Key {
        name: "timeout",
        shape: Shape::Word,
        about: "How long one may take; 2s by default",
        read: |field, draft, reader| set(&mut draft.check.timeout, reader.duration(field)),
        write: |check| Some(json!(duration(check.timeout))),
    },
    Key {
        name: "failures",
        shape: Shape::Count,
        about: "Failures in a row that change the verdict; 3 by default",
        read: |field, draft, reader| set(&mut draft.check.failures, reader.count_of(field)),
        write: |check| Some(json!(check.failures)),
    },
    Key {
        name: "start_grace",
        shape: Shape::Word,
        about: "How long after a start failures do not count; 10s by default",
        read: |field, draft, reader| set(&mut draft.check.start_grace, reader.duration(field)),
        write: |check| Some(json!(duration(check.start_grace))),
    },
];

/// The keys of `[resources]`, before those about GPUs are combined.
pub(super) struct ResourcesDraft {
    resources: Resources,
    gpu: GpuAsk,
    /// Devices, and thousandths of each.
    gpu_amount: Option<(u32, u32)>,
}

/// The keys of a check, before it is known that they name exactly one probe.
pub(super) struct CheckDraft {
    check: Check,
    probes: Vec<Probe>,
    path: Option<String>,
}

/// Reads `[resources]` or `[placement]`, where people tend to put the keys about priority.
pub(super) fn read_nested<T, W>(keys: &[Key<T, W>], table: Field, target: &mut T, reader: &mut Reader) {
    for field in reader.table(table) {
        if ["priority", "preempt", "preemptible"].contains(&field.key) {
            let message = format!("`{}` belongs beside `name`, above the first [table]", field.key);
            reader.problem(field.item.line, message);
        } else {
            read_field(keys, field, target, reader);
        }
    }
}

/// A table, or the policy alone.
pub(super) fn read_restart(field: Field, restart: &mut Restart, reader: &mut Reader) {
    match field.item.value {
        Value::Text(_) => read_restart_policy(field, restart, reader),
        _ => read_table(RESTART, field, restart, reader),
    }
}

fn read_restart_policy(field: Field, restart: &mut Restart, reader: &mut Reader) {
    let policies = [
        ("always", RestartPolicy::Always),
        ("on-failure", RestartPolicy::OnFailure),
        ("never", RestartPolicy::Never),
    ];
    let policy = policies.into_iter().find_map(|(word, policy)| Reader::is(field, word).then_some(policy));
    let policy = policy.or_else(|| reader.expected(field, "\"always\", \"on-failure\" or \"never\""));
    set(&mut restart.policy, policy);
}

pub(super) fn read_resources(table: Field, template: &mut Template, reader: &mut Reader) {
    let before = reader.count();
    let mut draft =
        ResourcesDraft { resources: template.resources.clone(), gpu: GpuAsk::default(), gpu_amount: None };
    read_nested(RESOURCES, table, &mut draft, reader);
    template.resources = draft.resources;
    let described = draft.gpu != GpuAsk::default();
    template.gpu = match draft.gpu_amount {
        Some((0, _)) if described => {
            reader.expected(table, "without `gpu_model` and `gpu_memory` if `gpu` is 0")
        }
        Some((count @ 1.., millis)) => Some(GpuAsk { count, millis, ..draft.gpu }),
        _ => (described && reader.count() == before).then_some(GpuAsk { count: 1, ..draft.gpu }),
    };
}

pub(super) fn read_check(table: Field, reader: &mut Reader) -> Option<Check> {
    let before = reader.count();
    let mut draft = CheckDraft { check: Check::new(Probe::Reported), probes: Vec::new(), path: None };
    read_table(CHECK, table, &mut draft, reader);
    let probe = match (<[Probe; 1]>::try_from(draft.probes), draft.path) {
        (Ok([Probe::Http { port, .. }]), Some(path)) => Probe::Http { port, path },
        (Ok([probe]), None) => probe,
        _ if reader.count() > before => return None,
        _ => {
            return reader
                .expected(table, "given one of `command`, `tcp`, `http` (with `path`) and `reported`");
        }
    };
    Some(Check { probe, ..draft.check })
}

pub(super) fn write_check(check: Option<&Check>) -> Json {
    check.map(|check| write_table(CHECK, check)).into()
}
