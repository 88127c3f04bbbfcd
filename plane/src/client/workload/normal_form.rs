//! A workload as JSON with every default spelled out. It reads back as the same workload.

use moorline_kernel::model::RuntimeKind;
use serde::{Serialize, Serializer};
use serde_json::json;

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
