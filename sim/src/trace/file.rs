//! A trace's CSV files.

use std::collections::BTreeSet;
use std::path::Path;

use moorline::{Error, ErrorCode};
use moorline_kernel::base::clip;
use moorline_kernel::limits;

use super::packing::Packing;
use super::row::Row;

const LARGEST: u64 = 256 << 20;
const TASKS: usize = 2_000_000;
/// Problems that are shown for one file.
const SHOWN: usize = 25;

const TOTALS: &str = "this looks like a row of totals; delete it";

/// The names of a file's columns: its rows' name, GPU count, share of each, and models.
struct Columns {
    name: &'static str,
    gpus: &'static str,
    share: Option<&'static str>,
    models: &'static str,
    most: usize,
    /// Whether its rows say when they come and go.
    timed: bool,
}

const NODE: Columns =
    Columns { name: "sn", gpus: "gpu", share: None, models: "model", most: limits::NODES, timed: false };
const TASK: Columns = Columns {
    name: "name",
    gpus: "num_gpu",
    share: Some("gpu_milli"),
    models: "gpu_spec",
    most: TASKS,
    timed: false,
};
const TIMES: [&str; 2] = ["creation_time", "deletion_time"];
/// In seconds. It leaves room for times that count from 1970.
const LATEST: u64 = 1 << 36;

/// Returns the nodes and the tasks.
pub(super) fn read(nodes: &Path, tasks: &Path, timed: bool) -> Result<(Vec<Row>, Vec<Row>), Error> {
    let mut problems = Vec::new();
    let [nodes, tasks] = [(nodes, NODE), (tasks, Columns { timed, ..TASK })].map(|(path, columns)| {
        let mut found = Vec::new();
        let text =
            moorline::ports::read_text(path, LARGEST).map_err(|error| problems.push(error.to_string()));
        let rows = text.map(|text| rows(&text, &columns, &mut found)).unwrap_or_default();
        problems.extend(
            found.iter().map(|(line, why)| format!("{}: line {line}: {}", path.display(), clip(why, 400))),
        );
        rows
    });
    if problems.is_empty() {
        Ok((nodes, tasks))
    } else {
        Err(Error::new(ErrorCode::InvalidFile, problems.join("\n")))
    }
}

fn rows(text: &str, columns: &Columns, problems: &mut Vec<(usize, String)>) -> Vec<Row> {
    // Spreadsheets save with semicolons in some countries, or with tabs.
    let first = text.lines().find(|line| !line.trim().is_empty()).unwrap_or_default();
    let delimiter =
        [b'\t', b';', b','].into_iter().max_by_key(|mark| first.bytes().filter(|byte| byte == mark).count());
    let mut reader = csv::ReaderBuilder::new();
    reader.has_headers(false).flexible(true).trim(csv::Trim::All).delimiter(delimiter.unwrap_or(b','));
    let records = reader
        .from_reader(text.as_bytes())
        .into_records()
        .map(|record| record.expect("it is text, in memory"));
    // The reader gives a record the position at which it began to skip blank lines.
    let line = |record: &csv::StringRecord| {
        record.position().map_or(1, |at| {
            at.line() as usize + text[at.byte() as usize..].bytes().take_while(|b| *b == b'\n').count()
        })
    };
    let mut records = records.filter(|record| record.iter().any(|field| !field.is_empty()));
    let header = records.find(|record| !record[0].starts_with("sep=")).unwrap_or_default();
    let position = |column: &str| header.iter().position(|name| name.eq_ignore_ascii_case(column));
    let always = [columns.name, "cpu_milli", "memory_mib", columns.gpus];
    let times = TIMES.into_iter().filter(|_| columns.timed);
    for column in always.into_iter().chain(columns.share).chain(times) {
        match header.iter().filter(|name| name.eq_ignore_ascii_case(column)).count() {
            0 => problems
                .push((line(&header), format!("the first line must name the columns, and lacks `{column}`"))),
            1 => {}
            _ => problems.push((line(&header), format!("there are two columns called `{column}`"))),
        }
    }
    let mut rows = Vec::new();
    let mut lines = Vec::new();
    let mut names = BTreeSet::new();
    for record in records.take(if problems.is_empty() { usize::MAX } else { 0 }) {
        let row = match record.iter().skip(header.len()).any(|field| !field.is_empty()) {
            true => Err(format!("it has {} fields, and the first line has {}", record.len(), header.len())),
            false => {
                row(columns, |column| position(column).and_then(|at| record.get(at)).unwrap_or_default())
            }
        };
        match row {
            _ if problems.len() >= SHOWN => break,
            _ if rows.len() >= columns.most => {
                problems.push((line(&record), format!("there can be at most {} rows", columns.most)));
                break;
            }
            Ok(row) if columns.share.is_none() && !names.insert(row.name.clone()) => {
                problems.push((line(&record), format!("there are two nodes called `{}`", row.name)))
            }
            Ok(row) => {
                rows.push(row);
                lines.push(line(&record));
            }
            // Sums are often out of range, or in words.
            Err(_) if record.iter().any(says_total) => problems.push((line(&record), TOTALS.into())),
            Err(why) => problems.push((line(&record), why)),
        }
    }
    problems.extend(totals(&rows).map(|at| (lines[at], TOTALS.to_owned())));
    rows
}

