use std::collections::BTreeMap;

use minicbor::{Decode, Encode};

use super::{Consumption, Fence};
use crate::base::clip;

/// A host's latest readings. They ride on heartbeats and never touch a disk.
#[derive(Clone, Debug, Default, PartialEq, Encode, Decode)]
pub struct Vitals {
    #[n(0)]
    pub cpu_percent: f32,
    #[n(1)]
    pub memory_used: u64,
    #[n(2)]
    pub disk_free: u64,
    #[n(3)]
    pub uptime_seconds: u64,
    #[n(4)]
    pub version: String,
    #[n(5)]
    pub instances: u32,
    #[n(6)]
    pub restarts: u64,
    /// Messages that the node refused as malformed, forged or stale.
    #[n(7)]
    pub refused_messages: u64,
    /// Readings that were dropped as invalid.
    #[n(8)]
    pub dropped: u64,
    #[n(9)]
    pub extra: BTreeMap<String, f64>,
    /// Of the instances that are processes.
    #[n(10)]
    pub consumption: Option<BTreeMap<Fence, Consumption>>,
}

impl Vitals {
    pub const EXTRAS: usize = 16;
    /// Instances whose use is reported.
    pub(crate) const INSTANCES: usize = 4096;

    /// Stores one of the application's numbers, or drops and counts it. Says whether it was stored.
    pub fn set_extra(&mut self, key: &str, value: f64) -> bool {
        let valid = (2..=48).contains(&key.len())
            && key.starts_with(|c: char| c.is_ascii_lowercase())
            && key.bytes().all(|b| b.is_ascii_lowercase() || b.is_ascii_digit() || b"_.-".contains(&b))
            && value.abs() <= 1e15
            && (self.extra.len() < Self::EXTRAS || self.extra.contains_key(key));
        if valid {
            self.extra.insert(key.to_owned(), value);
        } else {
            self.dropped = self.dropped.saturating_add(1);
        }
        valid
    }

    /// The valid part of readings that came from a peer.
    pub(crate) fn sanitized(mut self) -> Self {
        for (key, value) in std::mem::take(&mut self.extra) {
            self.set_extra(&key, value);
        }
        if !(0.0..=100.0).contains(&self.cpu_percent) {
            self.cpu_percent = 0.0;
            self.dropped = self.dropped.saturating_add(1);
        }
        self.version = clip(&self.version, 64);
        self.consumption.take_if(|all| all.len() > Self::INSTANCES);
        self
    }
}
