//! What a host's owner says that it has, over what was probed, and what it keeps for itself.

use std::collections::BTreeMap;

use moorline_kernel::base::{Error, ErrorCode, Name, clip};
use moorline_kernel::limits;
use moorline_kernel::model::{Facts, Gpu};

use crate::files::units;

/// What is kept of a probed amount, unless that is more than a tenth of it.
const CPU_RESERVE: u64 = 100;
const MEMORY_RESERVE: u64 = 256 << 20;

#[derive(Clone, Debug, Default)]
pub(crate) struct Amounts {
    pub cpu_millis: Option<u64>,
    pub memory: Option<u64>,
    pub custom: BTreeMap<Name, u64>,
}

/// One device, or several of a kind.
#[derive(Clone, Debug, Default)]
pub(crate) struct Declared {
    pub model: Option<String>,
    pub memory: Option<u64>,
    pub id: Option<Name>,
    pub count: Option<usize>,
}

/// Calls `set` for each part of `a=1,b=2`, with the key in lower case too. It returns nothing for bad parts.
fn parts(
    text: &str,
    advice: &str,
    mut set: impl FnMut(&str, &str, &str) -> Option<Result<(), Error>>,
) -> Result<(), Error> {
    text.split(',').map(str::trim).filter(|part| !part.is_empty()).try_for_each(|part| {
        let set = part
            .split_once('=')
            .and_then(|(key, value)| set(&key.trim().to_ascii_lowercase(), key.trim(), value.trim()));
        set.unwrap_or_else(|| Err(ErrorCode::Invalid.with(format!("`{}` is not {advice}", clip(part, 80)))))
    })
}

impl Amounts {
    /// Reads `cpu=4,memory=8GiB,slots=2`.
    pub fn set(&mut self, text: &str) -> Result<(), Error> {
        parts(text, "a capacity: write cpu=4, memory=8GiB or slots=2", |key, name, amount| {
            Some(match key {
                "cpu" => units::cpu_millis(amount.parse().ok()?).map(|millis| self.cpu_millis = Some(millis)),
                "memory" => units::parse_size(amount).map(|bytes| self.memory = Some(bytes)),
                _ => {
                    let count = amount.parse().ok()?;
                    Self::counted(name).map(|name| _ = self.custom.insert(name, count))
                }
            })
        })
    }

    /// The name of a counted resource.
    pub fn counted(name: &str) -> Result<Name, Error> {
        if name.eq_ignore_ascii_case("gpu") {
            let advice =
                "GPUs are declared device by device: use --gpu model=NAME,memory=24GiB, or `gpus` in a file";
            return Err(ErrorCode::Invalid.with(advice));
        }
        name.parse()
    }

    /// Any name is a counted resource, so `cpus=4` is no error, and is hardly ever meant.
    pub fn warn_of_likely_slips(&self) {
        for (name, count) in &self.custom {
            let fix = match &*name.to_ascii_lowercase() {
                "cpus" | "core" | "cores" | "vcpu" | "vcpus" => format!("`cpu={count}`"),
                "mem" | "ram" | "memory_mb" | "memory_gb" => "`memory=8GiB`, with its unit".into(),
                "gpus" => "`--gpu model=NAME,memory=24GiB`".into(),
                _ => continue,
            };
            tracing::warn!(
                "the capacity `{name}={count}` is a counted resource of your own; did you mean {fix}?"
            );
        }
    }

    pub fn over(self, other: Self) -> Self {
        let custom = other.custom.into_iter().chain(self.custom).collect();
        Self {
            cpu_millis: self.cpu_millis.or(other.cpu_millis),
            memory: self.memory.or(other.memory),
            custom,
        }
    }
}

impl Declared {
    /// Reads `model=m3,memory=24GiB`.
    pub fn parse(text: &str) -> Result<Self, Error> {
        let mut gpu = Self::default();
        parts(text, "part of a GPU: write model=NAME, memory=24GiB, id=UUID or count=2", |key, _, value| {
            match key {
                "model" => gpu.model = Some(value.to_owned()),
                "count" => gpu.count = Some(value.parse().ok()?),
                "memory" => return Some(units::parse_size(value).map(|bytes| gpu.memory = Some(bytes))),
                "id" | "uuid" => return Some(value.parse().map(|id| gpu.id = Some(id))),
                _ => return None,
            }
            Some(Ok(()))
        })?;
        gpu.checked()
    }

    pub fn checked(self) -> Result<Self, Error> {
        let problem = match (&self.model, self.count.unwrap_or(1)) {
            (model, _) if model.as_ref().is_none_or(|model| !model.contains(char::is_alphanumeric)) => {
                "a GPU needs a `model`"
            }
            (_, count) if !(1..=limits::ITEMS).contains(&count) => {
                "the `count` of GPUs must be from 1 to 128"
            }
            (_, 2..) if self.id.is_some() => "GPUs with an `id` are declared one by one, without a `count`",
            _ => return Ok(self),
        };
        Err(ErrorCode::Invalid.with(problem))
    }
}

/// An amount that the owner gives is offered whole, unless they give a reserve too.
pub(super) fn offer(facts: &mut Facts, capacity: &Amounts, reserve: &Amounts) {
    let Facts { capacity: offered, reserve: kept, probed, .. } = facts;
    let mut split = |key: &str, found: u64, given: Option<u64>, reserve: Option<u64>, usual: u64| {
        if given.is_some() {
            probed.remove(key);
        }
        let total = given.unwrap_or(found);
        let usual = if probed.contains(key) { usual.min(found / 10) } else { 0 };
        let kept = reserve.unwrap_or(usual).min(total);
        if kept == total && total > 0 {
            tracing::warn!(
                "the reserve takes all of this host's `{key}`, so no work that asks for any will fit"
            );
        }
        (total - kept, kept)
    };
    (offered.cpu_millis, kept.cpu_millis) =
        split("cpu.cores", offered.cpu_millis, capacity.cpu_millis, reserve.cpu_millis, CPU_RESERVE);
    (offered.memory, kept.memory) =
        split("memory.total", offered.memory, capacity.memory, reserve.memory, MEMORY_RESERVE);
    for name in reserve.custom.keys().filter(|name| !capacity.custom.contains_key(*name)) {
        tracing::warn!("`{name}` has a reserve, and no capacity");
    }
    for (name, &total) in &capacity.custom {
        let reserve = reserve.custom.get(name).map_or(0, |count| total.min(*count));
        offered.custom.insert(name.clone(), total - reserve);
        kept.custom.extend((reserve > 0).then(|| (name.clone(), reserve)));
    }
}

/// A declared device replaces a probed one with its id. One without an id is numbered, but beside NVIDIA
/// devices not with a bare number, which CUDA would take for one of those.
pub(super) fn declare(facts: &mut Facts, declared: &[Declared]) {
    let prefix = if facts.gpus.is_empty() { "" } else { "other-" };
    facts.gpus.retain(|found| declared.iter().all(|gpu| gpu.id.as_ref() != Some(&found.id)));
    facts.probed.retain(|key| declared.is_empty() || !key.starts_with("gpu."));
    for gpu in declared.iter().flat_map(|gpu| std::iter::repeat_n(gpu, gpu.count.unwrap_or(1))) {
        let id = gpu.id.clone().unwrap_or_else(|| Name::lossy(&format!("{prefix}{}", facts.gpus.len())));
        facts.gpus.push(Gpu {
            id,
            model: gpu.model.clone().unwrap_or_default(),
            memory: gpu.memory.unwrap_or(0),
        });
    }
}
