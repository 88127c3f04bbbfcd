//! Reads a workload's `[resources]` and `[placement]`.

use moorline_kernel::model::{GpuAsk, Placement, Strategy, Template};

use crate::files::reader::{Field, Reader, set};
use crate::files::units::gpu_amount;

pub(super) const RESOURCES: &[&str] = &["cpu", "memory", "gpu", "gpu_model", "gpu_memory", "custom"];
pub(super) const RULES: &[&str] = &[
    "min_tier",
    "require",
    "prefer",
    "host",
    "together_with",
    "apart_from",
    "spread",
    "spread_group",
    "strategy",
];

pub(super) fn resources(table: Field, template: &mut Template, reader: &mut Reader) {
    let (resources, mut gpu, mut amount) = (&mut template.resources, GpuAsk::default(), None);
    let before = reader.count();
    for field in reader.table(table) {
        match field.key {
            "cpu" => set(&mut resources.cpu_millis, reader.cpu(field)),
            "memory" => set(&mut resources.memory, reader.size(field)),
            "gpu" => {
                amount =
                    reader.number(field, "devices").and_then(|n| reader.note(field.item.line, gpu_amount(n)))
            }
            "gpu_memory" => set(&mut gpu.memory, reader.size(field)),
            "gpu_model" => {
                let models = reader.some(field).into_iter().filter_map(|model| reader.word(model));
                gpu.models = models.map(|model| model.trim().to_owned()).collect();
            }
            "custom" => {
                for custom in reader.table(field) {
                    let name = reader.note(custom.item.line, custom.key.parse());
                    resources.custom.extend(name.zip(reader.count_of::<u64>(custom)));
                }
            }
            "priority" | "preempt" | "preemptible" => belongs_at_the_top(field, reader),
            _ => reader.unknown(field, RESOURCES),
        }
    }
    let described = gpu != GpuAsk::default();
    template.gpu = match amount {
        Some((0, _)) if described => {
            reader.expected(table, "without `gpu_model` and `gpu_memory` if `gpu` is 0")
        }
        Some((count @ 1.., millis)) => Some(GpuAsk { count, millis, ..gpu }),
        _ => (described && reader.count() == before).then_some(GpuAsk { count: 1, ..gpu }),
    };
}

pub(super) fn rules(table: Field, placement: &mut Placement, reader: &mut Reader) {
    for field in reader.table(table) {
        match field.key {
            "require" => placement.require = reader.each(field),
            "prefer" => placement.prefer = reader.each(field),
            "together_with" => placement.together_with = reader.each(field),
            "apart_from" => placement.apart_from = reader.each(field),
            "min_tier" => set(&mut placement.min_tier, reader.parsed(field)),
            "host" => placement.host = reader.parsed(field),
            "spread" => placement.spread = reader.text(field).map(|label| label.trim().to_owned()),
            "spread_group" => placement.spread_group = reader.parsed(field),
            "strategy" => {
                let named = |strategy: &Strategy| Reader::is(field, &strategy.to_string());
                let found = [Strategy::Pack, Strategy::Spread].into_iter().find(named);
                placement.strategy = found.or_else(|| reader.expected(field, "\"pack\" or \"spread\""));
            }
            "priority" | "preempt" | "preemptible" => belongs_at_the_top(field, reader),
            _ => reader.unknown(field, RULES),
        }
    }
}

fn belongs_at_the_top(field: Field, reader: &mut Reader) {
    reader
        .problem(field.item.line, format!("`{}` belongs beside `name`, above the first [table]", field.key));
}
