//! A workload as JSON with every default spelled out. It reads back as the same workload.

use moorline_kernel::base::{Error, ErrorCode, Name};
use moorline_kernel::model::RuntimeKind;
use moorline_kernel::model::Spec;
use serde::{Serialize, Serializer};
use serde_json::{Value, json};

use super::{Workload, keys};
use crate::files::key::write_table;

impl Serialize for Workload {
    fn serialize<S: Serializer>(&self, serializer: S) -> Result<S::Ok, S::Error> {
        let mut table = write_table(keys::WORKLOAD, self);
        // Only a job can have a handler, so `type` is no key of a workload. It goes after `name`.
        if let runtime @ RuntimeKind::Handler(..) = &self.spec.template.runtime {
            table.shift_insert(1, "type".into(), json!(runtime.full_name()));
        }
        table.serialize(serializer)
    }
}

impl Workload {
    /// As a TOML workload file, without the keys that are at their defaults. Fails with `invalid` if its `config` holds what
    /// TOML cannot, such as a null.
    pub fn to_toml(&self) -> Result<String, Error> {
        toml::to_string(&self.without_defaults()).map_err(|error| {
            ErrorCode::Invalid.with(format!("`{}` can be written only as JSON: {error}", self.name()))
        })
    }

    pub(crate) fn without_defaults(&self) -> Value {
        let plain = Self::from_spec(Spec::new(Name::lossy(""), RuntimeKind::Process));
        let mut defaults = json!(plain);
        defaults["name"] = Value::Null;
        defaults["args"] = json!([]);
        // A container's signal is its image's by default.
        if self.spec.template.container().is_some() {
            defaults["stop_signal"] = Value::Null;
            defaults["publish"] = json!({});
            defaults["volumes"] = json!({});
        }
        let mut own = json!(self);
        strip(&mut own, &defaults);
        if let Some(config) = &self.spec.template.config {
            own["config"] = serde_json::from_str(config).unwrap_or_default();
        }
        own
    }
}

fn strip(value: &mut Value, defaults: &Value) {
    if let Some(table) = value.as_object_mut() {
        table.retain(|key, member| !member.is_null() && *member != defaults[key]);
        for (key, member) in table {
            strip(member, &defaults[key]);
        }
    }
}
