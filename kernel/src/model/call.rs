use minicbor::{Decode, Encode};

use crate::base::NodeId;

/// A call, and the controller that it was made on.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Encode, Decode)]
pub struct Caller {
    #[n(0)]
    pub node: NodeId,
    #[n(1)]
    pub call: CallKey,
    /// The key of the remote operator who made it.
    #[n(2)]
    pub operator: Option<NodeId>,
}

/// One call, the same on each try.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Encode, Decode)]
pub struct CallKey {
    /// Random for each start of a controller.
    #[n(0)]
    pub boot: u64,
    #[n(1)]
    pub seq: u64,
    /// Nobody waits any longer for that start's calls below this.
    #[n(2)]
    pub floor: u64,
}
