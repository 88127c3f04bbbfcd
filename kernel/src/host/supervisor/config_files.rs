//! When the config files of a running instance are written again.

use std::sync::Arc;
use std::time::Duration;

use crate::api::Endpoint;
use crate::base::NodeId;
use crate::model::{Backends, Fence, Notices, Target, Template, Topic};

/// How long a run is left alone. Until a program has set its handlers, the signal for a new file would end it.
pub(super) const SETTLE: Duration = Duration::from_secs(1);

/// What a run's files were last made from.
#[derive(Debug, PartialEq)]
pub(crate) struct Rendered {
    pub template: Arc<Template>,
    pub backends: Backends,
}

/// Those that the template's files list. `None` if it lists any, and the host has yet to be told of them.
pub(super) fn backends(template: &Template, told: Option<&Notices>, machine: NodeId) -> Option<Backends> {
    let of = |target: Target| {
        let key = |fence| (Topic::Instances(target.workload.clone()), Fence::new(fence));
        let listed = told?.range(key(0)..=key(u64::MAX)).map(|((_, fence), notice)| (*fence, notice));
        let address = |endpoint: Endpoint| {
            let port = endpoint.ports[&*endpoint.port_of(&target).ok()?];
            if endpoint.via == machine {
                return Some(format!("127.0.0.1:{port}"));
            }
            let addr: crate::base::Addr = endpoint.addrs.first()?.parse().ok()?;
            let host = addr.host();
            Some(if host.contains(':') { format!("[{host}]:{port}") } else { format!("{host}:{port}") })
        };
        let addresses = Endpoint::all(listed).into_iter().filter_map(address).collect();
        Some((target, addresses))
    };
    template.listed_backends().into_iter().map(of).collect()
}
