//! Reads workloads from TOML or JSON.

use std::collections::BTreeMap;
use std::path::Path;

use moorline_kernel::base::{Error, Name};
use moorline_kernel::model::{
    Check, Probe, Replicas, Restart, RestartPolicy, RuntimeKind, SecretUse, Spec, Template, Update,
};

use super::keys;
use crate::Workload;
use crate::files::document::{self, Item, Value};
use crate::files::reader::{Field, Reader, set};
use crate::files::text::Text;
use crate::package::Package;

pub(crate) const KEYS: &[&str] = &[
    "name",
    "command",
    "package",
    "task",
    "runtime",
    "args",
    "env",
    "secrets",
    "volumes",
    "ports",
    "connects_to",
    "replicas",
    "priority",
    "preempt",
    "preemptible",
    "exclusive",
    "lease",
    "move_after",
    "stop_grace",
    "restart",
    "resources",
    "limits",
    "placement",
    "readiness",
    "liveness",
    "update",
];

/// Reads a workload file: TOML or JSON, with one workload at the top level or several under
/// `workload`. This blocks. The error lists every problem with its line.
pub fn read_workloads(path: impl AsRef<Path>) -> Result<Vec<Workload>, Error> {
    let mut lines = BTreeMap::new();
    let contents = read_each(path.as_ref(), "workload", |table, folder, reader| {
        let workload = workload(table, folder, reader)?;
        if let Some(first) = lines.insert(workload.spec.name.clone(), table.item.line) {
            reader.problem(
                table.item.line,
                format!("`{}` is also the name of the workload on line {first}", workload.name()),
            );
        }
        Some(workload)
    })?;
    Ok(contents.items)
}

/// What a workload file or a job file holds.
#[derive(Clone, Debug)]
pub(crate) struct Contents<T> {
    /// In the file's order. There is at least one.
    pub items: Vec<T>,
    /// The file spells them as a list, if only of one.
    pub is_list: bool,
}

/// Reads the one `noun` at the top level of a file, or each of those under that key. `read` is given the file's folder.
pub(crate) fn read_each<T>(
    path: &Path,
    noun: &'static str,
    mut read: impl FnMut(Field, &Path, &mut Reader) -> Option<T>,
) -> Result<Contents<T>, Error> {
    let (text, mut reader) = (Text::read(path)?, Reader::default());
    let mut contents = Contents { items: Vec::new(), is_list: false };
    if let Some(root) = document::parse(&text, &mut reader) {
        for body in bodies(&root, noun, &mut reader) {
            contents.is_list |= matches!(body.item.value, Value::List(_));
            for table in reader.some(body) {
                contents.items.extend(read(table, &path.with_file_name(""), &mut reader));
            }
        }
        if contents.items.is_empty() && reader.is_clean() {
            reader.problem(1, format!("the file has no {noun}"));
        }
    }
    reader.finish(&text.path, contents)
}

/// Whatever is under the key `noun`, or else the whole file: a table, or a list of them.
fn bodies<'a>(root: &'a Item, noun: &'static str, reader: &mut Reader) -> Vec<Field<'a>> {
    let root = Field { key: noun, item: root };
    match &root.item.value {
        Value::Table(members) if members.is_empty() => Vec::new(),
        Value::Table(members) if members.iter().any(|(key, _)| key == noun) => {
            let (bodies, others): (Vec<_>, Vec<_>) =
                reader.table(root).into_iter().partition(|field| field.key == noun);
            others.into_iter().for_each(|field| reader.unknown(field, &[noun]));
            bodies
        }
        _ => vec![root],
    }
}

fn workload(table: Field, folder: &Path, reader: &mut Reader) -> Option<Workload> {
    let before = reader.count();
    let fields = reader.table(table);
    let mut workload = Workload::from_spec(Spec::new(Name::lossy(""), RuntimeKind::Process));
    for &field in &fields {
        let spec = &mut workload.spec;
        match field.key {
            "replicas" if Reader::is(field, "every-host") => spec.replicas = Replicas::EveryHost,
            "replicas" => set(
                &mut spec.replicas,
                reader.whole(field, "a whole number, or \"every-host\"").map(Replicas::Count),
            ),
            "move_after" => spec.move_after = reader.move_after(field),
            "update" => update(field, &mut spec.update, reader),
            _ => shared(field, &mut workload, folder, KEYS, reader),
        }
    }
    let whole = reader.count() == before;
    if fields.iter().all(|field| field.key != "name") && (whole || !fields.is_empty()) {
        reader.problem(table.item.line, "the workload needs a `name`");
    }
    conclude(
        table,
        &fields,
        &["command", "package", "task", "runtime"],
        whole,
        workload.spec.problems(),
        reader,
    );
    (reader.count() == before).then_some(workload)
}

