//! Every key of a workload file, declared once. The reader, its hints and the normal form follow from these tables.
//!
//! Job files take the same keys, unless `job/file.rs` says otherwise.

use std::collections::BTreeSet;

use moorline_kernel::base::Error;
use moorline_kernel::base::units::duration;
use moorline_kernel::model::{
    Check, Confinement, GpuAsk, Placement, Probe, Replicas, Resources, Restart, RestartPolicy, RuntimeKind,
    Strategy, Template, Update,
};
use serde_json::{Value as Json, json};

use super::Workload;
use super::container_keys::{
    container, of_container, read_image, read_network, read_publish, read_registry, read_volumes, set_level,
    write_network, write_registry, write_volumes,
};
use super::process_keys::{
    LIMITS, read_env_files, read_files, read_secrets, settings, write_files, write_secrets, written,
};
use crate::files::item::Value;
use crate::files::key::{Key, find, read_field, read_table, write_table};
use crate::files::reader::{Field, Reader, set};
use crate::files::units::{exact_size, gpu_amount};
use crate::package::Package;

/// The top level.
pub(crate) const WORKLOAD: &[Key<Workload>] = &[
    Key {
        name: "name",
        read: |field, workload, reader| set(&mut workload.spec.name, reader.parsed(field)),
        write: |workload| Some(json!(workload.spec.name)),
    },
    Key {
        name: "command",
        read: |field, workload, reader| workload.spec.template_mut().args = command(field, reader),
        write: |workload| is_command(workload).then(|| json!(workload.spec.template.args)),
    },
    Key {
        name: "package",
        read: read_package,
        // One that was read back has no file, and names its package by id.
        write: |workload| match package(workload) {
            Some(package) => Some(json!(package.path().to_string_lossy())),
            None => {
                workload.spec.template.package.as_ref().map(|package| json!(package.head.id().to_string()))
            }
        },
    },
    Key {
        name: "image",
        read: read_image,
        write: |workload| of_container(workload, |container| json!(container.image.full_name())),
    },
    Key { name: "registry", read: read_registry, write: write_registry },
    Key { name: "network", read: read_network, write: write_network },
    Key {
        name: "publish",
        read: read_publish,
        write: |workload| of_container(workload, |container| json!(container.published)),
    },
    Key {
        name: "workdir",
        read: |field, workload, reader| {
            if let Some(container) = container(field, workload, reader) {
                container.workdir = reader.text(field).map(super::container_keys::directory);
            }
        },
        write: |workload| of_container(workload, |container| json!(container.workdir)),
    },
    Key {
        name: "task",
        read: |field, workload, reader| set_runtime(workload, versioned(field, reader, RuntimeKind::task)),
        write: |workload| match &workload.spec.template.runtime {
            task @ RuntimeKind::Task(..) if workload.spec.template.shards.is_none() => {
                Some(json!(task.full_name()))
            }
            _ => None,
        },
    },
    Key {
        name: "actors",
        read: |field, workload, reader| {
            set_runtime(workload, versioned(field, reader, RuntimeKind::task));
            if matches!(workload.spec.template.runtime, RuntimeKind::Task(..)) {
                *workload = workload.clone().for_actors();
            }
        },
        write: |workload| {
            workload.spec.template.shards.map(|_| json!(workload.spec.template.runtime.full_name()))
        },
    },
    Key {
        name: "shards",
        read: |field, workload, reader| {
            if let Some(shards) = reader.count_of(field) {
                *workload = workload.clone().shards(shards);
            }
        },
        write: |workload| workload.spec.template.shards.map(Json::from),
    },
    Key {
        name: "runtime",
        read: |field, workload, reader| set_runtime(workload, reader.parsed(field).map(RuntimeKind::Custom)),
        write: |workload| match &workload.spec.template.runtime {
            RuntimeKind::Custom(name) => Some(json!(name)),
            _ => None,
        },
    },
    Key {
        name: "args",
        read: |field, workload, reader| workload.spec.template_mut().args = command(field, reader),
        write: |workload| (!is_command(workload)).then(|| json!(workload.spec.template.args)),
    },
    Key { name: "env", read: read_env, write: |workload| Some(json!(workload.spec.template.env)) },
    Key { name: "env_file", read: read_env_files, write: |_| None },
    Key { name: "files", read: read_files, write: |workload| written(workload, write_files) },
    Key {
        name: "isolation",
        read: |field, workload, reader| set_level(field, workload, reader.parsed(field), reader),
        write: |workload| written(workload, |settings| json!(settings.confinement.isolation)),
    },
    Key {
        name: "user",
        read: |field, workload, reader| *workload.user_mut() = reader.word(field),
        write: |workload| {
            of_container(workload, |container| json!(container.user))
                .or_else(|| written(workload, |settings| json!(settings.confinement.user)))
        },
    },
    Key {
        name: "writable",
        read: |field, workload, reader| {
            settings(workload).confinement.writable = words(field, reader).collect()
        },
        write: |workload| written(workload, |settings| json!(settings.confinement.writable)),
    },
    Key {
        name: "capabilities",
        read: |field, workload, reader| {
            let names = words(field, reader).map(|name| Confinement::capability(&name));
            settings(workload).confinement.capabilities = names.collect();
        },
        write: |workload| written(workload, |settings| json!(settings.confinement.capabilities)),
    },
    Key {
        name: "stop_signal",
        read: |field, workload, reader| {
            if let Some(signal) = reader.parsed(field) {
                workload.set_stop_signal(signal);
            }
        },
        write: |workload| {
            of_container(workload, |container| json!(container.stop_signal.map(|signal| signal.to_string())))
                .or_else(|| written(workload, |settings| json!(settings.stop_signal.to_string())))
        },
    },
    Key {
        name: "secrets",
        read: read_secrets,
        write: |workload| Some(write_secrets(&workload.spec.template)),
    },
    Key { name: "volumes", read: read_volumes, write: write_volumes },
    Key { name: "ports", read: read_ports, write: |workload| Some(write_ports(&workload.spec.template)) },
    Key {
        name: "connects_to",
        read: |field, workload, reader| {
            workload.spec.template_mut().connects_to = reader.each(field).into_iter().collect()
        },
        write: |workload| Some(strings(&workload.spec.template.connects_to)),
    },
    Key {
        name: "may_submit",
        read: |field, workload, reader| {
            workload.spec.template_mut().may_submit =
                Some(BTreeSet::from_iter(reader.each(field))).filter(|all| !all.is_empty())
        },
        write: |workload| workload.spec.template.may_submit.as_ref().map(strings),
    },
    Key {
        name: "config",
        read: |field, workload, reader| {
            workload.spec.template_mut().config = reader.json(field).map(crate::client::json::canonical)
        },
        write: |workload| serde_json::from_str(workload.spec.template.config.as_ref()?).ok(),
    },
    Key {
        name: "replicas",
        read: |field, workload, reader| set(&mut workload.spec.replicas, replicas(field, reader)),
        write: |workload| match workload.spec.replicas {
            Replicas::Count(count) => Some(json!(count)),
            Replicas::EveryHost => Some(json!("every-host")),
        },
    },
    Key {
        name: "priority",
        read: |field, workload, reader| {
            let level = reader.whole(field, "a whole number without quotes, such as 10 or -1");
            set(&mut workload.spec.priority.level, level);
        },
        write: |workload| Some(json!(workload.spec.priority.level)),
    },
    Key {
        name: "preempt",
        read: |field, workload, reader| set(&mut workload.spec.priority.preempt, reader.flag(field)),
        write: |workload| Some(json!(workload.spec.priority.preempt)),
    },
    Key {
        name: "preemptible",
        read: |field, workload, reader| set(&mut workload.spec.priority.preemptible, reader.flag(field)),
        write: |workload| Some(json!(workload.spec.priority.preemptible)),
    },
    Key {
        name: "exclusive",
        read: |field, workload, reader| set(&mut workload.spec.template_mut().exclusive, reader.flag(field)),
        write: |workload| Some(json!(workload.spec.template.exclusive)),
    },
    Key {
        name: "lease",
        read: |field, workload, reader| workload.spec.template_mut().lease = reader.duration(field),
        write: |workload| Some(json!(workload.spec.template.lease.map(duration))),
    },
    Key {
        name: "move_after",
        read: |field, workload, reader| workload.spec.move_after = reader.move_after(field),
        write: |workload| Some(json!(workload.spec.move_after.map(|after| after.to_string()))),
    },
    Key {
        name: "stop_grace",
        read: |field, workload, reader| {
            set(&mut workload.spec.template_mut().stop_grace, reader.duration(field))
        },
        write: |workload| Some(json!(duration(workload.spec.template.stop_grace))),
    },
    Key {
        name: "restart",
        read: |field, workload, reader| {
            read_restart(field, &mut workload.spec.template_mut().restart, reader)
        },
        write: |workload| Some(write_table(RESTART, &workload.spec.template.restart).into()),
    },
    Key {
        name: "resources",
        read: |field, workload, reader| read_resources(field, workload.spec.template_mut(), reader),
        write: |workload| Some(write_table(RESOURCES, &workload.spec.template).into()),
    },
    Key {
        name: "limits",
        read: |field, workload, reader| read_table(LIMITS, field, workload.spec.template_mut(), reader),
        write: |workload| Some(write_table(LIMITS, &workload.spec.template).into()),
    },
    Key {
        name: "placement",
        read: |field, workload, reader| {
            read_nested(PLACEMENT, field, &mut workload.spec.template_mut().placement, reader)
        },
        write: |workload| Some(write_table(PLACEMENT, &workload.spec.template.placement).into()),
    },
    Key {
        name: "readiness",
        read: |field, workload, reader| {
            workload.spec.template_mut().readiness = read_check(field, reader).map(Box::new)
        },
        write: |workload| Some(write_check(workload.spec.template.readiness.as_deref())),
    },
    Key {
        name: "liveness",
        read: |field, workload, reader| {
            workload.spec.template_mut().liveness = read_check(field, reader).map(Box::new)
        },
        write: |workload| Some(write_check(workload.spec.template.liveness.as_deref())),
    },
    Key {
        name: "update",
        read: |field, workload, reader| read_table(UPDATE, field, &mut workload.spec.update, reader),
        write: |workload| Some(write_table(UPDATE, &workload.spec.update).into()),
    },
];

