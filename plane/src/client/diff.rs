//! How two workloads differ, key by key.

use std::collections::BTreeSet;

use moorline_kernel::api::{Applied, WorkloadChange};
use serde::Serialize;
use serde_json::{Value, json};

use super::workload::Workload;

/// What applying one workload would change.
#[derive(Clone, Debug, PartialEq, Serialize)]
#[non_exhaustive]
pub struct WorkloadDiff {
    /// Its name, what would become of it, and any warnings.
    #[serde(flatten)]
    pub applied: Applied,
    /// Of a new workload, the keys that are not at their defaults. Of one that is updated, those that differ from how it now stands.
    pub keys: Vec<KeyChange>,
}

/// One key of a workload file, before and after.
#[derive(Clone, Debug, PartialEq, Eq, Serialize)]
#[non_exhaustive]
pub struct KeyChange {
    /// With the tables that it is in, as in `env.PORT`.
    pub key: String,
    /// Its value now; null if it has none.
    pub from: Value,
    /// Its value afterwards.
    pub to: Value,
}

impl WorkloadDiff {
    pub(super) fn between(applied: Applied, live: Option<Workload>, new: Option<Workload>) -> Self {
        let mut keys = Vec::new();
        match (applied.change, live, new) {
            (WorkloadChange::Created, _, Some(new)) => {
                compare("", &json!({}), &new.without_defaults(), &mut keys)
            }
            (_, Some(live), Some(new)) => compare("", &json!(live), &json!(new), &mut keys),
            _ => {}
        }
        Self { applied, keys }
    }
}

fn compare(path: &str, from: &Value, to: &Value, found: &mut Vec<KeyChange>) {
    let is_table = |value: &Value| value.is_object() || value.is_null();
    if from == to {
        return;
    } else if !is_table(from) || !is_table(to) {
        return found.push(KeyChange { key: path.into(), from: from.clone(), to: to.clone() });
    }
    let mut seen = BTreeSet::new();
    for key in [to, from]
        .into_iter()
        .filter_map(Value::as_object)
        .flat_map(|table| table.keys())
        .filter(|key| seen.insert(*key))
    {
        let is_bare =
            !key.is_empty() && key.chars().all(|c| c.is_ascii_alphanumeric() || matches!(c, '_' | '-'));
        let name = if is_bare { key.clone() } else { json!(key).to_string() };
        compare(&if path.is_empty() { name } else { format!("{path}.{name}") }, &from[key], &to[key], found);
    }
}
