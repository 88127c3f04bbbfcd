//! Values that several keys have.

use moorline_kernel::base::Error;
use moorline_kernel::model::RuntimeKind;
use serde_json::Value as Json;

use crate::files::item::Value;
use crate::files::reader::{Field, Reader};

pub(crate) fn versioned(
    field: Field,
    reader: &mut Reader,
    parse: fn(&str) -> Result<RuntimeKind, Error>,
) -> Option<RuntimeKind> {
    let text = reader.word(field)?;
    reader.note(field.item.line, parse(text.trim()))
}

pub(super) fn words(field: Field, reader: &mut Reader) -> impl Iterator<Item = String> {
    reader.some(field).into_iter().filter_map(|item| reader.word(item))
}

pub(super) fn command(field: Field, reader: &mut Reader) -> Vec<String> {
    if let Value::Text(_) = field.item.value {
        let advice = "a list, such as [\"sleep\", \"60\"]; there is no shell unless you write [\"sh\", \"-c\", \"...\"]";
        return reader.expected(field, advice).unwrap_or_default();
    }
    reader.list(field).into_iter().filter_map(|arg| reader.word(arg)).collect()
}

pub(super) fn strings(items: impl IntoIterator<Item: ToString>) -> Json {
    items.into_iter().map(|item| item.to_string()).collect()
}
