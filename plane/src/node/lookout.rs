//! Drives the kernel's [`Lookout`] on a network of its own, for a controller that is not running.

use moorline_kernel::backup::Lookout;
use moorline_kernel::base::{Error, Identity, Site};
use moorline_kernel::ledger::Ledger;
use moorline_kernel::port::Input;

use crate::kernel_io::{self, Port};
use crate::network::{Discovery, Network};
use crate::sys::io_error;
use crate::sys::machine::monotonic;

/// Fails if the cluster needs no recovery. This blocks, and may do so on a thread of a runtime's.
pub(super) fn look_for_others(
    identity: &Identity,
    site: Site,
    ledger: &Ledger,
    epoch: Option<u32>,
) -> Result<(), Error> {
    let lookout = Lookout::new(monotonic(), identity.id(), ledger, epoch);
    let failed = || io_error("cannot look for the other controllers");
    let run = || {
        tokio::runtime::Builder::new_current_thread()
            .enable_all()
            .build()
            .map_err(failed())?
            .block_on(look(identity, site, lookout))
    };
    std::thread::scope(|scope| {
        let thread = std::thread::Builder::new().spawn_scoped(scope, run).map_err(failed())?;
        thread.join().unwrap_or_else(|panic| std::panic::resume_unwind(panic))
    })
}

async fn look(identity: &Identity, site: Site, mut lookout: Lookout) -> Result<(), Error> {
    let (inbox, mut inputs) = kernel_io::inbox();
    let mut network = Box::new(Network::start(identity, site, &[], &Discovery::default(), &inbox).await?);
    loop {
        if let Some(verdict) = lookout.flush(monotonic()) {
            drop(inputs);
            network.close().await;
            return verdict;
        }
        while let Some(command) = lookout.poll_command() {
            network.submit(command);
        }
        if let Ok(Some(Input::Net(event))) =
            tokio::time::timeout(lookout.deadline() - monotonic(), inputs.next()).await
        {
            lookout.handle(monotonic(), event);
        }
    }
}
