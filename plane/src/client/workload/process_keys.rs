//! The tables and the readers behind those keys of a workload file that only a process has, and its secrets.

use std::collections::BTreeMap;

use moorline_kernel::model::{ConfigFile, ProcessSettings, RuntimeKind, SecretUse, Template};
use serde_json::{Value as Json, json};

use super::Workload;
use super::container_keys::container;
use crate::files::env_file;
use crate::files::item::Value;
use crate::files::key::{Key, read_table, write_table};
use crate::files::reader::{Field, Reader, set};
use crate::files::shape::Shape;
use crate::files::text::Text;
use crate::files::units::exact_size;

const LARGEST_SOURCE: u64 = 1 << 20;

/// A secret's name, or how it is delivered as a file.
pub(super) const SECRET: Shape = Shape::Either(&[
    Shape::Word,
    Shape::Table(|| {
        vec![("file", Shape::Word, "The secret's name"), ("path", Shape::Text, "Where a container finds it")]
    }),
]);

/// `[limits]`
pub(super) const LIMITS: &[Key<Template>] = &[
    Key {
        name: "memory",
        shape: Shape::Word,
        about: "Such as 1GiB",
        read: |field, template, reader| template.memory_limit = reader.size(field),
        write: |template| Some(json!(template.memory_limit.map(exact_size))),
    },
    Key {
        name: "cpu",
        shape: Shape::Number,
        about: "Cores",
        read: |field, template, reader| template.process_mut().limits.cpu_millis = reader.cpu(field),
        write: |template| {
            Some(json!(template.process().limits.cpu_millis.map(|millis| millis as f64 / 1000.0)))
        },
    },
    Key {
        name: "pids",
        shape: Shape::Count,
        about: "Processes and threads",
        read: |field, template, reader| template.process_mut().limits.pids = reader.count_of(field),
        write: |template| Some(json!(template.process().limits.pids)),
    },
    Key {
        name: "disk",
        shape: Shape::Word,
        about: "Such as 10GiB",
        read: |field, template, reader| template.process_mut().limits.disk = reader.size(field),
        write: |template| Some(json!(template.process().limits.disk.map(exact_size))),
    },
];

/// `[files."NAME"]`
pub(super) const FILE: &[Key<ConfigFile>] = &[
    Key {
        name: "source",
        shape: Shape::Text,
        about: "The file that has its text",
        read: |field, file, reader| {
            let read = reader.path(field).map(|path| Text::read_valid(&path, LARGEST_SOURCE));
            set(
                &mut file.text,
                read.and_then(|read| reader.note(field.item.line, read)).map(|text| text.body),
            );
        },
        write: |_| None,
    },
    Key {
        name: "text",
        shape: Shape::Text,
        about: "Its text",
        read: |field, file, reader| set(&mut file.text, reader.text(field).map(str::to_owned)),
        write: |file| Some(json!(file.text)),
    },
    Key {
        name: "template",
        shape: Shape::Flag,
        about: "Whether its placeholders expand",
        read: |field, file, reader| set(&mut file.template, reader.flag(field)),
        write: |file| Some(json!(file.template)),
    },
    Key {
        name: "on_change",
        shape: Shape::Text,
        about: "rollout, or a signal such as SIGHUP",
        read: |field, file, reader| {
            if !Reader::is(field, "rollout") {
                let signal = reader.text(field).map(str::parse);
                let advice = "\"rollout\", or a signal such as \"SIGHUP\"";
                file.on_change =
                    signal.and_then(|signal| signal.ok().or_else(|| reader.expected(field, advice)));
            }
        },
        write: |file| Some(json!(file.on_change.map_or("rollout".into(), |signal| signal.to_string()))),
    },
];

pub(super) fn settings(workload: &mut Workload) -> &mut ProcessSettings {
    workload.spec.template_mut().process_mut()
}

/// The key is left out of the normal form of anything but a process.
pub(super) fn written(workload: &Workload, value: fn(&ProcessSettings) -> Json) -> Option<Json> {
    let template = &workload.spec.template;
    (template.runtime == RuntimeKind::Process).then(|| value(template.process()))
}

pub(super) fn read_files(table: Field, workload: &mut Workload, reader: &mut Reader) {
    for entry in reader.table(table) {
        let before = reader.count();
        let texts = reader.table(entry).iter().filter(|field| matches!(field.key, "source" | "text")).count();
        if reader.count() > before {
            continue;
        } else if texts != 1 {
            let advice =
                "given one of `source` and `text`; a name with a dot needs quotes, as in files.\"app.conf\"";
            reader.expected::<()>(entry, advice);
            continue;
        }
        let mut file = ConfigFile::default();
        read_table(FILE, entry, &mut file, reader);
        settings(workload).files.insert(entry.key.to_owned(), file);
    }
}

pub(super) fn write_files(settings: &ProcessSettings) -> Json {
    settings.files.iter().map(|(path, file)| (path.clone(), Json::from(write_table(FILE, file)))).collect()
}

/// A later file goes over an earlier one, and `env` over them all.
pub(super) fn read_env_files(field: Field, workload: &mut Workload, reader: &mut Reader) {
    let mut variables = BTreeMap::new();
    for file in reader.some(field) {
        let read = reader.path(file).and_then(|path| reader.note(file.item.line, env_file::read(&path)));
        variables.extend(read.unwrap_or_default());
    }
    let env = &mut workload.spec.template_mut().env;
    variables.append(env);
    *env = variables;
}

pub(super) fn read_secrets(table: Field, workload: &mut Workload, reader: &mut Reader) {
    for variable in reader.table(table) {
        if let Some(secret) = secret(variable, workload, reader) {
            workload.spec.template_mut().secrets.insert(variable.key.to_owned(), secret);
        }
    }
}

fn secret(field: Field, workload: &mut Workload, reader: &mut Reader) -> Option<SecretUse> {
    if !matches!(field.item.value, Value::Table(_)) {
        return Some(SecretUse { name: reader.parsed(field)?, file: false });
    }
    let (paths, others): (Vec<_>, Vec<_>) =
        reader.table(field).into_iter().partition(|one| one.key == "path");
    for path in paths {
        container(path, workload, reader)?.secret_paths.insert(field.key.into(), reader.text(path)?.into());
    }
    match others[..] {
        [only] if only.key == "file" => Some(SecretUse { name: reader.parsed(only)?, file: true }),
        _ => reader.expected(field, "a secret's name, or { file = \"NAME\" }"),
    }
}

pub(super) fn write_secrets(template: &Template) -> Json {
    let members = template.secrets.iter().map(|(variable, secret)| {
        let name = json!(secret.name.to_string());
        let value = match template.container().and_then(|container| container.secret_paths.get(variable)) {
            Some(path) => json!({"file": name, "path": path}),
            None if secret.file => json!({"file": name}),
            None => name,
        };
        (variable.clone(), value)
    });
    members.collect()
}
