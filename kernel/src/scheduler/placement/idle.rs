//! The hosts with several GPUs that run nothing. Work that needs a whole one can go nowhere else, and it waits for as long
//! as any small task stays. So the fewer there are of a size, the more it costs to break into one.

use std::collections::BTreeMap;

/// With more hosts than this to spare, it costs nothing.
const PLENTY: u32 = 16;
/// What breaking into the last one costs, in devices, for each device that is not asked for.
const COST: f32 = 0.5;

#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub(super) struct Size {
    pub devices: u32,
    pub cpu_millis: u64,
}

#[derive(Clone, Debug, Default)]
pub(super) struct IdleHosts(BTreeMap<Size, u32>);

impl IdleHosts {
    pub fn add(&mut self, size: Size) {
        *self.0.entry(size).or_default() += 1;
    }

    pub fn remove(&mut self, size: Size) {
        let count = self.0.get_mut(&size).expect("it was added");
        *count -= 1;
        if *count == 0 {
            self.0.remove(&size);
        }
    }

    /// The cost of work that takes `taken` of the devices. `is_counted` says whether the host is among these.
    pub fn cost_of_breaking(&self, size: Size, is_counted: bool, taken: u32) -> f32 {
        let mut as_large = u32::from(!is_counted);
        for (_, count) in self.0.range(size..).filter(|(other, _)| other.cpu_millis >= size.cpu_millis) {
            as_large += count;
            if as_large > PLENTY {
                return 0.0;
            }
        }
        COST * size.devices.saturating_sub(taken) as f32 / as_large as f32
    }
}