/// Checks that exactly one of `kinds` says what to run, and then blames each problem on its line. `whole` says that
/// every value could be read.
pub(crate) fn conclude(
    table: Field,
    fields: &[Field],
    kinds: &[&str],
    whole: bool,
    problems: Vec<(&str, String)>,
    reader: &mut Reader,
) {
    let find = |key: &str| fields.iter().find(|field| field.key == key);
    let choice = kinds.iter().map(|key| format!("`{key}`")).collect::<Vec<_>>().join(", ");
    match (kinds.iter().filter_map(|key| find(key)).collect::<Vec<_>>().as_slice(), find("args")) {
        ([], _) if fields.is_empty() && !whole => {}
        ([], _) => reader.problem(table.item.line, format!("the {} needs one of {choice}", table.key)),
        ([_, second, ..], _) => reader.problem(second.item.line, format!("give only one of {choice}")),
        ([only], Some(args)) if only.key == "command" => {
            reader.problem(args.item.line, "put the arguments in `command`")
        }
        ([only], _) => {
            for (key, why) in problems {
                let field =
                    if key == "command" { Some(*only) } else { find(key.split('.').next().unwrap_or(key)) };
                let line = field.map_or(table.item.line, |field| field.item.line);
                // A value that could not be read has been reported, and would only be blamed twice.
                if whole || !reader.has_problem_on(line) {
                    reader.problem(line, why);
                }
            }
        }
    }
}

/// A key that workloads and jobs both have. `keys` are all that the file's kind has.
pub(crate) fn shared(
    field: Field,
    workload: &mut Workload,
    folder: &Path,
    keys: &[&str],
    reader: &mut Reader,
) {
    let spec = &mut workload.spec;
    match field.key {
        "name" => set(&mut spec.name, reader.parsed(field)),
        "priority" => set(
            &mut spec.priority.level,
            reader.whole(field, "a whole number without quotes, such as 10 or -1"),
        ),
        "preempt" => set(&mut spec.priority.preempt, reader.flag(field)),
        "preemptible" => set(&mut spec.priority.preemptible, reader.flag(field)),
        "package" => {
            workload.package = reader
                .text(field)
                .and_then(|file| reader.note(field.item.line, Package::open(folder.join(file))));
            spec.template_mut().package = workload.package.as_ref().map(|package| package.reference.clone());
        }
        _ => template(field, spec.template_mut(), keys, reader),
    }
}

fn template(field: Field, template: &mut Template, keys: &[&str], reader: &mut Reader) {
    match field.key {
        "command" | "args" => template.args = command(field, reader),
        "task" => set(&mut template.runtime, reader.parsed(field).map(RuntimeKind::Task)),
        "runtime" => set(&mut template.runtime, reader.parsed(field).map(RuntimeKind::Custom)),
        "env" => {
            for variable in reader.table(field) {
                template.env.extend(reader.word(variable).map(|value| (variable.key.to_owned(), value)));
            }
        }
        "secrets" => {
            for variable in reader.table(field) {
                template
                    .secrets
                    .extend(secret(variable, reader).map(|secret| (variable.key.to_owned(), secret)));
            }
        }
        "ports" => {
            for port in reader.table(field) {
                let number = if Reader::is(port, "auto") {
                    None
                } else {
                    reader.whole(port, "a port number, or \"auto\"")
                };
                template
                    .ports
                    .extend(reader.note(port.item.line, port.key.parse()).map(|name| (name, number)));
            }
        }
        "volumes" => template.volumes = reader.each(field).into_iter().collect(),
        "connects_to" => template.connects_to = reader.each(field).into_iter().collect(),
        "exclusive" => set(&mut template.exclusive, reader.flag(field)),
        "lease" => template.lease = reader.duration(field),
        "stop_grace" => set(&mut template.stop_grace, reader.duration(field)),
        "restart" => restart(field, &mut template.restart, reader),
        "resources" => keys::resources(field, template, reader),
        "limits" => {
            for limit in reader.table(field) {
                match limit.key {
                    "memory" => template.memory_limit = reader.size(limit),
                    _ => reader.unknown(limit, &["memory"]),
                }
            }
        }
        "placement" => keys::rules(field, &mut template.placement, reader),
        "readiness" => template.readiness = check(field, reader),
        "liveness" => template.liveness = check(field, reader),
        key if keys::RESOURCES.contains(&key) => {
            reader.problem(field.item.line, format!("`{}` belongs under [resources]", field.key))
        }
        key if keys::RULES.contains(&key) => {
            reader.problem(field.item.line, format!("`{}` belongs under [placement]", field.key));
        }
        _ => reader.unknown(field, keys),
    }
}

