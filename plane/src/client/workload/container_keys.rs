//! The readers and writers behind those keys of a workload file that only a container has, or has more of.

use moorline_kernel::model::{Container, Isolation};
use serde_json::{Value as Json, json};

use super::Workload;
use super::container::needs_an_image;
use super::image_source::Origin;
use crate::client::pull_order::RegistrySettings;
use crate::files::item::Value;
use crate::files::key::{Key, read_table, write_table};
use crate::files::reader::{Field, Reader, set};
use crate::files::shape::Shape;

/// `[registry]`
pub(super) const REGISTRY: &[Key<RegistrySettings>] = &[
    Key {
        name: "secret",
        shape: Shape::Word,
        about: "The secret that has the login",
        read: |field, registry, reader| registry.secret = reader.parsed(field),
        write: |registry| Some(json!(registry.secret.as_ref().map(ToString::to_string))),
    },
    Key {
        name: "plain_http",
        shape: Shape::Flag,
        about: "Whether the registry has no TLS",
        read: |field, registry, reader| set(&mut registry.plain_http, reader.flag(field)),
        write: |registry| Some(json!(registry.plain_http)),
    },
];

/// Reports a field that is there without an image. That has been read first.
pub(super) fn container<'a>(
    field: Field,
    workload: &'a mut Workload,
    reader: &mut Reader,
) -> Option<&'a mut Container> {
    reader.note(field.item.line, workload.container_mut().ok_or_else(|| needs_an_image(field.key)))
}

/// The key is left out of the normal form of anything but a container.
pub(super) fn of_container(workload: &Workload, value: fn(&Container) -> Json) -> Option<Json> {
    workload.spec.template.container().map(value)
}

pub(super) fn read_image(field: Field, workload: &mut Workload, reader: &mut Reader) {
    let Some((text, path)) = reader.text(field).and_then(|text| Some((text, reader.path(field)?))) else {
        return;
    };
    let origin = reader.note(field.item.line, Origin::parse(text.trim(), |_| path));
    if let Some(Origin::Archive(path)) =
        origin.as_ref().filter(|origin| !matches!(origin, Origin::Archive(path) if path.is_file()))
    {
        reader.problem(field.item.line, format!("{} is no file", path.display()));
    }
    // The other keys are still a container's.
    workload.set_origin(origin.unwrap_or(Origin::Named(text.into(), None)));
}

pub(super) fn read_registry(field: Field, workload: &mut Workload, reader: &mut Reader) {
    if container(field, workload, reader).is_some()
        && let Some(source) = &mut workload.source
    {
        read_table(REGISTRY, field, &mut source.registry, reader);
    }
}

pub(super) fn write_registry(workload: &Workload) -> Option<Json> {
    workload.source.as_ref().map(|source| write_table(REGISTRY, &source.registry).into())
}

pub(super) fn read_network(field: Field, workload: &mut Workload, reader: &mut Reader) {
    let levels = [("host", Isolation::Standard), ("private", Isolation::Strict)];
    let level = levels.into_iter().find_map(|(word, level)| Reader::is(field, word).then_some(level));
    let level = level.or_else(|| reader.expected(field, "\"host\" or \"private\""));
    if container(field, workload, reader).is_some() {
        set_level(field, workload, level, reader);
    }
}

/// `network` and `isolation` are two names for one setting.
pub(super) fn set_level(
    field: Field,
    workload: &mut Workload,
    level: Option<Isolation>,
    reader: &mut Reader,
) {
    let before =
        std::mem::replace(&mut workload.spec.template_mut().process_mut().confinement.isolation, level);
    if before.zip(level).is_some_and(|(before, now)| before != now) {
        reader.problem(
            field.item.line,
            "a private `network` is `strict`, and the host's is `standard`; give only one",
        );
    }
}

pub(super) fn write_network(workload: &Workload) -> Option<Json> {
    let template = &workload.spec.template;
    let word = |level| if level == Isolation::Strict { "private" } else { "host" };
    template.container().map(|_| json!(template.isolation().map(word)))
}

pub(super) fn read_publish(table: Field, workload: &mut Workload, reader: &mut Reader) {
    let Some(container) = container(table, workload, reader) else { return };
    for port in reader.table(table) {
        let name = reader.note(port.item.line, port.key.parse());
        container.published.extend(name.zip(reader.whole::<u16>(port, "the number of a port on the host")));
    }
}

/// A list of names or, for a container, a table of paths by name.
pub(super) fn read_volumes(field: Field, workload: &mut Workload, reader: &mut Reader) {
    if !matches!(field.item.value, Value::Table(_)) || workload.spec.template.container().is_none() {
        workload.spec.template_mut().volumes = reader.each(field).into_iter().collect();
        return;
    }
    for volume in reader.table(field) {
        let Some(name) = reader.note(volume.item.line, volume.key.parse::<moorline_kernel::base::Name>())
        else {
            continue;
        };
        workload.spec.template_mut().volumes.insert(name.clone());
        let path = reader.text(volume).filter(|_| !Reader::is(volume, "auto"));
        if let Some((container, path)) = workload.container_mut().zip(path) {
            container.volume_paths.insert(name, directory(path));
        }
    }
}

pub(super) fn write_volumes(workload: &Workload) -> Option<Json> {
    let template = &workload.spec.template;
    let Some(container) = template.container() else { return Some(json!(template.volumes)) };
    let path = |name| json!(container.volume_paths.get(name).map_or("auto", String::as_str));
    Some(template.volumes.iter().map(|name| (name.to_string(), path(name))).collect())
}

/// People often end one with a `/`.
pub(super) fn directory(path: &str) -> String {
    path.strip_suffix('/').filter(|rest| !rest.is_empty()).unwrap_or(path).into()
}
