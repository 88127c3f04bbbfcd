//! Every key of a workload file, declared once. The reader, its hints, the normal form and the schema follow from this
//! table, and from those that it names.
//!
//! Job files take the same keys, unless `job/file.rs` says otherwise.

use std::collections::BTreeSet;

use moorline_kernel::base::units::duration;
use moorline_kernel::model::{Confinement, Replicas, RuntimeKind, Template};
use serde_json::{Value as Json, json};

use super::Workload;
use super::container_keys::{
    REGISTRY, container, of_container, read_image, read_network, read_publish, read_registry, read_volumes,
    set_level, write_network, write_registry, write_volumes,
};
use super::process_keys::{
    FILE, LIMITS, SECRET, read_env_files, read_files, read_secrets, settings, write_files, write_secrets,
    written,
};
use super::tables::{
    CHECK, PLACEMENT, POLICY, RESOURCES, RESTART, read_check, read_nested, read_resources, read_restart,
    write_check,
};
use super::update::UPDATE;
use super::values::{command, strings, versioned, words};
use crate::files::key::{Key, describe, find, read_table, write_table};
use crate::files::reader::{Field, Reader, set};
use crate::files::shape::Shape;
use crate::package::Package;

/// The top level.
pub(crate) const WORKLOAD: &[Key<Workload>] = &[
    Key {
        name: "name",
        shape: Shape::Word,
        about: "Up to 63 letters, digits, `-`, `_` or `.`",
        read: |field, workload, reader| set(&mut workload.spec.name, reader.parsed(field)),
        write: |workload| Some(json!(workload.spec.name)),
    },
    Key {
        name: "command",
        shape: Shape::COMMAND,
        about: "The program and its arguments. There is no shell",
        read: |field, workload, reader| workload.spec.template_mut().args = command(field, reader),
        write: |workload| is_command(workload).then(|| json!(workload.spec.template.args)),
    },
    Key {
        name: "package",
        shape: Shape::Text,
        about: "The path of a package to run",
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
        shape: Shape::Text,
        about: "A container image, or the path of an archive",
        read: read_image,
        write: |workload| of_container(workload, |container| json!(container.image.full_name())),
    },
    Key {
        name: "registry",
        shape: Shape::Table(|| describe(REGISTRY)),
        about: "How the image is pulled",
        read: read_registry,
        write: write_registry,
    },
    Key {
        name: "network",
        shape: Shape::OneOf(&["host", "private"]),
        about: "A container's network",
        read: read_network,
        write: write_network,
    },
    Key {
        name: "publish",
        shape: Shape::Map(&Shape::Count),
        about: "The host's ports that lead to those of a private network",
        read: read_publish,
        write: |workload| of_container(workload, |container| json!(container.published)),
    },
    Key {
        name: "workdir",
        shape: Shape::Text,
        about: "A container's working directory",
        read: |field, workload, reader| {
            if let Some(container) = container(field, workload, reader) {
                container.workdir = reader.text(field).map(super::container_keys::directory);
            }
        },
        write: |workload| of_container(workload, |container| json!(container.workdir)),
    },
    Key {
        name: "task",
        shape: Shape::Word,
        about: "A task that hosts have registered, as NAME or NAME@VERSION",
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
        shape: Shape::Word,
        about: "A type of actor that hosts have registered",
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
        shape: Shape::Count,
        about: "How many shards the actors have; 64 by default",
        read: |field, workload, reader| {
            if let Some(shards) = reader.count_of(field) {
                *workload = workload.clone().shards(shards);
            }
        },
        write: |workload| workload.spec.template.shards.map(Json::from),
    },
    Key {
        name: "runtime",
        shape: Shape::Word,
        about: "A runtime of the application's own",
        read: |field, workload, reader| set_runtime(workload, reader.parsed(field).map(RuntimeKind::Custom)),
        write: |workload| match &workload.spec.template.runtime {
            RuntimeKind::Custom(name) => Some(json!(name)),
            _ => None,
        },
    },
    Key {
        name: "args",
        shape: Shape::COMMAND,
        about: "Arguments for a package, an image, a task or a runtime",
        read: |field, workload, reader| workload.spec.template_mut().args = command(field, reader),
        write: |workload| (!is_command(workload)).then(|| json!(workload.spec.template.args)),
    },
    Key {
        name: "env",
        shape: Shape::Map(&Shape::Word),
        about: "Variables",
        read: read_env,
        write: |workload| Some(json!(workload.spec.template.env)),
    },
    Key {
        name: "env_file",
        shape: Shape::Each(&Shape::Text),
        about: "Files of variables",
        read: read_env_files,
        write: |_| None,
    },
    Key {
        name: "files",
        shape: Shape::Map(&Shape::Table(|| describe(FILE))),
        about: "Config files, by path",
        read: read_files,
        write: |workload| written(workload, write_files),
    },
    Key {
        name: "isolation",
        shape: Shape::OneOf(&["none", "standard", "strict"]),
        about: "How far a process is confined",
        read: |field, workload, reader| set_level(field, workload, reader.parsed(field), reader),
        write: |workload| written(workload, |settings| json!(settings.confinement.isolation)),
    },
    Key {
        name: "user",
        shape: Shape::Word,
        about: "The user that it runs as",
        read: |field, workload, reader| *workload.user_mut() = reader.word(field),
        write: |workload| {
            of_container(workload, |container| json!(container.user))
                .or_else(|| written(workload, |settings| json!(settings.confinement.user)))
        },
    },
    Key {
        name: "writable",
        shape: Shape::WORDS,
        about: "The host's paths that it may write to",
        read: |field, workload, reader| {
            settings(workload).confinement.writable = words(field, reader).collect()
        },
        write: |workload| written(workload, |settings| json!(settings.confinement.writable)),
    },
    Key {
        name: "capabilities",
        shape: Shape::WORDS,
        about: "Such as net_bind_service",
        read: |field, workload, reader| {
            let names = words(field, reader).map(|name| Confinement::capability(&name));
            settings(workload).confinement.capabilities = names.collect();
        },
        write: |workload| written(workload, |settings| json!(settings.confinement.capabilities)),
    },
    Key {
        name: "stop_signal",
        shape: Shape::Word,
        about: "The signal that asks it to stop; SIGTERM by default",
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
        shape: Shape::Map(&SECRET),
        about: "Secrets, by variable",
        read: read_secrets,
        write: |workload| Some(write_secrets(&workload.spec.template)),
    },
    Key {
        name: "volumes",
        shape: Shape::Either(&[Shape::WORDS, Shape::Map(&Shape::Text)]),
        about: "Directories that outlast it. A container gives each a path",
        read: read_volumes,
        write: write_volumes,
    },
    Key {
        name: "ports",
        shape: Shape::Map(&Shape::Either(&[Shape::Count, Shape::OneOf(&["auto"])])),
        about: "Its ports, by name",
        read: read_ports,
        write: |workload| Some(write_ports(&workload.spec.template)),
    },
    Key {
        name: "connects_to",
        shape: Shape::WORDS,
        about: "The workloads that it may reach, as NAME or NAME:PORT",
        read: |field, workload, reader| {
            workload.spec.template_mut().connects_to = reader.each(field).into_iter().collect()
        },
        write: |workload| Some(strings(&workload.spec.template.connects_to)),
    },
    Key {
        name: "may_submit",
        shape: Shape::WORDS,
        about: "The jobs that it may submit",
        read: |field, workload, reader| {
            workload.spec.template_mut().may_submit =
                Some(BTreeSet::from_iter(reader.each(field))).filter(|all| !all.is_empty())
        },
        write: |workload| workload.spec.template.may_submit.as_ref().map(strings),
    },
    Key {
        name: "config",
        shape: Shape::Any,
        about: "Any value, for the application",
        read: |field, workload, reader| {
            workload.spec.template_mut().config = reader.json(field).map(crate::client::json::canonical)
        },
        write: |workload| serde_json::from_str(workload.spec.template.config.as_ref()?).ok(),
    },
    Key {
        name: "replicas",
        shape: Shape::Either(&[Shape::Count, Shape::OneOf(&["every-host"])]),
        about: "How many to keep running; 1 by default",
        read: |field, workload, reader| set(&mut workload.spec.replicas, replicas(field, reader)),
        write: |workload| match workload.spec.replicas {
            Replicas::Count(count) => Some(json!(count)),
            Replicas::EveryHost => Some(json!("every-host")),
        },
    },
    Key {
        name: "priority",
        shape: Shape::Integer,
        about: "Higher goes first; 0 by default",
        read: |field, workload, reader| {
            let level = reader.whole(field, "a whole number without quotes, such as 10 or -1");
            set(&mut workload.spec.priority.level, level);
        },
        write: |workload| Some(json!(workload.spec.priority.level)),
    },
    Key {
        name: "preempt",
        shape: Shape::Flag,
        about: "Whether it may stop work of a lower priority",
        read: |field, workload, reader| set(&mut workload.spec.priority.preempt, reader.flag(field)),
        write: |workload| Some(json!(workload.spec.priority.preempt)),
    },
    Key {
        name: "preemptible",
        shape: Shape::Flag,
        about: "Whether it may be stopped for work of a higher priority",
        read: |field, workload, reader| set(&mut workload.spec.priority.preemptible, reader.flag(field)),
        write: |workload| Some(json!(workload.spec.priority.preemptible)),
    },
    Key {
        name: "exclusive",
        shape: Shape::Flag,
        about: "Whether a replica must never run twice at once",
        read: |field, workload, reader| set(&mut workload.spec.template_mut().exclusive, reader.flag(field)),
        write: |workload| Some(json!(workload.spec.template.exclusive)),
    },
    Key {
        name: "lease",
        shape: Shape::Word,
        about: "How long it runs without hearing from the leader, such as 15s",
        read: |field, workload, reader| workload.spec.template_mut().lease = reader.duration(field),
        write: |workload| Some(json!(workload.spec.template.lease.map(duration))),
    },
    Key {
        name: "move_after",
        shape: Shape::Word,
        about: "How long its host may be silent, or never",
        read: |field, workload, reader| workload.spec.move_after = reader.move_after(field),
        write: |workload| Some(json!(workload.spec.move_after.map(|after| after.to_string()))),
    },
    Key {
        name: "stop_grace",
        shape: Shape::Word,
        about: "How long it has to stop; 10s by default",
        read: |field, workload, reader| {
            set(&mut workload.spec.template_mut().stop_grace, reader.duration(field))
        },
        write: |workload| Some(json!(duration(workload.spec.template.stop_grace))),
    },
    Key {
        name: "restart",
        shape: Shape::Either(&[POLICY, Shape::Table(|| describe(RESTART))]),
        about: "When its host starts it again",
        read: |field, workload, reader| {
            read_restart(field, &mut workload.spec.template_mut().restart, reader)
        },
        write: |workload| Some(write_table(RESTART, &workload.spec.template.restart).into()),
    },
    Key {
        name: "resources",
        shape: Shape::Table(|| describe(RESOURCES)),
        about: "What it reserves",
        read: |field, workload, reader| read_resources(field, workload.spec.template_mut(), reader),
        write: |workload| Some(write_table(RESOURCES, &workload.spec.template).into()),
    },
    Key {
        name: "limits",
        shape: Shape::Table(|| describe(LIMITS)),
        about: "What a process may use",
        read: |field, workload, reader| read_table(LIMITS, field, workload.spec.template_mut(), reader),
        write: |workload| Some(write_table(LIMITS, &workload.spec.template).into()),
    },
    Key {
        name: "placement",
        shape: Shape::Table(|| describe(PLACEMENT)),
        about: "Where it may run",
        read: |field, workload, reader| {
            read_nested(PLACEMENT, field, &mut workload.spec.template_mut().placement, reader)
        },
        write: |workload| Some(write_table(PLACEMENT, &workload.spec.template.placement).into()),
    },
    Key {
        name: "readiness",
        shape: Shape::Table(|| describe(CHECK)),
        about: "It is ready only while this passes",
        read: |field, workload, reader| {
            workload.spec.template_mut().readiness = read_check(field, reader).map(Box::new)
        },
        write: |workload| Some(write_check(workload.spec.template.readiness.as_deref())),
    },
    Key {
        name: "liveness",
        shape: Shape::Table(|| describe(CHECK)),
        about: "It is restarted when this fails",
        read: |field, workload, reader| {
            workload.spec.template_mut().liveness = read_check(field, reader).map(Box::new)
        },
        write: |workload| Some(write_check(workload.spec.template.liveness.as_deref())),
    },
    Key {
        name: "update",
        shape: Shape::Table(|| describe(UPDATE)),
        about: "How a change is rolled out",
        read: |field, workload, reader| read_table(UPDATE, field, &mut workload.spec, reader),
        write: |workload| Some(write_table(UPDATE, &workload.spec).into()),
    },
    Key {
        name: "after",
        shape: Shape::WORDS,
        about: "The workloads that must be ready before it starts",
        read: |field, workload, reader| {
            workload.spec.after = Some(BTreeSet::from_iter(reader.each(field))).filter(|all| !all.is_empty())
        },
        write: |workload| workload.spec.after.as_ref().map(strings),
    },
];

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

fn package(workload: &Workload) -> Option<&Package> {
    workload.package.as_ref().filter(|_| workload.spec.template.runtime == RuntimeKind::Process)
}

/// Whether the arguments are spelled as `command`, with the program first, rather than as `args`.
fn is_command(workload: &Workload) -> bool {
    let template = &workload.spec.template;
    let has_entry_point = template.package.is_some() || template.container().is_some();
    template.runtime == RuntimeKind::Process && (!has_entry_point || template.process().own_command)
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
