use std::sync::Arc;

use super::ask::Ask;
use crate::base::Name;
use crate::model::{Assignment, Fence, KindId, Reservation, Slice, Template};

/// A waiting replica's hold on the room that some instances are to leave.
#[derive(Clone, Debug, PartialEq)]
pub struct Hold {
    pub workload: Name,
    pub kind: Option<KindId>,
    pub priority: i32,
    /// It also holds against work of its own priority.
    pub firm: bool,
    pub(super) template: Arc<Template>,
    pub(super) gpus: Vec<Slice>,
    pub(super) leaving: Vec<Assignment>,
}

impl Hold {
    pub fn is_for(&self, workload: &Name, kind: Option<KindId>) -> bool {
        (&self.workload, self.kind) == (workload, kind)
    }

    pub(super) fn binds(&self, ask: &Ask) -> bool {
        !self.is_for(ask.workload, ask.kind)
            && (ask.priority < self.priority || (self.firm && ask.priority == self.priority))
    }

    pub(super) fn reservation(&self) -> Reservation<'_> {
        Reservation { workload: &self.workload, template: &self.template, gpus: &self.gpus }
    }

    pub(super) fn forget_unless(&mut self, remains: impl Fn(Fence) -> bool) {
        self.leaving.retain(|leaving| remains(leaving.fence));
    }
}
