use std::time::Duration;

/// The kernel's only source of randomness: a stream expanded from the seed in its `Config`.
#[derive(Debug)]
pub struct Entropy(blake3::OutputReader);

impl Entropy {
    pub fn new(seed: &[u8; 32]) -> Self {
        Self(blake3::Hasher::new_keyed(seed).finalize_xof())
    }

    pub fn bytes<const N: usize>(&mut self) -> [u8; N] {
        let mut bytes = [0; N];
        self.0.fill(&mut bytes);
        bytes
    }

    pub fn u64(&mut self) -> u64 {
        u64::from_le_bytes(self.bytes())
    }

    /// The pause before the next try at something that has been failing for `outage`. It grows with
    /// the outage, so a short one is noticed quickly, and is jittered so that a fleet spreads out.
    pub fn backoff(&mut self, outage: Duration) -> Duration {
        let full = (outage / 4).clamp(Duration::from_millis(100), Duration::from_secs(10));
        full * (768 + u32::from(self.bytes::<1>()[0])) / 1024
    }
}
