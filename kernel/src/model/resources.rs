use std::collections::{BTreeMap, BTreeSet};
use std::fmt;

use serde::{Deserialize, Serialize};

use super::Template;
use crate::base::Name;
use crate::limits;

/// What a host has, or what an instance reserves.
#[derive(Clone, Debug, Default, PartialEq, Eq, Serialize, Deserialize)]
pub struct Resources {
    pub cpu_millis: u64,
    pub memory: u64,
    pub custom: BTreeMap<Name, u64>,
}

/// What the instances on one host have reserved between them.
#[derive(Clone, Debug, Default, PartialEq, Eq)]
pub struct Usage {
    pub reserved: Resources,
    pub instances: u32,
    ports: BTreeSet<u16>,
    weight: usize,
}

impl Usage {
    pub const NONE: Self = Self {
        reserved: Resources { cpu_millis: 0, memory: 0, custom: BTreeMap::new() },
        instances: 0,
        ports: BTreeSet::new(),
        weight: 0,
    };

    /// The first thing that one more instance of `template` would lack.
    pub fn shortfall(&self, capacity: &Resources, template: &Template) -> Option<Shortfall> {
        let (used, asked) = (&self.reserved, &template.resources);
        let count = |of: &Resources, name| of.custom.get(name).copied().unwrap_or(0);
        let short = |name| count(asked, name) > count(capacity, name).saturating_sub(count(used, name));
        if asked.cpu_millis > capacity.cpu_millis.saturating_sub(used.cpu_millis) {
            Some(Shortfall::Cpu)
        } else if asked.memory > capacity.memory.saturating_sub(used.memory) {
            Some(Shortfall::Memory)
        } else if let Some(name) = asked.custom.keys().find(|name| short(*name)) {
            Some(Shortfall::Custom(name.clone()))
        } else if let Some(port) = template.fixed_ports().find(|port| self.ports.contains(port)) {
            Some(Shortfall::Port(port))
        } else if self.instances >= limits::INSTANCES_PER_HOST
            || self.weight + template.weight() > limits::TEMPLATE_BYTES_PER_HOST
        {
            Some(Shortfall::Instances)
        } else {
            None
        }
    }

    /// Callers check `shortfall` first, so no sum can overflow.
    pub fn add(&mut self, template: &Template) {
        self.reserved.cpu_millis += template.resources.cpu_millis;
        self.reserved.memory += template.resources.memory;
        for (name, count) in &template.resources.custom {
            *self.reserved.custom.entry(name.clone()).or_default() += count;
        }
        self.ports.extend(template.fixed_ports());
        self.instances += 1;
        self.weight += template.weight();
    }

    pub fn remove(&mut self, template: &Template) {
        self.reserved.cpu_millis -= template.resources.cpu_millis;
        self.reserved.memory -= template.resources.memory;
        for (name, count) in &template.resources.custom {
            *self.reserved.custom.entry(name.clone()).or_default() -= count;
        }
        self.reserved.custom.retain(|_, count| *count > 0);
        for port in template.fixed_ports() {
            self.ports.remove(&port);
        }
        self.instances -= 1;
        self.weight -= template.weight();
    }
}

#[derive(Clone, Debug, PartialEq, Eq, PartialOrd, Ord, Serialize, Deserialize)]
pub enum Shortfall {
    Cpu,
    Memory,
    Custom(Name),
    Port(u16),
    Instances,
}

impl fmt::Display for Shortfall {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        match self {
            Self::Cpu => f.write_str("short of cpu"),
            Self::Memory => f.write_str("short of memory"),
            Self::Custom(name) => write!(f, "short of `{name}`"),
            Self::Port(port) => write!(f, "already using port {port}"),
            Self::Instances => f.write_str("at the limit of instances"),
        }
    }
}
