use std::fmt;

use minicbor::{Decode, Encode};
use serde::{Deserialize, Serialize};

use crate::base::words::words;
use crate::base::{Name, NodeId};
use crate::model::Subject;

#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
#[serde(deny_unknown_fields)]
pub enum CutoverRequest {
    List { only: Option<Name> },
    Edit { name: Name, mutation: Name, revision: u64, edits: Vec<(Subject, Option<Heading>)> },
    Start { name: Name, revision: u64 },
    Delete(Name),
}

/// A destination, before the leader has looked up its hosts.
#[derive(Clone, Debug, PartialEq, Serialize, Deserialize, Encode, Decode)]
pub struct Heading {
    #[n(0)]
    pub to: String,
    #[n(1)]
    pub from: Option<(String, String)>,
}

/// A plan that moves many volumes and workloads.
#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
#[non_exhaustive]
pub struct CutoverInfo {
    /// Its name.
    pub name: String,
    /// How far it has come.
    pub state: CutoverState,
    /// The number of batches that it has had.
    pub revision: u64,
    /// Whether it has been closed to edits, and goes on by itself.
    pub started: bool,
    /// What it moves.
    pub items: Vec<CutoverItem>,
    /// The first few things that keep it from its next step.
    pub blockers: Vec<String>,
}

/// One thing that a cutover moves: a volume, or a workload that has none.
#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
#[non_exhaustive]
pub struct CutoverItem {
    /// The volume's name.
    pub volume: Option<String>,
    /// The workload's name.
    pub workload: Option<String>,
    /// The host that it goes to.
    pub to: NodeId,
    /// The host of the directory that the volume is adopted from.
    pub from: Option<NodeId>,
    /// That directory.
    pub path: Option<String>,
}

words! {
    /// How far a cutover has come.
    #[derive(Encode, Decode)]
    #[cbor(flat)]
    CutoverState {
        /// Nothing has been stopped or moved.
        #[n(0)]
        Prepared = "prepared",
        /// Its volumes and workloads are moving.
        #[n(1)]
        Draining = "draining",
        /// All have arrived.
        #[n(2)]
        Done = "done",
    }
}
