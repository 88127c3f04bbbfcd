//! GPUs, device by device.

use std::fmt;

use minicbor::{Decode, Encode};

use crate::base::{Name, units};

/// One device of a host.
#[derive(Clone, Debug, PartialEq, Eq, Encode, Decode)]
pub struct Gpu {
    /// What an instance is told: the UUID where there is one.
    #[n(0)]
    pub id: Name,
    #[n(1)]
    pub model: String,
    /// 0 if it is not known.
    #[n(2)]
    pub memory: u64,
}

/// What one instance asks for: `count` devices, and the same part of each.
#[derive(Clone, Debug, Default, PartialEq, Eq, PartialOrd, Ord, Encode, Decode)]
pub struct GpuAsk {
    #[n(0)]
    pub count: u32,
    /// Thousandths of each device.
    #[n(1)]
    pub millis: u32,
    /// Bytes of each device. Whichever of the two is the larger part counts.
    #[n(2)]
    pub memory: u64,
    /// Any will do if this is empty.
    #[n(3)]
    pub models: Vec<String>,
}

/// The part of one device that an instance holds.
#[derive(Clone, Debug, PartialEq, Eq, Encode, Decode)]
pub struct Slice {
    #[n(0)]
    pub device: Name,
    /// Of [`Gpu::WHOLE`].
    #[n(1)]
    pub parts: u32,
}

impl Gpu {
    /// So fine that a size can be rounded down to it: thirds fit exactly, and no mebibyte is given twice.
    pub const WHOLE: u32 = 1_000_000_000;
    pub const THOUSANDTH: u32 = Self::WHOLE / 1000;

    /// A name matches whole words, in any letter case: `a10` is `NVIDIA A10`, and not `NVIDIA A100`.
    pub(super) fn is_model(model: &str, wanted: &str) -> bool {
        fn words(text: &str) -> impl Iterator<Item = &str> {
            text.split(|c: char| !c.is_alphanumeric()).filter(|word| !word.is_empty())
        }
        (0..words(model).count()).any(|start| {
            let mut rest = words(model).skip(start);
            words(wanted).all(|word| rest.next().is_some_and(|other| other.eq_ignore_ascii_case(word)))
        })
    }
}

impl GpuAsk {
    /// How much of such a device it takes, if the device will do at all.
    pub fn parts_of(&self, model: &str, memory: u64) -> Option<u32> {
        let asked = self.memory.div_ceil(1 << 20);
        let has = memory >> 20;
        let by_size = (u128::from(asked) * u128::from(Gpu::WHOLE) / u128::from(has.max(1))) as u32;
        (asked <= has && self.takes(model)).then(|| by_size.max(self.millis * Gpu::THOUSANDTH).max(1))
    }

    pub fn takes(&self, model: &str) -> bool {
        self.models.is_empty() || self.models.iter().any(|wanted| Gpu::is_model(model, wanted))
    }
}

impl fmt::Display for GpuAsk {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        let share = f64::from(self.millis) / 1000.0;
        let size = units::size(self.memory);
        match (self.millis, self.count) {
            (0, _) => write!(f, "{size} of one GPU")?,
            (1000, 1) => f.write_str("a whole GPU")?,
            (1000, count) => write!(f, "{count} whole GPUs")?,
            (_, 1) => write!(f, "{share} of one GPU")?,
            (_, count) => write!(f, "{share} of each of {count} GPUs")?,
        }
        if self.millis > 0 && self.memory > 0 {
            write!(f, " with {size}")?;
        }
        if self.models.is_empty() { Ok(()) } else { write!(f, " ({})", self.models.join(" or ")) }
    }
}
