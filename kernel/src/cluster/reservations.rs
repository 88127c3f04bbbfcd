//! The room that instances and claims hold on each host, which follows from their rows.

use std::collections::BTreeMap;

use crate::base::NodeId;
use crate::model::{Reservation, Usage};

#[derive(Debug, Default)]
pub(crate) struct Reservations(BTreeMap<NodeId, Usage>);

impl Reservations {
    pub fn of(&self, node: NodeId) -> &Usage {
        static NONE: Usage = Usage::NONE;
        self.0.get(&node).unwrap_or(&NONE)
    }

    pub fn add(&mut self, node: NodeId, reservation: Reservation) {
        self.0.entry(node).or_default().add(reservation);
    }

    pub fn remove(&mut self, node: NodeId, reservation: Reservation) {
        let usage = self.0.get_mut(&node).expect("it held room");
        usage.remove(reservation);
        if *usage == Usage::NONE {
            self.0.remove(&node);
        }
    }
}
