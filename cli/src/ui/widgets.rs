//! What a view is made of. All of it is plain text, which the page's script lays out.

use std::fmt::Display;

use serde::Serialize;

use crate::output::printable;

const CELL_CHARS: usize = 600;

#[derive(Serialize)]
pub struct Section {
    pub id: &'static str,
    title: String,
    #[serde(flatten)]
    pub body: Body,
}

#[derive(Serialize)]
#[serde(tag = "kind", rename_all = "lowercase")]
pub enum Body {
    Table(Table),
    Facts {
        facts: Vec<(&'static str, Cell)>,
    },
    Plots {
        plots: Vec<Plot>,
    },
    Text {
        text: String,
    },
    /// The script follows it through requests of its own, since a host may be slow.
    Log {
        of: String,
    },
}

#[derive(Serialize)]
pub struct Table {
    columns: &'static [&'static str],
    rows: Vec<Row>,
    /// What stands in place of no rows, or else below them.
    note: String,
    total: usize,
    page: usize,
    pages: usize,
    #[serde(skip)]
    page_length: usize,
    /// The cluster has applied the filter already, to more than the cells show.
    #[serde(skip)]
    is_filtered: bool,
}

#[derive(Serialize)]
pub struct Row {
    /// Tells it from the others from one reading to the next, so that the script can leave its element in place.
    key: String,
    cells: Vec<Cell>,
}

#[derive(Serialize)]
pub struct Cell {
    text: String,
    tone: Tone,
    /// A second, smaller line.
    #[serde(skip_serializing_if = "Option::is_none")]
    detail: Option<String>,
    /// From 0 to 1.
    #[serde(skip_serializing_if = "Option::is_none")]
    meter: Option<f64>,
    /// The address of another view.
    #[serde(skip_serializing_if = "Option::is_none")]
    link: Option<String>,
}

/// The worst comes first.
#[derive(Clone, Copy, PartialEq, Eq, PartialOrd, Ord, Serialize)]
#[serde(rename_all = "lowercase")]
pub enum Tone {
    Bad,
    Warning,
    Good,
    Plain,
    Quiet,
    Code,
}

#[derive(Serialize)]
pub struct Plot {
    pub title: String,
    pub latest: String,
    pub peak: String,
    /// Seconds before the reading, and the value then. Oldest first.
    pub points: Vec<(u32, f32)>,
}

impl Section {
    pub fn new(id: &'static str, title: impl Display, body: Body) -> Self {
        Self { id, title: shortened(title), body }
    }

    pub fn text(id: &'static str, title: &str, text: impl Display) -> Self {
        Self::new(id, title, Body::Text { text: printable(&text.to_string()) })
    }

    /// Leaves out the facts that are empty.
    pub fn facts(title: impl Display, facts: impl IntoIterator<Item = (&'static str, Cell)>) -> Self {
        Self::new(
            "facts",
            title,
            Body::Facts { facts: facts.into_iter().filter(|(_, cell)| !cell.text.is_empty()).collect() },
        )
    }
}

impl Table {
    pub fn new(columns: &'static [&'static str], rows: impl IntoIterator<Item = Row>) -> Self {
        let rows = Vec::from_iter(rows);
        let note = if rows.is_empty() { "There are none." } else { "" }.into();
        Self { columns, rows, note, total: 0, page: 0, pages: 1, page_length: 15, is_filtered: false }
    }

    pub fn titled(self, id: &'static str, title: &str) -> Section {
        Section::new(id, title, Body::Table(self))
    }

    pub fn page_length(self, page_length: usize) -> Self {
        Self { page_length, ..self }
    }

    pub fn note(self, note: impl Display) -> Self {
        Self { note: shortened(note), ..self }
    }

    pub fn filtered_already(self) -> Self {
        Self { is_filtered: true, ..self }
    }

    /// By the tone of that column. The order within each tone stays.
    pub fn worst_first(mut self, column: usize) -> Self {
        self.rows.sort_by_key(|row| row.cells[column].tone);
        self
    }

    /// Keeps one page of the rows that have every word of the filter, which is in lower case.
    pub fn turn_to(&mut self, filter: &str, page: usize) {
        let all = self.rows.len();
        if !self.is_filtered {
            self.rows.retain(|row| filter.split_whitespace().all(|word| row.has(word)));
        }
        self.total = self.rows.len();
        if self.total < all {
            self.note = format!("The filter hides {} of {all}.", all - self.total);
        }
        self.pages = self.total.div_ceil(self.page_length).max(1);
        self.page = page.min(self.pages - 1);
        self.rows.drain(..self.page * self.page_length);
        self.rows.truncate(self.page_length);
    }
}

impl Row {
    pub fn new(key: impl Display, cells: impl Into<Vec<Cell>>) -> Self {
        Self { key: key.to_string(), cells: cells.into() }
    }

    fn has(&self, word: &str) -> bool {
        let mut texts = self.cells.iter().flat_map(|cell| cell.detail.iter().chain([&cell.text]));
        texts.any(|text| text.to_lowercase().contains(word))
    }
}

impl Cell {
    pub fn of(text: impl Display) -> Self {
        Self { text: shortened(text), tone: Tone::Plain, detail: None, meter: None, link: None }
    }

    pub fn maybe(text: Option<impl Display>) -> Self {
        text.map_or_else(|| Self::of(""), Self::of)
    }

    pub fn list(items: impl IntoIterator<Item = impl Display>) -> Self {
        Self::of(Vec::from_iter(items.into_iter().map(|item| item.to_string())).join(", "))
    }

    pub fn pairs(pairs: impl IntoIterator<Item = (impl Display, impl Display)>) -> Self {
        Self::list(pairs.into_iter().map(|(key, value)| format!("{key}={value}")))
    }

    /// The name of a workload, a host, a job or a volume, which leads to its view.
    pub fn named(kind: &str, name: impl Display) -> Self {
        Self::of(&name).link(format!("{kind}/{name}"))
    }

    pub fn maybe_named(kind: &str, name: Option<impl Display>) -> Self {
        name.map_or_else(|| Self::of(""), |name| Self::named(kind, name))
    }

    pub fn load(used: f64, all: f64, text: String) -> Self {
        if all > 0.0 { Self { meter: Some((used / all).min(1.0)), ..Self::of(text) } } else { Self::of("") }
    }

    pub fn tone(self, tone: Tone) -> Self {
        Self { tone, ..self }
    }

    pub fn detail(self, text: impl Display) -> Self {
        Self { detail: Some(shortened(text)).filter(|text| !text.is_empty()), ..self }
    }

    pub fn link(self, address: impl Into<String>) -> Self {
        Self { link: Some(address.into()), ..self }
    }
}

fn shortened(text: impl Display) -> String {
    let text = printable(&text.to_string());
    text.char_indices().nth(CELL_CHARS).map(|(end, _)| format!("{}…", &text[..end])).unwrap_or(text)
}
