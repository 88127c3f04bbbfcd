//! The devices of a process that does not get all of `/dev`.

use std::fs;
use std::path::PathBuf;

use crate::runtime::process::keeper::launch_spec::Walls;

const HARMLESS: [&str; 6] = ["null", "zero", "full", "random", "urandom", "tty"];
/// What NVIDIA's libraries need beside a GPU's own device.
const NVIDIA: [&str; 3] = ["nvidiactl", "nvidia-uvm", "nvidia-uvm-tools"];

/// Those that exist.
pub(super) fn allowed(walls: &Walls) -> Vec<PathBuf> {
    let mut names = Vec::from(HARMLESS.map(String::from));
    if !walls.gpus.is_empty() {
        let cards = fs::read_dir("/proc/driver/nvidia/gpus").into_iter().flatten().flatten();
        let cards: Vec<_> =
            cards.filter_map(|card| fs::read_to_string(card.path().join("information")).ok()).collect();
        names.extend(NVIDIA.map(String::from));
        names.extend(
            walls.gpus.iter().filter_map(|id| minor(id, &cards)).map(|minor| format!("nvidia{minor}")),
        );
    }
    names.iter().map(|name| PathBuf::from("/dev").join(name)).filter(|path| path.exists()).collect()
}

/// A GPU's id is its UUID, or its number.
fn minor(id: &str, cards: &[String]) -> Option<u32> {
    fn field<'a>(card: &'a str, name: &str) -> Option<&'a str> {
        card.lines().find_map(|line| line.strip_prefix(name)).map(str::trim)
    }
    let card = cards.iter().find(|card| field(card, "GPU UUID:") == Some(id));
    card.map_or(Some(id), |card| field(card, "Device Minor:"))?.parse().ok()
}

#[cfg(test)]
mod tests {
    #[test]
    fn a_gpu_is_found_by_its_uuid_or_its_number() {
        let cards = [("a", 3), ("b", 0)]
            .map(|(id, minor)| format!("GPU UUID: \t GPU-{id}\nDevice Minor: \t {minor}\n"));
        assert_eq!(["GPU-a", "1", "GPU-c"].map(|id| super::minor(id, &cards)), [Some(3), Some(1), None]);
    }
}
