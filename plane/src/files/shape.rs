//! What a key takes, as far as a JSON Schema can say it. The reader has the last word.

use serde_json::{Map, Value, json};

#[derive(Clone, Copy)]
pub(crate) enum Shape {
    Text,
    /// Text, or a whole number or a flag that stands for its spelling.
    Word,
    Flag,
    Count,
    Integer,
    Number,
    Any,
    OneOf(&'static [&'static str]),
    List(&'static Shape),
    /// A list, or one item alone.
    Each(&'static Shape),
    /// A table with keys of the user's choosing.
    Map(&'static Shape),
    Table(fn() -> Vec<Described>),
    Either(&'static [Shape]),
}

/// A key's name, its shape, and what an editor says of it.
pub(crate) type Described = (&'static str, Shape, &'static str);

impl Shape {
    pub const WORDS: Self = Self::Each(&Self::Word);
    pub const COMMAND: Self = Self::List(&Self::Word);

    fn schema(self) -> Value {
        match self {
            Self::Text => json!({"type": "string"}),
            Self::Word => json!({"type": ["string", "integer", "boolean"]}),
            Self::Flag => json!({"type": "boolean"}),
            Self::Count => json!({"type": "integer", "minimum": 0}),
            Self::Integer => json!({"type": "integer"}),
            Self::Number => json!({"type": "number", "minimum": 0}),
            Self::Any => json!({}),
            Self::OneOf(words) => json!({"enum": words}),
            Self::List(item) => json!({"type": "array", "items": item.schema()}),
            Self::Each(item) => json!({"anyOf": [Self::List(item).schema(), item.schema()]}),
            Self::Map(member) => json!({"type": "object", "additionalProperties": member.schema()}),
            Self::Table(keys) => table(keys()),
            Self::Either(shapes) => {
                json!({"anyOf": Vec::from_iter(shapes.iter().map(|shape| shape.schema()))})
            }
        }
    }
}

/// In JSON, a null is a key that is left out.
pub(crate) fn table(keys: Vec<Described>) -> Value {
    let property = |(name, shape, about): Described| {
        (name.into(), json!({"description": about, "anyOf": [shape.schema(), {"type": "null"}]}))
    };
    json!({"type": "object", "properties": Map::from_iter(keys.into_iter().map(property)), "additionalProperties": false})
}

pub(crate) fn names(keys: &[Described]) -> Vec<&'static str> {
    keys.iter().map(|(name, ..)| *name).collect()
}
