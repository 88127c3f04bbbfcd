//! Hosts fetch packages and layers from each other, as the leader introduces them.

use std::collections::{BTreeMap, BTreeSet};

use moorline_kernel::api::Reply;
use moorline_kernel::base::{Error, NodeId};
use moorline_kernel::model::{Blob, Fence};
use moorline_kernel::port::{CallId, Source};

use crate::base::Node;
use crate::base::findings::Findings;

/// A host that is about to fetch a blob.
#[derive(Clone, Copy)]
pub(crate) struct Asker {
    pub node: Node,
    pub id: NodeId,
    pub fence: Fence,
    pub blob: Blob,
}

#[derive(Default)]
pub(crate) struct Introductions {
    waiting: BTreeMap<CallId, Asker>,
    /// Each has had work that named the blob.
    askers: BTreeSet<(Blob, NodeId)>,
}

impl Introductions {
    pub fn expect(&mut self, call: CallId, asker: Asker) {
        self.askers.insert((asker.blob, asker.id));
        self.waiting.insert(call, asker);
    }

    /// Returns who asked, and the hosts that it is to fetch from.
    pub fn on_reply(
        &mut self,
        findings: &mut Findings,
        call: CallId,
        reply: &Result<Reply, Error>,
    ) -> Option<(Asker, Vec<Source>)> {
        let asker = self.waiting.remove(&call)?;
        let Ok(Reply::Sharers(sharers)) = reply else { return None };
        let distinct = BTreeSet::from_iter(sharers.iter().map(|(node, _)| *node));
        let is_wrong = |node: &NodeId| *node == asker.id || !self.askers.contains(&(asker.blob, *node));
        if distinct.len() < sharers.len() || distinct.len() > 3 || distinct.iter().any(is_wrong) {
            let why = format!(
                "it was sent for {} to itself, to a host twice, to too many, or to one without it",
                asker.blob
            );
            findings.violate("peers-have-the-blob", Some(asker.node), why);
        }
        let source = |(node, addrs): &(NodeId, Vec<_>)| Source {
            node: *node,
            addrs: addrs.clone(),
            fence: Some(asker.fence),
        };
        Some((asker, sharers.iter().map(source).collect()))
    }
}
