//! TOML and JSON as one kind of tree, in which every value knows its line.

#[derive(Debug)]
pub(crate) struct Item {
    pub line: usize,
    pub value: Value,
}

#[derive(Debug)]
pub(crate) enum Value {
    /// JSON's null, which means absent.
    Null,
    Bool(bool),
    Integer(i128),
    Float(f64),
    Text(String),
    List(Vec<Item>),
    Table(Vec<(String, Item)>),
}