fn says_total(name: &str) -> bool {
    const WORDS: &str = "total totals totale totaal totalt subtotal sum summe suma somme summa gesamt gesamtergebnis ergebnis razem итого всего 合計 合计 总计 합계";
    // A machine may well be called `total-3`.
    let name = name.to_lowercase();
    name.split([' ', ':']).any(|word| WORDS.split(' ').any(|known| known == word))
}

/// The positions of a spreadsheet's rows of totals. A large machine can equal two or three small ones by chance, so
/// with so few, the sums alone are not enough.
fn totals(rows: &[Row]) -> impl Iterator<Item = usize> {
    let amounts = |row: &Row| [row.cpu_millis, row.memory, row.gpus.into()].map(u128::from);
    let add = |sum: [u128; 3], one: [u128; 3]| std::array::from_fn(|at| sum[at] + one[at]);
    let all = rows.iter().map(amounts).fold([0; 3], add);
    let with_models = rows.iter().any(|row| !row.models.is_empty());
    let is_total = move |row: &Row| {
        let is_sum = rows.len() > 2 && all != [0; 3] && amounts(row).map(|amount| amount * 2) == all;
        let odd = rows.len() > 4 || (with_models && row.gpus > 0 && row.models.is_empty());
        (is_sum && odd) || (rows.len() > 1 && says_total(&row.name))
    };
    (0..rows.len()).filter(move |at| is_total(&rows[*at])).take(SHOWN)
}

fn row<'a>(columns: &Columns, field: impl Fn(&str) -> &'a str) -> Result<Row, String> {
    let number = |column: &str, most: u64| {
        let whole =
            field(column).parse::<f64>().ok().filter(|n| n.fract() == 0.0 && (0.0..=most as f64).contains(n));
        // In some countries `64.000` is sixty-four thousand.
        let whole =
            whole.filter(|_| field(column).split_once('.').is_none_or(|(_, digits)| digits.len() != 3));
        let wrong = || format!("`{column}` must be a whole number from 0 to {most}, not `{}`", field(column));
        whole.map(|number| number as u64).ok_or_else(wrong)
    };
    let models =
        field(columns.models).split('|').map(str::trim).filter(|model| !matches!(*model, "" | "nan" | "NaN"));
    let [created, deleted] = TIMES.map(|column| if columns.timed { number(column, LATEST) } else { Ok(0) });
    let arrives = created?;
    let row = Row {
        arrives,
        runs_for: deleted?.checked_sub(arrives).ok_or("`deletion_time` is before `creation_time`")?,
        name: field(columns.name).to_owned(),
        cpu_millis: number("cpu_milli", 1_000_000_000)?,
        memory: number("memory_mib", 1 << 33)? << 20,
        gpus: number(columns.gpus, limits::ITEMS as u64)? as u32,
        gpu_millis: columns.share.map_or(Ok(1000), |column| number(column, 1000))? as u32,
        models: models.map(str::to_owned).collect(),
    };
    if row.name.is_empty() {
        Err(format!("`{}` is empty", columns.name))
    } else if row.gpus > 0 && row.gpu_millis == 0 {
        Err("it asks for GPUs, and for 0 thousandths of each; write 1000 for whole devices".into())
    } else {
        Ok(row)
    }
}

pub(super) fn write(nodes: &[Row], tasks: &[Row], packing: &Packing) -> Vec<u8> {
    let mut writer = csv::Writer::from_writer(Vec::new());
    let mut write = |fields: [&str; 3]| writer.write_record(fields).expect("it is written to memory");
    write(["name", "node", "gpus"]);
    for (task, place) in tasks.iter().zip(&packing.places) {
        let devices: Vec<_> = place.iter().flat_map(|(_, devices)| devices).map(usize::to_string).collect();
        write([&task.name, place.as_ref().map_or("", |(node, _)| &nodes[*node].name), &devices.join("|")]);
    }
    writer.into_inner().expect("it is written to memory")
}
