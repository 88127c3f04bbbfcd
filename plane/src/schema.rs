//! The JSON Schema of each kind of file, from the same declarations that the readers use.

use serde_json::{Value, json};

use crate::client::workload::keys::WORKLOAD;
use crate::client::{job, schedule};
use crate::files::key::describe;
use crate::files::peer_file;
use crate::files::shape::table;
use crate::node::settings_file;

/// A kind of file that people write.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
#[non_exhaustive]
pub enum FileKind {
    /// For [`read_workloads`](crate::read_workloads).
    Workload,
    /// For [`read_jobs`](crate::read_jobs).
    Job,
    /// For [`read_schedules`](crate::read_schedules).
    Schedule,
    /// For [`read_peers`](crate::read_peers).
    Peers,
    /// For [`NodeBuilder::config_file`](crate::NodeBuilder::config_file).
    Node,
}

impl FileKind {
    /// A JSON Schema, of draft 7, with which an editor completes and checks such a file, in TOML too. It knows keys and
    /// types. What only a reader can tell, such as whether a duration is one, is left to that.
    pub fn schema(self) -> Value {
        let (noun, keys) = match self {
            Self::Workload => ("workload", describe(WORKLOAD)),
            Self::Job => ("job", job::file::described()),
            Self::Schedule => ("schedule", [job::file::described(), schedule::KEYS.into()].concat()),
            Self::Peers => ("peer", peer_file::KEYS.into()),
            Self::Node => ("node", settings_file::KEYS.into()),
        };
        let mut one = table(keys);
        one["properties"]["$schema"] = json!({"type": "string"});
        let item = json!({"$ref": format!("#/definitions/{noun}")});
        let entry =
            if self == Self::Peers { json!({"anyOf": [item, {"type": "string"}]}) } else { item.clone() };
        let list = json!({"type": "array", "items": entry});
        let named = json!({
            "type": "object",
            "properties": {noun: {"anyOf": [list, item]}, "$schema": {"type": "string"}},
            "required": [noun],
            "additionalProperties": false,
        });
        let forms = match self {
            Self::Node => json!([item]),
            Self::Peers => json!([named, list]),
            Self::Workload | Self::Job | Self::Schedule => json!([item, named, list]),
        };
        json!({
            "$schema": "http://json-schema.org/draft-07/schema#",
            "title": format!("A Moorline {noun} file"),
            "anyOf": forms,
            "definitions": {noun: one},
        })
    }
}
