//! The groups and examples in `--help`, and `completions`.

use clap::{Arg, Command, CommandFactory};
use clap_complete::Shell;

use crate::args::Args;
use crate::output::Output;

/// Each is shown for every command whose words it begins with. What follows a `|`, `>` or `<` is the shell's.
const EXAMPLES: &str = "
demo
id
up web.toml --listen 0.0.0.0:7420 --label zone=eu-1
up --members a:7420,b:7420,c:7420 --cluster-secret-file cluster.secret
cluster-secret > cluster.secret
host --join TOKEN
down
down --hand-over
peers check peers.toml
peers add gpu1.example:7420 pinned
peers apply peers.toml --dry-run
peers remove gpu1
peers forget gpu1.example:7420
peers ls
invite --tier pinned --uses 10 --expires 2h
invite --controller
invite --operator --role admin --name ann
invite --operator --role deploy --prefix shop- --name ci --expires 90d
login TOKEN
login --cluster staging < staging.token
clusters ls
clusters use staging
clusters rm staging
operators ls
operators revoke ann
operators whoami
invite ls
invite revoke rack-4
invite rotate --grace 0s
join-policy both
join-secret new
join-secret show > join.token
join-secret wipe
federation export > ours.json
federation import theirs.json --tier paired
federation remove lab
federation ls
nodes --json
node ls
node show gpu1
node drain gpu1 --wait
node drain gpu1 --move-volumes --wait
node disable gpu1
node enable gpu1
node label gpu1 zone=eu-2
node retire gpu1 --wait
node retire gpu3 --lost
node forget gpu3
node revoke gpu3
node tier gpu1 discovered
controllers ls
controllers add gpu2
controllers remove gpu2
controllers recover
backup monday.backup --recovery-key recovery.key
restore monday.backup --recovery-key recovery.key --dir new-state
check web.toml
apply web.toml --wait --timeout 2m
apply web.json --if-revision 4
apply deploy/ --prune --set shop
diff web.toml
schema > workload.schema.json
show web > web.toml
history web
definition web > web.json
workloads
ps web --all
top --sort memory
logs web --follow -n 20
logs web/2 --since 10m -t
exec web -- sh
exec db/0 -- pg_dump shop > shop.sql
restart web --replica 2 --wait
promote web --wait
scale web 5 --wait
stop web
start web
unload web
rollback web --wait
explain web --replica 2
rebalance --dry-run
resolve web --watch
forward web:http 127.0.0.1:8080
ingress show
ingress set proxy
ingress clear
job submit --wait -- cargo test
job submit --package ci.moor --attempts 2 -- --suite unit
job submit --wait --image alpine:3 -- echo hello
job submit nightly.toml
job submit --after 7,8 -- ./merge
job ls --state failed
job show 7
job logs 7 --follow
job wait 7 --timeout 10m
job output 7 --out result.tar
job cancel 7
job queue --keep 1000 --keep-for 2d
schedule apply nightly.toml
schedule ls
schedule show nightly
schedule pause nightly
schedule resume nightly
schedule run nightly
schedule rm nightly
actor call counter ann@example.com 5
actor call counter ann@example.com 5 --id order-17
state ls
state rm counter
pack app
pack dist --entry linux-x86_64=x86/app --entry linux-aarch64=arm/app --key release.key
package keygen release.key
package verify app.moor
package ls
package revoke app.moor
package revoked
image ls
image revoke sha256:HEX
secret set db/password < password.txt
secret set --file tls/cert=cert.pem --file tls/key=key.pem
secret set db/password --roll --wait < password.txt
secret ls
secret show db/password
secret rm db/password --if-revision 3
secret rotate
volume ls
volume show data
volume create data gpu1
volume adopt photos gpu1 /srv/photos --wait
volume move data --to gpu2 --wait
volume reclaim data gpu2
volume rm data
volume rm data --now
volume snapshot data --every 1h --keep 24
volume snapshots data
volume restore data --wait
volume export data data.tar
volume import copy data.tar
cutover edit spring --mutation first --if-revision 0 --volume data gpu2
cutover start spring --wait
cutover show spring
cutover ls
cutover rm spring
timing --preset poor-links
audit verify
events --json
ui
metrics --listen 127.0.0.1:9420
doctor
completions bash >> ~/.bash_completion
sim run --seeds 0..1000
sim replay seed-7.scenario --report seven.html
sim show 7 > seed-7.scenario
sim pack nodes.csv tasks.csv --out placed.csv
sim pack nodes.csv tasks.csv --replay
";