/// `[restart]`
const RESTART: &[Key<Restart>] = &[
    Key { name: "policy", read: read_restart_policy, write: |restart| Some(json!(restart.policy)) },
    Key {
        name: "backoff",
        read: |field, restart, reader| set(&mut restart.backoff, reader.duration(field)),
        write: |restart| Some(json!(duration(restart.backoff))),
    },
    Key {
        name: "max_backoff",
        read: |field, restart, reader| set(&mut restart.max_backoff, reader.duration(field)),
        write: |restart| Some(json!(duration(restart.max_backoff))),
    },
];

/// `[resources]`
const RESOURCES: &[Key<ResourcesDraft, Template>] = &[
    Key {
        name: "cpu",
        read: |field, draft, reader| set(&mut draft.resources.cpu_millis, reader.cpu(field)),
        write: |template| Some(json!(template.resources.cpu_millis as f64 / 1000.0)),
    },
    Key {
        name: "memory",
        read: |field, draft, reader| set(&mut draft.resources.memory, reader.size(field)),
        write: |template| Some(json!(exact_size(template.resources.memory))),
    },
    Key {
        name: "gpu",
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
        read: |field, draft, reader| {
            let models = reader.some(field).into_iter().filter_map(|model| reader.word(model));
            draft.gpu.models = models.map(|model| model.trim().to_owned()).collect();
        },
        write: |template| Some(json!(template.gpu.as_ref().map_or(&[][..], |gpu| &gpu.models))),
    },
    Key {
        name: "gpu_memory",
        read: |field, draft, reader| set(&mut draft.gpu.memory, reader.size(field)),
        write: |template| {
            let gpu = template.gpu.as_ref().filter(|gpu| gpu.memory > 0);
            Some(json!(gpu.map(|gpu| exact_size(gpu.memory))))
        },
    },
    Key {
        name: "custom",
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
const PLACEMENT: &[Key<Placement>] = &[
    Key {
        name: "min_tier",
        read: |field, placement, reader| set(&mut placement.min_tier, reader.parsed(field)),
        write: |placement| Some(json!(placement.min_tier)),
    },
    Key {
        name: "require",
        read: |field, placement, reader| placement.require = reader.each(field),
        write: |placement| Some(strings(&placement.require)),
    },
    Key {
        name: "prefer",
        read: |field, placement, reader| placement.prefer = reader.each(field),
        write: |placement| Some(strings(&placement.prefer)),
    },
    Key {
        name: "host",
        read: |field, placement, reader| placement.host = reader.parsed(field),
        write: |placement| Some(json!(placement.host)),
    },
    Key {
        name: "together_with",
        read: |field, placement, reader| placement.together_with = reader.each(field),
        write: |placement| Some(json!(placement.together_with)),
    },
    Key {
        name: "apart_from",
        read: |field, placement, reader| placement.apart_from = reader.each(field),
        write: |placement| Some(json!(placement.apart_from)),
    },
    Key {
        name: "spread",
        read: |field, placement, reader| {
            placement.spread = reader.text(field).map(|label| label.trim().to_owned())
        },
        write: |placement| Some(json!(placement.spread)),
    },
    Key {
        name: "spread_group",
        read: |field, placement, reader| placement.spread_group = reader.parsed(field),
        write: |placement| Some(json!(placement.spread_group)),
    },
    Key {
        name: "strategy",
        read: |field, placement, reader| {
            let named = |strategy: &Strategy| Reader::is(field, &strategy.to_string());
            let found = [Strategy::Pack, Strategy::Spread].into_iter().find(named);
            placement.strategy = found.or_else(|| reader.expected(field, "\"pack\" or \"spread\""));
        },
        write: |placement| Some(json!(placement.strategy)),
    },
];

/// `[readiness]` and `[liveness]`
const CHECK: &[Key<CheckDraft, Check>] = &[
    Key {
        name: "command",
        read: |field, draft, reader| draft.probes.push(Probe::Command(command(field, reader))),
        write: |check| match &check.probe {
            Probe::Command(command) => Some(json!(command)),
            _ => None,
        },
    },
    Key {
        name: "tcp",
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
        read: |field, draft, reader| {
            draft.probes.extend(reader.parsed(field).map(|port| Probe::Http { port, path: "/".into() }))
        },
        write: |check| match &check.probe {
            Probe::Http { port, .. } => Some(json!(port)),
            _ => None,
        },
    },
    Key {
        name: "path",
        read: |field, draft, reader| draft.path = reader.text(field).map(str::to_owned),
        write: |check| match &check.probe {
            Probe::Http { path, .. } => Some(json!(path)),
            _ => None,
        },
    },
    Key {
        name: "reported",
        read: |field, draft, reader| {
            if reader.flag(field) == Some(true) {
                draft.probes.push(Probe::Reported);
            }
        },
        write: |check| matches!(check.probe, Probe::Reported).then_some(json!(true)),
    },
    Key {
        name: "interval",
        read: |field, draft, reader| set(&mut draft.check.interval, reader.duration(field)),
        write: |check| Some(json!(duration(check.interval))),
    },
    Key {
        name: "timeout",
        read: |field, draft, reader| set(&mut draft.check.timeout, reader.duration(field)),
        write: |check| Some(json!(duration(check.timeout))),
    },
    Key {
        name: "failures",
        read: |field, draft, reader| set(&mut draft.check.failures, reader.count_of(field)),
        write: |check| Some(json!(check.failures)),
    },
    Key {
        name: "start_grace",
        read: |field, draft, reader| set(&mut draft.check.start_grace, reader.duration(field)),
        write: |check| Some(json!(duration(check.start_grace))),
    },
];

/// `[update]`
const UPDATE: &[Key<Update>] = &[
    Key {
        name: "max_surge",
        read: |field, update, reader| update.max_surge = reader.count_of(field),
        write: |update| Some(json!(update.max_surge)),
    },
    Key {
        name: "max_unavailable",
        read: |field, update, reader| set(&mut update.max_unavailable, reader.count_of(field)),
        write: |update| Some(json!(update.max_unavailable)),
    },
    Key {
        name: "min_ready",
        read: |field, update, reader| set(&mut update.min_ready, reader.duration(field)),
        write: |update| Some(json!(duration(update.min_ready))),
    },
    Key {
        name: "deadline",
        read: |field, update, reader| set(&mut update.deadline, reader.duration(field)),
        write: |update| Some(json!(duration(update.deadline))),
    },
    Key {
        name: "auto_rollback",
        read: |field, update, reader| set(&mut update.auto_rollback, reader.flag(field)),
        write: |update| Some(json!(update.auto_rollback)),
    },
];

/// The keys of `[resources]`, before those about GPUs are combined.
struct ResourcesDraft {
    resources: Resources,
    gpu: GpuAsk,
    /// Devices, and thousandths of each.
    gpu_amount: Option<(u32, u32)>,
}

/// The keys of a check, before it is known that they name exactly one probe.
struct CheckDraft {
    check: Check,
    probes: Vec<Probe>,
    path: Option<String>,
}

/// Reads a field at the top level. `known` are all the keys of this kind of file, for the hint about an unknown one.
pub(crate) fn read(field: Field, workload: &mut Workload, known: &[&str], reader: &mut Reader) {
    if let Some(key) = find(WORKLOAD, field.key) {
        (key.read)(field, workload, reader);
    } else if find(RESOURCES, field.key).is_some() {
        reader.problem(field.item.line, format!("`{}` belongs under [resources]", field.key));
    } else if find(PLACEMENT, field.key).is_some() {
        reader.problem(field.item.line, format!("`{}` belongs under [placement]", field.key));
    } else {
        reader.unknown(field, known);
    }
}

/// Reads `[resources]` or `[placement]`, where people tend to put the keys about priority.
fn read_nested<T, W>(keys: &[Key<T, W>], table: Field, target: &mut T, reader: &mut Reader) {
    for field in reader.table(table) {
        if ["priority", "preempt", "preemptible"].contains(&field.key) {
            let message = format!("`{}` belongs beside `name`, above the first [table]", field.key);
            reader.problem(field.item.line, message);
        } else {
            read_field(keys, field, target, reader);
        }
    }
}

fn package(workload: &Workload) -> Option<&Package> {
    workload.package.as_ref().filter(|_| workload.spec.template.runtime == RuntimeKind::Process)
}

/// Whether the arguments are spelled as `command`, with the program first, rather than as `args`.
fn is_command(workload: &Workload) -> bool {
    let template = &workload.spec.template;
    let has_entry_point = template.package.is_some() || template.container().is_some();
    template.runtime == RuntimeKind::Process && (!has_entry_point || template.process().own_command)
}

pub(crate) fn versioned(
    field: Field,
    reader: &mut Reader,
    parse: fn(&str) -> Result<RuntimeKind, Error>,
) -> Option<RuntimeKind> {
    let text = reader.word(field)?;
    reader.note(field.item.line, parse(text.trim()))
}

pub(crate) fn set_runtime(workload: &mut Workload, runtime: Option<RuntimeKind>) {
    if let Some(runtime) = runtime {
        workload.spec.template_mut().set_runtime(runtime);
    }
}

/// Puts first the keys that set others, or that change what those mean.
pub(crate) fn in_order(mut fields: Vec<Field>) -> Vec<Field> {
    const FIRST: [&str; 3] = ["actors", "shards", "image"];
    fields.sort_by_key(|field| FIRST.iter().position(|key| *key == field.key).unwrap_or(FIRST.len()));
    fields
}

/// What follows from several keys together, once all have been read.
pub(crate) fn combine(fields: &[Field], workload: &mut Workload) {
    let has = |key| fields.iter().any(|field| field.key == key);
    if has("command") && (has("package") || has("image")) {
        settings(workload).own_command = true;
    }
}

fn words(field: Field, reader: &mut Reader) -> impl Iterator<Item = String> {
    reader.some(field).into_iter().filter_map(|item| reader.word(item))
}

fn command(field: Field, reader: &mut Reader) -> Vec<String> {
    if let Value::Text(_) = field.item.value {
        let advice = "a list, such as [\"sleep\", \"60\"]; there is no shell unless you write [\"sh\", \"-c\", \"...\"]";
        return reader.expected(field, advice).unwrap_or_default();
    }
    reader.list(field).into_iter().filter_map(|arg| reader.word(arg)).collect()
}

fn read_package(field: Field, workload: &mut Workload, reader: &mut Reader) {
    workload.package = reader.path(field).and_then(|path| reader.note(field.item.line, Package::open(path)));
    workload.spec.template_mut().package = workload.package.as_ref().map(|package| package.reference.clone());
}

fn read_env(table: Field, workload: &mut Workload, reader: &mut Reader) {
    for variable in reader.table(table) {
        if let Some(value) = reader.word(variable) {
            workload.spec.template_mut().env.insert(variable.key.to_owned(), value);
        }
    }
}

fn read_ports(table: Field, workload: &mut Workload, reader: &mut Reader) {
    for port in reader.table(table) {
        let number =
            if Reader::is(port, "auto") { None } else { reader.whole(port, "a port number, or \"auto\"") };
        if let Some(name) = reader.note(port.item.line, port.key.parse()) {
            workload.spec.template_mut().ports.insert(name, number);
        }
    }
}

fn write_ports(template: &Template) -> Json {
    template
        .ports
        .iter()
        .map(|(name, port)| (name.to_string(), port.map_or(json!("auto"), Json::from)))
        .collect()
}

fn replicas(field: Field, reader: &mut Reader) -> Option<Replicas> {
    if Reader::is(field, "every-host") {
        return Some(Replicas::EveryHost);
    }
    reader.whole(field, "a whole number, or \"every-host\"").map(Replicas::Count)
}

/// A table, or the policy alone.
fn read_restart(field: Field, restart: &mut Restart, reader: &mut Reader) {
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

fn read_resources(table: Field, template: &mut Template, reader: &mut Reader) {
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

fn read_check(table: Field, reader: &mut Reader) -> Option<Check> {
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

fn write_check(check: Option<&Check>) -> Json {
    check.map(|check| write_table(CHECK, check)).into()
}

fn strings(items: impl IntoIterator<Item: ToString>) -> Json {
    items.into_iter().map(|item| item.to_string()).collect()
}
