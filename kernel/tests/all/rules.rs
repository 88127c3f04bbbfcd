//! What rules and GPU requests mean.

use moorline_kernel::base::Name;
use moorline_kernel::model::{Constraint, Gpu, GpuAsk, Labels, Profile};

use crate::facts;

fn labels(pairs: &[(&str, &str)]) -> Labels {
    pairs.iter().map(|(key, value)| ((*key).into(), (*value).into())).collect()
}

#[test]
fn each_kind_of_rule_holds_where_it_should_and_reads_back_as_itself() {
    let mut facts = facts();
    facts.labels =
        labels(&[("zone", "a"), ("rack", "9"), ("version", "1.10"), ("disk", "2TB"), ("pci", "yes")]);
    let host =
        Profile { name: "edge", facts: &facts, labels: &labels(&[("zone", "b"), ("audited", "true")]) };
    let holding = [
        "zone == b",
        "zone in a, b",
        "zone not in a",
        "absent != x",
        "operator:zone == b",
        "operator:audited exists",
        "operator:pci not exists",
        "rack < 10",
        "rack >= 9",
        "disk > 1TiB",
        "memory.total == 1GiB",
        "cpu.cores <= 1",
        "gpu.count == 1",
        "gpu.memory >= 24GiB",
        "gpu.model == a10",
        "zone not in 'a b', c",
        "probed:os == linux",
        "absent not exists",
    ];
    let failing = [
        "zone == a",
        "operator:pci == yes",
        "operator:pci != no",
        "probed:arch == arm",
        "rack > 9",
        "version == 1.1",
        "zone > 0",
        "absent < 5",
        "absent exists",
        "zone not exists",
        "memory.total > 1GiB",
    ];
    for (rules, holds) in [(&holding[..], true), (&failing[..], false)] {
        for text in rules {
            let rule: Constraint = text.parse().unwrap();
            assert_eq!((rule.holds(host), rule.to_string().parse()), (holds, Ok(rule.clone())), "{text}");
        }
    }
}

#[test]
fn a_rule_that_cannot_be_what_was_meant_is_refused_with_advice() {
    for (text, advice) in [
        ("zone = a", "is not a rule"),
        ("zone", "is not a rule"),
        ("zone in", "is not a rule"),
        ("zone not in a b", "is not a rule"),
        ("os > 3", "is text"),
        ("rack => 3", "is not a rule"),
        ("rack <> 3", "is not a rule"),
        ("admin:zone == a", "is not a rule"),
        ("rack > high", "is not a number"),
        ("rack > nan", "is not a number"),
        ("memory.total >= 16G", "is not a number"),
        ("memory.total >= 16", "needs a unit"),
        ("operator:os == linux", "built in"),
        ("probed:zone == a", "never probed"),
    ] {
        let error = text.parse::<Constraint>().unwrap_err();
        assert!(error.message().contains(advice), "{text}: {error}");
    }
}

#[test]
fn a_model_matches_by_whole_words_and_a_size_by_one_device() {
    let ask = |models: &[&str], gib: u64| GpuAsk {
        count: 1,
        millis: 0,
        memory: gib << 30,
        models: models.iter().map(|m| (*m).into()).collect(),
    };
    assert!(
        ask(&["t4", "a10"], 1).takes("NVIDIA A10") && ask(&["A100 SXM4"], 1).takes("NVIDIA A100-SXM4-80GB")
    );
    assert!(!ask(&["A10"], 1).takes("NVIDIA A100") && !ask(&["A10"], 1).takes(""));
    assert_eq!((ask(&[], 24).parts_of("x", 12 << 30), ask(&[], 1).parts_of("x", 0)), (None, None));
    assert!(3 * ask(&[], 8).parts_of("x", 24 << 30).unwrap() <= Gpu::WHOLE);

    let mut twins = facts();
    twins.gpus.push(Gpu { id: Name::lossy("GPU-1"), ..twins.gpus[0].clone() });
    assert!(twins.validate().unwrap_err().message().contains("two GPUs"));
}
