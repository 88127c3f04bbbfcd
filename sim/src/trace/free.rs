//! What is free on each node of a replay, counted apart from the engine, and the best fit that the engine is compared with.

use super::row::Row;
use super::stage::Place;

pub(super) struct Free {
    nodes: Vec<Node>,
    /// The most thousandths of CPU and of GPU that any node has.
    largest: (f64, f64),
}

struct Node {
    cpu_millis: u64,
    memory: u64,
    /// Thousandths of each.
    devices: Vec<u32>,
    model: String,
}

impl Free {
    pub fn new(nodes: &[Row]) -> Self {
        let node = |row: &Row| Node {
            cpu_millis: row.cpu_millis,
            memory: row.memory,
            devices: vec![1000; row.gpus as usize],
            model: row.models.first().map(|model| model.to_lowercase()).unwrap_or_default(),
        };
        let most = |amount: fn(&Row) -> u64| nodes.iter().map(amount).max().unwrap_or(0).max(1) as f64;
        let largest = (most(|row| row.cpu_millis), most(|row| u64::from(row.gpus) * 1000));
        Self { nodes: nodes.iter().map(node).collect(), largest }
    }

    pub fn fits(&self, task: &Row, node: usize) -> bool {
        self.nodes[node].tightest(task).is_some()
    }

    /// The node with the least CPU and GPU left, each as a share of the largest node's, and there the fullest devices.
    pub fn best_fit(&self, task: &Row) -> Option<Place> {
        let left = |(at, _): &Place| {
            let node = &self.nodes[*at];
            node.cpu_millis as f64 / self.largest.0
                + f64::from(node.devices.iter().sum::<u32>()) / self.largest.1
        };
        let places = self.nodes.iter().enumerate().filter_map(|(at, node)| Some((at, node.tightest(task)?)));
        places.min_by(|a, b| left(a).total_cmp(&left(b)))
    }

    pub fn take(&mut self, task: &Row, (at, devices): &Place) {
        const FITS: &str = "a task is placed only where it fits";
        let node = &mut self.nodes[*at];
        node.cpu_millis = node.cpu_millis.checked_sub(task.cpu_millis).expect(FITS);
        node.memory = node.memory.checked_sub(task.memory).expect(FITS);
        for device in devices {
            node.devices[*device] = node.devices[*device].checked_sub(task.gpu_millis).expect(FITS);
        }
    }

    pub fn give_back(&mut self, task: &Row, (at, devices): &Place) {
        let node = &mut self.nodes[*at];
        node.cpu_millis += task.cpu_millis;
        node.memory += task.memory;
        for device in devices {
            node.devices[*device] += task.gpu_millis;
        }
    }
}

impl Node {
    /// The fullest devices that would do, if the task fits.
    fn tightest(&self, task: &Row) -> Option<Vec<usize>> {
        if task.cpu_millis > self.cpu_millis || task.memory > self.memory {
            return None;
        }
        let suits =
            task.models.is_empty() || task.models.iter().any(|model| model.to_lowercase() == self.model);
        let would_do = |device: &usize| suits && self.devices[*device] >= task.gpu_millis;
        let mut devices = Vec::from_iter((0..self.devices.len()).filter(would_do));
        devices.sort_by_key(|device| self.devices[*device]);
        devices.get(..task.gpus as usize).map(<[usize]>::to_vec)
    }
}
