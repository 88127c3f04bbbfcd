//! Reads a node's settings from TOML or JSON. The keys are the command line's flags.

use std::path::Path;

use moorline_kernel::base::{Addr, Error};

use super::{Amounts, Declared, Settings, parse_controller};
use crate::files::document;
use crate::files::reader::{Field, Reader, set};
use crate::files::shape::{self, Described, Shape};
use crate::files::text::Text;
use crate::logs::Sink;

const AMOUNTS: Shape = Shape::Map(&Shape::Either(&[Shape::Number, Shape::Text]));
const LEVEL: Shape = Shape::OneOf(&["none", "standard", "strict"]);
const GPU: [Described; 4] = [
    ("model", Shape::Word, "Its model"),
    ("memory", Shape::Word, "Such as 24GiB"),
    ("id", Shape::Word, "What instances are told"),
    ("count", Shape::Count, "How many there are"),
];

pub(crate) const KEYS: &[Described] = &[
    ("name", Shape::Word, "The node's name"),
    ("listen", Shape::Each(&Shape::Text), "Addresses to listen on"),
    ("advertise", Shape::Text, "Where others dial it"),
    ("labels", Shape::Map(&Shape::Word), "For workloads' rules"),
    ("capacity", AMOUNTS, "In place of what was probed"),
    ("reserve", AMOUNTS, "What the host keeps for itself"),
    ("gpus", Shape::Each(&Shape::Table(|| GPU.into())), "GPUs that nvidia-smi does not find"),
    ("run_as", Shape::Word, "The user of every process"),
    ("isolation", LEVEL, "For processes that name no level"),
    ("min_isolation", LEVEL, "The least that any process has"),
    ("adopt_under", Shape::Text, "Directories below this one can become volumes"),
    ("mdns", Shape::Flag, "Whether it finds nodes on the local network"),
    ("bootstrap", Shape::WORDS, "Nodes through which it finds others"),
    ("join_file", Shape::Text, "The file that has its token"),
    ("controllers", Shape::Each(&Shape::Text), "Those that it obeys, as ID or ID@ADDRESS"),
    ("members", Shape::WORDS, "The controllers' addresses"),
    ("cluster_secret_file", Shape::Text, "The file that has the cluster secret"),
    ("app_version", Shape::Word, "The version of what is installed here"),
    ("peers", Shape::Text, "A peer file to watch"),
    ("no_host", Shape::Flag, "Whether it runs no work"),
    ("restart_grace", Shape::Word, "How long the leader waits for it to restart"),
    ("concurrency", Shape::Count, "Jobs at once"),
    ("trust_signers", Shape::WORDS, "The keys whose packages it runs"),
    ("packages_only", Shape::Flag, "Whether it refuses bare commands"),
    ("package_cache", Shape::Word, "The most that packages and images may take"),
    ("no_exec", Shape::Flag, "Whether it refuses `exec`"),
    ("ship_logs", Shape::Text, "journald, tcp:HOST:PORT, unix:SOCKET or file:PATH"),
];

pub(crate) fn read(path: &Path) -> Result<Settings, Error> {
    let text = Text::read(path)?;
    let mut reader = Reader::of(path);
    let mut settings = Settings::default();
    text.check()?;
    let root = document::parse(&text, &mut reader);
    for field in root.as_ref().map(|item| reader.table(Field { key: "the file", item })).unwrap_or_default() {
        match field.key {
            "name" => settings.name = reader.parsed(field),
            "listen" => settings.listen = each(field, &mut reader, Addr::parse_listen),
            "advertise" => settings.advertise = reader.parsed(field),
            "controllers" => settings.controllers = each(field, &mut reader, parse_controller),
            "labels" => {
                for label in reader.table(field) {
                    settings.labels.extend(reader.word(label).map(|value| (label.key.to_owned(), value)));
                }
            }
            "capacity" => settings.capacity = amounts(field, &mut reader),
            "reserve" => settings.reserve = amounts(field, &mut reader),
            "gpus" => {
                settings.gpus =
                    reader.some(field).into_iter().filter_map(|one| gpu(one, &mut reader)).collect()
            }
            "run_as" => settings.run_as = reader.word(field),
            "isolation" => settings.isolation = reader.parsed(field),
            "min_isolation" => settings.min_isolation = reader.parsed(field),
            "mdns" => set(&mut settings.mdns, reader.flag(field)),
            "bootstrap" => settings.bootstrap = reader.each(field),
            "adopt_under" => settings.adopt_under = reader.path(field),
            "join_file" => settings.join_file = reader.path(field),
            "members" => settings.members = reader.each(field),
            "cluster_secret_file" => settings.cluster_secret_file = reader.path(field),
            "app_version" => settings.app_version = reader.parsed(field),
            "concurrency" => settings.concurrency = reader.count_of(field),
            "trust_signers" => {
                settings.signers = reader.each(field);
                if settings.signers.is_empty() && !reader.has_problem_on(field.item.line) {
                    reader.problem(
                        field.item.line,
                        "an empty `trust_signers` would trust every signer; leave it out if that is meant",
                    );
                }
            }
            "packages_only" => set(&mut settings.packages_only, reader.flag(field)),
            "package_cache" => settings.package_cache = reader.size(field),
            "no_exec" => set(&mut settings.no_exec, reader.flag(field)),
            "ship_logs" => settings.ship_logs = reader.parsed(field).map(|sink: Sink| sink.beside(path)),
            "no_host" => set(&mut settings.no_host, reader.flag(field)),
            "peers" => settings.peer_file = reader.path(field),
            "restart_grace" => settings.restart_grace = reader.duration(field),
            _ => reader.unknown(field, &shape::names(KEYS)),
        }
    }
    reader.finish(path, settings)
}

fn amounts(table: Field, reader: &mut Reader) -> Amounts {
    let mut amounts = Amounts::default();
    for field in reader.table(table) {
        match field.key {
            "cpu" => amounts.cpu_millis = reader.cpu(field),
            "memory" => amounts.memory = reader.size(field),
            key => amounts.custom.extend(
                reader.note(field.item.line, Amounts::counted(key)).zip(reader.count_of::<u64>(field)),
            ),
        }
    }
    amounts
}

fn gpu(table: Field, reader: &mut Reader) -> Option<Declared> {
    let before = reader.count();
    let mut gpu = Declared::default();
    for field in reader.table(table) {
        match field.key {
            "model" => gpu.model = reader.word(field),
            "memory" => gpu.memory = reader.size(field),
            "id" | "uuid" => gpu.id = reader.parsed(field),
            "count" => gpu.count = reader.count_of(field),
            _ => reader.unknown(field, &shape::names(&GPU)),
        }
    }
    (reader.count() == before).then(|| reader.note(table.item.line, gpu.checked()))?
}

fn each<T>(field: Field, reader: &mut Reader, parse: fn(&str) -> Result<T, Error>) -> Vec<T> {
    let items = reader.some(field).into_iter();
    items
        .filter_map(|item| reader.text(item).and_then(|text| reader.note(item.item.line, parse(text))))
        .collect()
}
