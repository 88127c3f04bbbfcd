//! Makes `docs/commands.md` of the command line's grammar, and tests that the file is that.

use std::fmt::Write;

use clap::{Arg, Command};

use crate::help::{GROUPS, command};

const HEAD: &str = "# Commands

This page is made from the command's own definition. `moorline COMMAND --help` describes each flag, and gives examples.
[Output](output.md) has the JSON, the exit statuses and the error codes.

A command talks to the node in its state directory, or to the cluster that the directory has [logged in](operators.md) to.
NODE is a name, an id, or four or more characters of an id.
";

/// Text for one cell of a table.
fn cell(text: impl ToString) -> String {
    text.to_string().replace('|', "\\|")
}

fn spelling(arg: &Arg) -> String {
    let value = match arg.get_value_names() {
        Some([name, ..]) => name.to_string(),
        _ => arg.get_id().as_str().to_uppercase(),
    };
    match arg.get_long() {
        Some(flag) if arg.get_action().takes_values() => format!("--{flag} {value}"),
        Some(flag) => format!("--{flag}"),
        None if arg.is_last_set() => format!("-- {value}..."),
        None if matches!(arg.get_action(), clap::ArgAction::Append) => format!("{value}..."),
        None => value,
    }
}

/// A row for the command, and one for each below it. The node's flags have a table of their own.
fn rows(page: &mut String, parents: &str, verb: &Command) {
    let mut usage = format!("{parents}{}", verb.get_name());
    let path = format!("{usage} ");
    if !verb.is_subcommand_required_set() {
        let mut flags = Vec::new();
        for arg in verb.get_arguments().filter(|arg| !arg.is_hide_set()) {
            match (arg.is_required_set(), arg.get_long()) {
                (true, _) => usage += &format!(" {}", spelling(arg)),
                (false, None) => usage += &format!(" [{}]", spelling(arg)),
                (false, Some(flag)) => flags.push(format!("`--{flag}`")),
            }
        }
        let flags = if matches!(&*path, "up " | "host ") { "See below".into() } else { flags.join(" ") };
        let about = verb.get_about().expect("each command is described");
        writeln!(page, "| `{}` | {} | {flags} |", cell(usage), cell(about)).unwrap();
    }
    for below in verb.get_subcommands() {
        rows(page, &path, below);
    }
}

fn flags<'a>(page: &mut String, title: &str, args: impl Iterator<Item = &'a Arg>) {
    writeln!(page, "\n| {title} | Meaning |\n|---|---|").unwrap();
    for arg in args.filter(|arg| arg.get_long().is_some()) {
        let variable = arg.get_env().map(|name| format!(", `{}`", name.display())).unwrap_or_default();
        let help = arg.get_help().expect("each argument is described");
        writeln!(page, "| `{}`{variable} | {} |", cell(spelling(arg)), cell(help)).unwrap();
    }
}

fn page() -> String {
    let root = command();
    let verb = |name| root.find_subcommand(name).expect("it is a command");
    let mut page = String::from(HEAD);
    flags(&mut page, "On any command", root.get_arguments());
    for (title, names) in GROUPS {
        writeln!(page, "\n## {title}\n\n| Command | Does | Flags |\n|---|---|---|").unwrap();
        for name in names.split(' ') {
            rows(&mut page, "", verb(name));
        }
    }
    let has = |name, arg: &Arg| verb(name).get_arguments().any(|other| other.get_id() == arg.get_id());
    page += "\n## A node's flags\n";
    flags(&mut page, "Of `up` and `host`", verb("up").get_arguments().filter(|arg| has("host", arg)));
    flags(&mut page, "Of `up`", verb("up").get_arguments().filter(|arg| !has("host", arg)));
    flags(&mut page, "Of `host`", verb("host").get_arguments().filter(|arg| !has("up", arg)));
    page
}

#[test]
fn the_manual_has_the_commands_as_they_are_defined() {
    let path = concat!(env!("CARGO_MANIFEST_DIR"), "/../docs/commands.md");
    if std::env::var_os("MOORLINE_BLESS").is_some() {
        std::fs::write(path, page()).unwrap();
    }
    assert!(std::fs::read_to_string(path).unwrap() == page(), "run this test with MOORLINE_BLESS=1");
}
