//! What is shown about placement: facts, devices, explanations and moves.

use std::fmt;

use serde::{Deserialize, Serialize};

use crate::base::NodeId;
use crate::model::{Fact, Fence, Origin, Value};

/// One thing that rules can ask about a host.
#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
#[non_exhaustive]
pub struct FactInfo {
    /// What it is.
    pub value: FactValue,
    /// Who says so.
    pub origin: Origin,
}

/// A fact's value. In JSON it is a plain boolean, number or string.
#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
#[serde(untagged)]
#[non_exhaustive]
pub enum FactValue {
    /// `true` or `false`.
    Flag(bool),
    /// A size is in bytes.
    Number(#[serde(serialize_with = "whole_if_it_is")] f64),
    /// Anything else.
    Text(String),
}

fn whole_if_it_is<S: serde::Serializer>(number: &f64, serializer: S) -> Result<S::Ok, S::Error> {
    match *number as i64 {
        whole if whole as f64 == *number => serializer.serialize_i64(whole),
        _ => serializer.serialize_f64(*number),
    }
}

#[doc(hidden)]
impl From<Fact<'_>> for FactInfo {
    fn from(Fact { value, origin }: Fact) -> Self {
        // As a number, `007` or `1.10` would no longer be what the label says.
        let exact = |number: &f64| !matches!(value, Value::Text(t) if t.parse::<f64>().is_ok() && t != number.to_string());
        let value = match (value.number().filter(exact), value.text()) {
            (Some(number), _) => FactValue::Number(number),
            (None, text) => text.parse().map_or_else(|_| FactValue::Text(text.into()), FactValue::Flag),
        };
        Self { value, origin }
    }
}

impl fmt::Display for FactValue {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        match self {
            Self::Flag(flag) => flag.fmt(f),
            Self::Number(number) => number.fmt(f),
            Self::Text(text) => text.fmt(f),
        }
    }
}

/// One of a host's GPUs.
#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
#[non_exhaustive]
pub struct GpuInfo {
    /// What instances are told: its UUID, if it has one.
    pub id: String,
    /// Its model.
    pub model: String,
    /// Its bytes of memory; 0 if that is not known.
    pub memory: u64,
    /// The share that instances have reserved, from 0 to 1.
    pub reserved: f64,
}

/// Where one replica would go now, or why it can go nowhere.
#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
#[non_exhaustive]
pub struct Explanation {
    /// The workload's name.
    pub workload: String,
    /// The replica's number.
    pub replica: u32,
    /// The host that it is on. It is judged as if it were being placed afresh.
    pub node: Option<NodeId>,
    /// That host's name.
    pub node_name: Option<String>,
    /// The outcome, in a sentence.
    pub summary: String,
    /// How many hosts were considered.
    pub hosts: usize,
    /// The hosts that cannot take it, each under the first rule that it failed.
    pub removed: Vec<Removal>,
    /// The hosts that lack only room, nearest first, and then those that miss a rule about a number.
    pub nearest: Vec<Miss>,
    /// The best of the hosts that can take it.
    pub winner: Option<Scored>,
    /// The second best.
    pub runner_up: Option<Scored>,
}

/// The hosts that one rule removed.
#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
#[non_exhaustive]
pub struct Removal {
    /// What they are, such as ``not matching `os == linux` `` or `short of memory`.
    pub reason: String,
    /// How many they are.
    pub count: usize,
    /// The names of the first hundred.
    pub hosts: Vec<String>,
}

/// A host that has too little of something for a replica.
#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
#[non_exhaustive]
pub struct Miss {
    /// Its key.
    pub node: NodeId,
    /// Its name.
    pub name: String,
    /// Everything that it has too little of.
    pub lacks: Vec<Lack>,
}

/// A resource that a host has too little of.
#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
#[non_exhaustive]
pub struct Lack {
    /// `cpu` in cores, `memory` and `gpu_memory` in bytes, `gpu` in devices, a counted resource, or a fact's key.
    pub resource: String,
    /// How much the replica asks for.
    pub needed: f64,
    /// How much is free for it. For a share of a GPU, on the emptiest device that would do.
    pub free: f64,
    /// The same, for people.
    pub message: String,
}

/// A host that can take a replica, and how well.
#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
#[non_exhaustive]
pub struct Scored {
    /// Its key.
    pub node: NodeId,
    /// Its name.
    pub name: String,
    /// The ids of the devices that the replica would get.
    pub gpus: Vec<String>,
    /// The parts of its score. The first in which two hosts differ decides between them.
    pub score: Vec<ScorePart>,
}

/// One part of a host's score.
#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
#[non_exhaustive]
pub struct ScorePart {
    /// Such as `unmet-preferences`, `replicas-on-host` or `gpu-stranded`.
    pub name: String,
    /// The host's figure.
    pub value: f64,
    /// Whether a higher figure wins. Otherwise a lower one does.
    pub higher_wins: bool,
}

/// What a dry run expects to become of a workload's replicas.
#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
#[non_exhaustive]
pub struct Forecast {
    /// Replicas that have a host, or would get one.
    pub fitting: u32,
    /// Replicas that would have to wait or preempt.
    pub waiting: u32,
    /// About the first that would wait or, if none would, the first to be placed.
    pub explanation: Option<Explanation>,
}

/// An instance that `rebalance` replaces by one on another host.
#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
#[non_exhaustive]
pub struct Move {
    /// The workload's name.
    pub workload: String,
    /// The replica's number.
    pub replica: u32,
    /// The instance that gives way.
    pub fence: Fence,
    /// The key of the host that it is on.
    pub from: NodeId,
    /// That host's name.
    pub from_name: String,
    /// The key of the host that its successor goes to.
    pub to: NodeId,
    /// That host's name.
    pub to_name: String,
}