/// The commands by task, as `moorline --help` lists them.
pub const GROUPS: [(&str, &str); 8] = [
    ("Run nodes", "demo up host down id cluster-secret"),
    ("Deploy", "apply diff check schema scale restart promote rollback stop start unload rebalance"),
    ("Look and debug", "workloads ps top logs exec show history definition explain events ui metrics doctor"),
    ("Run jobs and actors", "job schedule actor state"),
    ("Give work what it needs", "secret volume cutover pack package image resolve forward ingress"),
    (
        "Trust hosts and operators",
        "invite login clusters operators peers join-policy join-secret federation audit",
    ),
    ("Keep the cluster", "nodes node controllers timing backup restore"),
    ("Other", "sim completions"),
];

/// The grammar, with its groups and examples.
pub fn command() -> Command {
    let root = Args::command();
    // clap can head groups of options, but not of commands.
    let heading = *root.get_styles().get_header();
    let literal = *root.get_styles().get_literal();
    let mut groups = String::new();
    for (title, names) in GROUPS {
        groups += &format!("{heading}{title}:{heading:#}\n");
        for name in names.split(' ') {
            let about = root.find_subcommand(name).and_then(Command::get_about).expect("each is a command");
            groups += &format!("  {literal}{name:16}{literal:#}{about}\n");
        }
        groups.push('\n');
    }
    let template = format!(
        "{{about}}\n\n{{usage-heading}} {{usage}}\n\n{groups}{heading}Options:{heading:#}\n{{options}}{{after-help}}"
    );
    root.help_template(template).mut_subcommands(|verb| with_examples(verb, ""))
}

fn with_examples(command: Command, parents: &str) -> Command {
    let path = format!("{parents}{} ", command.get_name());
    let own = EXAMPLES.lines().filter(|line| format!("{line} ").starts_with(&path));
    let lines: String = own.map(|line| format!("\n  moorline {line}")).collect();
    let command = command.mut_args(|arg| described(arg, parents.trim_end()));
    let command = command.mut_subcommands(|verb| with_examples(verb, &path));
    if lines.is_empty() { command } else { command.after_help(format!("Examples:{lines}")) }
}

/// Describes the arguments that many commands share. `noun` is the command above this one.
fn described(arg: Arg, noun: &str) -> Arg {
    match arg.get_id().as_str() {
        _ if arg.get_help().is_some() => arg,
        "node" => arg.help("A node's name, its id, or four or more characters of its id"),
        "workload" => arg.help("The workload's name"),
        "name" => arg.help(format!("The {noun}'s name")),
        "id" => arg.help(format!("The {noun}'s id")),
        _ => arg,
    }
}

/// Only for completions: the types' own parsers take other spellings too, and give better errors.
fn with_words(command: Command) -> Command {
    let offer = |arg: Arg| match arg.get_id().as_str() {
        "tier" => arg.value_parser(["discovered", "paired", "pinned"]),
        "policy" => arg.value_parser(["invitation", "secret", "both"]),
        "role" => arg.value_parser(["read", "deploy", "admin"]),
        "state" => arg.value_parser(["queued", "running", "succeeded", "failed", "cancelled"]),
        _ => arg,
    };
    command.mut_args(offer).mut_subcommands(with_words)
}

pub fn completions(shell: Shell, out: Output) {
    let mut script = Vec::new();
    clap_complete::generate(shell, &mut with_words(command()), "moorline", &mut script);
    let script = String::from_utf8_lossy(&script);
    out.show(&serde_json::json!({"script": script}), || script.trim_end().into());
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn every_command_has_an_example_and_describes_each_argument() {
        let root = command();
        let mut unvisited = vec![(String::from("moorline"), &root)];
        while let Some((path, verb)) = unvisited.pop() {
            assert!(verb.get_after_help().is_some(), "`{path}` has no example");
            for arg in verb.get_arguments() {
                assert!(arg.get_help().is_some(), "`{path}` does not describe `{arg:?}`");
            }
            unvisited.extend(verb.get_subcommands().map(|verb| (format!("{path} {verb}"), verb)));
        }
    }

    #[test]
    fn every_command_is_in_one_group() {
        let mut grouped = Vec::from_iter(GROUPS.iter().flat_map(|(_, names)| names.split(' ')));
        let root = command();
        let mut all = Vec::from_iter(root.get_subcommands().map(Command::get_name));
        grouped.sort();
        all.sort();
        assert_eq!(grouped, all);
    }

    #[test]
    fn every_example_parses() {
        for line in EXAMPLES.trim().lines() {
            let words = line.split(['|', '>', '<']).next().unwrap().split_whitespace();
            let parsed = command().try_get_matches_from(["moorline"].into_iter().chain(words));
            assert!(parsed.is_ok(), "{line}: {}", parsed.unwrap_err());
        }
    }
}
