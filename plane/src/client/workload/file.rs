//! Reads workloads from TOML or JSON.

use std::collections::BTreeMap;
use std::path::Path;

use crate::files::invalid;
use moorline_kernel::base::{Error, ErrorCode, Name};
use moorline_kernel::model::{RuntimeKind, Spec};

use super::{Workload, keys};
use crate::files::document;
use crate::files::item::{Item, Value};
use crate::files::key;
use crate::files::reader::{Field, Reader};
use crate::files::text::Text;

/// Reads a workload file: TOML or JSON, with one workload at the top level or several under
/// `workload`. This blocks. The error lists every problem with its line.
pub fn read_workloads(path: impl AsRef<Path>) -> Result<Vec<Workload>, Error> {
    let mut lines = BTreeMap::new();
    let contents = read_each(path.as_ref(), "workload", |table, reader| {
        let workload = workload(table, reader)?;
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

/// Reads every `.toml` and `.json` file in a folder as a workload file, by name. Hidden files and subfolders are left out. This
/// blocks. It fails with `invalid-file` if there is none, and the error lists the problems of them all.
pub fn read_workload_dir(dir: impl AsRef<Path>) -> Result<Vec<Workload>, Error> {
    let dir = dir.as_ref();
    let entries = std::fs::read_dir(dir)
        .and_then(Iterator::collect::<Result<Vec<_>, _>>)
        .map_err(|error| invalid(dir, error))?;
    let mut files = Vec::from_iter(
        entries
            .iter()
            .filter(|entry| !entry.file_name().as_encoded_bytes().starts_with(b"."))
            .map(|entry| entry.path()),
    );
    files.retain(|path| {
        !path.is_dir()
            && path
                .extension()
                .is_some_and(|end| end.eq_ignore_ascii_case("toml") || end.eq_ignore_ascii_case("json"))
    });
    files.sort();
    let mut workloads = Vec::new();
    let mut problems = Vec::new();
    for file in &files {
        match read_workloads(file) {
            Ok(read) => workloads.extend(read),
            Err(error) => problems.push(error.to_string()),
        }
    }
    match (files.is_empty(), problems.is_empty()) {
        (true, _) => Err(invalid(dir, "the folder has no .toml or .json file")),
        (false, true) => Ok(workloads),
        (false, false) => Err(ErrorCode::InvalidFile.with(problems.join("\n"))),
    }
}

/// What a workload file or a job file holds.
#[derive(Clone, Debug)]
pub(crate) struct Contents<T> {
    /// In the file's order. There is at least one.
    pub items: Vec<T>,
    /// The file spells them as a list, if only of one.
    pub is_list: bool,
}

/// Reads the one `noun` at the top level of a file, or each of those under that key.
pub(crate) fn read_each<T>(
    path: &Path,
    noun: &'static str,
    mut read: impl FnMut(Field, &mut Reader) -> Option<T>,
) -> Result<Contents<T>, Error> {
    let text = Text::read(path)?;
    let mut reader = Reader::of(path);
    text.check()?;
    let mut contents = Contents { items: Vec::new(), is_list: false };
    if let Some(root) = document::parse(&text, &mut reader) {
        for body in bodies(&root, noun, &mut reader) {
            contents.is_list |= matches!(body.item.value, Value::List(_));
            for table in reader.some(body) {
                contents.items.extend(read(table, &mut reader));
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
            for field in others {
                reader.unknown(field, &[noun]);
            }
            bodies
        }
        _ => vec![root],
    }
}

fn workload(table: Field, reader: &mut Reader) -> Option<Workload> {
    let before = reader.count();
    let fields = keys::in_order(reader.table(table));
    let mut workload = Workload::from_spec(Spec::new(Name::lossy(""), RuntimeKind::Process));
    let known = key::names(keys::WORKLOAD);
    for &field in &fields {
        keys::read(field, &mut workload, &known, reader);
    }
    keys::combine(&fields, &mut workload);
    let whole = reader.count() == before;
    if fields.iter().all(|field| field.key != "name") && (whole || !fields.is_empty()) {
        reader.problem(table.item.line, "the workload needs a `name`");
    }
    conclude(
        table,
        &fields,
        &["command", "package", "image", "task", "actors", "runtime"],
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
    // A command may bring a package or an image along.
    let given = kinds.iter().filter(|key| !["package", "image"].contains(key) || find("command").is_none());
    match (given.filter_map(|key| find(key)).collect::<Vec<_>>().as_slice(), find("args")) {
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
