//! Keys that are declared once, and from which reading a table, writing it and its schema all follow.

use serde_json::{Map, Value};

use super::reader::{Field, Reader};
use super::shape::{Described, Shape};

/// One key of a table. It is read into a `T`, and written from a `W`. Those differ where the keys are first gathered in
/// a draft, because they only have a meaning together.
pub(crate) struct Key<T, W = T> {
    pub name: &'static str,
    pub shape: Shape,
    /// For the schema.
    pub about: &'static str,
    /// Stores the value, or reports to the reader what is wrong with it.
    pub read: fn(Field, &mut T, &mut Reader),
    /// The value in the normal form, which must read back the same. `None` leaves the key out.
    pub write: fn(&W) -> Option<Value>,
}

pub(crate) fn find<'a, T, W>(keys: &'a [Key<T, W>], name: &str) -> Option<&'a Key<T, W>> {
    keys.iter().find(|key| key.name == name)
}

pub(crate) fn names<T, W>(keys: &[Key<T, W>]) -> Vec<&'static str> {
    keys.iter().map(|key| key.name).collect()
}

pub(crate) fn describe<T, W>(keys: &[Key<T, W>]) -> Vec<Described> {
    keys.iter().map(|key| (key.name, key.shape, key.about)).collect()
}

/// Reads a field by its key, or reports that there is no such key.
pub(crate) fn read_field<T, W>(keys: &[Key<T, W>], field: Field, target: &mut T, reader: &mut Reader) {
    match find(keys, field.key) {
        Some(key) => (key.read)(field, target, reader),
        None => reader.unknown(field, &names(keys)),
    }
}

pub(crate) fn read_table<T, W>(keys: &[Key<T, W>], table: Field, target: &mut T, reader: &mut Reader) {
    for field in reader.table(table) {
        read_field(keys, field, target, reader);
    }
}

/// The members come in the order in which the keys are declared.
pub(crate) fn write_table<T, W>(keys: &[Key<T, W>], source: &W) -> Map<String, Value> {
    keys.iter().filter_map(|key| Some((key.name.to_owned(), (key.write)(source)?))).collect()
}