fn command(field: Field, reader: &mut Reader) -> Vec<String> {
    if let Value::Text(_) = field.item.value {
        let advice = "a list, such as [\"sleep\", \"60\"]; there is no shell unless you write [\"sh\", \"-c\", \"...\"]";
        return reader.expected(field, advice).unwrap_or_default();
    }
    reader.list(field).into_iter().filter_map(|arg| reader.word(arg)).collect()
}

fn secret(field: Field, reader: &mut Reader) -> Option<SecretUse> {
    if !matches!(field.item.value, Value::Table(_)) {
        return Some(SecretUse { name: reader.parsed(field)?, file: false });
    }
    match reader.table(field)[..] {
        [only] if only.key == "file" => Some(SecretUse { name: reader.parsed(only)?, file: true }),
        _ => reader.expected(field, "a secret's name, or { file = \"NAME\" }"),
    }
}

fn restart(field: Field, restart: &mut Restart, reader: &mut Reader) {
    let short = matches!(field.item.value, Value::Text(_));
    for field in if short { vec![field] } else { reader.table(field) } {
        match if short { "policy" } else { field.key } {
            "policy" => {
                let policies = [
                    ("always", RestartPolicy::Always),
                    ("on-failure", RestartPolicy::OnFailure),
                    ("never", RestartPolicy::Never),
                ];
                let policy =
                    policies.into_iter().find_map(|(word, policy)| Reader::is(field, word).then_some(policy));
                set(
                    &mut restart.policy,
                    policy.or_else(|| reader.expected(field, "\"always\", \"on-failure\" or \"never\"")),
                );
            }
            "backoff" => set(&mut restart.backoff, reader.duration(field)),
            "max_backoff" => set(&mut restart.max_backoff, reader.duration(field)),
            _ => reader.unknown(field, &["policy", "backoff", "max_backoff"]),
        }
    }
}

fn update(table: Field, update: &mut Update, reader: &mut Reader) {
    for field in reader.table(table) {
        match field.key {
            "max_surge" => update.max_surge = reader.count_of(field),
            "max_unavailable" => set(&mut update.max_unavailable, reader.count_of(field)),
            "min_ready" => set(&mut update.min_ready, reader.duration(field)),
            "deadline" => set(&mut update.deadline, reader.duration(field)),
            "auto_rollback" => set(&mut update.auto_rollback, reader.flag(field)),
            _ => reader
                .unknown(field, &["max_surge", "max_unavailable", "min_ready", "deadline", "auto_rollback"]),
        }
    }
}

fn check(table: Field, reader: &mut Reader) -> Option<Check> {
    let (before, mut check) = (reader.count(), Check::new(Probe::Reported));
    let (mut probes, mut path) = (Vec::new(), None);
    for field in reader.table(table) {
        match field.key {
            "command" => probes.push(Probe::Command(command(field, reader))),
            "tcp" => probes.extend(reader.parsed(field).map(|port| Probe::Tcp { port })),
            "http" => probes.extend(reader.parsed(field).map(|port| Probe::Http { port, path: "/".into() })),
            "reported" => probes.extend(reader.flag(field).filter(|on| *on).map(|_| Probe::Reported)),
            "path" => path = reader.text(field),
            "interval" => set(&mut check.interval, reader.duration(field)),
            "timeout" => set(&mut check.timeout, reader.duration(field)),
            "failures" => set(&mut check.failures, reader.count_of(field)),
            "start_grace" => set(&mut check.start_grace, reader.duration(field)),
            _ => reader.unknown(
                field,
                &[
                    "command",
                    "tcp",
                    "http",
                    "path",
                    "reported",
                    "interval",
                    "timeout",
                    "failures",
                    "start_grace",
                ],
            ),
        }
    }
    check.probe = match (<[Probe; 1]>::try_from(probes), path) {
        (Ok([Probe::Http { port, .. }]), Some(path)) => Probe::Http { port, path: path.to_owned() },
        (Ok([probe]), None) => probe,
        _ if reader.count() > before => return None,
        _ => {
            return reader
                .expected(table, "given one of `command`, `tcp`, `http` (with `path`) and `reported`");
        }
    };
    Some(check)
}
